"""Goes once its importers have moved."""

from optax_sam._diagnostics.probing import HARMFUL_CHANGE, WEAK_CHANGE, Probe

__all__ = ["HARMFUL_CHANGE", "WEAK_CHANGE", "Probe"]
