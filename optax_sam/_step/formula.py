"""SAM's formula: the gradient at `params + eps_hat(gradient at params)`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_sam._base import checks, leaves, trees
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._loss.bound import Pass
from optax_sam._step import rounding


class TwoPasses(NamedTuple):
    first: Pass
    second: Pass  # Its gradient is SAM's.
    moved: PyTree  # The perturbed parameters.
    extras: Any  # What `perturb` returned beside the perturbation.


def two_passes(
    evaluate: Callable[[PyTree], Pass],
    params: PyTree,
    rho: Scalar,
    first: Pass | None = None,
    perturb: Callable[[PyTree], tuple[PyTree, Any]] | None = None,
) -> TwoPasses:
    """SAM. Every method and every option is a way to call this function.

    Args:
        evaluate: Maps parameters to the loss and its gradient.
        params: The parameters.
        rho: The radius.
        first: A first pass that the caller has made, such as a stride's on a sample.
        perturb: A method's own map from the first gradient to `(eps, extras)`.
    """
    if first is None:
        first = evaluate(params)
    if perturb is None:
        # `eps_hat` takes gradients as `jax.grad` returns them, and a `Pass` holds their conjugates.
        eps, extras = eps_hat(trees.conj(trees.widen(first.grads)), rho), None
    else:
        eps, extras = perturb(first.grads)
    moved = rounding.add(params, eps)
    return TwoPasses(first, evaluate(moved), moved, extras)


def eps_hat(
    grads: PyTree, rho: Scalar = 0.05, *, p: Scalar = 2, mask: leaves.Mask = None
) -> PyTree:
    r"""The perturbation of p-norm `rho` that raises the loss most, to first order.

    \[
    \hat\epsilon = \rho\,\overline{\operatorname{sign}(g)}\,
    \frac{|g|^{q-1}}{(\|g\|_q^q)^{1/p}}, \qquad \frac1p + \frac1q = 1
    \]

    One norm spans all leaves. A zero gradient gives zero, and for `p=1` entries that tie for the
    largest share the step. A gradient that is not finite gives NaN.

    Args:
        grads: Gradients as `jax.grad` returns them: any pytree.
        rho: The radius, which may be traced.
        p: Norm of the ball, from 1 to infinity.
        mask: The leaves to perturb: a tree or tree prefix of booleans, or a function of `grads`
            that gives one. The others get zeros and do not count in the norm.

    Returns:
        A tree like `grads`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax_sam
        >>> print(optax_sam.eps_hat(jnp.array([3.0, -4.0]), rho=0.5).round(3))
        [ 0.3 -0.4]

    References:
        Foret et al., [Sharpness-Aware Minimization for Efficiently Improving
        Generalization](https://arxiv.org/abs/2010.01412), 2021.
    """
    checks.number("rho", rho, "rho=0.05")
    check_p(p)
    leaves.check_mask(mask)
    leaves.require_trainable(grads, "grads")
    uphill = trees.conj(leaves.select(grads, mask))
    is_sound = is_valid(rho, p)
    if not is_euclidean(p):  # `trees.normalize` makes every entry NaN by itself.
        is_sound &= jnp.isfinite(trees.norm(uphill))
    eps = trees.scale(jnp.where(is_sound, rho, jnp.nan), unit_ascent(uphill, p))
    return leaves.fill_zeros(trees.cast_like(eps, uphill), grads)


def check_p(p: Any) -> None:
    checks.number("p", p, "p=2 or p=jnp.inf", low=1, high=math.inf, open_high=False)


def is_valid(rho: Scalar, p: Scalar = 2) -> jax.Array:
    """Whether `rho` and `p` are in range, as an array, since a traced value cannot raise."""
    return (jnp.asarray(rho) >= 0) & jnp.isfinite(rho) & (jnp.asarray(p) >= 1)


def is_euclidean(p: Scalar) -> bool:
    """Whether `p` is known to be 2."""
    return not checks.is_traced(p) and float(p) == 2


def unit_ascent(grads: PyTree, p: Scalar) -> PyTree:
    """The vector of p-norm 1 that is most aligned with `grads`, widened; zero for zero."""
    grads = trees.widen(grads)
    if is_euclidean(p):
        return trees.normalize(grads)
    if checks.is_traced(p):  # As under `optax.inject_hyperparams`, where it is mostly 2.
        return jax.lax.cond(p == 2, trees.normalize, lambda g: _power_ascent(g, p), grads)
    return jax.tree.map(_phase, grads) if float(p) == math.inf else _power_ascent(grads, p)


def _power_ascent(grads: PyTree, p: Scalar) -> PyTree:
    """`unit_ascent` for a finite `p`. Entries are divided by the largest, so no power overflows."""
    dtype = trees.real_dtype(grads)
    p = jnp.asarray(p, dtype)
    top = trees.largest(jnp.stack([trees.largest(g).astype(dtype) for g in jax.tree.leaves(grads)]))
    exponent = 1 / jnp.where(p == 1, 1, p - 1)  # This is q - 1.

    def magnitude(g: jax.Array) -> jax.Array:
        """`|g|`, with `max |g|` in place of each zero, so that every derivative is finite."""
        return jnp.abs(jnp.where(g == 0, trees.as_divisor(top).astype(g.dtype), g)).astype(dtype)

    def length(g: jax.Array) -> jax.Array:
        ratio = magnitude(g) / trees.as_divisor(top)
        # For p = 1 the largest entries share the whole step.
        power = jnp.where(p == 1, (magnitude(g) >= top).astype(dtype), ratio**exponent)
        return jnp.where(g == 0, 0, power)

    lengths = jax.tree.map(length, grads)
    sums = jax.tree.map(
        lambda x, g: jnp.sum(x * (magnitude(g) / trees.as_divisor(top))), lengths, grads
    )
    total = sum(jax.tree.leaves(sums))
    divisor = jnp.where(total == 0, 1, total) ** (1 / p)
    return jax.tree.map(lambda x, g: _phase(g) * (x / divisor).astype(g.dtype), lengths, grads)


def _phase(g: jax.Array) -> jax.Array:
    if not jnp.iscomplexobj(g):
        return jnp.sign(g)
    return g * (1 / jnp.abs(jnp.where(g == 0, 1, g))).astype(g.dtype)
