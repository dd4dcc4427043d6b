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
# Every method and option shares one step, so the quick tests take the one that differs most.
QUICK = ("momentum_sam",)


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


@functools.cache
def plain_trainer():
    return trainer(optax_sam.sam("validation"))


def test_it_ascends_on_a_run_that_overfits_and_does_a_linear_model_no_harm():
    first, run = plain_trainer()
    middle, (early, _) = run(first, jnp.arange(100))
    (w, _, _), (late, (gap, target, change)) = run(middle, jnp.arange(100, STEPS))
    assert not early[:10].any()
    assert late.all()
    assert gap[-1] > 1
    assert change[-1] < target[-1]
    assert loss_fn(w, VALIDATION) < 1.005 * loss_fn(plain_descent(FEW), VALIDATION)


@pytest.mark.slow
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


def driven(method, loss_fn, w, steps=200):
    """Each step's radius and state. The parameters stand still, but the losses show overfitting."""

    def step(state, time):
        def value_fn(w, batch):
            return loss_fn(w, batch) + 1000 - 180 * time

        extras = {"value_fn": value_fn, "batch": FEW, "validation_loss": 2 - time / 1000}
        state = method.update(None, state, w, **extras)[1]
        return state, (optax_sam.get_info(state).rho, state)

    return jax.lax.scan(step, method.init(w), jnp.linspace(0, 1, steps))[1]


def far_from_zero(w, batch):
    """Its parameters are long, so that no limit holds the radius back."""
    return loss_fn(w - 10, batch)


def degrees_turned(rho, groups):
    """Between the groups' gradients, set end to end, before and after each one's own ascent."""
    before, after = [], []
    for rows in groups:
        x, y = (np.float64(array[rows]) for array in FEW)
        before.append(first := -x.T @ y)
        after.append(x.T @ (x @ (rho * first / np.linalg.norm(first)) - y))
    a, b = np.concatenate(before), np.concatenate(after)
    return np.degrees(np.arccos(a @ b / np.linalg.norm(a) / np.linalg.norm(b)))


@pytest.mark.parametrize(
    ("strength", "options", "groups", "expected"),
    [
        (0.5, {}, [slice(None)], 13),
        (0.25, {"ascent_stride": 2}, [slice(None, None, 2)], 1.25 * 6.5),
        pytest.param(0.25, {"m": 16}, [slice(16), slice(16, 32)], 6.5, marks=pytest.mark.slow),
        pytest.param(0.5, {"microbatch_size": 8}, [slice(None)], 13, marks=pytest.mark.slow),
    ],
)
def test_the_ascent_turns_the_gradient_through_the_target(strength, options, groups, expected):
    method = optax_sam.sam(optax_sam.auto_rho(strength, validation=True), **options)
    rho, states = driven(method, far_from_zero, START + 10)
    assert degrees_turned(float(rho[-1]), groups) == pytest.approx(expected, rel=0.01)
    _, target, change = optax_sam.get_steering(states)
    np.testing.assert_allclose(np.degrees([target[-1], change[-1]]), 26 * strength, rtol=0.01)


@jax.jit
def on_a_slope(strength, size):
    method = optax_sam.sam(optax_sam.auto_rho(strength, validation=True))
    rho, states = driven(method, lambda w, _: w.sum() / size, size * jnp.array([0.6, 0.8]))
    return rho, optax_sam.get_steering(states).target


@pytest.mark.parametrize("size", [1e-4, 1.0, 1e4])
def test_where_no_radius_turns_the_gradient_the_ascent_is_short_at_any_scale(size):
    rho, _ = on_a_slope(1.0, size)
    assert rho[-1] / size == pytest.approx(0.15 * 26 / 40 * np.exp(-4.8), rel=0.01)


@pytest.mark.parametrize(("strength", "expected"), [(0.0, 0), (2.0, 52), (9.0, 60)])
def test_the_strength_scales_the_target_up_to_a_limit(strength, expected):
    rho, target = on_a_slope(strength, 1.0)
    assert np.degrees(target[-1]) == pytest.approx(expected)
    assert rho.any() == (strength > 0)


@pytest.mark.slow
def test_it_backs_off_from_where_the_loss_is_not_finite():
    def loss_fn(w, _):
        return w.sum() + jnp.sqrt(0.01 - jnp.sum((w - 1000) ** 2)) * 1e-6

    rho, states = driven(optax_sam.sam("validation"), loss_fn, jnp.full(2, 1000.0))
    chex.assert_tree_all_finite(states)
    assert 0.1 < rho.max() < 0.2
    assert np.mean(rho[-100:] < 0.1) > 0.5


@pytest.mark.filterwarnings("ignore:params.* is b?float16")
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "complex64"])
def test_dtypes_and_state_never_change(dtype, x64, strict):
    params, tx = jnp.ones(2, dtype), optax_sam.sam("validation")

    def update(state):
        extra = {"value_fn": lambda w: jnp.abs(w).sum(), "validation_loss": jnp.float16(1)}
        return tx.update(None, state, params, **extra)[1]

    state = jax.eval_shape(tx.init, params)
    assert jax.eval_shape(update, state) == state


def test_a_saved_run_goes_on():
    """The file is this run's carry after 100 steps, in format 3. Never write it again."""
    first, run = plain_trainer()
    saved = flax.serialization.from_bytes(first, FIXTURE.read_bytes())
    chex.assert_trees_all_equal_shapes_and_dtypes(saved, first)
    end, (rho, _) = run(jax.device_put(saved), jnp.arange(100, STEPS))
    assert end[1][0].sam_step == STEPS
    assert 0 < rho.min() <= rho.max() <= optax_sam.get_info(saved[1]).rho
    chex.assert_tree_all_finite(end)


@pytest.mark.parametrize("rho", [0.0, "auto", "validation"])
def test_one_train_step_serves_every_radius(rho):
    tx = optax_sam.sam(rho)

    def update(latest):
        extras = {"value_fn": loss_fn, "batch": FEW, "validation_loss": latest}
        return tx.update(None, tx.init(START), START, **extras)

    with_none = jax.jit(update)(None)
    with_nan, with_number = map(jax.jit(update), (jnp.nan, 3.0))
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
            extras = {"value_fn": loss_fn, "batch": train, "validation_loss": own + i // 5 / 1000}
            grads, state = tx.update(None, carry[1], carry[0], **extras)
            return (carry[0] - 0.02 * grads, state), None

        w, state = jax.lax.scan(step, (w, tx.init(w)), jnp.arange(40))[0]
        return w, optax_sam.get_info(state).rho, optax_sam.get_steering(state).gap

    batch = *FEW, np.repeat(np.float32([2, 3, np.nan, 7]), 8)
    on_devices = functools.partial(run, axis_name=layouts.MAPPED[layout])
    results = layouts.common(layouts.on_each_device(layout, on_devices, START, batch))
    assert results[1] > 0
    chex.assert_trees_all_close(results, jax.jit(run)(START, batch), rtol=2e-3, atol=1e-5)


def test_leaving_the_validation_loss_out_is_an_error():
    tx = optax_sam.sam("validation")
    with pytest.raises(TypeError, match="validation_loss is missing"):
        tx.update(None, tx.init(START), START, value_fn=jnp.sum)
    with pytest.raises(TypeError, match="validation_loss must be a real number"):
        tx.update(None, tx.init(START), START, value_fn=jnp.sum, validation_loss=jnp.ones(2))
