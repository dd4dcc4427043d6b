"""Matrix products that make a lazy array, and those that use one."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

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

Dimensions = tuple[tuple[Sequence[int], Sequence[int]], tuple[Sequence[int], Sequence[int]]]


def free_axes(ndim: int, *taken: Sequence[int]) -> list[int]:
    return [axis for axis in range(ndim) if not any(axis in group for group in taken)]


def excess(lhs: Sequence[int], rhs: Sequence[int], dimensions: Dimensions) -> str:
    """Why operands of these shapes are too large to keep as their product's factors, or ""."""
    contracted, stacked = dimensions
    if not math.prod(lhs) * math.prod(rhs):
        raise Unfactorable("it is empty")
    count, rank = (math.prod(lhs[axis] for axis in axes) for axes in (stacked[0], contracted[0]))
    height, width = (math.prod(shape) // (count * rank) for shape in (lhs, rhs))
    return lazy.excess(rank, rank * (height + width), height * width)


def defer(
    lhs: jax.Array,
    rhs: jax.Array,
    dimensions: Dimensions,
    precision: Any,
    origin: Hashable,
    known: dict[Hashable, Any],
) -> Lazy:
    """Returns `dot_general(lhs, rhs)` as factors. `known` caches them, so products share a copy."""
    contracted, stacked = dimensions
    free = [free_axes(x.ndim, contracted[i], stacked[i]) for i, x in enumerate((lhs, rhs))]
    shape = (*(lhs.shape[a] for a in (*stacked[0], *free[0])), *(rhs.shape[a] for a in free[1]))
    count, rank, height = (
        math.prod(lhs.shape[a] for a in axes) for axes in (stacked[0], contracted[0], free[0])
    )
    width = math.prod(rhs.shape[a] for a in free[1])

    def as_factor(x: jax.Array, side: int) -> jax.Array:
        order = *stacked[side], *contracted[side], *free[side]
        factor = x.transpose(order).reshape(count, rank, -1)
        # `x` is kept too, so that no other array takes its id.
        return known.setdefault((id(x), order, count, rank), (x, factor))[1]

    left, right = as_factor(lhs, 0), as_factor(rhs, 1)
    term = low_rank.of_factors(left, right, layouts.of_matrices(count, height, width), precision)
    return lazy.weigh(Lazy((), (term,), shape, lhs.dtype, frozenset([origin])))


class Contraction(NamedTuple):
    """The static arguments of a `dot_general` of a lazy array and a dense one."""

    dimensions: Dimensions
    lazy_is_lhs: bool
    precision: Any

    def __call__(self, value: Lazy, other: jax.Array) -> jax.Array:
        """The product, with `value` multiplied out."""
        dtype = np.result_type(trees.wide_dtype(value.dtype), trees.wide_dtype(other.dtype))
        operands = [x.astype(dtype) for x in (lazy.wide_array(value), other)]
        lhs, rhs = operands if self.lazy_is_lhs else operands[::-1]
        return jax.lax.dot_general(lhs, rhs, self.dimensions, self.precision)


def _contract(
    term: LowRank, shape: Sequence[int], other: jax.Array, how: Contraction, dtype: Any
) -> jax.Array:
    """`dot_general` of a term and an array, a factor at a time, for a result of type `dtype`."""
    dimensions, term_is_lhs, precision = how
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
    own_free = free_axes(len(shape), contracted[own], stacked[own])
    other_free = free_axes(other.ndim, contracted[others], stacked[others])
    free = [[labels[a] for a in own_free], [other_labels[a] for a in other_free]]
    result = [labels[a] for a in stacked[own]] + free[own] + free[others]

    result_names = [name for axis in result for name in axis]
    other_names = [name for axis in other_labels for name in axis]
    tokens = [*map(digits.index, layouts.stored(digits, "stack")), rank_label]
    sides: tuple[Side, ...] = ("left", "right")
    names = {side: [*tokens, *map(digits.index, layouts.stored(digits, side))] for side in sides}

    def between(first: Side, second: Side) -> list[int]:
        """The labels of the axes that remain once `other` is multiplied by the first factor."""
        needed = names[second] + result_names
        return [name for name in dict.fromkeys(other_names + names[first]) if name in needed]

    def cost(order: tuple[Side, ...]) -> int:
        steps = other_names + names[order[0]], between(*order) + names[order[1]]
        return sum(math.prod(sizes[name] for name in set(step)) for step in steps)

    wide = np.result_type(term.dtype, trees.wide_dtype(other.dtype))
    narrow = other.dtype if other.dtype == term.operand_dtype else wide

    def multiply(
        x: jax.Array, x_names: list[int], side: Side, out: list[int], kind: Any
    ) -> jax.Array:
        x = x.astype(narrow).reshape([sizes[name] for name in x_names])
        y = term.factor(side, narrow).reshape([sizes[name] for name in names[side]])
        options = {"precision": precision, "preferred_element_type": kind}
        return jnp.einsum(x, x_names, y, names[side], out, **options)

    first, second = min(sides, sides[::-1], key=cost)
    middle = between(first, second)
    scales = term.scales.astype(wide).reshape([sizes[name] for name in tokens])
    scales = scales.transpose([tokens.index(name) for name in middle if name in tokens])
    scales = scales.reshape([sizes[name] if name in tokens else 1 for name in middle])
    out = multiply(other, other_names, first, middle, wide) * scales
    out = multiply(out, middle, second, result_names, narrow if narrow == dtype else wide)
    return out.reshape([math.prod(sizes[name] for name in axis) for axis in result])


@functools.partial(jax.jit, static_argnums=(2, 3))
def _correction(value: Lazy, other: jax.Array, how: Contraction, dtype: Any) -> jax.Array:
    """The product of `other` with the summands that differ between examples."""
    terms = map(low_rank.balance_if_cheap, low_rank.merge(value.terms))
    summands = [(how(lazy.of_shared(p.array), other), p.coefficient) for p in value.shared]
    summands += [(_contract(term, value.shape, other, how, dtype), None) for term in terms]
    if len(summands) == 1 and not value.shared:
        return summands[0][0].astype(dtype)
    return lazy.total(summands, dtype).astype(dtype)


def contract(
    value: Lazy,
    other: jax.Array,
    how: Contraction,
    dtype: Any,
    as_written: Callable[[jax.Array], jax.Array],
    arrange: Callable[[jax.Array], jax.Array] = lambda x: x,
) -> jax.Array:
    """The product of `value` and `other`, of type `dtype`.

    `as_written` is the program's own operation, and is applied to the unscaled shared arrays. The
    other summands use `dot_general`, and `arrange` gives their result the same order of axes.
    """
    lazy.require_small(value)
    results = [as_written(summand.array) for summand in value.shared if summand.coefficient is None]
    scaled = tuple(summand for summand in value.shared if summand.coefficient is not None)
    if scaled or value.terms:
        results.append(
            arrange(_correction(value.anonymous.replace(shared=scaled), other, how, dtype))
        )
    return functools.reduce(jnp.add, results)


def take_rows(term: LowRank, shape: Sequence[int], rows: jax.Array) -> jax.Array:
    """Entries `rows` of the first axis, and zeros where a row is out of range."""
    term = low_rank.balance_if_cheap(low_rank.canonical(term))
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
    chosen = chosen * term.scales[0].astype(term.dtype)
    out = jnp.einsum("kn,kq->nq", chosen, term.factor("right")[0], precision=HIGHEST)
    return out.reshape(len(rows), *shape[1:])


def apply_to_summands(value: Lazy, on_array: Any, on_term: Any, dtype: Any) -> jax.Array:
    """Sums `on_array` of each shared array and `on_term` of each term: a linear map of `value`."""
    lazy.require_small(value)
    corrections = [(on_term(term), None) for term in low_rank.merge(value.terms)]
    bases = [Shared(on_array(summand.array), summand.coefficient) for summand in value.shared]
    return lazy.total([*bases, *corrections], dtype).astype(dtype)
