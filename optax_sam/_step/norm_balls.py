"""The steepest ascent in a p-norm ball."""

import math

import jax
import jax.numpy as jnp

from optax_sam._base import checks, trees
from optax_sam._base.trees import PyTree, Scalar


def _power_ascent(grads: PyTree, p: Scalar) -> PyTree:
    dtype = trees.real_dtype(grads)
    p = jnp.asarray(p, dtype)
    top = trees.largest(jnp.stack([trees.largest(g).astype(dtype) for g in jax.tree.leaves(grads)]))
    exponent = 1 / jnp.where(p == 1, 1, p - 1)  # This is q - 1.

    def magnitude(g: jax.Array) -> jax.Array:
        """`|g| / max |g|`, and 1 where `g` is zero, so that every derivative is finite."""
        return jnp.abs(jnp.where(g == 0, trees.as_divisor(top).astype(g.dtype), g)).astype(dtype)

    def length(g: jax.Array) -> jax.Array:
        ratio = magnitude(g) / trees.as_divisor(top)
        # For p = 1 the largest entries share the whole step.
        power = jnp.where(p == 1, (magnitude(g) >= top).astype(dtype), ratio**exponent)
        return jnp.where(g == 0, 0, power)

    lengths = jax.tree.map(length, grads)
    sums = jax.tree.map(
        lambda x, g: jnp.sum(x * (magnitude(g) / trees.as_divisor(top))), lengths, grads
    )
    total = sum(jax.tree.leaves(sums))
    divisor = jnp.where(total == 0, 1, total) ** (1 / p)
    return jax.tree.map(lambda x, g: _phase(g) * (x / divisor).astype(g.dtype), lengths, grads)


def _phase(g: jax.Array) -> jax.Array:
    if not jnp.iscomplexobj(g):
        return jnp.sign(g)
    return g * (1 / jnp.abs(jnp.where(g == 0, 1, g))).astype(g.dtype)


def unit_ascent(grads: PyTree, p: Scalar) -> PyTree:
    """The vector of p-norm 1 that is most aligned with `grads`, widened; zero for zero."""
    grads = trees.widen(grads)
    if checks.is_traced(p):  # As under `optax.inject_hyperparams`, where it is mostly 2.
        return jax.lax.cond(p == 2, trees.normalize, lambda g: _power_ascent(g, p), grads)
    if float(p) == 2:
        return trees.normalize(grads)
    return jax.tree.map(_phase, grads) if float(p) == math.inf else _power_ascent(grads, p)
