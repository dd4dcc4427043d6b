"""Every method with an automatic radius, in a chain and through `stateful_value_and_grad`."""

import functools
import pathlib

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers.compare import assert_close
from helpers.named_methods import METHODS, make
from helpers.problems import classifier_loss, reference_batches, reference_params

import optax_sam

FIXTURE = pathlib.Path(__file__).parents[1] / "fixtures" / "states" / "auto_rho.msgpack"


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "look_sam" else pytest.mark.slow) for n in METHODS]
)
def test_it_is_the_fixed_method_at_the_radius_shown_and_resumes_bit_for_bit(name):
    params, batch, method = reference_params(), reference_batches()[0], make(name, rho="auto")

    def with_aux(params, batch):
        return classifier_loss(params, batch), batch["y"]

    @jax.jit
    def step(state):
        fn = optax_sam.stateful_value_and_grad(with_aux, method, has_aux=True)
        (_, aux), grads, new = fn(state, params, batch)
        fixed = make(name, rho=optax_sam.get_info(new).rho)
        old = type(fixed.init(params))(*state[:4])
        return new, aux, grads, fixed.update(None, old, params, value_fn=with_aux, batch=batch)[0]

    def run(state, steps):
        return functools.reduce(lambda state, _: step(state)[0], range(steps), state)

    first, state = run(method.init(params), 4), run(method.init(params), 33)
    assert optax_sam.get_info(run(state, 1)).rho > 2 * optax_sam.get_info(first).rho > 0
    _, aux, grads, expected = step(state)
    np.testing.assert_array_equal(aux, batch["y"])
    assert_close(grads, expected, 1e-5)
    restored = flax.serialization.from_bytes(state, flax.serialization.to_bytes(first))
    chex.assert_trees_all_equal(run(jax.tree.map(jnp.asarray, restored), 29), state)


@pytest.mark.parametrize("name", ["sam", "asam", "momentum_sam"])
@pytest.mark.filterwarnings("ignore:params.* is b?float16")
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "complex64"])
def test_dtypes_and_state_never_change(name, dtype, x64, strict):
    params, tx = {"w": jnp.ones(2, dtype), "n": jnp.arange(2)}, make(name, rho="auto")

    def update(state):
        return tx.update(None, state, params, value_fn=lambda p: jnp.abs(p["w"]).sum())

    state = jax.eval_shape(tx.init, params)
    assert jax.eval_shape(update, state) == (jax.eval_shape(lambda: params), state)


def test_a_saved_state_still_opens():
    """The file is this optimizer's state after three steps. Never write it again."""
    tx, params = optax.chain(make("vasso", rho=optax_sam.auto_rho(0.5))), reference_params()
    state = flax.serialization.from_bytes(tx.init(params), FIXTURE.read_bytes())
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(params))
    update = jax.jit(functools.partial(tx.update, value_fn=classifier_loss))
    _, after = update(None, state, params, batch=reference_batches()[0])
    assert after[0].sam_step == 4
    np.testing.assert_allclose(optax_sam.get_info(after).rho, 0.0018409147, rtol=1e-6)
