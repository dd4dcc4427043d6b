"""Shortens a whitened gradient to the few numbers that an index keeps.

The most prominent coordinates lie in a small block of each matrix, which is cheap to compute.
Their leading principal components, over a sample of the examples, are the numbers.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam.attribution._data import DataSet
from optax_sam.attribution._fisher import JOINT, Fisher
from optax_sam.attribution._model import Arrays, Model
from optax_sam.attribution._preconditioner import Basis, coordinates, flat, largest, offsets

# For each number that is kept:
_COORDINATES, _SAMPLED_EXAMPLES = 8, 4


class Selection(NamedTuple):
    bases: dict[str, Basis]
    positions: Any  # Of the chosen coordinates, in the flattened blocks.


class Projection(NamedTuple):
    selection: Selection
    matrix: np.ndarray  # From the chosen coordinates to the numbers.


def selected(selection: Selection, grads: Arrays, norm: jax.Array) -> tuple[None, jax.Array]:
    return None, flat(coordinates(selection.bases, grads))[selection.positions]


def _narrow(side: Any, matrices: np.ndarray, axes: np.ndarray, count: int) -> tuple[Any, Any]:
    """A side of `count` matrices with only the axes that each uses, and their new numbers."""
    used = [np.unique(axes[matrices == matrix]) for matrix in range(count)]
    kept, renumbered = np.zeros((count, max(map(len, used))), np.int32), np.empty_like(axes)
    for matrix, own in enumerate(used):
        kept[matrix, : len(own)] = own
        renumbered[matrices == matrix] = np.searchsorted(own, axes[matrices == matrix])
    narrowed = kept if side is None else np.take_along_axis(np.asarray(side), kept[:, None], 2)
    return narrowed, renumbered


def _select(fitted: Fisher, count: int) -> tuple[Selection, np.ndarray, np.ndarray]:
    """The most prominent coordinates, their gains, and which of them are the joint ones."""
    by = fitted._preconditioner
    gains = jax.device_get(by.gains)
    chosen = largest({name: -x * x * fitted._units[name] for name, x in gains.items()}, count)
    bases, positions, chosen_gains, end = {}, [], [], 0
    for name, start in offsets(gains).items():
        own = chosen[(start <= chosen) & (chosen < start + gains[name].size)] - start
        if not own.size:
            continue
        layout, left, right = by.bases[name]
        matrices, rows, columns = np.unravel_index(own, layout.shape)
        left, rows = _narrow(left, matrices, rows, layout.shape[0])
        right, columns = _narrow(right, matrices, columns, layout.shape[0])
        shape = layout.shape[0], left.shape[-1], right.shape[-1]
        bases[name] = Basis(layout, left if layout.shape[1] > 1 else None, right)
        positions.append(end + np.ravel_multi_index((matrices, rows, columns), shape))
        chosen_gains.append(gains[name].flat[own])
        end += int(np.prod(shape))
    selection = jax.device_put(Selection(bases, np.concatenate(positions)))
    return selection, np.concatenate(chosen_gains), np.isin(chosen, by.joint)


@jax.jit
def _principal_axes(rows: jax.Array, mixture: jax.Array) -> jax.Array:
    """Orthonormal axes that span random mixtures of the rows, so mostly the leading components.
    Each row counts alike: otherwise a few large gradients would take all the axes."""
    norms = jnp.linalg.norm(rows, axis=1, keepdims=True)
    return jnp.linalg.qr((rows / jnp.where(norms > 0, norms, 1)).T @ mixture)[0]


def fit(
    model: Model, data: DataSet, fitted: Fisher, size: int
) -> tuple[Projection, dict[int, np.ndarray]]:
    """The projection, and the chosen coordinates of the sampled batches, by their starts."""
    selection, gains, is_joint = _select(fitted, max(_COORDINATES * size, JOINT))
    mixing, sample = np.asarray(fitted._preconditioner.mixing), {}
    if len(gains) <= size:
        axes = np.eye(len(gains), dtype=gains.dtype)
    else:
        examples = data.size or sum(batch.size for batch in data.read("Counting"))
        stride = max(1, round(examples / (_SAMPLED_EXAMPLES * size)))
        for number, batch in enumerate(data.read("Sampling")):
            if number % stride == 0:
                sample[batch.start] = model.weighted_rows(selected, selection, batch)
        rows = np.nan_to_num(np.concatenate(list(sample.values())), copy=False)
        together = rows[:, is_joint] @ mixing.T
        rows *= gains
        rows[:, is_joint] = together
        mixture = np.random.default_rng(0).standard_normal((len(rows), size), np.float32)
        axes = np.asarray(_principal_axes(rows, mixture.astype(rows.dtype)))
    matrix = gains[:, None] * axes
    matrix[is_joint] = mixing.T @ axes[is_joint]
    return Projection(selection, matrix * fitted._scale**0.5), sample
