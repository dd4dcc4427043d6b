"""A tree of parameters as one real vector."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from optax_sam._base import real_vectors, trees
from optax_sam._base.trees import PyTree
from optax_sam._batching import explicit


@dataclasses.dataclass(frozen=True)
class Coordinates:
    """Converts between a tree and one real vector. On a mesh with Explicit axes, each device holds
    the whole vector, and trees are sharded."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]
    mesh: Any
    specs: tuple[PartitionSpec, ...]

    @classmethod
    def of(cls, tree: PyTree) -> "Coordinates":
        arrays, structure = jax.tree.flatten(tree)
        leaves = tuple(jax.ShapeDtypeStruct(x.shape, trees.wide_dtype(x.dtype)) for x in arrays)
        return cls(structure, leaves, explicit.mesh_of(arrays), explicit.specs_of(tuple(arrays)))

    @property
    def epsilon(self) -> float:
        return max(float(jnp.finfo(x.dtype).eps) for x in self.leaves)

    @functools.partial(jax.jit, static_argnums=0)
    def to_vector(self, tree: PyTree) -> jax.Array:
        pairs = zip(jax.tree.leaves(tree), self.leaves, strict=True)
        return real_vectors.of_tree([explicit.unshard(x).astype(like.dtype) for x, like in pairs])

    @functools.partial(jax.jit, static_argnums=0)
    def to_tree(self, vector: jax.Array) -> PyTree:
        """The tree of a vector, or a tree with a leading axis for a stack of vectors."""
        arrays, leading = real_vectors.to_tree(vector, self.leaves), [None] * (vector.ndim - 1)
        if self.mesh is not None:
            specs = [PartitionSpec(*leading, *spec) for spec in self.specs]
            arrays = map(functools.partial(explicit.place, mesh=self.mesh), arrays, specs)
        return jax.tree.unflatten(self.structure, arrays)

    def modulus(self, vector: jax.Array) -> jax.Array:
        """At each coordinate, the absolute value of the parameter that it belongs to."""
        if not any(x.dtype.kind == "c" for x in self.leaves):
            return jnp.abs(vector)
        arrays = real_vectors.to_tree(vector, self.leaves)
        return real_vectors.of_tree([[jnp.abs(x)] * (1 + jnp.iscomplexobj(x)) for x in arrays])
