"""Fits the curvature of the training loss, in two passes over the examples' gradients.

A pickle names this module and `Fisher`, so they cannot move. A new field needs a default, which
older pickles then get.
"""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import checks
from optax_sam._base.trees import PyTree
from optax_sam._batching.data_set import DataSet, RunningMean
from optax_sam.attribution import _curvature, _data, _layout
from optax_sam.attribution._curvature import RISE, Hessian, NotConvexMinimum, Sample
from optax_sam.attribution._data import Reader, WeightedBatch
from optax_sam.attribution._layout import Layout
from optax_sam.attribution._model import Arrays, Model, warn_not_finite
from optax_sam.attribution._preconditioner import (
    Basis,
    Preconditioner,
    coordinates,
    flat,
    largest,
    offsets,
    precondition,
)

DAMPING, MAX_SIDE = 0.1, 4096
JOINT = 1024  # How many coordinates keep their correlations with each other.
# A floor on variances, or whitening would blow up rounding error, as in attention's key bias.
_FLOOR = 1e-6
_WITNESSES = 32  # How many examples a Fisher keeps, to check later that the loss is the same.
_NUDGE = 0.01  # The check scales params by 1 + this, since a trained loss may be only rounding.
_COVARIANCE = "the gradients' covariance"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fisher:
    """The fitted curvature, to pass as `fisher=`. It prints its `curvature` and `coarse`.

    It can be pickled. It holds up to 32 of the training examples, to detect use with another loss.

    Attributes:
        leaves: The names of the leaves that count.
        coarse: For each leaf that is treated more coarsely than the others, the reason.
        examples: How many examples it was fitted on.
        damping: As given to `fisher`.
        max_side: As given to `fisher`.
        curvature: Whether it is the loss's Hessian or the gradients' covariance, and why.
    """

    leaves: tuple[str, ...]
    coarse: dict[str, str]
    examples: int
    damping: float | None
    max_side: int
    _digest: str
    _preconditioner: Preconditioner
    _units: Arrays  # The mean variance in each matrix.
    _scale: float  # Turns a preconditioned inner product into the effect of a unit of weight.
    curvature: str = f"{_COVARIANCE}, since the release that fitted it knew no other"
    _witnesses: tuple[PyTree, np.ndarray, np.ndarray] | None = None  # Examples, weights, losses.
    # For a Hessian that is too large to form: the data's checksum and total weight, and the
    # examples and leaves that `Hessian` ignores.
    _solved_on: tuple[int, float, tuple[list[int], list[str]]] | None = None

    def __repr__(self) -> str:
        title = f"Fisher(leaves={len(self.leaves)}, examples={self.examples})"
        lines = [f"Treats {name} more coarsely: {why}." for name, why in self.coarse.items()]
        return "\n  ".join([title, f"Uses {self.curvature}.", *lines])

    def __getstate__(self) -> dict[str, Any]:
        """With NumPy arrays, since a pickle of a JAX array names JAX's private functions."""
        return vars(self) | {"_preconditioner": jax.device_get(self._preconditioner)}

    @property
    def _is_convex(self) -> bool:
        return not self.curvature.startswith(_COVARIANCE)


def _tempered(grads: Arrays, norm: jax.Array, power: Any = 1) -> Arrays:
    """Scales a gradient so that its square is divided by `norm ** power`. That square grows with
    the example's error far faster than the curvature does, so a few errors would decide the fit."""
    factor = jnp.where(norm > 0, norm, 1) ** (-power / 2)
    return {name: factor * g for name, g in grads.items()}


def _covariances(operands: Any, grads: Arrays, norm: jax.Array) -> tuple[PyTree, None]:
    (layouts, max_side), grads = operands, _tempered(grads, norm)

    def sides(layout: Layout, g: jax.Array) -> tuple[Any, Any]:
        g = layout.matrices(g)
        return (
            g @ g.mT if 1 < g.shape[1] <= max_side else None,
            g.mT @ g if g.shape[2] <= max_side else None,
        )

    return {name: sides(layout, grads[name]) for name, layout in layouts.items()}, None


def _moments(operands: Any, grads: Arrays, norm: jax.Array) -> tuple[PyTree, jax.Array]:
    """For one example, returns `((squared coordinates, gradient with a random sign), joint
    coordinates)`. The pair is averaged, which makes a typical gradient of the signed ones."""
    bases, joint, power = operands
    # The pseudo-random sign comes from the gradient, so the examples' order does not matter.
    size, total = jnp.where(norm > 0, norm, 1), sum(g.sum() for g in grads.values())
    sign = jnp.cos(1 + 100 * jnp.log(size) + 10 * total / size)
    signed = {name: sign * g for name, g in grads.items()}
    z = coordinates(bases, _tempered(grads, norm, power))
    return ({name: x * x for name, x in z.items()}, signed), flat(z)[joint]


