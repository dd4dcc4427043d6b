"""One step of a method: its ascents, laid out over groups, microbatches and devices."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from optax_sam._base import checks, devices, float8, leaves, trees
from optax_sam._base.trees import PyTree
from optax_sam._batching import aux_data, explicit, groups, stride
from optax_sam._batching.objective import Objective
from optax_sam._batching.outputs import Outputs
from optax_sam._loss import bound
from optax_sam._loss.batch import Batch
from optax_sam._loss.bound import Convention, Loss
from optax_sam._loss.call import Call
from optax_sam._step.ascent import Inputs, Outcome, ascend
from optax_sam._step.method import Method


def step(method: Method, call: Call, convention: Convention, inputs: Inputs) -> Outcome:
    """The step with an ascent. The gradient is for the trainable leaves, and points uphill."""
    method.warn_of_rounding(call.params)

    def run(method: Method, call: Call, inputs: Inputs) -> Outcome:
        return _run(method, bind(method, call, convention), inputs)

    if method.options["m"] is None:
        return _on_mesh(method, functools.partial(run, method), call, inputs)

    def run_groups(method: Method) -> Outcome:
        specs = functools.partial(_out_specs, call, inputs)
        return explicit.with_auto_axes(functools.partial(run, method), (call, inputs), specs)

    p = method.options["p"]
    if checks.is_traced(p) and method.options["factored"]:
        # `optax.inject_hyperparams` traces even the default, which alone keeps the rank low.
        return jax.lax.cond(
            p == 2, lambda: run_groups(method.with_p(2)), lambda: run_groups(method)
        )
    return run_groups(method)


def plain_step(method: Method, call: Call, convention: Convention, inputs: Inputs) -> Outcome:
    """The step without an ascent, of a method that takes one only now and then."""
    return _on_mesh(method, functools.partial(_plain_step, method, convention), call, inputs)


def _out_specs(call: Call, inputs: Inputs) -> Outcome:
    specs = explicit.specs_of((leaves.trainable(call.params), inputs.memory))
    return Outcome(*specs, *[PartitionSpec()] * (len(Outcome._fields) - len(specs)))


def _on_mesh(method: Method, run: Callable[..., Outcome], call: Call, inputs: Inputs) -> Outcome:
    if not method.cuts_batch:
        return run(call, inputs)
    return explicit.in_pieces(run, (call, inputs), functools.partial(_out_specs, call, inputs))


def _plain_step(method: Method, convention: Convention, call: Call, inputs: Inputs) -> Outcome:
    loss = bind(method, call, convention)
    params, whole = _whole(method, loss)
    first = inputs.first or whole.evaluate(params, keep_aux=True)
    grads = float8.zero_scales(trees.widen(first.grads))
    grads = method.combination.on_skipped(grads, inputs.memory.combination_state)
    grads = _as_returned(float8.with_scales(grads, first.grads), params, loss)
    aux, n = first.aux, method.options["ascent_stride"]
    if n is not None:  # Both kinds of step must give the same rows.
        rows = aux_data.sort(aux, convention.aux_reduce).rows
        aux = leaves.merge(stride.chosen_rows(rows, n, method.options["m"], loss.devices), aux)
    return Outcome(grads, inputs.memory, aux, first.loss)


def bind(method: Method, call: Call, convention: Convention) -> Loss:
    mesh = devices.find(method.options["axis_name"], call._replace(params=None))
    weights = method.options["example_weights"]
    return bound.bind(call, convention, mesh, weights, cuts=method.cuts_batch)


def _whole(method: Method, loss: Loss) -> tuple[PyTree, Objective]:
    """The trainable parameters, and the objective of the whole batch."""
    params = leaves.trainable(loss.params)
    objective = Objective(loss, loss.batch, loss.devices, method.options["microbatch_size"])
    return params if loss.devices.names else loss.devices.local(params), objective


def _run(method: Method, loss: Loss, inputs: Inputs) -> Outcome:
    params, whole = _whole(method, loss)
    if method.options["m"] is None:
        outcome = ascend(method, whole, params, inputs)
    else:
        outcome = _over_groups(method, loss, params, inputs)

    memory, response = aux_data.restore_state(outcome.memory, inputs.memory), outcome.response
    if jax.tree.leaves(memory) or (method.is_automatic and method.options["m"] is not None):
        learned = trees.all_finite(outcome.grads) & _has_examples(loss)
        memory = trees.where(learned, memory, inputs.memory)
        response = trees.nan_unless(learned, response)
    grads = _as_returned(outcome.grads, params, loss)
    return outcome._replace(grads=grads, memory=memory, response=response, share=None)


def _as_returned(grads: PyTree, params: PyTree, loss: Loss) -> PyTree:
    """In the parameters' dtypes, unless a loss scale says that gradients underflow there."""
    is_scaled = loss.convention.loss_scale is not None
    return trees.cast_like(grads, trees.widen(params) if is_scaled else params)


def _has_examples(loss: Loss) -> Any:
    if loss.weights is not None:
        return loss.devices.sum(loss.weights.sum()) > 0
    return not loss.slots or loss.batch.size > 0


def _over_groups(method: Method, loss: Loss, params: PyTree, inputs: Inputs) -> Outcome:
    m, n = method.options["m"], method.options["ascent_stride"]
    assert m is not None
    results = groups.over_groups(
        _group_function(method, loss, params, inputs),
        loss.batch,
        m,
        loss.devices,
        most_at_once=method.most_groups_at_once,
        factored=method.options["factored"],
    )
    if n is not None:
        share = results.mean.share
        results = results._replace(
            mean=_reweigh(results.mean, 1 / jnp.where(share == 0, 1, share)),
            rows=stride.chosen_rows(results.rows, n, m, loss.devices),
        )
    return aux_data.unsort(results)


def _reweigh(means: Outcome, factor: jax.Array) -> Outcome:
    """Scales what is a mean over the ascent's examples only."""
    loss, aux = trees.cast_like(trees.scale(factor, own := (means.loss, means.aux)), own)
    return means._replace(loss=loss, aux=aux)


def group_objective(method: Method, loss: Loss, group: Batch) -> Objective:
    microbatch_size = method.options["microbatch_size"]
    if microbatch_size is not None and microbatch_size < group.size:
        return Objective(loss, group, microbatch_size=microbatch_size, is_group=True)
    # The loop over groups applies their weights. Only a part of a group needs its own.
    is_whole = group.size == 1 or method.options["ascent_stride"] in (None, 1)
    return Objective(loss, group._replace(weights=None) if is_whole else group, is_group=True)


def _group_function(
    method: Method, loss: Loss, params: PyTree, inputs: Inputs
) -> Callable[[Batch], Outputs]:
    """The step of one group, with its results sorted for averaging."""
    params, rho, memory = loss.devices.local((params, jnp.asarray(inputs.rho), inputs.memory))
    modes = Outcome(grads=aux_data.gradient_modes(params), memory=aux_data.STATE)
    modes = modes._replace(response="mean")  # type: ignore[arg-type]
    n = method.options["ascent_stride"]

    def of_group(group: Batch) -> Outputs:
        outcome = ascend(method, group_objective(method, loss, group), params, Inputs(rho, memory))
        results = aux_data.sort(outcome, modes._replace(aux=aux_data.modes_for(loss, outcome.aux)))
        if n is None:
            return results
        return results._replace(
            mean=_reweigh(results.mean, results.mean.share),
            rows=stride.spread_rows(results.rows, n, group.size),
        )

    return of_group
