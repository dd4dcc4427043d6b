"""The examples' weights."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import checks, trees
from optax_sam._base.trees import PyTree

ExampleWeights = Callable[[Any], Any] | None

_EXAMPLE = "example_weights=lambda batch: batch['mask'].sum(1)"


def check_function(example_weights: ExampleWeights) -> None:
    if example_weights is not None:
        example = (
            f"{_EXAMPLE}; under optax.inject_hyperparams, pass static_args=('example_weights',)"
        )
        checks.function("example_weights", example_weights, example)


def check_values(name: str, weights: Any) -> None:
    """Requires real weights that, if they are known, are finite and not negative."""
    if jnp.iscomplexobj(weights):
        raise TypeError(
            f"{name} must be real, got {checks.describe(weights)}. Take their absolute values."
        )
    if checks.is_traced(weights):
        return
    known = np.asarray(weights, float)
    if not np.all(np.isfinite(known) & (known >= 0)):
        raise ValueError(
            f"{name} must be finite and not negative but have values from {known.min():g} to "
            f"{known.max():g}. Use 0 for padding."
        )


def of_batch(example_weights: Callable[[Any], Any], batch: PyTree, size: int) -> Any:
    """Calls the user's `example_weights` on `batch`, and checks the result."""
    weights = example_weights(batch)
    if isinstance(weights, (list, tuple)):
        weights = jnp.asarray(weights)
    if not checks.is_array(weights) or weights.shape != (size,) or jnp.iscomplexobj(weights):
        raise ValueError(
            f"example_weights must return {size} finite numbers, one real weight for each of the "
            f"{size} examples, got {checks.describe(weights)}. Try {_EXAMPLE}."
        )
    check_values("example_weights", weights)
    return weights


def as_floats(weights: Any) -> jax.Array:
    """The weights as floats. A negative weight becomes NaN, since a traced value cannot raise."""
    # The widest float that is enabled, since float64 data needs the weights' ratios in float64.
    weights = jnp.asarray(weights, trees.real_dtype(0.0))
    return jnp.where(weights < 0, jnp.nan, weights)
