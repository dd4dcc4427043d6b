"""The fine-tuning example: its encoder, and resuming."""

import importlib
import pathlib

import jax
import numpy as np
import pytest
from flax import nnx

from examples import _minilm

# From BertModel of transformers 5.27.1, given the same tensors, without the row of the padding.
REFERENCE = [
    [-0.651025, -0.911427, -1.255103, 0.779099],
    [-0.664039, -0.933919, -1.261097, 0.810024],
    [-0.659661, -0.927294, -1.258625, 0.799858],
    [-0.649484, -0.919432, -1.250986, 0.782343],
    [-0.674173, -0.968538, -1.262484, 0.850415],
]


def test_the_encoder_matches_transformers():
    config, tensors, tokenizer = _minilm.tiny(["a b c d"])
    tokens = _minilm.tokenize(tokenizer, ["a d b c", "c b"], 3)
    assert tokens.tolist() == [[2, 5, 3], [4, 3, 0]]

    @jax.jit
    def encode(tokens):
        return _minilm.Classifier(config, tensors, 2, lora_rank=2, rngs=nnx.Rngs(0)).encode(tokens)

    np.testing.assert_allclose(np.asarray(encode(tokens))[tokens != 0], REFERENCE, atol=5e-6)


def test_another_architecture_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "roberta", "hidden_act": "gelu"}')
    with pytest.raises(_minilm.UnsupportedModel, match="model_type is 'roberta'"):
        _minilm.load(tmp_path)


@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_adapters(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(pathlib.Path(_minilm.__file__).parent)
    script = importlib.import_module("fine_tune")
    labels, texts = ["x", "y"] * 4, ["a b", "c", "b a a", "d c"] * 2
    pretrained, real_step, steps = _minilm.tiny(texts), script.train_step, []

    def step(*arguments):
        steps.append(None)
        if len(steps) == 6:
            raise KeyboardInterrupt
        return real_step(*arguments)

    def run(folder, *more):
        options = "--quick --lora 2 --steps 3 --batch-size 4 --length 3 --checkpoints"
        arguments = script.parse_arguments([*options.split(), str(tmp_path / folder), *more])
        return script.fine_tune(pretrained, labels, texts, arguments)

    monkeypatch.setattr(script, "train_step", step)
    monkeypatch.setattr(script, "SAVE_EVERY", 2)
    whole = run("whole")
    with pytest.raises(KeyboardInterrupt):
        run("stopped")
    resumed = run("stopped")
    assert len(steps) == 7
    jax.tree.map(np.testing.assert_array_equal, nnx.state(resumed), nnx.state(whole))
    assert np.any(whole.layers[0].value.lora.lora_b[...])
    frozen = pretrained.tensors["encoder.layer.0.attention.self.value.weight"]
    np.testing.assert_array_equal(whole.layers[0].value.kernel[...], frozen.T)
    with pytest.raises(SystemExit, match="another --learning-rate"):
        run("stopped", "--learning-rate", "1")
