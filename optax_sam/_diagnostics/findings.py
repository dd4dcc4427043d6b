"""Traces SAM, `per_example_map` or minSR, to see what the engine makes of the gradients."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_sam import _factored as engine
from optax_sam._base import checks, leaves, nnx_models
from optax_sam._base.trees import PyTree
from optax_sam._batching import pairs, schedule, stride, sweep
from optax_sam._batching.outputs import Outputs
from optax_sam._loss.batch import Batch
from optax_sam._loss.bound import Convention
from optax_sam._loss.call import BatchArgnums, Call
from optax_sam._per_example import mapping
from optax_sam._per_example.examples import Settings, bind
from optax_sam._step import assembly, step, transformation
from optax_sam._step.ascent import Inputs, ascend


class Finding(NamedTuple):
    """What the engine made of one or more gradients, each given as a list of leaves."""

    trainable: PyTree
    passes: list[list[Any]]
    reasons: list[list[str]]
    groups: int
    groups_at_once: int
    bytes_per_group: int
    why_all_dense: str


def _plans(
    fn: Callable[[Batch], Outputs], batch: Batch, size: int, factored: bool
) -> tuple[engine.Plan, engine.Plan]:
    return sweep.plan_pieces(fn, batch, size, jnp.zeros((), jnp.int32), factored=factored)


def _of_sweep(
    gradients: Callable[[Batch], Outputs],
    trainable: PyTree,
    batch: Batch,
    size: int,
    most_at_once: int | None,
    factored: bool,
    as_run: Callable[[Batch], Outputs] | None = None,
) -> Finding:
    """`gradients` returns a list of them as its `mean`. `as_run` is what runs, if that differs."""
    batch = batch if batch.size else batch.as_padding()
    size = min(size, batch.size)
    count, plans = batch.size // size, _plans(gradients, batch, size, factored)
    plan = schedule.choose(plans, count, most_at_once, 1).plan
    plans = plans if as_run is None else _plans(as_run, batch, size, factored)
    running, _, width = schedule.choose(plans, count, most_at_once, 1)
    why = "" if count > 1 else "the batch is a single group"
    return Finding(
        trainable,
        [jax.tree.leaves(x, is_leaf=engine.is_lazy) for x in plan.results[0][0][0]],
        [jax.tree.leaves(x) for x in plan.reasons[0][0][0]],
        -(-batch.size // size),
        width,
        running.bytes_per_piece,
        why if factored else "factored=False",
    )


def _of_sam(call: Call, method: Any, batch_argnums: BatchArgnums, options: Any) -> Finding:
    if method is None:
        recipe = assembly.make(0.05, {**options, "m": options.get("m") or 1})
    else:
        recipe = transformation.method_of(method)
    m = recipe.options["m"]
    if m is None:
        raise ValueError("method has m=None, so no groups to explain. Try method=asam(0.5, m=1).")
    trainable, memory = leaves.require_trainable(call.params), recipe.init(call.params)
    loss = step.bind(recipe, call, Convention(has_aux=None, batch_argnums=batch_argnums))

    def both_gradients(group: Batch) -> Outputs:
        objective = step.group_objective(recipe, loss, group)
        first = stride.split(objective, recipe.options["ascent_stride"]).chosen.evaluate(trainable)
        outcome = ascend(recipe, objective, trainable, Inputs(0.05, memory, first))
        return Outputs(
            mean=([first.grads, outcome.grads],), total=(first.loss, outcome.perturbed_loss)
        )

    most, factored = recipe.most_groups_at_once, recipe.options["factored"]
    return _of_sweep(both_gradients, trainable, loss.batch, m, most, factored)


def _of_map(call: Call, fn: mapping.Function, wrt: Any, given: dict[str, Any]) -> Finding:
    options = dict(mapping.per_example_map.__kwdefaults__ or {})
    _reject(given.keys() - options, "with fn, which takes only the options of per_example_map.")
    options |= given
    reduce = options.pop("reduce")
    mapping.check(fn, reduce)
    settings = Settings("explain", call.fn, **options)
    loss_fn, params = nnx_models.as_pure(call.fn, call.params, wrt)
    pure = Call(lambda *args: checks.without_aux(loss_fn(*args)), params, call.args, {})
    examples = bind(settings, pure, is_local=True)

    def of_pure(grads: PyTree) -> PyTree:
        if nnx_models.is_model(call.params):
            form = jax.tree.structure(nnx_models.split(call.params, wrt)[1])
            grads = jax.tree.unflatten(form, jax.tree.leaves(grads))
        return fn(grads)

    def as_run(piece: Batch) -> Outputs:
        return mapping.of_example(examples, of_pure, reduce, piece)[0]

    def with_gradient(piece: Batch) -> Outputs:
        results, grads = mapping.of_example(examples, of_pure, reduce, piece)
        return results._replace(mean=([grads], results.mean))

    batch, most = examples.loss.batch, settings.microbatch_size
    return _of_sweep(with_gradient, examples.trainable, batch, 1, most, settings.factored, as_run)


def _of_gram(call: Call, method: pairs.GramTransformation) -> Finding:
    if len(call.args) != 1:
        raise TypeError(
            f"With minsr or gauss_newton, one batch must follow params, got {len(call.args)} "
            "arguments. Try explain(log_psi, params, samples, method=minsr(log_psi, 1e-3))."
        )
    source, size = method.blocks(call.fn, call.params, *call.args)
    return Finding(
        leaves.trainable(call.params),
        [source.types],
        [source.reasons],
        source.examples.size,
        size,
        source.plan.bytes_per_piece,
        "" if method.factored else "factored=False",
    )


def _reject(names: Collection[str], because: str) -> None:
    if names:
        raise TypeError(f"{', '.join(sorted(names))} cannot be given {because}")


def find(call: Call, fn: mapping.Function | None, wrt: Any, given: dict[str, Any]) -> Finding:
    """Chooses what to trace from `explain`'s keywords, of which `given` holds the rest."""
    if fn is not None:
        return _of_map(call, fn, wrt, given)
    _reject(given.keys() & {"reduce", "keep_batch_dim"}, "without fn. Try fn=optax.tree.norm.")
    options = dict(given)
    method, batch_argnums = options.pop("method", None), options.pop("batch_argnums", None)
    if method is not None and options:
        raise TypeError(f"Give {', '.join(options)} to method, as in method=asam(0.5, m=1).")
    if isinstance(method, pairs.GramTransformation):
        unused = given.keys() - {"method"} | (set() if wrt is None else {"wrt"})
        _reject(unused, "with minsr or gauss_newton, which take plain params and one batch.")
        return _of_gram(call, method)
    pure = Call(*nnx_models.as_pure(call.fn, call.params, wrt), call.args, {})
    return _of_sam(pure, method, batch_argnums, options)
