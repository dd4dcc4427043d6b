"""The whole batch's loss as a formula of sums over its examples, to which each part adds.

A token mean is `total / count`. The count needs no model, so it is taken from the whole batch. A
part's total, divided by the part's share of the batch, estimates the whole one, and the formula at
that estimate is the part's loss. Averaged by their shares, the parts then give the whole batch's
value and gradient, whatever means, sums and penalties it is made of.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import flow, jaxprs, leaves, trees
from optax_sam._base.jaxprs import Atom, Equation, Program
from optax_sam._base.trees import PyTree
from optax_sam._loss import analysis as analyses
from optax_sam._loss import refusals
from optax_sam._loss.analysis import Analysis, Counterparts
from optax_sam._loss.batch import Batch
from optax_sam._loss.bound import Loss
from optax_sam._loss.example_flow import COSTLY, Pooling

_EXTREMES = {"reduce_max": "max", "reduce_or": "max", "reduce_min": "min", "reduce_and": "min"}
_WEIGHTS_FIX = (
    "Return the sums from there, and divide them outside. Or say how the parts are to be "
    "averaged, as in example_weights=lambda batch: batch['mask'].sum(1)."
)
_NEARLY_NONE = 1e-20


def can_follow(analysis: Analysis) -> bool:
    """Whether the loss's sums were all seen, and no NumPy array holds the batch's size."""

    def first_entries(program: Program) -> list[Any]:
        known = [x for x in program.constants.values() if isinstance(x, np.ndarray) and x.size]
        return [x.flat[:1].tobytes() for x in known if x.dtype.kind == "f"]

    one, other = (first_entries(x.program) for x in (analysis.whole, analysis.doubled))
    return not analysis.loss.has_examples and one == other


def _only_reshapes(equation: Equation) -> bool:
    """Such an equation comes and goes with an axis of length 1, and the next one is matched."""
    return equation.primitive.name in ("broadcast_in_dim", "reshape", "squeeze")


class Formula:
    def __init__(self, loss: Loss, analysis: Analysis) -> None:
        self._loss, self._analysis, self._program = loss, analysis, analysis.whole.program
        self.is_global = analysis.size == loss.batch.size * loss.devices.count
        self._fixed: dict[Atom, Any] = {}
        self._parts: dict[Any, tuple[Program, Counterparts]] = {}
        self.totals = self.costly_totals(0)
        has_counts = not all(map(jaxprs.is_floating, self.totals))
        self.is_linear = not has_counts and analysis.nonlinear_step(self.totals) is None

    def require_sums(self, output: int, fix: str | None = None, subject: str = "") -> None:
        for atom in self.costly_totals(output):
            if self.kind(atom) not in ("sum", "mean", *(("max", "min") if output else ())):
                maker = self._analysis.borders[atom]
                if fix is None and self._analysis.whole.flow(atom).adds_up:
                    fix = "Return its sums, means and penalties from there one by one."
                elif fix is None:
                    fix = _WEIGHTS_FIX if any(jaxprs.inner_programs(maker)) else refusals.REGROUP
                what = "pools the examples in another way than by a sum"
                refusals.refuse(self._loss, what, maker, fix, subject)

    def costly_totals(self, output: int) -> list[Atom]:
        totals = self._analysis.totals(self._program.outputs[output])
        return [x for x in totals if not self._is_fixed(x)]

    def kind(self, atom: Atom) -> str | None:
        """How the parts' values of a total make the whole batch's, if they do."""
        value = self._analysis.whole.flow(atom)
        if value.kind != "pooled":
            return "mean"
        if value.adds_up:
            return self._analysis.sum_or_mean(atom, as_replaced=True)
        if value.all(Pooling) <= self._analysis.layer_poolings:
            return "mean"
        return _EXTREMES.get(self._analysis.borders[atom].primitive.name)

    def _is_fixed(self, atom: Atom) -> bool:
        """Whether a value is had from the whole batch's data at no cost."""
        value = self._analysis.whole.flow(atom)
        is_cheap = COSTLY not in value.marks and not value.has_examples
        maker = None if jaxprs.is_literal(atom) else self._analysis.borders.get(atom)
        if maker and any(jaxprs.inner_programs(maker)):  # The rest of it would run too.
            is_cheap &= all(COSTLY not in self._analysis.whole.flow(x).marks for x in maker.outvars)
        return is_cheap and self._analysis.layer_poolings.isdisjoint(value.all(Pooling))

    def _on_whole_batch(self, atoms: Sequence[Atom]) -> list[Any]:
        loss, params = self._loss, leaves.trainable(self._loss.params)
        (arrays, data, keys), known = self._inputs(params, loss.batch), {}
        if self.is_global and loss.devices.names:
            # Counts are added up over the devices. Anything else needs the arrays that it reads.
            for total in {y: None for x in atoms for y in self._analysis.totals(x)}:
                if (count := self._local_count(total)) is not None:
                    known[total] = loss.devices.local(loss.devices.sum(count[0]))
            needed = jaxprs.leading_to(self._program, atoms, known)
            used = {*jaxprs.variables([x for e in needed.equations for x in e.invars])}
            pairs = zip(data, self._program.inputs[len(arrays) :], strict=False)
            data = [loss.devices.gather(x) if atom in used else x for x, atom in pairs]
        return jaxprs.values_of(self._program, atoms, [*arrays, *data, *keys], known)

    def _local_count(self, total: Atom) -> list[Any] | None:
        """A fixed sum on this device and its terms, if they do not depend on other examples."""
        maker, params = self._analysis.borders[total], leaves.trainable(self._loss.params)
        if maker.primitive.name != "reduce_sum" or self._analysis.statistics(total):
            return None
        program, same = self._traced_on(params, self._loss.batch)
        if (other := same.equation(maker)) is None:
            return None

        def numbers(program: Program, equation: Equation) -> list[Any]:
            equations = jaxprs.leading_to(program, equation.outvars).equations
            atoms: list[Atom] = [x for e in equations for x in e.invars if jaxprs.is_floating(x)]
            return [repr(x.val) for x in atoms if jaxprs.is_literal(x)]

        if numbers(program, other) != numbers(self._program, maker):
            return None
        inputs = jax.tree.leaves(self._inputs(params, self._loss.batch))
        return jaxprs.values_of(program, [*other.outvars, *other.invars], inputs, {})

    def _traced_on(self, params: PyTree, part: Batch) -> tuple[Program, Counterparts]:
        types = jax.tree.map(jax.typeof, self._loss.devices.local((params, part.data, part.keys)))
        if (key := tuple(jax.tree.leaves(types))) not in self._parts:
            program, _ = analyses.trace(self._loss, types, self._analysis.opens_checkpoints)
            self._parts[key] = program, Counterparts(self._program, program)
        return self._parts[key]

    def _inputs(self, params: PyTree, part: Batch) -> tuple[list[Any], list[Any], list[Any]]:
        return self._loss.devices.local((jax.tree.leaves(params), part.data, part.keys))

    def prepare(self, outputs: Sequence[int]) -> None:
        """Takes what these outputs need of the whole batch. Call it outside the parts' loop."""
        analysis, flow_of = self._analysis, self._analysis.whole.flow
        atoms = jaxprs.variables([self._program.outputs[i] for i in outputs])
        ends = [y for x in atoms for y in ([x] if flow_of(x).has_examples else analysis.totals(x))]
        # On the way to a sum, a count or the batch's size may divide the rows themselves.
        before = jaxprs.leading_to(self._program, [x for x in ends if not self._is_fixed(x)])

        in_layers = [x for pooling in analysis.layer_poolings for x in pooling.equation.outvars]
        before_layers = {*jaxprs.leading_to(self._program, in_layers).equations}

        def is_replaced(equation: Equation, atom: Atom) -> bool:
            poolings = flow.union([flow_of(x).all(Pooling) for x in equation.invars])
            kinds = {flow_of(x).kind for x in equation.outvars}
            if equation in before_layers or poolings & analysis.layer_poolings or kinds == {"lost"}:
                return False
            if (
                kinds == {"pooled"}
                and equation.outvars[0] not in analysis.borders
                and not self._is_fixed(equation.outvars[0])
            ):
                return False  # A statistic of the part itself, which only aux can have.
            if kinds == {"shared"} and not analysis.is_resized(equation.outvars[0]):
                return False  # Its result is replaced where it is used, if at all.
            is_number = jaxprs.is_floating(atom) and not jaxprs.shape(atom)
            if jaxprs.is_literal(atom) or not (is_number or flow_of(atom).kind == "pooled"):
                return is_number
            return all(map(self._is_fixed, [atom, *analysis.totals(atom)]))

        self._replaced: dict[tuple[Equation, int], Atom] = {
            (equation, position): atom
            for equation in before.equations
            for position, atom in enumerate(equation.invars)
            if is_replaced(equation, atom)
        }
        wanted = [*filter(self._is_fixed, ends), *jaxprs.variables([*self._replaced.values()])]
        wanted = list(dict.fromkeys(wanted))
        self._fixed = dict(zip(wanted, self._on_whole_batch(wanted), strict=True))

    def token_counts(self, least: float) -> jax.Array | None:
        """This device's examples' weights, if the loss is a token mean.

        One without tokens may still have a loss, so it keeps `least` of the average weight.
        """
        analysis, size = self._analysis, self._loss.batch.size
        for atom in filter(self._divides_all, analysis.totals(self._program.outputs[0])):
            terms = analysis.borders[atom].invars[0]
            rows = analysis.whole.flow(terms).rows
            is_count = rows and rows.are_in_order(jaxprs.shape(terms), analysis.size)
            if rows and is_count and (count := self._local_count(atom)):
                tokens = jax.lax.stop_gradient(abs(trees.widen(count[1])))
                counts = jnp.moveaxis(tokens, rows.axis, 0).reshape(size, -1).sum(1)
                mean = abs(trees.widen(self._on_whole_batch([atom])[0])) / analysis.size
                counts, mean = (jnp.where(jnp.isfinite(x), x, 1) for x in (counts, mean))
                return jnp.where(counts > 0, counts, least * trees.as_divisor(mean))
        return None

    def _divides_all(self, count: Atom) -> bool:
        """Whether a fixed total scales every other, and not one term of the loss alone."""

        def rule(equation: Equation, operands: Sequence[flow.Marks]) -> flow.Marks | None:
            is_scaled = equation.primitive.name in ("mul", "div")
            return (
                flow.UNMARKED if is_scaled and flow.union(operands) == {"count", "total"} else None
            )

        if jaxprs.shape(count) or not self._is_fixed(count):
            return False
        formula = jaxprs.leading_to(
            self._program, self._program.outputs[:1], self._analysis.borders
        )
        inputs = [flow.mark("count"), *[flow.mark("total")] * len(self.totals)]
        return (
            "total"
            not in flow.follow(formula._replace(inputs=[count, *self.totals]), inputs, rule)[0]
        )

    def example_weights(self) -> jax.Array | None:
        """As `token_counts`, with 0 for an example whose own loss would be 0 / 0."""
        if (counts := self.token_counts(least=_NEARLY_NONE)) is None:
            return None
        totals = self._analysis.totals(self._program.outputs[0])
        zeros = {atom: jnp.zeros(jaxprs.shape(atom)) for atom in totals}
        (of_none,) = self.at([0], leaves.trainable(self._loss.params), self._loss.batch, zeros)
        is_empty = counts <= 2 * _NEARLY_NONE * jnp.maximum(counts.mean(), 1)
        return jnp.where(is_empty & jnp.isnan(of_none), 0, counts)

    def on_part(
        self, params: PyTree, part: Batch, totals: Sequence[Atom]
    ) -> tuple[list[Any], list[Any]]:
        """The leaves of the part's own aux, and what the part adds to each of `totals`."""
        inputs = self._inputs(params, part)
        program, same = self._traced_on(params, part)

        def missing(equation: Equation) -> Any:
            what = f"runs other code for {part.size} examples than for {self._analysis.size}"
            refusals.refuse(self._loss, what, equation, _WEIGHTS_FIX)

        replaced: dict[Equation, dict[int, Any]] = {}
        spread: set[Atom] = set()  # Counts that were replaced before being broadcast to the rows.
        for (equation, position), atom in self._replaced.items():
            other = same.equation(equation)
            if other and jaxprs.shape(other.invars[position]) == jaxprs.shape(atom):
                value = atom.val if jaxprs.is_literal(atom) else self._fixed[atom]
                replaced.setdefault(other, {})[position] = value
                spread.update(equation.outvars if _only_reshapes(equation) else ())
            elif self._analysis.whole.flow(atom).kind == "pooled" and atom not in spread:
                if not _only_reshapes(equation):
                    missing(equation)
            elif _only_reshapes(equation):
                spread.update(equation.outvars)

        def run(equation: Equation, operands: Sequence[Any]) -> list[Any]:
            new = replaced.get(equation, {})
            return jaxprs.bind(equation, [new.get(i, x) for i, x in enumerate(operands)])

        wanted = [same.atom(x) or missing(self._analysis.borders[x]) for x in totals]
        program = program._replace(outputs=[*wanted, *program.outputs[1:]])
        values = jaxprs.evaluate(jaxprs.prune(program), jax.tree.leaves(inputs), run)
        share = part.size / self._analysis.size
        added = [
            trees.scale(share, x) if self.kind(atom) == "mean" else jnp.asarray(x)
            for x, atom in zip(values, totals, strict=False)
        ]
        return values[len(totals) :], added

    def at(
        self, outputs: Sequence[int], params: PyTree, part: Batch, totals: dict[Atom, Any]
    ) -> list[Any]:
        """Some of the whole batch's outputs, given its totals."""

        def typed(atom: Atom, x: Any) -> Any:
            exact = x if jaxprs.is_floating(atom) else jnp.round(x) if trees.is_floating(x) else x
            return self._loss.devices.local(exact.astype(jaxprs.dtype(atom)))

        known = self._fixed | {atom: typed(atom, x) for atom, x in totals.items()}
        atoms = [self._program.outputs[i] for i in outputs]
        inputs = jax.tree.leaves(self._inputs(params, part))
        return list(map(jnp.asarray, jaxprs.values_of(self._program, atoms, inputs, known)))

    def loss(self, params: PyTree, part: Batch, estimates: list[Any], around: Any) -> jax.Array:
        """A part's loss. A formula that is not linear is made so `around` the true totals."""

        def of_totals(totals: list[Any]) -> jax.Array:
            return self.at([0], params, part, dict(zip(self.totals, totals, strict=True)))[0]

        if self.is_linear:
            return of_totals(estimates)
        around = self._loss.devices.local(around)
        return jnp.add(*jax.jvp(of_totals, (around,), (trees.add(estimates, around, -1.0),)))
