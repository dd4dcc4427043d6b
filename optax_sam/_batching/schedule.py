"""Chooses how many pieces of a batch to compute side by side, and by which plan."""

import math
from typing import NamedTuple

import jax

from optax_sam import _factored as engine
from optax_sam._base import hardware
from optax_sam._base.hardware import MIB
from optax_sam._base.trees import PyTree


class Schedule(NamedTuple):
    plan: engine.Plan
    lanes: int  # Equal runs of the batch that advance together.
    width: int  # The pieces that each lane takes in one step.


def shards(data: PyTree) -> int:
    """Over how many devices `jit` may have spread the batch."""
    mesh = jax.typeof(jax.tree.leaves(data)[0]).sharding.mesh
    return math.prod(mesh.shape[name] for name in mesh.auto_axes)


def budget(plan: engine.Plan) -> int:
    """The bytes to spend on the pieces in flight on one device."""
    if not plan.is_factored:
        return hardware.batch_budget(16 * MIB)
    # A CPU is fastest on what fits its cache. But each step also makes a pass over the sums,
    # which a large model must spread over enough examples. Tables need only two.
    spread = max(plan.dense_bytes - plan.table_bytes, min(plan.dense_bytes, plan.bytes_per_piece))
    return hardware.batch_budget(max(32 * MIB, 2 * spread))


def even_width(count: int, most: int) -> int:
    """The width of at most `most` that covers `count` in the fewest steps, repeating least."""
    steps = -(-count // max(most, 1))
    return -(-count // steps)


def choose(
    plans: tuple[engine.Plan, engine.Plan], count: int, most_at_once: int | None, devices: int
) -> Schedule:
    plain, plan = plans
    lanes = math.gcd(count, devices, most_at_once or 0)
    most = most_at_once // lanes if most_at_once else budget(plan) // plan.bytes_per_piece
    width = even_width(count // lanes, most)
    if plan.acts_on_the_outside:  # No piece may be repeated.
        width = max(w for w in range(1, width + 1) if count // lanes % w == 0)
    # A batch that is one piece has no copies of the parameters to save.
    if count == 1 or not (plan.is_factored or lanes * width > 1):
        plan = plain
    return Schedule(plan._replace(runs_in_loop=lanes * width < count), lanes, width)
