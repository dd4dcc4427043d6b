"""What each primitive does to lazy operands. A rule raises `Unfactorable` to get dense ones."""

# Importing these modules registers their rules.
from optax_sam._factored.rules import arithmetic, convolutions, lookups, matrices, shapes  # noqa: F401
from optax_sam._factored.rules.site import PRODUCT_RULES, RULES, STARTERS, Site

__all__ = ["PRODUCT_RULES", "RULES", "STARTERS", "Site"]
