"""minsr and gauss_newton as Optax transformations: state, failures and errors."""

import inspect
import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers.device_layouts import make_mesh
from jax.sharding import PartitionSpec as P

import optax_sam

PARAMS = {"w": np.zeros(2, np.float32)}
# X is (±1, 0)/√2 and r is ±2/√2, so that d = ((2 + λμp₀)/(1 + λ), μp₁).
DATA = {
    "samples": np.array([[1, 3], [-1, 3]], np.float32),
    "local_energies": np.array([6, 4], np.float32),
    "weights": np.ones(2, np.float32),
}


def log_psi(params, sample):
    return jnp.sum(params["w"] * sample.astype(params["w"].dtype))


@jax.jit
def traced_step(state, damping=1.0, momentum=0.5, **data):
    tx = optax.chain(optax_sam.minsr(log_psi, damping, momentum=momentum), optax.sgd(1.0))
    return tx.update(None, state, PARAMS, **data, meant_for_another_link=1)


@pytest.fixture
def state():
    return optax.chain(optax_sam.minsr(log_psi, 1.0, momentum=0.5), optax.sgd(1.0)).init(PARAMS)


def step(state, **changes):
    return traced_step(state, **{**DATA, "damping": 1.0, "momentum": 0.5, **changes})


@pytest.mark.parametrize(
    "bad",
    [
        {"local_energies": np.array([np.nan, 1], np.float32)},
        {"local_energies": np.array([np.inf, 1], np.float32)},
        {"samples": np.array([[1, np.inf], [1, 0]], np.float32)},
        {"weights": np.array([2, -1], np.float32)},
        {"weights": np.array([-1, -1], np.float32)},
        {"weights": np.zeros(2, np.float32)},
        {"damping": 0.0},
        {"damping": -0.1},
        {"damping": np.inf},
        {"momentum": 1.0},
    ],
    ids=lambda bad: "-".join(f"{name}{np.ravel(x)}" for name, x in bad.items()),
)
def test_a_failure_is_flagged_and_the_next_step_is_unharmed(state, bad):
    _, state = step(state)
    updates, state = step(state, **bad)
    assert np.isnan(updates["w"]).all()
    assert tuple(optax_sam.get_solver_info(state)) == (True, False, 1)
    updates, state = step(state)
    np.testing.assert_allclose(updates["w"], [-1.25, 0], atol=1e-6)
    assert tuple(optax_sam.get_solver_info(state)) == (False, False, 1)


def test_equal_energies_give_a_zero_step(state):
    updates, state = step(state, local_energies=np.full(2, 7, np.float32))
    np.testing.assert_array_equal(updates["w"], [0, 0])
    assert not optax_sam.get_solver_info(state).failed


@pytest.mark.parametrize("scale", [3e38, 1e-30])
def test_the_scale_of_the_weights_does_not_matter(state, scale):
    updates, _ = step(state, weights=np.full(2, scale, np.float32))
    np.testing.assert_allclose(updates["w"], [-1, 0], atol=1e-6)


def test_a_saved_state_resumes(state):
    saved = json.loads(
        (pathlib.Path(__file__).parents[1] / "fixtures/minsr_state.json").read_text()
    )
    layout = {jax.tree_util.keystr(at): x.dtype.name for at, x in jax.tree.leaves_with_path(state)}
    assert layout == {name: entry["dtype"] for name, entry in saved.items()}
    leaves = [jnp.array(saved[name]["value"], dtype) for name, dtype in layout.items()]
    updates, state = step(jax.tree.unflatten(jax.tree.structure(state), leaves))
    np.testing.assert_allclose(updates["w"], [-2, -3], atol=1e-6)
    assert optax.tree.get(state, "solver_step") == 6
    assert optax_sam.get_solver_info(state).failures == 2


def test_no_field_is_named_like_an_argument_or_a_field_of_optax(state):
    taken = set(inspect.signature(optax_sam.minsr).parameters)
    for kind in vars(optax).values():
        taken.update(getattr(kind, "_fields", ()))
    assert {"count", "trace", "momentum"} <= taken
    assert not taken & set(state[0]._fields)


def test_without_momentum_no_step_is_kept():
    assert optax_sam.minsr(log_psi, 1.0).init(PARAMS).solver_previous is None


def test_half_precision_and_integer_leaves_in_strict_modes(strict):
    params = {"w": jnp.zeros(2, jnp.bfloat16), "size": jnp.array(2)}
    tx = optax_sam.minsr(log_psi, 1.0, momentum=0.5)
    updates, state = jax.jit(tx.update, donate_argnums=1)(None, tx.init(params), params, **DATA)
    assert jax.tree.map(jnp.result_type, updates) == jax.tree.map(jnp.result_type, params)
    assert (updates["w"].tolist(), updates["size"]) == ([1, 0], 0)
    assert state.solver_previous["w"].dtype == jnp.float32


