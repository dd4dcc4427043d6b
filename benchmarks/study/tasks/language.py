"""A language model that sees the text of the TREC questions once, and so cannot overfit it."""

import numpy as np
from flax import nnx

from ..data import trec
from ..models import Transformer
from ..task import CROSS_ENTROPY, Data, Examples, Task

ASCII, LENGTH = 128, 16


class CharacterTransformer(nnx.Module):
    def __init__(self, rngs, width=48):
        self.embed = nnx.Embed(ASCII, width, rngs=rngs)
        self.transformer = Transformer(LENGTH, width, rngs)
        self.head = nnx.Linear(width, ASCII, rngs=rngs)

    def __call__(self, characters, rngs=None):
        return self.head(self.transformer(self.embed(characters)))


def load(sources, sizes=(4096, 200, 1600)):
    """Windows to train, to validate and to test on, from successive stretches of the text."""
    text = trec.read_text(sources.trec).encode("ascii", "replace")
    characters = np.frombuffer(text, np.uint8).astype(np.int32)
    windows = np.lib.stride_tricks.sliding_window_view(characters, LENGTH + 1)[::LENGTH]
    return Data(*(Examples(x[:, :-1], x[:, 1:]) for x in np.split(windows, np.cumsum(sizes))[:3]))


TASKS = {
    "characters_once": Task(
        "Characters, transformer, one pass", load, CharacterTransformer, 1, 8, CROSS_ENTROPY
    )
}
