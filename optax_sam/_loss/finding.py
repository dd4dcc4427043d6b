"""Finds which arguments a loss treats as its examples, and analyses it on those."""

import dataclasses
import itertools
import pathlib
import traceback
from collections.abc import Iterator, Sequence

import jax

from optax_sam._base import checks
from optax_sam._loss import batch as batches
from optax_sam._loss import refusals
from optax_sam._loss.analysis import Analysis, analyse
from optax_sam._loss.bound import Loss
from optax_sam._loss.call import Call, Slot, candidates, name_of

_LIBRARIES = {pathlib.Path(jax.__file__).parent, pathlib.Path(__file__).parents[1]}
_MOST_TRIED = 16


def possible_batches(call: Call) -> Iterator[tuple[Slot, ...]]:
    """The sets of arguments that could be the batch, going by their leading sizes."""
    by_size: dict[int, list[Slot]] = {}
    for slot in candidates(call):
        arrays = batches.named_arrays("", call.arguments[slot])
        if len({x.size for x in arrays}) == 1 and all(checks.is_array(x.value) for x in arrays):
            by_size.setdefault(arrays[0].size, []).append(slot)
    subsets = (
        subset
        for slots in by_size.values()
        for count in range(len(slots), 0, -1)
        for subset in itertools.combinations(slots, count)
    )
    return itertools.islice(subsets, _MOST_TRIED)


def _holds_examples(loss: Loss, result: Analysis | Exception | None) -> bool:
    """Whether the loss pools the rows of these arguments, without mixing them all."""
    if not isinstance(result, Analysis) or result.outputs[0] in result.ownership.rows:
        return False
    needed, inputs = result.needs(0), iter(result.whole.data)
    for argument in loss.call.named(loss.slots).values():
        own = [next(inputs) for _ in batches.rows(argument)]
        # A model's state, which only aux reads, is no batch.
        if needed.isdisjoint(own) and not checks.is_array(argument):
            return False
    mixing = result.mixing()
    return not needed.isdisjoint(result.whole.data) and (not mixing or mixing[0].run < result.size)


def _analyse(loss: Loss, times: int, backward: bool = False) -> Analysis | Exception | None:
    """Analyses `times` devices' examples together, or one device's if the loss joins devices."""
    size = loss.batch.size * times
    result = analyse(loss, max(size, 2), backward=backward) if size else None
    if times == 1 or (isinstance(result, Analysis) and not result.exchanges(0)):
        return result
    return _analyse(loss, 1, backward)


def likely_batch(
    loss: Loss, times: int = 1, *, choose: bool = True
) -> tuple[Loss, Analysis | None]:
    """The loss bound to its likely batch, and the analysis, which is None if no batch is found.

    It prefers the first arguments that the loss treats as examples, then the first that it reads.
    """
    found: tuple[Loss, Analysis | None] = loss, None
    for slots in possible_batches(loss.call) if choose else [loss.slots]:
        result = _analyse(
            other := dataclasses.replace(loss, slots=slots), times, backward=times > 1
        )
        if isinstance(result, Analysis):
            if _holds_examples(other, result):
                return other, result
            if found[1] is None and not result.needs(0).isdisjoint(result.whole.data):
                found = other, result
    return found


def _advice(loss: Loss, slots: Sequence[Slot]) -> str:
    if loss.settings.in_chain:
        return "put it in the batch, as in batch=(x, y)"
    numbers = tuple(loss.call.positions()[slot] for slot in slots)
    return f"pass batch_argnums={numbers if len(numbers) > 1 else numbers[0]}"


def _require_clear_batch(
    loss: Loss,
    result: Analysis | Exception | None,
    beside: list[batches.NamedArray],
    per_example: bool,
) -> None:
    """Raises if the default batch, the first argument with an axis, may be wrong or incomplete."""
    call, first = loss.call, loss.slots[0]
    holds = _holds_examples(loss, result)
    tries_all = per_example or not holds
    others = [x for x in possible_batches(call) if x != loss.slots and (first in x or tries_all)]
    losses = [dataclasses.replace(loss, slots=slots) for slots in others]
    fitting = [x.slots for x in losses if _holds_examples(x, _analyse(x, 1))]
    wider = [slots for slots in fitting if first in slots]
    if fitting and not (wider or holds):
        raise ValueError(
            f"By default the batch is {name_of(first)}, but the loss does not treat its leading "
            f"axis as examples, as it does for {' and '.join(map(name_of, fitting[0]))}. "
            f"{_advice(loss, fitting[0]).capitalize()}."
        )
    # With two candidate batches, a sum is right whichever is cut, but per-example results differ.
    for slots in fitting if per_example and not wider else ():
        if len(batches.rows(call.named(slots))) >= len(loss.batch.data):
            raise ValueError(
                f"Both {name_of(first)} and {' and '.join(map(name_of, slots))} could hold the "
                f"examples. Either {_advice(loss, slots)}, or {_advice(loss, loss.slots)}."
            )
    # A tree may be a model's state, but a lone array of the batch's size may well be per example.
    arrays = [slot for slot, x in call.arguments.items() if any(x is y.value for y in beside)]
    if arrays or wider:
        alone = "bind it with functools.partial"
        raise ValueError(
            f"{', '.join(map(str, beside[:4]))}, with the batch's leading size of "
            f"{loss.batch.size}, but only the batch is split. If it is per example, "
            f"{_advice(loss, wider[0] if wider else [first, *arrays])}. If it is not, "
            f"{alone if loss.settings.in_chain else _advice(loss, loss.slots)}."
        )


def examine(loss: Loss, times: int = 1, *, per_example: bool = False) -> Analysis | None:
    """Analyses `times` the batch. Raises if the batch is ambiguous, or its size cannot change.

    `per_example` says that there will be a result for each example.
    """
    call, size, name = loss.call, loss.batch.size, loss.settings.loss_name
    result = _analyse(loss, times, backward=not per_example)
    beside = [array for array in call.arrays_beside(loss.slots) if array.size == size > 1]
    listed = ", ".join(map(str, beside[:4]))
    if loss.settings.batch_argnums is None:
        _require_clear_batch(loss, result, beside, per_example)
    if isinstance(result, Exception):
        if loss.settings.reduction and not beside:
            return None
        frames = traceback.extract_tb(result.__traceback__)
        own = [x for x in frames if _LIBRARIES.isdisjoint(pathlib.Path(x.filename).parents)]
        line, said = (own or frames)[-1], str(result).partition("\n")[0].rstrip(".")
        raise ValueError(
            f"{name} takes this batch of {size} examples but no other number, so the batch cannot "
            f"be cut. At {line.filename}:{line.lineno}: {said}. Put "
            "whatever has a row for each example in the batch, along its leading axis, and not "
            f"in a closure or another argument{f' ({listed})' * bool(beside)}. Read sizes from "
            f"the batch, as in x.reshape(len(x), -1). {refusals.OVERRULE}"
        ) from result
    return result
