"""`per_example_map`: its reductions, dtypes, options and device layouts."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import device_layouts as layouts
from helpers import loop_oracle as oracle
from helpers.compare import assert_leaves_close
from helpers.loop_oracle import CLIP, loss_fn, weights_of
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optax_sam

PARAMS, BATCH = oracle.make_problem(8, (24, 32, 16))
WEIGHTS = np.array([0, 0, 3, 1, 2, 0, 1, 5])
PADDED = oracle.reweigh(BATCH, WEIGHTS, nan_rows=[1, 5])
REDUCE = {"unit": "sum", "odd": "mean", "positive": "sum", "rows": "stack"}


def several(grads, xp=jnp):
    """Of a gradient of zeros, as padding has, much of this is not finite."""
    norm = xp.sqrt(sum(xp.sum(x**2) for x in grads.values()))
    return {
        "unit": {name: x / norm for name, x in grads.items()},
        "odd": (xp.sin(grads["v"]) + 1, grads["b"] > 0),
        "positive": grads["b"] > 0,
        "rows": (xp.log(norm), xp.argmax(grads["b"]), None),
    }


def by_loop(batch):
    weights = batch["weight"]
    grads = [oracle.example(PARAMS, BATCH, i)[1] for i in range(len(weights))]
    stacked = jax.tree.map(lambda *xs: np.stack(xs), *(several(g, np) for g in grads))
    reductions = {
        "sum": lambda x: x[weights > 0].sum(0),
        "mean": lambda x: np.tensordot(weights / max(weights.sum(), 1), x, 1),
        "stack": lambda x: x * (weights > 0),
    }
    return {name: jax.tree.map(reductions[REDUCE[name]], x) for name, x in stacked.items()}


def make(fn=several, loss=loss_fn, **options):
    options = {"reduce": REDUCE, "example_weights": weights_of} | options
    return optax_sam.per_example_map(loss, fn, **options)


@pytest.mark.parametrize("options", [{}, {"microbatch_size": 3, "factored": False}], ids=str)
def test_equals_a_loop_with_and_without_padding(options, strict):
    fn = jax.jit(make(**options))
    for batch in (BATCH, PADDED, oracle.reweigh(BATCH, np.zeros(8))):
        assert_leaves_close(fn(PARAMS, batch), by_loop(batch))


def test_an_empty_batch_gives_zeros_and_no_rows():
    result = jax.jit(make())(PARAMS, jax.tree.map(lambda x: x[:0], BATCH))
    expected = by_loop(oracle.reweigh(BATCH, np.zeros(8)))
    assert_leaves_close(result, expected | {"rows": (np.zeros(0), np.zeros(0), None)})


@pytest.mark.parametrize("mode", ["stack", "sum", "mean"])
def test_every_dtype_is_reduced_as_jax_numpy_does(mode):
    def casts(g):
        dtypes = [bool, jnp.int8, jnp.uint8, jnp.int32, jnp.bfloat16, jnp.float16, jnp.complex64]
        large = 2**24 + 1 + g.astype(int)  # Float32 cannot count this far.
        return [g.astype(dtype) for dtype in dtypes], large, 1, 0.5, jnp.ones((2, 2), int), g[:0]

    x = np.float32([[100, 0], [90, 1], [120, 0], [2, 4], [8, 0]])
    fn = optax_sam.per_example_map(lambda w, x: (x @ w)[0], casts, reduce=mode, microbatch_size=2)
    reduce = {"stack": lambda x: x, "sum": lambda x: x.sum(0), "mean": lambda x: x.mean(0)}[mode]
    expected = jax.jit(lambda x: jax.tree.map(reduce, jax.vmap(casts)(x)))(x)

    def check(actual, expected):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        tolerance = 2e-7 if mode == "mean" else 0
        np.testing.assert_allclose(np.complex128(actual), np.complex128(expected), rtol=tolerance)

    jax.tree.map(check, jax.jit(fn)(np.ones(2, np.float32), x), expected)


def test_an_infinite_result_stays_so_where_the_last_microbatch_repeats_it():
    fn = optax_sam.per_example_map(
        lambda w, x: w * x[0], lambda g: (1 / g, 1 / g), reduce=("sum", "mean"), microbatch_size=2
    )
    assert jax.jit(fn)(1.0, np.float32([1, 0, 1])) == (np.inf, np.inf)


@pytest.mark.slow
def test_fn_gets_what_per_example_grad_gives_and_may_return_keys():
    def awkward(params, x, key):
        x = x * jax.random.normal(key)
        return x * params["half"].astype(np.float32) + (x * params["z"] * 1j).real, x

    params = {"half": jnp.ones((), jnp.bfloat16), "z": jnp.array(1 + 2j), "count": jnp.arange(2)}
    args = params, np.float32([1, 3, 4]), jax.random.key(0)
    options = {"has_aux": True, "keep_batch_dim": False, "microbatch_size": 2}
    fn = optax_sam.per_example_map(awkward, lambda g: (g, jax.random.key(7)), **options)
    (grads, keys), aux = jax.jit(fn)(*args)
    expected = jax.jit(optax_sam.per_example_grad(awkward, **options))(*args)
    jax.tree.map(lambda *x: np.testing.assert_array_equal(*x, strict=True), (grads, aux), expected)
    np.testing.assert_array_equal(jax.random.key_data(keys), [[0, 7]] * 3)


def test_memory_does_not_grow_with_the_batch_when_fn_needs_dense_gradients():
    def temporary_bytes(size):
        fn = optax_sam.per_example_map(lambda w, x: jnp.tanh(x @ w).sum(), jnp.sign, reduce="sum")
        types = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(512, 512), (size, 512)]]
        return jax.jit(fn).lower(*types).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(4096) < 32 * 2**20  # The gradients take 4 GiB.


@pytest.mark.parametrize("layout", ["two_axes", "pmap"])
@pytest.mark.slow
def test_mapped_devices_share_sums_and_keep_their_rows(layout):
    fn = make(axis_name=layouts.MAPPED[layout], microbatch_size=1 if layout == "pmap" else None)
    results = layouts.on_each_device(layout, fn, PARAMS, PADDED)
    rows = layouts.joined(results.pop("rows"))
    assert_leaves_close(layouts.common(results) | {"rows": rows}, by_loop(PADDED))


def test_only_sums_need_an_axis_name():
    layouts.shard_map(make(reduce="stack"), P("data")).trace(PARAMS, BATCH)
    with pytest.raises(ValueError, match="axis_name is None"):
        layouts.shard_map(make()).trace(PARAMS, BATCH)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.slow
def test_sharded_arrays_stay_sharded_and_fn_may_close_over_some(kind):
    def run(params, batch):
        def fn(grads):
            return several(grads), optax.tree.vdot(grads, params)

        return make(fn, reduce=(REDUCE, "stack"), microbatch_size=4)(params, batch)

    mesh = layouts.make_mesh(kind, data=2, model=2)
    params = layouts.place(PARAMS, mesh, {"w": P(None, "model"), "b": P(), "v": P("model")})
    with jax.set_mesh(mesh):
        result, products = jax.jit(run)(params, layouts.place(PADDED, mesh, P("data")))
    grads = oracle.per_example(PARAMS, PADDED, CLIP)["per_example_grad"]
    expected = sum(np.tensordot(grads[name], x, x.ndim) for name, x in PARAMS.items())
    assert_leaves_close((result, products), (by_loop(PADDED), expected))
    assert result["unit"]["w"].addressable_shards[0].data.shape == (24, 16)


def test_an_nnx_models_gradient_has_the_form_of_nnx_grad():
    def model_loss(model, x):
        return jnp.sum(model(x))

    @nnx.jit
    def run(model, x):
        whole = nnx.grad(model_loss)(model, x)

        def fn(grads):
            return optax.tree.vdot(grads, whole), grads, grads["layers"]

        mapped = optax_sam.nnx.per_example_map(model_loss, fn, reduce=("stack", "sum", "mean"))
        return mapped(model, x), whole

    linear = nnx.Linear(24, 16, use_bias=False, rngs=nnx.Rngs(0))
    model, x = nnx.Sequential(linear, nnx.Dropout(0.0)), BATCH["x"]
    (products, total, layers), whole = run(model, x)
    assert_leaves_close((products, total), (16 * x @ x.sum(0), whole))
    assert_leaves_close(layers[0]["kernel"][...], np.outer(x.mean(0), np.ones(16)))


@pytest.mark.parametrize(
    ("fn", "reduce", "message"),
    [
        ("norm", "stack", "fn must be a function"),
        (several, "max", "reduce must be one of .* got 'max'"),
        (several, None, "reduce must be one of .* got None"),
        (several, ("sum", "stack"), "not a tree prefix of what fn returns"),
        (lambda g: {"name": "w"}, "stack", r"fn\(grads\)\['name'\] must be an array"),
        (lambda g: jax.random.key(0), "sum", "random key, which has no sum"),
    ],
)
def test_bad_arguments_of_the_map_are_errors(fn, reduce, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(make(fn, reduce=reduce), PARAMS, BATCH)
