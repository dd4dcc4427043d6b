"""What the per-example functions share: their arguments, and the loss of one example."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from optax_sam._base import checks, leaves, nnx_models
from optax_sam._base.trees import PyTree
from optax_sam._batching import call, devices, explicit, sweep
from optax_sam._batching.call import Batch
from optax_sam._batching.objective import Loss, Objective, Pass
from optax_sam._batching.outputs import Outputs


@dataclasses.dataclass(frozen=True)
class Settings:
    name: str
    loss_fn: Callable[..., Any]
    has_aux: bool
    batch_argnums: call.BatchArgnums
    microbatch_size: int | None
    example_weights: call.ExampleWeights
    keep_batch_dim: bool
    axis_name: devices.AxisName
    factored: bool = False

    def __post_init__(self) -> None:
        checks.function("loss_fn", self.loss_fn, f"{self.name}(loss_fn)(params, batch)")
        for name in ("has_aux", "keep_batch_dim", "factored"):
            checks.flag(name, getattr(self, name))
        call.check_batch_argnums(self.batch_argnums)
        call.check_example_weights(self.example_weights)
        if self.microbatch_size is not None:
            checks.static_count("microbatch_size", self.microbatch_size, "microbatch_size=32")


class Examples(NamedTuple):
    """One call of a per-example function."""

    settings: Settings
    loss: Loss
    weights: PyTree

    def objective(self, piece: Batch) -> Objective:
        data = piece.data
        if not self.settings.keep_batch_dim:
            data = jax.tree.map(lambda x: x[0], data)
        return Objective(self.loss, Batch(data, None, piece.keys))

    def differentiate(self, piece: Batch) -> Pass:
        return self.objective(piece).evaluate(self.weights, keep_aux=True)

    def sweep(self, fn: Callable[[Batch], Outputs]) -> Outputs:
        return sweep.over_pieces(
            fn,
            self.loss.call.batch,
            1,
            self.loss.devices,
            most_at_once=self.settings.microbatch_size,
            factored=self.settings.factored,
        )


def as_row(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.asarray(x)[None], tree)


def per_example_function(
    settings: Settings,
    compute: Callable[[Examples], tuple[PyTree, PyTree]],
    result_specs: Callable[[PyTree, Any], PyTree],
    *,
    is_local: bool = False,
) -> Callable[..., Any]:
    """The function that users call.

    Args:
        settings: The user's arguments.
        compute: Gives the result and the examples' aux.
        result_specs: Gives the result's sharding under Explicit axes, from the parameters' specs
            and the batch's mesh axis.
        is_local: Whether each example's result is its own, so that devices need not talk.
    """

    def run(params: PyTree, args: Any, kwargs: Any) -> tuple[PyTree, PyTree]:
        bound = call.Call(args, kwargs, settings.batch_argnums, settings.example_weights)
        must_name = not is_local or bool(bound.batch.keys)
        mesh = devices.find(settings.axis_name, (args, kwargs), must_name=must_name)
        loss = Loss(settings.loss_fn, params, bound, mesh, settings.has_aux)
        return compute(Examples(settings, loss, mesh.local(leaves.require_trainable(params))))

    def per_example(params: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        nnx_models.reject_stateful(params, settings.name)

        def out_specs() -> PyTree:
            data = call.Call(args, kwargs, settings.batch_argnums).batch.data
            axis = explicit.spec_of(jax.tree.leaves(data)[0])[0]
            specs = explicit.specs_of(leaves.fill_zeros(leaves.trainable(params), params))
            return result_specs(specs, axis), PartitionSpec(axis)

        result, aux = explicit.with_auto_axes(run, (params, args, kwargs), out_specs)
        return (result, aux) if settings.has_aux else result

    return per_example
