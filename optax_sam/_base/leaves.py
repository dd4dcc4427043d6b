"""Which leaves of a parameter tree have gradients, and which of those are perturbed.

A part of a tree is the same tree with `None` in place of the leaves left out.
"""

import numbers
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import checks, float8
from optax_sam._base.trees import PyTree

Mask = PyTree | Callable[[PyTree], PyTree]


def _is_none(x: Any) -> bool:
    return x is None


def _is_number(x: Any) -> bool:
    return isinstance(x, numbers.Number) and not isinstance(x, bool)


def _holds_settings(params: PyTree) -> bool:
    """Whether Python scalars in this tree are settings, such as an Equinox dropout rate.

    `jax.grad` takes a Python float for a parameter, but rejects a tree that also holds
    functions or flags. In such a tree, as in any Equinox model, only the arrays are parameters.
    """
    module = getattr(sys.modules.get("equinox"), "Module", ())
    nodes = jax.tree.leaves(params, is_leaf=lambda x: isinstance(x, module))
    return not all(checks.is_array(x) or _is_number(x) for x in nodes)


def looks_filtered(params: PyTree) -> bool:
    """Whether `params` is a model object with gaps and no settings, as `eqx.filter` leaves it."""
    has_gaps = any(map(_is_none, jax.tree.leaves(params, is_leaf=_is_none)))
    return callable(params) and has_gaps and all(map(checks.is_array, jax.tree.leaves(params)))


def trainable(params: PyTree) -> PyTree:
    """The part of `params` that can be differentiated: its floating and complex leaves."""
    settings = _holds_settings(params)

    def keep(x: Any) -> jax.Array | None:
        numeric = checks.is_array(x) or (_is_number(x) and not settings)
        if not numeric or checks.is_key(x) or getattr(x, "dtype", None) == jax.dtypes.float0:
            return None
        return jnp.asarray(x) if jnp.issubdtype(jnp.result_type(x), jnp.inexact) else None

    return jax.tree.map(keep, params)


def require_trainable(params: PyTree, name: str = "params") -> PyTree:
    """As `trainable`, but an error if there is nothing to differentiate."""
    part = trainable(params)
    if not jax.tree.leaves(part):
        raise ValueError(
            f"{name} has no floating leaf, got {checks.describe(params)}. "
            "Pass a tree of floating arrays, such as jnp.array([1.0])."
        )
    return part


def merge(part: PyTree, whole: PyTree) -> PyTree:
    """`whole`, with the leaves that `part` has in place of its own."""
    return jax.tree.map(lambda new, old: old if new is None else new, part, whole, is_leaf=_is_none)


def restrict(tree: PyTree, part: PyTree) -> PyTree:
    """The leaves of `tree` at the places where `part` has one."""
    return jax.tree.map(lambda at, x: None if at is None else x, part, tree, is_leaf=_is_none)


def complement(tree: PyTree, part: PyTree) -> PyTree:
    """The leaves of `tree` at the places where `part` has none."""
    return jax.tree.map(lambda at, x: x if at is None else None, part, tree, is_leaf=_is_none)


def fill_zeros(part: PyTree, params: PyTree, leading: tuple[int, ...] = ()) -> PyTree:
    """`part`, with zeros for every other numeric leaf of `params`, in that leaf's dtype."""
    settings = _holds_settings(params)

    def fill(value: Any, x: Any) -> Any:
        if value is not None or checks.is_key(x):
            return value
        if getattr(x, "dtype", None) == jax.dtypes.float0:
            return x
        if checks.is_array(x) or (_is_number(x) and not settings):
            return jnp.broadcast_to(jnp.zeros_like(x), leading + np.shape(x))
        return None

    return jax.tree.map(fill, part, params, is_leaf=_is_none)


def check_mask(mask: Mask) -> None:
    """What can be said against a mask before the parameters are known."""
    if isinstance(mask, numbers.Number) or checks.is_array(mask):
        raise TypeError(
            f"mask must be a tree of booleans or a function of the parameters, got the bare value "
            f"{checks.describe(mask)}. Try mask={{'w': True, 'b': False}}, or mask=None for every "
            "leaf. optax.inject_hyperparams mistakes a function for a schedule: give it "
            "static_args=('mask',)."
        )


def select(params: PyTree, mask: Mask) -> PyTree:
    """The trainable leaves of `params` that `mask` chooses. A float8 scale is never one."""
    part = float8.without_scales(trainable(params))
    if mask is None:
        return part
    # An Equinox model full of booleans is callable, yet it is a tree.
    is_function = callable(mask) and not (
        (flags := jax.tree.leaves(mask)) and type(mask) is type(params) and flags[0] is not mask
    )
    prefix = mask(params) if is_function else mask

    def choose(path: Any, flag: Any, subtree: PyTree) -> PyTree:
        if not jax.tree.leaves(subtree):
            return subtree
        boolean = isinstance(flag, bool) or (checks.is_array(flag) and flag.dtype == bool)
        if not boolean or np.ndim(flag) or checks.is_traced(flag):
            raise TypeError(
                f"mask{jax.tree_util.keystr(path)} must be a Python bool, got "
                f"{checks.describe(flag)}. A mask chooses whole leaves and is not traced, as in "
                "mask={'w': True, 'b': False}."
            )
        return subtree if flag else jax.tree.map(lambda _: None, subtree)

    try:
        chosen = jax.tree.map_with_path(choose, prefix, part, is_leaf=_is_none)
    except ValueError as error:
        raise ValueError(
            f"mask does not fit params: it is {jax.tree.structure(prefix)}, and params is "
            f"{jax.tree.structure(params)}. Give a tree or tree prefix of booleans, such as "
            "mask=jax.tree.map(lambda x: x.ndim > 1, params)."
        ) from error
    if not any(x.size for x in jax.tree.leaves(chosen)):
        raise ValueError(
            f"mask selects no floating leaf, so nothing would be perturbed: got {prefix}. Set at "
            "least one leaf to True, or pass mask=None for every leaf."
        )
    return chosen
