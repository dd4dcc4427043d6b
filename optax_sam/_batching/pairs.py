"""The loops that fill a Gram matrix: a block of vectors is stored, and the others stream past it.

The streaming vectors are computed again for each block, so a block is as large as pays and fits.
"""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam import _factored as engine
from optax_sam._base import hardware, trees, varying
from optax_sam._base.devices import Devices
from optax_sam._base.trees import PyTree
from optax_sam._batching import outputs, schedule, sweep, windows
from optax_sam._batching.outputs import Outputs
from optax_sam._loss.batch import Batch
from optax_sam._loss.settings import Settings

# From a batch of one to a vector, which is any tree, and aux.
VectorFn = Callable[[Batch], tuple[PyTree, PyTree]]
_PAIRS_PER_VECTOR = 8


def keys_of(batch: Batch, indices: jax.Array) -> list[jax.Array]:
    return jax.vmap(lambda index: batch.fold_keys(index).keys)(indices)


def _in_order(leaves: tuple[dict[int, Any], dict[int, Any]]) -> list[Any]:
    by_place = leaves[0] | leaves[1]
    return [by_place[place] for place in sorted(by_place)]


class Vectors(NamedTuple):
    """The planned function of one example, and this device's examples."""

    plan: engine.Plan
    # `examples.data` is `(data, keys, reference index)`, so that all three are sliced and gathered
    # together. Keys are included because each device may have been given different keys.
    examples: Batch
    devices: Devices
    most_at_once: int | None  # The user's limit on the vectors that are computed or stored at once.
    references: list[Any] | None = None  # Vectors to subtract, chosen by the reference index.

    @property
    def types(self) -> list[Any]:
        """The leaves of one example's vector."""
        return _in_order(self.plan.results[0])

    @property
    def dtype(self) -> Any:
        return trees.real_dtype([jnp.zeros((), x.dtype) for x in self.types])

    @property
    def size_in_bytes(self) -> int:
        """The memory that one stored vector takes."""
        return sum(map(engine.bytes_per_example, self.types)) * (2 if self.references else 1) or 1

    @property
    def pair_bytes(self) -> int:
        return engine.pair_bytes(self.types) * (4 if self.references else 1)

    @property
    def cost_in_pairs(self) -> int:
        """How many inner products take as long as computing a vector."""
        return self.plan.operations // max(engine.pair_operations(self.types), 1) + 1

    def run(self, data: PyTree, keys: list[jax.Array]) -> tuple[list[Any], PyTree]:
        """The examples' vectors and aux."""
        examples = jax.tree.map(lambda x: x[:, None], data), keys
        vectors, aux, _ = self.plan.run(self.devices.local(examples))
        return _in_order(vectors), aux

    def less(self, data: PyTree, keys: list[jax.Array], chosen: jax.Array) -> "Vectors":
        """These vectors, each minus the vector of the example in `data` that `chosen` indexes."""
        chosen = self.devices.local(chosen)
        examples = self.examples._replace(data=(*self.examples.data[:2], chosen))
        return self._replace(examples=examples, references=self.run(data, keys)[0])

    def gathered(self) -> "Vectors":
        return self._replace(examples=self.examples.map_examples(self.devices.gather))

    def of(self, block: Batch) -> tuple[list[Any], PyTree]:
        """The vectors and aux of some of the examples, with zeros for those of weight 0."""
        data, keys, chosen = block.data
        vectors, aux = self.run(data, keys)
        if self.references:
            vectors = engine.subtract_rows(vectors, self.references, chosen)
        # Even without weights, this gives a vector that all examples share an example axis.
        keep = jnp.ones(block.size, bool) if block.weights is None else block.weights != 0
        vectors, aux = engine.drop_examples((vectors, aux), keep)
        return engine.for_gram(vectors), aux


def plan(
    fn: VectorFn,
    batch: Batch,
    devices: Devices,
    settings: Settings,
    partners: int,
    dense: Collection[int] = (),
) -> Vectors:
    """Traces `fn`, for products with `partners` other vectors. Leaves in `dense` stay dense."""

    def of_example(example: tuple[PyTree, list[jax.Array]]) -> tuple[Any, Any]:
        vector, aux = fn(Batch(example[0], None, example[1]))
        free = dict(enumerate(jax.tree.leaves(vector)))
        forced = {place: free.pop(place) for place in dense}
        return (free, forced), aux

    indices = jnp.arange(batch.size, dtype=jnp.int32) + devices.index * batch.size
    examples = Batch(devices.local((batch.data, keys_of(batch, indices), None)), batch.weights, [])
    data, keys, _ = windows.take(examples, 0, 1).data
    _, planned = engine.make_plan(
        of_example,
        (data, [x[0] for x in keys]),
        factored=settings.factored,
        objections=[
            functools.partial(engine.gram_objection, partners),
            lambda _: "it is dense for the other batch",
        ],
        may_doubt=False,
    )
    return Vectors(planned, examples, devices, settings.microbatch_size)


