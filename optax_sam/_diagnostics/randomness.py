"""Finds random numbers whose key is not among the arguments."""

from collections.abc import Sequence

from optax_sam._base import flow
from optax_sam._base.flow import Marks
from optax_sam._base.jaxprs import Equation
from optax_sam._diagnostics.flat_loss import FlatLoss

_PASSED, _CAPTURED = "passed", "captured"
_DRAWS = frozenset({"random_bits", "random_gamma"})


def _rule(equation: Equation, operands: Sequence[Marks]) -> Marks | None:
    name = equation.primitive.name
    if name == "random_fold_in":  # Folding in a step number leaves the key out of SAM's sight.
        return operands[0] | (operands[1] - {_PASSED})
    if name in _DRAWS and _PASSED not in operands[0]:
        return flow.union(operands) | {_CAPTURED}
    return None


def warnings(loss: FlatLoss) -> list[str]:
    inputs = [flow.UNMARKED] * len(loss.params) + [flow.mark(_PASSED)] * len(loss.data)
    (marks,) = flow.follow(loss.traced, inputs, _rule)
    if _CAPTURED not in marks:
        return []
    return [
        "The loss draws random numbers from a key that is captured in a closure or made from a "
        "constant seed. Groups, microbatches and devices would share one dropout mask, and so "
        "may every step. Pass the key as an argument, as in loss_fn(params, batch, key)."
    ]
