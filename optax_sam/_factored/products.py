"""Matrix products, inner products and norms of lazy arrays."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import trees
from optax_sam._factored import layout as layouts
from optax_sam._factored import lazy, low_rank
from optax_sam._factored.layout import Side, Unfactorable
from optax_sam._factored.lazy import Lazy, Shared
from optax_sam._factored.low_rank import LowRank, is_index

HIGHEST = jax.lax.Precision.HIGHEST
# A bound on the rounding error of a product of two Gram entries, in machine epsilons.
_ROUNDING = 8

Dimensions = tuple[tuple[Sequence[int], Sequence[int]], tuple[Sequence[int], Sequence[int]]]


def _free_axes(ndim: int, *taken: Sequence[int]) -> list[int]:
    return [axis for axis in range(ndim) if not any(axis in group for group in taken)]


def defer(
    lhs: jax.Array, rhs: jax.Array, dimensions: Dimensions, precision: Any, origin: Hashable
) -> Lazy:
    """`dot_general(lhs, rhs)`, not multiplied out."""
    contracted, stacked = dimensions
    free = [_free_axes(x.ndim, contracted[i], stacked[i]) for i, x in enumerate((lhs, rhs))]
    shape = (*(lhs.shape[a] for a in (*stacked[0], *free[0])), *(rhs.shape[a] for a in free[1]))
    count, rank, height = (
        math.prod(lhs.shape[a] for a in axes) for axes in (stacked[0], contracted[0], free[0])
    )
    width = math.prod(rhs.shape[a] for a in free[1])
    if not count * rank * height * width:
        raise Unfactorable("it is empty")
    lazy.require_saving(rank, rank * (height + width), height * width)
    left, right = (
        x.transpose(*stacked[i], *contracted[i], *free[i]).reshape(count, rank, -1)
        for i, x in enumerate((lhs, rhs))
    )
    digits = layouts.row_major([("stack", count), ("left", height), ("right", width)])
    term = LowRank(left, right, layouts.coalesce(digits), precision)
    return Lazy((), (term,), shape, lhs.dtype, frozenset([origin]))


def contract(
    term: LowRank,
    shape: Sequence[int],
    other: jax.Array,
    dimensions: Dimensions,
    term_is_lhs: bool,
    precision: Any,
) -> jax.Array:
    """`dot_general` of a term and an array, one factor at a time, in wide precision."""
    own, others = (0, 1) if term_is_lhs else (1, 0)
    contracted, stacked = dimensions
    axes = layouts.by_axis(term.layout, shape)
    digits = layouts.flatten(axes)
    labels = [[digits.index(digit) for digit in axis] for axis in axes]
    rank_label = len(digits)
    sizes = [digit.size for digit in digits] + [term.rank, *other.shape]

    other_labels = [[rank_label + 1 + axis] for axis in range(other.ndim)]
    for pairs in dimensions:
        for own_axis, other_axis in zip(pairs[own], pairs[others], strict=True):
            other_labels[other_axis] = labels[own_axis]
    own_free = _free_axes(len(shape), contracted[own], stacked[own])
    other_free = _free_axes(other.ndim, contracted[others], stacked[others])
    free = [[labels[a] for a in own_free], [other_labels[a] for a in other_free]]
    result = [labels[a] for a in stacked[own]] + free[own] + free[others]

    dtype = np.result_type(term.dtype, trees.wide_dtype(other.dtype))
    operands: list[Any] = []
    stack = [digits.index(digit) for digit in layouts.stored(digits, "stack")]
    sides: tuple[Side, ...] = ("left", "right")
    for side in sides:
        names = [*stack, rank_label, *map(digits.index, layouts.stored(digits, side))]
        operands += [term.factor(side, dtype).reshape([sizes[n] for n in names]), names]
    names = [name for axis in other_labels for name in axis]
    operands += [other.astype(dtype).reshape([sizes[n] for n in names]), names]
    out = jnp.einsum(*operands, [name for axis in result for name in axis], precision=precision)
    return out.reshape([math.prod(sizes[name] for name in axis) for axis in result])


def take_rows(term: LowRank, shape: Sequence[int], rows: jax.Array) -> jax.Array:
    """Entries `rows` of the first axis, and zeros where a row is out of range."""
    term = low_rank.canonical(term)
    front, *rest = layouts.by_axis(term.layout, shape)
    sides = [digit.side for digit in layouts.flatten(rest)]
    if [digit.side for digit in front] != ["left"] or set(sides) - {"right"}:
        raise Unfactorable("a lookup cuts across its factors")
    if is_index(term.left):
        chosen = (term.left[0] == rows.astype(term.left.dtype)[None]).astype(term.dtype)
    else:
        chosen = (
            term.factor("left")[0]
            .at[:, rows]
            .get(mode="fill", fill_value=0, wrap_negative_indices=False)
        )
    out = jnp.einsum("kn,kq->nq", chosen, term.factor("right")[0], precision=HIGHEST)
    return out.reshape(len(rows), *shape[1:])


def _factor_gram(first: LowRank, second: LowRank, side: Side, dtype: Any) -> jax.Array:
    """Products of every row of one factor with every row of another: `(stack, k1, k2)`."""
    x, y = (term.left if side == "left" else term.right for term in (first, second))
    if is_index(x) and is_index(y):
        in_range = (x >= 0) & (x < first.width(side))
        return ((x == y.astype(x.dtype).mT) & in_range).astype(dtype)
    if is_index(x):
        return _factor_gram(second, first, side, dtype).mT
    if is_index(y):
        return jax.vmap(
            lambda rows, at: rows.at[:, at].get(
                mode="fill", fill_value=0, wrap_negative_indices=False
            )
        )(x.astype(dtype), y[..., 0])
    return jnp.einsum("skp,slp->skl", x.astype(dtype), y.astype(dtype), precision=HIGHEST)


def _summands(first: Any, second: Any, shape: Sequence[int], dtype: Any) -> jax.Array:
    """Numbers whose sum is `sum(first * second)`, for terms or arrays."""
    if isinstance(first, LowRank) and isinstance(second, LowRank):
        first, second = low_rank.canonical(first), low_rank.canonical(second)
        if first.layout != second.layout:
            raise Unfactorable("its uses split it into rows and columns in different ways")
        left, right = (_factor_gram(first, second, side, dtype) for side in ("left", "right"))
        return left * right
    if isinstance(second, LowRank):
        first, second = second, first
    if isinstance(first, LowRank):
        every = tuple(range(len(shape)))
        return contract(first, shape, second, ((every, every), ((), ())), True, HIGHEST)
    return jnp.sum(first.astype(dtype) * second.astype(dtype))


def _parts(value: Lazy) -> list[tuple[Any, jax.Array | None]]:
    if len(value.shared) > 1 and not value.terms:
        # This is a residual, such as t * w - target, whose square would cancel if expanded.
        raise Unfactorable("it is a difference of scaled arrays")
    return [*value.shared, *((term, None) for term in low_rank.merge(value.terms))]


def sum_of_product(first: Lazy, second: Lazy) -> jax.Array:
    """`sum(first * second)`, without conjugation, in wide precision."""
    dtype = trees.wide_dtype(first.dtype)
    summands = []
    for x, x_coefficient in _parts(first):
        for y, y_coefficient in _parts(second):
            product = jnp.sum(_summands(x, y, first.shape, dtype))
            summands.append((lazy.total([(product, x_coefficient)], dtype), y_coefficient))
    return lazy.total(summands, dtype)


def _rescaled(part: Any, coefficient: jax.Array | None) -> tuple[Any, jax.Array]:
    """A summand whose factors have entries of at most 1, and the number that restores it."""
    sizes = [] if coefficient is None else [coefficient]

    def rescale(x: jax.Array) -> jax.Array:
        if is_index(x):
            return x
        x = trees.widen(x)
        largest = trees.largest(x)
        sizes.append(largest)
        return x * (1 / trees.as_divisor(largest)).astype(x.dtype)

    part = jax.tree.map(rescale, part)
    dtype = np.result_type(*(trees.wide_dtype(size.dtype) for size in sizes))
    return part, functools.reduce(jnp.multiply, [size.astype(dtype) for size in sizes])


def norm(value: Lazy) -> jax.Array:
    """The Euclidean norm. Where summands cancel, it errs on the large side."""
    dtype, real = trees.wide_dtype(value.dtype), trees.real_dtype(value.dtype.type(0))
    if not value.shared and value.rank == 1 and value.terms[0].width("stack") == 1:
        factors = jax.tree.leaves(value.terms)
        if not any(map(is_index, factors)):
            left, right = (trees.overflow_free_leaf_norm(x).astype(real) for x in factors)
            return left * right

    parts, sizes = zip(*(_rescaled(*part) for part in _parts(value)), strict=True)
    unit = trees.as_divisor(trees.largest(jnp.stack([size.astype(dtype) for size in sizes])))
    weights = [size.astype(dtype) / unit.astype(dtype) for size in sizes]
    squared = jnp.zeros((), real)
    for i, first in enumerate(parts):
        for j in range(i, len(parts)):
            weight = trees.conj(weights[i]) * weights[j] * (1 if i == j else 2)
            products = _summands(trees.conj(first), parts[j], value.shape, dtype)
            summands = (weight * products.astype(dtype)).real
            # Shrinking the negative summands covers the rounding error of those that cancel.
            margin = 2 * _ROUNDING * jnp.finfo(real).eps
            squared += jnp.sum(jnp.where(summands < 0, summands * (1 - margin), summands))
    return unit * trees.safe_sqrt(jnp.where(squared < 0, 0, squared))


def apply_to_parts(value: Lazy, on_array: Any, on_term: Any, dtype: Any) -> jax.Array:
    """A linear map with a dense result, given for each kind of summand."""
    corrections = [(on_term(term), None) for term in low_rank.merge(value.terms)]
    bases = [Shared(on_array(part.array), part.coefficient) for part in value.shared]
    return lazy.total([*bases, *corrections], dtype).astype(dtype)
