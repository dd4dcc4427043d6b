"""Keeps a few cases of a test in `make test`, and leaves the others to `make test-slow`."""

import pytest


def parametrize(names, cases, *, quick, **options):
    """As `pytest.mark.parametrize`. `quick` holds the quick cases, or their positions."""

    def marked(position, case):
        is_quick = position in quick or (isinstance(case, str) and case in quick)
        if not hasattr(case, "marks"):
            case = pytest.param(case) if isinstance(names, str) else pytest.param(*case)
        return case if is_quick else case._replace(marks=[*case.marks, pytest.mark.slow])

    return pytest.mark.parametrize(names, [marked(*x) for x in enumerate(cases)], **options)


def slow(*values):
    """One case that `make test` leaves out."""
    return pytest.param(*values, marks=pytest.mark.slow)
