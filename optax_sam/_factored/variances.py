"""The mean and the variance over examples, entry by entry."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import trees, varying
from optax_sam._base.trees import PyTree
from optax_sam._factored import lazy, low_rank, redo
from optax_sam._factored.lazy import Lazy, is_lazy
from optax_sam._factored.low_rank import is_index
from optax_sam._factored.products import HIGHEST
from optax_sam._factored.reductions import dense_sum

Moments = tuple[jax.Array, jax.Array]
# A variance is trusted while the squares that make it up are at most this many times as large.
_MOST_CANCELLATION = 256


def moments_pay(value: Lazy) -> str:
    """The square of a product of factors is such a product only at rank 1."""
    fixed = all(part.coefficient is None for part in value.shared)
    real = not any(jnp.issubdtype(term.dtype, jnp.complexfloating) for term in value.terms)
    if value.rank <= 1 and fixed and real:
        return ""
    return "its variance needs each example's entries"


def _of_rows(indices: jax.Array, rows: jax.Array, shares: jax.Array, height: int) -> Moments:
    """The moments of tables that are zero but for one row."""
    shares = shares[:, None]

    def table(x: jax.Array) -> jax.Array:
        return jnp.zeros((height, x.shape[1]), x.dtype).at[indices].add(x)

    mean, counted = table(shares * rows), (shares != 0).astype(jnp.int32)
    elsewhere = jnp.where(table(counted) == counted.sum(), 0, shares.sum() - table(shares))
    return mean, table(shares * (rows - mean[indices]) ** 2) + jnp.maximum(elsewhere, 0) * mean**2


def _example_by_example(left: jax.Array, right: jax.Array, shares: jax.Array) -> Moments:
    def average(fn: Any) -> jax.Array:
        def add(total: jax.Array, place: jax.Array) -> tuple[jax.Array, None]:
            x, y, share = map(redo.take(place), (left, right, shares))
            return total + share * fn(x[:, :, None] * y[:, None]), None

        zeros = jnp.zeros((*left.shape[1:], right.shape[-1]), left.dtype)
        zeros = varying.over(varying.axes_of((left, right, shares)), zeros)
        return jax.lax.scan(add, zeros, jnp.arange(len(shares), dtype=jnp.int32))[0]

    mean = average(lambda x: x)
    return mean, average(lambda x: (x - mean) ** 2)


def _of_products(left: jax.Array, right: jax.Array, shares: jax.Array) -> Moments:
    """The moments of outer products, from factors of shape `(examples, stack, width)`."""
    weights = shares[:, None, None]
    left_mean, right_mean = (jnp.sum(weights * x, axis=0) for x in (left, right))
    left_step, right_step = left - left_mean[None], right - right_mean[None]

    def average(x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.einsum("nsp,nsq->spq", x, weights * y, precision=HIGHEST)

    # Each example is left_mean ⊗ right_mean + left_step ⊗ right + left_mean ⊗ right_step. Moments
    # about the first summand do not cancel when the examples are nearly alike.
    column = left_mean[:, :, None]
    shift = average(left_step, right_step)
    squares = average(left_step**2, right**2)
    squares += column**2 * jnp.sum(weights * right_step**2, axis=0)[:, None]
    variance = squares + 2 * column * average(left_step, right * right_step) - shift**2
    found = column * right_mean[:, None] + shift, jnp.maximum(variance, 0)

    # They do when factors differ in scale more than their products, and squares may leave range.
    info, sizes = jnp.finfo(left.dtype), jnp.stack([trees.largest(left), trees.largest(right)])
    underflow = variance.size * info.tiny / info.eps * sizes.max() ** 2
    error = squares.sum() + jnp.where(sizes.min() > 0, underflow, 0)
    trusted = jnp.isfinite(error) & (error / _MOST_CANCELLATION <= variance.sum())
    return jax.lax.cond(trusted, lambda: found, lambda: _example_by_example(left, right, shares))


def _rank_one_moments(value: Lazy, shares: jax.Array) -> Moments:
    offsets = [(part.array, None) for part in value.shared]
    if not value.terms:
        mean = lazy.total(offsets, value.dtype)
        return mean, jnp.zeros_like(mean.real)
    (term,) = value.terms
    term = low_rank.swap_sides(term) if is_index(term.right) else term
    shares, right = shares.astype(term.dtype), term.factor("right") * term.scales.astype(term.dtype)
    if is_index(term.left):
        of_stack = jax.vmap(lambda rows, x: _of_rows(rows, x, shares, term.width("left")), 1)
        found = of_stack(term.left[:, :, 0, 0], right[:, :, 0])
    else:
        found = _of_products(term.factor("left")[:, :, 0], right[:, :, 0], shares)
    mean, variance = (low_rank.arrange(x, term.layout, value.shape) for x in found)
    return lazy.total([(mean, None), *offsets], value.dtype), variance


def moments(tree: PyTree, shares: jax.Array) -> tuple[PyTree, PyTree]:
    """The mean and the variance over examples, given weights that sum to 1 or are all 0."""

    def of_leaf(value: Any) -> Moments:
        if is_lazy(value):
            return _rank_one_moments(value, shares)
        mean = dense_sum(value, shares)
        if len(value) == 1:
            return mean, jnp.zeros(mean.shape, np.finfo(mean.dtype).dtype)
        return mean, dense_sum(trees.abs_squared(trees.widen(value) - mean[None]), shares)

    values, structure = jax.tree.flatten(tree, is_leaf=is_lazy)
    means, variances = zip(*map(of_leaf, values), strict=True)
    return jax.tree.unflatten(structure, means), jax.tree.unflatten(structure, variances)
