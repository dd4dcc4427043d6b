"""`per_example_cross_gram`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import device_layouts as layouts
from helpers import loop_oracle as oracle
from helpers.compare import assert_leaves_close
from helpers.loop_oracle import CLIP, loss_fn, weights_of
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from speed import operations

import optax_sam
from optax_sam._base import hardware
from optax_sam._batching import pairs

PARAMS, BATCH = oracle.make_problem(12, (24, 32, 16))
BATCH = oracle.reweigh(BATCH, [1, 0, 2] * 4, nan_rows=[1, 10])
GRAM = oracle.per_example(PARAMS, BATCH, CLIP)["per_example_gram"]


def part(rows):
    return jax.tree.map(lambda x: x[rows], BATCH)


def make(fn=loss_fn, **options):
    return optax_sam.per_example_cross_gram(fn, **{"example_weights": weights_of} | options)


@pytest.mark.parametrize(
    ("rows", "columns", "options"),
    [
        (slice(7), slice(7, 12), {"microbatch_size": 3}),
        (slice(3), slice(3, 12), {"microbatch_size": 2, "factored": False}),
        (slice(0), slice(2), {}),
        (slice(2), slice(0), {}),
    ],
    ids=["tall", "wide", "no rows", "no columns"],
)
def test_equals_a_loop_with_padding_and_aux(rows, columns, options, strict):
    fn = make(lambda p, batch: (loss_fn(p, batch), batch["x"][0]), has_aux=True, **options)
    batch = part(rows)
    expected = GRAM[rows, columns], np.nan_to_num(batch["x"]) * (batch["weight"] > 0)[:, None]
    assert_leaves_close(jax.jit(fn)(PARAMS, batch, part(columns)), expected)


@pytest.mark.parametrize(
    ("factored", "in_flight", "stored"),
    [(False, 1, 5), pytest.param(False, 2, 12, marks=pytest.mark.slow), (True, 2, 5)],
)
@pytest.mark.slow
def test_a_stored_block_is_filled_a_few_examples_at_a_time(
    factored, in_flight, stored, monkeypatch
):
    monkeypatch.setattr(pairs, "block_size", lambda *_: in_flight)
    monkeypatch.setattr(pairs.Vectors, "cost_in_pairs", 100)
    options = {"example_weights": weights_of, "microbatch_size": stored, "factored": factored}
    options |= {"has_aux": True}

    def with_aux(params, batch):
        return loss_fn(params, batch), batch["x"][0]

    gram = jax.jit(optax_sam.per_example_gram(with_aux, **options))(PARAMS, part(slice(11)))
    cross = jax.jit(make(with_aux, **options))(PARAMS, part(slice(11)), BATCH)
    aux = (np.nan_to_num(BATCH["x"]) * (BATCH["weight"] > 0)[:, None])[:11]
    assert_leaves_close((gram, cross), ((GRAM[:11, :11], aux), (GRAM[:11], aux)))
    np.testing.assert_array_equal(gram[0], gram[0].T)


@pytest.mark.parametrize(("gib", "gradients"), [(2, 9), (8, 3), (64, 2)])
def test_more_memory_saves_gradients(gib, gradients):
    """A gradient takes 256 MiB, so 2, 8 or all 16 are stored."""
    loss = lambda w, x: jnp.sum(x @ jnp.tanh(w))  # noqa: E731
    w, x = (jax.ShapeDtypeStruct(s, np.float32) for s in [(8192, 8192), (16, 1024, 8192)])
    with hardware.accelerator(gib * hardware.GIB):
        work = operations.count(optax_sam.per_example_cross_gram(loss), w, x, x)
    assert work / operations.count(jax.grad(loss), w, x) == pytest.approx(gradients, rel=0.02)


def test_sequences_of_which_only_the_short_are_factored():
    def of_tokens(params, x):
        return jnp.sum(jnp.sin(x @ params))

    rng = np.random.default_rng(0)
    w, short, long = (np.float32(rng.normal(size=s)) for s in [(8, 8), (3, 1, 8), (2, 9, 8)])
    first, second = (np.einsum("nkp,nkq->npq", x, np.cos(x @ np.float64(w))) for x in (short, long))
    actual = jax.jit(make(of_tokens, example_weights=None))(w, short, long)
    assert_leaves_close(actual, np.einsum("npq,mpq->nm", first, second))


@pytest.mark.slow
def test_the_other_batch_follows_the_batch_and_gets_keys_alike():
    def noisy(z, scale, x, y, key):
        return (scale * (x * y * z) * jax.random.normal(key)).real.sum()

    x, y, key = np.complex64([1, 2j, 3 + 1j]), np.float32([2, 1, -1]), jax.random.key(0)
    fn = optax_sam.per_example_cross_gram(noisy, batch_argnums=(2, 3))

    @jax.jit
    def both_ways():
        by_name = fn(1j, 2.0, x=x, y=y, other_batch=(x[1:], y[1:]), key=key)
        noise = jax.vmap(lambda i: jax.random.normal(jax.random.fold_in(key, i)))(jnp.arange(3))
        return (fn(1j, 2.0, x, y, x[1:], y[1:], key), by_name), noise

    actual, noise = both_ways()
    expected = np.outer(2 * x * y * noise, np.conj(2 * x[1:] * y[1:] * noise[:2])).real
    assert_leaves_close(actual, (expected, expected))


@pytest.mark.slow
def test_both_batches_are_split_over_mapped_devices():
    fn = make(axis_name=layouts.MAPPED["two_axes"], microbatch_size=2)
    batches = part(slice(12)), part(slice(4, 8))
    results = layouts.on_each_device("two_axes", lambda p, b: fn(p, *b), PARAMS, batches)
    assert_leaves_close(layouts.joined(results), GRAM[:, 4:8])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.slow
def test_each_device_takes_its_part_of_the_larger_batch_under_jit(kind):
    mesh = layouts.make_mesh(kind)
    args = (
        layouts.place(PARAMS, mesh, P()),
        layouts.place(BATCH, mesh, P("data")),
        layouts.place(part(slice(2, 3)), mesh, P()),
    )
    with jax.set_mesh(mesh):
        compiled = jax.jit(make(microbatch_size=8)).lower(*args).compile()
    assert_leaves_close(compiled(*args), GRAM[:, 2:3])
    assert max(layouts.result_sizes(compiled, "tanh")) == 2 * 32


@pytest.mark.parametrize(("sizes", "mib"), [((2**16, 8), 64), ((2**12, 2**12), 600)])
@pytest.mark.slow
def test_memory_is_bounded_even_if_no_gradient_is_factored(sizes, mib):
    fn = optax_sam.per_example_cross_gram(lambda w, x: jnp.sum(x @ jnp.tanh(w)))
    shapes = [(512, 512), (sizes[0], 512), (sizes[1], 512)]  # A gradient takes 1 MiB.
    compiled = jax.jit(fn).lower(*(jax.ShapeDtypeStruct(s, np.float32) for s in shapes)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < mib * 2**20


@pytest.mark.slow
def test_an_nnx_models_random_streams_advance_once():
    model = nnx.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), nnx.Linear(4, 1, rngs=nnx.Rngs(0)))
    twin, x = nnx.clone(model), np.float32(np.arange(12).reshape(3, 4))

    def model_loss(model, x):
        return model(x).sum()

    cross = nnx.jit(optax_sam.nnx.per_example_cross_gram(model_loss))(model, x, x[:2])
    assert_leaves_close(cross, nnx.jit(optax_sam.nnx.per_example_gram(model_loss))(twin, x)[:, :2])
    assert model.layers[0].rngs.count[...] == 1


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ((), "other_batch is missing"),
        ((jax.random.key(0),), "other_batch must hold examples"),
        (({**BATCH, "x": BATCH["x"][:2]},), r"other_batch\['x'\] is an array of float32\[2, 24\]"),
    ],
)
def test_a_bad_other_batch_is_an_error(others, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()(PARAMS, BATCH, *others)
