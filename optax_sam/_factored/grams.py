"""Inner products of every piece with every other."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from optax_sam._base import trees
from optax_sam._base.trees import PyTree
from optax_sam._factored import lazy, norms, redo, reductions
from optax_sam._factored.lazy import Lazy, is_lazy
from optax_sam._factored.low_rank import LowRank
from optax_sam._factored.products import HIGHEST


def gram_pays(value: Lazy) -> str:
    """Two pieces' inner product costs rank² times the factors' widths, or one dense pass."""
    if value.rank * lazy.entries(value) > 4 * math.prod(value.shape):
        return f"pairs of factors of rank {value.rank} would cost more"
    return norms.needs_dense(value)


def pair_bytes(results: PyTree) -> int:
    """The most bytes that `gram` needs for one pair of pieces."""
    lazies = filter(is_lazy, jax.tree.leaves(results, is_leaf=is_lazy))
    sizes = [
        v.rank**2 * max(t.width("stack") for t in v.terms) * trees.wide_dtype(v.dtype).itemsize
        for v in lazies
        if v.terms
    ]
    return 2 * max(sizes, default=8)


def _count(value: Lazy) -> int:
    return len(value.terms[0].scales if value.terms else value.shared[0].coefficient)  # type: ignore[arg-type]


def _lazy_gram(rows: list[Lazy], columns: list[Lazy], dtype: Any) -> jax.Array:
    rows, columns = (
        [reductions.balance_pieces(x, _count(x)) for x in xs] for xs in (rows, columns)
    )

    def against_columns(row: list[Lazy]) -> jax.Array:
        def entry(column: list[Lazy]) -> jax.Array:
            products = map(norms.inner, trees.conj(row), column)
            return functools.reduce(jnp.add, [x.real.astype(dtype) for x in products])

        return jax.vmap(entry, (lazy.piece_axes(columns),))(columns)

    matrix = jax.vmap(against_columns, (lazy.piece_axes(rows),))(rows)
    if not any(map(norms.can_cancel, rows)):
        return matrix

    def is_doubtful(row: list[Lazy]) -> jax.Array:
        return norms.combine(list(map(norms.estimate, row))).is_doubtful

    doubts = jax.vmap(is_doubtful, (lazy.piece_axes(rows),))(rows)
    estimates, rows, columns = jax.lax.stop_gradient((matrix, rows, columns))

    # With one of two pieces multiplied out, the other's cancellation is no longer squared.
    def redo_row(so_far: jax.Array, place: jax.Array) -> jax.Array:
        pieces = lazy.map_pieces(redo.take(place), rows)
        dense = [lazy.balance(lazy.of_shared(lazy.wide_array(x, exact=True))) for x in pieces]
        return jax.lax.dynamic_update_index_in_dim(so_far, against_columns(dense), place, 0)

    return redo.with_derivative_of(matrix, redo.each(doubts, redo_row, estimates))


def gram(rows: PyTree, columns: PyTree, dtype: Any) -> jax.Array:
    """The real inner products, over all leaves, of each piece in `rows` with each in `columns`.

    Every summand of a lazy leaf must have a piece axis, as it has after `drop_pieces`.
    """

    def of_arrays(first: jax.Array, second: jax.Array) -> jax.Array:
        axes = list(range(1, first.ndim))
        first, second = trees.widen((trees.conj(first), second))
        return jnp.tensordot(first, second, (axes, axes), precision=HIGHEST).real.astype(dtype)

    pairs = list(zip(*(jax.tree.leaves(x, is_leaf=is_lazy) for x in (rows, columns)), strict=True))
    blocks = [of_arrays(*pair) for pair in pairs if not is_lazy(pair[0])]
    if lazies := [pair for pair in pairs if is_lazy(pair[0])]:
        blocks.append(_lazy_gram([x for x, _ in lazies], [y for _, y in lazies], dtype))
    return functools.reduce(jnp.add, blocks)


def _difference(term: LowRank, other: LowRank) -> list[LowRank]:
    """`term - other`. Where tokens are alike, their common part cancels exactly in the factors."""
    if term.has_indices:
        return [term, other.replace(scales=-other.scales)]
    (a, b), (a0, b0) = (
        (t.factor("left"), t.factor("right") * t.scales.astype(t.dtype)) for t in (term, other)
    )

    def size(left: jax.Array, right: jax.Array) -> jax.Array:
        return jnp.abs(left).max(-1, keepdims=True) * jnp.abs(right).max(-1, keepdims=True)

    alike = size(a - a0, b) + size(a0, b - b0) < size(a, b) + size(a0, b0)
    term = term.replace(scales=jnp.ones_like(term.scales))
    return [
        term.replace(left=jnp.where(alike, a - a0, a), right=b),
        term.replace(left=a0, right=jnp.where(alike, b - b0, -b0)),
    ]


def subtract_rows(tree: PyTree, references: PyTree, chosen: jax.Array) -> PyTree:
    """Each piece of `tree`, less the piece of `references` that `chosen` names for it."""

    def subtract(value: Any, reference: Any) -> Any:
        reference = lazy.map_pieces(lambda x: x[chosen], reference)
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
