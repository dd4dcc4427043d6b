"""Norms and inner products of lazy arrays, and whether they can be trusted.

The squared norm of a sum is the sum of its summands' inner products. Where the summands cancel,
that squares their rounding error, and products of factors can leave the range of floats where the
array's own entries would not. Both show in the result, and that example is then done again densely.
"""

import collections
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_sam._base import hardware, trees
from optax_sam._factored import fusion, lazy, low_rank
from optax_sam._factored.layout import Side, Unfactorable
from optax_sam._factored.lazy import Lazy, Shared, is_lazy
from optax_sam._factored.low_rank import LowRank, is_index
from optax_sam._factored.products import HIGHEST

# A squared norm is trusted while the sum of its summands' magnitudes is at most this many times as
# large. In float32, its relative error is then about 1e-5 at worst.
_MOST_CANCELLATION = 2**8
# The limit for 16-bit factors allows an error of 1e-3, less than the rounding of a dense gradient.
_MOST_CANCELLATION_OF_16_BITS = 2**13
_BFLOAT16_ROUNDING = 2**-8
_SPLIT_UNALIKE = "its uses split it into rows and columns in different ways"
_LARGE = 2**14


class BoundedNorm(NamedTuple):
    """A norm computed from factors, with its error bounds. `norm` errs on the large side."""

    norm: jax.Array
    least: jax.Array  # The least norm that rounding and underflow would leave accurate.
    margin: jax.Array  # The most that the array moves if `multiply_out` rounds a scaled factor.

    @property
    def is_doubtful(self) -> jax.Array:
        return ~((self.least <= self.norm) & (self.norm < jnp.inf))


def exact_einsum(subscripts: str, x: jax.Array, y: jax.Array, dtype: Any) -> jax.Array:
    """An `einsum` that does not round its inputs. Two bfloat16 inputs need no widening."""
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
    """Each token's inner product with a dense array: `(stack, rank, 1)`."""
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


def _addends(first: Shared | LowRank, second: Shared | LowRank, dtype: Any) -> jax.Array:
    """Numbers whose sum is `sum(first * second)`."""
    if isinstance(second, Shared):
        if isinstance(first, LowRank):
            product = _with_array(first, second.array, dtype)
        else:
            product = jnp.sum(first.array.astype(dtype) * second.array.astype(dtype))
            product = lazy.total([(product, first.coefficient)], dtype)
        return lazy.total([(product, second.coefficient)], dtype)
    if isinstance(first, Shared):
        return _addends(second, first, dtype)
    if first.layout != second.layout:
        first, second = low_rank.canonical(first), low_rank.canonical(second)
    if first.layout != second.layout:
        raise Unfactorable(_SPLIT_UNALIKE)
    left, right = (factor_gram(first, second, side, dtype) for side in ("left", "right"))
    return left * first.scales.astype(dtype) * right * second.scales.astype(dtype).mT


def _summands(value: Lazy) -> list[Shared | LowRank]:
    if reason := needs_dense(value):
        raise Unfactorable(reason)
    return [*value.shared, *value.terms]


def can_cancel(value: Lazy) -> bool:
    return len(value.shared) + value.rank > 1


def inner(first: Lazy, second: Lazy) -> jax.Array:
    """`sum(first * second)` for balanced values. Inaccurate only if summands cancel in both."""
    dtype = trees.wide_dtype(first.dtype)
    sums = [jnp.sum(_addends(x, y, dtype)) for x in _summands(first) for y in _summands(second)]
    return functools.reduce(jnp.add, sums)


def _in_units(value: Lazy) -> tuple[Lazy, jax.Array]:
    """Returns `(value / unit, unit)`, where `unit` is the largest scale as a power of two."""
    sizes: list[Any] = [summand.coefficient for summand in value.shared]
    sizes += [term.scales for term in value.terms]
    real = trees.real_dtype(sizes)
    largest = functools.reduce(jnp.maximum, [trees.largest(size).astype(real) for size in sizes])
    unit = trees.as_divisor(trees.power_of_two(largest))
    return lazy.scale(value, 1 / unit, varies=True), unit


