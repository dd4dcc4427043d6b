"""The optimizer state, and the record of the last step that it holds."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_sam._base import leaves, states
from optax_sam._base.trees import PyTree
from optax_sam._step.ascent import SamInfo as SamInfo
from optax_sam._step.method import Memory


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


def first_state(memory: Memory, dtype: Any) -> SamState:
    count = len(SamInfo._fields)
    return SamState(
        jnp.zeros((), jnp.int32), jnp.zeros(count, dtype), jnp.zeros(count, bool), memory
    )


def next_state(state: State, memory: Memory, info: SamInfo) -> State:
    values = jnp.stack([jnp.asarray(x, state.sam_readings.dtype) for x in info])
    return state._replace(
        sam_step=optax.safe_increment(state.sam_step),
        sam_readings=jnp.where(jnp.isfinite(values), values, 0),
        sam_readings_known=jnp.isfinite(values),
        sam_memory=leaves.merge(memory, state.sam_memory),
    )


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
    state = states.find_one(opt_state, (SamState, AutoSamState), "sam and its variants")
    # NNX wraps each array of a state in a variable.
    (readings,), (known,) = map(jax.tree.leaves, (state.sam_readings, state.sam_readings_known))
    return SamInfo(*jnp.unstack(jnp.where(known, readings, jnp.nan), axis=-1))
