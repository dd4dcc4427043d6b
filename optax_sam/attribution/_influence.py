"""Scores of examples and of tokens: inner products of gradients through the inverse curvature."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import checks, skeletons, trees
from optax_sam._base.trees import PyTree
from optax_sam.attribution import _data, _fisher
from optax_sam.attribution._data import Batch, DataSet
from optax_sam.attribution._fisher import Fisher
from optax_sam.attribution._model import Arrays, Model, Options, warn_not_finite
from optax_sam.attribution._preconditioner import Preconditioner, precondition

_QUERY_BYTES = 2**30  # Queries beyond this take another pass over the data.
_ENSEMBLE_RISE = 0.12  # The share by which an ensemble's noise raises the loss.


def as_queries(queries: PyTree) -> Batch:
    if not (size := _data.count_examples("queries", queries)):
        raise ValueError("queries holds no example. Pass a batch of at least one.")
    return Batch(queries, np.ones(size), size)


def report(what: str, rows: np.ndarray) -> np.ndarray:
    """The rows of `Model.weighted_rows`, after a warning of those that are missing."""
    warn_not_finite(what, np.flatnonzero(np.isnan(rows[:, 0])).tolist(), "Their scores are NaN.")
    return rows


def _gradient(_: None, grads: Arrays, norm: jax.Array) -> tuple[None, Arrays]:
    return None, grads


def _directions(
    measure: Model, fitted: Fisher, queries: Batch
) -> Iterator[tuple[Arrays, np.ndarray]]:
    """For as many queries at a time as fit: their preconditioned gradients, and for each real
    query the factor of its scores, which is NaN if its gradient is not finite."""
    passes = math.ceil(queries.size / max(1, _QUERY_BYTES // trees.size_in_bytes(measure.arrays)))
    width, left_out = math.ceil(queries.size / passes), []
    for start in range(0, queries.size, width):
        some = as_queries(_data.take(queries.data, slice(start, start + width)))
        _, grads, some = measure.map(_gradient, None, _data.padded(some, width))
        left_out += (start + np.flatnonzero(np.isnan(some.weights))).tolist()
        stack = {name: np.zeros((width, *x.shape[1:]), x.dtype) for name, x in grads.items()}
        for q in range(some.size):
            one = {name: x[q] for name, x in grads.items()}
            for name, x in precondition(fitted._preconditioner, one).items():
                stack[name][q] = x
        del grads, one
        yield (
            {name: jax.device_put(stack.pop(name)) for name in list(stack)},
            fitted._scale * some.weights,
        )
    warn_not_finite("queries", left_out, "Their scores are NaN.")


def _products(directions: Arrays, grads: Arrays, norm: jax.Array) -> tuple[None, Any]:
    return None, sum(jnp.tensordot(directions[name], g, g.ndim) for name, g in grads.items())


def _squared_norm(by: Preconditioner, grads: Arrays, norm: jax.Array) -> tuple[None, jax.Array]:
    return None, by.squared_norm(grads)[None]


def _scores(model: Model, measure: Model, data: DataSet, queries: Batch, fitted: Fisher) -> Any:
    columns = []
    for directions, factors in _directions(measure, fitted, queries):
        rows = [model.weighted_rows(_products, directions, x) for x in data.read("Scoring")]
        products = np.concatenate(rows)
        columns.append(products[:, : len(factors)] * factors)
        del directions, rows
    report("examples", products)
    return np.concatenate(columns, axis=1)


def _ensemble_scores(
    model: Model, measure: Model, data: DataSet, queries: Batch, fitted: Fisher | None, copies: int
) -> np.ndarray:
    settings = () if fitted is None else (fitted.damping, fitted.max_side)
    fitted, landscape = _fisher.fit(model, data, *settings)
    total, rng = _scores(model, measure, data, queries, fitted), np.random.default_rng(0)
    spreads = {name: np.std(np.asarray(x)) for name, x in model.arrays.items()}
    for copy in range(1, copies):
        if copy % 2:  # Opposite pairs cancel the noise's first-order effect.
            noise = {
                name: spread * rng.standard_normal(model.arrays[name].shape, np.float32)
                for name, spread in spreads.items()
            }
            curvature = landscape.curvature(noise, _ENSEMBLE_RISE, 0.2) or math.inf
        step = (-1) ** copy * math.sqrt(2 * _ENSEMBLE_RISE * landscape.height / curvature)
        moved = model.moved(noise, step)
        fitted, _ = _fisher.fit(moved, data, *settings)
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
        params: The trained parameters, or an NNX model.
        batches: The examples to score, as a collection of batches.
        queries: One batch, whose examples are to be explained.
        measure_fn: What to explain: a mean over a batch, called like the loss, its default.
        fisher: The fitted curvature, whose examples are the \(N\). By default it is fitted on
            `batches`.
        ensemble: Averages over this many copies of the model, all but one with noise in their
            parameters, as retraining would leave. Each is fitted anew on `batches`, so `fisher`
            gives only the settings. Try 5.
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
    model = _fisher.bind(loss_fn, params, fisher, Options.of(options))
    measure, data, asked = model.measuring(measure_fn), model.data(batches), as_queries(queries)
    measure.check(asked)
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
    model = _fisher.bind(loss_fn, params, fisher, Options.of(options))
    data = model.data(batches)
    fisher = fisher or _fisher.fit(model, data)[0]
    by = fisher._preconditioner
    rows = [model.weighted_rows(_squared_norm, by, batch) for batch in data.read("Scoring")]
    return fisher._scale * report("examples", np.concatenate(rows))[:, 0]


def _derivatives(
    model: Model, skeleton: Any, arrays: Arrays, fixed: Arrays, directions: Arrays, data: Any
) -> jax.Array:
    """The derivatives of the losses along each direction, on a last axis."""

    def losses_fn(arrays: Arrays) -> jax.Array:
        def of_data(data: Any) -> jax.Array:
            return trees.widen(model.call(arrays, fixed, skeleton.fill(data)))

        axes = [0 if x.ndim else None for x in data]
        return of_data(data) if model.options.keep_batch_dim else jax.vmap(of_data, (axes,))(data)

    # The transpose of the backward pass is the forward derivative, even through `custom_vjp`.
    losses, backward = jax.vjp(losses_fn, arrays)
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
        params: The trained parameters, or an NNX model.
        batch: One batch of training examples.
        queries: One batch, whose examples are to be explained.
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
    settings = Options.of(options)

    def loss_fn(*args: Any) -> jax.Array:
        output = losses_fn(*args)
        return jnp.mean(checks.without_aux(output) if settings.has_aux else output)

    model = _fisher.bind(loss_fn, params, fisher, settings)
    measure, asked = model.measuring(measure_fn), as_queries(queries)
    measure.check(asked)
    size = _data.count_examples("batch", batch)
    width = settings.microbatch_size or size
    parts = [_data.take(batch, slice(i, i + width)) for i in range(0, size, width or 1)]
    data = model.data([batch] if width >= size else parts)
    derivatives = jax.jit(
        functools.partial(_derivatives, model.measuring(losses_fn)), static_argnums=0
    )

    def of_batch(directions: Arrays, batch: Batch) -> np.ndarray:
        skeleton, arrays = skeletons.split(batch.data)
        rows = np.asarray(derivatives(skeleton, model.arrays, model.fixed, directions, arrays))
        if rows.ndim < 2 or len(rows) != len(batch.weights):
            raise ValueError(
                f"losses_fn must return a row for each of the {len(batch.weights)} examples, got "
                f"the shape {rows.shape[:-1]}. Return the losses before their mean is taken."
            )
        weights = batch.weights.astype(rows.dtype).reshape(-1, *[1] * (rows.ndim - 1))
        rows = np.where(np.isfinite(rows), rows, np.nan)
        return np.where(weights > 0, rows * weights, 0)[: batch.size]

    columns, missing = [], np.zeros(size, bool)
    for directions, factors in _directions(measure, fisher or _fisher.fit(model, data)[0], asked):
        rows = np.concatenate([of_batch(directions, x) for x in data.read("Scoring tokens")])
        missing |= np.isnan(rows).reshape(size, -1).any(axis=1)
        columns.append(rows[..., : len(factors)] * factors)
        del directions
    warn_not_finite("examples", np.flatnonzero(missing).tolist(), "Their scores hold NaN.")
    return np.concatenate(columns, axis=-1)
