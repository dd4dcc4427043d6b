"""The one loop over the pieces of a batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optax_sam import _factored as engine
from optax_sam._base.devices import Devices
from optax_sam._base.trees import PyTree
from optax_sam._batching import explicit, outputs, schedule, windows
from optax_sam._batching.outputs import Outputs
from optax_sam._loss.batch import Batch

# The results of pieces computed side by side, and each one's share of the whole batch's weight.
Window = tuple[Outputs, jax.Array]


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
        side_by_side = outputs.drop(side_by_side, shares != 0)
    return outputs.finish(outputs.reduce(side_by_side, shares), results, devices)


def plan_pieces(
    fn: Callable[[Batch], Outputs], batch: Batch, size: int, index: Any, *, factored: bool
) -> tuple[engine.Plan, engine.Plan]:
    """The plain and the factored plan of `fn`, for `(examples, index)` pairs."""

    def of_piece(piece: tuple[Batch, jax.Array]) -> tuple[Any, ...]:
        examples, index = piece
        results = fn(examples._replace(keys=batch.keys).fold_keys(index))
        return results[:4], results[4:]

    first = windows.take(batch._replace(keys=[]), 0, size)
    objections = (None, None, engine.moments_pay, engine.norm_needs_dense)
    return engine.make_plan(of_piece, (first, index), factored=factored, objections=objections)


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
    shards = schedule.shards(batch.data)
    plan, lanes, width = schedule.choose(plans, count, most_at_once, shards)
    depth = count // lanes
    window = windows.reader(batch._replace(keys=[]), size, lanes, width, shards)

    def compute(start: Any, done: Any) -> Window:
        places = jnp.tile(jnp.arange(width, dtype=jnp.int32), lanes) + start
        indices = jnp.repeat(jnp.arange(lanes, dtype=jnp.int32) * depth, width) + places
        pieces = window(start)
        lazy, dense = plan.run((pieces, first_index + indices))
        results = Outputs(*lazy, *dense)
        weights = jnp.full(len(places), float(size))
        if pieces.weights is not None:
            weights = pieces.weights.sum(1)
            results = outputs.drop(results, weights != 0)
        # The last window is moved back to fit, and must not count what it repeats.
        if depth % width:
            results = outputs.drop_from_sums(results, places >= done)
        return results, jnp.where(places >= done, weights / total, 0)

    lazy_types, dense_types = plan.results
    types = Outputs(*lazy_types, *dense_types)
    return loop(compute, lanes, depth, width, size), types


def loop(
    compute: Callable[[Any, Any], Window], lanes: int, depth: int, width: int, size: int
) -> Outputs:
    """Merges `compute(start, done)` over the windows, and writes their rows in place."""
    if width == depth:
        return outputs.reduce(*compute(0, 0))
    compute = jax.jit(compute)  # So that it is traced once, for its types and for the loop.
    zero = jnp.zeros((), jnp.int32)
    shapes = jax.eval_shape(lambda: outputs.reduce(*compute(zero, zero)))

    def step(so_far: tuple[Outputs, PyTree], done: jax.Array) -> tuple[Any, None]:
        start = jnp.minimum(done, depth - width)
        partial = outputs.accumulate(so_far[0], *compute(start, done))

        def write(rows: jax.Array, new: jax.Array) -> jax.Array:
            new = explicit.unshard_rows(new).reshape(lanes, width * size, *new.shape[1:])
            return jax.lax.dynamic_update_slice_in_dim(rows, new, start * size, 1)

        return (partial._replace(rows=None), jax.tree.map(write, so_far[1], partial.rows)), None

    def room(x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(explicit.unshard_rows(x)[:1], (lanes, depth * size, *x.shape[1:]))

    empty = outputs.neutral(shapes)
    start = empty._replace(rows=None), jax.tree.map(room, empty.rows)
    (partial, rows), _ = jax.lax.scan(step, start, jnp.arange(0, depth, width, dtype=jnp.int32))
    rows = jax.tree.map(lambda x: x.reshape(lanes * depth * size, *x.shape[2:]), rows)
    return partial._replace(rows=rows)


def over_pieces(
    fn: Callable[[Batch], Outputs],
    batch: Batch,
    size: int,
    devices: Devices,
    *,
    most_at_once: int | None = None,
    factored: bool = False,
    indices: tuple[Any, ...] | None = None,
    last_alone: bool = False,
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
        last_alone: Whether the last example is a piece of its own.
    """
    if not batch.size:
        results = over_pieces(fn, batch.as_padding(), 1, devices, factored=factored)
        return results._replace(rows=jax.tree.map(lambda x: x[:0], results.rows))
    full, left_over = divmod(batch.size - last_alone, size)
    runs = [(0, full * size, size), (full * size, left_over, left_over)]
    runs += [(batch.size - 1, 1, 1)] * last_alone
    if indices is None:
        first = devices.index * (full + bool(left_over) + last_alone)
        indices = (first, first + full, first + full + bool(left_over))[: len(runs)]
    total = total_weight(batch, devices)
    done = [
        _equal_pieces(
            fn, windows.take(batch, start, length), piece, index, total, most_at_once, factored
        )
        for (start, length, piece), index in zip(runs, indices, strict=True)
        if length
    ]
    partial, types = done[0]
    for last, _ in done[1:]:
        rows = jax.tree.map(
            lambda *runs: jnp.concatenate(list(map(explicit.unshard_rows, runs))),
            partial.rows,
            last.rows,
        )
        partial = outputs.merge(partial, last)._replace(rows=rows)
    return outputs.finish(partial, types, devices)
