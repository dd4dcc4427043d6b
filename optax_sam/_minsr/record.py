"""The optimizer state, and the solver's status that it holds."""

import contextlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_sam._base import leaves, trees
from optax_sam._base.trees import PyTree
from optax_sam._minsr.step import Solution


class SolverInfo(NamedTuple):
    """How the updates of `minsr` or `gauss_newton` went.

    Attributes:
        failed: Whether the last update was NaN, because an input or a derivative was not finite,
            or a traced damping, momentum or weight was out of range.
        used_pseudo_inverse: Whether the last damping was lost in the kernel's rounding error, so
            that the step left out the directions that the precision cannot resolve.
        failures: The number of updates that have failed.
    """

    failed: jax.Array
    used_pseudo_inverse: jax.Array
    failures: jax.Array


class SolverState(NamedTuple):
    """The state of `minsr` and `gauss_newton`. Checkpoints hold it, so its layout is fixed."""

    solver_step: jax.Array
    solver_failed: jax.Array
    solver_used_pseudo_inverse: jax.Array
    solver_failures: jax.Array
    solver_previous: PyTree  # The last step that did not fail, or None without momentum.


def first_state(params: PyTree, has_momentum: bool) -> SolverState:
    trainable = leaves.trainable(params)
    previous = jax.tree.map(lambda x: jnp.zeros_like(x, trees.wide_dtype(x.dtype)), trainable)
    previous = leaves.with_whole_copies(previous, trainable, params)
    # Each field gets its own array, since a buffer cannot be donated twice.
    zeros = [jnp.zeros((), dtype) for dtype in (jnp.int32, bool, bool, jnp.int32)]
    return SolverState._make([*zeros, previous if has_momentum else None])


def previous_step(state: SolverState, like: PyTree) -> PyTree:
    """Returns the stored step. Raises unless it has the shapes of `like`, or both are None."""
    previous = state.solver_previous
    with contextlib.suppress(ValueError):  # A state that does not fit is refused below.
        previous = previous if like is None else leaves.restrict(previous, like)
    found, wanted = jax.tree.map(jnp.shape, (previous, like))
    if found != wanted:
        raise ValueError(
            f"state was made for other params or another momentum: its previous step has the "
            f"shapes {found}, but {wanted} is needed. Make a new one with tx.init(params)."
        )
    return previous


def next_state(state: SolverState, solution: Solution) -> SolverState:
    previous, failures = state.solver_previous, state.solver_failures
    if previous is not None:
        old = leaves.restrict(previous, solution.direction)
        previous = leaves.merge(trees.where(solution.failed, old, solution.direction), previous)
    return SolverState(
        optax.safe_increment(state.solver_step),
        solution.failed,
        solution.used_pseudo_inverse,
        jnp.where(solution.failed, optax.safe_increment(failures), failures),
        previous,
    )


def get_solver_info(opt_state: PyTree) -> SolverInfo:
    r"""The status of `minsr` or `gauss_newton`, found in the state of any chain.

    It tells how the system \((XX^T + \lambda I)\,a = r\) was solved, and works under `jit`.
    `opt_state` may be anything that holds the state, such as a `TrainState`.

    Examples:
        >>> import jax, jax.numpy as jnp, optax_sam
        >>> tx = optax_sam.gauss_newton(lambda w, y: w - y, 1e-3)
        >>> w = jnp.array(0.0)
        >>> _, state = jax.jit(tx.update)(None, tx.init(w), w, batch=jnp.array([1.0, jnp.nan]))
        >>> info = optax_sam.get_solver_info(state)
        >>> print(info.failed, info.failures)
        True 1
    """
    state = leaves.find_state(opt_state, SolverState, "minsr and gauss_newton")
    fields = state.solver_failed, state.solver_used_pseudo_inverse, state.solver_failures
    return SolverInfo(*jax.tree.leaves(fields))  # NNX wraps each array of a state in a variable.
