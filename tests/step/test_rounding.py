"""Parameters in bfloat16 and float16."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import device_layouts
from helpers.compare import assert_close
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optax_sam
from optax_sam import sam_grad
from optax_sam._step import rounding

pytestmark = pytest.mark.filterwarnings("ignore:params.* is b?float16")


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def revealing(slope):
    """A loss whose gradient is `slope` at `start`, and elsewhere the point where it is taken."""

    @jax.custom_vjp
    def loss(w, start):
        return jnp.float32(0)

    def backward(residuals, cotangent):
        w, start = residuals
        return jnp.where((w == start).all(), slope, w).astype(w.dtype), None

    loss.defvjp(lambda w, start: (jnp.float32(0), (w, start)), backward)
    return loss


@pytest.mark.parametrize(
    ("dtype", "size", "rho"),
    [("bfloat16", 1 / 8, 0.01), ("float16", 1 / 8, 1e-3), ("float16", 1e-5, 3e-6)],
)
def test_the_rise_of_the_loss_is_kept(dtype, size, rho):
    w, slope = jnp.asarray(size * normal(0, 256, 256), dtype), np.sign(normal(1, 256, 256))
    moved = jax.jit(sam_grad(revealing(slope), rho))(w, w)
    start = np.asarray(w, float)
    nearest = (start + rho * slope / 256).astype(w.dtype)
    kept, kept_by_nearest = (
        np.sum((np.asarray(x, float) - start) * slope) / (rho * 256) for x in (moved, nearest)
    )
    assert abs(kept - 1) < 0.05
    assert kept_by_nearest < 0.5


def test_a_step_that_the_nearest_number_overshoots_is_rounded_at_random_too():
    w, gap = jnp.full(4096, 1.5, "bfloat16"), 2.0**-7
    moved = jax.jit(sam_grad(revealing(1.0), 0.6 * gap, p=np.inf))(w, w)
    np.testing.assert_allclose(np.mean(np.asarray(moved, float) - 1.5), 0.6 * gap, rtol=0.05)


def test_draws_are_reproducible_and_change_with_any_parameter():
    ones, loss = jnp.ones(4096, "bfloat16"), revealing(1.0)

    @jax.jit
    def moved(other):
        params = {"a": ones, "b": ones, "other": other}
        grads = sam_grad(lambda p: loss(p["a"], ones) + loss(p["b"], ones), 0.35)(params)
        return jnp.stack([grads["a"], grads["b"]]) > 1

    first, second = moved(1.0), moved(np.nextafter(np.float32(1), 2).item())
    np.testing.assert_array_equal(first, moved(1.0))
    draws = np.concatenate([first, second, np.roll(first, 1, axis=1)[:1]])
    np.testing.assert_allclose(draws.mean(1), 0.5, atol=0.04)
    np.testing.assert_allclose(np.corrcoef(draws), np.eye(5), atol=0.06)


@pytest.mark.slow
def test_every_layout_and_every_way_to_call_rounds_alike():
    w, x = jnp.asarray(normal(0, 8, 64), "bfloat16"), np.ones(8, "float32")
    loss = revealing(np.sign(normal(1, 8, 64)))

    def loss_fn(v, x):
        return loss(v + 0 * x.sum().astype(v.dtype), w)

    expected = jax.jit(sam_grad(loss_fn))(w, x)
    assert 0.1 < np.mean(expected != w) < 0.9
    on_devices = sam_grad(loss_fn, axis_name="data")
    results = [
        jax.jit(jax.grad(optax_sam.sam_loss(loss_fn)))(w, x),
        jax.jit(sam_grad(loss_fn, m=2))(w, x),
        device_layouts.on_each_device("pmap", on_devices, w, x)[3],
    ]
    for kind in (AxisType.Auto, AxisType.Explicit):
        with jax.set_mesh(device_layouts.make_mesh(kind)):
            results.append(jax.jit(sam_grad(loss_fn))(jax.device_put(w, P(None, "data")), x))
    for result in results:
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_radius_of_zero_moves_nothing(dtype):
    info = jnp.finfo(dtype)
    w = np.concatenate([normal(0, 500), [0, info.tiny * 1.5, info.max, -np.inf]]).astype("float32")
    # The cast is inside jit, where XLA may skip it.
    grads = jax.jit(lambda w: sam_grad(revealing(1.0), 0.0)(w.astype(dtype), w.astype(dtype)))(w)
    np.testing.assert_array_equal(grads, np.ones(504))


def test_second_order_differentiates_through_the_rounding():
    curvature, w = np.array([1, 8], "float32"), jnp.array([1, 0.125], "bfloat16")

    def loss_fn(w):
        return jnp.sum(curvature * w.astype("float32") ** 2) / 2

    # The gradient at w is (1, 1). With P the projection across it, the result is
    # (I + rho H P / sqrt(2)) g, where g is the gradient after the ascent.
    second = curvature * (np.asarray(w, float) + 0.5 / 2**0.5)
    expected = second + 0.5 / 2**0.5 * curvature * (second - second.mean())
    grads = jax.jit(sam_grad(loss_fn, 0.5, second_order=True))(w)
    assert_close(np.asarray(grads, float), expected, 2e-2)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_only_entries_with_a_step_move_and_only_to_a_neighbour(dtype):
    info = jnp.finfo(dtype)
    edges = np.array([0, max(float(info.smallest_subnormal), 2**-126), -info.max, np.inf], dtype)
    np.testing.assert_array_equal(jax.jit(rounding.add)(edges, np.zeros(4, "float32")), edges)
    assert jax.jit(rounding.add)(edges, np.ones(4, "float32"))[-1] == np.inf
    all_bits_set = np.full(4, 2**31 - 1, "uint32").view("float32")  # A GPU's NaN.
    assert jnp.isnan(jax.jit(rounding.add)(edges, all_bits_set)).all()

    size = np.geomspace(1e-8, 1e3, 4096, dtype="float32")
    w, step = (size * normal(0, 4096)).astype(dtype), 0.01 * size * normal(1, 4096)
    moved, exact = np.asarray(jax.jit(rounding.add)(w, step)), np.float32(w) + step
    above, below = (np.nextafter(moved, np.array(x, dtype)) for x in (np.inf, -np.inf))
    assert np.all((np.float32(below) < exact) & (exact < np.float32(above)))


@pytest.mark.slow
def test_a_step_takes_no_more_memory_than_in_float32(on_cpu):
    def loss_fn(layers, x):
        for layer in layers:
            x = x + jnp.tanh(x @ layer)
        return jnp.mean(jnp.sin(x))

    def size(dtype):
        w, x = jax.ShapeDtypeStruct((1024, 1024), dtype), jax.ShapeDtypeStruct((8, 1024), dtype)
        used = jax.jit(sam_grad(loss_fn)).lower([w] * 4, x).compile().memory_analysis()
        return used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes

    assert size(jnp.bfloat16) <= 1.1 * size(jnp.float32)
