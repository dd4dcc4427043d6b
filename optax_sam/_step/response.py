"""What an ascent does to the gradient, and how a radius follows from that."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from optax_sam._base import trees
from optax_sam._base.trees import PyTree
from optax_sam._batching import explicit
from optax_sam._batching.objective import Objective

# The gain is the share of the radius's error that one step corrects. It starts at _FIRST_GAIN, and
# has halved after _HALVING_STEPS steps near the target.
_FIRST_GAIN, _HALVING_STEPS = 0.3, 10
_SMALLEST_RATIO = 1e-12
# Checkpoints hold a sketch, so its size is fixed.
SKETCH_SIZE = 4096
_MOST_LEAVES = 64
# Multiples of the golden ratio sample a leaf evenly, without lining up with any of its axes.
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class Response(NamedTuple):
    """How an ascent changed the gradient from `g0` to `g1`. Groups average each field."""

    squared_change: Any = 0  # `|g1 - g0|**2`, in any unit. Infinite if the ascent overshot.
    squared_gradient: Any = 0  # `|g0|**2`, in that unit. 0 if unmeasured; NaN if the step failed.
    length: Any = 0  # Of the perturbation.
    along: Any = 0  # The inner product of `g1 - g0` with `g0`, in that unit.

    @property
    def change(self) -> jax.Array:
        """`|g1 - g0| / |g0|`."""
        return jnp.sqrt(self.squared_change / trees.as_divisor(self.squared_gradient))

    @property
    def angle(self) -> jax.Array:
        """The angle between `g0` and `g1`. `arctan2` resolves small angles; `arccos` would not."""
        along = self.along / trees.as_divisor(self.squared_gradient)
        return jnp.arctan2(jnp.sqrt(jnp.maximum(self.change**2 - along**2, 0)), 1 + along)

    @property
    def is_measured(self) -> jax.Array:
        return (self.squared_gradient > 0) & (self.length > 0) & jnp.isfinite(sum(self[:3]))

    @property
    def overshot(self) -> jax.Array:
        """Whether the step was finite before the ascent, and not after it."""
        return (self.squared_gradient > 0) & (self.squared_change == jnp.inf)


class Seen(NamedTuple):
    """What one step measured, from which an adaptive radius updates its state."""

    response: Response  # All zeros if the step took no ascent.
    period: int  # The steps from one measured response to the next.
    params_norm: jax.Array  # Of the perturbed leaves.
    sketch: jax.Array | None  # Of the first gradient; None for a method that takes none.
    loss: jax.Array  # Before the ascent, on the ascent's examples. It may be NaN.
    validation_loss: jax.Array | None


def adapt(
    ratio: jax.Array, settled: jax.Array, error: Any, seen: Seen, least_gain: float, room: Any = 2
) -> tuple[jax.Array, jax.Array]:
    """The next `ratio` and `settled`, with part of the error corrected.

    Args:
        ratio: The radius per unit of its target.
        settled: Roughly how many steps the response has been near its target.
        error: The logarithm of the factor by which the radius is too small.
        seen: What this step has measured.
        least_gain: The share of the error that a settled radius still corrects in a step.
        room: The logarithm of the most that the radius may grow.
    """
    steps = seen.period
    gain = jnp.minimum(steps * _FIRST_GAIN / (1 + settled / _HALVING_STEPS), 1)
    move = gain * jnp.clip(error, -2, 2 if seen.sketch is None else 1)
    moved = ratio * jnp.exp(jnp.minimum(move, jnp.maximum(room, -gain)))
    # A response that stays far from its target lowers `settled`, which raises the gain again.
    most = _HALVING_STEPS * (_FIRST_GAIN / least_gain - 1)
    calmer = jnp.where(jnp.abs(error) < 1, jnp.minimum(settled + steps, most), settled * 0.9**steps)
    is_measured = seen.response.is_measured & jnp.isfinite(moved + error)
    ratio = jnp.where(is_measured, moved, jnp.where(seen.response.overshot, ratio / 2, ratio))
    return jnp.maximum(ratio, _SMALLEST_RATIO), jnp.where(is_measured, calmer, settled)


def compare(first: PyTree, second: PyTree, length: jax.Array, objective: Objective) -> Response:
    """The response, from the gradients of the same examples before and after the ascent."""
    norm = trees.norm(first)
    if objective.is_group:  # The difference of factored gradients would double their rank.
        along = trees.inner(first, second) - norm**2
        change = trees.norm(second) ** 2 - 2 * along - norm**2
        return Response(jnp.maximum(change, 0), norm**2, length, along)
    relative = trees.scale(1 / trees.as_divisor(norm), trees.add(second, first, -1.0))
    along = trees.inner(relative, first) / trees.as_divisor(norm)
    return Response(trees.inner(relative, relative), jnp.sign(norm), length, along)


def when(
    measures: Any, measure: Callable[[], Response], length: jax.Array, objective: Objective
) -> Response:
    """Runs `measure` if `measures` is true, and otherwise returns an unmeasured response."""
    unmeasured = Response(*[jnp.zeros_like(length)] * 4)._replace(length=length)
    if isinstance(measures, bool):
        return measure() if measures else unmeasured
    return objective.branch(
        measures, lambda: trees.cast_like(measure(), unmeasured), lambda: unmeasured
    )


def judged(
    measured: Response, losses: tuple[Any, Any], whole: Objective, *, saw_all: bool = True
) -> Response:
    """Marks the response as overshot if only the ascent made the step non-finite."""
    was_finite, is_finite = map(jnp.isfinite, losses)
    failed = ~is_finite
    if whole.loss.settings.loss_scale is None:  # With a loss scale, the scale may be at fault.
        failed |= ~jnp.isfinite(measured.squared_change)
    overshot = failed & was_finite & jnp.isfinite(measured.squared_gradient)
    if not saw_all:  # The first pass may have missed a bad example.
        data = [x for x in whole.batch.data if trees.is_floating(x)]
        overshot &= whole.devices.sum(jnp.int32(~trees.all_finite(data))) == 0
    too_far = Response(jnp.inf, 1, measured.length)
    return trees.where(overshot, too_far, trees.nan_unless(is_finite | ~was_finite, measured))


def _entries(leaf: jax.Array, count: int) -> jax.Array:
    leaf = jnp.atleast_1d(leaf)
    positions = (np.arange(count) * _GOLDEN_RATIO % 1 * leaf.size).astype(np.int64)
    at, mesh = leaf.at[np.unravel_index(positions, leaf.shape)], explicit.mesh_of(leaf)
    entries = at.get(out_sharding=None if mesh is None else NamedSharding(mesh, PartitionSpec()))
    return entries.real + entries.imag


def sketch(grads: PyTree) -> jax.Array:
    """A sample of `grads`, of norm 1 or 0. Two sketches' inner product estimates their cosine."""
    dtype = trees.real_dtype(grads)
    leaves = [x for x in jax.tree.leaves(trees.widen(grads)) if x.size]
    leaves = sorted(leaves, key=lambda x: -x.size)[:_MOST_LEAVES]
    if not leaves:
        return jnp.zeros(SKETCH_SIZE, dtype)
    norms = jnp.array([trees.overflow_free_leaf_norm(x) for x in leaves], dtype)[:, None]
    rows = jnp.array([_entries(x, SKETCH_SIZE // len(leaves)) for x in leaves], dtype)
    # Each leaf counts by its true norm: a few entries misjudge a sparse leaf, like an embedding.
    rows /= trees.as_divisor(norms)
    rows /= trees.as_divisor(jnp.linalg.norm(rows, axis=1, keepdims=True))
    flat = (rows * (norms / trees.unit_scale(norms))).ravel()
    return jnp.pad(flat / trees.as_divisor(jnp.linalg.norm(flat)), (0, SKETCH_SIZE - flat.size))
