"""SAM's formula: `grad(loss)(params + eps_hat(grad(loss)(params)))`.

Every step of every method runs `two_passes`. What is not plain SAM lies in its arguments:
`ascent.py` supplies a method's own perturbation, and `step.py` the groups and devices.
"""

from collections.abc import Callable
from typing import TypeVar

from optax_sam._base import checks, trees
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._loss.bound import Pass
from optax_sam._step import norm_balls, rounding

_Second = TypeVar("_Second")
_Extra = TypeVar("_Extra")


def eps_hat(grads: PyTree, rho: Scalar = 1.0, p: Scalar = 2) -> PyTree:
    """The perturbation of p-norm `rho` that raises the loss most, to first order."""
    if not checks.is_traced(p) and p == 2:
        return trees.scale(rho, trees.normalize(grads))
    return trees.scale(rho, norm_balls.unit_ascent(grads, p))


def two_passes(
    params: PyTree,
    first_pass: Callable[[PyTree], Pass],
    perturbation: Callable[[PyTree], tuple[PyTree, _Extra]],
    second_pass: Callable[[PyTree], _Second],
) -> tuple[Pass, _Second, _Extra]:
    """For plain SAM, both passes differentiate the loss and `perturbation` is `eps_hat`."""
    first = first_pass(params)
    eps, extra = perturbation(first.grads)
    second = second_pass(rounding.add(params, eps))
    return first, second, extra
