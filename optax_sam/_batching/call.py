"""Picks the batch and the random keys out of a loss function's arguments."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import checks, trees
from optax_sam._base.trees import PyTree

BatchArgnums = int | Sequence[int] | None
ExampleWeights = Callable[[Any], Any] | None


class Batch(NamedTuple):
    """A batch or a piece of one."""

    data: PyTree
    weights: jax.Array | None
    keys: list[jax.Array]

    @property
    def size(self) -> int:
        return len(jax.tree.leaves(self.data)[0])

    def map_examples(self, fn: Callable[[jax.Array], jax.Array]) -> "Batch":
        data, weights = jax.tree.map(fn, (self.data, self.weights))
        return self._replace(data=data, weights=weights)

    def fold_keys(self, index: Any) -> "Batch":
        def fold(keys: jax.Array) -> jax.Array:
            return jax.vmap(fold)(keys) if keys.ndim else jax.random.fold_in(keys, index)

        return self._replace(keys=[fold(keys) for keys in self.keys])


class NotPerExample(NamedTuple):
    """Marks an argument, such as a model's state, that is no part of the batch by any shape."""

    value: PyTree


def check_batch_argnums(batch_argnums: BatchArgnums) -> tuple[int, ...]:
    if batch_argnums is None:
        return (1,)
    positions = tuple(batch_argnums) if isinstance(batch_argnums, Sequence) else (batch_argnums,)
    for position in positions:
        checks.static_count("batch_argnums", position, "batch_argnums=(1, 2); 0 is params")
    if not positions or len(set(positions)) < len(positions):
        raise ValueError(
            f"batch_argnums must name at least one argument, each once, got {batch_argnums}. "
            "Try batch_argnums=(1, 2)."
        )
    return positions


def batch_positions(args: Sequence[Any], batch_argnums: BatchArgnums) -> tuple[int, ...]:
    """Where the batch is. By default it follows any leafless stand-ins for NNX objects."""
    if batch_argnums is not None:
        return check_batch_argnums(batch_argnums)
    return (next((i for i, x in enumerate(args, start=1) if jax.tree.leaves(x)), 1),)


def check_example_weights(example_weights: ExampleWeights) -> None:
    if example_weights is not None:
        example = (
            "example_weights=lambda batch: batch['mask'].sum(1); under optax.inject_hyperparams, "
            "pass static_args=('example_weights',)"
        )
        checks.function("example_weights", example_weights, example)


def _named_leaves(arguments: dict[Any, Any]) -> list[tuple[str, Any]]:
    return [
        ((f"argument {name}" if isinstance(name, int) else name) + jax.tree_util.keystr(path), x)
        for name, argument in arguments.items()
        for path, x in jax.tree.leaves_with_path(argument, lambda x: isinstance(x, NotPerExample))
    ]


def _common_size(arguments: dict[Any, Any]) -> int:
    named = _named_leaves(arguments)
    sizes = {len(x) if checks.is_array(x) and x.ndim else None for _, x in named}
    size = sizes.pop() if len(sizes) == 1 else None
    if not size:
        found = ", ".join(f"{name} is {checks.describe(x)}" for name, x in named[:12])
        raise ValueError(
            "Every leaf of the batch must be an array with the same leading size of at least 1, "
            f"but {found or 'the batch has no leaves'}. Pass what is not per example as another "
            "argument, as in loss_fn(params, batch, temperature)."
        )
    return size


def _weights(example_weights: Callable[[Any], Any], data: PyTree, size: int) -> jax.Array:
    weights = example_weights(data)
    if not checks.is_array(weights) or weights.shape != (size,) or jnp.iscomplexobj(weights):
        raise ValueError(
            f"example_weights must return one real weight for each of the {size} examples, got "
            f"{checks.describe(weights)}. Try example_weights=lambda batch: batch['mask'].sum(1)."
        )
    if not checks.is_traced(weights) and not np.all(
        np.isfinite(known := np.asarray(weights, float)) & (known >= 0)
    ):
        raise ValueError(
            f"example_weights must be finite and not negative, got {weights}. Use 0 for padding."
        )
    # Counts are exact in either precision, and float64 data needs their ratios to be.
    weights = jnp.asarray(weights, trees.real_dtype(0.0))
    return jnp.where(weights < 0, jnp.nan, weights)


class Call:
    """The arguments after `params`, which can be rebuilt around any piece of the batch.

    Args:
        args: The positional arguments after `params`.
        kwargs: The keyword arguments.
        batch_argnums: Where the batch is, counting `params` as 0.
        example_weights: The function from the batch to its weights.
        cuts: Whether the batch is cut here. Otherwise it arrives in pieces, one to a device.
        folds: Whether pieces get keys of their own.
    """

    def __init__(
        self,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        batch_argnums: BatchArgnums = None,
        example_weights: ExampleWeights = None,
        *,
        cuts: bool = True,
        folds: bool = True,
    ) -> None:
        others: dict[Any, Any] = {**dict(enumerate(args, start=1)), **kwargs}
        needs_batch = cuts or example_weights is not None or batch_argnums is not None
        self._positions = batch_positions(args, batch_argnums) if needs_batch else ()
        if max(self._positions, default=0) > len(args):
            raise TypeError(
                f"The batch is missing: it should be positional argument {max(self._positions)}, "
                f"but params is followed by {len(args)}. Call fn(params, batch) or, in an Optax "
                "chain, tx.update(grads, state, params, value_fn=loss_fn, batch=batch)."
            )
        batch = {position: others.pop(position) for position in self._positions}
        size = _common_size(batch) if batch else None
        for name, x in _named_leaves(others):
            if folds:
                _reject_raw_key(name, x)
            if cuts and batch_argnums is None:
                _reject_unsplit(name, x, size)

        data = jax.tree.map(jnp.asarray, tuple(batch.values()))
        weights = None
        if example_weights is not None and size:
            weights = _weights(example_weights, data[0] if len(data) == 1 else data, size)
        self._count, self._names = len(args), list(others)
        self._leaves, self._structure = jax.tree.flatten(list(others.values()))
        self.batch = Batch(data, weights, [x for x in self._leaves if checks.is_key(x)])

    def arguments(self, piece: Batch) -> tuple[list[Any], dict[str, Any]]:
        keys = iter(piece.keys)
        leaves = [next(keys) if checks.is_key(x) else x for x in self._leaves]
        named = dict(zip(self._names, jax.tree.unflatten(self._structure, leaves), strict=True))
        named.update(zip(self._positions, piece.data, strict=True))
        return [named.pop(position + 1) for position in range(self._count)], named


def _reject_raw_key(name: str, x: Any) -> None:
    if checks.is_array(x) and x.shape[-1:] == (2,) and x.dtype == np.uint32:
        raise TypeError(
            f"{name} is a uint32{list(x.shape)} array, which looks like a raw random key; every "
            "piece of the batch would share its dropout mask. Pass jax.random.wrap_key_data(key), "
            "or make the key with jax.random.key(seed)."
        )


def _reject_unsplit(name: str, x: Any, size: int | None) -> None:
    # BatchNorm's statistics have that size whenever a layer has as many channels.
    is_statistic = name.endswith(("]['mean']", "]['var']"))
    if checks.is_array(x) and x.shape[:1] == (size,) and not is_statistic:
        raise ValueError(
            f"{name} is {checks.describe(x)}, with the batch's leading size of {size}, but only "
            "the batch is split. If it is per example, pass batch_argnums=(1, 2), or put it in "
            "the batch: loss_fn(params, (x, y)). If it is not, pass batch_argnums=1 or, in an "
            "Optax chain, bind it with functools.partial."
        )
