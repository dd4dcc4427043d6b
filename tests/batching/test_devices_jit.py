"""Sharded batches and parameters under `jit`, on Auto and Explicit meshes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import device_layouts as layouts
from helpers import loop_oracle as oracle
from helpers.compare import assert_leaves_close
from helpers.device_layouts import make_mesh, place, result_sizes
from helpers.loop_oracle import CLIP, PER_EXAMPLE, RHO, loss_fn, weights_of
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optax_sam
from optax_sam._base import hardware

HIDDEN = 56
PARAMS, BATCH = oracle.make_problem(32, (48, HIDDEN, 40))
TOKENS = oracle.reweigh(BATCH, [0] * 8 + list(range(1, 25)))
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
SPLIT = {"w": P(None, "model"), "b": P("model"), "v": P("model", None)}


def make(name, fn=loss_fn, **options):
    return getattr(optax_sam, name)(fn, *PER_EXAMPLE.get(name, [RHO]), **options)


def expected(name, batch, m=None, **_):
    if name == "sam_grad":
        return oracle.sam(PARAMS, batch, m)[1]
    return oracle.per_example(PARAMS, batch, CLIP)[name]


def compile_and_run(fn, mesh, params, batch, param_specs=None):
    args = place(params, mesh, param_specs or P()), place(batch, mesh, P("data"))
    with jax.set_mesh(mesh):
        compiled = jax.jit(fn).lower(*args).compile()
        return compiled, compiled(*args)


def test_the_engine_factors_this_network():
    report = optax_sam.explain(loss_fn, PARAMS, BATCH, m=2)
    assert [leaf.factored for leaf in report.leaves] == [False, True, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name", "options"),
    [
        (AUTO, "sam_grad", {"microbatch_size": 12}),
        (AUTO, "sam_grad", {"microbatch_size": 16}),
        (AUTO, "sam_grad", {"m": 4, "microbatch_size": 8}),
        (AUTO, "per_example_grad_norms", {"microbatch_size": 8}),
        (AUTO, "per_example_gram", {}),
        (EXPLICIT, "sam_grad", {"microbatch_size": 12}),
        (EXPLICIT, "sam_grad", {"m": 2, "microbatch_size": 8}),
        (EXPLICIT, "per_example_grad_moments", {"microbatch_size": 8}),
    ],
    ids=str,
)
def test_each_device_computes_a_quarter_of_a_sharded_batch(kind, name, options):
    fn = make(name, example_weights=weights_of, **options)
    compiled, actual = compile_and_run(fn, make_mesh(kind), PARAMS, TOKENS)
    assert_leaves_close(actual, expected(name, TOKENS, **options))
    at_once = options.get("microbatch_size", 32)
    # A group that the engine must do again is not spread.
    sizes = set(result_sizes(compiled, "tanh")) - {HIDDEN * options.get("m", 1)}
    assert max(sizes, default=HIDDEN * options.get("m", 1)) == HIDDEN * at_once // 4


@pytest.mark.slow
def test_per_device_groups_need_one_all_reduce():
    compiled, actual = compile_and_run(make("sam_grad", m=8), make_mesh(), PARAMS, BATCH)
    assert_leaves_close(actual, expected("sam_grad", BATCH, m=8))
    assert result_sizes(compiled, "all-reduce").count(48 * HIDDEN) == 1


def sharded_loss(params, batch):
    """Under Explicit axes, a product over a sharded axis needs its result's sharding named."""
    hidden = jnp.tanh(batch["x"] @ params["w"] + params["b"])
    outputs = jnp.sum(hidden[:, :, None] * params["v"], axis=1)
    return jnp.mean(jnp.sum((outputs - batch["y"]) ** 2, axis=1)) / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name", "options"),
    [
        (AUTO, "sam_grad", {"microbatch_size": 8}),
        (AUTO, "sam_grad", {"m": 2}),
        (EXPLICIT, "sam_grad", {"microbatch_size": 8}),
        (EXPLICIT, "sam_grad", {"m": 2}),
        (EXPLICIT, "clipped_grad_sum", {}),
    ],
    ids=str,
)
def test_sharded_parameters_are_not_gathered(kind, name, options):
    fn = make(name, loss_fn if kind == AUTO else sharded_loss, **options)
    compiled, actual = compile_and_run(fn, make_mesh(kind, data=2, model=2), PARAMS, BATCH, SPLIT)
    assert_leaves_close(actual, expected(name, BATCH, **options))
    assert not {48 * HIDDEN, HIDDEN * 40} & set(result_sizes(compiled, "all-gather"))
    assert actual["w"].addressable_shards[0].data.shape == (48, HIDDEN // 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        optax_sam.vasso(RHO, theta=0.4, m=16),
        optax_sam.look_sam(RHO, alpha=0.7, every=2, second_order=True),
    ],
    ids=["vasso", "look_sam_of_second_order"],
)
def test_training_on_an_explicit_mesh_keeps_the_states_sharding(method):
    tx = optax.chain(method, optax.sgd(0.1))

    def train(params, batch):
        def step(carry, _):
            updates, state = tx.update(None, carry[1], carry[0], value_fn=sharded_loss, batch=batch)
            return (optax.apply_updates(carry[0], updates), state), None

        # The carry's types, shardings included, must not change.
        return jax.lax.scan(step, (params, tx.init(params)), length=3)[0][0]

    _, actual = compile_and_run(train, make_mesh(EXPLICIT, data=2, model=2), PARAMS, BATCH, SPLIT)
    assert_leaves_close(actual, jax.jit(train)(PARAMS, BATCH))


