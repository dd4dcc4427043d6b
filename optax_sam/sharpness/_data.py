"""Passes over a data set: each batch's weight, and the progress bar."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import jax
import numpy as np

from optax_sam._base import checks
from optax_sam._base.trees import PyTree
from optax_sam._loss import weights
from optax_sam._loss.batch import count_examples
from optax_sam._loss.weights import ExampleWeights


class DataSet:
    """Yields `(weight, batch)`, and requires the same total weight of every pass."""

    def __init__(
        self,
        batches: Iterable[PyTree],
        example_weights: ExampleWeights | None,
        progress: bool | None,
    ) -> None:
        if isinstance(batches, Iterator):
            raise TypeError(
                f"batches is read many times, but a {type(batches).__name__} can be read only "
                "once. Pass list(batches), or an object whose __iter__ starts afresh."
            )
        iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
        if not iterable or checks.is_array(batches) or isinstance(batches, (Mapping, str)):
            raise TypeError(
                f"batches must be a collection of batches, got {checks.describe(batches)}. Try "
                "batches=[first, second], or pass a single batch as batch=."
            )
        weights.check_function(example_weights)
        if progress is not None:
            checks.flag("progress", progress)
        self._batches = batches
        self._example_weights = example_weights
        self._progress = progress
        self._bar: Any = None
        self._total_weight: float | None = None
        self._layout: Any = None

    def open_bar(self, title: str, passes: int | None) -> None:
        if self._progress is not None and not self._progress:
            return
        try:
            from tqdm.auto import tqdm
        except ImportError as error:
            if self._progress:
                raise ImportError(
                    "progress=True needs tqdm. Run `pip install tqdm`, or leave progress out."
                ) from error
            return
        try:
            total = (
                passes * len(self._batches) if passes and isinstance(self._batches, Sized) else 0
            )
        except TypeError:  # Streaming loaders define __len__ only to refuse it.
            total = 0
        self._bar = tqdm(desc=title, total=total or None, unit="batch", leave=False)

    def close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def __iter__(self) -> Iterator[tuple[float, PyTree]]:
        total = 0.0
        for index, batch in enumerate(self._batches):
            weight = self._weight(batch, f"batches[{index}]")
            if weight:
                total += weight
                yield weight, batch
            if self._bar is not None:
                self._bar.update()
        if self._total_weight is not None and not math.isclose(total, self._total_weight):
            raise ValueError(
                f"batches must give the same examples on every pass, but their total weight went "
                f"from {self._total_weight:g} to {total:g}. Pass list(batches)."
            )
        if not total:
            raise ValueError(
                "batches holds no example of positive weight. Pass at least one non-empty batch."
            )
        self._total_weight = total

    def _weight(self, batch: PyTree, name: str) -> float:
        size = count_examples({name: batch})
        layout = {
            jax.tree_util.keystr(path): np.ndim(x) for path, x in jax.tree.leaves_with_path(batch)
        }
        self._layout = self._layout or layout
        if layout != self._layout:
            raise ValueError(
                f"{name} differs from batches[0] in its structure or ranks: {layout} against "
                f"{self._layout}. If this is one batch, such as (x, y), pass it as batch=."
            )
        if self._example_weights is None or not size:
            return size
        return float(np.asarray(weights.of_batch(self._example_weights, batch, size), float).sum())
