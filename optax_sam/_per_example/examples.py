"""What the per-example functions share: their arguments, and the loss of one example."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from optax_sam._base import checks, devices, leaves, nnx_models
from optax_sam._base.trees import PyTree
from optax_sam._batching import explicit, sweep
from optax_sam._batching.outputs import Outputs
from optax_sam._loss import batch as batches
from optax_sam._loss import bound, weights
from optax_sam._loss.batch import Batch
from optax_sam._loss.bound import Convention, Loss, Pass
from optax_sam._loss.call import BatchArgnums, Call, batch_slots, check_batch_argnums


@dataclasses.dataclass(frozen=True)
class Settings:
    name: str
    loss_fn: Callable[..., Any]
    has_aux: bool
    batch_argnums: BatchArgnums
    microbatch_size: int | None
    example_weights: weights.ExampleWeights
    keep_batch_dim: bool
    axis_name: devices.AxisName
    factored: bool = False

    def __post_init__(self) -> None:
        checks.function("loss_fn", self.loss_fn, f"{self.name}(loss_fn)(params, batch)")
        for name in ("has_aux", "keep_batch_dim", "factored"):
            checks.flag(name, getattr(self, name))
        check_batch_argnums(self.batch_argnums)
        weights.check_function(self.example_weights)
        if self.microbatch_size is not None:
            checks.static_count("microbatch_size", self.microbatch_size, "microbatch_size=32")


class Examples(NamedTuple):
    """One call of a per-example function."""

    settings: Settings
    loss: Loss
    trainable: PyTree

    def differentiate(self, piece: Batch) -> Pass:
        return self.loss.differentiate(self.trainable, piece)

    def gradient_and_aux(self, piece: Batch) -> tuple[PyTree, PyTree]:
        _, aux, grads = self.differentiate(piece)
        return grads, aux

    def sweep(self, fn: Callable[[Batch], Outputs]) -> Outputs:
        return sweep.over_pieces(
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
    convention = Convention(
        settings.has_aux, settings.batch_argnums, keep_batch_dim=settings.keep_batch_dim
    )
    loss = bound.bind(call, convention, devices.Devices(), settings.example_weights)
    must_name = not is_local or bool(loss.batch.keys)
    mesh = devices.find(settings.axis_name, call._replace(params=None), must_name=must_name)
    trainable = mesh.local(leaves.require_trainable(call.params))
    return Examples(settings, dataclasses.replace(loss, devices=mesh), trainable)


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
    nnx_models.reject_stateful(call.params, settings.name)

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
        return compute(bind(settings, call, is_local=is_local))

    def per_example(params: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(settings.loss_fn, params, args, kwargs)
        result, aux = evaluate(settings, run, result_specs, call)
        return (result, aux) if settings.has_aux else result

    return per_example
