"""Sharpness-Aware Minimization and per-example gradients for JAX and Optax."""

from optax_sam._diagnostics import Diagnosis, diagnose

__all__ = ["Diagnosis", "diagnose"]
