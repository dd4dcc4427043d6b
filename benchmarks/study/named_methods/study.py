"""Tunes each method and repeats it over seeds. Every finished run is a file, so it resumes."""

import dataclasses
import functools
import hashlib
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..data import idx
from ..files import read_json, write_json
from .methods import METHODS, SAM_FAMILY
from .training import MODELS, Settings, Trainer

NOISE_LEVELS = (0.0, 0.4)
SEEDS = (0, 1, 2)
TRIALS = 5


class Result(NamedTuple):
    """One method on one model at one level of noise."""

    value: float
    at_edge: bool  # No larger value was tried, or no smaller one.
    runs: list[dict]  # One for each seed.
    judged_at: str  # "last" or "best" epoch.

    def of_seeds(self, field, epoch=None):
        return np.array([run[epoch or self.judged_at][field] for run in self.runs])


def tune(score, first_guess, trials):
    """The scores of `trials` values: doubles or halves towards the best, then closes in on it."""
    scores = {value: score(value) for value in (first_guess, first_guess / 2, first_guess * 2)}
    while len(scores) < trials:
        values, best = sorted(scores), max(scores, key=scores.get)
        place = values.index(best)
        if place == 0:
            value = best / 2
        elif place == len(values) - 1:
            value = best * 2
        else:
            neighbour = max(values[place - 1], values[place + 1], key=scores.get)
            value = math.sqrt(best * neighbour)
        scores[value] = score(value)
    return scores


@dataclasses.dataclass(frozen=True)
class Study:
    """The runs of one model."""

    model: str
    settings: Settings
    data: Path
    output: Path

    def open(self):
        """Checks the data, and that the saved runs were made from it with these settings."""
        digest = hashlib.sha256()
        for examples in idx.read_folder(self.data):
            for array in examples:
                digest.update(array.tobytes())
        wanted = {**dataclasses.asdict(self.settings), "data": digest.hexdigest()}
        path = self.output / self.model / "settings.json"
        if not path.exists():
            write_json(path, wanted)
        saved = read_json(path)
        if changed := [name for name in wanted if saved.get(name) != wanted[name]]:
            raise idx.DataError(
                f"The runs in {path.parent} were made with other {' and '.join(changed)}. Delete "
                "that folder, or choose another --output."
            )

    def results(self, name):
        """The method's result at each level of noise. Trains only the runs that are not saved."""
        method = METHODS[name]
        trainer = Trainer(MODELS[self.model], method, self.settings)
        examples = functools.cache(lambda: idx.read_folder(self.data))
        # Rows of Adam that differ only in how a run is chosen share their runs.
        folder = name if name in SAM_FAMILY else f"adam_{trainer.epochs}_epochs"
        judged_at = "best" if method.stops_early else "last"

        def run(value, noise, seed):
            path = self.output / self.model / folder / f"noise{noise}_{value:.6g}_seed{seed}.json"
            if not path.exists():
                write_json(path, trainer.run(value, noise, seed, *examples()))
            return read_json(path)

        def result(noise, value):
            def on_validation(value):
                return run(value, noise, SEEDS[0])[judged_at]["validation"]

            at_edge = False
            if method.tuned:
                scores = tune(on_validation, value, TRIALS)
                value = max(scores, key=scores.get)
                at_edge = value in (min(scores), max(scores))
            return Result(value, at_edge, [run(value, noise, seed) for seed in SEEDS], judged_at)

        guesses = zip(NOISE_LEVELS, method.first_guess, strict=True)
        return {noise: result(noise, guess) for noise, guess in guesses}


def finalists(results):
    """Plain SAM, and its family's best on the validation data at each level of noise."""
    winners = [
        max(SAM_FAMILY, key=lambda name: results[name][noise].of_seeds("validation").mean())
        for noise in NOISE_LEVELS
    ]
    return [name for name in SAM_FAMILY if name in ("sam", *winners)]
