"""The examples on which the checks run: the batch as `_loss` finds it, or its likely meaning."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_sam._base import checks
from optax_sam._base.devices import Devices
from optax_sam._diagnostics.flat_loss import Arrays, FlatLoss, placed_like
from optax_sam._diagnostics.report import Unchecked
from optax_sam._loss import ambiguity, bound
from optax_sam._loss import batch as batches
from optax_sam._loss.call import BatchArgnums, Call, Slot, batch_slots, candidates, name_of

_MOST_GUESSES = 12


class FoundBatch(NamedTuple):
    name: str  # Of the arguments that hold them.
    places: Sequence[int]  # Of their arrays among the loss's data.
    size: int

    def take(self, data: Arrays, rows: np.ndarray) -> list[Any]:
        """The data, with the examples numbered `rows` as its batch."""

        def take(x: Any) -> Any:
            return placed_like(x, x[rows] if checks.is_key(x) else np.asarray(x)[rows])

        return [take(x) if i in self.places else x for i, x in enumerate(data)]


def likely_slots(call: Call, batch_argnums: BatchArgnums) -> tuple[Slot, ...]:
    """The arguments that hold the batch, if any do."""
    if batch_argnums is not None:
        slots = batch_slots(call, batch_argnums)
        try:
            batches.count_examples(call.named(slots))
        except ValueError as error:
            shapes = {part.name: part.value.shape for part in _parts(call, slots)}
            error.add_note(f"batch_argnums={batch_argnums!r} names the shapes {shapes}.")
            raise
        return slots
    if likely := ambiguity.likely_batch(call):
        return likely
    for slot in candidates(call):
        try:
            batches.count_examples(call.named([slot]))
        except ValueError:
            continue
        return (slot,)
    return ()


def refusal(call: Call, batch_argnums: BatchArgnums) -> str | None:
    """Why the functions that split the batch refuse this call, if it has data and they do."""
    if not candidates(call):
        return None
    try:
        bound.bind(call, bound.Convention(None, batch_argnums), Devices(), cuts=True)
    except (TypeError, ValueError) as error:
        return str(error)
    return None


def find(call: Call, loss: FlatLoss, slots: Sequence[Slot], *, are_given: bool) -> FoundBatch:
    """The arrays at `slots` and, unless the user has named those, the others that go with them."""
    if not slots:
        raise Unchecked("no argument looks like a batch")
    own = _parts(call, slots)
    for part in own:
        if not checks.is_array(part.value):
            raise Unchecked(f"{part}, whose examples cannot be taken apart")
    size, names = own[0].size, [name_of(slot) for slot in slots]
    found = FoundBatch(" and ".join(names), [loss.places[part.name] for part in own], size)
    others = [] if are_given else ambiguity.unsplit_parts(call, slots, size)
    extra = [part.name for part in others if part.name in loss.places]
    if not extra:
        return found

    # As few as the loss needs: a table may have as many rows as the batch by chance.
    fewer = (itertools.combinations(extra, count) for count in range(len(extra)))
    for guess in [*itertools.islice(itertools.chain(*fewer), _MOST_GUESSES), extra]:
        places = [*found.places, *(loss.places[name] for name in guess)]
        together = FoundBatch(" and ".join([*names, *guess]), places, size)
        if fits(loss, together, 2 * size):
            return together
    return found


def fits(loss: FlatLoss, examples: FoundBatch, size: int) -> bool:
    """Whether the loss takes a batch of `size` examples."""
    try:
        jax.eval_shape(loss.fn, loss.params, examples.take(loss.data, np.zeros(size, int)))
    except Exception:  # A loss may say in any way that the shapes do not fit.
        return False
    return True


def _parts(call: Call, slots: Sequence[Slot]) -> list[batches.Part]:
    return [part for name, tree in call.named(slots).items() for part in batches.parts(name, tree)]
