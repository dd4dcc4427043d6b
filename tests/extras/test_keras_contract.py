"""At `rho=0`, all that can be seen of a Keras model is as after a plain `fit`."""

import functools

import jax
import keras
import numpy as np
import pytest
from helpers.keras_models import RNG, Scaled, X, Y
from keras import layers, losses, ops

from optax_sam.keras import SharpnessAwareMinimization

WEIGHTS = RNG.uniform(size=8).astype("float32")
TOKENS = np.int32(
    [[1, 2, 3], [2, 1, 3], [1, 0, 0], [3, 0, 0], [0] * 3, [0] * 3, [3, 2, 0], [1, 0, 0]]
)
KINDS = {}


def kind(fn):
    """`fn` gives a model, `compile`'s arguments, and the data with any arguments of `fit`."""
    KINDS[fn.__name__] = fn
    return fn


def dense(cls=keras.Sequential, *more):
    return cls([keras.Input((3,)), layers.Dense(2), *more])


def tagger(names="a", **options):
    inputs = keras.Input((3,), dtype="int32")
    hidden = layers.Embedding(4, 3, **options)(inputs)
    outputs = [layers.Dense(4, "softmax", name=name)(hidden) for name in names]
    return keras.Model(inputs, outputs if len(names) > 1 else outputs[0])


@kind
def dropout_and_batch_norm():
    model = dense(keras.Sequential, layers.BatchNormalization(), layers.Dropout(0.3))
    return model, {"loss": "mse", "metrics": ["mae"]}, {"x": X, "y": Y}


@kind
def named_inputs_and_outputs():
    inputs = {name: keras.Input((3,), name=name) for name in "uv"}
    hidden = layers.Dense(4, kernel_regularizer="l2", activity_regularizer="l1")(inputs["u"])
    hidden = layers.Concatenate()([hidden, inputs["v"]])
    model = keras.Model(inputs, [layers.Dense(2, name=name)(hidden) for name in "ab"])
    options = {"loss": {"a": "mse", "b": "mae"}, "loss_weights": {"a": 1.0, "b": 0.5}}
    options |= {"metrics": {"a": ["mae"]}, "weighted_metrics": {"b": ["mse"]}}
    return model, options, {"x": {"u": X, "v": -X}, "y": [Y, -Y], "sample_weight": WEIGHTS}


@kind
def class_weights_and_auc():
    model = keras.Sequential([layers.Dense(1, "sigmoid")])
    options = {"loss": "binary_crossentropy", "metrics": [keras.metrics.AUC(name="auc")]}
    return model, options, {"x": X, "y": np.c_[np.arange(8) % 2.0], "class_weight": {0: 1, 1: 3}}


@kind
def a_metric_that_starts_at_infinity():
    class Largest(keras.Metric):
        def __init__(self):
            super().__init__(name="largest")
            self.value = self.add_variable((), "zeros")

        def reset_state(self):
            self.value.assign(-np.inf)

        def update_state(self, y, y_pred, sample_weight=None):
            self.value.assign(ops.maximum(self.value, ops.max(y_pred)))

        def result(self):
            return self.value.value

    return dense(), {"loss": "mse", "metrics": [Largest()]}, {"x": X, "y": Y}


@kind
def masked_tokens():
    options = {"loss": "sparse_categorical_crossentropy", "weighted_metrics": ["accuracy"]}
    return tagger(mask_zero=True), options, {"x": TOKENS, "y": TOKENS}


@kind
def ignored_class_in_a_function():
    def loss(y, y_pred):
        return losses.sparse_categorical_crossentropy(y, y_pred, ignore_class=0)

    return tagger(), {"loss": loss}, {"x": TOKENS, "y": TOKENS}


@kind
def outputs_with_different_divisors():
    both = [losses.SparseCategoricalCrossentropy(ignore_class=i) for i in (0, 1)]
    return tagger("ab"), {"loss": both}, {"x": TOKENS, "y": [TOKENS, TOKENS]}


