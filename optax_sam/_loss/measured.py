"""A call of the loss for a measurement, which must leave the user's objects as they are."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from optax_sam._base import nnx_models
from optax_sam._base.trees import PyTree
from optax_sam._loss.batch import Unsplit
from optax_sam._loss.call import Call


def _is_shared(x: Any) -> bool:
    return isinstance(x, Unsplit)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _OnCopies:
    """The loss, given fresh copies of its arguments. As a pytree, it shows a model's state."""

    loss_fn: Callable[..., Any]
    model: Unsplit | None  # An NNX model's graph, and its variables other than the parameters.

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Its signature says which keyword argument is the batch."""
        return self.loss_fn

    def __call__(self, params: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        def copy(x: Any) -> Any:
            return jax.tree.map(lambda leaf: leaf, x.value) if _is_shared(x) else x

        args, kwargs = jax.tree.map(copy, (args, kwargs), is_leaf=_is_shared)
        if self.model is not None:
            graph, state = self.model.value
            params = nnx_models.rebuild(graph, params, state)
        return self.loss_fn(params, *args, **kwargs)


def call_of(
    loss_fn: Callable[..., Any],
    params: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    wrt: Any,
) -> Call:
    """The call, with an NNX model's `wrt` variables as its parameters."""
    _, tree = nnx_models.as_pure(loss_fn, params, wrt)
    model = Unsplit(nnx_models.split(params, wrt)[::2]) if nnx_models.is_model(params) else None
    args, kwargs = jax.tree.map(
        lambda x: Unsplit(x) if nnx_models.is_model(x) else x,
        (args, kwargs),
        is_leaf=nnx_models.is_model,
    )
    return Call(_OnCopies(loss_fn, model), tree, args, kwargs)
