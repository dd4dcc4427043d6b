"""Leaves the long tail of a test's cases to `make test-slow`."""

import pytest


def quick_only(cases, *quick):
    """The cases for `parametrize`, of which all but those named are slow."""
    assert all(case in cases for case in quick)
    return [pytest.param(case, marks=[] if case in quick else pytest.mark.slow) for case in cases]