def convolution_loss(kernels, images):
    """A plain convolution, then depthwise ones in a loop."""

    def layer(x, kernel):
        numbers, groups = ("NHWC", "HWIO", "NHWC"), x.shape[3] // kernel.shape[2]
        y = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, numbers, groups)
        return jnp.tanh(y), None

    features, _ = jax.lax.scan(layer, layer(images, kernels[0])[0], kernels[1])
    return jnp.mean((features - 1) ** 2)


@pytest.fixture(scope="module")
def convolution():
    """Kernels, images, and from a loop their gradients, Gram matrix and SAM gradient for m=1."""
    rng = np.random.default_rng(0)
    shapes = [(2, 2, 2, 3), (2, 2, 2, 1, 3), (8, 4, 4, 2)]
    *kernels, images = (np.float32(rng.normal(size=shape) / 2) for shape in shapes)
    gradient = jax.jit(jax.grad(convolution_loss))
    firsts = jax.device_get([gradient(kernels, image[None]) for image in images])
    seconds = [
        gradient(jax.tree.map(np.float32, oracle.move(kernels, first, RHO)), image[None])
        for first, image in zip(firsts, images, strict=True)
    ]
    matrix = np.stack([oracle.flat(first) for first in firsts])
    stacked = jax.tree.map(lambda *xs: np.stack(xs), *firsts)
    return kernels, images, (stacked, matrix @ matrix.T, oracle.average(seconds, np.ones(8)))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [AUTO, EXPLICIT, "in_shardings"], ids=str)
def test_convolutions_on_every_kind_of_mesh(layout, convolution):
    """XLA partitions a plain `vmap(grad)` of this loss wrongly, and without an error."""
    kernels, images, right = convolution

    def results(*args):
        calls = {"per_example_grad": {}, "per_example_gram": {}, "sam_grad": {"m": 1}}
        return tuple(make(n, convolution_loss, **own)(*args) for n, own in calls.items())

    if layout == "in_shardings":
        sharding = jax.sharding.NamedSharding(make_mesh(), P("data"))
        actual = jax.jit(results, in_shardings=(None, sharding))(kernels, images)
    else:
        _, actual = compile_and_run(results, make_mesh(layout), kernels, images)
    assert_leaves_close(actual, right)


def test_explicit_axes_work_without_a_mesh_in_force_and_without_jit():
    mesh = make_mesh(EXPLICIT)
    args = place(PARAMS, mesh, P()), place(BATCH, mesh, P("data"))
    norms = make("per_example_grad_norms")(*args)
    assert_leaves_close(norms, expected("per_example_grad_norms", BATCH))
    assert norms.sharding.spec == P("data")


@pytest.mark.slow
def test_a_loss_that_names_explicit_axes_is_exact():
    def naming(params, batch):
        hidden = jnp.tanh(batch["x"] @ params["w"] + params["b"])
        hidden = jax.sharding.reshard(hidden, P(None, "model"))
        outputs = jnp.dot(hidden, params["v"], out_sharding=P())
        return jnp.mean(jnp.sum((outputs - batch["y"]) ** 2, axis=1)) / 2

    mesh = make_mesh(EXPLICIT, data=2, model=2)
    for name, options in [("sam_grad", {"m": 6}), ("per_example_gram", {})]:
        _, actual = compile_and_run(make(name, naming, **options), mesh, PARAMS, BATCH, SPLIT)
        assert_leaves_close(actual, expected(name, BATCH, **options))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [AUTO, EXPLICIT, "shard_map"], ids=str)
def test_sharded_steps_lower_for_cuda_and_tpu(layout):
    named = {"axis_name": "data"} if layout == "shard_map" else {}

    def steps(*args):
        return [make("sam_grad", m=m, microbatch_size=4, **named)(*args) for m in (None, 1)]

    mesh = make_mesh(AUTO if named else layout)
    fn = layouts.shard_map(steps) if named else jax.jit(steps)
    args = place(PARAMS, mesh, P()), place(BATCH, mesh, P("data"))
    with hardware.accelerator(16 * hardware.GIB):
        exported = jax.export.export(fn, platforms=("cuda", "tpu"))(*args)
    assert (exported.nr_devices, exported.platforms) == (4, ("cuda", "tpu"))
