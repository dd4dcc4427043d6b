"""Refuses calls in which the default choice of the batch, or of the keys, may be wrong."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from optax_sam._base import checks
from optax_sam._loss import batch as batches
from optax_sam._loss import usage
from optax_sam._loss.call import Call, Slot, candidates, is_raw_key, name_of


def _other_parts(call: Call, slots: Sequence[Slot]) -> list[batches.Part]:
    others = call.named([slot for slot in call.arguments if slot not in slots])
    others["the loss function's"] = call.fn
    found = [part for name, tree in others.items() for part in batches.parts(name, tree)]
    return [part for part in found if any(map(checks.is_array, jax.tree.leaves(part.value)))]


def reject_raw_keys(call: Call, slots: Sequence[Slot]) -> None:
    for part in _other_parts(call, slots):
        if is_raw_key(part.value):
            raise TypeError(
                f"{part.name} is a uint32{list(part.value.shape)} array, which looks like a raw "
                "random key; groups, microbatches and devices would share one dropout mask. Pass "
                "jax.random.wrap_key_data(key), or make the key with jax.random.key(seed)."
            )


def unsplit_parts(
    call: Call, slots: Sequence[Slot], size: int, *, one_example: bool = False
) -> list[batches.Part]:
    """What looks per example, outside the batch."""
    suspects = [part for part in _other_parts(call, slots) if part.size == size > 1]
    # A model's state is a tree of arrays. An argument that is one array gets no benefit of doubt.
    whole_arguments = set(map(id, call.arguments.values()))
    plain = [x for x in suspects if id(x.value) in whole_arguments or not checks.is_array(x.value)]
    if plain or not suspects:
        return plain
    return usage.not_shared(call, slots, suspects, one_example=one_example)


def reject_unsplit(call: Call, slots: Sequence[Slot], size: int, *, one_example: bool) -> None:
    if found := unsplit_parts(call, slots, size, one_example=one_example):
        raise ValueError(
            f"{', '.join(map(str, found[:4]))}, with the batch's leading size of {size}, but only "
            "the batch is split. If it is per example, pass batch_argnums=(1, 2), or put it in "
            "the batch: loss_fn(params, (x, y)). If it is not, pass "
            f"batch_argnums={call.positions()[slots[0]]} or, in an Optax chain, bind it with "
            "functools.partial."
        )


def _sizes(call: Call, slot: Slot) -> set[int]:
    return {part.size for part in batches.parts("", call.arguments[slot])}


def _could_be_statistics(call: Call, slot: Slot) -> bool:
    """Whether an argument is a tree of floating vectors, as a model's running averages are."""
    argument = call.arguments[slot]
    return not checks.is_array(argument) and all(
        checks.is_array(x) and jnp.issubdtype(x.dtype, jnp.inexact) and x.size == max(x.shape)
        for _, x, _ in batches.parts("", argument)
    )


def likely_batch(call: Call, *, one_example: bool = False) -> tuple[Slot, ...]:
    """The arguments that the loss treats as the batch, if the first candidate is not."""
    first, *later = candidates(call) or [0]
    later = [slot for slot in later if len(_sizes(call, slot)) == 1]
    if not later:
        return ()

    def is_batch(slots: Sequence[Slot]) -> bool:
        return usage.takes_as_examples(call, slots, one_example=one_example)

    if len(_sizes(call, first)) == 1 and (
        not _could_be_statistics(call, first) or is_batch([first])
    ):
        return ()
    for slot in later:
        alike = [other for other in later if _sizes(call, other) == _sizes(call, slot)]
        for slots in [[slot], alike][: len(alike)]:
            if is_batch(slots):
                return tuple(slots)
    return ()


def reject_state_as_batch(call: Call, slots: Sequence[Slot], *, one_example: bool) -> None:
    if likely := likely_batch(call, one_example=one_example):
        argnums = tuple(call.positions()[slot] for slot in likely)
        raise ValueError(
            f"By default the batch is {name_of(slots[0])}, but the loss does not treat its leading "
            f"axis as examples, as it does for {' and '.join(map(name_of, likely))}. Pass "
            f"batch_argnums={argnums if len(argnums) > 1 else argnums[0]}."
        )