def _units(variances: Arrays) -> Arrays:
    """The mean variance in each matrix of each leaf, plus a floor."""
    size = sum(x.size for x in variances.values())
    mean = sum(float(x.sum(dtype=float)) for x in variances.values()) / size
    if not 0 < mean < np.inf:
        raise ValueError(
            f"The gradients' mean square is {mean}, so there is no curvature to fit. Check that "
            "loss_fn depends on the leaves that mask selects, and that its size is moderate."
        )
    return {name: x.mean((1, 2), keepdims=True) + _FLOOR * mean for name, x in variances.items()}


@jax.jit
def _decompose(covariances: PyTree) -> PyTree:
    return jax.tree.map(jnp.linalg.eigh, covariances)


def _fit_bases(
    model: Model, data: Reader, layouts: dict[str, Layout], max_side: int
) -> tuple[dict[str, Basis], np.ndarray, int, list[int]]:
    """The first pass. Returns each leaf's basis, the positions of the joint coordinates, the number
    of examples that count, and the indices of the examples whose gradients are not finite."""
    mean, count, left_out = RunningMean(), 0, []
    for batch in data.read("Fitting, 1 of 2"):
        covariances, _, batch = model.map(_covariances, (layouts, max_side), batch)
        mean.add(covariances, float(np.nansum(batch.weights)))
        count += int(np.sum(batch.weights > 0))
        left_out += (batch.start + np.flatnonzero(np.isnan(batch.weights))).tolist()
        del covariances
    if not count:
        raise ValueError("No example has a finite gradient. optax_sam.diagnose may show why.")
    warn_not_finite("examples", left_out, "They are left out of the fit.")

    bases, expected = {}, {}
    for name, (left, right) in jax.device_get(_decompose(mean.value)).items():
        layout = layouts[name]
        bases[name] = Basis(layout, left and left.eigenvectors, right and right.eigenvectors)
        expected[name] = np.zeros(layout.shape, model.dtype)
        if right and (left or layout.shape[1] == 1):
            expected[name] += np.abs(right.eigenvalues)[:, None]
        if right and left:
            rows = np.abs(left.eigenvalues)[:, :, None]
            expected[name] *= rows / (rows.sum(1, keepdims=True) + np.finfo(rows.dtype).tiny)
    if any(x.any() for x in expected.values()):
        expected = {name: expected[name] / unit for name, unit in _units(expected).items()}
    return bases, largest(expected, JOINT), count, left_out


def _whitening(
    variances: Arrays, added: Arrays, joint: np.ndarray, covariance: np.ndarray, count: int
) -> tuple[Arrays, np.ndarray]:
    """The gains and the mixing matrix of a `Preconditioner`."""
    gains = {name: (x + added[name]) ** -0.5 for name, x in variances.items()}
    joint_gains = []
    for name, start in offsets(gains).items():
        own = joint[(start <= joint) & (joint < start + gains[name].size)] - start
        joint_gains.append(gains[name].flat[own])
        gains[name].flat[own] = 0
    scales = np.concatenate(joint_gains)
    correlations = scales[:, None] * covariance * scales
    # With many coordinates and few examples, the correlations are mostly noise, so they are shrunk.
    ratio = np.trace(correlations) / count
    correlations /= 1 + ratio + 20 * ratio**2
    np.fill_diagonal(correlations, 1)
    mixing = np.linalg.inv(np.linalg.cholesky(correlations)) * scales
    return gains, mixing.astype(scales.dtype)


def _witnesses(sample: Sample) -> tuple[PyTree, np.ndarray, np.ndarray]:
    """Returns `(examples, weights, losses)` of a few examples, with losses from low to high."""
    nudged = sample.model.moved(sample.model.arrays, _NUDGE)
    by_batch = [(batch, nudged.losses(batch)[: batch.size]) for batch in sample.batches]
    batch, losses = max(by_batch, key=lambda pair: np.nan_to_num(pair[1], nan=-np.inf).max())
    ranks = np.linspace(0, batch.size - 1, min(_WITNESSES, batch.size)).astype(int)
    rows = np.argsort(losses)[ranks]
    return _data.take(batch.data, rows), batch.weights[rows], losses[rows]


