"""Moved to `response.py`."""

from optax_sam._step.response import compare, judged, when

__all__ = ["compare", "judged", "when"]
