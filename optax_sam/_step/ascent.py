"""One batch's or group's step, with a stride, a method's blocks or the second-order term."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_sam._base import leaves, trees
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._batching.objective import Objective
from optax_sam._loss.bound import Pass
from optax_sam._step import formula, response, rounding
from optax_sam._step.method import Memory, Method
from optax_sam._step.response import Response


class SamInfo(NamedTuple):
    """What the last update measured. NaN stands for a value not measured, or not finite.

    Attributes:
        rho: The radius; 0 on a step without an ascent.
        grad_norm: The Euclidean norm of the first gradient, over the perturbed leaves. With `m`,
            the mean over the groups.
        loss: The loss at the unperturbed parameters; with a stride, on the ascent's examples.
            `momentum_sam` gives the perturbed loss, the only one that it evaluates.
        perturbed_loss: The loss on the same examples at the perturbed parameters. A stride does
            not measure it.
    """

    rho: jax.Array
    grad_norm: jax.Array
    loss: jax.Array
    perturbed_loss: jax.Array


class Inputs(NamedTuple):
    """What a step is given, besides the loss. Any of it may be traced."""

    rho: Scalar
    memory: Memory
    ascends: Any = True  # If false, the step takes the plain gradient.
    measures: Any = None  # Whether to measure the ascent's `Response`. None for a fixed radius.


class Wanted(NamedTuple):
    """Which results the caller needs of the plain pass: the whole batch, unperturbed."""

    value: bool = True  # The loss and aux.
    gradient: bool = False  # `update` subtracts it from SAM's gradient when given `grads`.


class Outcome(NamedTuple):
    grads: PyTree
    memory: Memory
    plain: Pass  # The fields that `Wanted` asks for, and the float8 scales.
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
    """A method's step on `whole`. `plain` is the unperturbed pass, if the caller has made it."""
    if plain is None:
        grads = needs_plain_gradient(method, wanted)
        takes_pass = grads or (wanted.value and not method.from_history)
        plain = whole.evaluate(params, aux=wanted.value, grads=grads) if takes_pass else Pass()
    sample = whole.sample(method.stride) if method.stride else whole
    bound = _BoundMethod(method, whole, sample, params, inputs)
    return (
        bound.along_history(plain, wanted) if method.from_history else bound.along_gradient(plain)
    )


class _Perturbed(NamedTuple):
    """What `_BoundMethod.perturb` returns beside the perturbation."""

    state: PyTree  # The next state of the direction and geometry blocks.
    length: Any  # The perturbation's Euclidean norm if the radius adapts, and otherwise `rho`.


