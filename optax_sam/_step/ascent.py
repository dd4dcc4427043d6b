"""SAM's formula, `grad(loss)(params + eps_hat(grad(loss)(params)))`, with a method's own parts."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_sam._base import leaves, trees
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._batching import stride
from optax_sam._batching.objective import Objective
from optax_sam._loss.bound import Pass
from optax_sam._step import observation, options, rounding, sketch
from optax_sam._step.method import Memory, Method
from optax_sam._step.record import SamInfo
from optax_sam._step.response import Response


class Inputs(NamedTuple):
    """What a step is given, besides the loss."""

    rho: Scalar
    memory: Memory
    ascends: Any = True  # It may be traced, as may the next.
    measures: Any = None  # Whether to measure the response. None if no step ever does.


class Wanted(NamedTuple):
    """What the caller uses of the plain call on the whole batch."""

    value: bool = True
    gradient: bool = False


class Outcome(NamedTuple):
    grads: PyTree
    memory: Memory
    plain: Pass  # As much of it as is wanted, and the float8 scales.
    info: SamInfo
    response: Response | None = None
    sketch: jax.Array | None = None  # Of the first gradient.


def needs_plain_gradient(method: Method, wanted: Wanted) -> bool:
    return wanted.gradient or method.combines or not (method.stride or method.from_history)


def ascend(
    method: Method,
    whole: Objective,
    params: PyTree,
    inputs: Inputs,
    wanted: Wanted,
    plain: Pass | None = None,
) -> Outcome:
    """The ascent from `params`, and the gradient from there. The caller may have `plain`."""
    if plain is None:
        grads = needs_plain_gradient(method, wanted)
        takes_pass = grads or (wanted.value and not method.from_history)
        plain = whole.evaluate(params, aux=wanted.value, grads=grads) if takes_pass else Pass()
    ascent = _Ascent(method, whole, params, inputs)
    if method.from_history:
        return ascent.from_history(wanted, plain)

    start = ascent.start(plain)
    eps, correction, (state, length) = ascent.perturbation(start)
    moved = rounding.add(params, start.or_zeros(eps))
    second = whole.evaluate(moved)

    grads = trees.widen(second.grads)
    if correction is not None:
        grads = trees.add(grads, start.or_zeros(correction(grads)))
    old = inputs.memory
    grads, combined = method.combination.update(trees.widen(plain.grads), grads, old[1])
    return Outcome(
        trees.nan_unless(start.is_sound & ascent.has_valid_options(), grads),
        Memory(start.or_else(state, old[0]), combined),
        plain._replace(scales=(second if plain.grads is None else plain).scales),
        SamInfo._make([*start.or_zeros((inputs.rho, start.norm)), start.first.loss, second.loss]),
        *(() if inputs.measures is None else ascent.observe(start, moved, second, length)),
    )


class _Start(NamedTuple):
    """The pass from which the ascent is taken."""

    objective: Objective
    first: Pass
    norm: jax.Array  # Of its gradient, over the perturbed leaves.
    ascends: Any  # If not, the step takes the plain gradient.
    is_sound: Any  # If not, the step is NaN.

    def or_else(self, tree: PyTree, other: PyTree) -> PyTree:
        return tree if self.ascends is True else trees.where(self.ascends, tree, other)

    def or_zeros(self, tree: PyTree) -> PyTree:
        return self.or_else(tree, jax.tree.map(lambda _: 0, tree))


class _Ascent(NamedTuple):
    method: Method
    whole: Objective
    params: PyTree
    inputs: Inputs

    def chosen(self, tree: PyTree) -> PyTree:
        """The leaves that are perturbed, widened."""
        return trees.widen(leaves.restrict(tree, self.method.chosen(self.whole.loss.params)))

    def has_valid_options(self) -> jax.Array:
        return options.is_valid_rho(self.inputs.rho) & (jnp.asarray(self.method.options["p"]) >= 1)

    def start(self, plain: Pass) -> _Start:
        n = self.method.stride
        objective = stride.sample(self.whole, n) if n else self.whole
        first = objective.evaluate(self.params) if n else plain
        norm = trees.norm(self.chosen(first.grads))
        is_finite = jnp.isfinite(norm)
        if self.method.options["mask"] is not None:  # Its other gradients are never computed.
            is_finite &= jnp.isfinite(first.loss)
        if n:  # A sample that has no labels or is not finite says nothing against the batch.
            return _Start(objective, first, norm, ascends=is_finite & (norm > 0), is_sound=True)
        # A ReLU or a mask can hide a NaN of the first pass from the second.
        return _Start(objective, first, norm, ascends=True, is_sound=is_finite)

    def perturb(
        self, objective: Objective, grads: PyTree, params: PyTree
    ) -> tuple[PyTree, tuple[PyTree, Any]]:
        """The perturbation, and then the parts' next state and the perturbation's length."""

        def grad_fn(eps: PyTree) -> PyTree:
            moved = rounding.add(params, eps)
            if self.method.options["second_order"]:
                return self.chosen(objective.gradient(moved))
            return self.chosen(objective.evaluate(moved).grads)

        rho, state = self.inputs.rho, self.inputs.memory.perturbation_state
        unit, state = self.method.perturbation.update(
            self.chosen(grads), state, self.chosen(params), rho=rho, grad_fn=grad_fn
        )
        length = rho
        if self.inputs.measures is not None and not self.method.has_round_ball:
            length = rho * jnp.sqrt(trees.inner(unit, unit)).astype(jnp.result_type(rho))
        return trees.scale(rho, unit), (state, length)

    def perturbation(self, start: _Start) -> tuple[PyTree, Any, tuple[PyTree, Any]]:
        """As `perturb`. In between, the map from the second gradient to its second-order term."""
        perturb = functools.partial(self.perturb, start.objective)
        if not self.method.options["second_order"]:
            eps, extras = perturb(start.first.grads, self.params)
            return eps, None, extras
        eps, pull_back, extras = jax.vjp(perturb, start.first.grads, self.params, has_aux=True)

        def correction(grads: PyTree) -> PyTree:
            via_grads, via_params = pull_back(trees.conj(self.chosen(grads)))
            product = start.objective.pull_back(self.params, via_grads)
            return trees.conj(trees.add(product, via_params))

        return eps, correction, extras

    def observe(self, start: _Start, moved: PyTree, second: Pass, length: Any) -> tuple[Any, Any]:
        """The response, and the sketch of the first gradient."""
        before, saw_all = self.chosen(start.first.grads), start.objective is self.whole

        def measure() -> Response:
            # On other examples than the first gradient's, the change would be sampling noise.
            after = second if saw_all else start.objective.evaluate(moved)
            return observation.compare(before, self.chosen(after.grads), length, self.whole)

        measured = observation.when(self.inputs.measures, measure, length, self.whole)
        losses = start.first.loss, second.loss
        measured = observation.judged(measured, losses, self.whole, saw_all=saw_all)
        measured = trees.nan_unless(start.is_sound, start.or_zeros(measured))
        return measured, None if self.whole.is_group else sketch.of(before)

    def from_history(self, wanted: Wanted, plain: Pass) -> Outcome:
        """The ascent along earlier steps' gradients, with the one pass that it takes."""
        _, whole, params, inputs = self
        eps, (_, length) = self.perturb(whole, jax.tree.map(jnp.zeros_like, params), params)
        second = whole.evaluate(rounding.add(params, eps), aux=wanted.value)
        _, (state, _) = self.perturb(whole, second.grads, params)

        def measure() -> Response:
            first = whole.evaluate(params)
            before, after = self.chosen(first.grads), self.chosen(second.grads)
            measured = observation.compare(before, after, length, whole)
            return observation.judged(measured, (first.loss, second.loss), whole)

        measures = inputs.measures
        return Outcome(
            trees.nan_unless(self.has_valid_options(), second.grads),
            inputs.memory._replace(perturbation_state=state),
            second._replace(grads=plain.grads),
            SamInfo._make([inputs.rho, jnp.nan, second.loss, second.loss]),
            None if measures is None else observation.when(measures, measure, length, whole),
        )
