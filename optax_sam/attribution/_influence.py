"""Scores of examples and of tokens: inner products of gradients through the inverse curvature.

`datamodeling_score` judges scores against retraining.
"""

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import checks, compiled, trees
from optax_sam._base.trees import PyTree
from optax_sam._batching.data_set import DataSet
from optax_sam._loss.batch import count_examples
from optax_sam.attribution import _data, _fisher
from optax_sam.attribution._curvature import Hessian, as_rows
from optax_sam.attribution._data import Reader, WeightedBatch
from optax_sam.attribution._fisher import Fisher
from optax_sam.attribution._model import Arrays, Model, settings_of, warn_not_finite
from optax_sam.attribution._preconditioner import Preconditioner, precondition, unflat

_QUERY_BYTES = 2**30  # Queries beyond this take another pass over the data.
_SOLVING_WORK = 2**37  # `self_influence` solves if examples**2 * parameters is at most this.
_ENSEMBLE_RISE = 0.12  # The share by which an ensemble's noise raises the loss.


def read_queries(measure: Model, batches: list[PyTree]) -> Iterator[WeightedBatch]:
    data_set = DataSet(batches, progress=False)
    return Reader(data_set, measure.losses, measure.parameters).read("Queries")


def report(what: str, rows: np.ndarray) -> np.ndarray:
    """Returns `rows`, from `Model.weighted_rows`, after a warning that names the rows of NaN."""
    warn_not_finite(what, np.flatnonzero(np.isnan(rows[:, 0])).tolist(), "Their scores are NaN.")
    return rows


def _gradient(_: None, grads: Arrays, norm: jax.Array) -> tuple[None, Arrays]:
    return None, grads


def _in_stacks(queries: list[PyTree], most: int) -> tuple[list[PyTree], int, int]:
    """Returns the batches cut at each multiple of `width <= most`, `width`, and the query count."""
    sizes = [count_examples({"queries": batch}) for batch in queries]
    width = math.ceil(sum(sizes) / math.ceil(sum(sizes) / max(most, 1)))
    pieces = [
        _data.take(batch, slice(max(start, 0), start + width))
        for batch, size, end in zip(queries, sizes, np.cumsum(sizes), strict=True)
        for start in range(-((end - size) % width), size, width)
    ]
    return pieces, width, sum(sizes)


def _directions(
    model: Model, measure: Model, data: Reader, queries: list[PyTree], fitted: Fisher
) -> Iterator[tuple[Arrays, np.ndarray]]:
    """Yields `(directions, factors)` for as many queries as fit in memory. A direction is the
    inverse curvature times a query's gradient. Its factor scales the scores, and is NaN if the
    gradient is not finite."""
    by, scale, hessian = jax.device_put(fitted._preconditioner), fitted._scale, None
    if fitted._solved_on and fitted._solved_on[0] == data.checksum:
        scale, hessian = 1 / fitted._solved_on[1], Hessian(model, data, *fitted._solved_on[2])
    else:
        _fisher.warn_if_approximate(fitted)
    copies = 8 if hessian else 1
    most = _QUERY_BYTES // (copies * trees.size_in_bytes(measure.arrays))
    pieces, width, count = _in_stacks(queries, most)
    stack: Arrays = {}
    factors = np.zeros(count, measure.dtype)
    for batch in read_queries(measure, pieces):
        _, grads, batch = measure.map(_gradient, None, batch)
        first, end = batch.start % width, batch.start + batch.size
        factors[batch.start : end] = scale * batch.weights
        stack = stack or {
            name: np.zeros((width, *x.shape[1:]), x.dtype) for name, x in grads.items()
        }
        for q in range(batch.size):
            one = {name: x[q] for name, x in grads.items()}
            for name, x in (one if hessian else precondition(by, one)).items():
                stack[name][first + q] = x
        del grads, one
        if end % width and end < count:
            continue
        if hessian:
            rows, is_good = hessian.solve(as_rows(stack), by)
            stack = unflat(rows, measure.arrays)
            if not is_good:
                message = "The solve with the Hessian did not converge. Add a penalty to loss_fn."
                warnings.warn(message, RuntimeWarning, stacklevel=4)
        # Popping frees each leaf as soon as the device has it, and leaves the stack empty.
        yield (
            {name: jax.device_put(stack.pop(name)) for name in list(stack)},
            factors[batch.start - first : end],
        )
    warn_not_finite("queries", np.flatnonzero(np.isnan(factors)).tolist(), "Their scores are NaN.")


def _products(directions: Arrays, grads: Arrays, norm: jax.Array) -> tuple[None, Any]:
    return None, sum(jnp.tensordot(directions[name], g, g.ndim) for name, g in grads.items())


