"""The product of two sketches is close to the cosine of their gradients."""

import jax
import numpy as np
import pytest
from helpers.device_layouts import make_mesh
from helpers.loop_oracle import flat
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from optax_sam._step.response import sketch

SHAPES = {"table": (512, 64), "kernel": (3, 3, 16, 32), "bias": (32,), "scale": ()}


def gradient_pair(signal):
    rng = np.random.default_rng(0)
    common = {name: rng.normal(size=shape) for name, shape in SHAPES.items()}

    def noisy(x):
        return np.float32(np.sqrt(signal) * x + np.sqrt(1 - signal) * rng.normal(size=x.shape))

    return [{name: noisy(x) for name, x in common.items()} for _ in range(2)]


@pytest.mark.parametrize(("signal", "scale"), [(0, 1), (0.3, 1e25), (0.8, 1e-25), (1, 1)])
def test_the_product_is_the_cosine_at_any_scale(signal, scale):
    pair = gradient_pair(signal)
    a, b = (flat(x).astype(np.float64) for x in pair)
    first, second = (jax.jit(sketch)(jax.tree.map(lambda x: x * scale, g)) for g in pair)
    assert first @ second == pytest.approx(a @ b / np.sqrt((a @ a) * (b @ b)), abs=0.06)


def test_a_zero_gradient_has_a_zero_sketch():
    assert not sketch({"w": np.zeros((5, 3), np.float32), "none": np.zeros(0)}).any()


def test_a_sharded_gradient_has_the_same_sketch():
    table = gradient_pair(0)[0]["table"]
    mesh = make_mesh(AxisType.Explicit)
    with jax.set_mesh(mesh):
        sharded = jax.jit(sketch)(jax.device_put(table, NamedSharding(mesh, P("data"))))
    np.testing.assert_allclose(sharded, sketch(table), atol=1e-6)
