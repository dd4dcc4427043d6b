"""Chooses how many groups of a batch to compute side by side, and tells `explain` of it."""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import optax

from optax_sam import _factored as engine
from optax_sam._base import hardware, trees
from optax_sam._base.hardware import MIB
from optax_sam._base.trees import PyTree

_TOKENS_PER_STEP = 64
_COST_OF_A_STEP = 1 / 16  # As a share of the work on its examples.


class Schedule(NamedTuple):
    plan: engine.Plan
    shards: int  # Equal runs of the batch that advance together.
    width: int  # The groups that each shard takes in one step.


def device_count(data: PyTree) -> int:
    """Over how many devices `jit` may have spread the batch."""
    mesh = jax.typeof(jax.tree.leaves(data)[0]).sharding.mesh
    return math.prod(mesh.shape[name] for name in mesh.auto_axes)


def budget(plan: engine.Plan) -> int:
    """The bytes to spend on the groups in flight on one device."""
    parameters = trees.size_in_bytes(list(plan.program.constants.values()))
    if not plan.is_factored:
        return hardware.batch_budget(16 * MIB, parameters)
    # A CPU is fastest on what fits its cache. But each step reads all the weights and running sums,
    # so a large matrix needs enough tokens a step to repay that. Embeddings need only two examples.
    forms = [x for x in next(iter(plan.gradients or ()), ()) if x and x.rank]
    matrices = sum(x.if_dense for x in forms)
    _, rank = max(((x.if_dense, x.rank or 1) for x in forms), default=(0, 1))
    each, sums = plan.bytes_per_example, plan.dense_bytes
    for_weights = min(each * _TOKENS_PER_STEP // rank, 5 * matrices, 128 * MIB)
    for_sums = max(3 * min(matrices, sums) // 4, 2 * min(each, sums))
    return hardware.batch_budget(max(32 * MIB, for_weights, for_sums), parameters)


def even_width(count: int, most: int) -> int:
    """The width of at most `most` that covers `count` in the fewest steps, repeating least."""
    steps = -(-count // max(most, 1))
    return -(-count // steps)


def best_width(count: int, most: int) -> int:
    """As `even_width`, but with more steps where that saves repeating examples in the last."""
    most = even_width(count, most)
    widths = {even_width(count, width) for width in range(most // 2 + 1, most + 1)}
    return min(widths, key=lambda width: -(-count // width) * (width + most * _COST_OF_A_STEP))


def choose(
    plans: tuple[engine.Plan, engine.Plan], count: int, most_at_once: int | None, devices: int
) -> Schedule:
    plain, plan = plans
    shards = math.gcd(count, devices, most_at_once or 0)
    most = most_at_once // shards if most_at_once else budget(plan) // plan.bytes_per_example
    width = best_width(count // shards, most)
    if plan.acts_on_the_outside:  # No group may be repeated.
        width = max(w for w in range(1, width + 1) if count // shards % w == 0)
    # Factoring saves nothing for a single group. A group with side effects takes the plain plan
    # too, since the factored plan may have to compute a group again.
    if count == 1 or plan.acts_on_the_outside or not (plan.is_factored or shards * width > 1):
        plan = plain
    return Schedule(plan._replace(runs_in_loop=shards * width < count), shards, width)


class Loop(NamedTuple):
    plan: engine.Plan
    groups: int
    at_once: int
    fills_gram: bool = False


class JacobianTransformation(optax.GradientTransformationExtraArgs):
    """An Optax transformation that works on the Jacobian of a function of one sample."""

    trial_step: Callable[[Callable[..., Any], PyTree, PyTree], Any]  # Takes (fn, params, samples).


_loops: contextvars.ContextVar[list[Loop]] = contextvars.ContextVar("recorded")


def record(loop: Loop) -> None:
    _loops.get([]).append(loop)


@contextlib.contextmanager
def recorded() -> Iterator[list[Loop]]:
    """Collects the loops that are traced in this context, inner loops before outer loops."""
    token = _loops.set([])
    try:
        yield _loops.get()
    finally:
        _loops.reset(token)
