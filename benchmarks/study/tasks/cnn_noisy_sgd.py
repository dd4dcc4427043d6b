"""The BatchNorm network under SGD with momentum, with 40% of the labels drawn at random."""

import dataclasses
import functools

from ..data import fashion
from ..task import momentum_sgd
from . import cnn

TASK = dataclasses.replace(
    cnn.TASK,
    title="Fashion, CNN, SGD, noisy",
    load=functools.partial(fashion.load, noise=0.4),
    optimizer=momentum_sgd,
    learning_rate=0.005,
    validations=8,
)
