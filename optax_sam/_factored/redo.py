"""Computes a result again from dense arrays, for the examples whose factors cancel.

The examples are taken one at a time, in a loop that has no steps when none cancels. So it costs
the memory of one dense example, and no time unless it is needed.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optax_sam._base import jaxprs, varying
from optax_sam._base.trees import PyTree


def each(cancelling: jax.Array, update: Callable[[PyTree, Any], PyTree], start: PyTree) -> PyTree:
    """`start`, after `update(so_far, place)` for each example that cancels."""
    places = jnp.arange(len(cancelling), dtype=jnp.int32)

    def next_from(place: Any) -> jax.Array:
        return jnp.min(jnp.where(cancelling & (places >= place), places, len(places)))

    def step(state: tuple[jax.Array, PyTree]) -> tuple[jax.Array, PyTree]:
        place, so_far = state
        return next_from(place + 1), update(so_far, place)

    state = varying.over(varying.axes_of(cancelling), (next_from(0), start))
    return jax.lax.while_loop(lambda state: state[0] < len(places), step, state)[1]


def take(place: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """Picks one example. Unlike a slice, a gather does not copy a sharded batch to every device."""
    return lambda x: x.at[place[None]].get(mode="promise_in_bounds", wrap_negative_indices=False)[0]


@jax.custom_jvp
def with_derivative_of(estimate: jax.Array, value: jax.Array) -> jax.Array:
    """`value`, which a loop has made and reverse mode could not pass through."""
    return value


with_derivative_of.defjvp(lambda primals, tangents: (with_derivative_of(*primals), tangents[0]))


@functools.partial(jax.jit, static_argnums=0)
def if_cancels(
    fn: Callable[..., jax.Array], cancels: jax.Array, estimate: jax.Array, *operands: Any
) -> jax.Array:
    """One example's `fn(*operands)` if it cancels, or else `estimate`. It has no derivative."""

    def side_by_side(count: int, mapped: Any, *args: Any) -> tuple[jax.Array, bool]:
        cancelling, estimates = (
            x if is_mapped else jnp.broadcast_to(x, (count, *x.shape))
            for x, is_mapped in zip(args[:2], mapped, strict=False)
        )

        def update(results: jax.Array, place: jax.Array) -> jax.Array:
            own = jax.tree.map(lambda x, m: take(place)(x) if m else x, args[2], mapped[2])
            return jax.lax.dynamic_update_index_in_dim(results, fn(*own), place, 0)

        return each(cancelling, update, estimates), True

    def alone(cancels: jax.Array, estimate: jax.Array, operands: Any) -> jax.Array:
        return jax.lax.cond(cancels, lambda: fn(*operands), lambda: estimate)

    choose = jax.custom_batching.custom_vmap(alone)
    choose.def_vmap(side_by_side)
    estimate = varying.over(varying.axes_of(operands), estimate)
    return choose(*jax.lax.stop_gradient((cancels, estimate, operands)))


def is_call(equation: jaxprs.Equation) -> bool:
    """Whether a traced equation is `if_cancels`."""
    return equation.params.get("name") == if_cancels.__name__  # type: ignore[attr-defined]
