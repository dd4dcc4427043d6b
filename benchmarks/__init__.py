"""A package, so that `python -m benchmarks.study` finds it before any installed one of this name."""
