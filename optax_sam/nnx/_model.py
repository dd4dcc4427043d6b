"""Takes an NNX model apart, runs its loss as a pure function, and writes back what that changed."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from optax_sam._base import checks, models, trees
from optax_sam._base.trees import PyTree
from optax_sam._batching import aux_data
from optax_sam._loss.batch import Unsplit
from optax_sam._loss.call import Call
from optax_sam._loss.settings import Settings
from optax_sam._step.method import Method

# Within an update context, NNX matches the objects after a pass with those before it.
_CONTEXT = "optax_sam"


def split(model: Any, wrt: Any, *, warns: bool = False) -> models.Split:
    """`models.split` for an NNX model. It copies the variables, so later updates do not show."""
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"model must be an nnx.Module, got a {type(model).__name__}. For a tree of "
            "parameters, use the function of the same name in optax_sam."
        )
    graph, *states = nnx.split(model, nnx.Param if wrt is None else wrt, ...)
    trained, others = jax.tree.map(lambda x: x, states)
    if not jax.tree.leaves(trained):
        raise ValueError(
            f"wrt={wrt!r} selects no variable of the model. Try wrt=nnx.Param, or the variable "
            "type that you train."
        )
    is_adapter = [isinstance(x, nnx.LoRAParam) for _, x in nnx.to_flat_state(trained)]
    if warns and wrt is None and any(is_adapter) and not all(is_adapter):
        warnings.warn(
            "The model has LoRA adapters, but wrt was not given, so its other parameters are "
            "perturbed too and count in every norm. Pass the optimizer's filter: "
            "wrt=nnx.LoRAParam if they are frozen, or wrt=nnx.Param if they are trained.",
            stacklevel=4,
        )
    return models.Split(
        nnx.as_pure(trained),
        others,
        nnx.as_pure(nnx.merge_state(trained, others)),
        # `copy=True` makes new variables, which the model may change inside a JAX transformation.
        lambda *states: nnx.merge(graph, *states, copy=True),
        lambda tree: jax.tree.unflatten(jax.tree.structure(trained), jax.tree.leaves(tree)),
    )


def reject_stateful(model: nnx.Module, name: str) -> None:
    if others := jax.tree.leaves_with_path(nnx.state(model, nnx.Not(nnx.Param))):
        raise TypeError(
            "params is an NNX model with state other than parameters, such as "
            f"{jax.tree_util.keystr(others[0][0])}. Use optax_sam.nnx.{name}, which keeps "
            "statistics and random streams right."
        )


@jax.tree_util.register_static
class _Place(int):
    """Stands for an NNX object among the arguments, by its position among all such objects."""


def _is_node(x: Any) -> bool:
    return isinstance(x, (nnx.Pytree, nnx.Variable))


def _is_place(x: Any) -> bool:
    return isinstance(x, _Place)


def _by_path(state: PyTree) -> dict[str, Any]:
    return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(state)}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Changes:
    """What one pass of the loss changed in the model and the other NNX objects.

    Attributes:
        arrays: The arrays that the pass wrote, by their paths.
        structure: The tree structure of the objects' state afterwards.
        graph: The objects' graph afterwards, if the pass set an attribute, such as a mode.
    """

    arrays: dict[str, Any]
    structure: Any = dataclasses.field(metadata={"static": True})
    graph: Any = dataclasses.field(metadata={"static": True})


def _reject_metrics(changes: Changes) -> None:
    structure = changes.structure
    metrics = nnx.filter_state(
        structure.unflatten([0] * structure.num_leaves), nnx.metrics.MetricState
    )
    if any(
        jax.tree_util.keystr(k) in changes.arrays for k, _ in jax.tree.leaves_with_path(metrics)
    ):
        raise TypeError(
            "loss_fn updates an nnx.metrics object, which would count one part of the batch "
            "only. Return its values as aux, with has_aux=True and aux_reduce='concat', and "
            "update it outside the loss."
        )


class Snapshot:
    """A model, and the NNX objects among the other arguments, as they were before any pass.

    They are taken apart as one graph, so that what they share stays shared.

    Attributes:
        params: The model's `wrt` variables, as a tree of arrays.
        as_gradient: Gives a tree like `params` the form that `nnx.grad` returns.
        args: The other positional arguments, with a placeholder for each NNX object in them.
        kwargs: The keyword arguments, likewise.
        state: Every other variable. It is passed as an argument, so that each part of the batch
            can be given its own random keys.
    """

    def __init__(
        self, model: Any, wrt: Any, args: Any, kwargs: dict[str, Any], *, warns: bool = True
    ) -> None:
        self.params, *_, self.as_gradient = split(model, wrt, warns=warns)
        self._variables = self.as_gradient(self.params)
        self._nodes = [model]

        def set_aside(x: Any) -> Any:
            if not _is_node(x):
                return x
            self._nodes.append(x)
            return _Place(len(self._nodes) - 1)

        self.args, self.kwargs = jax.tree.map(set_aside, (args, kwargs), is_leaf=_is_node)
        trained = {(0, *path) for path, _ in nnx.to_flat_state(self._variables)}
        with nnx.split_context() as context:
            self._graph, _, rest = context.split(self._nodes, lambda path, _: path in trained, ...)
        self.state = Unsplit(nnx.as_pure(rest))

    def pure(
        self, loss_fn: Callable[..., Any], has_aux: bool, only: Any = None
    ) -> Callable[..., Any]:
        """Returns a pure function of `(params, *args, model_state, **kwargs)` that runs the loss.

        Its result is `(loss, (aux, changes))`. The filter `only` limits the variables in `changes`.
        """

        def state_of(nodes: Any) -> tuple[Any, Any]:
            with nnx.split_context(_CONTEXT) as context:
                return context.split(nodes, only or ..., ...)[:2]

        def pure_loss(params: PyTree, *args: Any, model_state: Any, **kwargs: Any) -> Any:
            with nnx.update_context(_CONTEXT):
                with nnx.merge_context(_CONTEXT, True) as context:
                    nodes = context.merge(self._graph, nnx.State({0: params}), model_state.value)
                before = _by_path(nnx.state(nodes, graph=True))
                args, kwargs = jax.tree.map(
                    lambda x: nodes[x] if _is_place(x) else x, (args, kwargs), is_leaf=_is_place
                )
                result = loss_fn(nodes[0], *args, **kwargs)
                graph, after = state_of(nodes)
            loss, aux = checks.loss_and_aux("loss_fn", result, has_aux)
            written = {k: x for k, x in _by_path(after).items() if x is not before.get(k)}
            keeps_graph = only is not None or graph == self._graph.with_same_outer_index()
            changes = Changes(written, jax.tree.structure(after), None if keeps_graph else graph)
            return loss, (aux, changes)

        # Keeps `loss_fn`'s signature, which says which keyword argument is the batch.
        return functools.update_wrapper(pure_loss, loss_fn, assigned=(), updated=())

    def call(self, pure_loss: Callable[..., Any]) -> Call:
        """Returns the `Call` of `pure_loss` on this snapshot's parameters, arguments and state."""
        return Call(pure_loss, self.params, self.args, {**self.kwargs, "model_state": self.state})

    def step(
        self,
        loss_fn: Callable[..., Any],
        method: Method,
        settings: Settings,
        run: Callable[[Call, Settings], tuple[Any, ...]],
    ) -> tuple[Any, ...]:
        """Returns what the SAM step `run` returns, and advances the model's state once."""
        pure_loss = self.pure(loss_fn, bool(settings.has_aux))

        @functools.wraps(pure_loss)
        def with_marker(*args: Any, **kwargs: Any) -> Any:
            loss, (aux, changes) = pure_loss(*args, **kwargs)
            if method.cuts_batch or method.options["axis_name"]:
                _reject_metrics(changes)
            # The marker is averaged as the statistics are, so it is 0 if the batch is all padding.
            return loss, aux_data.WithState(aux, (changes, jnp.ones(())))

        modes = aux_data.WithState(settings.aux_reduce, "state")
        (loss, (aux, (changes, marker))), *others = run(
            self.call(with_marker), dataclasses.replace(settings, has_aux=True, aux_reduce=modes)
        )
        # Such a method's only pass is perturbed, so weights that the loss rewrites would keep the
        # perturbation. They are taken from an unperturbed pass instead.
        if method.from_history:
            changes = self._with_params_of(changes, lambda: self.call(pure_loss)()[1][1])

        def settle(new: Any, old: Any) -> Any:
            new = aux_data.restore_state(new, old)
            may_be_padding = method.needs_batch and trees.is_floating(new)
            return jnp.where(marker > 0, new, old) if may_be_padding else new

        self.write_back(changes, settle)
        return ((loss, aux) if settings.has_aux else loss), *others

    def _with_params_of(self, changes: Changes, other: Callable[[], Changes]) -> Changes:
        """Replaces the writes to `params` in `changes` by those of the pass that `other` runs."""
        paths = _by_path([self._variables]).keys() & changes.arrays.keys()
        written = other().arrays if paths else {}
        return dataclasses.replace(changes, arrays=changes.arrays | {k: written[k] for k in paths})

    def write_back(self, changes: Changes, settle: Callable[..., Any] = lambda new, _: new) -> None:
        """Updates the caller's objects. `settle(new, old)` gives each changed array's value."""
        with nnx.update_context(_CONTEXT):
            with nnx.split_context(_CONTEXT) as context:
                old = _by_path(context.split(self._nodes)[1])
            new = {k: settle(x, old[k]) if k in old else x for k, x in changes.arrays.items()}
            paths = _by_path(changes.structure.unflatten([0] * changes.structure.num_leaves))
            state = changes.structure.unflatten(map((old | new).get, paths))
            if changes.graph is not None:
                with nnx.merge_context(_CONTEXT, False) as context:
                    context.merge(changes.graph, state)
                return
        # Writes only changed variables, since NNX forbids writing to those of an outer trace.
        written = set(map(id, new.values()))
        nnx.update(
            self._nodes,
            nnx.filter_state(
                state, lambda _, x: not written.isdisjoint(map(id, jax.tree.leaves(x)))
            ),
        )

    def rewritten(self, changes: Changes) -> dict[int, Any]:
        """The old values of the leaves of `params` that a pass wrote to, by position."""
        old = enumerate(_by_path([self._variables]).items())
        return {i: x for i, (path, x) in old if path in changes.arrays}
