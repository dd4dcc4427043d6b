"""The one loop over the groups of a batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam import _factored as engine
from optax_sam._base import jaxprs, trees, varying
from optax_sam._base.devices import Devices
from optax_sam._base.trees import PyTree
from optax_sam._batching import outputs, schedule, windows
from optax_sam._batching.outputs import Outputs, Window
from optax_sam._loss.batch import Batch
from optax_sam._loss.settings import Settings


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
    window = Window(jax.tree.map(lambda x: x[None], results), shares)
    window = window if batch.weights is None else _without_padding(window)
    return outputs.finish(outputs.reduce(window)[0], results, devices)


def _without_padding(window: Window) -> Window:
    """Drops groups of weight 0 from the sums and zeroes their rows, even if they gave NaN."""
    keep = window.shares != 0
    rows = engine.drop_examples(window.results.rows, keep)
    return window._replace(results=window.results._replace(rows=rows), keep=keep)


def _leaving_out(window: Window, others: jax.Array) -> Window:
    keep = ~others if window.keep is None else window.keep & ~others
    return window._replace(shares=jnp.where(others, 0, window.shares), keep=keep)


def _plans(
    fn: Callable[[Batch], Outputs], batch: Batch, size: int, index: Any, *, factored: bool
) -> tuple[engine.Plan, engine.Plan]:
    """The plain and the factored plan of `fn`, for `(examples, index)` pairs."""

    def of_group(group: tuple[Batch, jax.Array]) -> tuple[Any, ...]:
        examples, index = group
        results = fn(examples._replace(keys=batch.keys).fold_keys(index))
        return results[:4], results[4:]

    first = windows.take(batch._replace(keys=[]), 0, size)
    objections = (None, None, engine.moments_objection, engine.norm_needs_dense)
    return engine.make_plan(of_group, (first, index), factored=factored, objections=objections)


def _equal_groups(
    fn: Callable[[Batch], Outputs],
    batch: Batch,
    size: int,
    first_index: Any,
    total: Any,
    most_at_once: int | None,
    factored: bool,
) -> tuple[Outputs, schedule.Schedule, Outputs]:
    """The partial results of a batch that `size` divides, their schedule, and a group's types."""
    count = batch.size // size
    first_index = jnp.asarray(first_index, jnp.int32)
    plain, _ = plans = _plans(fn, batch, size, first_index, factored=factored)
    devices, batch = schedule.device_count(batch.data), batch._replace(keys=[])
    plan, shards, width = chosen = schedule.choose(plans, count, most_at_once, devices)
    depth = count // shards
    read = windows.reader(batch, size, shards, width, devices)

    def run(plan: engine.Plan, groups: Batch, indices: jax.Array) -> Window:
        lazy, dense, doubtful = plan.run((groups, first_index + indices))
        weights = (
            jnp.full(len(indices), float(size)) if groups.weights is None else groups.weights.sum(1)
        )
        window = Window(Outputs(*lazy, *dense), weights / total, doubtful=doubtful)
        return window if groups.weights is None else _without_padding(window)

    def compute(start: Any, done: Any) -> Window:
        places = jnp.tile(jnp.arange(width, dtype=jnp.int32), shards) + start
        indices = jnp.repeat(jnp.arange(shards, dtype=jnp.int32) * depth, width) + places
        window = run(plan, read(start), indices)
        # The last window is moved back to fit, and must not count the groups that it repeats.
        if depth % width:
            window = _leaving_out(window, places < done)
        if window.doubtful is None:
            return window
        doubtful = window.doubtful if window.keep is None else window.doubtful & window.keep
        return _leaving_out(window, doubtful)._replace(doubtful=doubtful)

    def densely(index: jax.Array) -> Window:
        groups = batch.map_examples(lambda x: x.reshape(count, size, *x.shape[1:]))
        return run(plain, groups.map_examples(lambda x: engine.take(index)(x)[None]), index[None])

    partial, doubtful = loop(compute, shards, depth, width, size, is_factored=plan.is_factored)
    if doubtful is not None:
        partial = _redo(partial, doubtful, densely, size, plain.program)
    lazy_types, dense_types, _ = plain.results
    return partial, chosen, Outputs(*lazy_types, *dense_types)


def _redo(
    partial: Outputs,
    doubtful: jax.Array,
    compute: Callable[[jax.Array], Window],
    size: int,
    program: jaxprs.Program,
) -> Outputs:
    """Adds the doubtful groups, one at a time, as the plain `program` computes them.

    This is the engine's one guard. Usually no group is doubtful, and it costs a single branch.
    """
    equations = (e for inner in jaxprs.walk(program) for e in inner.equations)
    manual = jax.sharding.get_abstract_mesh().manual_axes
    shared_axes = tuple({x for e in equations for x in jaxprs.named_axes(e) if x in manual})

    def when(flag: jax.Array, update: Callable[[Outputs], Outputs], so_far: Outputs) -> Outputs:
        """A `cond` on which `vmap` lanes agree, as do devices that the loss's collectives join."""
        if shared_axes:
            flag = jax.lax.pmax(varying.over(shared_axes, flag.astype(jnp.int32)), shared_axes) > 0
        return jax.lax.cond(trees.for_all(~flag), lambda x: x, update, so_far)

    def step(so_far: Outputs, index: jax.Array) -> tuple[Outputs, None]:
        flag = engine.take(index)(doubtful)

        def update(so_far: Outputs) -> Outputs:
            new, _ = outputs.accumulate(so_far, _leaving_out(compute(index), ~flag[None]))
            at = jnp.where(flag, index, len(doubtful)) * size + jnp.arange(size, dtype=jnp.int32)
            rows = jax.tree.map(lambda x, y: x.at[at].set(y, mode="drop"), so_far.rows, new.rows)
            return varying.over(axes, new._replace(rows=rows))

        return when(flag, update, so_far), None

    def each(so_far: Outputs) -> Outputs:
        indices = jnp.arange(len(doubtful), dtype=jnp.int32)
        return jax.lax.scan(jax.checkpoint(step), so_far, indices)[0]

    axes = varying.axes_of(doubtful)
    return when(doubtful.any(), each, varying.over(axes, partial))


