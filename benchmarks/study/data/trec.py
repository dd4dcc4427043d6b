"""The TREC questions, labelled for Li and Roth (2002)."""

import numpy as np

from ..files import DataError
from ..task import Examples

CLASSES = ("ABBR", "DESC", "ENTY", "HUM", "LOC", "NUM")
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
