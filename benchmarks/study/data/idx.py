"""Reads Fashion-MNIST from its four gzipped IDX files, as they are published."""

import gzip
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..files import DataError

CLASSES = 10
_FIX = (
    "Install Debian's dataset-fashion-mnist, or name a folder with the four .gz files of "
    "https://github.com/zalandoresearch/fashion-mnist."
)


class Examples(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


def read_idx(path, rank):
    """The array of bytes in an IDX file, which starts with its type and the sizes of its axes."""
    try:
        content = gzip.decompress(path.read_bytes())
        shape = np.frombuffer(content, ">u4", count=rank, offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(shape)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise DataError(f"{path} cannot be read: {error}. {_FIX}") from None


def _read_part(folder, part):
    images = read_idx(folder / f"{part}-images-idx3-ubyte.gz", rank=3)
    labels = read_idx(folder / f"{part}-labels-idx1-ubyte.gz", rank=1)
    if len(images) != len(labels):
        raise DataError(
            f"{folder} has {len(images)} {part} images and {len(labels)} labels. {_FIX}"
        )
    return Examples(images, labels)


def read_folder(folder):
    """The training examples and the test examples."""
    return _read_part(Path(folder), "train"), _read_part(Path(folder), "t10k")
