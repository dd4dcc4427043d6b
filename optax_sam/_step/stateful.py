"""A method's step as a function of its state: the radius, the schedule of ascents, the record."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optax_sam._base import channels_last, devices, leaves, states, trees
from optax_sam._base.trees import PyTree
from optax_sam._loss.bound import Convention, Pass
from optax_sam._loss.call import Call
from optax_sam._step import options, radius, record, sketch, step
from optax_sam._step.ascent import Inputs, Outcome
from optax_sam._step.method import Memory, Method
from optax_sam._step.record import AutoSamState, State


def init(method: Method, params: PyTree) -> State:
    trainable, memory = leaves.trainable(params), method.init(params)
    if jax.tree.leaves(memory) and jax.tree.leaves(params):
        memory = Memory(
            states.with_whole_copies(memory.perturbation_state, method.chosen(params), params),
            states.with_whole_copies(memory.combination_state, trainable, params),
        )
    dtype = trees.real_dtype(trainable)
    state = record.first_state(memory, dtype)
    if not method.is_automatic:
        return state
    return AutoSamState(*state, radius.init(dtype, from_history=method.from_history))


def _check_state(method: Method, state: Any) -> None:
    if not isinstance(state, AutoSamState if method.is_automatic else record.SamState):
        kind = "an automatic" if method.is_automatic else "a fixed"
        raise TypeError(
            f"state must be that of a method with {kind} radius, got a {type(state).__name__}. "
            "Make it with this method's init(params)."
        )


def advance(
    method: Method, state: State, call: Call, convention: Convention, first: Pass | None = None
) -> tuple[Outcome, State]:
    """One step, and the next state. `first` is the first pass, if the caller has made it."""
    _check_state(method, state)
    count = state.sam_step
    if isinstance(state, AutoSamState):
        strength = method.rho.strength_at(count)
        chosen = method.chosen(call.params)
        params_norm = jnp.sqrt(trees.inner(chosen, chosen))
        # Were the step not to wait for this norm, donated parameters would be copied to take it.
        rho = trees.nan_unless(~jnp.isnan(params_norm), radius.rho(state.sam_radius, strength))
    else:
        rho = method.rho(count) if callable(method.rho) else method.rho
        options.check_rho(rho)
    measures = method.from_history and (count + 1) % radius.HISTORY_PERIOD == 0
    used = jax.eval_shape(lambda: method.init(call.params))
    inputs = Inputs(rho, leaves.restrict(state.sam_memory, used), first, measures)

    def with_ascent() -> tuple[Outcome, State]:
        outcome = step.step(method, call, convention, inputs)
        new = record.next_state(state, outcome, rho)
        if isinstance(new, AutoSamState):
            assert outcome.response is not None
            seen = outcome.sketch
            if method.options["m"] is not None:  # The groups' first gradients are never summed.
                seen = sketch.of(leaves.restrict(outcome.grads, chosen))
            moved = radius.update(new.sam_radius, strength, outcome.response, params_norm, seen)
            new = new._replace(sam_radius=moved)
        return outcome, new

    def without_ascent() -> tuple[Outcome, State]:
        outcome = step.plain_step(method, call, convention, inputs)
        return outcome, record.next_state(state, outcome, 0.0)

    if method.when is None:
        return with_ascent()

    def branch(take: Callable[[], tuple[Outcome, State]]) -> tuple[Outcome, State]:
        outcome, new = channels_last.call(take)
        shared = Outcome(outcome.grads, outcome.memory, outcome.aux, outcome.loss)
        # Both branches must vary over the same devices.
        mesh = devices.find(method.options["axis_name"], call._replace(params=None))
        return mesh._replace(local_axes=mesh.local_axes.difference(mesh.names)).local((shared, new))

    return jax.lax.cond(
        method.when(count), lambda: branch(with_ascent), lambda: branch(without_ascent)
    )
