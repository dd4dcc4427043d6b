"""Flax's `DynamicScale`, on a float16 ResNet whose step has the form of Flax's ImageNet example."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.dynamic_scale import DynamicScale
from helpers.compare import assert_close, flat

import optax_sam

RHO = 0.3
# The loss is this small so that its gradients underflow in float16, as a deep network's do.
SMALL = 2.0**-24
IMAGES = np.random.default_rng(0).normal(size=(2, 4, 4, 4, 3)).astype("float32")
LABELS = np.arange(8).reshape(2, 4) % 3


class ResNet(nn.Module):
    dtype: jnp.dtype

    @nn.compact
    def __call__(self, x):
        conv = functools.partial(nn.Conv, 3, (3, 3), use_bias=False, dtype=self.dtype)
        norm = nn.BatchNorm(use_running_average=False, dtype=self.dtype, axis_name="batch")
        x = x.astype(self.dtype)
        x = nn.silu(x + norm(conv()(x)))
        return nn.Dense(3, dtype=self.dtype)(x.mean((1, 2))).astype(jnp.float32)


@functools.cache
def variables():
    return jax.jit(ResNet(jnp.float32).init)(jax.random.key(0), IMAGES[0])


def loss_of(images, labels, dtype=jnp.float16):
    def loss_fn(params):
        inputs = {"params": params, "batch_stats": variables()["batch_stats"]}
        logits, new_state = ResNet(dtype).apply(inputs, images, mutable=["batch_stats"])
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
        return SMALL * loss, (new_state, logits)

    return loss_fn


AUX = {"has_aux": True, "aux_reduce": ("mean", "concat")}


def on_two_devices(step):
    mapped = jax.pmap(step, "batch", in_axes=(None, 0, 0))
    return lambda *shared: jax.tree.map(
        lambda x: x[0], jax.device_get(mapped(shared, IMAGES, LABELS))
    )


@functools.cache
def in_float32():
    """SAM by hand."""

    def step(shared, images, labels):
        def grad(params):
            local, _ = jax.grad(loss_of(images, labels, jnp.float32), has_aux=True)(params)
            return jax.lax.pmean(local, "batch")

        first = grad(shared[0])
        return grad(optax.tree.add_scale(shared[0], RHO / optax.tree.norm(first), first))

    return on_two_devices(step)(variables()["params"])


@pytest.mark.slow
def test_a_fixed_radius():
    @on_two_devices
    def step(shared, images, labels):
        params, dynamic_scale = shared
        loss_fn = optax_sam.sam_loss(loss_of(images, labels), RHO, axis_name="batch", **AUX)
        return dynamic_scale.value_and_grad(loss_fn, has_aux=True, axis_name="batch")(params)

    params = variables()["params"]
    _, is_fin, _, grads = step(params, DynamicScale(scale=2.0**30))
    assert is_fin
    assert_close(grads, in_float32(), 1e-2)
    assert not flat(step(params, DynamicScale(scale=1.0)).grad).any()
    dynamic_scale, is_fin, *_ = step(params, DynamicScale(scale=2.0**50))
    assert (is_fin, dynamic_scale.scale) == (False, 2.0**49)


@pytest.mark.slow
def test_the_automatic_radius_ignores_the_scale_and_overflows():
    method = optax_sam.sam("auto", axis_name="batch")

    @on_two_devices
    def step(shared, images, labels):
        params, dynamic_scale, sam_state = shared
        grad_fn = optax_sam.stateful_value_and_grad(
            loss_of(images, labels), method, loss_scale=dynamic_scale.scale, **AUX
        )
        _, grads, sam_state = grad_fn(sam_state, params)
        dynamic_scale, is_fin, _, grads = dynamic_scale.value_and_grad(optax.tree.vdot)(
            params, grads
        )
        return dynamic_scale, is_fin, sam_state

    def run(exponents):
        params = variables()["params"]
        state = method.init(params)
        for exponent in exponents:
            dynamic_scale, is_fin, state = step(params, DynamicScale(scale=2.0**exponent), state)
            assert is_fin == (exponent < 50) == (dynamic_scale.scale == 2.0**exponent)
        return optax_sam.get_info(state)

    steady, unsteady = run([30] * 5), run([30, 50, 33, 29, 50, 50, 32, 31])
    assert steady.rho > 2 * run([30]).rho
    np.testing.assert_allclose(np.array(unsteady), np.array(steady), rtol=2e-3)


def half_square(w, x):
    return jnp.mean((x.astype("float16") * w.astype("float16")).astype("float32") ** 2)


@pytest.mark.parametrize("options", [{}, {"microbatch_size": 1}, {"m": 1}], ids=str)
def test_both_passes_are_scaled_and_an_overflow_of_the_second_is_seen(options):
    def step(scale, factor):
        loss = optax_sam.sam_loss(lambda *a: factor * half_square(*a), 0.5, **options)
        return DynamicScale(scale=scale).value_and_grad(loss)(0.75, jnp.ones(2))

    step = jax.jit(step)
    np.testing.assert_allclose(step(2.0**30, 2.0**-30).grad, 2.5 * 2.0**-30, rtol=1e-3)
    assert not step(2.0**15, 1.0).finite  # 1.5 * 2**15 is a float16, but 2.5 * 2**15 is not.


@pytest.mark.filterwarnings("ignore:params.* is float16")
def test_float16_parameters_and_the_second_order_term_do_not_underflow():
    curvature = np.array([1, 8], "float32")

    def loss_fn(w):
        return 2.0**-30 * jnp.sum((curvature.astype("float16") * w * w).astype("float32")) / 2

    w, method = jnp.array([1, 0.125], "float16"), optax_sam.sam(0.5, second_order=True)
    step = optax_sam.stateful_value_and_grad(loss_fn, method, loss_scale=2.0**34)
    second = curvature * (np.asarray(w, float) + 0.5 / 2**0.5)
    expected = second + 0.5 / 2**0.5 * curvature * (second - second.mean())
    assert_close(jax.jit(step)(method.init(w), w)[1], 2.0**-30 * expected, 5e-3)


def test_a_scale_must_be_positive():
    with pytest.raises(ValueError, match=r"loss_scale must lie in \(0"):
        optax_sam.stateful_value_and_grad(half_square, optax_sam.sam(), loss_scale=0.0)
