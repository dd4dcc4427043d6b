"""Sorts the leaves of a part's results by how they are put together."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_sam._base import checks, leaves, trees
from optax_sam._base.trees import PyTree
from optax_sam._batching.outputs import Outputs
from optax_sam._loss.settings import AUX_FIX, AuxReduce


class WithState(NamedTuple):
    """The user's aux, beside what the pass changed in a model. Messages use the field names."""

    aux: PyTree
    model_state: PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Key:
    """A random key as integers, which can be compared."""

    data: Any
    implementation: Any = dataclasses.field(metadata={"static": True})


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
    """Files each leaf under its kind of reduction, as a tree with gaps where the others were."""

    def unwrap(x: Any) -> Any:
        return _Key(jax.random.key_data(x), jax.random.key_impl(x)) if checks.is_key(x) else x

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

    values, structure = jax.tree.flatten(jax.tree.map(unwrap, results))
    filed = list(map(file, map(jnp.asarray, values), modes_of(results, modes)))
    return Outputs(
        **{
            kind: jax.tree.unflatten(structure, [x if k == kind else None for k, x in filed])
            for kind in ("mean", "total", "count", "largest", "rows")
        }
    )


def unsort(outputs: Outputs) -> PyTree:
    """The inverse of `sort`."""

    def wrap(x: Any) -> Any:
        return jax.random.wrap_key_data(x.data, impl=x.implementation) if isinstance(x, _Key) else x

    results = outputs.mean
    for part in (outputs.total, outputs.count, outputs.largest, outputs.rows):
        results = leaves.merge(part, results)
    return jax.tree.map(wrap, results, is_leaf=lambda x: isinstance(x, _Key))


def restore_state(new: PyTree, old: PyTree) -> PyTree:
    """A state, in the dtypes that it had."""
    return jax.tree.map(lambda x, y: x if checks.is_key(x) else trees.cast_like(x, y), new, old)
