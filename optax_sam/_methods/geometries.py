"""Geometries: given `p`, transformations from a direction to the perturbation at radius 1."""

import math
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_sam._base import checks, trees
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._step import formula

Geometry = Callable[[Any], optax.GradientTransformation]

_WEIGHT_NAME = re.compile(r"weight|kernel|scale|gain|gamma|(^|_)[wg]\d*($|_)")


def _require_p(p: Any, allowed: tuple[float, ...], why: str) -> jax.Array:
    """Checks `p` if it is known, and returns whether it is allowed in case it is not."""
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
            stride = 2 / steps if step_size is None else step_size / jnp.where(rho == 0, 1, rho)
            unit = project(trees.scale(stride, formula.unit_ascent(direction, p)))
            for _step in range(steps - 1):
                uphill = formula.unit_ascent(grad_fn(trees.scale(rho, unit)), p)
                unit = project(trees.add(unit, uphill, stride))
            return trees.nan_unless(ok, unit), state

        return optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), update)

    return geometry


def is_bias(path: tuple[Any, ...], leaf: jax.Array) -> bool:
    """Whether a leaf is named as a bias, or is a vector in a tree and not named as a weight."""
    names = [jax.tree_util.keystr((key,), simple=True).lower() for key in path]
    name = next((name for name in reversed(names) if name != "value"), "")  # NNX appends that.
    return "bias" in name or (bool(path) and leaf.ndim <= 1 and not _WEIGHT_NAME.search(name))
