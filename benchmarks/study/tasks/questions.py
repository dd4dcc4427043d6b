"""Classifiers of the TREC questions: a bag of words, and a pretrained MiniLM."""

from functools import partial

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer

from examples._minilm import LORA_AND_HEAD, Classifier

from ..data import trec
from ..models import MLP
from ..task import Data, Examples, MLPTask, Task, split

WORDS = 400


def load_words(sources):
    """Which of the training questions' commonest words each question holds."""
    questions = trec.read(sources.trec, "train")
    parts = split(questions, 1536, 1000, noise=0.3, noisy_validation=True)
    counter = CountVectorizer(max_features=WORDS, binary=True, dtype=np.float32)
    counter.fit(parts[0].inputs)
    return Data(*(Examples(counter.transform(texts).toarray(), labels) for texts, labels in parts))


def minilm(pretrained, rngs, **options):
    return Classifier(*pretrained, len(trec.CLASSES), rngs=rngs, **options)


TASKS = {
    "words_noisy": MLPTask(
        "TREC, bag of words, noisy",
        load_words,
        lambda _, rngs: MLP((WORDS, 64, 64, len(trec.CLASSES)), rngs),
        epochs=40,
        batch_size=64,
    ),
    "minilm_noisy": Task(
        "TREC, MiniLM, noisy",
        partial(trec.load_for_minilm, noise=0.3),
        minilm,
        epochs=10,
        batch_size=16,
        learning_rate=2e-4,
        validations=10,
    ),
    "minilm_lora": Task(
        "TREC, MiniLM, LoRA",
        trec.load_for_minilm,
        partial(minilm, lora_rank=8),
        epochs=20,
        batch_size=16,
        trained=LORA_AND_HEAD,
        validations=10,
    ),
}
