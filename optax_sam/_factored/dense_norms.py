"""The norms of many dense arrays, without overflow, in few kernels: those set the compile time."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import hardware, trees, varying

_LARGE = 2**14


@jax.custom_jvp
def _of_large(arrays: list[jax.Array]) -> list[jax.Array]:
    """Sums the squares, and runs the same code again with scales if a sum is out of range."""
    info = jnp.finfo(trees.real_dtype(arrays))
    # Above this bound, all the squares that underflowed would not have changed the sum.
    least = np.array([x.size * info.tiny / info.eps for x in arrays], info.dtype)
    far = info.dtype.type(2.0 ** (3 * info.maxexp // 4))

    def attempt(state: tuple[Any, ...]) -> tuple[Any, ...]:
        attempts, scales, _ = state
        scaled = map(trees.scale, scales, arrays)
        sums = jnp.stack([jnp.sum(trees.abs_squared(x)) for x in scaled])
        wanted = jnp.where(sums < least, far, jnp.where(sums < jnp.inf, 1, 1 / far))
        return jnp.where(jnp.all(wanted == 1), 2, attempts + 1), wanted, jnp.sqrt(sums) / scales

    start = jnp.zeros((), jnp.int32), np.ones_like(least), np.zeros_like(least)
    start = varying.over(varying.axes_of(arrays), start)
    return list(jax.lax.while_loop(lambda state: state[0] < 2, attempt, start)[2])


@_of_large.defjvp
def _tangents(primals: Any, tangents: Any) -> tuple[list[jax.Array], list[jax.Array]]:
    return jax.jvp(lambda arrays: list(map(trees.rescaled_norm, arrays)), primals, tangents)


def of_each(arrays: list[jax.Array]) -> list[jax.Array]:
    """Small arrays of one shape are stacked. Large ones share a loop, on a CPU."""
    groups = collections.defaultdict(list)
    for place, x in enumerate(arrays):
        groups[x.dtype, x.shape if x.size < _LARGE else None].append(place)
    found: dict[int, jax.Array] = {}
    for (_, shape), places in groups.items():
        alike = [arrays[place] for place in places]
        if shape is not None:
            norms = list(jax.vmap(trees.rescaled_norm)(jnp.stack(alike)))
        else:  # A loop of unknown length stalls an accelerator.
            norms = _of_large(alike) if hardware.is_cpu() else list(map(trees.rescaled_norm, alike))
        found.update(zip(places, norms, strict=True))
    return [found[place] for place in range(len(arrays))]
