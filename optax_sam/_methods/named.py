"""The named methods. Each has the protocol and the options of `sam`.

In the equations, g₀ is the gradient at the parameters, g₁ the one at the perturbed parameters,
and G the result, which is g₁ unless stated.
"""

from typing import Any, Unpack

import jax
import jax.numpy as jnp
import optax

from optax_sam._base import checks
from optax_sam._base.trees import Scalar
from optax_sam._methods import combinations, perturbations, schedules
from optax_sam._step.options import Options, takes_options
from optax_sam._step.radius import Radius
from optax_sam._step.transformation import assemble


@takes_options
def asam(
    rho: Radius = 0.5,
    *,
    eta: Scalar = 0.01,
    scale_biases: bool = False,
    **options: Unpack[Options],
) -> optax.GradientTransformationExtraArgs:
    r"""Adaptive SAM, whose ball is stretched along the large weights.

    \[
    \epsilon = \rho\, T\, \frac{T g_0}{\|T g_0\|}, \qquad T = |w| + \eta
    \]

    Args:
        rho: The radius: a number, a schedule, `"validation"`, `"auto"` or `auto_rho(...)`.
        eta: Added to \(|w|\), so that a weight of zero is still perturbed.
        scale_biases: Whether biases are scaled too; otherwise their \(T\) is 1. A bias is a leaf
            with "bias" in its name, or a vector or scalar not named like a weight (`weight`,
            `kernel`, `scale`, `gain`, `gamma`, `w1`, `g`). A bare array is a weight.
        **options: See `Options`.

    Examples:
        >>> import optax, optax_sam
        >>> tx = optax.chain(optax_sam.asam(0.5), optax.adam(1e-3))

    References:
        Kwon et al., [ASAM: Adaptive Sharpness-Aware Minimization for Scale-Invariant Learning
        of Deep Neural Networks](https://arxiv.org/abs/2102.11600), 2021.
    """
    checks.number("eta", eta, "eta=0.01")
    checks.flag("scale_biases", scale_biases)

    def of_leaf(path: Any, w: jax.Array) -> Scalar:
        return jnp.abs(w) + eta if scale_biases or not perturbations.is_bias(path, w) else 1.0

    geometry = perturbations.scaled_ball(lambda _, params: jax.tree.map_with_path(of_leaf, params))
    return assemble(rho, options, geometry=geometry)


@takes_options
def fisher_sam(
    rho: Radius, *, eta: Scalar, **options: Unpack[Options]
) -> optax.GradientTransformationExtraArgs:
    r"""Fisher SAM, with the squared batch gradient as the Fisher diagonal.

    \[
    \epsilon = \rho\, T\, \frac{T g_0}{\|T g_0\|}, \qquad T = (1 + \eta\, g_0^2)^{-1/2}
    \]

    Args:
        rho: The radius: a number, a schedule, `"validation"`, `"auto"` or `auto_rho(...)`.
        eta: The weight of the Fisher diagonal; 0 is SAM.
        **options: See `Options`.

    Examples:
        >>> import optax, optax_sam
        >>> tx = optax.chain(optax_sam.fisher_sam(0.1, eta=1.0), optax.adam(1e-3))

    References:
        Kim et al., [Fisher SAM: Information Geometry and Sharpness Aware
        Minimisation](https://arxiv.org/abs/2206.04920), 2022.
    """
    checks.number("eta", eta, "eta=1.0")

    def of_leaf(g: jax.Array) -> jax.Array:
        return 1 / jnp.hypot(1.0, eta**0.5 * jnp.abs(g))

    geometry = perturbations.scaled_ball(lambda grads, _: jax.tree.map(of_leaf, grads))
    return assemble(rho, options, geometry=geometry)


@takes_options
def usam(rho: Radius, **options: Unpack[Options]) -> optax.GradientTransformationExtraArgs:
    r"""Unnormalised SAM, whose best radius depends on the scale of the loss.

    \[
    \epsilon = \rho\, g_0
    \]

    Args:
        rho: The radius: a number, a schedule, `"validation"`, `"auto"` or `auto_rho(...)`.
        **options: See `Options`.

    Examples:
        >>> import optax, optax_sam
        >>> tx = optax.chain(optax_sam.usam(0.1), optax.adam(1e-3))

    References:
        Andriushchenko and Flammarion, [Towards Understanding Sharpness-Aware
        Minimization](https://arxiv.org/abs/2206.06232), 2022.
    """
    return assemble(rho, options, geometry=perturbations.unnormalized)


@takes_options
def gsam(
    rho: Radius, *, alpha: Scalar, **options: Unpack[Options]
) -> optax.GradientTransformationExtraArgs:
    r"""GSAM, which also descends the gap between the perturbed loss and the loss.

    \[
    G = g_1 - \alpha \Big(g_0 - \frac{g_0 \cdot g_1}{g_1 \cdot g_1}\, g_1\Big)
    \]

    Args:
        rho: The radius: a number, a schedule, `"validation"`, `"auto"` or `auto_rho(...)`.
        alpha: The weight of the gap; 0 is SAM.
        **options: See `Options`.

    Examples:
        >>> import optax, optax_sam
        >>> tx = optax.chain(optax_sam.gsam(0.6, alpha=0.6), optax.adam(1e-3))

    References:
        Zhuang et al., [Surrogate Gap Minimization Improves Sharpness-Aware
        Training](https://arxiv.org/abs/2203.08065), 2022.
    """
    return assemble(rho, options, combine=combinations.surrogate_gap(alpha))


