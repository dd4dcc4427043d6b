"""Decides which values of a function stay factored, and runs it on many examples at once."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_sam._base import channels_last, jaxprs, trees, varying
from optax_sam._base.trees import PyTree
from optax_sam._factored import costs, fusion, lazy
from optax_sam._factored.interpreter import Form, Interpreter
from optax_sam._factored.lazy import Dense, Lazy, Value
from optax_sam._factored.scope import Scope

# Given a lazy result, the reason why its reduction needs it dense, or "" if it does not.
Objection = Callable[[Lazy], str]


def _one_by_one(fn: Callable[[Any], list[Any]], examples: Any, types: list[Any]) -> list[Any]:
    """`vmap` as a loop. A result whose type is given is shared, and the others are stacked."""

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


class Plan(NamedTuple):
    """A function of one example, traced, with some of its results perhaps lazy."""

    program: jaxprs.Program
    structure: Any
    dense_bytes: int  # The memory of one example's results, were they all dense.
    is_factored: bool
    # For each gradient that the function takes, the form of each leaf, or None for an unused one.
    # It is None if the engine was not allowed.
    gradients: Sequence[Sequence[Form | None]] | None = None
    runs_in_loop: bool = True

    @property
    def results(self) -> PyTree:
        """One example's results, as types."""
        return jax.tree.unflatten(self.structure, [atom.aval for atom in self.program.outputs])

    @property
    def bytes_per_example(self) -> int:
        inputs, results = self.program.inputs, self.results
        most, _ = costs.peak(self.program, [True] * len(inputs))
        returned = sum(map(lazy.bytes_per_example, jax.tree.leaves(results, is_leaf=lazy.is_lazy)))
        return max(most, returned) + trees.size_in_bytes([atom.aval for atom in inputs])

    @property
    def operations(self) -> int:
        return costs.operations(self.program)

    @property
    def acts_on_the_outside(self) -> bool:
        """Whether each example must run exactly once."""
        return jaxprs.acts_on_the_outside(self.program)

    def run(self, examples: PyTree) -> PyTree:
        """The results for `examples`, which have a leading axis; so has all but what is shared."""
        leaves = jax.tree.leaves(examples)
        axes = lazy.leaf_axes(self.results)
        return jax.tree.unflatten(self.structure, self._run(leaves, axes))

    def _run(self, leaves: list[jax.Array], axes: list[int | None]) -> list[Any]:
        count = len(leaves[0])

        def one(leaves: list[jax.Array], in_vmap: bool = False) -> list[Any]:
            in_loop = self.runs_in_loop or (count > 1 and not in_vmap)
            return channels_last.evaluate(self.program, leaves, in_loop=in_loop, in_vmap=in_vmap)

        if count == 1:  # Even so, vmap would turn each `cond` into both of its branches.
            results = one([x[0] for x in leaves])
            return jax.vmap(lambda: results, out_axes=axes, axis_size=1)()
        if not self.acts_on_the_outside:
            # The program has been traced, so what fails here is some primitive's batching rule.
            # Traced apart, the attempt leaves nothing behind.
            mapped = jax.jit(jax.vmap(functools.partial(one, in_vmap=True), out_axes=axes))
            try:
                mapped.trace(leaves)
            except Exception:
                pass
            else:
                return mapped(leaves)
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
) -> tuple[Plan, Plan]:
    """Traces `fn(example)`, which returns results that may stay lazy and results that may not.

    The former are a tuple of trees, with one entry of `objections` for each.

    Returns:
        The plan that runs `fn` as it stands, and the one that factors what it can.
    """
    program, structure = jaxprs.trace(fn, example)
    size = trees.size_in_bytes([atom.aval for atom in program.outputs])
    plain = Plan(jaxprs.prune(program), structure, size, is_factored=False)
    if not factored:
        return plain, plain

    parts = zip(structure.children()[0].children(), objections, strict=True)
    leaf_objections = [objection for part, objection in parts for _ in range(part.num_leaves)]
    may_stay_lazy = len(leaf_objections)
    # A result that is a gradient has been marked as one.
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
                return value.anonymous.map(lambda x: x, lambda term: term.replace(cancels=None))
            return engine.as_array(value, program.outputs[position], reason)

        values = engine.run(scope, [Dense(x, varies=True) for x in jax.tree.leaves(example)], ())
        return jax.tree.unflatten(structure, [finish(*pair) for pair in enumerate(values)])

    refusals: dict[Hashable, str] = {}
    while True:
        engine = Interpreter(refusals, may_shrink=scope.may_shrink)
        rewritten, lazy_structure = jaxprs.trace(functools.partial(interpret, engine), example)
        if len(engine.refusals) == len(refusals):
            break
        refusals = engine.refusals
    is_factored = bool(engine.started - refusals.keys())
    rewritten = jaxprs.prune(rewritten)
    rewritten = fusion.fuse(rewritten) if scope.may_shrink else rewritten
    gradients = [
        [engine.gradients.get(equation.outvars[0]) for equation in leaves]
        for inner in jaxprs.walk(program)
        for is_gradient, leaves in itertools.groupby(inner.equations, jaxprs.marks_gradient)
        if is_gradient
    ]
    plan = Plan(rewritten, lazy_structure, size, is_factored, gradients)
    return plain._replace(gradients=gradients), plan
