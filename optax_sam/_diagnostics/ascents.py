"""Takes a method's step at one radius after another, and records each radius's effect."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_sam._base import compiled, leaves, trees
from optax_sam._base.trees import PyTree
from optax_sam._loss.call import Call
from optax_sam._loss.settings import Settings
from optax_sam._step import step
from optax_sam._step.ascent import Inputs, Outcome, Wanted
from optax_sam._step.method import Method


class Effect(NamedTuple):
    """The effect of an ascent at one radius. `Probe` describes the first three fields."""

    rise: float
    change: float
    angle: float
    slopes: dict[str, float]  # Each perturbed leaf's term of the loss's slope along the ascent.


class Ascents:
    """The step of a method from its first state, compiled once for every radius."""

    def __init__(self, method: Method, call: Call, settings: Settings) -> None:
        leaves.require_trainable(call.params)
        geometry = _with_slopes(method.perturbation)
        watched = dataclasses.replace(
            method, direction=optax.identity(), geometry=lambda _: geometry
        )

        @compiled.jit
        def take_step(call: Call, rho: jax.Array) -> Outcome:
            inputs = Inputs(rho, watched.init(call.params), measures=True)
            return step.step(watched, call, settings, inputs, Wanted(value=False))

        dtype = trees.real_dtype(leaves.trainable(call.params))
        self._step = lambda rho: take_step(call, np.asarray(rho, dtype))
        # The plain loss is the second pass's at radius 0: with a stride, the first omits examples.
        self._plain = self._step(0.0)
        self.loss = float(self._plain.info.perturbed_loss)
        self.effects: dict[float, Effect] = {}
        if not (math.isfinite(self.loss) and jax.jit(trees.all_finite)(self._plain.grads)):
            raise ValueError(
                f"The loss ({self.loss:g}) or its gradient is not finite before any ascent. "
                "optax_sam.diagnose, with the same arguments, names the leaves."
            )

    def change(self, rho: float) -> float:
        """Returns the gradient's relative change at `rho`, and caches the effect in `effects`."""
        if rho not in self.effects:
            self.effects[rho] = self._effect(self._step(rho))
        return self.effects[rho].change

    def _effect(self, outcome: Any) -> Effect:
        _, (_, slopes) = outcome.memory.perturbation_state
        return Effect(
            float(outcome.info.perturbed_loss) - self.loss,
            float(outcome.response.change) if outcome.response.squared_gradient else 0.0,
            float(_degrees_between(self._plain.grads, outcome.grads)),
            {jax.tree_util.keystr(at): float(x) for at, x in jax.tree.leaves_with_path(slopes)},
        )


def _with_slopes(perturbation: optax.GradientTransformationExtraArgs) -> Any:
    """Adds each leaf's slope to `perturbation`'s state, which a step averages over its groups."""

    def init(params: PyTree) -> PyTree:
        zeros = jax.tree.map(lambda x: jnp.zeros((), trees.real_dtype(x)), params)
        return perturbation.init(params), zeros

    def update(grads: PyTree, state: PyTree, params: PyTree, **extra_args: Any) -> PyTree:
        unit, inner = perturbation.update(grads, state[0], params, **extra_args)
        return unit, (inner, jax.tree.map(trees.inner, grads, unit))

    return optax.GradientTransformationExtraArgs(init, update)


@jax.jit
def _degrees_between(tree: PyTree, other: PyTree) -> jax.Array:
    """The angle, accurate even when small, unlike an arc cosine. It is 90° if one tree is zero."""
    a, b = trees.normalize(tree), trees.normalize(other)
    return jnp.degrees(
        2 * jnp.arctan2(trees.norm(trees.add(a, b, -1.0)), trees.norm(trees.add(a, b)))
    )
