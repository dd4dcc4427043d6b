"""A method's radius: fixed, scheduled, or set by how the ascent acts."""

import dataclasses
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeAlias, runtime_checkable

import jax
import jax.numpy as jnp
import optax

from optax_sam._base import checks, trees
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._step import response
from optax_sam._step.options import value_at
from optax_sam._step.steering import SteeredRho

# DEFAULT_STRENGTH, _HISTORY_SCALE and _MIX_THAT_HALVES were chosen by trials on small models.
DEFAULT_STRENGTH = 0.75
# A radius that is too large from the start can kill a network that it would suit later.
_FIRST_RHO_PER_STRENGTH = 0.01
_LEAST_GAIN = 0.02
# The agreement is a moving average of the cosine of successive gradients.
_FIRST_AGREEMENT, _AGREEMENT_RATE = 0.3, 0.07
_MIX_THAT_HALVES = 0.08
# An ascent along earlier gradients ignores the batch, so the same effect takes a larger change.
_HISTORY_SCALE = 1.2
_NOISE = 2e-3  # A change below this can be rounding error, and shows no curvature.
# Limits on the perturbation's length, for a loss without curvature and with it. Each is a pair of
# a length and a share of the parameters' norm, and the larger of the two applies.
_LONGEST_IF_FLAT, _LONGEST = (1.0, 0.02), (4.0, 2.0)


@runtime_checkable
class Rule(Protocol):
    """How a method gets its radius. Other modules know a radius by this interface alone."""

    adapts: ClassVar[bool]  # Whether it keeps state, and sets the radius itself.
    reads_validation: ClassVar[bool]

    @property
    def value(self) -> optax.ScalarOrSchedule:
        """What the user gave: the strength if the rule adapts, and otherwise the radius."""

    def init(self, dtype: Any, *, from_history: bool) -> PyTree:
        """The first state, which is None unless the rule adapts."""

    def radius(self, state: Any, step: Any) -> tuple[Scalar, Any]:
        """This step's radius, and whether to take an ascent at all."""

    def update(self, state: Any, step: jax.Array, seen: response.Seen) -> PyTree:
        """The state after a step."""


@dataclasses.dataclass(frozen=True, eq=False)
class FixedRho:
    value: optax.ScalarOrSchedule
    adapts: ClassVar[bool] = False
    reads_validation: ClassVar[bool] = False

    def init(self, dtype: Any, *, from_history: bool) -> None:
        return None

    def radius(self, state: None, step: jax.Array) -> tuple[Scalar, Any]:
        return value_at("rho", self.value, step), True

    def update(self, state: None, step: jax.Array, seen: response.Seen) -> None:
        return None


class RadiusState(NamedTuple):
    """The state of `AutoRho`. Users' checkpoints hold it, so its layout is fixed."""

    sam_rho_per_strength: jax.Array  # A ratio, so that the radius follows a schedule at once.
    sam_settled_steps: jax.Array
    sam_agreement: jax.Array  # The share of a gradient's square that is not the batch's noise.
    sam_last_sketch: jax.Array


def _allowed_share(agreement: jax.Array) -> jax.Array:
    """The share of the strength to use. It is small while successive gradients partly agree.

    The gradients' common signal is then weak beside their noise, and the ascent would undo the
    progress along it. With no agreement nothing is left to fit; with full, there is no noise.
    """
    signal = jnp.clip(agreement, 0, 1)
    return 1 / (1 + (signal * (1 - signal) / _MIX_THAT_HALVES) ** 2)


