"""Passes over the training batches: their weights, their padding, and the progress bar."""

import importlib.util
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import checks
from optax_sam._base.trees import PyTree


class Batch(NamedTuple):
    data: PyTree
    weights: np.ndarray  # One for each row of `data`, and 0 for the rows that pad it.
    size: int  # Without those rows.
    start: int = 0  # The number of its first example.
    checksum: int = 0  # Of the data set up to here.


def has_rows(leaf: Any) -> bool:
    return checks.is_array(leaf) and leaf.ndim > 0


def count_examples(name: str, data: PyTree) -> int:
    shapes = [x.shape for x in jax.tree.leaves(data) if has_rows(x)]
    if len({shape[0] for shape in shapes}) != 1:
        raise ValueError(
            f"{name} must be one batch, whose NumPy or JAX arrays share a leading example axis, "
            f"but its arrays have the shapes {shapes}. For one example, pass x[None]."
        )
    return shapes[0][0]


def take(data: PyTree, rows: Any) -> PyTree:
    return jax.tree.map(lambda x: jax.device_get(x)[rows] if has_rows(x) else x, data)


def padded(batch: Batch, size: int) -> Batch:
    """The batch with its last example repeated at weight 0, so that no new shape is compiled."""
    rows = np.minimum(np.arange(size), batch.size - 1)
    weights = np.pad(batch.weights, (0, size - batch.size))
    return batch._replace(data=take(batch.data, rows), weights=weights)


def form(data: PyTree) -> Any:
    """What batches must share for their examples to stand in one."""
    leaves, structure = jax.tree.flatten(data)
    return structure, *(
        (x.shape[1:], x.dtype) if has_rows(x) else x.item() if checks.is_array(x) else x
        for x in map(_without_key, leaves)
    )


def _without_key(x: Any) -> Any:
    return jax.random.key_data(x) if checks.is_key(x) else x


def as_bytes(x: Any) -> np.ndarray:
    return np.ascontiguousarray(_without_key(x)).reshape(-1).view(np.uint8)


def _placed_like(x: Any, like: Any) -> Any:
    return jax.device_put(x, like.sharding) if getattr(like, "committed", False) else x


def weights_of(example_weights: Callable[[Any], Any] | None, data: PyTree, size: int) -> np.ndarray:
    weights = np.ones(size) if example_weights is None else np.asarray(example_weights(data), float)
    if weights.shape != (size,) or not np.all(np.isfinite(weights) & (weights >= 0)):
        raise ValueError(
            f"example_weights must return {size} finite numbers, none negative, one for each "
            f"example, got {weights}. Try example_weights=lambda batch: batch['mask'].sum(1)."
        )
    return weights


class DataSet:
    """The batches, which must be the same on every pass, since results go by position."""

    def __init__(
        self,
        batches: Iterable[PyTree],
        example_weights: Callable[[Any], Any] | None,
        token_counts: Callable[[PyTree], Any],
        progress: bool | None,
    ) -> None:
        """`token_counts` gives a batch's weights, or None, where `example_weights` does not."""
        if isinstance(batches, Iterator):
            raise TypeError(
                f"batches is read many times, but a {type(batches).__name__} can be read only "
                "once. Pass list(batches), or an object whose __iter__ starts afresh."
            )
        iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
        is_one = checks.is_array(batches) or isinstance(batches, (Mapping, str))
        if isinstance(batches, tuple) and batches and all(map(has_rows, batches)):
            is_one = len({(x.shape[1:], x.dtype) for x in batches}) > 1
        if is_one or not iterable:
            raise TypeError(
                f"batches must be a collection of batches, got {checks.describe(batches)}. For "
                "one batch, pass [batch]."
            )
        self._batches, self._example_weights = batches, example_weights
        self._shows_bar = importlib.util.find_spec("tqdm") if progress is None else progress
        self._token_counts = token_counts
        self._checksum: int | None = None
        self.size = 0  # Known after one pass.

    def first(self) -> Batch:
        return next(self._read(self._batches))

    def read(self, title: str) -> Iterator[Batch]:
        if not self._shows_bar:
            yield from self._read(self._batches)
            return
        with checks.needs_extra("progress=True", "plot"):
            from tqdm.auto import tqdm
        with tqdm(self._batches, title, unit="batch", leave=False) as bar:
            yield from self._read(bar)

    def _read(self, batches: Iterable[PyTree]) -> Iterator[Batch]:
        start, checksum, total, full = 0, 0, 0.0, None
        for number, data in enumerate(batches):
            if not (size := count_examples(f"batches[{number}]", data)):
                continue
            weights = weights_of(self._example_weights, data, size)
            for x in (*filter(checks.is_array, jax.tree.leaves(data)), weights):
                checksum = zlib.crc32(as_bytes(x).data, checksum)
            batch = Batch(data, weights, size, start, checksum)
            if full is not None and size < full.size and form(data) == form(full.data):
                batch = padded(batch, full.size)
                batch = batch._replace(data=jax.tree.map(_placed_like, batch.data, full.data))
            else:
                full = batch
            if self._example_weights is None:
                # One example alone does not show what the loss sums over.
                counts = self._token_counts(
                    batch.data if len(batch.weights) > 1 else take(data, np.zeros(2, int))
                )
                if counts is not None:
                    batch = batch._replace(
                        weights=batch.weights * np.asarray(counts)[: len(batch.weights)]
                    )
            yield batch
            start, total = start + size, total + batch.weights.sum()
        if self._checksum not in (None, checksum):
            raise ValueError(
                "batches must give the same examples in the same order on every pass, but two "
                "passes differed. Turn off shuffling and augmentation, or pass list(batches)."
            )
        if not total:
            raise ValueError("batches holds no example of positive weight. Pass at least one.")
        self._checksum, self.size = checksum, start


def joined(batches: Iterable[Batch]) -> list[Batch]:
    """The same examples in as few batches as their shapes allow."""
    groups: dict[Any, list[Batch]] = {}
    for batch in batches:
        groups.setdefault(form(batch.data), []).append(batch)

    def join(*leaves: Any) -> Any:
        concatenate = jnp.concatenate if checks.is_key(leaves[0]) else np.concatenate
        return concatenate(leaves) if has_rows(leaves[0]) else leaves[0]

    merged = [jax.tree.map(join, *(batch[:2] for batch in group)) for group in groups.values()]
    return [Batch(data, weights, len(weights)) for data, weights in merged]
