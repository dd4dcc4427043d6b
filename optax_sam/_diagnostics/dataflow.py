"""Faults that the traced loss shows for every input: disconnected leaves, and broadcasts."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend import source_info_util

from optax_sam._base import checks, flow, jaxprs
from optax_sam._base.flow import Marks
from optax_sam._base.jaxprs import Equation
from optax_sam._diagnostics.flat_loss import Backward, FlatLoss
from optax_sam._diagnostics.report import Reason

_STEP_FUNCTIONS = frozenset({"round", "floor", "ceil", "sign"})
_LEARNED, _DATA = "learned", "data"
# Call primitives are included because functions such as jnp.where broadcast inside a call.
_BROADCASTING = jaxprs.INLINE_CALLS | {"add", "sub", "mul", "div", "max", "min", "pow"}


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
    """Maps the index of each leaf that no gradient can reach to the reason."""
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


class _Outer(NamedTuple):
    """The mark of values computed from an `(n, n)` table of all predictions against all targets."""

    size: int
    source: str


def _outer(equation: Equation, operands: Sequence[Marks]) -> _Outer | None:
    """Returns a mark if the equation broadcasts `n` predictions and `n` targets to `(n, n)`."""
    arrays = [
        (jaxprs.shape(atom), marks)
        for atom, marks in zip(equation.invars, operands, strict=True)
        if jaxprs.shape(atom)
    ]
    if len(arrays) != 2 or len(equation.outvars) != 1:
        return None
    n = max(arrays[0][0])
    table = [size for size in jaxprs.shape(equation.outvars[0]) if size != 1]
    if table != [n, n] or any(math.prod(shape) != n for shape, _ in arrays):
        return None
    # Exactly one operand must depend on the parameters: in a mask none does, in distances both do.
    learned = [(shape, marks) for shape, marks in arrays if _LEARNED in marks]
    if len(learned) != 1:
        return None
    # A learned operand that reads no data is usually the weight of a layer whose width equals n.
    ((shape, marks),) = learned
    if _DATA not in marks and not (shape == (n, 1) and equation.primitive.name == "sub"):
        return None
    return _Outer(n, source_info_util.summarize(equation.source_info))


def _mark_outer(equation: Equation, operands: Sequence[Marks]) -> Marks | None:
    name = equation.primitive.name
    if name == "stop_gradient":  # It turns a prediction into a target.
        return operands[0] - {_LEARNED}
    # A table that feeds a layer is a feature, and loses its mark. A table times itself keeps it.
    if name in flow.LAYERS:
        one_sided = operands[0] ^ operands[1]
        return flow.union(operands) - {x for x in one_sided if isinstance(x, _Outer)}
    if name in _BROADCASTING and (outer := _outer(equation, operands)):
        return flow.union(operands) | {outer}
    return None


def broadcasts(loss: FlatLoss) -> list[str]:
    """A warning for each `(n, 1)` prediction that meets an `(n,)` target, or the reverse."""
    data = flow.mark(_DATA)
    inputs = [flow.mark(_LEARNED)] * len(loss.params) + [data] * len(loss.data)
    (marks,) = flow.follow(loss.traced, inputs, _mark_outer, captured=data)
    # Keeps one warning for each size, since a loss such as cross-entropy repeats its broadcast.
    sources = dict(sorted((x for x in marks if isinstance(x, _Outer)), reverse=True))
    return [
        f"An array of shape ({n}, 1) is broadcast against one of shape ({n},), giving ({n}, {n}), "
        "so every prediction meets every target. Give both one shape, as in prediction[:, 0]."
        + (f" See {source}." if source else "")
        for n, source in sources.items()
    ]
