"""The study: its data, its tuning, resuming, and its verdicts."""

import dataclasses

import numpy as np
import optax
import pytest
from flax import nnx

import optax_sam
from benchmarks.study import __main__ as command
from benchmarks.study import automatic, protocol, report, task, tasks, training
from benchmarks.study.data import ett, trec
from benchmarks.study.files import DataError
from benchmarks.study.tasks import samformer
from optax_sam._step import radius


class Line(nnx.Module):
    def __init__(self, _, rngs):
        self.slope = nnx.Param(np.float32(0))

    def __call__(self, x, rngs=None):
        return self.slope[...] * x


def load_lines(_):
    """Training pulls the slope to 2, past the 1 that validation wants."""
    x = np.ones(4, np.float32)
    return task.Data(task.Examples(x, 2 * x), task.Examples(x, x), task.Examples(x, 0 * x))


LINE = task.Task("Line", load_lines, Line, 0.2, 8, 4, task.SQUARED_ERROR, optax.sgd)


@pytest.mark.parametrize("rho", [0.0, 0.5])
def test_a_run_is_tested_where_validation_is_best(rho):
    slopes = [0.0]
    for step in range(8):
        rate = 0.1 * (1 + np.cos(np.pi * step / 8)) / 2
        slopes.append(slopes[-1] - rate * 2 * (slopes[-1] - rho - 2))
    epoch = np.argmin(abs(np.array(slopes) - 1))
    trainer = training.Trainer(LINE, load_lines(None))
    run = trainer.run(optax_sam.sam if rho else None, rho, 0.1, epochs=8, seed=0, patience=2)
    assert (run["epoch"], len(run["validation_curve"])) == (epoch, epoch + 2)
    assert run["test"] == pytest.approx(slopes[epoch] ** 2, rel=1e-5)


@pytest.fixture
def trained(monkeypatch):
    """Replaces training by scores whose best values differ on validation and on test."""
    runs = []

    def run(self, method, rho, learning_rate, epochs, seed):
        runs.append(method)
        validation = abs(np.log(learning_rate / 1.5)) + abs(rho - 0.2)
        validation -= 0.15 * (rho == 0.1 and seed == 0)  # Luck, which the other seeds undo.
        validation = np.nan if rho == 0.4 else validation
        test = learning_rate + rho + seed
        return {"validation": validation, "test": test, "cpu_seconds": 1, "radii": [0.3]}

    monkeypatch.setattr(training.Trainer, "run", run)
    monkeypatch.setattr(automatic, "fingerprint", lambda name: "first")
    return runs


def test_sam_is_added_to_the_base_that_validation_chose(trained, tmp_path):
    study = protocol.TaskStudy("line", LINE, None, tmp_path)
    assert {row: study.setting(row) for row in ("base", "twice", "default", "sweep", "auto")} == {
        "base": ("base", 1.6, 0, 1),
        "twice": ("base", 1.6, 0, 2),
        "default": ("sam", 1.6, 0.05, 1),
        "sweep": ("sam", 1.6, 0.2, 1),
        "auto": ("auto", 1.6, optax_sam.auto_rho().strength, 1),
    }


def test_a_new_rule_reruns_only_the_automatic_rows(trained, tmp_path, monkeypatch):
    def rerun(task=LINE):
        trained.clear()
        monkeypatch.setattr(command, "TASKS", {"mlp": task})
        command.main(["--output", str(tmp_path), "--rows", "sweep", "stride"])
        return trained.copy()

    every_run = rerun()
    assert "| Fashion, MLP † (accuracy, %) | 2.6 ± 1.0 | 2.8 ± 1.0 |" in (
        (tmp_path / "tables.md").read_text(encoding="utf-8")
    )
    assert rerun() == []
    monkeypatch.setattr(automatic, "fingerprint", lambda name: "second")
    assert rerun() == [automatic.METHODS["stride"]] * 3
    assert rerun(dataclasses.replace(LINE, epochs=9)) == every_run


@pytest.mark.slow
def test_the_fingerprint_follows_the_rule(monkeypatch):
    fingerprint = automatic.fingerprint.__wrapped__
    before = fingerprint("auto")
    monkeypatch.setattr(radius, "_FIRST_GAIN", 0.1)
    assert fingerprint("auto") != before


def test_only_clear_gains_count_and_a_lower_error_is_a_gain():
    def rows(**means):
        return {
            row: protocol.Result(None, [{"test": mean + offset} for offset in (-1, 0, 1)])
            for row, mean in means.items()
        }

    results = {
        "cnn": rows(base=80, sweep=84, auto=83),
        "vit": rows(base=80, sweep=80.5, auto=78),
        "samformer": rows(base=10, sweep=8, auto=9.5),
    }
    assert [report.verdict(name, results, "auto") for name in results] == [1, -1, 0]
    assert report.share_of_sweep(results, results, "auto") == pytest.approx((3 / 4 + 1 / 4) / 2)


def test_at_most_half_of_the_tasks_design_the_rule():
    assert len(tasks.DESIGN) <= len(set(tasks.HELD_OUT) - set(tasks.DESIGN))


def test_the_parts_are_apart_and_only_training_labels_are_noisy():
    examples = task.Examples(np.arange(6000), np.arange(6000) % 10)
    parts = task.split(examples, 4000, 1000, noise=0.4)
    assert sorted(np.concatenate([part.inputs for part in parts])) == list(range(6000))
    wrong = [np.mean(part.targets != part.inputs % 10) for part in parts]
    assert wrong == [pytest.approx(0.36, abs=0.03), 0, 0]


def test_forecasts_stay_within_their_part(monkeypatch):
    hours = np.arange(14400.0)
    monkeypatch.setattr(ett, "read", lambda *_: hours[:, None])
    spans = [
        part.targets[[0, -1], 0, [0, -1]] * hours[:8640].std() + hours[:8640].mean()
        for part in samformer.load(task.Sources())[:3]
    ]
    np.testing.assert_allclose(spans, [[512, 8639], [8640, 11519], [11520, 14399]])


ETT = "date,HUFL,HULL,MUFL,MULL,LUFL,LULL,OT\n2016-07-01 00:00:00,1,2,3,4,5,6,7.5\n"


@pytest.mark.parametrize("text", [ETT, ETT.replace(",", "; ").lower().replace("\n", "\r\n \r\n")])
def test_reads_the_hourly_readings(tmp_path, text):
    (tmp_path / "a.csv").write_text(text, encoding="utf-8-sig")
    assert ett.read(tmp_path / "a.csv", 1).tolist() == [[1, 2, 3, 4, 5, 6, 7.5]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no column HUFL"),
        (ETT, "has 1 rows of readings, but 2"),
        (ETT.replace("7.5", "7,5"), "Line 2"),
        (ETT.replace("7.5", "nan"), "Line 2"),
    ],
)
def test_bad_readings_are_errors(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        ett.read(tmp_path / "a.csv", 2)


def test_reads_the_questions(tmp_path):
    (tmp_path / "trec_test.label").write_bytes(b"HUM:desc Who was Zo\xeb ?\r\n\nLOC:city Where ?")
    np.testing.assert_equal(trec.read(tmp_path, "test"), (["Who was Zoë ?", "Where ?"], [3, 4]))
    with pytest.raises(DataError, match=r"trec_train\.label cannot be read"):
        trec.read(tmp_path, "train")
    (tmp_path / "trec_train.label").write_text("<html> Not found")
    with pytest.raises(DataError, match="Line 1"):
        trec.read(tmp_path, "train")
