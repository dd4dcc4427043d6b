"""What earlier releases stored opens, and gives the scores that it gave then."""

import pathlib
import pickle
import shutil

import numpy as np
import pytest
from helpers import stored_attribution as stored

from optax_sam import attribution

FORMAT_3 = pathlib.Path(__file__).parents[1] / "fixtures/attribution/format3"
with np.load(FORMAT_3 / "problem.npz") as file:
    SAVED = dict(file)
PARAMS, BATCHES, QUERIES = stored.problem(SAVED)


def assert_as_saved(scores, name):
    np.testing.assert_allclose(scores, SAVED[name], atol=1e-4 * np.abs(SAVED[name]).max())


@pytest.mark.slow
def test_a_pickled_fisher():
    fisher = pickle.loads((FORMAT_3 / "fisher.pickle").read_bytes())
    assert (fisher.examples, fisher.damping, fisher.max_side) == (40, 0.1, 6)
    assert "covariance" in str(fisher) and "a side of 7" in fisher.coarse["params['table']"]
    problem = stored.network, PARAMS, BATCHES
    assert_as_saved(attribution.influence(*problem, QUERIES, fisher=fisher), "influence")
    assert_as_saved(attribution.self_influence(*problem, fisher=fisher), "self_influence")


@pytest.mark.parametrize("name, batches", [("index", None), ("unfinished_index", BATCHES)])
def test_an_index_opens_or_resumes(tmp_path, name, batches):
    path = shutil.copytree(FORMAT_3 / name, tmp_path / name)
    attribution.index(stored.network, PARAMS, batches, path=path)
    index = attribution.index(stored.network, PARAMS, None, path=path)
    assert_as_saved(index.influence(QUERIES), "index")


@pytest.mark.slow
def test_an_index_of_an_nnx_model(tmp_path):
    path = shutil.copytree(FORMAT_3 / "nnx_index", tmp_path / "index")
    index = attribution.index(stored.probe, stored.linear_model(PARAMS), BATCHES, path=path)
    assert_as_saved(index.influence(QUERIES), "nnx_index")
