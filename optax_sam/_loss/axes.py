"""Where each operation takes the axes of its operands.

An operand's axis goes to an axis of the result. Numbers past the result's rank stand for axes along
which the operands are lined up and then reduced, as in a matrix product. `None` says that the
entries along the axis may all meet.
"""

import functools
import itertools
import math
from collections.abc import Collection, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from optax_sam._base import jaxprs
from optax_sam._loss.graph import REARRANGES, Node


class Take(NamedTuple):
    """An operand axis that is indexed: along `axes` the result has its `entries`. -1 is padding."""

    axes: tuple[int, ...]
    entries: np.ndarray


Target = int | Take | None

_SUMS = frozenset({"reduce_sum", "dot_general", "accumulate", "scatter-add"})
_REDUCTIONS = {"reduce_max": "max", "reduce_or": "max", "reduce_min": "min", "reduce_and": "min"}
_LINEAR = REARRANGES | {"add", "add_any", "sub", "neg", "real", "imag", "conj", "stop_gradient"}
_LINEAR |= {"cumsum", "last", "result", "output", "dynamic_slice", "dynamic_update_slice", "gather"}
# Operations that are known to be non-linear. A kernel is not listed, since it may be linear.
NONLINEAR = frozenset(
    {"abs", "clamp", "div", "exp", "ge", "gt", "integer_pow", "is_finite", "le", "log", "lt", "max"}
    | {"min", "mul", "ne", "pow", "reduce_max", "round", "rsqrt", "sign", "sqrt", "square", "tanh"}
    | {"dot_general", "eq", "floor", "logistic", "sort", "top_k"}
)
# These work on the last two axes of their first operand, and map over the others.
_ON_MATRICES = frozenset(
    {"cholesky", "eig", "eigh", "geqrf", "geqp3", "hessenberg", "householder_product", "lu", "qr"}
    | {"schur", "svd", "triangular_solve", "tridiagonal", "ormqr"}
)
_ON_VECTORS = frozenset({"lu_pivots_to_permutation", "tridiagonal_solve"})
_ARITHMETIC: dict[str, Any] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "lt": np.less},
    **{"ne": np.not_equal, "eq": np.equal, "and": np.bitwise_and, "sign": np.sign, "rem": np.fmod},
    **{
        "div": np.divide,
        "max": np.maximum,
        "min": np.minimum,
        "select_n": lambda i, *x: np.choose(i.astype(int), x),
    },
}


def reduction_of(node: Node) -> str | None:
    """Returns "sum", "max" or "min" for an operation that reduces in one of those ways."""
    return "sum" if node.op in _SUMS or node.op.startswith("psum") else _REDUCTIONS.get(node.op)


def device_axes(node: Node) -> frozenset[Any]:
    """The named axes over which a node exchanges data."""
    is_primitive = node.equation and node.equation.primitive.name == node.op
    return jaxprs.named_axes(node.equation) if node.equation and is_primitive else frozenset()


def summed_length(node: Node) -> Fraction:
    """How many entries a reduction turns into one. It is 1 for other operations."""
    if node.op == "dot_general":
        shape = _own_shape(node, 0)
        return Fraction(math.prod(shape[i] for i in node.params["dimension_numbers"][0][0]))
    is_reduction = node.op.startswith(("reduce", "arg", "psum", "pm", "scatter", "accum", "last"))
    if not (is_reduction and node.size) or node.op.startswith("reduce_window"):
        return Fraction(1)
    return Fraction(node.operands[bool(node.terms or node.indices)].size, node.size)


def is_linear(node: Node, varying: Collection[Node]) -> bool:
    """Whether the result is affine in the operands that are `varying`."""
    varies = [x in varying for x in node.operands]
    if node.op in ("mul", "dot_general"):
        return sum(varies) == 1
    if node.op in ("div", "select_n", "carry"):
        return node.is_floating and not any(varies[_CHOOSERS[node.op]])
    if node.op == "convert_element_type":
        return node.is_floating or not node.operands[0].is_floating
    is_sum = node.op in _LINEAR or node.op == "scatter" or reduction_of(node) == "sum"
    return is_sum and not any(x in varying for x in node.indices)


_CHOOSERS = {"div": slice(1, 2), "select_n": slice(0, 1), "carry": slice(2, 3)}


def _own_shape(node: Node, position: int) -> tuple[int, ...]:
    return node.operands[position].shape[len(node.scope.lengths) :]


