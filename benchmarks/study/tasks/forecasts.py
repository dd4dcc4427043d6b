"""Forecasts of ETTh1, whose later months differ from those that are trained on."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ..data import ett
from ..models import MLP
from ..task import SQUARED_ERROR, Data, Examples, MLPTask, Task

LOOK_BACK, HORIZON, HEAD_SIZE = 512, 96, 16
ENDS = 8640, 11520, 14400  # The hours at which training, validation and test end.


class SAMformer(nnx.Module):
    """Ilbert et al., arXiv 2402.10198: one attention head across channels, and a linear layer."""

    def __init__(self, _, rngs):
        self.gain = nnx.Param(jnp.ones((1, len(ett.COLUMNS), 1)))
        self.shift = nnx.Param(jnp.zeros((1, len(ett.COLUMNS), 1)))
        options = {"kernel_init": nnx.initializers.glorot_uniform(), "rngs": rngs}
        # The authors' code is in Keras, whose Glorot rule is this much smaller for attention.
        small = nnx.initializers.variance_scaling(2 / (1 + HEAD_SIZE), "fan_in", "uniform")
        self.project = nnx.Linear(LOOK_BACK, 3 * HEAD_SIZE, kernel_init=small, rngs=rngs)
        self.mix = nnx.Linear(HEAD_SIZE, LOOK_BACK, **options)
        self.forecast = nnx.Linear(LOOK_BACK, HORIZON, **options)

    def __call__(self, past, rngs=None):
        mean = past.mean(-1, keepdims=True)
        deviation = jnp.sqrt(past.var(-1, keepdims=True) + 1e-5)
        gain, shift = self.gain[...], self.shift[...]
        x = (past - mean) / deviation * gain + shift
        queries, keys, values = jnp.split(self.project(x), 3, axis=-1)
        x += self.mix(jax.nn.softmax(queries @ keys.mT / HEAD_SIZE**0.5) @ values)
        return (self.forecast(x) - shift) / gain * deviation + mean


class ChannelMLP(nnx.Module):
    """Forecasts the next day of each channel from its last four, less their mean."""

    def __init__(self, _, rngs):
        self.mlp = MLP((96, 128, 128, 24), rngs)

    def __call__(self, past, rngs=None):
        mean = past.mean(-1, keepdims=True)
        return self.mlp((past - mean).reshape(-1, 96)).reshape(*past.shape[:2], 24) + mean


def load(sources, look_back=LOOK_BACK, horizon=HORIZON, every=1):
    readings = ett.read(sources.etth1, ENDS[-1])
    readings = (readings - readings[: ENDS[0]].mean(0)) / readings[: ENDS[0]].std(0)

    def windows(start, end):
        # A window may look back into an earlier part, but forecasts only its own.
        hours = readings[max(0, start - look_back) : end]
        both = np.lib.stride_tricks.sliding_window_view(hours, look_back + horizon, axis=0)[::every]
        return Examples(both[..., :look_back], both[..., look_back:])

    return Data(*itertools.starmap(windows, itertools.pairwise((0, *ENDS))))


TASKS = {
    "samformer": Task("ETTh1, SAMformer", load, SAMformer, 20, 32, SQUARED_ERROR),
    "ett_mlp": MLPTask(
        "ETTh1, MLP", lambda sources: load(sources, 96, 24, 13), ChannelMLP, 30, 16, SQUARED_ERROR
    ),
}
