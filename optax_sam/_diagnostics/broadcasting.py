"""Finds an `(n, 1)` prediction that is broadcast against an `(n,)` target, or the reverse."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend import source_info_util

from optax_sam._base import flow, jaxprs
from optax_sam._base.flow import Marks
from optax_sam._base.jaxprs import Equation
from optax_sam._diagnostics.flat_loss import FlatLoss

_LEARNED, _DATA = "learned", "data"
# Calls are included for the likes of jnp.where, which broadcast their operands inside.
_BROADCASTING = jaxprs.INLINE_CALLS | {"add", "sub", "mul", "div", "max", "min", "pow"}


class _Outer(NamedTuple):
    """Marks what is computed from an operation on every pair of prediction and target."""

    size: int
    source: str


def _outer(equation: Equation, operands: Sequence[Marks]) -> _Outer | None:
    """The finding, if the equation's arrays are a column and a row, and its result their table."""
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
    # Masks have no learned side, and pairwise distances have two.
    learned = [(shape, marks) for shape, marks in arrays if _LEARNED in marks]
    if len(learned) != 1:
        return None
    # Bare parameters against data are a layer that happens to be as wide as the batch is long.
    ((shape, marks),) = learned
    if _DATA not in marks and not (shape == (n, 1) and equation.primitive.name == "sub"):
        return None
    return _Outer(n, source_info_util.summarize(equation.source_info))


def _rule(equation: Equation, operands: Sequence[Marks]) -> Marks | None:
    name = equation.primitive.name
    if name == "stop_gradient":  # It turns a prediction into a target.
        return operands[0] - {_LEARNED}
    if name in flow.LAYERS:  # What feeds another layer is a feature, unless it is being squared.
        one_sided = operands[0] ^ operands[1]
        return flow.union(operands) - {x for x in one_sided if isinstance(x, _Outer)}
    if name in _BROADCASTING and (outer := _outer(equation, operands)):
        return flow.union(operands) | {outer}
    return None


def warnings(loss: FlatLoss) -> list[str]:
    data = flow.mark(_DATA)
    inputs = [flow.mark(_LEARNED)] * len(loss.params) + [data] * len(loss.data)
    (marks,) = flow.follow(loss.traced, inputs, _rule, captured=data)
    # A loss such as cross-entropy makes the one mistake in several operations.
    sources = dict(sorted((x for x in marks if isinstance(x, _Outer)), reverse=True))
    return [
        f"An array of shape ({n}, 1) is broadcast against one of shape ({n},), giving ({n}, {n}), "
        "so every prediction meets every target. Give both one shape, as in prediction[:, 0]."
        + (f" See {source}." if source else "")
        for n, source in sources.items()
    ]
