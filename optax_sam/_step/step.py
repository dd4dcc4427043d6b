"""One SAM step. Both doors, and every method, run this code."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from optax_sam._base import checks, leaves, trees
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._batching import aux_data, devices, explicit, groups
from optax_sam._batching.call import Batch, BatchArgnums, Call
from optax_sam._batching.objective import Loss, Objective, Pass
from optax_sam._batching.outputs import Outputs
from optax_sam._step import ascent
from optax_sam._step.method import Memory, Method


class Outcome(NamedTuple):
    """A step's results. What the step did not measure is None."""

    grads: PyTree
    memory: Memory
    aux: PyTree = None
    loss: jax.Array | None = None
    perturbed_loss: jax.Array | None = None
    grad_norm: jax.Array | None = None


class Problem(NamedTuple):
    """What is static in the caller's loss."""

    loss_fn: Callable[..., Any]
    has_aux: bool = False
    batch_argnums: BatchArgnums = None
    aux_reduce: aux_data.AuxReduce = None
    name: str = "loss_fn"


def ascend(
    method: Method,
    objective: Objective,
    weights: PyTree,
    rho: Scalar,
    memory: Memory,
    first: Pass | None = None,
) -> Outcome:
    """One ascent, and the gradient from there, for a whole batch or for one group."""
    chosen = method.chosen(objective.loss.params)
    second_order = method.options["second_order"]

    def perturb(grads: PyTree, weights: PyTree) -> tuple[PyTree, PyTree]:
        def grad_fn(eps: PyTree) -> PyTree:
            moved = ascent.displace(weights, eps)
            grads = objective.gradient(moved) if second_order else objective.evaluate(moved).grads
            return trees.widen(leaves.restrict(grads, chosen))

        direction, at = (trees.widen(leaves.restrict(x, chosen)) for x in (grads, weights))
        unit, state = method.perturbation.update(
            direction, memory.perturbation_state, at, rho=rho, grad_fn=grad_fn
        )
        return trees.scale(rho, unit), state

    if method.from_history:
        eps, _ = perturb(jax.tree.map(jnp.zeros_like, weights), weights)
        second = objective.evaluate(ascent.displace(weights, eps))
        _, state = perturb(second.grads, weights)
        grads = trees.nan_unless(ascent.is_valid(rho), second.grads)
        return Outcome(
            grads, memory._replace(perturbation_state=state), None, second.loss, second.loss
        )

    first = first or objective.evaluate(weights, keep_aux=True)
    if second_order:
        eps, pull_back, state = jax.vjp(perturb, first.grads, weights, has_aux=True)
    else:
        eps, state = perturb(first.grads, weights)
    second = objective.evaluate(ascent.displace(weights, eps))
    grads = trees.widen(second.grads)
    if second_order:
        via_grads, via_weights = pull_back(trees.conj(leaves.restrict(grads, chosen)))
        correction = trees.add(objective.pull_back(weights, via_grads), via_weights)
        grads = trees.add(grads, trees.conj(correction))
    grads, combined = method.combination.update(
        trees.widen(first.grads), grads, memory.combination_state
    )

    # A ReLU or a mask can hide a NaN of the first pass from the second.
    grad_norm = trees.norm(trees.widen(leaves.restrict(first.grads, chosen)))
    ok = jnp.isfinite(grad_norm) & trees.all_finite(leaves.complement(first.grads, chosen))
    ok &= ascent.is_valid(rho) & (jnp.asarray(method.options["p"]) >= 1)
    grads = trees.nan_unless(ok, grads)
    return Outcome(grads, Memory(state, combined), first.aux, first.loss, second.loss, grad_norm)


def group_objective(method: Method, loss: Loss, group: Batch) -> Objective:
    microbatch_size = method.options["microbatch_size"]
    if microbatch_size is not None and microbatch_size < group.size:
        return Objective(loss, group, microbatch_size=microbatch_size)
    return Objective(loss, group._replace(weights=None))


def group_function(
    method: Method, loss: Loss, weights: PyTree, rho: Scalar, memory: Memory
) -> Callable[[Batch], Outputs]:
    """The step of one group, with its results sorted for averaging."""
    weights, rho, memory = loss.devices.local((weights, jnp.asarray(rho), memory))
    modes = Outcome(grads="mean", memory=aux_data.STATE, aux=loss.aux_reduce)

    def of_group(group: Batch) -> Outputs:
        outcome = ascend(method, group_objective(method, loss, group), weights, rho, memory)
        return aux_data.sort(outcome, modes)

    return of_group


