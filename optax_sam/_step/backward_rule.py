"""Gives a loss SAM's gradient, for trainers that differentiate a loss themselves.

`attach` keeps every other derivative right. `jax.custom_vjp` cannot see what its functions close
over, and has the loss's cotangent only in the backward pass. So the loss and the step come as
traced programs, whose captured tracers become arguments. The step is cut in two: what does not need
the cotangent runs in the forward pass and gives the value, so that nothing is computed twice.

`substitute` is for a step that changes state. It refuses every other derivative.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.custom_derivatives import SymbolicZero

from optax_sam._base import checks, compiled, jaxprs, trees
from optax_sam._base.jaxprs import Atom, Program
from optax_sam._base.trees import PyTree

Arrays = list[Any]


class _Open(NamedTuple):
    """A program whose captured tracers are given when it runs."""

    program: Program
    places: dict[Atom, int]  # Each tracer's position in the list that `run` is given.

    def run(self, captured: Arrays, operands: Arrays, **changes: Any) -> Arrays:
        constants = self.program.constants | {a: captured[i] for a, i in self.places.items()}
        program = self.program._replace(constants=constants, **changes)
        return compiled.run(functools.partial(jaxprs.evaluate, program), operands)


def _open(programs: Sequence[Program]) -> tuple[list[_Open], Arrays]:
    """Takes the captured tracers out of the programs, and returns them in one shared list."""
    values = [x for program in programs for x in program.constants.values()]
    captured = {id(x): x for x in values if checks.is_traced(x)}
    position = {identity: i for i, identity in enumerate(captured)}

    def one(program: Program) -> _Open:
        places = {a: position[id(x)] for a, x in program.constants.items() if id(x) in position}
        known = {a: x for a, x in program.constants.items() if a not in places}
        return _Open(program._replace(constants=known), places)

    return [one(program) for program in programs], list(captured.values())


class _Halves(NamedTuple):
    early: list[jaxprs.Equation]
    late: list[jaxprs.Equation]
    kept: list[Atom]  # The values that the early equations compute for the late equations.


def _cut(step: Program, count: int) -> _Halves | None:
    """Splits the step at the cotangent, which is its last input.

    Returns None if the first `count` outputs, the loss and aux, depend on the cotangent.
    """
    waiting, early, late = {step.inputs[-1]}, [], []
    for equation in step.equations:
        atoms = [*jaxprs.variables(equation.invars), *equation.outvars]
        # Reads and writes of a reference must stay in order.
        if any(atom in waiting or jaxprs.is_reference(atom) for atom in atoms):
            waiting.update(equation.outvars)
            late.append(equation)
        else:
            early.append(equation)
    if waiting.intersection(jaxprs.variables(step.outputs[:count])):
        return None
    needed = {atom for equation in late for atom in jaxprs.variables(equation.invars)}
    needed.update(jaxprs.variables(step.outputs[count:]))
    return _Halves(early, late, [a for equation in early for a in equation.outvars if a in needed])


def _pull_back(fn: Callable[[Arrays], Arrays], primals: Arrays, cotangents: Arrays) -> Arrays:
    """As `jax.vjp`, for the outputs whose cotangent is not None."""
    used = [i for i, cotangent in enumerate(cotangents) if cotangent is not None]

    def of_used(primals: Arrays) -> Arrays:
        outputs = fn(primals)
        return [outputs[i] for i in used]

    return jax.vjp(of_used, primals)[1]([cotangents[i] for i in used])[0]


def attach(
    value: Program, step: Program, params: Arrays, check: Callable[[list[bool]], None]
) -> Arrays:
    """The outputs of `value`, with `step` as the loss's derivative in `params`.

    Args:
        value: Maps `params` to the loss and the arrays of aux.
        step: Maps `params` and the loss's cotangent to the same outputs, and then the cotangents
            of `params`. Values that only `step` captures, such as `rho`, have no derivative.
        params: The parameters.
        check: Is called with a flag for each parameter: whether it is being differentiated.
    """
    count = len(value.outputs)
    halves = _cut(step, count)
    if halves is None:
        late = jaxprs.prune(step._replace(outputs=step.outputs[count:])).equations
    else:
        late = halves.late
    kept = [] if halves is None else halves.kept
    inputs, outputs = list(step.inputs), list(step.outputs)
    (plain, whole), captured = _open([value, step])

    def primal(params: Arrays, captured: Arrays) -> Arrays:
        return plain.run(captured, params)

    def forward(params: Arrays, captured: Arrays) -> tuple[Arrays, Any]:
        check([x.perturbed for x in params])
        wanted = {i: x.value for i, x in enumerate(captured) if x.perturbed}
        wanted = {i: x for i, x in wanted.items() if trees.is_floating(x)}
        if wanted.keys() - plain.places.values():
            raise TypeError(
                "sam_loss is being differentiated in rho or another of SAM's settings, on which "
                "only its gradient depends. Differentiate sam_grad(loss_fn, rho) for that, or "
                "pass jax.lax.stop_gradient(rho)."
            )
        params, captured = ([x.value for x in xs] for xs in (params, captured))
        if halves is None:
            results = primal(params, captured)
        else:
            early = {"equations": halves.early, "outputs": outputs[:count] + kept}
            results = whole.run(captured, params, inputs=inputs[:-1], **early)
        return results[:count], (params, captured, wanted, results[count:])

    def backward(residuals: Any, cotangents: Arrays) -> tuple[Arrays, Arrays]:
        params, captured, wanted, saved = residuals
        of_loss, *of_aux = (
            None if isinstance(x, SymbolicZero) or not trees.is_floating(x) else x
            for x in cotangents
        )
        terms = []
        if of_loss is not None:
            rest = {"equations": late, "inputs": inputs + kept, "outputs": outputs[count:]}
            terms.append(whole.run(captured, [*params, of_loss, *saved], **rest))
        if any(x is not None for x in of_aux):
            terms.append(_pull_back(lambda w: primal(w, captured), params, [None, *of_aux]))

        def of_wanted(values: Arrays) -> Arrays:
            new = dict(zip(wanted, values, strict=True))
            return primal(params, [new.get(i, x) for i, x in enumerate(captured)])

        others = _pull_back(of_wanted, [*wanted.values()], [of_loss, *of_aux]) if wanted else []
        by_place = dict(zip(wanted, others, strict=True))
        grads = [sum(xs[1:], xs[0]) for xs in zip(*terms, strict=True)] or [None] * len(params)
        return grads, [by_place.get(i) for i in range(len(captured))]

    with_rule = jax.custom_vjp(primal)
    with_rule.defvjp(forward, backward, symbolic_zeros=True)
    return with_rule(params, captured)


def substitute(
    plain: Callable[..., Any], step: Callable[..., Any], fix: str, params: PyTree, *others: Any
) -> Any:
    """`plain(params, *others)`, which is `(loss, aux)`, unless it is being differentiated.

    Then `step(params, *others)` runs in its place, and gives `((loss, aux), grads)`. The step gives
    only the loss's gradient in all of `params`. Any other derivative raises an error with `fix`.
    """

    def forward(params: PyTree, others: compiled.Packed) -> tuple[Any, PyTree]:
        if any(x.perturbed for x in others.arrays):
            raise TypeError(f"The loss is differentiated in more than SAM's parameters. {fix}")
        if not all(x.perturbed for x in jax.tree.leaves(params)):
            raise TypeError(f"The loss is differentiated in only some of SAM's parameters. {fix}")
        params, others = jax.tree.map(lambda x: x.value, (params, others))
        return step(params, *others.unpack())

    def backward(grads: PyTree, cotangents: Any) -> tuple[PyTree, None]:
        of_loss, of_aux = cotangents
        if not all(isinstance(x, SymbolicZero) for x in jax.tree.leaves(of_aux)):
            raise TypeError(f"Another result than the loss is differentiated. {fix}")
        return jax.tree.map(lambda g: (of_loss * g).astype(g.dtype), grads), None

    fn = jax.custom_vjp(lambda params, others: plain(params, *others.unpack()))
    fn.defvjp(forward, backward, symbolic_zeros=True)
    return fn(params, compiled.pack(others))
