"""Scores of examples as derivatives of the whole training run in their weights."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from optax_sam._base import checks, hardware, leaves
from optax_sam._base.trees import PyTree
from optax_sam._batching.data_set import DataSet, progress_bar
from optax_sam._loss.batch import count_examples
from optax_sam.attribution import _data
from optax_sam.attribution._model import warn_not_finite
from optax_sam.attribution._training_replay import Replay
from optax_sam.attribution._training_step import StepInputs, Trainer

# The factors on the loss's Hessian that a query's backward pass tries in turn. The first is exact.
_CURVATURES = (1.0, 0.3, 0.1, 0.0)
# A pass fails if the cotangent's norm grows by this factor. A rough loss is allowed less growth:
# its gradient's jumps, as at the kinks of ReLUs, add chaos that does not show in a derivative.
_GROWTH, _GROWTH_IF_ROUGH = 4.0, 1.25
_ROUGH = 0.01  # A loss is rough if `Trainer.roughness` exceeds this.
# The first update is left out as a spike if its slopes exceed `_SPIKE` times those of any later
# step, and its scores' norm exceeds `_SPIKE_SHARE` times the norm of the later steps' scores.
_SPIKE, _SPIKE_SHARE = 10.0, 0.4


class TrainingRun(NamedTuple):
    """What `through_training` returns.

    Attributes:
        scores: An `(examples, queries)` array, with the sign and the units of `influence`.
        params: The trained parameters, or a trained copy of the NNX model.
        is_exact: For each query, whether its scores are the run's derivative. If not, the
            derivative blew up and was damped: trust the scores' order more than their size.
    """

    scores: np.ndarray
    params: PyTree
    is_exact: np.ndarray


def _bytes_on_a_device(tree: PyTree) -> int:
    arrays = filter(checks.is_array, jax.tree.leaves(tree))
    return sum(
        x.addressable_data(0).nbytes if isinstance(x, jax.Array) else x.nbytes for x in arrays
    )


class _Tally:
    """One query's scores, with those of the run's first update kept apart.

    Adam's first update is nearly the gradient's sign. The few entries of that gradient that are
    almost 0 give the update huge slopes (derivatives in the examples' weights), which hold only for
    changes far smaller than a dropped example.
    """

    def __init__(self, examples: int, unit: jax.Array) -> None:
        self._unit, self._scores, self._peaks = unit, np.zeros((2, examples)), [0.0, 0.0]

    def add(self, rows: np.ndarray, slopes: np.ndarray, *, is_first: bool) -> None:
        # A spike needs two examples whose gradients cancel, so the second-largest slope is the
        # peak. One large slope alone belongs to an outlier, and is kept.
        which, second = 0 if is_first else 1, np.sort(np.abs(slopes))[-2:][0]
        np.subtract.at(self._scores[which], rows, slopes)
        self._peaks[which] = max(self._peaks[which], second)

    def total(self) -> tuple[np.ndarray, bool]:
        """Returns `(scores, is_whole)`. `is_whole` is false if the first update was left out."""
        first, later = self._scores * float(self._unit)
        is_spike = self._peaks[0] > _SPIKE * self._peaks[1] > 0
        if is_spike and np.linalg.norm(first) > _SPIKE_SHARE * np.linalg.norm(later):
            return later, False
        return first + later, True


class _BackwardPasses(NamedTuple):
    trainer: Trainer
    replay: Replay
    is_shared: bool  # Whether a pass may have several queries.
    is_rough: Callable[[], bool]
    progress: bool | None

    def _is_stable(self, growth: float, curvature: float) -> bool:
        if curvature == 1 and _GROWTH_IF_ROUGH < growth < _GROWTH:
            return not self.is_rough()
        return growth < (_GROWTH if curvature else math.inf)

    def _go_back(self, queries: dict[int, StepInputs], curvature: float) -> dict[int, _Tally]:
        """The scores of those queries whose cotangents do not grow too much in this pass."""
        trainer, replay, cotangents, tallies = self.trainer, self.replay, {}, {}
        for q, query in queries.items():
            cotangents[q], unit = trainer.direction(replay.last, query)
            tallies[q] = _Tally(replay.examples, unit)
        title = "Going back" if curvature == 1 else "Going back, damped"
        with progress_bar(self.progress, title, len(replay.rows)) as advance:
            for stretch in replay.backwards():
                results = {}
                while stretch:
                    number, state, inputs = stretch.pop()
                    factor = 0.0 if number in replay.skipped else curvature
                    size = len(replay.rows[number])
                    step = trainer.step_back(state, inputs, size, factor, is_shared=self.is_shared)
                    for q in cotangents:
                        cotangents[q], results[q, number] = step(cotangents[q])
                    del step  # Frees this step's residuals before the next step computes its own.
                    advance()
                for (q, number), result in results.items():
                    found, is_first = np.asarray(result, float), number <= replay.first_update
                    # Before the first update, the parameters' cotangent reaches no weight.
                    if number >= replay.first_update and not self._is_stable(found[-1], curvature):
                        cotangents.pop(q, None)
                    elif number not in replay.skipped:
                        tallies[q].add(replay.rows[number], found[:-1], is_first=is_first)
                if not cotangents:
                    break
        return {q: tallies[q] for q in cotangents}

    def run(self, queries: list[StepInputs], width: int) -> tuple[np.ndarray, np.ndarray]:
        """The scores and `is_exact`, from passes of `width` queries, damped until stable."""
        scores = np.full((self.replay.examples, len(queries)), np.nan)
        is_exact, waiting = np.zeros(len(queries), bool), dict(enumerate(queries))
        for curvature in _CURVATURES:
            items = list(waiting.items())
            for start in range(0, len(items), width):
                for q, tally in self._go_back(dict(items[start:][:width]), curvature).items():
                    column, is_whole = tally.total()
                    if np.isfinite(column).all():
                        scores[:, q], is_exact[q] = column, is_whole and curvature == 1
                        del waiting[q]
        warn_not_finite("queries", list(waiting), "Their scores are NaN.")
        return scores, is_exact


def _check_arguments(losses_fn: Any, params: Any, batches: Any) -> None:
    checks.function("losses_fn", losses_fn, "losses_fn(params, batch)")
    if any(map(checks.is_traced, jax.tree.leaves(params))):
        raise TypeError("params is traced. Call attribution outside jit: it jits by itself.")
    if hasattr(params, "stateless_call"):
        raise TypeError(
            "params is a Keras model, which Keras's optimizers train. Pass the list of its "
            "trainable arrays with a losses_fn that uses model.stateless_call, or use "
            "attribution.influence."
        )
    if not (hasattr(batches, "__getitem__") and hasattr(batches, "__len__") and len(batches)):
        raise TypeError(
            "batches must hold the batch of each step, and is read by index, got "
            f"{checks.describe(batches)}. Pass a list, or an object with __len__ and __getitem__."
        )


def through_training(
    losses_fn: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    params: PyTree,
    batches: Sequence[PyTree],
    queries: PyTree,
    measure_fn: Callable[..., Any] | None = None,
    *,
    ids: Callable[[PyTree], Any] | None = None,
    mask: leaves.Mask = None,
    wrt: Any = None,
    progress: bool | None = None,
) -> TrainingRun:
    r"""Trains, and finds how much each query's measure would rise had an example been left out.

    A score is \(-\partial m_q / \partial w_i\) at \(w = 1\), where each step descends the mean of
    \(w_i \ell_i\) over its batch. The derivative goes through every step of the optimizer. Where
    the run is chaotic, the derivative predicts nothing, so it is taken with a scaled-down Hessian.

    Args:
        losses_fn: `losses_fn(params, batch)` gives a loss, or a row of losses, for each example.
        optimizer: Any Optax chain, with or without SAM. Besides the gradient, its `update` is given
            `value_fn` and `batch`, and the batch's mean loss and gradient as `value` and `grad`.
        params: The parameters before training, or an NNX model. They are left as they are.
        batches: The batch of each step in order, over all epochs: a list, or an object with
            `__len__` and `__getitem__` that gives the same batch on every read. Keys for dropout
            travel in the batches.
        queries: The examples to be explained: one batch, or a list of batches.
        measure_fn: What to explain: a mean over a batch, `measure_fn(params, batch)`. By default
            it is the mean of `losses_fn`, with an NNX model in `eval()` mode.
        ids: Maps a batch to its examples' numbers, from 0, so that an example's uses add up.
            Without it, each use has a row of its own.
        mask: The leaves that are trained, as a tree or tree prefix of booleans. The optimizer
            sees `None` for the others, which are held once and not in every checkpoint.
        wrt: The variables of an NNX model that are trained. By default, `nnx.Param`.
        progress: Whether to show progress bars. By default they show if tqdm is installed.

    Returns:
        The scores, the trained parameters, and for each query whether its scores are exact.

    Examples:
        One step takes \(w\) from 0 to the mean of the numbers. Without the 3, it would end
        further from the query.

        >>> import numpy as np, optax
        >>> from optax_sam import attribution
        >>> def losses_fn(w, x):
        ...     return (x - w) ** 2
        >>> batches, queries = [np.array([-1.0, 3.0])], np.array([2.0])
        >>> run = attribution.through_training(
        ...     losses_fn, optax.sgd(0.5), np.zeros(1), batches, queries
        ... )
        >>> print(run.params, run.scores.tolist(), run.is_exact)
        [1.] [[-1.0], [3.0]] [ True]

    References:
        Ilyas and Engstrom, [MAGIC: Near-Optimal Data Attribution for Deep
        Learning](https://arxiv.org/abs/2504.16430), 2025.
    """
    optimizer = checks.optimizer(optimizer)
    _check_arguments(losses_fn, params, batches)
    DataSet(batches, progress=progress)  # Refuses one batch in place of the sequence.
    if measure_fn is not None:
        checks.function("measure_fn", measure_fn, "measure_fn(params, queries)")
    if ids is not None:
        checks.function("ids", ids, "ids=lambda batch: batch['id']")
    leaves.check_mask(mask)
    trainer = Trainer(losses_fn, measure_fn, optimizer, params, mask, wrt)
    first = trainer.inputs(first_batch := batches[0])

    def trace_measure(batch: PyTree) -> Any:
        return jax.eval_shape(trainer.measure, trainer.first, trainer.inputs(batch))

    asked = [
        trainer.inputs(_data.take(batch, slice(i, i + 1)))
        for batch in _data.query_batches(queries, first_batch, trace_measure)
        for i in range(count_examples({"queries": batch}))
    ]
    # One step forwards and back, so that a mistake shows before the training and not after it.
    state, losses = trainer.train(trainer.first, first)
    step_back = trainer.step_back(state, first, len(losses), 1.0, is_shared=len(asked) > 1)
    step_back(trainer.direction(state, asked[0])[0])
    del state, step_back

    # Half of the memory is for the checkpoints, and half for the queries' cotangents.
    with hardware.of(trainer.first):
        budget = hardware.storage_budget(jax.local_device_count()) // 2
    state_bytes = _bytes_on_a_device(trainer.first)
    slots = budget // (state_bytes + _bytes_on_a_device(first_batch))
    with progress_bar(progress, "Training", len(batches)) as advance:
        replay = Replay(trainer, batches, ids, slots, advance)
    is_rough = functools.cache(lambda: trainer.roughness(replay.last, replay.last_inputs) > _ROUGH)
    passes = _BackwardPasses(trainer, replay, len(asked) > 1, is_rough, progress)
    scores, is_exact = passes.run(asked, width=max(budget // state_bytes, 1))
    trained = trainer.model(replay.last.params, replay.last.variables, trainer.frozen)
    return TrainingRun(scores, trained, is_exact)
