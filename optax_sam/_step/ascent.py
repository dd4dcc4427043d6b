"""The steepest ascent in a p-norm ball, and the perturbed parameters that it leads to."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from optax_sam._base import checks, leaves, trees
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._step import options


def _power_ascent(grads: PyTree, p: Scalar) -> PyTree:
    dtype = trees.real_dtype(grads)
    p = jnp.asarray(p, dtype)
    top = trees.largest(jnp.stack([trees.largest(g).astype(dtype) for g in jax.tree.leaves(grads)]))
    exponent = 1 / jnp.where(p == 1, 1, p - 1)  # This is q - 1.

    def magnitude(g: jax.Array) -> jax.Array:
        """`|g| / max |g|`, and 1 where `g` is zero, so that every derivative is finite."""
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


def unit_ascent(grads: PyTree, p: Scalar) -> PyTree:
    """The vector of p-norm 1 that is most aligned with `grads`, widened; zero for zero."""
    grads = trees.widen(grads)
    if checks.is_traced(p):  # As under `optax.inject_hyperparams`, where it is mostly 2.
        return jax.lax.cond(p == 2, trees.normalize, lambda g: _power_ascent(g, p), grads)
    if float(p) == 2:
        return trees.normalize(grads)
    return jax.tree.map(_phase, grads) if float(p) == math.inf else _power_ascent(grads, p)


def is_valid(rho: Scalar) -> jax.Array:
    """What `options.check_rho` cannot say of a traced radius."""
    return (jnp.asarray(rho) >= 0) & jnp.isfinite(rho)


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
    options.check_rho(rho)
    options.check_p(p)
    leaves.check_mask(mask)
    leaves.require_trainable(grads, "grads")
    chosen = leaves.select(grads, mask)
    ok = is_valid(rho) & (jnp.asarray(p) >= 1) & trees.all_finite(chosen)
    eps = trees.nan_unless(ok, trees.scale(rho, unit_ascent(trees.conj(chosen), p)))
    return leaves.fill_zeros(trees.cast_like(eps, chosen), grads)


def displace(weights: PyTree, eps: PyTree) -> PyTree:
    """`weights + eps`, formed in float32 at least. `eps` may leave leaves out."""

    def add(step: jax.Array, w: jax.Array) -> jax.Array:
        moved = trees.add(w, step)
        if moved.dtype != w.dtype:
            # XLA may skip a mere cast, which would make the result depend on the compiler.
            moved = jax.lax.reduce_precision(moved, 8, jnp.finfo(w.dtype).nmant)
        return moved.astype(w.dtype)

    return leaves.merge(jax.tree.map(add, eps, leaves.restrict(weights, eps)), weights)


def coarse_leaves(weights: PyTree) -> list[tuple[str, Any]]:
    """The paths and dtypes of leaves too coarse to take a small perturbation."""
    return [
        (jax.tree_util.keystr(path), w.dtype)
        for path, w in jax.tree.leaves_with_path(weights)
        if w.dtype != trees.wide_dtype(w.dtype)
    ]
