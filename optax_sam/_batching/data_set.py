"""Reads a data set, batch by batch and many times, for `sharpness` and `attribution`."""

import contextlib
import functools
import importlib.util
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import checks
from optax_sam._base.trees import PyTree
from optax_sam._loss.batch import ExampleWeights, count_examples, has_rows, weights_of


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
        example_weights: ExampleWeights = None,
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
                yield batch, np.asarray(weights_of(self.example_weights, batch, size), float)
            self._advance()

    def require_weight(self, total: float) -> None:
        """Checks the total weight of a pass."""
        if not total:
            raise ValueError(f"{self.name} holds no example of positive weight. Pass at least one.")


class RunningMean:
    """The weighted mean of one tree for each batch, which holds a single copy of the tree."""

    def __init__(self) -> None:
        self.value: PyTree = None
        self.weight = 0.0

    def add(self, value: PyTree, weight: float) -> None:
        if weight:
            is_first, self.weight = not self.weight, self.weight + weight
            # Waiting keeps queued batches from filling memory, and the progress bar true.
            so_far = jax.block_until_ready(self.value)
            self.value = value if is_first else _towards(so_far, value, weight / self.weight)


@functools.partial(jax.jit, donate_argnums=0)
def _towards(mean: PyTree, value: PyTree, share: float) -> PyTree:
    # Without the guard, one infinite loss would turn the mean into NaN.
    return jax.tree.map(
        lambda old, new: old + share * jnp.where(jnp.isinf(old), new, new - old), mean, value
    )
