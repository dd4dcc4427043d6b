"""What the loss does with an argument, for where shapes cannot tell examples from the rest.

A layer's statistics have the batch's leading size whenever it has as many channels. But the loss
still traces with them on a batch of another size, and it meets them along an axis of features.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optax_sam._base import checks, flow, jaxprs
from optax_sam._loss import batch as batches
from optax_sam._loss.call import Call, Slot

_EXAMPLES = "examples"


def _trace_resized(
    call: Call, slots: Sequence[Slot], watched: Sequence[Any], *, one_example: bool
) -> jaxprs.Program | None:
    """The loss as a program of `watched` and of more examples, or None if it cannot take them."""
    data = [call.arguments[slot] for slot in slots]
    rows = batches.rows(data)
    taken = {part.size for part in batches.parts("", (call.args, call.kwargs))}
    times = next(n for n in range(2, len(taken) + 3) if n * len(rows[0]) not in taken)

    def loss(stand_ins: list[Any], rows: list[jax.Array]) -> Any:
        rows = [x[0] if one_example else jnp.concatenate([x] * times) for x in rows]
        by_identity = dict(zip(map(id, watched), stand_ins, strict=True))
        fn, args, kwargs = jax.tree.map(
            lambda x: by_identity.get(id(x), x), (call.fn, call.args, call.kwargs)
        )
        resized = dict(zip(slots, batches.with_rows(data, rows), strict=True))
        return checks.without_aux(Call(fn, call.params, args, kwargs).replacing(resized)())

    try:
        return jaxprs.trace(loss, list(watched), rows)[0]
    except Exception:  # A loss may say in any way that the shapes do not fit.
        return None


def takes_as_examples(call: Call, slots: Sequence[Slot], *, one_example: bool = False) -> bool:
    """Whether the loss depends on these arguments, and takes another number of their rows."""
    program = _trace_resized(call, slots, [], one_example=one_example)
    if program is None:
        return False
    return any(flow.follow(program, [flow.mark(_EXAMPLES)] * len(program.inputs)))


def not_shared(
    call: Call, slots: Sequence[Slot], suspects: Sequence[batches.Part], *, one_example: bool
) -> list[batches.Part]:
    """Those of `suspects`, arrays as long as the batch, that are not shown to be shared by it."""
    size = suspects[0].size
    program = _trace_resized(call, slots, [x.value for x in suspects], one_example=one_example)
    if program is None:
        return list(suspects)

    def rule(equation: jaxprs.Equation, operands: Sequence[flow.Marks]) -> flow.Marks | None:
        alone = {i for marks in operands for i in marks if isinstance(i, int)}
        if not alone or any(jaxprs.inner_programs(equation)):
            return None
        met = [
            jaxprs.shape(atom)
            for atom, marks in zip(equation.invars, operands, strict=True)
            if _EXAMPLES in marks
        ]
        if met:
            fits = any(size in shape for shape in met) or equation.primitive.name == "gather"
        else:
            fits = all(math.prod(jaxprs.shape(atom)) >= size for atom in equation.outvars)
            if fits:
                return None
        doubts = set() if fits else {("doubt", i) for i in alone}
        return (flow.union(operands) - alone) | doubts

    inputs = [flow.mark(i) for i in range(len(suspects))]
    inputs += [flow.mark(_EXAMPLES)] * (len(program.inputs) - len(inputs))
    reached = flow.union(flow.follow(program, inputs, rule))
    return [part for i, part in enumerate(suspects) if ("doubt", i) in reached]
