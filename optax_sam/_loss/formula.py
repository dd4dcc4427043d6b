"""Evaluates the whole batch's loss from one part of the batch at a time.

The part's own trace is run with three edits. Constants and fixed totals become the whole batch's.
Each other sum over the examples is divided by the part's share of the batch, so that it estimates
the whole sum. Averaged by their shares, the parts then give the whole batch's value and gradient,
whatever means, sums and penalties the loss adds up. If the loss is not linear in its totals, they
are measured first, and a part uses the whole totals' values with its own estimates' gradients.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import jaxprs, leaves, trees
from optax_sam._base.devices import Devices
from optax_sam._base.trees import PyTree
from optax_sam._loss import analysis as analyses
from optax_sam._loss import refusals
from optax_sam._loss.analysis import Analysis
from optax_sam._loss.batch import Batch
from optax_sam._loss.bound import Loss
from optax_sam._loss.edits import Edit, Place, become, replay
from optax_sam._loss.graph import Node, upstream
from optax_sam._loss.twins import UNCHANGED, Twins, as_number

_WEIGHT_WITHOUT_TOKENS = 1e-20


def flip(x: jax.Array) -> jax.Array:
    """Reverses the order, so that a maximum finds the minimum."""
    return -x if trees.is_floating(x) else ~x


def _with_own_gradient(kind: str | None, average: jax.Array, own: jax.Array) -> jax.Array:
    """The whole batch's total, from the average of the estimates, with a part's own gradient."""
    if kind != "sum":
        return average > 0 if kind == "max" else average == 0
    if not trees.is_floating(own):
        return jnp.round(average)
    return average + (own - jax.lax.stop_gradient(own))


def _add_edit(edits: dict[Place, Edit], place: Any, edit: Callable[..., Any], *bound: Any) -> None:
    """Adds an edit at `place`, to run after any edit that is already there."""
    first = edits.get(place, lambda x: x)
    edits[place] = Edit(lambda *args: edit(*args[:-1], first(args[-1])), *bound)


def _places(nodes: Iterable[Node]) -> list[Place]:
    return [x.place for x in nodes if x.place]


def _values_at(
    twins: Twins, inputs: Sequence[Any], edits: dict[Place, Edit], places: Sequence[Place]
) -> list[Any]:
    """The values at `places` in a part's trace, computing only what they need."""
    records = replay(twins.other.program, inputs, edits, places, outputs=())[1]
    return [records[place] for place in places]


