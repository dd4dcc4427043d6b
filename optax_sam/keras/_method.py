"""Saves SAM's arguments and state in a Keras model, and takes SAM's step on Keras variables."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from optax_sam._base import leaves
from optax_sam._step import radius, stateful, steering
from optax_sam._step.pure import stateful_value_and_grad
from optax_sam._step.transformation import sam

OWN_GRADIENT = (
    "SAM enters where train_step differentiates the loss of compute_loss_and_updates, with Keras's "
    "signature, in the trainable variables. For any other step, leave the model unwrapped, and "
    "differentiate optax_sam.sam_loss(loss_fn) in it."
)
_NOT_IN_KERAS = {
    "axis_name": "Keras lays out the devices itself: use keras.distribution.",
    "num_batch_splits": "Give the size of a split instead: m=batch_size // num_batch_splits.",
}


class _AutomaticRadius(keras.Layer):  # Saved files hold this class name, so it cannot change.
    """Holds a radius's state as weights, which Keras saves, restores and distributes."""

    def __init__(self, name: str, values: Any) -> None:
        super().__init__(name=name, trainable=False)
        for i, x in enumerate(jax.tree.leaves(values)):
            variable = self.add_weight(
                shape=x.shape, dtype=x.dtype, trainable=False, name=f"{name}_{i}"
            )
            variable.assign(x)
        self.built = True

    def load_own_variables(self, store: Any) -> None:
        # A file from a run with another kind of radius leaves these weights unchanged.
        if len(store.keys()) == len(self.weights):
            super().load_own_variables(store)


class SavedMethod:
    """SAM's arguments as the user gave them, and Keras variables that hold SAM's state.

    Attributes:
        steers: Whether the radius reads the validation loss, which the last variable then holds.
        radius: The layer whose weights are saved with the model.
        variables: The unsaved variables that take the last step to the logs, then `radius`'s.
    """

    def __init__(self, rho: Any, options: Any) -> None:
        for name in options.keys() & _NOT_IN_KERAS.keys():
            raise TypeError(
                f"There is no option {name} (given {options[name]!r}). {_NOT_IN_KERAS[name]}"
            )
        sam(rho, **options)  # Checks the arguments.
        self.rho, self.options, self.steps_traced = rho, options, 0
        self._rule = radius.rule_of(rho)
        self.steers = self._rule.reads_validation
        self.cuts_batch = bool(options.get("m") or options.get("microbatch_size"))
        floatx = keras.config.floatx()
        self._first = sam(rho, **options | {"mask": None}).init(np.zeros(1, floatx))
        latest = np.array(np.nan, np.result_type(floatx, "float32")) if self.steers else None
        # A steered radius counts its own steps, so its whole state is saved. For any other radius,
        # the fields of `SamState` are not saved.
        start = 0 if self.steers else len(stateful.SamState._fields)
        self.radius = _AutomaticRadius("sam_radius", (self._first[start:], latest))
        varies = callable(rho) or self.radius.weights
        self._record = _AutomaticRadius("sam_record", self._first[:start] if varies else None)
        self.variables = self._record.weights + self.radius.weights

    def transformation(self, variables: list[Any]) -> Any:
        mask = self.options.get("mask")
        return sam(self.rho, **self.options | {"mask": mask(variables) if callable(mask) else mask})

    def read(self, count: Any) -> tuple[Any, dict[str, Any]]:
        """Returns SAM's state after `count` updates, and the next step's keyword arguments."""
        values = [x.value for x in self.variables] or jax.tree.leaves(self._first)
        keywords = {"validation_loss": values.pop()} if self.steers else {}
        state = jax.tree.unflatten(jax.tree.structure(self._first), values)
        # Schedules follow the optimizer's count.
        counts_itself = self.steers and not callable(self._rule.value)
        return state if counts_itself else state._replace(sam_step=count), keywords

    def write(self, state: Any) -> None:
        for variable, x in zip(self.variables, jax.tree.leaves(state), strict=False):
            variable.assign(x)

    def note_validation(self, loss: float) -> None:
        self.variables[-1].assign(loss)

    def logs(self) -> dict[str, Any]:
        state, _ = self.read(0)
        logs = {"rho": stateful.get_info(state).rho} if self.variables else {}
        if self.steers:
            logs |= zip(("gap", "target", "change"), steering.get_steering(state), strict=True)
        return logs

    def config(self) -> dict[str, Any]:
        values = {"rho": self.rho}
        if self._rule.adapts and not isinstance(self.rho, str):  # It came from `auto_rho`.
            values = {"strength": self._rule.value} | ({"validation": True} if self.steers else {})
        values |= self.options
        for name, value in values.items():
            if getattr(value, "__closure__", None):
                warnings.warn(
                    f"{name} is a closure, which keras.saving.load_model cannot rebuild. Use a "
                    "Keras LearningRateSchedule or a function registered with "
                    "keras.saving.register_keras_serializable, or resume with load_weights.",
                    stacklevel=2,
                )
        return {name: keras.saving.serialize_keras_object(x) for name, x in values.items()}


