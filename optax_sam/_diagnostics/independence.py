"""Tests whether the loss is a weighted mean over independent examples.

Cut the batch into halves a and b, and let a' and b' be other examples in their places. If the
loss is a weighted mean, then its gradient (or value) G times the total weight W is a sum over the
examples, and so is W. Hence

    W(a,b) G(a,b) + W(a',b') G(a',b') = W(a',b) G(a',b) + W(a,b') G(a,b'),

with the same total weight on each side: whatever the weights, the segment from G(a,b) to G(a',b')
crosses that from G(a',b) to G(a,b'). Shapes never change, so the four batches share one compiled
program and one dropout mask.
"""

from collections.abc import Sequence

import numpy as np

from optax_sam._base import flow, jaxprs
from optax_sam._diagnostics import flat_loss
from optax_sam._diagnostics.examples import FoundBatch
from optax_sam._diagnostics.flat_loss import Backward, FlatLoss
from optax_sam._diagnostics.report import Unchecked

# The gap between the segments that rounding can explain, relative to the gradients.
_TOLERANCE = 1e-3
_TOLERANCE_IN_EPSILONS = 8


def warnings(loss: FlatLoss, backward: Backward, examples: FoundBatch) -> list[str]:
    if examples.size < 2:
        raise Unchecked("the batch has fewer than two examples", curable=True)
    tolerance = max(_TOLERANCE, _TOLERANCE_IN_EPSILONS * flat_loss.epsilon(backward.traced))
    if _gap(*_corners(loss, backward, examples)) <= tolerance:
        return []
    return [
        "The examples are not independent: the loss is not a weighted mean over the leading axis "
        f"of {examples.name}. Look for BatchNorm in training mode or a contrastive loss. SAM on "
        "the whole batch is sound, but m, microbatch_size, axis_name and per-example gradients "
        "would change what the loss means. If the examples are in another argument, pass "
        "batch_argnums."
    ]


def _corners(loss: FlatLoss, backward: Backward, examples: FoundBatch) -> list[np.ndarray]:
    """The value and gradient, as one vector, on (a,b), (a',b'), (a',b) and (a,b')."""
    rows = np.arange(examples.size)
    first_half = rows < examples.size // 2
    # Copies of one example move batch statistics far, however large the batch is.
    copies = np.where(first_half, examples.size - 1, 0)
    reliable = _reliable_gradients(backward.traced)
    values, gradients = [], []
    for replaced in (False, True, first_half, ~first_half):
        data = examples.take(loss.data, np.where(replaced, copies, rows))
        value, grads = backward.value_and_grad(loss.params, data)
        flat = np.concatenate([np.ravel(np.asarray(grads[i])) for i in reliable])
        values.append(value)
        gradients.append(flat.view(flat.real.dtype))
    if not (np.isfinite(values).all() and all(np.isfinite(g).all() for g in gradients)):
        raise Unchecked("the loss or its gradient is not finite on some examples", curable=True)
    if len(set(values)) == 1 and all(np.array_equal(gradients[0], g) for g in gradients[1:]):
        raise Unchecked(
            "exchanging examples changes neither the loss nor its gradient", curable=True
        )
    value_scale = _scale([abs(value) for value in values])
    gradient_scale = _scale([float(np.linalg.norm(g.astype(float))) for g in gradients])
    return [
        np.append(gradient.astype(float) / gradient_scale, value / value_scale)
        for value, gradient in zip(values, gradients, strict=True)
    ]


def _reliable_gradients(traced: jaxprs.Program) -> list[int]:
    """All but those of half-precision embeddings, whose running sums stall on repeated tokens."""

    def rule(equation: jaxprs.Equation, operands: Sequence[flow.Marks]) -> flow.Marks | None:
        name = equation.primitive.name
        if name == "scatter-add" and jaxprs.dtype(equation.outvars[0]).itemsize < 4:
            return flow.mark("inexact sum")
        # A scatter ahead of a layer's gradient picks labels, and sums nothing.
        return flow.UNMARKED if name in flow.LAYERS else None

    _, *gradients = flow.follow(traced, [flow.UNMARKED] * len(traced.inputs), rule)
    reliable = [i for i, marks in enumerate(gradients) if not marks]
    if not reliable:
        raise Unchecked("every gradient is summed in half precision")
    return reliable


def _scale(sizes: list[float]) -> float:
    """The second largest size. BatchNorm can blow one corner up, which would hide the gap."""
    *_, second, largest = sorted(sizes)
    return second or largest or 1.0


def _gap(p: np.ndarray, q: np.ndarray, r: np.ndarray, s: np.ndarray) -> float:
    """The distance between the segments pq and rs."""
    # Three dimensions hold all four points.
    coordinates = np.linalg.qr(np.stack([r - p, q - p, r - s], axis=1), mode="r")
    offset, along, across = np.transpose(coordinates)

    def nearest(direction: np.ndarray, target: np.ndarray) -> float:
        return float(np.clip(direction @ target / (direction @ direction or 1.0), 0, 1))

    # The closest pair of points is that of the two lines, or else includes an end of a segment.
    pairs = [np.clip(np.linalg.lstsq(np.stack([along, across], axis=1), offset)[0], 0, 1)]
    for end in (0, 1):
        pairs.append(np.array([end, nearest(across, offset - end * along)]))
        pairs.append(np.array([nearest(along, offset - end * across), end]))
    return min(float(np.linalg.norm(offset - t * along - u * across)) for t, u in pairs)
