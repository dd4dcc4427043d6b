"""The Fashion-MNIST benchmark: its reader, its tuning, and resuming."""

import dataclasses
import gzip
import struct

import numpy as np
import pytest

from benchmarks.study.data import idx
from benchmarks.study.named_methods import methods, report, study, training

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
TINY = training.Settings(epochs=2, train_size=16, validation_size=16, batch_size=8)


def as_idx(array):
    header = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape)
    return header + array.astype(np.uint8).tobytes()


def make_examples(count):
    rng = np.random.default_rng(count)
    return idx.Examples(rng.integers(256, size=(count, 3, 4)), rng.integers(10, size=count))


@pytest.fixture
def folder(tmp_path):
    for part, count in {"train": 40, "t10k": 30}.items():
        images, labels = make_examples(count)
        (tmp_path / f"{part}-images-idx3-ubyte").write_bytes(as_idx(images))
        (tmp_path / f"{part}-labels-idx1-ubyte").write_bytes(as_idx(labels))
    return tmp_path


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("name", [IMAGES, f"{IMAGES}.gz", "train-images.idx3-ubyte"])
def test_reads_gzipped_and_plain_files_whatever_their_name_says(folder, name, pack):
    (folder / IMAGES).unlink()
    (folder / name).write_bytes(pack(as_idx(make_examples(40).images)))
    np.testing.assert_equal(idx.read_folder(folder), (make_examples(40), make_examples(30)))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (IMAGES, lambda old: b"", "not the IDX header"),
        (IMAGES, lambda old: b"<html>Not found</html>", "not the IDX header"),
        (IMAGES, lambda old: as_idx(np.zeros(40)), "not the IDX header"),
        (IMAGES, lambda old: old[:10], "ends inside its header"),
        (IMAGES, lambda old: old[:-1], "needs 480 bytes, but it holds 479"),
        (IMAGES, lambda old: old + b"\n", "needs 480 bytes, but it holds 481"),
        (IMAGES, lambda old: gzip.compress(old)[:-20], "gzip says"),
        (IMAGES, lambda old: gzip.compress(old)[:-8] + bytes(8), "gzip says"),
        (IMAGES, lambda old: as_idx(np.zeros((40, 4, 3))), r"test images of shape \(3, 4\)"),
        (LABELS, lambda old: as_idx(np.zeros(39)), "40 images and .* 39 labels"),
        (LABELS, lambda old: old[:-1] + bytes([10]), "the label 10"),
    ],
)
def test_damaged_files_are_errors(folder, name, damage, message):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(idx.DataError, match=message):
        idx.read_folder(folder)


def test_a_missing_file_is_named(folder):
    (folder / LABELS).unlink()
    with pytest.raises(idx.DataError, match=f"{LABELS}.gz.*--data"):
        idx.read_folder(folder)


def test_too_few_images_are_an_error():
    with pytest.raises(idx.DataError, match=r"needs 32 training images.*hold 31"):
        training.draw_split(make_examples(31), TINY, noise=0.0, seed=0)


def test_validation_is_apart_from_training_and_as_noisy():
    pool = idx.Examples(np.arange(8000).reshape(-1, 1, 1), np.zeros(8000, int))
    settings = training.Settings(epochs=1, train_size=4000, validation_size=4000)
    train, validation = training.draw_split(pool, settings, noise=0.4, seed=0)
    assert not np.intersect1d(train.images, validation.images).size
    for part in (train, validation):
        assert np.mean(part.labels != 0) == pytest.approx(0.36, abs=0.03)


@pytest.mark.parametrize(
    ("peak", "tried"),
    [(100, [0.5, 1, 2, 4]), (0.01, [0.25, 0.5, 1, 2]), (1.2, [0.5, 1, 2**0.5, 2])],
)
def test_tuning_spends_its_trials_near_the_peak(peak, tried):
    scores = study.tune(lambda value: -abs(np.log(value / peak)), first_guess=1.0, trials=4)
    assert sorted(scores) == pytest.approx(tried)


def test_only_validation_chooses_and_an_edge_is_flagged(folder, monkeypatch):
    def run(self, value, *_):
        scores = {"epoch": 2, "validation": value, "test": -value}
        return {"last": scores, "best": scores, "finite": True}

    monkeypatch.setattr(training.Trainer, "run", run)
    results = {"sam": study.Study("mlp", TINY, folder, folder / "out").results("sam")}
    largest = methods.METHODS["sam"].first_guess[0] * 2 ** (study.TRIALS - 2)
    assert f"rho {largest:.2g} †" in report.table("mlp", 0.0, results, {"adam": 1, "sam": 2}, 2)


def test_a_stopped_study_resumes_to_the_same_results(folder, monkeypatch):
    finished, real_run = [], training.Trainer.run

    def run(self, *args):
        if len(finished) == stop_after:
            raise KeyboardInterrupt
        finished.append(args[:3])
        return {**real_run(self, *args), "cpu_seconds": 0}

    monkeypatch.setattr(training.Trainer, "run", run)
    stop_after = None
    expected = study.Study("mlp", TINY, folder, folder / "whole").results("adam")
    every_run = finished.copy()

    finished.clear()
    stopped, stop_after = study.Study("mlp", TINY, folder, folder / "stopped"), 2
    with pytest.raises(KeyboardInterrupt):
        stopped.results("adam")
    stop_after = None
    assert stopped.results("adam") == expected
    assert finished == every_run


def test_runs_of_other_settings_or_data_are_not_resumed(folder):
    first = study.Study("mlp", TINY, folder, folder / "out")
    first.open()
    first.open()
    with pytest.raises(idx.DataError, match="other epochs"):
        dataclasses.replace(first, settings=dataclasses.replace(TINY, epochs=3)).open()
    (folder / LABELS).write_bytes(as_idx(np.zeros(40)))
    with pytest.raises(idx.DataError, match="other data"):
        first.open()
