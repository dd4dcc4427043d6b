"""Which example each entry of each array belongs to.

An array made from the examples has *rows*: an owner for each entry. Where entries of several
owners meet, the examples mix, unless that is a sum whose length grows with the batch. Such a sum
is a *total*, and has no rows. Other arrays have *labels*, which say along which axes their entries
differ. If such an array differs from example to example, the loss depends on their positions.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from optax_sam._loss import axes
from optax_sam._loss.axes import Take, Target
from optax_sam._loss.graph import JOINS, Graph, Node, upstream
from optax_sam._loss.twins import Twins, details

# A label for each position along one axis. Positions with the same label hold equal entries. None
# says that all positions are equal, and True that all may differ.
Labels = np.ndarray | Literal[True] | None
_MOST_ENTRIES = 2**24  # Limits tables of owners, which for pairs of examples could fill the memory.


class Rows(NamedTuple):
    owners: np.ndarray  # Each entry's example, as by `axes.compact`. Padding's owner is `size`.
    # The partial sums behind this array, as in `x.reshape(4, -1).sum(1)`. Ordinary rows have none.
    sums: frozenset[Node] = frozenset()

    @property
    def axes(self) -> list[int]:
        return [axis for axis, length in enumerate(self.owners.shape) if length > 1]


class Total(NamedTuple):
    kind: str | None  # "sum", "max" or "min", if the totals of parts can be put together.
    sums: frozenset[Node]  # The reductions that grow with the batch: usually just the total itself.


class Mixing(NamedTuple):
    run: int  # How many consecutive examples must stay together. It may be the whole batch.
    by_position: bool


class Ownership:
    """Follows `size` examples through a graph. Without `twins`, any sum over them is a total."""

    def __init__(
        self, graph: Graph, data: Collection[Node], size: int, twins: Twins | None
    ) -> None:
        self.size, self._data, self._twins = size, data, twins
        self._runs = [n for n in range(1, size + 1) if size % n == 0]
        self.rows: dict[Node, Rows] = {}
        self.labels: dict[Node, list[Labels]] = {}
        self.totals: dict[Node, Total] = {}
        self.mixing: dict[Node, Mixing] = {}
        # A loop's carry comes before its next value, so nodes are revisited until none changes.
        stale = set(graph.nodes)
        while stale:
            for node in filter(stale.__contains__, graph.nodes):
                stale.remove(node)
                before = self._state(node)
                self._visit(node)
                if before is None or before != self._state(node):
                    stale.update(graph.users[node])

    def example_axis(self, node: Node) -> int | None:
        """The axis along which each example has one run of entries, in the batch's order."""
        rows = self.rows.get(node)
        if rows is None or rows.sums or len(rows.axes) != 1:
            return None
        in_order = np.arange(self.size).repeat(rows.owners.size // self.size)
        return rows.axes[0] if np.array_equal(rows.owners.ravel(), in_order) else None

    def _state(self, node: Node) -> tuple[object, ...] | None:
        if (rows := self.rows.get(node)) is not None:
            return rows.owners.shape, rows.owners.tobytes(), rows.sums
        if (labels := self.labels.get(node)) is not None:
            return tuple(x.tobytes() if isinstance(x, np.ndarray) else x for x in labels)
        return None

    def _visit(self, node: Node) -> None:
        for found in (self.rows, self.labels, self.totals):
            found.pop(node, None)
        if node in self.mixing and self.mixing[node].by_position:  # An operand may have rows now.
            del self.mixing[node]
        if node.size and any(x in self.rows for x in node.operands):
            self._of_rows(node)
        elif (axis := 0 if node in self._data else self._axis_of_noise(node)) is not None:
            owners = np.arange(self.size, dtype=np.int32)
            self.rows[node] = Rows(axes.placed(owners, [axis], len(node.shape)))
        elif node.size and self._grows(node):  # As in `ones(len(x)).sum()`, or a mean of noise.
            self.totals[node] = Total(self._kind_without_rows(node), frozenset({node}))
        if node not in self.rows:
            self.labels[node] = self._labels_of(node)

    def _twin_shape(self, node: Node) -> tuple[int, ...] | None:
        return self._twins.of[node].shape if self._twins and node in self._twins.of else None

    def _axis_of_noise(self, node: Node) -> int | None:
        """The axis along which a draw has an entry for each example."""
        other = self._twin_shape(node) if node.is_draw else None
        pairs = enumerate(zip(node.shape, other or (), strict=False))
        growing = [axis for axis, (mine, theirs) in pairs if mine != theirs]
        return growing[0] if [node.shape[axis] for axis in growing] == [self.size] else None

    def _grows(self, node: Node) -> bool:
        return self._twins is not None and self._twins.stretch(node) != 1

    def _kind_without_rows(self, node: Node) -> str | None:
        assert self._twins is not None
        for mine, theirs in zip(node.operands, self._twins.of[node].operands, strict=False):
            along = zip(self._labels(mine), mine.shape, theirs.shape, strict=False)
            if any(labels is not None and a != b for labels, a, b in along):
                return None
        return axes.reduction_of(node)

    def _record_run(
        self, node: Node, fits: Callable[[int], object], by_position: bool = False
    ) -> int:
        """Returns the shortest run of examples that `fits`. A run above 1 is recorded as mixing."""
        run = next(n for n in self._runs if n == self.size or fits(n))
        old = self.mixing.get(node, Mixing(1, by_position))
        if run > 1:
            self.mixing[node] = old._replace(run=math.lcm(run, old.run))
        return run

    def _mix_all(self, node: Node) -> None:
        self._record_run(node, lambda _: False)
        self.rows[node] = Rows(np.zeros([1] * len(node.shape), np.int32))

    def _merged(self, node: Node, owners: np.ndarray, along: Sequence[int]) -> np.ndarray:
        """The owners after all entries along some axes have met."""
        if all(owners.shape[axis] == 1 for axis in along):
            return owners
        first, last = (find(owners, tuple(along), keepdims=True) for find in (np.min, np.max))
        run = self._record_run(node, lambda n: (first // n == last // n).all())
        return axes.compact(first % self.size // run * run)

    def _covers(self, owners: Iterable[np.ndarray], run: int) -> bool:
        """Whether each run of examples has its share of the entries, and padding has none."""
        counts = np.bincount(np.concatenate([x.ravel() for x in owners]), minlength=self.size)
        return len(counts) == self.size and bool((counts.reshape(-1, run) == counts[:run]).all())

    def _of_rows(self, node: Node) -> None:
        own = {i: self.rows[x] for i, x in enumerate(node.operands) if x in self.rows}
        sums = frozenset().union(*(x.sums for x in own.values()))
        if node.op == "reshape":
            owners = axes.reshaped(own[0].owners, node.operands[0].shape, node.shape)
            self.rows[node] = Rows(owners, sums)
            return
        if node.op in JOINS and not sums and self._try_join(node, own):
            return
        where = {
            i: _join_targets(node, i) if node.op in JOINS else axes.targets(node, i, x.axes)
            for i, x in own.items()
        }
        rank = max([len(node.shape), *(1 + a for x in where.values() for a in _result_axes(x))])
        if sums and not self._only_adds(node, own, where):
            return self._mix_all(node)

        lined_up = []
        for i, (owners, _) in own.items():
            owners = self._merged(node, owners, [a for a, to in enumerate(where[i]) if to is None])
            for axis, to in enumerate(where[i]):
                if isinstance(to, Take) and owners.shape[axis] > 1 and to.entries.min() < 0:
                    owners = np.insert(owners, owners.shape[axis], self.size, axis)
            lined_up.append(axes.placed(owners, where[i], rank))
        owners = lined_up[0]
        for other in (x for x in lined_up[1:] if x is not lined_up[0]):
            entries = math.prod(np.broadcast_shapes(owners.shape, other.shape))
            if entries > max(owners.size, other.size, _MOST_ENTRIES):
                return self._mix_all(node)
            if not np.array_equal(owners, other):
                owners = self._merged(node, np.stack(np.broadcast_arrays(owners, other)), [0])[0]
        self._check_positions(node, owners, where)

        reduced = tuple(range(len(node.shape), rank))
        spans = any(owners.shape[axis] > 1 for axis in reduced)
        grows = self._grows(node) if self._twins else spans and axes.reduction_of(node) == "sum"
        if sums and (grows or node in self.mixing):
            return self._mix_all(node)
        if grows:
            self._record_run(node, lambda n: self._covers([owners], n))
            sums = frozenset({node})
        owners = owners if sums else self._merged(node, owners, reduced)
        owners = axes.compact(owners.min(reduced)) if reduced else owners
        if sums and owners.size == 1:
            self.totals[node] = Total(axes.reduction_of(node), sums)
        elif grows and axes.reduction_of(node) != "sum":
            self._mix_all(node)
        else:
            self.rows[node] = Rows(owners, sums)

    def _only_adds(
        self, node: Node, own: dict[int, Rows], where: dict[int, Sequence[Target]]
    ) -> bool:
        """Whether `node` is linear in sums over chunks of the examples, and drops no chunk."""
        keeps = all(
            isinstance(where[i][a], int | np.integer) for i, x in own.items() for a in x.axes
        )
        is_linear = axes.is_linear(node, {node.operands[i] for i in own})
        return keeps and is_linear and all(x.sums for x in own.values())

    def _check_positions(
        self, node: Node, owners: np.ndarray, where: dict[int, Sequence[Target]]
    ) -> None:
        """Records mixing if examples meet different entries of an operand that has no rows."""
        if owners.size == 1:
            return
        finders = _row_finders(node, self.rows.get(node.operands[0]), where.get(0, ()))
        for i, operand in enumerate(node.operands):
            labels = self.labels.get(operand, ())
            if operand in finders or all(x is None for x in labels):
                continue
            own = _join_targets(node, i) if node.op in JOINS else axes.targets(node, i)
            for label, to in zip(labels, own, strict=True):
                for axis in _result_axes([to]) if label is not None else ():
                    if axis < owners.ndim and owners.shape[axis] > 1:
                        seen = _listed(True if isinstance(to, Take) else label, owners.shape[axis])
                        seen = np.broadcast_to(axes.placed(seen, [axis], owners.ndim), owners.shape)
                        self._record_run(node, lambda n, x=seen: _is_alike(x, owners // n), True)  # type: ignore[misc]

    def _try_join(self, node: Node, own: dict[int, Rows]) -> bool:
        """If `node` joins arrays along an axis of examples, sets its rows and returns True."""
        axis, rank = _join_axis(node), len(node.shape)
        pieces = {}
        for i, x in own.items():
            where = _join_targets(node, i)
            pieces[i] = axes.placed(x.owners, [axis if to is None else to for to in where], rank)
        first = next(iter(pieces.values()))
        if all(x.shape[axis] == 1 and np.array_equal(x, first) for x in pieces.values()):
            return False
        shape = list(np.broadcast_shapes(*(x.take([0], axis).shape for x in pieces.values())))
        filled = []
        for i, operand in enumerate(node.operands):
            shape[axis] = operand.shape[axis] if node.op == "concatenate" else 1
            filled.append(np.broadcast_to(pieces.get(i, np.int32(self.size)), shape))
        # Pieces that the same code makes must cover all the examples between them.
        alike: dict[object, list[np.ndarray]] = {}
        for i in pieces:
            is_whole = self._covers([filled[i]], 1)
            alike.setdefault(is_whole or _code_of(node.operands[i]), []).append(filled[i])
        self._record_run(node, lambda n: all(self._covers(x, n) for x in alike.values()))
        self.rows[node] = Rows(axes.compact(np.concatenate(filled, axis)))
        return True

    def _labels(self, node: Node) -> list[Labels]:
        """An operand's labels. A carry's next value has no labels until it has been visited."""
        unknown: Labels = True if node in self.rows else None
        return self.labels.get(node) or [unknown if n > 1 else None for n in node.shape]

    def _labels_of(self, node: Node) -> list[Labels]:
        rank, depth = len(node.shape), len(node.scope.lengths)
        found: list[Labels] = [None] * rank
        # Noise that grows with the batch is alike for all examples, in distribution.
        is_shared_draw = node.is_draw and self._twin_shape(node) == node.shape
        if is_shared_draw and node.size:
            return [True if axis >= depth and n > 1 else None for axis, n in enumerate(node.shape)]
        if not node.size or node.is_random:
            return found
        if node.op == "iota":
            found[depth + node.params["dimension"]] = True
        elif node.op == "constant":
            # A large table that does not grow is not worth reading. An index has no twin.
            other = self._twin_shape(node)
            is_index = other is None and getattr(node.dtype, "kind", None) in ("b", "i", "u")
            is_read = is_index or other not in (None, node.shape)
            found[depth:] = (
                _distinct(np.asarray(node.value)) if is_read else [True] * (rank - depth)
            )
        elif node.op == "reshape":
            old, before = node.operands[0].shape, self._labels(node.operands[0])
            for mine, theirs in axes.blocks(old, node.shape):
                found[theirs] = _reshaped(before[mine], old[mine], node.shape[theirs])
        else:
            spreads = node.op in ("broadcast_in_dim", "move") or node.op.startswith("psum")
            reached = set(range(rank)) if spreads or node.op in JOINS else set()
            for i, operand in enumerate(node.operands):
                where = _join_targets(node, i) if node.op in JOINS else axes.targets(node, i)
                reached.update(_result_axes(where))
                for label, length, to in zip(
                    self._labels(operand), operand.shape, where, strict=True
                ):
                    if isinstance(to, Take):
                        label = _taken(label, length, to)
                    for axis in (a for a in _result_axes([to]) if a < rank):
                        found[axis] = _both(found[axis], label)
            found = [x if axis in reached else True for axis, x in enumerate(found)]
            if node.op in JOINS:
                found[_join_axis(node)] = self._joined_labels(node)
            if node.op == "counter":
                found[-1] = True
        return [x if length > 1 else None for x, length in zip(found, node.shape, strict=True)]

    def _joined_labels(self, node: Node) -> Labels:
        axis = _join_axis(node)
        if node.op == "stack":
            return True
        starts = {x: i * node.shape[axis] for i, x in enumerate(node.operands)}
        return np.concatenate(
            [starts[x] + _listed(self._labels(x)[axis], x.shape[axis]) for x in node.operands]
        )


def _result_axes(where: Iterable[Target]) -> list[int]:
    return [a for x in where if x is not None for a in (x.axes if isinstance(x, Take) else [x])]


def _join_axis(node: Node) -> int:
    own = node.params.get("dimension", node.params.get("axis"))
    return len(node.shape) - 1 if own is None else len(node.scope.lengths) + own


def _join_targets(node: Node, position: int) -> list[Target]:
    axis, rank = _join_axis(node), len(node.operands[position].shape)
    if node.op == "stack":
        return [a + (a >= axis) for a in range(rank)]
    return [None if a == axis else a for a in range(rank)]


def _row_finders(node: Node, first: Rows | None, where: Sequence[Target]) -> set[Node]:
    """The index columns that only find each example's own row, as in `x[arange(n), y]`."""
    if not node.indices:
        return set()
    if node.op.startswith("scatter"):
        found = set(axes.scattered_by_row(node).values())
    else:
        depth = len(node.scope.lengths)
        found = {a - depth for a in (first.axes if first else ()) if isinstance(where[a], Take)}
    others = {holder for axis, (holder, _) in axes.columns(node).items() if axis not in found}
    return {x for x in node.indices if x.is_constant} - others


def _code_of(node: Node) -> frozenset[object]:
    """A key that is equal for arrays that the same code makes, from whichever examples."""

    def offset(x: Node) -> object:
        if x.op in ("split", "unstack") and x.place:
            return x.params["axis"] and x.place.position
        return tuple(filter(None, x.params["start_indices"][1:])) if x.op == "slice" else None

    made_of = upstream([node], ranges=False)
    named = {(x.recipe, details(x)) for x in made_of if x.source is x}
    return frozenset(named | {(x.recipe, offset(x)) for x in made_of if offset(x)})


def _is_alike(labels: np.ndarray, groups: np.ndarray) -> bool:
    """Whether each group of entries has the same labels, in the same order."""
    counts = np.unique(groups, return_counts=True)[1]
    if (counts != counts[0]).any():
        return False
    by_group = labels.ravel()[np.argsort(groups.ravel(), kind="stable")].reshape(len(counts), -1)
    return bool((by_group == by_group[0]).all())


def _listed(labels: Labels, length: int) -> np.ndarray:
    return labels if isinstance(labels, np.ndarray) else np.arange(length) * bool(labels)


def _both(one: Labels, other: Labels) -> Labels:
    if one is None or other is None or one is True or other is True:
        return other if one is None or other is True else one
    return np.unique(np.stack([one, other]), axis=1, return_inverse=True)[1].ravel()


def _taken(labels: Labels, length: int, take: Take) -> Labels:
    if take.entries.ndim != 1:
        return None if labels is None else True
    return _distinct(np.append(_listed(labels, length), -1)[take.entries])[0]


def _distinct(x: np.ndarray) -> list[Labels]:
    """The labels of an array whose entries are known."""
    x = axes.compact(x)
    return [
        np.unique(x, axis=axis, return_inverse=True)[1].ravel() if length > 1 else None
        for axis, length in enumerate(x.shape)
    ]


def _reshaped(labels: list[Labels], old: Sequence[int], new: Sequence[int]) -> list[Labels]:
    """The labels after one block of axes is reshaped."""
    long = [x for x, length in zip(labels, old, strict=True) if length > 1]
    if (
        all(x is None for x in long)
        or all(x is True for x in long)
        or math.prod(old) > _MOST_ENTRIES
    ):
        return [None if all(x is None for x in long) else True] * len(new)
    listed = [
        np.unique(_listed(x, n), return_inverse=True)[1] for x, n in zip(labels, old, strict=True)
    ]
    return _distinct(np.ravel_multi_index(np.ix_(*listed), old).reshape(new))
