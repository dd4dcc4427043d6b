"""A product with a given matrix along one side, as in `P.T @ g @ Q`, changes one factor alone."""

import contextlib
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import trees
from optax_sam._factored import layout as layouts
from optax_sam._factored import lazy, low_rank, products
from optax_sam._factored.layout import Digit, Unfactorable
from optax_sam._factored.lazy import Dense, Lazy
from optax_sam._factored.low_rank import LowRank, is_index
from optax_sam._factored.rules.site import Site


def _project(
    term: LowRank, shape: Sequence[int], given: jax.Array, how: products.Contraction
) -> LowRank:
    own, other = (0, 1) if how.lazy_is_lhs else (1, 0)
    contracted, stacked = how.dimensions
    axes = layouts.by_axis(term.layout, shape)
    summed, paired = (layouts.flatten(axes[a] for a in pairs[own]) for pairs in how.dimensions)
    if {digit.side for digit in summed} == {"right"}:
        return _project(low_rank.swap_sides(term), shape, given, how)
    digits = layouts.flatten(axes)
    stack, left = layouts.stored(digits, "stack"), layouts.stored(digits, "left")
    kept = [digit for digit in left if digit not in summed]
    if {digit.side for digit in summed} != {"left"} or not set(paired) <= set(stack):
        raise Unfactorable("")

    free = products.free_axes(given.ndim, contracted[other], stacked[other])
    added = Digit("left", math.prod(given.shape[axis] for axis in free), 0)
    rank = Digit("stack", term.rank, 0)
    names = [*stack, *left, added, rank]
    dtype = np.result_type(term.dtype, trees.wide_dtype(given.dtype))
    given = given.transpose([*stacked[other], *contracted[other], *free]).astype(dtype)
    given = given.reshape([digit.size for digit in (*paired, *summed, added)])
    if is_index(term.left) and not (kept or paired):
        given = given.transpose([[*summed, added].index(digit) for digit in (*left, added)])
        factor = jnp.take(given.reshape(-1, added.size), term.left[..., 0], 0, mode="clip")
    else:
        factor = jnp.einsum(
            term.factor("left", dtype).reshape([digit.size for digit in (*stack, rank, *left)]),
            list(map(names.index, (*stack, rank, *left))),
            given,
            list(map(names.index, (*paired, *summed, added))),
            list(map(names.index, (*stack, rank, *kept, added))),
            precision=how.precision,
        ).reshape(*term.left.shape[:2], -1)

    placed = layouts.row_major([("left", digit.size) for digit in (*kept, added)])
    moved = dict(zip((*kept, added), placed, strict=True))
    rest = layouts.flatten(
        axes[a] for a in products.free_axes(len(shape), contracted[own], stacked[own])
    )
    order = [*paired, *rest, added] if how.lazy_is_lhs else [*paired, added, *rest]
    layout = layouts.coalesce(moved.get(digit, digit) for digit in order)
    return term.replace(left=factor, layout=layout, cancels=None)


def project(
    site: Site,
    value: Lazy,
    given: jax.Array,
    how: products.Contraction,
    as_written: Callable[[jax.Array], jax.Array],
) -> Lazy | Dense:
    """The product, lazy if that pays. If it ends up dense, `value` can still stay factored."""
    if not math.prod(site.shape):
        raise Unfactorable("it is empty")
    result = value.map(
        as_written,
        lambda term: _project(term, value.shape, given, how),
        shape=site.shape,
        dtype=site.dtype,
        origins=frozenset([site.origin]),
    )
    with contextlib.suppress(Unfactorable):
        site.require_start()
        return lazy.worthwhile(result)
    return Dense(lazy.to_array(result), varies=True)
