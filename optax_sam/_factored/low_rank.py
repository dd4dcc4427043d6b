"""One product of two thin factors, and the operations that keep it one."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import trees
from optax_sam._factored import layout as layouts
from optax_sam._factored.layout import Digit, Layout, Side, Unfactorable

# Up to this rank, a pass over the factors costs little beside one over the weights.
_LOW_RANK = 8
_OTHER_SIDE: dict[Side, Side] = {"stack": "stack", "left": "right", "right": "left"}


def scale_of_zero(dtype: Any) -> float:
    """The scale that balancing gives to a row or an array that is exactly zero.

    It is so small that it neither overflows in a product nor dominates another scale, but unlike 0
    it lets a derivative through.
    """
    return math.sqrt(np.finfo(dtype).tiny) / 2


def is_index(factor: jax.Array) -> bool:
    return bool(jnp.issubdtype(factor.dtype, jnp.integer))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LowRank:
    """The entries `sum_k scales[s, k] * left[s, k, p] * right[s, k, q]`, in `layout`'s order.

    Each `k` is a token. One of the factors may be indices of shape `(stack, rank, 1)`, all in
    range. They stand for one-hot rows, as in an embedding's gradient.
    """

    left: jax.Array
    right: jax.Array
    scales: jax.Array  # `(stack, rank, 1)`, in float32 at least.
    layout: Layout = dataclasses.field(metadata={"static": True})
    precision: Any = dataclasses.field(default=None, metadata={"static": True})

    @property
    def rank(self) -> int:
        return self.left.shape[-2]

    @property
    def dtype(self) -> np.dtype:
        """The precision in which to add the tokens up."""
        floating = [x for x in (self.left, self.right, self.scales) if not is_index(x)]
        return np.result_type(*(trees.wide_dtype(x.dtype) for x in floating))

    @property
    def operand_dtype(self) -> np.dtype:
        """The dtype in which to multiply the factors. Unlike bfloat16, float16 is widened."""
        narrow = all(is_index(x) or x.dtype == jnp.bfloat16 for x in (self.left, self.right))
        return np.dtype(jnp.bfloat16) if narrow and self.dtype == np.float32 else self.dtype

    @property
    def is_cheap_to_balance(self) -> bool:
        return self.rank <= _LOW_RANK

    @property
    def has_indices(self) -> bool:
        return is_index(self.left) or is_index(self.right)

    def width(self, side: Side) -> int:
        return math.prod(digit.size for digit in self.layout if digit.side == side)

    def factor(self, side: Side, dtype: Any = None) -> jax.Array:
        """One factor as floating numbers, with indices written out as one-hot rows."""
        x = self.left if side == "left" else self.right
        if is_index(x):
            x = x == jax.lax.broadcasted_iota(x.dtype, (1, 1, self.width(side)), 2)
        return x.astype(self.dtype if dtype is None else dtype)

    def replace(self, **changes: Any) -> "LowRank":
        return dataclasses.replace(self, **changes)


def of_factors(left: jax.Array, right: jax.Array, layout: Layout, precision: Any = None) -> LowRank:
    ones: Any = np.ones((*left.shape[:2], 1), trees.real_dtype((left, right)))
    return LowRank(left, right, ones, layout, precision)


def is_ones(x: Any) -> bool:
    """Whether `x` is the constant scales of 1 from `of_factors`, which a loop need not store."""
    return isinstance(x, np.ndarray) and bool((x == 1).all())


def of_rows(indices: jax.Array, rows: jax.Array, kept: jax.Array, layout: Layout) -> LowRank:
    """A term that has `rows` at `indices`. A row that is not `kept` is zero, even if NaN."""
    indices = jnp.where(kept, indices, 0).astype(jnp.int32)
    return of_factors(indices, jnp.where(kept, rows, jnp.zeros((), rows.dtype)), layout)


def swap_sides(term: LowRank) -> LowRank:
    layout = tuple(digit._replace(side=_OTHER_SIDE[digit.side]) for digit in term.layout)
    return term.replace(left=term.right, right=term.left, layout=layout)


def scale(term: LowRank, factor: jax.Array) -> LowRank:
    dtype = np.result_type(term.scales.dtype, trees.wide_dtype(factor.dtype))
    return term.replace(scales=term.scales.astype(dtype) * factor.astype(dtype))


def add_scales(term: LowRank, other: LowRank) -> LowRank:
    """The sum of two terms with the same factors."""
    dtype = np.result_type(term.scales.dtype, other.scales.dtype)
    return term.replace(scales=term.scales.astype(dtype) + other.scales.astype(dtype))


def _row_sizes(x: jax.Array) -> jax.Array:
    """Each row's largest magnitude as a power of two, and infinity if the row is not finite."""
    x = jax.lax.stop_gradient(x)
    parts = [jnp.abs(part) for part in ((x.real, x.imag) if jnp.iscomplexobj(x) else (x,))]
    # On some back ends `max` ignores NaN, so NaN is replaced by infinity first.
    magnitude = functools.reduce(jnp.maximum, [jnp.where(p < jnp.inf, p, jnp.inf) for p in parts])
    return trees.power_of_two(trees.widen(magnitude.max(-1, keepdims=True)))


