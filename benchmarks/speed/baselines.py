"""What people write without this library. None of it shares code with the library."""

import jax
import jax.numpy as jnp
import optax


def batch_size(batch):
    return len(jax.tree.leaves(batch)[0])


def ascend(params, grads, rho=0.05):
    return optax.tree.add_scale(params, rho / optax.tree.norm(grads), grads)


def sam_grad(loss_fn, rho=0.05):
    def grad(params, batch):
        return jax.grad(loss_fn)(ascend(params, jax.grad(loss_fn)(params, batch), rho), batch)

    return grad


def grad_norm(loss_fn):
    return lambda params, batch: optax.tree.norm(jax.grad(loss_fn)(params, batch))


def clip(grads):
    return optax.tree.scale(jnp.minimum(1, 1 / optax.tree.norm(grads)), grads)


def clipped_grad(loss_fn):
    return lambda params, batch: clip(jax.grad(loss_fn)(params, batch))


def _groups(batch, m):
    return jax.tree.map(lambda x: x.reshape(-1, m, *x.shape[1:]), batch)


def vmap_sum(fn, m=1):
    def total(params, batch):
        results = jax.vmap(fn, (None, 0))(params, _groups(batch, m))
        return jax.tree.map(lambda x: x.sum(0), results)

    return total


def scan_sum(fn, m=1, chunk=1):
    """Accumulates over groups of `m`, `chunk` of them at a time."""
    of_chunk = fn if chunk == 1 else vmap_sum(fn, m)

    def total(params, batch):
        def add(so_far, piece):
            return optax.tree.add(so_far, of_chunk(params, piece)), None

        return jax.lax.scan(add, optax.tree.zeros_like(params), _groups(batch, m * chunk))[0]

    return total


def mapped(fn, chunk=None):
    def results(params, batch):
        return jax.lax.map(lambda x: fn(params, x), _groups(batch, 1), batch_size=chunk)

    return results


def micro_grad(loss_fn, chunk):
    fn = optax.microbatching.micro_grad(loss_fn, microbatch_size=chunk, transform_fn=clip)
    return lambda params, batch: fn(params, batch)[0]


def jax_privacy_clipped(loss_fn, chunk):
    import jax_privacy  # Only this benchmark needs it.

    fn = jax_privacy.clipped_grad(loss_fn, l2_clip_norm=1.0, microbatch_size=chunk)
    return lambda params, batch: fn(params, batch)
