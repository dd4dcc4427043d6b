"""The index: what it keeps of the scores, and its folder."""

import json
import os
import shutil
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from helpers.attribution_problems import cut, regression, rows, squares
from helpers.long_tail import slow

from optax_sam import attribution
from optax_sam.attribution import _fisher, _index, _store

PARAMS, TRAIN, QUERIES = regression()
BATCHES = cut(TRAIN, 12)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    path, fisher = tmp_path_factory.mktemp("index"), attribution.fisher(squares, PARAMS, BATCHES)
    return path, fisher, attribution.index(squares, PARAMS, BATCHES, path=path, fisher=fisher)


@pytest.fixture
def path(built, tmp_path):
    return shutil.copytree(built[0], tmp_path / "copy")


@pytest.mark.slow
def test_it_answers_without_the_data_and_its_files_are_plain(built):
    path, fisher, _ = built
    expected = attribution.influence(squares, PARAMS, BATCHES, QUERIES, fisher=fisher)
    index = attribution.index(squares, PARAMS, None, path=path)
    np.testing.assert_allclose(index.influence(QUERIES), expected, atol=1e-4)
    negated = index.influence(QUERIES, lambda *x: -squares(*x))
    np.testing.assert_allclose(negated, -expected, atol=1e-4)

    manifest = json.loads((path / "index.json").read_text())
    assert [manifest[key] for key in ("version", "examples", "columns")] == [2, 40, 5]
    vectors = np.fromfile(path / "vectors.bin", "<f4").reshape(40, 5)
    np.testing.assert_array_equal(vectors, index.vectors)


def test_a_stopped_run_resumes_and_is_never_taken_for_complete(built, tmp_path, monkeypatch):
    _, fisher, whole = built
    commit, ends = _store.Store.commit, []

    def stopped(self, manifest):
        ends.append(manifest.examples)
        if len(ends) == 4:  # Half of the third batch has reached the disk.
            os.truncate(self.path / "vectors.bin", 30 * 5 * 4 + 1)
            raise KeyboardInterrupt
        commit(self, manifest)

    monkeypatch.setattr(_store.Store, "commit", stopped)
    with pytest.raises(KeyboardInterrupt):
        attribution.index(squares, PARAMS, BATCHES, path=tmp_path, fisher=fisher)
    with pytest.raises(ValueError, match="unfinished, at 24 examples"):
        attribution.index(squares, PARAMS, None, path=tmp_path)
    monkeypatch.delattr(_fisher, "fit")
    resumed = attribution.index(squares, PARAMS, BATCHES, path=tmp_path)
    assert ends == [0, 12, 24, 36, 36, 40, 40]
    np.testing.assert_array_equal(resumed.vectors, whole.vectors)


@pytest.mark.parametrize(
    "message, change",
    [
        ("other parameters", {"params": PARAMS | {"b": PARAMS["b"] + 1e-4}}),
        ("other parameters", {"params": PARAMS | {"b": 0.0}, "batches": None}),
        ("another mask", {"mask": {"w": True, "b": False}}),
        ("size=3, but", {"size": 3}),
        ("another loss_fn", {"loss_fn": lambda *x: 2 * squares(*x)}),
        ("other batches", {"batches": [*BATCHES[:2], rows(BATCHES[2], np.s_[::-1]), BATCHES[3]]}),
        slow("other batches", {"batches": BATCHES[:-1]}),
        slow("other batches", {"batches": BATCHES * 2}),
        slow("other batches", {"example_weights": lambda batch: np.full(len(batch["y"]), 1.01)}),
    ],
)
def test_it_refuses_what_is_not_its_own_and_stays_as_it_was(path, message, change):
    before = {file: file.read_bytes() for file in path.iterdir()}
    arguments = {"loss_fn": squares, "params": PARAMS, "batches": BATCHES, "path": path}
    with pytest.raises(ValueError, match=message):
        attribution.index(**arguments | change)
    assert before == {file: file.read_bytes() for file in path.iterdir()}


@pytest.mark.parametrize("name", ["index.json", "projection.npz", "vectors.bin"])
def test_a_file_that_was_cut_short(path, name):
    (path / name).write_bytes((path / name).read_bytes()[:-30])
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        attribution.index(squares, PARAMS, None, path=path)


