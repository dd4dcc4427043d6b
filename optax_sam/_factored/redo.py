"""Computes a result again from dense arrays, for the pieces whose factors cancel.

The pieces are taken one at a time, in a loop that has no steps when none is in doubt. So it costs
the memory of one dense piece, and no time unless it is needed.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optax_sam._base import jaxprs, varying
from optax_sam._base.trees import PyTree


def each(doubts: jax.Array, update: Callable[[PyTree, Any], PyTree], start: PyTree) -> PyTree:
    """`start`, after `update(so_far, place)` for each piece in doubt."""
    places = jnp.arange(len(doubts), dtype=jnp.int32)

    def next_from(place: Any) -> jax.Array:
        return jnp.min(jnp.where(doubts & (places >= place), places, len(places)))

    def step(state: tuple[jax.Array, PyTree]) -> tuple[jax.Array, PyTree]:
        place, so_far = state
        return next_from(place + 1), update(so_far, place)

    state = varying.over(varying.axes_of(doubts), (next_from(0), start))
    return jax.lax.while_loop(lambda state: state[0] < len(places), step, state)[1]


def take(place: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """Picks one piece. Unlike a slice, a gather does not copy a sharded batch to every device."""
    return lambda x: x.at[place[None]].get(mode="promise_in_bounds", wrap_negative_indices=False)[0]


@jax.custom_jvp
def with_derivative_of(estimate: jax.Array, value: jax.Array) -> jax.Array:
    """`value`, which a loop has made and reverse mode could not pass through."""
    return value


with_derivative_of.defjvp(lambda primals, tangents: (with_derivative_of(*primals), tangents[0]))


@functools.partial(jax.jit, static_argnums=0)
def if_in_doubt(
    fn: Callable[..., jax.Array], doubt: jax.Array, estimate: jax.Array, *operands: Any
) -> jax.Array:
    """One piece's `fn(*operands)` if in doubt, and otherwise `estimate`. It has no derivative."""

    def side_by_side(count: int, mapped: Any, *args: Any) -> tuple[jax.Array, bool]:
        doubts, estimates = (
            x if is_mapped else jnp.broadcast_to(x, (count, *x.shape))
            for x, is_mapped in zip(args[:2], mapped, strict=False)
        )

        def update(results: jax.Array, place: jax.Array) -> jax.Array:
            own = jax.tree.map(lambda x, m: take(place)(x) if m else x, args[2], mapped[2])
            return jax.lax.dynamic_update_index_in_dim(results, fn(*own), place, 0)

        return each(doubts, update, estimates), True

    def alone(doubt: jax.Array, estimate: jax.Array, operands: Any) -> jax.Array:
        return jax.lax.cond(doubt, lambda: fn(*operands), lambda: estimate)

    choose = jax.custom_batching.custom_vmap(alone)
    choose.def_vmap(side_by_side)
    estimate = varying.over(varying.axes_of(operands), estimate)
    return choose(*jax.lax.stop_gradient((doubt, estimate, operands)))


def is_call(equation: jaxprs.Equation) -> bool:
    """Whether a traced equation is `if_in_doubt`."""
    return equation.params.get("name") == if_in_doubt.__name__  # type: ignore[attr-defined]
