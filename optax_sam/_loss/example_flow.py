"""How the examples flow through a traced loss.

Each value is shared by all examples, has rows that belong to them, or is pooled from those rows.
Where an operation hides the rows, they are lost until they meet rows again, and the examples are
trusted to have stayed apart. Marks record what has happened on the way to a value.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from optax_sam._base import checks, flow, jaxprs
from optax_sam._base.flow import UNMARKED, Marks, mark
from optax_sam._base.jaxprs import Atom, Equation, Program
from optax_sam._loss import axes
from optax_sam._loss.axes import Rows

PARAMS = "has a derivative in the parameters"
COSTLY = "needs the parameters, a layer or a random draw"
EXCHANGED = "has been put together over devices"
OFFSET = "adds something shared to its sums"
_IN_CHUNKS = "has a row for each chunk of the examples"
_GIVEN, _THIS_STEP = "is an argument or a captured array", "is of one step's examples"

_LINEAR = frozenset(
    {"neg", "convert_element_type", "copy", "name", "real", "reduce_sum", "stop_gradient", "pvary"}
    | {"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "unstack", "psum"}
    | {"psum_invariant", "sharding_constraint", "reshard", "optimization_barrier"}
)
_ADDS = frozenset({"add", "add_any", "sub", "concatenate", "stack"})


@dataclasses.dataclass(frozen=True)
class Number:
    """A number in the code. One that changes with the batch's size tells a mean from a sum."""

    value: Any
    is_nested: bool  # Then it cannot be reached, and replaced by the whole batch's.


@dataclasses.dataclass(frozen=True)
class Term:
    """One of the sums over the examples that a value adds up, with the numbers that made it."""

    numbers: frozenset[Number]


@dataclasses.dataclass(frozen=True)
class Counting:
    """Comes from `arange(length)`."""

    length: int


@dataclasses.dataclass(frozen=True)
class Pooling:
    equation: Equation
    is_nested: bool  # In a loop, a branch or a function with a derivative of its own.


@dataclasses.dataclass(frozen=True)
class Mixing:
    """Runs of `size` examples meet, so that they must stay together."""

    size: int
    equation: Equation
    cause: Literal["operation", "reshape", "position"] = "operation"


@dataclasses.dataclass(frozen=True)
class Statistic:
    """A pooled value acts on the rows."""

    equation: Equation
    poolings: frozenset[Pooling]
    is_costly: bool
    is_scalar: bool
    only_scales: bool
    in_layer: bool = False  # The rows go on to meet weights, as they do after BatchNorm.


class Flow(NamedTuple):
    # "positions" is shared, but counts along an axis that is as long as the batch.
    kind: Literal["shared", "positions", "rows", "pooled", "lost"] = "shared"
    marks: Marks = UNMARKED
    rows: Rows | None = None
    adds_up: bool = False  # Whether it is affine in sums over the examples.

    @property
    def has_examples(self) -> bool:
        return self.kind in ("rows", "lost")

    def all(self, kind: type) -> frozenset[Any]:
        return frozenset(x for x in self.marks if type(x) is kind)


def is_linear(equation: Equation, varies: Sequence[bool]) -> bool:
    """Whether the result is affine in the operands that vary."""
    name = equation.primitive.name
    if name in ("mul", "dot_general"):
        return sum(varies) == 1
    if name in ("div", "gather", "select_n", "cond"):
        return not varies[name in ("div", "gather")]
    rounds = jaxprs.is_floating(equation.invars[0]) and not jaxprs.is_floating(equation.outvars[0])
    return name in _LINEAR | _ADDS and not rounds


def _without(marks: Marks, *kinds: type) -> Marks:
    return frozenset(x for x in marks if type(x) not in kinds)


def _not_caused_by(cause: str, marks: Marks) -> Marks:
    return frozenset(x for x in marks if not (isinstance(x, Mixing) and x.cause == cause))


def _is_zero(value: Flow) -> bool:
    return value.kind == "shared" and value.marks <= {Number(0, False), Number(0, True)}


