"""A Keras model's loss as a pure function, and SAM's two passes over it."""

import dataclasses
import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import keras

from optax_sam._base import float8, trees
from optax_sam._batching import aux_data
from optax_sam._loss import weights as example_weights
from optax_sam._loss.bound import Convention
from optax_sam._loss.call import Call
from optax_sam._step import pure
from optax_sam._step.method import Method
from optax_sam._step.record import State
from optax_sam.keras import _weights

Values = list[jax.Array]
# A piece of weight 0 would drop out, and with it the predictions that the metrics need.
_LEAST_WEIGHT = 1e-20


def with_training(fn: Any, training: bool) -> dict[str, bool]:
    """The keyword argument `training`, if `fn` takes it."""
    return {"training": training} if "training" in inspect.signature(fn).parameters else {}


class Results(NamedTuple):
    """What the first pass made, besides the loss."""

    data: Any  # Its `(x, y, sample_weight)`.
    y_pred: Any
    non_trainable: Any  # The variables that it changed, by position.
    metrics: Any


@dataclasses.dataclass(frozen=True)
class Passes:
    """The wrapper, the model in it, and the values of the wrapper's variables before a step."""

    wrapper: Any
    model: Any
    trainable: Values
    non_trainable: Values
    metrics: Values

    def scope(self, **options: Any) -> Any:
        wrapper = self.wrapper
        variables = wrapper.trainable_variables + wrapper.non_trainable_variables
        values = self.trainable + self.non_trainable + self.metrics
        mapping = list(zip(variables + wrapper.metrics_variables, values, strict=True))
        return keras.StatelessScope(mapping, **options)

    def _predict(self, x: Any) -> Any:
        # As in a plain `fit`, only a model that takes `training` is told.
        return self.wrapper(x, **with_training(self.model.call, True))

    def _seed_shifts(self, key: jax.Array | None) -> dict[int, jax.Array]:
        """What gives a piece of the batch random draws of its own."""
        if key is None:
            return {}
        # The variables that are not weights are seeds, each with a count of its draws.
        weights = set(map(id, self.wrapper.weights))
        shift = jax.random.bits(key, (2,), "uint32").at[1].set(0)
        variables = self.wrapper.non_trainable_variables
        return {i: shift for i, v in enumerate(variables) if id(v) not in weights}

    def _loss(self, params: Any, batch: Any, key: jax.Array | None) -> tuple[jax.Array, Results]:
        (x, y, sample_weight), shifts = batch[0], self._seed_shifts(key)
        own = [v + shifts[i] if i in shifts else v for i, v in enumerate(self.non_trainable)]
        start = dataclasses.replace(self, trainable=jax.tree.leaves(params), non_trainable=own)
        variables = self.wrapper.non_trainable_variables
        with start.scope(collect_losses=True) as scope:
            before = [scope.get_current_value(v) for v in variables]
            y_pred = self._predict(x)
            loss = self.wrapper.compute_loss(x, y, y_pred, sample_weight)
        changed = {
            i: new - shifts[i] if i in shifts else new
            for i, new in enumerate(map(scope.get_current_value, variables))
            if new is not before[i]
        }
        metrics = [scope.get_current_value(v) for v in self.wrapper.metrics_variables]
        return loss, Results(batch[0], y_pred, changed, metrics)

    def _example_weights(self, method: Method, data: Any) -> jax.Array | None:
        if not method.cuts_batch:
            return None
        compiled = self.model.loss if self.wrapper.loss is None else self.wrapper.loss
        _weights.require_means(compiled)
        x, y, sample_weight = data
        if (given := method.options["example_weights"]) is not None:
            weights = example_weights.of_batch(given, data, len(jax.tree.leaves(x)[0]))
        else:
            with self.scope():
                weights = _weights.of_examples(compiled, lambda: self._predict(x), y, sample_weight)
        return None if weights is None else example_weights.as_floats(weights) + _LEAST_WEIGHT

    def run(
        self, method: Method, state: State, data: Any, loss_scale: Any
    ) -> tuple[jax.Array, Results, Values, State]:
        """The first pass's loss and results, SAM's gradient at `loss_scale`, and the next state."""
        variables, mask = self.wrapper.trainable_variables, method.options["mask"]
        params = [
            {float8.COLLECTION: value} if variable.overwrite_with_gradient else value
            for variable, value in zip(variables, self.trainable, strict=True)
        ]
        weights = self._example_weights(method, data)
        options = method.options | {
            "mask": mask(variables) if callable(mask) else mask,
            "example_weights": None if weights is None else lambda batch: batch[1],
        }
        resolved = dataclasses.replace(method, options=options)

        convention, start, key = Convention(True, loss_scale=loss_scale), self, None
        if method.cuts_batch:
            modes = Results("concat", "concat", aux_data.STATE, "sum")
            convention = convention._replace(batch_argnums=1, aux_reduce=modes)
            # Metrics hold sums, so each piece counts from zero and the counts are added.
            start = dataclasses.replace(self, metrics=list(map(jnp.zeros_like, self.metrics)))
            key = jax.random.key(0)

        def loss_fn(*args: Any) -> tuple[jax.Array, Results]:
            loss, results = start._loss(*args)
            # Only a stride makes the first pass's data differ from the batch.
            return loss, results if options["ascent_stride"] else results._replace(data=None)

        call = Call(loss_fn, params, ((data, weights), key), {})
        (loss, results), grads, state = pure.run_with_state(resolved, state, call, convention)

        if method.cuts_batch:
            results = results._replace(metrics=list(map(jnp.add, self.metrics, results.metrics)))
        grads = trees.cast_like(float8.with_scales(trees.scale(loss_scale, grads), grads), params)
        return loss, results._replace(data=results.data or data), jax.tree.leaves(grads), state
