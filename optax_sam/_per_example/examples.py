"""What the per-example functions share: their arguments, and the loss of one example."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypedDict

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from optax_sam._base import compiled, devices, leaves, models
from optax_sam._base.devices import AxisName
from optax_sam._base.trees import PyTree
from optax_sam._batching import explicit, sweep
from optax_sam._batching.outputs import Outputs
from optax_sam._loss import batch as batches
from optax_sam._loss import bound, finding, formula, noise, refusals
from optax_sam._loss.analysis import analyse_one_size
from optax_sam._loss.batch import Batch, ExampleWeights
from optax_sam._loss.bound import Loss, Pass
from optax_sam._loss.call import BatchArgnums, Call, batch_slots
from optax_sam._loss.settings import Reduction, Settings


class ExampleOptions(TypedDict, total=False):
    """The `Settings` that every per-example function takes. `per_example_grad` describes them."""

    has_aux: bool
    batch_argnums: BatchArgnums
    microbatch_size: int | None
    reduction: Reduction
    example_weights: ExampleWeights
    keep_batch_dim: bool
    axis_name: AxisName


class EngineOptions(ExampleOptions, total=False):
    """The options of the functions that reduce the gradients, and so may keep them factored."""

    factored: bool


class Examples(NamedTuple):
    """The loss of one call, bound to its batch, and the leaves in which it is differentiated."""

    loss: Loss
    trainable: PyTree

    def differentiate(self, example: Batch) -> Pass:
        return self.loss.differentiate(self.trainable, example)

    def gradient_and_aux(self, example: Batch) -> tuple[PyTree, PyTree]:
        result = self.differentiate(example)
        return result.grads, result.aux

    def run(self, compute: Callable[["Examples"], PyTree]) -> PyTree:
        """`compute(self)`, which a second call outside `jit` does not compile again."""
        return compiled.run(lambda w: compute(self._replace(trainable=w)), self.trainable)

    def sweep(self, fn: Callable[[Batch], Outputs]) -> Outputs:
        return sweep.over_examples(fn, self.loss.batch, self.loss.devices, self.loss.settings)


def as_row(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.asarray(x)[None], tree)


def bind(
    settings: Settings, call: Call, *, is_local: bool = False, counts_tokens: bool = True
) -> Examples:
    """Finds the call's examples, and requires that they are independent.

    `is_local` says that no result combines examples, so `axis_name` is needed only for random keys.
    With `counts_tokens`, a loss that is a token mean weights each example by its number of tokens.
    """
    loss, arguments = bound.bind(call, settings, devices.Devices()), call._replace(params=None)
    mesh = devices.find(settings.axis_name, arguments, must_name=not is_local)
    trainable = mesh.local(leaves.require_trainable(call.params))
    loss = dataclasses.replace(loss, devices=mesh)
    refusals.require_whole_parameters(loss)
    analysis = finding.examine(loss, per_example=True)
    if analysis and settings.keep_batch_dim and settings.reduction is None:
        refusals.require_independent(loss, analysis)
        if counts_tokens and loss.weights is None and analysis.size == loss.batch.size:
            loss = dataclasses.replace(loss, weights=formula.example_weights(loss, analysis))
    loss = noise.with_own_draws(loss, analysis or analyse_one_size(loss, 1))
    # Keys are folded with an example's index among all the devices' examples.
    devices.find(settings.axis_name, arguments, must_name=bool(loss.batch.keys))
    return Examples(loss, trainable)


def evaluate(
    name: str,
    settings: Settings,
    run: Callable[..., tuple[PyTree, PyTree]],
    result_specs: Callable[[PyTree, Any], PyTree],
    call: Call,
    *operands: Any,
) -> Any:
    """Runs one call of the public function `name`, on any mesh, and returns what the user gets.

    `run(call, *operands)` gives the result and the examples' aux. `result_specs` gives the result's
    sharding under Explicit axes, from the parameters' specs and the batch's mesh axis.
    """
    models.reject_stateful(call.params, name)

    def out_specs() -> PyTree:
        data = call.named(batch_slots(call, settings.batch_argnums))
        batches.count_examples(data)
        axis = explicit.spec_of(batches.rows(data)[0])[0]
        specs = explicit.specs_of(leaves.fill_zeros(leaves.trainable(call.params), call.params))
        return result_specs(specs, axis), PartitionSpec(axis)

    result, aux = explicit.with_auto_axes(run, (call, *operands), out_specs)
    return (result, aux) if settings.has_aux else result


def per_example_function(
    name: str,
    loss_fn: Callable[..., Any],
    options: Mapping[str, Any],
    compute: Callable[[Examples], tuple[PyTree, PyTree]],
    result_specs: Callable[[PyTree, Any], PyTree],
    **how_to_bind: bool,
) -> Callable[..., Any]:
    """Builds the function that `name` returns. `compute` gives the result and the examples' aux."""
    settings = Settings.of(loss_fn, **options)

    def run(call: Call) -> tuple[PyTree, PyTree]:
        return bind(settings, call, **how_to_bind).run(compute)

    def per_example(params: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        return evaluate(name, settings, run, result_specs, Call(loss_fn, params, args, kwargs))

    return per_example
