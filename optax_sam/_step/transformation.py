"""A method as an Optax transformation."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_sam._base import checks, leaves, nnx_models
from optax_sam._base.trees import PyTree
from optax_sam._loss.batch import ABSENT
from optax_sam._loss.bound import Convention, Pass
from optax_sam._loss.call import Call
from optax_sam._step import stateful
from optax_sam._step.method import Method
from optax_sam._step.options import Options
from optax_sam._step.record import State

_CALL = "tx.update(grads, state, params, value_fn=loss_fn, batch=batch)"
_VALUE_FN = Convention(has_aux=None, name="value_fn", must_use_params=True)
_MISPLACED = {
    name: f"Give it to the method itself, as in sam({name}=...)."
    for name in ("rho", *Options.__annotations__)
} | {"weights": "Put them in the batch, and give the method example_weights=."}


class KnowsLoss:
    """A `value_fn` that comes with its value at the unperturbed parameters."""

    loss: jax.Array


class StandsIn:
    """A `value_fn` that supplies the link's result, so that the rest of a chain can be tried."""

    def gradient(self, method: Method, updates: PyTree, params: PyTree) -> PyTree:
        raise NotImplementedError


class Transformation(optax.GradientTransformationExtraArgs):
    """An Optax transformation that knows its method, so that a function can run it too."""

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


def _given_gradient(grads: PyTree, trainable: PyTree) -> PyTree:
    """The caller's gradient for the trainable leaves."""
    problem = "grads must have the structure and shapes of params"
    fix = "Pass jax.grad(value_fn)(params, batch), or None."
    wanted = dict(jax.tree.leaves_with_path(trainable))
    given = dict(jax.tree.leaves_with_path(grads))
    for path, x in wanted.items():
        if path not in given or jnp.shape(given[path]) != x.shape:
            found = checks.describe(given[path]) if path in given else "missing"
            name = jax.tree_util.keystr(path)
            raise ValueError(
                f"{problem}, but grads{name} is {found} where params{name} has the shape "
                f"{x.shape}. {fix}"
            )
    try:
        return jax.tree.map(jnp.asarray, leaves.restrict(grads, trainable))
    except (TypeError, ValueError):
        raise ValueError(
            f"{problem}, got {jax.tree.structure(grads)} for {jax.tree.structure(trainable)}. {fix}"
        ) from None


def _first_pass(method: Method, grads: PyTree, call: Call) -> Pass | None:
    """The caller's pass, or None if the step must make its own."""
    trainable = leaves.require_trainable(call.params)
    if not jax.tree.leaves(grads):  # `nnx.Optimizer` turns None into an empty tree.
        return None
    grads, options = _given_gradient(grads, trainable), method.options
    if method.needs_batch or options["second_order"] or options["axis_name"] is not None:
        return None
    return Pass(call.fn.loss if isinstance(call.fn, KnowsLoss) else None, None, grads)


def build(method: Method) -> Transformation:
    def init(params: PyTree) -> State:
        _check_params(params)
        return stateful.init(method, params)

    def update(
        updates: PyTree,
        state: State,
        params: PyTree = None,
        *,
        value_fn: Callable[..., Any] | None = None,
        batch: Any = ABSENT,
        **extra_args: Any,
    ) -> tuple[PyTree, State]:
        if params is None:
            raise ValueError(f"params is None, but SAM evaluates the loss near it. Call {_CALL}.")
        value_fn = _require_value_fn(value_fn, extra_args)
        _check_params(params)
        args = () if batch is ABSENT else (batch,)
        call = Call(value_fn, params, args, _named_extras(value_fn, 1 + len(args), extra_args))
        checks.misplaced("SAM's update", extra_args.keys() - call.kwargs.keys(), _MISPLACED)
        first = _first_pass(method, updates, call)
        if isinstance(value_fn, StandsIn):
            return value_fn.gradient(method, updates, params), state
        try:
            outcome, state = stateful.advance(method, state, call, _VALUE_FN, first)
        except (TypeError, AttributeError) as error:
            if nnx_models.is_state(params) and not isinstance(value_fn, KnowsLoss):
                error.add_note(
                    "value_fn is given the model's parameters, not the model. Take it from "
                    "optax_sam.nnx.value_and_grad_with_fn(loss_fn)."
                )
            raise
        return leaves.fill_zeros(outcome.grads, params), state

    transformation = Transformation(init, update)
    transformation.method = method
    return transformation
