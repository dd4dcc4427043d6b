"""Passes over the examples, in a fixed order and in as few shapes as possible.

Each shape of batch costs several compilations. So a small batch is filled up with rows of weight
0, and short sequences are lengthened where that leaves every example's loss as it is.
"""

import collections
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import checks
from optax_sam._base.trees import PyTree
from optax_sam._batching.data_set import DataSet, is_collection
from optax_sam._loss.batch import count_examples, has_rows

# Padding takes less time than a compilation if its entries times the parameters are below this.
_CHEAP_PADDING = 2**34
_DIFFERED = (
    "{0} must give the same examples in the same order on every pass, but two passes differed. "
    "Turn off shuffling and augmentation, or pass list({0})."
)


class WeightedBatch(NamedTuple):
    data: PyTree
    weights: np.ndarray  # One for each row of `data`, and 0 for the rows that fill it up.
    size: int  # The number of examples, without the filling rows.
    start: int = 0  # The index of the first example in the data set.
    checksum: int = 0  # The CRC-32 of the data set up to the end of this batch.
    shorter: PyTree = None  # `data` before its sequences were lengthened, if they were.


def take(data: PyTree, rows: Any) -> PyTree:
    return jax.tree.map(lambda x: jax.device_get(x)[rows] if has_rows(x) else x, data)


def as_bytes(x: Any) -> np.ndarray:
    x = jax.random.key_data(x) if checks.is_key(x) else x
    return np.ascontiguousarray(x).reshape(-1).view(np.uint8)


def _numbered(data_set: DataSet) -> Iterator[WeightedBatch]:
    start = checksum = 0
    for data, weights in data_set:
        for x in (*filter(checks.is_array, jax.tree.leaves(data)), weights):
            checksum = zlib.crc32(as_bytes(x).data, checksum)
        yield WeightedBatch(data, weights, len(weights), start, checksum)
        start += len(weights)


def is_batch_for(trace: Callable[[PyTree], Any], data: PyTree) -> bool:
    """Whether `data` is one batch, and `trace(data)` does not fail."""
    try:
        count_examples({"the batch": data})
        trace(data)
    except (TypeError, ValueError, LookupError, AttributeError, AssertionError):
        return False
    return True


def query_batches(queries: Any, like: PyTree, trace: Callable[[PyTree], Any]) -> list[PyTree]:
    """The batches in `queries`, which is one batch or a collection of them.

    A list or tuple could be either. It is compared with the structure of `like`, a training batch.
    If that does not decide, it is one batch if `trace`, which traces the measure, accepts it whole.
    """
    # A loader is a leaf to JAX, and a record of arrays is not.
    is_one = not (is_collection(queries) and jax.tree_util.all_leaves([queries]))
    known: Any = jax.tree.structure(like)
    if type(queries) in (list, tuple) and known != jax.tree.structure(queries):
        are_batches = all(known == jax.tree.structure(x) for x in queries)
        is_one = not are_batches and is_batch_for(trace, queries)
    if is_one:
        count_examples({"queries": queries})
    data_set = DataSet([queries] if is_one else list(queries), name="queries")
    if not (is_one or isinstance(queries, (list, tuple, Iterator))):  # A loader may shuffle.
        again = DataSet(queries, name="queries")
        if [x.checksum for x in _numbered(data_set)] != [x.checksum for x in _numbered(again)]:
            raise ValueError(_DIFFERED.format("queries"))
    batches = [batch for batch, _ in data_set]
    if not batches:
        raise ValueError("queries holds no example. Pass a batch of at least one.")
    return batches


def _filled_up(batch: WeightedBatch, size: int) -> WeightedBatch:
    """The batch with its last example repeated at weight 0, up to `size` rows."""
    rows = np.minimum(np.arange(size), batch.size - 1)
    weights = np.pad(batch.weights, (0, size - batch.size))
    return batch._replace(data=take(batch.data, rows), weights=weights)


