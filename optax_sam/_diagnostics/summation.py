"""Tells a sum over the examples from a mean, by giving the loss every example twice.

A mean stays as it is, whatever its weights and whatever penalty is added to it. A sum doubles.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import jaxprs
from optax_sam._diagnostics import flat_loss, randomness
from optax_sam._diagnostics.examples import FoundBatch, fits
from optax_sam._diagnostics.flat_loss import Arrays, FlatLoss
from optax_sam._diagnostics.report import Unchecked

# Relative to the loss: what rounding can explain, and the least growth that is reported.
_ROUNDING_IN_EPSILONS, _LEAST_ROUNDING, _MOST_ROUNDING = 8, 1e-5, 0.25
_LEAST_GROWTH = 1e-3
# Every uniform draw is about one over this, at which dropout keeps everything.
_DRAW_DIVISOR = 20

_FIX = (
    "m, microbatch_size, ascent_stride and axis_name average the losses of parts of the batch, "
    "which divides a sum by the number of parts. Use jnp.mean over the examples or, with a mask, "
    "divide by the mask's sum and pass example_weights."
)


class Sum(NamedTuple):
    message: str
    is_whole: bool  # Whether all of the loss is summed, and not one of its terms.


def find(loss: FlatLoss, examples: FoundBatch, *, independent: bool) -> Sum | None:
    value = _without_randomness(loss, examples)
    halves = _two_batches(loss, examples)
    once, twice = (np.array([value(np.tile(rows, n)) for rows in halves]) for n in (1, 2))
    finite = np.isfinite(once + twice)
    once, twice = once[finite], twice[finite]
    if not once.any():
        raise Unchecked("the loss is zero or not finite on parts of the batch")

    rounding = _ROUNDING_IN_EPSILONS * flat_loss.epsilon(loss.traced)
    rounding = float(np.clip(rounding, _LEAST_ROUNDING, _MOST_ROUNDING))
    # The terms of a mean can cancel, and its rounding error is then that of one example's loss.
    single = value(np.zeros_like(halves[0])) if independent else 0.0
    scale = max(np.abs(once).max(), abs(single) if np.isfinite(single) else 0.0)
    growth, least = twice - once, max(rounding, _LEAST_GROWTH)
    grows = np.abs(growth).max() > least * scale
    is_whole = bool(grows and np.abs(growth - once).max() <= least * np.abs(once).max())
    # A difference between two batches is free of penalties, and of a contrastive loss's offset.
    gap = once[-1] - once[0]
    gap_doubles = abs(gap) > rounding * scale and abs(growth[-1] - growth[0] - gap) < abs(gap) / 10

    if not (is_whole or gap_doubles or (independent and grows)):
        return None
    evidence = f"from {once[0]:.5g} to {twice[0]:.5g} when {len(halves[0])} examples are repeated"
    if is_whole or gap_doubles:
        finding = f"The loss is a sum over the examples of {examples.name}, not a mean: it goes "
        return Sum(
            f"{finding}{evidence}. A constant divisor does not make a mean. {_FIX}", is_whole
        )
    return Sum(
        f"The loss depends on the size of the batch: it goes {evidence}. Look for a term that is a "
        f"sum over the examples, or a penalty that is divided by their number. {_FIX}",
        False,
    )


def _two_batches(loss: FlatLoss, examples: FoundBatch) -> list[np.ndarray]:
    """The rows of two batches of one size: halves if possible, so that no more memory is needed."""
    rows, half = np.arange(examples.size), examples.size // 2
    if half > 1 and fits(loss, examples, half):
        return [rows[0::2][:half], rows[1::2]]  # Padding at the end falls into both.
    if not examples.size:
        raise Unchecked("the batch is empty", curable=True)
    if not fits(loss, examples, 2 * examples.size):
        raise Unchecked(f"the loss takes no other number of examples than {examples.size}")
    return [rows, rows // 2]


def _without_randomness(loss: FlatLoss, examples: FoundBatch) -> Callable[[np.ndarray], float]:
    """The loss on some rows, with every random draw made a constant, so that copies agree."""

    def run(equation: jaxprs.Equation, operands: Sequence[Any]) -> list[Any]:
        name = equation.primitive.name
        if name in randomness.DRAWS:
            (draws,) = jaxprs.bind(equation, operands)
            is_bits = jnp.issubdtype(draws.dtype, jnp.integer)
            constant = jnp.iinfo(draws.dtype).max // _DRAW_DIVISOR if is_bits else 0.5
            return [jnp.full_like(draws, constant)]
        if not any(map(randomness.draws, jaxprs.inner_programs(equation))):
            return jaxprs.bind(equation, operands)
        if name == "while":  # With constant draws, a rejection sampler might never stop.
            raise Unchecked("the loss draws random numbers in a while_loop")
        return jaxprs.bind(equation, operands, **jaxprs.retrace_inner(equation, run))

    @jax.jit
    def fixed(params: Arrays, data: Arrays) -> jax.Array:
        return jaxprs.evaluate(jaxprs.trace(loss.fn, params, data)[0], [*params, *data], run)[0]

    fn = fixed if randomness.draws(loss.traced) else loss.fn
    return lambda rows: float(fn(loss.params, examples.take(loss.data, rows)))
