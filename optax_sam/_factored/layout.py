"""Where the entries of a product of factors lie in the array that it stands for.

An entry's row-major position is written in mixed radix. Each digit belongs to one side: the left
factor's columns, the right factor's columns, or the stack of matrices. Reshaping the array leaves
the digits as they are, and transposing it permutes them, so neither moves any data. For example, a
6 x 4 matrix has the digits (left, 6) and (right, 4), and its transpose has them in reverse order.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

Side = Literal["stack", "left", "right"]


class Unfactorable(Exception):
    """An operation needs its operands dense. The message says why."""


class Digit(NamedTuple):
    side: Side
    size: int
    stride: int  # The step that this digit takes along its own side.


Layout = tuple[Digit, ...]


def coalesce(digits: Iterable[Digit]) -> Layout:
    """The same order of entries in the fewest digits."""
    merged: list[Digit] = []
    for digit in digits:
        if digit.size == 1:
            continue
        if merged and merged[-1][::2] == (digit.side, digit.size * digit.stride):
            digit = digit._replace(size=merged.pop().size * digit.size)
        merged.append(digit)
    return tuple(merged)


def row_major(sides_and_sizes: Sequence[tuple[Side, int]]) -> list[Digit]:
    """Returns digits of these sizes. On each side, later digits get smaller strides."""
    strides = {"stack": 1, "left": 1, "right": 1}
    digits = []
    for side, size in reversed(sides_and_sizes):
        digits.append(Digit(side, size, strides[side]))
        strides[side] *= size
    return digits[::-1]


def of_matrices(count: int, height: int, width: int) -> Layout:
    """The layout of `count` matrices, with rows on the left side and columns on the right."""
    return coalesce(row_major([("stack", count), ("left", height), ("right", width)]))


def by_axis(layout: Layout, shape: Sequence[int]) -> list[list[Digit]]:
    """The digits that make up each axis of `shape`, cut where an axis ends inside one."""
    pending = list(layout)
    axes = []
    for remaining in shape:
        digits = []
        while remaining > 1:
            digit = pending.pop(0)
            if remaining % digit.size:
                if digit.size % remaining:
                    raise Unfactorable("a reshape mixes its rows with its columns")
                minor = digit.size // remaining
                pending.insert(0, digit._replace(size=minor))
                digit = Digit(digit.side, remaining, digit.stride * minor)
            digits.append(digit)
            remaining //= digit.size
        axes.append(digits)
    return axes


def flatten(axes: Iterable[Iterable[Digit]]) -> list[Digit]:
    return [digit for axis in axes for digit in axis]


def stored(digits: Iterable[Digit], side: Side) -> list[Digit]:
    """One side's digits in the order in which the factors store them."""
    return sorted((d for d in digits if d.side == side), key=lambda d: -d.stride)
