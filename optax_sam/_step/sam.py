"""Goes once its importers have moved."""

from optax_sam._step.transformation import sam

__all__ = ["sam"]
