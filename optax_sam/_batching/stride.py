"""Every n-th example of the global batch, whatever the devices hold of it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base.devices import Devices
from optax_sam._base.trees import PyTree
from optax_sam._batching import explicit, windows
from optax_sam._batching.objective import Objective

# Folded into the keys of the examples passed over. No piece has this index.
_REST = 2**31 - 1


class Split(NamedTuple):
    """An objective as the weighted mean of two."""

    chosen: Objective
    rest: Objective | None = None
    share: Any = 1.0  # Of the whole weight, that the chosen examples have.


def _is_chosen(size: int, stride: int, m: int | None, devices: Devices) -> np.ndarray:
    """A row of flags for each device. With groups of `m`, the count starts afresh in each."""
    places = np.arange(devices.count * size).reshape(devices.count, size)
    return (places % m if m else places) % stride == 0


def _mine(table: np.ndarray, devices: Devices) -> Any:
    return table[0] if (table == table[0]).all() else jnp.asarray(table)[devices.index]


def split(objective: Objective, stride: int | None) -> Split:
    batch, devices = objective.batch, objective.devices
    if stride is None or (flags := _is_chosen(batch.size, stride, None, devices)).all():
        return Split(objective)
    size, count = batch.size, int(flags.sum(1).min())
    order = np.argsort(~flags, axis=1, kind="stable")

    if (flags.sum(1) > count).any():
        # Some devices hold one more. On each, that example or a stand-in goes into both parts,
        # as a piece of its own that has weight in only one.
        weights = jnp.ones(size) if batch.weights is None else batch.weights
        is_chosen = _mine(flags, devices)
        chosen, rest = (
            batch._replace(weights=jnp.where(keep, weights, 0)).map_examples(
                lambda x, places=places: x[_mine(places, devices)]  # type: ignore[misc]
            )
            for keep, places in [
                (is_chosen, order[:, : count + 1]),
                (~is_chosen, order[:, count:][:, ::-1]),
            ]
        )
        objective = dataclasses.replace(objective, last_alone=True)
    elif size % stride == 0:
        chosen, rest = (windows.columns(batch, stride, *run) for run in [(0, 1), (1, stride)])
    else:
        whole = batch.map_examples(explicit.unshard_rows)
        chosen = whole.map_examples(lambda x: x[::stride])
        rest = whole.map_examples(lambda x: x[order[0, count:]])

    share: Any = count / size
    if chosen.weights is not None and rest.weights is not None:
        own, others = devices.sum((chosen.weights.sum(), rest.weights.sum()))
        share = own / jnp.where(own + others == 0, 1, own + others)
    parts = (dataclasses.replace(objective, batch=x) for x in (chosen, rest.fold_keys(_REST)))
    return Split(next(parts), next(parts), share)


def spread_rows(rows: PyTree, stride: int, size: int) -> PyTree:
    """The chosen examples' rows, each in its place among `size`."""
    return jax.tree.map(lambda x: jnp.repeat(x, stride, axis=0)[:size], rows)


def chosen_rows(rows: PyTree, stride: int, m: int | None, devices: Devices) -> PyTree:
    """Of a row for every example, the chosen ones'. Zeros fill up a device that holds fewer."""

    def pick(x: jax.Array) -> jax.Array:
        flags = _is_chosen(len(x), stride, m, devices)
        order = np.argsort(~flags, axis=1, kind="stable")[:, : flags.sum(1).max()]
        keep = _mine(np.take_along_axis(flags, order, axis=1), devices)
        picked = explicit.unshard_rows(x)[_mine(order, devices)]
        return jnp.where(keep.reshape(-1, *[1] * (x.ndim - 1)), picked, jnp.zeros_like(picked))

    return jax.tree.map(pick, rows)
