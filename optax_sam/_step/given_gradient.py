"""Hands a step's gradient, and its new state, to a trainer that differentiates a loss itself."""

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from optax_sam._base import skeletons
from optax_sam._base.trees import PyTree


def evaluate(
    plain: Callable[..., Any], step: Callable[..., Any], fix: str, params: PyTree, *others: Any
) -> Any:
    """`plain(params, *others)`, which is `(loss, aux)`, unless it is being differentiated.

    Then `step(params, *others)` runs in its place, and gives `((loss, aux), grads)`. The step knows
    no other derivative than the loss's in all of `params`, so any other is refused, with `fix`.
    """
    skeleton, arrays = skeletons.split(others)

    def forward(params: PyTree, arrays: list[Any]) -> tuple[Any, PyTree]:
        if any(x.perturbed for x in arrays):
            raise TypeError(f"The loss is differentiated in more than SAM's parameters. {fix}")
        if not all(x.perturbed for x in jax.tree.leaves(params)):
            raise TypeError(f"The loss is differentiated in only some of SAM's parameters. {fix}")
        params, arrays = jax.tree.map(lambda x: x.value, (params, arrays))
        return step(params, *skeleton.fill(arrays))

    def backward(grads: PyTree, cotangents: Any) -> tuple[PyTree, None]:
        of_loss, of_aux = cotangents
        if not all(isinstance(x, SymbolicZero) for x in jax.tree.leaves(of_aux)):
            raise TypeError(f"Another result than the loss is differentiated. {fix}")
        return jax.tree.map(lambda g: (of_loss * g).astype(g.dtype), grads), None

    fn = jax.custom_vjp(lambda params, arrays: plain(params, *skeleton.fill(arrays)))
    fn.defvjp(forward, backward, symbolic_zeros=True)
    return fn(params, arrays)
