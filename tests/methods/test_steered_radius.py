"""`rho="validation"` in training: when it ascends, what it costs, and that it resumes."""

import functools
import pathlib

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import device_layouts as layouts
from helpers.named_methods import METHODS, make

import optax_sam

FIXTURE = pathlib.Path(__file__).parents[1] / "fixtures" / "states" / "steered_rho.msgpack"
STEPS, FEATURES = 200, 24
START = jnp.zeros(FEATURES)
# Every method and option shares one step, so the quick tests take one of each kind.
QUICK = "sam", "momentum_sam"


def regression(count, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, FEATURES)).astype(np.float32)
    return x, x[:, 0] + rng.normal(size=count).astype(np.float32)


FEW, MANY, VALIDATION = regression(32, 0), regression(4000, 1), regression(2000, 2)


def loss_fn(w, batch):
    return jnp.mean((batch[0] @ w - batch[1]) ** 2)


def trainer(method, data=FEW, every=10, loss_fn=loss_fn):
    """The first carry, and a function that takes steps from any, with what each did."""
    tx = optax.chain(method, optax.sgd(0.02))

    def step(carry, i):
        w, state, latest = carry
        latest = jnp.where(i % every == 0, loss_fn(w, VALIDATION), latest)
        updates, state = tx.update(
            None, state, w, value_fn=loss_fn, batch=data, validation_loss=latest
        )
        shown = optax_sam.get_info(state).rho, optax_sam.get_steering(state)
        return (optax.apply_updates(w, updates), state, latest), shown

    first = START, tx.init(START), jnp.float32(jnp.nan)
    return first, jax.jit(functools.partial(jax.lax.scan, step))


def train(*args, **kwargs):
    first, run = trainer(*args, **kwargs)
    (w, state, _), (rho, steering) = run(first, jnp.arange(STEPS))
    return w, state, rho, steering


def plain_descent(data):
    x, y = (np.float64(array) for array in data)
    w = np.zeros(FEATURES)
    for _ in range(STEPS):
        w -= 0.02 * 2 * x.T @ (x @ w - y) / len(y)
    return w


@pytest.mark.parametrize("every", [1, 20])
def test_it_ascends_on_a_run_that_overfits(every):
    w, _, rho, (gap, target, _) = train(optax_sam.sam("validation"), every=every)
    assert not rho[:10].any()
    assert gap[-1] > 1
    assert target[-1] == 1.75
    assert np.abs(w - plain_descent(FEW)).max() > 0.01


def test_without_overfitting_it_is_the_base_at_one_gradient_a_step():
    passes = []

    @jax.custom_vjp
    def counted(w):
        return w

    def backward(_, cotangent):
        jax.debug.callback(lambda _: passes.append(1), cotangent)
        return (cotangent,)

    counted.defvjp(lambda w: (w, None), backward)
    method = optax_sam.sam("validation")
    w, _, rho, steering = train(method, MANY, loss_fn=lambda w, batch: loss_fn(counted(w), batch))
    np.testing.assert_allclose(w, plain_descent(MANY), atol=1e-5)
    jax.effects_barrier()
    assert len(passes) == STEPS
    assert not np.any([rho, steering.target, steering.change])


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in METHODS]
)
def test_every_method_is_steered_and_resumes_bit_for_bit(name):
    first, run = trainer(make(name, rho="validation"))
    halves = jnp.arange(STEPS).reshape(2, -1)
    middle, (rho, _) = run(first, halves[0])
    assert rho[-10:].max() > 0
    end, _ = run(middle, halves[1])
    chex.assert_tree_all_finite(end)
    w, state, _ = flax.serialization.from_bytes(first, flax.serialization.to_bytes(middle))
    chex.assert_trees_all_equal(run(jax.device_put((w, state, first[2])), halves[1])[0], end)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"ascent_stride": 4}, {"m": 8}, {"microbatch_size": 8}])
def test_every_option_is_steered(options):
    _, _, rho, steering = train(optax_sam.sam("validation", **options))
    assert not rho[:10].any()
    np.testing.assert_allclose(steering.change[-40:].mean(), steering.target[-40:].mean(), rtol=0.3)
    assert steering.target[-1] > 1


@pytest.mark.parametrize("strength", [0.0, 0.01])
def test_the_strength_scales_the_target(strength):
    _, _, rho, steering = train(optax_sam.sam(optax_sam.auto_rho(strength, validation=True)))
    assert steering.target[-1] == pytest.approx(1.75 * strength)
    assert rho.any() == (strength > 0)


def driven(loss_fn, validation_losses):
    """The radii and the states when the parameters stand still and the validation loss is given."""
    method = optax_sam.sam("validation")

    def step(state, latest):
        state = method.update(None, state, jnp.ones(2), value_fn=loss_fn, validation_loss=latest)[1]
        return state, (optax_sam.get_info(state).rho, state)

    return jax.lax.scan(step, method.init(jnp.ones(2)), jnp.float32(validation_losses))[1]


