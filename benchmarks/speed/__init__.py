"""Speed and memory goals, as ratios measured in one run: `python -m speed` in `benchmarks/`."""
