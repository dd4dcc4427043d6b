"""MiniLM fine-tuned in full on the TREC questions, with 30% of the labels drawn at random."""

import functools

from examples._minilm import Classifier

from ..data import trec
from ..task import Task

TASK = Task(
    "TREC, MiniLM, noisy",
    functools.partial(trec.load_for_minilm, noise=0.3),
    lambda pretrained, rngs: Classifier(*pretrained, len(trec.CLASSES), rngs=rngs),
    learning_rate=4e-4,
    epochs=4,
    batch_size=16,
    validations=4,
)
