"""SAMformer (Ilbert et al., arXiv 2402.10198) forecasts 96 hours of ETTh1 from the last 512."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ..data import ett
from ..task import SQUARED_ERROR, Data, Examples, Published, Task

LOOK_BACK, HORIZON, HEAD_SIZE = 512, 96, 16
ENDS = 8640, 11520, 14400  # The hours at which training, validation and test end.


class SAMformer(nnx.Module):
    """One residual attention head across the channels and a linear layer, on normalised windows."""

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


def load(sources):
    readings = ett.read(sources.etth1, ENDS[-1])
    readings = (readings - readings[: ENDS[0]].mean(0)) / readings[: ENDS[0]].std(0)

    def windows(start, end):
        # A window may look back into an earlier part, but forecasts only its own.
        hours = readings[max(0, start - LOOK_BACK) : end]
        both = np.lib.stride_tricks.sliding_window_view(hours, LOOK_BACK + HORIZON, axis=0)
        return Examples(both[..., :LOOK_BACK], both[..., LOOK_BACK:])

    return Data(*itertools.starmap(windows, itertools.pairwise((0, *ENDS))))


TASK = Task(
    "ETTh1, SAMformer",
    load,
    SAMformer,
    learning_rate=8e-3,
    epochs=4,
    batch_size=32,
    objective=SQUARED_ERROR,
    validations=4,
    published=Published(learning_rate=1e-3, rho=0.5, epochs=300, patience=5, score=0.381),
)
