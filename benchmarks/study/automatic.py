"""The methods that set their own radius, and a key that changes when their rule does."""

import functools
import hashlib

import jax
import jax.numpy as jnp
import numpy as np

import optax_sam

DEFAULT_STRENGTH = optax_sam.auto_rho().strength
# Functions of the strength, as `Trainer` takes them.
METHODS = {
    "auto": lambda strength: optax_sam.sam(optax_sam.auto_rho(strength)),
    "stride": lambda strength: optax_sam.sam(optax_sam.auto_rho(strength), ascent_stride=4),
    "momentum": lambda strength: optax_sam.momentum_sam(optax_sam.auto_rho(strength), decay=0.9),
}


@functools.cache
def fingerprint(name):
    """A digest of the radii that the method chooses on a small problem."""
    method, rng = METHODS[name](0.5), np.random.default_rng(0)
    params, batches = (rng.normal(size=shape).astype(np.float32) for shape in [(6, 6), (200, 8, 6)])

    def loss_fn(params, batch):
        return jnp.mean((jnp.tanh(batch @ params) - batch) ** 2)

    def step(carry, batch):
        params, state = carry
        grads, state = method.update(None, state, params, value_fn=loss_fn, batch=batch)
        return (params - 0.1 * grads, state), optax_sam.get_info(state).rho

    _, radii = jax.lax.scan(step, (params, method.init(params)), batches)
    # Few digits, so that a change in rounding does not count as a new rule.
    rounded = " ".join(f"{part.mean():.3g}" for part in np.split(np.asarray(radii), 5))
    return hashlib.sha256(rounded.encode()).hexdigest()[:8]
