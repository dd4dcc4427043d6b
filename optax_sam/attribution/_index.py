"""A few numbers for each training example, which answer queries without the data.

The most prominent coordinates of a whitened gradient lie in a small block of each matrix, which is
cheap to compute. The index stores their leading principal components, fitted on sampled examples.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import checks
from optax_sam._base.trees import PyTree
from optax_sam.attribution import _fisher
from optax_sam.attribution._data import Reader, WeightedBatch
from optax_sam.attribution._fisher import Fisher
from optax_sam.attribution._influence import read_queries, report
from optax_sam.attribution._model import Arrays, Model
from optax_sam.attribution._preconditioner import (
    Basis,
    Projection,
    coordinates,
    flat,
    largest,
    offsets,
)
from optax_sam.attribution._store import Manifest, Store

SIZE = 1024
_COORDINATES, _SAMPLED_EXAMPLES = 8, 6  # Both are multiplied by the index's size.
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
        if measure_fn is not self._measure_fn:  # Only the latest measure stays compiled.
            self._measure, self._measure_fn = self._model.measuring(measure_fn), measure_fn
        batches = read_queries(self._measure, self._measure.queries(queries))
        asked = np.concatenate([_vectors(self._measure, self._projection, {}, x) for x in batches])
        return report("examples", np.asarray(self.vectors)) @ report("queries", asked).T


def _selected(selection: Any, grads: Arrays, norm: jax.Array) -> tuple[None, jax.Array]:
    bases, positions = selection
    return None, flat(coordinates(bases, grads))[positions]


def _narrow(side: Any, matrices: np.ndarray, axes: np.ndarray, count: int) -> tuple[Any, Any]:
    """Cuts one side of a `Basis` to the `axes` in use. Returns that side and `axes` renumbered."""
    used = [np.unique(axes[matrices == matrix]) for matrix in range(count)]
    kept, renumbered = np.zeros((count, max(map(len, used))), np.int32), np.empty_like(axes)
    for matrix, own in enumerate(used):
        kept[matrix, : len(own)] = own
        renumbered[matrices == matrix] = np.searchsorted(own, axes[matrices == matrix])
    narrowed = kept if side is None else np.take_along_axis(np.asarray(side), kept[:, None], 2)
    return narrowed, renumbered


def _select(fitted: Fisher, count: int) -> tuple[Any, np.ndarray, np.ndarray]:
    """Chooses the `count` most prominent coordinates. Returns their `(bases, positions)`, their
    gains, and a mask of the joint coordinates among them."""
    by = fitted._preconditioner
    gains = jax.device_get(by.gains)
    if len(by.joint) == sum(
        x.size for x in gains.values()
    ):  # As for a Hessian, which has no units.
        chosen = np.asarray(by.joint)
    else:
        chosen = largest({name: -x * x * fitted._units[name] for name, x in gains.items()}, count)
    bases, positions, chosen_gains, end = {}, [], [], 0
    for name, start in offsets(gains).items():
        own = chosen[(start <= chosen) & (chosen < start + gains[name].size)] - start
        if not own.size:
            continue
        layout, left, right = by.bases[name]
        matrices, rows, columns = np.unravel_index(own, layout.shape)
        left, rows = _narrow(left, matrices, rows, layout.shape[0])
        right, columns = _narrow(right, matrices, columns, layout.shape[0])
        shape = layout.shape[0], left.shape[-1], right.shape[-1]
        bases[name] = Basis(layout, left if layout.shape[1] > 1 else None, right)
        positions.append(end + np.ravel_multi_index((matrices, rows, columns), shape))
        chosen_gains.append(gains[name].flat[own])
        end += int(np.prod(shape))
    selection = jax.device_put((bases, np.concatenate(positions)))
    return selection, np.concatenate(chosen_gains), np.isin(chosen, by.joint)


@jax.jit
def _principal_axes(rows: jax.Array, mixture: jax.Array) -> jax.Array:
    """Orthonormal axes that span random mixtures of the rows, so mostly the leading components.
    Rows are normalised, or a few large gradients would take all the axes."""
    norms = jnp.linalg.norm(rows, axis=1, keepdims=True)
    return jnp.linalg.qr((rows / jnp.where(norms > 0, norms, 1)).T @ mixture)[0]


def _fit_projection(
    model: Model, data: Reader, fitted: Fisher, size: int
) -> tuple[Projection, dict[int, np.ndarray]]:
    """The projection and, if all the data was read, the chosen coordinates by `batch.start`."""
    _fisher.warn_if_approximate(fitted)
    mixing, by_start = np.asarray(fitted._preconditioner.mixing), {}
    selection, gains, is_joint = _select(fitted, max(_COORDINATES * size, len(mixing)))
    if len(gains) <= size:
        matrix = np.diag(gains)
        matrix[np.ix_(is_joint, is_joint)] = mixing.T
    else:
        select = functools.partial(model.weighted_rows, _selected, selection)
        if data.size <= (count := _SAMPLED_EXAMPLES * max(size, SIZE)):
            by_start = {batch.start: select(batch) for batch in data.read("Sampling")}
        rows = np.concatenate(
            [*by_start.values()] or [*map(select, data.sample(count, at_random=True))]
        )
        np.nan_to_num(rows, copy=False)
        together = rows[:, is_joint] @ mixing.T
        rows *= gains
        rows[:, is_joint] = together
        mixture = np.random.default_rng(0).standard_normal((len(rows), size), np.float32)
        axes = np.asarray(_principal_axes(rows, mixture.astype(rows.dtype)))
        matrix = gains[:, None] * axes
        matrix[is_joint] = mixing.T @ axes[is_joint]
    return Projection(selection[0], selection[1], matrix * fitted._scale**0.5), by_start


def _vectors(
    model: Model, projection: Projection, by_start: dict[int, np.ndarray], batch: WeightedBatch
) -> np.ndarray:
    rows = by_start.pop(batch.start, None)
    if rows is None:
        rows = model.weighted_rows(_selected, projection[:2], batch)
    return (rows @ projection.matrix).astype(np.float32)


def _unwritten(data: Reader, store: Store, written: Manifest) -> Iterator[WeightedBatch]:
    """Yields the batches that the index lacks. Raises if the written batches differ from `data`."""
    reached = not written.examples
    for batch in data.read("Indexing"):
        if not reached:
            is_last = batch.start + batch.size == written.examples
            reached = is_last and batch.checksum == written.checksum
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
    store: Store,
    manifest: Manifest,
    data: Reader,
    vectors_of: Callable[[WeightedBatch], np.ndarray],
) -> Manifest:
    """Appends the missing rows, a batch at a time, and returns the complete manifest."""
    if manifest.examples:
        # Recomputing the first batch's rows shows whether loss_fn or fisher has changed.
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
        manifest = store.append(manifest, vectors_of(batch), batch.checksum)
    if not manifest.complete:
        manifest = manifest._replace(complete=True)
        store.commit(manifest)
    return manifest


def _build(
    model: Model,
    data: Reader,
    fitted: Fisher | None,
    size: int | None,
    store: Store | None,
    manifest: Manifest | None,
) -> Index:
    """Makes the index, or resumes the one that `manifest` describes."""
    _fisher.require_own_loss(fitted, model)
    by_start: dict[int, np.ndarray] = {}
    if store and manifest and not fitted:
        size, projection = manifest.size, store.projection(manifest)
    else:
        fitted = fitted or _fisher.fit(model, data)[0]
        lossless = len(fitted._preconditioner.joint)
        size = manifest.size if manifest else int(size or max(SIZE, lossless))
        projection, by_start = _fit_projection(model, data, fitted, size)
    vectors_of = functools.partial(_vectors, model, projection, by_start)
    if store is None:
        vectors = np.concatenate([vectors_of(batch) for batch in data.read("Indexing")])
    else:
        manifest = manifest or store.begin(model.digest, list(model.dtypes), size, projection)
        vectors = store.vectors(_write(store, manifest, data, vectors_of))
    return Index(model, projection, report("examples", vectors))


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
        params: The trained parameters, or an NNX or Keras model.
        batches: The examples, as a collection of batches. None opens the complete index at `path`.
        size: How many numbers to keep. With no more parameters than this, the index loses
            nothing. By default 1,024; where `fisher` holds a Hessian, one for each parameter; or
            as many as the index at `path` has. Building takes about `400 * size**2` bytes.
        path: A new or empty folder to write to, which needs the `index` extra. The same call again
            resumes an unfinished index, or opens a complete one. Other parameters, batches
            or settings are refused, and so is a second writer.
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
    will_write = batches is not None and not (manifest and manifest.complete)
    with store.locked() if store and will_write else contextlib.nullcontext():
        if store and will_write:
            manifest = store.manifest()  # Another writer may have gone on before the lock was ours.
        if manifest and not fisher:
            model = Model(loss_fn, params, options, manifest.leaves)
        else:
            model = _fisher.bind(loss_fn, params, fisher, options)
        if manifest:
            model.require(f"The index at {path}", manifest.parameters, manifest.leaves, _FIX)
            if size not in (None, manifest.size):
                raise ValueError(
                    f"size={size}, but the index at {path} has {manifest.size}. {_FIX}"
                )
        if batches is not None:
            return _build(model, model.data(batches), fisher, size, store, manifest)
    if not (store and manifest and manifest.complete):
        state = f"is unfinished, at {manifest.examples} examples" if manifest else "is not there"
        raise ValueError(f"batches is None, but the index at path={path} {state}. Pass batches.")
    if fisher:
        raise ValueError("fisher has no use when batches is None. Leave it out.")
    return Index(model, store.projection(manifest), store.vectors(manifest))
