"""The user's call, as one compiled function of two flat lists of arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_sam._base import checks, flow, jaxprs, leaves, skeletons, trees
from optax_sam._loss.call import Call, name_of

Arrays = Sequence[Any]


class FlatLoss(NamedTuple):
    """`fn(params, data)`, with every array that was passed in as an explicit input.

    Whatever else its program holds was therefore captured in a closure.
    """

    fn: Callable[[Arrays, Arrays], jax.Array]
    traced: jaxprs.Program
    params: Arrays  # The floating leaves of the parameters.
    structure: Any  # Of the tree that they make.
    paths: Sequence[str]  # One for each of those.
    data: Arrays  # All other arrays: arguments, integer leaves and an NNX model's state.
    places: Mapping[str, int]  # Of the arguments' arrays in `data`, by their names in messages.
    untrainable: Sequence[str]  # Paths of the parameters' arrays that are not floating.


def require_values(caller: str, call: Call) -> None:
    if any(map(checks.is_traced, jax.tree.leaves(call))):
        raise TypeError(
            f"{caller} needs the values of params and args, got traced arrays. Call it outside "
            "jax.jit, jax.vmap and jax.grad."
        )


def _array_paths(tree: Any) -> list[str]:
    named = jax.tree.leaves_with_path(tree)
    return [jax.tree_util.keystr(path) for path, x in named if checks.is_array(x)]


def flatten(call: Call) -> FlatLoss:
    trainable = leaves.require_trainable(call.params)
    params, structure = jax.tree.flatten(trainable)
    frozen, slots = leaves.complement(call.params, trainable), list(call.arguments)
    skeleton, data = skeletons.split((list(call.arguments.values()), call.fn, frozen))
    names = [name_of(slot) + path for slot in slots for path in _array_paths(call.arguments[slot])]

    @jax.jit
    def fn(params: Arrays, data: Arrays) -> jax.Array:
        arguments, loss_fn, frozen = skeleton.fill(data)
        given = call.replacing(dict(zip(slots, arguments, strict=True)))
        output = given._replace(
            fn=loss_fn, params=leaves.merge(jax.tree.unflatten(structure, params), frozen)
        )()
        return checks.loss_and_aux("loss_fn", checks.without_aux(output), False)[0]

    try:
        traced, _ = jaxprs.trace(fn, params, data)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        error.add_note(
            "diagnose traces loss_fn as jax.jit does. Use jax.numpy and jax.lax.cond on arrays, "
            "and pass flags and sizes as Python values."
        )
        raise
    places = {name: i for i, name in enumerate(names)}
    paths = _array_paths(trainable)
    return FlatLoss(fn, traced, params, structure, paths, data, places, _array_paths(frozen))


def placed_like(x: Any, values: Any) -> Any:
    """`values`, placed as `x` is, so that a program compiled for `x` is used again."""
    if not isinstance(x, jax.Array):
        return values
    return jax.device_put(values, x.sharding if x.committed else None)


class Backward(NamedTuple):
    """The backward pass of a loss."""

    traced: jaxprs.Program  # From (cotangent, *params, *data) to (loss, *gradients).
    value_and_grad: Callable[[Arrays, Arrays], tuple[float, list[jax.Array]]]


def differentiate(loss: FlatLoss) -> Backward | None:
    """The backward pass, or None if a `while_loop` rules one out."""

    @jax.jit
    def backward(cotangent: Any, params: Arrays, data: Arrays) -> tuple[jax.Array, Arrays]:
        value, pull_back = jax.vjp(lambda params: loss.fn(params, data), params)
        return value, pull_back(cotangent)[0]

    one = np.ones((), loss.traced.outputs[0].aval.dtype)
    try:
        traced, _ = jaxprs.trace(backward, one, loss.params, loss.data)
    except ValueError:
        if _passes_through_a_loop(loss):
            return None
        raise

    def value_and_grad(params: Arrays, data: Arrays) -> tuple[float, list[jax.Array]]:
        value, grads = backward(one, params, data)
        return float(value), trees.widen(list(grads))

    return Backward(traced, value_and_grad)


def _passes_through_a_loop(loss: FlatLoss) -> bool:
    """Whether the loss depends on a `while_loop` whose body is given the parameters."""

    def rule(equation: jaxprs.Equation, operands: Sequence[flow.Marks]) -> flow.Marks | None:
        name = equation.primitive.name
        if name == "while" and any(operands[jaxprs.while_layout(equation)[1] :]):
            return flow.mark("looped")
        return flow.UNMARKED if name == "stop_gradient" else None

    inputs = [flow.mark("params")] * len(loss.params) + [flow.UNMARKED] * len(loss.data)
    return "looped" in flow.follow(loss.traced, inputs, rule)[0]