@jax.jit
def balance(term: LowRank) -> LowRank:
    """The same term, exactly, with each token's size moved out of its rows and into `scales`.

    Products of the rows then neither overflow nor underflow, however the tokens' sizes differ.
    """
    real = np.finfo(term.dtype).dtype
    factors = term.left, term.right
    found = [
        jnp.ones(x.shape, real) if is_index(x) else _row_sizes(x).astype(real) for x in factors
    ]
    root = math.sqrt(scale_of_zero(real))
    # A zero row's new scale is at most 1, or it could overflow before it is multiplied by zero.
    small = jnp.fmin(scale_of_zero(real), 1 / jnp.abs(jax.lax.stop_gradient(term.scales)))
    sizes = [jnp.where(size == 0, root, jnp.where(size < jnp.inf, size, 1)) for size in found]

    def divide(side: int) -> jax.Array:
        x = factors[side]
        if is_index(x):
            return x
        x = x if x.dtype == jnp.bfloat16 else trees.widen(x)
        for_zeros = jnp.minimum(sizes[1 - side] / small, 1 / float(jnp.finfo(x.dtype).tiny))
        return x * jnp.where(found[side] == 0, for_zeros, 1 / sizes[side]).astype(x.dtype)

    size = jnp.where(jnp.minimum(*found) == 0, small, sizes[0] * sizes[1])
    return scale(term.replace(left=divide(0), right=divide(1)), size)


def balance_if_cheap(term: LowRank) -> LowRank:
    """Balances a term of low rank. At a higher rank, overflow or underflow shows in the norm."""
    return balance(term) if term.is_cheap_to_balance else term


def scaled_side(term: LowRank) -> Side:
    """The factor that takes the scales when the term is multiplied out: the narrower one."""
    if term.has_indices:
        return "left" if is_index(term.right) else "right"
    return "left" if term.left.shape[-1] < term.right.shape[-1] else "right"


def absorb_scales(term: LowRank) -> LowRank:
    """The same term with scales of 1. The factor that takes them is widened."""
    if scaled_side(term) == "left":
        return swap_sides(absorb_scales(swap_sides(term)))
    right = term.factor("right") * term.scales.astype(term.dtype)
    return term.replace(right=right, scales=jnp.ones(term.scales.shape, trees.real_dtype(right)))


def real_part(term: LowRank) -> list[LowRank]:
    if jnp.iscomplexobj(term.scales):
        term = absorb_scales(balance(term))
    real = term.replace(left=term.left.real, right=term.right.real)
    if not (jnp.iscomplexobj(term.left) and jnp.iscomplexobj(term.right)):
        return [real]
    return [real, term.replace(left=-term.left.imag, right=term.right.imag)]


def _storage_order(layout: Layout) -> list[Digit]:
    sides: tuple[Side, ...] = ("stack", "left", "right")
    return layouts.flatten(layouts.stored(layout, side) for side in sides)


def arrange(entries: jax.Array, layout: Layout, shape: Sequence[int]) -> jax.Array:
    """Reorders multiplied-out entries from `(stack, left, right)` into an array of `shape`."""
    order = _storage_order(layout)
    entries = entries.reshape([digit.size for digit in order])
    return entries.transpose([order.index(digit) for digit in layout]).reshape(shape)


def arranged_like(term: LowRank, array: jax.Array) -> jax.Array:
    """The inverse of `arrange`."""
    array = array.reshape([digit.size for digit in term.layout])
    array = array.transpose([term.layout.index(digit) for digit in _storage_order(term.layout)])
    return array.reshape(term.width("stack"), term.width("left"), term.width("right"))


