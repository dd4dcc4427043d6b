"""Follows marks from the inputs of a traced program to its outputs.

By default a result carries the marks of all its operands. A rule may overrule that for any
equation, which is how an analysis blocks a path or leaves a mark of its own.
"""

from collections.abc import Callable, Hashable, Sequence

from optax_sam._base import jaxprs
from optax_sam._base.jaxprs import Atom, Equation, Program

Marks = frozenset[Hashable]
# The marks for each result of an equation, given those of its operands, or None for the default.
Rule = Callable[[Equation, Sequence[Marks]], Marks | None]

UNMARKED: Marks = frozenset()
LAYERS = frozenset({"dot_general", "conv_general_dilated"})

_RUNS_ITS_BODY = jaxprs.CALLS | {"shard_map"}
_ONE_RESULT_PER_OPERAND = frozenset({"optimization_barrier", "device_put"})


def mark(*labels: Hashable) -> Marks:
    return frozenset(labels)


def union(marks: Sequence[Marks]) -> Marks:
    return UNMARKED.union(*marks)


def follow(
    traced: Program,
    inputs: Sequence[Marks],
    rule: Rule = lambda equation, operands: None,
    captured: Marks = UNMARKED,
) -> list[Marks]:
    """The marks that reach each output. Arrays taken from closures start with `captured`."""

    def run(traced: Program, inputs: Sequence[Marks]) -> list[Marks]:
        marks = dict(zip(traced.inputs, inputs, strict=True))

        def read(atom: Atom) -> Marks:
            if jaxprs.is_literal(atom) or atom not in marks:
                return captured if jaxprs.shape(atom) else UNMARKED
            return marks[atom]

        for equation in traced.equations:
            operands = [read(atom) for atom in equation.invars]
            marks.update(zip(equation.outvars, step(equation, operands), strict=True))
            for atom in equation.invars:
                if jaxprs.is_reference(atom):  # It may have been written to.
                    marks[atom] = union(operands)
        return [read(atom) for atom in traced.outputs]

    def step(equation: Equation, operands: list[Marks]) -> list[Marks]:
        name = equation.primitive.name
        if (ruled := rule(equation, operands)) is not None:
            return [ruled] * len(equation.outvars)
        if name in _RUNS_ITS_BODY:
            return run(jaxprs.body(equation), operands)
        if name == "cond":
            index, *rest = operands
            branches = [run(branch, rest) for branch in jaxprs.inner_programs(equation)]
            return [index | union(results) for results in zip(*branches, strict=True)]
        if name == "scan":
            return scan(equation, operands)
        if name == "while":
            return while_loop(equation, operands)
        if name in _ONE_RESULT_PER_OPERAND:
            return operands
        return [union(operands)] * len(equation.outvars)

    def scan(equation: Equation, operands: list[Marks]) -> list[Marks]:
        fixed, carried = jaxprs.scan_layout(equation)
        constants, slices = operands[:fixed], operands[fixed + carried :]

        def iterate(carry: list[Marks]) -> list[Marks]:
            return run(jaxprs.body(equation), [*constants, *carry, *slices])

        # One more iteration drops the marks of an initial carry that the body overwrites.
        start = operands[fixed : fixed + carried]
        results = iterate(_fixed_point(lambda carry: iterate(carry)[:carried], start))
        return results if equation.params["length"] else start + results[carried:]

    def while_loop(equation: Equation, operands: list[Marks]) -> list[Marks]:
        condition, first, body, second = jaxprs.while_layout(equation)

        def iterate(carry: list[Marks]) -> list[Marks]:
            (proceed,) = run(condition, operands[:first] + carry)
            return [proceed | x for x in run(body, operands[first : first + second] + carry)]

        return _fixed_point(iterate, operands[first + second :])

    return run(traced, inputs)


def _fixed_point(iterate: Callable[[list[Marks]], list[Marks]], carry: list[Marks]) -> list[Marks]:
    """The marks that a loop's carry may hold after any number of iterations."""
    while (grown := [old | new for old, new in zip(carry, iterate(carry), strict=True)]) != carry:
        carry = grown
    return carry
