"""The one loop over the pieces of a batch, and the ways in which their results add up."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_sam import _factored as engine
from optax_sam._base import trees, varying
from optax_sam._base.trees import PyTree
from optax_sam._batching import explicit, schedule
from optax_sam._batching.call import Batch
from optax_sam._batching.devices import Devices


class Outputs(NamedTuple):
    """One piece's results, or the whole batch's, sorted by how pieces are put together.

    A piece of weight 0 adds nothing, and its rows are zero.
    """

    mean: PyTree = None  # Weighted mean.
    total: PyTree = None  # Unweighted sum.
    moments: PyTree = None  # Becomes the weighted `(mean, variance)`.
    count: PyTree = None  # Unweighted sum of integers.
    largest: PyTree = None  # Entrywise maximum of integers.
    rows: PyTree = None  # Concatenation along the example axis.


class _Spread(NamedTuple):
    share: jax.Array  # Of the whole batch's weight.
    mean: PyTree
    variance: PyTree


def _merge_spreads(first: _Spread, second: _Spread) -> _Spread:
    """The pooled moments of two sets, from their means' difference, which does not cancel."""
    share = first.share + second.share
    part = second.share / jnp.where(share == 0, 1, share)
    step = trees.add(second.mean, first.mean, -1.0)
    variance = trees.add(trees.scale(1 - part, first.variance), second.variance, part)
    variance = trees.add(variance, jax.tree.map(trees.abs_squared, step), part * (1 - part))
    return _Spread(share, trees.add(first.mean, step, part), variance)


def _merge(first: Outputs, second: Outputs) -> Outputs:
    """Joins the partial results of two sets of pieces, rows aside."""
    sums = ("mean", "total", "count")
    return Outputs(
        **{n: jax.tree.map(jnp.add, getattr(first, n), getattr(second, n)) for n in sums},
        moments=first.moments and _merge_spreads(first.moments, second.moments),
        largest=jax.tree.map(jnp.maximum, first.largest, second.largest),
    )


def _neutral(types: Outputs) -> Outputs:
    def full(like: Any, value: Any = 0) -> jax.Array:
        x = jnp.full(like.shape, value, like.dtype)
        if like.sharding is not None and any(like.sharding.spec):
            x = explicit.place(x, like.sharding.spec, like.sharding.mesh)
        return varying.over(varying.of_type(like), x)

    lowest = jax.tree.map(lambda x: full(x, jnp.iinfo(x.dtype).min), types.largest)
    return jax.tree.map(full, types)._replace(largest=lowest)


def _drop(results: Outputs, keep: jax.Array) -> Outputs:
    dropped = engine.drop_pieces(results._replace(largest=None), keep)
    return dropped._replace(largest=results.largest)


def _reduce(results: Outputs, shares: jax.Array) -> Outputs:
    """The partial results of pieces that were computed side by side."""
    counted = shares != 0
    spread = None
    if results.moments is not None:
        share = shares.sum()
        within = shares / jnp.where(share == 0, 1, share)
        spread = _Spread(share, *engine.moments(results.moments, within))
    return Outputs(
        mean=engine.weighted_sum(results.mean, shares),
        total=engine.weighted_sum(results.total, counted),
        moments=spread,
        count=jax.tree.map(
            lambda x: x.sum(0, dtype=x.dtype), engine.drop_pieces(results.count, counted)
        ),
        largest=jax.tree.map(lambda x: x.max(0), results.largest),
        rows=jax.tree.map(lambda x: x.reshape(len(x) * x.shape[1], *x.shape[2:]), results.rows),
    )


def _finish(partial: Outputs, types: Outputs, devices: Devices) -> Outputs:
    """Adds up the devices, and gives the results the dtypes that one piece's have."""

    def cast(tree: PyTree, like: PyTree) -> PyTree:
        return jax.tree.map(lambda t, x: x.astype(t.dtype), like, tree, is_leaf=engine.is_lazy)

    mean, total, count = devices.sum((partial.mean, partial.total, partial.count))
    moments = None
    if partial.moments is not None:
        share, centre, variance = partial.moments
        pooled = devices.sum(trees.scale(share, centre))
        if devices.names:
            offset = jax.tree.map(trees.abs_squared, trees.add(centre, pooled, -1.0))
            variance = trees.add(variance, offset)
        moments = cast(pooled, types.moments), devices.sum(trees.scale(share, variance))
    largest = devices.max(partial.largest)
    return Outputs(
        cast(mean, types.mean), cast(total, types.total), moments, count, largest, partial.rows
    )


