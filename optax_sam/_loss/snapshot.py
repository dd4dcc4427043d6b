"""Runs a loss of NNX objects as a pure function, and writes back what one pass changed."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax

from optax_sam._base import checks, nnx_models
from optax_sam._base.trees import PyTree
from optax_sam._loss.batch import Unsplit
from optax_sam._loss.call import Call


@jax.tree_util.register_static
class _Place(int):
    """Stands for an NNX object among the arguments, by its position among all such objects."""


def _is_node(x: Any) -> bool:
    nnx = nnx_models.library()
    return isinstance(x, (nnx.Pytree, nnx.Variable))


def _is_place(x: Any) -> bool:
    return isinstance(x, _Place)


def _variables(node: Any, only: Any = ...) -> dict[tuple[Any, ...], Any]:
    nnx = nnx_models.library()
    return dict(nnx.to_flat_state(nnx.state(node, only)))


def _same(variable: Any, values: list[Any] | None) -> bool:
    now = jax.tree.leaves(variable)
    return values is not None and list(map(id, now)) == list(map(id, values))


def warn_of_frozen_variables(variables: Any) -> None:
    nnx = nnx_models.library()
    is_adapter = [isinstance(x, nnx.LoRAParam) for _, x in nnx.to_flat_state(variables)]
    if any(is_adapter) and not all(is_adapter):
        warnings.warn(
            "The model has LoRA adapters, but wrt was not given, so its other parameters are "
            "perturbed too and count in every norm. Pass the optimizer's filter: "
            "wrt=nnx.LoRAParam if they are frozen, or wrt=nnx.Param if they are trained.",
            stacklevel=4,
        )


class Snapshot:
    """A model, and the NNX objects among the other arguments, as they were before any pass.

    They are taken apart as one graph, so that what they share stays shared.

    Attributes:
        params: The model's `wrt` variables, as a tree of arrays.
        args: The other positional arguments, with a placeholder for each NNX object in them.
        kwargs: The keyword arguments, likewise.
        state: Every other variable, to be passed as an argument so that its keys are seen.
    """

    def __init__(self, model: Any, wrt: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nnx = nnx_models.library()
        _, self._variables, _ = nnx_models.split(model, wrt)
        if wrt is None:
            warn_of_frozen_variables(self._variables)
        self._nodes = [model]

        def set_aside(x: Any) -> Any:
            if not _is_node(x):
                return x
            self._nodes.append(x)
            return _Place(len(self._nodes) - 1)

        self.args, self.kwargs = jax.tree.map(set_aside, (args, kwargs), is_leaf=_is_node)
        trained = {(0, *path) for path, _ in nnx.to_flat_state(self._variables)}
        parts: Any = nnx.split(self._nodes, lambda path, _: path in trained, ...)
        self._graph, _, rest = parts
        self.state = Unsplit(nnx.as_pure(rest))
        self.params = nnx.as_pure(self._variables)

    def pure(
        self, loss_fn: Callable[..., Any], has_aux: bool, keep: Any = ...
    ) -> Callable[..., tuple[Any, Any]]:
        """The loss as `(loss, (aux, changes))`, with the changes to `keep` variables."""
        nnx = nnx_models.library()

        def pure_loss(params: PyTree, *args: Any, model_state: Any, **kwargs: Any) -> Any:
            nodes = nnx_models.rebuild(self._graph, nnx.State({0: params}), model_state.value)
            before = {k: jax.tree.leaves(v) for k, v in _variables(nodes, keep).items()}
            args, kwargs = jax.tree.map(
                lambda x: nodes[x] if _is_place(x) else x, (args, kwargs), is_leaf=_is_place
            )
            loss, aux = checks.loss_and_aux("loss_fn", loss_fn(nodes[0], *args, **kwargs), has_aux)
            after = _variables(nodes, keep)
            changes = {k: v for k, v in after.items() if not _same(v, before.get(k))}
            return loss, (aux, nnx.from_flat_state(changes))

        # The signature says which keyword argument is the batch.
        return functools.update_wrapper(pure_loss, loss_fn, assigned=(), updated=())

    def call(self, pure_loss: Callable[..., Any]) -> Call:
        """The call of a loss that `pure` has made, or of one with its arguments."""
        return Call(pure_loss, self.params, self.args, {**self.kwargs, "model_state": self.state})

    def write_back(self, changes: Any, settle: Callable[[Any, Any], Any] | None = None) -> None:
        """Updates the caller's objects. `settle(new, old)` gives each changed array's value."""
        nnx = nnx_models.library()
        old, flat = _variables(self._nodes), dict(nnx.to_flat_state(changes))
        if settle is not None:
            flat |= {k: jax.tree.map(settle, v, old[k]) for k, v in flat.items() if k in old}
        nnx.update(self._nodes, nnx.from_flat_state(flat))

    def as_variables(self, tree: PyTree) -> PyTree:
        """A tree like `params`, in the form that `nnx.grad` gives."""
        return jax.tree.unflatten(jax.tree.structure(self._variables), jax.tree.leaves(tree))
