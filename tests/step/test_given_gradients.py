"""Under `axis_name`, a given gradient is the caller's own, whatever its values."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import device_layouts as layouts

import optax_sam

RHO = 0.3
W = np.float32([0.5, -1.0, 2.0])
X = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")
LAYOUTS = ["shard_map", "unchecked", "pmap", "vmap"]


def summed(w, x):
    return jnp.sum((x @ w) ** 2) / 2


def mean(w, x):
    return jnp.mean((x @ w) ** 2) / 2


def gradient_and_term(hessian):
    """Of the quadratic loss with this Hessian: its gradient, and what SAM adds to that."""
    grad = hessian @ W.astype(float)
    return grad, RHO * hessian @ grad / np.linalg.norm(grad)


MEAN, SUM = gradient_and_term(X.T @ X / 8), gradient_and_term(X.T @ X)


def run(layout, loss, given, **options):
    tx = optax_sam.sam(RHO, axis_name="data", **options)

    def update(w, x):
        return tx.update(given(w, x), tx.init(w), w, value_fn=loss, batch=x)[0]

    return layouts.common(layouts.on_each_device(layout, update, W, X))


def own(w, x):
    """This device's gradient of its mean."""
    return x.T @ (x @ w) / len(x)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_devices_own_gradients_are_averaged(layout):
    found = run(layout, mean, lambda w, x: 0.5 * own(w, x))
    np.testing.assert_allclose(found, 0.5 * MEAN[0] + MEAN[1], rtol=1e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("combine", [jax.lax.pmean, jax.lax.psum])
def test_a_gradient_on_which_the_devices_agree_is_kept(layout, combine):
    found = run(layout, mean, lambda w, x: combine(own(w, x), "data"))
    factor = 1 if combine is jax.lax.pmean else 4
    np.testing.assert_allclose(found, factor * MEAN[0] + MEAN[1], rtol=1e-5)


@pytest.mark.parametrize("decay", [0.0, 1e-6, 1e-4, 1e-1])
def test_at_rho_zero_what_came_before_is_kept_however_small(decay):
    def updates(*links):
        tx = optax.chain(optax.add_decayed_weights(decay), *links)

        def step(w, x):
            return tx.update(jax.grad(mean)(w, x), tx.init(w), w, value_fn=mean, batch=x)[0]

        return layouts.shard_map(step)(W, X)

    np.testing.assert_array_equal(updates(optax_sam.sam(0.0, axis_name="data")), updates())


@pytest.mark.parametrize("layout", ["shard_map", "pmap"])
def test_devices_are_averaged_by_their_example_weights(layout):
    def weights(x):
        return (x[:, 0] < -0.55) * 1.0

    def loss(w, x):
        return weights(x) @ (x @ w) ** 2 / weights(x).sum() / 2

    kept = X[weights(X) > 0]
    assert not weights(X).reshape(4, 2).any(1).all()  # One device's own gradient is NaN.
    found = run(
        layout,
        loss,
        lambda w, x: x.T @ (weights(x) * (x @ w)) / weights(x).sum(),
        example_weights=weights,
    )
    np.testing.assert_allclose(found, sum(gradient_and_term(kept.T @ kept / len(kept))), rtol=1e-5)
