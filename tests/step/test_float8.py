"""The scales of Flax's float8 layers, which sit among the parameters."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.compare import assert_leaves_close

import optax_sam
from optax_sam import sam_grad

SCALES = "_overwrite_with_gradient"
X = np.random.default_rng(0).normal(size=(8, 6)).astype("float32")


def float8_problem():
    layer, x = nn.Dense(4, dot_general_cls=nn.Fp8DirectDotGeneralOp), X

    def loss_fn(variables, x):
        return jnp.mean(layer.apply(variables, x) ** 2) / 10

    return loss_fn, jax.jit(layer.init)(jax.random.key(0), x), x


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [optax_sam.gsam(0.3, alpha=0.5), optax_sam.sam(0.3, m=4, microbatch_size=2)],
    ids=["combination", "pieces"],
)
def test_float8_scales_are_no_parameters(method):
    loss_fn, variables, x = float8_problem()
    size = 8 if method.method.options["m"] is None else 2

    @jax.jit
    def results(variables):
        def of_params(params, x):
            return loss_fn({**variables, "params": params}, x)

        plain = jax.vmap(jax.grad(loss_fn), (None, 0))(variables, x.reshape(-1, size, 6))
        expected = {
            "params": sam_grad(of_params, method=method)(variables["params"], x),
            SCALES: jax.tree.map(lambda scale: scale.max(0), plain[SCALES]),
        }
        as_loss = jax.grad(optax_sam.sam_loss(loss_fn, method=method))(variables, x)
        return expected, sam_grad(loss_fn, method=method)(variables, x), as_loss

    expected, *actual = results(variables)
    assert_leaves_close(actual, [expected] * 2)


def test_float8_scales_are_not_multiplied_skipped_or_spoilt():
    def loss_fn(variables):
        return variables["params"] ** 2 + 7 * variables[SCALES]

    variables = {"params": jnp.array(1.0), SCALES: jnp.array(2.0)}
    assert optax_sam.eps_hat(variables, 0.5) == {"params": 0.5, SCALES: 0}
    assert jax.jit(lambda rho: sam_grad(loss_fn, rho)(variables))(-1.0)[SCALES] == 7
    for method in (
        optax_sam.look_sam(0.5, alpha=0.7, every=2),
        optax_sam.momentum_sam(0.5, decay=0.9),
    ):
        step = jax.jit(optax_sam.stateful_value_and_grad(loss_fn, method))
        state = method.init(variables)
        for _ in range(2):
            _, grads, state = step(state, variables)
            assert grads[SCALES] == 7
