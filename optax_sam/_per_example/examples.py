"""What the per-example functions share: their arguments, and the loss of one example."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from optax_sam._base import compiled, devices, leaves, models
from optax_sam._base.trees import PyTree
from optax_sam._batching import explicit, sweep
from optax_sam._batching.outputs import Outputs
from optax_sam._loss import batch as batches
from optax_sam._loss import bound, finding, formula, noise, refusals
from optax_sam._loss.analysis import analyse_one_size
from optax_sam._loss.batch import Batch
from optax_sam._loss.bound import Loss, Pass
from optax_sam._loss.call import Call, batch_slots
from optax_sam._loss.settings import Settings


class Examples(NamedTuple):
    """One call of a per-example function."""

    settings: Settings
    loss: Loss
    trainable: PyTree

    def differentiate(self, example: Batch) -> Pass:
        return self.loss.differentiate(self.trainable, example)

    def gradient_and_aux(self, example: Batch) -> tuple[PyTree, PyTree]:
        result = self.differentiate(example)
        return result.grads, result.aux

    def sweep(self, fn: Callable[[Batch], Outputs]) -> Outputs:
        return sweep.in_groups(
            fn,
            self.loss.batch,
            1,
            self.loss.devices,
            most_at_once=self.settings.microbatch_size,
            factored=self.settings.factored,
        )


def as_row(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.asarray(x)[None], tree)


def bind(settings: Settings, call: Call, *, is_local: bool = False) -> Examples:
    """`is_local` says that each example's result is its own, so that devices need not talk."""
    loss, arguments = bound.bind(call, settings, devices.Devices()), call._replace(params=None)
    mesh = devices.find(settings.axis_name, arguments, must_name=not is_local)
    trainable = mesh.local(leaves.require_trainable(call.params))
    loss = dataclasses.replace(loss, devices=mesh)
    refusals.require_whole_parameters(loss)
    analysis = finding.examine(loss, each=True)
    if analysis and settings.keep_batch_dim and settings.reduction is None:
        refusals.require_independent(loss, analysis)
        # In a clipped sum, whether an example counts must not depend on the others' tokens.
        is_weighed = loss.weights is None and settings.name != "clipped_grad_sum"
        if is_weighed and analysis.size == loss.batch.size:
            loss = dataclasses.replace(loss, weights=formula.example_weights(loss, analysis))
    loss = noise.with_own_draws(loss, analysis or analyse_one_size(loss, 1))
    # Keys are folded with an example's index among all the devices' examples.
    devices.find(settings.axis_name, arguments, must_name=bool(loss.batch.keys))
    return Examples(settings, loss, trainable)


def evaluate(
    settings: Settings,
    run: Callable[..., tuple[PyTree, PyTree]],
    result_specs: Callable[[PyTree, Any], PyTree],
    call: Call,
    *operands: Any,
) -> tuple[PyTree, PyTree]:
    """`run(call, *operands)`, which gives the result and the examples' aux, on any mesh.

    `result_specs` gives the result's sharding under Explicit axes, from the parameters' specs and
    the batch's mesh axis.
    """
    models.reject_stateful(call.params, settings.name)

    def out_specs() -> PyTree:
        data = call.named(batch_slots(call, settings.batch_argnums))
        batches.count_examples(data)
        axis = explicit.spec_of(batches.rows(data)[0])[0]
        specs = explicit.specs_of(leaves.fill_zeros(leaves.trainable(call.params), call.params))
        return result_specs(specs, axis), PartitionSpec(axis)

    return explicit.with_auto_axes(run, (call, *operands), out_specs)


def per_example_function(
    settings: Settings,
    compute: Callable[[Examples], tuple[PyTree, PyTree]],
    result_specs: Callable[[PyTree, Any], PyTree],
    *,
    is_local: bool = False,
) -> Callable[..., Any]:
    """The function that users call; see `bind` and `evaluate`."""

    def run(call: Call) -> tuple[PyTree, PyTree]:
        examples = bind(settings, call, is_local=is_local)
        return compiled.run(lambda w: compute(examples._replace(trainable=w)), examples.trainable)

    def per_example(params: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(settings.loss_fn, params, args, kwargs)
        result, aux = evaluate(settings, run, result_specs, call)
        return (result, aux) if settings.has_aux else result

    return per_example
