"""`sam`, and the general transformation of which it is the plainest case."""

from collections.abc import Callable
from typing import Any, Unpack

import jax
import optax

from optax_sam._base.trees import PyTree
from optax_sam._step.method import Combination, ball, make
from optax_sam._step.options import Options, takes_options
from optax_sam._step.radius import Radius
from optax_sam._step.transformation import build


@takes_options
def sam(rho: Radius = 0.05, **options: Unpack[Options]) -> optax.GradientTransformationExtraArgs:
    r"""Sharpness-Aware Minimization, as an Optax transformation that goes before the optimizer.

    \[ G = \nabla L(w + \hat\epsilon(\nabla L(w))) \]

    Call `update(grads, state, params, value_fn=loss_fn, batch=batch)`. One update is one
    training step, and returns a gradient, not a negated update.

    `value_fn(params, batch)`, or `value_fn(params)` without a batch, returns the loss or
    `(loss, aux)`. It is also given the extra arguments that it takes. With `grads=None` the result
    is \(G\). Otherwise it is `grads` plus \(G - \nabla L(w)\), so that what clipping or
    `optax.MultiSteps` has done to `grads` is kept.

    Args:
        rho: The radius: a number, a schedule, `"validation"`, `"auto"` or `auto_rho(...)`.
        **options: See `Options`.

    Returns:
        The transformation.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, optax_sam
        >>> def loss_fn(a):
        ...     return jnp.sum(a**2)
        >>> a = jnp.array([1.0])
        >>> tx = optax.chain(optax_sam.sam(0.05), optax.sgd(0.1))
        >>> updates, state = tx.update(jax.grad(loss_fn)(a), tx.init(a), a, value_fn=loss_fn)
        >>> print(f"{optax.apply_updates(a, updates)[0]:.2f}")
        0.79

    References:
        Foret et al., [Sharpness-Aware Minimization for Efficiently Improving
        Generalization](https://arxiv.org/abs/2010.01412), 2021.
    """
    return assemble(rho, options)


def assemble(rho: Any, options: Options, **parts: Any) -> optax.GradientTransformationExtraArgs:
    """`sharpness_aware`, for a named method, whose callers may give options but not parts."""
    return build(make(rho, options, **parts))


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
            steps return the first gradient and leave the parts' states alone.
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
    parts = {"direction": direction, "geometry": geometry, "combine": combine, "when": when}
    return assemble(rho, options, from_history=from_history, **parts)
