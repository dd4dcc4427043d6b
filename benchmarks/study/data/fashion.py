"""Fashion-MNIST, by Zalando Research: a few of its training images, and all of its test images."""

import numpy as np

from ..files import DataError
from ..task import Data, Examples, split
from . import idx

TRAIN_SIZE, VALIDATION_SIZE = 2048, 3000


def load(sources, noise=0.0):
    pool, test = (Examples(*part) for part in idx.read_folder(sources.fashion))
    if len(pool.targets) < TRAIN_SIZE + VALIDATION_SIZE:
        raise DataError(
            f"The study needs {TRAIN_SIZE + VALIDATION_SIZE} training images, but "
            f"{sources.fashion} holds {len(pool.targets)}. Check that it is the right folder."
        )
    train, validation, _ = split(pool, TRAIN_SIZE, VALIDATION_SIZE, noise)
    mean, deviation = train.inputs.mean(dtype=np.float32), train.inputs.std(dtype=np.float32)

    def standardised(images, labels):
        return Examples((images - mean) / deviation, labels.astype(np.int32))

    return Data(*(standardised(*part) for part in (train, validation, test)))