def total_weight(batch: Batch, devices: Devices) -> Any:
    """The weight of every device's examples together, or 1 if that is zero."""
    if batch.weights is None:
        return batch.size * devices.count
    total = devices.sum(batch.weights.sum())
    return jnp.where(total == 0, 1, total)


def over_devices(fn: Callable[[Batch], Outputs], batch: Batch, devices: Devices) -> Outputs:
    """Runs `fn` with each device's whole batch as one piece."""
    results = fn(batch.fold_keys(devices.index) if devices.names else batch)
    if batch.weights is None:
        shares = jnp.full(1, 1 / devices.count)
    else:
        shares = batch.weights.sum(keepdims=True) / total_weight(batch, devices)
    side_by_side = jax.tree.map(lambda x: x[None], results)
    if batch.weights is not None:
        side_by_side = _drop(side_by_side, shares != 0)
    return _finish(_reduce(side_by_side, shares), results, devices)


def plan_pieces(
    fn: Callable[[Batch], Outputs], batch: Batch, size: int, index: Any, *, factored: bool
) -> tuple[engine.Plan, engine.Plan]:
    """The plain and the factored plan of `fn`, for `(examples, index)` pairs."""

    def of_piece(piece: tuple[Batch, jax.Array]) -> tuple[Any, ...]:
        examples, index = piece
        results = fn(examples._replace(keys=batch.keys).fold_keys(index))
        return results[:3], results[3:]

    first = take(batch._replace(keys=[]), 0, size)
    objections = (None, None, engine.moments_pay)
    return engine.make_plan(of_piece, (first, index), factored=factored, objections=objections)


def take(batch: Batch, start: Any, size: int) -> Batch:
    """`size` examples in a row, sharded as the batch is where that is possible."""

    def of_leaf(x: jax.Array) -> jax.Array:
        mesh, spec = explicit.mesh_of(x), explicit.spec_of(x)
        if mesh is None or not spec[0]:
            return jax.lax.dynamic_slice_in_dim(x, start, size)
        piece = jax.lax.dynamic_slice_in_dim(explicit.unshard_rows(x), start, size)
        names = spec[0] if isinstance(spec[0], tuple) else (spec[0],)
        divides = size % math.prod(mesh.shape[name] for name in names) == 0
        return explicit.place(piece, spec, mesh) if divides else piece

    return batch if size == batch.size else batch.map_examples(of_leaf)


