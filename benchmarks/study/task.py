"""What a task is: its data, its model, its base optimizer and its score."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx


class Sources(NamedTuple):
    """Where the public data is."""

    fashion: Path | None = None
    etth1: Path | None = None
    trec: Path | None = None


class Examples(NamedTuple):
    inputs: np.ndarray
    targets: np.ndarray


class Data(NamedTuple):
    train: Examples
    validation: Examples
    test: Examples
    pretrained: Any = None  # Arrays for the model to start from.


class Objective(NamedTuple):
    """A loss to train on and a score to judge by, each a mean over outputs and targets."""

    loss: Callable
    score: Callable
    name: str
    sign: int  # 1 if a higher score is better, and -1 if a lower one is.
    decimals: int


def _cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _percent_right(logits, labels):
    return 100 * jnp.mean(logits.argmax(-1) == labels)


def _squared_error(outputs, targets):
    return optax.squared_error(outputs, targets).mean()


ACCURACY = Objective(_cross_entropy, _percent_right, "accuracy, %", 1, 1)
CROSS_ENTROPY = Objective(_cross_entropy, _cross_entropy, "loss", -1, 3)
SQUARED_ERROR = Objective(_squared_error, _squared_error, "MSE", -1, 3)


class Published(NamedTuple):
    """A paper's settings for SAM on a task, and the test score that it reports."""

    learning_rate: float
    rho: float
    epochs: int
    patience: int
    score: float


@dataclasses.dataclass(frozen=True)
class Task:
    """A model is called as `model(inputs, rngs)` in training, and without `rngs` otherwise."""

    title: str
    load: Callable[[Sources], Data]
    model: Callable[[Any, nnx.Rngs], nnx.Module]  # From `Data.pretrained`.
    learning_rate: float  # Where the search starts.
    epochs: int
    batch_size: int
    objective: Objective = ACCURACY
    optimizer: Callable = optax.adam  # From the learning rate.
    trained: nnx.filterlib.Filter = nnx.Param
    validations: int = 8  # In a run, evenly spaced.
    published: Published | None = None


def momentum_sgd(learning_rate):
    return optax.chain(optax.add_decayed_weights(5e-4), optax.sgd(learning_rate, momentum=0.9))


def split(examples, train_size, validation_size, noise=0.0):
    """Training examples, validation examples and the rest, drawn alike for every seed.

    A share `noise` of the training examples get a random label. The validation labels stay clean,
    so that the base optimizer is tuned and stopped as well as it can be.
    """
    rng, count = np.random.default_rng(0), train_size + validation_size
    order = rng.permutation(len(examples.targets))
    inputs, labels = examples.inputs[order], examples.targets[order].astype(np.int32)
    replaced = np.flatnonzero(rng.random(train_size) < noise)
    labels[replaced] = rng.integers(labels.max() + 1, size=len(replaced))
    parts = (np.split(array, [train_size, count]) for array in (inputs, labels))
    return list(map(Examples, *parts))
