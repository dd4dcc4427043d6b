"""An MLP on scikit-learn's handwritten digits, with 40% of the labels drawn at random."""

import numpy as np
from sklearn.datasets import load_digits

from ..models import MLP
from ..task import Data, Examples, Task, split


def load(_):
    images, labels = load_digits(return_X_y=True)
    return Data(*split(Examples(images.astype(np.float32) / 16, labels), 896, 300, noise=0.4))


TASK = Task(
    "Digits, MLP, noisy",
    load,
    lambda _, rngs: MLP((64, 128, 128, 10), rngs),
    learning_rate=5e-4,
    epochs=80,
    batch_size=64,
    validations=16,
)
