"""Per-example gradients, and reductions that never hold them all."""
