"""Which parameters the loss cannot depend on differentiably, and why not."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from optax_sam._base import checks, flow, jaxprs
from optax_sam._base.flow import Marks
from optax_sam._base.jaxprs import Equation
from optax_sam._diagnostics.flat_loss import Backward, FlatLoss
from optax_sam._diagnostics.report import Reason

_STEP_FUNCTIONS = frozenset({"round", "floor", "ceil", "sign"})


def _block_integers(equation: Equation, operands: Sequence[Marks]) -> Marks | None:
    name = equation.primitive.name
    if name in jaxprs.CUSTOM_DERIVATIVES:  # Its body says nothing about its derivative.
        return flow.union(operands)
    discrete = name in _STEP_FUNCTIONS or not any(map(jaxprs.is_floating, equation.outvars))
    return flow.UNMARKED if discrete else None


def _block_gradients(equation: Equation, operands: Sequence[Marks]) -> Marks | None:
    stopped = equation.primitive.name == "stop_gradient"
    return flow.UNMARKED if stopped else _block_integers(equation, operands)


def _is_copy(leaf: Any, constant: Any) -> bool:
    if constant is leaf:
        return True
    if np.shape(constant) != leaf.shape or checks.is_key(constant) or leaf.size < 2:
        return False
    values = np.asarray(leaf)
    # Any zeros or ones would match a freshly initialised bias or scale.
    return bool(np.any(values != values.flat[0])) and np.array_equal(values, constant)


def disconnected(loss: FlatLoss, backward: Backward | None) -> dict[int, Reason]:
    """The reason for each disconnected leaf, by its index."""
    indices = range(len(loss.params))
    inputs = [flow.mark(i) for i in indices] + [flow.UNMARKED] * len(loss.data)
    (used,) = flow.follow(loss.traced, inputs)
    (continuous,) = flow.follow(loss.traced, inputs, _block_integers)
    (connected,) = flow.follow(loss.traced, inputs, _block_gradients)
    unstopped = connected
    if backward is not None:
        # Only the backward pass shows what custom derivatives do: a gradient is connected if it
        # depends on the cotangent of the loss.
        seeded = [flow.mark("cotangent")] + [flow.UNMARKED] * len(inputs)
        _, *gradients = flow.follow(backward.traced, seeded)
        connected = flow.mark(*(i for i in indices if gradients[i]))
    constants = list(jaxprs.captured_values(loss.traced))

    def reason(i: int) -> Reason:
        if i not in used:
            captured = any(_is_copy(loss.params[i], constant) for constant in constants)
            return "closure" if captured else "unused"
        if i not in continuous:
            return "integer operation"
        return "custom derivative" if i in unstopped else "stop_gradient"

    return {i: reason(i) for i in indices if i not in connected}
