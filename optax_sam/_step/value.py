"""The loss and aux that a step returns, from the forward pass alone."""

import dataclasses

import jax
from jax.sharding import PartitionSpec

from optax_sam._base import leaves
from optax_sam._base.trees import PyTree
from optax_sam._batching import aux_data, explicit, groups
from optax_sam._batching.objective import Objective
from optax_sam._batching.outputs import Outputs
from optax_sam._loss.batch import Batch
from optax_sam._loss.bound import Convention, Loss, Pass
from optax_sam._loss.call import Call
from optax_sam._step import step
from optax_sam._step.method import Method


class _ForwardOnly(Loss):
    def differentiate(self, trainable: PyTree, piece: Batch) -> Pass:
        return Pass(*self(self.devices.local(trainable), piece), grads=None)


def evaluate(method: Method, call: Call, convention: Convention) -> tuple[jax.Array, PyTree]:
    """The value on all examples, in the method's groups, microbatches and devices."""
    method = dataclasses.replace(method, options={**method.options, "ascent_stride": None})
    m, microbatch_size = method.options["m"], method.options["microbatch_size"]

    def run(call: Call) -> tuple[jax.Array, PyTree]:
        bound = step.bind(method, call, convention)
        loss = _ForwardOnly(*(getattr(bound, field.name) for field in dataclasses.fields(bound)))
        params, batch, devices = leaves.trainable(call.params), loss.batch, loss.devices

        def value(objective: Objective) -> tuple[jax.Array, PyTree]:
            result = objective.evaluate(params, keep_aux=True)
            assert result.loss is not None
            return result.loss, result.aux

        def of_group(group: Batch) -> Outputs:
            result = value(step.group_objective(method, loss, group))
            return aux_data.sort(result, ("mean", aux_data.modes_for(loss, result[1])))

        if m is None:
            return value(Objective(loss, batch, devices, microbatch_size))
        most = method.most_groups_at_once
        return aux_data.unsort(groups.over_groups(of_group, batch, m, devices, most_at_once=most))

    return explicit.in_pieces(run, (call,), PartitionSpec) if method.cuts_batch else run(call)
