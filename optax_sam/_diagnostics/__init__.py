"""Finds out why a gradient does not flow, and what would make SAM silently wrong."""

from optax_sam._diagnostics.checkup import diagnose
from optax_sam._diagnostics.report import Diagnosis

__all__ = ["Diagnosis", "diagnose"]
