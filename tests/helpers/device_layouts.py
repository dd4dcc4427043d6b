"""Ways to run a function of `(params, batch)` on four devices."""

import re

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

# Each layout's `axis_name`.
MAPPED = {
    "shard_map": "data",
    "unchecked": "data",
    "two_axes": ("host", "data"),
    "pmap": "data",
    "vmap": "data",
    "vmap_in_shard_map": ("data", "inner"),
}


def devices(count=4):
    """Of the default back end, or of the CPU if that has too few."""
    return (jax.devices() if jax.device_count() >= count else jax.devices("cpu"))[:count]


def make_mesh(kind=AxisType.Auto, **sizes):
    sizes = sizes or {"data": 4}
    shape = tuple(sizes.values())
    grid = np.reshape(devices(np.prod(shape)), shape)
    return jax.sharding.Mesh(grid, tuple(sizes), axis_types=(kind,) * len(sizes))


def pmap(fn, axis_name, count=4, **options):
    return jax.pmap(fn, axis_name, devices=devices(count), **options)


def place(tree, mesh, specs):
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def shard_map(fn, out_specs=None, **options):
    specs = {"in_specs": (P(), P("data")), "out_specs": P() if out_specs is None else out_specs}
    return jax.jit(jax.shard_map(fn, mesh=make_mesh(), **specs, **options))


def on_each_device(layout, fn, shared, batch):
    """Every device's results, stacked."""

    def split(batch, count):
        return jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), batch)

    def stacked(shared, batch):
        return jax.tree.map(lambda x: x[None], fn(shared, batch))

    def inner(shared, batch):
        return jax.vmap(fn, (None, 0), axis_name="inner")(shared, split(batch, 2))

    if layout == "pmap":
        results = pmap(fn, "data", in_axes=(None, 0))(shared, split(batch, 4))
    elif layout == "vmap":
        results = jax.jit(jax.vmap(fn, (None, 0), axis_name="data"))(shared, split(batch, 4))
    else:
        sizes = {"two_axes": {"host": 2, "data": 2}, "vmap_in_shard_map": {"data": 2}}
        mesh = make_mesh(**sizes.get(layout, {}))
        mapped = jax.shard_map(
            inner if layout == "vmap_in_shard_map" else stacked,
            mesh=mesh,
            in_specs=(P(), P(mesh.axis_names)),
            out_specs=P(mesh.axis_names),
            check_vma=layout not in ("unchecked", "vmap_in_shard_map"),
        )
        results = jax.jit(mapped)(shared, batch)
    return jax.device_get(results)


def common(stacked):
    """The result that all devices must share, bit for bit."""

    def first(x):
        np.testing.assert_array_equal(x, np.broadcast_to(x[0], x.shape))
        return x[0]

    return jax.tree.map(first, stacked)


def joined(stacked):
    return jax.tree.map(np.concatenate, stacked)


def result_sizes(compiled, operation):
    """The entries of each array that a kind of operation gives, on one device."""
    results = re.findall(rf"= (\(.*?\)|\S+) {operation}(?:-start)?\(", compiled.as_text())
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(results))
    return [int(np.prod([int(n) for n in shape.split(",") if n])) for shape in shapes]
