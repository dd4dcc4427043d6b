"""Comparisons of trees."""

import jax
import numpy as np


def flat(tree):
    return np.concatenate([np.ravel(np.asarray(x)) for x in jax.tree.leaves(tree)])


def assert_close(actual, expected, tolerance):
    """The largest difference is within `tolerance` times the largest entry expected."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert jax.tree.map(np.shape, actual) == jax.tree.map(np.shape, expected)
    actual, expected = flat(actual), flat(expected)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def assert_leaves_close(actual, expected, tolerance=2e-5):
    """Equal trees and shapes, within `tolerance` of each leaf's largest entry.

    A leaf that cancels to nothing is left with the rounding of the others.
    """
    sizes = [np.max(np.abs(np.asarray(y, complex)), initial=0) for y in jax.tree.leaves(expected)]
    rounding = min(tolerance, 1e-6) * max(sizes, default=0)

    def check(x, y):
        assert np.shape(x) == np.shape(y)
        allowed = max(tolerance * np.max(np.abs(y), initial=0), rounding)
        np.testing.assert_allclose(x, y, rtol=0, atol=allowed, equal_nan=False)

    jax.tree.map(check, actual, expected)
