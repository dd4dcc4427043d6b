"""Takes the arrays out of any tree, so that they can be a compiled function's arguments."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from optax_sam._base import checks
from optax_sam._base.trees import PyTree

_ARRAY = object()


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A tree without its arrays."""

    structure: Any
    leaves: tuple[Any, ...]

    def fill(self, arrays: Sequence[Any]) -> PyTree:
        fresh = iter(arrays)
        return self.structure.unflatten([next(fresh) if x is _ARRAY else x for x in self.leaves])


def split(tree: PyTree) -> tuple[Skeleton, list[Any]]:
    leaves, structure = jax.tree.flatten(tree)
    skeleton = Skeleton(structure, tuple(_ARRAY if checks.is_array(x) else x for x in leaves))
    return skeleton, [x for x in leaves if checks.is_array(x)]
