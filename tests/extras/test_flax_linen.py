"""Linen models, with this library's `TrainState` and with Flax's."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training import train_state
from helpers import device_layouts as layouts
from helpers import long_tail
from helpers import loop_oracle as oracle
from helpers.compare import assert_leaves_close
from helpers.loop_oracle import RHO

import optax_sam

RATE = 0.1
X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
KEY = jax.random.key(0)


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False, momentum=0.5)(nn.Dense(5)(x))
        return nn.Dense(2)(nn.Dropout(0.3, deterministic=False)(jnp.tanh(x)))


class OurState(optax_sam.linen.TrainState):
    stats: dict


class StockState(train_state.TrainState):
    stats: dict


@pytest.fixture(scope="module")
def variables():
    return jax.device_get(jax.jit(Network().init)(KEY, X))


def loss_fn(params, x, stats, key):
    variables = {"params": params, "batch_stats": stats}
    y, changed = Network().apply(variables, x, rngs={"dropout": key}, mutable="batch_stats")
    return jnp.mean((y - 1) ** 2), changed["batch_stats"]


plain_pass = jax.jit(jax.grad(loss_fn, has_aux=True))


def two_passes(params, x, stats, key):
    first, new_stats = jax.device_get(plain_pass(params, x, stats, key))
    moved = jax.tree.map(np.float32, oracle.move(params, first, RHO))
    return jax.device_get(plain_pass(moved, x, stats, key)[0]), new_stats


def our_step(state, key):
    grads, stats = plain_pass(state.params, X, state.stats, key)
    extras = {"stats": state.stats, "key": key, "value": 1.0}
    return state.apply_gradients(
        grads=grads, value_fn=loss_fn, batch=X, extra_args=extras, stats=stats
    )


def stock_step(state, key):
    grads, stats = optax_sam.sam_grad(loss_fn, RHO, has_aux=True)(state.params, X, state.stats, key)
    return state.apply_gradients(grads=grads, stats=stats)


@long_tail.parametrize("ours", [True, False], quick=[1])
def test_one_mask_and_one_update_of_statistics_and_counts_a_step(variables, ours):
    params, stats = variables["params"], variables["batch_stats"]
    base = optax.sgd(optax.constant_schedule(RATE))
    tx = optax.chain(optax_sam.sam(RHO), base) if ours else base
    state = (OurState if ours else StockState).create(
        apply_fn=None, params=params, tx=tx, stats=stats
    )
    step = jax.jit(our_step if ours else stock_step)
    for key in jax.random.split(KEY, 3):
        state = step(state, key)
        grads, stats = two_passes(params, X, stats, key)
        params = jax.tree.map(lambda w, g: w - RATE * g, params, grads)
    assert_leaves_close((state.params, state.stats), (params, stats))
    assert state.step == optax.tree.get(state.opt_state, "count") == 3


@pytest.mark.slow
def test_batchnorm_sees_each_group_and_its_statistics_are_averaged(variables):
    options = {"m": 4, "axis_name": "data"}
    params, stats = variables["params"], variables["batch_stats"]
    x = np.concatenate([X, X**2])
    pieces = [
        two_passes(params, x[4 * i : 4 * i + 4], stats, jax.random.fold_in(KEY, i))
        for i in range(4)
    ]

    def fn(params, x):
        return optax_sam.sam_grad(loss_fn, RHO, has_aux=True, **options)(params, x, stats, KEY)

    actual = layouts.shard_map(fn)(params, x)
    assert_leaves_close(actual, oracle.average(pieces, np.ones(4)), 1e-4)


@pytest.mark.slow
def test_our_state_takes_groups_and_no_gradient():
    params, batch = oracle.make_problem(10)
    tx = optax.chain(optax_sam.sam(RHO, m=5), optax.sgd(1.0))
    state = optax_sam.linen.TrainState.create(apply_fn=None, params=params, tx=tx)
    step = jax.jit(lambda s: s.apply_gradients(grads=None, value_fn=oracle.loss_fn, batch=batch))
    expected = jax.tree.map(np.subtract, params, oracle.sam(params, batch, 5)[1])
    assert_leaves_close(step(state).params, expected)


def square(params):
    return params["a"] ** 2


def scalar_state(tx, params):
    return optax_sam.linen.TrainState.create(apply_fn=None, params=params, tx=tx)


@pytest.mark.slow
def test_without_a_batch_and_without_sam():
    params = {"a": jnp.array(1.0)}
    for tx, expected in [(optax_sam.sam(0.05), 3.1), (optax.identity(), 3.0)]:
        state = scalar_state(tx, params).apply_gradients(grads={"a": 2.0}, value_fn=square)
        assert_leaves_close(state.params["a"], expected)


def test_a_misspelt_field_is_an_error():
    state = scalar_state(optax.identity(), {"a": jnp.array(1.0)})
    with pytest.raises(TypeError, match="batch_stast"):
        state.apply_gradients(grads=state.params, value_fn=square, batch_stast={})


def test_float8_scales_are_overwritten_and_not_perturbed():
    def scaled(params):
        return square(params["params"]) * params["_overwrite_with_gradient"]

    params = {"params": {"a": jnp.array(1.0)}, "_overwrite_with_gradient": jnp.array(2.0)}
    state = scalar_state(optax_sam.sam(0.05), params)
    after = state.apply_gradients(grads=jax.grad(scaled)(params), value_fn=scaled)
    assert_leaves_close(after.params, {"params": {"a": 5.2}, "_overwrite_with_gradient": 1.0})
    with pytest.raises(ValueError, match="grads is None"):
        state.apply_gradients(grads=None, value_fn=scaled)


@pytest.mark.slow
def test_the_validation_loss_reaches_the_radius():
    tx = optax.chain(optax_sam.sam("validation"), optax.sgd(0.0))
    state = optax_sam.linen.TrainState.create(apply_fn=None, params={"w": jnp.ones(())}, tx=tx)

    @jax.jit
    def step(state, latest):
        own = {"value_fn": lambda params: params["w"] ** 2, "validation_loss": latest}
        return state.apply_gradients(grads=None, **own)

    gaps = [optax_sam.get_steering(step(step(state, jnp.nan), x))[0] for x in (1.0, 3.0)]
    np.testing.assert_allclose(gaps, [0, 1], atol=1e-6)
