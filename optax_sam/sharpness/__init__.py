"""How sharp a minimum is: the Hessian's spectrum, the rise of the loss nearby, and its shape.

Every function takes `(loss_fn, params, batch, *, key, ...)`, or a data set as `batches=`, and
none forms the Hessian. `optax_sam.plot` draws the results.
"""

from optax_sam.sharpness._nearby import Surface, average_case, loss_surface
from optax_sam.sharpness._spectrum import (
    Eigenpairs,
    Estimate,
    SpectralDensity,
    hessian_trace,
    spectral_density,
    top_eigenvalues,
)
from optax_sam.sharpness._worst_case import WorstCase, worst_case

__all__ = [
    "Eigenpairs",
    "Estimate",
    "SpectralDensity",
    "Surface",
    "WorstCase",
    "average_case",
    "hessian_trace",
    "loss_surface",
    "spectral_density",
    "top_eigenvalues",
    "worst_case",
]
