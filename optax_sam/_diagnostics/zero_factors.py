"""Tells a dead leaf from one that only waits for a factor that starts at zero, as LoRA's does."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._diagnostics.flat_loss import Arrays, Backward, FlatLoss, placed_like

_STEP = 1e-3  # About what Adam's first step would move, and too little to revive a dead unit.


@jax.jit
def _step_from_zero(params: Arrays, grads: Arrays) -> Arrays:
    return [
        jnp.where(w == 0, -_STEP * jnp.sign(g).conj().astype(w.dtype), w)
        for w, g in zip(params, grads, strict=True)
    ]


def waiting(loss: FlatLoss, backward: Backward, grads: Arrays, zero: Sequence[int]) -> list[int]:
    """Those of the leaves `zero` that get a gradient once the entries at zero have taken a step."""
    params, woken = loss.params, list[int]()
    # One factor may wait for another, as an adapter does behind a head that starts at zero too.
    while asleep := [i for i in zero if i not in woken]:
        params = list(map(placed_like, params, _step_from_zero(params, grads)))
        _, grads = backward.value_and_grad(params, loss.data)
        new = [i for i in asleep if np.asarray(grads[i]).any() and np.isfinite(grads[i]).all()]
        if not new:
            break
        woken += new
    return sorted(woken)
