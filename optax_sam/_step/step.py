"""One step of a method: plain SAM, or SAM with groups, meshes and skipped ascents."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from optax_sam._base import channels_last, checks, compiled, devices, leaves, trees
from optax_sam._base.trees import PyTree
from optax_sam._batching import aux_data, explicit, objective
from optax_sam._batching.cut import MODES
from optax_sam._batching.objective import Objective
from optax_sam._loss import bound, refusals
from optax_sam._loss.bound import Loss, Pass
from optax_sam._loss.call import Call
from optax_sam._loss.settings import Settings
from optax_sam._step import formula, response
from optax_sam._step.ascent import Inputs, Outcome, SamInfo, Wanted, ascend, needs_plain_gradient
from optax_sam._step.method import Method, descending


def step(method: Method, call: Call, settings: Settings, inputs: Inputs, wanted: Wanted) -> Outcome:
    """One step. Its gradient covers the `descending` leaves, and is conjugated to point uphill."""
    method.warn_of_rounding(call.params)
    if not (method.is_plain and inputs.ascends is True and inputs.measures is None):
        return _with_options(method, call, settings, inputs, wanted)

    whole, params = _bind(method, call, settings, wanted)
    evaluate = functools.partial(whole.evaluate, aux=wanted.value)
    first, second, *_ = formula.two_passes(evaluate, params, inputs.rho)
    # A ReLU can hide a NaN of the first pass from the second.
    norm = trees.norm(first.grads)
    grads = trees.nan_unless(jnp.isfinite(norm) & formula.is_valid(inputs.rho), second.grads)
    info = SamInfo._make([inputs.rho, norm, first.loss, second.loss])
    outcome = Outcome(grads, inputs.memory, _finished(whole, first, wanted), info)
    return _cast_outcome(outcome, whole.loss, params, inputs)


def value(method: Method, call: Call, settings: Settings) -> tuple[jax.Array, PyTree]:
    """The loss and aux that a step returns, from the forward pass alone."""

    def run(call: Call) -> tuple[jax.Array, PyTree]:
        (whole, params), m = _bind(method, call, settings, Wanted()), method.options["m"]
        forward = functools.partial(Objective.evaluate, params=params, aux=True, grads=False)
        result = whole.over_groups(forward, Pass("mean", MODES), m, params) if m else forward(whole)
        return result.loss, whole.finish(result.aux)

    return explicit.with_auto_axes(run, (call,), PartitionSpec) if method.cuts_batch else run(call)


def returned(outcome: Outcome, grads: PyTree, params: PyTree) -> PyTree:
    """A tree like `params`: `grads`, the float8 scales' next values, and zeros for the rest."""
    return leaves.fill_zeros(leaves.merge(outcome.plain.scales, grads), params)


def _bind(
    method: Method, call: Call, settings: Settings, wanted: Wanted
) -> tuple[Objective, PyTree]:
    """The objective of the whole batch, and the parameters in which to differentiate it."""
    mesh = devices.find(settings.axis_name, call._replace(params=None))
    loss = bound.bind(call, settings, mesh, cuts=method.cuts_batch)
    refusals.require_whole_parameters(loss)
    whole = objective.of_batch(loss, method.options["m"], method.options["ascent_stride"])
    if wanted.gradient and mesh.count > 1 and whole.reduction != "mean" and not settings.reduction:
        raise ValueError(
            f"grads were given under axis_name={settings.axis_name!r}, but value_fn is not a mean "
            "over the examples, so SAM cannot tell whether they stand for the devices' sum or "
            "their mean. Pass grads=None. Or combine them first, and say how: jax.lax.psum with "
            'reduction="sum", or jax.lax.pmean with reduction="mean".'
        )
    params = descending(call.params)
    return whole, params if mesh.names else mesh.local(params)


def _with_options(
    method: Method, call: Call, settings: Settings, inputs: Inputs, wanted: Wanted
) -> Outcome:
    """Sets up what loops and branches need: a `jit`, and a mesh on which the batch can be cut."""
    m, p = method.options["m"], method.options["p"]
    has_branches = inputs.ascends is not True or checks.is_array(inputs.measures)
    compiles = has_branches or m or settings.microbatch_size
    # The radius is passed as an array, so that a new value does not recompile the step.
    inputs = inputs._replace(rho=jnp.asarray(inputs.rho)) if compiles else inputs

    def run(method: Method, call: Call, inputs: Inputs) -> Outcome:
        whole, params = _bind(method, call, settings, wanted)
        take = functools.partial(_ascend_or_skip, method, whole, inputs=inputs, wanted=wanted)
        return compiled.run(take, params) if compiles else take(params)

    def out_specs() -> Outcome:
        params, memory = explicit.specs_of((descending(call.params), inputs.memory))
        other = PartitionSpec()
        plain = Pass(other, other, params if wanted.gradient else None, other)
        return Outcome(params, memory, plain, *[other] * 3)  # type: ignore[arg-type]

    def on_mesh(method: Method) -> Outcome:
        return explicit.with_auto_axes(functools.partial(run, method), (call, inputs), out_specs)

    if not method.cuts_batch:
        return run(method, call, inputs)
    if checks.is_traced(p) and m and settings.factored:
        # Gradients stay factored only if p is known to be 2, and `optax.inject_hyperparams` traces
        # even that default.
        branches = (lambda: on_mesh(method.with_p(2))), (lambda: on_mesh(method))
        return jax.lax.cond(p == 2, *(functools.partial(channels_last.call, x) for x in branches))
    return on_mesh(method)


