"""A Keras model whose gradient is SAM's."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any, Unpack

import keras

from optax_sam._base import checks
from optax_sam._step import backward_rule
from optax_sam._step.options import Options
from optax_sam._step.radius import Radius
from optax_sam.keras import _method
from optax_sam.keras._nested import Nested
from optax_sam.keras._validated import Validated
from optax_sam.keras._view import View


def _check_model(model: Any) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"model must be a keras.Model, got {checks.describe(model)}. Wrap a layer in "
            "keras.Sequential([layer])."
        )
    if isinstance(model, View):
        raise TypeError("model trains with SAM already. For another radius, pass model.model.")
    for name in vars(model).keys() & {"fit", "train_step", "compute_loss_and_updates"}:
        raise TypeError(
            f"model.{name} was replaced on the instance, so it would run without SAM. Override "
            f"{name} in a subclass."
        )
    try:
        call = inspect.signature(model.compute_loss_and_updates).bind
        call(*range(6), training=True, optimizer_variables=None)
    except TypeError:
        raise TypeError(
            "model has a compute_loss_and_updates with arguments of its own, for a train_step of "
            f"its own. {_method.OWN_GRADIENT}"
        ) from None


@keras.saving.register_keras_serializable(package="optax_sam")
class SharpnessAwareMinimization(View):
    """`model`, with SAM's gradient in place of the plain one.

    The result is an instance of `model`'s class, with its layers, weights, attributes and methods,
    and their weights files are interchangeable. It trains as `model` was compiled, until it is
    compiled itself. `model` goes on training without SAM.

    Both passes use one dropout mask. The loss, the metrics and BatchNorm's statistics are those of
    the whole batch at the unperturbed weights.

    Import `optax_sam.keras` before `keras.models.load_model` opens a saved one.

    Args:
        model: A Keras model. If it has a `train_step` of its own, that must differentiate the loss
            of `compute_loss_and_updates`, as Keras's does.
        rho: The radius: a number, `"validation"`, `"auto"`, `auto_rho(strength)`, or a schedule of
            the optimizer's `iterations`. Unless it is a number, the training logs show it as `rho`.
            `"validation"` needs `fit`'s validation data. It also logs the `gap`, `target` and
            `change` of `get_steering`.
        name: A name other than `model`'s.
        **options: See `Options`. `mask` is a list of booleans like `model.trainable_variables`, or
            a function of those variables that gives one. `example_weights` is a function of
            `(x, y, sample_weight)`. There is no `axis_name`.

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

    train_function: Any

    def __init__(
        self, model: Any, rho: Radius = 0.05, *, name: str | None = None, **options: Unpack[Options]
    ) -> None:
        _check_model(model)
        method = _method.SavedMethod(rho, options)
        self._attach(model, *[Validated] * bool(method.steers))
        own = {"name": name or model.name, "_sam": method, "_sam_radius": method.radius}
        self.__dict__.update(own, _compiled_for=[])
        if hasattr(model, "save_to_preset"):  # keras-hub could not load a preset of this class.
            self.__dict__["save_to_preset"] = model.save_to_preset

    def __getattr__(self, name: str) -> Any:
        # `model` is not a property, which would hide the wrapped model's own attribute `model`.
        return self._viewed() if name == "model" else object.__getattribute__(self, name)

    @property
    def variables(self) -> list[Any]:
        return super().variables + self._sam.variables

    def compute_loss_and_updates(
        self,
        trainable_variables: Any,
        non_trainable_variables: Any,
        metrics_variables: Any,
        x: Any,
        y: Any,
        sample_weight: Any,
        training: bool = False,
        optimizer_variables: Any = None,
    ) -> Any:
        own = super().compute_loss_and_updates

        def plain(trainable: Any, others: Any, metrics: Any, batch: Any, of_optimizer: Any) -> Any:
            keywords = {"training": training, "optimizer_variables": of_optimizer}
            return own(trainable, others, metrics, *batch, **keywords)

        variables = map(list, (trainable_variables, non_trainable_variables, metrics_variables))
        arguments = *variables, (x, y, sample_weight), optimizer_variables
        if not training:
            return plain(*arguments)
        step = functools.partial(_method.step, self, self._sam, plain)
        return backward_rule.substitute(plain, step, _method.OWN_GRADIENT, *arguments)

    def train_step(self, state: Any, data: Any) -> tuple[dict[str, Any], Any]:
        before = self._sam.steps_traced
        logs, state = super().train_step(state, data)
        if self._sam.steps_traced == before and self.trainable_variables:
            raise TypeError(
                "model has a train_step of its own, which would run without SAM. "
                + _method.OWN_GRADIENT
            )
        with keras.StatelessScope(list(zip(self.non_trainable_variables, state[1], strict=True))):
            return logs | {k: x for k, x in self._sam.logs().items() if k not in logs}, state

    def _forget_stale_functions(self) -> None:
        """Drops the cached step functions if this wrapper or its model has been compiled again."""
        now = [self.optimizer, self.loss, *self.metrics[:1]]
        if list(map(id, now)) != list(map(id, self._compiled_for)):
            self.__dict__.update(train_function=None, test_function=None, _compiled_for=now)

    def make_test_function(self, force: bool = False) -> None:
        self._forget_stale_functions()
        super().make_test_function(force)

    def make_train_function(self, force: bool = False) -> None:
        self._forget_stale_functions()
        if self.train_function is not None and not force:
            return
        super().make_train_function(force)
        compiled = self.train_function

        def train_function(state: Any, batches: Iterator[Any]) -> Any:
            try:
                return compiled(state, batches)
            except (TypeError, ValueError):
                # `fit` has emptied the variables, so they are refilled or the weights are lost.
                variables = self.trainable_variables + self.non_trainable_variables
                variables += self.optimizer.variables + self.metrics_variables
                for variable, value in zip(variables, keras.tree.flatten(state), strict=True):
                    if not value.is_deleted():
                        variable.assign(value)
                raise

        self.train_function = train_function

    def load_weights(self, filepath: Any, skip_mismatch: bool = False, **kwargs: Any) -> None:
        try:
            super().load_weights(filepath, skip_mismatch=skip_mismatch, **kwargs)
        except ValueError as error:
            try:  # A weights file does not name its format, so try the nested one.
                Nested(self).load_weights(filepath, **kwargs)
            except ValueError:
                raise error from None

    def get_config(self) -> dict[str, Any]:
        model = keras.saving.serialize_keras_object(self._viewed())
        model.pop("compile_config", None)
        return {"model": model, "name": self.name, "format": 2, **self._sam.config()}

    def get_compile_config(self) -> dict[str, Any]:
        # In Keras, `compile` keeps the earlier loss or metrics where it is given none.
        config, earlier = super().get_compile_config(), self._viewed().get_compile_config()
        for names in (("loss", "loss_weights"), ("metrics", "weighted_metrics")):
            if config and earlier and all(config.get(name) is None for name in names):
                config |= {name: earlier[name] for name in names if name in earlier}
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        arguments = _method.arguments_from(config, custom_objects)
        return cls(**arguments) if arguments.pop("format", None) else Nested(cls(**arguments))
