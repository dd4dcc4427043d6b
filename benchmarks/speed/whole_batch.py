"""The fastest code for a batch's gradient. On a CPU, that can be a loop over microbatches."""

import functools

import jax
import optax
from speed import baselines, timing


def _in_scan(loss_fn, size):
    return baselines.scan_sum(jax.grad(loss_fn), m=size)


def _from_host(loss_fn, size):
    """Calls a compiled step for each microbatch, since convolutions are slow inside `scan`."""

    @functools.partial(jax.jit, donate_argnums=0)
    def add(total, params, batch, start):
        piece = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size), batch)
        return optax.tree.add(total, jax.grad(loss_fn)(params, piece))

    zeros = jax.jit(optax.tree.zeros_like)

    def total(params, batch):
        result = zeros(params)
        for start in range(0, baselines.batch_size(batch), size):
            result = add(result, params, batch, start)
        return result

    return total


def _candidate(fn, params, batch):
    jax.block_until_ready(fn(params, batch))
    return timing.Candidate(lambda: fn(params, batch), mib=float("nan"), compile_seconds=0)


def microbatched(loss_fn, params, batch):
    """The fastest microbatched gradient and SAM gradient, and how they loop."""
    count = baselines.batch_size(batch)
    has_convolutions = "conv_general_dilated" in str(jax.make_jaxpr(loss_fn)(params, batch))
    ways = {
        size: _from_host(loss_fn, size) if has_convolutions else jax.jit(_in_scan(loss_fn, size))
        for size in (count // 2, count // 4, count // 8)
    }
    candidates = {size: _candidate(way, params, batch) for size, way in ways.items()}
    size = timing.fastest(candidates)
    ascend, gradient = jax.jit(baselines.ascend), ways[size]

    def sam(params, batch):
        return gradient(ascend(params, gradient(params, batch)), batch)

    return candidates[size], _candidate(sam, params, batch), size
