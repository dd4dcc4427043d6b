"""How far a run overfits: the fall of its training loss that its validation loss has not shared.

Each loss is compared with its own earlier values and never with the other, so that dropout,
augmentation, a penalty or cleaner labels in one of them are not taken for overfitting.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_sam._base import trees

# The validation loss keeps up while it falls at least half as fast as the training loss.
_CREDIT = 2.0
# The losses are averaged over a share of the steps so far, within these bounds.
_SHORTEST_WINDOW, _LONGEST_WINDOW, _STEPS_PER_WINDOW = 10, 100, 40
# What is put down to noise: a fixed part, and multiples of each loss's own.
_MARGIN, _TRAINING_ERRORS, _VALIDATION_JITTERS = 0.01, 1.5, 5.0
_FIRST_JITTER = 0.03
# The most that one validation can move its average before the next one confirms it.
_UNCONFIRMED_MOVE = 0.05
# A loss this far below zero, as a share of the first, is no rounding error.
_CLEARLY_NEGATIVE = 1e-4


class Training(NamedTuple):
    """The training loss. Checkpoints hold these records, so their layouts are fixed."""

    sam_losses_seen: jax.Array
    sam_training_loss: jax.Array
    sam_training_deviation: jax.Array  # Of one step's loss from that average.
    sam_first_loss: jax.Array
    sam_least_scale: jax.Array  # 0, or the loss's fall so far if it has been negative.


class Validation(NamedTuple):
    """The validation loss, and both losses at the last time that it kept up."""

    sam_validation_loss: jax.Array
    sam_validation_jitter: jax.Array
    sam_training_at_validation: jax.Array
    sam_training_reference: jax.Array
    sam_validation_reference: jax.Array
    sam_times_kept_up: jax.Array  # In a row, up to 2. It is -1 before the first validation.


class Losses(NamedTuple):
    sam_training: Training
    sam_validation: Validation
    sam_latest_validation: jax.Array  # As it was given.
    sam_next_weight: jax.Array  # Of a new validation loss in its average.
    sam_gap: jax.Array


def init(dtype: Any) -> Losses:
    def full(*values: float) -> list[jax.Array]:
        return [jnp.full((), value, dtype) for value in values]

    training = Training(*full(0, 0, 0, 0, 0))
    validation = Validation(*full(0, _FIRST_JITTER, 0, 0, 0, -1))
    return Losses(training, validation, *full(0, 0, 0))


def _window(training: Training) -> jax.Array:
    seen = training.sam_losses_seen
    return jnp.clip(seen, 1, jnp.maximum(seen / _STEPS_PER_WINDOW, _SHORTEST_WINDOW))


def _scale(training: Training, a: jax.Array, b: jax.Array) -> jax.Array:
    """The size of two losses. Zero means nothing to a loss that can be negative."""
    return trees.as_divisor(jnp.maximum(abs(a) / 2 + abs(b) / 2, training.sam_least_scale))


def _fall(training: Training, before: jax.Array, after: jax.Array) -> jax.Array:
    return (before - after) / _scale(training, before, after)


def _unshared_fall(training: Training, validation: Validation, loss: jax.Array) -> jax.Array:
    fall = _fall(training, validation.sam_validation_reference, validation.sam_validation_loss)
    rise = jnp.maximum(-fall - _VALIDATION_JITTERS * validation.sam_validation_jitter, 0)
    credit = _CREDIT * jnp.maximum(fall, 0)
    return _fall(training, validation.sam_training_reference, loss) - credit + rise


def excess(losses: Losses) -> jax.Array:
    """The unshared fall beyond the noise, as a share of the loss. It is 0 without overfitting."""
    training, validation = losses.sam_training, losses.sam_validation
    reference = validation.sam_training_reference
    # Only a validation can show more overfitting, but a rising training loss shows less at once.
    loss = jnp.maximum(training.sam_training_loss, validation.sam_training_at_validation)
    error = training.sam_training_deviation / jnp.sqrt(_window(training))
    margin = _MARGIN + _TRAINING_ERRORS * error / _scale(training, reference, reference)
    beyond = _unshared_fall(training, validation, loss) - margin
    return jnp.where((validation.sam_times_kept_up >= 0) & (beyond > 0), beyond, 0)


def _with_training(old: Training, loss: jax.Array) -> Training:
    seen, average, deviation, first, least_scale = old
    seen = jnp.minimum(seen + 1, _LONGEST_WINDOW * _STEPS_PER_WINDOW)
    window = _window(old._replace(sam_losses_seen=seen))
    average += (loss - average) / window
    deviation += (abs(loss - average) - deviation) / window
    first = jnp.where(seen <= _SHORTEST_WINDOW, average, first)
    is_negative = loss < -_CLEARLY_NEGATIVE * abs(first)
    least_scale = jnp.maximum(least_scale, jnp.where(is_negative, first - average, 0))
    return Training(seen, average, deviation, first, least_scale)


def _believed(losses: Losses, latest: jax.Array) -> jax.Array:
    """A validation loss, cut to what the last one or the training loss's move bears out."""
    training, validation, previous, weight, _ = losses
    average = validation.sam_validation_loss
    move = _fall(training, validation.sam_training_at_validation, training.sam_training_loss)
    scale, room = _scale(training, average, average), _UNCONFIRMED_MOVE / jnp.sqrt(weight)
    low = jnp.minimum(previous, average) - scale * (room + jnp.maximum(move, 0))
    return jnp.clip(latest, low, jnp.maximum(previous, average) + scale * room)


