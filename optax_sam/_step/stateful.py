"""A method's step as a function of its state: the radius, the schedule of ascents, the record."""

from typing import Any

import jax
import jax.numpy as jnp

from optax_sam._base import checks, devices, leaves, states, trees
from optax_sam._base.trees import PyTree
from optax_sam._loss.batch import ABSENT
from optax_sam._loss.call import Call
from optax_sam._loss.settings import Settings
from optax_sam._step import record, step
from optax_sam._step.ascent import Inputs, Outcome, Wanted
from optax_sam._step.method import Memory, Method, descending
from optax_sam._step.radius import Rule
from optax_sam._step.record import AutoSamState, SamState, State
from optax_sam._step.record import get_info as get_info
from optax_sam._step.response import Seen


def init(method: Method, params: PyTree) -> State:
    memory, dtype = method.init(params), trees.real_dtype(descending(params))
    if jax.tree.leaves(memory) and jax.tree.leaves(params):
        memory = Memory(
            states.with_whole_copies(memory.perturbation_state, method.chosen(params), params),
            states.with_whole_copies(memory.combination_state, descending(params), params),
        )
    state = record.first_state(memory, dtype)
    radius = method.rule.init(dtype, from_history=method.from_history)
    return state if radius is None else AutoSamState(*state, radius)


def _check_state(rule: Rule, state: Any) -> None:
    first = jax.eval_shape(lambda: rule.init(jnp.float32, from_history=False))
    if not isinstance(state, (SamState, AutoSamState)) or type(first) is not type(_radius(state)):
        kind = (
            "a steered" if rule.reads_validation else "an automatic" if rule.adapts else "a fixed"
        )
        raise TypeError(
            f"state must be that of a method with {kind} radius, got a {type(state).__name__}. "
            "Make it with this method's init(params)."
        )


def _latest(validation_loss: Any, axis_name: devices.AxisName, dtype: Any) -> jax.Array:
    """The validation loss as a mean over the devices that have one. NaN is no news."""
    if validation_loss is ABSENT:
        raise TypeError(
            'rho is "validation", but validation_loss is missing. Pass the latest one at every '
            "step, as in validation_loss=latest, and None or NaN until there is one. Without "
            'validation data, use rho="auto".'
        )
    latest = jnp.nan if validation_loss is None else validation_loss
    checks.scalar("validation_loss", latest, "validation_loss=jnp.mean(losses)")
    latest = jnp.asarray(latest, dtype)
    is_given = ~jnp.isnan(latest)
    pair = jnp.where(is_given, latest, 0), is_given.astype(dtype)
    return jnp.divide(*devices.find(axis_name, latest).sum(pair))


def _radius(state: State) -> PyTree:
    return getattr(state, "sam_radius", None)


def advance(
    method: Method,
    state: State,
    call: Call,
    settings: Settings,
    wanted: Wanted,
    validation_loss: Any = ABSENT,
) -> tuple[Outcome, State]:
    """One step, and the next state."""
    _check_state(method.rule, state)
    latest = None
    if method.rule.reads_validation:
        latest = _latest(validation_loss, settings.axis_name, state.sam_readings.dtype)
    count, radius = state.sam_step, _radius(state)
    rho, ascends = method.rule.radius(radius, count)
    if method.when is not None:
        ascends = jnp.logical_and(ascends, method.when(count))
    measures, period = (None, 1) if radius is None else method.measures(count)
    if radius is not None:
        chosen = method.chosen(call.params)
        params_norm = jnp.sqrt(trees.inner(chosen, chosen))
        # Were the step not to wait for this norm, donated parameters would be copied to take it.
        rho = trees.nan_unless(~jnp.isnan(params_norm), rho)

    memory = leaves.restrict(state.sam_memory, jax.eval_shape(lambda: method.init(call.params)))
    outcome = step.step(method, call, settings, Inputs(rho, memory, ascends, measures), wanted)
    # With a stride, the two losses are of different examples.
    info = (
        outcome.info._replace(perturbed_loss=jnp.asarray(jnp.nan))
        if method.stride
        else outcome.info
    )
    new = record.next_state(state, outcome.memory, info)
    if isinstance(new, AutoSamState) and outcome.response is not None:
        seen = Seen(outcome.response, period, params_norm, outcome.sketch, info.loss, latest)
        new = new._replace(sam_radius=method.rule.update(radius, count, seen))
    return outcome, new
