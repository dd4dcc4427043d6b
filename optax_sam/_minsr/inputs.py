"""Checks the user's arguments, and turns their model into a function to real numbers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import checks, leaves, models, real_vectors
from optax_sam._base.trees import PyTree
from optax_sam._loss import batch as batches

# From the parameters and one sample to a vector of real numbers.
Model = Callable[[PyTree, PyTree], jax.Array]


def hyperparameters(damping: Any, momentum: Any) -> tuple[Any, Any]:
    damping, momentum = checks.as_real(damping), checks.as_real(momentum)
    checks.number("damping", damping, "damping=1e-3; 0 leaves the kernel singular", open_low=True)
    checks.number("momentum", momentum, "momentum=0.9, or 0.0 for none", high=1.0)
    return damping, momentum


def trainable(params: PyTree) -> PyTree:
    """The leaves to differentiate. Refuses NNX models, and leaves hidden by `optax.masked`."""
    for model in models.within(params):
        raise TypeError(
            f"params holds the NNX model {type(model).__name__}. Pass its parameters alone, from "
            "graph, params, rest = nnx.split(model, nnx.Param, ...), and call nnx.merge in your "
            "function."
        )
    fix = "To freeze a leaf, apply jax.lax.stop_gradient to it in your function."
    leaves.require_unmasked(params, fix)
    return leaves.require_trainable(params)


def sample_count(name: str, samples: PyTree, weights: Any = None, *, is_whole: bool = True) -> int:
    """Checks and counts the samples. The weights may all be 0 only in one device's part."""
    count = batches.count_examples({name: samples})
    batches.require_splittable({name: samples}, count)
    if not count:
        raise ValueError(f"{name} must have a leading size of at least 1, got 0. Skip this step.")
    if weights is not None:
        batches.check_weights("weights", one_per_sample("weights", weights, count))
        if is_whole and not checks.is_traced(weights) and not np.any(weights):
            raise ValueError("weights are all zero. Give at least one sample a positive weight.")
    return count


def one_per_sample(name: str, values: Any, count: int) -> Any:
    if not checks.is_array(values) or values.shape != (count,):
        raise ValueError(
            f"{name} must be an array of shape ({count},), one number for each sample, got "
            f"{checks.describe(values)}. Flatten chains into the leading axis of both, as in "
            f"{name}.reshape(-1)."
        )
    return values


def _is_inexact(x: Any) -> bool:
    return checks.is_array(x) and jnp.issubdtype(x.dtype, jnp.inexact)


def wave_function(log_psi: Callable[..., Any]) -> Model:
    """Wraps `log_psi` to return `[log amplitude]`, or `[log amplitude, phase]` if it is complex."""
    checks.function("log_psi", log_psi, "log_psi=lambda w, sample: model.apply(w, sample)")

    def model(params: PyTree, sample: PyTree) -> jax.Array:
        value = log_psi(params, sample)
        if not _is_inexact(value) or value.ndim:
            raise TypeError(
                "log_psi must return one real or complex floating scalar for one sample, got "
                f"{checks.describe(value)}. Squeeze a last axis of size 1, and join two outputs "
                "as log_amplitude + 1j * phase."
            )
        return real_vectors.of_tree(value)

    return model


def residuals(residual_fn: Callable[..., Any]) -> Model:
    """Wraps `residual_fn` to return one real vector, in which a complex entry counts as two."""
    checks.function("residual_fn", residual_fn, "residual_fn=lambda w, xy: xy[0] @ w - xy[1]")

    def model(params: PyTree, example: PyTree) -> jax.Array:
        value = residual_fn(params, example)
        arrays = jax.tree.leaves(value)
        if not all(map(_is_inexact, arrays)) or not any(x.size for x in arrays):
            raise TypeError(
                "residual_fn must return a floating array, or a tree of them, with at least one "
                f"entry, got {checks.describe(value)}. Return prediction - target for one example."
            )
        return real_vectors.of_tree(value)

    return model