def _fit_covariance(
    model: Model, data: Reader, damping: float, max_side: int
) -> tuple[Preconditioner, RunningMean, dict[str, str], int, list[int]]:
    """Returns the inverse covariance, the mean of `_moments`, the reasons for `Fisher.coarse`, the
    number of examples that count, and the indices of the examples that are left out."""
    layouts, coarse, tables = _layout.find(model.on(data.first().data), model.arrays, max_side)
    bases, joint, count, left_out = _fit_bases(model, data, layouts, max_side)
    # With many examples for each parameter, the plain covariance is good enough.
    scarcity = min(max(sum(x.size for x in model.arrays.values()) / count, 0.01), 1.0)

    bases, mean = jax.device_put(bases), RunningMean()
    covariance = np.zeros((len(joint), len(joint)))
    for batch in data.read("Fitting, 2 of 2"):
        moments, rows, batch = model.map(_moments, (bases, joint, scarcity), batch)
        mean.add(moments, float(np.nansum(batch.weights)))
        rows = rows * np.sqrt(np.nan_to_num(batch.weights, nan=0), dtype=float)[:, None]
        covariance += rows.T @ rows
        del moments
    variances, _ = mean.value = jax.device_get(mean.value)
    units = _units(variances)
    # An embedding row's variance is small because the row is rare, so tables are damped less.
    added = {n: x * damping * scarcity / (10 if n in tables else 1) for n, x in units.items()}
    gains, mixing = _whitening(variances, added, joint, covariance / mean.weight, count)
    by = jax.device_put(Preconditioner(bases, gains, joint, mixing))
    return by, mean, coarse, count, left_out


def fit(
    model: Model, data: Reader, damping: float | None = None, max_side: int = MAX_SIDE
) -> tuple[Fisher, Sample]:
    """Returns the fitted `Fisher`, and the sample on which the loss's curvature was measured."""
    by, mean, coarse, count, left_out = _fit_covariance(model, data, damping or DAMPING, max_side)
    (variances, typical), sample = mean.value, Sample.draw(model, data, left_out)

    # The covariance has the shape of the curvature but not its size, which depends on the units
    # of the loss. So it is scaled to take a true Newton step for a typical gradient.
    direction = jax.device_get(precondition(by, typical))
    slope = sum(float(np.vdot(typical[name], x)) for name, x in direction.items())
    step = sample.mean_abs_loss * (2 * RISE / slope) ** 0.5 if slope > 0 else 0.0
    curvature = sample.curvature(direction, RISE, step) if step else None
    if curvature is None:
        message = "The loss does not curve upwards at params, so the scores' scale is arbitrary."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    scale, solved_on = slope / curvature if curvature else 1.0, None

    least = _FLOOR**2 * max(x.mean() for x in variances.values())
    ignored = left_out, [name for name, x in variances.items() if x.mean() < least]
    hessian, size = Hessian(model, data, *ignored), sum(x.size for x in typical.values())
    used = "the Hessian, since params is at a convex minimum"
    try:
        if damping is not None:
            raise NotConvexMinimum(f"damping={damping} was given")
        _curvature.require_convex(hessian, sample, by, direction, curvature)
        if size <= 3 * max_side:
            by, scale, coarse = _curvature.inverse(hessian, sample, by, typical), 1.0, {}
        elif not _curvature.try_solving(hessian, sample, by, typical, steps=100):
            raise NotConvexMinimum("the Hessian is too large to form, and a solve did not converge")
        else:
            used += f". To form it instead of solving iteratively, pass max_side={-(-size // 3)}"
            solved_on = data.checksum, mean.weight, ignored
    except NotConvexMinimum as reason:
        used = f"{_COVARIANCE}, since {reason}"

    coarse |= {n: "no example has a gradient for it" for n, x in variances.items() if not x.any()}
    coarse |= dict.fromkeys(model.not_floating, "it is not floating, so it has no gradient")
    known = tuple(model.dtypes), coarse, count, damping, max_side, model.digest
    fitted = by, _units(variances), scale / mean.weight, used, _witnesses(sample), solved_on
    return Fisher(*known, *fitted), sample


def warn_if_approximate(fitted: Fisher) -> None:
    """Warns that scores use the covariance, if the Hessian applies but was too large to form."""
    if fitted._solved_on:
        size = sum(x.size for x in fitted._preconditioner.gains.values())
        warnings.warn(
            f"params is at a convex minimum, but its Hessian of side {size} was not formed, so "
            "these scores use the gradients' covariance, which is less accurate. Fit fisher with "
            f"max_side={-(-size // 3)}, or call influence on the batches that it was fitted on.",
            RuntimeWarning,
            stacklevel=3,
        )


def bind(
    loss_fn: Callable[..., Any], params: PyTree, fitted: Fisher | None, options: dict[str, Any]
) -> Model:
    """Builds the `Model`. If `fitted` is given, checks that it has the same params and leaves."""
    if fitted is None:
        return Model(loss_fn, params, options)
    if not isinstance(fitted, Fisher):
        raise TypeError(
            f"fisher must be a Fisher, got {checks.describe(fitted)}. Pass "
            "attribution.fisher(loss_fn, params, batches)."
        )
    model = Model(loss_fn, params, options, fitted.leaves)
    model.require("fisher", fitted._digest, fitted.leaves, "Fit it again.")
    return model


