"""Loops that run in Python, where they can read a data set, and compile when they are traced."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from optax_sam._base import checks

State = TypeVar("State")


def while_loop(
    keep_going: Callable[[State], Any], step: Callable[[State], State], state: State
) -> State:
    while not checks.is_traced(going := keep_going(state)):
        if not going:
            return state
        state = step(state)
    return jax.lax.while_loop(keep_going, step, state)


def in_place(step: Callable[..., State]) -> Callable[..., State]:
    """Compiles `step(state, ...)` so that the new state takes over the old one's memory."""
    plain, donating = jax.jit(step), jax.jit(step, donate_argnums=0)

    @functools.wraps(step)
    def run(*args: Any) -> State:
        # Under vmap the state may gain an axis, and its memory is then of no use.
        traced = any(map(checks.is_traced, jax.tree.leaves(args)))
        return (plain if traced else donating)(*args)

    return run
