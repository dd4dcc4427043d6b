"""Trains with differential privacy: DP-SGD, with clipping by layer, and DP-SAM.

optax_sam clips the examples' gradients. jax-privacy draws the Poisson batches, adds the noise and
accounts for it. The data is the UCI Optical Recognition of Handwritten Digits set, by E. Alpaydin
and C. Kaynak, as bundled with scikit-learn.
"""

import argparse
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax_privacy import accounting, batch_selection, clipping, noise_addition
from sklearn.datasets import load_digits

import optax_sam
from optax_sam import privacy

CLIP_NORM, DELTA, WIDTH = 1.0, 1e-5, 128


class Run(NamedTuple):
    steps: int
    batch_size: int  # On average.
    noise_multiplier: float
    learning_rate: float
    rho: float = 0.05


def init(key, features):
    shapes, normal = [(features, WIDTH), (WIDTH, 10)], jax.nn.initializers.lecun_normal()
    pairs = zip(jax.random.split(key), shapes, strict=True)
    return [{"w": normal(key, shape), "b": jnp.zeros(shape[1])} for key, shape in pairs]


def logits(params, x):
    first, last = params
    return jnp.tanh(x @ first["w"] + first["b"]) @ last["w"] + last["b"]


def loss_fn(params, batch):
    scores = logits(params, batch["x"])
    return optax.softmax_cross_entropy_with_integer_labels(scores, batch["y"]).mean()


def accuracy(params, x, y):
    return float(np.mean(jax.jit(logits)(params, x).argmax(-1) == y))


def clip_by_layer(grads):
    """Each layer gets an equal share of the squared limit, so the whole stays within it."""
    limit = CLIP_NORM / math.sqrt(len(grads))

    def clip(layer, norm):
        factor = limit / jnp.maximum(norm, limit)
        return jax.tree.map(lambda g: jnp.where(jnp.isfinite(norm), factor * g, 0), layer)

    norms = [optax.tree.norm(layer) for layer in grads]
    return list(map(clip, grads, norms)), jnp.stack(norms)


# Each method makes a function that sums clipped gradients, and knows its own sensitivity.
def dp_sgd(rho, clipped_grad=privacy.clipped_grad):
    return clipped_grad(loss_fn, l2_clip_norm=CLIP_NORM)


def dp_sam(rho, clipped_grad=privacy.clipped_grad):
    return clipped_grad(optax_sam.sam_loss(loss_fn, rho), l2_clip_norm=CLIP_NORM)


def dp_sgd_by_layer(rho):
    sum_and_norms = optax_sam.per_example_map(
        loss_fn, clip_by_layer, reduce=("sum", "stack"), example_weights=lambda batch: batch["real"]
    )

    def grad_fn(params, batch, *, is_padding_example):
        return sum_and_norms(params, batch | {"real": ~is_padding_example})

    return clipping.BoundedSensitivityCallable(grad_fn, CLIP_NORM, has_aux=True)


METHODS = {"DP-SGD": dp_sgd, "DP-SGD by layer": dp_sgd_by_layer, "DP-SAM": dp_sam}


def noise_for(epsilon, steps, batch_size, count):
    config = accounting.PldAccountantConfig(value_discretization_interval=1e-2)
    return accounting.calibrate_noise_multiplier(
        target_epsilon=epsilon,
        target_delta=DELTA,
        accountant=accounting.DpsgdTrainingAccountant(config),
        batch_sizes=batch_size,
        num_updates=steps,
        num_samples=count,
    )


def optimizer(method, run, key=0):
    stddev = run.noise_multiplier * method(run.rho).sensitivity()
    return optax.chain(
        noise_addition.gaussian_privatizer(stddev=stddev, prng_key=key),
        optax.scale(1 / run.batch_size),  # Not the batch's own size, which would leak.
        optax.sgd(run.learning_rate, momentum=0.9),
    )


@functools.partial(jax.jit, static_argnums=0)
def train_step(method, run, params, state, batch):
    grad_fn = method(run.rho)
    result = grad_fn(params, batch, is_padding_example=batch["rows"] < 0)
    total, norms = result if grad_fn.has_aux else (result, None)
    updates, state = optimizer(method, run).update(total, state)
    return optax.apply_updates(params, updates), state, norms


def poisson_batches(x, y, run, seed):
    """Padded so that nearly all have one shape. A larger one is compiled again, and not cut."""
    sampling = batch_selection.CyclicPoissonSampling(run.batch_size / len(x), run.steps)
    room = run.batch_size + 4 * math.isqrt(run.batch_size)
    for rows in sampling.batch_iterator(len(x), seed):
        rows = batch_selection.pad_to_multiple_of(rows, room)
        yield {"x": x[rows], "y": y[rows], "rows": rows}


def train(method, x, y, run, seed):
    """The parameters, and the last batch's norms. Privacy needs a seed that stays secret."""
    init_key, noise_key = jax.random.split(jax.random.key(seed))
    params = init(init_key, x.shape[1])
    state = optimizer(method, run, noise_key).init(params)
    for batch in poisson_batches(x, y, run, seed):
        params, state, norms = train_step(method, run, params, state, batch)
    return params, None if norms is None else np.asarray(norms)[batch["rows"] >= 0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epsilon", type=float, default=8.0)
    parser.add_argument("--quick", action="store_true", help="a short run")
    arguments = parser.parse_args()
    steps, batch_size, count = 10 if arguments.quick else 100, 256, 1400

    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    x, y = np.float32(x[order] / 8 - 1), np.int32(y[order])
    noise = noise_for(arguments.epsilon, steps, batch_size, count)
    print(f"epsilon {arguments.epsilon:g} at delta {DELTA:g}: noise multiplier {noise:.2f}")
    for name, method in METHODS.items():
        run = Run(steps, batch_size, noise, learning_rate=0.2)
        params, norms = train(method, x[:count], y[:count], run, seed=0)
        print(f"{name}: test accuracy {accuracy(params, x[count:], y[count:]):.1%}")
        if norms is not None:
            print(f"  Median norm by layer, which is not private: {np.median(norms, 0).round(2)}")


if __name__ == "__main__":
    main()
