"""The study: its training, its tuning, resuming, and its verdicts."""

import dataclasses
import re

import numpy as np
import optax
import pytest
from flax import nnx

from benchmarks.study import __main__ as command
from benchmarks.study import protocol, report, task, tasks, training
from benchmarks.study.files import DataError, Key, Run, Table
from benchmarks.study.methods import METHODS, NAMED


class Line(nnx.Module):
    def __init__(self, rngs):
        self.slope = nnx.Param(np.float32(0))

    def __call__(self, x, rngs=None):
        return self.slope[...] * x


def load_lines(_):
    """Training pulls the slope to 2, past the 1 that validation wants."""
    x = np.ones(4, np.float32)
    return task.Data(task.Examples(x, 2 * x), task.Examples(x, x), task.Examples(x, 0 * x))


LINE = task.Task("Line", load_lines, Line, 8, 4, task.SQUARED_ERROR, optax.sgd, 0.2, validations=8)


@pytest.mark.parametrize(("method", "rho", "in_xla"), [("base", 0.0, False), ("sam", 0.5, True)])
def test_a_run_is_tested_at_its_end_and_where_validation_is_best(method, rho, in_xla, monkeypatch):
    monkeypatch.setattr(training, "AVERAGED_SHARE", 0.5)
    slopes, averages = [0.0], [0.0]
    for step in range(8):
        factor, slope = (1 + np.cos(np.pi * step / 8)) / 2, slopes[-1]
        slopes.append(slope - factor * (0.1 * 2 * (slope - rho - 2) + 0.4 / 8 * slope))
        averages.append(averages[-1] + (slopes[-1] - averages[-1]) / min(step + 1, 4))
    trainer = training.Trainer(dataclasses.replace(LINE, loops_in_xla=in_xla), load_lines(None))
    key = Key("line", method, rho, 0.1, decay=0.4, averaged=True, seed=0)
    runs = trainer.run(METHODS[method], key)
    for averaged, path in {False: slopes, True: averages}.items():
        best = min(path[1:], key=lambda slope: abs(slope - 1))
        expected = (path[-1] - 1) ** 2, path[-1] ** 2, (best - 1) ** 2, best**2, rho > 0, rho
        run = runs[key._replace(averaged=averaged)]
        assert run[:-1] == pytest.approx(np.array(expected), rel=1e-3)


