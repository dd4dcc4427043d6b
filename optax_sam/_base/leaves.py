"""Which leaves of a parameter tree have gradients, and which of those are perturbed.

A selection of a tree is the same tree with `None` in place of the leaves left out.
"""

import numbers
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_sam._base import checks
from optax_sam._base.trees import PyTree

Mask = PyTree | Callable[[PyTree], PyTree]
# Flax's name for the collection that holds the scales of float8 layers.
FLOAT8_SCALES = "_overwrite_with_gradient"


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
    """Whether `params` is a callable model of only arrays and Nones, as `eqx.filter` returns."""
    has_gaps = any(map(_is_none, jax.tree.leaves(params, is_leaf=_is_none)))
    return callable(params) and has_gaps and all(map(checks.is_array, jax.tree.leaves(params)))


def trainable(params: PyTree) -> PyTree:
    """The leaves of `params` that can be differentiated: the floating and complex ones."""
    settings = _holds_settings(params)

    def keep(x: Any) -> jax.Array | None:
        numeric = checks.is_array(x) or (_is_number(x) and not settings)
        if not numeric or checks.is_key(x) or getattr(x, "dtype", None) == jax.dtypes.float0:
            return None
        return jnp.asarray(x) if jnp.issubdtype(jnp.result_type(x), jnp.inexact) else None

    return jax.tree.map(keep, params)


def require_trainable(params: PyTree, name: str = "params") -> PyTree:
    """As `trainable`, but an error if there is nothing to differentiate."""
    selection = trainable(params)
    if not jax.tree.leaves(selection):
        raise ValueError(
            f"{name} has no floating leaf, got {checks.describe(params)}. "
            "Pass a tree of floating arrays, such as jnp.array([1.0])."
        )
    return selection


def float8_scales(tree: PyTree) -> PyTree:
    """The float8 scales in a tree like the parameters.

    What differentiation returns for a scale is not a gradient but its next value, made of the
    largest magnitudes that the pass has seen. No arithmetic on gradients may touch it.
    """
    key = jax.tree_util.DictKey(FLOAT8_SCALES)
    return jax.tree.map_with_path(lambda path, x: x if key in path else None, tree)


def without_scales(tree: PyTree) -> PyTree:
    return complement(tree, float8_scales(tree))


def merge(selection: PyTree, whole: PyTree) -> PyTree:
    """`whole`, with the leaves that `selection` has in place of its own."""
    return jax.tree.map(
        lambda new, old: old if new is None else new, selection, whole, is_leaf=_is_none
    )


def restrict(tree: PyTree, selection: PyTree) -> PyTree:
    """The leaves of `tree` at the places where `selection` has one."""
    return jax.tree.map(lambda at, x: None if at is None else x, selection, tree, is_leaf=_is_none)


def complement(tree: PyTree, selection: PyTree) -> PyTree:
    """The leaves of `tree` at the places where `selection` has none."""
    return jax.tree.map(lambda at, x: x if at is None else None, selection, tree, is_leaf=_is_none)


def fill_zeros(selection: PyTree, params: PyTree, leading: tuple[int, ...] = ()) -> PyTree:
    """`selection`, with zeros for every other numeric leaf of `params`, in that leaf's dtype."""
    settings = _holds_settings(params)

    def fill(value: Any, x: Any) -> Any:
        if value is not None or checks.is_key(x):
            return value
        if getattr(x, "dtype", None) == jax.dtypes.float0:
            return x
        if checks.is_array(x) or (_is_number(x) and not settings):
            return jnp.broadcast_to(jnp.zeros_like(x), leading + np.shape(x))
        return None

    return jax.tree.map(fill, selection, params, is_leaf=_is_none)


def check_mask(mask: Mask) -> None:
    """Refuses a bare number or array as a mask. `select` checks the rest against the parameters."""
    if isinstance(mask, numbers.Number) or checks.is_array(mask):
        raise TypeError(
            f"mask must be a tree of booleans or a function of the parameters, got the bare value "
            f"{checks.describe(mask)}. Try mask={{'w': True, 'b': False}}, or mask=None for every "
            "leaf. optax.inject_hyperparams mistakes a function for a schedule: give it "
            "static_args=('mask',)."
        )


def select(params: PyTree, mask: Mask) -> PyTree:
    """The trainable leaves of `params` that `mask` chooses. A float8 scale is never one."""
    selection = without_scales(trainable(params))
    if mask is None:
        return selection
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
        chosen = jax.tree.map_with_path(choose, prefix, selection, is_leaf=_is_none)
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


def nodes_of(kind: Any, tree: PyTree) -> list[Any]:
    """The outermost nodes of `tree` that are instances of `kind`."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, kind))
    return [x for x in nodes if isinstance(x, kind)]


def require_unmasked(params: PyTree, fix: str) -> None:
    if nodes_of(optax.MaskedNode, params):
        raise ValueError(
            "params has leaves hidden by optax.masked or optax.partition, but the model needs them "
            f"all. {fix}"
        )


def find_state(opt_state: PyTree, kinds: type | tuple[type, ...], makers: str) -> Any:
    """The one state of these types in an optimizer's state, however it is wrapped."""
    found = nodes_of(kinds, opt_state)
    if len(found) != 1:
        raise ValueError(
            f"opt_state must hold the state of exactly one of {makers}, but "
            f"{checks.describe(opt_state)} holds {len(found)}. Pass the state that tx.update "
            "returned or, to choose among several, a piece of it such as opt_state[0]."
        )
    return found[0]


def with_whole_copies(state: PyTree, selection: PyTree, params: PyTree) -> PyTree:
    """Fills each subtree of `state` that is shaped like `selection` with zeros, to match `params`.

    `optax.tree.map_params` needs every leaf. The zeros are never read, so a state that was saved
    without them still works.
    """
    structure: Any = jax.tree.structure(selection)

    def is_copy(node: Any) -> bool:
        return bool(structure == jax.tree.structure(node))

    def fill(node: Any) -> Any:
        return fill_zeros(node, params) if is_copy(node) else node

    return jax.tree.map(fill, state, is_leaf=is_copy) if jax.tree.leaves(selection) else state