@takes_options
def gnp(
    rho: Radius, *, alpha: Scalar, **options: Unpack[Options]
) -> optax.GradientTransformationExtraArgs:
    r"""A penalty on the norm of the gradient.

    \[
    G = (1 - \alpha)\, g_0 + \alpha\, g_1
    \]

    Args:
        rho: The radius: a number, a schedule, `"validation"`, `"auto"` or `auto_rho(...)`.
        alpha: The weight of the second gradient; 1 is SAM.
        **options: See `Options`.

    Examples:
        >>> import optax, optax_sam
        >>> tx = optax.chain(optax_sam.gnp(0.05, alpha=0.8), optax.adam(1e-3))

    References:
        Zhao et al., [Penalizing Gradient Norm for Efficiently Improving Generalization in Deep
        Learning](https://arxiv.org/abs/2202.03599), 2022.
    """
    return assemble(rho, options, combine=combinations.interpolate(alpha))


@takes_options
def wsam(
    rho: Radius, *, gamma: Scalar, **options: Unpack[Options]
) -> optax.GradientTransformationExtraArgs:
    r"""Weighted SAM in its coupled form, in which the base optimizer sees the whole gradient.

    \[
    G = g_0 + \frac{\gamma}{1 - \gamma}\, (g_1 - g_0)
    \]

    Args:
        rho: The radius: a number, a schedule, `"validation"`, `"auto"` or `auto_rho(...)`.
        gamma: The weight of the sharpness, below 1; 0.5 is SAM.
        **options: See `Options`.

    Examples:
        >>> import optax, optax_sam
        >>> tx = optax.chain(optax_sam.wsam(0.05, gamma=0.9), optax.adam(1e-3))

    References:
        Yue et al., [Sharpness-Aware Minimization Revisited: Weighted Sharpness as a
        Regularization Term](https://arxiv.org/abs/2305.15817), 2023.
    """
    checks.number("gamma", gamma, "gamma=0.9", high=1)
    return assemble(rho, options, combine=combinations.interpolate(gamma / (1 - gamma)))


@takes_options
def friendly_sam(
    rho: Radius, *, sigma: Scalar, decay: Scalar, **options: Unpack[Options]
) -> optax.GradientTransformationExtraArgs:
    r"""Friendly SAM, which ascends along the batch's departure from the average gradient.

    \[
    \epsilon = \rho\, \frac{g_0 - \sigma m}{\|g_0 - \sigma m\|}, \quad\text{then}\quad
    m \leftarrow \lambda m + (1 - \lambda)\, g_0
    \]

    Args:
        rho: The radius: a number, a schedule, `"validation"`, `"auto"` or `auto_rho(...)`.
        sigma: How much of the average to subtract; 0 is SAM.
        decay: The decay \(\lambda\) of the average, which starts at the first gradient.
        **options: See `Options`.

    Examples:
        >>> import optax, optax_sam
        >>> tx = optax.chain(optax_sam.friendly_sam(0.1, sigma=1.0, decay=0.9), optax.adam(1e-3))

    References:
        Li et al., [Friendly Sharpness-Aware Minimization](https://arxiv.org/abs/2403.12350), 2024.
    """
    return assemble(rho, options, direction=perturbations.subtract_average(sigma, decay))


@takes_options
def vasso(
    rho: Radius, *, theta: Scalar, **options: Unpack[Options]
) -> optax.GradientTransformationExtraArgs:
    r"""VaSSO, which ascends along a moving average of the gradient.

    \[
    d \leftarrow (1 - \theta)\, d + \theta\, g_0, \qquad \epsilon = \rho\, \frac{d}{\|d\|}
    \]

    Args:
        rho: The radius: a number, a schedule, `"validation"`, `"auto"` or `auto_rho(...)`.
        theta: The weight of the new gradient; 1 is SAM.
        **options: See `Options`.

    Examples:
        >>> import optax, optax_sam
        >>> tx = optax.chain(optax_sam.vasso(0.1, theta=0.9), optax.adam(1e-3))

    References:
        Li and Giannakis, [Enhancing Sharpness-Aware Optimization Through Variance
        Suppression](https://arxiv.org/abs/2309.15639), 2023.
    """
    return assemble(rho, options, direction=perturbations.moving_average(theta))


