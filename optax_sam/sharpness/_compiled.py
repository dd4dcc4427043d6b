"""Compiled programs that outlive the call that traced them.

A cache keyed on the loss would miss a new lambda, and would keep what a loss read from a closure
that has since changed. So each call traces afresh, and programs are matched by what they say.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from optax_sam._base import checks, jaxprs
from optax_sam._base.trees import PyTree

_PROGRAMS_KEPT = 32


@dataclasses.dataclass(frozen=True)
class _OpenProgram:
    """A program that takes its constants as its first inputs."""

    digest: str
    program: jaxprs.Program = dataclasses.field(compare=False)


@functools.lru_cache(_PROGRAMS_KEPT)
def _jitted(opened: _OpenProgram) -> Callable[..., list[Any]]:
    return jax.jit(lambda *operands: jaxprs.evaluate(opened.program, operands))


def _trace(fn: Callable[..., PyTree], args: tuple[Any, ...]) -> Callable[[list[Any]], PyTree]:
    jaxpr, result = jax.make_jaxpr(fn, return_shape=True)(*args)
    traced = jaxprs.program(jaxpr)
    if any(map(checks.is_traced, jaxprs.captured_values(traced))):
        return lambda leaves: jax.jit(fn)(*jax.tree.unflatten(jax.tree.structure(args), leaves))
    opened = traced._replace(inputs=[*traced.constants, *traced.inputs], constants={})
    digest = hashlib.sha256(str(jaxpr).encode())
    for value in jaxprs.captured_values(opened):  # The text does not give these in full.
        digest.update(
            np.asarray(jax.random.key_data(value) if checks.is_key(value) else value).tobytes()
        )
    run = _jitted(_OpenProgram(digest.hexdigest(), opened))
    constants = list(traced.constants.values())
    return lambda leaves: jax.tree.unflatten(jax.tree.structure(result), run(*constants, *leaves))


def jit(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Like `jax.jit`, but compiles nothing if an earlier function traced to the same program."""
    plain = jax.jit(fn)
    by_types: dict[Any, Callable[[list[Any]], PyTree]] = {}

    def run(*args: Any) -> PyTree:
        leaves, structure = jax.tree.flatten(args)
        if any(map(checks.is_traced, leaves)):
            return plain(*args)
        types = structure, *map(jax.typeof, leaves)
        if types not in by_types:
            by_types[types] = _trace(fn, args)
        return by_types[types](leaves)

    return run
