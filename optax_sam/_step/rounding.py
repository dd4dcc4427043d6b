"""Adds a perturbation to parameters of any precision.

Most entries of a perturbation are smaller than the gap between two bfloat16 or float16 numbers, and
rounding to the nearest would lose them. So the sum is rounded up or down at random, with the odds
that make it right on average. That doubles the noise, so a leaf whose ascent survives rounding to
the nearest is spared it.

The draws are a hash of the parameters' bits and of each entry's position. That takes no key and no
state, changes whenever a parameter does, and is the same on every layout, which the last bits of a
gradient are not. Unlike `jax.random`, the hash fuses with the sum, and stores no array of draws.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import leaves, trees
from optax_sam._base.trees import PyTree

_EXPONENT_BITS = np.uint32(0x7F800000)
# An ascent survives if the move along it is between these shares of its length.
_LEAST_KEPT, _MOST_KEPT = 0.99, 1.1


def _is_coarse(w: jax.Array) -> bool:
    return bool(w.dtype != trees.wide_dtype(w.dtype))


def _mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's finalizer, in which every bit of a uint32 affects every other."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _positions(shape: tuple[int, ...]) -> jax.Array:
    """Each entry's flat index, in a form of which a device can make its own shard."""
    steps = (
        jax.lax.broadcasted_iota(np.uint32, shape, axis)
        * np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        for axis in range(len(shape))
    )
    return sum(steps, jnp.zeros(shape, np.uint32))


def _seed(params: PyTree) -> jax.Array:
    """A hash of all the parameters. A sum of integers does not depend on its order."""
    seed = jnp.zeros((), np.uint32)
    for w in jax.tree.leaves(jax.lax.stop_gradient(params)):
        w = w.real if _is_coarse(w) else w.real.astype(np.float32)
        bits = jax.lax.bitcast_convert_type(w, np.dtype(f"uint{8 * w.dtype.itemsize}"))
        hashes = _mix(bits.astype(np.uint32) + _positions(w.shape) * np.uint32(0x9E3779B9))
        seed = _mix(seed + jnp.sum(hashes, dtype=np.uint32))
    return seed


def _round_at_random(exact: jax.Array, dtype: Any, seed: jax.Array) -> jax.Array:
    """One of the two neighbours in `dtype` of each entry, in float32."""
    info = jnp.finfo(dtype)
    bits = jax.lax.bitcast_convert_type(exact, np.uint32)
    power_of_two = jax.lax.bitcast_convert_type(bits & _EXPONENT_BITS, np.float32)
    smallest = max(float(info.smallest_subnormal), float(np.finfo(np.float32).tiny))
    gap = jnp.maximum(power_of_two * float(info.eps), smallest)
    below = jnp.floor(exact / gap)
    uniform = (_mix(_mix(_positions(exact.shape)) ^ seed) >> 8).astype(np.float32) / 2**24
    return jnp.where(uniform < exact / gap - below, below + 1, below) * gap


def _survives(step: jax.Array, move: jax.Array) -> jax.Array:
    kept = jnp.sum(move * step) / jnp.sum(step * step)
    return (kept >= _LEAST_KEPT) & (kept <= _MOST_KEPT)


def _add_coarse(w: jax.Array, step: jax.Array, seed: jax.Array) -> jax.Array:
    def nearest(x: jax.Array) -> jax.Array:
        # XLA may skip a mere cast, which would make the result depend on the compiler.
        return jax.lax.reduce_precision(x, 8, jnp.finfo(w.dtype).nmant)

    start = nearest(trees.widen(w))
    exact = trees.add(start, step)
    moved = nearest(exact)  # It carries the derivative.
    change = _round_at_random(jax.lax.stop_gradient(exact), w.dtype, seed) - moved
    is_lost = ~_survives(*jax.lax.stop_gradient((trees.widen(step), moved - start)))
    change = jnp.where(is_lost & jnp.isfinite(change) & (step != 0), change, 0)
    return (moved + jax.lax.stop_gradient(change)).astype(w.dtype)


def add(params: PyTree, eps: PyTree) -> PyTree:
    """`params + eps`, formed in float32 at least. `eps` may leave leaves out."""
    chosen, structure = jax.tree.flatten(leaves.restrict(params, eps))
    seed = _seed(params) if any(map(_is_coarse, chosen)) else None
    moved = [
        _add_coarse(w, step, _mix(seed + np.uint32(position)))
        if seed is not None and _is_coarse(w)
        else trees.add(w, step).astype(w.dtype)
        for position, (w, step) in enumerate(zip(chosen, jax.tree.leaves(eps), strict=True))
    ]
    return leaves.merge(jax.tree.unflatten(structure, moved), params)


def coarse_leaves(params: PyTree) -> list[tuple[str, Any]]:
    """The paths and dtypes of the leaves too coarse to take a perturbation exactly."""
    return [
        (jax.tree_util.keystr(path), w.dtype)
        for path, w in jax.tree.leaves_with_path(params)
        if _is_coarse(w)
    ]
