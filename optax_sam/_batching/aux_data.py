"""Sorts the leaves of a part's results by how they are put together."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_sam._base import checks, trees
from optax_sam._base.trees import PyTree
from optax_sam._batching.outputs import Outputs
from optax_sam._loss.settings import AUX_FIX, AuxReduce


class WithState(NamedTuple):
    """The user's aux, beside what the pass changed in a model. Messages use the field names."""

    aux: PyTree
    model_state: PyTree


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Form:
    """What `unsort` needs to rebuild the results. It passes through the loop beside the rows."""

    structure: Any
    key_kinds: tuple[Any, ...]  # For each leaf, its random keys' implementation, or None.


def modes_of(aux: PyTree, aux_reduce: AuxReduce) -> list[Any]:
    """The mode of each leaf."""
    modes: list[Any] = []

    def spread(mode: Any, subtree: PyTree) -> None:
        modes.extend([mode] * len(jax.tree.leaves(subtree)))

    try:
        jax.tree.map(spread, aux_reduce, aux, is_leaf=lambda x: x is None)
    except ValueError as error:
        if isinstance(aux, WithState):
            aux, aux_reduce = aux.aux, aux_reduce.aux
        raise ValueError(
            f"aux_reduce={aux_reduce!r} is not a tree prefix of aux, which is "
            f"{jax.tree.structure(aux)}. {AUX_FIX}"
        ) from error
    return modes


def sort(results: PyTree, modes: AuxReduce) -> Outputs:
    """Files each leaf under its kind of reduction, in a dict by the leaf's position."""

    def file(x: jax.Array, mode: Any) -> tuple[str, jax.Array]:
        if mode == "concat":
            return "rows", x
        if mode == "max":
            return "largest", jax.lax.stop_gradient(x)
        if trees.is_floating(x):
            return "total" if mode == "sum" else "mean", x
        if mode == "state":  # Every part advances a counter alike, so it counts once.
            return "largest", x
        if mode == "sum":
            return "count", x.astype(int) if x.dtype.itemsize < 4 else x
        return "mean", trees.widen(x)

    values, structure = jax.tree.flatten(results)
    form = _Form(
        structure, tuple(jax.random.key_impl(x) if checks.is_key(x) else None for x in values)
    )
    filed: dict[str, Any] = {kind: {} for kind in ("mean", "total", "count", "largest", "rows")}
    for position, (x, mode) in enumerate(zip(values, modes_of(results, modes), strict=True)):
        # A key becomes integers, which can be compared.
        kind, x = file(jax.random.key_data(x) if checks.is_key(x) else jnp.asarray(x), mode)
        filed[kind][position] = x
    return Outputs(**filed)._replace(rows=(form, filed["rows"]))


def unsort(outputs: Outputs) -> PyTree:
    """The inverse of `sort`."""
    form, rows = outputs.rows
    found = outputs.mean | outputs.total | outputs.count | outputs.largest | rows
    return form.structure.unflatten(
        jax.random.wrap_key_data(found[position], impl=kind) if kind else found[position]
        for position, kind in enumerate(form.key_kinds)
    )


def restore_state(new: PyTree, old: PyTree) -> PyTree:
    """A state, in the dtypes that it had."""
    return jax.tree.map(lambda x, y: x if checks.is_key(x) else trees.cast_like(x, y), new, old)