@kind
def mean_with_sample_weight():
    loss = losses.SparseCategoricalCrossentropy(reduction="mean_with_sample_weight")
    return tagger(), {"loss": loss}, {"x": TOKENS, "y": TOKENS, "sample_weight": TOKENS / 2}


@kind
def summed_loss():
    return dense(), {"loss": losses.MeanSquaredError(reduction="sum")}, {"x": X, "y": Y}


@kind
def added_losses_only():
    class Penalty(keras.Layer):
        def call(self, x):
            self.add_loss(ops.sum(x**2, -1))
            self.add_loss(ops.mean(ops.abs(x)))
            return x

    return dense(keras.Sequential, Penalty()), {}, {"x": X}


@kind
def recurrent():
    steps = [layers.Embedding(4, 3, mask_zero=True), layers.GRU(2, return_sequences=True)]
    return keras.Sequential(steps), {"loss": "mse"}, {"x": TOKENS, "y": X[..., None] * Y[:, None]}


@kind
def attention_and_a_counter():
    class Watched(keras.Layer):
        def __init__(self):
            super().__init__()
            self.supports_masking = True
            self.calls = self.add_weight(shape=(), initializer="zeros", trainable=False)

        def call(self, x, training=False):
            self.calls.assign_add(float(training))
            return x

    inputs = keras.Input((3,), dtype="int32")
    hidden = layers.LayerNormalization()(layers.Embedding(4, 4, mask_zero=True)(inputs))
    hidden = layers.MultiHeadAttention(2, 2)(hidden, hidden, use_causal_mask=True)
    model = keras.Model(inputs, {"logits": layers.Dense(4)(Watched()(hidden))})
    loss = {"logits": losses.SparseCategoricalCrossentropy(from_logits=True)}
    return model, {"loss": loss}, {"x": TOKENS, "y": {"logits": TOKENS}}


@kind
def images_and_spectral_norm():
    steps = [layers.Conv2D(2, 2), layers.GroupNormalization(1), layers.GlobalAveragePooling2D()]
    model = keras.Sequential([*steps, layers.SpectralNormalization(layers.Dense(2))])
    return model, {"loss": "huber"}, {"x": (X[:, :, None] * X[:, None])[..., None], "y": Y}


@kind
def own_build_and_loss():
    return Scaled(), {"loss": "mse"}, {"x": X, "y": Y}


@kind
def own_metrics_and_added_loss():
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.size = layers.Dense(2), keras.metrics.Mean(name="size")

        def call(self, x):
            self.add_loss(ops.mean(self.dense(x) ** 2))
            return self.dense(x)

        def compute_loss(self, x, y, y_pred, sample_weight=None):
            self.size.update_state(ops.abs(y_pred))
            return ops.mean((y - y_pred) ** 4) + sum(self.losses)

        def compute_metrics(self, x, y, y_pred, sample_weight=None):
            return super().compute_metrics(x, y, y_pred, sample_weight) | {"top": ops.max(y_pred)}

    return Own(), {}, {"x": X, "y": Y}


@kind
def own_methods():
    class Own(keras.Sequential):
        def compile(self, optimizer, loss="mae"):
            super().compile(optimizer, loss)

        def fit(self, x, **options):
            return super().fit(x / 2, **options)

        def predict(self, x, **options):
            return -super().predict(x, **options)

        def train_step(self, state, data):
            return super().train_step(state, (data[0], data[1] + 1))

        def test_step(self, state, data):
            return super().test_step(state, (data[0], data[1] - 1))

        def compute_loss_and_updates(self, trainable, *args, **kwargs):
            loss, (unscaled, *rest) = super().compute_loss_and_updates(trainable, *args, **kwargs)
            extra = sum(ops.sum(w**2) for w in trainable)
            return loss + extra, (unscaled + extra, *rest)

    return dense(Own), {}, {"x": X, "y": Y}


