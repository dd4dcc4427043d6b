"""The building blocks of every method, for writing your own.

A method chooses a **direction** of ascent, a **geometry** that turns it into a perturbation, a
**combination** of the gradients before and after, and a **schedule** of the steps that take the
second. `sharpness_aware` assembles them, and adds groups, microbatches, devices and the checks.

The tree arithmetic here does not overflow, and keeps per-example gradients factored.
"""

from collections.abc import Callable
from typing import Any, Unpack

import jax
import optax

from optax_sam._base.trees import PyTree, add, inner, norm, normalize, reject, scale
from optax_sam._methods.combinations import interpolate, reuse_orthogonal, surrogate_gap
from optax_sam._methods.perturbations import (
    momentum,
    moving_average,
    projected_ascent,
    scaled_ball,
    subtract_average,
    unnormalized,
)
from optax_sam._methods.schedules import every, from_step
from optax_sam._step.method import Combination, ball
from optax_sam._step.options import Options, takes_options
from optax_sam._step.radius import Radius
from optax_sam._step.transformation import assemble

__all__ = [
    "Combination",
    "add",
    "ball",
    "every",
    "from_step",
    "inner",
    "interpolate",
    "momentum",
    "moving_average",
    "norm",
    "normalize",
    "projected_ascent",
    "reject",
    "reuse_orthogonal",
    "scale",
    "scaled_ball",
    "sharpness_aware",
    "subtract_average",
    "surrogate_gap",
    "unnormalized",
]


@takes_options
def sharpness_aware(
    rho: Radius = 0.05,
    *,
    direction: optax.GradientTransformation | None = None,
    geometry: Callable[[Any], optax.GradientTransformation] = ball,
    combine: Callable[[PyTree, PyTree], PyTree] | Combination | None = None,
    when: Callable[[jax.Array], Any] | None = None,
    from_history: bool = False,
    **options: Unpack[Options],
) -> optax.GradientTransformationExtraArgs:
    r"""Assembles a method of the SAM family. With the defaults, it is `sam`.

    \[
    \epsilon = \rho \cdot \mathrm{geometry}(\mathrm{direction}(g_0)), \qquad
    G = \mathrm{combine}(g_0, \nabla L(w + \epsilon))
    \]

    Direction and geometry are Optax transformations. They see the perturbed leaves only, in
    float32 at least, and may take two extra arguments: `rho`, and `grad_fn`, which maps a
    perturbation to the gradient there. With `m`, every group starts from the same state, and the
    groups' new states are averaged. A step that is not finite leaves every state as it was.

    Args:
        rho: The radius: a number, a schedule, `"validation"`, `"auto"` or `auto_rho(...)`.
        direction: Maps the first gradient to the direction of ascent. `None` is the gradient.
        geometry: Given the option `p`, returns the transformation from that direction to the
            perturbation at radius 1.
        combine: Maps the two gradients to the result. `None` is the second gradient.
        when: Maps the step, counted from 0, to whether it takes the second pass. The other
            steps return the first gradient and leave the blocks' states alone.
        from_history: Takes no first gradient. `direction` is fed each step's result instead, and
            what it returns must depend on its state alone, as for `momentum`.
        **options: See `Options`.

    Returns:
        A transformation with the protocol of `sam`.

    Examples:
        >>> from optax_sam import parts
        >>> tx = parts.sharpness_aware(
        ...     0.1, direction=parts.moving_average(0.4), combine=parts.interpolate(0.8), m=8
        ... )
    """
    blocks = {"direction": direction, "geometry": geometry, "combine": combine, "when": when}
    return assemble(rho, options, from_history=from_history, **blocks)
