"""Products of a gradient with a given matrix or with a gradient, which change one factor alone.

With `g = A.T @ B`, the projection `P.T @ g` is `(A @ P).T @ B`, and `g @ g.T` is
`A.T @ (B @ B.T @ A)`. They can pay even where the factors are larger than `g`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import trees
from optax_sam._factored import fusion, lazy, low_rank, norms, products
from optax_sam._factored import layout as layouts
from optax_sam._factored.layout import Digit, Unfactorable
from optax_sam._factored.lazy import Dense, Lazy
from optax_sam._factored.low_rank import LowRank, is_index
from optax_sam._factored.rules import entrywise
from optax_sam._factored.rules.shapes import arranged
from optax_sam._factored.rules.site import Site


def _project(term: LowRank, value: Lazy, given: jax.Array, how: products.Contraction) -> LowRank:
    own, other = (0, 1) if how.lazy_is_lhs else (1, 0)
    contracted, stacked = how.dimensions
    axes = layouts.by_axis(term.layout, value.shape)
    summed, paired = (layouts.flatten(axes[a] for a in pairs[own]) for pairs in how.dimensions)
    if {digit.side for digit in summed} == {"right"}:
        return _project(low_rank.swap_sides(term), value, given, how)
    digits = layouts.flatten(axes)
    stack, left = layouts.stored(digits, "stack"), layouts.stored(digits, "left")
    kept = [digit for digit in left if digit not in summed]
    if {digit.side for digit in summed} != {"left"} or not set(paired) <= set(stack):
        raise Unfactorable("")

    free = products.free_axes(given.ndim, contracted[other], stacked[other])
    added = Digit("left", math.prod(given.shape[axis] for axis in free), 0)
    height, width = term.width("left"), term.width("right")
    new_height = added.size * math.prod(digit.size for digit in kept)
    cost = term.rank * (height * added.size + new_height * width)
    if (
        value.too_large
        and not term.has_indices
        and cost > height * width * (term.rank + added.size)
    ):
        raise Unfactorable("")

    dtype = np.result_type(term.dtype, trees.wide_dtype(given.dtype))
    names, inner = [*paired, *summed, added], [digit for digit in left if digit in summed]
    given = given.transpose([*stacked[other], *contracted[other], *free]).astype(dtype)
    given = given.reshape([digit.size for digit in names])
    given = given.transpose([names.index(d) for d in (*stack, *inner, added) if d in names])
    sizes = [digit.size for digit in (*inner, added)]

    def multiply(factor: jax.Array, matrix: jax.Array = given) -> jax.Array:
        if is_index(factor) and not (kept or paired):
            return jnp.take(matrix.reshape(-1, added.size), factor[..., 0], 0, mode="clip")
        rows = term.replace(left=factor).factor("left", dtype)
        label = {digit: place for place, digit in enumerate((*left, added), 2)}.__getitem__
        return jnp.einsum(
            rows.reshape(*factor.shape[:2], *(digit.size for digit in left)),
            [0, 1, *map(label, left)],
            matrix,
            [0] * bool(paired) + [*map(label, (*inner, added))],
            [0, 1, *map(label, (*kept, added))],
            precision=how.precision,
        ).reshape(*factor.shape[:2], -1)

    operands = [term.left]
    if paired:
        given = given.reshape([d.size if d in paired else 1 for d in stack] + sizes)
        operands += [jnp.broadcast_to(given, [d.size for d in stack] + sizes).reshape(-1, *sizes)]
    placed = layouts.row_major([("left", digit.size) for digit in (*kept, added)])
    moved = dict(zip((*kept, added), placed, strict=True))
    rest = layouts.flatten(
        axes[a] for a in products.free_axes(len(value.shape), contracted[own], stacked[own])
    )
    order = [*paired, *rest, added] if how.lazy_is_lhs else [*paired, added, *rest]
    layout = layouts.coalesce(moved.get(digit, digit) for digit in order)
    factor = fusion.by_step(multiply, value.steps, *operands)
    return term.replace(left=factor, layout=layout)


def _entries(term: LowRank) -> jax.Array:
    return low_rank.stack_of_matrices(low_rank.balance_if_cheap(term), exact=True)


def _as_result(site: Site, value: Lazy) -> Lazy | Dense:
    """Returns the product as a new lazy value or, if refused, dense. Its operands stay factored."""
    try:
        site.require_start()
    except Unfactorable as refusal:
        stacks = [(fusion.by_step(_entries, value.steps, t), t.layout) for t in value.terms]
        summands = [(low_rank.arrange(*pair, site.shape), None) for pair in stacks]
        array = lazy.total([*value.shared, *summands], site.dtype).astype(site.dtype)
        return Dense(array, varies=True, why=str(refusal))
    origins = frozenset([site.origin])
    return lazy.weigh(value.replace(shape=site.shape, dtype=site.dtype, origins=origins))


def project(
    site: Site,
    value: Lazy,
    given: jax.Array,
    how: products.Contraction,
    as_written: Callable[[jax.Array], jax.Array],
) -> Lazy | Dense:
    """The product with a matrix that is the same for every example."""
    if not math.prod(site.shape):
        raise Unfactorable("it is empty")
    return _as_result(site, value.map(as_written, lambda term: _project(term, value, given, how)))


def _as_matrices(value: Lazy, stacked: Sequence[int], contracted: Sequence[int]) -> Lazy:
    """Reshapes `value` to `(stack, free, contracted)`. Its factors must split the same way."""
    groups = stacked, products.free_axes(len(value.shape), stacked, contracted), contracted
    shape = tuple(math.prod(value.shape[axis] for axis in axes) for axes in groups)
    value = arranged(value, [axis for axes in groups for axis in axes], shape)
    terms = tuple(map(low_rank.canonical, value.terms))
    if value.shared or any(term.layout != layouts.of_matrices(*shape) for term in terms):
        raise Unfactorable("")
    return value.replace(terms=terms)


@functools.partial(jax.jit, static_argnums=2)
def _times_transpose(first: Lazy, second: Lazy, precision: Any) -> tuple[Any, jax.Array]:
    """The terms of `first @ second.mT`, with the left factors of `first`, and a flag for doubt."""
    first, second = lazy.balance(first), lazy.balance(second)
    dtype = np.result_type(*(term.dtype for term in first.terms + second.terms))

    def rows_times(term: LowRank, other: LowRank) -> jax.Array:
        weights = norms.factor_gram(term, other, "right", dtype) * other.scales.astype(dtype).mT
        return jnp.matmul(weights, other.factor("left", dtype), precision=precision)

    def multiply(term: LowRank) -> LowRank:
        right = functools.reduce(jnp.add, [rows_times(term, other) for other in second.terms])
        layout = layouts.of_matrices(first.shape[0], first.shape[1], second.shape[1])
        return LowRank(term.left, right, term.scales, layout, precision)

    # The result is inaccurate only if summands cancel in both operands, so checking one is enough.
    return tuple(map(multiply, first.terms)), norms.estimate(second, is_balanced=True).is_doubtful


def multiply_gradients(
    site: Site, lhs: Lazy, rhs: Lazy, dimensions: products.Dimensions, precision: Any
) -> Lazy | Dense:
    """Multiplies two lazy arrays, contracting one whole factor of each, and perhaps the layers."""
    pairs = list(zip(*dimensions[0], strict=True))
    over_layers = [pair for pair in pairs if entrywise.are_stacked(lhs, pair[:1])]
    stacked = [*over_layers, *zip(*dimensions[1], strict=True)]
    summed = [pair for pair in pairs if pair not in over_layers]
    first, second = (
        _as_matrices(x, [pair[i] for pair in stacked], [pair[i] for pair in summed])
        for i, x in enumerate((lhs, rhs))
    )
    (_, height, length), width = first.shape, second.shape[1]
    # Rows that were looked up cost no products. `g @ g.T` and `g.T @ g` share some of their work.
    ranks = [sum(t.rank for t in x.terms if not t.has_indices) for x in (first, second)]
    cost = 3 * math.prod(ranks) * (length + width) // 2 + first.rank * height * width
    if cost > height * length * (width + ranks[0] // 2):
        raise Unfactorable("")
    terms, is_doubtful = _times_transpose(first.anonymous, second.anonymous, precision)
    if norms.can_cancel(first) and norms.can_cancel(second):
        site.doubt(is_doubtful)
    if (depth := math.prod(lhs.shape[axis] for axis, _ in over_layers)) > 1:
        terms = tuple(low_rank.sum_leading(low_rank.unstack(term, depth)) for term in terms)
    return _as_result(site, first.replace(terms=terms, steps=0))
