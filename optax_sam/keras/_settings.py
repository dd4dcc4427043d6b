"""The radius and options of a Keras model, checked, and in a form that Keras can save."""

import dataclasses
import warnings
from typing import Any

import keras

from optax_sam._step import assembly, radius
from optax_sam._step.method import Method

_NOT_IN_KERAS = {
    "axis_name": "Keras lays out the devices itself: use keras.distribution.",
    "num_batch_splits": "Give the size of a split instead: m=batch_size // num_batch_splits.",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Arguments:
    """As the user gave them. Keras would replace a bare dictionary or list by one of its own."""

    rho: Any
    options: Any

    def method(self) -> Method:
        for name in self.options.keys() & _NOT_IN_KERAS.keys():
            raise TypeError(
                f"There is no option {name} (given {self.options[name]!r}). {_NOT_IN_KERAS[name]}"
            )
        return assembly.make(self.rho, self.options)

    def config(self) -> dict[str, Any]:
        is_record = isinstance(self.rho, radius.AutoRho)
        values = {"strength": self.rho.strength} if is_record else {"rho": self.rho}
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
    """The constructor's arguments, from a configuration that holds `Arguments.config()`."""
    arguments = {
        name: keras.saving.deserialize_keras_object(x, custom_objects=custom_objects)
        for name, x in config.items()
    }
    if "strength" in arguments:
        arguments["rho"] = radius.auto_rho(arguments.pop("strength"))
    return arguments
