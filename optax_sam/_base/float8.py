"""The scales of float8 layers, which sit among the parameters without being any.

What differentiation returns for a scale is not a gradient but its next value, which is made of the
largest magnitudes that the pass has seen. No arithmetic on gradients may touch it.
"""

import jax

from optax_sam._base.trees import PyTree

# Flax's name for the collection that holds them.
COLLECTION = "_overwrite_with_gradient"


def _is_scale(path: jax.tree_util.KeyPath) -> bool:
    return jax.tree_util.DictKey(COLLECTION) in path


def scales(tree: PyTree) -> PyTree:
    """The part of a tree like the parameters that holds scales."""
    return jax.tree.map_with_path(lambda path, x: x if _is_scale(path) else None, tree)


def without_scales(tree: PyTree) -> PyTree:
    """The other part."""
    return jax.tree.map_with_path(lambda path, x: None if _is_scale(path) else x, tree)
