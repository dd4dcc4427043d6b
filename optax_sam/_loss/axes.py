"""Where an operation takes the axis that holds the examples."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from optax_sam._base import jaxprs
from optax_sam._base.jaxprs import Equation

FILLER = -1  # Owns the entries that padding adds.
_LONGEST_LISTED = 2**20


class Rows(NamedTuple):
    """Entry `j` along `axis` belongs to the example `owners[j // run % len(owners)]`."""

    axis: int
    run: int
    owners: tuple[int, ...]

    def are_in_order(self, shape: tuple[int, ...], size: int) -> bool:
        """Whether each of `size` examples has one run of the axis, in the batch's order."""
        return self.owners == tuple(range(size)) and shape[self.axis] == self.run * size

    def listed(self, length: int) -> np.ndarray:
        return np.array(self.owners)[np.arange(length) // self.run % len(self.owners)]


class Grouped(NamedTuple):
    """A reshape has put several examples into each row. `others` has the last of each."""

    rows: Rows
    others: Rows


# What else can become of an axis: it is added up, or reduced in another way, or its entries meet
# each other, or they are picked by index, or nothing can be said.
Fate = Rows | Grouped | Literal["summed", "reduced", "mixed", "indexed", "lost"]


def from_list(axis: int, owners: np.ndarray) -> Fate:
    if len(np.unique(owners)) < 2:  # One example alone may as well be one that all share.
        return "lost"
    run = int(np.gcd.reduce(np.append(np.flatnonzero(np.diff(owners)) + 1, len(owners))))
    owners, count = owners[::run], len(owners) // run
    periods = (p for p in range(2, count + 1) if count % p == 0)
    period = next(p for p in periods if (owners.reshape(-1, p) == owners[:p]).all())
    return Rows(axis, run, tuple(owners[:period].tolist()))


def _without(rows: Rows, removed: Sequence[int]) -> Rows:
    return rows._replace(axis=rows.axis - sum(axis < rows.axis for axis in removed))


def _reshape(rows: Rows, old: tuple[int, ...], new: tuple[int, ...]) -> Fate:
    step = math.prod(old[rows.axis + 1 :]) * rows.run  # From one owner to the next, in entries.
    span = step * len(rows.owners)
    for axis in reversed(range(len(new))):
        stride = math.prod(new[axis + 1 :])
        if stride < span and stride * new[axis] % span == 0:
            if step % stride == 0:
                return Rows(axis, step // stride, rows.owners)
            if stride % step == 0 and span % stride == 0:
                size = stride // step
                return Grouped(*(Rows(axis, 1, rows.owners[i::size]) for i in (0, size - 1)))
    return "lost"


def _product(equation: Equation, side: int, rows: Rows) -> Fate:
    contracted, batched = equation.params["dimension_numbers"]
    if rows.axis in contracted[side]:
        return "summed"
    if rows.axis in batched[side]:
        return rows._replace(axis=list(batched[side]).index(rows.axis))
    before = len(jaxprs.shape(equation.invars[0])) - len(contracted[0]) if side else len(batched[0])
    return rows._replace(axis=before + _without(rows, [*contracted[side], *batched[side]]).axis)


def _gather(equation: Equation, position: int, rows: Rows) -> Fate:
    numbers, axis = equation.params["dimension_numbers"], rows.axis
    rank = len(jaxprs.shape(equation.outvars[0]))
    of_indices = [i for i in range(rank) if i not in numbers.offset_dims]
    if position == 0 and axis in numbers.operand_batching_dims:
        axis = numbers.start_indices_batching_dims[numbers.operand_batching_dims.index(axis)]
    elif position == 0:
        if equation.params["slice_sizes"][axis] < jaxprs.shape(equation.invars[0])[axis]:
            return "indexed"
        dropped = [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims]
        return rows._replace(axis=numbers.offset_dims[_without(rows, dropped).axis])
    return rows._replace(axis=of_indices[axis]) if axis < len(of_indices) else "lost"


def _scatter(equation: Equation, position: int, rows: Rows) -> Fate:
    numbers = equation.params["dimension_numbers"]
    in_window = position == 2 and rows.axis in numbers.update_window_dims
    is_count = equation.primitive.name == "scatter-add" and not numbers.operand_batching_dims
    return rows if position == 0 else "summed" if is_count and not in_window else "lost"


def _rearranged(equation: Equation, rows: Rows, length: int, result: int) -> Fate:
    """For an operation that moves entries along the axis."""
    name, params, axis = equation.primitive.name, equation.params, rows.axis
    if length > _LONGEST_LISTED:
        return "lost"
    owners = rows.listed(length)
    if name == "slice":
        stride = params["strides"] and params["strides"][axis]
        owners = owners[params["start_indices"][axis] : params["limit_indices"][axis] : stride]
    elif name == "split":
        owners = np.split(owners, np.cumsum(params["sizes"]))[result]
    elif name == "rev":
        owners = owners[::-1]
    elif min(low_and_high := params["padding_config"][axis][:2]) >= 0:
        owners = np.pad(owners, low_and_high, constant_values=FILLER)
    fits = len(owners) == jaxprs.shape(equation.outvars[result])[axis]
    return from_list(axis, owners) if fits else "lost"


def concatenated(equation: Equation, operands: Sequence[Rows | None]) -> Fate:
    """For arrays that are joined along the axis."""
    axis = equation.params["dimension"]
    lengths = [jaxprs.shape(atom)[axis] for atom in equation.invars]
    if sum(lengths) > _LONGEST_LISTED or any(x and x.axis != axis for x in operands):
        return "lost"
    pairs = zip(operands, lengths, strict=True)
    owners = [x.listed(length) if x else np.full(length, FILLER) for x, length in pairs]
    return from_list(axis, np.concatenate(owners))


def follow(equation: Equation, position: int, rows: Rows, result: int) -> Fate:
    """What becomes of the `rows` of one operand in one result."""
    name, params, axis = equation.primitive.name, equation.params, rows.axis
    old, new = jaxprs.shape(equation.invars[position]), jaxprs.shape(equation.outvars[result])
    keeps_length = new[axis : axis + 1] == old[axis : axis + 1]
    match name:
        case "broadcast_in_dim":
            return rows._replace(axis=params["broadcast_dimensions"][axis])
        case "transpose":
            return rows._replace(axis=list(params["permutation"]).index(axis))
        case "reshape":
            return "lost" if params["dimensions"] or 0 in new else _reshape(rows, old, new)
        case "squeeze":
            return _without(rows, params["dimensions"])
        case "stack":
            return rows._replace(axis=axis + (axis >= params["axis"]))
        case "unstack":
            return "lost" if axis == params["axis"] else _without(rows, [params["axis"]])
        case "tile":
            return rows
        case "slice" | "split" | "pad" if not keeps_length:
            return _rearranged(equation, rows, old[axis], result)
        case "rev" if axis in params["dimensions"]:
            return _rearranged(equation, rows, old[axis], result)
        case "dot_general":
            return _product(equation, position, rows)
        case "conv_general_dilated":
            inputs, kernel, outputs = params["dimension_numbers"]
            if position or axis == inputs[1] or params["batch_group_count"] > 1:
                return "lost"  # As `vmap` lays out a kernel for each example.
            place = inputs.index(axis)
            is_apart = not place or jaxprs.shape(equation.invars[1])[kernel[place]] == 1
            return rows._replace(axis=outputs[place]) if is_apart else "mixed"
        case "gather":
            return _gather(equation, position, rows)
        case "sort" if axis == params["dimension"]:
            # Experts sort their tokens by an integer, and undo that afterwards.
            return "mixed" if jaxprs.is_floating(equation.invars[0]) else "lost"
        case "all_gather" | "all_gather_invariant":
            return "mixed"
        case "top_k" if axis == params.get("axis", len(old) - 1):
            return "mixed"
        case "fft" if axis >= len(old) - len(params["fft_lengths"]):
            return "mixed"
    if name.startswith("scatter"):
        return _scatter(equation, position, rows)
    if name.startswith("reduce_window") and params["window_dimensions"][axis] > 1:
        return "mixed"
    if name.startswith("cum") and axis == params["axis"]:
        return "mixed"
    # A collective over the axis of a `vmap` inside the loss is a reduction too.
    if name.startswith(("reduce_", "arg", "psum", "pmax", "pmin")) and "axes" in params:
        if axis in params["axes"]:
            return "summed" if "sum" in name else "reduced"
        return _without(rows, [x for x in params["axes"] if isinstance(x, int)])
    return rows if keeps_length else "lost"
