"""Trial steps of the user's optimizer, in which `sam` hands on a gradient of our choice.

What the rest of the chain makes of that gradient then depends on no radius and no method.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from optax_sam._base import flow, jaxprs, leaves
from optax_sam._base.trees import PyTree
from optax_sam._diagnostics.flat_loss import Arrays, FlatLoss
from optax_sam._step.method import Method
from optax_sam._step.transformation import StandsIn

# Marks for the gradient given to `update`, for SAM's before and after it has passed `sam`, and for
# the loss and its data, through which a transformation can take a gradient of its own.
_GIVEN, _WAITING, _SAM, _BYPASS = "given", "waiting", "sam", "bypass"
_COMPUTED = "computed"
_HOLDS_PROGRAMS = jaxprs.CALLS | {"cond", "scan", "while", "shard_map"}
_COPIES = frozenset(
    {"convert_element_type", "copy", "device_put", "sharding_constraint", "reshard"}
)


class _TrialLoss(StandsIn):
    """The `value_fn` of a trial step. Line searches call it too."""

    def __init__(self, loss: Callable[[Arrays], Any], grads: PyTree, met: list[PyTree]) -> None:
        self._loss, self._grads, self._met = loss, grads, met

    def __call__(self, params: PyTree, batch: PyTree = None) -> Any:
        return self._loss(jax.tree.leaves(params))

    def gradient(self, method: Method, updates: PyTree, params: PyTree) -> PyTree:
        self._met.append(jax.tree.map(lambda _: True, method.chosen(params)))
        # One equation, in which `Trial.routes` finds both what enters `sam` and what leaves.
        return jax.lax.optimization_barrier((self._grads, updates))[0]


class Routes(NamedTuple):
    """Where gradients can flow in a chain, whatever their values. Leaves go by their index."""

    has_sam: bool
    runs_jax_privacy: bool
    is_input_changed: bool  # Whether `sam` gets anything but the gradient given to `update`.
    follow_sam: list[int]  # The leaves whose update depends on SAM's gradient, or else the given.
    bypass_sam: list[int]  # Those whose update depends on the loss by another way only.
    perturbed: list[int]


class Trial:
    """An optimizer at fixed parameters, whose steps are given `grads` with either sign."""

    def __init__(
        self, optimizer: Any, loss: FlatLoss, value: float, grads: Arrays, batch: Sequence[PyTree]
    ) -> None:
        self.structure = loss.structure
        self.first_state = jax.jit(optimizer.init)(loss.structure.unflatten(loss.params))
        self._met: list[PyTree] = []
        self._grads = list(grads)
        self._fixed = loss.params, loss.data, list(grads)
        places = {id(x): i for i, x in enumerate(loss.data)}
        # Optax's privacy mechanism takes a gradient for each example.
        private = optax.contrib.DifferentiallyPrivateAggregateState
        self.takes_examples = bool(leaves.nodes_of(private, self.first_state))

        @jax.jit
        def step(state: PyTree, given: Arrays, sam: Arrays, fixed: Any) -> tuple[Arrays, PyTree]:
            params, data, plain = fixed
            tree = loss.structure.unflatten
            extras = {
                "value_fn": _TrialLoss(lambda params: loss.fn(params, data), tree(sam), self._met),
                "value": np.asarray(value, loss.traced.outputs[0].aval.dtype),
                "grad": tree(plain),
            }
            if batch:
                traced = jax.tree.map(
                    lambda x: data[places[id(x)]] if id(x) in places else x, batch
                )
                extras["batch"] = traced[0] if len(batch) == 1 else tuple(traced)
            given = [x[None] for x in given] if self.takes_examples else given
            updates, state = optimizer.update(tree(given), state, tree(params), **extras)
            return _checked(jax.tree.leaves(updates), loss), state

        self._step = step

    def step(self, state: PyTree, grads: Arrays) -> tuple[Arrays, PyTree]:
        return self._step(state, grads, grads, self._fixed)

    def routes(self) -> Routes:
        def two_steps(given: Arrays, sam: Arrays, fixed: Any, state: PyTree) -> Arrays:
            """A transformation may hold a gradient back for a step."""
            return self._step(self._step(state, given, sam, fixed)[1], given, sam, fixed)[0]

        grads, entering = self._grads, list[flow.Marks]()
        program, _ = jaxprs.trace(two_steps, grads, grads, self._fixed, self.first_state)

        def rule(equation: jaxprs.Equation, operands: Sequence[flow.Marks]) -> flow.Marks | None:
            name = equation.primitive.name
            if name in _HOLDS_PROGRAMS or name in _COPIES:
                return None
            if _WAITING in flow.union(operands):
                entering.extend(operands[len(grads) :])
                return flow.mark(_SAM)
            # To skip a step that is not finite is not to use the gradient.
            return flow.UNMARKED if name == "is_finite" else flow.union(operands) | {_COMPUTED}

        count, others = len(grads), len(jax.tree.leaves(self._fixed[1:]))
        inputs = [flow.mark(_GIVEN)] * count + [flow.mark(_WAITING)] * count
        inputs += [flow.UNMARKED] * count + [flow.mark(_BYPASS)] * others
        inputs += [flow.UNMARKED] * (len(program.inputs) - len(inputs))
        reached = flow.follow(program, inputs, rule)
        source = _SAM if self._met else _GIVEN
        whole = self.structure.unflatten([False] * count)
        chosen = jax.tree.leaves(leaves.merge(self._met[0], whole)) if self._met else []
        return Routes(
            has_sam=bool(self._met),
            runs_jax_privacy=_runs_code_of("jax_privacy", program),
            is_input_changed=any(marks != {_GIVEN} for marks in entering),
            follow_sam=[i for i, marks in enumerate(reached) if source in marks],
            bypass_sam=[i for i, x in enumerate(reached) if _BYPASS in x and source not in x],
            perturbed=[i for i, flag in enumerate(chosen) if flag],
        )


def _runs_code_of(package: str, program: jaxprs.Program) -> bool:
    """Whether the package wrote any equation. The states of jax-privacy have no types to find."""
    folders = tuple(getattr(sys.modules.get(package), "__path__", ()))
    equations = (equation for inner in jaxprs.walk(program) for equation in inner.equations)
    return any(jaxprs.line_of(equation).startswith(folders) for equation in equations)


def _checked(updates: Arrays, loss: FlatLoss) -> Arrays:
    shapes, wanted = ([x.shape for x in tree] for tree in (updates, loss.params))
    if shapes != wanted:
        raise ValueError(
            f"optimizer must return updates of the shapes of params, {wanted}, got {shapes}. Look "
            "for one that takes per-example gradients but is given SAM's, which is their mean."
        )
    return updates
