"""A radius that turns the gradient by a set angle while the run overfits, and is 0 until then.

Each loss is compared with its own earlier values and never with the other, so that dropout,
augmentation, a penalty or cleaner labels in one of them are not taken for overfitting.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_sam._base import leaves, trees
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._step import response
from optax_sam._step.options import value_at

# The angle, by the share of the first training loss that is left. It dips to 3° where a classifier
# on clean labels is learning its rare examples, which an ascent would hinder.
_SHARES_LEFT = 0.04, 0.08, 0.22, 0.33, 0.55, 0.75
_DEGREES = 28, 3, 3, 40, 40, 28
# The "unpaid fall" is the relative fall of the training loss that the validation loss has not
# matched. It limits the angle: where a narrow angle already holds the training loss back, as it
# does beside strong weight decay, a wide angle would underfit.
_UNPAID_FALLS, _WIDEST_DEGREES = (0.2, 0.35), (26, 40)
_LEAST_ANGLE, _FULL_ANGLE, _LARGEST_ANGLE = np.radians([1, 40, 60]).tolist()
_LEAST_EXCESS, _FULL_EXCESS = 0.01, 0.03  # The unpaid falls between which the angle opens.
_INDIRECT = 1.25  # An ascent on a stride or along momentum needs a wider angle to act alike.
_LONGEST = 0.15  # The longest ascent at the full angle, as a share of the parameters' norm.
_CREDIT = 2.0  # A 1% fall of the validation loss pays for a 2% fall of the training loss.
_FIRST_STEPS = 10  # These steps' mean is the first training loss. Validations count after them.
_NOISE = 0.03  # The share by which any two validation losses may differ.


class Steering(NamedTuple):
    """What `get_steering` returns."""

    gap: jax.Array
    target: jax.Array
    change: jax.Array


# Checkpoints hold the next four records, so their layouts are fixed.
class Training(NamedTuple):
    sam_losses_seen: jax.Array
    sam_training_loss: jax.Array  # A moving average.
    sam_training_deviation: jax.Array  # The mean distance of a step's loss from that average.
    sam_first_loss: jax.Array
    sam_least_scale: jax.Array  # 0, or the loss's fall so far if it has been negative.


class Validation(NamedTuple):
    sam_validation_loss: jax.Array  # A moving average.
    sam_validation_jitter: jax.Array  # That average's noise, as a share of it.
    sam_training_at_validation: jax.Array
    sam_training_reference: jax.Array  # The lowest training loss that validation has kept up with.
    sam_validation_reference: jax.Array  # The least average, raised to within noise of the latest.
    sam_times_kept_up: jax.Array  # Only its sign counts: negative before the first validation.


class Losses(NamedTuple):
    sam_training: Training
    sam_validation: Validation
    sam_latest_validation: jax.Array  # The last validation loss given, not averaged.
    sam_next_weight: jax.Array  # The weight of the next validation loss in the moving average.
    sam_gap: jax.Array


class SteeringState(NamedTuple):
    sam_rho_per_target: jax.Array
    sam_settled_steps: jax.Array
    sam_target: jax.Array
    sam_change: jax.Array
    sam_losses: Losses


def _window(seen: jax.Array) -> jax.Array:
    """The steps that the averages span: a fortieth of those so far, from 10 to 100."""
    return jnp.minimum(seen, jnp.clip(seen / 40, _FIRST_STEPS, 100))


def _scale(training: Training, a: jax.Array, b: jax.Array) -> jax.Array:
    """The mean magnitude of two losses, with a floor for a loss that can pass through zero."""
    return trees.as_divisor(jnp.maximum(abs(a) / 2 + abs(b) / 2, training.sam_least_scale))


def _fall(training: Training, before: jax.Array, after: jax.Array) -> jax.Array:
    return (before - after) / _scale(training, before, after)


def _with_training(old: Training, loss: jax.Array) -> Training:
    seen, average, deviation, first, least_scale = old
    seen += 1
    highest = average + abs(average) / 4 + 5 * deviation  # A spike would stay in the average.
    loss = jnp.where((seen > _FIRST_STEPS) & jnp.isfinite(loss), jnp.minimum(loss, highest), loss)
    average += (loss - average) / _window(seen)
    deviation += (abs(loss - average) - deviation) / _window(seen)
    first = jnp.where(seen <= _FIRST_STEPS, average, first)
    is_negative = loss < -1e-4 * abs(first)  # By more than rounding.
    least_scale = jnp.maximum(least_scale, jnp.where(is_negative, first - average, 0))
    return Training(seen, average, deviation, first, least_scale)


def _with_validation(losses: Losses, latest: jax.Array) -> Validation:
    """Takes in a validation loss, and lowers the training reference as far as its fall earns."""
    training, old, _, weight, _ = losses
    average, jitter, loss_before, reference, best, started = old
    loss, root, band = training.sam_training_loss, jnp.sqrt(weight), 3 * jitter
    move = _fall(training, loss_before, loss)
    surprise, usual = abs(_fall(training, average, latest)) - abs(move), _NOISE + 4 * jitter / root
    average += weight * (latest - average)
    new_best = jnp.clip(best, average - band * abs(average), average)
    # The credit is clipped, so that one shift of the validation loss cannot decide the run.
    earned = _CREDIT * jnp.clip(_fall(training, best, new_best), -0.003 * weight, abs(move) + band)
    # After a jump the average restarts, and the training loss's latest move is credited in full.
    afresh = latest, latest, move
    average, best, earned = trees.where(surprise > usual, afresh, (average, new_best, earned))
    lowest = reference - earned * _scale(training, reference, reference)
    reference = jnp.maximum(lowest, jnp.minimum(loss, reference))
    noise = jitter + (root * jnp.clip(surprise, 0, usual) - jitter) / 8
    new = Validation(average, noise, loss, reference, best, started)
    return trees.where(started < 0, Validation(latest, jitter, loss, loss, latest, -started), new)


def _if_finite(is_news: Any, new: Any, old: Any) -> Any:
    return trees.where(is_news & jnp.isfinite(jnp.stack(new)).all(), new, old)


def with_step(losses: Losses, loss: jax.Array, latest: Any) -> Losses:
    """The record after one step's training loss, and the latest validation loss, old or new."""
    training, validation, previous, weight, gap = losses
    training = _if_finite(True, _with_training(training, loss), training)
    weight += (1 - weight) / jnp.maximum(_window(training.sam_losses_seen), 1)
    is_news = jnp.isfinite(latest) & (latest != previous)
    new = _with_validation(Losses(training, validation, previous, weight, gap), latest)
    validation = _if_finite(is_news & (training.sam_losses_seen >= _FIRST_STEPS), new, validation)
    news = latest, jnp.zeros_like(weight), _fall(training, latest, training.sam_training_loss)
    return Losses(training, validation, *_if_finite(is_news, news, (previous, weight, gap)))


