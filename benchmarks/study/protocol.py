"""Which runs make up each cell of the study. A run that the table holds is not trained again."""

from typing import NamedTuple

import numpy as np

from .files import Key
from .methods import METHODS

SEEDS = (0, 1, 2, 3, 4)
ROWS = ("sam", "sweep", "auto", "validation", "stride")
# A cell is a base and a row: what is done without SAM, and the form of SAM that is added.
FIRST_TRY = [("first", row) for row in ("base", *ROWS)]
RIVALS = [(base, "base") for base in ("stopped", "averaged", "decayed", "all")]
ON_TOP = "all", "validation"
TUNED_RATE = [("tuned", "base"), ("tuned", "auto")]
MOST_TRIALS, FINALISTS = 7, 2


class NotRun(Exception):
    """A run is needed that the table lacks, and training is off."""


class Setting(NamedTuple):
    method: str
    value: float
    learning_rate: float
    decay: float = 0.0
    averaged: bool = False


class Result(NamedTuple):
    setting: Setting
    runs: list  # One for each seed.
    point: str
    tuning_runs: int  # Those that it took to choose the setting.

    def scores(self, part="test"):
        return np.array([getattr(run, f"{self.point}_{part}") for run in self.runs])

    @property
    def gradients_per_step(self):
        ascents = np.mean([run.ascents for run in self.runs])
        return 1 + METHODS[self.setting.method].ascent_cost * ascents


def search(score, values, most=MOST_TRIALS):
    """The values tried, best first. They are doubled or halved while the best is at an end."""
    scores = {value: score(value) for value in values}
    while True:
        best, *rest = sorted(scores, key=scores.get, reverse=True)
        if min(rest) < best < max(rest) or len(scores) >= most:
            return [best, *rest]
        value = best * 2 if best == max(scores) else best / 2
        scores[value] = score(value)


class Study:
    """The cells of one task. `train` maps a key to new runs; without it, the table must do."""

    def __init__(self, name, task, table, train=None):
        self.name, self.task, self.table, self.train = name, task, table, train

    def result(self, setting, point, seeds=SEEDS, tuning_runs=0):
        keys = [Key(self.name, *setting, seed) for seed in seeds]
        for key in keys:
            if key not in self.table.runs:
                if self.train is None:
                    raise NotRun(key)
                self.table.add(self.train(key))
        return Result(setting, [self.table.runs[key] for key in keys], point, tuning_runs)

    def tuned(self, setting, field, factors, point, finalists=FINALISTS):
        """The setting whose `field` does best on the validation data, and the runs that it took.

        The search uses the first seed. One seed can be lucky, so all of them judge the finalists.
        """

        def score(value, seeds):
            scores = self.result(setting._replace(**{field: value}), point, seeds).scores
            return np.nan_to_num(
                self.task.objective.sign * scores("validation").mean(), nan=-np.inf
            )

        start = [getattr(setting, field) * factor for factor in factors]
        ranked = search(lambda value: score(value, SEEDS[:1]), start)
        best = max(ranked[:finalists], key=lambda value: score(value, SEEDS))
        return setting._replace(**{field: best}), len(ranked) + finalists * (len(SEEDS) - 1)

    def cell(self, base, row):
        """One row on one base. Whatever is tuned is tuned for the point at which it is judged."""
        point, runs = "best" if base in ("stopped", "all") else "last", 0
        setting = Setting(
            "base", 0.0, self.task.learning_rate, averaged=base in ("averaged", "all")
        )
        if base == "tuned":
            setting, runs = self.tuned(setting, "learning_rate", (1, 0.5, 2), point)
        if base in ("decayed", "all"):
            setting, runs = self.tuned(setting._replace(decay=4.0), "decay", (1, 0.5, 2), point)
        method = "sam" if row == "sweep" else row
        setting = setting._replace(method=method, value=METHODS[method].value)
        if row == "sweep":
            setting, more = self.tuned(setting, "value", (1, 2, 4, 8), point)
            runs += more
        return self.result(setting, point, tuning_runs=runs)

    def compared(self, method):
        """A named method on the first try, with the radius that the first seed likes best."""
        setting = Setting(method, METHODS[method].value, self.task.learning_rate)
        setting, runs = self.tuned(setting, "value", (1, 2, 4), "last", finalists=1)
        return self.result(setting, "last", tuning_runs=runs)
