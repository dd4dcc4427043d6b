"""Operations and compiled memory on a language model of 135 million parameters. Nothing is run."""

import jax
import jax.numpy as jnp
import llama
import real_models
from speed import operations, timing

import optax_sam

SKETCH, LONGEST_SIDE = 32, 8192


def _matrices(tree):
    return [tree["embed"], *(x for x in tree["layers"].values() if x.ndim == 3)]


def _projections(loss_fn):
    def run(params, batch, sides):
        def project(grads):
            return [p.T @ g @ q for g, (p, q) in zip(_matrices(grads), sides, strict=True)]

        return optax_sam.per_example_map(loss_fn, project)(params, batch)

    return run


def _covariances(grads):
    sides = [x for g in _matrices(grads) for x in (g, g.mT) if x.shape[-2] <= LONGEST_SIDE]
    return [g @ g.mT for g in sides]


def _tasks(loss_fn, params, few, many):
    """For each task its function, the arguments after the parameters, and its sequences."""
    sides = [
        [jax.ShapeDtypeStruct((n, SKETCH), jnp.float32) for n in x.shape[-2:]]
        for x in _matrices(params)
    ]
    return {
        "clipped": (optax_sam.clipped_grad_sum(loss_fn, 1.0), [few], 8),
        "norms": (optax_sam.per_example_grad_norms(loss_fn), [few], 8),
        "projections": (_projections(loss_fn), [few, sides], 8),
        "covariances": (optax_sam.per_example_map(loss_fn, _covariances, reduce="sum"), [few], 8),
        "gram": (optax_sam.per_example_gram(loss_fn), [many], 64),
        "cross-gram": (optax_sam.per_example_cross_gram(loss_fn), [many, many], 128),
    }


def cost(task, tokens):
    """The operations over those of the same sequences' gradients, and a function for the MiB."""
    (loss_fn, params, few), (*_, many) = (
        real_models.as_shapes(llama.build, llama.Config(), size, tokens) for size in (8, 64)
    )
    fn, args, sequences = _tasks(loss_fn, params, few, many)[task]
    gradients = operations.count(jax.grad(loss_fn), params, few) * sequences / 8
    return operations.count(
        fn, params, *args
    ) / gradients, lambda: timing.function(fn, params, *args).mib


def costs(models, seconds):
    lengths = (64, 512, 2048)
    row = timing.table(
        "A language model: operations in gradients", "Task", *(f"{n} tokens" for n in lengths)
    )
    for task in ("clipped", "norms", "projections", "covariances", "gram"):
        row(task, *(f"{cost(task, tokens)[0]:.2f}" for tokens in lengths))
