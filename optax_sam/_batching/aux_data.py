"""How the auxiliary outputs of pieces are put together."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_sam._base import checks, float8, leaves, trees
from optax_sam._base.trees import PyTree
from optax_sam._batching.outputs import Outputs
from optax_sam._loss.bound import Loss

AuxReduce = PyTree
_MODES = ("mean", "sum", "concat")
_FIX = (
    "Pass aux_reduce='sum' for counts, 'concat' for per-example values, or a tree such as "
    "aux_reduce={'logits': 'concat', 'stats': 'mean'}."
)
# For state that every piece advances alike: floats are averaged, and counters count once.
STATE: Any = object()
# For float8 scales, which record the largest magnitudes seen.
LARGEST: Any = object()


class WithState(NamedTuple):
    """The user's aux, beside what the pass changed in a model. Messages use the field names."""

    aux: PyTree
    model_state: PyTree


def _is_none(x: Any) -> bool:
    return x is None


def check(aux_reduce: AuxReduce) -> None:
    for mode in jax.tree.leaves(aux_reduce):
        if mode is not STATE and not (isinstance(mode, str) and mode in _MODES):
            raise ValueError(f"aux_reduce must hold only {_MODES}, got {mode!r}. {_FIX}")


def _modes(aux: PyTree, aux_reduce: AuxReduce) -> list[Any]:
    modes: list[Any] = []

    def spread(mode: Any, subtree: PyTree) -> None:
        modes.extend([mode] * len(jax.tree.leaves(subtree)))

    try:
        jax.tree.map(spread, aux_reduce, aux, is_leaf=_is_none)
    except ValueError as error:
        if isinstance(aux, WithState):
            aux, aux_reduce = aux.aux, aux_reduce.aux
        raise ValueError(
            f"aux_reduce={aux_reduce!r} is not a tree prefix of aux, which is "
            f"{jax.tree.structure(aux)}. {_FIX}"
        ) from error
    return modes


def is_floating(x: jax.Array) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def modes_for(loss: Loss, aux: PyTree) -> AuxReduce:
    """The user's `aux_reduce`, amended so that a counter in a model's state advances once."""
    values, structure = jax.tree.flatten(aux)
    modes = _modes(aux, loss.convention.aux_reduce)

    def amend(position: int, x: Any, mode: Any) -> Any:
        if mode not in (None, "mean", "sum") or is_floating(jnp.asarray(x)):
            return mode
        counters, constants = loss.fixed_aux
        return STATE if position in counters or (mode is None and position in constants) else mode

    amended = list(map(amend, range(len(values)), values, modes))
    if amended == modes:
        return loss.convention.aux_reduce
    return jax.tree.unflatten(structure, amended)


def gradient_modes(grads: PyTree) -> AuxReduce:
    """How the gradients of pieces are put together."""
    means = jax.tree.map(lambda _: "mean", grads)
    return float8.with_scales(means, jax.tree.map(lambda _: LARGEST, grads))


def validate(
    aux: PyTree, aux_reduce: AuxReduce, size: int | None, resized: Callable[[], PyTree]
) -> None:
    """Refuses to average what should not be. `resized()` is aux for another number of examples."""
    root = "" if isinstance(aux, WithState) else "aux"
    named = [
        ((root + jax.tree_util.keystr(path)).lstrip("."), jnp.asarray(x))
        for path, x in jax.tree.leaves_with_path(aux)
    ]
    modes = _modes(aux, aux_reduce)
    others = None
    for position, ((name, x), mode) in enumerate(zip(named, modes, strict=True)):
        found = f"{name} is {checks.describe(x)}"
        if mode == "concat" and (not x.ndim or size not in (None, len(x))):
            raise ValueError(
                f"{found}, but aux_reduce='concat' needs a leading axis with a row for each "
                "example. Use 'mean' or 'sum' for this leaf."
            )
        if mode in ("mean", "sum"):
            continue
        if mode is None and not is_floating(x):
            raise TypeError(f"{found}, which cannot be averaged over pieces of the batch. {_FIX}")
        if x.ndim and others is None:
            try:
                others = jax.tree.leaves(resized())
            except Exception:  # The loss takes one size only, and may say so in any way.
                others = []
        if mode == "concat":
            if others and others[position].shape == x.shape:
                raise ValueError(
                    f"{found} whatever the size of the piece, so aux_reduce='concat' would "
                    "stack copies of it. Give aux_reduce the structure of aux, as in "
                    "aux_reduce=('concat', 'mean') for (logits, statistics)."
                )
        elif x.ndim and (others[position].shape != x.shape if others else size in x.shape):
            raise ValueError(f"{found}, whose shape follows the size of the piece. {_FIX}")


def sort(aux: PyTree, aux_reduce: AuxReduce) -> Outputs:
    """Files each leaf under its kind of reduction, as a tree with gaps where the others were."""
    values, structure = jax.tree.flatten(aux)
    filed: list[tuple[str, jax.Array]] = []
    for x, mode in zip(map(jnp.asarray, values), _modes(aux, aux_reduce), strict=True):
        if mode == "concat":
            filed.append(("rows", x))
        elif mode is LARGEST:  # A piece of padding may have given NaN.
            filed.append(("largest", jax.lax.stop_gradient(jnp.where(jnp.isnan(x), 0, x))))
        elif is_floating(x):
            filed.append(("total" if mode == "sum" else "mean", x))
        elif mode is STATE:
            filed.append(("largest", jax.random.key_data(x) if checks.is_key(x) else x))
        elif mode == "sum":
            filed.append(("count", x.astype(int) if x.dtype.itemsize < 4 else x))
        else:
            filed.append(("mean", trees.widen(x)))
    kinds = ("mean", "total", "count", "largest", "rows")
    return Outputs(
        **{
            kind: jax.tree.unflatten(structure, [x if k == kind else None for k, x in filed])
            for kind in kinds
        }
    )


def drop_unless(keep: jax.Array, aux: PyTree, aux_reduce: AuxReduce) -> PyTree:
    """What a batch that is not cut leaves of aux: as for pieces, zeros if it has no weight."""
    values, structure = jax.tree.flatten(aux)

    def drop(x: jax.Array, mode: Any) -> jax.Array:
        counter = mode is STATE and not is_floating(x)
        return x if counter else jnp.where(keep, x, jnp.zeros_like(x))

    return jax.tree.unflatten(
        structure, map(drop, map(jnp.asarray, values), _modes(aux, aux_reduce))
    )


def unsort(outputs: Outputs) -> PyTree:
    """The inverse of `sort`."""
    aux = outputs.mean
    for part in (outputs.total, outputs.count, outputs.largest, outputs.rows):
        aux = leaves.merge(part, aux)
    return aux


def restore_state(reduced: PyTree, old: PyTree) -> PyTree:
    """Undoes the casts by which `sort` made a state's keys comparable."""

    def restore(x: jax.Array, like: Any) -> jax.Array:
        if checks.is_key(like) and not checks.is_key(x):
            return jax.random.wrap_key_data(x, impl=jax.random.key_impl(like))
        return x if checks.is_key(x) else jnp.asarray(x, jnp.result_type(like))

    return jax.tree.map(restore, reduced, old)
