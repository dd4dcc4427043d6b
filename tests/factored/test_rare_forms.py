"""Models and functions that take the engine's least usual paths, against `vmap` of `jax.grad`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers.compare import assert_leaves_close
from jax import lax

import optax_sam

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("x64")]
WIDTH, LIMIT = 48, 0.01
rng = np.random.default_rng(0)
SHAPES = {"a": (WIDTH, WIDTH), "table": (200, WIDTH), "stack": (3, WIDTH, WIDTH)}
PARAMS = {name: rng.normal(size=shape) / 7 for name, shape in SHAPES.items()}
BATCH = rng.normal(size=(6, 2, WIDTH)), rng.integers(0, 200, (6, 2))
GIVEN = rng.normal(size=SHAPES["stack"])


def recurrent(w, h, length):
    return lax.scan(lambda h, _: (jnp.tanh(h @ w), None), h, length=length)[0]


def layers(stack, h):
    return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), h, stack)[0]


def layers_with_a_penalty(p, x, ids):
    def layer(carry, w):
        return (jnp.tanh(carry[0] @ w), carry[1] + (w**2).sum()), None

    return sum(lax.scan(layer, (x, 0.0), p["stack"])[0])


def spread_kernel(p, x, ids):
    kernel = jnp.take(p["a"][:, :12], np.arange(240) % 12, 1)
    return jnp.tanh(x @ kernel) + (kernel**2).mean()


MODELS = {
    "unsigned bytes as ids": lambda p, x, ids: p["table"][ids.astype(np.uint8)] @ p["a"],
    "negative bytes as ids": lambda p, x, ids: p["table"][:100][(ids - 100).astype(np.int8)] * x,
    "one weight in two loops": lambda p, x, ids: (
        recurrent(p["a"], recurrent(p["a"], x, 3) @ p["a"], 2) + (p["a"] ** 2).sum()
    ),
    "an empty loop": lambda p, x, ids: recurrent(p["a"], x @ p["stack"][0], 0),
    "a loop over rows": lambda p, x, ids: lax.map(lambda row: jnp.tanh(x @ row), p["a"]).T,
    "a reshape that transposes": lambda p, x, ids: (
        x @ lax.reshape(p["stack"], (WIDTH, 3 * WIDTH), (1, 0, 2))
    ),
    "a penalty in a loop": layers_with_a_penalty,
    "a spread kernel with a penalty": spread_kernel,
}
FUNCTIONS = {
    "a norm under checkpoint": jax.checkpoint(optax.tree.norm),
    "norms in a loop": lambda g: lax.map(jnp.linalg.norm, g["stack"]),
    "a product with the transpose": lambda g: jnp.vdot(g["a"], g["a"].T),
    "a product that broadcasts": lambda g: (g["a"][None] * GIVEN).sum(),
    "rows cut across the factors": lambda g: g["a"].reshape(-1, 4)[np.array([1, 7, 300])],
}


def as_loss(model):
    return lambda p, batch: jnp.sin(model(p, *batch)).mean()


def gradients(loss):
    examples = jax.tree.map(lambda x: x[:, None], BATCH)
    return jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(PARAMS, examples)


@pytest.mark.parametrize("name", MODELS)
def test_the_gram_matrix_and_the_clipped_sum(name):
    loss = as_loss(MODELS[name])
    grads = gradients(loss)
    rows = np.hstack([x.reshape(len(x), -1) for x in grads.values()])
    factors = np.minimum(1, LIMIT / np.linalg.norm(rows, axis=1))
    clipped = {name: np.tensordot(factors, x, 1) for name, x in grads.items()}
    found = jax.jit(optax_sam.clipped_grad_sum(loss, LIMIT))(PARAMS, BATCH)
    assert_leaves_close(found, clipped, 1e-9)
    found = jax.jit(optax_sam.per_example_gram(loss))(PARAMS, BATCH)
    assert_leaves_close(found, rows @ rows.T, 1e-9)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_of_each_gradient(name):
    loss = as_loss(lambda p, x, ids: layers(p["stack"], x @ p["a"]))
    found = jax.jit(optax_sam.per_example_map(loss, FUNCTIONS[name]))(PARAMS, BATCH)
    assert_leaves_close(found, jax.vmap(FUNCTIONS[name])(gradients(loss)), 1e-9)
