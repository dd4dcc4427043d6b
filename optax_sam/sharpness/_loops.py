"""Loops that run in Python, where they can read a data set, and compile when they are traced."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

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


def repeat(count: int, step: Callable[[jax.Array, State], State], state: State) -> State:
    start = jnp.zeros((), jnp.int32), state
    return while_loop(lambda x: x[0] < count, lambda x: (x[0] + 1, step(*x)), start)[1]


def in_place(step: Callable[..., State]) -> Callable[..., State]:
    """Compiles `step(state, ...)` so that the new state takes over the old one's memory."""
    plain, donating = jax.jit(step), jax.jit(step, donate_argnums=0)
    # Under vmap the state may gain an axis, and its memory is then of no use.
    return lambda *x: (plain if any(map(checks.is_traced, jax.tree.leaves(x))) else donating)(*x)
