"""The models, the data of one seed, and one training run."""

import dataclasses
import functools
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..data.idx import CLASSES, Examples
from ..files import DataError


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that the result of a run depends on, beside the files and the run's own name."""

    epochs: int
    train_size: int = 2560
    validation_size: int = 5120
    batch_size: int = 128

    @property
    def steps_per_epoch(self):
        return self.train_size // self.batch_size


class MLP(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = images.reshape(len(images), -1)
        for _ in range(2):
            x = nn.relu(nn.Dense(128)(x))
        return nn.Dense(CLASSES)(x)


class CNN(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = images[..., None]
        for channels in (8, 16):
            x = nn.relu(nn.Conv(channels, (3, 3), strides=2)(x))
        x = nn.relu(nn.Dense(128)(x.reshape(len(x), -1)))
        return nn.Dense(CLASSES)(x)


MODELS = {"mlp": MLP(), "cnn": CNN()}
SETTINGS = {"mlp": Settings(epochs=50), "cnn": Settings(epochs=40)}


def _scaled(images, labels):
    return Examples(images.astype(np.float32) / 255, labels.astype(np.int32))


def draw_split(pool, settings, noise, seed):
    """Training and validation examples, both noisy: who has noisy labels has no clean ones."""
    count = settings.train_size + settings.validation_size
    if count > len(pool.labels):
        raise DataError(
            f"The benchmark needs {count} training images, but the files hold {len(pool.labels)}. "
            "Check that --data is the right folder."
        )
    rng = np.random.default_rng(seed)
    chosen = rng.permutation(len(pool.labels))[:count]
    labels = np.where(
        rng.random(count) < noise, rng.integers(CLASSES, size=count), pool.labels[chosen]
    )
    parts = slice(settings.train_size), slice(settings.train_size, None)
    return [_scaled(pool.images[chosen[part]], labels[part]) for part in parts]


@functools.partial(jax.jit, static_argnums=0)
def _accuracy(model, params, examples):
    return jnp.mean(model.apply(params, examples.images).argmax(-1) == examples.labels)


@functools.partial(jax.jit, static_argnums=0)
def _first_params(model, seed, images):
    return model.init(jax.random.key(seed), images[:1])


class Trainer:
    """One model and one method, compiled once for every tuned value."""

    def __init__(self, model, method, settings):
        self.model, self.settings = model, settings
        self.epochs = settings.epochs * method.length
        self._optimizer = lambda value: optax.with_extra_args_support(
            method.optimizer(value, self.epochs * settings.steps_per_epoch)
        )
        self._scanned_steps = jax.jit(self._scan_steps)
        self._step = jax.jit(self._take_step, donate_argnames=("params", "state"))

    def _loss(self, params, batch):
        logits = self.model.apply(params, batch.images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels).mean()

    def _take_step(self, value, params, state, examples, rows):
        batch = Examples(examples.images[rows], examples.labels[rows])
        # Under jit, a method that has no use for this gradient does not pay for it.
        grads = jax.grad(self._loss)(params, batch)
        updates, state = self._optimizer(value).update(
            grads, state, params, value_fn=self._loss, batch=batch
        )
        return optax.apply_updates(params, updates), state

    def _scan_steps(self, value, params, state, examples, order):
        def step(carry, rows):
            return self._take_step(value, *carry, examples, rows), None

        return jax.lax.scan(step, (params, state), order)[0]

    def start(self, value, seed, examples):
        params = _first_params(self.model, seed, examples.images)
        return params, self._optimizer(value).init(params)

    def epoch(self, value, params, state, examples, rng):
        shape = self.settings.steps_per_epoch, self.settings.batch_size
        order = rng.permutation(len(examples.labels))[: np.prod(shape)].reshape(shape)
        if isinstance(self.model, MLP):
            return self._scanned_steps(value, params, state, examples, order)
        # XLA's CPU convolutions are three times slower inside a scan.
        for rows in order:
            params, state = self._step(value, params, state, examples, rows)
        return params, state

    def run(self, value, noise, seed, pool, test):
        """The accuracies after the last epoch, and after the one that validation likes best."""
        began = time.process_time()
        train, validation = jax.device_put(draw_split(pool, self.settings, noise, seed))
        params, state = self.start(value, seed, train)
        rng, checkpoints = np.random.default_rng([seed, 1]), []
        for epoch in range(1, self.epochs + 1):
            params, state = self.epoch(value, params, state, train, rng)
            # Validating takes as long as an epoch, and accuracy moves fast only at first.
            if epoch <= 10 or epoch % 5 == 0 or epoch == self.epochs:
                on_validation = float(_accuracy(self.model, params, validation))
                checkpoints.append((on_validation, epoch, jax.tree.map(np.array, params)))
        test = jax.device_put(_scaled(*test))

        def scores(on_validation, epoch, params):
            on_test = float(_accuracy(self.model, params, test))
            return {"epoch": epoch, "validation": on_validation, "test": on_test}

        return {
            "last": scores(*checkpoints[-1]),
            "best": scores(*max(checkpoints, key=lambda checkpoint: checkpoint[0])),
            "finite": all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params)),
            "cpu_seconds": time.process_time() - began,
        }
