"""Decides which values of a function stay factored, and runs it on many examples at once."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_sam._base import channels_last, constraints, flow, jaxprs, trees, varying
from optax_sam._base.trees import PyTree
from optax_sam._factored import fusion, lazy, low_rank
from optax_sam._factored.interpreter import Form, Interpreter
from optax_sam._factored.lazy import Dense, Lazy, Value
from optax_sam._factored.scope import Scope

Peak = tuple[int, list[bool]]
# Given a lazy result, the reason why its reduction needs it dense, or "" if it does not.
Objection = Callable[[Lazy], str]


def _operations(program: jaxprs.Program) -> int:
    """Counts multiplications in matrix products and convolutions, outside `cond` and `while`."""

    def count(equation: jaxprs.Equation) -> int:
        name, params = equation.primitive.name, equation.params
        if name in jaxprs.CALLS or name == "scan":
            return params.get("length", 1) * _operations(jaxprs.body(equation))
        if name not in flow.LAYERS:
            return 0
        kernel, numbers = jaxprs.shape(equation.invars[1]), params["dimension_numbers"]
        summed = numbers[0][1] if name == "dot_general" else numbers.rhs_spec[1:]
        return math.prod([*jaxprs.shape(equation.outvars[0]), *(kernel[axis] for axis in summed)])

    return sum(map(count, program.equations))


def _cached_peak(
    program: jaxprs.Program, varies: Sequence[bool], known: dict | None = None
) -> Peak:
    """The most bytes of varying intermediate values alive at once, and which outputs vary."""
    known = {} if known is None else known  # Identical layers share their inner programs.
    key = id(program.equations), *varies
    if key not in known:
        known[key] = _peak(program, varies, known)
    return known[key]


def _peak(program: jaxprs.Program, varies: Sequence[bool], known: dict) -> Peak:
    program = jaxprs.prune(program)
    varying = {atom for atom, flag in zip(program.inputs, varies, strict=True) if flag}
    last_use = {
        atom: position
        for position, equation in enumerate(program.equations)
        for atom in jaxprs.variables(equation.invars)
    }
    last_use.update(dict.fromkeys(jaxprs.variables(program.outputs), len(program.equations)))

    def flags(atoms: Sequence[jaxprs.Atom]) -> list[bool]:
        return [not jaxprs.is_literal(atom) and atom in varying for atom in atoms]

    alive: dict[jaxprs.Atom, int] = {}
    held = most = 0
    for position, equation in enumerate(program.equations):
        inner, outputs = _inside(equation, flags(equation.invars), known)
        for atom, flag in zip(equation.outvars, outputs, strict=True):
            if flag and atom in last_use:
                varying.add(atom)
                alive[atom] = trees.size_in_bytes(atom.aval)
                held += alive[atom]
        most = max(most, held + inner)
        held -= sum(
            alive.pop(atom, 0)
            for atom in jaxprs.variables(equation.invars)
            if last_use[atom] == position
        )
    return most, flags(program.outputs)


def _inside(equation: jaxprs.Equation, varies: list[bool], known: dict) -> Peak:
    """The bytes that an equation needs beyond its results, and which of those vary."""
    name = equation.primitive.name
    if not any(varies):
        return 0, [False] * len(equation.outvars)
    if name == "optimization_barrier":
        return 0, varies
    if name == "scan":
        constants, carried = jaxprs.scan_layout(equation)
        varies[constants : constants + carried] = [True] * carried
        most, outputs = _cached_peak(jaxprs.body(equation), varies, known)
        return most, [True] * carried + outputs[carried:]
    if name in jaxprs.CALLS:
        most, outputs = _cached_peak(jaxprs.body(equation), varies, known)
        return max(0, most - trees.size_in_bytes([atom.aval for atom in equation.outvars])), outputs
    inner = [
        _cached_peak(p, [True] * len(p.inputs), known)[0] for p in jaxprs.inner_programs(equation)
    ]
    return max(inner, default=0), [True] * len(equation.outvars)


def _one_by_one(fn: Callable[[Any], list[Any]], examples: Any, types: list[Any]) -> list[Any]:
    """`vmap` as a loop. Results whose entry in `types` is None are stacked. The rest are shared."""

    def step(_: list[Any], example: Any) -> tuple[list[Any], list[Any]]:
        pairs = list(zip(fn(example), types, strict=True))
        return [x for x, t in pairs if t is not None], [x for x, t in pairs if t is None]

    zeros = [
        varying.over(varying.of_type(t), jnp.zeros(t.shape, t.dtype))
        for t in types
        if t is not None
    ]
    shared, stacked = map(iter, jax.lax.scan(step, zeros, examples))
    return [next(stacked if t is None else shared) for t in types]


def _narrowed(program: jaxprs.Program, count: int) -> jaxprs.Program:
    """Drops a final cast from bfloat16 to float32 of matrices among the first `count` results."""
    makers = {atom: equation for equation in program.equations for atom in equation.outvars}

    def narrow(result: jaxprs.Atom) -> jaxprs.Atom:
        atom = result
        while not jaxprs.is_literal(atom) and atom in makers and jaxprs.dtype(atom) == jnp.float32:
            if makers[atom].primitive.name not in ("name", "convert_element_type"):
                break
            atom = makers[atom].invars[0]
        return (
            atom if jaxprs.dtype(atom) == jnp.bfloat16 and len(jaxprs.shape(atom)) > 1 else result
        )

    return program._replace(
        outputs=[*map(narrow, program.outputs[:count]), *program.outputs[count:]]
    )


class Plan(NamedTuple):
    """A function of one example, traced, with some of its results perhaps lazy.

    The program returns `(results that may be lazy, dense results, is_doubtful or None)`. If
    `is_doubtful` is true, the results may be inaccurate, and the plain plan must redo the example.
    """

    program: jaxprs.Program
    structure: Any
    dense_bytes: int  # The memory of one example's results, were they all dense.
    is_factored: bool
    # For each gradient that the function takes, the form of each leaf, or None for an unused one.
    # The field is None if the plan was made with `factored=False`.
    gradients: Sequence[Sequence[Form | None]] | None = None
    runs_in_loop: bool = True

    @property
    def results(self) -> PyTree:
        """One example's results, as types."""
        return jax.tree.unflatten(self.structure, [atom.aval for atom in self.program.outputs])

    @property
    def bytes_per_example(self) -> int:
        inputs, results = self.program.inputs, self.results
        most, _ = _cached_peak(self.program, [True] * len(inputs))
        returned = sum(map(lazy.bytes_per_example, jax.tree.leaves(results, is_leaf=lazy.is_lazy)))
        return max(most, returned) + trees.size_in_bytes([atom.aval for atom in inputs])

    @property
    def operations(self) -> int:
        return _operations(self.program)

    @property
    def acts_on_the_outside(self) -> bool:
        """Whether each example must run exactly once."""
        return jaxprs.acts_on_the_outside(self.program)

    def run(self, examples: PyTree) -> PyTree:
        """Maps the plan over the leading axis of `examples`. Shared arrays do not get that axis."""
        leaves = jax.tree.leaves(examples)
        axes = lazy.leaf_axes(self.results)
        return jax.tree.unflatten(self.structure, self._run(leaves, axes))

    def _run(self, leaves: list[jax.Array], axes: list[int | None]) -> list[Any]:
        count, size = leaves[0].shape[:2]

        def one(leaves: list[jax.Array], in_vmap: bool = False) -> list[Any]:
            in_loop = self.runs_in_loop or (count > 1 and not in_vmap)
            program = self.program if in_vmap else constraints.fit(self.program, size)
            return channels_last.evaluate(program, leaves, in_loop=in_loop, in_vmap=in_vmap)

        if count == 1:  # Even for one example, `vmap` would run both branches of each `cond`.
            results = one([x[0] for x in leaves])
            return jax.vmap(lambda: results, out_axes=axes, axis_size=1)()
        if not self.acts_on_the_outside:
            mapped = jax.vmap(functools.partial(one, in_vmap=True), out_axes=axes)
            try:
                program, _ = jaxprs.trace(mapped, leaves)
            except Exception:  # It traced without `vmap`, so some primitive cannot be batched.
                pass
            else:
                return jaxprs.evaluate(constraints.fit(program, size, count), leaves)
        pairs = zip(self.program.outputs, axes, strict=True)
        return _one_by_one(
            one, leaves, [atom.aval if axis is None else None for atom, axis in pairs]
        )


