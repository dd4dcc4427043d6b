"""`SharpnessAwareMinimization`, against a plain `fit` and against SAM written out in NumPy."""

import contextlib
import os
import subprocess
import sys

import jax
import keras
import numpy as np
import optax
import pytest
from helpers.compare import assert_close, assert_leaves_close, flat
from keras import layers

import optax_sam
from optax_sam.keras import SharpnessAwareMinimization

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(8, 3)).astype("float32"), RNG.normal(size=(8, 2)).astype("float32")
WEIGHTS = RNG.uniform(size=8).astype("float32")
KERNEL = RNG.normal(size=(3, 2)).astype("float32")


def linear(**options):
    start = keras.initializers.Constant(KERNEL)
    layer = layers.Dense(2, use_bias=False, kernel_initializer=start, **options)
    return keras.Sequential([keras.Input((3,)), layer])


def linear_sam_grad(rho, x=X, y=Y, weights=None, stride=1):
    """Of `linear()`'s mean squared error."""
    weights = np.ones(len(x)) if weights is None else weights

    def grad(w, rows):
        return x[rows].T @ (weights[rows, None] * (x[rows] @ w - y[rows])) / len(x[rows])

    first = grad(KERNEL.astype(float), slice(None, None, stride))
    return grad(KERNEL + rho * first / np.linalg.norm(first), slice(None))


def one_step(model, *data, loss="mse", optimizer=None, **options):
    """The logs, and the gradient of the first weight."""
    before = model.get_weights()[0]
    model.compile(optimizer or keras.optimizers.SGD(1.0), loss, **options)
    logs = model.train_on_batch(*(data or (X, Y)), return_dict=True)
    return logs, before - model.get_weights()[0]


def network():
    keras.utils.set_random_seed(0)
    inputs = keras.Input((3,))
    hidden = layers.Dense(4, kernel_regularizer="l2", activity_regularizer="l1")(inputs)
    hidden = layers.Dropout(0.3)(layers.BatchNormalization()(hidden))
    return keras.Model(inputs, [layers.Dense(2, name=name)(hidden) for name in "ab"])


def fit(model, epochs=2, **options):
    if not model.compiled:
        model.compile(
            keras.optimizers.SGD(0.1, momentum=0.9),
            {"a": "mse", "b": "mae"},
            metrics={"a": ["mae"]},
            weighted_metrics={"b": ["mse"]},
        )
    options = {"batch_size": 4, "shuffle": False, "verbose": 0, **options}
    return model.fit(X, [Y, -Y], sample_weight=WEIGHTS, epochs=epochs, **options).history


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, linear_sam_grad(0.5, weights=WEIGHTS)),
        ({"ascent_stride": 2}, linear_sam_grad(0.5, weights=WEIGHTS, stride=2)),
        (
            {"m": 4},
            np.mean([linear_sam_grad(0.5, X[i], Y[i], WEIGHTS[i]) for i in np.s_[:4, 4:]], 0),
        ),
    ],
    ids=["whole", "stride", "groups"],
)
def test_the_step_is_sams_and_the_logs_are_unperturbed(options, expected):
    model = SharpnessAwareMinimization(linear(), 0.5, **options)
    logs, grad = one_step(model, X, Y, WEIGHTS, metrics=["mae"])
    assert_close(grad, expected, 1e-5)
    errors = X @ KERNEL - Y
    plain = {"loss": np.mean(WEIGHTS[:, None] * errors**2), "mae": np.abs(errors).mean()}
    assert_leaves_close(logs, plain)


class Dropped(keras.Model):
    """For inputs of 1, the mean of its square has the gradient `w / 8` where `w` is kept."""

    def __init__(self):
        super().__init__()
        self.w = self.add_weight(shape=(64,), initializer="ones")
        self.norm = layers.BatchNormalization(momentum=0.5)
        self.dropout = layers.Dropout(0.5, noise_shape=(1, 64), seed=0)

    def call(self, x, training=None):
        self.norm(x * self.w, training=training)
        return self.dropout(x * self.w, training=training)


@pytest.mark.parametrize("m", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_both_passes_share_a_mask_and_state_advances_once(m):
    inner, x = Dropped(), np.ones((4, 64), "float32")
    _, grad = one_step(SharpnessAwareMinimization(inner, 0.5, m=m), x, 0 * x)
    # An entry that was kept in the second pass alone would have a level of its own.
    levels = np.unique(grad.round(4))
    if m is None:
        np.testing.assert_allclose(levels, [0, (1 + 0.5 / np.sum(grad != 0) ** 0.5) / 8], atol=1e-4)
    else:  # Kept by neither group, by one, or by both.
        assert set(np.unique((grad * 16).astype(int))) == {0, 1, 2}
        assert levels[1] > 1.05 / 16
    np.testing.assert_array_equal(inner.dropout.variables[0], [0, 1])
    np.testing.assert_allclose(inner.norm.moving_mean, np.full(64, 0.5))


def test_mixed_precision_scales_both_passes():
    def step(scale):
        inner = linear(dtype="mixed_float16")
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(2.0**30), scale)
        model = SharpnessAwareMinimization(inner, 20.0)
        _, grad = one_step(model, optimizer=optimizer, loss_weights=2.0**-30)
        return grad, float(optimizer.dynamic_scale.value)

    assert_close(step(2.0**35)[0], linear_sam_grad(20.0), 1e-2)
    # At this scale the first gradient is a float16, and the second is not.
    assert np.abs(linear_sam_grad(0)).max() < 2**2 < np.abs(linear_sam_grad(20.0)).max()
    grad, scale = step(2.0**44)
    assert (grad.any(), scale) == (False, 2.0**43)


