"""The SAM step, as functions and as an Optax transformation. Start at `formula.py`."""