class Formula:
    """The loss, and the leaves of aux whose numbers are in `outputs`."""

    def __init__(self, loss: Loss, analysis: Analysis, outputs: Sequence[int] = ()) -> None:
        self._loss, self._analysis, self._outputs = loss, analysis, [0, *outputs]
        self._devices = loss.devices if analysis.is_global else Devices()
        self._needed = upstream(analysis.outputs[i] for i in self._outputs) - analysis.in_layers
        self._twins: dict[Any, Twins] = {}
        self.estimated, self.is_linear = analysis.estimated(0), analysis.is_linear
        # The fixed totals are measured here, once, and not inside the loop over the parts.
        self._fixed = self._measure([x for x in analysis.graph.nodes if self._is_fixed(x)])

    def _is_fixed(self, node: Node) -> bool:
        return node in self._needed and node in self._analysis.fixed

    def _inputs(self, params: PyTree, part: Batch) -> list[Any]:
        return jax.tree.leaves(self._loss.devices.local((params, part.data, part.keys)))

    def _traced_on(self, params: PyTree, part: Batch) -> Twins:
        """Pairs the part's trace with the whole batch's. Raises if they treat examples unalike."""
        types = tuple(map(jax.typeof, self._inputs(params, part)))
        if types not in self._twins:
            graph = analyses.trace(self._loss, params, part, None, backward=False).graph
            self._twins[types] = twins = Twins(self._analysis.graph, graph)
            unlike = self._analysis.unlike(twins, part.size) & self._needed
            refusals.require(self._loss, refusals.other_code(self._analysis, unlike, part.size))
        return self._twins[types]

    def _edits(self, twins: Twins, size: int, scale: Any) -> dict[Place, Edit]:
        """Gives a part the whole batch's constants, and multiplies its sums by `scale`."""
        analysis, edits = self._analysis, dict[Place, Edit]()
        for constant in twins.changed & self._needed:
            twin, value = twins.of[constant], constant.value
            if np.shape(twin.value) != np.shape(value):
                value = np.full(np.shape(twin.value), as_number(constant))
            if twin.place and not constant.scope.is_sealed:
                _add_edit(edits, twin.place, functools.partial(become, value))
        summands: set[Place] = set()  # Totals may share a sum, which must be scaled only once.
        for node in self._needed & analysis.totals.keys():
            if node in analysis.sealed:
                (growth,) = twins.growth(node, analysis.sealed[node], exact=True) or UNCHANGED
                factor = scale * (size / analysis.size / growth)
                _add_edit(edits, twins.of[node].place, functools.partial(trees.scale, factor))
            elif self._is_estimate(node):
                for twin in map(twins.of.__getitem__, analysis.totals[node].sums):
                    summands.update(twin.terms or _places([twin]))
        for place in summands:
            _add_edit(edits, place, functools.partial(trees.scale, scale))
        return edits

    def _is_estimate(self, total: Node) -> bool:
        """Whether parts scale this total. Integers and extremes are combined later, unscaled."""
        return total.is_floating and self._analysis.totals[total].kind == "sum"

    def _measure(self, totals: Sequence[Node]) -> dict[Node, Any]:
        """The fixed totals, from this device's data and the other devices' totals."""
        if not totals:
            return {}
        params, batch = leaves.trainable(self._loss.params), self._loss.batch
        devices = self._devices

        def over_devices(total: Node, x: jax.Array) -> jax.Array:
            kind = self._analysis.totals[total].kind
            if kind == "sum":
                return devices.sum(x) / devices.count if total.is_floating else devices.sum(x)
            return flip(devices.max(flip(x))) if kind == "min" else devices.max(x)

        twins = self._traced_on(params, batch)
        edits = self._edits(twins, batch.size, devices.count)
        for total in totals if devices.names else ():
            _add_edit(edits, twins.of[total].place, functools.partial(over_devices, total))
        wanted = _places(twins.of[x] for x in totals)
        found = _values_at(twins, self._inputs(params, batch), edits, wanted)
        return dict(zip(totals, found, strict=True))

    def _part_edits(self, twins: Twins, size: int, scale: Any) -> dict[Place, Edit]:
        edits = self._edits(twins, size, scale)
        for total, value in self._fixed.items():
            _add_edit(edits, twins.of[total].place, become, value)
        return edits

    def estimates(self, params: PyTree, part: Batch, scale: Any) -> list[Any]:
        """A part's estimates of the loss's totals. `scale` is one over its share of the batch."""
        twins = self._traced_on(params, part)
        edits = self._part_edits(twins, part.size, scale)
        wanted = _places(twins.of[x] for x in self.estimated)
        found = _values_at(twins, self._inputs(params, part), edits, wanted)

        def estimate(total: Node, x: jax.Array) -> jax.Array:
            if self._is_estimate(total):
                return trees.widen(x)
            # `any` is decided by counting the parts that found a True, and `all` a False.
            return trees.scale(scale, ~x if self._analysis.totals[total].kind == "min" else x)

        return list(map(estimate, self.estimated, found))

    def on_part(
        self, params: PyTree, part: Batch, scale: Any, whole_totals: Any, recorded: Sequence[Node]
    ) -> tuple[list[Any], list[Any]]:
        """The part's outputs, and its estimates of the `recorded` totals.

        `whole_totals` has the values of the `estimated` totals, if the loss is not linear in them.
        """
        twins, inputs = self._traced_on(params, part), self._inputs(params, part)
        if self._is_own_estimate(twins, part):  # Unedited, it can merge with the caller's pass.
            return jaxprs.evaluate(twins.other.program, inputs), []
        edits = self._part_edits(twins, part.size, scale)
        for total, value in zip(self.estimated, whole_totals or (), strict=False):
            lend = functools.partial(_with_own_gradient, self._analysis.totals[total].kind)
            _add_edit(edits, twins.of[total].place, lend, value)
        places = _places(map(twins.of.__getitem__, recorded))
        outputs, records = replay(twins.other.program, inputs, edits, places)
        return outputs, [records[place] for place in places]

    def _is_own_estimate(self, twins: Twins, part: Batch) -> bool:
        """Whether the edits cancel, as for a mean, so that the part's trace can run unedited."""
        if len(self._outputs) > 1 or self._fixed or not self.is_linear or part.weights is not None:
            return False
        return twins.growth(self._analysis.outputs[0], self._needed, exact=True) == UNCHANGED

    def unedited(self, params: PyTree, part: Batch, outputs: Sequence[int]) -> list[Any]:
        """Some outputs as the loss itself gives them on a part."""
        program = self._traced_on(params, part).other.program
        found = replay(program, self._inputs(params, part), {}, outputs=outputs)[0]
        return [found[i] for i in outputs]

    def is_edited(self, output: int) -> bool:
        made_of = upstream([self._analysis.outputs[output]]) & self._needed
        return not made_of.isdisjoint(self._analysis.changed | self._analysis.totals.keys())

    def from_totals(self, outputs: Sequence[int], totals: dict[Node, Any]) -> list[Any]:
        """Some of the whole batch's outputs, given its estimated totals."""
        analysis, totals = self._analysis, self._fixed | totals
        edits = {x.place: Edit(become, value) for x, value in totals.items() if x.place}
        # The formulas do not read the examples, so zeros stand in for the whole batch.
        data = [jnp.zeros(x.shape, x.dtype) for x in analysis.whole.data]
        batch = self._loss.batch._replace(data=data)
        inputs = self._inputs(leaves.trainable(self._loss.params), batch)
        found = replay(analysis.graph.program, inputs, edits, outputs=outputs)[0]
        return [jnp.asarray(found[i]) for i in outputs]

    def token_counts(self, least: float) -> jax.Array | None:
        """This device's examples' weights, if the loss is a token mean.

        An example without tokens may still have a loss, so it gets `least` times the mean weight.
        """
        analysis, batch = self._analysis, self._loss.batch
        for count in filter(self._divides_all, self._fixed):
            axis = analysis.ownership.example_axis(count.operands[0])
            params = leaves.trainable(self._loss.params)
            twins = self._traced_on(params, batch)
            terms = Place(twins.of[count].scope.path, 0, is_operand=True)
            if axis is None or count.axes:
                continue
            edits = self._part_edits(twins, batch.size, 1)
            (tokens,) = _values_at(twins, self._inputs(params, batch), edits, [terms])
            tokens = jax.lax.stop_gradient(abs(trees.widen(tokens)))
            counts = jnp.moveaxis(tokens, axis, 0).reshape(batch.size, -1).sum(1)
            mean = abs(trees.widen(self._fixed[count])) / analysis.size
            counts, mean = (jnp.where(jnp.isfinite(x), x, 1) for x in (counts, mean))
            return jnp.where(counts > 0, counts, least * trees.as_divisor(mean))
        return None

    def _divides_all(self, count: Node) -> bool:
        """Whether a fixed total scales every term that the examples add to the loss."""
        analysis = self._analysis
        if count.op != "reduce_sum" or count.shape:
            return False
        rows, learned = analysis.ownership.rows, analysis.learned
        counts = analysis.graph.downstream([count], lambda x: x not in rows and x not in learned)

        def is_unscaled(x: Node) -> bool:
            return x.op not in ("mul", "div") or counts.isdisjoint(x.operands)

        unscaled = filter(is_unscaled, upstream(analysis.outputs[:1], is_unscaled))
        return count in analysis.needs(0) and not any(x in self.estimated for x in unscaled)


