"""The user's loss, bound to one call's arguments."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_sam._base import checks, float8, jaxprs, leaves, trees, varying
from optax_sam._base.devices import Devices
from optax_sam._base.trees import PyTree
from optax_sam._loss import ambiguity, counters, weights
from optax_sam._loss import batch as batches
from optax_sam._loss.batch import Batch
from optax_sam._loss.call import BatchArgnums, Call, Slot, batch_slots

_IF_FILTERED = (
    "If params is what eqx.filter or eqx.partition left of a model, it has None for its functions "
    "and flags. Pass the whole model as params, or put it together in the loss with "
    "eqx.combine(params, static)."
)


class Convention(NamedTuple):
    """How the user's loss is called, and what it returns."""

    has_aux: bool | None = False  # None allows aux, and drops it.
    batch_argnums: BatchArgnums = None
    aux_reduce: PyTree = None
    keep_batch_dim: bool = True
    name: str = "loss_fn"
    must_use_params: bool = False  # Whether a loss that ignores them draws a warning.
    # Multiplies the loss in each backward pass. Gradients come back unscaled, and widened.
    loss_scale: Any = None


class Pass(NamedTuple):
    """One forward and backward pass."""

    loss: jax.Array | None
    aux: PyTree
    grads: PyTree  # Conjugated, as in Optax, so that they point uphill.


@dataclasses.dataclass(frozen=True)
class Loss:
    """The loss as a function of the trainable parameters and of any piece of the batch."""

    call: Call
    convention: Convention
    devices: Devices
    slots: Sequence[Slot]  # Where the batch is; empty if nothing needs to know.
    weights: jax.Array | None = None

    @property
    def params(self) -> PyTree:
        return self.call.params

    @functools.cached_property
    def batch(self) -> Batch:
        keys: list[jax.Array] = []

        def collect(key: jax.Array) -> jax.Array:
            keys.append(key)
            return key

        self._map_keys(collect)
        return Batch(batches.rows(self._data(self.call)), self.weights, keys)

    @functools.cached_property
    def fixed_aux(self) -> counters.Fixed:
        """The integers in aux that are the same for every piece."""
        params = leaves.merge(self.devices.local(leaves.trainable(self.params)), self.params)
        return counters.find(self.call._replace(params=params), self.slots)

    def _data(self, call: Call) -> list[PyTree]:
        return [call.arguments[slot] for slot in self.slots]

    def _map_keys(self, fn: Callable[[jax.Array], Any]) -> Call:
        """Applies `fn` to the keys that the examples share, wherever in the call they are."""

        def visit(tree: PyTree, in_batch: bool = False) -> PyTree:
            def is_shared_key(x: Any) -> bool:
                return checks.is_key(x) and not (in_batch and batches.has_rows(x))

            if not any(map(is_shared_key, jax.tree.leaves(tree))):
                return tree
            return jax.tree.map(lambda x: fn(x) if is_shared_key(x) else x, tree)

        arguments = {slot: visit(x, slot in self.slots) for slot, x in self.call.arguments.items()}
        return self.call._replace(fn=visit(self.call.fn)).replacing(arguments)

    def call_on(self, trainable: PyTree, piece: Batch) -> Call:
        keys = iter(piece.keys)
        call = self._map_keys(lambda _: next(keys))
        rows = piece.data if self.convention.keep_batch_dim else [x[0] for x in piece.data]
        data = dict(zip(self.slots, batches.with_rows(self._data(call), rows), strict=True))
        return call.replacing(data)._replace(params=leaves.merge(trainable, self.params))

    def __call__(self, trainable: PyTree, piece: Batch) -> tuple[jax.Array, PyTree]:
        name, has_aux = self.convention.name, self.convention.has_aux
        try:
            output = self.call_on(trainable, piece)()
        except TypeError as error:
            if type(error) is TypeError and leaves.looks_filtered(self.params):
                raise TypeError(f"{name} failed with: {error}. {_IF_FILTERED}") from error
            raise
        output = checks.without_aux(output) if has_aux is None else output
        loss, aux = checks.loss_and_aux(name, output, bool(has_aux))
        _reject_hidden_axes(name, loss, trainable)
        if self.convention.must_use_params:
            _warn_if_constant(name, loss)
        # If the loss has averaged itself over the devices, this undoes that in the gradient.
        return self.devices.local(jnp.asarray(loss)), aux

    def differentiate(self, trainable: PyTree, piece: Batch) -> Pass:
        """This device's loss and gradient on one piece."""
        local = self.devices.local(trainable)
        if self.convention.loss_scale is None:
            (loss, aux), grads = jax.value_and_grad(self, has_aux=True)(local, piece)
        else:
            (loss, aux), grads = self._value_and_scaled_grad(local, piece)
        return Pass(loss, aux, jaxprs.mark_gradient(trees.conj(grads)))

    def _value_and_scaled_grad(self, trainable: PyTree, piece: Batch) -> tuple[Any, PyTree]:
        scale = jnp.asarray(self.convention.loss_scale)

        def scaled(trainable: PyTree) -> tuple[jax.Array, Any]:
            loss, aux = self(trainable, piece)
            return trees.scale(scale, loss), (loss, aux)

        grads, value = jax.grad(scaled, has_aux=True)(trainable)
        return value, float8.with_scales(trees.scale(1 / trees.widen(scale), grads), grads)

    def aux_of_doubled(self, trainable: PyTree, piece: Batch) -> PyTree:
        """The shapes of aux for twice the examples."""

        def double(x: Any) -> Any:
            return jnp.concatenate([x, x])

        def aux() -> PyTree:
            call = self.call_on(self.devices.local(trainable), piece.map_examples(double))
            if not self.slots:  # Whatever is as long as the batch may be per example.
                (slot,) = batch_slots(call, None)
                sizes = {len(x) for x in batches.rows(call.arguments[slot])}
                call = call.replacing(
                    {
                        slot: jax.tree.map(
                            lambda x: double(x) if batches.has_rows(x) and len(x) in sizes else x,
                            argument,
                        )
                        for slot, argument in call.arguments.items()
                        if not isinstance(argument, batches.Unsplit)
                    }
                )
            return call()[1]

        return jax.eval_shape(aux)


