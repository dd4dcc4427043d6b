"""A call of the user's loss, and which of its arguments hold the batch."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optax_sam._base import checks, models
from optax_sam._base.trees import PyTree
from optax_sam._loss import batch as batches

BatchArgnums = int | Sequence[int] | None
# An argument's position, counting the parameters as 0, or its keyword.
Slot = int | str


class Call(NamedTuple):
    """`fn(params, *args, **kwargs)` as a pytree. `fn` may itself be a pytree."""

    fn: Callable[..., Any]
    params: PyTree
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self) -> Any:
        return self.fn(self.params, *self.args, **self.kwargs)

    @property
    def arguments(self) -> dict[Slot, Any]:
        """The arguments after `params`."""
        return dict([*enumerate(self.args, start=1), *self.kwargs.items()])

    def replacing(self, new: Mapping[Slot, Any]) -> "Call":
        args = tuple(new.get(position, x) for position, x in enumerate(self.args, start=1))
        return self._replace(args=args, kwargs={k: new.get(k, x) for k, x in self.kwargs.items()})

    def named(self, slots: Sequence[Slot]) -> dict[str, Any]:
        """Some of the arguments, under the names that messages use."""
        return {name_of(slot): self.arguments[slot] for slot in slots}

    def arrays_beside(self, slots: Sequence[Slot]) -> list[batches.NamedArray]:
        """The arrays with an axis in the other arguments, and in the function if it is a tree."""
        others = self.named([slot for slot in self.arguments if slot not in slots])
        others["the loss function's"] = self.fn
        return [
            array for name, tree in others.items() for array in batches.named_arrays(name, tree)
        ]

    def positions(self) -> dict[Slot, int]:
        """Each argument's number for `batch_argnums`. Keywords follow the signature's order."""
        try:
            names = list(inspect.signature(self.fn).parameters) if self.kwargs else []
        except ValueError:  # Some built-in functions have none.
            names = []
        found: dict[Slot, int] = {i: i for i in range(1, len(self.args) + 1)}
        found |= {name: i for i, name in enumerate(names) if name in self.kwargs}
        for name in sorted(self.kwargs.keys() - found.keys()):
            if not isinstance(self.kwargs[name], batches.Unsplit):
                found[name] = max(found.values(), default=0) + 1
        return found


def name_of(slot: Slot) -> str:
    return f"argument {slot}" if isinstance(slot, int) else slot


def check_batch_argnums(batch_argnums: BatchArgnums) -> tuple[int, ...]:
    if batch_argnums is None:
        return ()
    positions = tuple(batch_argnums) if isinstance(batch_argnums, Sequence) else (batch_argnums,)
    for position in positions:
        checks.static_count("batch_argnums", position, "batch_argnums=(1, 2); 0 is params")
    if not positions or len(set(positions)) < len(positions):
        raise ValueError(
            f"batch_argnums must name at least one argument, each once, got {batch_argnums}. "
            "Try batch_argnums=(1, 2)."
        )
    return positions


def is_raw_key(x: Any) -> bool:
    return checks.is_array(x) and x.shape[-1:] == (2,) and x.dtype == np.uint32


def candidates(call: Call) -> list[Slot]:
    """The arguments that could hold examples: those with more than scalars, keys and models."""

    def could_hold_examples(argument: Any) -> bool:
        values = [array.value for array in batches.named_arrays("", argument)]
        keys_only = all(is_raw_key(x) and x.ndim == 1 for x in values)
        return not (keys_only or models.is_model(argument))

    return [slot for slot in call.positions() if could_hold_examples(call.arguments[slot])]


def batch_slots(call: Call, batch_argnums: BatchArgnums) -> tuple[Slot, ...]:
    """Where the batch is. By default, it is the first argument that could hold examples."""
    slots = {position: slot for slot, position in call.positions().items()}
    if batch_argnums is None:
        if not slots:
            raise TypeError(
                "The batch is missing: no argument follows params. Call fn(params, batch) or, in "
                "an Optax chain, tx.update(grads, state, params, value_fn=loss_fn, batch=batch)."
            )
        return tuple(candidates(call) or slots.values())[:1]
    positions = check_batch_argnums(batch_argnums)
    for position in set(positions) - slots.keys():
        raise ValueError(
            f"The batch is missing: batch_argnums={batch_argnums!r} names argument {position}, "
            f"but only {len(slots)} came after params. Count params as 0: for "
            "loss_fn(params, x, y), pass batch_argnums=(1, 2)."
        )
    return tuple(slots[position] for position in positions)
