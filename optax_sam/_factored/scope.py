"""Prepares a program to be interpreted: simplifies complex scalings and finds the gradients.

Only a gradient, or a value made of parameters, may start to be lazy. The model's own values are
formed as the user wrote them, and no pass is spent on trying to factor them.
"""

import collections
import functools
import math
from collections.abc import Container, Sequence
from typing import Any

import jax

from optax_sam._base import flow, jaxprs
from optax_sam._base.jaxprs import Atom, Equation

# Maps each variable that is used only once to the equation that computes it.
Makers = dict[Atom, Equation]
# The primitives whose inner program has inputs and outputs in the order of the equation's.
ENTERED = jaxprs.CALLS | {"scan"}
_SUMS = frozenset({"add", "add_any", "sub", "concatenate", "stack"})
_SCATTERS = frozenset({"scatter-add", "scatter_add"})


def _maker(makers: Makers, atom: Atom, *primitives: str) -> Equation | None:
    equation = None if jaxprs.is_literal(atom) else makers.get(atom)
    return equation if equation and equation.primitive.name in primitives else None


def _same(first: Atom, second: Atom) -> bool:
    if jaxprs.is_literal(first) and jaxprs.is_literal(second):
        return bool(first.val == second.val)
    return first is second


def _complex_scaling(join: Equation, makers: Makers) -> list[Equation]:
    """Rewrites `complex(z.real * r, z.imag * r)` as `z * r`. Returns [] for any other equation.

    From version 0.12, JAX traces `z * r` and `z / r` in the first form, which would raise the rank:
    the real and imaginary parts each have twice the rank of `z`.
    """
    real, imag = (_maker(makers, atom, "mul", "div") for atom in join.invars)
    if real is None or imag is None or real.primitive is not imag.primitive:
        return []
    for side in (0, 1):
        parts = _maker(makers, real.invars[side], "real"), _maker(makers, imag.invars[side], "imag")
        factor = real.invars[1 - side]
        if parts[0] is None or parts[1] is None or not _same(factor, imag.invars[1 - side]):
            continue
        whole = parts[0].invars[0]
        if whole is parts[1].invars[0] and (side == 0 or real.primitive.name == "mul"):
            cast = _cast(factor, like=whole)
            return [cast, real.replace(invars=[whole, *cast.outvars], outvars=join.outvars)]
    return []


def _cast(atom: Atom, like: Atom) -> Equation:
    dtype = jaxprs.dtype(like)
    program, _ = jaxprs.trace(lambda x: jax.lax.convert_element_type(x, dtype), atom.aval)
    return program.equations[0].replace(invars=[atom])


def _simplify(program: jaxprs.Program, from_data: Container[Atom]) -> jaxprs.Program:
    """Applies `_complex_scaling` to each equation whose result is not in `from_data`."""
    read = [*program.outputs, *(atom for e in program.equations for atom in e.invars)]
    uses = collections.Counter(jaxprs.variables(read))
    makers = {atom: e for e in program.equations for atom in e.outvars if uses[atom] == 1}

    def joined(equation: Equation) -> list[Equation]:
        is_split = equation.primitive.name == "complex" and equation.outvars[0] not in from_data
        return (_complex_scaling(equation, makers) if is_split else []) or [equation]

    equations = [new for equation in program.equations for new in joined(equation)]
    return jaxprs.prune(program._replace(equations=equations))


def _flags(atoms: Sequence[Atom], chosen: set[Atom]) -> tuple[bool, ...]:
    return tuple(not jaxprs.is_literal(atom) and atom in chosen for atom in atoms)


def _flagged(atoms: Sequence[Atom], flags: Sequence[bool]) -> list[Atom]:
    return jaxprs.variables([atom for atom, flag in zip(atoms, flags, strict=True) if flag])


