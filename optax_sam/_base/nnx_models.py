"""NNX models as pure functions. Flax is never imported here: whoever holds a model has it."""

import sys
from collections.abc import Callable
from typing import Any

import jax

from optax_sam._base.trees import PyTree


def library() -> Any:
    """`flax.nnx`, or None if nobody has imported it."""
    return sys.modules.get("flax.nnx")


def is_model(value: Any) -> bool:
    return library() is not None and isinstance(value, library().Module)


def is_state(value: Any) -> bool:
    return library() is not None and isinstance(value, library().State)


def split(model: Any, wrt: Any) -> tuple[Any, Any, Any]:
    """The model's graph, its `wrt` variables and the rest, copied so that later calls of the
    model do not show in them."""
    nnx = library()
    if not is_model(model):
        raise TypeError(
            f"model must be an nnx.Module, got a {type(model).__name__}. For a tree of "
            "parameters, use the function of the same name in optax_sam."
        )
    graph, params, rest = nnx.split(model, nnx.Param if wrt is None else wrt, ...)
    if not jax.tree.leaves(params):
        raise ValueError(
            f"wrt={wrt!r} selects no variable of the model. Try wrt=nnx.Param, or the variable "
            "type that you train."
        )
    return graph, *jax.tree.map(lambda x: x, (params, rest))


def rebuild(graph: Any, *states: Any) -> Any:
    """A model with variables of its own, which may be changed at the current trace level."""
    return library().merge(graph, *states, copy=True)


def reject_filter(wrt: Any, params: Any) -> None:
    """Refuses a `wrt` for `params` that are no NNX model."""
    if wrt is not None:
        raise TypeError(
            f"wrt={wrt!r} chooses variables of an NNX model, but params is a "
            f"{type(params).__name__}. Leave wrt out, and pass only the leaves you mean."
        )


def as_pure(
    loss_fn: Callable[..., Any], params: Any, wrt: Any = None
) -> tuple[Callable[..., Any], PyTree]:
    """A loss over a tree of arrays, and that tree, for measurements that leave a model as it is.

    Anything but an NNX model comes back unchanged.
    """
    if not is_model(params):
        reject_filter(wrt, params)
        return loss_fn, params
    graph, chosen, rest = split(params, wrt)

    def pure_loss(chosen: PyTree, *args: Any, **kwargs: Any) -> Any:
        return loss_fn(rebuild(graph, chosen, rest), *args, **kwargs)

    return pure_loss, library().as_pure(chosen)


def reject_stateful(params: Any, name: str) -> None:
    """Refuses a model whose statistics or random streams would be taken for parameters."""
    for model in filter(is_model, jax.tree.leaves(params, is_leaf=is_model)):
        nnx = library()
        others = jax.tree.leaves_with_path(nnx.state(model, nnx.Not(nnx.Param)))
        if others:
            raise TypeError(
                "params is an NNX model with state other than parameters, such as "
                f"{jax.tree_util.keystr(others[0][0])}. Use optax_sam.nnx.{name}, which keeps "
                "statistics and random streams right."
            )
