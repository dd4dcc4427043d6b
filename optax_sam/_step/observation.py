"""Measures an ascent's response for the radius."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optax_sam._base import trees
from optax_sam._base.trees import PyTree
from optax_sam._batching.objective import Objective
from optax_sam._step.response import Response


def compare(first: PyTree, second: PyTree, length: jax.Array, objective: Objective) -> Response:
    norm = trees.norm(first)
    if objective.is_group:  # The difference of factored gradients would double their rank.
        change = trees.norm(second) ** 2 - 2 * trees.inner(first, second) + norm**2
        return Response(jnp.maximum(change, 0), norm**2, length)
    relative = trees.scale(1 / trees.as_divisor(norm), trees.add(second, first, -1.0))
    return Response(trees.inner(relative, relative), jnp.sign(norm), length)


def when(
    measures: Any, measure: Callable[[], Response], length: jax.Array, objective: Objective
) -> Response:
    """A response that takes a pass of its own is measured on some steps only."""
    unmeasured = Response(jnp.zeros_like(length), jnp.zeros_like(length), length)
    if isinstance(measures, bool):
        return measure() if measures else unmeasured
    return objective.branch(
        measures, lambda: trees.cast_like(measure(), unmeasured), lambda: unmeasured
    )


def judged(
    measured: Response, losses: tuple[Any, Any], whole: Objective, *, saw_all: bool = True
) -> Response:
    """Tells an ascent that went too far from a step that was not finite anyway."""
    was_finite, is_finite = map(jnp.isfinite, losses)
    failed = ~is_finite
    if whole.loss.settings.loss_scale is None:  # Or else the scale may have overflowed.
        failed |= ~jnp.isfinite(measured.squared_change)
    overshot = failed & was_finite & jnp.isfinite(measured.squared_gradient)
    if not saw_all:  # The first pass may have missed a bad example.
        data = [x for x in whole.batch.data if trees.is_floating(x)]
        overshot &= whole.devices.sum(jnp.int32(~trees.all_finite(data))) == 0
    too_far = Response(jnp.inf, 1, measured.length)
    return trees.where(overshot, too_far, trees.nan_unless(is_finite | ~was_finite, measured))
