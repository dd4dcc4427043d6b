"""The SAM step, and its two doors: a pure function and an Optax transformation."""
