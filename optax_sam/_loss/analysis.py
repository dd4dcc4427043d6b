"""Reads a loss as a formula of totals over independent examples, or finds why it is not one.

The loss is traced on its batch and on a batch twice as large. Comparing the traces shows which
constants hold the number of examples, and which sums run over the examples: the *totals*.
`Ownership` shows that nothing else joins the examples. Each total is of one of three kinds:

- *fixed*: it needs the data alone, as a count of tokens does, and is taken from the whole batch;
- *estimated*: it needs the model, and each part of the batch adds to it;
- *a layer's*: it normalises activations, as in BatchNorm, which sees each part alone.
"""

import functools
from collections.abc import Collection, Iterable
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import checks, flow, jaxprs, leaves, varying
from optax_sam._base.trees import PyTree
from optax_sam._loss import axes
from optax_sam._loss.batch import Batch
from optax_sam._loss.bound import Loss
from optax_sam._loss.call import is_raw_key
from optax_sam._loss.graph import REARRANGES, Graph, Node, is_zero, upstream
from optax_sam._loss.ownership import Mixing, Ownership, Total
from optax_sam._loss.twins import UNCHANGED, Growth, Twins, as_number

# The errors that a loss may raise when it is traced on a batch size that it does not take.
_MISFITS = (TypeError, ValueError, IndexError, AssertionError, RuntimeError)
_ROOTS = frozenset({"sqrt", "rsqrt", "pow"})


class Traced(NamedTuple):
    """The program from parameters, examples and keys to the loss and the leaves of aux."""

    graph: Graph
    data: list[Node]
    aux_structure: Any


def trace(loss: Loss, params: PyTree, batch: Batch, size: int | None, *, backward: bool) -> Traced:
    """Traces the loss on arrays of these types, resized to `size` examples if that is given."""

    def whole(params: PyTree, data: list[Any], keys: list[Any]) -> tuple[Any, PyTree]:
        if loss.settings.keep_batch_dim:
            return loss(params, Batch(data, None, keys))
        each = jax.vmap(lambda data: loss(params, Batch([x[None] for x in data], None, keys))[0])
        return jnp.mean(each(data)), None

    params, data, keys = jax.tree.map(jax.typeof, loss.devices.local((params, *batch[::2])))
    data = [x.update(shape=(size, *x.shape[1:])) if size else x for x in data]
    program, structure = jaxprs.trace(whole, params, data, keys)
    first = len(jax.tree.leaves(params))
    # The backward rules of float8 layers keep statistics, which parts combine by their maximum.
    backward &= loss.settings.reduction is None and not jax.tree.leaves(
        leaves.float8_scales(leaves.trainable(loss.params))
    )
    graph = Graph(program, range(first, first + len(data)), backward=backward)
    return Traced(graph, graph.inputs[first : first + len(data)], structure.children()[1])


def trace_at(loss: Loss, size: int | None, *, backward: bool = False) -> Traced | Exception:
    try:
        return trace(loss, leaves.trainable(loss.params), loss.batch, size, backward=backward)
    except _MISFITS as error:
        return error


