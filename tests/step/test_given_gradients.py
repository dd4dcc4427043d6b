"""Under `axis_name`, a given gradient is the caller's own, whatever its values."""

import functools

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


def summed_with_a_mean(w, x):
    return summed(w, x) + mean(w, x)


@pytest.mark.parametrize("loss", [summed, lambda w, x: summed(w, x) / 2, summed_with_a_mean])
def test_a_loss_that_is_no_mean_needs_the_users_word(loss):
    with pytest.raises(ValueError, match=r'grads=None.*psum with reduction="sum"'):
        run("unchecked", loss, lambda w, x: jax.lax.pmean(jax.grad(loss)(w, x), "data"))


@pytest.mark.parametrize("layout", ["shard_map", "pmap"])
def test_reduction_says_what_a_summed_loss_s_gradient_stands_for(layout):
    found = run(layout, summed, lambda w, x: jax.lax.psum(2 * own(w, x), "data"), reduction="sum")
    np.testing.assert_allclose(found, sum(SUM), rtol=1e-5)
    # Each device has two examples, so this is the mean.
    found = run(layout, lambda w, x: summed(w, x) / 2, own, reduction="mean")
    np.testing.assert_allclose(found, sum(MEAN), rtol=1e-5)


def test_a_summed_loss_s_gradients_that_are_known_to_differ_are_not_averaged():
    with pytest.raises(ValueError, match=r"jax.lax.psum\(grads, 'data'\)"):
        run("shard_map", summed, own, reduction="sum")


def mlp_loss(is_scanned, is_masked):
    def layer(h, kernel):
        return jnp.tanh(h @ kernel), None

    def loss(w, x):
        mask = x > 0
        if is_scanned:
            x, _ = jax.lax.scan(layer, x, w)
        else:
            x = functools.reduce(lambda h, kernel: layer(h, kernel)[0], w, x)
        return jnp.sum(mask * x**2) / mask.sum() if is_masked else jnp.mean(x**2)

    return loss


def local_grad(loss):
    return lambda w, x: jax.grad(loss)(jax.lax.pcast(w, "data", to="varying"), x)


def grad_of_pmean(loss):
    return jax.grad(lambda w, x: jax.lax.pmean(loss(w, x), "data"))


# The manual's rows: the options, how the gradient is taken, and the ratios unrolled and scanned.
COSTS = {
    "one device": ({}, jax.grad, (1.0, 1.0)),
    "devices": ({"axis_name": "data"}, local_grad, (1.0, 1.0)),
    "pmean": ({"axis_name": "data"}, grad_of_pmean, (1.3, 1.5)),
    "token mean": ({"axis_name": "data"}, local_grad, (1.3, 1.3)),
    "stride": ({"ascent_stride": 4}, jax.grad, (1.8, 1.8)),
}


@pytest.mark.slow
@pytest.mark.parametrize("is_scanned", [False, True])
@pytest.mark.parametrize("row", COSTS)
def test_the_cost_of_passing_a_gradient(row, is_scanned, on_cpu):
    (options, grad, stated), loss = COSTS[row], mlp_loss(is_scanned, row == "token mean")
    tx, w, x = optax_sam.sam(**options), jnp.ones((4, 128, 128)), jnp.ones((256, 128))

    def operations(gradient):
        def step(w, x):
            return tx.update(gradient(w, x), tx.init(w), w, value_fn=loss, batch=x)[0]

        step = layouts.shard_map(step) if "axis_name" in options else jax.jit(step)
        return step.lower(w, x).compile().cost_analysis()["flops"]

    ratio = operations(grad(loss)) / operations(lambda w, x: None)
    print(f"{row}, {'scanned' if is_scanned else 'unrolled'}: {ratio:.2f}")
    assert ratio <= stated[is_scanned] + 0.05
