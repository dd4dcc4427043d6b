"""Optax's tools for states, accumulation, line searches and lookahead."""

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from helpers import long_tail
from helpers.compare import assert_close
from helpers.named_methods import METHODS, make
from jax.sharding import PartitionSpec as P

import optax_sam

PARAMS = {"w": jnp.array([0.6, 0.8]), "b": jnp.ones(3), "n": jnp.arange(4)}
MASK = {"w": True, "b": False, "n": False}
COPIES = {"friendly_sam": 1, "vasso": 1, "momentum_sam": 1, "look_sam": 1}


def loss_fn(params, example=1.0):
    return example * params["w"] @ params["w"] + 3 * params["b"] @ params["b"]


def placed_specs(tx):
    specs = {"w": P("x"), "b": P("y"), "n": P("z")}
    state = optax.tree.map_params(tx, lambda _, spec: spec, tx.init(PARAMS), specs)
    return [x[0] for x in jax.tree.leaves(state) if isinstance(x, P)]


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("options", [{}, {"mask": MASK, "rho": "auto"}], ids=["plain", "masked"])
def test_map_params_finds_each_copy_of_the_parameters(name, options):
    assert placed_specs(make(name, **options)) == ["y", "z", "x"] * COPIES.get(name, 0)


@pytest.mark.parametrize("solver", [optax_sam.minsr, optax_sam.gauss_newton])
def test_map_params_finds_a_solver_s_previous_step(solver):
    assert placed_specs(solver(loss_fn, 0.1)) == []
    assert placed_specs(solver(loss_fn, 0.1, momentum=0.9)) == ["y", "z", "x"]


@long_tail.parametrize(
    ("tx", "extras"),
    [
        (make("vasso", mask=MASK), {"value_fn": loss_fn}),
        (make("look_sam"), {"value_fn": loss_fn}),
        (optax_sam.gauss_newton(loss_fn, 0.1, momentum=0.9), {"batch": jnp.ones(2)}),
    ],
    quick=[0],
)
def test_a_state_saved_without_its_unused_leaves_goes_on(tx, extras, tmp_path):
    """Format 1 has None for the leaves that a method does not follow."""
    update = jax.jit(lambda state: tx.update(None, state, PARAMS, **extras))
    _, state = update(tx.init(PARAMS))

    def with_gaps(node):
        if not isinstance(node, dict):
            return node
        return {name: x if x.any() else None for name, x in node.items()}

    saved = jax.tree.map(with_gaps, state, is_leaf=lambda x: isinstance(x, dict))
    assert len(jax.tree.leaves(saved)) < len(jax.tree.leaves(state))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", saved)
        checkpointer.wait_until_finished()
        by_orbax = checkpointer.restore(tmp_path / "state", tx.init(PARAMS))
    by_flax = flax.serialization.from_bytes(tx.init(PARAMS), flax.serialization.to_bytes(saved))
    for restored in (by_orbax, by_flax):
        updates, after = update(restored)
        assert_close(updates, update(state)[0], 1e-6)
        assert jax.tree.structure(after) == jax.tree.structure(restored)


@pytest.mark.parametrize("name", ["sam", "gnp", "friendly_sam"])
def test_injected_numbers_with_complex_parameters(name):
    z, settings = jnp.array([3 + 4j]), {"rho": 0.5, **METHODS[name].neutral, "p": 2.0}
    tx = optax.inject_hyperparams(getattr(optax_sam, name))(**METHODS[name].settings | settings)
    update = jax.jit(lambda s: tx.update(None, s, z, value_fn=lambda z: jnp.sum(jnp.abs(z) ** 2)))
    np.testing.assert_allclose(update(tx.init(z))[0], 2.2 * z, rtol=1e-6)


def test_the_radius_keeps_pace_with_the_learning_rate_under_accumulation():
    rate = optax.linear_schedule(1.0, 0.0, 4)
    rho = optax_sam.rho_from_learning_rate(rate, rho_max=1, rho_min=0, lr_max=1, every_k=3)
    tx, w = optax.chain(optax_sam.sam(rho), optax.MultiSteps(optax.sgd(rate), 3)), jnp.ones(())

    def step(state, _):
        updates, state = tx.update(None, state, w, value_fn=lambda w: w)
        return state, (optax_sam.get_info(state).rho, -updates)

    radii, rates = jax.lax.scan(step, tx.init(w), length=12)[1]
    np.testing.assert_allclose(radii, np.repeat(rates[2::3], 3))
    np.testing.assert_allclose(rates[2::3], [1, 0.75, 0.5, 0.25])
