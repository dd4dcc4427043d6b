"""A traced loss as one flat graph, in which calls, branches and loops have been opened.

A node inside a `scan` stands for all its iterations at once: its shape has one leading axis for
each enclosing loop. A `shard_map` adds such an axis for each of its mesh axes. So the rest of the
analysis knows arrays and operations, and no control flow.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_sam._base import checks, jaxprs
from optax_sam._base.jaxprs import Atom, Equation, Program
from optax_sam._loss.edits import Path, Place

# Operations that only rearrange entries. Traces of different batch sizes may differ in these.
_LAYOUTS = frozenset(
    {"broadcast_in_dim", "reshape", "squeeze", "transpose", "move", "convert_element_type"}
    | {"copy", "name", "pvary", "sharding_constraint", "reshard", "mesh_cast"}
)
_SELECTIONS = frozenset({"slice", "split", "unstack", "rev", "pad", "tile"})
JOINS = frozenset({"concatenate", "stack"})
REARRANGES = _LAYOUTS | _SELECTIONS | JOINS


class Enclosure(NamedTuple):
    """The calls, loops and `shard_map`s around a node."""

    path: Path = ()
    lengths: tuple[int, ...] = ()  # The lengths of the leading axes that loops and meshes add.
    axis_names: tuple[Any, ...] = ()  # For each of those axes, its mesh axis or None.
    call: Equation | None = None
    in_while: bool = False
    is_sealed: bool = False  # Inside a call that cannot be edited, such as a `custom_vjp`.


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """One array. `op` is a primitive's name, or one of those that `Graph` lists."""

    op: str
    operands: list["Node"]
    shape: tuple[int, ...]
    dtype: Any
    scope: Enclosure
    equation: Equation | None = None
    place: Place | None = None
    value: Any = None  # Of a constant.
    # For an operation that `Graph` adds: the result axis to which each axis of each operand goes.
    axes: Sequence[Sequence[int | None]] = ()
    terms: Sequence[Place] = ()  # For a sum onto its first operand, the places of the added terms.
    indices: Sequence["Node"] = ()  # The last operands, if they are the columns of an index.
    has_data: bool = False
    has_derivative: bool = False  # In the parameters. Set only if `Graph` has `backward=True`.
    is_constant: bool = False
    is_range: bool = False  # A constant that is made from `arange` or from an array.
    recipe: int = 0  # A hash of the arithmetic that makes the node, whatever the batch's size.
    source: Any = None  # The nearest node upstream that is more than a rearrangement.

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params if self.equation else {}

    @property
    def is_floating(self) -> bool:
        return bool(jax.dtypes.issubdtype(self.dtype, np.inexact))

    @property
    def is_random(self) -> bool:
        return self.op.startswith("random_")

    @property
    def is_draw(self) -> bool:
        return self.op in ("random_bits", "random_gamma")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def computed_operands(self) -> list["Node"]:
        """The operands, without index columns such as `arange(len(x))` that only locate rows."""
        return [x for x in self.operands if not (x.is_range and x in self.indices)]

    def __post_init__(self) -> None:
        """Derives the node's recipe and flags from its operands'."""
        operands, sources = self.operands, [x.source for x in self.computed_operands]
        self.has_data |= any(x.has_data for x in operands)
        if operands:
            is_smooth = self.is_floating and self.op != "stop_gradient"
            self.has_derivative |= is_smooth and any(x.has_derivative for x in operands)
            self.is_constant = all(x.is_constant for x in operands) and not self.is_random
            self.is_range = self.is_constant and any(x.is_range for x in operands)
        recipes = [x.recipe for x in sources]
        selects = self.op in _SELECTIONS or (self.op in JOINS and len(set(recipes)) == 1)
        if self.op in _LAYOUTS or (selects and operands[0].has_data):
            self.recipe, self.source = operands[0].recipe, operands[0].source
        elif self.op == "dot_general":  # `einsum` orders its products by the operands' sizes.
            self.recipe, self.source = sum(recipes), self
        else:
            numbers = (self.params.get(key) for key in ("y", "k"))  # Of `x**y` and `top_k`.
            self.recipe, self.source = hash((self.op, self.recipe, *numbers, *recipes)), self


