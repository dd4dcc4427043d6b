"""The boundary with Flax NNX, whose models are objects with state and not trees of parameters.

The rest of the core asks here, and treats models and trees alike. What needs Flax is in
`optax_sam.nnx`, which is imported only once a caller has passed a model, and so has Flax.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from optax_sam._base.trees import PyTree


class Split(NamedTuple):
    """A model as trees of arrays. A tree of parameters is its own `params` and `whole`."""

    params: PyTree  # The variables that `wrt` chooses.
    others: PyTree  # The rest, such as statistics and random streams.
    whole: PyTree  # Both, in one tree.
    rebuild: Callable[..., Any]  # A fresh model, from `whole` or from `params` and `others`.
    as_gradient: Callable[[PyTree], PyTree]  # Gives a tree like `params` the form of `nnx.grad`'s.


def is_model(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("flax.nnx"), "Module", ()))


def is_model_state(value: Any) -> bool:
    """Whether `value` is a model's variables without the model, as its optimizer passes them on."""
    return isinstance(value, getattr(sys.modules.get("flax.nnx"), "State", ()))


def _adapter() -> Any:
    return importlib.import_module("optax_sam.nnx._model")


def split(params: Any, wrt: Any = None, *, warns: bool = False) -> Split:
    """Copies a model's variables. `warns` if adapters suggest that `wrt` has been forgotten."""
    if is_model(params):
        return _adapter().split(params, wrt, warns=warns)
    if wrt is not None:
        raise TypeError(
            f"wrt={wrt!r} chooses variables of an NNX model, but params is a "
            f"{type(params).__name__}. Leave wrt out, and pass only the leaves you mean."
        )
    return Split(params, None, params, lambda tree, *_: tree, lambda tree: tree)


def as_pure(
    loss_fn: Callable[..., Any], params: Any, wrt: Any = None
) -> tuple[Callable[..., Any], PyTree]:
    """A loss of a tree of arrays, and that tree, for measurements that leave a model as it is."""
    model = split(params, wrt)

    def pure_loss(params: PyTree, *args: Any, **kwargs: Any) -> Any:
        return loss_fn(model.rebuild(params, model.others), *args, **kwargs)

    return pure_loss if is_model(params) else loss_fn, model.params


def snapshot(model: Any, wrt: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A model's `Snapshot`, whose `step` advances its statistics and random streams once."""
    return _adapter().Snapshot(model, wrt, args, kwargs, warns=False)


def reject_stateful(params: Any, name: str) -> None:
    """Refuses a model whose statistics or random streams would be taken for parameters."""
    for model in filter(is_model, jax.tree.leaves(params, is_leaf=is_model)):
        _adapter().reject_stateful(model, name)