@pytest.mark.parametrize("damage", ["zeros", "one bit", "swapped rows", "missing"])
@pytest.mark.parametrize("batches", [None, BATCHES])
def test_damaged_rows(path, damage, batches):
    rows = np.fromfile(path / "vectors.bin", "<u4").reshape(40, 5)
    if damage == "zeros":
        rows[20:] = 0
    elif damage == "one bit":
        rows[33, 2] ^= 1
    else:
        rows[[20, 21]] = rows[[21, 20]]
    rows.tofile(path / "vectors.bin")
    if damage == "missing":
        (path / "vectors.bin").unlink()
    with pytest.raises(ValueError, match=r"vectors\.bin is damaged"):
        attribution.index(squares, PARAMS, batches, path=path)


def test_the_projection_of_another_index(path):
    with np.load(path / "projection.npz") as saved:
        arrays = dict(saved)
    np.savez(path / "projection.npz", **arrays | {"matrix": 2 * arrays["matrix"]})
    with pytest.raises(ValueError, match=r"projection\.npz is damaged"):
        attribution.index(squares, PARAMS, None, path=path)


@pytest.mark.parametrize("name", ["vectors.bin", "projection.npz", "index.json", "draft"])
def test_a_file_of_the_user_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text('{"version": 1}')
    with pytest.raises(ValueError, match="new folder"):
        attribution.index(squares, PARAMS, BATCHES, path=tmp_path)
    assert {x.name: x.read_text() for x in tmp_path.iterdir()} == {name: '{"version": 1}'}


class Meanwhile:
    """Batches during whose first pass something else happens."""

    def __init__(self, event):
        self.events = [event]

    def __iter__(self):
        while self.events:
            self.events.pop()()
        return iter(BATCHES)


def test_a_file_that_appears_during_the_fit_is_left_alone(built, tmp_path):
    batches = Meanwhile(lambda: (tmp_path / "vectors.bin").write_text("mine"))
    with pytest.raises(ValueError, match="holds something else"):
        attribution.index(squares, PARAMS, batches, path=tmp_path, fisher=built[1])
    assert (tmp_path / "vectors.bin").read_text() == "mine"


def test_a_second_writer_is_told_of_the_first_which_finishes(built, tmp_path):
    def second_writer():
        with pytest.raises(ValueError, match="Another call is writing"):
            attribution.index(squares, PARAMS, BATCHES, path=tmp_path)

    batches = Meanwhile(second_writer)
    attribution.index(squares, PARAMS, batches, path=tmp_path, fisher=built[1])
    assert not batches.events
    opened = attribution.index(squares, PARAMS, None, path=tmp_path)
    np.testing.assert_array_equal(opened.vectors, built[2].vectors)


def test_only_writing_needs_the_locking_library(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "filelock", None)
    assert len(attribution.index(squares, PARAMS, None, path=path).vectors) == 40
    with pytest.raises(ImportError, match="its index extra"):
        attribution.index(squares, PARAMS, BATCHES, path=path / "new")


def test_other_versions_and_other_folders(path):
    (path / "index.json").write_text('{"version": 3}')
    with pytest.raises(ValueError, match="has version 3"):
        attribution.index(squares, PARAMS, BATCHES, path=path)
    with pytest.raises(ValueError, match="holds something else"):
        attribution.index(squares, PARAMS, BATCHES, path=path.parent)
    with pytest.raises(ValueError, match="is not there"):
        attribution.index(squares, PARAMS, None, path=path / "none")


@pytest.mark.slow
def test_a_short_index_keeps_the_leading_components_of_sorted_data(monkeypatch, tmp_path):
    """Of 720 parameters, 18 directions have gradients: 6 for each third of the data."""
    monkeypatch.setattr(_fisher, "JOINT", 8)
    monkeypatch.setattr(_index, "SIZE", 8)  # So that the sample is not all the data.
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.normal(size=(100, 2)) @ rng.normal(size=(2, 40)) for _ in range(3)])
    train = {"x": x, "y": rng.normal(size=(300, 3))}
    train["y"][7] = np.nan
    params, readout = 0.01 * rng.normal(size=(40, 18)), rng.normal(size=(18, 3))

    def loss_fn(w, batch):
        return jnp.mean((batch["x"] @ w @ readout - batch["y"]) ** 2)

    batches, queries = cut(train, 10), rows(train, np.s_[::50])
    with pytest.warns(RuntimeWarning, match="1 of the examples: 7"):
        fisher = attribution.fisher(loss_fn, params, batches, damping=0.1)
        expected = attribution.influence(loss_fn, params, batches, queries, fisher=fisher)
        attribution.index(loss_fn, params, batches, size=20, fisher=fisher, path=tmp_path)
        index = attribution.index(loss_fn, params, batches, path=tmp_path)
        scores = index.influence(queries)
    assert index.vectors.shape == (300, 20) and np.isnan(scores[7]).all()
    np.testing.assert_allclose(scores, expected, atol=1e-3 * np.nanmax(expected))