def make_plan(
    fn: Callable[[PyTree], tuple[PyTree, PyTree]],
    example: PyTree,
    *,
    factored: bool = True,
    objections: Sequence[Objection | None],
    may_doubt: bool = True,
) -> tuple[Plan, Plan]:
    """Traces `fn(example)`, which returns results that may stay lazy and results that may not.

    The first are a tuple of trees. For each tree, `objections` has None or a function that says why
    a leaf must be dense. `may_doubt` says that the caller can redo an inaccurate example densely.

    Returns:
        The plan that runs `fn` as it stands, and the one that factors what it can.
    """
    program, structure = jaxprs.trace(lambda example: (*fn(example), None), example)
    size = trees.size_in_bytes([atom.aval for atom in program.outputs])
    plain = Plan(jaxprs.prune(program), structure, size, is_factored=False)
    if not factored:
        return plain, plain

    kinds = zip(structure.children()[0].children(), objections, strict=True)
    leaf_objections = [objection for kind, objection in kinds for _ in range(kind.num_leaves)]
    may_stay_lazy = len(leaf_objections)
    # No output is declared a gradient: `jaxprs.mark_gradient` has marked them in the program.
    scope = Scope(program, [True] * len(program.inputs), [False] * len(program.outputs))

    def interpret(engine: Interpreter, example: PyTree) -> PyTree:
        def finish(position: int, value: Value) -> Any:
            value = engine.settle(value, program.outputs[position])
            constant = isinstance(value, Dense) and not value.varies and jnp.ndim(value.array) > 1
            if constant and position < may_stay_lazy:  # One copy then serves every example.
                value = lazy.of_shared(jnp.asarray(lazy.to_array(value)))
            reason = "it is returned for each example"
            if isinstance(value, Lazy) and position < may_stay_lazy:
                objection = leaf_objections[position]
                reason = value.too_large or (objection(value) if objection else "")
            if isinstance(value, Lazy) and not reason:
                terms = tuple(map(low_rank.canonical, low_rank.merge(value.terms)))
                is_scaled = not all(low_rank.is_ones(term.scales) for term in value.terms)
                return value.anonymous.replace(terms=terms, steps=value.steps, is_scaled=is_scaled)
            return engine.as_array(value, program.outputs[position], reason)

        values = engine.run(scope, [Dense(x, varies=True) for x in jax.tree.leaves(example)], ())
        results = jax.tree.unflatten(structure, [finish(*pair) for pair in enumerate(values)])
        is_doubtful = functools.reduce(jnp.logical_or, engine.doubts) if engine.doubts else None
        return *results[:2], is_doubtful

    refusals: dict[Hashable, str] = {}
    while True:
        engine = Interpreter(refusals, may_shrink=scope.may_shrink, may_doubt=may_doubt)
        rewritten, lazy_structure = jaxprs.trace(functools.partial(interpret, engine), example)
        if len(engine.refusals) == len(refusals):
            break
        refusals = engine.refusals
    is_factored = bool(engine.started - refusals.keys())
    rewritten = _narrowed(rewritten, lazy_structure.children()[0].num_leaves)
    rewritten = fusion.fuse(jaxprs.prune(rewritten))
    gradients = [
        [engine.gradients.get(equation.outvars[0]) for equation in leaves]
        for inner in jaxprs.walk(program)
        for is_gradient, leaves in itertools.groupby(inner.equations, jaxprs.marks_gradient)
        if is_gradient
    ]
    plan = Plan(rewritten, lazy_structure, size, is_factored, gradients)
    return plain._replace(gradients=gradients), plan