def test_a_model_without_forward_mode(state):
    reverse_only = jax.custom_vjp(lambda w: w)
    reverse_only.defvjp(lambda w: (w, None), lambda _, g: (g,))
    tx = optax_sam.minsr(lambda p, s: reverse_only(p["w"]) @ s, 1.0, momentum=0.5)
    state = state[0]._replace(solver_previous={"w": jnp.array([4.0, 6.0])})
    updates, _ = jax.jit(tx.update)(None, state, PARAMS, **DATA)
    np.testing.assert_allclose(updates["w"], [2, 3], atol=1e-6)


def on_two_devices(tx, out_specs):
    def update(data):
        return tx.update(None, tx.init(PARAMS), PARAMS, batch=data)[0]["w"]

    mesh = make_mesh(x=2)
    return jax.jit(jax.shard_map(update, mesh=mesh, in_specs=P("x"), out_specs=out_specs))


def test_devices_may_hold_independent_problems():
    tx = optax_sam.gauss_newton(lambda p, y: p["w"] - y, 1.0, axis_name=())
    steps = on_two_devices(tx, P("x"))(DATA["samples"])
    np.testing.assert_allclose(steps, -DATA["samples"].ravel() / 2, rtol=1e-6)


def test_a_missing_axis_name_is_an_error():
    tx = optax_sam.gauss_newton(lambda p, y: p["w"] - y, 1.0)
    with pytest.raises(ValueError, match="Pass axis_name='x'"):
        on_two_devices(tx, P())(DATA["samples"])


@pytest.mark.parametrize("make", [optax_sam.minsr, optax_sam.gauss_newton])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"damping": 0.0}, ValueError, r"damping must lie in \(0, inf\), got 0.0"),
        ({"damping": -1e-3}, ValueError, "damping must lie in"),
        ({"damping": np.nan}, ValueError, "damping must lie in"),
        ({"damping": np.ones(2)}, TypeError, "damping must be a real number"),
        ({"momentum": 1.0}, ValueError, r"momentum must lie in \[0, 1\), got 1.0"),
        ({"microbatch_size": 0}, ValueError, "microbatch_size must lie in"),
        ({"factored": "no"}, TypeError, "factored must be a Python bool"),
    ],
)
def test_bad_options(make, options, error, message):
    with pytest.raises(error, match=message):
        make(log_psi, **{"damping": 1.0, **options})


def test_inject_hyperparams_is_told_what_must_be_static():
    inject = optax.inject_hyperparams(optax_sam.minsr, static_args="log_psi")
    with pytest.raises(TypeError, match="add 'microbatch_size' to static_args"):
        inject(log_psi, 1.0, microbatch_size=4).init(PARAMS)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"params": None}, TypeError, "params is missing"),
        ({"samples": None}, TypeError, "samples is missing"),
        ({"local_energies": None}, TypeError, "local_energies is missing"),
        ({"local_energies": np.ones((2, 1))}, ValueError, r"shape \(2,\).* float64\[2, 1\]"),
        ({"samples": (np.ones(2), np.ones(3))}, ValueError, r"samples\[1\] is .*\[3\]"),
        ({"samples": np.ones((0, 2))}, ValueError, "leading size of at least 1"),
        ({"weights": np.ones(3)}, ValueError, r"weights must be an array of shape \(2,\)"),
        ({"weights": np.array([1, -1])}, ValueError, "not negative, .* from -1 to 1"),
        ({"weights": np.zeros(2)}, ValueError, "are all zero"),
        ({"weights": np.ones(2, complex)}, TypeError, "weights must be real"),
        ({"params": {"w": np.ones(3)}}, ValueError, "state was made for other params"),
        ({"params": {"w": optax.MaskedNode()}}, ValueError, "hidden by optax.masked"),
    ],
)
def test_bad_arguments(changes, error, message):
    tx = optax_sam.minsr(log_psi, 1.0, momentum=0.5)
    with pytest.raises(error, match=message):
        tx.update(None, tx.init(PARAMS), **{"params": PARAMS, **DATA, **changes})


@pytest.mark.parametrize(
    ("make", "fn", "damping", "message"),
    [
        (optax_sam.minsr, lambda p, s: p["w"][:1], 1.0, r"one real or complex .* float32\[1\]"),
        (optax_sam.minsr, lambda p, s: tuple(p["w"]), 1.0, r"log_amplitude \+ 1j \* phase"),
        (optax_sam.minsr, log_psi, lambda step: 0.0, "damping must lie in"),
        (optax_sam.gauss_newton, lambda p, s: p["w"] > s, 1.0, "must return a floating array"),
    ],
)
def test_bad_functions(make, fn, damping, message):
    tx = make(fn, damping)
    with pytest.raises((TypeError, ValueError), match=message):
        tx.update(None, tx.init(PARAMS), PARAMS, batch=DATA["samples"], **DATA)


def test_an_nnx_model_is_told_to_split():
    with pytest.raises(TypeError, match=r"nnx\.split"):
        optax_sam.minsr(log_psi, 1.0).init(nnx.Dropout(0.5))
