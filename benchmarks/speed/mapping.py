"""Functions of an example's gradient against one batch gradient, beside `vmap` and `scan`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import real_models
from speed import timing
from speed.timing import MODELS, against, ratio, rough
from workloads import WORKLOADS

import optax_sam

SKETCH = 16  # A projection is this many numbers square.


def leaf_norms(grads, given):
    return jax.tree.map(jnp.linalg.norm, grads)


def preconditioned_product(grads, given):
    return optax.tree.vdot(optax.tree.div(grads, given["scale"]), given["direction"])


def projections(grads, given):
    matrices = [x for x in jax.tree.leaves(grads) if x.ndim > 1]
    pairs = zip(matrices, given["sides"], strict=True)
    return [p.T @ x.reshape(len(p), len(q)) @ q for x, (p, q) in pairs]


def clipped_by_leaf(grads, given):
    norms = jax.tree.map(jnp.linalg.norm, grads)
    return jax.tree.map(lambda x, norm: x / jnp.maximum(norm, 1), grads, norms), norms


# The function, its reduction, and the goal for its time in batch gradients.
TASKS = {
    "Norms by leaf": (leaf_norms, "stack", 1.3),
    "Preconditioned product": (preconditioned_product, "stack", 1.3),
    "Projections": (projections, "stack", 1.3),
    "Clipped by leaf, with norms": (clipped_by_leaf, ("sum", "stack"), 1.5),
}


def _given(params):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    def sides(x):
        # Attention splits its inputs or its outputs into heads; a convolution's taps are inputs.
        splits_outputs = x.ndim == 3 and x.shape[0] > x.shape[1]
        height = x.shape[0] if splits_outputs else x.size // x.shape[-1]
        return normal(height, SKETCH), normal(x.size // height, SKETCH)

    direction = jax.tree.map(lambda x: normal(*x.shape), params)
    return jax.device_put(
        {
            "direction": direction,
            "scale": jax.tree.map(lambda x: 1 + x * x, direction),
            "sides": [sides(x) for x in jax.tree.leaves(params) if x.ndim > 1],
        }
    )


def _ours(loss_fn, fn, reduce):
    def run(params, batch, given):
        mapped = optax_sam.per_example_map(loss_fn, lambda g: fn(g, given), reduce=reduce)
        return mapped(params, batch)

    return run


def _by_hand(loss_fn, fn, reduce, *, in_loop):
    def run(params, batch, given):
        def of_example(example):
            result = fn(jax.grad(loss_fn)(params, example), given)
            return (None, result) if reduce == "stack" else result

        def step(total, example):
            summand, row = of_example(example)
            return optax.tree.add(total, summand), row

        examples = jax.tree.map(lambda x: x[:, None], batch)
        if in_loop:
            zeros = None if reduce == "stack" else optax.tree.zeros_like(params)
            return jax.lax.scan(step, zeros, examples)
        summands, rows = jax.vmap(of_example)(examples)
        return jax.tree.map(lambda x: x.sum(0), summands), rows

    return run


def functions(models, seconds, *, peers=True):
    row = timing.table(
        "`per_example_map`: time in batch gradients (MiB)" + ", then `vmap` and `scan`" * peers,
        *("Model", "Gradient (ms)", *TASKS),
    )
    for name in models or [*WORKLOADS, *real_models.MODELS]:
        loss_fn, params, batch = MODELS[name]()
        gradient, args = timing.function(jax.grad(loss_fn), params, batch), (params, batch)
        given, cells = _given(params), []
        for fn, reduce, goal in TASKS.values():
            ours = timing.function(_ours(loss_fn, fn, reduce), *args, given)
            timing.race([gradient, ours], seconds / 4)
            cell = f"{against(ratio(ours, gradient), goal)} ({ours.mib:.0f})"
            for in_loop in (False, True) * peers:
                by_hand = _by_hand(loss_fn, fn, reduce, in_loop=in_loop)
                peer = timing.function(by_hand, *args, given)
                timing.race([gradient, peer], 0)
                cell += f"; {rough(ratio(peer, gradient))} ({peer.mib:.0f})"
            cells.append(cell)
        row(name, rough(gradient.ms), *cells)


def functions_alone(models, seconds):
    functions(models, seconds, peers=False)


def cross_gram(models, seconds):
    row = timing.table(
        "`per_example_cross_gram` of many examples against 8",
        *("Model", "Examples", "Time / their gradients, batch by batch", "MiB"),
    )
    for name in models or WORKLOADS:
        loss_fn, params, batch = MODELS[name]()
        copies = 64 if name in ("bond", "mlp") else 8
        many = jax.tree.map(lambda x, n=copies: jnp.concatenate([x] * n), batch)
        few = jax.tree.map(lambda x: x[:8], batch)
        gradient = timing.function(jax.grad(loss_fn), params, batch)
        ours = timing.function(optax_sam.per_example_cross_gram(loss_fn), params, many, few)
        timing.race([gradient, ours], seconds / 4)
        count = len(jax.tree.leaves(many)[0])
        row(name, count, rough(ratio(ours, gradient) / copies), f"{ours.mib:.0f}")