def require_own_loss(fitted: Fisher | None, model: Model, entries: int | None = None) -> None:
    """Raises if `fitted` has another loss than `model`, by comparing losses on the kept examples.

    `token_influence` passes `entries`: its model's loss is the mean of that many losses for each
    example. It is refused only if the fitted loss is a multiple of it outside `[1, entries]`.
    """
    if fitted is None or fitted._witnesses is None:
        return
    data, weights, expected = fitted._witnesses
    found, is_compared = np.full(len(expected), np.nan), np.isfinite(expected)
    if _data.is_batch_for(model.trace, data):
        batch = WeightedBatch(data, np.ones(len(weights)), len(weights))
        found = model.moved(model.arrays, _NUDGE).losses(batch)
        with contextlib.suppress(LookupError):  # The kept examples may lack the weights' key.
            ((_, given),) = DataSet([data], model.settings.example_weights)
            now = weights if entries else model.weighed(batch._replace(weights=given)).weights
            found, is_compared = found * now / weights, is_compared & (now > 0)
    found, expected = found[is_compared], expected[is_compared]

    def agrees(factor: float) -> bool:  # Half precision rounds differently in another batch.
        return bool(np.linalg.norm(factor * found - expected) <= 0.02 * np.linalg.norm(expected))

    best = found @ expected / (found @ found or 1)
    if not (agrees(np.clip(best, 1, entries or 1)) or (entries and not agrees(best))):
        raise ValueError(
            "fisher was fitted on another loss, or with other example_weights: on the examples "
            f"that it kept, the mean loss was {expected.mean():.3g} and is now {found.mean():.3g}. "
            "Fit it again. To explain another quantity, pass that as measure_fn."
        )


def fisher(
    loss_fn: Callable[..., Any],
    params: PyTree,
    batches: Iterable[PyTree],
    *,
    damping: float | None = None,
    max_side: int = MAX_SIDE,
    **options: Any,
) -> Fisher:
    r"""Fits the curvature \(H\) of the training loss, for the other functions' `fisher=`.

    If tests of the curvature show that `params` is at a convex minimum, as for a linear model or a
    last layer, \(H\) is the loss's Hessian. Otherwise it is the gradients' covariance, which
    predicts a network's retraining better. Print the result to see which, and why.

    For the covariance, each leaf's gradient is seen as a stack of matrices \(G\), and rotated into
    the eigenvectors of \(\sum G G^\top\) and \(\sum G^\top G\). A second pass measures the variance
    of each rotated coordinate, and the correlations among the 1,024 most prominent. Examples with
    large gradients are weighed down. One factor then matches this to the loss's own curvature.

    Args:
        loss_fn: The ordinary batch loss, `loss_fn(params, batch)`, without dropout.
        params: The trained parameters, or an NNX or Keras model.
        batches: The training data, as a collection that gives the same batches on every pass.
        damping: The share of each matrix's mean variance that is added to the covariance, by
            default 0.1. Giving it rules out the Hessian. An embedding table gets a tenth as much.
            With more examples than parameters, the share falls in proportion, down to a hundredth.
        max_side: A matrix is not rotated along a side longer than this, such as a vocabulary. Each
            shorter side costs the square of its length in memory. The Hessian is formed for up to
            `3 * max_side` parameters; beyond that, scores are solved for by conjugate gradients.
        **options: The other functions take these too. `mask` and, for an NNX model, `wrt`
            choose the leaves that count; for a Keras model, `mask` is a list like its `weights`.
            `example_weights` gives each example's weight in the training loss, and 0 for padding;
            under a token mean, the default is its token count. With `batch_argnums=(1, 2)` each
            batch is a pair of arguments. `progress` shows a bar, by default if tqdm is installed.
            `has_aux`, `microbatch_size`, `reduction`, `keep_batch_dim` and `factored` are as in
            `per_example_map`.

    Examples:
        >>> import numpy as np
        >>> from optax_sam import attribution
        >>> def loss_fn(w, x):
        ...     return ((x - w) ** 2).mean()
        >>> attribution.fisher(loss_fn, np.zeros(1), [np.array([-3.0, 1.0, 2.0])])
        Fisher(leaves=1, examples=3)
          Uses the Hessian, since params is at a convex minimum.

    References:
        George et al., [Fast Approximate Natural Gradient Descent in a Kronecker-factored
        Eigenbasis](https://arxiv.org/abs/1806.03884), 2018.
    """
    if damping is not None:
        checks.number("damping", damping, f"damping={DAMPING}", open_low=True)
    checks.static_count("max_side", max_side, f"max_side={MAX_SIDE}")
    model = Model(loss_fn, params, options)
    return fit(model, model.data(batches), damping and float(damping), max_side)[0]