class Analysis:
    """What is proved about a loss on `size` examples.

    Without a `doubled` trace, nothing is known of other sizes, and only a plain mean is recognised.
    """

    def __init__(self, loss: Loss, size: int, whole: Traced, doubled: Traced | None) -> None:
        self.size, self.whole, self._doubled = size, whole, doubled
        # Results for each example need no `axis_name`, so then any mesh axis may split the batch.
        unnamed = jax.sharding.get_abstract_mesh().manual_axes
        self._batch_axes = set(unnamed if loss.settings.axis_name is None else loss.devices.names)
        self.graph, self.outputs = whole.graph, whole.graph.outputs
        self.twins = doubled and Twins(whole.graph, doubled.graph)
        self.changed = self.twins.changed if self.twins else set()
        # Whether the trace covers every device's examples, and has a twin.
        self.is_global = bool(doubled) and size == loss.batch.size * loss.devices.count
        self._needs: dict[int, set[Node]] = {}
        self._params = self.graph.inputs[: len(jax.tree.leaves(leaves.trainable(loss.params)))]

    @functools.cached_property
    def ownership(self) -> Ownership:
        return Ownership(self.graph, self.whole.data, self.size, self.twins)

    @functools.cached_property
    def _doubled_ownership(self) -> Ownership | None:
        other = self._doubled
        return other and Ownership(
            other.graph, other.data, 2 * self.size, Twins(other.graph, self.graph)
        )

    def needs(self, output: int) -> set[Node]:
        """The nodes that an output is made from. The loss is output 0."""
        if output not in self._needs:
            self._needs[output] = _needed(self.graph, output)
        return self._needs[output]

    def formula_of(self, nodes: Iterable[Node]) -> set[Node]:
        """The nodes and their ancestors, back to and including the nearest totals or rows."""
        return upstream(nodes, lambda x: not (x in self.totals or x in self.ownership.rows))

    @functools.cached_property
    def learned(self) -> set[Node]:
        return self.graph.downstream(self._params)

    @functools.cached_property
    def differentiated(self) -> set[Node]:
        return self.graph.downstream(
            self._params, lambda x: x.is_floating and x.op != "stop_gradient"
        )

    @functools.cached_property
    def _not_from_data_alone(self) -> set[Node]:
        draws = [x for x in self.graph.nodes if x.is_random or x.op.endswith("callback")]
        return self.learned | self.graph.downstream(draws)

    @functools.cached_property
    def statistics(self) -> dict[Node, set[Node]]:
        """Finds the totals that are used again, as in `x - x.mean(0)`.

        Maps each node that combines one with rows, or sums it again, to the nodes between the two.
        """
        rows, totals = self.ownership.rows, self.ownership.totals
        pooled = self.graph.downstream(totals, lambda x: x not in rows and x.op != "cotangent")
        return {
            node: upstream(acting, lambda x: x not in totals and x not in rows)
            for node in self.graph.nodes
            if (acting := pooled.intersection(node.operands))
            and (node in totals or any(x in rows for x in node.operands))
        }

    @functools.cached_property
    def layers(self) -> dict[Node, set[Node]]:
        """The `statistics` that act as BatchNorm: they normalise features, before more weights."""
        rows, totals = self.ownership.rows, self.ownership.totals
        weights = self.learned - self.graph.downstream([*rows, *totals])
        weights = {x for x in weights if x.size > 1 and x.source.size > 1}
        weighed = {x for x in rows if not weights.isdisjoint(x.operands)}
        before_weights = upstream(weighed)

        def is_by_feature(node: Node, between: set[Node]) -> bool:
            costly = between & totals.keys() & self._not_from_data_alone
            are_sums = all(x.op.startswith(("reduce_sum", "psum")) for x in costly)
            keeps_features = all(x.shape[len(x.scope.lengths) :] for x in costly)
            is_scaled = node in before_weights or not between.isdisjoint(weights)
            return bool(costly) and are_sums and keeps_features and is_scaled

        found = {x: y for x, y in self.statistics.items() if x in rows and is_by_feature(x, y)}
        scalings = {x for x, way in found.items() if any(y.op in _ROOTS for y in way)}
        before_scalings = upstream(scalings)

        def is_centring(node: Node) -> bool:
            """Whether `node` subtracts a mean, ahead of a scaling or directly ahead of weights."""
            goes_on = node in before_scalings or not weighed.isdisjoint(self.graph.users[node])
            return node.op == "sub" and goes_on

        return {
            x: way
            for x, way in found.items()
            if is_centring(x) or (x in scalings and x.op in ("mul", "div", "add", "sub"))
        }

    @functools.cached_property
    def in_layers(self) -> set[Node]:
        """The nodes that compute the `layers`' statistics. Each part computes these unedited."""
        return set().union(*self.layers.values())

    @functools.cached_property
    def leaks_from_layers(self) -> set[Node]:
        """The nodes that use a layer's totals or sizes other than through the layer's output."""
        sized = {*self.ownership.totals, *self.changed}
        return self.graph.downstream(sized & self.in_layers, lambda x: x not in self.layers)

    @functools.cached_property
    def sealed(self) -> dict[Node, set[Node]]:
        """Maps each sealed call's result that depends on the batch's size to the call's nodes."""
        causes = {
            *self.ownership.totals,
            *self.changed,
        } - self.in_layers
        calls = (x for x in self.graph.nodes if x.op == "result" and not x.scope.is_sealed)
        return {x: inside for x in calls if not causes.isdisjoint(inside := _insides_of(x))}

    @functools.cached_property
    def totals(self) -> dict[Node, Total]:
        """The totals that can be edited. A sealed call's result stands for the totals inside."""
        found = {x: total for x, total in self.ownership.totals.items() if not x.scope.is_sealed}
        for node in found:  # Every part would add an integer sum's starting value again.
            if node.terms and not node.is_floating and not is_zero(node.operands[0]):
                found[node] = found[node]._replace(kind=None)
        return found | {x: Total(self._kind_of_sealed(x), frozenset()) for x in self.sealed}

    def _kind_of_sealed(self, result: Node) -> str | None:
        """Returns "sum" if a part's result, times a constant, is its term of the whole batch's."""
        inside, totals = self.sealed[result], self.ownership.totals
        own = inside & totals.keys() - self.in_layers
        made_of = upstream([result], lambda x: x not in totals and x not in self.ownership.rows)
        is_apart = self._not_from_data_alone.isdisjoint(made_of & totals.keys() - inside)
        adds_up = all(totals[x].kind == "sum" for x in own) and not self.nonlinear_step(own, inside)
        has_factor = not self.twins or len(self.twins.growth(result, inside, exact=True) or ()) == 1
        is_total = result.is_floating and result not in self.ownership.rows
        return "sum" if is_total and is_apart and adds_up and has_factor else None

    @functools.cached_property
    def fixed(self) -> set[Node]:
        """The totals of the data alone, which are computed once from the whole batch.

        A total that needs a matrix product is estimated instead, to save a pass over the whole
        batch, unless it is one of the `statistics`.
        """
        rows = self.ownership.rows
        products = (x for x in self.graph.nodes if x.op in flow.LAYERS and x in rows)
        optional = self.graph.downstream(products).difference(*self.statistics.values())
        found = self.totals.keys() - self._not_from_data_alone - self.in_layers - optional
        return {
            x for x in found - self.sealed.keys() if self.totals[x].kind and not x.scope.in_while
        }

    def estimated(self, *outputs: int) -> list[Node]:
        """The totals in the formulas of these outputs to which each part must add."""
        found = self.formula_of(self.outputs[i] for i in outputs) & self.totals.keys() - self.fixed
        return [x for x in self.graph.nodes if x in found]

    def nonlinear_step(self, totals: Collection[Node], within: Collection[Node]) -> Node | None:
        """The first node among `within` that is not affine in these totals."""
        varying_ = self.graph.downstream(totals, within.__contains__)
        steps = (x for x in self.graph.nodes if x in varying_ and x not in totals)
        return next((x for x in steps if not axes.is_linear(x, varying_)), None)

    @functools.cached_property
    def is_linear(self) -> bool:
        """Whether the loss is affine in its estimated totals."""
        totals, formula = self.estimated(0), self.formula_of(self.outputs[:1])
        return all(x.is_floating for x in totals) and not self.nonlinear_step(totals, formula)

    @functools.cached_property
    def nonlinear_rules(self) -> set[Node]:
        """The steps of custom backward rules that are not linear, such as clipping."""
        seeds = {x for x in self.needs(0) if x.op == "cotangent"}
        moved = self.graph.downstream(seeds, lambda x: x.op != "gradient")
        return {x for x in moved if x.op in axes.NONLINEAR and not axes.is_linear(x, moved)}

    def mixing(self, output: int = 0) -> tuple[Mixing, Node] | None:
        """The longest run of examples that must stay together, and the first node that needs it."""
        worst: tuple[Mixing, Node] | None = None
        both = (self.ownership, self.whole), (self._doubled_ownership, self._doubled)
        for found, traced in both:
            if found and traced and found.mixing:
                needed = _needed(traced.graph, output)
                for node in (x for x in traced.graph.nodes if x in needed and x in found.mixing):
                    run = min(found.mixing[node].run, self.size)
                    if worst is None or run > worst[0].run:
                        worst = found.mixing[node]._replace(run=run), node
        return worst

    @property
    def run_length(self) -> int:
        """How many consecutive examples belong together: 2 for pairs, and 1 if none or all do."""
        mixing = self.mixing()
        return mixing[0].run if mixing and mixing[0].run < self.size else 1

    def growing_axis(self, output: int, *, in_order: bool) -> int | None:
        """The one axis of an output that doubles with the batch, with the examples in order."""
        assert self.twins is not None
        node, doubled = self.outputs[output], self.twins.other.outputs[output].shape
        for axis, length in enumerate(node.shape):
            if doubled == (*node.shape[:axis], 2 * length, *node.shape[axis + 1 :]):
                is_alike = (
                    node not in self.ownership.rows and self.ownership.labels[node][axis] is None
                )
                is_known = is_alike or self.ownership.example_axis(node) == axis
                is_taken = not in_order and self.mixing(output) is not None
                return axis if (is_known or is_taken) and length % self.size == 0 else None
        return None

    def growth(self, output: int) -> Growth:
        """By what factors an output's terms grow when the batch is doubled."""
        if self.twins is None:
            return (
                UNCHANGED if self.is_plain_mean(self.formula_of([self.outputs[output]])) else None
            )
        nodes = upstream([self.outputs[output]]) - self.in_layers
        return self.twins.growth(self.outputs[output], nodes, exact=False)

    @functools.cached_property
    def reduction(self) -> str | None:
        """Returns "mean" if the loss keeps its size as the batch doubles, "sum" if it doubles.

        A sum plus a penalty is a "sum". Any other growth gives None.
        """
        growth = self.growth(0)
        if growth is None or not growth <= {1, 2}:
            return None
        return "sum" if 2 in growth else "mean"

    @property
    def is_mean_of_parts(self) -> bool:
        """Whether the parts' own losses, averaged by their sizes, give the whole batch's."""
        return self.reduction == "mean" and self.is_linear and not self.needs(0) & self.fixed

    def is_plain_mean(self, formula: Collection[Node]) -> bool:
        """Whether a formula is affine in its totals, each divided by the number of its terms."""

        def is_divided(node: Node, counts: Collection[Any]) -> bool:
            if node.op == "div" and (divisor := node.operands[1].source).op == "constant":
                return as_number(divisor) in counts
            users = [x for x in self.graph.users[node] if x in formula]
            passes = node in totals or node.op in REARRANGES
            return passes and bool(users) and all(is_divided(x, counts) for x in users)

        totals = (self.totals.keys() & formula) - self.in_layers
        are_means = all(
            self.totals[x].kind == "sum" and is_divided(x, (axes.summed_length(x), self.size))
            for x in totals
        )
        return are_means and not self.nonlinear_step(totals, formula)

    def exchanges(self, output: int) -> set[Node]:
        """The collectives with which the loss itself puts the devices' examples together."""
        names = self._batch_axes
        found = {x for x in self.needs(output) if names and names & axes.device_axes(x)}
        if not found:  # As for most losses, which then need no search.
            return found
        sized = [*self.whole.data, *self.changed, *self.ownership.totals]
        return (found & self.graph.downstream(sized)) - self.in_layers

    def since_exchanges(self, output: int) -> set[Node]:
        """The nodes that reach an output without an exchange over every axis of the batch."""
        exchanges = {x for x in self.exchanges(output) if not x.params.get("axis_index_groups")}

        def back_to(name: Any) -> set[Node]:
            ends = {x for x in exchanges if name in axes.device_axes(x)}
            return upstream([self.outputs[output]], lambda x: x not in ends)

        names = [x for x in self._batch_axes if jax.lax.axis_size(x) > 1]
        return set().union(*map(back_to, names or self._batch_axes or [None]))

    def unlike(self, twins: Twins, size: int) -> set[Node]:
        """The nodes that the trace on `size` examples computes differently from this trace."""
        doubled, ratio = self.twins or twins, Fraction(size, self.size)
        insides = set().union(*self.sealed.values())

        def differs(node: Node) -> bool:
            if node in twins.changed:  # The part's trace must be able to take this constant.
                twin = twins.of[node]
                has_value = (
                    np.shape(node.value) == np.shape(twin.value) or as_number(node) is not None
                )
                has_place = twin.place or not twin.scope.path
                return (
                    node not in insides if node.scope.is_sealed else not (has_value and has_place)
                )
            if node in self.sealed and self.totals[node].kind and node in twins.of:
                return len(twins.growth(node, self.sealed[node], exact=True) or ()) != 1
            stretch = 1 if doubled.stretch(node) == 1 else ratio
            is_missing = node in self.totals and node not in twins.of
            return is_missing or node in twins.strangers or twins.stretch(node) != stretch

        return set(filter(differs, upstream(self.outputs) - self.in_layers))

    @functools.cached_property
    def unlike_doubled(self) -> set[Node]:
        return self.unlike(self.twins, 2 * self.size) if self.twins else set()


