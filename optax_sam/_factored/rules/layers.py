"""Arrays whose leading axes count layers, as under `scan`: each layer has factors of its own."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from optax_sam._factored import layout as layouts
from optax_sam._factored import low_rank
from optax_sam._factored.lazy import Lazy
from optax_sam._factored.low_rank import LowRank


def are_stacked(value: Lazy, axes: Sequence[int]) -> bool:
    """Whether no term has rows or columns along these axes."""
    axes = [axis for axis in axes if value.shape[axis] > 1]
    return all(
        digit.side == "stack"
        for term in value.terms
        for axis in axes
        for digit in layouts.by_axis(term.layout, value.shape)[axis]
    )


def can_scale(value: Lazy, shape: Sequence[int]) -> bool:
    """Whether an array of this shape holds one number for each layer."""
    return not value.shared and are_stacked(value, [a for a, n in enumerate(shape) if n > 1])


def scale(value: Lazy, factor: jax.Array) -> Lazy:
    def of_term(term: LowRank) -> LowRank:
        axes = layouts.by_axis(term.layout, value.shape)
        stack = [[digit for digit in axis if digit.side == "stack"] for axis in axes]
        own = [
            d.size if n > 1 else 1 for n, ds in zip(factor.shape, stack, strict=True) for d in ds
        ]
        digits = layouts.flatten(stack)
        spread = jnp.broadcast_to(factor.reshape(own), [digit.size for digit in digits])
        order = [digits.index(digit) for digit in layouts.stored(digits, "stack")]
        return low_rank.scale(term, spread.transpose(order).reshape(-1, 1, 1))

    return value.replace(terms=tuple(map(of_term, value.terms)))
