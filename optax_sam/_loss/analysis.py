"""Traces a loss on its batch and on one twice as large, and follows the examples through both."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_sam._base import flow, jaxprs, leaves
from optax_sam._base.jaxprs import Atom, Equation, Program
from optax_sam._base.trees import PyTree
from optax_sam._loss import example_flow
from optax_sam._loss.batch import Batch
from optax_sam._loss.bound import Loss
from optax_sam._loss.example_flow import Flow, Mixing, Number, Pooling, Statistic, Term

# The ways in which a loss says that shapes do not fit.
_MISFITS = (TypeError, ValueError, IndexError, AssertionError, RuntimeError)


def _flat(program: Program, opens_checkpoints: bool) -> Program:
    def opens(equation: Equation) -> bool:
        name, returns_loss = equation.primitive.name, not all(map(jaxprs.shape, equation.outvars))
        return name in jaxprs.INLINE_CALLS or (
            opens_checkpoints and returns_loss and name in jaxprs.CHECKPOINTS
        )

    return jaxprs.inline(program, opens)


def trace(
    loss: Loss, types: tuple[PyTree, list[Any], list[Any]], opens_checkpoints: bool
) -> tuple[Program, Any]:
    """The program from parameters, examples and keys to the loss and aux, and aux's structure."""

    def whole(params: PyTree, data: list[Any], keys: list[Any]) -> tuple[Any, PyTree]:
        if loss.settings.keep_batch_dim:
            return loss(params, Batch(data, None, keys))
        each = jax.vmap(lambda data: loss(params, Batch([x[None] for x in data], None, keys))[0])
        return jnp.mean(each(data)), None

    program, structure = jaxprs.trace(whole, *types)
    return _flat(program, opens_checkpoints), structure.children()[1]


class Traced(NamedTuple):
    program: Program
    aux_structure: Any
    flows: dict[Atom, Flow]

    def flow(self, atom: Atom) -> Flow:
        return example_flow.read(self.flows, atom)


class Counterparts:
    """Finds an equation again in a trace of the same code on another number of examples."""

    def __init__(self, one: Program, other: Program) -> None:
        self._found: dict[Equation, Equation] = {}
        # Operations on axes of length 1 come and go, so only equations of one kind are counted.
        for with_shapes in (False, True):
            mine, theirs = (self._by_kind(x, with_shapes) for x in (one, other))
            for kind, equations in mine.items():
                if len(equations) == len(theirs.get(kind, ())):
                    self._found = dict(zip(equations, theirs[kind], strict=True)) | self._found
        self._makers = {atom: e for e in one.equations for atom in e.outvars}

    @staticmethod
    def _by_kind(program: Program, with_shapes: bool) -> dict[Any, list[Equation]]:
        found: dict[Any, list[Equation]] = {}
        for e in program.equations:
            results = [(jaxprs.dtype(x), with_shapes and jaxprs.shape(x)) for x in e.outvars]
            scalars = [not jaxprs.shape(x) for x in e.invars]
            found.setdefault((e.primitive, *results, *scalars), []).append(e)
        return found

    def equation(self, equation: Equation) -> Equation | None:
        return self._found.get(equation)

    def atom(self, atom: Atom) -> Atom | None:
        """The same result, if it has the same shape there."""
        maker = self._makers[atom]
        other = self._found.get(maker)
        result = other and other.outvars[maker.outvars.index(atom)]
        return result if result and jaxprs.shape(result) == jaxprs.shape(atom) else None


