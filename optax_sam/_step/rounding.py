"""Adds a perturbation to parameters of any precision.

Most entries of a perturbation are smaller than the gap between two bfloat16 or float16 numbers, and
rounding to the nearest would lose them. So the sum is rounded up or down at random, with the odds
that make it right on average.

The draws are a hash of the parameters' bits and of each entry's position. That takes no key and no
state, changes as the parameters do, and is the same under every sharding, as a hash of the gradient
would not be. Unlike `jax.random`, the hash fuses with the sum, and stores no array of draws.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import leaves, trees
from optax_sam._base.trees import PyTree

_GOLDEN_RATIO = np.uint32(0x9E3779B9)  # Its multiples spread a counter over all the bits.


def _is_coarse(w: jax.Array) -> bool:
    return bool(w.dtype != trees.wide_dtype(w.dtype))


def _mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's finalizer, in which every bit of a uint32 affects every other."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _positions(shape: tuple[int, ...]) -> jax.Array:
    """Each entry's flat index, built from iotas so that each device computes only its shard."""
    steps = (
        jax.lax.broadcasted_iota(np.uint32, shape, axis)
        * np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        for axis in range(len(shape))
    )
    return sum(steps, jnp.zeros(shape, np.uint32))


def _checksum(w: jax.Array) -> jax.Array:
    """The sum of a leaf's bit patterns. An integer sum is the same in any order of addition."""
    w = w if _is_coarse(w) else w.real.astype(np.float32)
    bits = jax.lax.bitcast_convert_type(w, np.dtype(f"uint{8 * w.dtype.itemsize}"))
    return jnp.sum(bits, dtype=bits.dtype)  # A wider dtype would cost a copy on a CPU.


def _seed(params: PyTree) -> jax.Array:
    sums = jnp.array([_checksum(w) for w in jax.tree.leaves(params)], np.uint32)
    return jnp.sum(_mix(sums + _positions(sums.shape) * _GOLDEN_RATIO), dtype=np.uint32)


@jax.custom_jvp
@jax.jit
def _add_at_random(w: jax.Array, step: jax.Array, seed: jax.Array, place: jax.Array) -> jax.Array:
    """For each entry of `w + step`, one of its two neighbours in the dtype of `w`."""
    info = jnp.finfo(w.dtype)
    # The barriers leave one small kernel to compile for each shape. Without them, the seed and
    # the rounding are fused into each of their consumers.
    seed, place = jax.lax.optimization_barrier((seed, place))
    draws = _mix(_positions(w.shape) * _GOLDEN_RATIO + _mix(seed + place))
    # XLA may skip the cast that made `w`. Rounding `w` again gives every compiler one result.
    exact = trees.add(jax.lax.reduce_precision(trees.widen(w), 8, info.nmant), step)
    nearest = jax.lax.reduce_precision(exact, 8, info.nmant)
    # Subnormal numbers are spaced like the least normal ones, so they are rounded among those.
    tiny = np.float32(info.tiny)
    shift = jnp.where(jnp.abs(exact) < tiny, jnp.copysign(tiny, exact), 0) if info.nexp < 8 else 0
    # Adding random bits to the dropped bits, then truncating, rounds up with the right odds.
    dropped = np.uint32(2 ** (23 - info.nmant) - 1)
    bits = jax.lax.bitcast_convert_type(exact + shift, np.uint32) + (draws & dropped)
    moved = jax.lax.bitcast_convert_type(bits & ~dropped, np.float32) - shift
    moved = jnp.where(jnp.isfinite(nearest), moved, nearest)
    return jax.lax.optimization_barrier(moved.astype(w.dtype))


@_add_at_random.defjvp
def _as_if_exact(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    moved = _add_at_random(*primals)
    return moved, trees.add(*tangents[:2]).astype(moved.dtype)


def add(params: PyTree, eps: PyTree) -> PyTree:
    """`params + eps`, formed in float32 at least. `eps` may leave leaves out."""
    chosen, structure = jax.tree.flatten(leaves.restrict(params, eps))
    seed = _seed(jax.lax.stop_gradient(params)) if any(map(_is_coarse, chosen)) else None
    moved = [
        _add_at_random(w, step, seed, np.uint32(place))
        if _is_coarse(w)
        else trees.add(w, step).astype(w.dtype)
        for place, (w, step) in enumerate(zip(chosen, jax.tree.leaves(eps), strict=True))
    ]
    return leaves.merge(jax.tree.unflatten(structure, moved), params)


def coarse_leaves(params: PyTree) -> list[tuple[str, Any]]:
    """The paths and dtypes of the leaves too coarse to take a perturbation exactly."""
    return [
        (jax.tree_util.keystr(path), w.dtype)
        for path, w in jax.tree.leaves_with_path(params)
        if _is_coarse(w)
    ]
