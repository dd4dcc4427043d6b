"""The `pmap`, `shard_map` and `vmap` axes over which a batch is split."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax

from optax_sam._base import varying
from optax_sam._base.trees import PyTree

AxisName = Hashable | Sequence[Hashable]


class Devices(NamedTuple):
    names: tuple[Hashable, ...] = ()
    # The `shard_map` axes over which `jax.grad` would sum unless the parameters vary.
    local_axes: frozenset[Hashable] = frozenset()

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(jax.lax.axis_size(name) for name in self.names)

    @property
    def index(self) -> Any:
        index: Any = 0
        for name in self.names:
            index = index * jax.lax.axis_size(name) + jax.lax.axis_index(name)
        return index

    def local(self, tree: PyTree) -> PyTree:
        """The same values, typed so that gradients with respect to them stay on each device."""
        return varying.over(self.local_axes, tree)

    def sum(self, tree: PyTree) -> PyTree:
        for names in self._by_kind():
            tree = jax.lax.psum(self._typed(tree), names)
        return tree

    def max(self, tree: PyTree) -> PyTree:
        for names in self._by_kind():
            tree = jax.lax.pmax(self._typed(tree), names)
        return tree

    def gather(self, x: jax.Array) -> jax.Array:
        """Every device's rows, in the order of `index`."""
        for name in reversed(self.names):
            x = jax.lax.all_gather(self._typed(x), name, tiled=True)
        return x

    def _typed(self, tree: PyTree) -> PyTree:
        return varying.over(self.local_axes.intersection(self.names), tree)

    def _by_kind(self) -> list[tuple[Hashable, ...]]:
        """The `vmap` axes, then the mesh axes: one collective cannot mix them."""
        mesh = jax.sharding.get_abstract_mesh().manual_axes
        kinds = [tuple(n for n in self.names if (n in mesh) == real) for real in (False, True)]
        return [names for names in kinds if names]


def find(axis_name: AxisName, arguments: PyTree, *, must_name: bool = True) -> Devices:
    """Checks `axis_name` and returns its `Devices`. `arguments` are the arguments of the loss."""
    in_scope = tuple(jax.sharding.get_abstract_mesh().manual_axes)
    if axis_name is None and in_scope and must_name:
        named = in_scope[0] if len(in_scope) == 1 else in_scope
        raise ValueError(
            f"axis_name is None inside pmap or shard_map, with the axes {in_scope} in scope; each "
            f"device would work from its own data alone. Pass axis_name={named!r} if the batch is "
            "split over them (give pmap that axis_name too), or axis_name=() if the devices hold "
            "independent models."
        )
    names = tuple(axis_name) if isinstance(axis_name, (tuple, list)) else (axis_name,)
    names = () if axis_name is None else names
    for name in names:
        try:
            jax.lax.axis_size(name)
        except NameError:
            raise ValueError(
                f"axis_name={axis_name!r}, but no enclosing pmap, shard_map or vmap has the axis "
                f"{name!r}; the mesh axes in scope are {in_scope}. Under plain jit, sharded or "
                "not, leave axis_name out."
            ) from None
    checked = varying.axes_of([jax.lax.axis_index(name) for name in in_scope])
    if checked and not set(names) <= set(in_scope):
        raise ValueError(
            f"axis_name={axis_name!r} names a vmap axis inside shard_map, over which JAX can sum "
            "only without its type checks. Give shard_map check_vma=False, or replace the vmap by "
            "m or microbatch_size."
        )
    # Independent models may take their data from closures, whose axes cannot be seen here.
    independent = axis_name is not None and not names
    wanted = checked if independent else varying.axes_of(arguments).union(names)
    return Devices(names, checked & wanted)
