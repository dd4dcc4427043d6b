"""A radius that grows as the run overfits, and takes no ascent until it does."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_sam._base import states, trees
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._step import overfitting, response
from optax_sam._step.options import value_at

# Chosen on the design tasks of the study. The target may pass 1: a model that has fitted its data
# has a tiny gradient, so a smaller share would mean a tiny radius just where SAM helps most.
_TARGET_PER_EXCESS, _LARGEST_TARGET = 7.5, 1.75
_LEAST_TARGET = 0.025  # A smaller change is not worth a second gradient.
_FIRST_RHO_PER_TARGET, _LEAST_GAIN = 0.05, 0.03
# The ascent's length at the largest target, or this share of the parameters' norm if that is more.
_LONGEST, _LONGEST_SHARE = 1.25, 0.05


class Steering(NamedTuple):
    """What `get_steering` returns."""

    gap: jax.Array
    target: jax.Array
    change: jax.Array


class SteeringState(NamedTuple):
    """Checkpoints hold it, so its layout is fixed."""

    sam_rho_per_target: jax.Array
    sam_settled_steps: jax.Array
    sam_target: jax.Array
    sam_change: jax.Array
    sam_losses: overfitting.Losses


def _unscaled_target(state: SteeringState) -> jax.Array:
    target = _TARGET_PER_EXCESS * overfitting.excess(state.sam_losses)
    return jnp.where(target < _LEAST_TARGET, 0, jnp.minimum(target, _LARGEST_TARGET))


def _largest_ratio(state: SteeringState, target: jax.Array, seen: response.Seen) -> jax.Array:
    """A noisy gradient's change levels off near 1, and a target above that must not be chased."""
    length, size = (jnp.asarray(x, target.dtype) for x in (seen.response.length, seen.params_norm))
    room = jnp.maximum(_LONGEST, _LONGEST_SHARE * size) / trees.as_divisor(length)
    largest = state.sam_rho_per_target * room * target / _LARGEST_TARGET
    return jnp.where(seen.response.is_measured & (largest > 0), largest, jnp.inf)


@dataclasses.dataclass(frozen=True, eq=False)
class SteeredRho:
    """What `auto_rho(validation=True)` returns."""

    value: optax.ScalarOrSchedule
    adapts: ClassVar[bool] = True
    reads_validation: ClassVar[bool] = True

    strength = property(lambda self: self.value)

    def init(self, dtype: Any, *, from_history: bool) -> SteeringState:
        ratio, settled, target, change = (
            jnp.full((), x, dtype) for x in (_FIRST_RHO_PER_TARGET, 0, 0, 0)
        )
        return SteeringState(ratio, settled, target, change, overfitting.init(dtype))

    def _target(self, state: SteeringState, step: jax.Array) -> jax.Array:
        strength = jnp.asarray(value_at("strength", self.value, step), state.sam_target.dtype)
        return strength * _unscaled_target(state)

    def radius(self, state: SteeringState, step: jax.Array) -> tuple[Scalar, Any]:
        target = self._target(state, step)
        return state.sam_rho_per_target * target, target != 0

    def update(self, state: SteeringState, step: jax.Array, seen: response.Seen) -> SteeringState:
        target = self._target(state, step)
        # The next validation may ask for the largest target, and the radius must be safe then too.
        growth = _LARGEST_TARGET / trees.as_divisor(_unscaled_target(state))
        ratio, settled = response.adapt(
            *state[:2], target, seen, least_gain=_LEAST_GAIN, growth=growth
        )
        if seen.period == 1:  # Along a sample or the momentum, the same effect takes a longer way.
            ratio = jnp.minimum(ratio, _largest_ratio(state, target, seen))
        measured = seen.response.change.astype(target.dtype)
        change = jnp.where(seen.response.is_measured, measured, state.sam_change)
        losses = overfitting.update(state.sam_losses, seen.loss, seen.validation_loss)
        target = jnp.where(jnp.isfinite(target), target, 0)
        return SteeringState(ratio, settled, target, jnp.where(target > 0, change, 0), losses)


def get_steering(opt_state: PyTree) -> Steering:
    r"""What `sam("validation")` saw and did at the last step. `get_info` has the radius.

    Args:
        opt_state: The state of the method, or of any chain or wrapper that holds it.

    Returns:
        A named tuple of three scalars, each 0 until there is something to show. `gap` is the
        latest validation loss less the training loss at that time, over their mean size. `target`
        is the change of the gradient that the radius aims for; while it is 0, no ascent is taken.
        `change` is the one last measured, \(\|g_1 - g_0\| / \|g_0\|\).

    Examples:
        >>> import jax.numpy as jnp, optax_sam
        >>> tx, w = optax_sam.sam("validation"), jnp.ones(1)
        >>> _, state = tx.update(None, tx.init(w), w, value_fn=lambda w: w @ w, validation_loss=3.0)
        >>> gap, target, change = optax_sam.get_steering(state)
        >>> print(gap, target)
        1.0 0.0
    """
    state = states.find_one(opt_state, SteeringState, 'the methods with rho="validation"')
    fields = state.sam_losses.sam_gap, state.sam_target, state.sam_change
    return Steering(*jax.tree.leaves(fields))
