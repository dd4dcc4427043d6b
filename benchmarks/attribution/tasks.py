"""The models, their data, and how they are trained.

The defaults of `optax_sam.attribution` were chosen on `mlp`, `language` and `load` alone.
"""

import collections
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.study.data import ett, idx

QUERIES = 100
VOCABULARY, LENGTH, WIDTH, LAYERS, HEADS = 200, 12, 24, 2, 2
WRONG_SHARE = 0.1


class Task(NamedTuple):
    init: Callable  # Of a key.
    loss_fn: Callable  # Of the parameters, a batch and, in training, a key for dropout.
    train: dict
    queries: dict
    optimizer: optax.GradientTransformation
    epochs: int
    batch_size: int
    subsets: int = 64
    runs: int = 2  # On each subset.
    wrong: np.ndarray | None = None  # Which labels were spoiled.


def rows(data, chosen):
    return {name: x[chosen] for name, x in data.items()}


def _layers(key, *shapes):
    """Weights and biases, drawn as PyTorch draws them."""

    def layer(key, shape):
        bound = np.prod(shape[:-1]) ** -0.5
        w, b = jax.random.split(key)
        return {
            "w": jax.random.uniform(w, shape, minval=-bound, maxval=bound),
            "b": jax.random.uniform(b, shape[-1:], minval=-bound, maxval=bound),
        }

    return list(map(layer, jax.random.split(key, len(shapes)), shapes))


def _perceptron(params, x, key=None):
    for depth, layer in enumerate(params[:-1]):
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
        if key is not None:
            x = x * jax.random.bernoulli(jax.random.fold_in(key, depth), 0.9, x.shape) / 0.9
    return x @ params[-1]["w"] + params[-1]["b"]


def _cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def standardised(images):
    return (images / np.float32(255) - 0.286) / 0.353


def halved(images):
    return images.reshape(-1, 14, 2, 14, 2, 1).mean((2, 4))


def cnn_logits(params, x):
    layout = "NHWC", "HWIO", "NHWC"
    for layer in params[:-1]:
        x = jax.lax.conv_general_dilated(x, layer["w"], (2, 2), "VALID", None, None, layout)
        x = jax.nn.relu(x + layer["b"])
    return _perceptron(params[-1:], x.reshape(len(x), -1))


def _fashion(sources, size, prepare):
    return (
        {"x": prepare(standardised(images[:count])), "y": np.int32(y[:count])}
        for (images, y), count in zip(
            idx.read_folder(sources.fashion), (size, QUERIES), strict=True
        )
    )


def mlp(sources):
    """The recipe of dattri's benchmark: 784-128-64-10 with dropout, on 5,000 images."""

    def init(key):
        return _layers(key, *itertools.pairwise((784, 128, 64, 10)))

    def loss_fn(params, batch, key=None):
        return _cross_entropy(_perceptron(params, batch["x"], key), batch["y"]).mean()

    data = _fashion(sources, 5000, lambda x: x.reshape(-1, 784))
    return Task(init, loss_fn, *data, optax.sgd(0.01, 0.9), epochs=50, batch_size=64, runs=1)


def cnn(sources):
    """Two convolutions and a dense layer, on 2,000 images at half their resolution."""

    def init(key):
        return _layers(key, (4, 4, 1, 12), (3, 3, 12, 24), (96, 10))

    def loss_fn(params, batch, key=None):
        return _cross_entropy(cnn_logits(params, batch["x"]), batch["y"]).mean()

    data = _fashion(sources, 2000, halved)
    return Task(init, loss_fn, *data, optax.adamw(3e-3, weight_decay=0.01), 20, batch_size=50)


def wrong_labels(sources):
    """The same network, with a tenth of its labels changed to another class."""
    task, rng = cnn(sources), np.random.default_rng(0)
    labels = task.train["y"]
    wrong = rng.permutation(len(labels)) < WRONG_SHARE * len(labels)
    labels = np.int32(labels + wrong * rng.integers(1, 10, len(labels))) % 10
    return task._replace(train=task.train | {"y": labels}, wrong=wrong)


