"""A tree of floating arrays as one real vector, in float32 at least.

A complex leaf is stored as its real parts, followed by its imaginary parts.
"""

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import trees
from optax_sam._base.trees import PyTree


def _length(x: jax.Array) -> int:
    return x.size * (2 if x.dtype.kind == "c" else 1)


def size(tree: PyTree) -> int:
    return sum(map(_length, jax.tree.leaves(tree)))


def of_tree(tree: PyTree) -> jax.Array:
    pieces = [(x.real, x.imag) if jnp.iscomplexobj(x) else x for x in jax.tree.leaves(tree)]
    dtype = trees.real_dtype(tree)
    return jnp.concatenate([jnp.ravel(x).astype(dtype) for x in jax.tree.leaves(pieces)])


def to_tree(vector: jax.Array, like: PyTree) -> PyTree:
    """The inverse of `of_tree`. A stack of vectors gives leaves with a leading axis."""
    leaves, structure = jax.tree.flatten(like)

    def to_leaf(piece: jax.Array, x: jax.Array) -> jax.Array:
        piece = jax.lax.complex(*jnp.split(piece, 2, axis=-1)) if x.dtype.kind == "c" else piece
        return piece.astype(trees.wide_dtype(x.dtype)).reshape(vector.shape[:-1] + x.shape)

    pieces = jnp.split(vector, np.cumsum([_length(x) for x in leaves[:-1]], dtype=int), axis=-1)
    return jax.tree.unflatten(structure, map(to_leaf, pieces, leaves))