def loop(
    compute: Callable[[Any, Any], Window],
    shards: int,
    depth: int,
    width: int,
    size: int,
    *,
    is_factored: bool = False,
) -> tuple[Outputs, jax.Array | None]:
    """Merges `compute(start, done)` over the windows. Also returns which groups are doubtful.

    Each of `shards` has `depth` groups of `size` examples. A window has `width` of each shard's
    groups from `start` on, of which those before `done` have been counted already.
    """

    def traced(fn: Callable[[], Any]) -> Any:
        return engine.fused(fn) if is_factored else fn()

    if width == depth:
        return traced(lambda: outputs.reduce(compute(0, 0)))
    zero = jnp.zeros((), jnp.int32)
    program, structure = jaxprs.trace(compute, zero, zero)  # Once, for its types and for the loop.

    def window(start: jax.Array, done: jax.Array) -> Window:
        return jax.tree.unflatten(structure, jaxprs.evaluate(program, [start, done]))

    types, _ = jax.eval_shape(lambda: outputs.reduce(window(zero, zero)))

    def step(so_far: tuple[Outputs, PyTree], done: jax.Array) -> tuple[Any, None]:
        start = jnp.minimum(done, depth - width)
        partial, flags = traced(lambda: outputs.accumulate(so_far[0], window(start, done)))

        def write(rows: jax.Array, new: jax.Array) -> jax.Array:
            new = new.reshape(shards, width * size, *new.shape[1:])
            return jax.lax.dynamic_update_slice_in_dim(rows, new, start * size, 1)

        return (partial._replace(rows=None), jax.tree.map(write, so_far[1], partial.rows)), flags

    def room(x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(x[:1], (shards, depth * size, *x.shape[1:]))

    empty = outputs.neutral(types)
    start = empty._replace(rows=None), jax.tree.map(room, empty.rows)
    (partial, rows), flags = jax.lax.scan(step, start, jnp.arange(0, depth, width, dtype=jnp.int32))
    rows = jax.tree.map(lambda x: x.reshape(shards * depth * size, *x.shape[2:]), rows)
    if flags is not None:
        flags = windows.join(flags.reshape(-1, shards, width).swapaxes(1, 2), depth).T.ravel()
    return partial._replace(rows=rows), flags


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
        indices: The indices of the first group and the short group; by default, groups are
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
    partial, (plan, shards, width), types = done[0]
    schedule.record(schedule.Loop(plan, full + bool(left_over), shards * width))
    for last, *_ in done[1:]:
        rows = jax.tree.map(lambda *runs: jnp.concatenate(runs), partial.rows, last.rows)
        partial = outputs.merge(partial, last)._replace(rows=rows)
    return outputs.finish(partial, types, devices)


def over_examples(
    fn: Callable[[Batch], Outputs], batch: Batch, devices: Devices, settings: Settings
) -> Outputs:
    """Runs `fn` on each batch of one example."""
    most = settings.microbatch_size
    return in_groups(fn, batch, 1, devices, most_at_once=most, factored=settings.factored)


def over_groups(
    fn: Callable[[Batch], Outputs], batch: Batch, m: int, devices: Devices, **options: Any
) -> Outputs:
    """As `in_groups`, on the global batch, which is dealt out anew if groups straddle devices."""
    if devices.count == 1 or batch.size % m == 0:
        return in_groups(fn, batch, m, devices, **options)

    local_size = batch.size
    weights = jnp.ones(local_size) if batch.weights is None else batch.weights
    whole = batch._replace(weights=weights).map_examples(devices.gather)
    full, left_over = divmod(whole.size, m)
    each = -(-full // devices.count)

    # Every device takes equally many full groups, and the short group. Repeats get weight 0.
    firsts = np.minimum(np.arange(devices.count) * each, full - each)
    tail = np.broadcast_to(full * m + np.arange(left_over), (devices.count, left_over))
    dealt = np.concatenate([firsts[:, None] * m + np.arange(each * m), tail], axis=1)
    _, first_copies = np.unique(dealt, return_index=True)
    counts = np.isin(np.arange(dealt.size), first_copies).reshape(dealt.shape)

    def mine(table: np.ndarray) -> jax.Array:
        return jnp.asarray(table)[devices.index]

    hand = whole.map_examples(lambda x: x[mine(dealt)])
    assert hand.weights is not None
    hand = hand._replace(weights=jnp.where(mine(counts), hand.weights, 0))
    results = in_groups(fn, hand, m, devices, indices=(mine(firsts), full), **options)
    home = mine(first_copies.reshape(devices.count, local_size))
    return results._replace(rows=jax.tree.map(lambda x: devices.gather(x)[home], results.rows))
