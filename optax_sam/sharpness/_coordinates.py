"""A tree of parameters as one real vector, in float32 at least."""

import itertools

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from optax_sam._base import trees
from optax_sam._base.trees import PyTree
from optax_sam._batching import explicit


class Coordinates:
    """The layout of one tree. A complex leaf lies as its real parts, then its imaginary parts.

    On a mesh with Explicit axes, each device holds the whole vector, and trees are sharded.
    """

    def __init__(self, tree: PyTree) -> None:
        arrays, self._structure = jax.tree.flatten(tree)
        self._leaves = [jax.ShapeDtypeStruct(x.shape, trees.wide_dtype(x.dtype)) for x in arrays]
        self._sizes = [x.size * (2 if jnp.iscomplexobj(x) else 1) for x in arrays]
        self._mesh, self._specs = explicit.mesh_of(arrays), explicit.specs_of(arrays)
        self.size = sum(self._sizes)
        self.dtype = trees.real_dtype(tree)
        self.epsilon = max(float(jnp.finfo(x.dtype).eps) for x in self._leaves)

    def to_vector(self, tree: PyTree) -> jax.Array:
        pieces = []
        for x, like in zip(jax.tree.leaves(tree), self._leaves, strict=True):
            x = explicit.unshard(x)
            pieces += [x.real, x.imag] if like.dtype.kind == "c" else [x]
        return jnp.concatenate([piece.astype(self.dtype).ravel() for piece in pieces])

    def to_tree(self, vector: jax.Array) -> PyTree:
        """The tree of a vector, or a tree with a leading axis for a stack of vectors."""
        arrays = jax.tree.leaves(self.to_whole_tree(vector))
        if self._mesh is not None:
            leading = [None] * (vector.ndim - 1)
            arrays = [
                explicit.place(x, PartitionSpec(*leading, *spec), self._mesh)
                for x, spec in zip(arrays, self._specs, strict=True)
            ]
        return jax.tree.unflatten(self._structure, arrays)

    def to_whole_tree(self, vector: jax.Array) -> PyTree:
        """The same, without the leaves' sharding."""
        pieces = jnp.split(vector, list(itertools.accumulate(self._sizes[:-1])), axis=-1)
        arrays = []
        for piece, like in zip(pieces, self._leaves, strict=True):
            if like.dtype.kind == "c":
                piece = jax.lax.complex(*jnp.split(piece, 2, axis=-1))
            arrays.append(piece.astype(like.dtype).reshape(vector.shape[:-1] + like.shape))
        return jax.tree.unflatten(self._structure, arrays)

    def modulus(self, vector: jax.Array) -> jax.Array:
        """At each coordinate, the absolute value of the parameter that it belongs to."""
        if not any(x.dtype.kind == "c" for x in self._leaves):
            return jnp.abs(vector)

        def both_parts(x: jax.Array) -> jax.Array:
            size = jnp.abs(x)
            return jax.lax.complex(size, size) if jnp.iscomplexobj(x) else size

        return self.to_vector(jax.tree.map(both_parts, self.to_whole_tree(vector)))