def _with_itself(term: LowRank, lost: float, finds_zeros: bool, has_margin: bool) -> jax.Array:
    """For each matrix of a stack: its squared norm, its summands' magnitudes, and its margin².

    The last is there only if `has_margin`. `lost` is the magnitude to count for an underflow.
    """
    dtype, sides = term.dtype, ("left", "right")
    grams = {side: factor_gram(trees.conj(term), term, side, dtype) for side in sides}  # type: ignore[arg-type]
    scales = term.scales.astype(dtype)
    weights = jnp.conj(scales) * scales.mT
    summands = [(grams["left"] * weights * grams["right"]).real]

    sizes = {side: jnp.abs(jax.lax.stop_gradient(gram)) for side, gram in grams.items()}
    weights = jnp.abs(jax.lax.stop_gradient(weights))
    floor = jnp.asarray(lost, weights.dtype)
    if finds_zeros and lost:
        floating = [x for x in (term.left, term.right) if not is_index(x)]
        has_entries = [jnp.any(x != 0, (1, 2), keepdims=True) for x in floating]
        floor = jnp.where(functools.reduce(jnp.logical_and, has_entries), floor, 0)
    left, right = (sizes[side] + floor * getattr(term, side).shape[-1] for side in sides)
    summands.append(left * weights * right + floor)

    if has_margin:
        # Rounding moves row k of A by at most u |A_k|, and so A.T @ B by the root of at most
        # u² sum(|A_k| |A_l| |B_k . B_l|).
        scaled = low_rank.scaled_side(term)
        (other,) = set(sides) - {scaled}
        lengths = jnp.sqrt(jnp.diagonal(sizes[scaled], axis1=1, axis2=2))[..., None]
        summands.append(lengths * lengths.mT * weights * sizes[other])
    if hardware.is_cpu():
        return jnp.stack([x.sum((1, 2)) for x in summands], axis=1)
    return jnp.stack(summands, axis=1).sum((2, 3))  # One kernel.


def _root(squared: jax.Array) -> jax.Array:
    return trees.safe_sqrt(jnp.where(squared < 0, 0, squared))


def estimate(
    value: Lazy, *, is_balanced: bool = False, finds_zeros: bool = False, has_margin: bool = False
) -> BoundedNorm:
    """Computes the norm of a lazy value from its factors.

    Args:
        value: The value, after `lazy.balance`, for which `if_cheap=True` is enough.
        is_balanced: Whether all its terms are balanced, so that no product underflows.
        finds_zeros: Whether to spend a pass over each factor on telling a zero from an underflow.
            Without it, an array of zeros is doubtful.
        has_margin: Whether to compute the margin, which is otherwise 0.
    """
    unit: Any = 1
    if value.shared or not all(low_rank.is_ones(term.scales) for term in value.terms):
        value, unit = _in_units(value)
    dtype, summands = trees.wide_dtype(value.dtype), _summands(value)
    factors = [x for term in value.terms for x in (term.left, term.right)]
    is_coarse = any(x.dtype.itemsize == 2 for x in factors)
    tolerance = _MOST_CANCELLATION_OF_16_BITS if is_coarse else _MOST_CANCELLATION
    # A product that underflows is wrong by up to `tiny`. Adding this much to the magnitude for each
    # product makes the norm doubtful whenever such errors could matter.
    underflow = 2**17 * tolerance * float(jnp.finfo(dtype).tiny)

    squared = magnitude = margin = jnp.zeros((), jnp.finfo(dtype).dtype)
    for i, summand in enumerate(summands):
        blocks = [
            2 * _addends(trees.conj(summand), other, dtype).real for other in summands[i + 1 :]
        ]
        if isinstance(summand, Shared):
            blocks.append(_addends(trees.conj(summand), summand, dtype).real)
        else:
            rounds = (
                has_margin and summand.operand_dtype == jnp.bfloat16 and not summand.has_indices
            )
            lost = 0 if is_balanced or summand.is_cheap_to_balance else underflow
            options = {"lost": lost, "finds_zeros": finds_zeros, "has_margin": rounds}
            of_layer = functools.partial(_with_itself, **options)  # type: ignore[arg-type]
            sums = fusion.by_step(of_layer, value.steps, summand).sum(0).astype(squared.dtype)
            squared, magnitude = squared + sums[0], magnitude + sums[1]
            margin += _BFLOAT16_ROUNDING * jnp.sqrt(sums[2]) if rounds else 0
        squared += sum(jnp.sum(block) for block in blocks)
        magnitude += sum(jnp.sum(jnp.abs(block)) for block in blocks)
    magnitude, margin = jax.lax.stop_gradient((magnitude, margin))
    squared += jnp.finfo(dtype).eps * magnitude if can_cancel(value) else 0
    return BoundedNorm(unit * _root(squared), unit * _root(magnitude / tolerance), unit * margin)


