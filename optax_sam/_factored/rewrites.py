"""Joins operations that JAX traces in several steps, before a program is interpreted."""

import collections
from collections.abc import Container

import jax

from optax_sam._base import jaxprs
from optax_sam._base.jaxprs import Atom, Equation

# The equation that makes each value which is used only once.
Makers = dict[Atom, Equation]


def _maker(makers: Makers, atom: Atom, *primitives: str) -> Equation | None:
    equation = None if jaxprs.is_literal(atom) else makers.get(atom)
    return equation if equation and equation.primitive.name in primitives else None


def _swapped_product(transpose: Equation, makers: Makers) -> list[Equation]:
    """`(a @ b).T` as one product.

    A kernel's gradient is traced so. Beyond two axes, XLA would transpose each example's copy.
    """
    product = _maker(makers, transpose.invars[0], "dot_general")
    if product is None or product.params["out_sharding"] is not None:
        return []
    contracted, stacked = product.params["dimension_numbers"]
    precision, order = product.params["precision"], tuple(transpose.params["permutation"])
    first = len(jaxprs.shape(product.invars[0])) - len(contracted[0])
    swaps = not stacked[0] and order == (*range(first, len(order)), *range(first))
    if not swaps or not (precision is None or isinstance(precision, tuple)):
        return []
    changes = {
        "dimension_numbers": (contracted[::-1], stacked),
        "precision": precision and precision[::-1],
    }
    params = {**product.params, **changes}
    return [product.replace(invars=product.invars[::-1], outvars=transpose.outvars, params=params)]


def _same(first: Atom, second: Atom) -> bool:
    if jaxprs.is_literal(first) and jaxprs.is_literal(second):
        return bool(first.val == second.val)
    return first is second


def _complex_scaling(join: Equation, makers: Makers) -> list[Equation]:
    """`complex(z.real * r, z.imag * r)` as `z * r`.

    From version 0.12, JAX traces `z * r` and `z / r` so. The parts have twice the rank of `z`.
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


def simplify(program: jaxprs.Program, from_data: Container[Atom]) -> jaxprs.Program:
    """The same program. The arithmetic on values `from_data` stays as it is."""
    read = [*program.outputs, *(atom for e in program.equations for atom in e.invars)]
    uses = collections.Counter(jaxprs.variables(read))
    makers = {atom: e for e in program.equations for atom in e.outvars if uses[atom] == 1}

    def joined(equation: Equation) -> list[Equation]:
        if equation.primitive.name == "transpose":
            return _swapped_product(equation, makers)
        if equation.primitive.name == "complex" and equation.outvars[0] not in from_data:
            return _complex_scaling(equation, makers)
        return []

    equations = [new for equation in program.equations for new in joined(equation) or [equation]]
    return jaxprs.prune(program._replace(equations=equations))
