"""A small vision transformer on Fashion-MNIST, with 16 patches of 7 by 7 pixels."""

from flax import nnx

from ..data import fashion
from ..models import Transformer
from ..task import Task

WIDTH = 32


class ViT(nnx.Module):
    def __init__(self, _, rngs):
        self.embed = nnx.Linear(7 * 7, WIDTH, rngs=rngs)
        self.transformer = Transformer(16, WIDTH, causal=False, rngs=rngs)
        self.head = nnx.Linear(WIDTH, 10, rngs=rngs)

    def __call__(self, images, rngs=None):
        patches = images.reshape(-1, 4, 7, 4, 7).swapaxes(2, 3).reshape(-1, 16, 7 * 7)
        return self.head(self.transformer(self.embed(patches)).mean(axis=1))


TASK = Task(
    "Fashion, ViT", fashion.load, ViT, learning_rate=1e-2, epochs=15, batch_size=64, validations=5
)
