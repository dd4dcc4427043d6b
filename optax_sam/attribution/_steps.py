"""How far the parameters must move for the loss to rise, judged on a sample of the examples.

Differences of the loss need no second derivative, which fused kernels lack, and they see the
curvature of a network of ReLUs.
"""

import math
from typing import NamedTuple

import numpy as np

from optax_sam.attribution import _data
from optax_sam.attribution._data import Batch
from optax_sam.attribution._model import Arrays, Model

_SMALL_WORK = 2**28  # Examples times parameters.
_TRIES = 16


def sampled_rows(model: Model, batch: Batch, examples: int) -> Batch:
    """The batch's part of an evenly spaced sample of the data set."""
    parameters = sum(x.size for x in (model.arrays | model.fixed).values())
    cheap, needed = min(_SMALL_WORK // parameters, 1024), min(max(examples // 8, 4), 256)
    count = min(examples, max(cheap, needed))
    rows = np.arange(count) * examples // count - batch.start
    rows = rows[(rows >= 0) & (rows < batch.size)]
    rows = rows[batch.weights[rows] > 0]
    return Batch(_data.take(batch.data, rows), batch.weights[rows], len(rows))


class Landscape(NamedTuple):
    """The loss around the parameters."""

    model: Model
    sample: list[Batch]
    losses: np.ndarray

    @classmethod
    def of(cls, model: Model, sample: list[Batch]) -> "Landscape":
        return cls(model, sample, np.concatenate([model.losses(batch) for batch in sample]))

    def _mean(self, values: np.ndarray) -> float:
        weights = np.concatenate([batch.weights for batch in self.sample])
        counted = np.isfinite(self.losses)
        return float(values[counted] @ weights[counted] / weights[counted].sum())

    @property
    def height(self) -> float:
        return self._mean(np.abs(self.losses))

    def curvature(self, direction: Arrays, share: float, step: float) -> float | None:
        """The second derivative along `direction`, over a distance at which it raises the loss by
        about `share` of itself. The search starts at `step`. None if the loss never rises so."""
        wanted, short, long = share * self.height, 0.0, math.inf
        for _ in range(_TRIES if wanted else 0):
            ahead, behind = (
                self.of(self.model.moved(direction, signed), self.sample).losses
                for signed in (step, -step)
            )
            with np.errstate(invalid="ignore"):
                rise = self._mean((ahead + behind) / 2 - self.losses)
            if wanted / 3 < rise < 3 * wanted:
                return 2 * rise / step**2
            short, long = (step, long) if rise < wanted else (short, step)
            if 0 < rise < math.inf:
                step *= min(math.sqrt(wanted / rise), 30)
            else:
                step *= 4 if rise <= 0 else 0.1
            if not short < step < long:
                step = math.sqrt(short * long)
        return None
