"""Assembles a transformation from a method's parts, and SAM as the plainest case."""

from collections.abc import Callable
from typing import Any, Unpack

import jax
import optax

from optax_sam._base import checks
from optax_sam._base.trees import PyTree
from optax_sam._step import ascent
from optax_sam._step import options as shared
from optax_sam._step.method import Combination, Method
from optax_sam._step.options import Options, takes_options
from optax_sam._step.transformation import build


def ball(p: Any = 2) -> optax.GradientTransformation:
    r"""The geometry of SAM: the unit vector of the p-norm that is most aligned with its input.

    For `p=2` that is \(g / \|g\|_2\); `optax_sam.eps_hat` gives the general form.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optax_sam import parts
        >>> geometry = parts.ball(p=jnp.inf)
        >>> print(geometry.update(jnp.array([3.0, -4.0]), geometry.init(None))[0])
        [ 1. -1.]
    """
    shared.check_p(p)
    return optax.stateless(lambda direction, _: ascent.unit_ascent(direction, p))


def _as_combination(combine: Any) -> Combination:
    if isinstance(combine, Combination):
        return combine
    if combine is not None:
        checks.function("combine", combine, "combine=parts.interpolate(0.8)")
    return Combination(
        init=lambda _: (),
        update=lambda first, second, _: (second if combine is None else combine(first, second), ()),
        on_skipped=lambda first, _: first,
    )


@takes_options
def sharpness_aware(
    rho: optax.ScalarOrSchedule = 0.05,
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
        rho: The radius: a number or a schedule.
        direction: Maps the first gradient to the direction of ascent. `None` is the gradient.
        geometry: Given the option `p`, returns the transformation from that direction to the
            perturbation at radius 1.
        combine: Maps the two gradients to the result. `None` is the second gradient.
        when: Maps the step, counted from 0, to whether it pays for the second pass. The other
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
    settings = shared.complete(options)
    if isinstance(rho, optax.GradientTransformation):
        raise TypeError(
            "rho must be a number or a schedule, got an optimizer. SAM wraps none; chain them, as "
            "in optax.chain(sam(0.05), optax.adam(1e-3))."
        )
    if not callable(rho):
        shared.check_rho(rho)
    checks.function("geometry", geometry, "geometry=lambda p: my_transformation")
    checks.flag("from_history", from_history)
    if when is not None:
        checks.function("when", when, "when=parts.every(5)")
    if from_history:
        if direction is None:
            raise ValueError(
                "from_history=True needs a direction that remembers earlier steps, got None. Try "
                "direction=parts.momentum(0.9)."
            )
        _check_history(settings, combine=combine, when=when)
    direction = optax.identity() if direction is None else direction
    method = Method(
        rho, direction, geometry, _as_combination(combine), when, from_history, settings
    )
    _ = method.perturbation  # Its parts' errors belong here, not in the first step.
    return build(method)


def _check_history(options: Options, **parts: Any) -> None:
    conflicts = {"m": options["m"], "second_order": options["second_order"] or None, **parts}
    for name, value in conflicts.items():
        if value is not None:
            raise ValueError(
                f"{name}={checks.describe(value)} makes no sense for a method that ascends along "
                "earlier steps' gradients, such as momentum_sam: it takes no first gradient, so "
                f"its perturbation does not depend on this batch. Leave {name} out."
            )


@takes_options
def sam(
    rho: optax.ScalarOrSchedule = 0.05, **options: Unpack[Options]
) -> optax.GradientTransformationExtraArgs:
    r"""Sharpness-Aware Minimization, as the first link of an Optax chain.

    \[ G = \nabla L(w + \hat\epsilon(\nabla L(w))) \]

    Call `update(grads, state, params, value_fn=loss_fn, batch=batch)`. One update is one
    training step, and returns a gradient, not a negated update.

    `value_fn(params, batch)`, or `value_fn(params)` without a batch, returns the loss or
    `(loss, aux)`. It is also given the extra arguments that its signature names. `grads` is its
    gradient, with the same keys and loss scale, or `None` to have it taken here. With an option
    that splits the batch, or with `second_order`, it is always taken here.

    Args:
        rho: The radius: a number or a schedule.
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
    return sharpness_aware(rho, **parts, **shared.complete(options))
