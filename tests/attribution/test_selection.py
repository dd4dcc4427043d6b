"""The manual's recipe for choosing training data."""

import inspect
import pathlib

import numpy as np
import optax
import pytest
from sklearn.linear_model import LogisticRegression

from benchmarks.attribution.selection import choose
from optax_sam import attribution


def test_the_queries_take_turns_and_the_manual_has_the_recipe_that_was_measured():
    scores = np.array([[9.0, 0], [8, 1], [7, 0], [0, 0.5], [50, 50]])
    assert choose(scores, np.array([1, 1, 1, 1, 1e6]), 3) == [0, 1, 3]
    manual = pathlib.Path(__file__).parents[2] / "docs/attribution.md"
    assert inspect.getsource(choose) in manual.read_text()


@pytest.mark.slow
def test_it_trains_a_better_model_than_a_random_choice_does():
    rng = np.random.default_rng(0)
    y = rng.integers(10, size=3000)
    x = np.float32(0.6 * rng.normal(size=(10, 12))[y] + rng.normal(size=(3000, 12)))
    queries, tests = np.split(1000 + np.flatnonzero(y[1000:] < 3), [60])

    def trained(chosen):
        return LogisticRegression(fit_intercept=False).fit(x[chosen], y[chosen])

    def loss_fn(w, batch):
        losses = optax.softmax_cross_entropy_with_integer_labels(batch[0] @ w, batch[1])
        return losses.mean() + (w**2).sum() / 2000

    problem = loss_fn, trained(np.s_[:1000]).coef_.T, [(x[:1000], y[:1000])]
    fisher = attribution.fisher(*problem)
    scores = attribution.influence(*problem, (x[queries], y[queries]), fisher=fisher)
    chosen = choose(scores, attribution.self_influence(*problem, fisher=fisher), 100)
    at_random = [trained(rng.permutation(1000)[:100]).score(x[tests], y[tests]) for _ in range(10)]
    assert trained(chosen).score(x[tests], y[tests]) > max(at_random)
