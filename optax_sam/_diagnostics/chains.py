"""Finds the faults of an Optax chain that none of its members can see from inside."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_sam._base import trees
from optax_sam._base.leaves import nodes_of
from optax_sam._base.trees import PyTree
from optax_sam._diagnostics.flat_loss import Arrays, FlatLoss
from optax_sam._diagnostics.report import Diagnosis, listed
from optax_sam._diagnostics.trial import Routes, Trial
from optax_sam._step.stateful import AutoSamState, SamState

# The most trial steps to take while a warm-up from zero or `MultiSteps` delays the first update.
_MOST_STEPS = 1024
_SAM_STATES = (SamState, AutoSamState)

_GETS_PAST = (
    "SAM's term is added after what comes before sam, so clipping there does not bound it, and "
    "MultiSteps around it takes that term from the last micro-batch alone. To treat it like the "
    "rest of the gradient, put sam first, as in chain(sam, clip_by_global_norm(1.0), adam(1e-3))."
)
_NOT_PRIVATE = (
    "sam reads the batch itself, unclipped, so one example can move the update without bound and "
    "the privacy accounting is void, wherever sam stands in the chain. Take it out, and add the "
    "noise to optax_sam.privacy.clipped_grad(optax_sam.sam_loss(loss_fn), l2_clip_norm=...)."
)
_UNGUARDED = (
    "optax.apply_if_finite is around sam, so it checks the first gradient only, and a NaN of the "
    "second reaches the optimizer. Write chain(sam, apply_if_finite(base, n))."
)
_DROPPERS = (
    "Look for set_to_zero, a factor or learning rate of zero, and transformations that compute a "
    "gradient of their own, such as minsr and gauss_newton."
)


def check(
    optimizer: Any,
    loss: FlatLoss,
    value: float,
    grads: Arrays,
    batch: Sequence[PyTree],
    report: Diagnosis,
) -> None:
    """Takes trial steps with `optimizer`, and adds the faults that they show to `report`."""
    if not (all(np.isfinite(x).all() for x in grads) and any(np.asarray(x).any() for x in grads)):
        report.skipped.append(
            "The optimizer: a trial step needs a gradient that is finite and not zero."
        )
        report.incomplete = True
        return
    grads = trees.cast_like(trees.conj(list(grads)), list(loss.params))
    try:
        trial = Trial(optimizer, loss, value, grads, batch)
        if nodes_of(optax.contrib.SAMState, trial.first_state):
            report.skipped.append("The optimizer: optax.contrib.sam climbs on purpose.")
            return
        if trial.takes_examples and nodes_of(_SAM_STATES, trial.first_state):
            report.warnings.append(_NOT_PRIVATE)
            return
        routes = trial.routes()
    except (TypeError, ValueError) as error:
        error.add_note(
            "diagnose calls optimizer.update(grads, state, params) on the floating leaves, with "
            "the extra arguments value_fn, batch, value and grad."
        )
        raise

    if not routes.has_sam:
        report.notes.append(
            "No sam in the optimizer was given the loss. That is right if the gradient comes "
            "from sam_grad, sam_loss or stateful_value_and_grad."
        )
    elif routes.runs_jax_privacy:
        report.warnings.append(_NOT_PRIVATE)
    elif nodes_of(optax.AddNoiseState, trial.first_state):
        report.notes.append(f"If the optimizer's noise is there for privacy: {_NOT_PRIVATE}")
    if routes.has_sam and routes.is_input_changed:
        report.notes.append(_GETS_PAST)
    for guard in nodes_of(optax.ApplyIfFiniteState, trial.first_state):
        inner = guard.inner_state
        if nodes_of(_SAM_STATES, inner) and not nodes_of(optax.ApplyIfFiniteState, inner):
            report.warnings.append(_UNGUARDED)
    _check_updates(trial, routes, loss, grads, report)


def _check_updates(
    trial: Trial, routes: Routes, loss: FlatLoss, grads: Arrays, report: Diagnosis
) -> None:
    def named(indices: Sequence[int]) -> str:
        return listed([loss.paths[i] for i in indices])

    whose = "SAM's gradient" if routes.has_sam else "The gradient"
    dropped = f"{whose} is dropped later in the chain"
    awaited = [i for i in routes.follow_sam if np.asarray(grads[i]).any()]
    responses = _first_responses(trial, grads, awaited)
    if not responses:
        when = f" in the first {_MOST_STEPS} steps" if awaited else ""
        report.warnings.append(f"{dropped}: no update{when} depends on it. {_DROPPERS}")
        return
    if routes.bypass_sam:
        report.warnings.append(f"{dropped} for {named(routes.bypass_sam)}. {_DROPPERS}")
    if broken := [i for i, x in responses.items() if not np.isfinite(x.along + x.against)]:
        report.warnings.append(
            f"The optimizer turns a finite gradient into an update of {named(broken)} that is not "
            "finite. Look for an eps of zero, or a schedule that divides by the step."
        )
    elif (climbing := _climbing(responses)) and len(climbing) == len(responses):
        report.warnings.append(
            "The chain climbs the loss: its update points along the gradient. sam returns a "
            "gradient, so exactly one transformation after it must negate that, as an optimizer "
            "does in chain(sam(0.05), optax.adam(1e-3))."
        )
    elif climbing:
        report.warnings.append(
            f"The chain climbs the loss in {named(climbing)}, whose update points along the "
            "gradient. optax.masked passes on the gradient of the leaves that it leaves out; to "
            "freeze leaves, use optax.partition with set_to_zero."
        )
    used = {*routes.follow_sam, *routes.bypass_sam}
    if frozen := [i for i in routes.perturbed if i not in used]:
        report.notes.append(
            f"The optimizer freezes {named(frozen)}, but SAM perturbs them, and spends some of its "
            "radius there. To leave them out, give sam mask=."
        )


class _Slopes(NamedTuple):
    """The slope of the loss along one leaf's update, for its gradient and for the negated one.

    Weight decay and noise add the same to both slopes, so only the gradient makes them differ.
    """

    along: float
    against: float


@jax.jit
def _compare(grads: Arrays, updates: Arrays, opposite: Arrays) -> list[tuple[jax.Array, ...]]:
    return [
        (jnp.any(a != b), trees.inner(g, a), trees.inner(g, b))
        for g, a, b in zip(trees.normalize(grads), updates, opposite, strict=True)
    ]


def _first_responses(trial: Trial, grads: Arrays, awaited: Sequence[int]) -> dict[int, _Slopes]:
    """Each `awaited` leaf's slopes, at the first step where negating `grads` alters its update."""
    negated = [-x for x in grads]
    state = mirrored = trial.first_state
    found: dict[int, _Slopes] = {}
    step, last = 0, _MOST_STEPS
    while len(found) < len(awaited) and (step := step + 1) <= last:
        updates, state = trial.step(state, grads)
        opposite, mirrored = trial.step(mirrored, negated)
        compared = jax.device_get(_compare(grads, updates, opposite))
        for i in awaited:
            differs, along, against = compared[i]
            if differs and i not in found:
                found[i] = _Slopes(float(along), float(against))
                last = min(last, 2 * step)  # Leaves with no response by then count as frozen.
    return dict(sorted(found.items()))


def _climbing(responses: dict[int, _Slopes]) -> list[int]:
    if sum(x.along - x.against for x in responses.values()) > 0:
        return [i for i, x in responses.items() if x.along > x.against]
    # The update as a whole descends. Global clipping and line searches couple the leaves, so a
    # single leaf counts as climbing only if its update follows the gradient for both signs.
    return [i for i, x in responses.items() if x.along > 0 > x.against]
