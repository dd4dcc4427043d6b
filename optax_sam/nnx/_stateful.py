"""Runs a loss of NNX objects as a pure function, and writes back what one pass changed."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from optax_sam._base import checks, nnx_models
from optax_sam._base.trees import PyTree
from optax_sam._batching.call import NotPerExample


def _is_node(x: Any) -> bool:
    return isinstance(x, nnx.Pytree)


def _variables(node: Any, only: Any = ...) -> dict[tuple[Any, ...], Any]:
    return dict(nnx.to_flat_state(nnx.state(node, only)))


def _same(variable: Any, values: list[Any] | None) -> bool:
    now = jax.tree.leaves(variable)
    return values is not None and list(map(id, now)) == list(map(id, values))


class Snapshot:
    """A model, and the NNX objects among the other arguments, as they were before any pass.

    Attributes:
        params: The model's `wrt` variables, as a tree of arrays.
        args: The other positional arguments, with `None` in place of each NNX object.
        kwargs: The keyword arguments, likewise.
        state: Every other variable, to be passed as an argument so that its keys are seen.
    """

    def __init__(self, model: Any, wrt: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        graph, self._variables, rest = nnx_models.split(model, wrt)
        named: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        self._places = [name for name, value in named.items() if _is_node(value)]
        self._nodes = [model, *(named[name] for name in self._places)]
        others = [nnx.split(node) for node in self._nodes[1:]]
        self._graphs = [graph, *(graph for graph, _ in others)]
        self.state = NotPerExample(nnx.as_pure([rest, *(state for _, state in others)]))
        self.params = nnx.as_pure(self._variables)
        self.args = tuple(None if _is_node(x) else x for x in args)
        self.kwargs = {name: None if _is_node(x) else x for name, x in kwargs.items()}

    def pure(
        self, loss_fn: Callable[..., Any], has_aux: bool, keep: Any = ...
    ) -> Callable[..., tuple[Any, Any]]:
        """The loss as `(loss, (aux, changes))`, with the changes to `keep` variables."""

        def pure_loss(params: PyTree, *args: Any, model_state: Any, **kwargs: Any) -> Any:
            rest, *others = model_state.value
            nodes = [nnx_models.rebuild(self._graphs[0], params, rest)]
            nodes += map(nnx_models.rebuild, self._graphs[1:], others)
            before = [
                {k: jax.tree.leaves(v) for k, v in _variables(n, keep).items()} for n in nodes
            ]
            named: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
            named.update(zip(self._places, nodes[1:], strict=True))
            positional = [named.pop(position) for position in range(len(args))]
            output = loss_fn(nodes[0], *positional, **named)
            loss, aux = checks.loss_and_aux("loss_fn", output, has_aux)
            changes = [
                nnx.from_flat_state(
                    {k: v for k, v in _variables(node, keep).items() if not _same(v, old.get(k))}
                )
                for node, old in zip(nodes, before, strict=True)
            ]
            return loss, (aux, changes)

        return pure_loss

    def write_back(
        self, changes: list[Any], settle: Callable[[Any, Any], Any] | None = None
    ) -> None:
        """Updates the caller's objects. `settle(new, old)` gives each changed array's value."""
        for node, changed in zip(self._nodes, changes, strict=True):
            old = _variables(node)
            flat = dict(nnx.to_flat_state(changed))
            if settle is not None:
                flat |= {k: jax.tree.map(settle, v, old[k]) for k, v in flat.items() if k in old}
            nnx.update(node, nnx.from_flat_state(flat))

    def as_variables(self, tree: PyTree) -> PyTree:
        """A tree like `params`, in the form that `nnx.grad` gives."""
        return jax.tree.unflatten(jax.tree.structure(self._variables), jax.tree.leaves(tree))
