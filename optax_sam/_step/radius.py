"""A radius that sets itself, from how much the ascent changes the gradient."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_sam._base import checks, trees
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._step import sketch

# It, _HISTORY_SCALE and _MIX_THAT_HALVES were chosen on the design tasks of the study.
_DEFAULT_STRENGTH = 0.75
# A radius that is too large from the start can kill a network that it would suit later.
_FIRST_RHO_PER_STRENGTH = 0.01
_SMALLEST_RHO_PER_STRENGTH = 1e-12
# The gain falls from the first value to the last, and has halved after so many settled steps.
_FIRST_GAIN, _LAST_GAIN, _HALVING_STEPS = 0.3, 0.02, 10
# A change below this can be rounding error, and shows no curvature.
_NOISE = 2e-3
# The longest perturbation: without curvature, and with it unless the parameters are longer still.
_LONGEST_IF_FLAT, _LONGEST = 1.0, 4.0

# The agreement is a moving average of the cosine of successive gradients.
_FIRST_AGREEMENT, _AGREEMENT_RATE = 0.3, 0.07
_MIX_THAT_HALVES = 0.08

# A method that takes no first gradient takes one to measure, once in so many steps.
HISTORY_PERIOD = 10
# Its ascent ignores the batch, so it takes a larger change to the same effect.
_HISTORY_SCALE = 1.2


@dataclasses.dataclass(frozen=True, eq=False)
class AutoRho:
    """What `auto_rho` returns. It is not callable, so that nothing takes it for a schedule."""

    strength: optax.ScalarOrSchedule

    def strength_at(self, step: jax.Array) -> Scalar:
        strength = self.strength(step) if callable(self.strength) else self.strength
        _check_strength(strength)
        return strength


Radius = optax.ScalarOrSchedule | Literal["auto"] | AutoRho


def _check_strength(strength: Any) -> None:
    checks.number("strength", strength, f"strength={_DEFAULT_STRENGTH}")


def auto_rho(strength: optax.ScalarOrSchedule = _DEFAULT_STRENGTH) -> AutoRho:
    r"""A radius that sets itself. Pass it as any method's `rho`; `"auto"` is `auto_rho()`.

    The radius starts small, and after each step moves towards the one at which the ascent changes
    the gradient of the perturbed leaves by a set share of its length:

    \[ \|g_1 - g_0\| = \mathrm{strength} \cdot \|g_0\| \]

    Both gradients are at hand, so this takes no other. While successive batches' gradients partly
    agree, the run has more to fit, which SAM would slow, so the share is lowered, to a tenth at
    most. `get_info(state).rho` shows the radius. A step that is not finite, has no examples or has
    a zero gradient leaves it as it was.

    Args:
        strength: That share: a number, which may be traced, or a schedule. It has no units. 0 is
            no SAM; below 1, every step still descends the loss.

    Examples:
        >>> import jax, jax.numpy as jnp, optax_sam
        >>> tx, w = optax_sam.sam(optax_sam.auto_rho(strength=0.5)), jnp.array([0.6, 0.8])
        >>> def step(_, state):
        ...     return tx.update(None, state, w, value_fn=lambda w: w @ w)[1]
        >>> state = jax.lax.fori_loop(0, 60, step, tx.init(w))
        >>> print(f"{optax_sam.get_info(state).rho:.1f}")
        0.5
    """
    strength = checks.as_real(strength)
    if not callable(strength):
        _check_strength(strength)
    return AutoRho(strength)


class Response(NamedTuple):
    """What one ascent did. Over groups, each field is averaged."""

    squared_change: jax.Array  # Of the gradient, in any unit...
    squared_gradient: jax.Array  # ...that this shares.
    length: jax.Array  # Of the perturbation.


def measure(first: PyTree, second: PyTree, first_norm: jax.Array, length: jax.Array) -> Response:
    """The response of a whole batch, in one pass over its gradients that cannot overflow."""
    relative = trees.scale(1 / trees.as_divisor(first_norm), trees.add(second, first, -1.0))
    return Response(trees.inner(relative, relative), jnp.sign(first_norm), length)


def measure_group(
    first: PyTree, second: PyTree, first_norm: jax.Array, length: jax.Array
) -> Response:
    """The response of one group. The difference of factored gradients would double their rank."""
    squared = first_norm**2
    change = trees.norm(second) ** 2 - 2 * trees.inner(first, second) + squared
    return Response(jnp.maximum(change, 0), squared, length)


class RadiusState(NamedTuple):
    """Checkpoints hold it, so its layout is fixed."""

    sam_rho_per_strength: jax.Array  # So that the radius follows a schedule without lag.
    sam_settled_steps: jax.Array  # Roughly how long the change has been near its target.
    sam_agreement: jax.Array  # The share of a gradient's square that is not the batch's noise.
    sam_last_sketch: jax.Array


def init(dtype: Any, *, from_history: bool = False) -> RadiusState:
    scalars = _FIRST_RHO_PER_STRENGTH, 0, 0 if from_history else _FIRST_AGREEMENT
    ratio, settled, agreement = (jnp.full((), x, dtype) for x in scalars)
    return RadiusState(ratio, settled, agreement, jnp.zeros(sketch.SIZE, dtype))


def _allowed_share(agreement: jax.Array) -> jax.Array:
    """Of the strength. It is small while SAM would drown what noisy gradients have in common.

    A run that has fitted its data has nothing to drown, and a full batch's gradient is longer
    than the change. In between, the ascent would undo the descent.
    """
    signal = jnp.clip(agreement, 0, 1)
    return 1 / (1 + (signal * (1 - signal) / _MIX_THAT_HALVES) ** 2)


def _restrained(state: RadiusState, strength: Scalar) -> jax.Array:
    return jnp.asarray(strength, state.sam_agreement.dtype) * _allowed_share(state.sam_agreement)


def rho(state: RadiusState, strength: Scalar) -> jax.Array:
    return state.sam_rho_per_strength * _restrained(state, strength)


def _agreement_after(state: RadiusState, new_sketch: jax.Array) -> jax.Array:
    cosine = jnp.sum(state.sam_last_sketch * new_sketch)
    rate = _AGREEMENT_RATE * (cosine != 0).astype(cosine.dtype)  # A zero sketch shows nothing.
    return state.sam_agreement + rate * (cosine - state.sam_agreement)


def update(
    state: RadiusState,
    strength: Scalar,
    response: Response,
    params_norm: jax.Array,
    new_sketch: jax.Array | None,
) -> RadiusState:
    """The state after one response to an ascent, from perturbed leaves of the given norm.

    A method that ascends along earlier steps' gradients gives no sketch, and is not held back.
    """
    ratio, settled, agreement, last_sketch = state
    from_history = new_sketch is None
    if new_sketch is not None:
        last_sketch = new_sketch.astype(ratio.dtype)
        agreement = _agreement_after(state, last_sketch)
    squared_change, squared_gradient, length = (jnp.asarray(x, ratio.dtype) for x in response)
    steps, scale = (HISTORY_PERIOD, _HISTORY_SCALE) if from_history else (1, 1.0)
    target = scale * _restrained(state, strength)
    is_measured = (squared_gradient > 0) & (target > 0) & (length > 0)
    is_measured &= jnp.isfinite(squared_change + squared_gradient + length + target)

    change = jnp.sqrt(squared_change / jnp.where(is_measured, squared_gradient, 1))
    # The change is about proportional to the radius, so this is the error in its logarithm.
    error = jnp.log(jnp.where(is_measured, target / jnp.maximum(change, 1e-9), 1))
    gain = jnp.minimum(steps * _FIRST_GAIN / (1 + settled / _HALVING_STEPS), 1)
    move = gain * jnp.clip(error, -2, 2 if from_history else 1)

    # Where no radius brings the change asked for, as on a linear loss, the radius must stop.
    params_norm = params_norm.astype(ratio.dtype)
    longest = jnp.where(change < _NOISE, _LONGEST_IF_FLAT, jnp.maximum(_LONGEST, 2 * params_norm))
    next_length = length * _allowed_share(agreement) / _allowed_share(state.sam_agreement)
    room = jnp.log(longest / jnp.where(length > 0, next_length, 1))
    move = jnp.minimum(move, jnp.maximum(room, -gain))

    most = _HALVING_STEPS * (_FIRST_GAIN / _LAST_GAIN - 1)
    new = RadiusState(
        jnp.maximum(ratio * jnp.exp(move), _SMALLEST_RHO_PER_STRENGTH),
        # A change that stays far from its target wins the high gain back.
        jnp.where(jnp.abs(error) < 1, jnp.minimum(settled + steps, most), settled * 0.9**steps),
        agreement,
        last_sketch,
    )
    return trees.where(is_measured & jnp.isfinite(new.sam_rho_per_strength + agreement), new, state)
