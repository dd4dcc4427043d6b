"""Sharpness-Aware Minimization and per-example gradients for JAX and Optax.

The formula itself is in `_step/formula.py`.
"""

import importlib
from typing import Any

from optax_sam import attribution, parts, sharpness
from optax_sam._diagnostics.checkup import diagnose
from optax_sam._diagnostics.explain import Explanation, explain
from optax_sam._diagnostics.probing import Probe, probe
from optax_sam._diagnostics.report import Diagnosis
from optax_sam._methods.named import (
    asam,
    fisher_sam,
    friendly_sam,
    gnp,
    gsam,
    late_sam,
    look_sam,
    momentum_sam,
    multi_step_sam,
    periodic_sam,
    usam,
    vasso,
    wsam,
)
from optax_sam._methods.per_example import per_example_sam_grad
from optax_sam._methods.schedules import rho_from_learning_rate
from optax_sam._minsr.record import SolverInfo, get_solver_info
from optax_sam._minsr.transformations import centered_jacobian, gauss_newton, minsr
from optax_sam._per_example.gradients import per_example_grad
from optax_sam._per_example.mapping import per_example_map
from optax_sam._per_example.reductions import (
    clipped_grad_sum,
    per_example_cross_gram,
    per_example_grad_moments,
    per_example_grad_norms,
    per_example_gram,
)
from optax_sam._step.as_loss import sam_loss
from optax_sam._step.ascent import SamInfo
from optax_sam._step.formula import eps_hat
from optax_sam._step.options import Options
from optax_sam._step.pure import sam_grad, sam_value_and_grad, stateful_value_and_grad
from optax_sam._step.radius import auto_rho
from optax_sam._step.stateful import get_info
from optax_sam._step.steering import get_steering
from optax_sam._step.transformation import sam

__version__ = "0.1.0"

__all__ = [
    "Diagnosis",
    "Explanation",
    "Options",
    "Probe",
    "SamInfo",
    "SolverInfo",
    "asam",
    "attribution",
    "auto_rho",
    "centered_jacobian",
    "clipped_grad_sum",
    "diagnose",
    "eps_hat",
    "explain",
    "fisher_sam",
    "friendly_sam",
    "gauss_newton",
    "get_info",
    "get_solver_info",
    "get_steering",
    "gnp",
    "gsam",
    "late_sam",
    "look_sam",
    "minsr",
    "momentum_sam",
    "multi_step_sam",
    "parts",
    "per_example_cross_gram",
    "per_example_grad",
    "per_example_grad_moments",
    "per_example_grad_norms",
    "per_example_gram",
    "per_example_map",
    "per_example_sam_grad",
    "periodic_sam",
    "probe",
    "rho_from_learning_rate",
    "sam",
    "sam_grad",
    "sam_loss",
    "sam_value_and_grad",
    "sharpness",
    "stateful_value_and_grad",
    "usam",
    "vasso",
    "wsam",
]


def __getattr__(name: str) -> Any:
    """Imports the modules that need an extra when they are first used."""
    if name in ("keras", "linen", "nnx", "plot", "privacy"):
        return importlib.import_module(f"optax_sam.{name}")
    raise AttributeError(f"module 'optax_sam' has no attribute {name!r}")
