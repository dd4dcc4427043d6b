"""Its one function has moved to `sweep`."""

from optax_sam._batching.sweep import over_groups

__all__ = ["over_groups"]
