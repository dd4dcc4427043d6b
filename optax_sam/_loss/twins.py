"""Pairs the nodes of two traces of one loss, on different numbers of examples."""

import collections
import math
from collections.abc import Collection, Iterable
from fractions import Fraction
from typing import Any

import jax
import numpy as np

from optax_sam._base import checks
from optax_sam._loss import axes
from optax_sam._loss.graph import REARRANGES, Graph, Node, is_zero, upstream

# The factors by which a value's terms change from one trace to the other. None is unknown. For a
# doubled batch, a mean has {1}, a sum has {2}, and a sum plus a penalty has {1, 2}.
Growth = frozenset[float] | None
UNCHANGED = frozenset({1.0})

_PASSES_GROWTH = REARRANGES | {"add", "add_any", "sub", "neg", "output", "result", "stop_gradient"}
_PASSES_GROWTH |= {"last", "real"}


def _entries(constant: Node) -> np.ndarray:
    value = constant.value
    return np.asarray(jax.random.key_data(value) if checks.is_key(value) else value)


def _is_equal(one: Node, other: Node) -> bool:
    """Whether two constants are the same or, if one is longer, hold the same numbers."""
    if one.value is other.value:
        return True
    mine, theirs = _entries(one), _entries(other)
    if mine.shape != theirs.shape:
        mine, theirs = np.unique(mine), np.unique(theirs)
    return mine.shape == theirs.shape and mine.tobytes() == theirs.tobytes()


def as_number(constant: Node) -> Any:
    """The number that fills a constant, or None."""
    entries = _entries(constant)
    return entries.flat[0] if entries.size and (entries == entries.flat[0]).all() else None


def _sources(node: Node) -> list[Node]:
    sources = [x.source for x in node.computed_operands]
    return sorted(sources, key=lambda x: x.recipe) if node.op == "dot_general" else sources


def details(node: Node) -> tuple[Any, ...]:
    """A node's summed length and constant operands, which tell apart nodes of the same `recipe`."""
    constants = [_entries(x).tobytes() for x in _sources(node) if x.op == "constant"]
    return axes.summed_length(node), *constants


class Twins:
    """Pairs the k-th node that some arithmetic makes in `one` with the k-th such node in `other`.

    Attributes:
        of: The twin in `other` of a node in `one`.
        changed: The constants whose numbers differ, such as the size by which a mean divides.
        strangers: The nodes that `other` makes in another way.
    """

    def __init__(self, one: Graph, other: Graph) -> None:
        self.graph, self.other = one, other
        self.of: dict[Node, Node] = {}
        self.changed: set[Node] = set()
        self.strangers: set[Node] = set()
        theirs = self._by_recipe(other)
        for key, nodes in self._by_recipe(one).items():
            others = theirs.get(key, [])
            if len(nodes) == len(others):
                for node, twin in zip(nodes, others, strict=True):
                    self._pair(node, twin)
            # A Python loop over the examples repeats its nodes, and `einsum` reorders products.
            elif others or nodes[0].op != "dot_general":
                is_alike = set(map(details, nodes)) == set(map(details, others))
                self.strangers.update(() if is_alike else nodes)

    @staticmethod
    def _by_recipe(graph: Graph) -> dict[Any, list[Node]]:
        found, forward = collections.defaultdict(list), upstream(graph.outputs)
        computed = upstream([*graph.outputs, *graph.rules_of(forward)], ranges=False)
        for node in graph.nodes:
            if node.source is node and node.op != "constant" and node in computed:
                found[node in forward, node.recipe, *(x.recipe for x in _sources(node))].append(
                    node
                )
        return found

    def _pair(self, node: Node, twin: Node) -> None:
        self.of[node] = twin
        if node.op == "slice" and node.params["start_indices"] != twin.params["start_indices"]:
            self.strangers.add(node)
        for mine, theirs in zip(_sources(node), _sources(twin), strict=True):
            if mine.op == "constant":
                self.of[mine] = theirs
                if not _is_equal(mine, theirs):
                    self.changed.add(mine)

    def stretch(self, node: Node) -> Fraction:
        """The number of terms that a reduction's twin reduces, divided by the node's own number."""
        mine = axes.summed_length(node) if node in self.of else 0
        return axes.summed_length(self.of[node]) / mine if mine else Fraction(1)

    def growth(self, result: Node, nodes: Collection[Node], *, exact: bool) -> Growth:
        """The `Growth` of `result` through `nodes`, supposing that all the examples are alike.

        A sum grows with the examples, and a mean does not. Unless `exact`, a guard such as
        `maximum(count, 1)` or `count + epsilon` grows as its count does.
        """
        causes = [
            x for x in nodes if x in self.changed or x in self.strangers or self.stretch(x) != 1
        ]
        affected = self.graph.downstream(causes, nodes.__contains__)
        found: dict[Node, Growth] = {}
        for is_last_round in (False, False, True):  # A loop's carry comes before its next value.
            for node in filter(affected.__contains__, self.graph.nodes):
                new = self._growth_of(node, found, exact)
                found[node] = None if is_last_round and new != found[node] else new
        return found.get(result, UNCHANGED)

    def _growth_of(self, node: Node, found: dict[Node, Growth], exact: bool) -> Growth:
        if node in self.changed:
            mine, theirs = as_number(node), as_number(self.of[node])
            return frozenset({float(theirs) / float(mine)}) if mine and theirs else None
        if node in self.strangers:
            return None
        operands = [
            found.get(x, frozenset() if is_zero(x) else UNCHANGED) for x in node.computed_operands
        ]
        terms = [x for x in operands if x is not None]
        if len(terms) < len(operands):
            return None
        stretch, op = float(self.stretch(node)), node.op

        def divisor(x: frozenset[float]) -> float:
            return max(x, default=1) if len(x) < 2 or not exact else math.nan

        is_unchanged = stretch == 1 and all(x <= UNCHANGED for x in terms)
        grown: Iterable[float] = [1.0 if is_unchanged else math.nan]
        if op in ("mul", "dot_general"):
            grown = [stretch * a * b for a in terms[0] for b in terms[1]]
        elif op == "div":
            grown = [a / divisor(terms[1]) for a in terms[0]]
        elif op in ("integer_pow", "sqrt", "rsqrt"):
            grown = [divisor(terms[0]) ** node.params.get("y", 0.5 if op == "sqrt" else -0.5)]
        elif op == "carry" and terms[2:] in ([], [UNCHANGED]):  # Operand 2 is a while's test.
            grown = [a for x in terms[:2] for a in x]
        elif axes.reduction_of(node) == "sum":
            start = len(node.terms) > 0
            added = terms[start : start + max(len(node.terms), 1)]
            grown = [*(terms[0] if start else ()), *(stretch * a for x in added for a in x)]
        elif stretch == 1 and (op in _PASSES_GROWTH or (op == "max" and not exact)):
            grown = [a for x in terms for a in x]
        elif op in ("gt", "ge", "lt", "le", "eq", "ne") and not exact:
            grown = UNCHANGED
        elif op == "select_n" and terms[0] <= UNCHANGED:
            grown = [a for x in terms[1:] for a in x]
        return None if any(map(math.isnan, grown)) else frozenset(grown)
