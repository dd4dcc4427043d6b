"""Trees that the user gives in the shape of the parameters, as vectors."""

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import checks, leaves
from optax_sam._base.trees import PyTree
from optax_sam.sharpness import _compiled
from optax_sam.sharpness._landscape import Landscape


def _by_path(tree: PyTree) -> dict[str, jax.Array]:
    # An nnx.State has the same paths whether or not its arrays are wrapped in variables.
    return {
        jax.tree_util.keystr(path).removesuffix(".value"): x
        for path, x in jax.tree.leaves_with_path(leaves.trainable(tree))
    }


def layout(tree: PyTree) -> dict[str, tuple[int, ...]]:
    return {path: x.shape for path, x in _by_path(tree).items()}


def _measured(landscape: Landscape, tree: PyTree) -> dict[str, jax.Array]:
    """The leaves of `tree`, but for those that a mask holds fixed."""
    fixed = layout(landscape.params).keys() - layout(landscape.trainable).keys()
    return {path: x for path, x in _by_path(tree).items() if path not in fixed}


def vectors(landscape: Landscape, name: str, given: PyTree) -> jax.Array | None:
    """The rows of one tree, a list of trees or a tree with a leading axis; None for any other."""
    expected = _by_path(landscape.trainable)

    def stacks_of(tree: PyTree) -> list[jax.Array] | None:
        found = _measured(landscape, tree)
        if found.keys() != expected.keys():
            return None
        for path, like in expected.items():
            if jnp.iscomplexobj(found[path]) and not jnp.iscomplexobj(like):
                raise TypeError(
                    f"{name}{path} is {found[path].dtype}, but params{path} is real. Pass its "
                    "real part."
                )
        for leading in (), next(iter(found.values())).shape[:1]:
            if all(found[path].shape == leading + x.shape for path, x in expected.items()):
                return [found[path] if leading else found[path][None] for path in expected]
        return None

    parts = [stacks_of(given)]
    if parts[0] is None and isinstance(given, (list, tuple)):
        parts = [stacks_of(tree) for tree in given]
    if not parts or any(part is None for part in parts):
        return None
    to_rows = _compiled.jit(jax.vmap(landscape.coordinates.to_vector))
    return jnp.concatenate([to_rows(part) for part in parts])


def preconditioner(landscape: Landscape, given: PyTree) -> jax.Array:
    """The diagonal, with a complex parameter's entry for both of its parts."""
    expected, found = _by_path(landscape.trainable), _measured(landscape, given)
    if {path: x.shape for path, x in found.items()} != layout(landscape.trainable):
        raise ValueError(
            f"preconditioner must be a floating tree shaped like params, "
            f"{layout(landscape.trainable)}, got {layout(given) or checks.describe(given)}. For "
            "Adam, pass sqrt(nu) + eps, with nu corrected for its bias."
        )
    entries = []
    for path, like in expected.items():
        x = found[path]
        if jnp.iscomplexobj(x):
            raise TypeError(f"preconditioner{path} is {x.dtype}. Pass its real part.")
        if not checks.is_traced(x) and not np.all(np.isfinite(x) & (np.asarray(x) > 0)):
            raise ValueError(
                f"preconditioner{path} must be positive and finite, but has values from "
                f"{np.min(x)} to {np.max(x)}. Add the optimizer's eps."
            )
        entries.append(x * (1 + 1j) if jnp.iscomplexobj(like) else x)
    return _compiled.jit(landscape.coordinates.to_vector)(entries)
