"""Sums, clipped sums and moments over the leading example axis of dense or lazy results."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import hardware, trees, varying
from optax_sam._base.leaves import nodes_of
from optax_sam._base.trees import PyTree
from optax_sam._factored import fusion, lazy, low_rank, norms
from optax_sam._factored.lazy import Lazy, Shared, is_lazy
from optax_sam._factored.low_rank import LowRank, is_index
from optax_sam._factored.products import HIGHEST

_LARGE = 2**22
# An example is done densely if the margin for rounding is more than this share of its norm.
_LARGEST_MARGIN = 1 / 8
# If a norm exceeds its limit by more than this factor, scaled factors could underflow.
_LARGEST_SHRINKAGE = 2.0**44
Moments = tuple[jax.Array, jax.Array]
# A variance is trusted while the squares that make it up are at most this many times as large.
_MOST_CANCELLATION = 256


def per_example(numbers: jax.Array, x: jax.Array) -> jax.Array:
    """One number for each example, shaped to broadcast against `x`."""
    return numbers.reshape(-1, *[1] * (x.ndim - 1))


def take(place: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """Picks one example. Unlike a slice, a gather does not copy a sharded batch to every device."""
    return lambda x: x.at[place[None]].get(mode="promise_in_bounds", wrap_negative_indices=False)[0]


def _with_coefficients(value: Any, count: int) -> Any:
    """The same value, in which every summand has an example axis."""
    if not is_lazy(value):
        return value
    ones = jnp.ones(count, value.dtype)
    shared = [p._replace(coefficient=ones) if p.coefficient is None else p for p in value.shared]
    return value.replace(shared=tuple(shared))


def _zeroed(x: jax.Array, keep: jax.Array | None) -> jax.Array:
    return x if keep is None else jnp.where(per_example(keep, x), x, jnp.zeros_like(x))


def drop_examples(tree: PyTree, keep: jax.Array) -> PyTree:
    """Zeroes the examples not kept, whatever they held."""
    tree = jax.tree.map(lambda value: _with_coefficients(value, len(keep)), tree, is_leaf=is_lazy)
    return lazy.map_examples(lambda x: _zeroed(x, keep), tree)


def balance_examples(value: Lazy, count: int, *, if_cheap: bool = False) -> Lazy:
    """`lazy.balance` for each of `count` examples."""
    axes = lazy.example_axes(value)
    balance = functools.partial(lazy.balance, if_cheap=if_cheap)
    return jax.vmap(balance, (axes,), axes, axis_size=count)(value)


def dense_sum(x: jax.Array, weights: jax.Array) -> jax.Array:
    x = trees.widen(x)
    weights = weights.astype(x.dtype)
    if len(x) == 1 or not hardware.is_cpu():  # `tensordot` would store `x` in float32 first.
        return jnp.sum(x * per_example(weights, x), 0)
    return jnp.tensordot(weights, x, 1, precision=HIGHEST)


def _lazy_sum(
    value: Lazy,
    weights: jax.Array,
    keep: jax.Array | None,
    *,
    exact: bool = False,
    is_finite: bool = False,
) -> jax.Array:
    """The weighted sum over the kept examples, as one matrix product for each term.

    `is_finite` promises that the factor opposite `scaled_side` is finite, so it needs no mask.
    """

    def joined(term: LowRank) -> LowRank:
        """Weights factors of shape `(stack, examples, rank, width)` and joins the middle axes."""
        if keep is not None:
            names = ["scales", *([low_rank.scaled_side(term)] if is_finite else ["left", "right"])]
            kept = keep[None, :, None, None]
            term = term.replace(**{name: jnp.where(kept, getattr(term, name), 0) for name in names})
        term = low_rank.scale(term, weights[None, :, None, None].astype(term.dtype))
        return jax.tree.map(lambda x: jax.lax.collapse(x, 1, 3), term)

    def entries(term: LowRank) -> jax.Array:
        return low_rank.stack_of_matrices(joined(term), exact=exact)

    def of_term(term: LowRank) -> jax.Array:
        term = jax.tree.map(lambda x: x.swapaxes(0, 1), term)
        if value.steps < 2:
            return low_rank.multiply_out(joined(term), value.shape, exact=exact)
        stack = fusion.by_step(entries, value.steps, term)
        return low_rank.arrange(stack, term.layout, value.shape)

    def of_shared(summand: Shared) -> tuple[jax.Array, jax.Array]:
        array = summand.array if keep is None else jnp.where(keep.any(), summand.array, 0)
        return array, dense_sum(_zeroed(summand.coefficient, keep), weights)  # type: ignore[arg-type]

    shared = map(of_shared, _with_coefficients(value, len(weights)).shared)
    return lazy.total([*shared, *((of_term(term), None) for term in value.terms)], value.dtype)


def weighted_sum(
    tree: PyTree, weights: jax.Array, keep: jax.Array | None, *, any_scale: bool = False
) -> PyTree:
    """The sum over examples. Those not in `keep` add nothing, even NaN. `keep=None` keeps all.

    `any_scale` is for examples that were multiplied by numbers far from 1, such as a norm's
    reciprocal, with which their factors could underflow.
    """

    def reduce(value: Any) -> jax.Array:
        if not is_lazy(value):
            return dense_sum(_zeroed(value, keep), weights)
        value = balance_examples(value, len(weights), if_cheap=True) if any_scale else value
        return _lazy_sum(value, weights, keep)

    return jax.tree.map(reduce, tree, is_leaf=is_lazy)


def _as_measured(value: Any, count: int) -> Any:
    """Does any balancing and widening once, so that the norm and the sum use the same factors."""

    def unrounded(term: LowRank) -> LowRank:
        """Widens the factors, unless bfloat16 is faster. Bfloat16 needs a margin for rounding."""
        if not (hardware.is_cpu() or term.precision in (HIGHEST, (HIGHEST, HIGHEST))):
            return term
        return jax.tree.map(lambda x: x if low_rank.is_index(x) else trees.widen(x), term)

    if not is_lazy(value):
        return value
    return balance_examples(value, count, if_cheap=True).map(lambda x: x, unrounded)


def _measure(leaves: list[Any]) -> norms.BoundedNorm:
    estimates = [norms.estimate(x, has_margin=True) for x in leaves if is_lazy(x)]
    return norms.combine(estimates, [x for x in leaves if not is_lazy(x)])


def _once_per_array(fn: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array, int], jax.Array]:
    """Returns `apply(x, steps)`: `fn(x)`, cached per array and run through `fusion.by_step`."""
    known: dict[int, jax.Array] = {}

    def apply(x: jax.Array, steps: int) -> jax.Array:
        if id(x) not in known:
            by_step = steps > 1
            known[id(x)] = (
                fusion.by_step(fn, steps, x.swapaxes(0, 1)).swapaxes(0, 1) if by_step else fn(x)
            )
        return known[id(x)]

    return apply


def _stored(leaves: list[Any]) -> list[Any]:
    """Puts barriers on the leaves, so that XLA cannot compute one twice with different rounding."""
    store = _once_per_array(jax.lax.optimization_barrier)

    def of_term(term: LowRank, value: Lazy) -> LowRank:
        names = ["left", "right"]
        if value.is_scaled or term.is_cheap_to_balance:  # Scales of 1 stay constants, for speed.
            names.append("scales")
        return term.replace(**{name: store(getattr(term, name), value.steps) for name in names})

    def of_leaf(x: Any) -> Any:
        if not is_lazy(x):
            return store(x, 0)
        terms = tuple(of_term(term, x) for term in x.terms)
        return x.replace(shared=jax.lax.optimization_barrier(x.shared), terms=terms)

    return list(map(of_leaf, leaves))


def _made_finite(leaves: list[Any]) -> list[Any]:
    """In leaves that a loop stacked, zeroes NaN and infinity in the factor that takes no scales.

    The loop can do that as it stores the factor, whereas a mask afterwards would take another pass.
    """
    finite = _once_per_array(lambda x: jnp.where(jnp.isfinite(x), x, 0))

    def of_term(term: LowRank, steps: int) -> LowRank:
        side = "right" if low_rank.scaled_side(term) == "left" else "left"
        return term.replace(**{side: finite(getattr(term, side), steps)})

    return [
        x.replace(terms=tuple(of_term(t, x.steps) for t in x.terms))
        if is_lazy(x) and x.steps > 1
        else x
        for x in leaves
    ]


def _clip_scales(norm: jax.Array, limit: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns `min(1, limit / norm)` as two multipliers, because their product might underflow."""
    clips = (norm > limit) & (norm < jnp.inf)
    size = jnp.where(clips, norm, 1)
    first = 1 / trees.as_divisor(trees.power_of_two(size))
    # A norm below the least normal number reads as 0, and must not pass a limit of 0.
    return first, jnp.where(clips | (limit == 0), limit, 1) / (size * first)