def _pooled_further(equation: Equation, operands: list[Flow], marks: Marks) -> Flow:
    def is_nested(value: Flow) -> bool:
        return any(pooling.is_nested for pooling in value.all(Pooling))

    # A count that is handed into a loop or a branch is replaced by the whole batch's.
    keeps_counts = not any(map(is_nested, operands))
    varies = [
        x.kind == "pooled" and (keeps_counts or is_nested(x) or COSTLY in x.marks) for x in operands
    ]
    chooses = equation.primitive.name in ("select_n", "cond")
    pairs = list(zip(operands, varies, strict=True))[chooses:]
    sums, others = ([x for x, is_sum in pairs if is_sum == kind] for kind in (True, False))
    factors: Marks = UNMARKED
    if not (chooses or equation.primitive.name in _ADDS):
        factors = flow.union([x.all(Number) for x in others])
    elif not all(map(_is_zero, others)):
        marks |= {OFFSET}
    terms = {Term(term.numbers | factors) for x in sums for term in x.all(Term)}
    adds_up = all(x.adds_up for x in sums) and is_linear(equation, varies)
    return Flow("pooled", _without(marks, Term) | terms, adds_up=adds_up)


def _marks_of(equation: Equation, atom: Atom, operands: list[Flow]) -> Marks:
    name, marks = equation.primitive.name, flow.union([x.marks for x in operands])
    if name in flow.LAYERS or name.startswith("random_") or name.endswith("callback"):
        marks |= {COSTLY}
    if jaxprs.named_axes(equation) and any(x.kind != "shared" for x in operands):
        marks |= {EXCHANGED}
    if (jaxprs.is_floating(atom) or name == "rem") and Counting in map(type, marks):
        marks = _without(marks, Counting) | {_GIVEN}
    has_derivative = jaxprs.is_floating(atom) and name != "stop_gradient"
    return marks if has_derivative else marks - {PARAMS}


