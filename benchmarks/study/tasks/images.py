"""MLPs, convolutional networks and a vision transformer on Fashion-MNIST."""

from functools import partial

import jax.numpy as jnp
from flax import nnx

from ..data import fashion
from ..models import CNN, MLP, Transformer
from ..task import MLPTask, Task, momentum_sgd


class ViT(nnx.Module):
    """A transformer on 16 patches of 7 by 7 pixels."""

    def __init__(self, _, rngs, width=32):
        self.embed = nnx.Linear(7 * 7, width, rngs=rngs)
        self.transformer = Transformer(16, width, causal=False, rngs=rngs)
        self.head = nnx.Linear(width, 10, rngs=rngs)

    def __call__(self, images, rngs=None):
        patches = images.reshape(-1, 4, 7, 4, 7).swapaxes(2, 3).reshape(-1, 16, 7 * 7)
        return self.head(self.transformer(self.embed(patches)).mean(axis=1))


class LeNet(nnx.Module):
    """Two strided convolutions and an MLP. On a CPU, a product with patches beats `nnx.Conv`."""

    def __init__(self, _, rngs):
        self.first = nnx.Linear(7 * 7, 16, rngs=rngs)
        self.second = nnx.Linear(2 * 2 * 16, 64, rngs=rngs)
        self.mlp = MLP((4 * 4 * 64, 256, 10), rngs)

    def __call__(self, images, rngs=None):
        starts = range(0, 22, 3)
        rows = jnp.stack([images[:, i : i + 7] for i in starts], axis=1)
        patches = jnp.stack([rows[..., i : i + 7] for i in starts], axis=2)
        x = nnx.relu(self.first(patches.reshape(-1, 7 * 7)))
        patches = x.reshape(-1, 4, 2, 4, 2, 16).swapaxes(2, 3)
        x = nnx.relu(self.second(patches.reshape(-1, 2 * 2 * 16)))
        return self.mlp(x.reshape(len(images), -1))


def mlp(_, rngs):
    return MLP((784, 128, 128, 10), rngs)


def small_mlp(_, rngs):
    return MLP((196, 128, 128, 10), rngs)


def cnn(_, rngs):
    return CNN(rngs)


noisy = partial(fashion.load, noise=0.4)
whole = partial(fashion.load, train_size=55_000, validation_size=5000)
small = partial(fashion.load, stride=2)
SGD = {"optimizer": momentum_sgd, "learning_rate": 0.01}

TASKS = {
    "mlp": MLPTask("Fashion, MLP", fashion.load, mlp, 40, 64),
    "mlp_noisy_sgd": MLPTask("Fashion, MLP, SGD, noisy", noisy, mlp, 40, 64, **SGD),
    "mlp_regularised": MLPTask(
        "Fashion, dropout and penalty, noisy",
        partial(fashion.load, train_size=1024, stride=2, noise=0.3, noisy_validation=True),
        lambda _, rngs: MLP((196, 128, 128, 10), rngs, dropout=0.1),
        epochs=80,
        batch_size=64,
        penalty=5e-4,
    ),
    "small_mlp": MLPTask("Clean labels", small, small_mlp, 40, 64),
    "small_mlp_noisy": MLPTask("Noisy labels", partial(small, noise=0.4), small_mlp, 40, 64),
    "cnn": Task("Fashion, CNN", fashion.load, cnn, 20, 64),
    "cnn_noisy_sgd": Task("Fashion, CNN, SGD, noisy", noisy, cnn, 20, 64, **SGD),
    "vit": Task("Fashion, ViT", fashion.load, ViT, 60, 64),
    "full_cnn": Task("All of Fashion, CNN", whole, LeNet, 12, 128),
    "full_cnn_noisy": Task("All of Fashion, CNN, noisy", partial(whole, noise=0.4), LeNet, 20, 128),
}