def _ascend_or_skip(
    method: Method, whole: Objective, params: PyTree, inputs: Inputs, wanted: Wanted
) -> Outcome:
    """The ascent of the batch or of each group, unless this step takes the plain gradient."""
    m, plain = method.options["m"], None
    if m is None and needs_plain_gradient(method, wanted):
        # This pass stays outside the `cond`, so that XLA can merge it with the caller's own pass.
        plain = whole.evaluate(params, aux=wanted.value)

    def for_branch(outcome: Outcome) -> Outcome:
        kept = Pass() if plain else _as_wanted(outcome.plain, wanted)
        return _cast_outcome(outcome._replace(plain=kept), whole.loss, params, inputs)

    def in_groups(measures: Any) -> Outcome:
        given = inputs._replace(measures=measures)
        return for_branch(_over_groups(method, whole, params, given, wanted))

    def with_ascent() -> Outcome:
        if m is None:
            return for_branch(ascend(method, whole, params, inputs, wanted, plain))
        if not checks.is_array(inputs.measures):
            return in_groups(inputs.measures)
        # The branch goes around the groups: inside, it would make their factored gradients dense.
        return whole.branch(inputs.measures, lambda: in_groups(True), lambda: in_groups(False))

    def without_ascent() -> Outcome:
        first = plain or whole.evaluate(params, aux=wanted.value)
        state = inputs.memory.combination_state
        grads = method.combination.on_skipped(trees.widen(first.grads), state)
        info = SamInfo._make([0, jnp.nan, _comparable_loss(method, whole, params, first), jnp.nan])
        outcome = Outcome(grads, inputs.memory, first, info)
        if inputs.measures is not None:
            sketch = None if method.from_history else jnp.zeros(response.SKETCH_SIZE)
            outcome = outcome._replace(response=response.Response(), sketch=sketch)
        return for_branch(outcome)

    outcome = whole.branch(inputs.ascends, with_ascent, without_ascent)
    return outcome._replace(plain=_finished(whole, plain or outcome.plain, wanted))


def _comparable_loss(method: Method, whole: Objective, params: PyTree, plain: Pass) -> jax.Array:
    """The loss of a step without an ascent, on the scale of the losses that ascents report.

    Those are of a stride's sample, and only a mean has the same size there as on the whole batch.
    A steered radius would take the jump for a fall of the training loss.
    """
    if not (method.stride and method.rule.reads_validation) or whole.reduction == "mean":
        return plain.loss
    m, size = method.options["m"], whole.batch.size * whole.devices.count
    if m and m < size:  # Groups report estimates of the whole batch's loss.
        return plain.loss
    return whole.sample(method.stride).evaluate(params, grads=False).loss


def _over_groups(
    method: Method, whole: Objective, params: PyTree, inputs: Inputs, wanted: Wanted
) -> Outcome:
    """The mean of the groups' steps, each with an ascent of its own."""
    params, rho, memory = whole.loss.devices.local((params, jnp.asarray(inputs.rho), inputs.memory))

    def of_group(group: Objective) -> Outcome:
        outcome = ascend(method, group, params, inputs._replace(rho=rho, memory=memory), wanted)
        return outcome._replace(plain=_as_wanted(outcome.plain, wanted))

    plain = Pass("mean", MODES if wanted.value else None, "mean", "max")
    modes = Outcome("mean", "state", plain, *["mean"] * 3)  # type: ignore[arg-type]
    outcome = whole.over_groups(of_group, modes, method.options["m"] or 1, params)
    if inputs.measures is None:
        return outcome
    # The groups' first gradients are never summed, so the step's final gradient is sketched.
    chosen = leaves.restrict(outcome.grads, method.chosen(whole.loss.params))
    return outcome._replace(sketch=response.sketch(chosen))


def _cast_outcome(outcome: Outcome, loss: Loss, params: PyTree, inputs: Inputs) -> Outcome:
    """The outcome in the dtypes of the parameters and the state. A failed step keeps the memory."""
    memory = aux_data.restore_state(outcome.memory, inputs.memory)
    if jax.tree.leaves(memory):
        has_learned = trees.all_finite(outcome.grads) & _has_examples(loss)
        memory = trees.where(has_learned, memory, inputs.memory)
    numbers = jax.tree.map(lambda x: jnp.asarray(x, trees.real_dtype(params)), outcome[3:])
    # With a loss scale, unscaled gradients would underflow in the parameters' dtypes.
    like = params if loss.settings.loss_scale is None else trees.widen(params)
    return Outcome(trees.cast_like(outcome.grads, like), memory, outcome.plain, *numbers)


def _has_examples(loss: Loss) -> Any:
    if loss.weights is not None:
        return loss.devices.sum(loss.weights.sum()) > 0
    return not loss.slots or loss.batch.size > 0


def _as_wanted(plain: Pass, wanted: Wanted) -> Pass:
    loss, aux, grads, scales = plain
    return Pass(loss if wanted.value else None, aux, grads if wanted.gradient else None, scales)


def _finished(whole: Objective, plain: Pass, wanted: Wanted) -> Pass:
    """The wanted results of the unperturbed pass, with aux as the loss would return it."""
    return _as_wanted(plain, wanted)._replace(aux=whole.finish(plain.aux))