class _BoundMethod(NamedTuple):
    """A method, with the batch or group and the parameters of one step."""

    method: Method
    whole: Objective
    sample: Objective  # The examples that the ascent is taken on: all, or a stride's.
    params: PyTree
    inputs: Inputs

    def along_gradient(self, plain: Pass) -> Outcome:
        """The ascent along this batch's gradient, and the descent from there."""
        method, whole, sample, params, (rho, memory, _, measures) = self
        first = sample.evaluate(params) if method.stride else plain
        norm = trees.norm(self.chosen(first.grads))
        is_finite = jnp.isfinite(norm)
        if method.options["mask"] is not None:  # `norm` would miss a NaN in unperturbed leaves.
            is_finite &= jnp.isfinite(first.loss)
        # A ReLU or a mask can hide a NaN of the first pass from the second, so the step is made
        # NaN. A stride's sample that is not finite, or has no labels, only cancels the ascent.
        is_sound: Any = True if method.stride else is_finite

        def unless_cancelled(tree: PyTree, other: PyTree = None) -> PyTree:
            other = jax.tree.map(lambda _: 0, tree) if other is None else other
            return trees.where(is_finite & (norm > 0), tree, other) if method.stride else tree

        def perturb(grads: PyTree) -> tuple[PyTree, Any]:
            eps, *extras = self.perturb_with_correction(grads)
            return unless_cancelled(eps), extras

        passes = formula.two_passes(whole.evaluate, params, rho, first, perturb)
        second, (correction, perturbed) = passes.second, passes.extras
        grads = trees.widen(second.grads)
        if correction is not None:
            grads = trees.add(grads, unless_cancelled(correction(grads)))
        grads, combined = method.combination.update(
            trees.widen(plain.grads), grads, memory.combination_state
        )
        outcome = Outcome(
            trees.nan_unless(is_sound & formula.is_valid(rho, method.options["p"]), grads),
            Memory(unless_cancelled(perturbed.state, memory.perturbation_state), combined),
            plain._replace(scales=(second if plain.grads is None else plain).scales),
            SamInfo._make([unless_cancelled(rho), norm, first.loss, second.loss]),
        )
        if measures is None:
            return outcome
        measured = self.measure(passes, perturbed.length)
        return outcome._replace(
            response=trees.nan_unless(is_sound, unless_cancelled(measured)),
            sketch=None if whole.is_group else response.sketch(self.chosen(first.grads)),
        )

    def along_history(self, plain: Pass, wanted: Wanted) -> Outcome:
        """The ascent along earlier steps' gradients, which takes no first pass."""
        method, whole, _, params, (rho, memory, _, measures) = self
        zeros = Pass(grads=jax.tree.map(jnp.zeros_like, params))
        evaluate = functools.partial(whole.evaluate, aux=wanted.value)
        _, second, _, perturbed = formula.two_passes(evaluate, params, rho, zeros, self.perturb)

        def measure() -> Response:
            first = whole.evaluate(params)
            before, after = self.chosen(first.grads), self.chosen(second.grads)
            measured = response.compare(before, after, perturbed.length, whole)
            return response.judged(measured, (first.loss, second.loss), whole)

        return Outcome(
            trees.nan_unless(formula.is_valid(rho, method.options["p"]), second.grads),
            memory._replace(perturbation_state=self.perturb(second.grads)[1].state),
            second._replace(grads=plain.grads),
            SamInfo._make([rho, jnp.nan, second.loss, second.loss]),
            None if measures is None else response.when(measures, measure, perturbed.length, whole),
        )

    def chosen(self, tree: PyTree) -> PyTree:
        """The leaves of `tree` that are perturbed, in float32 at least."""
        return trees.widen(leaves.restrict(tree, self.method.chosen(self.whole.loss.params)))

    def perturb(self, grads: PyTree) -> tuple[PyTree, _Perturbed]:
        """The perturbation that the method's direction and geometry make of a gradient."""
        method, _, sample, params, (rho, memory, _, measures) = self

        def grad_fn(eps: PyTree) -> PyTree:
            moved = rounding.add(params, eps)
            if method.options["second_order"]:
                return self.chosen(sample.gradient(moved))
            return self.chosen(sample.evaluate(moved).grads)

        unit, state = method.perturbation.update(
            self.chosen(grads),
            memory.perturbation_state,
            self.chosen(params),
            rho=rho,
            grad_fn=grad_fn,
        )
        length = rho
        if measures is not None and not method.has_round_ball:
            length = rho * jnp.sqrt(trees.inner(unit, unit)).astype(jnp.result_type(rho))
        return trees.scale(rho, unit), _Perturbed(state, length)

    def perturb_with_correction(
        self, grads: PyTree
    ) -> tuple[PyTree, Callable[[PyTree], PyTree] | None, _Perturbed]:
        """Returns `(eps, correction, perturbed)`.

        With `second_order`, `correction` maps the second gradient to the term that comes from
        differentiating `eps` in the parameters. Otherwise it is None.
        """
        if not self.method.options["second_order"]:
            eps, perturbed = self.perturb(grads)
            return eps, None, perturbed
        eps, pull_back, perturbed = jax.vjp(
            lambda g, w: self._replace(params=w).perturb(g), grads, self.params, has_aux=True
        )

        def correction(second: PyTree) -> PyTree:
            via_grads, via_params = pull_back(trees.conj(self.chosen(second)))
            return trees.conj(trees.add(self.sample.pull_back(self.params, via_grads), via_params))

        return eps, correction, perturbed

    def measure(self, passes: formula.TwoPasses, length: Any) -> Response:
        """How the ascent changed the gradient, for a radius that adapts."""
        whole, saw_all = self.whole, self.sample is self.whole

        def compare() -> Response:
            # Both gradients must be of the same examples, or their difference is sampling noise.
            after = passes.second if saw_all else self.sample.evaluate(passes.moved)
            before = self.chosen(passes.first.grads)
            return response.compare(before, self.chosen(after.grads), length, whole)

        measured = response.when(self.inputs.measures, compare, length, whole)
        losses = passes.first.loss, passes.second.loss
        return response.judged(measured, losses, whole, saw_all=saw_all)
