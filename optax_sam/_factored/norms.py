"""Norms and inner products of lazy arrays, which are as accurate as those of dense ones.

The squared norm of a sum is the sum of its summands' inner products. Where the summands cancel,
that squares their rounding error. So it is noticed, and the array is then multiplied out.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_sam._base import trees
from optax_sam._factored import lazy, low_rank, redo
from optax_sam._factored.layout import Side, Unfactorable
from optax_sam._factored.lazy import Lazy, Shared
from optax_sam._factored.low_rank import LowRank, is_index
from optax_sam._factored.products import HIGHEST

# An estimate is trusted while its summands' size is at most this times the norm. In float32, its
# relative error is then about 1e-5 at worst.
_MOST_CANCELLATION = 16
_SPLIT_UNALIKE = "its uses split it into rows and columns in different ways"


class FactoredNorm(NamedTuple):
    """A norm from factors, and what it would be if no summands cancelled."""

    norm: jax.Array
    magnitude: jax.Array

    @property
    def cancels(self) -> jax.Array:
        return self.magnitude / _MOST_CANCELLATION > self.norm


def exact_einsum(subscripts: str, x: jax.Array, y: jax.Array, dtype: Any) -> jax.Array:
    """A product without rounded inputs. Bfloat16 needs no widening for that."""
    if not (x.dtype == y.dtype == jnp.bfloat16 and dtype == jnp.float32):
        x, y = x.astype(dtype), y.astype(dtype)
    return jnp.einsum(subscripts, x, y, precision=HIGHEST, preferred_element_type=dtype)


def _take(arrays: jax.Array, indices: jax.Array, axis: int) -> jax.Array:
    """For each matrix of a stack, the rows or columns that its indices name."""
    return jax.vmap(lambda x, at: jnp.take(x, at, axis, mode="clip"))(arrays, indices[..., 0])


def factor_gram(first: LowRank, second: LowRank, side: Side, dtype: Any) -> jax.Array:
    """Products of every row of one factor with every row of another: `(stack, k1, k2)`."""
    x, y = (term.left if side == "left" else term.right for term in (first, second))
    if is_index(x) and is_index(y):
        return (x == y.mT).astype(dtype)
    if is_index(x):
        return factor_gram(second, first, side, dtype).mT
    return (
        _take(x, y, 1).astype(dtype) if is_index(y) else exact_einsum("skp,slp->skl", x, y, dtype)
    )


def _with_array(term: LowRank, array: jax.Array, dtype: Any) -> jax.Array:
    """Each token's product with a dense array: `(stack, rank, 1)`."""
    if is_index(term.right) or (
        not is_index(term.left) and term.width("left") < term.width("right")
    ):
        term = low_rank.swap_sides(term)
    array = low_rank.arranged_like(term, array)
    if is_index(term.left):
        rows = _take(array, term.left, 0).astype(dtype)
    else:
        rows = exact_einsum("skp,spq->skq", term.left, array, dtype)
    return jnp.sum(rows * term.right.astype(dtype), -1, keepdims=True) * term.scales.astype(dtype)


def _summands(first: Shared | LowRank, second: Shared | LowRank, dtype: Any) -> jax.Array:
    """Numbers whose sum is `sum(first * second)`."""
    if isinstance(second, Shared):
        if isinstance(first, LowRank):
            product = _with_array(first, second.array, dtype)
        else:
            product = jnp.sum(first.array.astype(dtype) * second.array.astype(dtype))
            product = lazy.total([(product, first.coefficient)], dtype)
        return lazy.total([(product, second.coefficient)], dtype)
    if isinstance(first, Shared):
        return _summands(second, first, dtype)
    if first.layout != second.layout:
        first, second = low_rank.canonical(first), low_rank.canonical(second)
    if first.layout != second.layout:
        raise Unfactorable(_SPLIT_UNALIKE)
    left, right = (factor_gram(first, second, side, dtype) for side in ("left", "right"))
    return left * first.scales.astype(dtype) * right * second.scales.astype(dtype).mT


def _parts(value: Lazy) -> list[Shared | LowRank]:
    if reason := needs_dense(value):
        raise Unfactorable(reason)
    return [*value.shared, *value.terms]


def can_cancel(value: Lazy) -> bool:
    return len(value.shared) + value.rank > 1


def inner(first: Lazy, second: Lazy) -> jax.Array:
    """`sum(first * second)` for balanced values. It is accurate unless both of them cancel."""
    dtype = trees.wide_dtype(first.dtype)
    sums = [jnp.sum(_summands(x, y, dtype)) for x in _parts(first) for y in _parts(second)]
    return functools.reduce(jnp.add, sums)


