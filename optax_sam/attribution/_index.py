"""A few numbers for each training example, which answer queries without the data."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from optax_sam._base import checks
from optax_sam._base.trees import PyTree
from optax_sam.attribution import _fisher, _projection
from optax_sam.attribution._data import Batch, DataSet
from optax_sam.attribution._fisher import Fisher
from optax_sam.attribution._influence import as_queries, report
from optax_sam.attribution._model import Model, Options
from optax_sam.attribution._projection import Projection
from optax_sam.attribution._store import Manifest, Store

SIZE = 1024
_FIX = "Give another path, or delete this one."


class Index:
    """What `index` returns.

    Attributes:
        vectors: The `(examples, size)` float32 numbers, mapped from disk if there is a path.
    """

    def __init__(self, model: Model, projection: Projection, vectors: np.ndarray) -> None:
        self.vectors = vectors
        self._model = self._measure = model
        self._measure_fn: Any = None
        self._projection = projection

    def influence(
        self, queries: PyTree, measure_fn: Callable[..., Any] | None = None
    ) -> np.ndarray:
        """The `(examples, queries)` scores: an estimate of what the function `influence` gives."""
        if measure_fn is not self._measure_fn:  # The latest stays compiled.
            self._measure, self._measure_fn = self._model.measuring(measure_fn), measure_fn
        asked = _vectors(self._measure, self._projection, {}, as_queries(queries))
        return report("examples", np.asarray(self.vectors)) @ report("queries", asked).T


def _vectors(
    model: Model, projection: Projection, sample: dict[int, np.ndarray], batch: Batch
) -> np.ndarray:
    rows = sample.pop(batch.start, None)
    if rows is None:
        rows = model.weighted_rows(_projection.selected, projection.selection, batch)
    return (rows @ projection.matrix).astype(np.float32)


def _unwritten(data: DataSet, store: Store, written: Manifest) -> Iterator[Batch]:
    """The batches that the folder lacks, provided that it holds those before them."""
    reached = not written.examples
    for batch in data.read("Indexing"):
        if not reached:
            reached = (batch.start + batch.size, batch.checksum) == (
                written.examples,
                written.checksum,
            )
        elif written.complete:
            reached = False
            break
        else:
            yield batch
    if not reached:
        raise ValueError(
            f"The index at {store.path} was made from other batches, or other example_weights. "
            f"{_FIX} To open a complete one without its data, pass batches=None."
        )


def _write(
    store: Store, manifest: Manifest, data: DataSet, vectors_of: Callable[[Batch], np.ndarray]
) -> Manifest:
    """Adds what is missing, a batch at a time."""
    if manifest.examples:
        # A function cannot be compared, but its results can.
        first = data.first()
        old, new = store.vectors(manifest)[: first.size], vectors_of(first)
        if old.shape != new.shape or not (
            np.linalg.norm(np.nan_to_num(new - old)) <= 0.05 * np.linalg.norm(np.nan_to_num(old))
        ):
            raise ValueError(
                f"The index at {store.path} was made with another loss_fn or fisher, or from other "
                f"batches: the first batch's numbers differ. {_FIX}"
            )
    for batch in _unwritten(data, store, manifest):
        store.write(batch.start, vectors_of(batch))
        manifest = manifest._replace(examples=batch.start + batch.size, checksum=batch.checksum)
        store.commit(manifest)
    if not manifest.complete:
        manifest = manifest._replace(complete=True)
        store.commit(manifest)
    return manifest


def index(
    loss_fn: Callable[..., Any],
    params: PyTree,
    batches: Iterable[PyTree] | None,
    *,
    size: int | None = None,
    path: str | os.PathLike[str] | None = None,
    fisher: Fisher | None = None,
    **options: Any,
) -> Index:
    """Keeps `size` numbers for each example, from which any later query is answered.

    Args:
        loss_fn: The ordinary batch loss, `loss_fn(params, batch)`, without dropout.
        params: The trained parameters, or an NNX model.
        batches: The examples, as a collection of batches. None opens the complete index at `path`.
        size: The numbers for each example: by default 1,024, or as many as the index at `path`
            has. A model with no more parameters than this loses nothing. Building takes about
            `300 * size**2` bytes.
        path: A folder to write to. The same call again resumes a run that was stopped, and opens
            one that was not. Other parameters, batches or settings are refused.
        fisher: The fitted curvature. By default it is fitted on `batches`.
        **options: As in `fisher`.

    Examples:
        >>> import numpy as np
        >>> from optax_sam import attribution
        >>> def loss_fn(w, x):
        ...     return ((x - w) ** 2).mean()
        >>> index = attribution.index(loss_fn, np.zeros(1), [np.array([-3.0, 1.0, 2.0])])
        >>> index.influence(np.array([1.5])).round(1).tolist()
        [[-3.0], [1.0], [2.0]]
    """
    if size is not None:
        checks.static_count("size", size, f"size={SIZE}")
    store = None if path is None else Store(path)
    manifest = store.manifest() if store else None
    if manifest and not fisher:
        model = Model(loss_fn, params, Options.of(options), manifest.leaves)
    else:
        model = _fisher.bind(loss_fn, params, fisher, Options.of(options))
    if manifest:
        model.require(f"The index at {path}", manifest.parameters, manifest.leaves, _FIX)
        if size not in (None, manifest.size):
            raise ValueError(f"size={size}, but the index at {path} has {manifest.size}. {_FIX}")
    size = manifest.size if manifest else int(size or SIZE)

    if batches is None:
        if not (store and manifest and manifest.complete):
            state = (
                f"is unfinished, at {manifest.examples} examples" if manifest else "is not there"
            )
            raise ValueError(f"batches is None, but the index at path={path} {state}. Pass them.")
        if fisher:
            raise ValueError("fisher has no use when batches is None. Leave it out.")
        return Index(model, store.projection(manifest), store.vectors(manifest))

    data = model.data(batches)
    if store:
        store.path.mkdir(parents=True, exist_ok=True)
    sample: dict[int, np.ndarray] = {}
    if store and manifest and not fisher:
        projection = store.projection(manifest)
    else:
        projection, sample = _projection.fit(
            model, data, fisher or _fisher.fit(model, data)[0], size
        )
    vectors_of = functools.partial(_vectors, model, projection, sample)
    if store is None:
        vectors = np.concatenate([vectors_of(batch) for batch in data.read("Indexing")])
    else:
        if manifest is None or not manifest.examples:
            bases = projection.selection.bases
            layouts = {name: list(dataclasses.astuple(x.layout)) for name, x in bases.items()}
            columns = projection.matrix.shape[1]
            manifest = Manifest(model.digest, list(model.dtypes), layouts, size, columns)
            store.begin(manifest, projection)
        vectors = store.vectors(_write(store, manifest, data, vectors_of))
    return Index(model, projection, report("examples", vectors))
