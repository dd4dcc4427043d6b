"""Traces SAM, `per_example_map` or minSR as they would run, and records the engine's plan."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax

from optax_sam._base import checks, leaves, models
from optax_sam._base.trees import PyTree
from optax_sam._batching import recording
from optax_sam._loss.call import BatchArgnums, Call
from optax_sam._per_example import mapping
from optax_sam._step import step, transformation
from optax_sam._step.ascent import Inputs, Wanted
from optax_sam._step.method import descending, make


def _run_sam(call: Call, method: Any, batch_argnums: BatchArgnums, options: Any) -> PyTree:
    if method is None:
        recipe = make(0.05, {**options, "m": options.get("m") or 1})
    else:
        recipe = transformation.method_of(method)
    if recipe.options["m"] is None:
        raise ValueError("method has m=None, so no groups to explain. Try method=asam(0.5, m=1).")
    leaves.require_trainable(call.params)
    recipe = dataclasses.replace(recipe, has_warned=True)  # The report says what is rounded.
    settings = recipe.settings("explain", call.fn, has_aux=None, batch_argnums=batch_argnums)
    step.step(recipe, call, settings, Inputs(0.05, recipe.init(call.params)), Wanted())
    return descending(call.params)


def _run_map(call: Call, fn: mapping.Function, wrt: Any, given: dict[str, Any]) -> PyTree:
    unknown = given.keys() - (mapping.per_example_map.__kwdefaults__ or {})
    _reject(unknown, "with fn, which takes only the options of per_example_map.")
    mapping.check(fn, given.get("reduce", "stack"))
    loss_fn, params = models.as_pure(call.fn, call.params, wrt)

    def loss_alone(*args: Any) -> Any:
        return checks.without_aux(loss_fn(*args))

    def of_pure(grads: PyTree) -> PyTree:
        return fn(models.split(call.params, wrt).as_gradient(grads))

    options: dict[str, Any] = given | {"has_aux": False}
    mapping.per_example_map(loss_alone, of_pure, **options)(params, *call.args)
    return leaves.trainable(params)


def _reject(names: Collection[str], because: str) -> None:
    if names:
        raise TypeError(f"{', '.join(sorted(names))} cannot be given {because}")


def _run(call: Call, fn: mapping.Function | None, wrt: Any, given: dict[str, Any]) -> PyTree:
    """Runs what `explain`'s keywords ask for, and returns the leaves that it differentiates."""
    if fn is not None:
        return _run_map(call, fn, wrt, given)
    _reject(given.keys() & {"reduce", "keep_batch_dim"}, "without fn. Try fn=optax.tree.norm.")
    options = dict(given)
    method, batch_argnums = options.pop("method", None), options.pop("batch_argnums", None)
    if method is not None and options:
        raise TypeError(f"Give {', '.join(options)} to method, as in method=asam(0.5, m=1).")
    if not isinstance(method, recording.JacobianTransformation):
        pure = Call(*models.as_pure(call.fn, call.params, wrt), call.args, {})
        return _run_sam(pure, method, batch_argnums, options)
    unused = given.keys() - {"method"} | (set() if wrt is None else {"wrt"})
    _reject(unused, "with minsr or gauss_newton, which take plain params and one batch.")
    if len(call.args) != 1:
        raise TypeError(
            f"With minsr or gauss_newton, one batch must follow params, got {len(call.args)} "
            "arguments. Try explain(log_psi, params, samples, method=minsr(log_psi, 1e-3))."
        )
    method.trial_step(call.fn, call.params, *call.args)
    return leaves.trainable(call.params)


def find(
    call: Call, fn: mapping.Function | None, wrt: Any, given: dict[str, Any]
) -> tuple[PyTree, recording.Loop]:
    """The types of the differentiated leaves, and the loop that makes their gradients."""
    flat, structure = jax.tree.flatten((call.params, call.args))
    types = {i: x for i, x in enumerate(flat) if isinstance(x, jax.ShapeDtypeStruct)}

    def run(arrays: dict[int, jax.Array]) -> PyTree:
        params, args = jax.tree.unflatten(structure, [arrays.get(*x) for x in enumerate(flat)])
        return _run(call._replace(params=params, args=args), fn, wrt, given)

    with recording.loops() as loops:
        trainable = jax.eval_shape(run, types)
    return trainable, max(reversed(loops), key=lambda loop: loop.fills_gram)
