"""The loop over pairs of microbatches that fills a Gram matrix."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_sam import _factored as engine
from optax_sam._base import hardware, trees, varying
from optax_sam._base.devices import Devices
from optax_sam._base.trees import PyTree
from optax_sam._batching import explicit, schedule, windows
from optax_sam._loss.batch import Batch


class References(NamedTuple):
    """Examples whose vectors are subtracted from the others' before any product is taken.

    A large part that all vectors share then cancels in the factors, not in the matrix.
    """

    data: PyTree  # The same on every device.
    chosen: jax.Array  # For each of this device's examples, the one to subtract.


def gram(
    fn: Callable[[Batch], tuple[PyTree, PyTree]],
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

    def of_piece(piece: tuple[PyTree, list[jax.Array]]) -> tuple[Any, Any]:
        vector, aux = fn(Batch(piece[0], None, piece[1]))
        return (vector,), aux

    def run(data: PyTree, keys: list[jax.Array]) -> tuple[PyTree, PyTree]:
        (vectors,), aux = plan.run(devices.local((jax.tree.map(lambda x: x[:, None], data), keys)))
        return vectors, aux

    def keys_of(indices: jax.Array) -> list[jax.Array]:
        return jax.vmap(lambda index: batch.fold_keys(index).keys)(indices)

    indices = jnp.arange(batch.size, dtype=jnp.int32) + devices.index * batch.size
    chosen = None if references is None else references.chosen
    # Whatever is per example travels as data, so that it is sliced and gathered alike. That
    # goes for keys too, since another device may have been given other ones.
    rows = Batch(devices.local((batch.data, keys_of(indices), chosen)), batch.weights, [])
    rows = rows.map_examples(explicit.unshard_rows)
    columns = rows.map_examples(devices.gather)
    alone = explicit.mesh_of(batch) is not None
    first = windows.take(rows, 0, 1).data
    _, plan = engine.make_plan(
        of_piece,
        (first[0], [keys[0] for keys in first[1]]),
        factored=factored and not alone,
        objections=[engine.gram_pays],
    )
    types = jax.tree.leaves(plan.results[0], is_leaf=engine.is_lazy)
    dtype = trees.real_dtype([jnp.zeros((), x.dtype) for x in types])
    if most_at_once is None:
        pair_bytes = engine.pair_bytes(types) * (1 if references is None else 4)
        budget = hardware.gram_budget()
        most_at_once = min(budget // plan.bytes_per_piece, math.isqrt(budget // pair_bytes))
    height, width = (
        schedule.even_width(b.size, 1 if alone else most_at_once) for b in (rows, columns)
    )
    if references is not None:
        count = len(jax.tree.leaves(references.data)[0])
        offsets, _ = run(references.data, keys_of(jnp.zeros(count, jnp.int32)))

    def block(source: Batch, start: Any, size: int) -> tuple[PyTree, PyTree]:
        (data, keys, chosen), weights, _ = windows.take(source, start, size)
        vectors, aux = run(data, keys)
        if references is not None:
            vectors = engine.subtract_rows(vectors, offsets, chosen)
        # Even without weights, this gives a vector that all examples share an example axis.
        keep = jnp.ones(size, bool) if weights is None else weights != 0
        vectors, aux = engine.drop_pieces((vectors, aux), keep)
        if alone:  # A product over an Explicit axis does not type.
            vectors = jax.tree.map(explicit.unshard, vectors)
        return vectors, aux

    if width == height == columns.size:
        vectors, aux = block(rows, 0, height)
        return engine.gram(vectors, vectors, dtype), aux

    symmetric = rows.size == columns.size

    def fill_rows(matrix: jax.Array, top: jax.Array) -> tuple[jax.Array, PyTree]:
        vectors, aux = block(rows, top, height)

        def fill(matrix: jax.Array, left: jax.Array) -> jax.Array:
            products = engine.gram(vectors, block(columns, left, width)[0], dtype)
            matrix = jax.lax.dynamic_update_slice(matrix, products, (top, left))
            return (
                jax.lax.dynamic_update_slice(matrix, products.T, (left, top))
                if symmetric
                else matrix
            )

        def visit(matrix: jax.Array, left: jax.Array) -> tuple[jax.Array, None]:
            return jax.lax.cond(symmetric & (left < top), lambda m, _: m, fill, matrix, left), None

        return jax.lax.scan(visit, matrix, _starts(columns.size, width))[0], aux

    axes = varying.axes_of(columns).union(*(varying.of_type(x) for x in jax.tree.leaves(types)))
    empty = varying.over(axes, jnp.zeros((rows.size, columns.size), dtype))
    matrix, aux = jax.lax.scan(fill_rows, empty, _starts(rows.size, height))

    def join(blocks: jax.Array) -> jax.Array:
        whole = blocks[:-1].reshape((len(blocks) - 1) * height, *blocks.shape[2:])
        return jnp.concatenate([whole, blocks[-1, len(whole) - rows.size :]])

    return matrix, jax.tree.map(join, aux)


def _starts(count: int, size: int) -> jax.Array:
    """Where each block starts; the last is moved back to fit."""
    return jnp.minimum(jnp.arange(0, count, size, dtype=jnp.int32), count - size)