def _squared_norm(by: Preconditioner, grads: Arrays, norm: jax.Array) -> tuple[None, jax.Array]:
    return None, by.squared_norm(grads)[None]


def _scores(
    model: Model, measure: Model, data: Reader, queries: list[PyTree], fitted: Fisher
) -> Any:
    columns = []
    for directions, factors in _directions(model, measure, data, queries, fitted):
        rows = [model.weighted_rows(_products, directions, x) for x in data.read("Scoring")]
        products = np.concatenate(rows)
        columns.append(products[:, : len(factors)] * factors)
        del directions, rows
    report("examples", products)
    return np.concatenate(columns, axis=1)


def _ensemble_scores(
    model: Model,
    measure: Model,
    data: Reader,
    queries: list[PyTree],
    fitted: Fisher | None,
    copies: int,
) -> np.ndarray:
    damping, max_side = (fitted.damping, fitted.max_side) if fitted else (None, _fisher.MAX_SIDE)
    fitted, sample = _fisher.fit(model, data, damping, max_side)
    total, rng = _scores(model, measure, data, queries, fitted), np.random.default_rng(0)
    if copies == 1 or fitted._is_convex:  # Retraining would land on the same parameters.
        return total
    spreads = {name: np.std(np.asarray(x)) for name, x in model.arrays.items()}
    for copy in range(1, copies):
        if copy % 2:  # Opposite pairs cancel the noise's first-order effect.
            noise = {
                name: spread * rng.standard_normal(model.arrays[name].shape, np.float32)
                for name, spread in spreads.items()
            }
            curvature = sample.curvature(noise, _ENSEMBLE_RISE, 0.2) or math.inf
        step = (-1) ** copy * math.sqrt(2 * _ENSEMBLE_RISE * sample.mean_abs_loss / curvature)
        moved = model.moved(noise, step)
        fitted, _ = _fisher.fit(moved, data, damping or _fisher.DAMPING, max_side)
        total += _scores(moved, measure.moved(noise, step), data, queries, fitted)
    return total / copies


def influence(
    loss_fn: Callable[..., Any],
    params: PyTree,
    batches: Iterable[PyTree],
    queries: PyTree,
    measure_fn: Callable[..., Any] | None = None,
    *,
    fisher: Fisher | None = None,
    ensemble: int = 1,
    **options: Any,
) -> np.ndarray:
    r"""How much each query's measure would rise, had each training example been left out.

    The estimate is \(\frac1N \nabla m_q^\top H^{-1} g_i\). With a loss as the measure, a positive
    score says that the example helps.

    Args:
        loss_fn: The ordinary batch loss, `loss_fn(params, batch)`, without dropout.
        params: The trained parameters, or an NNX or Keras model.
        batches: The examples to score, as a collection of batches.
        queries: The examples to explain: one batch, or a list of them.
        measure_fn: What to explain: a mean over a batch, called like the loss. By default the loss.
        fisher: The fitted curvature. \(N\) is the number of examples that it was fitted on. By
            default it is fitted on `batches`.
        ensemble: Averages over this many copies of the model, all but one with noise in their
            parameters, which imitates retraining. Each is fitted anew on `batches`, so `fisher`
            gives only the settings. Try 5. At a convex minimum, the copies are all the same.
        **options: As in `fisher`.

    Returns:
        An `(examples, queries)` array. Padding scores 0. An example or a query whose gradient is
        not finite scores NaN, with a warning.

    Examples:
        Without the 2, the mean of these numbers would fall from 0, away from the query.

        >>> import numpy as np
        >>> from optax_sam import attribution
        >>> def loss_fn(w, x):
        ...     return ((x - w) ** 2).mean()
        >>> batches, queries = [np.array([-3.0, 1.0, 2.0])], np.array([1.5])
        >>> attribution.influence(loss_fn, np.zeros(1), batches, queries).round(1).tolist()
        [[-3.0], [1.0], [2.0]]

    References:
        Koh and Liang, [Understanding Black-box Predictions via Influence
        Functions](https://arxiv.org/abs/1703.04730), 2017.
    """
    checks.static_count("ensemble", ensemble, "ensemble=5")
    model = _fisher.bind(loss_fn, params, fisher, options)
    measure, data = model.measuring(measure_fn), model.data(batches)
    asked = measure.queries(queries, like=data.first().data)
    _fisher.require_own_loss(fisher, model)
    if fisher is None or ensemble > 1:
        return _ensemble_scores(model, measure, data, asked, fisher, ensemble)
    return _scores(model, measure, data, asked, fisher)