def test_the_models_policy_turns_loss_scaling_on():
    inner = linear()
    inner.dtype_policy = "mixed_float16"
    model = SharpnessAwareMinimization(inner)
    model.compile("sgd", "mse")
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)


@pytest.mark.slow
def test_the_automatic_radius_follows_the_chains_and_resumes(tmp_path):
    path, rho = tmp_path / "{epoch}.keras", optax_sam.auto_rho(0.5)
    model = SharpnessAwareMinimization(linear(), rho)
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse")
    saving = keras.callbacks.ModelCheckpoint(str(path))
    history = model.fit(X, Y, epochs=4, shuffle=False, verbose=0, callbacks=[saving]).history

    tx = optax.chain(optax_sam.sam(rho), optax.sgd(0.1, momentum=0.9))

    def step(carry, _):
        w, state = carry
        updates, state = tx.update(None, state, w, value_fn=lambda w: ((X @ w - Y) ** 2).mean())
        return (w + updates, state), optax_sam.get_info(state).rho

    (w, _), radii = jax.lax.scan(step, (KERNEL, tx.init(KERNEL)), length=4)
    assert_leaves_close((np.array(history["rho"]), model.get_weights()[0]), (radii, w))

    resumed = keras.saving.load_model(tmp_path / "2.keras")
    resumed.fit(X, Y, epochs=4, initial_epoch=2, shuffle=False, verbose=0)
    np.testing.assert_array_equal(flat(resumed.get_weights()), flat(model.get_weights()))


@pytest.mark.slow
@pytest.mark.parametrize(
    "rho",
    ["validation", optax_sam.auto_rho(0.5, validation=True)],
    ids=["name", "strength"],
)
def test_the_validation_loss_steers_as_in_a_chain_and_resumes(rho, tmp_path):
    def loss_fn(w, y=Y):
        return ((X @ w - y) ** 2).mean()

    held_out = X @ KERNEL + 1  # Training moves away from these.
    run = {"validation_data": (X, held_out), "epochs": 16, "shuffle": False, "verbose": 0}
    model = SharpnessAwareMinimization(linear(), rho)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    saving = keras.callbacks.ModelCheckpoint(str(tmp_path / "{epoch}.keras"))
    history = model.fit(X, Y, callbacks=[saving], **run).history

    tx = optax.chain(optax_sam.sam(rho), optax.sgd(0.1))

    def step(carry, _):
        w, state, latest = carry
        updates, state = tx.update(None, state, w, value_fn=loss_fn, validation_loss=latest)
        logs = optax_sam.get_info(state).rho, *optax_sam.get_steering(state)
        return (w + updates, state, loss_fn(w + updates, held_out)), logs

    (w, *_), logs = jax.lax.scan(step, (KERNEL, tx.init(KERNEL), np.float32("nan")), length=16)
    actual = [history[name] for name in ("rho", "gap", "target", "change")]
    np.testing.assert_allclose(actual, logs, rtol=1e-3, atol=1e-6)
    assert_close(model.get_weights()[0], w, 1e-4)
    assert history["gap"][-1] > history["gap"][2] and history["rho"][-1] > 0

    resumed = keras.saving.load_model(tmp_path / "12.keras")
    callbacks = keras.callbacks.CallbackList(add_history=True, model=resumed)
    resumed.fit(X, Y, initial_epoch=12, callbacks=callbacks, **run)
    np.testing.assert_array_equal(flat(resumed.get_weights()), flat(model.get_weights()))


def test_steering_needs_validation_data():
    model = SharpnessAwareMinimization(linear(), "validation")
    model.compile("sgd", "mse")
    for train in (model.fit, model.train_on_batch):
        with pytest.raises(ValueError, match="validation_data or validation_split"):
            train(X, Y)


@pytest.mark.slow
def test_groups_on_several_devices_and_several_steps_at_once():
    def run(scope, **options):
        with scope:
            model = SharpnessAwareMinimization(network(), "auto", m=2)
            model.compile("sgd", ["mse", "mae"], **options)
            history = fit(model, batch_size=4)
            return model, (history, model.get_weights())

    _, expected = run(contextlib.nullcontext(), steps_per_execution=2)
    model, actual = run(keras.distribution.DataParallel(devices=jax.devices()[:2]).scope())
    assert len(model.weights[0].value.sharding.device_set) == min(2, jax.device_count())
    assert_leaves_close(actual, expected)


