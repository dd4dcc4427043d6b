"""The automatic radius: where it settles, and that nothing makes it run away."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import device_layouts as layouts
from helpers import long_tail
from helpers import loop_oracle as oracle
from helpers.compare import assert_leaves_close
from helpers.loop_oracle import loss_fn, weights_of

import optax_sam
from optax_sam import auto_rho, get_info, sam

PARAMS, BATCH = oracle.make_problem(12)
W = np.float32([0.6, 0.8])


def hold(tx, loss, params, *batch, steps=50):
    """Each step's radius, and the last gradient, with the parameters held still."""
    extras = {"batch": batch[0]} if batch else {}

    def step(state, _):
        grads, state = tx.update(None, state, params, value_fn=loss, **extras)
        return state, (get_info(state).rho, grads)

    rho, grads = jax.lax.scan(step, tx.init(params), length=steps)[1]
    return rho, jax.tree.map(lambda x: x[-1], grads)


@jax.jit
def on_a_bowl(strength, curvature, size):
    """The gradient of this loss changes by the share `rho / size`."""
    return hold(sam(auto_rho(strength)), lambda w: curvature * w @ w, size * W)[0]


@pytest.mark.parametrize(
    ("strength", "curvature", "size"),
    [(0.75, 1, 1), (0.2, 1e12, 1), (0.5, 1e-12, 30), (0.9, 1, 1e-4)],
)
def test_it_settles_in_fifty_steps_at_any_scale(strength, curvature, size):
    rho = on_a_bowl(*np.float32([strength, curvature, size]))
    np.testing.assert_allclose(rho[-1], strength * size, rtol=0.1)


@long_tail.parametrize(
    "options",
    [{}, {"m": 5}, {"ascent_stride": 4}, {"mask": {"w": True, "b": False, "v": False}}],
    quick=[0],
)
def test_the_gradient_changes_by_the_strength(options):
    rho, _ = hold(sam(auto_rho(0.5), **options), loss_fn, PARAMS, BATCH, steps=150)
    changes, sizes = [], []
    for rows in oracle.groups(BATCH, options.get("m")):
        part, mask = rows[:: options.get("ascent_stride", 1)], options.get("mask", {})

        def gradient(params, part=part, mask=mask):
            return {k: g * mask.get(k, 1) for k, g in oracle.mean(params, BATCH, part)[1].items()}

        first = gradient(PARAMS)
        second = gradient(oracle.move(PARAMS, first, float(rho[-1])))
        changes.append(len(rows) * np.sum((oracle.flat(second) - oracle.flat(first)) ** 2))
        sizes.append(len(rows) * np.sum(oracle.flat(first) ** 2))
    np.testing.assert_allclose(np.sqrt(sum(changes) / sum(sizes)), 0.5, rtol=0.01)


def test_the_gradient_is_sam_s_at_the_radius_shown():
    rho, grads = hold(sam("auto"), loss_fn, PARAMS, BATCH)
    assert_leaves_close(grads, oracle.sam(PARAMS, BATCH, rho=float(rho[-1]))[1])


@jax.jit
def among_noisy_gradients(signal):
    """The gradients have length 1 and this share of their square in common; the Hessian is 1."""
    size, tx = 3000, sam(auto_rho(0.5))
    w = jnp.full(size, jnp.sqrt(signal / size))

    def step(state, key):
        noise = jax.random.normal(key, (size,)) * jnp.sqrt((1 - signal) / size)
        _, state = tx.update(None, state, w, value_fn=lambda w: w @ w / 2 + w @ noise)
        return state, get_info(state).rho

    return jax.lax.scan(step, tx.init(w), jax.random.split(jax.random.key(0), 200))[1]


@pytest.mark.parametrize(("signal", "share"), [(0, 1), (0.2, 0.2), (0.5, 0.093), (1, 1)])
def test_it_holds_back_while_the_gradients_partly_agree(signal, share):
    rho = among_noisy_gradients(np.float32(signal))
    np.testing.assert_allclose(rho[100:].mean(), 0.5 * share, rtol=0.06)
    np.testing.assert_allclose(rho[50], 0.5 * share, rtol=0.2)


@long_tail.parametrize(
    "tx", [sam("auto"), sam("auto", m=1), sam("auto", ascent_stride=2)], quick=[0]
)
def test_it_backs_off_from_where_the_loss_is_not_finite(tx):
    def loss(variances, batch):
        return jnp.mean(batch * jnp.sum(jnp.log(variances / 1e-4) ** 2))

    rho, grads = hold(tx, loss, jnp.array([6e-5, 8e-5]), jnp.ones(2), steps=100)
    assert np.isfinite(grads).all() and 1e-7 < rho[-1] < 6e-5


@long_tail.parametrize("scale", [1e6, 1e-3, 1e3], quick=[0])
def test_the_radius_of_a_bowl_is_in_proportion_to_the_weights(scale):
    rho, _ = hold(sam("auto"), lambda w: w @ w, scale * W, steps=300)
    np.testing.assert_allclose(rho[-1], 0.75 * scale, rtol=0.02)


