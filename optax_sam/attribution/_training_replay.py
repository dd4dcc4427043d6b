"""Runs the training once, and gives its steps again from the last to the first.

Only some states are kept, and the steps between them are taken again. With `levels` tiers of such
checkpoints, `levels * steps ** (1 / levels)` states are held at once, and each step is taken
`levels` times.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base.trees import PyTree
from optax_sam.attribution._training_step import RunState, StepInputs, Trainer

# The relative change of a step's losses that an accelerator's order of summation may explain.
_DRIFT = 1e-3


class PastStep(NamedTuple):
    number: int
    state: RunState  # Before the step.
    inputs: StepInputs


def branching(steps: int, slots: int) -> int:
    """The number of shorter stretches that each stretch of the run is cut into. It gives the fewest
    tiers, from two up, whose checkpoints fit into `slots`. If none do, it is 2."""
    levels = 2
    while (count := math.ceil(steps ** (1 / levels))) > 2 and levels * count > slots:
        levels += 1
    return max(count, 2)


class Replay:
    """Trains, holding at most `slots` states if that can be done.

    Attributes:
        last: The state after the last step.
        rows: For each step, the rows of the scores that its examples have.
        examples: The number of rows of the scores.
        first_update: The first step that changes the parameters, which `MultiSteps` delays.
        skipped: The steps whose loss was not finite, and which the optimizer has survived.
    """

    def __init__(
        self,
        trainer: Trainer,
        batches: Sequence[PyTree],
        ids: Callable[[PyTree], Any] | None,
        slots: int,
        advance: Callable[[], Any],
    ) -> None:
        self._trainer, self._batches = trainer, batches
        self._branching = branching(len(batches), slots)
        self._checkpoints: list[tuple[range, RunState]] = []
        self._losses: list[np.ndarray] = []  # Every replay is checked against them.
        self.rows: list[np.ndarray] = []
        self.last, self.first_update, uses = trainer.first, 0, 0
        for stretch in self._cut(range(len(batches))):
            self._checkpoints.append((stretch, self.last))
            pending = []  # Fetching the losses after every step would stall an accelerator.
            for number in stretch:
                self.last_inputs = trainer.inputs(batch := batches[number])
                self.last, losses = trainer.train(self.last, self.last_inputs)
                pending.append(losses)
                if number == self.first_update and _are_equal(self.last[0], trainer.first[0]):
                    self.first_update += 1
                size, uses = len(losses), uses + len(losses)
                own = (
                    np.arange(uses - size, uses) if ids is None else _ids(ids, number, batch, size)
                )
                self.rows.append(own)
                advance()
            self._losses += map(_for_each_example, pending)
        self.examples = max(rows.max() for rows in self.rows) + 1
        self.skipped = {i for i, losses in enumerate(self._losses) if not np.isfinite(losses).all()}
        self._report_skipped()

    def _report_skipped(self) -> None:
        first = min(self.skipped, default=len(self.rows) - 1)
        if not all(jnp.isfinite(x).all() for x in jax.tree.leaves(self.last.params)):
            raise ValueError(
                f"Training has diverged by step {first}: it ends at parameters that are not "
                "finite. Lower the learning rate, or wrap optimizer in optax.apply_if_finite."
            )
        if self.skipped:
            message = (
                f"The loss is not finite in {len(self.skipped)} of the steps, first in step "
                f"{first}. Those steps are taken as skipped, and add nothing to the scores."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=4)

    def _cut(self, stretch: range) -> list[range]:
        length = math.ceil(len(stretch) / self._branching)
        return [stretch[i : i + length] for i in range(0, len(stretch), length)]

    def backwards(self) -> Iterator[list[PastStep]]:
        """Yields short lists of steps, last list first. The caller pops them to free memory."""
        return self._backwards(list(self._checkpoints))

    def _backwards(self, checkpoints: list[tuple[range, RunState]]) -> Iterator[list[PastStep]]:
        while checkpoints:
            stretch, state = checkpoints.pop()
            shorter = {x.start: x for x in self._cut(stretch)}
            kept = self._take_again(stretch, state, shorter)
            if len(kept) == len(stretch):
                yield kept
            else:
                inner = [(shorter[step.number], step.state) for step in kept]
                kept.clear()
                yield from self._backwards(inner)

    def _take_again(self, stretch: range, state: RunState, wanted: Any) -> list[PastStep]:
        """Runs `stretch` again from `state`, and returns the steps whose numbers are `wanted`."""
        kept, losses = [], []
        for number in stretch[: max(wanted) - stretch.start + 1]:
            inputs = self._trainer.inputs(self._batches[number])
            if number in wanted:
                kept.append(PastStep(number, state, inputs))
            state, of_step = self._trainer.train(state, inputs)
            losses.append(of_step)
        for number, of_step in zip(stretch, losses, strict=False):
            _require_same(number, self._losses[number], _for_each_example(of_step))
        return kept


def _are_equal(tree: PyTree, other: PyTree) -> bool:
    return all(map(np.array_equal, jax.tree.leaves(tree), jax.tree.leaves(other)))


def _ids(ids: Callable[[PyTree], Any], number: int, batch: PyTree, size: int) -> np.ndarray:
    rows = np.array(ids(batch))
    if rows.shape != (size,) or rows.dtype.kind not in "iu" or rows.min() < 0:
        raise ValueError(
            f"ids must return an integer from 0 up for each of the {size} examples of "
            f"batches[{number}], got {rows}. Try ids=lambda batch: batch['id']."
        )
    return rows.astype(int)


def _for_each_example(losses: jax.Array) -> np.ndarray:
    """The mean of each example's losses, on the host."""
    rows = np.asarray(losses, float)
    return rows if rows.ndim == 1 else rows.reshape(len(rows), -1).mean(axis=1)


def _require_same(number: int, first: np.ndarray, again: np.ndarray) -> None:
    if first.tobytes() == again.tobytes():
        return
    allowed = _DRIFT * np.abs(first[np.isfinite(first)]).max(initial=0)
    if first.shape != again.shape or not np.allclose(again, first, 0, allowed, equal_nan=True):
        raise ValueError(
            f"Step {number} gave other losses when it was taken again, so the backward pass would "
            f"belong to another run. batches[{number}] must be the same on every read: fix its "
            "shuffling and augmentation by the index, and put keys for dropout into it. On a GPU, "
            "also set XLA_FLAGS=--xla_gpu_deterministic_ops=true."
        )
