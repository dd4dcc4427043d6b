"""Faults that the gradient's values show: zeros, NaN, and a perturbation lost to rounding."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import trees
from optax_sam._diagnostics.flat_loss import Arrays, Backward, FlatLoss
from optax_sam._diagnostics.report import Diagnosis, listed

_LARGEST_RELATIVE_ERROR = 0.05
_STEP = 1e-3  # About the size of Adam's first step, and too small to revive a dead unit.


def check(
    loss: FlatLoss, backward: Backward, value: float, grads: Arrays, rho: float, report: Diagnosis
) -> tuple[list[int], list[int]]:
    """Returns the indices of the leaves whose gradient stays zero, and of the non-finite ones."""
    flows = [bool(np.asarray(grad).any()) for grad in grads]
    zero = [i for i, grad in enumerate(grads) if grad.size and not flows[i]]
    non_finite = [i for i, grad in enumerate(grads) if not np.isfinite(grad).all()]
    if not math.isfinite(value) and not non_finite:
        report.warnings.append(
            f"The loss is {value}, although its gradient is finite. Look for a NaN or "
            "infinite target, overflow, or the logarithm of zero."
        )
    if non_finite or not any(flows):
        report.skipped.append("Precision: it needs a gradient that is finite and not zero.")
        return zero, non_finite

    if rho > 0:
        report.warnings += _rounding_warnings(loss.params, grads, rho)
    if waiting := _waiting(loss, backward, grads, zero):
        report.notes.append(
            f"The gradient of {listed([loss.paths[i] for i in waiting])} is zero only because "
            "another factor starts at zero, as in LoRA. It flows once that factor has moved."
        )
    return [i for i in zero if i not in waiting], non_finite


@jax.jit
def _perturb(params: Arrays, grads: Arrays, rho: float) -> tuple[Arrays, Arrays]:
    eps = trees.scale(rho, trees.conj(trees.normalize(grads)))
    return eps, trees.cast_like(trees.add(params, eps), params)


# Compiled apart from `_perturb`, since XLA may drop a rounding that is followed by a widening.
@jax.jit
def _rounding_error(params: Arrays, perturbed: Arrays, eps: Arrays) -> tuple[jax.Array, jax.Array]:
    """The error relative to `eps`, and the share of the nonzero entries of `eps` that are lost."""
    moves = trees.add(perturbed, params, -1.0)
    error = trees.norm(trees.add(moves, eps, -1.0)) / trees.norm(eps)
    wanted = sum(jnp.sum(e != 0, dtype=jnp.float32) for e in eps)
    moved = sum(jnp.sum(move != 0, dtype=jnp.float32) for move in moves)
    return error, 1 - jnp.divide(moved, wanted)


def _rounding_warnings(params: Arrays, grads: Arrays, rho: float) -> list[str]:
    """A warning if rounding spoils `eps`. The gradient must be finite and not zero."""
    eps, perturbed = _perturb(params, grads, rho)
    error, unmoved = map(float, _rounding_error(params, perturbed, eps))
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


@jax.jit
def _step_from_zero(params: Arrays, grads: Arrays) -> Arrays:
    return [
        jnp.where(w == 0, -_STEP * jnp.sign(g).conj().astype(w.dtype), w)
        for w, g in zip(params, grads, strict=True)
    ]


def _waiting(loss: FlatLoss, backward: Backward, grads: Arrays, zero: Sequence[int]) -> list[int]:
    """The indices in `zero` whose leaves get a gradient once the zero weights have moved."""
    params, woken = loss.params, list[int]()
    # One factor may wait for another, as an adapter does behind a head that starts at zero too.
    while asleep := [i for i in zero if i not in woken]:
        params = list(map(_placed_like, params, _step_from_zero(params, grads)))
        _, grads = backward.value_and_grad(params, loss.data)
        new = [i for i in asleep if np.asarray(grads[i]).any() and np.isfinite(grads[i]).all()]
        if not new:
            break
        woken += new
    return sorted(woken)


def _placed_like(x: jax.Array, values: jax.Array) -> jax.Array:
    """Gives `values` the sharding of `x`, so that a program compiled for `x` is used again."""
    return jax.device_put(values, x.sharding if x.committed else None)