@pytest.mark.slow
def test_a_schedule_counts_updates_and_a_mask_sees_the_variables():
    inner = keras.Sequential([keras.Input((3,)), layers.Dense(2)])
    inner.set_weights([KERNEL, np.zeros(2)])
    rho = keras.optimizers.schedules.PolynomialDecay(0.5, 2, 0.1)
    model = SharpnessAwareMinimization(inner, rho, mask=lambda vs: [v.name == "kernel" for v in vs])
    model.compile(keras.optimizers.SGD(1.0, gradient_accumulation_steps=2), "mse")
    radii = [model.train_on_batch(X, Y, return_dict=True)["rho"] for _ in range(3)]
    np.testing.assert_allclose(radii, [0.5, 0.5, 0.3], rtol=1e-6)
    assert_close(KERNEL - inner.get_weights()[0], linear_sam_grad(0.5), 1e-5)


@pytest.mark.slow
def test_float8_scales_take_the_first_passs_values():
    def scales(wrap):
        inner = linear()
        inner.quantize("float8")
        one_step(wrap(inner))
        return [v.numpy() for v in inner.trainable_variables if v.overwrite_with_gradient]

    expected = scales(lambda model: model)
    assert_leaves_close(scales(lambda model: SharpnessAwareMinimization(model, 0.5)), expected)


def test_bad_arguments_are_refused():
    class OwnArguments(keras.Model):
        def compute_loss_and_updates(self, trainable, non_trainable, x, y, training=False):
            raise NotImplementedError

    patched = linear()
    patched.train_step = patched.train_step
    for model, options, message in [
        (OwnArguments(), {}, "a train_step of its own"),
        (patched, {}, "replaced on the instance"),
        (SharpnessAwareMinimization(linear()), {}, "pass model.model"),
        (layers.Dense(1), {}, "must be a keras.Model"),
        (linear(), {"num_batch_splits": 4}, "m=batch_size //"),
        (linear(), {"axis_name": "batch"}, "keras.distribution"),
    ]:
        with pytest.raises(TypeError, match=message):
            SharpnessAwareMinimization(model, **options)
    with pytest.warns(UserWarning, match="rho is a closure"):
        SharpnessAwareMinimization(linear(), optax.linear_schedule(0.1, 0.2, 9)).get_config()


@pytest.mark.parametrize("differentiates", ["its own loss", "the outputs", "the inputs"])
def test_a_step_that_sam_cannot_enter_is_refused_and_the_weights_survive(differentiates):
    class OwnStep(keras.Sequential):
        def train_step(self, state, data):
            trainable, others, of_optimizer, metrics = state

            def loss_fn(trainable, x):
                if differentiates == "its own loss":
                    return self.stateless_call(trainable, others, x)[0].sum()
                loss, aux = self.compute_loss_and_updates(
                    trainable, others, metrics, x, data[1], None, True, of_optimizer
                )
                return aux[1].sum() if differentiates == "the outputs" else loss

            jax.grad(loss_fn, int(differentiates == "the inputs"))(trainable, data[0])
            return {}, state

    model = SharpnessAwareMinimization(OwnStep([keras.Input((3,)), *linear().layers]))
    model.compile("sgd", "mse")
    with pytest.raises(TypeError, match=r"optax_sam.sam_loss\(loss_fn\)"):
        model.fit(X, Y, verbose=0)
    np.testing.assert_array_equal(model.get_weights()[0], KERNEL)


@pytest.mark.parametrize("eagerly", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_trains_as_the_model_was_compiled_and_the_model_trains_without_sam(eagerly):
    def gradient(model):
        inner.set_weights([KERNEL])
        model.train_on_batch(X, Y)
        return KERNEL - inner.get_weights()[0]

    inner = linear()
    model = SharpnessAwareMinimization(inner, 0.5)
    assert isinstance(model, keras.Sequential) and model.model is inner
    for rate in (1.0, 2.0):
        inner.compile(keras.optimizers.SGD(rate), "mse", run_eagerly=eagerly)
        assert_close(gradient(model), rate * linear_sam_grad(0.5), 1e-5)
    model.compile(keras.optimizers.SGD(3.0))
    assert_close(gradient(model), 3 * linear_sam_grad(0.5), 1e-5)
    assert_close(gradient(inner), 2 * linear_sam_grad(0.0), 1e-5)


@pytest.mark.slow
def test_a_subclass_may_extend_the_step():
    class Negated(SharpnessAwareMinimization):
        def train_step(self, state, data):
            return super().train_step(state, (data[0], -data[1]))

    assert_close(one_step(Negated(linear(), 0.5))[1], linear_sam_grad(0.5, y=-Y), 1e-5)


@pytest.mark.slow
def test_another_back_end_is_refused():
    command, environment = [sys.executable, "-c", "import optax_sam.keras"], os.environ.copy()
    environment["KERAS_BACKEND"] = "numpy"
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "KERAS_BACKEND=jax" in result.stderr.splitlines()[-1]