class _Shape(NamedTuple):
    """The shapes and types of a batch. Batches with equal `_Shape`s share a compiled program."""

    structure: Any  # The tree structure, each array's rank and dtype, and the other leaves.
    lengths: tuple[tuple[int, ...], ...]  # Each leaf's axes after the first.
    rows: int

    @classmethod
    def of(cls, batch: WeightedBatch) -> "_Shape":
        leaves, structure = jax.tree.flatten(batch.data)
        types = [(x.ndim, x.dtype) if checks.is_array(x) else x for x in leaves]
        lengths = tuple(np.shape(x)[1:] for x in leaves)
        return cls((structure, *types), lengths, len(batch.weights))

    @property
    def row_entries(self) -> int:
        return int(max(map(np.prod, self.lengths)))

    def fits_into(self, other: "_Shape") -> bool:
        own, others = (sum(shape.lengths, ()) for shape in (self, other))
        return self.structure == other.structure and all(np.less_equal(own, others))


def _shared_shapes(counts: dict[_Shape, int], parameters: int) -> dict[_Shape, _Shape]:
    """Maps each shape to the shape that it is padded to. Shapes are grouped unless that wastes much
    work, so the number of groups grows at most with the logarithm of the lengths' range."""

    def is_thrifty(group: list[_Shape]) -> bool:
        padded = group[0].row_entries * max(x.rows for x in group)
        needed = sum(counts[x] * x.rows * x.row_entries for x in group)
        wasted = sum(counts[x] for x in group) * padded - needed
        return wasted <= max(needed + padded, _CHEAP_PADDING / parameters)

    groups: list[list[_Shape]] = []
    for shape in sorted(counts, key=lambda x: (-x.row_entries, -x.rows)):
        hosts = [x for x in groups if shape.fits_into(x[0]) and is_thrifty([*x, shape])]
        if hosts:
            hosts[-1].append(shape)
        else:
            groups.append([shape])
    return {
        x: group[0]._replace(rows=max(y.rows for y in group)) for group in groups for x in group
    }


def _likely_padding(data: PyTree) -> list[list[Any]]:
    """Two guesses at each leaf's padding: 0 or a negative label, and the commonest last entry."""

    def guesses(x: Any) -> tuple[Any, Any]:
        if np.ndim(x) < 2 or checks.is_key(x) or not x.size:
            return 0, 0
        ends, counts = np.unique(np.asarray(x)[:, -1], return_counts=True)
        return np.asarray(x).min(initial=0) if x.dtype.kind == "i" else 0, ends[counts.argmax()]

    return list(map(list, zip(*map(guesses, jax.tree.leaves(data)), strict=True)))


def _lengthened(batch: WeightedBatch, shape: _Shape, padding: list[Any]) -> WeightedBatch:
    def lengthen(x: Any, lengths: tuple[int, ...], value: Any) -> Any:
        added = [(0, new - old) for old, new in zip(np.shape(x)[1:], lengths, strict=True)]
        return np.pad(x, [(0, 0), *added], constant_values=value) if np.any(added) else x

    leaves, structure = jax.tree.flatten(batch.data)
    data = jax.tree.unflatten(structure, map(lengthen, leaves, shape.lengths, padding))
    return batch._replace(data=data, shorter=batch.data)


