"""Keeps a loop or a branch from being compiled again at every call outside `jit`.

`jit` knows a function by its identity. Ours close over the user's loss, which may be a new lambda
at each step or may read a global that has changed. So the key here is the program itself.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from optax_sam._base import checks, jaxprs

_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class _Lowered:
    text: str
    shardings: tuple[Any, ...]
    lowered: jax.stages.Lowered = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=32)
def _compile(program: _Lowered) -> jax.stages.Compiled:
    return program.lowered.compile()


def run(fn: Callable[[], _Result]) -> _Result:
    """`fn()`. The arrays in its closure may change from call to call."""
    if checks.is_traced(jax.lax.neg(0)) or jax.config.jax_disable_jit:
        return fn()
    program, structure = jaxprs.trace(fn)
    atoms, arrays = list(program.constants), list(program.constants.values())

    def replay(arrays: list[Any]) -> list[Any]:
        return jaxprs.evaluate(
            program._replace(constants=dict(zip(atoms, arrays, strict=True))), []
        )

    # A program's text does not say which Python function it calls back.
    calls_back = jaxprs.acts_on_the_outside(program) or jaxprs.uses(program, {"pure_callback"})
    if calls_back or any(map(checks.is_traced, arrays)):
        return jax.tree.unflatten(structure, jax.jit(replay)(arrays))
    arrays = jax.device_put(arrays)
    lowered = jax.jit(replay, keep_unused=True).lower(arrays)
    executable = _compile(_Lowered(lowered.as_text(), tuple(x.sharding for x in arrays), lowered))
    return jax.tree.unflatten(structure, executable(arrays))
