"""Puts `jax.jit` around code that takes any tree, or that holds a loop or a branch.

Outside `jit`, JAX compiles a `scan` or a `cond` anew at every call. A plain `jit` would not, but
neither would it notice that the loss reads a global that has changed. So each call is traced
afresh, and a compiled program is reused only if its trace has the same operations and constants.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend import core

from optax_sam._base import checks, jaxprs
from optax_sam._base.trees import PyTree

_Result = TypeVar("_Result")

# The cache compares these primitives by their bodies. The rest matters only to `grad` and `vmap`.
_WRAPPERS = jaxprs.CHECKPOINTS | jaxprs.CUSTOM_DERIVATIVES | {"custom_vmap_call"}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """Any tree, in a form that JAX's transformations take: its non-array leaves are static."""

    arrays: list[Any]
    structure: Any = dataclasses.field(metadata={"static": True})
    # For each leaf, None if it is an array, and otherwise its `_tagged` form.
    others: tuple[Any, ...] = dataclasses.field(metadata={"static": True})

    def unpack(self, arrays: Iterable[Any] | None = None) -> PyTree:
        """The tree, with other `arrays` in place of its own if they are given."""
        fresh = iter(self.arrays if arrays is None else arrays)
        return self.structure.unflatten([x[1] if x else next(fresh) for x in self.others])


def _tagged(leaf: Any) -> tuple[Any, Any]:
    """JAX compares static values. The tag tells 1 from True, and keeps `==` off NumPy arrays."""
    return type(leaf) if isinstance(leaf, Hashable) else id(leaf), leaf


def pack(tree: PyTree, is_array: Callable[[Any], bool] = checks.is_array) -> Packed:
    leaves, structure = jax.tree.flatten(tree)
    others = tuple(None if is_array(x) else _tagged(x) for x in leaves)
    return Packed(list(filter(is_array, leaves)), structure, others)


def jit(fn: Callable[..., _Result]) -> Callable[..., _Result]:
    """`jax.jit` for arguments that are any trees. Leaves that are not arrays are static."""
    of_packed = jax.jit(lambda packed: fn(*packed.unpack()))
    return lambda *args: of_packed(pack(args))


def run(fn: Callable[..., _Result], *operands: Any) -> _Result:
    """Runs `fn(*operands)` compiled, and reuses the program if only arrays' values have changed.

    Arrays may be in the closure too. Pass the parameters as operands, though: a `jit` inside `fn`
    that closes over no traced value compiles its arrays into the program.
    """
    if checks.is_traced(jax.lax.neg(0)) or jax.config.jax_disable_jit:
        return fn(*operands)
    traced, structure = jaxprs.trace(fn, *operands)
    arrays = [*traced.constants.values(), *jax.tree.leaves(operands)]
    program = traced._replace(inputs=[*traced.constants, *traced.inputs], constants={})
    if any(map(checks.is_traced, arrays)):  # The cache key omits rules for `grad` and `vmap`.
        return jax.tree.unflatten(structure, _compile(program)(arrays))
    return jax.tree.unflatten(structure, _cached(_Static(_of_program(program), program))(arrays))


@dataclasses.dataclass(frozen=True)
class _Static:
    contents: Hashable
    program: jaxprs.Program = dataclasses.field(compare=False)


def _compile(program: jaxprs.Program) -> Callable[[list[Any]], list[Any]]:
    return jax.jit(lambda arrays: jaxprs.evaluate(program, arrays))


@functools.lru_cache(maxsize=32)
def _cached(static: _Static) -> Callable[[list[Any]], list[Any]]:
    """Compiles a program once. The cache is small, since a program may hold frozen weights."""
    return _compile(static.program)


def _of_program(program: jaxprs.Program) -> Hashable:
    """The cache key of a program: every operation, type and constant, with variables numbered."""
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
    """An array's cache key. A JAX array is immutable and the cache holds it, so its id will do."""
    return id(x) if isinstance(x, (jax.Array, jax.Ref)) else np.asarray(x).tobytes()
