"""Bond-price regression with SAM: a jitted model called inside a jitted training step.

It first lets `diagnose` catch two mistakes that JAX accepts in silence, then trains. The target
is 0.97 plus noise of deviation 0.005, so the best possible loss is about 2.5e-5.
"""

import argparse
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import trange

import optax_sam

MEANS = (0.15, 0.005, 0.2, 0.0, 0.0, 0.0)
DEVIATIONS = (0.0375, 0.00125, 0.05, 0.0055, 0.012, 0.00104)
BATCH_SIZE = 128


def make_batches(rng, count):
    inputs = rng.normal(MEANS, DEVIATIONS, (count, BATCH_SIZE, len(MEANS))).astype(np.float32)
    prices = rng.normal(0.97, 0.005, (count, BATCH_SIZE)).astype(np.float32)
    return jax.device_put(list(zip(inputs, prices, strict=True)))


def glorot_normal(rng, fan_in, fan_out):
    return rng.normal(0, np.sqrt(2 / (fan_in + fan_out)), (fan_in, fan_out)).astype(np.float32)


def make_params(rng, width):
    sizes = itertools.pairwise((len(MEANS), width, width, 1))
    params = {
        name: {
            "w": glorot_normal(rng, fan_in, fan_out),
            "b": np.zeros(fan_out, np.float32),
        }
        for name, (fan_in, fan_out) in zip(("first", "second", "output"), sizes, strict=True)
    }
    return jax.device_put(params)


def dense(layer, x):
    return x @ layer["w"] + layer["b"]


@jax.jit
def model(params, inputs):
    centred = inputs - jnp.array(MEANS)
    hidden = jax.nn.relu(dense(params["first"], centred))
    hidden = jax.nn.relu(dense(params["second"], hidden))
    return jax.nn.sigmoid(dense(params["output"], hidden))


def loss_fn(params, batch):
    inputs, prices = batch
    return jnp.mean((model(params, inputs)[:, 0] - prices) ** 2)


def faulty_loss_fn(params, batch):
    inputs, prices = batch
    first = jax.nn.relu(dense(params["first"], inputs - jnp.array(MEANS)))
    _second = jax.nn.relu(dense(params["second"], first))
    predictions = jax.nn.sigmoid(dense(params["output"], first))  # Skips the second layer.
    return jnp.mean((predictions - prices) ** 2)  # (128, 1) against (128,).


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a small model and a short run")
    width, batch_count, epochs = (64, 8, 3) if parser.parse_args().quick else (640, 80, 150)

    rng = np.random.default_rng(0)
    params, batches = make_params(rng, width), make_batches(rng, batch_count)

    print("With two mistakes:", optax_sam.diagnose(faulty_loss_fn, params, batches[0]), sep="\n")
    print("\nMended:", optax_sam.diagnose(loss_fn, params, batches[0]), sep="\n")

    # A small radius, since the fit has to be as close as the noise of 0.005.
    optimizer = optax.chain(optax_sam.sam(0.002), optax.adam(1e-5))

    @jax.jit
    def train_step(params, state, batch):
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        updates, state = optimizer.update(grads, state, params, value_fn=loss_fn, batch=batch)
        return optax.apply_updates(params, updates), state, loss

    state, history = optimizer.init(params), []
    for _ in (progress := trange(epochs, unit="epoch")):
        losses = []
        for batch in batches:
            params, state, loss = train_step(params, state, batch)
            losses.append(loss)
        history.append(np.mean(losses))
        progress.set_postfix(loss=f"{history[-1]:.2e}")
    print(f"Mean squared error: {history[0]:.2e} in the first epoch, {history[-1]:.2e} in the last")


if __name__ == "__main__":
    main()