def self_influence(
    loss_fn: Callable[..., Any],
    params: PyTree,
    batches: Iterable[PyTree],
    *,
    fisher: Fisher | None = None,
    **options: Any,
) -> np.ndarray:
    r"""How much each example's own loss would rise without it, \(\frac1N g_i^\top H^{-1} g_i\).

    It is largest where no other example teaches the same, as for a wrong label. The arguments
    are those of `influence`.

    Returns:
        An `(examples,)` array.

    Examples:
        >>> import numpy as np
        >>> from optax_sam import attribution
        >>> def loss_fn(w, x):
        ...     return ((x - w) ** 2).mean()
        >>> batches = [np.array([-3.0, 1.0, 2.0])]
        >>> int(attribution.self_influence(loss_fn, np.zeros(1), batches).argmax())
        0
    """
    model = _fisher.bind(loss_fn, params, fisher, options)
    data = model.data(batches)
    _fisher.require_own_loss(fisher, model)
    fisher = fisher or _fisher.fit(model, data)[0]
    work = data.size**2 * sum(x.size for x in model.arrays.values())
    if fisher._solved_on and fisher._solved_on[0] == data.checksum and work <= _SOLVING_WORK:
        queries = model.queries(list(batches), like=data.first().data)
        scores = _scores(model, model, data, queries, fisher)
        # A padding example's own score may be NaN. The rest of its row is 0, so it gets 0.
        return np.where(np.nan_to_num(scores).any(1) | np.isnan(scores).all(1), np.diag(scores), 0)
    _fisher.warn_if_approximate(fisher)
    by = jax.device_put(fisher._preconditioner)
    rows = [model.weighted_rows(_squared_norm, by, batch) for batch in data.read("Scoring")]
    return fisher._scale * report("examples", np.concatenate(rows))[:, 0]


def _derivatives(model: Model, params: Any, directions: Arrays, data: PyTree) -> jax.Array:
    """The derivatives of the losses along each direction, on a last axis."""
    (arrays, fixed), call = params, model.call if model.settings.keep_batch_dim else model.on_each
    # The transpose of the backward pass is the forward derivative, even through `custom_vjp`.
    losses, backward = jax.vjp(lambda arrays: trees.widen(call(arrays, fixed, data)), arrays)
    _, forward = jax.vjp(lambda cotangent: backward(cotangent)[0], jnp.zeros_like(losses))
    return jnp.moveaxis(jax.lax.map(lambda direction: forward(direction)[0], directions), 0, -1)


