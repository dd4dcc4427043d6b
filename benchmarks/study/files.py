"""The table of finished runs, and the error for a file that cannot be used."""

import csv
import os
from typing import NamedTuple


class DataError(Exception):
    """A problem with the user's files, with a message that needs no traceback."""


class Key(NamedTuple):
    """What sets a run apart."""

    task: str
    method: str
    value: float  # A radius, or the strength of a rule.
    learning_rate: float
    decay: float  # Of the weights: the sum over the steps, at the full learning rate.
    averaged: bool  # Whether the scores are those of the averaged weights.
    seed: int


class Run(NamedTuple):
    """The scores at the last point, and at the one that the validation data likes best."""

    last_validation: float
    last_test: float
    best_validation: float
    best_test: float
    ascents: float  # The share of the steps that took one.
    largest_rho: float  # Of those at the validations.
    cpu_seconds: float


class Table:
    """A CSV file with a row for each run."""

    def __init__(self, path):
        self.path, self.runs = path, {}
        lines = path.read_text().splitlines() if path.exists() else []
        for number, row in enumerate(csv.reader(lines[1:]), 2):
            try:
                task, method, value, rate, decay, averaged, seed, *scores = row
                key = Key(
                    task,
                    method,
                    float(value),
                    float(rate),
                    float(decay),
                    averaged == "True",
                    int(seed),
                )
                self.runs[key] = Run(*map(float, scores))
            except (TypeError, ValueError):
                raise DataError(f"Line {number} of {path} is damaged. Delete that line.") from None

    def add(self, runs):
        """Takes in runs by their keys. Those that the table holds stay as they are."""
        for key, run in runs.items():
            self.runs.setdefault(key, Run(*(float(f"{x:.5g}") for x in run)))
        self._write()

    def forget(self, names):
        """Drops the runs of the tasks and the methods named."""
        self.runs = {k: run for k, run in self.runs.items() if not {k.task, k.method} & set(names)}
        self._write()

    def _write(self):
        """All or nothing, so that a stop at any moment leaves no half of a row."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_suffix(f".{os.getpid()}.tmp")
        with draft.open("w", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(Key._fields + Run._fields)
            writer.writerows(key + self.runs[key] for key in sorted(self.runs))
        draft.replace(self.path)
