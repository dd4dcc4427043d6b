"""The Optax door."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_sam._base import channels_last, checks, leaves, nnx_models, trees
from optax_sam._base.trees import PyTree
from optax_sam._batching import devices
from optax_sam._step import options as shared
from optax_sam._step import record, step
from optax_sam._step.method import Method
from optax_sam._step.record import SamState

_CALL = "tx.update(grads, state, params, value_fn=loss_fn, batch=batch)"


class _Absent:
    def __repr__(self) -> str:
        return "<absent>"


ABSENT: Any = _Absent()


class Transformation(optax.GradientTransformationExtraArgs):
    """An Optax transformation that knows its method, so that the pure door can run it too."""

    method: Method


def method_of(transformation: Any) -> Method:
    if not isinstance(transformation, Transformation):
        raise TypeError(
            "method must be a method of this library, outside any chain, got "
            f"{checks.describe(transformation)}. Try method=optax_sam.asam(0.5)."
        )
    return transformation.method


def _check_params(params: PyTree) -> None:
    def is_masked(x: Any) -> bool:
        return isinstance(x, optax.MaskedNode)

    if any(map(is_masked, jax.tree.leaves(params, is_leaf=is_masked))):
        raise ValueError(
            "params has leaves hidden by optax.masked or optax.partition, but SAM needs them all "
            "to evaluate the loss. Put it first and choose leaves with mask=, as in "
            "optax.chain(sam(0.05, mask=mask), optax.partition(...))."
        )


def _named_extras(value_fn: Any, count: int, extras: dict[str, Any]) -> dict[str, Any]:
    """The extras that `value_fn` names after its first `count` arguments."""
    try:
        signature = inspect.signature(value_fn)
    except ValueError:  # Some built-in functions have none.
        return {}
    parameters = list(signature.parameters.values())
    taken = [p for p in parameters[:count] if p.kind is not p.KEYWORD_ONLY]
    by_name = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    names = {p.name for p in parameters if p.kind in by_name and not any(p is t for t in taken)}
    named = {name: value for name, value in extras.items() if name in names}
    try:
        signature.bind(*[None] * count, **named)
    except TypeError as error:
        shown = ", ".join(["params", "batch"][:count] + [f"{name}=..." for name in named])
        raise TypeError(
            f"value_fn{signature} cannot be called as value_fn({shown}): {error}. Give batch= if "
            "and only if value_fn takes the batch second, and its other arguments by name, as in "
            f"{_CALL[:-1]}, key=key), or extra_args={{'key': key}} for a TrainState."
        ) from None
    return named


def _require_value_fn(value_fn: Any, extras: dict[str, Any]) -> Callable[..., Any]:
    if value_fn is None and "grad_fn" in extras:
        raise TypeError(
            f"grad_fn belongs to optax.contrib.sam. Pass the loss in its place, as in {_CALL}."
        )
    if value_fn is None:
        raise TypeError(
            f"value_fn must be a function, got None. Call {_CALL}. With Flax, use "
            "optax_sam.linen.TrainState or optax_sam.nnx.value_and_grad_with_fn."
        )
    checks.function("value_fn", value_fn, _CALL)
    return value_fn


def _call_for_loss(params: PyTree, *args: Any, value_fn: Callable[..., Any], **named: Any) -> Any:
    """`value_fn` is an argument so that, if it is a pytree, the keys in it are seen."""
    try:
        return checks.without_aux(value_fn(params, *args, **named))
    except (TypeError, AttributeError) as error:
        if nnx_models.is_state(params):
            error.add_note(
                "value_fn is given the model's parameters, not the model. Take it from "
                "optax_sam.nnx.value_and_grad_with_fn(loss_fn)."
            )
        raise


def _first_gradient(method: Method, grads: PyTree, weights: PyTree) -> PyTree:
    """The caller's gradient for the trainable leaves, or None if the step must take its own."""
    options = method.options
    own = step.splits_batch(method) or options["second_order"] or options["axis_name"] is not None
    if not jax.tree.leaves(grads):  # `nnx.Optimizer` turns None into an empty tree.
        return None
    try:
        grads = jax.tree.map(jnp.asarray, leaves.restrict(grads, weights))
        fits = jax.tree.map(jnp.shape, grads) == jax.tree.map(jnp.shape, weights)
    except (TypeError, ValueError):
        fits = False
    if not fits:
        raise ValueError(
            f"grads must have the structure and shapes of params, got {jax.tree.structure(grads)} "
            f"for {jax.tree.structure(weights)}. Pass jax.grad(value_fn)(params, batch), or None."
        )
    return None if own else grads


def build(method: Method) -> Transformation:
    def init(params: PyTree) -> SamState:
        _check_params(params)
        return record.first_state(method.init(params), trees.real_dtype(leaves.trainable(params)))

    def update(
        updates: PyTree,
        state: SamState,
        params: PyTree = None,
        *,
        value_fn: Callable[..., Any] | None = None,
        batch: Any = ABSENT,
        **extra_args: Any,
    ) -> tuple[PyTree, SamState]:
        if params is None:
            raise ValueError(f"params is None, but SAM evaluates the loss near it. Call {_CALL}.")
        value_fn = _require_value_fn(value_fn, extra_args)
        _check_params(params)
        args = () if batch is ABSENT else (batch,)
        named = {**_named_extras(value_fn, 1 + len(args), extra_args), "value_fn": value_fn}
        grads = _first_gradient(method, updates, leaves.require_trainable(params))
        problem = step.Problem(_call_for_loss, name="value_fn")
        rho = method.rho(state.sam_step) if callable(method.rho) else method.rho
        shared.check_rho(rho)

        def take(skip: bool) -> tuple[PyTree, SamState]:
            outcome = step.step(
                method, problem, params, args, named, rho, state.sam_memory, grads=grads, skip=skip
            )
            result = outcome.grads, record.next_state(state, outcome, 0.0 if skip else rho)
            if method.when is None:
                return result
            # Both branches must vary over the same devices.
            mesh = devices.find(method.options["axis_name"], (args, named))
            return mesh._replace(local_axes=mesh.local_axes.difference(mesh.names)).local(result)

        if method.when is None:
            grads, state = take(skip=False)
        else:
            grads, state = jax.lax.cond(
                method.when(state.sam_step),
                lambda: channels_last.call(lambda: take(skip=False)),
                lambda: channels_last.call(lambda: take(skip=True)),
            )
        return leaves.fill_zeros(grads, params), state

    transformation = Transformation(init, update)
    transformation.method = method
    return transformation
