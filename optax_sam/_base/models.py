"""The boundary with Flax NNX and Keras, whose models are objects and not trees of parameters.

Through these functions, the rest of the core treats models and trees alike. Code that needs Flax is
in `optax_sam.nnx`, which is imported only once a caller has passed a model, and so has Flax.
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


def within(tree: PyTree) -> list[Any]:
    """The models in a tree."""
    return list(filter(is_model, jax.tree.leaves(tree, is_leaf=is_model)))


def is_model_state(value: Any) -> bool:
    """Whether `value` is a model's variables without the model, as its optimizer passes them on."""
    return isinstance(value, getattr(sys.modules.get("flax.nnx"), "State", ()))


def _adapter() -> Any:
    return importlib.import_module("optax_sam.nnx._model")


def split(params: Any, wrt: Any = None, *, warns: bool = False) -> Split:
    """Copies a model's variables. With `warns`, warns if it has LoRA adapters but no `wrt`."""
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


def variables(params: Any, wrt: Any) -> tuple[PyTree, PyTree, Callable[..., Any]]:
    """Returns `(all variables, trained variables, apply)` for a tree, or an NNX or Keras model.

    `apply(fn, variables, *args)` calls `fn` on a model that has these variables. The user's own
    model stays as it is.
    """
    keras: Any = sys.modules.get("keras")  # Whoever holds a Keras model has imported it.
    if hasattr(keras, "Layer") and isinstance(params, keras.Layer):
        if wrt is not None:
            raise TypeError(f"wrt={wrt!r} is for NNX. In Keras, set a layer's trainable=False.")
        if keras.config.backend() != "jax" or not params.trainable_weights:
            raise ValueError(
                f"params is a Keras model on the {keras.config.backend()} backend, with "
                f"{len(params.trainable_weights)} trainable weights. Set KERAS_BACKEND=jax, build "
                "the model, and leave a layer trainable."
            )
        weights = params.weights

        def apply_keras(fn: Callable[..., Any], values: list[Any], *args: Any) -> Any:
            with keras.StatelessScope(list(zip(weights, values, strict=True)), collect_losses=True):
                return fn(params, *args)

        trained = [x.value if x.trainable else None for x in weights]
        return [x.value for x in weights], trained, apply_keras
    model = split(params, wrt)
    return model.whole, model.params, lambda fn, whole, *args: fn(model.rebuild(whole), *args)


def snapshot(model: Any, wrt: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A model's `Snapshot`, whose `step` advances its statistics and random streams once."""
    return _adapter().Snapshot(model, wrt, args, kwargs, warns=False)


def reject_stateful(params: Any, name: str) -> None:
    """Refuses a model whose statistics or random streams would be taken for parameters."""
    for model in within(params):
        _adapter().reject_stateful(model, name)
