"""An index's folder. `index.json` is replaced last and whole, so it never claims too much."""

import json
import os
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import jax
import numpy as np

from optax_sam.attribution._layout import Layout
from optax_sam.attribution._preconditioner import Basis
from optax_sam.attribution._projection import Projection, Selection

VERSION = 1
_MANIFEST, _PROJECTION, _VECTORS, _DRAFT = "index.json", "projection.npz", "vectors.bin", "draft"
_DTYPE = np.dtype("<f4")


class Manifest(NamedTuple):
    parameters: str  # Their SHA-256.
    leaves: list[str]
    layouts: dict[str, list[list[int]]]
    size: int  # As asked for.
    columns: int  # Fewer, if the model has fewer parameters.
    examples: int = 0  # Written so far.
    checksum: int = 0  # The CRC-32 of those examples.
    complete: bool = False


def _flush(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


class Store:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def _damaged(self, name: str) -> ValueError:
        return ValueError(f"{self.path / name} is damaged. Delete {self.path}, and index again.")

    def _replace(self, name: str, write: Callable[[IO[bytes]], Any]) -> None:
        with open(self.path / _DRAFT, "wb") as file:
            write(file)
            _flush(file)
        (self.path / _DRAFT).replace(self.path / name)

    def manifest(self) -> Manifest | None:
        """None if no index has been begun here."""
        if not (self.path / _MANIFEST).is_file():
            names = {x.name for x in self.path.glob("*") if not x.name.startswith(".")}
            if self.path.is_file() or names - {_PROJECTION, _VECTORS, _DRAFT}:
                raise ValueError(f"path={self.path} holds something else. Give a new folder.")
            return None
        try:
            content = json.loads((self.path / _MANIFEST).read_bytes())
            version = content.pop("version")
            manifest = Manifest(**content) if version == VERSION else None
        except (ValueError, TypeError, KeyError, AttributeError):
            raise self._damaged(_MANIFEST) from None
        if manifest is None:
            raise ValueError(
                f"The index at {self.path} has version {version}, but this release reads version "
                f"{VERSION}. Upgrade optax_sam, or index again at another path."
            )
        vectors, needed = self.path / _VECTORS, manifest.examples * manifest.columns
        if not vectors.is_file() or vectors.stat().st_size < needed * _DTYPE.itemsize:
            raise self._damaged(_VECTORS)
        return manifest

    def begin(self, manifest: Manifest, projection: Projection) -> None:
        (bases, positions), matrix = jax.device_get(projection)
        arrays = {"positions": positions, "matrix": matrix}
        for number, name in enumerate(manifest.layouts):
            sides = {f"left{number}": bases[name].left, f"right{number}": bases[name].right}
            arrays |= {key: x for key, x in sides.items() if x is not None}
        self._replace(_PROJECTION, lambda file: np.savez(file, **arrays))
        self._replace(_VECTORS, lambda file: None)
        self.commit(manifest)

    def commit(self, manifest: Manifest) -> None:
        text = json.dumps({"version": VERSION, **manifest._asdict()})
        self._replace(_MANIFEST, lambda file: file.write(text.encode()))

    def write(self, start: int, vectors: np.ndarray) -> None:
        with open(self.path / _VECTORS, "r+b") as file:
            file.seek(start * vectors.shape[1] * _DTYPE.itemsize)
            file.write(vectors.astype(_DTYPE).tobytes())
            _flush(file)

    def vectors(self, manifest: Manifest) -> np.ndarray:
        shape = manifest.examples, manifest.columns
        return np.memmap(self.path / _VECTORS, _DTYPE, "r", shape=shape)

    def projection(self, manifest: Manifest) -> Projection:
        try:
            with open(self.path / _PROJECTION, "rb") as file, np.load(file) as saved:
                bases = {
                    name: Basis(
                        Layout(*map(tuple, layout)), saved.get(f"left{i}"), saved[f"right{i}"]
                    )
                    for i, (name, layout) in enumerate(manifest.layouts.items())
                }
                selection, matrix = Selection(bases, saved["positions"]), saved["matrix"]
        except (FileNotFoundError, EOFError, ValueError, KeyError, zipfile.BadZipFile, zlib.error):
            raise self._damaged(_PROJECTION) from None
        return Projection(jax.device_put(selection), matrix)
