"""The two blocks that make a perturbation, each an Optax transformation.

A direction maps the first gradient to the direction of ascent. A geometry, given `p`, maps that to
the perturbation at radius 1.
"""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_sam._base import checks, trees
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._step import formula

Geometry = Callable[[Any], optax.GradientTransformation]

_WEIGHT_NAME = re.compile(r"weight|kernel|scale|gain|gamma|(^|_)[wg]\d*($|_)")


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


def _require_p(p: Any, allowed: tuple[float, ...], why: str) -> jax.Array:
    """Raises if a concrete `p` is not allowed. Returns whether `p` is allowed, for a traced `p`."""
    if not checks.is_traced(p) and float(p) not in allowed:
        choices = " or ".join(f"p={value:g}" for value in allowed)
        raise ValueError(f"p={checks.describe(p)} makes no sense here: {why}. Use {choices}.")
    return jnp.any(jnp.asarray(p, float) == jnp.array(allowed, float))


def scaled_ball(scale_fn: Callable[[PyTree, PyTree], PyTree]) -> Geometry:
    r"""A ball stretched entry by entry: \(T\, u(T d)\), where \(u\) is `ball(p)`.

    Args:
        scale_fn: Maps `(direction, params)` to the tree \(T\).

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from optax_sam import parts
        >>> relative = parts.scaled_ball(lambda direction, params: jax.tree.map(jnp.abs, params))
        >>> tx = parts.sharpness_aware(0.5, geometry=relative)
    """
    checks.function("scale_fn", scale_fn, "scaled_ball(lambda direction, params: params)")

    def geometry(p: Any) -> optax.GradientTransformation:
        def stretch(direction: PyTree, params: PyTree) -> PyTree:
            scales = scale_fn(direction, params)

            def times_scales(tree: PyTree) -> PyTree:
                return jax.tree.map(lambda t, x: jnp.asarray(t, x.dtype) * x, scales, tree)

            return times_scales(formula.unit_ascent(times_scales(direction), p))

        return optax.stateless(stretch)

    return geometry


def unnormalized(p: Any = 2) -> optax.GradientTransformation:
    r"""No ball at all: the perturbation is \(\rho\, d\).

    Examples:
        >>> from optax_sam import parts
        >>> tx = parts.sharpness_aware(0.1, geometry=parts.unnormalized)
    """
    ok = _require_p(p, (2,), "an unnormalised ascent has no ball whose norm it could set")
    return optax.stateless(lambda direction, _: trees.nan_unless(ok, direction))


def _into_round_ball(tree: PyTree) -> PyTree:
    return trees.divide(tree, jnp.maximum(trees.norm(tree), 1))


def _into_box(tree: PyTree) -> PyTree:
    def clip(x: jax.Array) -> jax.Array:
        return x / jnp.sqrt(jnp.maximum(trees.abs_squared(x), 1)).astype(x.dtype)

    return jax.tree.map(clip, tree)


def projected_ascent(steps: int, step_size: Scalar | None = None) -> Geometry:
    r"""Several ascent steps: \(\epsilon \leftarrow P(\epsilon + s\, u(\nabla L(w + \epsilon)))\).

    \(P\) projects onto the ball of radius \(\rho\), for `p` of 2 or infinity.

    Args:
        steps: The number of steps, each of which costs a gradient.
        step_size: The step \(s\). `None` is `2 * rho / steps`.

    Examples:
        >>> from optax_sam import parts
        >>> tx = parts.sharpness_aware(0.1, geometry=parts.projected_ascent(3))
    """
    checks.static_count("steps", steps, "steps=3")
    if step_size is not None:
        checks.number("step_size", step_size, "step_size=0.02", open_low=True)

    def geometry(p: Any) -> optax.GradientTransformation:
        ok = _require_p(p, (2, math.inf), "only those balls have a projection in closed form")

        def project(tree: PyTree) -> PyTree:
            if checks.is_traced(p):
                return jax.lax.cond(p == 2, _into_round_ball, _into_box, tree)
            return _into_round_ball(tree) if float(p) == 2 else _into_box(tree)

        def update(
            direction: PyTree, state: Any, params: PyTree, *, rho: Scalar, grad_fn: Any, **_: Any
        ) -> tuple[PyTree, Any]:
            move = 2 / steps if step_size is None else step_size / jnp.where(rho == 0, 1, rho)
            unit = project(trees.scale(move, formula.unit_ascent(direction, p)))
            for _step in range(steps - 1):
                uphill = formula.unit_ascent(grad_fn(trees.scale(rho, unit)), p)
                unit = project(trees.add(unit, uphill, move))
            return trees.nan_unless(ok, unit), state

        return optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), update)

    return geometry


def is_bias(path: tuple[Any, ...], leaf: jax.Array) -> bool:
    """Whether a leaf is named as a bias, or is a vector in a tree and not named as a weight."""
    names = [jax.tree_util.keystr((key,), simple=True).lower() for key in path]
    name = next((name for name in reversed(names) if name != "value"), "")  # NNX adds "value".
    return "bias" in name or (bool(path) and leaf.ndim <= 1 and not _WEIGHT_NAME.search(name))
