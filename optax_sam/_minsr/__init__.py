"""minSR and Gauss-Newton: a damped least-squares step."""

from optax_sam._minsr.record import SolverInfo, get_solver_info
from optax_sam._minsr.transformations import centered_jacobian, gauss_newton, minsr

__all__ = ["SolverInfo", "centered_jacobian", "gauss_newton", "get_solver_info", "minsr"]
