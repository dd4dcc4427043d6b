"""Cuts a batch for a loop, such that a batch sharded under `jit` keeps every device busy."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optax_sam._base.trees import PyTree
from optax_sam._loss.batch import Batch


def first_of_each(batch: Batch, period: int, count: int) -> Batch:
    """The first `count` of each `period` examples. `period` must divide the batch."""
    return batch.map_examples(
        lambda x: jax.lax.collapse(
            x.reshape(len(x) // period, period, *x.shape[1:])[:, :count], 0, 2
        )
    )


def take(batch: Batch, start: Any, size: int) -> Batch:
    """`size` examples in a row."""

    def cut(x: jax.Array) -> jax.Array:
        if isinstance(start, int):  # A dynamic slice would all-gather a sharded batch.
            return jax.lax.slice_in_dim(x, start, start + size)
        return jax.lax.dynamic_slice_in_dim(x, start, size)

    return batch if size == batch.size else batch.map_examples(cut)


def _by_device(x: jax.Array, shards: int, spread: int, size: int) -> jax.Array:
    """The examples as `(shards, spread, groups, size // spread, ...)`.

    Each group lies on `spread` devices. The first two axes take over the batch's sharding, so a
    slice along the third is local.
    """
    depth = len(x) // (shards * size)

    def deal(x: jax.Array) -> jax.Array:
        cut = x.reshape(shards, depth, spread, size // spread, *x.shape[1:])
        return cut.swapaxes(1, 2).reshape(x.shape)

    if spread > 1:
        # Which Auto axes split the batch is unknown while tracing, so no constraint can name
        # them. An entrywise choice between two arrays makes the compiler shard them alike.
        places = jnp.arange(len(x))
        stays = (deal(places) == places).reshape(-1, *[1] * (x.ndim - 1))
        # Transposing is cheaper than indexing, but an uneven transpose imposes its own sharding.
        x = jnp.where(stays, x, x[deal(places)] if depth % spread else deal(x))
    return x.reshape(shards, spread, depth, size // spread, *x.shape[1:])


def reader(
    batch: Batch, size: int, shards: int, width: int, devices: int
) -> Callable[[Any], Batch]:
    """Returns a function from `start` to the `width` groups that follow it in each shard.

    A shard is a run of groups that a sharded batch keeps on one device. Where there are fewer
    shards than `devices`, each group is spread over the devices left. Windows have the shape
    `(shards * width, size, ...)`.
    """
    count = shards * width
    spread = math.gcd(size, devices // shards)

    def as_groups(x: jax.Array) -> jax.Array:
        return x.reshape(count, size, *x.shape[1:])

    if shards * spread == 1 or count * size == batch.size:
        return lambda start: take(batch, start * size, count * size).map_examples(as_groups)

    dealt = batch.map_examples(lambda x: _by_device(x, shards, spread, size))

    def cut(x: jax.Array, start: Any) -> jax.Array:
        window = jax.lax.dynamic_slice_in_dim(x, start, width, 2)
        return window.swapaxes(1, 2).reshape(count, size, *x.shape[4:])

    return lambda start: dealt.map_examples(lambda x: cut(x, start))


def join(stacked: PyTree, count: int) -> PyTree:
    """The `count` rows of stacked blocks, of which the last was moved back to fit."""

    def of_leaf(blocks: jax.Array) -> jax.Array:
        whole = blocks[:-1].reshape((len(blocks) - 1) * blocks.shape[1], *blocks.shape[2:])
        return jnp.concatenate([whole, blocks[-1, len(whole) - count :]])

    return jax.tree.map(of_leaf, stacked)
