"""A vector for each example, made a block of examples at a time, for a Gram matrix."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_sam import _factored as engine
from optax_sam._base import trees, varying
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
    # Their data is `(data, keys)`. Whatever is per example travels so, to be sliced and gathered
    # alike. That goes for keys too, since another device may have been given other ones.
    examples: Batch
    devices: Devices
    alone: bool  # Whether examples must run one at a time.

    @property
    def types(self) -> list[Any]:
        """The leaves of one example's vector."""
        return _in_order(self.plan.results[0])

    @property
    def reasons(self) -> list[str]:
        """Why each leaf is dense, where the engine knows."""
        return _in_order(self.plan.reasons[0])

    @property
    def dtype(self) -> Any:
        return trees.real_dtype([jnp.zeros((), x.dtype) for x in self.types])

    @property
    def varying_axes(self) -> frozenset[Any]:
        return frozenset().union(*map(varying.of_type, jax.tree.leaves(self.types)))

    def run(self, data: PyTree, keys: list[jax.Array]) -> tuple[PyTree, PyTree]:
        """The examples' vectors and aux."""
        pieces = jax.tree.map(lambda x: x[:, None], data), keys
        vectors, aux = self.plan.run(self.devices.local(pieces))
        return _in_order(vectors), aux

    def drop(self, results: tuple[PyTree, PyTree], block: Batch) -> tuple[PyTree, PyTree]:
        """The results for `block`, with zeros for its examples of weight 0."""
        # Even without weights, this gives a vector that all examples share an example axis.
        keep = jnp.ones(block.size, bool) if block.weights is None else block.weights != 0
        vectors, aux = engine.drop_pieces(results, keep)
        # A product over an Explicit axis does not type.
        return jax.tree.map(explicit.unshard, vectors) if self.alone else vectors, aux

    def of(self, block: Batch) -> tuple[PyTree, PyTree]:
        return self.drop(self.run(*block.data), block)


def plan(
    fn: VectorFn, batch: Batch, devices: Devices, factored: bool, dense: Collection[int] = ()
) -> Vectors:
    """Traces `fn`. The leaves at the places in `dense` are not left as factors."""

    def of_piece(piece: tuple[PyTree, list[jax.Array]]) -> tuple[Any, Any]:
        vector, aux = fn(Batch(piece[0], None, piece[1]))
        free = dict(enumerate(jax.tree.leaves(vector)))
        forced = {place: free.pop(place) for place in dense}
        return (free, forced), aux

    indices = jnp.arange(batch.size, dtype=jnp.int32) + devices.index * batch.size
    examples = Batch(devices.local((batch.data, keys_of(batch, indices))), batch.weights, [])
    examples = examples.map_examples(explicit.unshard_rows)
    alone = explicit.mesh_of(batch) is not None
    data, keys = windows.take(examples, 0, 1).data
    _, planned = engine.make_plan(
        of_piece,
        (data, [x[0] for x in keys]),
        factored=factored and not alone,
        objections=[engine.gram_pays, lambda _: "it is dense for the other batch"],
    )
    return Vectors(planned, examples, devices, alone)
