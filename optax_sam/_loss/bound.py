"""The user's loss, bound to one call's arguments."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_sam._base import checks, jaxprs, leaves, trees, varying
from optax_sam._base.devices import Devices
from optax_sam._base.trees import PyTree
from optax_sam._loss import batch as batches
from optax_sam._loss.batch import Batch
from optax_sam._loss.call import Call, Slot, batch_slots, is_raw_key
from optax_sam._loss.settings import Settings

_IF_FILTERED = (
    "If params is what eqx.filter or eqx.partition left of a model, it has None for its functions "
    "and flags. Pass the whole model as params, or put it together in the loss with "
    "eqx.combine(params, static)."
)


class Pass(NamedTuple):
    """One forward and backward pass."""

    loss: Any = None
    aux: PyTree = None
    grads: PyTree = None  # Conjugated, as in Optax, so that they point uphill.
    scales: PyTree = None  # The next values of the float8 scales, which are kept out of `grads`.


@dataclasses.dataclass(frozen=True)
class Loss:
    """The loss as a function of the trainable parameters and of any part of the batch."""

    call: Call
    settings: Settings
    devices: Devices
    slots: Sequence[Slot]  # The arguments that hold the batch. Empty if no option needs the batch.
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

    def _data(self, call: Call) -> list[PyTree]:
        return [call.arguments[slot] for slot in self.slots]

    def _with_rows(self, call: Call, rows: Sequence[jax.Array]) -> Call:
        data = batches.with_rows(self._data(call), rows)
        return call.replacing(dict(zip(self.slots, data, strict=True)))

    def on(self, examples: Batch) -> "Loss":
        """The same loss, bound to other examples and their weights."""
        call = self._with_rows(self.call, examples.data)
        return dataclasses.replace(self, call=call, weights=examples.weights)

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

    def __call__(self, trainable: PyTree, part: Batch) -> tuple[jax.Array, PyTree]:
        name, has_aux, keys = self.settings.loss_name, self.settings.has_aux, iter(part.keys)
        rows = part.data if self.settings.keep_batch_dim else [x[0] for x in part.data]
        call = self._with_rows(self._map_keys(lambda _: next(keys)), rows)
        try:
            output = call.fn(leaves.merge(trainable, self.params), *call.args, **call.kwargs)
        except TypeError as error:
            if type(error) is TypeError and leaves.looks_filtered(self.params):
                raise TypeError(f"{name} failed with: {error}. {_IF_FILTERED}") from error
            raise
        output = checks.without_aux(output) if has_aux is None else output
        loss, aux = checks.loss_and_aux(name, output, bool(has_aux))
        _reject_hidden_axes(name, loss, trainable)
        # If the loss took its own `pmean`, `local` still gives each device its own gradient.
        return self.devices.local(jnp.asarray(loss)), aux

    def with_scales(self, trainable: PyTree) -> PyTree:
        """`trainable`, with any float8 scales put back, typed as local to this device."""
        return self.devices.local(leaves.merge(trainable, leaves.trainable(self.params)))

    def differentiate(self, trainable: PyTree, part: Batch, fn: Any = None) -> Pass:
        """This device's value and gradient on a part, of `fn` if given and else of the loss."""
        scale = self.settings.loss_scale

        def scaled(params: PyTree) -> tuple[jax.Array, Any]:
            loss, aux = (fn or self)(params, part)
            if self.settings.in_chain:
                _warn_if_constant(loss)
            return loss if scale is None else trees.scale(scale, loss), (loss, aux)

        whole, (loss, aux) = jax.grad(scaled, has_aux=True)(self.with_scales(trainable))
        grads = leaves.restrict(whole, trainable)
        if scale is not None:
            grads = trees.scale(1 / trees.widen(jnp.asarray(scale)), grads)
        scales = leaves.complement(leaves.float8_scales(whole), trainable)
        return Pass(loss, aux, jaxprs.mark_gradient(trees.conj(grads)), scales)


def bind(call: Call, settings: Settings, devices: Devices, *, cuts: bool = True) -> Loss:
    """Finds the batch and its weights. `cuts` says whether it will be cut on this device."""
    argnums, example_weights = settings.batch_argnums, settings.example_weights
    needs_batch = cuts or example_weights is not None or argnums is not None
    slots = batch_slots(call, argnums) if needs_batch else ()
    if cuts or devices.names:
        _reject_raw_keys(call, slots)
    loss = Loss(call, settings, devices, slots)
    if not slots:
        return loss
    size = batches.count_examples(call.named(slots))
    if cuts:
        batches.require_splittable(call.named(slots), size)
    if example_weights is None:
        return loss
    data = tuple(call.named(slots).values())
    data = batches.with_rows(data, batches.rows(data))
    found = batches.weights_of(example_weights, data[0] if len(data) == 1 else data, size)
    # The widest float that is enabled, since float64 data needs the weights' ratios in float64.
    found = jnp.asarray(found, trees.real_dtype(0.0))
    # A traced weight cannot raise an error, so a negative one becomes NaN.
    return dataclasses.replace(loss, weights=jnp.where(found < 0, jnp.nan, found))


def _reject_raw_keys(call: Call, slots: Sequence[Slot]) -> None:
    for array in call.arrays_beside(slots):
        if is_raw_key(array.value):
            raise TypeError(
                f"{array.name} is a uint32{list(array.value.shape)} array, which looks like a raw "
                "random key; groups, microbatches and devices would share one dropout mask. Pass "
                "jax.random.wrap_key_data(key), or make the key with jax.random.key(seed)."
            )


def _reject_hidden_axes(name: str, loss: Any, trainable: PyTree) -> None:
    if hidden := varying.axes_of(loss) - varying.axes_of(trainable):
        raise ValueError(
            f"{name} varies over the mesh axes {tuple(sorted(hidden, key=str))} through a closure, "
            "so its gradient would be summed over them. Pass that data as an argument or, if the "
            "batch is split over them too, add them to axis_name."
        )


def _warn_if_constant(loss: Any) -> None:
    """Warns if `loss` does not depend on the parameters that are being differentiated."""
    reached = []

    def tangent_rule(primals: Any, tangents: Any) -> tuple[Any, Any]:
        reached.append(True)
        return primals[0], tangents[0]

    probe = jax.custom_jvp(lambda x: x)
    probe.defjvp(tangent_rule)
    probe(loss)
    if not reached:
        warnings.warn(
            "value_fn does not depend on its first argument, so SAM does nothing. Compute "
            "the loss from that argument, not from parameters or a model in a closure; for NNX, "
            "take value_fn from optax_sam.nnx.value_and_grad_with_fn.",
            stacklevel=2,
        )