class References(NamedTuple):
    """Examples whose vectors are subtracted from the others' before any product is taken.

    A large component that all vectors share then cancels in the factors, not in the matrix.
    """

    data: PyTree  # The same on every device.
    chosen: jax.Array  # For each of this device's examples, the index of its reference.


def block_size(source: Vectors, count: int) -> int:
    """How many of `count` examples to compute side by side."""
    budget = hardware.gram_budget()
    most = min(budget // source.plan.bytes_per_example, math.isqrt(budget // source.pair_bytes))
    return schedule.best_width(count, min(most, source.most_at_once or most))


def _most_stored(source: Vectors, width: int) -> int:
    """How many vectors fit in a block that is multiplied by `width` others at a time."""
    devices = source.devices.count * schedule.device_count(source.examples.data)
    fit = source.most_at_once or hardware.storage_budget(devices) // source.size_in_bytes
    return min(fit, hardware.gram_budget() // (width * source.pair_bytes))


def _zeros(types: PyTree, count: int) -> PyTree:
    """Zeros to hold `count` examples' results, given the types of a few examples' results."""

    def room(x: jax.Array, axis: int | None) -> jax.Array:
        if axis is None:
            return x
        return jnp.broadcast_to(x[:1], (count, *x.shape[1:]))

    leaves, structure = jax.tree.flatten(outputs.neutral(Outputs(rows=types)).rows)
    return jax.tree.unflatten(structure, map(room, leaves, engine.leaf_axes(types)))


def _store(block: PyTree, results: PyTree, start: jax.Array) -> PyTree:
    """Writes examples' results from row `start` on, dropping rows that fall outside the block."""

    def write(old: jax.Array, new: jax.Array, axis: int | None) -> jax.Array:
        if axis is None:
            return new
        rows = old.at[start + jnp.arange(len(new), dtype=start.dtype)]
        return rows.set(new, mode="drop", wrap_negative_indices=False)

    leaves, structure = jax.tree.flatten(block)
    written = map(write, leaves, jax.tree.leaves(results), engine.leaf_axes(block))
    return jax.tree.unflatten(structure, written)


def _reader(source: Vectors, width: int) -> tuple[Callable[[Any], PyTree], PyTree]:
    """A function from a start index to the results of `width` examples, and their types."""
    read = jax.jit(lambda start: source.of(windows.take(source.examples, start, width)))
    return read, jax.eval_shape(read, jnp.zeros((), jnp.int32))


def _symmetric(source: Vectors) -> tuple[jax.Array, PyTree]:
    """The Gram matrix of one device's examples, and aux. Only the lower triangle is computed.

    For each block, the examples from its first onwards stream past, and fill the block as they go.
    """
    count = source.examples.size
    width = block_size(source, count)
    schedule.record(schedule.Loop(source.plan, count, width, fills_gram=True))
    if width == count:
        found, aux = source.of(source.examples)
        return engine.gram(found, found, source.dtype), aux

    # A larger block would waste more products above the diagonal than it saves in vectors.
    most = min(math.isqrt(count * source.cost_in_pairs), _most_stored(source, width))
    starts = _starts(count, width)
    per_block = schedule.even_width(len(starts), most // width)
    size = per_block * width
    steps = [(i * width, start) for i in range(0, len(starts), per_block) for start in starts[i:]]
    read, (vector_types, aux_types) = _reader(source, width)

    def step(state: PyTree, place: Any) -> tuple[PyTree, None]:
        (block, matrix, aux), (first, start) = state, place
        found, new_aux = read(start)
        block = _store(block, found, start - first)
        products = engine.gram(found, block, source.dtype)
        matrix = jax.lax.dynamic_update_slice(matrix, products, (start, first))
        return (block, matrix, _store(aux, new_aux, start)), None

    block = _zeros(vector_types, size)
    matrix = jnp.zeros((count, steps[-1][0] + size), source.dtype)
    state = block, varying.over(varying.axes_of(block), matrix), _zeros(aux_types, count)
    (_, matrix, aux), _ = jax.lax.scan(step, state, np.array(steps, np.int32))
    matrix = matrix[:, :count]
    return jnp.where(jnp.tri(count, dtype=bool), matrix, matrix.T), aux


def gram(
    fn: VectorFn,
    batch: Batch,
    devices: Devices,
    settings: Settings,
    references: References | None = None,
) -> tuple[jax.Array, PyTree]:
    """The real inner products of this device's examples' vectors with every device's.

    `fn` maps a batch of one to a vector, which is any tree, and aux. An example of weight 0 has
    the zero vector. Returns the `(local, global)` matrix, and aux with an example axis.
    """
    if not batch.size:
        matrix, aux = gram(fn, batch.as_padding(), devices, settings)
        return matrix[:0, :0], jax.tree.map(lambda x: x[:0], aux)

    source = plan(fn, batch, devices, settings, batch.size * devices.count)
    if references is not None:
        count = len(jax.tree.leaves(references.data)[0])
        keys = keys_of(batch, jnp.zeros(count, jnp.int32))
        source = source.less(references.data, keys, references.chosen)
    if devices.count == 1:
        return _symmetric(source)
    transposed, _, aux = _stream(source.gathered(), source)
    return transposed.T, aux


def _plan_alike(
    sides: list[tuple[VectorFn, Batch]], devices: Devices, settings: Settings
) -> list[Vectors]:
    """Plans in which each leaf is factored for both batches or for neither."""
    dense: set[int] = set()
    partners = min(batch.size for _, batch in sides) * devices.count
    while True:
        found = [plan(*side, devices, settings, partners, dense) for side in sides]
        pairs = enumerate(zip(*(x.types for x in found), strict=True))
        unlike = {place for place, (x, y) in pairs if engine.is_lazy(x) != engine.is_lazy(y)}
        if not unlike:
            return found
        dense |= unlike


def cross_gram(
    first: tuple[VectorFn, Batch],
    second: tuple[VectorFn, Batch],
    devices: Devices,
    settings: Settings,
) -> tuple[jax.Array, PyTree]:
    """As `gram`, between this device's part of one batch and all of another, with the first's aux.

    A block of the smaller batch is held while the larger streams past. If one block is all of it,
    no vector is computed twice.
    """
    sides = [(fn, batch if batch.size else batch.as_padding()) for fn, batch in (first, second)]
    rows, columns = _plan_alike(sides, devices, settings)
    columns = columns.gathered()
    if rows.examples.size >= columns.examples.size:
        matrix, aux, _ = _stream(rows, columns)
    else:
        transposed, _, aux = _stream(columns, rows)
        matrix = transposed.T
    height, width = first[1].size, second[1].size * devices.count
    return matrix[:height, :width], jax.tree.map(lambda x: x[:height], aux)


def _stream(passing: Vectors, held: Vectors) -> tuple[jax.Array, PyTree, PyTree]:
    """The `(passing, held)` matrix, and the aux of each."""
    count, devices = passing.examples.size, schedule.device_count(passing.examples.data)
    total, most_at_once = held.examples.size, held.most_at_once
    at_once = block_size(held, total)
    most = schedule.budget(passing.plan) // passing.plan.bytes_per_example
    most = min(most, hardware.gram_budget() // (at_once * max(passing.pair_bytes, held.pair_bytes)))
    shards = math.gcd(count, devices, most_at_once or 0)
    most = min(most, (most_at_once or count) // shards)
    width = schedule.best_width(count // shards, most)
    # Past this size, computing the passing vectors is a small part of the work.
    most = min(_PAIRS_PER_VECTOR * passing.cost_in_pairs, _most_stored(held, width))
    size = schedule.even_width(total, max(most, at_once))
    at_once = schedule.best_width(size, at_once)
    window = windows.reader(passing.examples, 1, shards, width, devices)
    read, types = _reader(held, at_once)

    def stored(first: jax.Array) -> PyTree:
        if at_once == size:
            return read(first)

        def step(block: PyTree, start: Any) -> tuple[PyTree, None]:
            return _store(block, read(first + start), start), None

        return jax.lax.scan(step, _zeros(types, size), _starts(size, at_once))[0]

    @jax.jit  # So that it is traced once, for its types and for the loop.
    def against_block(start: jax.Array) -> tuple[jax.Array, PyTree, PyTree]:
        block, held_aux = stored(start)

        def compute(start: Any, _: Any) -> outputs.Window:
            found, aux = passing.of(window(start).map_examples(lambda x: x[:, 0]))
            rows = engine.gram(found, block, passing.dtype), aux
            results = Outputs(rows=jax.tree.map(lambda x: x[:, None], rows))
            return outputs.Window(results, jnp.ones(shards * width))

        products, aux = sweep.loop(compute, shards, count // shards, width, 1)[0].rows
        return products, aux, held_aux

    starts = _starts(total, size)
    if len(starts) == 1:
        return against_block(starts[0])

    def step(_: PyTree, start: Any) -> tuple[PyTree, PyTree]:
        products, aux, held_aux = against_block(start)
        return aux, (products.T, held_aux)

    no_aux = outputs.neutral(Outputs(rows=jax.eval_shape(against_block, starts[0])[1])).rows
    aux, blocks = jax.lax.scan(step, no_aux, starts)
    transposed, held_aux = windows.join(blocks, total)
    return transposed.T, aux, held_aux


def _starts(count: int, size: int) -> np.ndarray:
    """Where each block starts; the last is moved back to fit."""
    return np.minimum(np.arange(0, count, size, dtype=np.int32), count - size)
