"""Combinations: how the gradients before and after the ascent become one."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from optax_sam._base import checks, trees
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._methods.perturbations import wide_zeros
from optax_sam._step.method import Combination

Combine = Callable[[PyTree, PyTree], PyTree]

# An orthogonal component below this many machine epsilons of the gradient's norm is rounding error.
_NOISE = 32


class OrthogonalState(NamedTuple):
    sam_orthogonal: PyTree


def interpolate(alpha: Scalar) -> Combine:
    r"""\((1 - \alpha)\, g_0 + \alpha\, g_1\). An `alpha` above 1 extrapolates.

    Examples:
        >>> from optax_sam import parts
        >>> print(parts.interpolate(0.25)(0.0, 8.0))
        2.0
    """
    checks.number("alpha", alpha, "alpha=0.8")
    return lambda first, second: trees.add(trees.scale(1 - alpha, first), second, alpha)


def surrogate_gap(alpha: Scalar) -> Combine:
    r"""GSAM's \(g_1 - \alpha\, g_0^\perp\), with \(g_0^\perp\) orthogonal to \(g_1\).

    Examples:
        >>> import jax.numpy as jnp
        >>> from optax_sam import parts
        >>> print(parts.surrogate_gap(0.5)(jnp.array([1.0, 1.0]), jnp.array([2.0, 0.0])))
        [ 2.  -0.5]
    """
    checks.number("alpha", alpha, "alpha=0.6")
    return lambda first, second: trees.add(second, trees.reject(first, second), -alpha)


def reuse_orthogonal(alpha: Scalar) -> Combination:
    r"""LookSAM's rule: keep \(v\), the component of \(g_1\) orthogonal to \(g_0\), for reuse.

    A full step returns \(g_1\), and a skipped one \(g_0 + \alpha \|g_0\|\, v / \|v\|\). Where the
    two gradients are parallel, \(v\) is zero.

    Examples:
        >>> from optax_sam import parts
        >>> tx = parts.sharpness_aware(combine=parts.reuse_orthogonal(0.7), when=parts.every(5))
    """
    checks.number("alpha", alpha, "alpha=0.7")

    def update(first: PyTree, second: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        orthogonal = trees.reject(second, first)
        length = trees.norm(orthogonal)
        is_signal = length > _NOISE * jnp.finfo(length.dtype).eps * trees.norm(second)
        return second, OrthogonalState(trees.scale(is_signal, orthogonal))

    def on_skipped(first: PyTree, state: OrthogonalState) -> PyTree:
        return trees.add(first, trees.normalize(state.sam_orthogonal), alpha * trees.norm(first))

    return Combination(lambda params: OrthogonalState(wide_zeros(params)), update, on_skipped)
