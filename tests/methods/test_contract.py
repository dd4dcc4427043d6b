"""What every method promises. A new method joins `METHODS` and inherits these checks."""

import functools
import inspect
import pathlib

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from helpers import long_tail
from helpers.compare import assert_close, flat
from helpers.device_layouts import make_mesh
from helpers.named_methods import METHODS, make
from helpers.problems import (
    classifier_loss,
    numpy_sam_grad,
    reference_batches,
    reference_params,
    training_step,
)
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optax_sam
from optax_sam._methods import named

FIXTURES = pathlib.Path(__file__).parents[1] / "fixtures" / "states"


every_method = pytest.mark.parametrize("name", METHODS)
# These tests share each method's compiled step. The quick methods have one of each kind of state.
every_trainer = long_tail.parametrize(
    "name", METHODS, quick=["sam", "gsam", "vasso", "momentum_sam", "look_sam"]
)


@functools.cache
def trainer(name):
    tx = optax.chain(make(name), optax.sgd(0.1))
    return tx, jax.jit(training_step(tx))


def train(step, carried, batches):
    for batch in batches:
        carried = step(*carried, batch)
    return carried


def trained(name, steps):
    tx, step = trainer(name)
    params = reference_params()
    return train(step, (params, tx.init(params)), reference_batches()[:steps])


def test_every_method_is_listed():
    functions = inspect.getmembers(named, inspect.isfunction)
    assert {name for name, fn in functions if fn.__module__ == named.__name__} == {*METHODS} - {
        "sam"
    }


@every_method
@pytest.mark.filterwarnings("ignore:params.* is b?float16")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64", "complex64"])
def test_dtypes_and_state_never_change(name, dtype, x64, strict):
    params = {"w": jnp.ones((2, 2), dtype), "b": jnp.ones(2, dtype), "n": jnp.arange(2)}
    tx = make(name)

    def update(state):
        return tx.update(None, state, params, value_fn=lambda p: jnp.abs(p["w"] @ p["b"]).sum())

    state = jax.eval_shape(tx.init, params)
    assert jax.eval_shape(update, state) == (jax.eval_shape(lambda: params), state)


@pytest.mark.slow
@every_trainer
def test_one_trace_and_distinct_field_names(name):
    _, state = trained(name, 4)
    assert trainer(name)[1]._cache_size() == 1
    taken = [
        "count",
        "info",
        "trace",
        "mu",
        "nu",
        *inspect.signature(getattr(optax_sam, name)).parameters,
    ]
    assert [field for field in taken if optax.tree.get_all_with_path(state, field)] == []


@long_tail.parametrize("name", METHODS, quick=["look_sam"])
def test_zero_and_parallel_gradients(name):
    tx = make(name)
    update = jax.jit(lambda state, w: tx.update(w, state, w, value_fn=lambda w: w @ w / 2))
    for w in (jnp.zeros(3), jnp.full(3, 0.7)):
        state = tx.init(w)
        for _ in range(3):
            grads, state = update(state, w)
            assert np.isfinite(flat(state)).all()
            np.testing.assert_allclose(grads, np.full(3, grads[0]), rtol=1e-6, equal_nan=False)
            assert (grads[0] > 0) if w.any() else (grads[0] == 0)


@every_trainer
@pytest.mark.parametrize("steps_before", [0, 1, 3])
def test_nan_reaches_the_output_and_spares_the_state(name, steps_before):
    params, state = trained(name, steps_before)
    batch = reference_batches()[4]
    moved, after = trainer(name)[1](params, state, {**batch, "x": batch["x"].at[0, 0].set(jnp.nan)})
    assert np.isnan(flat(moved)).any()
    assert np.isfinite(flat(after)).all()
    chex.assert_trees_all_equal(after[0].sam_memory, state[0].sam_memory)


@long_tail.parametrize("name", METHODS, quick=["gsam"])
def test_injected_neutral_settings_are_sam_or_no_sam(name):
    entry, params, batches = METHODS[name], reference_params(), reference_batches()
    factory = optax.inject_hyperparams(getattr(optax_sam, name), static_args=entry.static)
    settings = {"rho": 0.3, **entry.settings, **entry.neutral}
    tx = factory(**settings)
    update, state = jax.jit(functools.partial(tx.update, value_fn=classifier_loss)), tx.init(params)
    for batch in batches[:2]:
        grads, state = update(None, state, params, batch=batch)
        assert_close(grads, numpy_sam_grad(params, batch, settings["rho"]), 1e-5)


