"""The TREC questions, labelled for Li and Roth (2002), and MiniLM's encoding of them."""

import numpy as np

from examples import _minilm

from ..files import DataError
from ..task import Data, Examples, split

CLASSES = ("ABBR", "DESC", "ENTY", "HUM", "LOC", "NUM")
TRAIN_SIZE, VALIDATION_SIZE, EXTRA_TEST_SIZE = 384, 300, 500
# The first words tell a question's class, and the cost of a step is that of its tokens.
LENGTH, LAYERS = 10, 2
_FIX = "Give --trec a folder with trec_train.label and trec_test.label: see docs/study.md."


def read(folder, part):
    """The questions of "train" or "test", and their coarse classes."""
    if folder is None:
        raise DataError(f"The tasks on text have no data. {_FIX}")
    path = folder / f"trec_{part}.label"
    try:
        lines = path.read_text(encoding="latin-1").split("\n")
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}. {_FIX}") from None
    questions, labels = [], []
    for number, line in enumerate(lines, 1):
        if not (words := line.split()):
            continue
        coarse = words[0].partition(":")[0]
        if coarse not in CLASSES or len(words) == 1:
            raise DataError(
                f"Line {number} of {path} must be a class and a question, as in 'HUM:desc Who was "
                f"Galileo ?', got {line!r}. {_FIX}"
            )
        questions.append(" ".join(words[1:]))
        labels.append(CLASSES.index(coarse))
    needed = {"train": 2000, "test": 1}[part]
    if len(labels) < needed:
        raise DataError(f"{path} has {len(labels)} questions, but {needed} are needed. {_FIX}")
    return Examples(np.array(questions), np.array(labels, np.int32))


def read_text(folder):
    """The training questions, one to a line."""
    return "\n".join(read(folder, "train").inputs)


def load_for_minilm(sources, noise=0.0):
    """Tokens, and the encoder's first layers with only the embeddings of those tokens."""
    train, validation, rest = split(read(sources.trec, "train"), TRAIN_SIZE, VALIDATION_SIZE, noise)
    # The official 500 are too few to tell methods apart.
    pairs = zip(read(sources.trec, "test"), rest, strict=True)
    test = Examples(
        *(np.concatenate([official, more[:EXTRA_TEST_SIZE]]) for official, more in pairs)
    )

    config, tensors, tokenizer = _minilm.load()
    parts = [
        Examples(_minilm.tokenize(tokenizer, questions.tolist(), LENGTH), labels)
        for questions, labels in (train, validation, test)
    ]
    used = np.union1d(np.concatenate([part.inputs for part in parts]), [_minilm.PADDING])
    for table, rows in {"word": used, "position": np.arange(LENGTH)}.items():
        name = f"embeddings.{table}_embeddings.weight"
        tensors[name] = tensors[name][rows]
    parts = [part._replace(inputs=np.searchsorted(used, part.inputs)) for part in parts]
    return Data(*parts, pretrained=({**config, "num_hidden_layers": LAYERS}, tensors))