def test_the_radius_meets_the_target():
    """On this bowl the gradient changes by the radius over the distance to the bottom."""
    rho, states = driven(lambda w: jnp.sum((w - 0.7) ** 2), np.linspace(2, 30, 500))
    change = optax_sam.get_steering(states).change
    np.testing.assert_allclose([rho[-1] / (0.3 * 2**0.5), change[-1]], 1.75, rtol=1e-3)


def test_it_cannot_run_away_where_no_radius_changes_the_gradient():
    slight, sudden = np.linspace(2, 2.6, 500), np.linspace(3, 30, 500)
    rho, _ = driven(jnp.sum, np.concatenate([slight, sudden]))
    assert 0.9 < rho.max() <= 1.001


def test_it_does_not_chase_a_change_that_has_levelled_off():
    """The gradient can only vanish, which is a change of 1, and the target is higher."""
    rho, _ = driven(lambda w: jnp.sum(jnp.tanh(w)), np.linspace(2, 30, 500))
    assert rho.max() == pytest.approx(1.25, rel=1e-3)


def test_it_backs_off_from_where_the_loss_is_not_finite():
    def loss_fn(w):
        return w.sum() + jnp.sqrt(0.01 - jnp.sum((w - 1) ** 2)) * 1e-6

    rho, states = driven(loss_fn, np.linspace(2, 30, 500))
    chex.assert_tree_all_finite(states)
    assert rho.max() < 0.2
    assert np.mean(rho[-200:] < 0.1) > 0.5


@pytest.mark.filterwarnings("ignore:params.* is b?float16")
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "complex64"])
def test_dtypes_and_state_never_change(dtype, x64, strict):
    params, tx = jnp.ones(2, dtype), optax_sam.sam("validation")

    def update(state):
        extra = {"value_fn": lambda w: jnp.abs(w).sum(), "validation_loss": jnp.float16(1)}
        return tx.update(None, state, params, **extra)[1]

    state = jax.eval_shape(tx.init, params)
    assert jax.eval_shape(update, state) == state


def test_a_saved_state_still_opens():
    """The file is this run's carry after 100 steps. Never write it again."""
    first, run = trainer(optax_sam.sam("validation"))
    saved = flax.serialization.from_bytes(first, FIXTURE.read_bytes())
    chex.assert_trees_all_equal_shapes_and_dtypes(saved, first)
    (_, state, _), (rho, _) = run(saved, jnp.arange(100, 102))
    assert state[0].sam_step == 102
    np.testing.assert_allclose(rho[0], optax_sam.get_info(saved[1]).rho, rtol=0.1)
    assert rho[0] > 0


@pytest.mark.parametrize("rho", [0.0, 0.05, "auto", "validation"])
def test_one_train_step_serves_every_radius(rho):
    tx = optax_sam.sam(rho)

    def update(latest):
        extras = {"value_fn": loss_fn, "batch": FEW, "validation_loss": latest}
        return tx.update(None, tx.init(START), START, **extras)

    with_none, with_nan, with_number = jax.jit(lambda: [*map(update, (None, jnp.nan, 3.0))])()
    chex.assert_trees_all_equal(with_none, with_nan)
    is_same = jax.tree.all(jax.tree.map(np.array_equal, with_none, with_number))
    assert is_same == (rho != "validation")


@pytest.mark.parametrize(
    "layout",
    [pytest.param(x, marks=() if x == "shard_map" else pytest.mark.slow) for x in layouts.MAPPED],
)
def test_the_devices_validation_losses_are_averaged(layout):
    def run(w, batch, **options):
        tx, (*train, own) = optax_sam.sam("validation", **options), batch
        own = own[0] if options else jnp.nanmean(own)

        def step(carry, i):
            extras = {"value_fn": loss_fn, "batch": train, "validation_loss": own + i // 5 / 10}
            grads, state = tx.update(None, carry[1], carry[0], **extras)
            return (carry[0] - 0.02 * grads, state), None

        w, state = jax.lax.scan(step, (w, tx.init(w)), jnp.arange(40))[0]
        return w, optax_sam.get_info(state).rho, optax_sam.get_steering(state).gap

    batch = *FEW, np.repeat(np.float32([2, 3, np.nan, 7]), 8)
    on_devices = functools.partial(run, axis_name=layouts.MAPPED[layout])
    results = layouts.common(layouts.on_each_device(layout, on_devices, START, batch))
    assert results[1] > 0
    chex.assert_trees_all_close(results, jax.jit(run)(START, batch), rtol=2e-3, atol=1e-5)
