"""Language models on the text of the TREC questions: some overfit it, and some see it once."""

from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from examples import _gpt2

from ..data import trec
from ..models import MLP, Transformer
from ..task import CROSS_ENTROPY, Data, Examples, MLPTask, Task

ASCII, CONTEXT, LENGTH = 128, 6, 16
_GPT2_CONFIG = "n_head", "layer_norm_epsilon", "resid_pdrop"


class NextCharacter(nnx.Module):
    """An MLP that predicts one character from the few before it."""

    def __init__(self, _, rngs):
        self.embed = nnx.Embed(ASCII, 16, rngs=rngs)
        self.mlp = MLP((CONTEXT * 16, 128, ASCII), rngs)

    def __call__(self, characters, rngs=None):
        return self.mlp(4 * self.embed(characters))


class CharacterTransformer(nnx.Module):
    def __init__(self, _, rngs, width=48):
        self.embed = nnx.Embed(ASCII, width, rngs=rngs)
        self.transformer = Transformer(LENGTH, width, causal=True, rngs=rngs)
        self.head = nnx.Linear(width, ASCII, rngs=rngs)

    def __call__(self, characters, rngs=None):
        return self.head(self.transformer(self.embed(characters)))


class GPT2(nnx.Module):
    """Its layers are held apart and unrolled, which saves a CPU from copying their weights."""

    def __init__(self, pretrained, rngs):
        config, params = pretrained
        self.config = tuple((name, config[name]) for name in _GPT2_CONFIG)
        layers = [jax.tree.map(itemgetter(i), params["h"]) for i in range(config["n_layer"])]
        self.params = nnx.data(jax.tree.map(nnx.Param, params | {"h": layers}))

    def __call__(self, tokens, rngs=None):
        key = None if rngs is None else rngs.dropout()
        params = nnx.as_pure(self.params)
        params |= {"h": jax.tree.map(lambda *layers: jnp.stack(layers), *params["h"])}
        return _gpt2.logits(dict(self.config), params, tokens, key, unroll=True)


def _characters(sources):
    text = trec.read_text(sources.trec).encode("ascii", "replace")
    return np.frombuffer(text, np.uint8).astype(np.int32)


def _windows(tokens, length, every, sizes):
    """Windows to train, to validate and to test on, from successive parts of the text."""
    windows = np.lib.stride_tricks.sliding_window_view(tokens, length + 1)[::every]
    return np.split(windows, np.cumsum(sizes))[:3]


def load_contexts(sources, train_size):
    parts = _windows(_characters(sources), CONTEXT, 1, (train_size, 3000, 20_000))
    return Data(*(Examples(part[:, :-1], part[:, -1]) for part in parts))


def _shifted(parts):
    return (Examples(part[:, :-1], part[:, 1:]) for part in parts)


def load_sequences(sources, train_size):
    parts = _windows(_characters(sources), LENGTH, LENGTH, (train_size, 200, 1600))
    return Data(*_shifted(parts))


def load_for_gpt2(sources):
    """The vocabulary is cut to the text's own tokens, which halves the time of a run."""
    config, params, tokenizer = _gpt2.load()
    (encoding,) = tokenizer.compile().encode_batch([trec.read_text(sources.trec)])
    sizes = 80, 48, 192
    used, tokens = np.unique(encoding.ids[: sum(sizes) * LENGTH + 1], return_inverse=True)
    params |= {"wte": params["wte"][used], "wpe": params["wpe"][:LENGTH]}
    parts = _windows(tokens.astype(np.int32), LENGTH, LENGTH, sizes)
    return Data(*_shifted(parts), pretrained=(config, params))


_task = partial(Task, objective=CROSS_ENTROPY)
_mlp_task = partial(MLPTask, objective=CROSS_ENTROPY)
TASKS = {
    "next_character": _mlp_task(
        "Characters, MLP", partial(load_contexts, train_size=3072), NextCharacter, 40, 64
    ),
    "next_character_once": _mlp_task(
        "Characters, MLP, one pass", partial(load_contexts, train_size=96_000), NextCharacter, 1, 64
    ),
    "characters": _task(
        "Characters, transformer",
        partial(load_sequences, train_size=512),
        CharacterTransformer,
        epochs=100,
        batch_size=32,
    ),
    "characters_once": _task(
        "Characters, transformer, one pass",
        partial(load_sequences, train_size=4096),
        CharacterTransformer,
        epochs=1,
        batch_size=8,
    ),
    "distilgpt2": _task(
        "Questions, distilgpt2",
        load_for_gpt2,
        GPT2,
        epochs=10,
        batch_size=16,
        optimizer=optax.adamw,
        learning_rate=5e-5,
        validations=10,
    ),
}
