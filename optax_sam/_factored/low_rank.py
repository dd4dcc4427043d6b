"""One product of two thin factors, and the operations that keep it one."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import trees
from optax_sam._factored import layout as layouts
from optax_sam._factored.layout import Digit, Layout, Side, Unfactorable

_OTHER_SIDE: dict[Side, Side] = {"stack": "stack", "left": "right", "right": "left"}


def is_index(factor: jax.Array) -> bool:
    return bool(jnp.issubdtype(factor.dtype, jnp.integer))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LowRank:
    """The entries `sum_k left[s, k, p] * right[s, k, q]`, in the order that `layout` gives.

    One of the factors may be integers of shape `(stack, rank, 1)`. It stands for one-hot rows,
    and an index out of range for a row of zeros. That is an embedding's gradient.
    """

    left: jax.Array
    right: jax.Array
    layout: Layout = dataclasses.field(metadata={"static": True})
    precision: Any = dataclasses.field(default=None, metadata={"static": True})

    @property
    def rank(self) -> int:
        return self.left.shape[-2]

    @property
    def dtype(self) -> np.dtype:
        """The precision in which to multiply the factors."""
        floating = [x for x in (self.left, self.right) if not is_index(x)]
        return np.result_type(*(trees.wide_dtype(x.dtype) for x in floating))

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


def swap_sides(term: LowRank) -> LowRank:
    layout = tuple(digit._replace(side=_OTHER_SIDE[digit.side]) for digit in term.layout)
    return term.replace(left=term.right, right=term.left, layout=layout)


def map_values(term: LowRank, fn: Callable[[jax.Array], jax.Array]) -> LowRank:
    """Applies `fn` to both factors, passing indices by."""
    return jax.tree.map(lambda x: x if is_index(x) else fn(x), term)


def scale(term: LowRank, factor: jax.Array) -> LowRank:
    """Scales the narrower floating factor."""
    if is_index(term.right) or (
        not is_index(term.left) and term.left.shape[-1] < term.right.shape[-1]
    ):
        return swap_sides(scale(swap_sides(term), factor))
    dtype = np.result_type(term.dtype, trees.wide_dtype(factor.dtype))
    return term.replace(right=term.right.astype(dtype) * factor.astype(dtype))


def real_part(term: LowRank) -> list[LowRank]:
    real = map_values(term, jnp.real)
    if not (jnp.iscomplexobj(term.left) and jnp.iscomplexobj(term.right)):
        return [real]
    return [real, term.replace(left=-term.left.imag, right=term.right.imag)]


def arrange(entries: jax.Array, layout: Layout, shape: Sequence[int]) -> jax.Array:
    """Puts multiplied-out entries, `(stack, left, right)`, in their places."""
    sides: tuple[Side, ...] = ("stack", "left", "right")
    order = layouts.flatten(layouts.stored(layout, side) for side in sides)
    entries = entries.reshape([digit.size for digit in order])
    return entries.transpose([order.index(digit) for digit in layout]).reshape(shape)


def multiply_out(term: LowRank, shape: Sequence[int]) -> jax.Array:
    term = canonical(term)
    if is_index(term.right):
        term = swap_sides(term)
    right = term.factor("right")
    if is_index(term.left):
        zeros = jnp.zeros((len(right), term.width("left"), right.shape[-1]), right.dtype)
        stack = np.arange(len(right), dtype=term.left.dtype)[:, None]
        entries = zeros.at[stack, term.left[..., 0]].add(
            right, mode="drop", wrap_negative_indices=False
        )
    else:
        entries = jnp.einsum("skp,skq->spq", term.factor("left"), right, precision=term.precision)
    return arrange(entries, term.layout, shape)


def canonical(term: LowRank) -> LowRank:
    """The one form in which terms that split an array alike have equal layouts."""
    if next((digit.side for digit in term.layout if digit.side != "stack"), "") == "right":
        term = swap_sides(term)
    layout = layouts.row_major([(digit.side, digit.size) for digit in term.layout])
    if tuple(layout) == term.layout:
        return term

    def reorder(side: Side, x: jax.Array) -> jax.Array:
        stack, columns = layouts.stored(term.layout, "stack"), layouts.stored(term.layout, side)
        if is_index(x) and len(columns) > 1:
            x = term.factor(side)
        old = [*stack, None, *([] if is_index(x) else columns)]
        new = [d for d in term.layout if d.side == "stack"] + [None]
        new += [d for d in term.layout if d.side == side and d in old]
        split = x.reshape([term.rank if d is None else d.size for d in old])
        return split.transpose([old.index(d) for d in new]).reshape(x.shape)

    left, right = reorder("left", term.left), reorder("right", term.right)
    return term.replace(left=left, right=right, layout=layouts.coalesce(layout))


def merge(terms: Sequence[LowRank]) -> list[LowRank]:
    """The same sum in fewer terms: those of one form are joined along the rank."""
    if len(terms) < 2:
        return list(terms)
    forms: dict[Any, list[LowRank]] = {}
    for term in map(canonical, terms):
        forms.setdefault((term.layout, is_index(term.left), is_index(term.right)), []).append(term)

    def join(factors: list[jax.Array]) -> jax.Array:
        dtypes = [x.dtype if is_index(x) else trees.wide_dtype(x.dtype) for x in factors]
        return jnp.concatenate([x.astype(np.result_type(*dtypes)) for x in factors], axis=1)

    return [
        alike[0].replace(left=join([t.left for t in alike]), right=join([t.right for t in alike]))
        for alike in forms.values()
    ]


def transpose(term: LowRank, shape: Sequence[int], permutation: Sequence[int]) -> LowRank:
    axes = layouts.by_axis(term.layout, shape)
    return term.replace(layout=layouts.coalesce(layouts.flatten(axes[i] for i in permutation)))


def along_axis(
    term: LowRank, shape: Sequence[int], axis: int, fn: Callable[[jax.Array], jax.Array]
) -> LowRank:
    """Slices, pads or reverses one axis. `fn` does so to the middle axis of a 3-D array."""
    axes = layouts.by_axis(term.layout, shape)
    if len(axes[axis]) > 1:
        raise Unfactorable("it is cut across both its rows and its columns")
    narrower: Side = "left" if term.width("left") <= term.width("right") else "right"
    side, size, stride = axes[axis][0] if axes[axis] else (narrower, 1, term.width(narrower))
    factors = {"left": term.left, "right": term.right}
    if side == "stack":
        for name, x in factors.items():
            changed = fn(x.reshape(-1, size, stride * x[0].size))
            factors[name] = changed.reshape(-1, *x.shape[1:])
    else:
        x = term.factor(side) if is_index(factors[side]) else factors[side]
        changed = fn(x.reshape(-1, size, stride))
        factors[side] = changed.reshape(*x.shape[:2], -1)
    new_size = changed.shape[1]

    def moved(digit: Digit) -> Digit:
        outer = digit.side == side and digit.stride >= size * stride
        return digit._replace(stride=digit.stride // size * new_size) if outer else digit

    axes = [[moved(digit) for digit in digits] for digits in axes]
    axes[axis] = [Digit(side, new_size, stride)]
    return term.replace(**factors, layout=layouts.coalesce(layouts.flatten(axes)))


def stack(term: LowRank) -> LowRank:
    """From factors with one more leading axis, the array with that axis in front."""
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
    """From factors with one more leading axis, the sum over that axis: a higher rank."""
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(x.shape[1], -1, x.shape[-1]), term)


def sum_entries(term: LowRank) -> jax.Array:
    return jnp.sum(term.factor("left").sum(-1) * term.factor("right").sum(-1))