@kind
def lora_and_accumulation():
    model = dense(keras.Sequential, layers.Dense(2, trainable=False))
    model.layers[0].enable_lora(1)
    optimizer = keras.optimizers.SGD(0.1, gradient_accumulation_steps=2, clipnorm=1)
    options = {"loss": "mse", "optimizer": optimizer, "steps_per_execution": 2}
    return model, options, {"x": X, "y": Y}


@kind
def mixed_float16():
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2, dtype="mixed_float16")])
    model.dtype_policy = "mixed_float16"
    return model, {"loss": "mse"}, {"x": X, "y": Y / 4}


@kind
def float_ids_in_mixed_bfloat16():
    class Lookup(keras.Model):
        def __init__(self):
            super().__init__(dtype="mixed_bfloat16")
            self.table = layers.Embedding(1024, 2)

        def call(self, x):
            return self.table(x[:, 0])

    return Lookup(), {"loss": "mse"}, {"x": np.c_[257 + 74 * np.arange(8.0)], "y": Y}


def observe(name, wrap):
    keras.utils.set_random_seed(0)
    inner, options, data = KINDS[name]()
    if not inner.built:
        inner(data["x"])
    model, batches = wrap(inner), []
    model.compile(**{"optimizer": keras.optimizers.SGD(0.1, momentum=0.9), **options})
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: batches.append(dict(logs))
    )
    held_out = data["x"], data.get("y")
    run = {"batch_size": 8, "epochs": 3, "shuffle": False, "verbose": 0, "callbacks": [watch]}
    history = model.fit(**data, **run, validation_data=held_out).history
    seen = {
        "history": history,
        "batches": batches,
        "evaluate": model.evaluate(*held_out, verbose=0),
        "predict": model.predict(data["x"], verbose=0),
        "weights": model.get_weights(),
        "variables": [x.numpy() for x in inner.variables + model.optimizer.variables],
        "count": model.count_params(),
    }
    return jax.tree.map(lambda x: np.asarray(x, float), seen)


plain_fit = functools.cache(lambda name: observe(name, lambda model: model))
OPTIONS = {"whole": {}, "stride": {"ascent_stride": 2}, "microbatches": {"microbatch_size": 3}}
QUICK = {
    ("dropout_and_batch_norm", "stride"),
}
CASES = [
    pytest.param(name, way, marks=() if (name, way) in QUICK else pytest.mark.slow)
    for name in KINDS
    for way in OPTIONS
    # Each microbatch has statistics and a dropout mask of its own.
    if (name, way) != ("dropout_and_batch_norm", "microbatches")
]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
@pytest.mark.parametrize(("name", "way"), CASES)
def test_at_a_radius_of_zero_it_is_a_plain_fit(name, way):
    actual = observe(name, lambda model: SharpnessAwareMinimization(model, 0.0, **OPTIONS[way]))
    tolerance = 2e-3 if (name, way) == ("mixed_float16", "microbatches") else 1e-5

    def check(path, x, y):
        assert np.isfinite(y).all(), path
        np.testing.assert_allclose(x, y, tolerance, tolerance / 10, err_msg=str(path), strict=True)

    jax.tree.map_with_path(check, actual, plain_fit(name))


@pytest.mark.slow
def test_behind_batch_norm_microbatches_log_each_example_once():
    def logs(wrap):
        keras.utils.set_random_seed(0)
        inputs = keras.Input((3,))
        hidden = layers.BatchNormalization()(inputs)
        model = wrap(keras.Model(inputs, [layers.Dense(2, name=name)(hidden) for name in "ab"]))
        model.compile("sgd", [losses.MeanSquaredError(reduction="sum"), "mae"], metrics=["mae"] * 2)
        # Both halves have the statistics of the whole.
        return model.train_on_batch(np.r_[X[:4], X[:4]], [Y, -Y], return_dict=True)

    actual = logs(lambda model: SharpnessAwareMinimization(model, 0.0, microbatch_size=4))
    assert actual == pytest.approx(logs(lambda model: model), rel=1e-5)