def targets(node: Node, position: int, wanted: Collection[int] = ()) -> Sequence[Target]:
    """Where each axis of an operand goes. Constant indices are evaluated for `wanted` axes only."""
    if node.axes:
        return node.axes[min(position, len(node.axes) - 1)]
    rank, depth = len(node.operands[position].shape), len(node.scope.lengths)
    loops: list[Target] = list(range(depth))
    if node.op.endswith("callback") or node.op in ("reference", "ragged_dot_general"):
        return [None] * rank
    for name in device_axes(node):
        if name not in node.scope.axis_names:  # The examples of several devices meet.
            return [None] * rank
        axis = node.scope.axis_names.index(name)
        loops[axis] = len(node.shape) + rank + axis if reduction_of(node) else None

    def shifted(target: Target) -> Target:
        if isinstance(target, Take):
            return target._replace(axes=tuple(axis + depth for axis in target.axes))
        return None if target is None else target + depth

    own = _own_targets(node, position, {axis - depth for axis in wanted})
    return loops + list(map(shifted, own))


def _own_targets(node: Node, position: int, wanted: Collection[int]) -> Sequence[Target]:
    """As `targets`, but without the leading axes that loops and meshes add."""
    op, params = node.op, node.params
    old, new = _own_shape(node, position), node.shape[len(node.scope.lengths) :]
    result = node.place.position if node.place else 0

    def without(removed: Sequence[int]) -> list[Target]:
        kept = [axis for axis in range(len(old)) if axis not in removed]
        return [kept.index(a) if a in kept else len(new) + a for a in range(len(old))]

    def kept_but(mixed: Collection[int]) -> list[Target]:
        fits = [a < len(new) and n in (1, new[a]) for a, n in enumerate(old)]
        return [axis if fit and axis not in mixed else None for axis, fit in enumerate(fits)]

    def taken(indices: Sequence[np.ndarray]) -> list[Target]:
        return [
            axis if np.array_equal(index, np.arange(old[axis])) else Take((axis,), index)
            for axis, index in enumerate(indices)
        ]

    whole = map(np.arange, old)
    match op:
        case "broadcast_in_dim":
            return params["broadcast_dimensions"]
        case "transpose":
            return [list(params["permutation"]).index(axis) for axis in range(len(old))]
        case "squeeze":
            return without(params["dimensions"])
        case "unstack":
            found = without([params["axis"]])
            found[params["axis"]] = Take((), np.array(result))
            return found
        case "slice":
            strides = params["strides"] or [1] * len(old)
            return taken(
                [*map(np.arange, params["start_indices"], params["limit_indices"], strides)]
            )
        case "split":
            axis, start = params["axis"], sum(params["sizes"][:result])
            return taken([start * (a == axis) + np.arange(n) for a, n in enumerate(new)])
        case "rev":
            return taken([x[::-1] if a in params["dimensions"] else x for a, x in enumerate(whole)])
        case "tile":
            return taken(list(map(np.tile, whole, params["reps"])))
        case "pad":
            return taken(list(map(_padded, old, new, params["padding_config"])))
        case "dot_general":
            contracted, batched = (list(x[position]) for x in params["dimension_numbers"])
            free = [a for a in range(len(old)) if a not in contracted + batched]
            first = len(new) - len(free) if position else len(batched)
            groups = (batched, 0), (free, first), (contracted, len(new))
            moves = {axis: start + i for own, start in groups for i, axis in enumerate(own)}
            return [moves[axis] for axis in range(len(old))]
        case "conv_general_dilated":
            return _convolution(node, position)
        case "gather" | "dynamic_slice":
            return _lookup(node, position, wanted)
        case "dynamic_update_slice":
            return kept_but([a for a, n in enumerate(_own_shape(node, 1)) if n != new[a]])
        case "fft":
            return kept_but(range(len(old) - len(params["fft_lengths"]), len(old)))
        case "top_k" | "approx_top_k":
            return kept_but([params.get("axis", params.get("reduction_dimension", -1)) % len(old)])
    if op.startswith("scatter"):
        return _scatter(node, position)
    if op in _ON_MATRICES | _ON_VECTORS:
        mixed = set(range(len(_own_shape(node, 0)) - 1 - (op in _ON_MATRICES), len(old)))
        if op == "triangular_solve" and position:  # Each right-hand side is solved for alone.
            mixed.remove(len(old) - 2 + params["left_side"])
        return kept_but(mixed)
    if "window_dimensions" in params:
        windows = zip(params["window_dimensions"], params["padding"], strict=True)
        return kept_but(
            [axis for axis, (n, padding) in enumerate(windows) if n > 1 or any(padding)]
        )
    if op == "reduce" or "axes" in params:
        reduced = params["dimensions" if op == "reduce" else "axes"]
        return without([axis for axis in reduced if not isinstance(axis, str)])
    # Entrywise operations, and kernels, keep their axes. `sort` and `cumsum` mix a named axis.
    return kept_but([params[key] for key in ("axis", "dimension") if key in params])


