"""What the examples on noisy digits share: the data, the model and a training loop.

The data is the UCI Optical Recognition of Handwritten Digits set, by E. Alpaydin and C. Kaynak,
as bundled with scikit-learn.
"""

import functools
from pathlib import Path
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

CLASSES = 10
BATCH_SIZE = 64


class Digits(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


def shuffled_digits():
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    return Digits(images[order].astype(np.float32) / 16, labels[order].astype(np.int32))


def select(digits, rows):
    return Digits(digits.images[rows], digits.labels[rows])


def with_noise(digits, share, rng):
    """Replaces a share of the labels by a random class, which one time in ten is the right one."""
    labels = digits.labels.copy()
    replaced = rng.choice(len(labels), round(share * len(labels)), replace=False)
    labels[replaced] = rng.integers(CLASSES, size=len(replaced))
    return Digits(digits.images, labels)


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = nn.relu(nn.Dense(256)(x))
        return nn.Dense(CLASSES)(x)


def loss_fn(params, batch):
    logits = MLP().apply(params, batch.images)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels).mean()


@jax.jit
def predict(params, images):
    return MLP().apply(params, images).argmax(-1)


def accuracy(params, digits):
    return np.mean(np.asarray(predict(params, digits.images)) == digits.labels)


@jax.jit
def _first_params(seed):
    return MLP().init(jax.random.key(seed), jnp.zeros((1, 64)))


def _optimizer(sam, learning_rate):
    return optax.chain(sam or optax.identity(), optax.adam(learning_rate))


@functools.partial(jax.jit, static_argnames="sam")
def _train_epoch(params, state, batches, learning_rates, sam, validation):
    latest = None if validation is None else loss_fn(params, validation)

    def train_step(carry, inputs):
        (params, state), (batch, learning_rate) = carry, inputs
        grads = None if sam else jax.grad(loss_fn)(params, batch)
        updates, state = _optimizer(sam, learning_rate).update(
            grads, state, params, value_fn=loss_fn, batch=batch, validation_loss=latest
        )
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(train_step, (params, state), (batches, learning_rates))[0]


def train_with_state(
    digits, *, epochs, seed, learning_rate=1e-3, decay=False, sam=None, steer=None
):
    """Yields the parameters and the state after each epoch of Adam, with `sam` before it if given.

    The loss on the digits `steer`, taken once an epoch, is what steers `sam("validation")`.
    """
    rng, params = np.random.default_rng(seed), _first_params(seed)
    state = _optimizer(sam, learning_rate).init(params)
    steps = len(digits.labels) // BATCH_SIZE
    schedule = optax.cosine_decay_schedule(learning_rate, epochs * steps, alpha=0 if decay else 1)
    for rates in np.reshape(schedule(np.arange(epochs * steps)), (epochs, steps)):
        rows = rng.permutation(len(digits.labels))[: steps * BATCH_SIZE].reshape(steps, -1)
        params, state = _train_epoch(params, state, select(digits, rows), rates, sam, steer)
        yield jax.block_until_ready((params, state))


def train(digits, **options):
    """Yields the parameters alone."""
    return (params for params, _ in train_with_state(digits, **options))


def save(figure, name):
    path = Path("outputs") / name
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=90)
    print(f"Saved {path}")
