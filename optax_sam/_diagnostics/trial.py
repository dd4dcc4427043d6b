"""Trial steps of the user's optimizer, in which `sam` returns a gradient that the trial supplies.

The findings about the rest of the chain therefore hold for every radius and method.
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

# The marks that `Trial.routes` follows through the traced optimizer.
_GIVEN = "given"  # The gradient that is passed to `update`.
_SUPPLIED, _SAM = "supplied", "sam"  # The trial's gradient, before and after `sam` returns it.
_BYPASS = "bypass"  # The loss's data and `grad=`, which give a transformation another gradient.
_COMPUTED = "computed"  # The result of any operation other than a copy or a cast.
_HOLDS_PROGRAMS = jaxprs.CALLS | {"cond", "scan", "while", "shard_map"}
_COPIES = frozenset(
    {"convert_element_type", "copy", "device_put", "sharding_constraint", "reshard"}
)


class _TrialLoss(StandsIn):
    """A trial's `value_fn`. `sam` calls `gradient`, which appends its mask to the list `masks`."""

    def __init__(self, loss: Callable[[Arrays], Any], grads: PyTree, masks: list[PyTree]) -> None:
        self._loss, self._grads, self._masks = loss, grads, masks

    def __call__(self, params: PyTree, batch: PyTree = None) -> Any:  # Line searches call this.
        return self._loss(jax.tree.leaves(params))

    def gradient(self, method: Method, updates: PyTree, params: PyTree) -> PyTree:
        self._masks.append(jax.tree.map(lambda _: True, method.chosen(params)))
        # The barrier is one equation, in which `Trial.routes` finds `sam`'s input and its output.
        return jax.lax.optimization_barrier((self._grads, updates))[0]


class Routes(NamedTuple):
    """Where gradients can flow in a chain, whatever their values. The lists hold leaf indices."""

    has_sam: bool
    runs_jax_privacy: bool
    is_input_changed: bool  # Whether `sam` gets anything but the gradient given to `update`.
    follow_sam: list[int]  # Updates that use SAM's gradient or, with no `sam`, the given gradient.
    bypass_sam: list[int]  # Updates that do not, but use the loss's data or `grad=`.
    perturbed: list[int]


class Trial:
    """An optimizer at fixed parameters, whose steps are given `grads` with either sign."""

    def __init__(
        self, optimizer: Any, loss: FlatLoss, value: float, grads: Arrays, batch: Sequence[PyTree]
    ) -> None:
        self.structure = loss.structure
        self.first_state = jax.jit(optimizer.init)(loss.structure.unflatten(loss.params))
        self._masks: list[PyTree] = []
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
                "value_fn": _TrialLoss(
                    lambda params: loss.fn(params, data), tree(sam), self._masks
                ),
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
            """Returns the second step's updates, since a transformation may delay a gradient."""
            return self._step(self._step(state, given, sam, fixed)[1], given, sam, fixed)[0]

        grads, entering = self._grads, list[flow.Marks]()
        program, _ = jaxprs.trace(two_steps, grads, grads, self._fixed, self.first_state)

        def rule(equation: jaxprs.Equation, operands: Sequence[flow.Marks]) -> flow.Marks | None:
            name = equation.primitive.name
            if name in _HOLDS_PROGRAMS or name in _COPIES:
                return None
            if _SUPPLIED in flow.union(operands):
                entering.extend(operands[len(grads) :])
                return flow.mark(_SAM)
            # A guard that only tests whether the gradient is finite does not count as using it.
            return flow.UNMARKED if name == "is_finite" else flow.union(operands) | {_COMPUTED}

        count, others = len(grads), len(jax.tree.leaves(self._fixed[1:]))
        inputs = [flow.mark(_GIVEN)] * count + [flow.mark(_SUPPLIED)] * count
        inputs += [flow.UNMARKED] * count + [flow.mark(_BYPASS)] * others
        inputs += [flow.UNMARKED] * (len(program.inputs) - len(inputs))
        reached = flow.follow(program, inputs, rule)
        source = _SAM if self._masks else _GIVEN
        whole = self.structure.unflatten([False] * count)
        chosen = jax.tree.leaves(leaves.merge(self._masks[0], whole)) if self._masks else []
        return Routes(
            has_sam=bool(self._masks),
            runs_jax_privacy=_runs_code_of("jax_privacy", program),
            is_input_changed=any(marks != {_GIVEN} for marks in entering),
            follow_sam=[i for i, marks in enumerate(reached) if source in marks],
            bypass_sam=[i for i, x in enumerate(reached) if _BYPASS in x and source not in x],
            perturbed=[i for i, flag in enumerate(chosen) if flag],
        )


def _runs_code_of(package: str, program: jaxprs.Program) -> bool:
    """Whether any equation was traced in `package`. jax-privacy has no state class to look for."""
    folders = tuple(getattr(sys.modules.get(package), "__path__", ()))
    equations = (equation for inner in jaxprs.walk(program) for equation in inner.equations)
    return any(jaxprs.line_of(equation).startswith(folders) for equation in equations)


def _checked(updates: Arrays, loss: FlatLoss) -> Arrays:
    shapes, wanted = ([x.shape for x in tree] for tree in (updates, loss.params))
    if shapes != wanted:
        raise ValueError(
            f"optimizer must return updates of the shapes of params, {wanted}, got {shapes}. Look "
            "for a transformation that takes per-example gradients but gets SAM's, their mean."
        )
    return updates
