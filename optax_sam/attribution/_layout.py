"""How to see each leaf as a stack of matrices, read from the products that the loss takes.

Every layout gives valid scores. A good one puts inputs on one side and outputs on the other.
A pickled `Fisher` names this module and `Layout`, so they cannot move.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from optax_sam._base import jaxprs

# Maps each leaf that a value is computed from to the leaf's axes along each axis of the value.
Origins = dict[str, tuple[frozenset[int], ...]]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    leaf_shape: tuple[int, ...]
    order: tuple[int, ...]  # The leaf's axes: those of the stack, the rows, then the columns.
    shape: tuple[int, ...]  # The number of matrices, of rows and of columns.

    def matrices(self, leaf: Any) -> Any:
        return leaf.transpose(self.order).reshape(self.shape)

    def leaf(self, matrices: Any) -> Any:
        shape = [self.leaf_shape[axis] for axis in self.order]
        return matrices.reshape(shape).transpose(np.argsort(self.order).tolist())


def _carried(origins: Origins, old: Sequence[int], new: Sequence[int]) -> Origins:
    """The origins after an operation that keeps the axes, or adds or drops leading ones."""
    blank = (frozenset[int](),) * len(new)
    return {name: (blank + axes)[len(old) :] for name, axes in origins.items()}


def _reshaped(origins: Origins, old: Sequence[int], new: Sequence[int]) -> Origins:
    def overlap(i: int, j: int) -> bool:
        start = max(math.prod(old[:i]), math.prod(new[:j]))
        return start < min(math.prod(old[: i + 1]), math.prod(new[: j + 1]))

    sources = [[i for i in range(len(old)) if overlap(i, j)] for j in range(len(new))]
    return {name: tuple(_union(axes, own) for own in sources) for name, axes in origins.items()}


def _union(axes: Sequence[frozenset[int]], chosen: Iterable[int]) -> frozenset[int]:
    return frozenset().union(*(axes[i] for i in chosen))


def _product_axes(equation: jaxprs.Equation) -> dict[int, tuple[Sequence[int], Sequence[int]]]:
    """Maps each operand's position in a product to its contracted axes and its batch axes."""
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        return dict(enumerate(zip(*params["dimension_numbers"], strict=True)))
    if name == "ragged_dot_general":
        numbers = params["ragged_dot_dimension_numbers"]
        (_, contracted), (_, stacked) = numbers.dot_dimension_numbers
        return {1: (contracted, (*stacked, *numbers.rhs_group_dimensions))}
    if name == "conv_general_dilated":
        return {1: (params["dimension_numbers"].rhs_spec[1:], ())}
    return {}


