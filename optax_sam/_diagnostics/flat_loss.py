"""The user's call, as one compiled function of two flat lists of arrays."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_sam._base import checks, compiled, flow, jaxprs, leaves, models, trees
from optax_sam._base.trees import PyTree
from optax_sam._loss.batch import Unsplit
from optax_sam._loss.call import Call

Arrays = Sequence[Any]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _OnCopies:
    """Calls the loss on fresh copies of NNX models. It is a pytree, so `others` can be traced."""

    loss_fn: Callable[..., Any]
    rebuild: Callable[..., Any]
    others: Unsplit  # The model's variables other than the parameters.

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Gives `inspect.signature` the loss's signature, which orders the keyword arguments."""
        return self.loss_fn

    def __call__(self, params: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        def is_model(x: Any) -> bool:
            return isinstance(x, Unsplit)

        def copy(x: Any) -> Any:
            return jax.tree.map(lambda leaf: leaf, x.value) if is_model(x) else x

        args, kwargs = jax.tree.map(copy, (args, kwargs), is_leaf=is_model)
        return self.loss_fn(self.rebuild(params, self.others.value), *args, **kwargs)


def call_of(caller: str, loss_fn: Any, model: models.Split, args: Any, kwargs: Any) -> Call:
    """Returns a `Call` that runs on copies of any NNX models. Errors name `caller`."""
    args, kwargs = jax.tree.map(
        lambda x: Unsplit(x) if models.is_model(x) else x, (args, kwargs), is_leaf=models.is_model
    )
    call = Call(
        _OnCopies(loss_fn, model.rebuild, Unsplit(model.others)), model.params, args, kwargs
    )
    if any(map(checks.is_traced, jax.tree.leaves(call))):
        raise TypeError(
            f"{caller} needs the values of params and args, got traced arrays. Call it outside "
            "jax.jit, jax.vmap and jax.grad."
        )
    return call


class FlatLoss(NamedTuple):
    """`fn(params, data)`, with every array that was passed in as an explicit input.

    Any other array in the traced program was therefore captured in a closure.
    """

    fn: Callable[[Arrays, Arrays], jax.Array]
    traced: jaxprs.Program
    params: Arrays  # The floating leaves of the parameters.
    structure: Any  # The tree structure of `params`.
    paths: Sequence[str]  # The path of each leaf in `params`.
    data: Arrays  # All other arrays: arguments, integer leaves and an NNX model's state.
    untrainable: Sequence[str]  # Paths of the parameters' arrays that are not floating.


def _array_paths(tree: Any) -> list[str]:
    named = jax.tree.leaves_with_path(tree)
    return [jax.tree_util.keystr(path) for path, x in named if checks.is_array(x)]


def flatten(call: Call) -> FlatLoss:
    trainable = leaves.require_trainable(call.params)
    params, structure = jax.tree.flatten(trainable)
    frozen = leaves.complement(call.params, trainable)
    packed = compiled.pack(call._replace(params=frozen))
    data = packed.arrays

    @jax.jit
    def fn(params: Arrays, data: Arrays) -> jax.Array:
        given = packed.unpack(data)
        whole = leaves.merge(jax.tree.unflatten(structure, params), given.params)
        output = given._replace(params=whole)()
        return checks.loss_and_aux("loss_fn", checks.without_aux(output), False)[0]

    try:
        traced, _ = jaxprs.trace(fn, params, data)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        error.add_note(
            "diagnose traces loss_fn as jax.jit does. Use jax.numpy and jax.lax.cond on arrays, "
            "and pass flags and sizes as Python values."
        )
        raise
    paths = _array_paths(trainable)
    return FlatLoss(fn, traced, params, structure, paths, data, _array_paths(frozen))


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