def upstream(
    nodes: Iterable[Node], through: Callable[[Node], bool] = lambda _: True, *, ranges: bool = True
) -> set[Node]:
    """The nodes and their ancestors. The search stops at a node for which `through` is false."""
    found = set(nodes)
    pending = list(found)
    while pending:
        if through(node := pending.pop()):
            new = set(node.operands if ranges else node.computed_operands) - found
            found |= new
            pending += new
    return found


class Graph:
    """The nodes that a program's outputs need, in the order in which they are computed.

    Besides primitives there are "input", "constant" and "output"; "move", which passes an array
    into or out of a loop; "carry", "counter", and "last" or "accumulate" for a loop's state;
    "result" for what a sealed call returns; "cotangent" and "gradient" for the two ends of a
    custom backward rule; and "reference" for a mutable array.

    Args:
        program: The traced loss.
        data: The positions of the inputs that hold examples. The parameters come before them.
        backward: Whether to read the backward rules of `custom_vjp` functions too.

    Attributes:
        captured: The tracers that the program takes from closures.
    """

    def __init__(self, program: Program, data: range, *, backward: bool) -> None:
        self.program = program
        self._made: list[Node] = []
        self.captured: dict[int, Node] = {}
        self._gradients: dict[Node, list[Node]] = {}
        self.inputs = [
            self._add("input", [], atom, Enclosure(), recipe=i, has_data=i in data)
            for i, atom in enumerate(program.inputs)
        ]
        for params in self.inputs[: data.start]:
            params.has_derivative = backward
        self.outputs = [
            self._add("output", [x], x, Enclosure(), recipe=i, equation=x.equation)
            for i, x in enumerate(self._run(program, self.inputs, Enclosure()))
        ]
        needed = upstream([*self.outputs, *self.rules_of(upstream(self.outputs))])
        self.nodes = [x for x in self._made if x in needed]
        self.users: dict[Node, list[Node]] = {x: [] for x in self._made}
        for node in self.nodes:
            for operand in node.operands:
                self.users[operand].append(node)

    def rules_of(self, nodes: Collection[Node]) -> list[Node]:
        """The gradients that custom backward rules give, for any calls among the nodes."""
        return [
            x for call, gradients in self._gradients.items() if call in nodes for x in gradients
        ]

    def downstream(
        self, nodes: Iterable[Node], into: Callable[[Node], bool] = lambda _: True
    ) -> set[Node]:
        """The nodes and their descendants. The search skips a node for which `into` is false."""
        found = set(nodes)
        pending = list(found)
        while pending:
            new = {x for x in self.users[pending.pop()] if x not in found and into(x)}
            found |= new
            pending += new
        return found

    def _add(
        self, op: str, operands: Sequence[Node], like: Any, scope: Enclosure, **own: Any
    ) -> Node:
        """A node with the type of `like`, which is a node or a variable in `scope`."""
        is_node = isinstance(like, Node)
        shape = like.shape if is_node else scope.lengths + jaxprs.shape(like)
        dtype = like.dtype if is_node else jaxprs.dtype(like)
        own = {"equation": scope.call, "shape": shape} | own
        node = Node(op, list(operands), dtype=dtype, scope=scope, **own)
        self._made.append(node)
        return node

    def _move(self, x: Node, axes: Sequence[int | None], shape: Any, scope: Enclosure) -> Node:
        return self._add("move", [x], x, scope, shape=tuple(shape), axes=[axes])

    def _enter(self, x: Node, scope: Enclosure, depth: int) -> Node:
        """Broadcasts `x`, which is `depth` loops deep, over the further loops of `scope`."""
        added = len(scope.lengths) - depth
        axes = [axis + added * (axis >= depth) for axis in range(len(x.shape))]
        return self._move(x, axes, scope.lengths + x.shape[depth:], scope) if added else x

    def _constant(self, atom: Atom, value: Any, scope: Enclosure, place: Place | None) -> Node:
        if checks.is_traced(value) or jaxprs.is_reference(atom):
            if (key := id(value)) not in self.captured:
                node = self._add("input", [], atom, Enclosure(), recipe=key, value=value)
                self.captured[key] = node
            return self._enter(self.captured[key], scope, 0)
        own = {"value": value, "place": place, "is_range": bool(jaxprs.shape(atom))}
        return self._add("constant", [], atom, scope, is_constant=True, **own)

    def _run(self, program: Program, inputs: Sequence[Node], outer: Enclosure) -> list[Node]:
        nodes = dict(zip(program.inputs, inputs, strict=True))

        def read(atom: Atom, scope: Enclosure, place: Place | None) -> Node:
            if jaxprs.is_literal(atom) or atom not in nodes:
                value = atom.val if jaxprs.is_literal(atom) else program.constants[atom]
                return self._constant(atom, value, scope, place)
            return nodes[atom]

        for number, equation in enumerate(program.equations):
            path = (*outer.path, number)
            scope = outer._replace(path=path, call=jaxprs.with_line(equation, outer.call))
            places = (Place(path, i, is_operand=True) for i in range(len(equation.invars)))
            operands = [read(x, scope, at) for x, at in zip(equation.invars, places, strict=True)]
            results = self._step(equation, operands, scope)
            nodes.update(zip(equation.outvars, results, strict=True))
        return [read(atom, outer, None) for atom in program.outputs]

    def _call(
        self, body: Program, inputs: Sequence[Node], scope: Enclosure, i: int = 0
    ) -> list[Node]:
        return self._run(body, inputs, scope._replace(path=(*scope.path, i)))

    def _results(
        self, op: str, operands: Iterable[Sequence[Node]], equation: Equation, scope: Enclosure
    ) -> list[Node]:
        return [
            self._add(op, own, atom, scope, equation=equation, place=Place(scope.path, i))
            for i, (own, atom) in enumerate(zip(operands, equation.outvars, strict=False))
        ]

    def _step(self, equation: Equation, operands: list[Node], scope: Enclosure) -> list[Node]:
        op = equation.primitive.name
        if op in ("optimization_barrier", "device_put"):
            return operands
        if op in jaxprs.INLINE_CALLS | jaxprs.CHECKPOINTS | {"xla_metadata_call"}:
            return self._call(jaxprs.body(equation), operands, scope)
        if op == "cond":
            branches = enumerate(jaxprs.inner_programs(equation))
            cases = zip(*(self._call(x, operands[1:], scope, i) for i, x in branches), strict=True)
            return self._results("select_n", ([operands[0], *x] for x in cases), equation, scope)
        if op in ("scan", "while"):
            return (self._scan if op == "scan" else self._while)(equation, operands, scope)
        sealed = scope._replace(is_sealed=True)
        # A custom rule keeps its own copy of closed-over constants, which no edit can change.
        for i in range(equation.params.get("num_consts", 0)):
            if (source := operands[i].source).op == "constant":
                operands[i] = self._constant(equation.invars[i], source.value, sealed, None)
        if op == "shard_map":
            results = self._shard_map(equation, operands, sealed)
        elif called := jaxprs.called(equation):
            results = self._call(called[0], [operands[i] for i in called[1]], sealed)
        else:
            return self._primitive(equation, operands, scope)
        if scope.is_sealed:  # The enclosing call's results stand for these.
            return results
        results = self._results("result", ([x] for x in results), equation, scope)
        positions = [i for i, x in enumerate(operands) if x.has_derivative]
        if positions and jaxprs.uses(Program([], [], [equation], {}), {"custom_vjp_call"}):
            rule = jaxprs.derivative_rule(equation, positions, forward=False)
            seeds = [self._add("cotangent", [x], x, sealed) for x in results if x.is_floating]
            ends = zip(positions, self._call(rule, operands + seeds, sealed, 1), strict=True)
            gradients = [self._add("gradient", [operands[i], x], x, sealed) for i, x in ends]
            self._gradients |= dict.fromkeys(results, gradients)
        return results

    def _primitive(self, equation: Equation, operands: list[Node], scope: Enclosure) -> list[Node]:
        op = equation.primitive.name
        own: dict[str, Any] = {"is_constant": op == "iota", "is_range": op == "iota"}
        if op == "gather" or op.startswith("scatter"):
            index = operands.pop(1)
            last_axis = len(index.shape) - len(index.scope.lengths) - 1
            has_columns = index.op == "concatenate" and index.params["dimension"] == last_axis
            own["indices"] = index.operands if has_columns else [index]
            own["terms"] = [Place(scope.path, 2, is_operand=True)] * (op == "scatter-add")
            operands += own["indices"]
        elif op in ("dynamic_slice", "dynamic_update_slice"):
            own["indices"] = operands[1 + (op != "dynamic_slice") :]
        elif op == "reshape" and (order := equation.params["dimensions"]):  # It transposes first.
            depth, (x,) = len(scope.lengths), operands
            order = [*range(depth), *(depth + axis for axis in order)]
            moved = [order.index(axis) for axis in range(len(order))]
            operands = [self._move(x, moved, [x.shape[axis] for axis in order], scope)]
        elif op == "concatenate":
            operands = [x for x in operands if x.size] or operands
        elif op == "add" and (terms := _terms_of_python_sum(*operands)):
            shape = (*terms[0].shape, len(terms))
            operands = [self._add("stack", terms, terms[0], scope, shape=shape, equation=equation)]
            op, own["axes"] = "reduce_sum", [range(len(shape))]
        elif equation.invars and jaxprs.is_reference(equation.invars[0]) and op != "get":
            # Whoever reads the reference, at any time, may see what is written here.
            operands[0].source.op = "reference"
            operands[0].source.operands += operands[1:]
        return [
            self._add(
                op, operands, atom, scope, equation=equation, place=Place(scope.path, i), **own
            )
            for i, atom in enumerate(equation.outvars)
        ]

    def _scan(self, equation: Equation, operands: list[Node], outer: Enclosure) -> list[Node]:
        (fixed, carried), body = jaxprs.scan_layout(equation), jaxprs.body(equation)
        length, depth = equation.params["length"], len(outer.lengths)
        starts = operands[fixed : fixed + carried]
        scope = outer._replace(
            lengths=(*outer.lengths, length), axis_names=(*outer.axis_names, None)
        )
        carries = []
        for start, atom, end in zip(starts, body.inputs[fixed:], body.outputs, strict=False):
            carry = self._add("carry", [self._enter(start, scope, depth)], atom, scope)
            is_number = start.is_constant and not jaxprs.shape(atom)
            if is_number and jaxprs.counts(body, atom, end) and not equation.params["reverse"]:
                carry.op = "counter"
            carry.is_constant = carry.is_range = carry.op == "counter"
            carry.has_derivative = carry.is_floating and any(x.has_derivative for x in operands)
            carries.append(carry)
        constants = [self._enter(x, scope, depth) for x in operands[:fixed]]
        ends = self._call(body, [*constants, *carries, *operands[fixed + carried :]], scope)

        lasts = []
        for i, (start, carry, end) in enumerate(zip(starts, carries, ends, strict=False)):
            rank = len(start.shape)
            kept, over_loop = range(rank), [*range(depth), rank, *range(depth, rank)]
            if carry.op == "carry":
                carry.operands.append(end)
                carry.axes = [[None if a == depth else a for a in range(rank + 1)]]
            own: dict[str, Any] = {"equation": equation, "place": Place(outer.path, i)}
            if added := _added_to(carry, end):  # Terms that read the carry show as mixing there.
                own |= {"axes": [kept, *[over_loop] * len(added)], "terms": [*added]}
                last = self._add("accumulate", [start, *added.values()], start, outer, **own)
            else:
                last = self._add("last", [end], start, outer, axes=[over_loop], **own)
            lasts.append(last if length else start)
        return lasts + ends[carried:]

    def _while(self, equation: Equation, operands: list[Node], outer: Enclosure) -> list[Node]:
        condition, first, body, second = jaxprs.while_layout(equation)
        scope, count = outer._replace(in_while=True), first + second
        carries = [self._add("carry", [x], x, scope) for x in operands[count:]]
        for carry in carries:
            carry.is_constant = carry.is_range = False
        (proceed,) = self._call(condition, operands[:first] + carries, scope, 0)
        ends = self._call(body, operands[first:count] + carries, scope, 1)
        for carry, end in zip(carries, ends, strict=True):
            carry.operands += [end, proceed]
        return self._results("last", ([x] for x in carries), equation, outer)

    def _shard_map(self, equation: Equation, operands: list[Node], outer: Enclosure) -> list[Node]:
        sizes, in_specs, out_specs = jaxprs.shard_map_layout(equation)
        body, depth = jaxprs.body(equation), len(outer.lengths)
        scope = outer._replace(
            lengths=(*outer.lengths, *sizes.values()), axis_names=(*outer.axis_names, *sizes)
        )

        def split(spec: Sequence[Sequence[Any]], atom: Atom) -> tuple[list[int], tuple[int, ...]]:
            """Splits the sharded axes by device. Returns each axis's body axis, and the shape."""
            shape, axes = scope.lengths + jaxprs.shape(atom), list(range(depth))
            for axis, names in enumerate(spec):
                axes += [*(depth + [*sizes].index(x) for x in names), len(scope.lengths) + axis]
            return axes, tuple(shape[axis] for axis in axes)

        inputs, results = [], []
        for x, spec, atom in zip(operands, in_specs, body.inputs, strict=True):
            axes, shape = split(spec, atom)
            x = self._add("reshape", [x], x, outer, shape=shape)
            inputs.append(self._move(x, axes, scope.lengths + jaxprs.shape(atom), scope))
        ends = zip(self._call(body, inputs, scope), out_specs, body.outputs, strict=True)
        for (x, spec, atom), whole in zip(ends, equation.outvars, strict=True):
            axes, shape = split(spec, atom)
            back = [axes.index(axis) if axis in axes else None for axis in range(len(x.shape))]
            results.append(self._add("reshape", [self._move(x, back, shape, outer)], whole, outer))
        return results


