"""Fashion-MNIST, by Zalando Research: some of its training images, and all of its test images."""

import numpy as np

from ..task import Data, Examples, split
from . import idx


def load(sources, train_size=2048, validation_size=2000, *, stride=1, **noise):
    """Standardised images, with one pixel kept in `stride` each way. `noise` goes to `split`."""
    pool, test = (
        Examples(images[:, ::stride, ::stride], labels.astype(np.int32))
        for images, labels in idx.read_folder(sources.fashion)
    )
    train, validation, _ = split(pool, train_size, validation_size, **noise)
    mean, deviation = train.inputs.mean(dtype=np.float32), train.inputs.std(dtype=np.float32)
    return Data(*(Examples((x - mean) / deviation, y) for x, y in (train, validation, test)))
