"""A gradient's direction in a few thousand numbers, to compare it with the next one."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from optax_sam._base import trees
from optax_sam._base.trees import PyTree
from optax_sam._batching import explicit

# Checkpoints hold a sketch, so its size is fixed.
SIZE = 4096
_MOST_LEAVES = 64
# Its multiples spread evenly over a leaf, and fall into step with no axis.
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def _entries(leaf: jax.Array, count: int) -> jax.Array:
    leaf = jnp.atleast_1d(leaf)
    positions = (np.arange(count) * _GOLDEN_RATIO % 1 * leaf.size).astype(np.int64)
    at, mesh = leaf.at[np.unravel_index(positions, leaf.shape)], explicit.mesh_of(leaf)
    entries = at.get(out_sharding=None if mesh is None else NamedSharding(mesh, PartitionSpec()))
    return entries.real + entries.imag


def of(grads: PyTree) -> jax.Array:
    """A unit vector, or zero. Two sketches' product estimates the cosine of their gradients."""
    dtype = trees.real_dtype(grads)
    leaves = [x for x in jax.tree.leaves(trees.widen(grads)) if x.size]
    leaves = sorted(leaves, key=lambda x: -x.size)[:_MOST_LEAVES]
    if not leaves:
        return jnp.zeros(SIZE, dtype)
    norms = jnp.array([trees.overflow_free_leaf_norm(x) for x in leaves], dtype)[:, None]
    rows = jnp.array([_entries(x, SIZE // len(leaves)) for x in leaves], dtype)
    # Each leaf counts by its true norm: a few entries misjudge a sparse one, such as an embedding.
    rows /= trees.as_divisor(norms)
    rows /= trees.as_divisor(jnp.linalg.norm(rows, axis=1, keepdims=True))
    flat = (rows * (norms / trees.unit_scale(norms))).ravel()
    return jnp.pad(flat / trees.as_divisor(jnp.linalg.norm(flat)), (0, SIZE - flat.size))
