"""Goes once its importers have moved."""

from optax_sam._base.leaves import float8_scales as scales

__all__ = ["scales"]