class Reader:
    """Reads a data set, which must be the same on every pass, since scores are listed by position.

    Args:
        data_set: The batches.
        losses: Gives the loss of each example of a batch.
        parameters: The number of the model's parameters.
        weighed: Gives a batch the weights that its examples have in the loss.
    """

    def __init__(
        self,
        data_set: DataSet,
        losses: Callable[[WeightedBatch], np.ndarray],
        parameters: int,
        weighed: Callable[[WeightedBatch], WeightedBatch] = lambda batch: batch,
    ) -> None:
        self._data_set, self._losses, self._weighed = data_set, losses, weighed
        self._checksums, self._shardings, self.size = [], {}, 0
        counts: dict[_Shape, int] = collections.Counter()
        with data_set.progress_bar("Counting"):
            for batch in _numbered(self._data_set):
                counts[shape := _Shape.of(batch)] += 1
                self._shardings[shape.structure, shape.rows] = [
                    x.sharding if getattr(x, "committed", False) else None
                    for x in jax.tree.leaves(batch.data)
                ]
                self._checksums.append(batch.checksum)
                self.size += batch.size
        data_set.require_weight(self.size)
        self._shapes = _shared_shapes(counts, parameters)
        self._paddings: dict[int, list[Any] | None] = {}  # Keyed by `WeightedBatch.start`.
        self._last_padding: list[list[Any]] = []  # The padding that last worked, to try first.

    @property
    def checksum(self) -> int:
        return self._checksums[-1]

    def first(self) -> WeightedBatch:
        return next(self._read())

    def read(self, title: str) -> Iterator[WeightedBatch]:
        with self._data_set.progress_bar(title):
            yield from self._read()

    def _read(self) -> Iterator[WeightedBatch]:
        total = 0.0
        for batch, checksum in itertools.zip_longest(_numbered(self._data_set), self._checksums):
            if batch is None or batch.checksum != checksum:
                raise ValueError(_DIFFERED.format("batches"))
            batch = self._weighed(self._padded(batch))
            total += batch.weights.sum()
            yield batch
        self._data_set.require_weight(total)

    def _padded(self, batch: WeightedBatch) -> WeightedBatch:
        own = _Shape.of(batch)
        if (shape := self._shapes[own]) == own:
            return batch
        batch = _filled_up(batch, shape.rows)
        if own.lengths != shape.lengths:
            if batch.start not in self._paddings:
                self._paddings[batch.start] = self._neutral_padding(batch, shape)
            if (padding := self._paddings[batch.start]) is not None:
                batch = _lengthened(batch, shape, padding)
        leaves, structure = jax.tree.flatten(batch.data)
        places = zip(leaves, self._shardings[shape.structure, shape.rows], strict=True)
        placed = [x if sharding is None else jax.device_put(x, sharding) for x, sharding in places]
        return batch._replace(data=jax.tree.unflatten(structure, placed))

    def _neutral_padding(self, batch: WeightedBatch, shape: _Shape) -> list[Any] | None:
        """Values to lengthen this batch with that change no example's loss, or None."""
        expected = self._losses(batch)
        for padding in (*self._last_padding, *_likely_padding(batch.data)):
            found = self._losses(_lengthened(batch, shape, padding))
            if np.allclose(found, expected, rtol=1e-4, atol=0, equal_nan=True):
                self._last_padding = [padding]
                return padding
        return None

    def sample(
        self, count: int, left_out: Iterable[int] = (), *, at_random: bool = False
    ) -> Iterator[WeightedBatch]:
        """Yields batches with one example from each of `count` equal stretches of the data, so that
        sorted data is covered evenly. It takes each stretch's first example, or one `at_random`,
        which suits sources that alternate. Examples of weight 0 or in `left_out` are dropped."""
        count = min(count, self.size)
        ends = np.arange(count + 1) * self.size // count
        is_chosen = np.zeros(self.size, bool)
        is_chosen[
            np.random.default_rng(0).integers(ends[:-1], ends[1:]) if at_random else ends[:-1]
        ] = True
        is_chosen[list(left_out)] = False
        # Rows wait here, with their weights, until those of one shape fill a batch.
        waiting: dict[Any, tuple[PyTree, np.ndarray]] = {}
        widths: dict[Any, int] = {}
        for batch in self.read("Sampling" if count < self.size else "Reading"):
            is_kept = is_chosen[batch.start :][: batch.size] & (batch.weights[: batch.size] > 0)
            scalars = [x for x in jax.tree.leaves(batch.data) if not has_rows(x)]
            kind = _Shape.of(batch), *(as_bytes(x).tobytes() for x in scalars if checks.is_array(x))
            rows = take((batch.data, batch.weights), np.flatnonzero(is_kept))
            rows = jax.tree.map(_joined, waiting[kind], rows) if kind in waiting else rows
            width = widths.setdefault(kind, min(count, len(batch.weights)))
            while len(rows[1]) >= width:
                (data, weights), rows = take(rows, np.s_[:width]), take(rows, np.s_[width:])
                yield WeightedBatch(data, weights, width)
            waiting[kind] = rows
        for kind, (data, weights) in waiting.items():
            if len(weights):
                yield _filled_up(WeightedBatch(data, weights, len(weights)), widths[kind])


def _joined(first: Any, second: Any) -> Any:
    concatenate = jnp.concatenate if checks.is_key(first) else np.concatenate
    return concatenate([first, second]) if has_rows(first) else first
