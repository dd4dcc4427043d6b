"""An MLP on Fashion-MNIST."""

from ..data import fashion
from ..models import MLP
from ..task import Task

TASK = Task(
    "Fashion, MLP",
    fashion.load,
    lambda _, rngs: MLP((784, 128, 128, 10), rngs),
    learning_rate=2e-3,
    epochs=40,
    batch_size=64,
)