def is_zero(node: Node) -> bool:
    source = node.source
    is_number = source.op == "constant" and not (
        np.shape(source.value) or checks.is_key(source.value)
    )
    return is_number and not np.asarray(source.value)


def _terms_of_python_sum(so_far: Node, term: Node) -> list[Node]:
    """The terms so far if `so_far + term` continues `0 + f(x[0]) + f(x[1]) + ...`, else []."""
    if is_zero(so_far) and not so_far.shape[len(so_far.scope.lengths) :]:
        return [term]
    terms = so_far.operands[0].operands if so_far.op == "reduce_sum" and so_far.axes else []
    is_alike = terms and (terms[0].recipe, terms[0].shape) == (term.recipe, term.shape)
    return [*terms, term] if is_alike else []


def _added_to(carry: Node, end: Node) -> dict[Place, Node] | None:
    """If `end` is `carry` plus terms of the same shape, those terms by place. Otherwise None."""
    if end is carry:
        return {}
    if end.op in ("convert_element_type", "pvary"):
        return _added_to(carry, end.operands[0])
    if end.op in ("add", "add_any") and end.place:
        for position, term in enumerate(end.operands):
            others = _added_to(carry, end.operands[1 - position])
            if others is not None and term.shape == carry.shape:
                return others | {Place(end.place.path, position, is_operand=True): term}
    return None
