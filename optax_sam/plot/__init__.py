"""Pictures of sharpness, of what a radius does, of per-example gradient norms and of attribution.

Each function draws on `ax`, or on a new figure, and returns the `Axes`. To compare curves, give
them the same `ax` and different `label`s. A note on the picture counts the values that cannot be
drawn.
"""

from optax_sam._base import checks

with checks.needs_extra("optax_sam.plot", "plot"):
    from optax_sam.plot._attribution import influence, token_influence
    from optax_sam.plot._sharpness import loss_contour, loss_line, loss_surface, spectrum
    from optax_sam.plot._tuning import norm_histogram, probe, steering

__all__ = [
    "influence",
    "loss_contour",
    "loss_line",
    "loss_surface",
    "norm_histogram",
    "probe",
    "spectrum",
    "steering",
    "token_influence",
]
