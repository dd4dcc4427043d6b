"""Means over a data set, with a progress bar."""

import contextlib
import dataclasses
import importlib.util
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import checks
from optax_sam._base.trees import PyTree
from optax_sam._loss import weights
from optax_sam._loss.batch import count_examples


@jax.jit
def _move_towards(mean: PyTree, value: PyTree, share: float) -> PyTree:
    # Without the guard, one infinite loss would turn the mean into NaN.
    return jax.tree.map(
        lambda old, new: old + share * jnp.where(jnp.isinf(old), new, new - old), mean, value
    )


def _known(value: PyTree) -> PyTree:
    if any(map(checks.is_traced, jax.tree.leaves(value))):
        raise TypeError(
            "batches is read in Python, so it cannot be used under jit, vmap or grad. "
            "Call this function directly, which compiles each step, or pass batch=."
        )
    return value


@dataclasses.dataclass
class DataSet:
    batches: Iterable[PyTree]
    example_weights: weights.ExampleWeights
    token_counts: Callable[[PyTree], jax.Array | None]  # None unless the loss is a token mean.
    progress: bool | None
    _advance_bar: Callable[[], Any] = lambda: None
    _total_weight: float = 0.0

    def __post_init__(self) -> None:
        batches = self.batches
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
        if self.progress is None:
            self.progress = importlib.util.find_spec("tqdm") is not None
        checks.flag("progress", self.progress)

    def progress_bar(self, title: str, passes: int) -> contextlib.AbstractContextManager[Any]:
        if not self.progress:
            return contextlib.nullcontext()
        with checks.needs_extra("progress=True", "plot"):
            from tqdm.auto import tqdm
        total = passes * operator.length_hint(self.batches)
        bar = tqdm(desc=title, total=total or None, unit="batch", leave=False)
        self._advance_bar = bar.update
        return bar

    def _weight_of(self, batch: PyTree, size: int) -> float:
        if self.example_weights is None:
            each = _known(self.token_counts(batch))
        else:
            each = weights.of_batch(self.example_weights, batch, size)
        return size if each is None else float(np.asarray(each, float).sum())

    def mean(self, fn: Callable[[PyTree], PyTree]) -> PyTree:
        """The mean of `fn(batch)` by weight. Every pass must have the same total weight."""
        mean, total, first = None, 0.0, None
        for index, batch in enumerate(self.batches):
            weight: float = count_examples({f"batches[{index}]": batch})
            paths = jax.tree.leaves_with_path(batch)
            ranks = {jax.tree_util.keystr(path): np.ndim(x) for path, x in paths}
            if ranks != (first := first or ranks):
                raise ValueError(
                    f"batches[{index}] differs from batches[0] in its structure or ranks: {ranks} "
                    f"against {first}. If this is one batch, such as (x, y), pass it as batch=."
                )
            if weight := weight and self._weight_of(batch, int(weight)):
                value, total = _known(fn(batch)), total + weight
                # Waiting keeps queued batches from filling memory, and the progress bar true.
                jax.block_until_ready(mean)
                mean = value if mean is None else _move_towards(mean, value, weight / total)
            self._advance_bar()
        self._total_weight = self._total_weight or total
        if not math.isclose(total, self._total_weight):
            raise ValueError(
                f"batches must give the same examples on every pass, but their total weight went "
                f"from {self._total_weight:g} to {total:g}. Pass list(batches)."
            )
        if not total:
            raise ValueError("batches holds no example of positive weight. Pass at least one.")
        return mean
