"""Sharpness-Aware Minimization and per-example gradients for JAX and Optax."""
