"""Directions: transformations from the first gradient to the direction of ascent."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_sam._base import checks, trees
from optax_sam._base.trees import PyTree, Scalar


class AverageState(NamedTuple):
    sam_average: PyTree
    sam_average_started: jax.Array


class VelocityState(NamedTuple):
    sam_velocity: PyTree  # This is -v, the way the parameters move, so no step has to negate it.


def wide_zeros(params: PyTree) -> PyTree:
    """Zeros in float32 at least, since a narrower average would lose its small updates."""
    return jax.tree.map(lambda x: jnp.zeros_like(x, trees.wide_dtype(x.dtype)), params)


def _averaging(
    theta: Scalar, output: Callable[[PyTree, PyTree, PyTree], PyTree]
) -> optax.GradientTransformation:
    """Keeps an average that starts at the first gradient; emits `output(grads, old, new)`."""

    def init(params: PyTree) -> AverageState:
        return AverageState(wide_zeros(params), jnp.zeros((), bool))

    def update(grads: PyTree, state: AverageState, params: PyTree = None) -> tuple[PyTree, PyTree]:
        old = state.sam_average
        share = jnp.where(state.sam_average_started, theta, 1.0)
        new = trees.add(trees.scale(1 - share, old), grads, share)
        return output(grads, old, new), AverageState(new, jnp.ones((), bool))

    return optax.GradientTransformation(init, update)


def moving_average(theta: Scalar) -> optax.GradientTransformation:
    r"""VaSSO's direction: \(d \leftarrow (1 - \theta)\, d + \theta g\), starting at \(g\).

    Args:
        theta: The weight of the new gradient, which is the opposite of an Optax `decay`.

    Examples:
        >>> from optax_sam import parts
        >>> tx = parts.sharpness_aware(0.1, direction=parts.moving_average(0.4))
    """
    checks.number("theta", theta, "theta=0.9", high=1, open_low=True, open_high=False)
    return _averaging(theta, lambda grads, old, new: new)


def subtract_average(sigma: Scalar, decay: Scalar) -> optax.GradientTransformation:
    r"""Friendly SAM's direction \(g - \sigma m\); then \(m \leftarrow \lambda m + (1-\lambda) g\).

    The first step subtracts nothing, and sets \(m = g\).

    Args:
        sigma: How much of the average to subtract.
        decay: The average's decay \(\lambda\).

    Examples:
        >>> from optax_sam import parts
        >>> tx = parts.sharpness_aware(0.1, direction=parts.subtract_average(1.0, 0.9))
    """
    checks.number("sigma", sigma, "sigma=1.0")
    checks.number("decay", decay, "decay=0.9", high=1)
    return _averaging(1 - decay, lambda grads, old, new: trees.add(grads, old, -sigma))


def momentum(decay: Scalar) -> optax.GradientTransformation:
    r"""Momentum-SAM's direction \(-v\); then \(v \leftarrow \mu v + G\).

    It goes with `from_history=True`, which feeds it each step's result \(G\).

    Args:
        decay: The momentum \(\mu\).

    Examples:
        >>> from optax_sam import parts
        >>> tx = parts.sharpness_aware(0.3, direction=parts.momentum(0.9), from_history=True)
    """
    checks.number("decay", decay, "decay=0.9", high=1)

    def update(grads: PyTree, state: VelocityState, params: PyTree = None) -> tuple[PyTree, PyTree]:
        old = state.sam_velocity
        return old, VelocityState(trees.add(trees.scale(decay, old), grads, -1.0))

    return optax.GradientTransformation(lambda params: VelocityState(wide_zeros(params)), update)