def _needed(graph: Graph, output: int) -> set[Node]:
    needed = upstream([graph.outputs[output]])
    return needed if output else needed | upstream(graph.rules_of(needed))


def _insides_of(result: Node) -> set[Node]:
    """The result of a sealed call, and the nodes in the call from which it is made."""

    def is_inside(x: Node) -> bool:
        path = result.scope.path
        return x is result or (x.scope.is_sealed and x.scope.path[: len(path)] == path)

    return set(filter(is_inside, upstream([result], is_inside)))


def analyse(loss: Loss, size: int, *, backward: bool = False) -> Analysis | Exception | None:
    """Returns the analysis; None if the loss fails at `size`; its error if it fails at double."""
    whole = trace_at(loss, size, backward=backward)
    if isinstance(whole, Exception):
        return None
    doubled = trace_at(loss, 2 * size, backward=backward)
    return doubled if isinstance(doubled, Exception) else Analysis(loss, size, whole, doubled)


def captured_arrays(graph: Graph, names: frozenset[Any]) -> list[Node]:
    """The traced arrays in a loss's closure. Given mesh axes, only those that vary over one."""
    arrays = [x for x in graph.captured.values() if x.shape]
    arrays = [x for x in arrays if not (checks.is_key(x.value) or is_raw_key(x.value))]
    return [x for x in arrays if not names or names & varying.axes_of(x.value)]


def analyse_one_size(loss: Loss, size: int | None) -> Analysis:
    """Analyses one trace, for a loss that takes one size only or closes over its examples."""
    whole = trace(
        loss, leaves.trainable(loss.params), loss.batch, size, backward=loss.settings.keep_batch_dim
    )
    if not loss.slots:
        captured = captured_arrays(whole.graph, loss.devices.local_axes)
        data = [x for x in captured if x in upstream(whole.graph.outputs[:1])]
        size = data[0].shape[0] if data else 1
        whole = whole._replace(data=[x for x in captured if x in data or x.shape[0] == size])
    return Analysis(loss, size or 1, whole, None)