def _scatter_rows(indices: jax.Array, rows: jax.Array, height: int) -> jax.Array:
    """For each matrix of a stack, the sums of its rows by index."""

    def table(indices: jax.Array, rows: jax.Array) -> jax.Array:
        zeros = jnp.zeros((height, rows.shape[-1]), rows.dtype)
        return zeros.at[indices].add(rows, mode="promise_in_bounds", wrap_negative_indices=False)

    # If nothing reshapes the table, XLA adds its rows straight to a running sum.
    return table(indices[0], rows[0]) if len(rows) == 1 else jax.vmap(table)(indices, rows)


@functools.partial(jax.jit, static_argnames=("shape", "exact"))
def multiply_out(term: LowRank, shape: tuple[int, ...], *, exact: bool = False) -> jax.Array:
    """Returns the term as a dense array. With `exact`, the product runs at `Precision.HIGHEST`.

    Even so, if both factors are bfloat16, the one that takes the scales is rounded back to it.
    """
    term = canonical(term)
    if is_index(term.right):
        term = swap_sides(term)
    plain = absorb_scales(term)
    if is_index(term.left):
        entries = _scatter_rows(term.left[..., 0], plain.right, term.width("left"))
    else:
        entries = jnp.einsum(
            "skp,skq->spq",
            plain.factor("left", term.operand_dtype),
            plain.factor("right", term.operand_dtype),
            precision=jax.lax.Precision.HIGHEST if exact else term.precision,
            preferred_element_type=term.dtype,
        )
    return arrange(entries, term.layout, shape)


def stack_of_matrices(term: LowRank, *, exact: bool = False) -> jax.Array:
    """Multiplies the term out as `(stack, left, right)`, even if only a slice of its stack."""
    shape = len(term.left), term.width("left"), term.width("right")
    return multiply_out(term.replace(layout=layouts.of_matrices(*shape)), shape, exact=exact)


def _left_first(term: LowRank) -> LowRank:
    first = next((digit.side for digit in term.layout if digit.side != "stack"), "")
    return swap_sides(term) if first == "right" else term


def canonical_layout(term: LowRank) -> Layout:
    digits = [(digit.side, digit.size) for digit in _left_first(term).layout]
    return layouts.coalesce(layouts.row_major(digits))


