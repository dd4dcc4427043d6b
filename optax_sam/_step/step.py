"""One step of a method: its ascents, laid out over groups, microbatches and devices."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from optax_sam._base import checks, compiled, devices, leaves, trees
from optax_sam._base.trees import PyTree
from optax_sam._batching import aux_data, explicit, objective
from optax_sam._batching.cut import MODES
from optax_sam._batching.objective import Objective
from optax_sam._loss import bound, refusals
from optax_sam._loss.bound import Loss, Pass
from optax_sam._loss.call import Call
from optax_sam._loss.settings import Settings
from optax_sam._step import sketch
from optax_sam._step.ascent import Inputs, Outcome, Wanted, ascend, needs_plain_gradient
from optax_sam._step.method import Method, descending
from optax_sam._step.record import SamInfo
from optax_sam._step.response import Response


def bind(method: Method, call: Call, settings: Settings) -> tuple[Objective, PyTree]:
    """The objective of the whole batch, and the parameters in which to differentiate it."""
    mesh = devices.find(settings.axis_name, call._replace(params=None))
    loss = bound.bind(call, settings, mesh, cuts=method.cuts_batch)
    refusals.require_whole_parameters(loss)
    whole = objective.of_batch(loss, method.options["m"], method.options["ascent_stride"])
    params = descending(call.params)
    return whole, params if mesh.names else mesh.local(params)


def step(method: Method, call: Call, settings: Settings, inputs: Inputs, wanted: Wanted) -> Outcome:
    """The gradient is for the leaves that descend, and points uphill."""
    method.warn_of_rounding(call.params)
    has_branches = inputs.ascends is not True or checks.is_array(inputs.measures)
    compiles = has_branches or method.options["m"] or settings.microbatch_size
    # As an array, a radius that changes from call to call is no part of the program.
    inputs = inputs._replace(rho=jnp.asarray(inputs.rho)) if compiles else inputs

    def run(method: Method, call: Call, inputs: Inputs) -> Outcome:
        whole, params = bind(method, call, settings)
        take = functools.partial(_take, method, whole, inputs=inputs, wanted=wanted)
        return compiled.run(take, params) if compiles else take(params)

    def on_mesh(method: Method) -> Outcome:
        def out_specs() -> Outcome:
            params, memory = explicit.specs_of((descending(call.params), inputs.memory))
            other = PartitionSpec()
            plain = Pass(other, other, params if wanted.gradient else None, other)
            return Outcome(params, memory, plain, *[other] * 3)  # type: ignore[arg-type]

        lay_out = explicit.with_auto_axes if method.options["m"] else explicit.in_pieces
        return lay_out(functools.partial(run, method), (call, inputs), out_specs)

    if not method.cuts_batch:
        return run(method, call, inputs)
    if checks.is_traced(p := method.options["p"]) and method.options["m"] and settings.factored:
        # `optax.inject_hyperparams` traces even the default, which alone keeps the rank low.
        return jax.lax.cond(p == 2, lambda: on_mesh(method.with_p(2)), lambda: on_mesh(method))
    return on_mesh(method)


def value(method: Method, call: Call, settings: Settings) -> tuple[jax.Array, PyTree]:
    """The loss and aux that a step returns, from the forward pass alone."""

    def run(call: Call) -> tuple[jax.Array, PyTree]:
        (whole, params), m = bind(method, call, settings), method.options["m"]
        forward = functools.partial(Objective.evaluate, params=params, aux=True, grads=False)
        result = whole.over_groups(forward, Pass("mean", MODES), m, params) if m else forward(whole)
        return result.loss, whole.finish(result.aux)

    return explicit.in_pieces(run, (call,), PartitionSpec) if method.cuts_batch else run(call)


def _take(
    method: Method, whole: Objective, params: PyTree, inputs: Inputs, wanted: Wanted
) -> Outcome:
    loss, m, plain = whole.loss, method.options["m"], None
    if m is None and needs_plain_gradient(method, wanted):
        # Outside any branch, where the compiler can merge it with the caller's own.
        plain = whole.evaluate(params, aux=wanted.value)

    def tidy(outcome: Outcome) -> Outcome:
        """Gives steps with and without an ascent the same types."""
        memory = aux_data.restore_state(outcome.memory, inputs.memory)
        if jax.tree.leaves(memory):
            has_learned = trees.all_finite(outcome.grads) & _has_examples(loss)
            memory = trees.where(has_learned, memory, inputs.memory)
        numbers = jax.tree.map(lambda x: jnp.asarray(x, trees.real_dtype(params)), outcome[3:])
        # A loss scale says that gradients underflow in the parameters' dtypes.
        like = params if loss.settings.loss_scale is None else trees.widen(params)
        kept = Pass() if plain else _as_wanted(outcome.plain, wanted)
        return Outcome(trees.cast_like(outcome.grads, like), memory, kept, *numbers)

    def with_ascent() -> Outcome:
        if m is None:
            return tidy(ascend(method, whole, params, inputs, wanted, plain))

        def in_groups(measures: Any) -> Outcome:
            return tidy(
                _over_groups(method, whole, params, inputs._replace(measures=measures), wanted)
            )

        if not checks.is_array(inputs.measures):
            return in_groups(inputs.measures)
        # Within the groups, a branch would make their gradients dense.
        return whole.branch(inputs.measures, lambda: in_groups(True), lambda: in_groups(False))

    def without_ascent() -> Outcome:
        first = plain or whole.evaluate(params, aux=wanted.value)
        grads = method.combination.on_skipped(trees.widen(first.grads), inputs.memory[1])
        info = SamInfo._make([0, jnp.nan, first.loss, jnp.nan])
        outcome = Outcome(grads, inputs.memory, first, info)
        if inputs.measures is not None:
            nothing = None if method.from_history else jnp.zeros(sketch.SIZE)
            outcome = outcome._replace(response=Response(0, 0, 0), sketch=nothing)
        return tidy(outcome)

    outcome = whole.branch(inputs.ascends, with_ascent, without_ascent)
    plain = _as_wanted(plain, wanted) if plain else outcome.plain
    return outcome._replace(plain=plain._replace(aux=whole.finish(plain.aux)))


def _as_wanted(plain: Pass, wanted: Wanted) -> Pass:
    loss, aux, grads, scales = plain
    return Pass(loss if wanted.value else None, aux, grads if wanted.gradient else None, scales)


def _has_examples(loss: Loss) -> Any:
    if loss.weights is not None:
        return loss.devices.sum(loss.weights.sum()) > 0
    return not loss.slots or loss.batch.size > 0


def _over_groups(
    method: Method, whole: Objective, params: PyTree, inputs: Inputs, wanted: Wanted
) -> Outcome:
    params, rho, memory = whole.loss.devices.local((params, jnp.asarray(inputs.rho), inputs.memory))

    def of_group(group: Objective) -> Outcome:
        outcome = ascend(method, group, params, inputs._replace(rho=rho, memory=memory), wanted)
        return outcome._replace(plain=_as_wanted(outcome.plain, wanted))

    plain = Pass("mean", MODES if wanted.value else None, "mean", "max")
    modes = Outcome("mean", "state", plain, *["mean"] * 3)  # type: ignore[arg-type]
    outcome = whole.over_groups(of_group, modes, method.options["m"] or 1, params)
    if inputs.measures is None:
        return outcome
    # The groups' first gradients are never summed.
    chosen = leaves.restrict(outcome.grads, method.chosen(whole.loss.params))
    return outcome._replace(sketch=sketch.of(chosen))


def returned(outcome: Outcome, grads: PyTree, params: PyTree) -> PyTree:
    """A tree like `params`: `grads`, the float8 scales' next values, and zeros for the rest."""
    return leaves.fill_zeros(leaves.merge(outcome.plain.scales, grads), params)
