"""The optimizer state, and the record of the last step that it holds."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_sam._base import checks
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._step.method import Memory
from optax_sam._step.step import Outcome


class SamInfo(NamedTuple):
    """What the last update measured. NaN stands for a value not measured, or not finite.

    Attributes:
        rho: The radius; 0 on a step that skipped the second pass.
        grad_norm: The Euclidean norm of the first gradient, over the perturbed leaves. With `m`,
            the mean over the groups.
        loss: The loss at the unperturbed parameters, if the update took the first gradient
            itself, as it does for `grads=None`. `momentum_sam` gives the perturbed loss, the only
            one that it evaluates.
        perturbed_loss: The loss at the perturbed parameters.
    """

    rho: jax.Array
    grad_norm: jax.Array
    loss: jax.Array
    perturbed_loss: jax.Array


class SamState(NamedTuple):
    """The state of every method. Users' checkpoints hold it, so its layout is fixed.

    Flags mark the missing readings, since a NaN would trip checks that a state is finite.
    """

    sam_step: jax.Array
    sam_readings: jax.Array  # The fields of `SamInfo`, in order.
    sam_readings_known: jax.Array
    sam_memory: Memory


def first_state(memory: Memory, dtype: Any) -> SamState:
    count = len(SamInfo._fields)
    return SamState(
        jnp.zeros((), jnp.int32), jnp.zeros(count, dtype), jnp.zeros(count, bool), memory
    )


def next_state(state: SamState, outcome: Outcome, rho: Scalar) -> SamState:
    values = [rho, outcome.grad_norm, outcome.loss, outcome.perturbed_loss]
    dtype = state.sam_readings.dtype
    readings = jnp.stack([jnp.asarray(0 if x is None else x, dtype) for x in values])
    known = jnp.array([x is not None for x in values]) & jnp.isfinite(readings)
    step = optax.safe_increment(state.sam_step)
    return SamState(step, jnp.where(known, readings, 0), known, outcome.memory)


def find_one(opt_state: PyTree, kind: type, makers: str) -> Any:
    """The one state of type `kind` in an optimizer's state, however it is wrapped."""
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda x: isinstance(x, kind))
    found = [x for x in nodes if isinstance(x, kind)]
    if len(found) != 1:
        raise ValueError(
            f"opt_state must hold the state of exactly one of {makers}, but "
            f"{checks.describe(opt_state)} holds {len(found)}. Pass the state that tx.update "
            "returned or, to choose among several, a part of it such as opt_state[0]."
        )
    return found[0]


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
    state = find_one(opt_state, SamState, "sam and its variants")
    # NNX wraps each array of a state in a variable.
    (readings,), (known,) = map(jax.tree.leaves, (state.sam_readings, state.sam_readings_known))
    return SamInfo(*jnp.unstack(jnp.where(known, readings, jnp.nan), axis=-1))
