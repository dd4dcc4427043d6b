"""Goes once its importers call `compiled.run`."""

from optax_sam._base.compiled import run

__all__ = ["run"]
