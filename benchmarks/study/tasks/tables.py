"""MLPs on two small tables that come with scikit-learn: handwritten digits, and diabetes."""

from functools import partial

import numpy as np
from sklearn import datasets

from ..models import MLP
from ..task import SQUARED_ERROR, Data, Examples, MLPTask, split


def load_digits(_, train_size, noise=0.0):
    images, labels = datasets.load_digits(return_X_y=True)
    examples = Examples(images.astype(np.float32) / 16, labels.astype(np.int32))
    return Data(*split(examples, train_size, 300, noise))


def load_diabetes(_):
    inputs, targets = datasets.load_diabetes(return_X_y=True)
    standardised = ((x - x.mean(0)) / x.std(0) for x in (inputs, targets[:, None]))
    return Data(*split(Examples(*(x.astype(np.float32) for x in standardised)), 224, 100))


def digits_mlp(rngs):
    return MLP((64, 128, 128, 10), rngs)


TASKS = {
    "digits_noisy": MLPTask(
        "Digits, noisy", partial(load_digits, train_size=896, noise=0.4), digits_mlp, 160, 64
    ),
    "diabetes": MLPTask(
        "Diabetes",
        load_diabetes,
        lambda rngs: MLP((10, 64, 64, 1), rngs),
        150,
        32,
        SQUARED_ERROR,
    ),
}
