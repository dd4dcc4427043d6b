"""Gives each part of the batch its own draws from a key in the loss's closure.

Keys among the arguments are folded with the part's index. A key in a closure is out of reach, so
the index is folded in where the traced loss draws from that key.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax

from optax_sam._base import jaxprs
from optax_sam._base.trees import PyTree
from optax_sam._loss import refusals
from optax_sam._loss.analysis import Analysis
from optax_sam._loss.batch import Batch, fold_in
from optax_sam._loss.bound import Loss
from optax_sam._loss.edits import Edit, Place, replay
from optax_sam._loss.graph import Graph, Node, upstream


def _draws(graph: Graph) -> dict[int, list[Node]]:
    """The random draws, by the `recipe` of their key."""
    found = collections.defaultdict(list)
    forward = upstream(graph.outputs)
    for node in graph.nodes:
        if node.is_draw and node in forward:
            found[node.operands[0].recipe].append(node)
    return found


def _changes_in_loop(key: Node, axis: int) -> bool:
    """Whether a key may differ between the iterations of the loop that `axis` stands for."""

    def is_made_inside(x: Node) -> bool:
        is_broadcast = x.op == "move" and axis not in x.axes[0]
        return len(x.scope.lengths) > axis and not is_broadcast

    def changes(x: Node) -> bool:
        is_scanned_over, is_own = len(x.scope.lengths) <= axis, len(x.scope.lengths) == axis + 1
        is_carried = x.op == "carry" and bool(x.axes) and x.operands[1] is not x
        return is_scanned_over or (is_own and (is_carried or x.op == "counter"))

    return any(map(changes, upstream([key], is_made_inside)))


def _distinct_entries(draw: Node) -> int:
    """A draw's size, without the loops that only repeat it with the same key."""
    key, loops = draw.operands[0], len(draw.scope.lengths)
    return math.prod(n for a, n in enumerate(draw.shape) if a >= loops or _changes_in_loop(key, a))


@dataclasses.dataclass(frozen=True)
class _WithOwnDraws(Loss):
    # By the `Node.recipe` of a key: for each draw from it, whether to fold in the part's index.
    folded: Mapping[int, list[bool]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def batch(self) -> Batch:
        """The batch with one more key, which the loops fold with the part's index as usual."""
        batch = super().batch
        return batch._replace(keys=[*batch.keys, jax.random.key(0)])

    def __call__(self, trainable: PyTree, part: Batch) -> tuple[jax.Array, PyTree]:
        inputs = trainable, part._replace(weights=None, keys=part.keys[:-1])
        program, structure = jaxprs.trace(super().__call__, *inputs)
        first = len(jax.tree.leaves(trainable))
        graph = Graph(program, range(first, first + len(part.data)), backward=False)
        fold = Edit(
            functools.partial(fold_in, index=jax.random.bits(part.keys[-1], dtype="uint32"))
        )
        edits: dict[Place, Any] = {}
        for recipe, draws in _draws(graph).items():
            flags = self.folded.get(recipe, [])
            flags = flags if len(flags) == len(draws) else [any(flags)] * len(draws)
            edits |= {
                Place(x.scope.path, 0, True): fold for x, y in zip(draws, flags, strict=True) if y
            }
        return jax.tree.unflatten(structure, replay(program, jax.tree.leaves(inputs), edits)[0])


def with_own_draws(loss: Loss, analysis: Analysis) -> Loss:
    """Wraps the loss if parts would share its per-example noise, and else returns it as it is."""
    graph, twins = analysis.graph, analysis.twins
    if isinstance(loss, _WithOwnDraws) or not _draws(graph):
        return loss
    given = graph.downstream(graph.inputs[len(graph.inputs) - len(loss.batch.keys) :])
    from_data, doubled = graph.downstream(analysis.whole.data), _draws(twins.other) if twins else {}
    folded: dict[int, list[bool]] = {}
    for recipe, draws in _draws(graph).items():
        others = doubled.get(recipe, []) if loss.settings.keep_batch_dim else []
        for i, draw in enumerate(draws):
            key, twin = draw.operands[0], others[i] if len(others) == len(draws) else None
            # A draw that is no larger for more examples, such as noise on the weights, is shared.
            is_shared = twin is not None and _distinct_entries(twin) == _distinct_entries(draw)
            has_own_keys = key in from_data and (twin is None or twin.operands[0].size > key.size)
            folds = not (key in given or is_shared or has_own_keys)
            if folds and draw.scope.is_sealed:
                what = "draws the examples' noise inside a call, from a key in its closure"
                fix = (
                    "Pass the key as an argument, as in loss_fn(params, batch, key), with or "
                    "without reduction=."
                )
                refusals.refuse(loss, refusals.Obstacle(what, draw), fix=fix)
            folded.setdefault(recipe, []).append(folds)
    if not any(map(any, folded.values())):
        return loss
    return _WithOwnDraws(loss.call, loss.settings, loss.devices, loss.slots, loss.weights, folded)
