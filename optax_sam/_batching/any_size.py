"""Runs a loss that shards its examples by name on pieces that the devices do not divide.

Such a loss does not type on a piece of one. It does on a mesh whose axes have the same names and
the size 1. The program traced there is replayed without its shardings, for the compiler to lay out.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from optax_sam._base import jaxprs
from optax_sam._base.trees import PyTree

_ONLY_SHARD = frozenset({"reshard", "mesh_cast", "sharding_constraint"})


def _plain_type(aval: Any, sharding: NamedSharding | None = None) -> jax.ShapeDtypeStruct:
    weak = getattr(aval, "weak_type", False)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=weak)


def _without_shardings(value: Any) -> Any:
    """An equation's parameter, with the programs in it traced again."""
    if type(value) is tuple:
        return tuple(map(_without_shardings, value))
    if isinstance(value, (core.Jaxpr, core.ClosedJaxpr)):
        inner = jaxprs.program(value)
        replay = jax.make_jaxpr(lambda *operands: jaxprs.evaluate(inner, operands, _bind))
        closed = replay(*(_plain_type(atom.aval) for atom in inner.inputs))
        return closed if isinstance(value, core.ClosedJaxpr) else closed.jaxpr
    return None if isinstance(value, NamedSharding) else value


def _bind(equation: jaxprs.Equation, operands: Sequence[Any]) -> list[Any]:
    primitive = equation.primitive
    if primitive.name in _ONLY_SHARD:
        return list(operands)
    if primitive.name in jaxprs.INLINE_CALLS | jaxprs.CUSTOM_DERIVATIVES:
        return jaxprs.evaluate(jaxprs.body(equation), operands, _bind)
    params = {name: _without_shardings(value) for name, value in equation.params.items()}
    # Not under the equation's own context, which holds the mesh that it was traced on.
    result = primitive.bind(*operands, **primitive.get_bind_params(params))
    return list(result) if primitive.multiple_results else [result]


def unsharded(
    fn: Callable[[list[jax.Array]], PyTree], arrays: list[jax.Array], mesh: Any
) -> Callable[[list[jax.Array]], PyTree]:
    """`fn`, which is typed for `arrays` on the Explicit axes of `mesh`, with no axis named."""
    # JAX requires as many devices as before, so a further axis takes them all.
    unit = AbstractMesh(
        (*[1] * len(mesh.axis_names), mesh.size),
        (*mesh.axis_names, "optax_sam_unused"),
        (*mesh.axis_types, AxisType.Explicit),
    )
    types = [_plain_type(t, NamedSharding(unit, t.sharding.spec)) for t in map(jax.typeof, arrays)]
    with jax.sharding.use_abstract_mesh(unit):
        program, structure = jaxprs.trace(fn, types)
    return lambda arrays: jax.tree.unflatten(structure, jaxprs.evaluate(program, arrays, _bind))


def with_closure_in_view(fn: Callable[[PyTree], PyTree], like: PyTree) -> tuple[Any, PyTree]:
    """`fn` as a pytree of the arrays in its closure, with no axis named, and its result's type.

    Only arguments can be moved from Explicit axes to Auto ones.
    """
    program, structure = jaxprs.trace(fn, jax.tree.map(_plain_type, like))

    def replay(constants: list[Any], tree: PyTree) -> PyTree:
        closed = program._replace(constants=dict(zip(program.constants, constants, strict=True)))
        return jax.tree.unflatten(structure, jaxprs.evaluate(closed, jax.tree.leaves(tree), _bind))

    types = jax.tree.unflatten(structure, [atom.aval for atom in program.outputs])
    return jax.tree_util.Partial(replay, list(program.constants.values())), types
