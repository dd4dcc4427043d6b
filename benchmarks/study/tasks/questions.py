"""A classifier of the TREC questions, as bags of words."""

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer

from ..data import trec
from ..models import MLP
from ..task import Data, Examples, MLPTask, split

WORDS = 400


def load_words(sources):
    """Which of the training questions' commonest words each question holds."""
    questions = trec.read(sources.trec, "train")
    parts = split(questions, 1536, 1000, noise=0.3, noisy_validation=True)
    counter = CountVectorizer(max_features=WORDS, binary=True, dtype=np.float32)
    counter.fit(parts[0].inputs)
    return Data(*(Examples(counter.transform(texts).toarray(), labels) for texts, labels in parts))


TASKS = {
    "words_noisy": MLPTask(
        "TREC, bag of words, noisy",
        load_words,
        lambda rngs: MLP((WORDS, 64, 64, len(trec.CLASSES)), rngs),
        epochs=40,
        batch_size=64,
    ),
}