def _in_units(value: Lazy) -> tuple[Lazy, jax.Array]:
    """A balanced value over its largest scale, and that scale."""
    sizes: list[Any] = [part.coefficient for part in value.shared]
    sizes += [term.scales for term in value.terms]
    real = trees.real_dtype(sizes)
    largest = functools.reduce(jnp.maximum, [trees.largest(size).astype(real) for size in sizes])
    unit = trees.as_divisor(trees.power_of_two(largest))
    return lazy.scale(value, 1 / unit, varies=True), unit


def _squared(value: Lazy) -> tuple[jax.Array, jax.Array]:
    """The squared norm, and the sum of its summands' magnitudes."""
    dtype, parts = trees.wide_dtype(value.dtype), _parts(value)
    blocks = [
        _summands(trees.conj(first), parts[j], dtype).real * (1 if i == j else 2)
        for i, first in enumerate(parts)
        for j in range(i, len(parts))
    ]
    magnitude = sum(jnp.sum(jnp.abs(block)) for block in blocks)
    return sum(jnp.sum(block) for block in blocks), jax.lax.stop_gradient(magnitude)  # type: ignore[return-value]


def _root(squared: jax.Array, unit: jax.Array) -> jax.Array:
    return unit * trees.safe_sqrt(jnp.where(squared < 0, 0, squared))


def estimate(value: Lazy) -> FactoredNorm:
    """The norm of a balanced value. It is not finite if the value is not."""
    value, unit = _in_units(value)
    squared, magnitude = _squared(value)
    return FactoredNorm(
        _root(squared + jnp.finfo(magnitude.dtype).eps * magnitude, unit), _root(magnitude, unit)
    )


@jax.jit
def _cancels(value: Lazy) -> jax.Array:
    return estimate(lazy.balance(value)).cancels


def note_cancellation(value: Lazy) -> Lazy:
    """The same value, whose terms tell whether it cancels. It costs nothing unless one is asked."""
    if not can_cancel(value) or needs_dense(value):
        return value
    cancels = _cancels(value.anonymous)
    terms = [t.replace(cancels=jnp.broadcast_to(cancels, t.scales.shape)) for t in value.terms]
    return value.replace(terms=tuple(terms))


def combine(estimates: Sequence[FactoredNorm]) -> FactoredNorm:
    """The estimate for a tree, from those of its leaves."""
    dtype = trees.real_dtype(estimates)
    return FactoredNorm(
        *(trees.rescaled_norm(jnp.array(x, dtype)) for x in zip(*estimates, strict=True))
    )


def _dense_norm(value: Lazy) -> jax.Array:
    return trees.rescaled_norm(lazy.wide_array(value, exact=True))


@jax.jit
def _norm(value: Lazy) -> jax.Array:
    value = lazy.balance(value)
    if not can_cancel(value):
        value, unit = _in_units(value)
        return _root(_squared(value)[0], unit)
    found = estimate(value)
    dense = redo.if_cancels(_dense_norm, found.cancels, found.norm, value)
    # Either way, the norm errs on the large side by a few times its rounding error.
    margin = 2 * jnp.finfo(dense.dtype).eps / math.sqrt(math.prod(value.shape)) * found.magnitude
    return _with_derivative(value, dense + jnp.where(found.cancels, jnp.minimum(margin, dense), 0))


@jax.custom_jvp
def _with_derivative(value: Lazy, norm: jax.Array) -> jax.Array:
    return norm


@_with_derivative.defjvp
def _norm_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    value, norm = primals[0], _with_derivative(*primals)
    direction = lazy.scale(trees.conj(value), trees.divide(jnp.ones_like(norm), norm), varies=True)
    _, tangent = jax.jvp(lambda x: inner(direction, x).real, (value,), tangents[:1])
    return norm, tangent


def norm(value: Lazy) -> jax.Array:
    """The Euclidean norm, without overflow."""
    return _norm(lazy.require_small(value).anonymous)


def _dense_inner(first: Lazy, second: Lazy) -> jax.Array:
    return jnp.sum(lazy.wide_array(first, exact=True) * lazy.wide_array(second, exact=True))


@jax.jit
def _sum_of_product(first: Lazy, second: Lazy) -> jax.Array:
    first, second = lazy.balance(first), lazy.balance(second)
    found = inner(first, second)
    if not (can_cancel(first) and can_cancel(second)):
        return found
    dense = redo.if_cancels(_dense_inner, estimate(first).cancels, found, first, second)
    return redo.with_derivative_of(found, dense)


def sum_of_product(first: Lazy, second: Lazy) -> jax.Array:
    """`sum(first * second)`, without conjugation, in wide precision."""
    return _sum_of_product(first.anonymous, second.anonymous)


def needs_dense(value: Lazy) -> str:
    """Why the norm cannot be taken from the factors, or "" if it can."""
    if len(value.shared) > 1 and not value.terms:  # A residual, such as t * w - target.
        return "it is a difference of scaled arrays"
    if len({low_rank.canonical_layout(term) for term in value.terms}) > 1:
        return _SPLIT_UNALIKE
    return ""