def most_groups_at_once(method: Method) -> int | None:
    m, microbatch_size = method.options["m"], method.options["microbatch_size"]
    return None if microbatch_size is None or m is None else max(1, microbatch_size // m)


def splits_batch(method: Method) -> bool:
    names = ("m", "microbatch_size", "example_weights")
    return any(method.options.get(name) is not None for name in names) or (
        method.options["axis_name"] not in (None, (), [])
    )


def bind_loss(method: Method, problem: Problem, params: PyTree, args: Any, kwargs: Any) -> Loss:
    options = method.options
    mesh = devices.find(options["axis_name"], (args, kwargs))
    cuts = options["m"] is not None or options["microbatch_size"] is not None
    pieces = cuts or bool(mesh.names)
    call = Call(
        args, kwargs, problem.batch_argnums, options["example_weights"], cuts=cuts, folds=pieces
    )
    fn, has_aux, _, aux_reduce, name = problem
    return Loss(fn, params, call, mesh, has_aux, aux_reduce, checks_aux=pieces, name=name)


def _run(
    method: Method,
    loss: Loss,
    rho: Scalar,
    memory: Memory,
    given: PyTree,
    skip: bool,
) -> Outcome:
    options, batch = method.options, loss.call.batch
    weights = leaves.trainable(loss.params)
    whole = Objective(loss, batch, loss.devices, options["microbatch_size"])
    if not loss.devices.names:
        weights = loss.devices.local(weights)
    first = None if given is None else Pass(None, None, given)
    if skip:
        first = first or whole.evaluate(weights)
        grads = method.combination.on_skipped(trees.widen(first.grads), memory.combination_state)
        return Outcome(trees.cast_like(grads, weights), memory, loss=first.loss)

    if options["m"] is None:
        outcome = ascend(method, whole, weights, rho, memory, first)
    else:
        results = groups.over_groups(
            group_function(method, loss, weights, rho, memory),
            batch,
            options["m"],
            loss.devices,
            most_at_once=most_groups_at_once(method),
            factored=options["factored"],
        )
        outcome = aux_data.unsort(results)

    new_memory = aux_data.restore_state(outcome.memory, memory)
    if jax.tree.leaves(memory):
        learned = trees.all_finite(outcome.grads)
        if batch.weights is not None:
            learned &= loss.devices.sum(batch.weights.sum()) > 0
        new_memory = trees.where(learned, new_memory, memory)
    return outcome._replace(grads=trees.cast_like(outcome.grads, weights), memory=new_memory)


def step(
    method: Method,
    problem: Problem,
    params: PyTree,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    rho: Scalar,
    memory: Memory,
    *,
    grads: PyTree = None,
    skip: bool = False,
) -> Outcome:
    """Takes the step.

    Args:
        method: The method and its options.
        problem: The loss function.
        params: Its first argument.
        args: Its other positional arguments.
        kwargs: Its keyword arguments.
        rho: This step's radius.
        memory: The state of the method's parts.
        grads: The first gradient, if the caller has one for the trainable leaves.
        skip: Whether this step goes without the second pass.
    """
    method.warn_of_rounding(method.chosen(params))

    def run(method: Method, params: Any, args: Any, kwargs: Any, rho: Any, memory: Any) -> Outcome:
        loss = bind_loss(method, problem, params, args, kwargs)
        return _run(method, loss, rho, memory, grads, skip)

    def out_specs() -> Outcome:
        specs = explicit.specs_of((leaves.trainable(params), memory))
        return Outcome(*specs, *[PartitionSpec()] * 4)

    operands = (params, args, kwargs, rho, memory)
    if method.options["m"] is None or skip:
        return run(method, *operands)

    def run_groups(method: Method) -> Outcome:
        return explicit.with_auto_axes(functools.partial(run, method), operands, out_specs)

    p = method.options["p"]
    if checks.is_traced(p) and method.options["factored"]:
        # `optax.inject_hyperparams` traces even the default, which alone keeps the rank low.
        return jax.lax.cond(
            p == 2, lambda: run_groups(method.with_p(2)), lambda: run_groups(method)
        )
    return run_groups(method)