def _of_token_mean(loss: Loss, analysis: Analysis) -> Formula | None:
    """The formula of this device's batch, or None unless it can be cut and has a fixed total."""
    is_proved = analysis.fixed and refusals.obstacle(analysis, [1]) is None
    is_whole = analysis.size == loss.batch.size
    return Formula(loss, analysis) if is_proved and is_whole else None


def token_counts(loss: Loss, analysis: Analysis) -> jax.Array | None:
    """What each example counts for in the batch's loss, if that is a token mean."""
    formula = _of_token_mean(loss, analysis)
    return formula.token_counts(least=0) if formula else None


def example_weights(loss: Loss, analysis: Analysis) -> jax.Array | None:
    """As `token_counts`, but 0 only for an example whose own loss would be 0 / 0."""
    formula = _of_token_mean(loss, analysis)
    if formula is None or (counts := formula.token_counts(least=0)) is None:
        return None
    totals = analysis.formula_of(analysis.outputs[:1]) & analysis.totals.keys()
    (empty_loss,) = formula.from_totals([0], {x: jnp.zeros(x.shape) for x in totals})
    least = jnp.where(
        jnp.isnan(empty_loss), 0, _WEIGHT_WITHOUT_TOKENS * trees.as_divisor(counts.mean())
    )
    return jnp.where(counts > 0, counts, least)