def _padded(old: int, new: int, config: tuple[int, int, int]) -> np.ndarray:
    index, between = np.divmod(np.arange(new) - config[0], config[2] + 1)
    return np.where((between == 0) & (index >= 0) & (index < old), index, -1)


def _convolution(node: Node, position: int) -> list[Target]:
    params, old = node.params, _own_shape(node, position)
    inputs, kernel, outputs = params["dimension_numbers"]
    new, found = node.shape[len(node.scope.lengths) :], list[Target]([None] * len(old))
    if position:
        found[kernel[0]] = outputs[1]
        return found
    found[inputs[0]] = outputs[0]
    for i, padding in enumerate(params["padding"], 2):
        is_pointwise = _own_shape(node, 1)[kernel[i]] == 1 and not any(padding)
        found[inputs[i]] = (
            outputs[i] if is_pointwise and old[inputs[i]] == new[outputs[i]] else None
        )
    # `vmap` gives each example a kernel of its own by grouping the features or the batch.
    groupings = (params["feature_group_count"], 1, len(new)), (params["batch_group_count"], 0, 0)
    for groups, axis, within in groupings:
        if groups > 1:
            index = np.arange(old[inputs[axis]]).reshape(groups, -1)
            along = outputs[1], within or outputs[0]
            found[inputs[axis]] = Take(along, index.repeat(new[outputs[1]] // groups, 0))
    return found


def columns(node: Node) -> dict[int, tuple[Node, int]]:
    """For each indexed axis of the first operand, the node that holds the index, and its column."""
    if node.op.startswith("dynamic"):
        return {axis: (x, 0) for axis, x in enumerate(node.indices)}
    numbers = node.params["dimension_numbers"]
    axes = numbers.start_index_map if node.op == "gather" else numbers.scatter_dims_to_operand_dims
    return dict(zip(axes, [(x, i) for x in node.indices for i in range(x.shape[-1])], strict=True))


def _known_index(node: Node, axis: int, index_axes: Sequence[int]) -> Take | None:
    """The entries of a constant index into `axis`, along the axes on which it varies."""
    holder, column = columns(node).get(axis, (None, 0))
    if holder is None or (values := constant_value(holder)) is None:
        return None
    if not node.op.startswith("dynamic"):
        values = values[..., min(column, values.shape[-1] - 1)]
    values, everywhere = compact(values), [*range(-len(node.scope.lengths), 0), *index_axes]
    along = tuple(a for a, length in zip(everywhere, values.shape, strict=True) if length > 1)
    return Take(along, values.squeeze().astype(int))


def _lookup(node: Node, position: int, wanted: Collection[int]) -> Sequence[Target]:
    old, sizes = _own_shape(node, 0), node.params["slice_sizes"]
    rank, batched = len(node.shape) - len(node.scope.lengths), {}
    windows, index_axes = dict(zip(range(rank), range(rank), strict=True)), []
    if node.op == "gather":
        numbers = node.params["dimension_numbers"]
        index_axes = [axis for axis in range(rank) if axis not in numbers.offset_dims]
        pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
        batched = {axis: index_axes[i] for axis, i in pairs}
        kept = [a for a in range(len(old)) if a not in (*numbers.collapsed_slice_dims, *batched)]
        windows = dict(zip(kept, numbers.offset_dims, strict=True))
    if position:
        return [*index_axes, None][: len(_own_shape(node, position))]

    def target(axis: int) -> Target:
        if axis in batched or (axis in windows and sizes[axis] == old[axis]):
            return batched.get(axis, windows.get(axis))
        start = _known_index(node, axis, index_axes) if axis in wanted else None
        if start is not None and axis in windows:
            index = start.entries[..., None] + np.arange(sizes[axis])
            start = Take((*start.axes, windows[axis]), index)
        return (
            start if start and 0 <= start.entries.min() <= start.entries.max() < old[axis] else None
        )

    return list(map(target, range(len(old))))


def scattered_by_row(node: Node) -> dict[int, int]:
    """Maps each index axis that counts up an operand axis to that axis: `x.at[arange(n), y]`."""
    numbers, old = node.params["dimension_numbers"], _own_shape(node, 0)
    found = dict(
        zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    for axis in columns(node):
        known = _known_index(node, axis, range(len(_own_shape(node, 2)) - 1))
        if known and np.array_equal(known.entries, np.arange(old[axis])) and known.axes[0] >= 0:
            found.setdefault(known.axes[0], axis)
    return found


def _scatter(node: Node, position: int) -> Sequence[Target]:
    numbers = node.params["dimension_numbers"]
    old, updates = _own_shape(node, 0), _own_shape(node, 1)
    by_row = scattered_by_row(node)
    of_index = [by_row.get(i, len(old) + i) for i in range(len(_own_shape(node, 2)) - 1)]
    if position > 1:
        return [*of_index, None]
    dropped = *numbers.inserted_window_dims, *numbers.operand_batching_dims
    pairs = zip(
        numbers.update_window_dims, (a for a in range(len(old)) if a not in dropped), strict=True
    )
    windows = {i: axis if updates[i] == old[axis] else None for i, axis in pairs}
    if position == 0:
        kept = {*windows.values(), *by_row.values()}
        return [axis if axis in kept else None for axis in range(len(old))]
    others = iter(of_index)
    return [windows[i] if i in windows else next(others) for i in range(len(updates))]


def compact(x: np.ndarray) -> np.ndarray:
    """Shrinks each axis along which `x` is constant to length 1. The result broadcasts to `x`."""
    for axis in range(x.ndim):
        if x.shape[axis] > 1 and (x == (first := x.take([0], axis))).all():
            x = first
    return x


def blocks(old: Sequence[int], new: Sequence[int]) -> list[tuple[slice, slice]]:
    """Pairs each run of `old` axes with the run of `new` axes that a reshape makes of it."""
    ends = [{math.prod(x[:i]): i for i in range(len(x) + 1)} for x in (old, new)]
    cuts = [(0, 0), *((ends[0][n], ends[1][n]) for n in sorted(ends[0].keys() & ends[1].keys()))]
    return [(slice(a, c), slice(b, d)) for (a, b), (c, d) in itertools.pairwise(cuts)]


def reshaped(x: np.ndarray, old: Sequence[int], new: Sequence[int]) -> np.ndarray:
    """A compact array of the shape `old`, reshaped without filling in its constant axes."""
    before, after = list(x.shape), [1] * len(new)
    for mine, theirs in blocks(old, new):
        if math.prod(x.shape[mine]) > 1:
            before[mine], after[theirs] = old[mine], new[theirs]
    return compact(np.broadcast_to(x, before).reshape(after))


def placed(x: np.ndarray, where: Sequence[Target], rank: int) -> np.ndarray:
    """Moves a compact array's axes to their targets. A target of `None` takes the first entry."""
    if x.ndim == rank and all(n == 1 or where[axis] is axis for axis, n in enumerate(x.shape)):
        return x
    indices: list[Any] = []
    for length, target in zip(x.shape, where, strict=True):
        if length == 1 or target is None:
            target = Take((), np.array(0))
        axes, index = target if isinstance(target, Take) else ((target,), np.arange(length))
        index = index.reshape(index.shape + (1,) * (rank - index.ndim))
        indices.append(np.moveaxis(index, range(len(axes)), axes))
    return compact(x[tuple(indices)] if indices else x.reshape([1] * rank))


def constant_value(node: Node) -> np.ndarray | None:
    """The compact entries of a constant index, as far as NumPy can compute them here."""

    @functools.cache
    def value(node: Node) -> np.ndarray | None:
        rank, depth = len(node.shape), len(node.scope.lengths)
        if node.op == "constant":
            return np.asarray(node.value)[(None,) * depth]
        if node.op == "iota":
            axis = depth + node.params["dimension"]
            return placed(np.arange(node.shape[axis]), [axis], rank)
        operands: list[Any] = list(map(value, node.operands))
        if any(x is None for x in operands) or node.op in ("pad", "concatenate", "stack"):
            return None
        if node.op == "counter":
            return operands[0] + placed(np.arange(node.shape[-1]), [rank - 1], rank)
        if node.op == "reshape":
            return reshaped(operands[0], node.operands[0].shape, node.shape)
        if node.op in REARRANGES or node.op in _ARITHMETIC:
            lined_up = [placed(x, targets(node, i), rank) for i, x in enumerate(operands)]
            return _ARITHMETIC.get(node.op, np.asarray)(*lined_up).astype(node.dtype)
        return None

    return value(node) if node.is_constant else None