def _with_validation(losses: Losses, latest: jax.Array) -> Validation:
    training, old, _, weight, _ = losses
    before, jitter, _, training_reference, reference, times = old
    loss = training.sam_training_loss
    average = before + weight * (_believed(losses, latest) - before)
    # A reference that the next validation does not bear out was luck.
    reference = jnp.where(times == 2, jnp.maximum(reference, average), reference)
    # A loss that falls and then rises has no jitter: only a rise that is undone counts.
    undone = _fall(training, before, jnp.maximum(average, reference))
    jitter += weight / 8 * (jnp.maximum(undone, 0) / jnp.sqrt(weight) - jitter)

    new = Validation(average, jitter, loss, training_reference, reference, times)
    keeps_up = (average < reference) & (_unshared_fall(training, new, loss) < 0)
    times = jnp.where(keeps_up, jnp.minimum(times + 1, 2), 0)
    new = new._replace(sam_times_kept_up=times)
    moved = new._replace(sam_training_reference=loss, sam_validation_reference=average)
    # The references never move to a higher training loss, or the way down from a spike would count.
    moves = (times == 2) & (loss <= training_reference)
    first = Validation(
        latest, old.sam_validation_jitter, loss, loss, latest, jnp.full_like(times, 2)
    )
    return trees.where(old.sam_times_kept_up < 0, first, trees.where(moves, moved, new))


def _if_finite(is_news: Any, new: Any, old: Any) -> Any:
    return trees.where(is_news & jnp.isfinite(jnp.stack(new)).all(), new, old)


def update(losses: Losses, loss: jax.Array, latest: Any) -> Losses:
    """The record after one step's training loss, and the latest validation loss, old or new."""
    training, validation, previous, weight, gap = losses
    loss, latest = (jnp.asarray(x, gap.dtype) for x in (loss, latest))
    training = _if_finite(True, _with_training(training, loss), training)
    weight += (1 - weight) / _window(training)
    is_news = jnp.isfinite(latest) & (latest != previous)
    # The first few steps give no average to compare with, and a caller may start with a stand-in.
    counts = is_news & (training.sam_losses_seen >= _SHORTEST_WINDOW)
    # A loss that has tripled at once is a glitch, unless the next one is as high.
    usual = jnp.maximum(previous, validation.sam_validation_loss)
    counts &= (validation.sam_times_kept_up < 0) | (_fall(training, latest, usual) < 1)
    new = _with_validation(Losses(training, validation, previous, weight, gap), latest)
    news = latest, jnp.zeros_like(weight), _fall(training, latest, training.sam_training_loss)
    rest = _if_finite(is_news, news, (previous, weight, gap))
    return Losses(training, _if_finite(counts, new, validation), *rest)
