"""How much each example counts in a compiled loss, so that pieces average to the whole batch.

By default, Keras divides by the number of examples, whatever their sample weights. With a mask it
divides by the number of unmasked terms, and some reductions divide by the sample weights' sum.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import keras

_CUT = "m, microbatch_size and ascent_stride average the loss over parts of the batch"


class _Weights(keras.losses.Loss):
    """A loss of 1 that is not reduced: what is left is a tensor's mask times its sample weights."""

    def __init__(self) -> None:
        super().__init__(reduction=None)

    def call(self, y_true: Any, y_pred: Any) -> jax.Array:
        return jnp.ones(())


def _weigh(tensor: jax.Array, sample_weight: Any = None) -> jax.Array:
    return _Weights()(tensor, tensor, sample_weight)


def _loss_objects(compiled: Any) -> list[Any]:
    """The losses that have settings. A name or a function gets Keras's defaults."""
    return [x for x in keras.tree.flatten(compiled) if isinstance(x, keras.losses.Loss)]


def require_means(compiled: Any) -> None:
    for loss in _loss_objects(compiled):
        if loss.reduction == "sum":
            raise ValueError(
                f"The loss {loss.name!r} has reduction='sum', but {_CUT}. Use the default "
                "reduction, 'sum_over_batch_size'."
            )


def of_examples(
    compiled: Any, predict: Callable[[], Any], y: Any, sample_weight: Any
) -> jax.Array | None:
    """Each example's share in the loss's divisor, or None if they all have the same.

    Only the masks of `predict()` are used, so the compiler drops the rest of it.
    """
    losses, outputs = _loss_objects(compiled), keras.tree.flatten(predict())
    if not any(loss.reduction == "mean_with_sample_weight" for loss in losses):
        sample_weight = None
    targets, given = keras.tree.flatten(y), keras.tree.flatten(sample_weight)

    if len(outputs) > 1 or len(targets) > 1:
        is_masked = any(_weigh(output).ndim for output in outputs)
        ignores = any(loss.get_config().get("ignore_class") is not None for loss in losses)
        if is_masked or ignores or sample_weight is not None:
            raise ValueError(
                f"{_CUT}, but this model has several outputs, and a mask, ignore_class or "
                "reduction='mean_with_sample_weight' may weigh the parts differently for each. "
                "Say how much each example counts: example_weights=lambda data: ..., where data "
                "is (x, y, sample_weight)."
            )
        return None

    weights = _weigh(outputs[0], given[0])
    for loss in losses:  # It may mask terms itself, as it does for `ignore_class`.
        pair = (jnp.asarray(x, loss.dtype) for x in (targets[0], outputs[0]))
        weights = _weigh(loss.call(*pair), weights)
    return weights.reshape(len(weights), -1).sum(1) if weights.ndim else None
