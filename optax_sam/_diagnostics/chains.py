"""Finds the faults of an Optax chain that no link can see from inside."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_sam._base import checks, trees
from optax_sam._base.trees import PyTree
from optax_sam._diagnostics.flat_loss import Arrays, FlatLoss
from optax_sam._diagnostics.report import Findings, Unchecked, listed
from optax_sam._diagnostics.trial import Routes, Trial, states_of
from optax_sam._step.record import AutoSamState, SamState

# How long a warm-up from zero and an accumulation together may hold the first update back.
_MOST_STEPS = 1024
_SAM_STATES = (SamState, AutoSamState)

_ACCUMULATES = (
    "optax.MultiSteps is around sam, which then ascends along the accumulated gradient but takes "
    "its second gradient on the last micro-batch alone. Write chain(sam, MultiSteps(base, k)), or "
    "pass the whole batch to sam(microbatch_size=...)."
)
_THROWN_AWAY = (
    "The output of a link before sam is thrown away, since SAM's second gradient replaces it. "
    "Clipping, noise, weight decay or an optimizer placed there never reaches the update, and a "
    "privacy mechanism there protects nothing. Put sam first and only once, as in chain(sam, "
    "clip_by_global_norm(1.0), adam(1e-3)). For privacy, add the noise to "
    "clipped_grad_sum(sam_loss(loss_fn), clip_norm)."
)
_DROPPERS = (
    "Look for set_to_zero, a factor or learning rate of zero, and links that compute a gradient of "
    "their own, such as minsr and gauss_newton."
)


def check_optimizer(optimizer: Any) -> None:
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise TypeError(
            f"optimizer must be an Optax transformation, got {checks.describe(optimizer)}. Try "
            "optimizer=optax.chain(sam(0.05), optax.adam(1e-3)), or the tx of a TrainState or an "
            "nnx.Optimizer."
        )


def check(
    optimizer: Any,
    loss: FlatLoss,
    value: float,
    grads: Arrays,
    batch: Sequence[PyTree],
    findings: Findings,
) -> None:
    if not (all(np.isfinite(x).all() for x in grads) and any(np.asarray(x).any() for x in grads)):
        raise Unchecked("a trial step needs a gradient that is finite and not zero", curable=True)
    grads = trees.cast_like(trees.conj(list(grads)), list(loss.params))
    try:
        trial = Trial(optimizer, loss, value, grads, batch)
        if states_of(optax.contrib.SAMState, trial.first_state):
            raise Unchecked("optax.contrib.sam climbs on purpose, on every other step")
        if is_wrapped := bool(_accumulators_of_sam(trial.first_state)):
            if _accumulates(trial, grads):
                findings.warnings.append(_ACCUMULATES)
                raise Unchecked("mend the place of MultiSteps first")
            findings.notes.append(f"This does no harm while k is 1: {_ACCUMULATES}")
        routes = trial.routes()
    except (TypeError, ValueError) as error:
        error.add_note(
            "diagnose calls optimizer.update(grads, state, params) on the floating leaves, with "
            "the extra arguments value_fn, batch, value and grad."
        )
        raise

    if not routes.has_sam:
        findings.notes.append(
            "No sam link of the optimizer was given the loss. That is right if the gradient comes "
            "from sam_grad, sam_loss or stateful_value_and_grad."
        )
    if is_wrapped:
        findings.skipped.append("Links before sam: MultiSteps around it hides them.")
    elif routes.is_input_changed:
        findings.warnings.append(_THROWN_AWAY)
    _check_updates(trial, routes, loss, grads, findings)


def _accumulators_of_sam(state: PyTree) -> list[Any]:
    found = []
    for outer in states_of(optax.MultiStepsState, state):
        if states_of(_SAM_STATES, outer.inner_opt_state):
            found += [outer, *_accumulators_of_sam(outer.inner_opt_state)]
    return found


def _accumulates(trial: Trial, grads: Arrays) -> bool:
    try:
        _, state = trial.step(trial.first_state, grads)
    except TypeError:  # Within a chain, MultiSteps keeps `value_fn` from what it wraps.
        return True
    return any(x.mini_step != 0 for x in _accumulators_of_sam(state))


def _check_updates(
    trial: Trial, routes: Routes, loss: FlatLoss, grads: Arrays, findings: Findings
) -> None:
    def named(indices: Sequence[int]) -> str:
        return listed([loss.paths[i] for i in indices])

    whose = "SAM's gradient" if routes.has_sam else "The gradient"
    dropped = f"{whose} is dropped by a later link"
    awaited = [i for i in routes.follow_sam if np.asarray(grads[i]).any()]
    responses = _first_responses(trial, grads, awaited)
    if not responses:
        when = f" in the first {_MOST_STEPS} steps" if awaited else ""
        findings.warnings.append(f"{dropped}: no update{when} depends on it. {_DROPPERS}")
        return
    if routes.bypass_sam:
        findings.warnings.append(f"{dropped} for {named(routes.bypass_sam)}. {_DROPPERS}")
    if broken := [i for i, x in responses.items() if not np.isfinite(x.along + x.against)]:
        findings.warnings.append(
            f"The optimizer turns a finite gradient into an update of {named(broken)} that is not "
            "finite. Look for an eps of zero, or a schedule that divides by the step."
        )
    elif (climbing := _climbing(responses)) and len(climbing) == len(responses):
        findings.warnings.append(
            "The chain climbs the loss: its update points along the gradient. sam returns a "
            "gradient, so exactly one link after it must negate that, as an optimizer does in "
            "chain(sam(0.05), optax.adam(1e-3))."
        )
    elif climbing:
        findings.warnings.append(
            f"The chain climbs the loss in {named(climbing)}, whose update points along the "
            "gradient. optax.masked hands on unchanged what it leaves out; to freeze leaves, use "
            "optax.partition with set_to_zero."
        )
    used = {*routes.follow_sam, *routes.bypass_sam}
    if frozen := [i for i in routes.perturbed if i not in used]:
        findings.notes.append(
            f"The optimizer freezes {named(frozen)}, but SAM perturbs them, and spends part of its "
            "radius there. To leave them out, give it mask=."
        )


class _Slopes(NamedTuple):
    """The slope of the loss along one leaf's update, for its gradient and for the negated one.

    Weight decay and noise add the same to both, so their difference is the gradient's own doing.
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
    """For each leaf, at the first step on which its update depends on the gradient's sign."""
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
                last = min(last, 2 * step)  # Leaves that are still waiting by then are frozen.
    return dict(sorted(found.items()))


def _climbing(responses: dict[int, _Slopes]) -> list[int]:
    if sum(x.along - x.against for x in responses.values()) > 0:
        return [i for i, x in responses.items() if x.along > x.against]
    # Global clipping and line searches tie a leaf to the others, so one alone takes more proof.
    return [i for i, x in responses.items() if x.along > 0 > x.against]
