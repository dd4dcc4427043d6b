"""The radius and options of a Keras model, and the radius's state, in forms that Keras saves."""

import warnings
from typing import Any

import jax
import keras
import numpy as np

from optax_sam._step import radius, record, steering
from optax_sam._step.transformation import sam

_NOT_IN_KERAS = {
    "axis_name": "Keras lays out the devices itself: use keras.distribution.",
    "num_batch_splits": "Give the size of a split instead: m=batch_size // num_batch_splits.",
}


class _AutomaticRadius(keras.Layer):  # Saved files hold this name.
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
        # A file from a run without this kind of radius leaves it as it is.
        if len(store.keys()) == len(self.weights):
            super().load_own_variables(store)


class Settings:
    """The arguments as the user gave them, and variables for whatever the radius remembers.

    Attributes:
        steers: Whether the radius needs the validation loss, whose latest value is `radius`'s last.
        radius: The layer that is saved.
        variables: That layer's, after those that carry the last step's record to the logs.
    """

    def __init__(self, rho: Any, options: Any) -> None:
        for name in options.keys() & _NOT_IN_KERAS.keys():
            raise TypeError(
                f"There is no option {name} (given {options[name]!r}). {_NOT_IN_KERAS[name]}"
            )
        sam(rho, **options)  # Checks them.
        self.rho, self.options, self.steps_traced = rho, options, 0
        self.steers = isinstance(radius.rule_of(rho), steering.SteeredRho)
        self.cuts_batch = bool(options.get("m") or options.get("microbatch_size"))
        floatx = keras.config.floatx()
        self._first = sam(rho, **options | {"mask": None}).init(np.zeros(1, floatx))
        latest = np.array(np.nan, np.result_type(floatx, "float32")) if self.steers else None
        # A steered radius counts its own steps. The files of any other hold the radius alone.
        start = 0 if self.steers else len(record.SamState._fields)
        self.radius = _AutomaticRadius("sam_radius", (self._first[start:], latest))
        varies = callable(rho) or self.radius.weights
        self._record = _AutomaticRadius("sam_record", self._first[:start] if varies else None)
        self.variables = self._record.weights + self.radius.weights

    def method(self, variables: list[Any]) -> Any:
        mask = self.options.get("mask")
        return sam(self.rho, **self.options | {"mask": mask(variables) if callable(mask) else mask})

    def read(self, count: Any) -> tuple[Any, dict[str, Any]]:
        """SAM's state after `count` updates, and the keywords of its step."""
        values = [x.value for x in self.variables] or jax.tree.leaves(self._first)
        keywords = {"validation_loss": values.pop()} if self.steers else {}
        state = jax.tree.unflatten(jax.tree.structure(self._first), values)
        is_own = self.steers and not callable(getattr(self.rho, "strength", None))
        return state if is_own else state._replace(sam_step=count), keywords

    def write(self, state: Any) -> None:
        for variable, x in zip(self.variables, jax.tree.leaves(state), strict=False):
            variable.assign(x)

    def note_validation(self, loss: float) -> None:
        self.variables[-1].assign(loss)

    def logs(self) -> dict[str, Any]:
        state, _ = self.read(0)
        logs = {"rho": record.get_info(state).rho} if self.variables else {}
        if self.steers:
            logs |= zip(("gap", "target", "change"), steering.get_steering(state), strict=True)
        return logs

    def config(self) -> dict[str, Any]:
        is_record = isinstance(self.rho, (radius.AutoRho, steering.SteeredRho))
        values = {"strength": self.rho.strength} if is_record else {"rho": self.rho}
        values |= {"validation": True} if is_record and self.steers else {}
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
    """The constructor's arguments, from a configuration that holds `Settings.config()`."""
    arguments = {
        name: keras.saving.deserialize_keras_object(x, custom_objects=custom_objects)
        for name, x in config.items()
    }
    if "strength" in arguments:
        validation = arguments.pop("validation", False)
        arguments["rho"] = radius.auto_rho(arguments.pop("strength"), validation=validation)
    return arguments