def _forecast(sources, column, widths, optimizer, epochs):
    """One of ETTh1's seven series six hours ahead, from four hours of them all."""
    table = ett.read(sources.etth1, 17420)
    table = (table - table.mean(0)) / table.std(0)
    # The stride keeps any two examples from sharing an hour.
    starts = np.random.default_rng(0).permutation(np.arange(0, len(table) - 10, 11))
    past = table[starts[:, None] + np.arange(4)].reshape(-1, 28)
    data = {"x": past, "y": table[starts + 9, column]}

    def init(key):
        return _layers(key, *itertools.pairwise((28, *widths, 1)))

    def loss_fn(params, batch, key=None):
        return jnp.mean((_perceptron(params, batch["x"])[:, 0] - batch["y"]) ** 2)

    data = rows(data, np.s_[QUERIES : QUERIES + 1400]), rows(data, np.s_[:QUERIES])
    return Task(init, loss_fn, *data, optimizer, epochs, batch_size=50, runs=3)


def load(sources):
    """An electricity transformer's load."""
    return _forecast(sources, 0, (48, 48), optax.adamw(2e-3, weight_decay=0.01), epochs=20)


def temperature(sources):
    """Its oil's temperature, by a deeper network and another optimizer."""
    return _forecast(sources, 6, (64, 32, 32), optax.sgd(0.01, 0.9), epochs=40)


def _decoder(params, tokens):
    def norm(x, scale):
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5) * scale

    def layer(x, w):
        heads = (norm(x, w["norm1"]) @ w["qkv"]).reshape(*x.shape[:2], 3 * HEADS, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
        x = x + attended.reshape(x.shape) @ w["out"]
        return x + jax.nn.relu(norm(x, w["norm2"]) @ w["up"]) @ w["down"], None

    x, _ = jax.lax.scan(layer, params["embed"][tokens] + params["places"], params["layers"])
    return norm(x, params["norm"]) @ params["embed"].T


def language(sources):
    """A decoder with tied embeddings and scanned layers, on 1,024 TREC questions."""
    lines = (sources.trec / "trec_train.label").read_text("latin-1").lower().splitlines()
    questions = [line.split()[1:] for line in lines[: QUERIES + 1024]]
    common = collections.Counter(itertools.chain(*questions)).most_common(VOCABULARY - 2)
    numbers = {word: number for number, (word, _) in enumerate(common, start=2)}
    text = np.zeros((len(questions), LENGTH + 1), np.int32)  # 0 begins and pads; 1 is a rare word.
    for row, words in zip(text, questions, strict=True):
        row[1 : 1 + len(words)] = [numbers.get(word, 1) for word in words[:LENGTH]]
    data = {"x": text[:, :-1], "y": text[:, 1:]}

    def init(key):
        keys = iter(jax.random.split(key, 6))
        sides = {"qkv": (1, 3), "out": (1, 1), "up": (1, 2), "down": (2, 1)}
        layers = {
            name: 0.1 * jax.random.normal(next(keys), (LAYERS, m * WIDTH, n * WIDTH))
            for name, (m, n) in sides.items()
        }
        return {
            "embed": 0.1 * jax.random.normal(next(keys), (VOCABULARY, WIDTH)),
            "places": 0.1 * jax.random.normal(next(keys), (LENGTH, WIDTH)),
            "layers": layers | {name: jnp.ones((LAYERS, WIDTH)) for name in ("norm1", "norm2")},
            "norm": jnp.ones(WIDTH),
        }

    def loss_fn(params, batch, key=None):
        losses = _cross_entropy(_decoder(params, batch["x"]), batch["y"])
        return jnp.mean(losses * (batch["y"] > 0))

    data = rows(data, np.s_[QUERIES:]), rows(data, np.s_[:QUERIES])
    return Task(init, loss_fn, *data, optax.adamw(5e-3, weight_decay=0.1), 12, batch_size=32)


TASKS = {task.__name__: task for task in (mlp, language, load, cnn, temperature, wrong_labels)}
