"""A loss that shards its examples by name, on pieces that the devices do not divide."""

import jax
import jax.numpy as jnp
import pytest
from helpers import loop_oracle as oracle
from helpers.compare import assert_leaves_close
from helpers.device_layouts import make_mesh
from helpers.loop_oracle import CLIP, PER_EXAMPLE, RHO
from jax.sharding import PartitionSpec as P

import optax_sam

PARAMS, BATCH = oracle.make_problem(8, (4, 6, 2))
SPECS = {"w": P("fsdp", None), "b": P(None), "v": P("fsdp", None)}


def loss_fn(params, batch):
    @jax.checkpoint
    def layer(x):
        hidden = jnp.dot(x, params["w"], out_sharding=P("fsdp")) + params["b"][None]
        return jnp.tanh(jax.nn.relu(hidden) - jax.nn.relu(-hidden))

    outputs = jnp.dot(layer(batch["x"]), params["v"], out_sharding=P("fsdp"))
    return jnp.mean(jnp.sum((outputs - batch["y"]) ** 2, axis=1)) / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sam_grad", {"m": 1}),
        ("sam_grad", {"microbatch_size": 3}),
        ("sam_grad", {"m": 5, "microbatch_size": 3}),
        ("clipped_grad_sum", {}),
        ("per_example_grad_norms", {}),
        ("per_example_gram", {}),
    ],
    ids=str,
)
def test_results_are_exact_and_stay_sharded(name, options):
    fn = getattr(optax_sam, name)(loss_fn, *PER_EXAMPLE.get(name, [RHO]), **options)
    with jax.set_mesh(make_mesh(jax.sharding.AxisType.Explicit, fsdp=2)):
        result = jax.jit(fn)(jax.device_put(PARAMS, SPECS), jax.device_put(BATCH, P("fsdp")))
    expected = oracle.per_example(PARAMS, BATCH, CLIP)
    expected["sam_grad"] = oracle.sam(PARAMS, BATCH, options.get("m"))[1]
    assert_leaves_close(result, expected[name])
    if isinstance(result, dict):
        assert {leaf: jax.typeof(x).sharding.spec for leaf, x in result.items()} == SPECS
