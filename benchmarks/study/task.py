"""What a task is: its data, its model, its base optimizer and its score."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from .files import DataError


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


def warm_cosine(step, steps):
    """Half a cosine down to zero, which the first 5% of the steps rise to meet."""
    return np.minimum(1, (step + 1) / max(1, 0.05 * steps)) * np.cos(step / steps * np.pi / 2) ** 2


@dataclasses.dataclass(frozen=True)
class Task:
    """A model is called as `model(inputs, rngs)` in training, and without `rngs` otherwise."""

    title: str
    load: Callable[[Sources], Data]
    model: Callable[[nnx.Rngs], nnx.Module]
    epochs: int  # Enough to converge at the first try.
    batch_size: int
    objective: Objective = ACCURACY
    optimizer: Callable = optax.adam  # From the learning rate.
    learning_rate: float = 1e-3  # What a user would try first.
    schedule: Callable = warm_cosine  # The rate's factor, from the step and the number of steps.
    penalty: float = 0.0  # On the squared parameters, in the training loss alone.
    augment: Callable = lambda key, inputs: inputs
    validations: int = 20  # In a run, evenly spaced.
    loops_in_xla: bool = False  # Faster for an MLP, and three times slower for a convolution.


MLPTask = functools.partial(Task, loops_in_xla=True)


def momentum_sgd(learning_rate):
    return optax.chain(optax.add_decayed_weights(5e-4), optax.sgd(learning_rate, momentum=0.9))


def split(examples, train_size, validation_size, noise=0.0, *, noisy_validation=False, seed=0):
    """Training examples, validation examples and the rest.

    A share `noise` of the training examples get a random label. By default the validation labels
    stay clean, so that the base optimizer is tuned and stopped as well as it can be.
    """
    rng, count = np.random.default_rng(seed), train_size + validation_size
    if count > len(examples.targets):
        raise DataError(
            f"The task needs {count} examples, but its files hold {len(examples.targets)}. Check "
            "that they are the right ones."
        )
    order = rng.permutation(len(examples.targets))
    inputs, targets = examples.inputs[order], examples.targets[order]
    if noise:
        replaced = np.flatnonzero(rng.random(count if noisy_validation else train_size) < noise)
        targets[replaced] = rng.integers(targets.max() + 1, size=len(replaced))
    parts = (np.split(array, [train_size, count]) for array in (inputs, targets))
    return list(map(Examples, *parts))