def token_influence(
    losses_fn: Callable[..., Any],
    params: PyTree,
    batch: PyTree,
    queries: PyTree,
    measure_fn: Callable[..., Any] | None = None,
    *,
    fisher: Fisher | None = None,
    **options: Any,
) -> np.ndarray:
    r"""The score of each token of a batch, or of each document that is packed into its rows.

    The scores combine as the losses do: if an example's loss is the mean of its row of
    `losses_fn`, its `influence` is the mean of its row here. Under a token mean, where examples
    weigh by their tokens, it is the row's sum. A token is credited as a target, not as context.

    Args:
        losses_fn: Called like the loss, and returns an array of losses with a row for each
            example.
        params: The trained parameters, or an NNX or Keras model.
        batch: One batch of training examples.
        queries: The examples to explain: one batch, or a list of them.
        measure_fn: What to explain. By default, the mean of `losses_fn`.
        fisher: The curvature, fitted on the training set. By default `batch` is taken for the
            training set, and the mean of `losses_fn` for its loss.
        **options: As in `fisher`.

    Returns:
        An array of `losses_fn`'s shape, with a last axis for the queries.

    Examples:
        >>> import numpy as np
        >>> from optax_sam import attribution
        >>> def losses_fn(w, x):
        ...     return (x - w) ** 2
        >>> batch, queries = np.array([[-4.0, -2.0], [1.0, 5.0]]), np.array([[1.0, 1.0]])
        >>> shares = attribution.token_influence(losses_fn, np.zeros(1), batch, queries)
        >>> shares[..., 0].round(1).tolist()
        [[-4.0, -2.0], [1.0, 5.0]]
    """
    checks.function("losses_fn", losses_fn, "losses_fn(params, batch)")
    settings = settings_of(losses_fn, options)

    def loss_fn(*args: Any) -> jax.Array:
        output = losses_fn(*args)
        return jnp.mean(checks.without_aux(output) if settings.has_aux else output)

    model = _fisher.bind(loss_fn, params, fisher, options)
    measure, size = model.measuring(measure_fn), count_examples({"batch": batch})
    width = settings.microbatch_size or size
    parts = [_data.take(batch, slice(i, i + width)) for i in range(0, size, width or 1)]
    data, asked = model.data([batch] if width >= size else parts), measure.queries(queries, batch)
    entries = model.measuring(losses_fn).trace(batch).size
    _fisher.require_own_loss(fisher, model, entries // size if settings.keep_batch_dim else entries)
    fisher = fisher or _fisher.fit(model, data)[0]
    derivatives = compiled.jit(functools.partial(_derivatives, model.measuring(losses_fn)))

    def of_batch(directions: Arrays, batch: WeightedBatch) -> np.ndarray:
        rows = np.asarray(derivatives((model.arrays, model.fixed), directions, batch.data))
        if rows.ndim < 2 or len(rows) != len(batch.weights):
            raise ValueError(
                f"losses_fn must return a row for each of the {len(batch.weights)} examples, got "
                f"the shape {rows.shape[:-1]}. Return the losses before their mean is taken."
            )
        weights = batch.weights.astype(rows.dtype).reshape(-1, *[1] * (rows.ndim - 1))
        rows = np.where(np.isfinite(rows), rows, np.nan)
        return np.where(weights > 0, rows * weights, 0)[: batch.size]

    columns, missing = [], np.zeros(size, bool)
    for directions, factors in _directions(model, measure, data, asked, fisher):
        rows = np.concatenate([of_batch(directions, x) for x in data.read("Scoring tokens")])
        missing |= np.isnan(rows).reshape(size, -1).any(axis=1)
        columns.append(rows[..., : len(factors)] * factors)
        del directions
    warn_not_finite("examples", np.flatnonzero(missing).tolist(), "Their scores hold NaN.")
    return np.concatenate(columns, axis=-1)


def _centered_ranks(x: np.ndarray) -> np.ndarray:
    """Each column's ranks, less their mean. Tied entries share their mean rank."""
    ranks = [
        np.searchsorted(ordered, column, "left") + np.searchsorted(ordered, column, "right")
        for column, ordered in zip(x.T, np.sort(x.T), strict=True)
    ]
    return (np.transpose(ranks) - len(x)) / 2


def datamodeling_score(scores: Any, subsets: Any, outcomes: Any) -> float:
    """The linear datamodeling score: 1 if scores order retrained models rightly, 0 by chance.

    The prediction for a subset is minus the sum of its members' scores. The result is Spearman's
    correlation between predictions and outcomes, averaged over the queries whose outcomes vary.

    Args:
        scores: An `(examples, queries)` array, as from `influence`.
        subsets: A boolean `(subsets, examples)` array, true where a model was trained on an
            example.
        outcomes: A `(subsets, queries)` array of the measure after training on each subset.

    Examples:
        >>> from optax_sam import attribution
        >>> scores, subsets = [[2.0], [-1.0]], [[True, False], [False, True], [True, True]]
        >>> attribution.datamodeling_score(scores, subsets, outcomes=[[0.1], [0.9], [0.4]])
        1.0

    References:
        Park et al., [TRAK: Attributing Model Behavior at Scale](https://arxiv.org/abs/2303.14186),
        2023.
    """
    scores, subsets, outcomes = (np.asarray(x, float) for x in (scores, subsets, outcomes))
    if not (
        scores.ndim == subsets.ndim == 2
        and subsets.shape[1] == len(scores)
        and outcomes.shape == (len(subsets), scores.shape[1])
    ):
        raise ValueError(
            "scores, subsets and outcomes must have the shapes (examples, queries), (subsets, "
            f"examples) and (subsets, queries), got {scores.shape}, {subsets.shape} and "
            f"{outcomes.shape}."
        )
    if not np.isin(subsets, (0, 1)).all():
        raise ValueError(
            f"subsets must be boolean, but has values from {subsets.min():g} to {subsets.max():g}. "
            "For a subset's example numbers, pass np.isin(np.arange(len(scores)), numbers)."
        )
    for name, x in (("scores", scores), ("outcomes", outcomes)):
        if missing := np.sum(~np.isfinite(x)):
            raise ValueError(
                f"{name} has {missing} entries that are not finite. Drop their rows or columns."
            )
    varies = (outcomes != outcomes[:1]).any(axis=0)
    if not varies.any():
        raise ValueError("outcomes is the same for every subset. Retrain on several subsets.")
    predicted, real = (_centered_ranks(x[:, varies]) for x in (-subsets @ scores, outcomes))
    spread = np.sqrt(np.sum(predicted**2, axis=0) * np.sum(real**2, axis=0))
    return float(np.mean(np.sum(predicted * real, axis=0) / np.where(spread > 0, spread, 1)))