def arguments_from(config: dict[str, Any], custom_objects: Any) -> dict[str, Any]:
    """The constructor's arguments, from a configuration that holds `SavedMethod.config()`."""
    arguments = {
        name: keras.saving.deserialize_keras_object(x, custom_objects=custom_objects)
        for name, x in config.items()
    }
    if "strength" in arguments:
        validation = arguments.pop("validation", False)
        arguments["rho"] = radius.auto_rho(arguments.pop("strength"), validation=validation)
    return arguments


def _size(batch: Any) -> int:
    return len(jax.tree.leaves(batch)[0])


def _add(total: jax.Array, x: jax.Array) -> jax.Array:
    return total + (x if jnp.issubdtype(total.dtype, jnp.inexact) else x.round()).astype(
        total.dtype
    )


def step(
    model: Any,
    method: SavedMethod,
    plain: Callable[..., Any],
    trainable: Any,
    non_trainable: Any,
    metrics: Any,
    batch: Any,
    of_optimizer: Any,
) -> tuple[Any, list[jax.Array]]:
    """Returns `plain`'s result and SAM's gradient. Loss and gradient include the loss scale.

    `plain` is the model's own `compute_loss_and_updates`, and the later arguments are passed to it.
    """
    method.steps_traced += 1
    with keras.StatelessScope(list(zip(model.optimizer.variables, of_optimizer, strict=True))):
        scale = model.optimizer.scale_loss(1.0)
        count = keras.ops.cast(model.optimizer.iterations, "int32")
    variables, others = model.trainable_variables, model.non_trainable_variables
    params = [
        {leaves.FLOAT8_SCALES: x} if variable.overwrite_with_gradient else x
        for variable, x in zip(variables, trainable, strict=True)
    ]
    known = set(map(id, model.weights + method.variables))
    seeds, first_key = [i for i, x in enumerate(others) if id(x) not in known], jax.random.key(0)
    bases = [jnp.where(jnp.isfinite(x), x, jnp.zeros_like(x)) for x in metrics]

    def loss_fn(params: Any, batch: Any, key: jax.Array) -> tuple[jax.Array, Any]:
        # SAM folds `key` for each part of the batch. Keras's seeds are shifted by a number drawn
        # from `key`, so that each part has its own dropout. For the whole batch the shift is 0.
        shift = jax.random.bits(key, (), "uint32") - jax.random.bits(first_key, (), "uint32")
        shifts = dict.fromkeys(seeds, jnp.zeros(2, "uint32").at[0].set(shift))
        before = [x + shifts[i] if i in shifts else x for i, x in enumerate(non_trainable)]
        loss, (unscaled, y_pred, after, counted) = plain(
            jax.tree.leaves(params), before, metrics, batch, of_optimizer
        )
        changed = {
            i: x - shifts[i] if i in shifts else x
            for i, x in enumerate(after)
            if x is not before[i]
        }
        if method.cuts_batch:
            # Aux that depends on BatchNorm is averaged over the parts, which is wrong for a sum. So
            # the loss is taken out of `unscaled`, and each metric's increment is divided by the
            # part's size. Both are undone after the step.
            unscaled -= loss / scale
            counted = [(x - old) / _size(batch) for x, old in zip(counted, bases, strict=True)]
        return loss / scale, (unscaled, y_pred, changed, counted)

    value_and_grad = stateful_value_and_grad(
        loss_fn,
        method.transformation(variables),
        has_aux=True,
        batch_argnums=1,
        aux_reduce="state",
        loss_scale=scale,
    )
    with keras.StatelessScope(list(zip(others, non_trainable, strict=True))):
        state, keywords = method.read(count)
    (loss, (unscaled, y_pred, changed, counted)), grads, state = value_and_grad(
        state, params, batch, first_key, **keywords
    )
    if method.cuts_batch:
        unscaled += loss
        counted = [_add(old, x * _size(batch)) for x, old in zip(counted, bases, strict=True)]
    with keras.StatelessScope(list(zip(others, non_trainable, strict=True))) as scope:
        method.write(state)
    after = [changed.get(i, scope.get_current_value(x)) for i, x in enumerate(others)]
    grads = [
        (g if variable.overwrite_with_gradient else scale * g).astype(variable.dtype)
        for variable, g in zip(variables, jax.tree.leaves(grads), strict=True)
    ]
    y_pred = jax.tree.map(jnp.copy, y_pred)  # Drops Keras's masks, as a plain step does.
    return (loss * scale, (unscaled, y_pred, after, counted)), grads
