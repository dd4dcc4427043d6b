"""Schedules: which steps take the second pass, and a radius that follows the learning rate."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from optax_sam._base import checks

When = Callable[[jax.Array], jax.Array]


def every(period: int) -> When:
    r"""The steps with \(t \bmod k = 0\), where \(k\) is `period`.

    Examples:
        >>> from optax_sam import parts
        >>> [bool(parts.every(2)(step)) for step in range(3)]
        [True, False, True]
    """
    checks.whole_number("every", period, "every=5")
    return lambda step: step % period == 0


def from_step(start: int) -> When:
    r"""The steps with \(t \ge\) `start`.

    Examples:
        >>> from optax_sam import parts
        >>> [bool(parts.from_step(1)(step)) for step in range(3)]
        [False, True, True]
    """
    checks.whole_number("start", start, "start=1000", low=0)
    return lambda step: step >= start


def rho_from_learning_rate(
    learning_rate: optax.Schedule,
    *,
    rho_max: float,
    rho_min: float,
    lr_max: float,
    lr_min: float = 0.0,
    every_k: int = 1,
) -> optax.Schedule:
    r"""GSAM's schedule: a radius that is linear in the learning rate \(\eta_t\).

    \[
    \rho_t = \rho_{\min} + (\rho_{\max} - \rho_{\min})
    \frac{\eta_t - \eta_{\min}}{\eta_{\max} - \eta_{\min}}
    \]

    A learning rate below `lr_min`, as in a warm-up, gives `rho_min`; above `lr_max`, `rho_max`.

    Args:
        learning_rate: The schedule that the base optimizer follows.
        rho_max: The radius at `lr_max`.
        rho_min: The radius at `lr_min`.
        lr_max: The largest learning rate.
        lr_min: The smallest learning rate.
        every_k: The `k` of `optax.chain(sam(...), optax.MultiSteps(base, k))`, in which SAM counts
            `k` steps for each of the learning rate's.

    Examples:
        >>> import optax, optax_sam
        >>> lr = optax.linear_schedule(1e-3, 0.0, transition_steps=100)
        >>> rho = optax_sam.rho_from_learning_rate(lr, rho_max=0.6, rho_min=0.1, lr_max=1e-3)
        >>> tx = optax.chain(optax_sam.gsam(rho, alpha=0.6), optax.adam(lr))
        >>> print(f"{rho(50):.2f}")
        0.35

    References:
        Zhuang et al., [Surrogate Gap Minimization Improves Sharpness-Aware
        Training](https://arxiv.org/abs/2203.08065), 2022.
    """
    checks.function("learning_rate", learning_rate, "optax.cosine_decay_schedule(1e-3, 10_000)")
    checks.number("rho_min", rho_min, "rho_min=0.1")
    checks.number("rho_max", rho_max, "a value of at least rho_min", low=rho_min)
    checks.number("lr_min", lr_min, "lr_min=0.0")
    checks.number("lr_max", lr_max, "the schedule's peak", low=lr_min, open_low=True)
    checks.whole_number("every_k", every_k, "every_k=4, as given to optax.MultiSteps")

    def schedule(step: jax.Array) -> jax.Array:
        position = (learning_rate(step // every_k) - lr_min) / (lr_max - lr_min)
        return rho_min + (rho_max - rho_min) * jnp.clip(position, 0, 1)

    return schedule
