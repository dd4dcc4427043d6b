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
from benchmarks.study.tasks import language
from examples import _gpt2


class Line(nnx.Module):
    def __init__(self, _, rngs):
        self.slope = nnx.Param(np.float32(0))

    def __call__(self, x, rngs=None):
        return self.slope[...] * x


def load_lines(_):
    """Training pulls the slope to 2, past the 1 that validation wants."""
    x = np.ones(4, np.float32)
    return task.Data(task.Examples(x, 2 * x), task.Examples(x, x), task.Examples(x, 0 * x))


LINE = task.Task("Line", load_lines, Line, 8, 4, task.SQUARED_ERROR, optax.sgd, 0.2, validations=8)


@pytest.mark.parametrize(("method", "rho", "in_xla"), [("base", 0.0, False), ("sam", 0.5, True)])
def test_a_run_is_tested_at_its_end_and_where_validation_is_best(method, rho, in_xla):
    slopes = [0.0]
    for step in range(8):
        rate = 0.1 * (1 + np.cos(np.pi * step / 8)) / 2
        slopes.append(slopes[-1] - rate * 2 * (slopes[-1] - rho - 2))
    best = min(slopes[1:], key=lambda slope: abs(slope - 1))
    trainer = training.Trainer(dataclasses.replace(LINE, loops_in_xla=in_xla), load_lines(None))
    run = trainer.run(METHODS[method], rho, 0.1, seed=0)
    expected = (slopes[-1] - 1) ** 2, slopes[-1] ** 2, (best - 1) ** 2, best**2, rho > 0, rho
    assert run[:-1] == pytest.approx(np.array(expected), rel=1e-4)


@pytest.mark.slow
def test_gpt2_trains_in_the_harness():
    config, params, _ = _gpt2.tiny(["a b c"])
    examples = task.Examples(*np.broadcast_to([[[1, 2, 3]], [[2, 3, 1]]], (2, 16, 3)))
    gpt2 = dataclasses.replace(tasks.TASKS["distilgpt2"], epochs=20, model=language.GPT2)
    trainer = training.Trainer(gpt2, task.Data(examples, examples, examples, (config, params)))
    assert trainer.run(METHODS["base"], 0.0, 0.02, seed=0).last_test < 0.5 * np.log(4)


def test_the_compared_tasks_start_late_sam_halfway():
    for name in tasks.COMPARED:
        steps = tasks.TASKS[name].epochs * 2048 // tasks.TASKS[name].batch_size
        assert NAMED["late_sam"].build.keywords == {"start": steps // 2}


@pytest.fixture
def trained(monkeypatch):
    """Replaces training by scores whose best values differ on validation and on test."""
    runs = []

    def run(self, method, value, learning_rate, seed):
        runs.append(method)
        validation = abs(np.log(learning_rate / 1.5)) + abs(value - 0.2)
        validation -= 0.15 * (value == 0.1 and seed == 0)  # Luck, which the other seeds undo.
        validation = np.nan if value == 0.4 else validation
        return Run(validation, learning_rate + value + seed, learning_rate, 0, 1, value, 1)

    monkeypatch.setattr(training.Trainer, "run", run)
    for module in (command, report):
        monkeypatch.setattr(module, "TASKS", tasks.TASKS | {"vit": LINE})
    monkeypatch.setattr(report.Figure, "savefig", lambda *_, **__: None)
    return runs


def run_command(folder, *more):
    paths = "--output", str(folder), "--runs", str(folder / "runs.csv")
    command.main([*paths, "--tasks", "vit", *more])
    return (folder / "tables.md").read_text(encoding="utf-8")


def test_validation_alone_tunes_and_for_the_point_that_is_judged(trained, tmp_path):
    run_command(tmp_path)
    study = protocol.Study("vit", LINE, Table(tmp_path / "runs.csv"))
    assert study.cell("first", "sam", "last").setting == ("sam", 0.05, 0.2)
    assert study.cell("tuned", "sweep", "last").setting == ("sam", 0.2, 1.6)
    assert study.cell("tuned", "base", "last").tuning_runs == 6 + 2 * 4
    assert study.cell("tuned", "base", "best").setting.learning_rate == 0.2 / 32


def test_a_study_resumes_and_forgets_only_what_is_named(trained, tmp_path):
    part = run_command(tmp_path, "--bases", "first", "--rows", "base", "stride")
    assert "| Line (MSE) | 2.200 | – | – | – | – | *+1.000±0.000* |" in part
    assert trained == [METHODS["base"]] * 5 + [METHODS["stride"]] * 5
    whole = run_command(tmp_path)
    assert len(trained) == len(Table(tmp_path / "runs.csv").runs)
    trained.clear()
    assert run_command(tmp_path) == whole
    assert run_command(tmp_path, "--report", "--forget", "auto") != whole
    assert not trained
    assert run_command(tmp_path) == whole
    assert set(trained) == {METHODS["auto"]}


def test_a_damaged_row_is_named(tmp_path):
    Table(path := tmp_path / "runs.csv").add(Key("a", "sam", 0.1, 0.1, 0), Run(*range(7)))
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
        return {("first", row, "last"): result(*scores) for row, scores in rows.items()}

    results = {
        "cnn": cells(base=(80, 81), sweep=(84, 85), auto=(83, 84)),
        "vit": cells(base=(80, 81), sweep=(80, 83), auto=(78, 79)),
        "ett_mlp": cells(base=(10, 11), sweep=(8, 9), auto=(9.5, 10.5)),
    }
    assert report.shares_of_sweep(results, "auto") == [3 / 4, 1 / 4]


def test_at_most_half_of_the_tasks_design_the_rule():
    assert len(tasks.DESIGN) <= len(set(tasks.HELD_OUT) - set(tasks.DESIGN))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["validation", "stride"])
def test_one_steered_run_gains_on_noisy_digits_what_the_saved_one_did(method):
    digits, saved = tasks.TASKS["digits_noisy"], Table(command.RUNS).runs
    run = training.Trainer(digits, digits.load(None)).run(METHODS[method], 1.0, 1e-3, seed=0)
    assert run.last_test > saved["digits_noisy", "base", 0, 1e-3, 0].last_test + 6
    assert run.last_test == pytest.approx(
        saved["digits_noisy", method, 1, 1e-3, 0].last_test, abs=3
    )


def test_the_manual_shows_the_saved_runs():
    docs = command.RUNS.parents[2] / "docs"
    pages = [(docs / name).read_text(encoding="utf-8") for name in ("study.md", "choosing-rho.md")]
    shown = [line for page in pages for line in page.splitlines() if re.match(r"\|.*\d±\d", line)]
    assert len(shown) > 40
    assert set(shown) <= set(report.text(Table(command.RUNS)).splitlines())
