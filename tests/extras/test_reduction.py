"""Every adapter takes the user's word for a loss that the analysis refuses."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import long_tail

import optax_sam

RHO = 0.3
X = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")
W = np.float32([[0.5], [-1.0], [2.0]])


def sorted_mean(outputs):
    """The order does not matter, but a sort mixes the examples for all that can be proved."""
    return jnp.mean(jnp.sort(outputs[:, 0]) ** 2) / 2


def loss_fn(w, x):
    return sorted_mean(x @ w)


def of_model(model, x):
    return sorted_mean(model(x))


def linear():
    return nnx.Linear(3, 1, use_bias=False, kernel_init=lambda *_: jnp.array(W), rngs=nnx.Rngs(0))


def in_nnx(**options):
    return optax_sam.nnx.sam_grad(of_model, RHO, **options)(linear(), X)["kernel"][...]


def in_a_trainer(**options):
    loss = optax_sam.nnx.stateful_loss(of_model, optax_sam.sam(RHO, **options), model := linear())
    return nnx.jit(nnx.grad(loss))(model, X)["kernel"][...]


def in_linen(**options):
    tx = optax.chain(optax_sam.sam(RHO, **options), optax.sgd(1.0))
    state = optax_sam.linen.TrainState.create(apply_fn=None, params={"w": W}, tx=tx)
    state = state.apply_gradients(grads=None, value_fn=lambda w, x: loss_fn(w["w"], x), batch=X)
    return W - state.params["w"]


def in_keras(**options):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, use_bias=False)])
    config = optax_sam.keras.SharpnessAwareMinimization(model, RHO, **options).get_config()
    model = optax_sam.keras.SharpnessAwareMinimization.from_config(config)
    model.set_weights([W])
    model.compile(
        keras.optimizers.SGD(1.0), lambda _, outputs: sorted_mean(outputs), metrics=["mae"]
    )
    logs = model.train_on_batch(X, np.zeros((4, 1)), return_dict=True)
    np.testing.assert_allclose(logs["loss"], loss_fn(W, X), rtol=1e-5)
    np.testing.assert_allclose(logs["mae"], np.abs(X @ W).mean(), rtol=1e-5)
    return W - model.get_weights()[0]


def as_a_loss(**options):
    return jax.jit(jax.grad(optax_sam.sam_loss(loss_fn, RHO, **options)))(W, X)


HESSIAN = X.T.astype(float) @ X / 4
GRADIENT = HESSIAN @ W
EXPECTED = HESSIAN @ (W + RHO * GRADIENT / np.linalg.norm(GRADIENT))


@long_tail.parametrize(
    "adapter", [in_nnx, in_a_trainer, in_linen, in_keras, as_a_loss], quick=[0, 3]
)
def test_sams_gradient(adapter):
    with pytest.raises(ValueError, match="reduction"):
        adapter(microbatch_size=2)
    np.testing.assert_allclose(adapter(microbatch_size=2, reduction="mean"), EXPECTED, rtol=1e-5)


@pytest.mark.slow
def test_per_example_functions():
    with pytest.raises(ValueError, match="reduction"):
        optax_sam.nnx.per_example_grad_norms(of_model)(linear(), X)
    norms = optax_sam.nnx.per_example_grad_norms(of_model, reduction="mean")(linear(), X)
    np.testing.assert_allclose(norms, np.linalg.norm(X @ W * X, axis=1), rtol=1e-5)


@pytest.mark.slow
def test_probe():
    options = {"rho": RHO, "radii": [], "microbatch_size": 2}
    with pytest.raises(ValueError, match="reduction"):
        optax_sam.probe(loss_fn, W, X, **options)
    change = np.linalg.norm(EXPECTED - GRADIENT) / np.linalg.norm(GRADIENT)
    report = optax_sam.probe(loss_fn, W, X, reduction="mean", **options)
    np.testing.assert_allclose(report.change, [change], rtol=1e-4)


def test_the_private_gradient_needs_no_word_and_shares_a_key_that_is_not_split():
    def noisy(w, x, key):
        return loss_fn(w, x * jax.random.normal(key, x.shape))

    key = jax.random.key(0)
    found = jax.jit(optax_sam.privacy.clipped_grad(noisy, l2_clip_norm=np.inf))(W, X, key)
    rows = X * np.asarray(jax.random.normal(key, (1, 3)))
    np.testing.assert_allclose(found, rows.T @ rows @ W, rtol=1e-5)