class _Follower(NamedTuple):
    size: int
    outer: Equation | None = None  # The loop, branch or call in which it is.

    @property
    def is_nested(self) -> bool:
        return self.outer is not None

    def mixing(self, size: int, equation: Equation, cause: Any = "operation") -> Marks:
        found = Mixing(size, jaxprs.with_line(equation, self.outer), cause)
        return mark(found) if size > 1 else UNMARKED

    def total(self, equation: Equation, marks: Marks, *, adds_up: bool) -> Flow:
        own = {Pooling(equation, self.is_nested), Term(Flow(marks=marks).all(Number))}
        return Flow("pooled", marks - {_IN_CHUNKS} | own, adds_up=adds_up)

    def run(self, program: Program, inputs: Sequence[Flow]) -> dict[Atom, Flow]:
        flows = {atom: self.constant(value) for atom, value in program.constants.items()}
        flows |= dict(zip(program.inputs, inputs, strict=True))
        for equation in program.equations:
            results = self.step(equation, [read(flows, x, self.is_nested) for x in equation.invars])
            flows.update(zip(equation.outvars, results, strict=True))
        return flows

    def call(self, equation: Equation, program: Program, inputs: Sequence[Flow]) -> list[Flow]:
        flows = self._replace(outer=jaxprs.with_line(equation, self.outer)).run(program, inputs)
        return [read(flows, atom, is_nested=True) for atom in program.outputs]

    def constant(self, value: Any) -> Flow:
        if not isinstance(value, np.ndarray):
            return Flow(marks=mark(_GIVEN))
        counts = np.array_equal(value.ravel(), range(value.size))
        marks = mark(Counting(value.size) if counts else _GIVEN)
        if value.shape[:1] == (self.size,) and (value != value[0]).any():
            return Flow("positions", marks, Rows(0, 1, tuple(range(self.size))))
        return Flow(marks=marks)

    def step(self, equation: Equation, operands: list[Flow]) -> list[Flow]:
        name, programs = equation.primitive.name, list(jaxprs.inner_programs(equation))
        if name == "iota":
            axis = equation.params["dimension"]
            length = equation.params["shape"][axis]
            rows = Rows(axis, 1, tuple(range(length))) if length == self.size else None
            return [Flow("positions" if rows else "shared", mark(Counting(length)), rows)]
        if name in ("optimization_barrier", "device_put"):
            return operands
        # A solver may choose one step size for all examples, which changes no result.
        is_solver = name in jaxprs.CUSTOM_DERIVATIVES and jaxprs.uses(programs[0], {"while"})
        if name in jaxprs.CALLS and not is_solver:
            results = self.call(equation, jaxprs.body(equation), operands)
        elif name == "cond":
            branches = zip(
                *(self.call(equation, branch, operands[1:]) for branch in programs), strict=True
            )
            cases = [[operands[0], *values] for values in branches]
            results = [
                self.join(equation, atom, xs, [x.rows for x in xs])
                for atom, xs in zip(equation.outvars, cases, strict=True)
            ]
        elif name == "scan":
            results = self.scan(equation, operands)
        else:
            is_opaque = bool(programs) and not name.startswith(("scatter", "reduce"))
            results = [
                self.operation(equation, result, operands, is_opaque)
                for result in range(len(equation.outvars))
            ]
        # Indices hold the batch's size too, but scale nothing.
        is_index = [
            x.has_examples and not jaxprs.is_floating(y)
            for x, y in zip(results, equation.outvars, strict=True)
        ]
        return [
            x._replace(marks=_without(x.marks, Number)) if drop else x
            for x, drop in zip(results, is_index, strict=True)
        ]

    def operation(
        self, equation: Equation, result: int, operands: list[Flow], is_opaque: bool
    ) -> Flow:
        name = equation.primitive.name
        if (
            name == "reduce_sum"
            and operands[0].kind == "lost"
            and _THIS_STEP not in operands[0].marks
        ):
            is_whole = not jaxprs.shape(equation.outvars[0])
            has_rows = jaxprs.shape(equation.invars[0])[:1] == (self.size,)
            if is_whole and (has_rows or _IN_CHUNKS in operands[0].marks):
                return self.total(equation, operands[0].marks, adds_up=True)
        fates: list[axes.Fate | None] = [
            x.rows and ("lost" if is_opaque else axes.follow(equation, i, x.rows, result))
            for i, x in enumerate(operands)
        ]
        own = [x.rows if x.kind == "rows" else None for x in operands]
        if name == "concatenate" and any(x and x.axis == equation.params["dimension"] for x in own):
            fates = [x and axes.concatenated(equation, own) for x in own]
        elif name.startswith("scatter") or fates[:1] == ["indexed"]:
            # As in `logits[arange(n), labels]`, or where experts sort and count their tokens.
            index = operands[1]
            lengths = {self.size, *jaxprs.shape(equation.invars[0])}
            counts = any(x.length in lengths for x in index.all(Counting))
            is_trusted = index.has_examples if COSTLY in index.marks else counts
            operands = [x._replace(marks=_not_caused_by("position", x.marks)) for x in operands]
            if name == "gather":
                fates[0] = "lost" if is_trusted else "mixed"
            elif counts or not _is_zero(operands[0]):
                fates[1:] = [x and "lost" for x in fates[1:]]
        return self.join(equation, equation.outvars[result], operands, fates)

    def join(
        self, equation: Equation, atom: Atom, operands: list[Flow], fates: Sequence[Any]
    ) -> Flow:
        """The flow of one result, from what becomes of each operand's rows."""
        marks = _marks_of(equation, atom, operands)
        if equation.primitive.name == "reduce_sum" and operands[0].kind in ("shared", "positions"):
            marks |= {Number(math.prod(jaxprs.shape(equation.invars[0])), self.is_nested)}
        own = [(x, fate) for x, fate in zip(operands, fates, strict=True) if x.kind == "rows"]
        counted = {f for x, f in zip(operands, fates, strict=True) if x.kind == "positions"}
        ends = {fate for _, fate in own if isinstance(fate, str)}
        placed = [fate for _, fate in own if isinstance(fate, Rows)]
        for grouped in (fate for _, fate in own if isinstance(fate, axes.Grouped)):
            placed.append(grouped.rows)
            marks |= self.meet(equation, grouped, len(grouped.rows.owners), "reshape")[1]

        if "mixed" in ends or (placed and ends - {"lost"}) or len({x.axis for x in placed}) > 1:
            return Flow("lost", marks | self.mixing(self.size, equation))
        if placed:
            rows, met = self.meet(equation, placed, jaxprs.shape(atom)[placed[0].axis])
            if rows in counted:
                met |= self.mixing(self.size, equation, "position")
            return self.acted_on(equation, operands, Flow("rows", marks | met, rows))
        if ends - {"lost"}:
            pooled = [x.rows for x, _ in own if x.rows]
            first = equation.invars[operands.index(own[0][0])]
            total, met = self.meet(equation, pooled, jaxprs.shape(first)[pooled[0].axis])
            if axes.FILLER in total.owners:
                return Flow("lost", marks)
            marks = self.acted_on(equation, operands, Flow("pooled", marks)).marks
            marks |= met | self.coverage(equation, total)
            return self.total(equation, marks, adds_up="summed" in ends)
        if any(x.has_examples for x in operands):
            return self.acted_on(equation, operands, Flow("lost", marks))
        if any(x.kind == "pooled" for x in operands):
            return _pooled_further(equation, operands, marks)
        count = counted.pop() if len(counted) == 1 and not checks.is_key(atom.aval) else None
        return Flow("positions", marks, count) if isinstance(count, Rows) else Flow("shared", marks)

    def acted_on(self, equation: Equation, operands: list[Flow], result: Flow) -> Flow:
        """Notes the pooled values that act on rows, and the weights that come after them."""
        name, found, marks = equation.primitive.name, set(result.all(Statistic)), result.marks
        for value, atom in zip(operands, equation.invars, strict=False):
            is_float, is_scalar = jaxprs.is_floating(atom), math.prod(jaxprs.shape(atom)) == 1
            is_costly, is_weight = COSTLY in value.marks, PARAMS in value.marks
            marks -= value.all(Number) if value.kind == "pooled" else UNMARKED
            if value.kind == "pooled" and result.kind != "lost" and (is_float or not is_costly):
                scales = name in ("mul", "div", "dot_general") or not is_float
                place = jaxprs.with_line(equation, self.outer)
                found.add(Statistic(place, value.all(Pooling), is_costly, is_scalar, scales))
                if not is_scalar:  # A BatchNorm may span the devices.
                    marks -= value.marks & {EXCHANGED}
            elif value.kind == "shared" and (name in flow.LAYERS or (is_weight and not is_scalar)):
                found = {dataclasses.replace(x, in_layer=True) for x in found}
        return result._replace(marks=_without(marks, Statistic, Pooling, Term) - {OFFSET} | found)

    def meet(
        self, equation: Equation, all_rows: Sequence[Rows], length: int, cause: Any = "operation"
    ) -> tuple[Rows, Marks]:
        """The rows of entries that are combined one by one, and the mixing that this takes."""
        if len(set(all_rows)) == 1:
            return all_rows[0], UNMARKED
        owners = np.stack([rows.listed(length) for rows in all_rows])
        last = owners.max(0)
        first = np.where(owners == axes.FILLER, last, owners).min(0)
        size = next(n for n in self.divisors() if (first // n == last // n).all())
        rows = axes.from_list(all_rows[0].axis, first)
        met = self.mixing(size, equation, cause)
        return rows if isinstance(rows, Rows) else all_rows[0], met

    def coverage(self, equation: Equation, rows: Rows) -> Marks:
        """A sum over some examples only is the same for runs that all have as many of them."""
        counts = np.bincount(rows.owners, minlength=self.size)
        size = next(n for n in self.divisors() if (counts.reshape(-1, n) == counts[:n]).all())
        return self.mixing(size, equation)

    def divisors(self) -> list[int]:
        return [n for n in range(1, self.size + 1) if self.size % n == 0]

    def scan(self, equation: Equation, operands: list[Flow]) -> list[Flow]:
        (fixed, carried), body = jaxprs.scan_layout(equation), jaxprs.body(equation)
        carry, slices = operands[fixed : fixed + carried], operands[fixed + carried :]
        if any(x.kind == "rows" and x.rows and x.rows.axis == 0 for x in slices):
            return self.scan_over_examples(equation, operands)

        def shift(value: Flow, by: int) -> Flow:
            rows = value.rows and value.rows._replace(axis=value.rows.axis + by)
            is_step = rows and rows.axis < 0
            return Flow("shared", value.marks) if is_step else value._replace(rows=rows)

        for _ in range(carried + 2):  # Each round carries a change one place further.
            results = self.call(
                equation, body, [*operands[:fixed], *carry, *(shift(x, -1) for x in slices)]
            )
            pairs = zip(results, carry, strict=False)
            grown = [new._replace(marks=new.marks | old.marks) for new, old in pairs]
            if grown == carry:
                break
            carry = grown
        return carry + [shift(x, 1) for x in results[carried:]]

    def scan_over_examples(self, equation: Equation, operands: list[Flow]) -> list[Flow]:
        """Such a loop may map and add up. Any other carry passes examples on, as an RNN does."""
        fixed, carried = jaxprs.scan_layout(equation)
        body = jaxprs.inline(jaxprs.body(equation), lambda x: x.primitive.name in jaxprs.CALLS)
        is_chunked = any(x.cause == "reshape" for value in operands for x in value.all(Mixing))
        rows = next(x.rows for x in operands[fixed + carried :] if x.kind == "rows")

        def inside(position: int, value: Flow) -> Flow:
            marks = _not_caused_by("reshape", value.marks)
            if fixed <= position < fixed + carried:
                marks |= {position - fixed}
            elif position >= fixed and value.kind == "rows":
                marks |= {_THIS_STEP}
            return Flow("lost" if value.has_examples else "shared", marks)

        results = self.call(equation, body, [inside(*item) for item in enumerate(operands)])
        varying = {i for i in range(carried) if _THIS_STEP in results[i].marks}
        sums = {i for i in varying if _accumulates(body, body.inputs[fixed + i], body.outputs[i])}

        def outside(position: int, value: Flow) -> Flow:
            marks = _without(value.marks, int) - {_THIS_STEP} | {COSTLY}
            if position in sums:
                offset = UNMARKED if _is_zero(operands[fixed + position]) else {OFFSET}
                return self.total(equation, marks | offset, adds_up=True)
            if varying & (value.marks | {position}):
                return Flow("lost", marks | self.mixing(self.size, equation))
            if _THIS_STEP in value.marks and rows and not (is_chunked or rows.axis):
                return Flow("rows", marks, rows)
            return Flow(value.kind, marks | {_IN_CHUNKS} if _THIS_STEP in value.marks else marks)

        return [outside(*item) for item in enumerate(results)]


def _accumulates(body: Program, start: Atom, end: Atom) -> bool:
    """Whether a carry is only ever added to."""
    while start is not end:
        users = [e for e in body.equations for atom in e.invars if atom is start]
        if len(users) != 1 or users[0].primitive.name not in ("add", "convert_element_type"):
            return False
        (start,) = users[0].outvars
    return True


def read(flows: dict[Atom, Flow], atom: Atom, is_nested: bool = False) -> Flow:
    if not jaxprs.is_literal(atom):
        return flows[atom]
    value = np.asarray(atom.val)
    is_number = value.ndim == 0 and value == value  # A NaN would differ from itself.
    return Flow(marks=mark(Number(value.item(), is_nested) if is_number else _GIVEN))


def follow(program: Program, size: int, params: int, data: int) -> dict[Atom, Flow]:
    """Each variable's flow. The inputs are parameters, then arrays of examples, then keys."""
    inputs = [Flow(marks=mark(PARAMS, COSTLY))] * params
    inputs += [Flow("rows", rows=Rows(0, 1, tuple(range(size))))] * data
    inputs += [Flow(marks=mark(COSTLY))] * (len(program.inputs) - len(inputs))
    return _Follower(size).run(program, inputs)
