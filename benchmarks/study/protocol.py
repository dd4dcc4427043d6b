"""Tunes a task's base optimizer, then adds SAM to it. Each run is a file, so the study resumes."""

import functools
import hashlib
from typing import NamedTuple

import jax
import numpy as np

import optax_sam

from . import automatic
from .files import read_json, write_json
from .training import Trainer

SEEDS = (0, 1, 2)
DEFAULT_RHO = 0.05
RADII = (DEFAULT_RHO, 0.1, 0.2, 0.4)
MOST_TRIALS = 9


class Setting(NamedTuple):
    method: str  # "base", "sam", or the name of an automatic method.
    learning_rate: float
    value: float = 0.0  # The radius of "sam", or the strength of an automatic method.
    length: int = 1  # In multiples of the task's epochs.


class Result(NamedTuple):
    setting: Setting
    runs: list[dict]  # One for each seed.

    def of_seeds(self, field):
        return np.array([run[field] for run in self.runs])


def search(score, values):
    """The values tried, best first. They are doubled or halved while the best is at an end."""
    scores = {value: score(value) for value in values}
    while True:
        best, *rest = sorted(scores, key=scores.get, reverse=True)
        if min(rest) < best < max(rest) or len(scores) >= MOST_TRIALS:
            return [best, *rest]
        value = best * 2 if best == max(scores) else best / 2
        scores[value] = score(value)


class TaskStudy:
    """The runs of one task, saved in a folder whose name changes with its data and its sizes."""

    def __init__(self, name, task, sources, output):
        self.task = task
        self.trainer = Trainer(task, task.load(sources))
        shapes = [leaf.shape for leaf in jax.tree.leaves(self.trainer.shapes)]
        digest = hashlib.sha256(
            f"{task.epochs, task.batch_size, task.validations, shapes}".encode()
        )
        for array in jax.tree.leaves(self.trainer.data[:3]):
            digest.update(np.ascontiguousarray(array))
        self.folder = output / f"{name}_{digest.hexdigest()[:8]}"

    def run(self, setting, seed):
        name, learning_rate, value, length = setting
        method = {"base": None, "sam": optax_sam.sam, **automatic.METHODS}[name]
        rule = automatic.fingerprint(name) if name in automatic.METHODS else ""
        key = f"{name}{rule}_{value:g}_lr{learning_rate:g}_x{length}"
        return self._saved(key, seed, method, value, learning_rate, length * self.task.epochs)

    def _saved(self, key, seed, *arguments, **options):
        path = self.folder / f"{key}_seed{seed}.json"
        if not path.exists():
            write_json(path, self.trainer.run(*arguments, seed, **options))
        return read_json(path)

    def tuned(self, setting, field, values, finalists=2):
        """The setting with the value of `field` that does best on the validation data.

        The search uses the first seed. One seed can be lucky, so all of them judge the finalists.
        """

        def score(value, seeds=SEEDS):
            runs = [self.run(setting._replace(**{field: value}), seed) for seed in seeds]
            mean = self.task.objective.sign * np.mean([run["validation"] for run in runs])
            return np.nan_to_num(mean, nan=-np.inf)

        ranked = search(functools.partial(score, seeds=SEEDS[:1]), values)
        return setting._replace(**{field: max(ranked[:finalists], key=score)})

    def _with_tuned_learning_rate(self, guess, length, **options):
        values = guess, guess / 2, guess * 2
        return self.tuned(Setting("base", guess, length=length), "learning_rate", values, **options)

    @functools.cached_property
    def base(self):
        return self._with_tuned_learning_rate(self.task.learning_rate, length=1)

    def setting(self, row):
        match row:
            case "base":
                return self.base
            case "twice":
                return self._with_tuned_learning_rate(
                    self.base.learning_rate, length=2, finalists=1
                )
            case "default":
                return self.base._replace(method="sam", value=DEFAULT_RHO)
            case "sweep":
                return self.tuned(self.base._replace(method="sam"), "value", RADII)
        return self.base._replace(method=row, value=automatic.DEFAULT_STRENGTH)

    def _as_published(self):
        learning_rate, rho, epochs, patience, _ = self.task.published
        key = f"published_rho{rho:g}_lr{learning_rate:g}_epochs{epochs}_patience{patience}"
        arguments = optax_sam.sam, rho, learning_rate, epochs
        runs = [self._saved(key, seed, *arguments, warm_up=0, patience=patience) for seed in SEEDS]
        return Result(Setting("sam", learning_rate, rho), runs)

    def result(self, row):
        if row == "published":
            return self._as_published()
        setting = self.setting(row)
        return Result(setting, [self.run(setting, seed) for seed in SEEDS])