def _equal_pieces(
    fn: Callable[[Batch], Outputs],
    batch: Batch,
    size: int,
    first_index: Any,
    total: Any,
    most_at_once: int | None,
    factored: bool,
) -> tuple[Outputs, Outputs]:
    """The partial results of a batch that `size` divides, and the types of one piece's."""
    count = batch.size // size
    first_index = jnp.asarray(first_index, jnp.int32)
    alone = explicit.mesh_of(batch) is not None
    most_at_once = 1 if alone else most_at_once
    plans = plan_pieces(fn, batch, size, first_index, factored=factored and not alone)
    plan, lanes, width = schedule.choose(plans, count, most_at_once, schedule.shards(batch.data))
    depth = count // lanes  # Each lane is a run of pieces, which a sharded batch keeps on a device.
    examples = batch._replace(keys=[])

    def window(start: Any) -> Batch:
        """`width` pieces from each lane, as `(pieces, size, ...)`."""
        if lanes == 1:
            taken = take(examples, start * size, width * size)
            if width == 1:
                return taken.map_examples(lambda x: x[None])
        else:
            by_lane = examples.map_examples(lambda x: x.reshape(lanes, depth * size, *x.shape[1:]))
            taken = by_lane.map_examples(
                lambda x: jax.lax.dynamic_slice_in_dim(x, start * size, width * size, 1).reshape(
                    lanes * width * size, *x.shape[2:]
                )
            )
        return taken.map_examples(lambda x: x.reshape(lanes * width, size, *x.shape[1:]))

    def compute(start: Any, done: Any) -> Outputs:
        places = jnp.tile(jnp.arange(width, dtype=jnp.int32), lanes) + start
        indices = jnp.repeat(jnp.arange(lanes, dtype=jnp.int32) * depth, width) + places
        pieces = window(start)
        lazy, dense = plan.run((pieces, first_index + indices))
        results = Outputs(*lazy, *dense)
        weights = jnp.full(len(places), float(size))
        if pieces.weights is not None:
            weights = pieces.weights.sum(1)
            results = _drop(results, weights != 0)
        # The last window is moved back to fit, and must not count what it repeats.
        return _reduce(results, jnp.where(places >= done, weights / total, 0))

    lazy_types, dense_types = plan.results
    types = Outputs(*lazy_types, *dense_types)
    if width == depth:
        return compute(0, 0), types

    compute = jax.jit(compute)  # So that it is traced once, for its types and for the loop.
    zero = jnp.zeros((), jnp.int32)
    shapes = jax.eval_shape(compute, zero, zero)

    def step(so_far: tuple[Outputs, PyTree], done: jax.Array) -> tuple[Any, None]:
        start = jnp.minimum(done, depth - width)
        partial = compute(start, done)

        def write(rows: jax.Array, new: jax.Array) -> jax.Array:
            new = explicit.unshard_rows(new).reshape(lanes, width * size, *new.shape[1:])
            return jax.lax.dynamic_update_slice_in_dim(rows, new, start * size, 1)

        return (_merge(so_far[0], partial), jax.tree.map(write, so_far[1], partial.rows)), None

    rows = jax.tree.map(
        lambda x: jnp.broadcast_to(
            explicit.unshard_rows(x)[:1], (lanes, depth * size, *x.shape[1:])
        ),
        _neutral(Outputs(rows=shapes.rows)).rows,
    )
    start = _neutral(shapes._replace(rows=None)), rows
    (partial, rows), _ = jax.lax.scan(step, start, jnp.arange(0, depth, width, dtype=jnp.int32))
    rows = jax.tree.map(lambda x: x.reshape(batch.size, *x.shape[2:]), rows)
    return partial._replace(rows=rows), types


def over_pieces(
    fn: Callable[[Batch], Outputs],
    batch: Batch,
    size: int,
    devices: Devices,
    *,
    most_at_once: int | None = None,
    factored: bool = False,
    indices: tuple[Any, Any] | None = None,
) -> Outputs:
    """Runs `fn` on each run of `size` examples, and on the shorter run that is left.

    Args:
        fn: The function of one piece, whose keys are folded with the piece's index.
        batch: This device's examples.
        size: The examples in a piece.
        devices: The devices over which the results are put together.
        most_at_once: A limit on the pieces computed side by side; by default, memory decides.
        factored: Whether the factored engine may be used.
        indices: The indices of the first piece and of the short one; by default, pieces are
            numbered through the devices in order.
    """
    full, left_over = divmod(batch.size, size)
    if indices is None:
        first = devices.index * (full + bool(left_over))
        indices = first, first + full
    total = total_weight(batch, devices)
    runs = [(0, full * size, size), (full * size, left_over, left_over)]
    done = [
        _equal_pieces(fn, take(batch, start, length), piece, index, total, most_at_once, factored)
        for (start, length, piece), index in zip(runs, indices, strict=True)
        if length
    ]
    partial, types = done[0]
    if len(done) == 2:
        last, _ = done[1]
        rows = jax.tree.map(
            lambda *runs: jnp.concatenate(list(map(explicit.unshard_rows, runs))),
            partial.rows,
            last.rows,
        )
        partial = _merge(partial, last)._replace(rows=rows)
    return _finish(partial, types, devices)
