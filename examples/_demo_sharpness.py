"""The second half of the demo: how sharp is the training loss where each optimizer ended?"""

import functools

import jax
import numpy as np
from _digits import loss_fn
from matplotlib.figure import Figure

from optax_sam import plot, sharpness

SPAN = 0.5


@functools.partial(jax.jit, static_argnames="quick")
def measure(params, digits, quick):
    problem, key = (loss_fn, params, digits), jax.random.key(0)
    steps = 4 if quick else 32
    return {
        "loss": loss_fn(params, digits),
        "top": sharpness.top_eigenvalues(*problem, key=key),
        "trace": sharpness.hessian_trace(*problem, key=key, samples=steps),
        "density": sharpness.spectral_density(*problem, key=key, samples=1, steps=steps),
        "plane": sharpness.loss_surface(*problem, key=key, span=SPAN, points=5 if quick else 15),
    }


def print_table(measured):
    print(f"{'':24}{'training loss':>15}{'top eigenvalue':>17}{'Hessian trace':>17}")
    for name, found in measured.items():
        top, trace = found["top"], f"{found['trace'].mean:.1f} ± {found['trace'].stderr:.1f}"
        note = "" if top.converged else "  (eigenvalue not converged)"
        print(f"{name:24}{found['loss']:15.3f}{top.values[0]:17.2f}{trace:>17}{note}")


def draw(measured, colors):
    figure = Figure(figsize=(11, 3.7), layout="constrained")
    *plane_axes, spectrum_ax = figure.subplots(1, len(measured) + 1)
    # Shared levels and smoothing, or the pictures could not be compared.
    levels = [0.03, 0.1, 0.3, 1, 3]
    width = max(np.ptp(found["density"].nodes) for found in measured.values()).item() / 200
    for ax, color, (name, found) in zip(plane_axes, colors, measured.items(), strict=True):
        rise = found["plane"]._replace(losses=found["plane"].losses - found["loss"])
        plot.loss_contour(rise, ax, levels=levels, colors=color)
        ax.set_title(f"{name}: rise of the loss")
        plot.spectrum(found["density"], spectrum_ax, width=width, label=name, color=color)
    spectrum_ax.set_title("Hessian spectrum")
    return figure
