"""GPT-2 in plain JAX, which loads distilgpt2: tied embeddings, and layers stacked under `scan`.

The pretrained model is by Hugging Face, distilled from OpenAI's GPT-2, under the Apache 2.0
licence.
"""

import json
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers

NAME = "distilbert/distilgpt2"
END = "<|endoftext|>"
# Each part of a layer has a weight and a bias. A matrix's sides are multiples of the width.
_NORMS = ("ln_1", "ln_2")
_MATRICES = {
    "attn.c_attn": (1, 3),
    "attn.c_proj": (1, 1),
    "mlp.c_fc": (1, 4),
    "mlp.c_proj": (4, 1),
}


class Pretrained(NamedTuple):
    """A model. The config and the parameters have Hugging Face's names."""

    config: dict
    params: dict
    tokenizer: tokenizers.Tokenizer


def load(name=NAME):
    """A GPT-2 model, by its name on the Hugging Face Hub."""
    config, weights, tokenizer = (
        huggingface_hub.hf_hub_download(name, file)
        for file in ("config.json", "model.safetensors", "tokenizer.json")
    )
    config = json.loads(Path(config).read_bytes())
    if config["model_type"] != "gpt2":
        raise ValueError(f"{name} is a {config['model_type']}, not a GPT-2. Try {NAME}.")
    saved = safetensors.numpy.load_file(weights)
    tensors = {key.removeprefix("transformer."): array for key, array in saved.items()}
    return Pretrained(config, _params(config, tensors), tokenizers.Tokenizer.from_file(tokenizer))


def tiny(texts, layers=2, width=16, positions=64):
    """A random model that knows the words of `texts`, for trying a program without a download."""
    words = [END, *sorted({word for text in texts for word in text.split()})]
    numbers = {word: number for number, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, END))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    config = {"n_layer": layers, "n_head": 2, "layer_norm_epsilon": 1e-5, "resid_pdrop": 0.1}
    config["eos_token_id"] = numbers[END]

    rng = np.random.default_rng(0)
    tables = {"wte.weight": len(words), "wpe.weight": positions}
    tensors = {name: rng.normal(0, 0.1, (rows, width)) for name, rows in tables.items()}
    for norm in ["ln_f", *(f"h.{i}.{name}" for i in range(layers) for name in _NORMS)]:
        tensors |= {f"{norm}.weight": np.ones(width), f"{norm}.bias": np.zeros(width)}
    for i in range(layers):
        for name, (rows, columns) in _MATRICES.items():
            tensors[f"h.{i}.{name}.weight"] = rng.normal(0, 0.1, (rows * width, columns * width))
            tensors[f"h.{i}.{name}.bias"] = np.zeros(columns * width)
    return Pretrained(config, _params(config, tensors), tokenizer)


def _params(config, tensors):
    def pair(name):
        return {part: tensors[f"{name}.{part}"] for part in ("weight", "bias")}

    layers = [
        {name: pair(f"h.{i}.{name}") for name in (*_NORMS, *_MATRICES)}
        for i in range(config["n_layer"])
    ]
    params = {name: tensors[f"{name}.weight"] for name in ("wte", "wpe")}
    params |= {"h": jax.tree.map(lambda *x: np.stack(x), *layers), "ln_f": pair("ln_f")}
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), params)


def tokenize(model, texts, length):
    """A batch of `tokens`, their `targets`, and a `mask` of the targets that are not padding.

    Each text follows the end-of-text token, and is cut or padded to `length` targets.
    """
    rows = np.full((len(texts), length + 1), model.config["eos_token_id"], np.int32)
    mask = np.zeros((len(texts), length), np.float32)
    for i, encoding in enumerate(model.tokenizer.compile().encode_batch(list(texts))):
        ids = encoding.ids[:length]
        rows[i, 1 : 1 + len(ids)], mask[i, : len(ids)] = ids, 1
    return {"tokens": rows[:, :-1], "targets": rows[:, 1:], "mask": mask}


def norm(config, x, w):
    return jax.nn.standardize(x, epsilon=config["layer_norm_epsilon"]) * w["weight"] + w["bias"]


def block(config, x, w, dropout=lambda x, place: x):
    """One layer, of attention and a feed-forward network, with the weights `w`."""

    def linear(x, w):
        return x @ w["weight"] + w["bias"]

    heads = linear(norm(config, x, w["ln_1"]), w["attn.c_attn"])
    q, k, v = jnp.split(heads.reshape(*x.shape[:2], 3 * config["n_head"], -1), 3, axis=2)
    attended = jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
    x = x + dropout(linear(attended, w["attn.c_proj"]), 1)
    wide = jax.nn.gelu(linear(norm(config, x, w["ln_2"]), w["mlp.c_fc"]))
    return x + dropout(linear(wide, w["mlp.c_proj"]), 2)


def hidden(config, params, tokens, key=None, unroll=False):
    """The last layer's output. A `key` turns on dropout, of the embeddings and the branches."""

    def dropout(x, place):
        if key is None:
            return x
        keep = 1 - config["resid_pdrop"]
        return x * jax.random.bernoulli(jax.random.fold_in(key, place), keep, x.shape) / keep

    def layer(x, numbered):
        number, w = numbered
        return block(config, x, w, lambda x, place: dropout(x, 2 * number + place)), None

    x = dropout(params["wte"][tokens] + params["wpe"][: tokens.shape[1]], 0)
    numbers = jnp.arange(len(params["h"]["ln_1"]["bias"]))
    x, _ = jax.lax.scan(layer, x, (numbers, params["h"]), unroll=unroll)
    return norm(config, x, params["ln_f"])


def logits(config, params, tokens, key=None, unroll=False):
    return hidden(config, params, tokens, key, unroll) @ params["wte"].T


def token_losses(config, params, batch, key=None):
    """The loss of each target of a batch from `tokenize`, and 0 for padding."""
    log_probabilities = jax.nn.log_softmax(logits(config, params, batch["tokens"], key))
    chosen = jnp.take_along_axis(log_probabilities, batch["targets"][..., None], -1)[..., 0]
    return -chosen * batch["mask"]
