"""The shapes of loss function that Flax's own tutorials use."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import long_tail
from helpers.compare import assert_close, flat

import optax_sam

X, Y = jax.random.normal(jax.random.key(0), (2, 4, 3))


def squared_error(model, x, y):
    return jnp.mean((model(x) - y) ** 2)


def fresh_model():
    return nnx.Linear(3, 3, use_bias=False, rngs=nnx.Rngs(0))


def expected_gradient(m):
    w, total = np.asarray(fresh_model().kernel[...], float), 0
    for x, y in zip(np.reshape(X, (-1, m, 3)), np.reshape(Y, (-1, m, 3)), strict=True):
        first = x.T @ (x @ w - y)
        total += x.T @ (x @ (w + 0.5 * first / np.linalg.norm(first)) - y)
    return np.ravel(2 * total / Y.size)


SIGNATURES = {
    "rngs first": (
        lambda model, rngs, b: squared_error(model, *b),
        lambda: (nnx.Rngs(1), (X, Y)),
        {},
    ),
    "x and y": (squared_error, lambda: (X, Y), {"batch_argnums": (1, 2)}),
}


@long_tail.parametrize("name", SIGNATURES, quick=[0])
@pytest.mark.parametrize("m", [None, 2])
def test_function_and_chain_find_the_batch(name, m):
    loss_fn, args, where = SIGNATURES[name]

    @jax.jit
    def both_ways():
        model = fresh_model()
        pure = optax_sam.nnx.sam_grad(loss_fn, 0.5, m=m, **where)(model, *args())
        optimizer = nnx.Optimizer(model, optax.chain(optax_sam.sam(0.5, m=m)), wrt=nnx.Param)
        _, _, value_fn = optax_sam.nnx.value_and_grad_with_fn(loss_fn, **where)(model, *args())
        return pure, optimizer.update(model, None, value_fn=value_fn, batch=(X, Y))

    for grads in both_ways():
        assert_close(flat(grads), expected_gradient(m or 4), 1e-5)


def test_mistakes_in_a_chain_point_to_the_fix():
    model = fresh_model()
    optimizer = nnx.Optimizer(model, optax_sam.sam(), wrt=nnx.Param)
    _, grads, value_fn = optax_sam.nnx.value_and_grad_with_fn(squared_error)(model, X, Y)
    with pytest.raises(ValueError, match=r"batch_argnums=\(1, 2\)"):
        optimizer.update(model, grads, value_fn=value_fn, batch=(X, Y))
    for extras in ({}, {"value_fn": lambda model: squared_error(model, X, Y)}):
        with pytest.raises(TypeError, match="value_and_grad_with_fn"):
            optimizer.update(model, grads, **extras)


def test_statistics_with_as_many_channels_as_examples_are_not_per_example():
    def loss_fn(w, x, stats):
        return jnp.mean((x @ w) ** 2), (x @ w, stats["norm"]["mean"])

    args = jnp.ones(3), X, {"norm": {"mean": jnp.arange(4.0)}}
    grad = optax_sam.sam_grad(loss_fn, m=2, has_aux=True, aux_reduce=("concat", "mean"))
    np.testing.assert_array_equal(jax.jit(grad)(*args)[1][1], np.arange(4))
    with pytest.raises(ValueError, match="would stack copies"):
        optax_sam.sam_grad(loss_fn, m=2, has_aux=True, aux_reduce="concat")(*args)


@pytest.mark.slow
def test_measurements_drop_aux():
    def loss_fn(w, x):
        return jnp.mean((x @ w) ** 2) / 2, x

    top = optax_sam.sharpness.top_eigenvalues(loss_fn, jnp.ones(3), X, key=jax.random.key(0))
    np.testing.assert_allclose(top.values, np.linalg.eigvalsh(X.T @ X / 4)[-1:], rtol=1e-3)
    assert optax_sam.explain(loss_fn, jnp.ones(3), X).groups == 4
