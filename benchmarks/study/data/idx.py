"""Reads Fashion-MNIST from its four IDX files, gzipped or plain."""

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..files import DataError

CLASSES = 10
_GZIP_MAGIC = b"\x1f\x8b"
_UNSIGNED_BYTE = 0x08


class Examples(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


def read_idx(path, rank):
    """The array of unsigned bytes in an IDX file, which must have `rank` axes."""

    def damaged(reason):
        return DataError(f"{path} is damaged: {reason}. Download it again.")

    try:
        content = path.read_bytes()
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None
    # By content, not by name: browsers often unpack a download and keep its ".gz".
    if content.startswith(_GZIP_MAGIC):
        try:
            content = gzip.decompress(content)
        except (OSError, EOFError, zlib.error) as error:
            raise damaged(f"gzip says {str(error)!r}") from None
    magic, header_size = bytes([0, 0, _UNSIGNED_BYTE, rank]), 4 + 4 * rank
    if not content.startswith(magic):
        raise damaged(f"it starts with {content[:4]!r}, not the IDX header {magic!r}")
    if len(content) < header_size:
        raise damaged("it ends inside its header")
    shape = struct.unpack(f">{rank}I", content[4:header_size])
    if (size := len(content) - header_size) != math.prod(shape):
        raise damaged(f"its shape {shape} needs {math.prod(shape)} bytes, but it holds {size}")
    return np.frombuffer(content, np.uint8, offset=header_size).reshape(shape)


def _find(folder, name):
    # Some Windows archivers unpack "x-idx3-ubyte.gz" as "x.idx3-ubyte".
    for spelling in (f"{name}.gz", name, name.replace("-idx", ".idx")):
        if (folder / spelling).is_file():
            return folder / spelling
    raise DataError(
        f"{folder} has neither {name}.gz nor {name}. Install Debian's dataset-fashion-mnist, or "
        "give --fashion (--data for the named methods) a folder with the four files from "
        "https://github.com/zalandoresearch/fashion-mnist."
    )


def _read_part(folder, part):
    images_path = _find(folder, f"{part}-images-idx3-ubyte")
    labels_path = _find(folder, f"{part}-labels-idx1-ubyte")
    images, labels = read_idx(images_path, rank=3), read_idx(labels_path, rank=1)
    if len(images) != len(labels) or not len(labels):
        raise DataError(
            f"{images_path} holds {len(images)} images and {labels_path} {len(labels)} labels. "
            "Download both again."
        )
    if labels.max() >= CLASSES:
        raise DataError(
            f"{labels_path} holds the label {labels.max()}, but Fashion-MNIST's end at "
            f"{CLASSES - 1}. Check that it is the right folder."
        )
    return Examples(images, labels)


def read_folder(folder):
    """The training examples and the test examples."""
    train, test = (_read_part(Path(folder), part) for part in ("train", "t10k"))
    if train.images.shape[1:] != test.images.shape[1:]:
        raise DataError(
            f"{folder} has training images of shape {train.images.shape[1:]} but test images of "
            f"shape {test.images.shape[1:]}. Download them again."
        )
    return train, test