def canonical(term: LowRank) -> LowRank:
    """The same term in a standard order, so that terms that split an array alike share a layout."""
    term = _left_first(term)
    layout = layouts.row_major([(digit.side, digit.size) for digit in term.layout])
    if tuple(layout) == term.layout:
        return term

    def reorder(x: jax.Array, side: Side | None = None) -> jax.Array:
        if side and is_index(x):
            moves = [pair for pair in zip(term.layout, layout, strict=True) if pair[0].side == side]
            places = (x // old.stride % old.size * new.stride for old, new in moves)
            return reorder(sum(places, jnp.zeros_like(x)))
        old = [*layouts.stored(term.layout, "stack"), None]
        old += layouts.stored(term.layout, side) if side else []
        new = [d for d in term.layout if d.side == "stack"] + [None]
        new += [d for d in term.layout if d.side == side]
        split = x.reshape([term.rank if d is None else d.size for d in old])
        return split.transpose([old.index(d) for d in new]).reshape(x.shape)

    arrays = reorder(term.left, "left"), reorder(term.right, "right"), reorder(term.scales)
    return LowRank(*arrays, layouts.coalesce(layout), term.precision)


def merge(terms: Sequence[LowRank]) -> list[LowRank]:
    """The same sum in fewer terms: terms of equal layout, dtypes and precision are concatenated."""
    if len(terms) < 2:
        return list(terms)
    forms: dict[Any, list[LowRank]] = {}
    for term in map(canonical, terms):
        form = jax.tree.structure(term), term.left.dtype, term.right.dtype
        forms.setdefault(form, []).append(term)

    def join(*arrays: jax.Array) -> jax.Array:
        dtype = np.result_type(*(x.dtype for x in arrays))
        return jnp.concatenate([x.astype(dtype) for x in arrays], axis=1)

    return [jax.tree.map(join, *alike) for alike in forms.values()]


def transpose(term: LowRank, shape: Sequence[int], permutation: Sequence[int]) -> LowRank:
    axes = layouts.by_axis(term.layout, shape)
    return term.replace(layout=layouts.coalesce(layouts.flatten(axes[i] for i in permutation)))


class Move(NamedTuple):
    """A slice, padding or reversal. Entry `i` goes to `(i * stretch + offset) / step`.

    An entry is dropped if that place is not a whole number in `range(size)`.
    """

    apply: Callable[[jax.Array, int], jax.Array]  # Moves a dense array along a given axis.
    size: int
    stretch: int = 1
    offset: int = 0
    step: int = 1


def _move_indices(term: LowRank, size: int, stride: int, move: Move) -> LowRank:
    """Applies `move` to a left factor of indices, in the digit that has this size and stride."""
    outer, inner = term.left // (size * stride), term.left % stride
    place, remainder = jnp.divmod(
        term.left // stride % size * move.stretch + move.offset, move.step
    )
    kept = (remainder == 0) & (place >= 0) & (place < move.size)
    indices = (outer * move.size + place) * stride + inner
    moved = of_rows(indices, term.right, kept, term.layout)
    return term.replace(left=moved.left, right=moved.right)


def along_axis(term: LowRank, shape: Sequence[int], axis: int, move: Move) -> LowRank:
    """Slices, pads or reverses one axis."""
    axes = layouts.by_axis(term.layout, shape)
    if len(axes[axis]) > 1:
        raise Unfactorable("it is cut across both its rows and its columns")
    narrower: Side = "left" if term.width("left") <= term.width("right") else "right"
    side, size, stride = axes[axis][0] if axes[axis] else (narrower, 1, term.width(narrower))
    if side == "right":
        axes = [[digit._replace(side=_OTHER_SIDE[digit.side]) for digit in ds] for ds in axes]
        return swap_sides(
            _along_digit(swap_sides(term), axes, axis, Digit("left", size, stride), move)
        )
    return _along_digit(term, axes, axis, Digit(side, size, stride), move)


def _along_digit(
    term: LowRank, axes: list[list[Digit]], axis: int, digit: Digit, move: Move
) -> LowRank:
    """`along_axis`, for an axis that is one digit of the stack or of the left factor."""
    side, size, stride = digit

    def along_stack(x: jax.Array) -> jax.Array:
        return move.apply(x.reshape(-1, size, stride * x[0].size), 1).reshape(-1, *x.shape[1:])

    if side == "stack":
        term = jax.tree.map(along_stack, term)
    elif is_index(term.left):
        term = _move_indices(term, size, stride, move)
    else:
        left = move.apply(term.left.reshape(-1, size, stride), 1)
        term = term.replace(left=left.reshape(*term.left.shape[:2], -1))

    def moved(digit: Digit) -> Digit:
        outer = digit.side == side and digit.stride >= size * stride
        return digit._replace(stride=digit.stride // size * move.size) if outer else digit

    axes = [[moved(digit) for digit in digits] for digits in axes]
    axes[axis] = [Digit(side, move.size, stride)]
    return term.replace(layout=layouts.coalesce(layouts.flatten(axes)))


def stack(term: LowRank) -> LowRank:
    """Turns an extra leading axis of the factors into a new first axis of the array."""
    front = Digit("stack", len(term.left), term.width("stack"))
    term = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), term)
    return term.replace(layout=layouts.coalesce([front, *term.layout]))


def unstack(term: LowRank, length: int) -> LowRank:
    """The inverse of `stack`, for an array whose first axis has `length` entries."""
    term = canonical(term)
    size = math.prod(digit.size for digit in term.layout)
    front, rest = layouts.by_axis(term.layout, (length, size // length))
    if any(digit.side != "stack" for digit in front):
        raise Unfactorable("a loop runs over its rows")
    term = jax.tree.map(lambda x: x.reshape(length, -1, *x.shape[1:]), term)
    return term.replace(layout=layouts.coalesce(rest))


def sum_leading(term: LowRank) -> LowRank:
    """Sums the array over an extra leading axis of the factors, by moving it into the rank."""
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(x.shape[1], -1, x.shape[-1]), term)


def sum_entries(term: LowRank) -> jax.Array:
    term = balance(term)
    sums = [x.astype(term.dtype).sum(-1) for x in (term.left, term.right) if not is_index(x)]
    return jnp.sum(functools.reduce(jnp.multiply, sums) * term.scales[..., 0].astype(term.dtype))