def _interpolate(x: jax.Array, points: tuple[float, ...], values: tuple[float, ...]) -> jax.Array:
    return jnp.interp(x, jnp.array(points, x.dtype), jnp.array(values, x.dtype))


def angle_for(losses: Losses, was_ascending: Any) -> jax.Array:
    """The angle at strength 1, in radians. It is 0 unless the run overfits."""
    training = losses.sam_training
    seen, loss, deviation, first, least_scale = training
    _, jitter, at_validation, reference, _, started = losses.sam_validation
    # Only a validation can show more overfitting, but a rising training loss shows less at once.
    loss = jnp.maximum(loss, at_validation)
    error = deviation / jnp.sqrt(_window(seen)) / _scale(training, reference, reference)
    # Only starting the ascents needs a margin for noise, so that they do not switch on and off.
    noise = jnp.where(was_ascending, 0, 1.5 * error + jitter)
    excess = _fall(training, reference, loss) - _LEAST_EXCESS - noise

    left = jnp.where(least_scale > 0, 1, jnp.sqrt(abs(loss / first) * abs(reference / first)))
    degrees = jnp.minimum(
        _interpolate(left, _SHARES_LEFT, _DEGREES),
        _interpolate(excess, _UNPAID_FALLS, _WIDEST_DEGREES),
    )
    angle = jnp.radians(degrees) * jnp.minimum(excess / (_FULL_EXCESS - _LEAST_EXCESS), 1)
    return jnp.where((started >= 0) & (angle > _LEAST_ANGLE), angle, 0)


