"""A package, so that `python -m benchmarks.study` finds it before an installed namesake."""
