"""Estimates what one more example costs, in operations and in memory under `vmap`."""

import math
from collections.abc import Sequence

from optax_sam._base import jaxprs, trees
from optax_sam._factored import redo

Peak = tuple[int, list[bool]]


def operations(program: jaxprs.Program) -> int:
    """The multiplications in its products. Branches and loops of unknown length are left out."""

    def count(equation: jaxprs.Equation) -> int:
        name, params = equation.primitive.name, equation.params
        if name in jaxprs.CALLS or name == "scan":
            return params.get("length", 1) * operations(jaxprs.body(equation))
        if name not in ("dot_general", "conv_general_dilated"):
            return 0
        kernel, numbers = jaxprs.shape(equation.invars[1]), params["dimension_numbers"]
        summed = numbers[0][1] if name == "dot_general" else numbers.rhs_spec[1:]
        return math.prod([*jaxprs.shape(equation.outvars[0]), *(kernel[axis] for axis in summed)])

    return sum(map(count, program.equations))


def peak(program: jaxprs.Program, varies: Sequence[bool], known: dict | None = None) -> Peak:
    """The most bytes of varying intermediate values alive at once, and which outputs vary."""
    known = {} if known is None else known  # Like layers share their inner programs.
    key = id(program.equations), *varies
    if key not in known:
        known[key] = _peak(program, varies, known)
    return known[key]


def _peak(program: jaxprs.Program, varies: Sequence[bool], known: dict) -> Peak:
    program = jaxprs.prune(program)
    varying = {atom for atom, flag in zip(program.inputs, varies, strict=True) if flag}
    last_use = {
        atom: position
        for position, equation in enumerate(program.equations)
        for atom in jaxprs.variables(equation.invars)
    }
    last_use.update(dict.fromkeys(jaxprs.variables(program.outputs), len(program.equations)))

    def flags(atoms: Sequence[jaxprs.Atom]) -> list[bool]:
        return [not jaxprs.is_literal(atom) and atom in varying for atom in atoms]

    alive: dict[jaxprs.Atom, int] = {}
    held = most = 0
    for position, equation in enumerate(program.equations):
        inner, outputs = _inside(equation, flags(equation.invars), known)
        for atom, flag in zip(equation.outvars, outputs, strict=True):
            if flag and atom in last_use:
                varying.add(atom)
                alive[atom] = trees.size_in_bytes(atom.aval)
                held += alive[atom]
        most = max(most, held + inner)
        held -= sum(
            alive.pop(atom, 0)
            for atom in jaxprs.variables(equation.invars)
            if last_use[atom] == position
        )
    return most, flags(program.outputs)


def _inside(equation: jaxprs.Equation, varies: list[bool], known: dict) -> Peak:
    """The bytes that an equation needs beyond its results, and which of those vary."""
    name = equation.primitive.name
    if not any(varies):
        return 0, [False] * len(equation.outvars)
    if name == "optimization_barrier":
        return 0, varies
    if name == "scan":
        constants, carried = jaxprs.scan_layout(equation)
        varies[constants : constants + carried] = [True] * carried
        most, outputs = peak(jaxprs.body(equation), varies, known)
        return most, [True] * carried + outputs[carried:]
    if redo.is_call(equation):  # It takes one example at a time.
        return 0, [True] * len(equation.outvars)
    if name in jaxprs.CALLS:
        most, outputs = peak(jaxprs.body(equation), varies, known)
        return max(0, most - trees.size_in_bytes([atom.aval for atom in equation.outvars])), outputs
    inner = [peak(p, [True] * len(p.inputs), known)[0] for p in jaxprs.inner_programs(equation)]
    return max(inner, default=0), [True] * len(equation.outvars)
