"""The study's readers of public data, and how it is divided."""

import gzip
import struct

import numpy as np
import pytest

from benchmarks.study import task
from benchmarks.study.data import ett, idx, trec
from benchmarks.study.files import DataError
from benchmarks.study.tasks import forecasts

IMAGES, LABELS = "train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"
ETT = "date,HUFL,HULL,MUFL,MULL,LUFL,LULL,OT\n2016-07-01 00:00:00,1,2,3,4,5,6,7.5\n"


def as_idx(array):
    header = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape)
    return gzip.compress(header + array.astype(np.uint8).tobytes())


def make_examples(count):
    rng = np.random.default_rng(count)
    return idx.Examples(rng.integers(256, size=(count, 3, 4)), rng.integers(10, size=count))


@pytest.fixture
def folder(tmp_path):
    for part, count in {"train": 40, "t10k": 30}.items():
        images, labels = make_examples(count)
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(as_idx(images))
        (tmp_path / f"{part}-labels-idx1-ubyte.gz").write_bytes(as_idx(labels))
    return tmp_path


def test_reads_the_images(folder):
    np.testing.assert_equal(idx.read_folder(folder), (make_examples(40), make_examples(30)))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (IMAGES, b"", f"{IMAGES} cannot be read"),
        (IMAGES, b"<html>Not found</html>", f"{IMAGES} cannot be read"),
        (IMAGES, as_idx(make_examples(40).images)[:-20], f"{IMAGES} cannot be read"),
        (IMAGES, as_idx(np.ones(40)), f"{IMAGES} cannot be read"),
        (LABELS, as_idx(np.zeros(39)), "40 train images and 39 labels"),
    ],
    ids=["empty", "html", "cut short", "labels for images", "too few labels"],
)
def test_damaged_images_are_errors(folder, name, content, message):
    (folder / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        idx.read_folder(folder)


def test_reads_the_hourly_readings(tmp_path):
    (tmp_path / "a.csv").write_text(ETT)
    assert ett.read(tmp_path / "a.csv", 1).tolist() == [[1, 2, 3, 4, 5, 6, 7.5]]


@pytest.mark.parametrize(
    ("text", "hours", "message"),
    [
        (ETT, 2, "must hold 2 rows"),
        (ETT.replace("7.5", "nan"), 1, "finite"),
        (ETT.replace(",", ";"), 1, "cannot be read"),
    ],
)
def test_bad_readings_are_errors(tmp_path, text, hours, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        ett.read(tmp_path / "a.csv", hours)


def test_reads_the_questions(tmp_path):
    (tmp_path / "trec_test.label").write_bytes(b"HUM:desc Who was Zo\xeb ?\r\n\nLOC:city Where ?")
    np.testing.assert_equal(trec.read(tmp_path, "test"), (["Who was Zoë ?", "Where ?"], [3, 4]))
    with pytest.raises(DataError, match=r"trec_train\.label cannot be read"):
        trec.read(tmp_path, "train")
    (tmp_path / "trec_train.label").write_text("<html> Not found")
    with pytest.raises(DataError, match="Line 1"):
        trec.read(tmp_path, "train")


@pytest.mark.parametrize("noisy_validation", [False, True])
def test_the_parts_are_apart_and_test_labels_are_clean(noisy_validation):
    examples = task.Examples(np.arange(9000), np.arange(9000) % 10)
    parts = task.split(examples, 4000, 4000, noise=0.4, noisy_validation=noisy_validation)
    assert sorted(np.concatenate([part.inputs for part in parts])) == list(range(9000))
    wrong = [np.mean(part.targets != part.inputs % 10) for part in parts]
    noisy = pytest.approx(0.36, abs=0.03)
    assert wrong == [noisy, noisy if noisy_validation else 0, 0]
    with pytest.raises(DataError, match="needs 9001 examples"):
        task.split(examples, 9000, 1)


def test_forecasts_stay_within_their_part(monkeypatch):
    hours = np.arange(14400.0)
    monkeypatch.setattr(ett, "read", lambda *_: hours[:, None])
    spans = [
        part.targets[[0, -1], 0, [0, -1]] * hours[:8640].std() + hours[:8640].mean()
        for part in forecasts.load(task.Sources(), every=1)[:3]
    ]
    np.testing.assert_allclose(spans, [[96, 8639], [8640, 11519], [11520, 14399]])
