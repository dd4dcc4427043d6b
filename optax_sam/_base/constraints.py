"""Moves a model's sharding constraints to the axis along which the examples now lie.

A model constrains each activation's leading axis. For a group of one example that axis has length
1, and the compiler would send the activations across the network at every constraint.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from optax_sam._base import jaxprs

_CONSTRAINT, _PRODUCT = "sharding_constraint", "dot_general"
_FREE = PartitionSpec.UNCONSTRAINED


def _names(entry: Any) -> tuple[Any, ...]:
    return () if entry in (None, _FREE) else entry if isinstance(entry, tuple) else (entry,)


def _is_constraint(equation: jaxprs.Equation) -> bool:
    is_named = isinstance(equation.params.get("sharding"), NamedSharding)
    return is_named and equation.primitive.name == _CONSTRAINT


def _read(equation: jaxprs.Equation, count: int | None) -> tuple[list[Any], int | None]:
    """Returns a constraint's spec entry for each axis, and the axis that `vmap` added or None."""
    spec, shape = tuple(equation.params["sharding"].spec), jaxprs.shape(equation.invars[0])
    entries = [*spec, *[None] * (len(shape) - len(spec))]
    added = (axis for axis, x in enumerate(entries) if x is _FREE and shape[axis] == count)
    return entries, next(added, None)


def _example_axes(program: jaxprs.Program, size: int, count: int | None) -> tuple[Any, Any]:
    """The mesh axes on which the model puts a leading axis of `size`, and their mesh."""
    for equation in (e for inner in jaxprs.walk(program) for e in inner.equations):
        if _is_constraint(equation):
            (entries, mapped), shape = _read(equation, count), jaxprs.shape(equation.invars[0])
            first = int(mapped == 0)
            if shape[first : first + 1] == (size,) and (names := _names(entries[first])):
                return names, equation.params["sharding"].mesh
    return (), None


def fit(program: jaxprs.Program, size: int, count: int | None = None) -> jaxprs.Program:
    """Rewrites the constraints for one group of `size` examples, or `count` groups under `vmap`.

    If the number of devices divides `count`, the groups are spread over the devices. Otherwise, if
    it divides `size`, the model's constraints stay. If it divides neither, the compiler chooses.
    """
    names, mesh = _example_axes(program, size, count)
    devices = math.prod(mesh.shape[name] for name in names)
    spreads_groups = count is not None and count % devices == 0
    if devices == 1 or (size % devices == 0 and not spreads_groups):
        return program

    def without_names(entry: Any) -> Any:
        others = tuple(name for name in _names(entry) if name not in names)
        return entry if others == _names(entry) else others or (None if spreads_groups else _FREE)

    def bind(equation: jaxprs.Equation, operands: Sequence[Any]) -> list[Any]:
        if _is_constraint(equation):
            entries, mapped = _read(equation, count)
            if mapped is not None or jaxprs.shape(equation.invars[0])[:1] == (size,):
                entries = list(map(without_names, entries))
            if mapped is not None and spreads_groups:
                entries[mapped] = names
            sharding = equation.params["sharding"].update(spec=PartitionSpec(*entries))
            return jaxprs.bind(equation, operands, sharding=sharding)
        name = equation.primitive.name
        if (
            name == _PRODUCT
            and spreads_groups
            and jaxprs.shape(equation.outvars[0])[:2] == (count, size)
        ):
            # Left alone, the compiler may follow the weights' sharding and gather the examples.
            (result,) = jaxprs.bind(equation, operands)
            spec = PartitionSpec(names, *[_FREE] * (result.ndim - 1))
            return [jax.lax.with_sharding_constraint(result, NamedSharding(mesh, spec))]
        inner = [] if name == "shard_map" else jaxprs.inner_programs(equation)
        if any(jaxprs.uses(x, [_CONSTRAINT, _PRODUCT]) for x in inner):
            return jaxprs.bind(equation, operands, **jaxprs.retrace_inner(equation, bind))
        return jaxprs.bind(equation, operands)

    types = [atom.aval for atom in program.inputs]
    return jaxprs.trace(lambda *operands: jaxprs.evaluate(program, operands, bind), *types)[0]
