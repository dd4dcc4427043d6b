"""Cuts a batch for a loop, such that a batch sharded under `jit` keeps every device busy."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optax_sam._batching import explicit
from optax_sam._loss.batch import Batch


def _cut(x: jax.Array, cut: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """`cut(x)`, sharded as `x` is where that is possible."""
    mesh, spec = explicit.mesh_of(x), explicit.spec_of(x)
    if mesh is None or not spec[0]:
        return cut(x)
    part = cut(explicit.unshard_rows(x))
    names = spec[0] if isinstance(spec[0], tuple) else (spec[0],)
    divides = len(part) % math.prod(mesh.shape[name] for name in names) == 0
    return explicit.place(part, spec, mesh) if divides else part


def columns(batch: Batch, period: int, start: int, stop: int) -> Batch:
    """The examples from `start` to `stop` in each run of `period`, which divides the batch."""

    def cut(x: jax.Array) -> jax.Array:
        runs = x.reshape(len(x) // period, period, *x.shape[1:])[:, start:stop]
        return runs.reshape(len(runs) * (stop - start), *x.shape[1:])

    return batch.map_examples(lambda x: _cut(x, cut))


def take(batch: Batch, start: Any, size: int) -> Batch:
    """`size` examples in a row."""

    def cut(x: jax.Array) -> jax.Array:
        if isinstance(start, int):  # The compiler gathers the operand of a dynamic slice.
            return jax.lax.slice_in_dim(x, start, start + size)
        return jax.lax.dynamic_slice_in_dim(x, start, size)

    return batch if size == batch.size else batch.map_examples(lambda x: _cut(x, cut))


def _by_device(x: jax.Array, shards: int, parts: int, size: int) -> jax.Array:
    """The examples as `(shards, parts, groups, size // parts, ...)`, with each group in `parts`.

    The first two axes take over the batch's sharding, so a slice along the third is local.
    """
    depth = len(x) // (shards * size)

    def deal(x: jax.Array) -> jax.Array:
        cut = x.reshape(shards, depth, parts, size // parts, *x.shape[1:])
        return cut.swapaxes(1, 2).reshape(x.shape)

    if parts > 1:
        # Which Auto axes split the batch is unknown while tracing, so no constraint can name
        # them. An entrywise choice between two arrays makes the compiler shard them alike.
        places = jnp.arange(len(x))
        stays = (deal(places) == places).reshape(-1, *[1] * (x.ndim - 1))
        # A transposition is cheaper than indexing, but if it is uneven its own sharding wins.
        x = jnp.where(stays, x, x[deal(places)] if depth % parts else deal(x))
    return x.reshape(shards, parts, depth, size // parts, *x.shape[1:])


def reader(
    batch: Batch, size: int, shards: int, width: int, devices: int
) -> Callable[[Any], Batch]:
    """The function from a place in the shards to the next `width` groups of each.

    A shard is a run of groups that a sharded batch keeps on one device. Where there are fewer
    shards than `devices`, each group is spread over the devices left. Windows have the shape
    `(shards * width, size, ...)`.
    """
    count = shards * width
    parts = math.gcd(size, devices // shards)

    def as_groups(x: jax.Array) -> jax.Array:
        # Under Explicit axes, only the former keeps a sharded group's sharding.
        return x[None] if count == 1 else x.reshape(count, size, *x.shape[1:])

    if shards * parts == 1 or count * size == batch.size or explicit.mesh_of(batch) is not None:
        return lambda start: take(batch, start * size, count * size).map_examples(as_groups)

    dealt = batch.map_examples(lambda x: _by_device(x, shards, parts, size))

    def cut(x: jax.Array, start: Any) -> jax.Array:
        window = jax.lax.dynamic_slice_in_dim(x, start, width, 2)
        return window.swapaxes(1, 2).reshape(count, size, *x.shape[4:])

    return lambda start: dealt.map_examples(lambda x: cut(x, start))