@long_tail.parametrize("name", METHODS, quick=["sam"])
def test_a_masked_leaf_is_a_constant_that_still_gets_its_gradient(name):
    def value_fn(params, batch):
        return classifier_loss(params, batch) + params["extra"] @ params["extra"] * 5e-7

    # The leaf's gradient is too small to matter to a combination, and shows any perturbation.
    params = {**reference_params(), "extra": jnp.ones(1)}
    tx = make(name, mask={leaf: leaf == "w1" for leaf in params})
    seen = []

    def watched(point, batch):
        jax.debug.callback(
            lambda p: seen.append({k for k in p if np.any(p[k] != params[k])}), point
        )
        return value_fn(point, batch)

    update, state = jax.jit(functools.partial(tx.update, value_fn=watched)), tx.init(params)
    for batch in reference_batches()[:2]:
        grads, state = update(None, state, params, batch=batch)
    jax.effects_barrier()
    assert set().union(*seen) == {"w1"}
    assert all(np.any(g != 0) for g in grads.values())


@long_tail.parametrize("name", METHODS, quick=["look_sam"])
def test_devices_and_microbatches_equal_one_device(name):
    mesh = make_mesh(data=2)
    tx = optax.chain(make(name, axis_name="data", microbatch_size=2), optax.sgd(0.1))
    specs = {"in_specs": (P(), P(), P("data")), "out_specs": P()}
    step = jax.shard_map(training_step(tx, axis_name="data"), mesh=mesh, **specs)
    start = jax.device_put(
        (reference_params(), tx.init(reference_params())), NamedSharding(mesh, P())
    )
    params, state = train(jax.jit(step), start, reference_batches()[:4])
    expected, expected_state = trained(name, 4)
    assert_close((params, state[0].sam_memory), (expected, expected_state[0].sam_memory), 2e-6)
    assert all(x.sharding.is_fully_replicated for x in jax.tree.leaves(state))


@every_trainer
def test_resuming_is_bit_for_bit(name):
    saved = flax.serialization.to_bytes(trained(name, 2))  # Midway through a period of 3.
    restored = flax.serialization.from_bytes(trained(name, 0), saved)
    resumed = train(trainer(name)[1], jax.tree.map(jnp.asarray, restored), reference_batches()[2:])
    chex.assert_trees_all_equal(resumed, trained(name, 6))


@long_tail.parametrize("name", ["sam", "look_sam", "friendly_sam"], quick=["sam"])
def test_resuming_from_orbax_is_bit_for_bit(name, tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", trained(name, 2))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", trained(name, 0))
    step = jax.jit(training_step(trainer(name)[0]))
    chex.assert_trees_all_equal(train(step, restored, reference_batches()[2:]), trained(name, 6))


@every_trainer
def test_state_saved_by_a_release_still_opens(name):
    """Each file is `flax.serialization.to_bytes(trained(name, 2))`. Never write one again."""
    saved = (FIXTURES / f"{name}.msgpack").read_bytes()
    restored = jax.tree.map(jnp.asarray, flax.serialization.from_bytes(trained(name, 0), saved))
    chex.assert_trees_all_equal_shapes_and_dtypes(restored, trained(name, 2))
    assert_close(restored[0], trained(name, 2)[0], 1e-5)
    resumed = train(trainer(name)[1], restored, reference_batches()[2:])
    assert_close(resumed, trained(name, 6), 1e-5)


@long_tail.parametrize(
    "name", ["asam", "fisher_sam", "usam", "gsam", "gnp", "wsam"], quick=["gsam"]
)
def test_stateless_methods_run_as_a_function(name):
    params, batch = reference_params(), reference_batches()[0]
    grads = jax.jit(optax_sam.sam_grad(classifier_loss, method=make(name)))(params, batch)
    assert_close(optax.tree.add_scale(params, -0.1, grads), trained(name, 1)[0], 1e-6)
