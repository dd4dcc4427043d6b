"""Sums over the leading example axis of results, dense or lazy, in wide precision."""

from typing import Any

import jax
import jax.numpy as jnp

from optax_sam._base import trees
from optax_sam._base.trees import PyTree
from optax_sam._factored import lazy, low_rank
from optax_sam._factored.lazy import Lazy, is_lazy
from optax_sam._factored.products import HIGHEST


def per_example(numbers: jax.Array, x: jax.Array) -> jax.Array:
    """One number for each example, shaped to broadcast against `x`."""
    return numbers.reshape(-1, *[1] * (x.ndim - 1))


def _with_coefficients(value: Any, count: int) -> Any:
    """The same value, in which every summand has an example axis."""
    if not is_lazy(value):
        return value
    ones = jnp.ones(count, value.dtype)
    shared = [p._replace(coefficient=ones) if p.coefficient is None else p for p in value.shared]
    return value.replace(shared=tuple(shared))


def drop_examples(tree: PyTree, keep: jax.Array) -> PyTree:
    """Zeroes the examples not kept, whatever they held."""
    tree = jax.tree.map(lambda value: _with_coefficients(value, len(keep)), tree, is_leaf=is_lazy)
    return lazy.map_examples(lambda x: jnp.where(per_example(keep, x), x, jnp.zeros_like(x)), tree)


def balance_examples(value: Lazy, count: int, *, finite: bool = False) -> Lazy:
    """`lazy.balance` for each of `count` examples."""
    axes = lazy.example_axes(value)
    balance = jax.vmap(lambda x: lazy.balance(x, finite=finite), (axes,), axes, axis_size=count)
    return balance(value)


def dense_sum(x: jax.Array, weights: jax.Array) -> jax.Array:
    x = trees.widen(x)
    weights = weights.astype(x.dtype)
    if len(x) == 1:
        return x[0] * weights[0]
    return jnp.tensordot(weights, x, 1, precision=HIGHEST)


def lazy_sum(value: Lazy, weights: jax.Array, *, exact: bool = False) -> jax.Array:
    """For each term, the sum is one matrix product of the stacked factors."""
    shared = tuple(
        part._replace(coefficient=dense_sum(part.coefficient, weights))
        for part in _with_coefficients(value, len(weights)).shared
    )
    terms = tuple(
        low_rank.sum_leading(
            low_rank.scale(term, per_example(weights, term.scales).astype(term.dtype))
        )
        for term in value.terms
    )
    return lazy.wide_array(value.replace(shared=shared, terms=terms), exact=exact)


def weighted_sum(tree: PyTree, weights: jax.Array, *, any_scale: bool = False) -> PyTree:
    """The sum over examples.

    `any_scale` is for examples that were multiplied by numbers far from 1, such as a norm's
    reciprocal. It costs a pass over the factors, which could otherwise underflow.
    """

    def reduce(value: Any) -> jax.Array:
        if not is_lazy(value):
            return dense_sum(value, weights)
        return lazy_sum(balance_examples(value, len(weights)) if any_scale else value, weights)

    return jax.tree.map(reduce, tree, is_leaf=is_lazy)
