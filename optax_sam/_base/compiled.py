"""Puts `jax.jit` around code that takes any tree, or that holds a loop or a branch.

Outside `jit`, JAX compiles a `scan` or a `cond` anew at every call. A plain `jit` would not, but
neither would it notice that the loss reads a global that has changed. So each call is traced
afresh, and the trace is a static argument, which equals only the very same computation.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend import core

from optax_sam._base import checks, jaxprs
from optax_sam._base.trees import PyTree

_Result = TypeVar("_Result")
_ARRAY = object()

# These only run their bodies. Their other parameters are rules for `grad` and `vmap`.
_WRAPPERS = jaxprs.CHECKPOINTS | jaxprs.CUSTOM_DERIVATIVES | {"custom_vmap_call"}


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A tree without its arrays."""

    structure: Any
    leaves: tuple[Any, ...]

    def fill(self, arrays: Sequence[Any]) -> PyTree:
        fresh = iter(arrays)
        return self.structure.unflatten([next(fresh) if x is _ARRAY else x for x in self.leaves])


def split(tree: PyTree) -> tuple[Skeleton, list[Any]]:
    """Takes the arrays out of any tree, so that they can be a compiled function's arguments."""
    leaves, structure = jax.tree.flatten(tree)
    skeleton = Skeleton(structure, tuple(_ARRAY if checks.is_array(x) else x for x in leaves))
    return skeleton, [x for x in leaves if checks.is_array(x)]


def run(fn: Callable[..., _Result], *operands: Any) -> _Result:
    """`fn(*operands)`, compiled again only if more has changed than the values of arrays.

    Arrays may be in the closure too. Pass the parameters as operands, though: a `jit` inside `fn`
    that closes over no traced value compiles its arrays into the program.
    """
    if checks.is_traced(jax.lax.neg(0)) or jax.config.jax_disable_jit:
        return fn(*operands)
    traced, structure = jaxprs.trace(fn, *operands)
    arrays = [*traced.constants.values(), *jax.tree.leaves(operands)]
    program = traced._replace(inputs=[*traced.constants, *traced.inputs], constants={})
    if any(map(checks.is_traced, arrays)):  # Under `grad` or `vmap`, the wrappers' rules matter.
        return jax.tree.unflatten(structure, _jit(program)(arrays))
    return jax.tree.unflatten(structure, _kept(_Static(_of_program(program), program))(arrays))


@dataclasses.dataclass(frozen=True)
class _Static:
    contents: Hashable
    program: jaxprs.Program = dataclasses.field(compare=False)


def _jit(program: jaxprs.Program) -> Callable[[list[Any]], list[Any]]:
    return jax.jit(lambda arrays: jaxprs.evaluate(program, arrays))


@functools.lru_cache(maxsize=32)
def _kept(static: _Static) -> Callable[[list[Any]], list[Any]]:
    """Only the latest programs are kept, since each may hold a jitted loss's frozen weights."""
    return _jit(static.program)


def _of_program(program: jaxprs.Program) -> Hashable:
    """Every operation, type and constant of a program, with its variables numbered in order."""
    numbers: dict[jaxprs.Atom, int] = {}

    def of_atom(atom: jaxprs.Atom) -> Hashable:
        if jaxprs.is_literal(atom):
            return atom.aval, _of_array(atom.val)
        return atom.aval, numbers.setdefault(atom, len(numbers))

    def of_equation(equation: jaxprs.Equation) -> Hashable:
        if equation.primitive.name in _WRAPPERS:
            params = tuple(map(_of_program, jaxprs.inner_programs(equation)))
        else:
            params = tuple((name, _of_parameter(x)) for name, x in equation.params.items())
        atoms = tuple(map(of_atom, [*equation.invars, *equation.outvars]))
        return equation.primitive, equation.ctx, params, atoms

    return (
        tuple((of_atom(atom), _of_array(x)) for atom, x in program.constants.items()),
        tuple(map(of_atom, program.inputs)),
        tuple(map(of_equation, program.equations)),
        tuple(map(of_atom, program.outputs)),
    )


def _of_parameter(value: Any) -> Hashable:
    if isinstance(value, (core.Jaxpr, core.ClosedJaxpr)):
        return _of_program(jaxprs.program(value))
    if isinstance(value, (tuple, list)):
        return tuple(map(_of_parameter, value))
    if isinstance(value, (float, np.ndarray)):  # 0.0 == -0.0, and NaN != NaN.
        return np.shape(value), np.result_type(value), _of_array(value)
    return str(type(value)), value  # 1 == True.


def _of_array(x: Any) -> Hashable:
    """A JAX array never changes, and the kept program holds it, so its identity stands for it."""
    return id(x) if isinstance(x, (jax.Array, jax.Ref)) else np.asarray(x).tobytes()