@dataclasses.dataclass(frozen=True, eq=False)
class AutoRho:
    """What `auto_rho` returns. It is not callable, so that nothing takes it for a schedule."""

    value: optax.ScalarOrSchedule
    adapts: ClassVar[bool] = True
    reads_validation: ClassVar[bool] = False

    def init(self, dtype: Any, *, from_history: bool) -> RadiusState:
        scalars = _FIRST_RHO_PER_STRENGTH, 0, 0 if from_history else _FIRST_AGREEMENT
        ratio, settled, agreement = (jnp.full((), x, dtype) for x in scalars)
        return RadiusState(ratio, settled, agreement, jnp.zeros(response.SKETCH_SIZE, dtype))

    def _target(self, state: RadiusState, step: jax.Array) -> jax.Array:
        strength = jnp.asarray(value_at("strength", self.value, step), state.sam_agreement.dtype)
        return strength * _allowed_share(state.sam_agreement)

    def radius(self, state: RadiusState, step: jax.Array) -> tuple[Scalar, Any]:
        return state.sam_rho_per_strength * self._target(state, step), True

    def update(self, state: RadiusState, step: jax.Array, seen: response.Seen) -> RadiusState:
        ratio, settled, agreement, last = state
        target = self._target(state, step)
        if seen.sketch is None:
            target *= _HISTORY_SCALE
        else:
            new = seen.sketch.astype(ratio.dtype)
            cosine = jnp.sum(last * new)
            rate = _AGREEMENT_RATE * (cosine != 0).astype(cosine.dtype)  # Skips a zero sketch.
            is_finite = jnp.isfinite(sum(seen.response[:3]) + cosine)
            is_news = is_finite & (target > 0) & jnp.any(new != 0)
            moved = agreement + rate * (cosine - agreement), new
            agreement, last = trees.where(is_news, moved, (agreement, last))
        growth = _allowed_share(agreement) / _allowed_share(state.sam_agreement)
        change, length = seen.response.change, seen.response.length
        # Where no radius brings the change asked for, as on a linear loss, its growth is capped.
        flat, curved = (
            jnp.maximum(x, y * seen.params_norm) for x, y in (_LONGEST_IF_FLAT, _LONGEST)
        )
        room = jnp.log(jnp.where(change < _NOISE, flat, curved) / trees.as_divisor(length * growth))
        error = jnp.log(target / jnp.maximum(change, 1e-9))
        moved = response.adapt(ratio, settled, error, seen, _LEAST_GAIN, room)
        return RadiusState(*moved, agreement, last)


Radius: TypeAlias = optax.ScalarOrSchedule | Literal["auto", "validation"] | AutoRho | SteeredRho


def auto_rho(
    strength: optax.ScalarOrSchedule | None = None, *, validation: bool = False
) -> AutoRho | SteeredRho:
    r"""A radius that sets itself. Pass it as any method's `rho`; `"auto"` is `auto_rho()`.

    The radius starts small, and after each step moves towards the one at which the ascent changes
    the gradient of the perturbed leaves by a set share of its length:

    \[ \|g_1 - g_0\| = \mathrm{strength} \cdot \|g_0\| \]

    SAM computes both gradients anyway, so this costs no extra pass. While successive batches'
    gradients partly agree, the run has more to fit, which SAM would slow, so the share is lowered,
    to as little as a tenth. `get_info(state).rho` shows the radius. It is halved after an ascent to
    where the loss is not finite. Any other step that is not finite, has no examples or has a zero
    gradient leaves the radius as it was.

    With `validation=True`, which is `"validation"`, no ascent is taken until the run overfits. Then
    the radius moves towards the one that turns the gradient through an angle of up to 40°. Each
    step takes `validation_loss=`: the latest value, or `None` or NaN if there is no new value.

    Args:
        strength: That share: a number, which may be traced, or a schedule. It has no units. 0 is
            no SAM; below 1, every step still descends the loss. `None` is 0.75. With `validation`
            it is a factor on the angle, which stops at 60°, and `None` is 1.
        validation: Whether the validation loss steers the radius.

    Examples:
        >>> import jax, jax.numpy as jnp, optax_sam
        >>> tx, w = optax_sam.sam(optax_sam.auto_rho(strength=0.5)), jnp.array([0.6, 0.8])
        >>> def step(_, state):
        ...     return tx.update(None, state, w, value_fn=lambda w: w @ w)[1]
        >>> state = jax.lax.fori_loop(0, 60, step, tx.init(w))
        >>> print(f"{optax_sam.get_info(state).rho:.1f}")
        0.5
    """
    checks.flag("validation", validation)
    default = 1.0 if validation else DEFAULT_STRENGTH
    strength = checks.as_real(default if strength is None else strength)
    if not callable(strength):
        checks.number("strength", strength, f"strength={default}")
    return SteeredRho(strength) if validation else AutoRho(strength)


def rule_of(rho: Any) -> Rule:
    if isinstance(rho, optax.GradientTransformation):
        raise TypeError(
            "rho must be a number or a schedule, got an optimizer. SAM wraps none; chain them, as "
            "in optax.chain(sam(0.05), optax.adam(1e-3))."
        )
    if isinstance(rho, str):
        if rho not in ("auto", "validation"):
            raise TypeError(
                f'rho must be a real number, "validation" or "auto", got {rho!r}. Try rho="auto".'
            )
        return auto_rho(validation=rho == "validation")
    if rho is auto_rho:
        raise TypeError('rho is the function auto_rho itself. Pass auto_rho(), or "auto".')
    if isinstance(rho, Rule):
        return rho
    if not callable(rho):
        checks.number("rho", rho, "rho=0.05")
    return FixedRho(rho)
