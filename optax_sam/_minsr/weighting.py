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


def own(x: jax.Array, devices: Devices) -> jax.Array:
    """This device's part of an array that covers every device's samples."""
    return x.reshape(devices.count, -1, *x.shape[1:])[devices.index]


def center(x: jax.Array, shares: jax.Array, total: Any = lambda x: x) -> jax.Array:
    """`x` less its weighted mean over the first axis, and zero where the weight is.

    `total` adds up the devices, if each has only its own samples.
    """
    shares = shares.astype(x.dtype).reshape(-1, *[1] * (x.ndim - 1))
    for _ in range(2):  # The second pass removes the rounding error of a large mean.
        x = jnp.where(shares == 0, 0, x)
        x = x - total(jnp.sum(shares * x, axis=0, keepdims=True))
    return jnp.where(shares == 0, 0, x)
