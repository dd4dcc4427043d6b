"""Meshes with Explicit axes, where `vmap` and loops over a sharded batch fail type checks."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from optax_sam._base import compiled, hardware
from optax_sam._base.trees import PyTree
from optax_sam._batching import any_size
from optax_sam._loss.call import Call


def _packed(tree: PyTree) -> compiled.Packed:
    return compiled.pack(tree, lambda x: isinstance(x, jax.Array))  # NumPy arrays lie on no mesh.


def mesh_of(tree: PyTree) -> Any:
    """The mesh with Explicit axes that is in force or that holds `tree`, if there is one."""
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [jax.typeof(x).sharding.mesh for x in _packed(tree).arrays]
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def spec_of(x: Any) -> PartitionSpec:
    return jax.typeof(x).sharding.spec


def specs_of(tree: PyTree) -> PyTree:
    return jax.tree.map(spec_of, tree)


def place(x: jax.Array, spec: PartitionSpec, mesh: Any) -> jax.Array:
    return jax.sharding.reshard(x, NamedSharding(mesh, spec))


def unshard(x: jax.Array) -> jax.Array:
    mesh = mesh_of(x)
    return x if mesh is None else place(x, PartitionSpec(), mesh)


def with_auto_axes(
    fn: Callable[..., PyTree], operands: tuple[Any, ...], out_specs: Callable[[], PyTree]
) -> PyTree:
    """`fn(*operands)`, which cuts a batch, planned for the devices that hold the operands.

    Explicit axes become Auto inside `fn`, so that the compiler chooses the shardings. `out_specs`
    gives the results' partition specs, as a tree prefix. Among the operands, each `Call` whose
    function names mesh axes is adapted to take any part of its batch.
    """
    mesh = mesh_of(operands)

    def run(operands: tuple[Any, ...]) -> PyTree:
        if mesh is None:
            return fn(*operands)
        shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), out_specs())
        automatic = jax.sharding.auto_axes(
            lambda packed: fn(*packed.unpack()), axes=mesh.explicit_axes, out_sharding=shardings
        )
        return compiled.run(jax.jit(automatic), _packed(operands))

    # The later calls are adapted first: a loss may be valid on Auto axes only, beside a function
    # of its gradients that closes over arrays on Explicit axes.
    calls = [i for i, x in enumerate(operands) if isinstance(x, Call)]
    with hardware.of(operands):
        for i in reversed(calls):
            try:
                return run(operands)
            except (ValueError, TypeError) as error:  # A user's own error recurs in the last try.
                if mesh is None and "shard_map applied to" not in str(error):
                    raise
            operands = (*operands[:i], any_size.adapt(operands[i], mesh), *operands[i + 1 :])
        return run(operands)
