"""What an ascent does to the gradient, and how a radius follows from that."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from optax_sam._base import trees
from optax_sam._base.trees import PyTree, Scalar

# The gain falls from the first value to the last, and has halved after so many settled steps.
_FIRST_GAIN, _HALVING_STEPS = 0.3, 10
# A change below this can be rounding error, and shows no curvature.
_NOISE = 2e-3
# The longest perturbation, without curvature and with it, and as a share of the parameters' norm.
_LONGEST_IF_FLAT, _LONGEST = (1.0, 0.02), (4.0, 2.0)
_SMALLEST_RATIO = 1e-12


class Response(NamedTuple):
    """What one ascent did. Over groups, each field is averaged."""

    squared_change: Any  # Of the gradient, in any unit. Infinite if the ascent overshot.
    squared_gradient: Any  # In that unit. 0 if not measured, and NaN if the step failed.
    length: Any  # Of the perturbation.

    @property
    def change(self) -> jax.Array:
        """`|g1 - g0| / |g0|`."""
        return jnp.sqrt(self.squared_change / trees.as_divisor(self.squared_gradient))

    @property
    def is_measured(self) -> jax.Array:
        return (self.squared_gradient > 0) & (self.length > 0) & jnp.isfinite(sum(self))

    @property
    def overshot(self) -> jax.Array:
        """Whether the step was finite before the ascent, and not after it."""
        return (self.squared_gradient > 0) & (self.squared_change == jnp.inf)


class Seen(NamedTuple):
    """What a step tells its radius."""

    response: Response  # All zeros if the step took no ascent.
    period: int  # The steps from one measured response to the next.
    params_norm: jax.Array  # Of the perturbed leaves.
    sketch: jax.Array | None  # Of the first gradient; None for a method that takes none.
    loss: jax.Array  # Before the ascent, on the ascent's examples. It may be NaN.
    validation_loss: jax.Array | None


class Rule(Protocol):
    """A radius, as a part of a method."""

    def init(self, dtype: Any, *, from_history: bool) -> PyTree:
        """The first state, or None for a radius that takes no notice of the steps."""

    def radius(self, state: Any, step: Any) -> tuple[Scalar, Any]:
        """This step's radius, and whether to take an ascent at all."""

    def update(self, state: Any, step: jax.Array, seen: Seen) -> PyTree: ...


def adapt(
    ratio: jax.Array,
    settled: jax.Array,
    target: jax.Array,
    seen: Seen,
    *,
    least_gain: float,
    growth: Scalar = 1.0,
) -> tuple[jax.Array, jax.Array]:
    """Moves the radius per unit of target towards that at which the change meets the target.

    Args:
        ratio: That radius so far.
        settled: Roughly how many steps the change has been near its target.
        target: This step's target.
        seen: What this step has measured.
        least_gain: The share of the error that a settled radius still corrects in a step.
        growth: The next target over this one.
    """
    response, steps = Response(*(jnp.asarray(x, ratio.dtype) for x in seen.response)), seen.period
    is_measured = response.is_measured & (target > 0) & jnp.isfinite(target)
    # The change is about proportional to the radius, so this is the error in its logarithm.
    error = jnp.log(jnp.where(is_measured, target / jnp.maximum(response.change, 1e-9), 1))
    gain = jnp.minimum(steps * _FIRST_GAIN / (1 + settled / _HALVING_STEPS), 1)
    move = gain * jnp.clip(error, -2, 2 if seen.sketch is None else 1)

    # Where no radius brings the change asked for, as on a linear loss, the radius must stop.
    size = seen.params_norm.astype(ratio.dtype)
    flat, curved = (
        jnp.maximum(least, share * size) for least, share in (_LONGEST_IF_FLAT, _LONGEST)
    )
    longest = jnp.where(response.change < _NOISE, flat, curved)
    room = jnp.log(longest / trees.as_divisor(response.length * growth))
    moved = ratio * jnp.exp(jnp.minimum(move, jnp.maximum(room, -gain)))

    # A change that stays far from its target wins the high gain back.
    most = _HALVING_STEPS * (_FIRST_GAIN / least_gain - 1)
    calmer = jnp.where(jnp.abs(error) < 1, jnp.minimum(settled + steps, most), settled * 0.9**steps)
    is_measured &= jnp.isfinite(moved)
    ratio = jnp.where(is_measured, moved, jnp.where(response.overshot, ratio / 2, ratio))
    return jnp.maximum(ratio, _SMALLEST_RATIO), jnp.where(is_measured, calmer, settled)
