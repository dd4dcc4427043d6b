"""Goes once its importers have moved."""

from optax_sam._base.leaves import find_state as find_one
from optax_sam._base.leaves import with_whole_copies

__all__ = ["find_one", "with_whole_copies"]