@dataclasses.dataclass(frozen=True)
class Analysis:
    size: int
    whole: Traced
    doubled: Traced
    opens_checkpoints: bool

    @property
    def loss(self) -> Flow:
        one, other = (x.flow(x.program.outputs[0]) for x in (self.whole, self.doubled))
        return one if one.kind == other.kind else one._replace(kind="lost")

    def mixing(self, output: int = 0) -> Mixing | None:
        """The longest run of examples that must stay together. It may be the whole batch."""
        flows = [x.flow(x.program.outputs[output]) for x in (self.whole, self.doubled)]
        found = [x for value in flows for x in value.all(Mixing)]
        return max(found, key=lambda x: (x.size, jaxprs.line_of(x.equation)), default=None)

    @property
    def run(self) -> int:
        """The examples that belong together, such as a pair, if they are fewer than all."""
        mixing = self.mixing()
        return mixing.size if mixing and mixing.size < self.size else 1

    def follows_size(self, output: int) -> bool:
        """Whether an output is made with the number of examples, as a mean is."""
        one, other = (x.flow(x.program.outputs[output]) for x in (self.whole, self.doubled))
        return one.all(Number) != other.all(Number)

    @property
    def is_plain_sum(self) -> bool:
        """Whether the loss adds the examples up, and divides by no count of them."""
        atom = self.whole.program.outputs[0]
        totals = self.totals(atom)
        is_linear = self.nonlinear_step(totals) is None
        are_sums = all(self.sum_or_mean(x) == "sum" for x in totals) and not self.statistics(atom)
        return self.loss.kind == "pooled" and is_linear and are_sums and not self.follows_size(0)

    def is_resized(self, atom: Atom) -> bool:
        return self._counterparts.atom(atom) is None

    def sum_or_mean(self, atom: Atom, *, as_replaced: bool = False) -> str | None:
        """Which it is, if either; `as_replaced`, with the whole batch's numbers where in reach."""
        value, other = self.whole.flow(atom), self._counterparts.atom(atom)
        if not value.adds_up:
            return None
        one, twice = (
            {
                frozenset(n for n in term.numbers if n.is_nested or not as_replaced)
                for term in x.all(Term)
            }
            for x in (value, self.doubled.flow(other) if other else value)
        )
        if one.isdisjoint(twice):
            return "mean"
        return "sum" if one == twice and example_flow.OFFSET not in value.marks else None

    @property
    def hides_sums(self) -> bool:
        """Whether a checkpoint does more to its sums than can be put together from outside."""
        totals = self.totals(self.whole.program.outputs[0])
        hidden = [x for x in totals if self.borders[x].primitive.name in jaxprs.CHECKPOINTS]
        scalars = [x for x in hidden if self.whole.flow(x).kind == "pooled" and not jaxprs.shape(x)]
        scaled = [x for x in scalars if not all(y.in_layer for y in self.statistics(x))]
        return bool(scaled) or not all(self.sum_or_mean(x, as_replaced=True) for x in scalars)

    @functools.cached_property
    def _counterparts(self) -> Counterparts:
        return Counterparts(self.whole.program, self.doubled.program)

    @functools.cached_property
    def layer_poolings(self) -> frozenset[Pooling]:
        """The statistics of layers such as BatchNorm, which see each part of the batch alone."""
        found = [x for atom in self.whole.program.outputs for x in self.statistics(atom)]
        layers = [x for x in found if x.in_layer and (x.is_costly or not x.is_scalar)]
        if all(x.only_scales and not x.is_costly for x in layers):  # Such as counts of tokens.
            return frozenset()
        return frozenset().union(*(x.poolings for x in layers))

    def statistics(self, atom: Atom) -> list[Statistic]:
        return list(self.whole.flow(atom).all(Statistic))

    @functools.cached_property
    def borders(self) -> dict[Atom, Equation]:
        """The values at which the examples' rows end. What follows is a formula of those."""
        flow_of = self.whole.flow
        return {
            atom: equation
            for equation in self.whole.program.equations
            if any(flow_of(x).has_examples for x in equation.invars)
            for atom in equation.outvars
            if not flow_of(atom).has_examples
        }

    def totals(self, atom: Atom) -> list[Atom]:
        """The borders from which a value without rows is made."""
        formula = jaxprs.leading_to(self.whole.program, [atom], self.borders)
        used = jaxprs.variables([x for e in formula.equations for x in e.invars] + [atom])
        return [x for x in dict.fromkeys(used) if x in self.borders]

    def nonlinear_step(self, totals: list[Atom], *, smooth: bool = False) -> Equation | None:
        """Where the loss is not linear in these totals; if `smooth`, integers aside."""
        program = self.whole.program
        formula = jaxprs.leading_to(program, program.outputs[:1], self.borders)

        def rule(equation: Equation, operands: Any) -> flow.Marks | None:
            name, params = equation.primitive.name, equation.params
            if not any(operands) or name in jaxprs.CALLS | {"cond"}:
                return None
            if smooth and not jaxprs.is_floating(equation.outvars[0]):
                return flow.UNMARKED
            is_square = name == "square" or (name == "integer_pow" and params["y"] == 2)
            if smooth and is_square and _is_root(operands[0]):  # As in `norm(residuals) ** 2`.
                return flow.mark("total")
            is_linear = example_flow.is_linear(equation, list(map(bool, operands)))
            return None if is_linear else flow.union(operands) | {equation}

        pooled = [x for x in totals if self.whole.flow(x).kind == "pooled"]
        (marks,) = flow.follow(
            formula._replace(inputs=pooled), [flow.mark("total")] * len(pooled), rule
        )
        return next((x for x in marks if isinstance(x, Equation)), None)


def _is_root(marks: flow.Marks) -> bool:
    return [x.primitive.name for x in marks if isinstance(x, Equation)] == ["sqrt"]


def _trace_at(loss: Loss, size: int, opens_checkpoints: bool) -> tuple[Program, Any] | Exception:
    inputs = leaves.trainable(loss.params), loss.batch.data, loss.batch.keys
    params, data, keys = jax.tree.map(jax.typeof, loss.devices.local(inputs))
    resized = [x.update(shape=(size, *x.shape[1:])) for x in data]
    try:
        return trace(loss, (params, resized, keys), opens_checkpoints)
    except _MISFITS as error:
        return error


def takes(loss: Loss, size: int) -> bool:
    return not isinstance(_trace_at(loss, size, False), Exception)


def analyse(loss: Loss, size: int, opens_checkpoints: bool = False) -> Analysis | Exception | None:
    """The analysis, or what the loss raised at another size, or None if it does not take this."""
    counts = len(jax.tree.leaves(leaves.trainable(loss.params))), len(loss.batch.data)
    traces: list[Traced] = []
    for count in (size, 2 * size):
        traced = _trace_at(loss, count, opens_checkpoints)
        if isinstance(traced, Exception):
            return traced if traces else None
        traces.append(Traced(*traced, example_flow.follow(traced[0], count, *counts)))
    analysis = Analysis(size, traces[0], traces[1], opens_checkpoints)
    return analyse(loss, size, True) if analysis.hides_sums and not opens_checkpoints else analysis
