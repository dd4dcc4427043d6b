"""Saving and loading. `fixtures/keras` holds files of each format, and their next two epochs."""

import json
import pathlib
import pickle

import keras
import numpy as np
import pytest
from helpers import keras_models
from helpers.compare import flat
from helpers.keras_models import X, Y

import optax_sam
from optax_sam.keras import SharpnessAwareMinimization

FIXTURES = pathlib.Path(__file__).parents[1] / "fixtures" / "keras"
RECORDED = json.loads((FIXTURES / "two_more_epochs.json").read_text())
slow = pytest.mark.slow


def train(model):
    return model.fit(X, Y, batch_size=8, epochs=2, shuffle=False, verbose=0).history


def check_resumes(model, name):
    history, expected = train(model), RECORDED[name]
    assert history.keys() == expected["history"].keys()
    for key, values in history.items():
        np.testing.assert_allclose(values, expected["history"][key], rtol=1e-3, err_msg=key)
    np.testing.assert_allclose(flat(model.get_weights()), expected["weights"], atol=1e-5)


# One holds a model whose own optimizer was never used, of which Keras warns.
@pytest.mark.filterwarnings("ignore:Skipping variable loading for optimizer 'rm_sprop'")
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x == "shared_optimizer" else slow) for x in RECORDED]
)
def test_a_stored_file_resumes_and_is_saved_again(name, tmp_path):
    keras.saving.load_model(FIXTURES / f"{name}.keras").save(tmp_path / "again.keras")
    for path in (FIXTURES / f"{name}.keras", tmp_path / "again.keras"):
        model = keras.saving.load_model(path)
        assert isinstance(model, SharpnessAwareMinimization)
        check_resumes(model, name)


@slow
def test_weights_of_the_first_format_resume():
    model = SharpnessAwareMinimization(keras_models.nested(), optax_sam.auto_rho(0.5))
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse", metrics=["mae"])
    model.optimizer.build(model.trainable_variables)
    model.load_weights(FIXTURES / "automatic.weights.h5")
    check_resumes(model, "automatic")


MODELS = {
    "sequential": keras_models.nested,
    "functional": keras_models.functional,
    "built by fit": lambda: keras.Sequential([keras.layers.Dense(2)]),
    "subclass": keras_models.Scaled,
}


@slow
@pytest.mark.parametrize("compiled", ["wrapper", "model", "both"])
@pytest.mark.parametrize("kind", MODELS)
def test_a_run_resumes_bit_for_bit(kind, compiled, tmp_path):
    inner = MODELS[kind]()
    model = SharpnessAwareMinimization(inner, "auto")
    if compiled == "wrapper":
        model.compile("adam", "mse")
    else:
        inner.compile("adam", "mse")
    if compiled == "both":
        model.compile(inner.optimizer)
    train(model)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert train(loaded) == train(model)
    found, saved = (
        flat([x.numpy() for x in m.variables + m.optimizer.variables]) for m in (loaded, model)
    )
    np.testing.assert_array_equal(found, saved)


@pytest.mark.parametrize("kind", ["sequential", "subclass"])
def test_weights_files_go_both_ways(kind, tmp_path):
    models = [MODELS[kind]() for _ in range(3)]
    for model in models:
        model(X)
    first, sam, last = models[0], SharpnessAwareMinimization(models[1], "auto"), models[2]
    for source, target in [(first, sam), (sam, last)]:
        source.save_weights(tmp_path / "model.weights.h5")
        target.load_weights(tmp_path / "model.weights.h5")
        np.testing.assert_array_equal(flat(target.get_weights()), flat(first.get_weights()))


@slow
def test_copies_keep_the_model_and_the_radius():
    model = SharpnessAwareMinimization(keras_models.functional(), "auto")
    model.compile("sgd", "mse")
    unpickled = pickle.loads(pickle.dumps(model))
    twin = SharpnessAwareMinimization(keras.models.clone_model(model), "auto")
    twin.compile("sgd", "mse")
    twin.set_state_tree(model.get_state_tree("numpy_array"))
    twin.set_weights(model.get_weights())
    model.summary(print_fn=lambda line: None)
    assert train(unpickled) == train(twin) == train(model)


@slow
def test_an_interrupted_fit_is_restored_with_its_radius(tmp_path):
    def interrupt(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    def run(*callbacks):
        keras.utils.set_random_seed(0)
        model = SharpnessAwareMinimization(keras_models.functional(), "auto")
        model.compile("adam", "mse")
        model.fit(X, Y, epochs=4, shuffle=False, verbose=0, callbacks=list(callbacks))
        return flat([x.numpy() for x in model.variables])

    backup = keras.callbacks.BackupAndRestore
    with pytest.raises(KeyboardInterrupt):
        run(backup(str(tmp_path)), keras.callbacks.LambdaCallback(on_epoch_begin=interrupt))
    np.testing.assert_array_equal(run(backup(str(tmp_path))), run())
