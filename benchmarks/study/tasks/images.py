"""MLPs and a convolutional network on Fashion-MNIST."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from ..data import fashion
from ..models import CNN, MLP
from ..task import Data, Examples, MLPTask, Task, momentum_sgd


def shifted_and_flipped(key, images):
    """Each image moves by up to a pixel each way, and half of them are mirrored."""
    size, (offsets, flips) = images.shape[1:], jax.random.split(key)
    padded = jnp.pad(images, ((0, 0), (1, 1), (1, 1)), mode="edge")
    corners = jax.random.randint(offsets, (len(images), 2), 0, 3)
    images = jax.vmap(lambda image, corner: jax.lax.dynamic_slice(image, corner, size))(
        padded, corners
    )
    return jnp.where(
        jax.random.bernoulli(flips, shape=(len(images), 1, 1)), images[..., ::-1], images
    )


def load_long_tail(sources):
    """Classes of 1,000 down to 20 training images. The validation and test sets are balanced."""
    train, *others = fashion.load(sources, 15_000, 1000, stride=2)[:3]
    sizes = enumerate(np.geomspace(1000, 20, 10).astype(int))
    kept = np.concatenate([np.flatnonzero(train.targets == label)[:n] for label, n in sizes])
    return Data(Examples(*(x[kept] for x in train)), *others)


def in_three_stages(step, steps):
    return 0.1 ** np.searchsorted([steps / 2, 3 * steps / 4], step)


def mlp(rngs):
    return MLP((784, 128, 128, 10), rngs)


def small_mlp(rngs):
    return MLP((196, 128, 128, 10), rngs)


noisy = partial(fashion.load, noise=0.4)
small = partial(fashion.load, stride=2)
SGD = {"optimizer": momentum_sgd, "learning_rate": 0.01}

TASKS = {
    "mlp_noisy_sgd": MLPTask("Fashion, MLP, SGD, noisy", noisy, mlp, 40, 64, **SGD),
    "mlp_regularised": MLPTask(
        "Fashion, dropout and penalty, noisy",
        partial(fashion.load, train_size=1024, stride=2, noise=0.3, noisy_validation=True),
        lambda rngs: MLP((196, 128, 128, 10), rngs, dropout=0.1),
        epochs=80,
        batch_size=64,
        penalty=5e-4,
    ),
    "mlp_all_noisy": MLPTask(
        "Fashion, Adam, all noisy",
        partial(small, train_size=1536, noise=0.25, noisy_validation=True),
        lambda rngs: MLP((196, 160, 80, 10), rngs),
        epochs=50,
        batch_size=64,
    ),
    "small_mlp": MLPTask("Clean labels", small, small_mlp, 40, 64),
    "small_mlp_noisy": MLPTask("Noisy labels", partial(small, noise=0.4), small_mlp, 40, 64),
    "cnn": Task("Fashion, CNN", fashion.load, CNN, 20, 64),
    "long_tail": MLPTask(
        "Fashion, long tail",
        load_long_tail,
        lambda rngs: MLP((196, 192, 96, 10), rngs),
        epochs=40,
        batch_size=64,
        optimizer=momentum_sgd,
        learning_rate=0.05,
        schedule=in_three_stages,
        validations=40,
    ),
    "balanced": MLPTask(
        "Fashion, balanced", small, small_mlp, 30, 64, optimizer=momentum_sgd, learning_rate=0.05
    ),
    "augmented": MLPTask(
        "Fashion, augmented",
        partial(small, train_size=1024),
        small_mlp,
        80,
        64,
        augment=shifted_and_flipped,
    ),
}
