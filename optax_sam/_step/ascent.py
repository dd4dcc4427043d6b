"""One ascent of a method, on a whole batch or on one group: its parts around the formula."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_sam._base import channels_last, float8, leaves, trees, varying
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._batching import stride
from optax_sam._batching.objective import Objective
from optax_sam._loss.bound import Pass
from optax_sam._step import formula, options, radius, rounding, sketch
from optax_sam._step.method import Memory, Method


class Inputs(NamedTuple):
    """What a step is given, besides the loss."""

    rho: Scalar
    memory: Memory
    first: Pass | None = None  # The first pass, if the caller has made it.
    # Whether a method that takes no first gradient takes one now, for an automatic radius.
    measures: Any = False


class Outcome(NamedTuple):
    """A step's results. What the step did not measure is None."""

    grads: PyTree
    memory: Memory
    aux: PyTree = None
    loss: jax.Array | None = None
    perturbed_loss: jax.Array | None = None
    grad_norm: jax.Array | None = None
    response: radius.Response | None = None
    share: Any = None  # With a stride, the part of the weight that `loss` and `aux` speak of.
    sketch: jax.Array | None = None  # Of the whole batch's first gradient.


class _Ascent(NamedTuple):
    """A method's perturbation on one objective."""

    method: Method
    objective: Objective
    inputs: Inputs

    def chosen(self, tree: PyTree) -> PyTree:
        """The leaves that are perturbed, widened."""
        return trees.widen(leaves.restrict(tree, self.method.chosen(self.objective.loss.params)))

    def perturb(self, grads: PyTree, params: PyTree) -> tuple[PyTree, tuple[PyTree, Any]]:
        """The perturbation, and then the parts' next state and the perturbation's length."""

        def grad_fn(eps: PyTree) -> PyTree:
            moved = rounding.add(params, eps)
            if self.method.options["second_order"]:
                return self.chosen(self.objective.gradient(moved))
            return self.chosen(self.objective.evaluate(moved).grads)

        rho, state = self.inputs.rho, self.inputs.memory.perturbation_state
        unit, state = self.method.perturbation.update(
            self.chosen(grads), state, self.chosen(params), rho=rho, grad_fn=grad_fn
        )
        length = rho
        if self.method.is_automatic and not self.method.has_round_ball:
            length = rho * jnp.sqrt(trees.inner(unit, unit)).astype(jnp.result_type(rho))
        return trees.scale(rho, unit), (state, length)


def ascend(method: Method, objective: Objective, params: PyTree, inputs: Inputs) -> Outcome:
    """The ascent from the trainable `params`, and the gradient from there."""
    if method.from_history:
        return _from_history(_Ascent(method, objective, inputs), params)
    split = stride.split(objective, method.options["ascent_stride"])
    ascent = _Ascent(method, split.chosen, inputs)

    def first_pass(params: PyTree) -> Pass:
        return inputs.first or split.chosen.evaluate(params, keep_aux=True)

    def perturbation(grads: PyTree) -> tuple[PyTree, Any]:
        if not method.options["second_order"]:
            eps, extras = ascent.perturb(grads, params)
            return eps, (*extras, None)
        eps, pull_back, extras = jax.vjp(ascent.perturb, grads, params, has_aux=True)
        return eps, (*extras, pull_back)

    def second_pass(moved: PyTree) -> tuple[Pass, list[PyTree]]:
        """The pass over all examples, and its parts' gradients, the first pass's part first."""
        if not method.is_automatic or split.rest is None:
            whole = objective.evaluate(moved)
            return whole, [whole.grads]
        # On other examples than the first gradient's, the change would be sampling noise.
        own, rest = split.chosen.evaluate(moved), split.rest.evaluate(moved)
        return trees.add(trees.scale(split.share, own), rest, 1 - split.share), [
            own.grads,
            rest.grads,
        ]

    first, (second, (own, *rest)), (state, length, pull_back) = formula.two_passes(
        params, first_pass, perturbation, second_pass
    )
    grads = trees.widen(second.grads)
    if pull_back is not None:
        via_grads, via_params = pull_back(trees.conj(ascent.chosen(grads)))
        correction = trees.add(split.chosen.pull_back(params, via_grads), via_params)
        grads = trees.add(grads, trees.conj(correction))
    before, after = float8.zero_scales((trees.widen(first.grads), grads))
    grads, combined = method.combination.update(before, after, inputs.memory.combination_state)

    grad_norm = trees.norm(ascent.chosen(first.grads))
    ok, response, seen = _is_sound(ascent, first, grad_norm), None, None
    if method.is_automatic:
        compared = ascent.chosen(first.grads), ascent.chosen(own)
        if objective.is_group:
            response = radius.measure_group(*compared, grad_norm, length)
        else:
            # The response shows a NaN in what it compares. To look at the result instead would
            # keep the compiler from fusing it into the optimizer's update.
            unseen = grads if pull_back else (leaves.complement(own, compared[1]), rest)
            response = radius.measure(*compared, grad_norm, length)
            response = trees.nan_unless(ok & trees.all_finite(unseen), response)
            seen = sketch.of(compared[0])
    grads = float8.with_scales(trees.nan_unless(ok, grads), first.grads)
    share = None if method.options["ascent_stride"] is None else split.share
    readings = first.loss, second.loss, grad_norm, response, share, seen
    return Outcome(grads, Memory(state, combined), first.aux, *readings)


def _is_sound(ascent: _Ascent, first: Pass, grad_norm: jax.Array) -> jax.Array:
    """A ReLU or a mask can hide a NaN of the first pass from the second."""
    settings = ascent.method.options
    ok = jnp.isfinite(grad_norm) & options.is_valid_rho(ascent.inputs.rho)
    if settings["mask"] is not None:
        # To look at the other leaves' gradients is to compute them, unless the caller has.
        unused = leaves.complement(first.grads, ascent.chosen(first.grads))
        ok &= trees.all_finite(first.loss if ascent.inputs.first is None else unused)
    return ok & (jnp.asarray(settings["p"]) >= 1)


def _from_history(ascent: _Ascent, params: PyTree) -> Outcome:
    """The ascent along earlier steps' gradients, with the one pass that it takes."""
    method, objective, inputs = ascent
    _, second, (_, length) = formula.two_passes(
        params,
        lambda params: Pass(None, None, jax.tree.map(jnp.zeros_like, params)),
        lambda grads: ascent.perturb(grads, params),
        lambda moved: objective.evaluate(moved, keep_aux=True),
    )
    _, (state, _) = ascent.perturb(second.grads, params)

    def measure() -> radius.Response:
        first = ascent.chosen(objective.evaluate(params).grads)
        return radius.measure(first, ascent.chosen(second.grads), trees.norm(first), length)

    response = None
    if method.is_automatic:
        zero = jnp.zeros((), trees.real_dtype(ascent.chosen(params)))
        axes = varying.axes_of((second.grads, length))
        response = jax.lax.cond(
            inputs.measures,
            lambda: varying.over(axes, channels_last.call(measure)),
            lambda: varying.over(axes, radius.Response(zero, zero, length)),
        )
    grads = trees.nan_unless(options.is_valid_rho(inputs.rho), second.grads)
    grads = float8.with_scales(grads, second.grads)
    memory = inputs.memory._replace(perturbation_state=state)
    return Outcome(grads, memory, second.aux, second.loss, second.loss, response=response)
