"""An index's folder.

`index.json` is written first, which claims the folder. Then it is replaced whole after each batch
of rows has reached the disk, so it never counts rows that are not there.
"""

import contextlib
import dataclasses
import json
import os
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import jax
import numpy as np

from optax_sam._base import checks
from optax_sam.attribution._layout import Layout
from optax_sam.attribution._preconditioner import Basis, Projection

VERSION = 2  # Version 1 lacks the last two fields of `Manifest`.
_MANIFEST, _PROJECTION, _VECTORS = "index.json", "projection.npz", "vectors.bin"
_DRAFT, _LOCK = ".optax_sam.draft", ".optax_sam.lock"
_DTYPE = np.dtype("<f4")


class Manifest(NamedTuple):
    parameters: str  # The SHA-256 of the parameters.
    leaves: list[str]
    layouts: dict[str, list[list[int]]]
    size: int  # The `size` of `index`.
    columns: int  # The length of a row: `size`, or less if the model has fewer parameters.
    examples: int = 0  # Written so far.
    checksum: int = 0  # The CRC-32 of those examples.
    complete: bool = False
    vectors_checksum: int | None = None  # The CRC-32 of their rows.
    projection_checksum: int | None = None  # The CRC-32 of the projection's matrix.


def _flush(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def _checksum(x: np.ndarray, start: int = 0) -> int:
    return zlib.crc32(np.ascontiguousarray(x).data, start)


class Store:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def _damaged(self, name: str) -> ValueError:
        return ValueError(
            f"{self.path / name} is damaged, or is not this index's. Copy the index afresh, or "
            "index again in a new folder."
        )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other writers out. The lock ends with its process, however that ends."""
        with checks.needs_extra("Writing an index to path=", "index"):
            import filelock
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / _LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise ValueError(
                f"Another call is writing the index at {self.path}. Call again once it has "
                "finished, or give another path."
            ) from None
        with lock:
            yield

    def manifest(self) -> Manifest | None:
        """Reads the manifest and checks the rows against it. Returns None if no row is written."""
        # The files are listed first: any that a concurrent writer added come with a manifest.
        names = sorted(x.name for x in self.path.glob("*") if not x.name.startswith("."))
        if not (self.path / _MANIFEST).is_file():
            if names or self.path.is_file():
                raise ValueError(f"path={self.path} holds something else. Give a new folder.")
            return None
        try:
            content = json.loads((self.path / _MANIFEST).read_bytes())
            version = content.pop("version")
            manifest = Manifest(**content) if version <= VERSION else None
        except (ValueError, TypeError, KeyError, AttributeError):
            raise self._damaged(_MANIFEST) from None
        if manifest is None:
            raise ValueError(
                f"The index at {self.path} has version {version}, but this release reads up to "
                f"version {VERSION}. Upgrade optax_sam, or index again at another path."
            )
        if not manifest.examples:
            return None
        try:
            checksum = _checksum(self.vectors(manifest))
        except (FileNotFoundError, ValueError):  # It is missing, or too short.
            raise self._damaged(_VECTORS) from None
        if manifest.vectors_checksum not in (None, checksum):
            raise self._damaged(_VECTORS)
        return manifest._replace(vectors_checksum=checksum)

    def begin(self, digest: str, leaves: list[str], size: int, projection: Projection) -> Manifest:
        """Claims the folder, and writes the manifest, the projection and an empty file of rows."""
        self.manifest()  # Files may have appeared during the fit.
        bases, positions, matrix = jax.device_get(projection)
        layouts = {name: list(dataclasses.astuple(x.layout)) for name, x in bases.items()}
        manifest = Manifest(digest, leaves, layouts, size, matrix.shape[1])
        manifest = manifest._replace(vectors_checksum=0, projection_checksum=_checksum(matrix))
        arrays = {"positions": positions, "matrix": matrix}
        for number, (_, left, right) in enumerate(bases.values()):
            sides = {f"left{number}": left, f"right{number}": right}
            arrays |= {key: x for key, x in sides.items() if x is not None}
        self.commit(manifest)
        with open(self.path / _PROJECTION, "wb") as file:
            np.savez(file, **arrays)
            _flush(file)
        (self.path / _VECTORS).write_bytes(b"")
        return manifest

    def append(self, manifest: Manifest, vectors: np.ndarray, data_checksum: int) -> Manifest:
        """Writes a batch's rows after those that `manifest` counts, then commits the new count."""
        vectors = vectors.astype(_DTYPE)
        with open(self.path / _VECTORS, "r+b") as file:
            file.seek(manifest.examples * manifest.columns * _DTYPE.itemsize)
            file.write(vectors.tobytes())
            _flush(file)
        manifest = manifest._replace(
            examples=manifest.examples + len(vectors),
            checksum=data_checksum,
            vectors_checksum=_checksum(vectors, manifest.vectors_checksum or 0),
        )
        self.commit(manifest)
        return manifest

    def commit(self, manifest: Manifest) -> None:
        with open(self.path / _DRAFT, "wb") as file:
            file.write(json.dumps({"version": VERSION, **manifest._asdict()}).encode())
            _flush(file)
        (self.path / _DRAFT).replace(self.path / _MANIFEST)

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
                positions, matrix = saved["positions"], saved["matrix"]
        except (FileNotFoundError, EOFError, ValueError, KeyError, zipfile.BadZipFile, zlib.error):
            raise self._damaged(_PROJECTION) from None
        if manifest.projection_checksum not in (None, _checksum(matrix)):
            raise self._damaged(_PROJECTION)
        return Projection(jax.device_put(bases), jax.device_put(positions), matrix)