class _AxisTracker:
    """Follows the leaves' axes through a program, each as far as its first product."""

    def __init__(self) -> None:
        self.sides: dict[str, tuple[frozenset[int], frozenset[int]]] = {}
        self.scanned: dict[str, frozenset[int]] = {}
        self.looked_up: set[str] = set()

    def run(self, program: jaxprs.Program, inputs: Sequence[Origins]) -> list[Origins]:
        values = dict(zip(program.inputs, inputs, strict=True))

        def read(atom: jaxprs.Atom) -> Origins:
            origins = {} if jaxprs.is_literal(atom) else values.get(atom, {})
            return {name: axes for name, axes in origins.items() if name not in self.sides}

        for equation in program.equations:
            if any(operands := [read(atom) for atom in equation.invars]):
                values.update(zip(equation.outvars, self._step(equation, operands), strict=False))
        return [read(atom) for atom in program.outputs]

    def _step(self, equation: jaxprs.Equation, operands: list[Origins]) -> list[Origins]:
        name = equation.primitive.name
        old = [jaxprs.shape(atom) for atom in equation.invars]
        new = [jaxprs.shape(atom) for atom in equation.outvars]
        if product := _product_axes(equation):
            for position, (contracted, stacked) in product.items():
                for leaf, axes in operands[position].items():
                    inputs = _union(axes, contracted)
                    outputs = _union(axes, range(len(axes))) - inputs - _union(axes, stacked)
                    if inputs and outputs:
                        self.sides[leaf] = inputs, outputs
            return []
        if name == "gather":
            self.looked_up.update(operands[0])
        if name == "transpose":
            order = equation.params["permutation"]
            return [{leaf: tuple(axes[i] for i in order) for leaf, axes in operands[0].items()}]
        if name in ("reshape", "squeeze", "broadcast_in_dim"):
            keeps_entries = math.prod(old[0]) == math.prod(new[0])
            return [_reshaped(operands[0], old[0], new[0])] if keeps_entries else []
        if name.startswith("reduce_") and name != "reduce_precision":
            return []
        if inner := list(jaxprs.inner_programs(equation)):
            return [self._call(program, operands, old, new) for program in inner][-1]
        return [
            {
                leaf: axes
                for origins, shape in zip(operands, old, strict=True)
                for leaf, axes in _carried(origins, shape, result).items()
            }
            for result in new
        ]

    def _call(
        self, program: jaxprs.Program, operands: list[Origins], old: list[Any], new: list[Any]
    ) -> list[Origins]:
        """Runs an inner program on the last operands, which `scan` passes a slice at a time."""
        inputs: list[Origins] = [{} for _ in program.inputs]
        for i in range(-min(len(inputs), len(operands)), 0):
            shape = jaxprs.shape(program.inputs[i])
            inputs[i] = _carried(operands[i], old[i], shape)
            if old[i] and old[i][1:] == shape:
                for leaf, axes in operands[i].items():
                    self.scanned[leaf] = self.scanned.get(leaf, frozenset()) | axes[0]
        results = zip(self.run(program, inputs), program.outputs, new, strict=False)
        return [_carried(origins, jaxprs.shape(atom), shape) for origins, atom, shape in results]


def _arrange(
    shape: tuple[int, ...], sides: Iterable[Iterable[int]], max_side: int
) -> tuple[Layout, str]:
    """Returns the layout with these two sides, and a reason if a side exceeds `max_side`."""

    def size(axes: Sequence[int]) -> int:
        return math.prod(shape[axis] for axis in axes)

    rows, columns = sorted(map(sorted, sides), key=lambda axes: axes[-1:])
    # In (experts, inputs, outputs), the experts' axis goes to the stack, not to the columns.
    columns = [axis for axis in columns if not rows or axis > rows[0]]
    reason = ""
    for axes in (rows, columns):
        if size(axes) > max_side:
            reason = f"a side of {size(axes)} is longer than max_side={max_side}"
        while len(axes) > 1 and size(axes) > max_side:
            del axes[0]
    stack = [axis for axis in range(len(shape)) if axis not in rows + columns]
    return Layout(
        shape, (*stack, *rows, *columns), tuple(map(size, (stack, rows, columns)))
    ), reason


def find(
    loss_fn: Callable[..., Any], arrays: dict[str, jax.Array], max_side: int
) -> tuple[dict[str, Layout], dict[str, str], set[str]]:
    """Each leaf's layout in `loss_fn(arrays)`, the reasons why some are coarse, and which leaves
    are tables whose rows are looked up."""
    shapes = {name: arrays[name].shape for name in sorted(arrays)}
    inputs: list[Origins] = [
        {name: tuple(frozenset([axis]) for axis in range(len(shape)))} if len(shape) > 1 else {}
        for name, shape in shapes.items()
    ]
    tracker = _AxisTracker()
    tracker.run(jaxprs.trace(loss_fn, arrays)[0], inputs)
    layouts, reasons = {}, {}
    for name, shape in shapes.items():
        axes = [axis for axis in range(len(shape)) if axis not in tracker.scanned.get(name, ())]
        layouts[name], reason = _arrange(
            shape, tracker.sides.get(name, (axes[:-1], axes[-1:])), max_side
        )
        if name not in tracker.sides and sum(shape[axis] > 1 for axis in axes) > 2:
            reason = "no product shows its sides, so its last axis is used as the columns"
        if reason:
            reasons[name] = reason
    tables = {name for name in tracker.looked_up - tracker.scanned.keys() if len(shapes[name]) == 2}
    return layouts, reasons, tables
