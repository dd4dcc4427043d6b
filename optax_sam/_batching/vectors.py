"""A vector for each example, made a block of examples at a time, for a Gram matrix."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_sam import _factored as engine
from optax_sam._base import trees
from optax_sam._base.devices import Devices
from optax_sam._base.trees import PyTree
from optax_sam._batching import explicit, windows
from optax_sam._loss.batch import Batch

# From a batch of one to a vector, which is any tree, and aux.
VectorFn = Callable[[Batch], tuple[PyTree, PyTree]]


def keys_of(batch: Batch, indices: jax.Array) -> list[jax.Array]:
    return jax.vmap(lambda index: batch.fold_keys(index).keys)(indices)


def _in_order(parts: tuple[dict[int, Any], dict[int, Any]]) -> list[Any]:
    by_place = parts[0] | parts[1]
    return [by_place[place] for place in sorted(by_place)]


class Vectors(NamedTuple):
    """The planned function of one example, and this device's examples."""

    plan: engine.Plan
    # Their data is `(data, keys, reference)`. Whatever is per example travels so, to be sliced and
    # gathered alike. That goes for keys too, since another device may have been given other ones.
    examples: Batch
    devices: Devices
    alone: bool  # Whether examples must run one at a time.
    references: list[Any] | None = None  # Each example's vector is less the one that it names.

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
        vectors, aux = self.plan.run(self.devices.local(examples))
        return _in_order(vectors), aux

    def less(self, data: PyTree, keys: list[jax.Array], chosen: jax.Array) -> "Vectors":
        """These vectors, each less that of the example in `data` that `chosen` names for it."""
        chosen = explicit.unshard_rows(self.devices.local(chosen))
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
        # A product over an Explicit axis does not type.
        vectors = jax.tree.map(explicit.unshard, vectors) if self.alone else vectors
        return engine.for_gram(vectors), aux


def plan(
    fn: VectorFn, batch: Batch, devices: Devices, factored: bool, dense: Collection[int] = ()
) -> Vectors:
    """Traces `fn`. The leaves at the places in `dense` are not left as factors."""

    def of_example(example: tuple[PyTree, list[jax.Array]]) -> tuple[Any, Any]:
        vector, aux = fn(Batch(example[0], None, example[1]))
        free = dict(enumerate(jax.tree.leaves(vector)))
        forced = {place: free.pop(place) for place in dense}
        return (free, forced), aux

    indices = jnp.arange(batch.size, dtype=jnp.int32) + devices.index * batch.size
    examples = Batch(devices.local((batch.data, keys_of(batch, indices), None)), batch.weights, [])
    examples = examples.map_examples(explicit.unshard_rows)
    alone = explicit.mesh_of(batch) is not None
    data, keys, _ = windows.take(examples, 0, 1).data
    _, planned = engine.make_plan(
        of_example,
        (data, [x[0] for x in keys]),
        factored=factored and not alone,
        objections=[engine.gram_pays, lambda _: "it is dense for the other batch"],
    )
    return Vectors(planned, examples, devices, alone)