def combine(estimates: Sequence[BoundedNorm], dense: Sequence[jax.Array] = ()) -> BoundedNorm:
    """The estimate for a tree, from those of its lazy leaves and from its dense leaves."""
    dtype = trees.real_dtype((estimates, dense))
    norms, least, margins = ([x[i] for x in estimates] for i in range(3))
    norms += _of_dense(list(dense))
    return BoundedNorm(*(trees.rescaled_norm(jnp.array(x, dtype)) for x in (norms, least, margins)))


def of_tree(leaves: Sequence[Any]) -> BoundedNorm:
    """The Euclidean norm over lazy and dense leaves, without overflow."""
    lazies = filter(is_lazy, leaves)
    # A single leaf is often zero, as one half of a new LoRA pair is. A whole gradient seldom is, so
    # for several leaves an accelerator skips the passes that tell a zero from an underflow.
    finds_zeros = len(leaves) == 1 or hardware.is_cpu()
    estimates = [estimate(lazy.balance(x, if_cheap=True), finds_zeros=finds_zeros) for x in lazies]
    return combine(estimates, [x for x in leaves if not is_lazy(x)])


@jax.jit
def _sum_of_product(first: Lazy, second: Lazy) -> tuple[jax.Array, jax.Array]:
    first, second = lazy.balance(first), lazy.balance(second)
    # The result is inaccurate only if summands cancel in both operands, so checking one is enough.
    return inner(first, second), estimate(first, is_balanced=True).is_doubtful


def sum_of_product(first: Lazy, second: Lazy | None = None) -> tuple[jax.Array, jax.Array]:
    """Returns `(sum(first * second), is_doubtful)`. Without `second`, squares a real `first`."""
    if second is not None:
        return _sum_of_product(first.anonymous, second.anonymous)
    found = estimate(lazy.balance(first, if_cheap=True), finds_zeros=True)
    return found.norm**2, found.is_doubtful


def needs_dense(value: Lazy) -> str:
    """Why the norm cannot be taken from the factors, or "" if it can."""
    if len(value.shared) > 1 and not value.terms:  # A residual, such as t * w - target.
        return "it is a difference of scaled arrays"
    if len({low_rank.canonical_layout(term) for term in value.terms}) > 1:
        return _SPLIT_UNALIKE
    return ""


@jax.custom_jvp
def _in_one_pass(x: jax.Array) -> jax.Array:
    """The norm of `x`, from sums of squares at three scales, which an accelerator does in one pass.

    Blue, A portable Fortran program to find the Euclidean norm of a vector, 1978.
    """
    info = jnp.finfo(trees.real_dtype(x))
    far = info.dtype.type(2.0 ** (3 * info.maxexp // 4))
    # If the scales were constants, XLA would move them out of the squares.
    up, down = jax.lax.optimization_barrier((far, 1 / far))
    small, usual, large = (jnp.sum(trees.abs_squared(trees.scale(c, x))) for c in (up, 1, down))
    of_extreme = jnp.where(usual < 1, jnp.sqrt(small) * down, jnp.sqrt(large) * up)
    is_usual = (usual > x.size * info.tiny / info.eps) & (usual < jnp.inf)
    return jnp.where(is_usual, jnp.sqrt(usual), of_extreme)


_in_one_pass.defjvp(lambda primals, tangents: jax.jvp(trees.rescaled_norm, primals, tangents))


def _of_dense(arrays: list[jax.Array]) -> list[jax.Array]:
    """The arrays' norms, in any order. Small arrays of one type are stacked, to share kernels."""
    of_large = trees.overflow_free_leaf_norm if hardware.is_cpu() else _in_one_pass
    norms, small = [], collections.defaultdict(list)
    for x in arrays:
        if x.size >= _LARGE:
            norms.append(of_large(x))
        else:
            small[x.dtype, x.shape].append(x)
    for alike in small.values():
        norms += list(jax.vmap(trees.rescaled_norm)(jnp.stack(alike)))
    return norms
