"""The loops over pairs of microbatches that fill a Gram matrix."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_sam import _factored as engine
from optax_sam._base import hardware, varying
from optax_sam._base.devices import Devices
from optax_sam._base.trees import PyTree
from optax_sam._batching import explicit, outputs, schedule, sweep, vectors, windows
from optax_sam._batching.outputs import Outputs
from optax_sam._batching.vectors import VectorFn, Vectors
from optax_sam._loss.batch import Batch


class References(NamedTuple):
    """Examples whose vectors are subtracted from the others' before any product is taken.

    A large part that all vectors share then cancels in the factors, not in the matrix.
    """

    data: PyTree  # The same on every device.
    chosen: jax.Array  # For each of this device's examples, the one to subtract.


class Blocks(NamedTuple):
    """How `gram` goes about its work."""

    source: Vectors
    size: int


class GramTransformation(optax.GradientTransformationExtraArgs):
    """An Optax transformation that fills a Gram matrix, and can tell `explain` how."""

    factored: bool
    # Of the user's function of one sample, the parameters and the samples.
    blocks: Callable[[Callable[..., Any], PyTree, PyTree], Blocks]


def block_size(source: Vectors, count: int, most_at_once: int | None, *, shifted: bool) -> int:
    """How many of `count` examples make a block of `gram`; `shifted` is with references."""
    if most_at_once is None:
        pair_bytes = engine.pair_bytes(source.types) * (4 if shifted else 1)
        budget = hardware.gram_budget()
        most_at_once = min(budget // source.plan.bytes_per_piece, math.isqrt(budget // pair_bytes))
    return schedule.even_width(count, 1 if source.alone else most_at_once)


def gram(
    fn: VectorFn,
    batch: Batch,
    devices: Devices,
    most_at_once: int | None,
    factored: bool,
    references: References | None = None,
) -> tuple[jax.Array, PyTree]:
    """The real inner products of this device's examples' vectors with every device's.

    `fn` maps a batch of one to a vector, which is any tree, and aux. An example of weight 0 has
    the zero vector. Returns the `(local, global)` matrix, and aux with an example axis.
    """
    if not batch.size:
        matrix, aux = gram(fn, batch.as_padding(), devices, most_at_once, factored)
        return matrix[:0, :0], jax.tree.map(lambda x: x[:0], aux)

    source = vectors.plan(fn, batch, devices, factored)
    chosen = references and explicit.unshard_rows(devices.local(references.chosen))
    rows = source.examples._replace(data=(*source.examples.data, chosen))
    columns, dtype = rows.map_examples(devices.gather), source.dtype
    height, width = (
        block_size(source, x.size, most_at_once, shifted=references is not None)
        for x in (rows, columns)
    )
    if references is not None:
        count = len(jax.tree.leaves(references.data)[0])
        keys = vectors.keys_of(batch, jnp.zeros(count, jnp.int32))
        offsets, _ = source.run(references.data, keys)

    def block(examples: Batch, start: Any, size: int) -> tuple[PyTree, PyTree]:
        examples = windows.take(examples, start, size)
        data, keys, chosen = examples.data
        found, aux = source.run(data, keys)
        if references is not None:
            found = engine.subtract_rows(found, offsets, chosen)
        return source.drop((found, aux), examples)

    if width == height == columns.size:
        found, aux = block(rows, 0, height)
        return engine.gram(found, found, dtype), aux

    symmetric = rows.size == columns.size

    def fill_rows(matrix: jax.Array, top: jax.Array) -> tuple[jax.Array, PyTree]:
        found, aux = block(rows, top, height)

        def fill(matrix: jax.Array, left: jax.Array) -> jax.Array:
            products = engine.gram(found, block(columns, left, width)[0], dtype)
            matrix = jax.lax.dynamic_update_slice(matrix, products, (top, left))
            return (
                jax.lax.dynamic_update_slice(matrix, products.T, (left, top))
                if symmetric
                else matrix
            )

        def visit(matrix: jax.Array, left: jax.Array) -> tuple[jax.Array, None]:
            return jax.lax.cond(symmetric & (left < top), lambda m, _: m, fill, matrix, left), None

        return jax.lax.scan(visit, matrix, _starts(columns.size, width))[0], aux

    axes = varying.axes_of(columns) | source.varying_axes
    empty = varying.over(axes, jnp.zeros((rows.size, columns.size), dtype))
    matrix, aux = jax.lax.scan(fill_rows, empty, _starts(rows.size, height))
    return matrix, _join(aux, rows.size)


def _plan_alike(
    sides: list[tuple[VectorFn, Batch]], devices: Devices, factored: bool
) -> list[Vectors]:
    """Plans in which each leaf is factored for both batches or for neither."""
    dense: set[int] = set()
    while True:
        found = [vectors.plan(*side, devices, factored, dense) for side in sides]
        pairs = enumerate(zip(*(x.types for x in found), strict=True))
        unlike = {place for place, (x, y) in pairs if engine.is_lazy(x) != engine.is_lazy(y)}
        if not unlike:
            return found
        dense |= unlike


def cross_gram(
    first: tuple[VectorFn, Batch],
    second: tuple[VectorFn, Batch],
    devices: Devices,
    most_at_once: int | None,
    factored: bool,
) -> tuple[jax.Array, PyTree]:
    """As `gram`, between this device's part of one batch and all of another, with the first's aux.

    A block of the smaller batch is held while the larger streams past. If one block is all of it,
    no vector is computed twice.
    """
    sides = [(fn, batch if batch.size else batch.as_padding()) for fn, batch in (first, second)]
    rows, columns = _plan_alike(sides, devices, factored)
    columns = columns._replace(examples=columns.examples.map_examples(devices.gather))
    if rows.examples.size >= columns.examples.size:
        matrix, aux, _ = _stream(rows, columns, most_at_once)
    else:
        transposed, _, aux = _stream(columns, rows, most_at_once)
        matrix = transposed.T
    height, width = first[1].size, second[1].size * devices.count
    return matrix[:height, :width], jax.tree.map(lambda x: x[:height], aux)


def _stream(
    passing: Vectors, held: Vectors, most_at_once: int | None
) -> tuple[jax.Array, PyTree, PyTree]:
    """The `(passing, held)` matrix, and the aux of each."""
    count, shards = passing.examples.size, schedule.shards(passing.examples.data)
    size = block_size(held, held.examples.size, most_at_once, shifted=False)
    _, lanes, width = schedule.choose(
        (passing.plan, passing.plan), count, 1 if passing.alone else most_at_once, shards
    )
    if most_at_once is None:
        pair_bytes = max(engine.pair_bytes(x.types) for x in (passing, held))
        most = schedule.budget(passing.plan) // (size * pair_bytes)
        width = schedule.even_width(count // lanes, min(width, most))
    window = windows.reader(passing.examples, 1, lanes, width, shards)

    @jax.jit  # So that it is traced once, for its types and for the loop.
    def against_block(start: jax.Array) -> tuple[jax.Array, PyTree, PyTree]:
        block, held_aux = held.of(windows.take(held.examples, start, size))

        def compute(start: Any, _: Any) -> sweep.Window:
            found, aux = passing.of(window(start).map_examples(lambda x: x[:, 0]))
            rows = engine.gram(found, block, passing.dtype), aux
            return Outputs(rows=jax.tree.map(lambda x: x[:, None], rows)), jnp.ones(lanes * width)

        products, aux = sweep.loop(compute, lanes, count // lanes, width, 1).rows
        return products, aux, held_aux

    starts = _starts(held.examples.size, size)
    if len(starts) == 1:
        return against_block(starts[0])

    def step(_: PyTree, start: jax.Array) -> tuple[PyTree, PyTree]:
        products, aux, held_aux = against_block(start)
        return aux, (products.T, held_aux)

    no_aux = outputs.neutral(Outputs(rows=jax.eval_shape(against_block, starts[0])[1])).rows
    aux, blocks = jax.lax.scan(step, no_aux, starts)
    transposed, held_aux = _join(blocks, held.examples.size)
    return transposed.T, aux, held_aux


def _join(stacked: PyTree, count: int) -> PyTree:
    """The rows of the blocks at `_starts`, without those that the last repeats."""

    def join(blocks: jax.Array) -> jax.Array:
        whole = blocks[:-1].reshape((len(blocks) - 1) * blocks.shape[1], *blocks.shape[2:])
        return jnp.concatenate([whole, blocks[-1, len(whole) - count :]])

    return jax.tree.map(join, stacked)


def _starts(count: int, size: int) -> jax.Array:
    """Where each block starts; the last is moved back to fit."""
    return jnp.minimum(jnp.arange(0, count, size, dtype=jnp.int32), count - size)
