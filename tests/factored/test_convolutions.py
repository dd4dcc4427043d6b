"""Convolutions as products of patches, against a loop over JAX's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.compare import assert_close

import optax_sam

slow = pytest.mark.slow
CASES = [
    (
        (6, 7),
        (3, 2),
        {"window_strides": (2, 1), "padding": ((2, 0), (-1, 3)), "rhs_dilation": (1, 2)},
    ),
    pytest.param((4,), (3,), {"padding": ((2, 1),), "lhs_dilation": (2,)}, marks=slow),
    pytest.param((3, 4, 3), (2, 3, 2), {"padding": "SAME"}, marks=slow),
    pytest.param((18, 18), (9, 9), {"window_strides": (9, 9), "padding": "VALID"}, marks=slow),
]


@pytest.mark.parametrize("channels", [3, pytest.param(48, marks=slow)], ids=["dense", "factored"])
@pytest.mark.parametrize(("pixels", "window", "options"), CASES)
def test_per_example_sam_equals_a_loop(pixels, window, options, channels, x64, strict):
    rng = np.random.default_rng(0)
    params = list(rng.normal(size=(2, channels, channels, *window)) / channels)
    params[0] = params[0][(..., *[slice(1)] * len(window))]
    x, ones = rng.normal(size=(4, channels, *pixels)), (1,) * len(window)

    def loss_fn(params, x):
        x = jnp.tanh(jax.lax.conv(x, params[0], ones, "VALID"))
        y = jax.lax.conv_general_dilated(x, params[1], **{"window_strides": ones} | options)
        return jnp.mean(jnp.sin(y))

    grad, expected = jax.jit(jax.grad(loss_fn)), []
    for group in np.split(x, 2):
        first = jax.device_get(grad(params, group))
        norm = np.sqrt(sum(np.sum(g**2) for g in first))
        expected.append(grad([w + g / norm for w, g in zip(params, first, strict=True)], group))
    actual = jax.jit(optax_sam.sam_grad(loss_fn, 1.0, m=2))(params, x)
    assert_close(actual, jax.tree.map(lambda a, b: (a + b) / 2, *expected), 1e-10)