@dataclasses.dataclass(frozen=True, eq=False)
class SteeredRho:
    """What `auto_rho(validation=True)` returns."""

    value: optax.ScalarOrSchedule
    adapts: ClassVar[bool] = True
    reads_validation: ClassVar[bool] = True

    def init(self, dtype: Any, *, from_history: bool) -> SteeringState:
        def full(*values: float) -> list[jax.Array]:
            return [jnp.full((), value, dtype) for value in values]

        records = Training(*full(0, 0, 0, 0, 0)), Validation(*full(0, 0.01, 0, 0, 0, -1))
        ratio, settled, target, change = full(0.05, 0, 0, 0)
        return SteeringState(ratio, settled, target, change, Losses(*records, *full(0, 0, 0)))

    def _target(self, state: SteeringState, step: jax.Array) -> jax.Array:
        strength = jnp.asarray(value_at("strength", self.value, step), state.sam_target.dtype)
        return jnp.minimum(
            strength * angle_for(state.sam_losses, state.sam_target > 0), _LARGEST_ANGLE
        )

    def radius(self, state: SteeringState, step: jax.Array) -> tuple[Scalar, Any]:
        target = self._target(state, step)
        return state.sam_rho_per_target * target, target != 0

    def update(self, state: SteeringState, step: jax.Array, seen: response.Seen) -> SteeringState:
        target, measured = self._target(state, step), seen.response
        angle = measured.angle / (1 if seen.period == 1 else _INDIRECT)
        error = jnp.log(target / jnp.maximum(angle, 1e-9))
        # If only a long ascent can turn the gradient, as in a linear model, there is little
        # sharpness to remove. The further the angle is out of reach, the shorter the ascent,
        # down to exp(-4 * 1.2) of its limit.
        room = jnp.log(_LONGEST * seen.params_norm / measured.length * target / _FULL_ANGLE)
        error = jnp.minimum(error, room + 4 * jnp.maximum(room - error, -1.2))
        ratio, settled = response.adapt(*state[:2], error, seen, least_gain=0.1)
        angle = jnp.where(measured.is_measured, angle, state.sam_change)
        target, angle = trees.where(target > 0, (target, angle), (0, 0))
        losses = with_step(state.sam_losses, seen.loss, seen.validation_loss)
        return SteeringState(ratio, settled, target, angle, losses)


def get_steering(opt_state: PyTree) -> Steering:
    r"""What `sam("validation")` saw and did at the last step. `get_info` has the radius.

    Args:
        opt_state: The state of the method, or of any chain or wrapper that holds it.

    Returns:
        A named tuple of three scalars, each 0 until there is something to show. `gap` is the
        latest validation loss less the training loss at that time, over their mean size. `target`
        is the angle, in radians, through which the ascent should turn the gradient; while it is 0,
        no ascent is taken. `change` is the angle last measured; on a stride or along the momentum,
        four fifths of it.

    Examples:
        >>> import jax.numpy as jnp, optax_sam
        >>> tx, w = optax_sam.sam("validation"), jnp.ones(1)
        >>> _, state = tx.update(None, tx.init(w), w, value_fn=lambda w: w @ w, validation_loss=3.0)
        >>> gap, target, change = optax_sam.get_steering(state)
        >>> print(gap, target)
        1.0 0.0
    """
    state = leaves.find_state(opt_state, SteeringState, 'the methods with rho="validation"')
    fields = state.sam_losses.sam_gap, state.sam_target, state.sam_change
    return Steering(*jax.tree.leaves(fields))
