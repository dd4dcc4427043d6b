"""Measures how much of SAM's perturbation survives rounding to the parameters' dtypes."""

import jax
import jax.numpy as jnp

from optax_sam._base import trees
from optax_sam._diagnostics.flat_loss import Arrays

_LARGEST_RELATIVE_ERROR = 0.05


@jax.jit
def _perturb(params: Arrays, grads: Arrays, rho: float) -> tuple[Arrays, Arrays]:
    eps = trees.scale(rho, trees.conj(trees.normalize(grads)))
    return eps, trees.cast_like(trees.add(params, eps), params)


# Compiled apart from `_perturb`, since XLA may drop a rounding that is followed by a widening.
@jax.jit
def _damage(params: Arrays, perturbed: Arrays, eps: Arrays) -> tuple[jax.Array, jax.Array]:
    """The error relative to `eps`, and the share of the nonzero entries of `eps` that are lost."""
    moves = trees.add(perturbed, params, -1.0)
    error = trees.norm(trees.add(moves, eps, -1.0)) / trees.norm(eps)
    wanted = sum(jnp.sum(e != 0, dtype=jnp.float32) for e in eps)
    moved = sum(jnp.sum(move != 0, dtype=jnp.float32) for move in moves)
    return error, 1 - jnp.divide(moved, wanted)


def warnings(params: Arrays, grads: Arrays, rho: float) -> list[str]:
    """Requires finite gradients, not all zero, and a positive `rho`."""
    eps, perturbed = _perturb(params, grads, rho)
    error, unmoved = map(float, _damage(params, perturbed, eps))
    if not error > _LARGEST_RELATIVE_ERROR:
        return []
    dtype = max((x.dtype for x in params), key=lambda dtype: float(jnp.finfo(dtype).eps))
    fix = (
        "SAM rounds at random instead, which keeps the ascent on average but adds noise. Keep the "
        f"parameters in float32, and compute in {dtype} inside the model."
        if jnp.finfo(dtype).bits < 32
        else "Raise rho, or rescale the parameters."
    )
    return [
        f"The precision of the {dtype} parameters swallows the perturbation: at rho={rho:g}, "
        f"rounding w + eps to the nearest leaves {unmoved:.0%} of the weights unmoved and makes an "
        f"error of {error:.0%} in eps. {fix}"
    ]
