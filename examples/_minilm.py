"""A BERT encoder in NNX that loads all-MiniLM-L6-v2, with a head that classifies a text.

The pretrained model is by the Sentence Transformers project, under the Apache 2.0 licence.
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
from flax import nnx

NAME = "sentence-transformers/all-MiniLM-L6-v2"
PADDING = 0
LORA_AND_HEAD = nnx.Any(nnx.LoRAParam, nnx.PathContains("head"))
_ARCHITECTURE = {"model_type": "bert", "hidden_act": "gelu", "position_embedding_type": "absolute"}


class UnsupportedModel(Exception):
    """A model that this encoder would compute wrongly."""


class Pretrained(NamedTuple):
    """A model's files. The config and the tensors have Hugging Face's names."""

    config: dict
    tensors: dict[str, np.ndarray]
    tokenizer: tokenizers.Tokenizer


def load(name=NAME):
    """A BERT model from a folder, or by its name on the Hugging Face Hub."""

    def file(filename):
        if Path(name).is_dir():
            return Path(name) / filename
        return Path(huggingface_hub.hf_hub_download(name, filename))

    config = json.loads(file("config.json").read_bytes())
    for key, needed in _ARCHITECTURE.items():
        if config.get(key, needed) != needed:
            raise UnsupportedModel(
                f"{name} cannot be used: its {key} is {config[key]!r}, not {needed!r}. Choose a "
                f"BERT encoder, such as {NAME}."
            )
    saved = safetensors.numpy.load_file(file("model.safetensors"))
    tensors = {_usual_name(key): array.astype(np.float32) for key, array in saved.items()}
    return Pretrained(config, tensors, tokenizers.Tokenizer.from_file(str(file("tokenizer.json"))))


def _usual_name(key):
    """A model saved with a head has a prefix, and the first BERTs name their norms in Greek."""
    return key.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias")


def tiny(texts, layers=1, width=4, positions=32):
    """A random model that knows the words of `texts`, for trying a program without a download."""
    words = ["[PAD]", "[UNK]", *sorted({word for text in texts for word in text.split()})]
    numbers = {word: number for number, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tables = {"word": len(words), "position": positions, "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings.weight": (n, width) for name, n in tables.items()}
    norms, matrices = ["embeddings.LayerNorm"], []
    for layer in (f"encoder.layer.{i}" for i in range(layers)):
        norms += [f"{layer}.{name}output.LayerNorm" for name in ("attention.", "")]
        matrices += [f"{layer}.attention.self.{name}" for name in ("query", "key", "value")]
        matrices += [f"{layer}.{n}.dense" for n in ("attention.output", "intermediate", "output")]
    shapes |= {
        f"{name}.{part}": (width,) for name in norms + matrices for part in ("weight", "bias")
    }
    shapes |= {f"{name}.weight": (width, width) for name in matrices}
    rng = np.random.default_rng(0)
    tensors = {name: rng.normal(size=shapes[name]).astype(np.float32) for name in sorted(shapes)}
    config = {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "max_position_embeddings": positions,
        "layer_norm_eps": 1e-12,
        "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1,
    }
    return Pretrained(config, tensors, tokenizer)


def tokenize(tokenizer, texts, length):
    """A row of `length` tokens for each text, cut or padded at its end."""
    encodings = tokenizer.compile().encode_batch(
        texts,
        padding=tokenizers.Padding(length=length, pad_id=PADDING),
        truncation=tokenizers.Truncation(length),
    )
    return np.array([encoding.ids for encoding in encodings], np.int32)


def _given(array):
    return lambda *_: jnp.asarray(array)


class _Loader(NamedTuple):
    """Makes NNX layers that start from the tensors whose names begin with `prefix`."""

    config: dict
    tensors: dict
    rngs: nnx.Rngs
    prefix: str = ""

    def _tensor(self, name, part):
        return self.tensors[f"{self.prefix}{name}.{part}"]

    def embed(self, name):
        table = self._tensor(name, "weight")
        return nnx.Embed(*table.shape, embedding_init=_given(table), rngs=self.rngs)

    def linear(self, name, lora_rank=0):
        kernel, bias = self._tensor(name, "weight").T, self._tensor(name, "bias")
        options = {"kernel_init": _given(kernel), "bias_init": _given(bias), "rngs": self.rngs}
        if lora_rank:
            return nnx.LoRALinear(*kernel.shape, lora_rank=lora_rank, **options)
        return nnx.Linear(*kernel.shape, **options)

    def norm(self, name):
        return nnx.LayerNorm(
            self.config["hidden_size"],
            epsilon=self.config["layer_norm_eps"],
            scale_init=_given(self._tensor(name, "weight")),
            bias_init=_given(self._tensor(name, "bias")),
            rngs=self.rngs,
        )


def _dropout(x, rate, rngs):
    return nnx.Dropout(rate)(x, deterministic=rngs is None, rngs=rngs)


class Layer(nnx.Module):
    def __init__(self, loader, lora_rank):
        self.heads = loader.config["num_attention_heads"]
        self.attention_dropout = loader.config["attention_probs_dropout_prob"]
        self.dropout = loader.config["hidden_dropout_prob"]
        self.query = loader.linear("attention.self.query", lora_rank)
        self.key = loader.linear("attention.self.key")
        self.value = loader.linear("attention.self.value", lora_rank)
        self.mix = loader.linear("attention.output.dense")
        self.attention_norm = loader.norm("attention.output.LayerNorm")
        self.widen = loader.linear("intermediate.dense")
        self.narrow = loader.linear("output.dense")
        self.output_norm = loader.norm("output.LayerNorm")

    def __call__(self, x, present, rngs):
        shape = (*x.shape[:2], self.heads, -1)
        q, k, v = (project(x).reshape(shape) for project in (self.query, self.key, self.value))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
        attention = jax.nn.softmax(scores, where=present[:, None, None, :])
        attention = _dropout(attention, self.attention_dropout, rngs)
        mixed = self.mix(jnp.einsum("bhqk,bkhd->bqhd", attention, v).reshape(x.shape))
        x = self.attention_norm(x + _dropout(mixed, self.dropout, rngs))
        hidden = self.narrow(jax.nn.gelu(self.widen(x), approximate=False))
        return self.output_norm(x + _dropout(hidden, self.dropout, rngs))


class Classifier(nnx.Module):
    """The encoder, the mean over a text's tokens, and a new linear head.

    A `lora_rank` adds adapters to the queries and values. Dropout is on in a call given `rngs`.
    """

    def __init__(self, config, tensors, classes, *, lora_rank=0, rngs):
        loader = _Loader(config, tensors, rngs)
        self.dropout = config["hidden_dropout_prob"]
        self.words = loader.embed("embeddings.word_embeddings")
        self.positions = loader.embed("embeddings.position_embeddings")
        self.segments = loader.embed("embeddings.token_type_embeddings")
        self.norm = loader.norm("embeddings.LayerNorm")
        self.layers = nnx.List(
            Layer(loader._replace(prefix=f"encoder.layer.{i}."), lora_rank)
            for i in range(config["num_hidden_layers"])
        )
        small = nnx.initializers.normal(0.02)
        self.head = nnx.Linear(config["hidden_size"], classes, kernel_init=small, rngs=rngs)

    def encode(self, tokens, rngs=None):
        places = jnp.arange(tokens.shape[1])[None]
        x = self.words(tokens) + self.positions(places) + self.segments(jnp.zeros_like(places))
        x = _dropout(self.norm(x), self.dropout, rngs)
        for layer in self.layers:
            x = layer(x, tokens != PADDING, rngs)
        return x

    def __call__(self, tokens, rngs=None):
        pooled = self.encode(tokens, rngs).mean(axis=1, where=(tokens != PADDING)[..., None])
        return self.head(_dropout(pooled, self.dropout, rngs))
