"""Pretrained keras-hub tasks, fed raw images and strings. It downloads about 400 MB."""

import jax
import keras
import numpy as np
import optax
import pytest
from helpers.recipes import run_recipe

import optax_sam
from optax_sam.keras import SharpnessAwareMinimization

keras_hub = pytest.importorskip("keras_hub", reason="`make test-stacks` installs it")
pytestmark = pytest.mark.slow

RHO = 0.05


def by_hand(model, x, y, sample_weight=None, stride=1):
    """The loss and gradient of the bare model, and SAM's gradient, on preprocessed data."""
    others, metrics = (
        [v.value for v in vs] for vs in (model.non_trainable_variables, model.metrics_variables)
    )

    @jax.jit
    @jax.value_and_grad
    def grad(params, others, batch):
        keywords = {"training": True, "optimizer_variables": model.optimizer.variables}
        return model.compute_loss_and_updates(params, others, metrics, *batch, **keywords)[0]

    params, batch = [v.value for v in model.trainable_variables], (x, y, sample_weight)
    loss, plain = grad(params, others, batch)
    first = grad(params, others, jax.tree.map(lambda x: x[::stride], batch))[1]
    moved = optax.tree.add_scale(params, RHO / optax.tree.norm(first), first)
    return loss, plain, grad(moved, others, batch)[1]


def check_one_step(model, expected, *data):
    loss, plain, sam = expected
    before = [v.numpy() for v in model.trainable_variables]
    history = model.fit(*data, batch_size=4, shuffle=False, verbose=0).history
    grads = [x - v.value for x, v in zip(before, model.trainable_variables, strict=True)]
    error, effect = (optax.tree.norm(optax.tree.sub(x, sam)) for x in (grads, plain))
    assert error < 0.01 * effect
    np.testing.assert_allclose(history["loss"], [loss], rtol=1e-4)
    assert "sparse_categorical_accuracy" in history  # The task's own choice of metric.


# Keras does not restore the optimizer of any task, since tasks have a `compile` of their own.
@pytest.mark.filterwarnings(
    "ignore:`compile\\(\\)` was not called", "ignore:Skipping variable loading"
)
def test_an_image_classifier(tmp_path):
    task = keras_hub.models.ImageClassifier.from_preset(
        "hf://timm/resnet18.a1_in1k", num_classes=3, activation=None
    )
    task.preprocessor.image_size = (64, 64)
    task.compile(keras.optimizers.SGD(1.0))
    images, labels = np.random.default_rng(0).uniform(0, 255, (4, 48, 48, 3)), np.arange(4) % 3
    task.evaluate(images, labels, verbose=0)
    expected = by_hand(task, task.preprocessor(images), labels, stride=2)

    model = SharpnessAwareMinimization(task, RHO, ascent_stride=2)
    np.testing.assert_array_equal(*(m.predict(images, verbose=0) for m in (model, task)))
    check_one_step(model, expected, images, labels)

    model.save(tmp_path / "model.keras")
    model.save_to_preset(str(tmp_path / "preset"))
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    preset = keras_hub.models.ImageClassifier.from_preset(str(tmp_path / "preset"))
    assert isinstance(loaded, SharpnessAwareMinimization) and type(preset) is type(task)
    for other in (loaded, preset):
        np.testing.assert_array_equal(*(m.predict(images, verbose=0) for m in (other, model)))


def test_a_causal_language_model():
    recipe = run_recipe("keras_hub", optax_sam=optax_sam)
    task = recipe["task"]
    assert recipe["model"].history.history["rho"][0] > 0
    texts = ["A flat minimum is a wide one.", "Yes.", "The loss fell, and then it rose.", "No, no."]

    model = SharpnessAwareMinimization(task, RHO)
    for m in (task, model):
        m.compile(keras.optimizers.SGD(1.0), sampler="greedy")
    prompt = "The capital of France"
    completion = model.generate(prompt, max_length=10)
    assert completion == task.generate(prompt, max_length=10) and len(completion) > len(prompt)
    task.evaluate(texts, verbose=0)
    check_one_step(model, by_hand(task, *task.preprocessor(texts)), texts)
