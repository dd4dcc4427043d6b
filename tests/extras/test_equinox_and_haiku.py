"""Models that pass their state by hand, with counters and flags in it."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import device_layouts, long_tail
from helpers.compare import assert_leaves_close

import optax_sam

X = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")


def haiku_problem():
    @hk.transform_with_state
    def network(x):
        return hk.BatchNorm(True, True, 0.9)(hk.Linear(5)(x), is_training=True)

    def loss_fn(params, x, state):
        y, state = jax.jit(network.apply)(params, state, None, x)
        return jnp.mean(jnp.sin(y)), state

    return loss_fn, *jax.jit(network.init)(jax.random.key(0), X)


def equinox_problem(mode):
    def loss_fn(model, x, state):
        kernel, norm = model  # Without weights before it, a statistic is the whole batch's.
        y, state = jax.vmap(norm, (0, None), (0, None), axis_name="batch")(x @ kernel, state)
        return jnp.mean(jnp.sin(y)), state

    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", mode=mode)
    return loss_fn, (jnp.tri(3), norm), state


def whole_numbers(state):
    return [(x.dtype, x.item()) for x in jax.tree.leaves(state) if x.dtype != np.float32]


@long_tail.parametrize(
    ("problem", "options"),
    [
        (haiku_problem, {"m": 4, "microbatch_size": 2}),
        (haiku_problem, {"microbatch_size": 2, "aux_reduce": "mean"}),
        (lambda: equinox_problem("batch"), {"m": 2}),
        (lambda: equinox_problem("ema"), {"microbatch_size": 2}),
    ],
    quick=[2],
    ids=["haiku", "haiku_mean", "equinox_counter", "equinox_flag"],
)
def test_counters_advance_once_and_statistics_are_averaged(problem, options):
    loss_fn, params, state = problem()

    @eqx.filter_jit
    def results(params, state):
        grad_fn = optax_sam.sam_grad(loss_fn, has_aux=True, **options)
        pieces = jax.vmap(lambda x, state: loss_fn(params, x, state)[1], (0, None))
        return grad_fn(params, X, state)[1], pieces(X.reshape(4, 2, 3), state)

    new, pieces = results(params, state)
    expected = jax.tree.map(lambda x: np.mean(x, axis=0).astype(x.dtype), jax.device_get(pieces))
    assert whole_numbers(new) == whole_numbers(expected) != whole_numbers(state)
    assert_leaves_close(*jax.tree.map(np.float32, (new, expected)))


@pytest.mark.parametrize("layout", ["pmap", "shard_map"])
def test_counters_and_flags_on_devices(layout):
    def loss_fn(w, state, x):
        new = {"count": state["count"] + 1, "started": state["count"] > 0, "mean": x.mean(0)}
        return jnp.mean((x - state["mean"]) @ w), new

    def step(shared, x):
        return optax_sam.sam_grad(loss_fn, has_aux=True, axis_name="data")(*shared, x)[1]

    state = {"count": jnp.int32(10), "mean": jnp.zeros(3)}
    new = device_layouts.on_each_device(layout, step, (jnp.ones(3), state), X)
    assert whole_numbers(jax.tree.map(lambda x: x[3], new)) == [(np.int32, 11), (bool, True)]


def counted(update, **options):
    def loss_fn(w, x, count, key):
        return jnp.mean(x @ w), update(count, x, key)

    grad_fn = optax_sam.sam_grad(loss_fn, has_aux=True, microbatch_size=2, **options)
    return jax.jit(grad_fn)(jnp.ones(3), X, jnp.int32(10), jax.random.key(0))[1]


def test_a_sum_counts_parts_and_examples():
    assert counted(lambda count, x, _: (jnp.int32(1), len(x)), aux_reduce="sum") == (4, 8)


@pytest.mark.parametrize(
    "update",
    [
        lambda count, x, key: count + jnp.sum(x[:, 0] > 0),
        lambda count, x, key: count + len(x),
        lambda count, x, key: jax.jit(jnp.add)(count, len(x)),
        lambda count, x, key: count + jnp.ones(len(x), int).sum(),
        lambda count, x, key: len(x),
    ],
)
def test_an_integer_that_follows_the_batch_is_the_whole_batch_s(update):
    assert counted(update) == update(10, X, None)


def test_a_python_float_in_a_model_is_a_setting():
    class Scaled(eqx.Module):
        weight: jax.Array
        temperature: float = 0.1

    def loss_fn(models, x):
        return jnp.mean(x @ models[0].weight) / models[0].temperature

    norms = eqx.filter_jit(optax_sam.per_example_grad_norms(loss_fn))([Scaled(jnp.ones(3))], X)
    assert_leaves_close(norms, 10 * np.linalg.norm(X, axis=1))


@pytest.mark.slow
def test_filtered_parameters():
    model = eqx.nn.MLP(3, 1, 4, 1, jnp.tanh, key=jax.random.key(0))
    params, static = eqx.partition(model, eqx.is_array)
    tx = optax.chain(optax_sam.sam(0.5), optax.add_decayed_weights(0.1))

    def loss_fn(model, x):
        return jnp.mean(jax.vmap(model)(x) ** 2)

    @eqx.filter_jit
    def update(params, value_fn):
        state = tx.init(eqx.filter(params, eqx.is_array))
        return tx.update(None, state, params, value_fn=value_fn, batch=X)[0]

    with pytest.raises(TypeError, match=r"Pass the whole model.*eqx.combine"):
        update(params, loss_fn)
    combined = update(params, lambda params, x: loss_fn(eqx.combine(params, static), x))
    assert_leaves_close(update(model, loss_fn), combined)
