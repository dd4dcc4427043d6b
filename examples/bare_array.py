"""Adam and SAM on a bare array: no model, and no variable wrapper."""

import jax
import jax.numpy as jnp
import optax

import optax_sam


def loss_fn(a):
    return jnp.sum(a**2)


def minimise(tx, steps=100):
    @jax.jit
    def step(a, state):
        updates, state = tx.update(jax.grad(loss_fn)(a), state, a, value_fn=loss_fn)
        return optax.apply_updates(a, updates), state

    a = jnp.array([1.0])
    state = tx.init(a)
    for _ in range(steps):
        a, state = step(a, state)
    return a


start = jnp.array([1.0])
print(f"At a = {start}, the gradient is {jax.grad(loss_fn)(start)}")
print(f"and SAM's, taken at a + 0.05, is {optax_sam.sam_grad(loss_fn, rho=0.05)(start)}.")

adam = optax.adam(optax.cosine_decay_schedule(0.05, 100))
print(f"After 100 steps of Adam:         a = {minimise(adam)}")
print(f"After 100 steps of SAM and Adam: a = {minimise(optax.chain(optax_sam.sam(0.05), adam))}")
