"""Meshes with Explicit axes, under which `vmap` and loops over a sharded batch do not type."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from optax_sam._base import compiled
from optax_sam._base.trees import PyTree
from optax_sam._batching import any_size


def _arrays(tree: PyTree) -> list[jax.Array]:
    return [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]


def mesh_of(tree: PyTree) -> Any:
    """The mesh with Explicit axes that is in force or that holds `tree`, if there is one."""
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [jax.typeof(x).sharding.mesh for x in _arrays(tree)]
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def spec_of(x: Any) -> PartitionSpec:
    return jax.typeof(x).sharding.spec


def specs_of(tree: PyTree) -> PyTree:
    return jax.tree.map(spec_of, tree)


def place(x: jax.Array, spec: PartitionSpec, mesh: Any) -> jax.Array:
    return jax.sharding.reshard(x, NamedSharding(mesh, spec))


def unshard_rows(x: jax.Array) -> jax.Array:
    mesh, spec = mesh_of(x), tuple(spec_of(x))
    return x if mesh is None or not spec[0] else place(x, PartitionSpec(None, *spec[1:]), mesh)


def unshard(x: jax.Array) -> jax.Array:
    mesh = mesh_of(x)
    return x if mesh is None else place(x, PartitionSpec(), mesh)


OutSpecs = Callable[[], PyTree]  # Gives the results' partition specs, as a tree prefix.


def _of_arrays(fn: Callable[..., PyTree], operands: tuple[Any, ...]) -> Callable[..., PyTree]:
    def of_arrays(arrays: list[jax.Array]) -> PyTree:
        fresh = iter(arrays)
        return fn(*jax.tree.map(lambda x: next(fresh) if isinstance(x, jax.Array) else x, operands))

    return of_arrays


def _automatic(fn: Callable[..., PyTree], mesh: Any, specs: PyTree) -> Callable[..., PyTree]:
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    return jax.jit(jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=shardings))


def in_pieces(fn: Callable[..., PyTree], operands: tuple[Any, ...], out_specs: OutSpecs) -> PyTree:
    """`fn(*operands)`, even if it cuts the batch into pieces that the devices do not divide."""
    mesh = mesh_of(operands)
    if mesh is None:
        return fn(*operands)
    of_arrays, arrays = _of_arrays(fn, operands), _arrays(operands)
    try:
        return compiled.run(jax.jit(of_arrays), arrays)
    except (ValueError, TypeError):  # A mistake of the caller's is raised again below.
        unsharded = any_size.unsharded(of_arrays, arrays, mesh)
    return compiled.run(_automatic(unsharded, mesh, out_specs()), arrays)


def with_auto_axes(
    fn: Callable[..., PyTree], operands: tuple[Any, ...], out_specs: OutSpecs
) -> PyTree:
    """`fn(*operands)`, with the layout of what lies in between left to the compiler."""
    mesh = mesh_of(operands)
    if mesh is None:
        return fn(*operands)
    automatic = _automatic(_of_arrays(fn, operands), mesh, out_specs())
    try:
        return compiled.run(automatic, _arrays(operands))
    except (ValueError, TypeError) as error:
        # A mistake of the caller's is raised again by this second attempt.
        result = in_pieces(fn, operands, out_specs)
        warnings.warn(
            "The loss names Explicit mesh axes or closes over arrays placed on them, so groups "
            "and examples run one at a time, which is exact but slow. Pass such arrays as "
            f"arguments, or use Auto axes. JAX said: {str(error)[:200]}",
            stacklevel=2,
        )
        return result
