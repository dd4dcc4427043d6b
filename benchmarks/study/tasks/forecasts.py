"""Forecasts of ETTh1, whose later months differ from those that are trained on."""

import itertools

import numpy as np
from flax import nnx

from ..data import ett
from ..models import MLP
from ..task import SQUARED_ERROR, Data, Examples, MLPTask

LOOK_BACK, HORIZON = 96, 24
ENDS = 8640, 11520, 14400  # The hours at which training, validation and test end.


class ChannelMLP(nnx.Module):
    """Forecasts the next day of each channel from its last four, less their mean."""

    def __init__(self, rngs):
        self.mlp = MLP((LOOK_BACK, 128, 128, HORIZON), rngs)

    def __call__(self, past, rngs=None):
        mean = past.mean(-1, keepdims=True)
        future = self.mlp((past - mean).reshape(-1, LOOK_BACK))
        return future.reshape(*past.shape[:2], HORIZON) + mean


def load(sources, every=13):
    readings = ett.read(sources.etth1, ENDS[-1])
    readings = (readings - readings[: ENDS[0]].mean(0)) / readings[: ENDS[0]].std(0)

    def windows(start, end):
        # A window may look back into an earlier part, but forecasts only its own.
        hours = readings[max(0, start - LOOK_BACK) : end]
        both = np.lib.stride_tricks.sliding_window_view(hours, LOOK_BACK + HORIZON, axis=0)[::every]
        return Examples(both[..., :LOOK_BACK], both[..., LOOK_BACK:])

    return Data(*itertools.starmap(windows, itertools.pairwise((0, *ENDS))))


TASKS = {"ett_mlp": MLPTask("ETTh1, MLP", load, ChannelMLP, 30, 16, SQUARED_ERROR)}
