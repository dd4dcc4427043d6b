"""Trees that the user gives in the shape of the parameters, as vectors."""

import jax
import jax.numpy as jnp

from optax_sam._base import leaves
from optax_sam._base.trees import PyTree
from optax_sam.sharpness._landscape import Landscape


def by_path(tree: PyTree) -> dict[str, jax.Array]:
    # An nnx.State has the same paths whether or not its arrays are wrapped in variables.
    return {
        jax.tree_util.keystr(path).removesuffix(".value"): x
        for path, x in jax.tree.leaves_with_path(leaves.trainable(tree))
    }


def measured(landscape: Landscape, tree: PyTree) -> dict[str, jax.Array]:
    """The leaves of `tree`, but for those that a mask holds fixed."""
    fixed = by_path(landscape.params).keys() - by_path(landscape.trainable).keys()
    return {path: x for path, x in by_path(tree).items() if path not in fixed}


def vectors(
    landscape: Landscape, name: str, given: PyTree, most: int, wanted: str, advice: str
) -> jax.Array:
    """Up to `most` rows, from one tree, a list of trees or a tree with a leading axis."""
    expected = by_path(landscape.trainable)

    def rows_of(tree: PyTree) -> jax.Array | None:
        found = measured(landscape, tree)
        if found.keys() != expected.keys():
            return None
        for path, like in expected.items():
            if jnp.iscomplexobj(found[path]) and not jnp.iscomplexobj(like):
                raise TypeError(f"{name}{path} is complex, but params{path} is real. Pass .real.")
        for leading in (), next(iter(found.values())).shape[:1]:
            if all(found[path].shape == leading + x.shape for path, x in expected.items()):
                stacks = [found[path] if leading else found[path][None] for path in expected]
                return jax.vmap(landscape.coordinates.to_vector)(stacks)
        return None

    parts = [rows_of(given)]
    if parts[0] is None and isinstance(given, (list, tuple)):
        parts = [rows_of(tree) for tree in given]
    rows = [x for x in parts if x is not None]
    if len(rows) < len(parts) or not 0 < sum(map(len, rows)) <= most:
        shapes, got = (jax.tree.map(jnp.shape, x) for x in (expected, by_path(given)))
        raise ValueError(f"{name} must {wanted} shaped like params, {shapes}, got {got}. {advice}")
    return jnp.concatenate(rows)
