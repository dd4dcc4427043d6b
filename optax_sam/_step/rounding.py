"""Adds a perturbation to parameters of any precision."""

from typing import Any

import jax
import jax.numpy as jnp

from optax_sam._base import leaves, trees
from optax_sam._base.trees import PyTree


def add(params: PyTree, eps: PyTree) -> PyTree:
    """`params + eps`, formed in float32 at least. `eps` may leave leaves out."""

    def add_leaf(step: jax.Array, w: jax.Array) -> jax.Array:
        moved = trees.add(w, step)
        if moved.dtype != w.dtype:
            # XLA may skip a mere cast, which would make the result depend on the compiler.
            moved = jax.lax.reduce_precision(moved, 8, jnp.finfo(w.dtype).nmant)
        return moved.astype(w.dtype)

    return leaves.merge(jax.tree.map(add_leaf, eps, leaves.restrict(params, eps)), params)


def coarse_leaves(params: PyTree) -> list[tuple[str, Any]]:
    """The paths and dtypes of leaves too coarse to take a small perturbation."""
    return [
        (jax.tree_util.keystr(path), w.dtype)
        for path, w in jax.tree.leaves_with_path(params)
        if w.dtype != trees.wide_dtype(w.dtype)
    ]