def bind(
    call: Call,
    convention: Convention,
    devices: Devices,
    example_weights: weights.ExampleWeights = None,
    *,
    cuts: bool = True,
) -> Loss:
    """Finds the batch, its weights and the keys, and refuses a call that is ambiguous.

    Args:
        call: The loss and its arguments.
        convention: What the user has said about them.
        devices: The devices over which the batch arrives split.
        example_weights: The function from the batch to its weights.
        cuts: Whether the batch will be cut here too.
    """
    argnums, one_example = convention.batch_argnums, not convention.keep_batch_dim
    needs_batch = cuts or example_weights is not None or argnums is not None
    slots = batch_slots(call, argnums) if needs_batch else ()
    if cuts or devices.names:
        ambiguity.reject_raw_keys(call, slots)
    if not slots:
        return Loss(call, convention, devices, slots)

    if argnums is None:
        ambiguity.reject_state_as_batch(call, slots, one_example=one_example)
    size = batches.count_examples(call.named(slots))
    if cuts:
        batches.require_splittable(call.named(slots), size)
        if argnums is None:
            ambiguity.reject_unsplit(call, slots, size, one_example=one_example)
    found = None
    if example_weights is not None:
        data = tuple(call.named(slots).values())
        data = batches.with_rows(data, batches.rows(data))
        found = weights.of_batch(example_weights, data[0] if len(data) == 1 else data, size)
        found = weights.as_floats(found)
    return Loss(call, convention, devices, slots, found)


def _reject_hidden_axes(name: str, loss: Any, trainable: PyTree) -> None:
    if hidden := varying.axes_of(loss) - varying.axes_of(trainable):
        raise ValueError(
            f"{name} varies over the mesh axes {tuple(sorted(hidden, key=str))} through a closure, "
            "so its gradient would be summed over them. Pass that data as an argument or, if the "
            "batch is split over them too, add them to axis_name."
        )


def _warn_if_constant(name: str, loss: Any) -> None:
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
            f"{name} does not depend on its first argument, so every update is zero. Compute "
            "the loss from that argument, not from parameters or a model in a closure; for NNX, "
            "take value_fn from optax_sam.nnx.value_and_grad_with_fn.",
            stacklevel=2,
        )