def test_the_compared_tasks_start_late_sam_halfway():
    for name in tasks.COMPARED:
        steps = tasks.TASKS[name].epochs * 2048 // tasks.TASKS[name].batch_size
        assert NAMED["late_sam"].build.keywords == {"start": steps // 2}


@pytest.fixture
def trained(monkeypatch):
    """Replaces training by scores whose best values differ on validation and on test."""
    runs = []

    def run(self, method, key):
        runs.append(method)
        rate, value = key.learning_rate, key.value
        validation = abs(np.log(rate / 1.5)) + abs(value - 0.2) + abs(key.decay - 15)
        validation -= 0.15 * (value == 0.1 and key.seed == 0)  # Luck, which the other seeds undo.
        validation = np.nan if value == 0.4 else validation
        return {key: Run(validation, rate + value + key.seed, key.decay, 0, 1, value, 1)}

    monkeypatch.setattr(training.Trainer, "run", run)
    for module in (command, report):
        monkeypatch.setattr(module, "TASKS", tasks.TASKS | {"ett_mlp": LINE})
    monkeypatch.setattr(report.Figure, "savefig", lambda *_, **__: None)
    return runs


def run_command(folder, *more):
    paths = "--output", str(folder), "--runs", str(folder / "runs.csv")
    command.main([*paths, "--tasks", "ett_mlp", *more])
    return (folder / "tables.md").read_text(encoding="utf-8")


def test_validation_alone_tunes_and_for_the_point_that_is_judged(trained, tmp_path):
    run_command(tmp_path)
    study = protocol.Study("ett_mlp", LINE, Table(tmp_path / "runs.csv"))
    assert study.cell("first", "sam").setting == ("sam", 0.05, 0.2, 0, False)
    assert study.cell("first", "sweep").setting == ("sam", 0.2, 0.2, 0, False)
    assert study.cell("tuned", "auto").setting == ("auto", 0.75, 1.6, 0, False)
    assert study.cell("tuned", "base").tuning_runs == 6 + 2 * 4
    assert study.cell("decayed", "base").setting == ("base", 0, 0.2, 16, False)
    assert study.cell("all", "validation").setting == ("validation", 1, 0.2, 4 / 32, True)


def test_a_study_resumes_and_forgets_only_what_is_named(trained, tmp_path):
    whole = run_command(tmp_path)
    assert "| Line (MSE) | 2.200 | *+0.050±0.000* | *+0.200±0.000* |" in whole
    assert len(trained) == len(Table(tmp_path / "runs.csv").runs)
    trained.clear()
    assert run_command(tmp_path) == whole
    assert run_command(tmp_path, "--report", "--forget", "auto") != whole
    assert not trained
    assert run_command(tmp_path) == whole
    assert set(trained) == {METHODS["auto"]}


def test_a_damaged_row_is_named(tmp_path):
    key = Key("a", "sam", 0.1, 0.1, 0.0, True, 0)
    Table(path := tmp_path / "runs.csv").add({key: Run(*range(7))})
    assert Table(path).runs == {key: tuple(range(7))}
    path.write_text(path.read_text() + "a,sam,0.1,0.1,1,5\n")
    with pytest.raises(DataError, match="Line 3"):
        Table(path)


def result(*scores):
    return protocol.Result(None, [Run(0, score, 0, 0, 0, 0, 0) for score in scores], "last", 0)


def test_the_interval_is_of_paired_differences():
    base = result(10, 20, 30, 40, 50)
    # Student's t for four degrees of freedom is 2.776, and the differences' variance is 2.5.
    ahead = report.paired("cnn", result(11, 22, 33, 44, 55), base)
    assert ahead[:2] == pytest.approx((3, 2.776 * (2.5 / 5) ** 0.5), rel=1e-3)
    assert ahead.verdict == 1
    assert report.paired("ett_mlp", result(11, 22, 33, 44, 55), base).verdict == -1
    assert report.paired("cnn", result(9, 20, 31, 42, 53), base).verdict == 0
    assert report.paired("cnn", result(11, 22, 33, 44, np.nan), base).verdict == -1


def test_only_clear_gains_count_and_a_lower_error_is_a_gain():
    def cells(**rows):
        return {("first", row): result(*scores) for row, scores in rows.items()}

    results = {
        "cnn": cells(base=(80, 81), sweep=(84, 85), auto=(83, 84)),
        "balanced": cells(base=(80, 81), sweep=(80, 83), auto=(78, 79)),
        "ett_mlp": cells(base=(10, 11), sweep=(8, 9), auto=(9.5, 10.5)),
    }
    assert report.shares_of_sweep(results, "auto") == [3 / 4, 1 / 4]


def test_every_task_is_in_a_table_and_every_cell_is_filled():
    assert {*tasks.DESIGN, *tasks.HELD_OUT, *tasks.COMPARED} == set(tasks.TASKS)
    saved = Table(command.RUNS)
    for name in tasks.TASKS:
        assert list(report.finished(saved, name)) == report.cells_of(name)
    assert report.MISSING not in report.text(saved)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["validation", "stride"])
def test_one_steered_run_gains_on_noisy_digits_what_the_saved_one_did(method):
    digits, saved = tasks.TASKS["digits_noisy"], Table(command.RUNS).runs
    key = Key("digits_noisy", method, 1.0, 1e-3, 0.0, False, 0)
    score = training.Trainer(digits, digits.load(None)).run(METHODS[method], key)[key].last_test
    assert score > saved[key._replace(method="base", value=0)].last_test + 6
    assert score == pytest.approx(saved[key].last_test, abs=3)


def test_the_manual_shows_the_saved_runs():
    docs = command.RUNS.parents[2] / "docs"
    pages = [(docs / name).read_text(encoding="utf-8") for name in ("study.md", "choosing-rho.md")]
    shown = [line for page in pages for line in page.splitlines() if re.match(r"\|.*\d±\d", line)]
    assert len(shown) > 40
    assert set(shown) <= set(report.text(Table(command.RUNS)).splitlines())
