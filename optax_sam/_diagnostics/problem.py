"""The user's call, as one compiled function of two flat lists of arrays."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_sam._base import checks, jaxprs, leaves, nnx_models, trees

Arrays = Sequence[Any]


class Problem(NamedTuple):
    """`loss(weights, data)`, with every array that was passed in as an explicit input.

    Whatever else its program holds was therefore captured in a closure.
    """

    loss: Callable[[Arrays, Arrays], jax.Array]
    traced: jaxprs.Program
    weights: Arrays  # The floating leaves of the parameters.
    paths: Sequence[str]  # One for each of the weights.
    data: Arrays  # All other arrays: arguments, integer leaves and an NNX model's state.
    argnums: Sequence[int]  # Which argument each of the data is from, 0 being the parameters.
    untrainable: Sequence[str]  # Paths of the parameters' arrays that are not floating.


def build(loss_fn: Callable[..., Any], params: Any, args: Sequence[Any], wrt: Any) -> Problem:
    _, tree = nnx_models.as_pure(loss_fn, params, wrt)
    # The pure loss closes over a model's random streams, which would then look captured.
    graph, _, state = nnx_models.split(params, wrt) if nnx_models.is_model(params) else [None] * 3
    trainable = leaves.require_trainable(tree)
    named_weights, weights_def = jax.tree.flatten_with_path(trainable)
    frozen = leaves.complement(tree, trainable)
    others, others_def = jax.tree.flatten_with_path(((frozen, state), *args))
    arrays = {i: x for i, (_, x) in enumerate(others) if checks.is_array(x)}
    weights, data = [x for _, x in named_weights], list(arrays.values())
    if any(map(checks.is_traced, weights + data)):
        raise TypeError(
            "diagnose needs the values of params and args, got traced arrays. Call it outside "
            "jax.jit, jax.vmap and jax.grad, once before training."
        )

    @jax.jit
    def loss(weights: Arrays, data: Arrays) -> jax.Array:
        given = dict(zip(arrays, data, strict=True))
        (frozen, state), *args = jax.tree.unflatten(
            others_def, [given.get(i, x) for i, (_, x) in enumerate(others)]
        )
        tree = leaves.merge(jax.tree.unflatten(weights_def, weights), frozen)
        output = loss_fn(tree if graph is None else nnx_models.rebuild(graph, tree, state), *args)
        return checks.loss_and_aux("loss_fn", checks.without_aux(output), False)[0]

    try:
        traced, _ = jaxprs.trace(loss, weights, data)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        error.add_note(
            "diagnose traces loss_fn as jax.jit does. Use jax.numpy and jax.lax.cond on arrays, "
            "and pass flags and sizes as Python values."
        )
        raise
    return Problem(
        loss,
        traced,
        weights,
        paths=[jax.tree_util.keystr(path) for path, _ in named_weights],
        data=data,
        argnums=[others[i][0][0].idx for i in arrays],
        untrainable=[
            jax.tree_util.keystr(path)
            for path, x in jax.tree.leaves_with_path(frozen)
            if checks.is_array(x)
        ],
    )


class Backward(NamedTuple):
    """The backward pass of a problem."""

    traced: jaxprs.Program  # From (cotangent, *weights, *data) to (loss, *gradients).
    value_and_grad: Callable[[Arrays], tuple[float, list[jax.Array]]]  # Of the data.


def differentiate(problem: Problem) -> Backward | None:
    """The backward pass, or None if a `while_loop` rules one out."""

    @jax.jit
    def backward(cotangent: Any, weights: Arrays, data: Arrays) -> tuple[jax.Array, Arrays]:
        value, pull_back = jax.vjp(lambda weights: problem.loss(weights, data), weights)
        return value, pull_back(cotangent)[0]

    one = np.ones((), problem.traced.outputs[0].aval.dtype)
    try:
        traced, _ = jaxprs.trace(backward, one, problem.weights, problem.data)
    except ValueError as error:
        if "while_loop" in str(error):
            return None
        raise

    def value_and_grad(data: Arrays) -> tuple[float, list[jax.Array]]:
        value, grads = backward(one, problem.weights, data)
        return float(value), trees.widen(list(grads))

    return Backward(traced, value_and_grad)
