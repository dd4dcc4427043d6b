"""Reads a data set, batch by batch and many times, for `sharpness` and `attribution`."""

import contextlib
import importlib.util
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from optax_sam._base import checks
from optax_sam._base.trees import PyTree
from optax_sam._loss import weights
from optax_sam._loss.batch import count_examples, has_rows


@contextlib.contextmanager
def progress_bar(progress: bool | None, title: str, total: int) -> Iterator[Callable[[], Any]]:
    """Gives the function that advances the bar. `progress=None` shows one if tqdm is installed."""
    if not (importlib.util.find_spec("tqdm") if progress is None else progress):
        yield lambda: None
        return
    with checks.needs_extra("progress=True", "plot"):
        from tqdm.auto import tqdm
    with tqdm(desc=title, total=total or None, unit="batch", leave=False) as bar:
        yield bar.update


def is_collection(value: Any) -> bool:
    """Whether `value` can be read as several batches, which an array or a dict cannot."""
    is_iterable = isinstance(value, Iterable) or hasattr(value, "__getitem__")
    return is_iterable and not (checks.is_array(value) or isinstance(value, (Mapping, str)))


def _is_inputs_and_targets(value: Any) -> bool:
    """Whether `value` is a batch such as `(x, y)`, whose arrays are too unlike to be batches."""
    if not (isinstance(value, (tuple, list)) and all(map(has_rows, value))):
        return False
    if isinstance(value, tuple) and len({len(x) for x in value}) == 1:
        return len({(x.shape, x.dtype) for x in value}) > 1
    return len({x.ndim for x in value}) > 1


class DataSet:
    """The user's `batches`. Iterating yields each non-empty batch and its examples' weights."""

    def __init__(
        self,
        batches: Iterable[PyTree],
        example_weights: weights.ExampleWeights = None,
        progress: bool | None = None,
        name: str = "batches",
    ) -> None:
        if isinstance(batches, Iterator):
            raise TypeError(
                f"{name} is read many times, but a {type(batches).__name__} can be read only "
                f"once. Pass list({name}), or an object whose __iter__ starts afresh."
            )
        if not is_collection(batches) or _is_inputs_and_targets(batches):
            raise TypeError(
                f"{name} must be a collection of batches, got {checks.describe(batches)}. For one "
                "batch, pass [batch]."
            )
        if progress is not None:
            checks.flag("progress", progress)
        self.example_weights, self.name = example_weights, name
        self._batches, self._progress = batches, progress
        self._advance: Callable[[], Any] = lambda: None

    @contextlib.contextmanager
    def progress_bar(self, title: str, passes: int = 1) -> Iterator[None]:
        """Shows the batches that are read within. `passes` is 0 if their number is not known."""
        total = passes * operator.length_hint(self._batches)
        with progress_bar(self._progress, title, total) as self._advance:
            yield

    def __iter__(self) -> Iterator[tuple[PyTree, np.ndarray]]:
        for number, batch in enumerate(self._batches):
            size = count_examples({f"{self.name}[{number}]": batch})
            if size and self.example_weights is None:
                yield batch, np.ones(size)
            elif size and self.example_weights is not None:
                yield batch, np.asarray(weights.of_batch(self.example_weights, batch, size), float)
            self._advance()

    def require_weight(self, total: float) -> None:
        """Checks the total weight of a pass."""
        if not total:
            raise ValueError(f"{self.name} holds no example of positive weight. Pass at least one.")
