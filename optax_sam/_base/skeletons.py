"""Goes once its importers have moved."""

from optax_sam._base.compiled import Skeleton, split

__all__ = ["Skeleton", "split"]
