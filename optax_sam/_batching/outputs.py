"""The ways in which the results of a batch's groups add up.

Partial results are Outputs in float32 at least, whose means are already multiplied by their
groups' shares of the whole batch's weight. `reduce` makes them, `merge` joins them, and `finish`
turns them into the whole batch's results.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_sam import _factored as engine
from optax_sam._base import trees, varying
from optax_sam._base.devices import Devices
from optax_sam._base.trees import PyTree


class Outputs(NamedTuple):
    """One group's results, or the whole batch's, sorted by how groups are put together.

    A group of weight 0 counts only in `largest`, and its rows are zero.
    """

    mean: PyTree = None  # Weighted mean.
    total: PyTree = None  # Unweighted sum.
    moments: PyTree = None  # Becomes the weighted `(mean, variance)`.
    clipped: PyTree = None  # `(tree, limit)`. Becomes the sum of the trees, clipped to `limit`.
    count: PyTree = None  # Unweighted sum of integers.
    largest: PyTree = None  # Entrywise maximum.
    rows: PyTree = None  # Concatenation along the example axis.


class _Spread(NamedTuple):
    share: jax.Array  # Of the whole batch's weight.
    mean: PyTree
    variance: PyTree


class Window(NamedTuple):
    """The results of groups that were computed side by side, with a leading group axis."""

    results: Outputs
    shares: jax.Array  # Each group's share of the whole batch's weight.
    keep: jax.Array | None = None  # The groups that add to the sums. None is all.
    doubtful: jax.Array | None = None  # The groups whose factored norm is unsure, for `_redo`.


def reduce(window: Window, onto: PyTree = None) -> tuple[Outputs, jax.Array | None]:
    """A window's partial results and its doubtful groups. The clipped sum is added to `onto`."""
    results, shares, keep, doubtful = window
    counted = jnp.ones(len(shares), bool) if keep is None else keep
    spread = clipped = None
    if results.moments is not None:
        share = shares.sum()
        within = shares / jnp.where(share == 0, 1, share)
        spread = _Spread(
            share, *engine.moments(engine.drop_examples(results.moments, counted), within)
        )
    if results.clipped is not None:
        tree, limit = results.clipped
        clipped, more = engine.clipped_sum(tree, limit, counted, onto)
        if engine.can_doubt(tree):
            doubtful = more if doubtful is None else doubtful | more
    partial = Outputs(
        mean=engine.weighted_sum(results.mean, shares, keep),
        total=engine.weighted_sum(results.total, counted, keep, any_scale=True),
        moments=spread,
        clipped=clipped,
        count=jax.tree.map(
            lambda x: x.sum(0, dtype=x.dtype), engine.drop_examples(results.count, counted)
        ),
        largest=jax.tree.map(lambda x: x.max(0), results.largest),
        rows=jax.tree.map(lambda x: x.reshape(len(x) * x.shape[1], *x.shape[2:]), results.rows),
    )
    return partial, doubtful


def neutral(types: Outputs) -> Outputs:
    """The partial results of no groups at all."""

    def full(like: Any, value: Any = 0) -> jax.Array:
        x = jnp.full(like.shape, value, like.dtype) if value else jnp.zeros(like.shape, like.dtype)
        return varying.over(varying.of_type(like), x)

    def lowest(like: Any) -> jax.Array:
        if jnp.issubdtype(like.dtype, jnp.integer):
            return full(like, jnp.iinfo(like.dtype).min)
        return full(like, False if like.dtype == bool else -jnp.inf)

    return jax.tree.map(full, types)._replace(largest=jax.tree.map(lowest, types.largest))


def _merge_spreads(first: _Spread, second: _Spread) -> _Spread:
    """The pooled moments of two sets. Using the means' difference avoids cancellation."""
    share = first.share + second.share
    part = second.share / jnp.where(share == 0, 1, share)
    step = trees.add(second.mean, first.mean, -1.0)
    variance = trees.add(trees.scale(1 - part, first.variance), second.variance, part)
    variance = trees.add(variance, jax.tree.map(trees.abs_squared, step), part * (1 - part))
    return _Spread(share, trees.add(first.mean, step, part), variance)


def _add(x: jax.Array, y: jax.Array) -> jax.Array:
    if x.shape != y.shape:  # A last group of one example would otherwise be broadcast.
        raise ValueError(
            f"A leaf of aux has the shape {x.shape} for a full part of the batch and {y.shape} "
            "for the last, so it cannot be averaged or summed. Give it aux_reduce='concat', or "
            "reduce it over the examples inside the loss."
        )
    return x + y


def merge(first: Outputs, second: Outputs) -> Outputs:
    """Joins the partial results of two sets of groups, rows aside."""
    sums = ("mean", "total", "clipped", "count")
    return Outputs(
        **{n: jax.tree.map(_add, getattr(first, n), getattr(second, n)) for n in sums},
        moments=first.moments and _merge_spreads(first.moments, second.moments),
        largest=jax.tree.map(jnp.maximum, first.largest, second.largest),
    )


def accumulate(so_far: Outputs, window: Window) -> tuple[Outputs, jax.Array | None]:
    """As `reduce`, with the window's sums merged with those so far."""
    new, doubtful = reduce(window, so_far.clipped)
    merged = merge(so_far._replace(clipped=None), new._replace(clipped=None))
    return merged._replace(clipped=new.clipped, rows=new.rows), doubtful


def finish(partial: Outputs, types: Outputs, devices: Devices) -> Outputs:
    """Adds up the devices, and gives the results the dtypes that one group's have."""

    def cast(tree: PyTree, like: PyTree) -> PyTree:
        return jax.tree.map(lambda t, x: x.astype(t.dtype), like, tree)

    sums = partial.mean, partial.total, partial.clipped, partial.count
    mean, total, clipped, count = devices.sum(sums)
    moments = None
    if partial.moments is not None:
        share, centre, variance = partial.moments
        pooled = devices.sum(trees.scale(share, centre))
        if devices.names:
            offset = jax.tree.map(trees.abs_squared, trees.add(centre, pooled, -1.0))
            variance = trees.add(variance, offset)
        moments = cast(pooled, types.moments), devices.sum(trees.scale(share, variance))
    largest = devices.max(partial.largest)
    mean, total = cast(mean, types.mean), cast(total, types.total)
    return Outputs(mean, total, moments, clipped, count, largest, partial.rows)