def test_a_schedule_is_followed_from_zero():
    strength = optax.linear_schedule(0.0, 0.8, 80)
    rho, _ = hold(sam(auto_rho(strength)), lambda w: w @ w, W, steps=70)
    assert rho[0] == 0
    np.testing.assert_allclose(rho[60:], 0.01 * np.arange(60, 70), rtol=0.03)


@pytest.mark.parametrize(
    ("loss", "most"),
    [
        (lambda w: w @ W, 1.01),
        (lambda w: jnp.sum(jax.nn.relu(-w)), 0.01),
        (lambda w: jnp.sqrt(1 + 100 * w @ w), 4.01),
    ],
    ids=["linear", "dead", "saturating"],
)
@long_tail.parametrize(
    "make", [sam, functools.partial(optax_sam.momentum_sam, decay=0.9)], quick=[0]
)
def test_it_does_not_run_away(make, loss, most):
    assert hold(make("auto"), loss, W, steps=1000)[0].max() <= most


@long_tail.parametrize("options", [{}, {"m": 4}, {"ascent_stride": 4}], quick=[0])
def test_a_step_without_sound_examples_leaves_it_alone(options):
    tx = sam("auto", example_weights=weights_of, **options)
    state = tx.init(PARAMS)
    update = jax.jit(lambda batch: tx.update(None, state, PARAMS, value_fn=loss_fn, batch=batch))

    def is_unchanged(after):
        return all(map(np.array_equal, after.sam_radius, state.sam_radius))

    assert not is_unchanged(update(BATCH)[1])
    grads, after = update(oracle.reweigh(BATCH, np.ones(12), nan_rows=[1]))
    assert np.isnan(grads["w"]).all() and is_unchanged(after)
    assert is_unchanged(update(oracle.reweigh(BATCH, np.zeros(12)))[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "options", "layout"),
    [
        (sam, {"ascent_stride": 2}, "shard_map"),
        (sam, {"m": 5, "second_order": True}, "pmap"),
        (optax_sam.momentum_sam, {"decay": 0.9}, "shard_map"),
    ],
)
def test_replicas_are_identical_and_equal_one_device(make, options, layout):
    def run(params, batch, **more):
        return hold(make("auto", **options, **more), loss_fn, params, batch, steps=21)

    on_devices = functools.partial(run, axis_name="data")
    results = layouts.common(layouts.on_each_device(layout, on_devices, PARAMS, BATCH))
    assert_leaves_close(results, run(PARAMS, BATCH), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tx", "gradients"),
    [
        (sam("auto"), 2),
        (sam("auto", ascent_stride=4), 1.25 + 1 / 16),
        (optax_sam.momentum_sam("auto", decay=0.9), 1.1),
    ],
)
def test_the_gradients_taken(tx, gradients):
    sizes = []

    def counted(params, batch):
        jax.debug.callback(lambda x: sizes.append(len(x)), batch["x"])
        return loss_fn(params, batch)

    jax.block_until_ready(hold(tx, counted, PARAMS, BATCH, steps=20))
    jax.effects_barrier()
    assert sum(sizes) == round(20 * 12 * gradients)


def test_the_strength_may_be_injected():
    tx = optax.inject_hyperparams(lambda strength: sam(auto_rho(strength)))(strength=0.3)
    np.testing.assert_allclose(hold(tx, lambda w: w @ w, W, steps=80)[0][-1], 0.3, rtol=0.01)


def test_a_negative_strength_under_jit_gives_nan():
    grads = jax.jit(lambda s: hold(sam(auto_rho(s)), lambda w: w @ w, W, steps=1)[1])(-1.0)
    assert np.isnan(grads).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: auto_rho(-1), "strength must lie in"),
        (lambda: sam("Auto"), "or \"auto\", got 'Auto'"),
        (lambda: sam(auto_rho), r"Pass auto_rho\(\)"),
        (lambda: optax_sam.sam_grad(loss_fn, "auto"), "stateful_value_and_grad"),
        (lambda: sam("auto").update(W, sam().init(W), W, value_fn=jnp.sum), 'rho is "auto"'),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("unusable", [np.nan, np.inf, -np.inf])
def test_one_device_s_unusable_validation_loss_leaves_the_others(unusable):
    tx, w = sam("validation", axis_name="data", reduction="mean"), jnp.ones(1)

    def gap(latest):
        extras = {"value_fn": lambda w, x: jnp.mean(x * w), "batch": jnp.ones(2)}
        _, state = tx.update(None, tx.init(w), w, validation_loss=latest, **extras)
        return optax_sam.get_steering(state).gap

    gaps = jax.jit(jax.vmap(gap, axis_name="data"))(jnp.array([2.0, unusable, 4.0]))
    np.testing.assert_allclose(gaps, 1.0, 1e-6)  # (3 - 1) over the mean of 3 and 1.
