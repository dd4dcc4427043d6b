"""Calls outside `jit` see the loss as it is now, and compile only what has changed."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import long_tail

import optax_sam

W, X = jnp.ones(512), jnp.ones((4, 512))
NOW = types.SimpleNamespace()
TABLE = np.zeros(512, np.float32)


def mean(w, x):
    return jnp.mean(x @ w)


@jax.custom_vjp
def with_rule(value):
    return value


with_rule.defvjp(lambda value: (value, None), lambda _, cotangent: (NOW.factor * cotangent,))


def over_frozen(frozen):
    return jax.jit(lambda w, x: mean(w, x * frozen))


def in_a_loop(w, x):
    return mean(w, jax.lax.scan(lambda x, _: (NOW.factor * x, None), x, length=1)[0])


def through_a_callback(w, x):
    factor = NOW.factor
    return mean(w, x) * jax.pure_callback(lambda: np.float32(factor), jax.typeof(W[0]))


# Each has the gradient `NOW.factor` in every entry.
LOSSES = {
    "a number": lambda w, x: NOW.factor * mean(w, x),
    "a NumPy array written in place": lambda w, x: mean(w, x * TABLE),
    "a jitted loss's JAX array": lambda w, x: over_frozen(jnp.asarray(NOW.array))(w, x),
    "a jitted loss's NumPy array": lambda w, x: over_frozen(TABLE)(w, x),
    "a number in a loop": in_a_loop,
    "a number in a derivative rule": lambda w, x: with_rule(mean(w, x)),
    "an operation's parameter": lambda w, x: (
        jnp.mean((x @ w) ** int(NOW.factor)) / 512 ** (NOW.factor - 1)
    ),
    "a callback": through_a_callback,
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_same_function_is_read_afresh(name):
    grad = optax_sam.sam_grad(LOSSES[name], 0.0, microbatch_size=2)
    for NOW.factor in (2.0, 3.0):
        NOW.array, TABLE[:] = jnp.full(512, NOW.factor), NOW.factor
        np.testing.assert_allclose(grad(W, X), NOW.factor, rtol=1e-6)


def test_jitted_losses_over_different_frozen_arrays():
    losses = (over_frozen(jnp.full(512, c)) for c in (1.0, 2.0, 3.0))
    assert [optax_sam.per_example_grad(loss)(W, X)[0, 0] for loss in losses] == [1, 2, 3]


def test_a_mask_that_reads_a_global_is_read_afresh():
    params = {"a": jnp.ones(()), "b": jnp.ones(())}
    grad = optax_sam.sam_grad(
        lambda w, x: x.mean() * (w["a"] ** 2 + w["b"] ** 2),
        0.5,
        mask=lambda w: {name: name == NOW.leaf for name in w},
        microbatch_size=2,
    )
    for NOW.leaf in "ab":
        assert grad(params, X) == {"a": 2, "b": 2} | {NOW.leaf: 3}


def test_a_derivative_of_a_call_follows_its_rules():
    def total(x):
        return optax_sam.sam_grad(lambda w, x: mean(w, with_rule(x)), microbatch_size=2)(W, x).sum()

    for NOW.factor in (2.0, 3.0):
        np.testing.assert_allclose(jax.grad(total)(X), NOW.factor / 4, rtol=1e-6)


def layered(w, x):
    def layer(h, _):
        return jax.nn.relu(h * w), None

    return NOW.scale * jnp.mean(jax.lax.scan(jax.checkpoint(layer), x, length=2)[0])


def updating(tx):
    return lambda x: tx.update(None, tx.init(W), W, value_fn=layered, batch=x)[0]


def of_model(x):
    model = nnx.Linear(512, 1, rngs=nnx.Rngs(0))
    grad = optax_sam.nnx.sam_grad(lambda model, x: NOW.scale * jnp.abs(model(x)).mean(), m=2)
    return grad(model, x)["kernel"][...]


@long_tail.parametrize(
    "call",
    [
        updating(optax_sam.sam(microbatch_size=2)),
        updating(optax_sam.sam("auto", ascent_stride=2)),
        of_model,
        lambda x: optax_sam.per_example_grad_norms(layered)(W * x[0], X),
        lambda x: optax_sam.per_example_map(layered, optax.tree.norm, microbatch_size=2)(
            W * x[0], X
        ),
        lambda x: jax.grad(optax_sam.sam_loss(layered, microbatch_size=2))(W, x),
        lambda x: optax_sam.privacy.clipped_grad(layered, l2_clip_norm=np.inf)(W * x[0], X),
    ],
    quick=[0, 1],
    ids=["microbatches", "branches", "NNX", "per example", "map", "as a loss", "private"],
)
def test_a_loop_compiles_once_while_only_arrays_change(call, caplog):
    results = []
    for scale in (1.0, 2.0):
        NOW.scale, x = jnp.float32(scale), X * scale
        caplog.clear()
        with jax.log_compiles():
            results.append(call(x))
    assert "Finished XLA compilation" not in caplog.text
    np.testing.assert_allclose(results[1], 4 * results[0], rtol=1e-5)
