"""Tells `explain` how the loops that are being traced were planned."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import optax

from optax_sam import _factored as engine
from optax_sam._base.trees import PyTree


class Loop(NamedTuple):
    plan: engine.Plan
    groups: int
    at_once: int
    fills_gram: bool = False


class JacobianTransformation(optax.GradientTransformationExtraArgs):
    """An Optax transformation that works on the Jacobian of a function of one sample."""

    trial_step: Callable[[Callable[..., Any], PyTree, PyTree], Any]  # Of it, params and samples.


_loops: contextvars.ContextVar[list[Loop]] = contextvars.ContextVar("loops")


def add(loop: Loop) -> None:
    _loops.get([]).append(loop)


@contextlib.contextmanager
def loops() -> Iterator[list[Loop]]:
    """Collects the loops, each after those inside it."""
    token = _loops.set([])
    try:
        yield _loops.get()
    finally:
        _loops.reset(token)
