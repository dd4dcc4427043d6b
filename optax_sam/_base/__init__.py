"""The lowest layer: tree numerics, argument checks, and contact with jaxprs and NNX."""
