"""Finds the integers in aux that are the same for any piece of the batch, such as a step counter.

The loss is traced on the batch, and on one twice as long. A leaf is the same for every piece if
both traces make it in the same way, from nothing larger than itself. A count of correct answers
fails that, and so does a count of the examples seen.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import checks, flow, jaxprs, varying
from optax_sam._loss import ambiguity
from optax_sam._loss import batch as batches
from optax_sam._loss.call import Call, Slot, batch_slots

_VARIES = "varies"


class Fixed(NamedTuple):
    """Positions among the leaves of aux."""

    counters: frozenset[int] = frozenset()  # Made from an argument of the loss.
    constants: frozenset[int] = frozenset()  # Made from none.


class _Ingredient(NamedTuple):
    """An argument, a constant or an operation that goes into a leaf."""

    kind: str
    shape: tuple[int, ...]
    identity: Any = None


def _constant(value: Any) -> flow.Marks:
    if checks.is_key(value) or varying.axes_of(value):
        return flow.mark(_VARIES)
    is_plain = not checks.is_traced(value) and jnp.issubdtype(jnp.result_type(value), jnp.number)
    known = np.asarray(value).tobytes() if is_plain and np.size(value) == 1 else None
    return flow.mark(_Ingredient("constant", np.shape(value), known))


def _operation(equation: jaxprs.Equation, operands: Sequence[flow.Marks]) -> flow.Marks | None:
    if any(jaxprs.inner_programs(equation)):
        return None
    name = equation.primitive.name
    made = {_Ingredient("operation", jaxprs.shape(atom), name) for atom in equation.outvars}
    return flow.union(operands) | made | ({_VARIES} if name == "axis_index" else set())


def _ingredients(
    call: Call, is_example: Callable[[Slot, Any], bool], times: int, may_differ: Sequence[Slot]
) -> list[tuple[Any, flow.Marks]]:
    """The type of each leaf of aux and what goes into it, with each example `times` over."""
    found = [
        (slot, x)
        for slot, argument in call.arguments.items()
        for x in jax.tree.leaves(argument)
        if checks.is_array(x)
    ]

    def aux(arrays: list[jax.Array]) -> list[jax.Array]:
        fresh = (
            jnp.concatenate([x] * times) if is_example(*place) else x
            for x, place in zip(arrays, found, strict=True)
        )
        arguments = {
            slot: jax.tree.map(lambda x: next(fresh) if checks.is_array(x) else x, argument)
            for slot, argument in call.arguments.items()
        }
        return [jnp.asarray(x) for x in jax.tree.leaves(call.replacing(arguments)()[1])]

    def argument(position: int, slot: Slot, x: Any) -> flow.Marks:
        varies = checks.is_key(x) or is_example(slot, x) or slot in may_differ
        return flow.mark(_VARIES if varies else _Ingredient("argument", x.shape, position))

    program, _ = jaxprs.trace(aux, [x for _, x in found])
    inputs = [argument(position, *place) for position, place in enumerate(found)]
    marks = flow.follow(program, inputs, _operation, of_constant=_constant)
    return [(atom.aval, reached) for atom, reached in zip(program.outputs, marks, strict=True)]


def find(call: Call, slots: Sequence[Slot]) -> Fixed:
    """`slots` is where the batch is, and is empty if that has not been settled."""

    def traces() -> list[list[tuple[Any, flow.Marks]]]:
        batch = slots or ambiguity.likely_batch(call) or batch_slots(call, None)
        sizes = {len(x) for x in batches.rows([call.arguments[slot] for slot in batch])}

        def is_example(slot: Slot, x: Any) -> bool:
            # Unless the batch is settled, an array beside it that is as long may belong to it.
            beside = not slots and call.arguments[slot] is x
            return (slot in batch or beside) and batches.has_rows(x) and len(x) in sizes

        return [_ingredients(call, is_example, times, batch) for times in (1, 2)]

    try:
        once, twice = traces()
    except Exception:  # The loss takes one size only, and may say so in any way.
        return Fixed()

    counters: set[int] = set()
    constants: set[int] = set()
    for position, ((aval, marks), (_, others)) in enumerate(zip(once, twice, strict=True)):
        parts = [mark for mark in marks if isinstance(mark, _Ingredient)]
        if jnp.issubdtype(aval.dtype, jnp.inexact) or marks != others or _VARIES in marks:
            continue
        if all(math.prod(part.shape) <= aval.size for part in parts):
            is_counter = any(part.kind == "argument" for part in parts)
            (counters if is_counter else constants).add(position)
    return Fixed(frozenset(counters), frozenset(constants))
