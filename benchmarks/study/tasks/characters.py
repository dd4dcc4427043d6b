"""A small transformer that predicts the next character of the TREC questions."""

import numpy as np
from flax import nnx

from ..data import trec
from ..models import Transformer
from ..task import CROSS_ENTROPY, Data, Examples, Task

LENGTH, WIDTH, ASCII = 16, 48, 128
WINDOWS = 1024, 1000, 3000  # To train, to validate and to test.


class LanguageModel(nnx.Module):
    def __init__(self, _, rngs):
        self.embed = nnx.Embed(ASCII, WIDTH, rngs=rngs)
        self.transformer = Transformer(LENGTH, WIDTH, causal=True, rngs=rngs)
        self.head = nnx.Linear(WIDTH, ASCII, rngs=rngs)

    def __call__(self, characters, rngs=None):
        return self.head(self.transformer(self.embed(characters)))


def load(sources):
    text = "\n".join(trec.read(sources.trec, "train").inputs).encode("ascii", "replace")
    characters = np.frombuffer(text, np.uint8).astype(np.int32)
    windows = np.lib.stride_tricks.sliding_window_view(characters, LENGTH + 1)[::LENGTH]
    parts = np.split(windows, np.cumsum(WINDOWS))[:3]
    return Data(*(Examples(part[:, :-1], part[:, 1:]) for part in parts))


TASK = Task(
    "Characters, transformer",
    load,
    LanguageModel,
    learning_rate=8e-3,
    epochs=14,
    batch_size=32,
    objective=CROSS_ENTROPY,
    validations=7,
)
