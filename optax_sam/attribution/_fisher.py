"""Fits the curvature of the training loss, in two passes over the examples' gradients."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import checks
from optax_sam._base.trees import PyTree
from optax_sam.attribution import _data, _layout, _steps
from optax_sam.attribution._data import Batch, DataSet
from optax_sam.attribution._layout import Layout
from optax_sam.attribution._model import Arrays, Model, Options, warn_not_finite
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
# Without a floor, whitening would blow up a leaf whose gradient is only rounding, as a key's bias.
_FLOOR = 1e-6
_RISE = 0.01  # The share by which the loss rises where its curvature is measured.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fisher:
    """The fitted curvature, to pass as `fisher=`. It can be pickled, and prints its `coarse`.

    Attributes:
        leaves: The names of the leaves that count.
        coarse: For each leaf that is treated more coarsely than the others, the reason.
        examples: How many examples it was fitted on.
        damping: As given to `fisher`.
        max_side: As given to `fisher`.
    """

    leaves: tuple[str, ...]
    coarse: dict[str, str]
    examples: int
    damping: float
    max_side: int
    _digest: str
    _preconditioner: Preconditioner
    _units: Arrays  # The mean variance in each matrix.
    _scale: float  # Turns a preconditioned inner product into the effect of a unit of weight.

    def __repr__(self) -> str:
        lines = [f"{name}: {reason}" for name, reason in self.coarse.items()]
        title = f"Fisher(leaves={len(self.leaves)}, examples={self.examples})"
        return "\n  ".join([title + ", with these treated more coarsely:" * bool(lines), *lines])


class _Mean:
    def __init__(self) -> None:
        self.value: PyTree = None
        self.weight, self.count = 0.0, 0

    def add(self, value: PyTree, batch: Batch) -> None:
        if weight := float(np.nansum(batch.weights)):
            self.weight += weight
            self.count += int(np.sum(batch.weights > 0))
            is_first = self.value is None
            self.value = value if is_first else _towards(self.value, value, weight / self.weight)


@functools.partial(jax.jit, donate_argnums=0)
def _towards(old: PyTree, new: PyTree, share: float) -> PyTree:
    return jax.tree.map(lambda x, y: x + share * (y - x), old, new)


@jax.tree_util.register_static
class _MaxSide(int): ...


def _tempered(grads: Arrays, norm: jax.Array, power: Any = 1) -> Arrays:
    """A gradient's square grows with the square of its example's error, and the curvature by far
    less. Weighing it by one over its norm keeps a few large errors from deciding the fit."""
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
    bases, joint, power = operands
    # A sign as good as random, which depends on neither the order nor the batches.
    size, total = jnp.where(norm > 0, norm, 1), sum(g.sum() for g in grads.values())
    sign = jnp.cos(1 + 100 * jnp.log(size) + 10 * total / size)
    signed = {name: sign * g for name, g in grads.items()}
    z = coordinates(bases, _tempered(grads, norm, power))
    return ({name: x * x for name, x in z.items()}, signed), flat(z)[joint]


def _units(variances: Arrays) -> Arrays:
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
    model: Model, data: DataSet, layouts: dict[str, Layout], max_side: int
) -> tuple[dict[str, Basis], np.ndarray, int]:
    """Each side's eigenvectors, the coordinates whose eigenvalues promise most variance, and the
    number of examples that count."""
    mean, left_out = _Mean(), []
    for batch in data.read("Fitting, 1 of 2"):
        covariances, _, batch = model.map(_covariances, (layouts, _MaxSide(max_side)), batch)
        mean.add(covariances, batch)
        left_out += (batch.start + np.flatnonzero(np.isnan(batch.weights))).tolist()
        del covariances
    if not mean.count:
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
    return bases, largest(expected, JOINT), mean.count


def _whitening(
    variances: Arrays,
    added: Arrays,
    joint: np.ndarray,
    covariance: np.ndarray,
    count: int,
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
    # Among many coordinates and few examples they are mostly chance, so they are shrunk.
    ratio = np.trace(correlations) / count
    correlations /= 1 + ratio + 20 * ratio**2
    np.fill_diagonal(correlations, 1)
    mixing = np.linalg.inv(np.linalg.cholesky(correlations)) * scales
    return gains, mixing.astype(scales.dtype)


def _inverse_curvature(landscape: _steps.Landscape, gradient: Arrays, direction: Arrays) -> float:
    """The multiple of `direction` that a Newton step for `gradient` would take.

    The gradients' covariance has the shape of the curvature but not its size, which depends on
    the units of the loss, and on how many leaves can do the same job.
    """
    slope = sum(float(np.vdot(gradient[name], x)) for name, x in direction.items())
    step = landscape.height * (2 * _RISE / slope) ** 0.5 if slope > 0 else 0.0
    if curvature := step and landscape.curvature(direction, _RISE, step):
        return slope / curvature
    message = "The loss does not curve upwards around params, so the scores' scale is arbitrary."
    warnings.warn(message, RuntimeWarning, stacklevel=4)
    return 1.0


def fit(
    model: Model, data: DataSet, damping: float = DAMPING, max_side: int = MAX_SIDE
) -> tuple[Fisher, _steps.Landscape]:
    layouts, coarse, tables = _layout.find(model.on(data.first()), model.arrays, max_side)
    bases, joint, count = _fit_bases(model, data, layouts, max_side)
    # With many examples for each parameter, the plain covariance is good enough.
    scarcity = min(max(sum(x.size for x in model.arrays.values()) / count, 0.01), 1.0)

    bases, mean, sample = jax.device_put(bases), _Mean(), []
    covariance = np.zeros((len(joint), len(joint)))
    for batch in data.read("Fitting, 2 of 2"):
        moments, rows, batch = model.map(_moments, (bases, joint, scarcity), batch)
        mean.add(moments, batch)
        rows = rows * np.sqrt(np.nan_to_num(batch.weights, nan=0), dtype=float)[:, None]
        covariance += rows.T @ rows
        sample.append(_steps.sampled_rows(model, batch, data.size))
        del moments
    variances, signed_mean = jax.device_get(mean.value)
    units = _units(variances)
    # In a table, a row's variance is small because the row is rare, so it is damped less.
    added = {n: x * damping * scarcity / (10 if n in tables else 1) for n, x in units.items()}
    gains, mixing = _whitening(variances, added, joint, covariance / mean.weight, mean.count)
    preconditioner = jax.device_put(Preconditioner(bases, gains, joint, mixing))

    landscape = _steps.Landscape.of(model, _data.joined(x for x in sample if x.size))
    direction = jax.device_get(precondition(preconditioner, signed_mean))
    scale = _inverse_curvature(landscape, signed_mean, direction) / mean.weight

    coarse |= {
        name: "no example has a gradient for it" for name, x in variances.items() if not x.any()
    }
    coarse |= dict.fromkeys(model.not_floating, "it is not floating, so it has no gradient")
    known = tuple(model.dtypes), coarse, mean.count, damping, max_side
    return Fisher(*known, model.digest, preconditioner, units, scale), landscape


def bind(
    loss_fn: Callable[..., Any], params: PyTree, fitted: Fisher | None, options: Options
) -> Model:
    """The model, with the leaves of `fitted` if that is given."""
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


def fisher(
    loss_fn: Callable[..., Any],
    params: PyTree,
    batches: Iterable[PyTree],
    *,
    damping: float = DAMPING,
    max_side: int = MAX_SIDE,
    **options: Any,
) -> Fisher:
    r"""Fits the curvature \(H\) of the training loss, for the other functions' `fisher=`.

    Each leaf's gradient is seen as a stack of matrices \(G\), and rotated into the eigenvectors of
    \(\sum G G^\top\) and \(\sum G^\top G\). A second pass measures the variance of each rotated
    coordinate, and the correlations among the 1,024 most prominent. Examples with large gradients
    are weighed down. One factor then matches this covariance to the loss's own curvature.

    Args:
        loss_fn: The ordinary batch loss, `loss_fn(params, batch)`, without dropout.
        params: The trained parameters, or an NNX model.
        batches: The training data, as a collection that gives the same batches on every pass.
        damping: What is added to each variance, as a share of the mean in its matrix. An embedding
            table gets a tenth of it, and it falls in proportion, down to a hundredth, where the
            examples outnumber the parameters.
        max_side: A longer side, such as a vocabulary, keeps its own axes. Each shorter one costs
            the square of its length in memory.
        **options: Those that every function here takes. `mask` and, for an NNX model, `wrt`
            choose the leaves that count. `example_weights` gives each example's weight in the
            training loss, and 0 for padding; under a token mean, its tokens are the default.
            With `batch_argnums=(1, 2)` each batch is a pair of
            arguments. `progress` shows a bar, by default if tqdm is installed. `has_aux`,
            `microbatch_size`, `keep_batch_dim` and `factored` are as in `per_example_map`.

    Examples:
        >>> import numpy as np
        >>> from optax_sam import attribution
        >>> def loss_fn(w, x):
        ...     return ((x - w) ** 2).mean()
        >>> attribution.fisher(loss_fn, np.zeros(1), [np.array([-3.0, 1.0, 2.0])])
        Fisher(leaves=1, examples=3)

    References:
        George et al., [Fast Approximate Natural Gradient Descent in a Kronecker-factored
        Eigenbasis](https://arxiv.org/abs/1806.03884), 2018.
    """
    checks.number("damping", damping, f"damping={DAMPING}", open_low=True)
    checks.static_count("max_side", max_side, f"max_side={MAX_SIDE}")
    model = Model(loss_fn, params, Options.of(options))
    return fit(model, model.data(batches), float(damping), max_side)[0]
