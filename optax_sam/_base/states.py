"""Finds this library's states among an optimizer's."""

from typing import Any

import jax

from optax_sam._base import checks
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
