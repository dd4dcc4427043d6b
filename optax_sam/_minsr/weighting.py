"""Sample weights, and the centring that they define."""

from typing import Any

import jax
import jax.numpy as jnp

from optax_sam._base import trees
from optax_sam._base.devices import Devices


def shares(weights: Any, count: int, devices: Devices, dtype: Any) -> jax.Array:
    """Every device's weights, scaled to sum to 1. Invalid weights give NaN."""
    if weights is None:
        return jnp.full(count * devices.count, 1 / (count * devices.count), dtype)
    weights = devices.gather(jnp.asarray(weights, trees.real_dtype((weights, dtype.type(0)))))
    # XLA would merge two divisions in a row into one, whose divisor can overflow.
    weights = jnp.where(weights < 0, jnp.nan, weights) * (1 / trees.unit_scale(weights))
    return (weights / weights.sum()).astype(dtype)


def along_samples(vector: jax.Array, like: jax.Array) -> jax.Array:
    """`vector`, ready to multiply an array whose first axis is the samples."""
    return vector.astype(like.dtype).reshape(-1, *[1] * (like.ndim - 1))


def center(x: jax.Array, shares: jax.Array, total: Any = lambda x: x) -> jax.Array:
    """`x` less its weighted mean over the first axis, and zero where the weight is.

    `total` adds up the devices, if each has only its own samples.
    """
    shares = along_samples(shares, x)
    for _ in range(2):  # The second pass removes the rounding error of a large mean.
        x = jnp.where(shares == 0, 0, x)
        x = x - total(jnp.sum(shares * x, axis=0, keepdims=True))
    return jnp.where(shares == 0, 0, x)