class Scope:
    """A program at one call site, and which of its values depend on data or lead to gradients.

    Args:
        program: The program.
        data_inputs: Which inputs depend on the example's data other than through a gradient.
        gradient_outputs: Which outputs go into a gradient.
    """

    def __init__(
        self,
        program: jaxprs.Program,
        data_inputs: Sequence[bool],
        gradient_outputs: Sequence[bool],
        known: dict[Any, "Scope"] | None = None,
    ) -> None:
        self._gradient_outputs = gradient_outputs
        self._known = {} if known is None else known  # Identical layers share their inner scopes.
        program = jaxprs.prune(program)
        self.from_data = self._follow_data(program, data_inputs)
        self.program = _simplify(program, self.from_data)

    def _inner(self, equation: Equation, from_data: set[Atom], gradients: set[Atom]) -> "Scope":
        body, inputs = jaxprs.body(equation), list(_flags(equation.invars, from_data))
        if equation.primitive.name == "scan":
            constants, carried = jaxprs.scan_layout(equation)
            inputs[constants : constants + carried] = [True] * carried
        outputs = _flags(equation.outvars, gradients)
        key = id(body.equations), *map(id, body.constants.values()), *inputs, *outputs
        if key not in self._known:
            self._known[key] = Scope(body, inputs, outputs, self._known)
        return self._known[key]

    def inside(self, equation: Equation) -> "Scope":
        return self._inner(equation, self.from_data, self.gradients)

    def _follow_data(self, program: jaxprs.Program, inputs: Sequence[bool]) -> set[Atom]:
        """Returns the variables that depend on the example's data other than through a gradient."""
        found = set(_flagged(program.inputs, inputs))
        for equation in program.equations:
            if equation.primitive.name in ENTERED:
                inner = self._inner(equation, found, set())
                flags = _flags(inner.program.outputs, inner.from_data)
                found.update(_flagged(equation.outvars, flags))
            elif any(_flags(equation.invars, found)) and not jaxprs.marks_gradient(equation):
                found.update(equation.outvars)
        return found

    @functools.cached_property
    def gradients(self) -> set[Atom]:
        """The marked gradients, and the earlier values that could pass factors on to them."""
        found = set(_flagged(self.program.outputs, self._gradient_outputs))
        for equation in reversed(self.program.equations):
            if jaxprs.marks_gradient(equation):
                found.update(jaxprs.variables([*equation.invars, *equation.outvars]))
            elif equation.primitive.name in ENTERED:
                inner = self._inner(equation, self.from_data, found)
                flags = _flags(inner.program.inputs, inner.gradients)
                found.update(_flagged(equation.invars, flags))
            elif found.intersection(equation.outvars):
                found.update(jaxprs.variables(self._sources(equation, found)))
        return found

    def _sources(self, equation: Equation, found: set[Atom]) -> Sequence[Atom]:
        """The operands that could hand their factors on to the result."""
        name = equation.primitive.name
        if name == "optimization_barrier":
            return _flagged(equation.invars, _flags(equation.outvars, found))
        if name in _SUMS:
            return equation.invars
        if name in _SCATTERS:  # More updates than entries, at fixed indices, mean tied weights.
            table, indices, updates = equation.invars
            ties = math.prod(jaxprs.shape(updates)) > math.prod(jaxprs.shape(table))
            return (
                [table, updates] if ties and not any(_flags([indices], self.from_data)) else [table]
            )
        if name == "reduce_sum" and len(jaxprs.shape(equation.outvars[0])) < 2:  # Bias gradient.
            return []
        data = _flagged(equation.invars, _flags(equation.invars, self.from_data))
        arrays = [atom for atom in data if math.prod(jaxprs.shape(atom)) > 1]
        return arrays if len(arrays) == 1 else []

    def is_activation(self, atom: Atom) -> bool:
        return atom in self.from_data and atom not in self.gradients

    @functools.cached_property
    def may_shrink(self) -> bool:
        """Whether some matrix product is outside `from_data`, as a gradient's projection is."""
        return any(
            (equation.primitive.name == "dot_general" and equation.outvars[0] not in self.from_data)
            or (equation.primitive.name in ENTERED and self.inside(equation).may_shrink)
            for equation in self.program.equations
        )

    @functools.cached_property
    def has_work(self) -> bool:
        """Whether a lazy value could start in this program even if all its inputs are dense."""
        return bool(self.gradients) or any(
            equation.primitive.name in flow.LAYERS
            or (equation.primitive.name in ENTERED and self.inside(equation).has_work)
            for equation in self.program.equations
        )
