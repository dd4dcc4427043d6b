"""SAM from `eps_hat` and `jax.grad`, for any p-norm, beside the library's own step."""

import argparse

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import optax_sam

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--p", type=float, default=3.0, help="norm of the ball, from 1 to inf")
parser.add_argument("--rho", type=float, default=0.02)
parser.add_argument("--quick", action="store_true", help="train for two epochs")
options = parser.parse_args()

model = nn.Sequential([nn.Dense(128), nn.relu, nn.Dense(10)])
adam = optax.adam(3e-3)
chained = optax.chain(optax_sam.sam(options.rho, p=options.p), adam)


def loss_fn(params, batch):
    logits = model.apply(params, batch[0])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()


def sam_loss(params, batch):
    eps = optax_sam.eps_hat(jax.grad(loss_fn)(params, batch), options.rho, p=options.p)
    # Without `stop_gradient`, this would be `second_order=True`.
    return loss_fn(optax.tree.add(params, jax.lax.stop_gradient(eps)), batch)


@jax.jit
def step(params, state, batch):
    """Takes the step by hand, and measures how far the library's lies from it."""
    updates, adam_state = adam.update(jax.grad(sam_loss)(params, batch), state[1], params)
    theirs, (sam_state, _) = chained.update(None, state, params, value_fn=loss_fn, batch=batch)
    gap = optax.tree.norm(optax.tree.sub(updates, theirs)) / optax.tree.norm(theirs)
    return optax.apply_updates(params, updates), (sam_state, adam_state), gap


@jax.jit
def accuracy(params, x, y):
    return jnp.mean(model.apply(params, x).argmax(1) == y)


images, labels = load_digits(return_X_y=True)
rng = np.random.default_rng(0)
train, test = np.split(rng.permutation(len(labels)), [1280])
images = (images / 16).astype(np.float32)
params = model.init(jax.random.key(0), images[:1])
state, largest_gap = chained.init(params), 0.0
for epoch in range(1, 3 if options.quick else 21):
    for rows in rng.permutation(train).reshape(-1, 64):
        params, state, gap = step(params, state, (images[rows], labels[rows]))
        largest_gap = max(largest_gap, float(gap))
    scores = [accuracy(params, images[rows], labels[rows]) for rows in (train, test)]
    print(f"epoch {epoch:2}: training accuracy {scores[0]:.1%}, test accuracy {scores[1]:.1%}")

print(f"The two steps differed by at most {largest_gap:.1e} of their length.")
assert largest_gap < 1e-3