def _after(sums: list[jax.Array], value: Any) -> Any:
    """Makes `value` depend on the last large sum, so that their products can reuse one buffer.

    A CPU would hold all the products at once, and it ignores barriers when it orders its work.
    """
    large = [x for x in sums if x.size >= _LARGE]
    if not (large and is_lazy(value) and hardware.is_cpu()):
        return value
    never = large[-1][(0,) * large[-1].ndim].real > jnp.inf
    return lazy.map_examples(lambda x: jnp.where(never, jnp.zeros_like(x), x), value)


def can_doubt(tree: PyTree) -> bool:
    """Whether `clipped_sum` may leave one of these examples to be done densely."""
    return any(map(norms.can_cancel, nodes_of(Lazy, tree)))


def clipped_sum(
    tree: PyTree, limit: jax.Array, counted: jax.Array, onto: PyTree = None
) -> tuple[PyTree, jax.Array]:
    """The sum of the counted examples, each scaled down to a norm of at most its `limit`.

    No example moves the sum by more than the limit: the norm and the sum use the same factors, and
    the scale leaves a margin for rounding. An example whose norm is not finite adds nothing.

    Returns:
        The sum, plus `onto` if given, and a mask of the doubtful examples, which the sum omits.
    """
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_lazy)
    limit = limit.astype(trees.real_dtype([limit, *(jnp.zeros((), x.dtype) for x in leaves)]))
    count = len(counted)
    leaves = _stored([_as_measured(x, count) for x in leaves])

    found = jax.vmap(_measure, (lazy.example_axes(leaves),), axis_size=count)(leaves)
    norm, least, margin = (x.astype(limit.dtype) for x in found)
    is_sound = (least <= jnp.maximum(norm, limit)) & (norm < jnp.inf)
    is_sound &= (norm + margin <= limit) | (margin <= _LARGEST_MARGIN * norm)
    is_sound &= (least / _LARGEST_SHRINKAGE <= limit) | (limit == 0)
    doubtful = counted & ~is_sound & can_doubt(leaves)
    adds = counted & ~doubtful & (norm < jnp.inf)
    first, second = _clip_scales(norm + margin, limit)

    sums: list[jax.Array] = []
    starts = [None] * len(leaves) if onto is None else jax.tree.leaves(onto)
    for value, start in zip(_made_finite(leaves), starts, strict=True):
        if is_lazy(value):
            is_stacked = value.steps > 1
            value = _with_coefficients(_after(sums, value), count).replace(steps=0)
            axes = lazy.example_axes(value)
            value = jax.vmap(lambda x, c: lazy.scale(x, c, True), (axes, 0), axes)(value, first)
            total = _lazy_sum(
                value, jnp.where(adds, second, 0), adds, exact=True, is_finite=is_stacked
            )
        else:
            x = trees.widen(_zeroed(value, adds))
            total = dense_sum(x * per_example(first, x).astype(x.dtype), jnp.where(adds, second, 0))
        sums.append(total if start is None else start + total)
    return jax.tree.unflatten(structure, sums), doubtful


def moments_objection(value: Lazy) -> str:
    """Why the variance needs `value` dense, or "". A square stays factored only at rank 1."""
    fixed = all(summand.coefficient is None for summand in value.shared)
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
            x, y, share = map(take(place), (left, right, shares))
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

    # The moments do cancel if the factors differ in scale more than their products do, and squares
    # may overflow or underflow. In either case the examples are multiplied out one at a time.
    info, sizes = jnp.finfo(left.dtype), jnp.stack([trees.largest(left), trees.largest(right)])
    underflow = variance.size * info.tiny / info.eps * sizes.max() ** 2
    error = squares.sum() + jnp.where(sizes.min() > 0, underflow, 0)
    trusted = jnp.isfinite(error) & (error / _MOST_CANCELLATION <= variance.sum())
    return jax.lax.cond(trusted, lambda: found, lambda: _example_by_example(left, right, shares))


def _rank_one_moments(value: Lazy, shares: jax.Array) -> Moments:
    offsets = [(summand.array, None) for summand in value.shared]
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
