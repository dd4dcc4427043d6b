"""Which of the arguments hold the examples."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_sam._base import checks, nnx_models


class Batch(NamedTuple):
    argnums: tuple[int, ...]
    size: int


def _shapes(args: Sequence[Any], argnums: Sequence[int]) -> dict[str, tuple[int, ...]]:
    """The shapes of the arrays that have a leading axis, by name."""
    return {
        f"argument {argnum}{jax.tree_util.keystr(path)}": x.shape
        for argnum in argnums
        for path, x in jax.tree.leaves_with_path(args[argnum - 1])
        if checks.is_array(x) and x.ndim
    }


def _is_state(arg: Any) -> bool:
    """Whether this is a model, a key or running statistics, whose leading axes mean nothing."""
    return nnx_models.is_model(arg) or all(
        checks.is_key(x)
        or (checks.is_array(x) and x.dtype == np.uint32 and x.shape == (2,))
        or jax.tree_util.keystr(path[-1:], simple=True) in ("mean", "var")
        for path, x in jax.tree.leaves_with_path(arg)
    )


def find(args: Sequence[Any], batch_argnums: int | Sequence[int] | None) -> Batch | None:
    """The batch at `batch_argnums` or, without them, the first argument that looks like one."""
    if batch_argnums is None:
        for argnum, arg in enumerate(args, start=1):
            sizes = {shape[0] for shape in _shapes(args, [argnum]).values()}
            if len(sizes) == 1 and not _is_state(arg):
                return Batch((argnum,), *sizes)
        return None
    argnums = tuple(batch_argnums) if isinstance(batch_argnums, Sequence) else (batch_argnums,)
    for argnum in argnums:
        checks.static_count("batch_argnums", argnum, "batch_argnums=(1, 2)")
        if argnum > len(args):
            raise ValueError(
                f"batch_argnums={batch_argnums!r} names argument {argnum}, but only {len(args)} "
                "came after params. Count params as 0: for loss_fn(params, x, y), pass "
                "batch_argnums=(1, 2)."
            )
    shapes = _shapes(args, argnums)
    sizes = {shape[0] for shape in shapes.values()}
    if len(sizes) != 1:
        raise ValueError(
            f"The arrays at batch_argnums={batch_argnums!r} must share a leading axis, got "
            f"{shapes or 'none that has one'}. Name only the arguments that hold examples."
        )
    return Batch(argnums, *sizes)
