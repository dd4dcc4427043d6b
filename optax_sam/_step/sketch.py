"""Moved to `response.py`."""

from optax_sam._step import response

SIZE, of = response.SKETCH_SIZE, response.sketch
