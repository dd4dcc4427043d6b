"""A convolutional network with BatchNorm on Fashion-MNIST."""

from ..data import fashion
from ..models import CNN
from ..task import Task

TASK = Task(
    "Fashion, CNN",
    fashion.load,
    lambda _, rngs: CNN(rngs),
    learning_rate=8e-3,
    epochs=16,
    batch_size=64,
    validations=4,
)
