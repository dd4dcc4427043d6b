"""The Keras model that trains another with SAM."""

import dataclasses
from typing import Any, Self, Unpack

import jax
import jax.numpy as jnp
import keras

from optax_sam._base import checks
from optax_sam._step import radius, record, stateful
from optax_sam._step.options import Options
from optax_sam._step.radius import Radius
from optax_sam.keras import _settings
from optax_sam.keras._passes import Passes, with_training

# Keras calls these on the wrapper, so a wrapped model's own would never run.
_NOT_FORWARDED = ("train_step", "test_step", "predict_step", "compute_metrics")


def _overrides(model: Any, name: str, base: type = keras.Model) -> bool:
    return getattr(type(model), name) is not getattr(base, name)


class _AutomaticRadius(keras.Layer):
    """Holds the radius's state as weights, which Keras saves, restores and distributes."""

    def __init__(self) -> None:
        super().__init__(name="automatic_radius", dtype="float32", trainable=False)
        for name, first in radius.init(jnp.float32)._asdict().items():
            initializer = keras.initializers.Constant(float(first.ravel()[0]))
            self.add_weight(shape=first.shape, initializer=initializer, trainable=False, name=name)
        self.built = True


@keras.saving.register_keras_serializable(package="optax_sam")
class SharpnessAwareMinimization(keras.Model):
    """Trains `model` with SAM. Compile and fit it as you would `model`, whose weights it shares.

    Both passes use one dropout mask. The loss, the metrics and BatchNorm's statistics are those of
    the unperturbed weights. `evaluate` and `predict` are `model`'s.

    Args:
        model: A Keras model. Its own `compute_loss` is used, if it has one.
        rho: The radius: a number, `"auto"`, `auto_rho(strength)`, or a schedule of the optimizer's
            `iterations`. Unless it is a number, the training logs show it as `rho`.
        name: The name of this model.
        **options: See `Options`. `mask` is a list of booleans like `model.trainable_variables`, or
            a function of those variables that gives one. `example_weights` is a function of
            `(x, y, sample_weight)`; by default it follows from the loss. There is no `axis_name`.

    Examples:
        >>> import keras, numpy as np, optax_sam
        >>> layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
        >>> model = keras.Sequential([layer])
        >>> sam = optax_sam.keras.SharpnessAwareMinimization(model, rho=0.5)
        >>> sam.compile(keras.optimizers.SGD(0.25), "mse")
        >>> history = sam.fit(np.ones((1, 1)), np.zeros((1, 1)), verbose=0)
        >>> print(history.history["loss"], model.get_weights()[0])
        [1.0] [[0.25]]
    """

    def __init__(
        self, model: Any, rho: Radius = 0.05, *, name: str | None = None, **options: Unpack[Options]
    ) -> None:
        if not isinstance(model, keras.Model):
            raise TypeError(
                f"model must be a keras.Model, got {checks.describe(model)}. Wrap a layer in "
                "keras.Sequential([layer])."
            )
        for step in _NOT_FORWARDED:
            if _overrides(model, step) and not _overrides(self, step, SharpnessAwareMinimization):
                raise TypeError(
                    f"model has a {step} of its own, which would not run. Override {step} in a "
                    "subclass of SharpnessAwareMinimization, or take the gradient of "
                    "optax_sam.sam_loss(loss_fn) in the model's own train_step."
                )
        # The policy tells `compile` to scale the loss. The inputs are the model's to cast.
        super().__init__(name=name, dtype=model.dtype_policy, autocast=False)
        self.model = model
        self._settings = _settings.Arguments(rho, options)
        self._method = self._settings.method()
        self.radius = _AutomaticRadius() if self._method.is_automatic else None
        if hasattr(model, "output_names"):  # Losses and metrics may be given by these.
            self.output_names = model.output_names
        self.built = model.built

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        return self.model(inputs) if training is None else self.model(inputs, training=training)

    @property
    def metrics(self) -> list[Any]:
        # Keras leaves out those that a nested model holds itself.
        found = super().metrics
        others = {id(x) for x in found + [x for layer in self.model.layers for x in layer.metrics]}
        return found + [x for x in keras.Layer.metrics.fget(self.model) if id(x) not in others]

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Any:
        if not _overrides(self.model, "compute_loss"):
            return super().compute_loss(x, y, y_pred, sample_weight, training)
        if self.loss is not None:
            raise ValueError(
                f"model has a compute_loss of its own, which cannot see loss={self.loss!r}. Give "
                "that to model.compile, and compile SharpnessAwareMinimization without a loss."
            )
        told = with_training(self.model.compute_loss, training)
        return self.model.compute_loss(x, y, y_pred, sample_weight, **told)

    def train_step(self, state: Any, data: Any) -> tuple[dict[str, Any], Any]:
        trainable, non_trainable, of_optimizer, metrics = map(list, state)
        passes = Passes(self, self.model, trainable, non_trainable, metrics)
        with keras.StatelessScope(list(zip(self.optimizer.variables, of_optimizer, strict=True))):
            loss_scale = self.optimizer.scale_loss(1.0)
            count = keras.ops.cast(self.optimizer.iterations, "int32")

        data = keras.utils.unpack_x_y_sample_weight(data)
        loss, results, grads, sam = passes.run(
            self._method, self._state(passes, count), data, loss_scale
        )
        trainable, of_optimizer = self.optimizer.stateless_apply(of_optimizer, grads, trainable)

        x, y, sample_weight = results.data
        with dataclasses.replace(passes, metrics=results.metrics).scope() as scope:
            for position, value in results.non_trainable.items():
                self.non_trainable_variables[position].assign(value)
            if isinstance(sam, record.AutoSamState):
                self._keep(sam.sam_radius)
            tracker = next(metric for metric in self.metrics if metric.name == "loss")
            tracker.update_state(loss, sample_weight=len(jax.tree.leaves(x)[0]))
            logs = self.compute_metrics(x, y, results.y_pred, sample_weight)
        if self._method.is_automatic or callable(self._method.rho):
            logs["rho"] = record.get_info(sam).rho
        non_trainable, metrics = (
            [scope.get_current_value(variable) for variable in variables]
            for variables in (self.non_trainable_variables, self.metrics_variables)
        )
        return logs, (trainable, non_trainable, of_optimizer, metrics)

    def _state(self, passes: Passes, count: jax.Array) -> record.State:
        """SAM's state before this step. Only an automatic radius has anything to remember."""
        unmasked = dataclasses.replace(self._method, options={**self._method.options, "mask": None})
        state = stateful.init(unmasked, passes.trainable)._replace(sam_step=count)
        if self.radius is None:
            return state
        with passes.scope():
            kept = radius.RadiusState(*(variable.value for variable in self.radius.weights))
        return record.AutoSamState(*state[:4], kept)

    def _keep(self, state: radius.RadiusState) -> None:
        assert self.radius is not None
        for variable, value in zip(self.radius.weights, state, strict=True):
            variable.assign(value)

    def get_config(self) -> dict[str, Any]:
        model = keras.saving.serialize_keras_object(self.model)
        return {"model": model, "name": self.name, **self._settings.config()}

    def get_build_config(self) -> dict[str, Any] | None:
        # Loading builds `model` after this wrapper is made. Without a configuration, the wrapper
        # would stay unbuilt, and Keras would drop the optimizer's saved state.
        return super().get_build_config() or ({"by_model": True} if self.built else None)

    def build_from_config(self, config: dict[str, Any]) -> None:
        if "by_model" in config:
            self.built = True
        else:
            super().build_from_config(config)

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        return cls(**_settings.arguments_from(config, custom_objects))