@takes_options
def momentum_sam(
    rho: Radius, *, decay: Scalar, **options: Unpack[Options]
) -> optax.GradientTransformationExtraArgs:
    r"""Momentum-SAM, which perturbs along the momentum and takes one gradient a step.

    Pass `grads=None`, and log `get_info(state).loss`: a loss of your own costs a forward pass.

    \[
    \epsilon = -\rho\, \frac{v}{\|v\|}, \quad\text{then}\quad v \leftarrow \mu v + g_1
    \]

    Args:
        rho: The radius: a number, a schedule, `"validation"`, `"auto"` or `auto_rho(...)`.
        decay: The momentum \(\mu\). Match the base optimizer's `momentum` or `b1`.
        **options: See `Options`.

    Examples:
        >>> import optax, optax_sam
        >>> tx = optax.chain(optax_sam.momentum_sam(0.3, decay=0.9), optax.adam(1e-3))

    References:
        Becker et al., [Momentum-SAM: Sharpness Aware Minimization without Computational
        Overhead](https://arxiv.org/abs/2401.12033), 2024.
    """
    return assemble(rho, options, direction=perturbations.momentum(decay), from_history=True)


@takes_options
def look_sam(
    rho: Radius, *, alpha: Scalar, every: int, **options: Unpack[Options]
) -> optax.GradientTransformationExtraArgs:
    r"""LookSAM, which takes SAM's step now and then, and reuses its sideways component in between.

    \[
    v \leftarrow g_1 - \frac{g_1 \cdot g_0}{g_0 \cdot g_0}\, g_0 \ \text{ on full steps}, \qquad
    G = g_0 + \alpha\, \|g_0\|\, \frac{v}{\|v\|} \ \text{ on the others}
    \]

    Args:
        rho: The radius: a number, a schedule, `"validation"`, `"auto"` or `auto_rho(...)`.
        alpha: The weight of the reused vector.
        every: The period; 1 is SAM.
        **options: See `Options`.

    Examples:
        >>> import optax, optax_sam
        >>> tx = optax.chain(optax_sam.look_sam(0.1, alpha=0.7, every=5), optax.adam(1e-3))

    References:
        Liu et al., [Towards Efficient and Scalable Sharpness-Aware
        Minimization](https://arxiv.org/abs/2203.02714), 2022.
    """
    combine = combinations.reuse_orthogonal(alpha)
    return assemble(rho, options, combine=combine, when=schedules.every(every))


@takes_options
def periodic_sam(
    rho: Radius, *, every: int, **options: Unpack[Options]
) -> optax.GradientTransformationExtraArgs:
    r"""SAM on one step in `every`, and the plain gradient on the others.

    \[
    G = g_1 \ \text{ if }\ t \bmod k = 0, \qquad G = g_0 \ \text{ otherwise}
    \]

    Args:
        rho: The radius: a number, a schedule, `"validation"`, `"auto"` or `auto_rho(...)`.
        every: The period \(k\); 1 is SAM.
        **options: See `Options`.

    Examples:
        >>> import optax, optax_sam
        >>> tx = optax.chain(optax_sam.periodic_sam(0.1, every=5), optax.adam(1e-3))

    References:
        Liu et al., [Towards Efficient and Scalable Sharpness-Aware
        Minimization](https://arxiv.org/abs/2203.02714), 2022.
    """
    return assemble(rho, options, when=schedules.every(every))


@takes_options
def late_sam(
    rho: Radius, *, start: int, **options: Unpack[Options]
) -> optax.GradientTransformationExtraArgs:
    r"""The plain gradient at first, and SAM from a chosen step on.

    \[
    G = g_0 \ \text{ if }\ t < t_0, \qquad G = g_1 \ \text{ otherwise}
    \]

    Args:
        rho: The radius: a number, a schedule, `"validation"`, `"auto"` or `auto_rho(...)`.
        start: The first step \(t_0\) of SAM, counted from 0.
        **options: See `Options`.

    Examples:
        >>> import optax, optax_sam
        >>> tx = optax.chain(optax_sam.late_sam(0.1, start=9_000), optax.adam(1e-3))

    References:
        Zhou et al., [Sharpness-Aware Minimization Efficiently Selects Flatter Minima Late in
        Training](https://arxiv.org/abs/2410.10373), 2025.
    """
    return assemble(rho, options, when=schedules.from_step(start))


@takes_options
def multi_step_sam(
    rho: Radius,
    *,
    steps: int,
    step_size: Scalar | None = None,
    **options: Unpack[Options],
) -> optax.GradientTransformationExtraArgs:
    r"""SAM with several steps of projected ascent, for `p` of 2 or infinity.

    \[
    \epsilon \leftarrow P_\rho\Big(\epsilon + s\,
    \frac{\nabla L(w + \epsilon)}{\|\nabla L(w + \epsilon)\|}\Big)
    \]

    Args:
        rho: The radius: a number, a schedule, `"validation"`, `"auto"` or `auto_rho(...)`.
        steps: The number of ascent steps. An update takes `steps + 1` gradients.
        step_size: The step \(s\). `None` is `2 * rho / steps`.
        **options: See `Options`.

    Examples:
        >>> import optax, optax_sam
        >>> tx = optax.chain(optax_sam.multi_step_sam(0.1, steps=3), optax.adam(1e-3))

    References:
        Andriushchenko and Flammarion, [Towards Understanding Sharpness-Aware
        Minimization](https://arxiv.org/abs/2206.06232), 2022.
    """
    return assemble(rho, options, geometry=perturbations.projected_ascent(steps, step_size))
