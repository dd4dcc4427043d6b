"""Which `shard_map` axes a value varies over, as its type records when `check_vma` is on."""

from collections.abc import Iterable
from typing import Any

import jax

from optax_sam._base import checks
from optax_sam._base.trees import PyTree


def of_type(aval: Any) -> frozenset[Any]:
    manual = getattr(aval, "manual_axis_type", None)
    return frozenset(manual.varying) if manual else frozenset()


def axes_of(tree: PyTree) -> frozenset[Any]:
    arrays = filter(checks.is_traced, jax.tree.leaves(tree))
    return frozenset().union(*(of_type(jax.typeof(x)) for x in arrays))


def over(axes: Iterable[Any], tree: PyTree) -> PyTree:
    """The same values, typed as varying over `axes` at least."""
    axes = frozenset(axes)

    def cast(x: Any) -> Any:
        missing = tuple(sorted(axes - axes_of(x), key=str))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, tree) if axes else tree
