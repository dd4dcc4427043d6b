"""A loss on a batch, differentiated one microbatch and one device at a time."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_sam._base import checks, leaves, trees, varying
from optax_sam._base.trees import PyTree
from optax_sam._batching import aux_data, sweep
from optax_sam._batching.call import Batch, Call
from optax_sam._batching.devices import Devices
from optax_sam._batching.outputs import Outputs


class Pass(NamedTuple):
    loss: jax.Array | None
    aux: PyTree
    grads: PyTree  # Conjugated, as in Optax, so that they point uphill.


def _warn_if_constant(loss: Any) -> None:
    """Warns if the differentiation in progress has not reached `loss`."""
    reached = []

    def tangent_rule(primals: Any, tangents: Any) -> tuple[Any, Any]:
        reached.append(True)
        return primals[0], tangents[0]

    probe = jax.custom_jvp(lambda x: x)
    probe.defjvp(tangent_rule)
    probe(loss)
    if not reached:
        warnings.warn(
            "value_fn does not depend on its first argument, so every update is zero. Compute "
            "the loss from that argument, not from parameters or a model in a closure; for NNX, "
            "take value_fn from optax_sam.nnx.value_and_grad_with_fn.",
            stacklevel=2,
        )


@dataclasses.dataclass(frozen=True)
class Loss:
    """The user's loss, as a function of the trainable leaves and of a piece of the batch."""

    fn: Callable[..., Any]
    params: PyTree
    call: Call
    devices: Devices
    has_aux: bool = False
    aux_reduce: aux_data.AuxReduce = None
    checks_aux: bool = False  # Whether aux will be reduced over pieces.
    name: str = "loss_fn"

    def __call__(self, weights: PyTree, piece: Batch) -> tuple[jax.Array, PyTree]:
        args, kwargs = self.call.arguments(piece)
        output = self.fn(leaves.merge(weights, self.params), *args, **kwargs)
        loss, aux = checks.loss_and_aux(self.name, output, self.has_aux)
        self._reject_hidden_axes(loss, weights)
        if self.name == "value_fn":
            _warn_if_constant(loss)
        # If the loss has averaged itself over the devices, this undoes that in the gradient.
        return self.devices.local(jnp.asarray(loss)), aux

    def _reject_hidden_axes(self, loss: Any, weights: PyTree) -> None:
        hidden = varying.axes_of(loss) - varying.axes_of(weights)
        if hidden:
            raise ValueError(
                f"{self.name} varies over the mesh axes {tuple(sorted(hidden, key=str))} through "
                "a closure, so its gradient would be summed over them. Pass that data as an "
                "argument or, if the batch is split over them too, add them to axis_name."
            )

    def differentiate(self, weights: PyTree, piece: Batch, *, keep_aux: bool = True) -> Pass:
        """This device's loss and gradient on one piece."""
        local = self.devices.local(weights)
        (loss, aux), grads = jax.value_and_grad(self, has_aux=True)(local, piece)
        if keep_aux and self.checks_aux:
            size = piece.size if piece.data else None
            aux_data.validate(aux, self.aux_reduce, size, lambda: self._doubled_aux(local, piece))
        return Pass(loss, aux if keep_aux else None, trees.conj(grads))

    def _doubled_aux(self, weights: PyTree, piece: Batch) -> PyTree:
        """The shapes of aux for twice the examples."""
        args, kwargs = self.call.arguments(piece)
        batch = jax.tree.leaves(piece.data or args[:1])
        sizes = {x.shape[:1] for x in batch if checks.is_array(x)} - {()}

        def double(x: Any) -> Any:
            in_batch = any(x is leaf for leaf in batch) or not piece.data
            per_example = checks.is_array(x) and in_batch and x.shape[:1] in sizes
            return jnp.concatenate([x, x]) if per_example else x

        def aux() -> PyTree:
            more, named = jax.tree.map(double, (args, kwargs))
            return self.fn(leaves.merge(weights, self.params), *more, **named)[1]

        return jax.eval_shape(aux)


@dataclasses.dataclass(frozen=True)
class Objective:
    """The mean loss of one batch or group."""

    loss: Loss
    batch: Batch
    devices: Devices = dataclasses.field(default_factory=Devices)
    microbatch_size: int | None = None

    def _average(self, fn: Callable[[Batch], Outputs]) -> Outputs:
        if self.microbatch_size is None:
            if not self.devices.names and self.batch.weights is None:
                return fn(self.batch)
            return sweep.over_devices(fn, self.batch, self.devices)
        return sweep.over_pieces(fn, self.batch, self.microbatch_size, self.devices, most_at_once=1)

    def evaluate(self, weights: PyTree, *, keep_aux: bool = False) -> Pass:
        if not (self.microbatch_size or self.devices.names):
            loss, aux, grads = self.loss.differentiate(weights, self.batch, keep_aux=keep_aux)
            loss, grads = self._average(lambda _: Outputs(mean=(loss, grads))).mean
            if keep_aux and self.batch.weights is not None:
                has_weight = self.batch.weights.sum() != 0
                aux = aux_data.drop_unless(has_weight, aux, self.loss.aux_reduce)
            return Pass(loss, aux, grads)

        def of_piece(piece: Batch) -> Outputs:
            loss, aux, grads = self.loss.differentiate(weights, piece, keep_aux=keep_aux)
            sorted_aux = aux_data.sort(aux, self.loss.aux_reduce if keep_aux else None)
            return sorted_aux._replace(mean=(sorted_aux.mean, loss, grads))

        results = self._average(of_piece)
        aux, loss, grads = results.mean
        return Pass(loss, aux_data.unsort(results._replace(mean=aux)), grads)

    def gradient(self, weights: PyTree) -> PyTree:
        """The gradient, for a caller who will pull a cotangent back through it.

        Left to JAX, that would keep every microbatch's activations, let padding's NaN back in,
        and without `check_vma` give each device the Hessian of its own examples.
        """

        def plain(weights: PyTree) -> PyTree:
            return self.evaluate(weights).grads

        if not (self.microbatch_size or self.devices.names) and self.batch.weights is None:
            return plain(weights)
        by_pieces = jax.custom_vjp(plain)
        by_pieces.defvjp(lambda w: (plain(w), w), lambda w, ct: (self.pull_back(w, ct),))
        return by_pieces(weights)

    def pull_back(self, weights: PyTree, cotangent: PyTree) -> PyTree:
        """The Hessian applied to `cotangent`, piece by piece so that memory stays bounded."""

        def of_piece(piece: Batch) -> Outputs:
            local = self.loss.devices.local
            _, pullback = jax.vjp(
                lambda w: self.loss.differentiate(w, piece, keep_aux=False).grads, local(weights)
            )
            return Outputs(mean=pullback(local(cotangent))[0])

        return self._average(of_piece).mean
