"""This library's optimizer states, as Optax's tools see them."""

from typing import Any

import jax

from optax_sam._base import checks, leaves
from optax_sam._base.trees import PyTree


def find_one(opt_state: PyTree, kinds: type | tuple[type, ...], makers: str) -> Any:
    """The one state of these types in an optimizer's state, however it is wrapped."""
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda x: isinstance(x, kinds))
    found = [x for x in nodes if isinstance(x, kinds)]
    if len(found) != 1:
        raise ValueError(
            f"opt_state must hold the state of exactly one of {makers}, but "
            f"{checks.describe(opt_state)} holds {len(found)}. Pass the state that tx.update "
            "returned or, to choose among several, a part of it such as opt_state[0]."
        )
    return found[0]


def with_whole_copies(state: PyTree, part: PyTree, params: PyTree) -> PyTree:
    """`state`, with zeros in the gaps of each tree like `part`, a part of `params`.

    `optax.tree.map_params` needs every leaf. The zeros are never read, and a state saved without
    them serves as well.
    """
    structure: Any = jax.tree.structure(part)

    def is_copy(node: Any) -> bool:
        return bool(structure == jax.tree.structure(node))

    def fill(node: Any) -> Any:
        return leaves.fill_zeros(node, params) if is_copy(node) else node

    return jax.tree.map(fill, state, is_leaf=is_copy) if jax.tree.leaves(part) else state
