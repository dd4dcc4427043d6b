"""The optimizer state, and a method's step as a function of it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_sam._base import checks, devices, leaves, trees
from optax_sam._base.trees import PyTree
from optax_sam._loss.batch import ABSENT
from optax_sam._loss.call import Call
from optax_sam._loss.settings import Settings
from optax_sam._step import step
from optax_sam._step.ascent import Inputs, Outcome, SamInfo, Wanted
from optax_sam._step.method import Memory, Method, descending
from optax_sam._step.radius import Rule
from optax_sam._step.response import Seen


class SamState(NamedTuple):
    """The state of a method with a fixed radius. Users' checkpoints hold it, so its layout stays.

    Flags mark the values not measured, since a NaN would trip checks that a state is finite.
    """

    sam_step: jax.Array
    sam_readings: jax.Array  # The fields of `SamInfo`, in order.
    sam_readings_known: jax.Array
    sam_memory: Memory


class AutoSamState(NamedTuple):
    """The state of a method with an automatic radius: `SamState`'s fields, and one more."""

    sam_step: jax.Array
    sam_readings: jax.Array
    sam_readings_known: jax.Array
    sam_memory: Memory
    sam_radius: PyTree


State = SamState | AutoSamState


def init(method: Method, params: PyTree) -> State:
    memory, dtype = method.init(params), trees.real_dtype(descending(params))
    if jax.tree.leaves(memory) and jax.tree.leaves(params):
        memory = Memory(
            leaves.with_whole_copies(memory.perturbation_state, method.chosen(params), params),
            leaves.with_whole_copies(memory.combination_state, descending(params), params),
        )
    readings = jnp.zeros(len(SamInfo._fields), dtype)
    state = SamState(jnp.zeros((), jnp.int32), readings, readings.astype(bool), memory)
    radius = method.rule.init(dtype, from_history=method.from_history)
    return state if radius is None else AutoSamState(*state, radius)


def _radius_state(rule: Rule, state: Any) -> PyTree:
    first = jax.eval_shape(lambda: rule.init(jnp.float32, from_history=False))
    found = getattr(state, "sam_radius", None)
    if not isinstance(state, State) or type(first) is not type(found):
        kind = '"validation"' if rule.reads_validation else '"auto"' if rule.adapts else "fixed"
        raise TypeError(
            f"rho is {kind}, but state is a {type(state).__name__} that was not made for such a "
            "radius. Make it with this method's init(params)."
        )
    return found


def _latest(validation_loss: Any, axis_name: devices.AxisName, dtype: Any) -> jax.Array:
    """The validation loss, averaged over the devices that have a finite one, or else NaN."""
    if validation_loss is ABSENT:
        raise TypeError(
            'rho is "validation", but validation_loss is missing. Pass the latest one at every '
            "step, as in validation_loss=latest, and None or NaN until there is one. Without "
            'validation data, use rho="auto".'
        )
    latest = jnp.nan if validation_loss is None else validation_loss
    checks.scalar("validation_loss", latest, "validation_loss=jnp.mean(losses)")
    latest = jnp.asarray(latest, dtype)
    is_given = jnp.isfinite(latest)
    pair = jnp.where(is_given, latest, 0), is_given.astype(dtype)
    return jnp.divide(*devices.find(axis_name, latest).sum(pair))


def advance(
    method: Method,
    state: State,
    call: Call,
    settings: Settings,
    wanted: Wanted,
    validation_loss: Any = ABSENT,
) -> tuple[Outcome, State]:
    """One step, and the next state."""
    rule, radius = method.rule, _radius_state(method.rule, state)
    count, dtype = state.sam_step, state.sam_readings.dtype
    latest = _latest(validation_loss, settings.axis_name, dtype) if rule.reads_validation else None
    rho, ascends = rule.radius(radius, count)
    if method.when is not None:
        ascends = jnp.logical_and(ascends, method.when(count))
    measures, period = method.measures(count) if rule.adapts else (None, 1)
    if rule.adapts:
        chosen = method.chosen(call.params)
        norm = jnp.sqrt(trees.inner(chosen, chosen)).astype(dtype)
        # Making `rho` depend on the norm has it computed first, so donated parameters need no copy.
        rho = trees.nan_unless(~jnp.isnan(norm), rho)

    memory = leaves.restrict(state.sam_memory, jax.eval_shape(lambda: method.init(call.params)))
    outcome = step.step(method, call, settings, Inputs(rho, memory, ascends, measures), wanted)
    info, measured = optax.tree.cast((outcome.info, outcome.response), dtype)
    if method.stride:  # The two losses are of different examples.
        info = info._replace(perturbed_loss=jnp.full((), jnp.nan, dtype))
    readings, memory = jnp.stack(info), leaves.merge(outcome.memory, state.sam_memory)
    known = jnp.isfinite(readings)
    new = SamState(optax.safe_increment(count), jnp.where(known, readings, 0), known, memory)
    if not rule.adapts:
        return outcome, new
    seen = Seen(measured, period, norm, outcome.sketch, info.loss, latest)
    return outcome, AutoSamState(*new, rule.update(radius, count, seen))


def get_info(opt_state: PyTree) -> SamInfo:
    """What the last update measured, found in the state of any chain.

    Args:
        opt_state: An optimizer's state, or anything that holds it, such as a `TrainState`.

    Returns:
        The record, with `.rho`, `.grad_norm`, `.loss` and `.perturbed_loss`.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_sam
        >>> tx = optax.chain(optax_sam.sam(0.5), optax.adam(1e-3))
        >>> a = jnp.array(1.0)
        >>> _, state = tx.update(None, tx.init(a), a, value_fn=lambda a: a**2)
        >>> info = optax_sam.get_info(state)
        >>> print(info.loss, info.grad_norm, info.perturbed_loss)
        1.0 2.0 2.25
    """
    state = leaves.find_state(opt_state, (SamState, AutoSamState), "sam and its variants")
    # NNX wraps each array of a state in a variable.
    (readings,), (known,) = map(jax.tree.leaves, (state.sam_readings, state.sam_readings_known))
    return SamInfo(*jnp.unstack(jnp.where(known, readings, jnp.nan), axis=-1))
