"""Reductions over the leading piece axis of results, dense or lazy, in wide precision."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import trees
from optax_sam._base.trees import PyTree
from optax_sam._factored import lazy, low_rank, products
from optax_sam._factored.layout import Unfactorable
from optax_sam._factored.lazy import Lazy, is_lazy
from optax_sam._factored.low_rank import LowRank, is_index
from optax_sam._factored.products import HIGHEST


def _per_piece(weights: jax.Array, x: jax.Array) -> jax.Array:
    return weights.reshape(-1, *[1] * (x.ndim - 1))


def _map_pieces(fn: Any, value: Any) -> Any:
    """Applies `fn` to the arrays that have a piece axis."""
    if not is_lazy(value):
        return fn(value)
    shared = tuple(p._replace(coefficient=jax.tree.map(fn, p.coefficient)) for p in value.shared)
    return value.replace(shared=shared, terms=jax.tree.map(fn, value.terms))


def drop_pieces(tree: PyTree, keep: jax.Array) -> PyTree:
    """Zeroes the pieces not kept, whatever they held."""

    def drop(value: Any) -> Any:
        if is_lazy(value):
            ones = jnp.ones(len(keep), value.dtype)
            value = value.replace(
                shared=tuple(
                    p._replace(coefficient=ones) if p[1] is None else p for p in value.shared
                )
            )
        return _map_pieces(lambda x: jnp.where(_per_piece(keep, x), x, jnp.zeros_like(x)), value)

    return jax.tree.map(drop, tree, is_leaf=is_lazy)


def _dense_sum(x: jax.Array, weights: jax.Array) -> jax.Array:
    x = trees.widen(x)
    weights = weights.astype(x.dtype)
    if len(x) == 1:
        return x[0] * weights[0]
    return jnp.tensordot(weights, x, 1, precision=HIGHEST)


def weighted_sum(tree: PyTree, weights: jax.Array) -> PyTree:
    """The sum over pieces. For a term, that is one matrix product of the stacked factors."""

    def reduce(value: Any) -> jax.Array:
        if not is_lazy(value):
            return _dense_sum(value, weights)
        shared = tuple(
            p._replace(coefficient=weights.sum() if p[1] is None else _dense_sum(p[1], weights))
            for p in value.shared
        )
        terms = tuple(
            low_rank.sum_leading(jax.vmap(low_rank.scale)(term, weights.astype(term.dtype)))
            for term in value.terms
        )
        return lazy.wide_array(value.replace(shared=shared, terms=terms))

    return jax.tree.map(reduce, tree, is_leaf=is_lazy)


def gram_pays(value: Lazy) -> str:
    """Two pieces' inner product costs rank² times the factors' widths, or one dense pass."""
    try:
        jax.eval_shape(products.sum_of_product, value, value)
    except Unfactorable as refusal:
        return str(refusal)
    if value.rank * lazy.entries(value) > 4 * math.prod(value.shape):
        return f"pairs of factors of rank {value.rank} would cost more"
    return ""


def pair_bytes(results: PyTree) -> int:
    """The most bytes that `gram` needs for one pair of pieces."""
    lazies = filter(is_lazy, jax.tree.leaves(results, is_leaf=is_lazy))
    sizes = [
        v.rank**2 * max(t.width("stack") for t in v.terms) * trees.wide_dtype(v.dtype).itemsize
        for v in lazies
        if v.terms
    ]
    return 2 * max(sizes, default=8)


def gram(rows: PyTree, columns: PyTree, dtype: Any) -> jax.Array:
    """The real inner products, over all leaves, of each piece in `rows` with each in `columns`."""

    def of_leaf(first: Any, second: Any) -> jax.Array:
        first = trees.conj(first)
        if is_lazy(first):
            row = jax.vmap(products.sum_of_product, (None, lazy.piece_axes(second)))
            return jax.vmap(row, (lazy.piece_axes(first), None))(first, second).real.astype(dtype)
        axes = list(range(1, first.ndim))
        first, second = trees.widen((first, second))
        block = jnp.tensordot(first, second, (axes, axes), precision=HIGHEST)
        return block.real.astype(dtype)

    blocks = jax.tree.leaves(jax.tree.map(of_leaf, rows, columns, is_leaf=is_lazy))
    return functools.reduce(jnp.add, blocks)


def _difference(term: LowRank, other: LowRank) -> list[LowRank]:
    """`term - other`, with the factors subtracted first, so that a common part cancels exactly."""
    if is_index(term.left) or is_index(term.right):
        return [term, low_rank.scale(other, jnp.asarray(-1, other.dtype))]
    return [
        term.replace(left=term.left - other.left),
        other.replace(right=term.right - other.right),
    ]


def subtract_rows(tree: PyTree, references: PyTree, chosen: jax.Array) -> PyTree:
    """Each piece of `tree`, less the piece of `references` that `chosen` names for it."""

    def subtract(value: Any, reference: Any) -> Any:
        reference = _map_pieces(lambda x: x[chosen], reference)
        if not is_lazy(value):
            return trees.widen(value) - trees.widen(reference)
        shared = tuple(
            part._replace(coefficient=part[1] - other[1])
            for part, other in zip(value.shared, reference.shared, strict=True)
            if part.coefficient is not None
        )
        pairs = zip(value.terms, reference.terms, strict=True)
        terms = tuple(term for pair in pairs for term in _difference(*pair))
        if not (shared or terms):  # Every piece is the same, and so is its reference.
            shared = (value.shared[0]._replace(coefficient=jnp.zeros(len(chosen), value.dtype)),)
        return value.replace(shared=shared, terms=terms)

    return jax.tree.map(subtract, tree, references, is_leaf=is_lazy)


def moments_pay(value: Lazy) -> str:
    """The square of a product of factors is such a product only at rank 1."""
    fixed = all(part.coefficient is None for part in value.shared)
    real = not any(jnp.issubdtype(term.dtype, jnp.complexfloating) for term in value.terms)
    if value.rank <= 1 and fixed and real:
        return ""
    return "its variance needs each example's entries"


def _rank_one_moments(value: Lazy, shares: jax.Array) -> tuple[jax.Array, jax.Array]:
    offsets = [(part.array, None) for part in value.shared]
    if not value.terms:
        mean = lazy.total(offsets, value.dtype)
        return mean, jnp.zeros_like(mean.real)
    (term,) = value.terms
    left, right = (
        jax.vmap(lambda t, side=side: t.factor(side)[:, 0])(term) for side in ("left", "right")
    )
    weights = shares.astype(term.dtype)[:, None, None]
    left_mean, right_mean = (jnp.sum(weights * x, axis=0) for x in (left, right))
    left_step, right_step = left - left_mean, right - right_mean

    def average(x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.einsum("nsp,nsq->spq", x, weights * y, precision=HIGHEST)

    # Each piece is left_mean ⊗ right_mean + left_step ⊗ right + left_mean ⊗ right_step. Moments
    # about the first summand do not cancel when the pieces are nearly alike.
    column = left_mean[:, :, None]
    shift = average(left_step, right_step)
    square = (
        average(left_step**2, right**2)
        + 2 * column * average(left_step, right * right_step)
        + column**2 * jnp.sum(weights * right_step**2, axis=0)[:, None]
    )
    mean, variance = (
        low_rank.arrange(x, term.layout, value.shape)
        for x in (column * right_mean[:, None] + shift, jnp.maximum(square - shift**2, 0))
    )
    return lazy.total([(mean, None), *offsets], value.dtype), variance


def moments(tree: PyTree, shares: jax.Array) -> tuple[PyTree, PyTree]:
    """The mean and the variance over pieces, given weights that sum to 1 or are all 0."""

    def of_leaf(value: Any) -> tuple[jax.Array, jax.Array]:
        if is_lazy(value):
            return _rank_one_moments(value, shares)
        mean = _dense_sum(value, shares)
        if len(value) == 1:
            return mean, jnp.zeros(mean.shape, np.finfo(mean.dtype).dtype)
        return mean, _dense_sum(trees.abs_squared(trees.widen(value) - mean[None]), shares)

    values, structure = jax.tree.flatten(tree, is_leaf=is_lazy)
    means, variances = zip(*map(of_leaf, values), strict=True)
    return jax.tree.unflatten(structure, means), jax.tree.unflatten(structure, variances)
