"""The one loop over the groups of a batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optax_sam import _factored as engine
from optax_sam._base.devices import Devices
from optax_sam._base.trees import PyTree
from optax_sam._batching import explicit, outputs, recording, schedule, windows
from optax_sam._batching.outputs import Outputs
from optax_sam._loss.batch import Batch

# The results of groups computed side by side, and each one's share of the whole batch's weight.
Window = tuple[Outputs, jax.Array]


def total_weight(batch: Batch, devices: Devices) -> Any:
    """The weight of every device's examples together, or 1 if that is zero."""
    if batch.weights is None:
        return batch.size * devices.count
    total = devices.sum(batch.weights.sum())
    return jnp.where(total == 0, 1, total)


def over_devices(fn: Callable[[Batch], Outputs], batch: Batch, devices: Devices) -> Outputs:
    """Runs `fn` with each device's whole batch as one group."""
    results = fn(batch.fold_keys(devices.index) if devices.names else batch)
    if batch.weights is None:
        shares = jnp.full(1, 1 / devices.count)
    else:
        shares = batch.weights.sum(keepdims=True) / total_weight(batch, devices)
    side_by_side = jax.tree.map(lambda x: x[None], results)
    if batch.weights is not None:
        side_by_side = outputs.drop(side_by_side, shares != 0)
    return outputs.finish(outputs.reduce(side_by_side, shares), results, devices)


def _plans(
    fn: Callable[[Batch], Outputs], batch: Batch, size: int, index: Any, *, factored: bool
) -> tuple[engine.Plan, engine.Plan]:
    """The plain and the factored plan of `fn`, for `(examples, index)` pairs."""

    def of_group(group: tuple[Batch, jax.Array]) -> tuple[Any, ...]:
        examples, index = group
        results = fn(examples._replace(keys=batch.keys).fold_keys(index))
        return results[:4], results[4:]

    first = windows.take(batch._replace(keys=[]), 0, size)
    objections = (None, None, engine.moments_pay, engine.norm_needs_dense)
    return engine.make_plan(of_group, (first, index), factored=factored, objections=objections)


def _equal_groups(
    fn: Callable[[Batch], Outputs],
    batch: Batch,
    size: int,
    first_index: Any,
    total: Any,
    most_at_once: int | None,
    factored: bool,
) -> tuple[Outputs, schedule.Schedule]:
    """The partial results of a batch that `size` divides, and how they were computed."""
    count = batch.size // size
    first_index = jnp.asarray(first_index, jnp.int32)
    alone = explicit.mesh_of(batch) is not None
    most_at_once = 1 if alone else most_at_once
    plans = _plans(fn, batch, size, first_index, factored=factored and not alone)
    devices = schedule.device_count(batch.data)
    plan, shards, width = chosen = schedule.choose(plans, count, most_at_once, devices)
    depth = count // shards
    window = windows.reader(batch._replace(keys=[]), size, shards, width, devices)

    def compute(start: Any, done: Any) -> Window:
        places = jnp.tile(jnp.arange(width, dtype=jnp.int32), shards) + start
        indices = jnp.repeat(jnp.arange(shards, dtype=jnp.int32) * depth, width) + places
        groups = window(start)
        lazy, dense = plan.run((groups, first_index + indices))
        results = Outputs(*lazy, *dense)
        weights = jnp.full(len(places), float(size))
        if groups.weights is not None:
            weights = groups.weights.sum(1)
            results = outputs.drop(results, weights != 0)
        # The last window is moved back to fit, and must not count what it repeats.
        if depth % width:
            results = outputs.drop_from_sums(results, places >= done)
        return results, jnp.where(places >= done, weights / total, 0)

    return loop(compute, shards, depth, width, size), chosen


def loop(
    compute: Callable[[Any, Any], Window], shards: int, depth: int, width: int, size: int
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
            new = explicit.unshard_rows(new).reshape(shards, width * size, *new.shape[1:])
            return jax.lax.dynamic_update_slice_in_dim(rows, new, start * size, 1)

        return (partial._replace(rows=None), jax.tree.map(write, so_far[1], partial.rows)), None

    def room(x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(explicit.unshard_rows(x)[:1], (shards, depth * size, *x.shape[1:]))

    empty = outputs.neutral(shapes)
    start = empty._replace(rows=None), jax.tree.map(room, empty.rows)
    (partial, rows), _ = jax.lax.scan(step, start, jnp.arange(0, depth, width, dtype=jnp.int32))
    rows = jax.tree.map(lambda x: x.reshape(shards * depth * size, *x.shape[2:]), rows)
    return partial._replace(rows=rows)


def in_groups(
    fn: Callable[[Batch], Outputs],
    batch: Batch,
    size: int,
    devices: Devices,
    *,
    most_at_once: int | None = None,
    factored: bool = False,
    indices: tuple[Any, ...] | None = None,
    last_alone: int = 0,
) -> Outputs:
    """Runs `fn` on each run of `size` examples, and on the shorter run that is left.

    Args:
        fn: The function of one group, whose keys are folded with the group's index.
        batch: This device's examples.
        size: The examples in a group.
        devices: The devices over which the results are put together.
        most_at_once: A limit on the groups computed side by side; by default, memory decides.
        factored: Whether the factored engine may be used.
        indices: The indices of the first group and of the short one; by default, groups are
            numbered through the devices in order.
        last_alone: How many examples at the end make a group of their own.
    """
    if not batch.size:
        results = in_groups(fn, batch.as_padding(), 1, devices, factored=factored)
        return results._replace(rows=jax.tree.map(lambda x: x[:0], results.rows))
    full, left_over = divmod(batch.size - last_alone, size)
    runs = [(0, full * size, size), (full * size, left_over, left_over)]
    runs += [(batch.size - last_alone, last_alone, last_alone)] * bool(last_alone)
    if indices is None:
        first = devices.index * (full + bool(left_over) + bool(last_alone))
        indices = (first, first + full, first + full + bool(left_over))[: len(runs)]
    total = total_weight(batch, devices)
    done = [
        _equal_groups(
            fn, windows.take(batch, start, length), group, index, total, most_at_once, factored
        )
        for (start, length, group), index in zip(runs, indices, strict=True)
        if length
    ]
    partial, (plan, shards, width) = done[0]
    recording.add(recording.Loop(plan, full + bool(left_over), shards * width))
    for last, _ in done[1:]:
        rows = jax.tree.map(
            lambda *runs: jnp.concatenate(list(map(explicit.unshard_rows, runs))),
            partial.rows,
            last.rows,
        )
        partial = outputs.merge(partial, last)._replace(rows=rows)
    lazy_types, dense_types = plan.results
    return outputs.finish(partial, Outputs(*lazy_types, *dense_types), devices)
