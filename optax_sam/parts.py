"""The parts from which every method is made, for writing your own.

A method chooses a **direction** of ascent, a **geometry** that turns it into a perturbation, a
**combination** of the gradients before and after, and a **schedule** of the steps that take the
second. `sharpness_aware` assembles them, and adds groups, microbatches, devices and the checks.

The tree arithmetic here does not overflow, and keeps per-example gradients factored.
"""

from optax_sam._base.trees import add, inner, norm, normalize, reject, scale
from optax_sam._methods.combinations import interpolate, reuse_orthogonal, surrogate_gap
from optax_sam._methods.directions import momentum, moving_average, subtract_average
from optax_sam._methods.geometries import projected_ascent, scaled_ball, unnormalized
from optax_sam._methods.schedules import every, from_step
from optax_sam._step.method import Combination, ball
from optax_sam._step.sam import sharpness_aware

__all__ = [
    "Combination",
    "add",
    "ball",
    "every",
    "from_step",
    "inner",
    "interpolate",
    "momentum",
    "moving_average",
    "norm",
    "normalize",
    "projected_ascent",
    "reject",
    "reuse_orthogonal",
    "scale",
    "scaled_ball",
    "sharpness_aware",
    "subtract_average",
    "surrogate_gap",
    "unnormalized",
]
