"""The loss's own curvature, and whether the parameters sit at a convex minimum of it.

There, the inverse Hessian gives the true effect of an example. Elsewhere, as in a network, it
predicts retraining worse than the gradients' covariance does.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import compiled
from optax_sam._loss.batch import has_rows
from optax_sam.attribution._data import Reader, WeightedBatch
from optax_sam.attribution._layout import Layout
from optax_sam.attribution._model import Arrays, Model
from optax_sam.attribution._preconditioner import Basis, Preconditioner, precondition, unflat

RISE = 0.01  # The share by which the loss rises where its curvature is measured.
_SMALL_WORK = 2**28  # Examples times parameters.
_ROWS, _DIRECTIONS = 1024, 32  # The most that are multiplied at once.
_CONVERGED = 1e-4  # The squared residual of a solve, as a share of the first.
_REMEASURED = 1024  # The largest Hessian that is measured twice, for more digits.
_LARGEST_FALL = 0.1  # The share of the loss that a Newton step may remove, at a minimum.


class NotConvexMinimum(Exception):
    """Its message completes "The covariance is used, since"."""


_CURVES_DOWN = "the loss curves downwards in some direction, as a network's does"
_NOT_FINITE = "the loss's second derivative is not finite"


class Sample(NamedTuple):
    """The loss around the parameters, on some of the examples.

    Differences of the loss need no second derivative, which fused kernels lack, and they see the
    curvature of a network of ReLUs.
    """

    model: Model
    batches: list[WeightedBatch]
    losses: np.ndarray

    @classmethod
    def of(cls, model: Model, batches: list[WeightedBatch]) -> "Sample":
        return cls(model, batches, np.concatenate([model.losses(batch) for batch in batches]))

    @classmethod
    def draw(cls, model: Model, data: Reader, left_out: Sequence[int]) -> "Sample":
        cheap, needed = min(_SMALL_WORK // model.parameters, 1024), min(data.size // 8, 256)
        batches = list(data.sample(max(cheap, needed, 4), left_out))
        return cls.of(model, batches or list(data.sample(data.size, left_out)))

    def _mean(self, values: np.ndarray) -> float:
        weights = np.concatenate([batch.weights for batch in self.batches])
        counted = np.isfinite(self.losses) & (weights > 0)
        return float(values[counted] @ weights[counted] / weights[counted].sum())

    @property
    def height(self) -> float:
        return self._mean(np.abs(self.losses))

    def _rises(self, direction: Arrays, step: float) -> np.ndarray:
        """Each example's rise in loss, averaged over a step forwards and one backwards."""
        ahead, behind = (
            self.of(self.model.moved(direction, signed), self.batches).losses
            for signed in (step, -step)
        )
        with np.errstate(invalid="ignore"):
            return (ahead + behind) / 2 - self.losses

    def curvature(self, direction: Arrays, share: float, step: float) -> float | None:
        """The second derivative along `direction`, over a distance at which it raises the loss by
        about `share` of itself. The search starts at `step`. None if the loss never rises so."""
        wanted, short, long = share * self.height, 0.0, math.inf
        for _ in range(16 if wanted else 0):
            rise = self._mean(self._rises(direction, step))
            if wanted / 3 < rise < 3 * wanted:
                return 2 * rise / step**2
            short, long = (step, long) if rise < wanted else (short, step)
            if 0 < rise < math.inf:
                step *= min(math.sqrt(wanted / rise), 30)
            else:
                step *= 4 if rise <= 0 else 0.1
            if not short < step < long:
                step = math.sqrt(short * long)
        return None

    def is_smooth(self, direction: Arrays, curvature: float) -> bool:
        """Whether the examples' losses are parabolas along `direction`, at some scale between
        those of rounding and of higher orders. The Hessian does not see what kinks add."""
        steps = math.sqrt(2 * RISE * self.height / curvature) * 3.0 ** np.arange(2, -4, -1)
        curvatures = (self._rises(direction, step) / step**2 for step in steps)
        return any(
            self._mean(np.abs(far - near)) < 0.1 * self._mean(np.abs(near))
            for far, near in itertools.pairwise(curvatures)
        )


def as_rows(stack: Arrays) -> np.ndarray:
    """A matrix with the `flat` vector of each tree in a stack."""
    return np.hstack(
        [np.asarray(stack[name]).reshape(len(stack[name]), -1) for name in sorted(stack)]
    )


def _as_row(arrays: Arrays) -> np.ndarray:
    return as_rows({name: np.asarray(x)[None] for name, x in arrays.items()})


def _products(model: Model, params: Any, batch: Any, directions: Arrays) -> tuple[Arrays, Arrays]:
    """The gradient of a batch's weighted sum of losses, and its Hessian times each direction."""
    (arrays, fixed), (data, weights) = params, batch

    def loss_fn(arrays: Arrays) -> jax.Array:
        return jnp.sum(weights * model.on_each(arrays, fixed, data))

    def multiply(direction: Arrays) -> Arrays:
        # The zeros give the direction the gradient's sharding.
        return backward(jax.tree.map(lambda x, g: x + jnp.zeros_like(g), direction, gradient))[0]

    # Reverse mode twice, since forward mode cannot pass through a custom_vjp. Accelerators would
    # round products to three digits.
    with jax.default_matmul_precision("highest"):
        gradient, backward = jax.vjp(jax.grad(loss_fn), arrays)
        return gradient, jax.lax.map(multiply, directions, batch_size=_DIRECTIONS)


def _rows_from(start: int, count: int, x: Any) -> Any:
    return x[start : start + count] if has_rows(x) else x


_add = jax.jit(functools.partial(jax.tree.map, jnp.add), donate_argnums=0)


class Hessian:
    """Products with the Hessian of the mean loss. Vectors are the rows of NumPy matrices.

    `left_out` numbers the examples that do not count. `cancelled` names the leaves that cancel out
    of the loss, as a shift of all logits does, so that their curvature is rounding of either sign.
    """

    def __init__(
        self, model: Model, data: Reader, left_out: Sequence[int], cancelled: Sequence[str]
    ) -> None:
        self.model = model.widened()
        self.is_real = _as_row(
            {n: np.full(x.shape, n not in cancelled) for n, x in model.arrays.items()}
        )
        self._read = functools.partial(data.sample, data.size, left_out)
        self._products = compiled.jit(functools.partial(_products, self.model))

    def gradient_and_products(
        self, rows: np.ndarray, batches: Iterable[WeightedBatch] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """On `batches`, or in one pass over the data."""
        model, total, weight = self.model, None, 0.0
        params = model.arrays, model.fixed
        directions = jax.device_put(unflat(rows.astype(model.dtype, copy=False), model.arrays))
        for batch in batches or self._read():
            width = model.settings.microbatch_size or _ROWS
            whole = batch.data, batch.weights.astype(model.dtype)
            for start in range(0, batch.size, width):
                part = jax.tree.map(functools.partial(_rows_from, start, width), whole)
                found = self._products(params, part, directions)
                total = jax.block_until_ready(found if total is None else _add(total, found))
            weight += float(batch.weights.sum())
        gradient, products = jax.device_get(total)
        return _as_row(gradient) / weight, as_rows(products) / weight

    def solutions(
        self, rows: np.ndarray, by: Preconditioner, batches: Iterable[WeightedBatch] | None = None
    ) -> Iterator[tuple[np.ndarray, bool]]:
        """Conjugate gradients: ever better solutions of `H x = row`, and whether all are good."""

        def preconditioned(rows: np.ndarray) -> np.ndarray:
            grads = (unflat(row * self.is_real[0], self.model.arrays) for row in rows)
            return np.vstack([_as_row(precondition(by, g)) for g in grads]) * self.is_real

        dot: Callable[..., np.ndarray] = functools.partial(np.vecdot, keepdims=True)
        solution, residual, direction = np.zeros_like(rows), rows.copy(), preconditioned(rows)
        error = dot(residual, direction)
        goal = _CONVERGED * error
        while (is_open := error > goal).any():
            product = self.gradient_and_products(direction, batches)[1]
            curvature = np.where(is_open, dot(direction, product), np.inf)
            if not np.isfinite(product).all():
                raise NotConvexMinimum(_NOT_FINITE)
            if not (curvature > 0).all():
                raise NotConvexMinimum(_CURVES_DOWN)
            solution += error / curvature * direction
            residual -= error / curvature * product
            del product  # Each of these is as large as the model.
            steepest, earlier = preconditioned(residual), np.where(is_open, error, np.inf)
            error = dot(residual, steepest)
            direction = steepest + error / earlier * direction
            del steepest
            yield solution, False
        yield solution, True

    def solve(self, rows: np.ndarray, by: Preconditioner) -> tuple[np.ndarray, bool]:
        """The last of at most 100 `solutions`."""
        result = 0 * rows, False
        with contextlib.suppress(NotConvexMinimum):
            for result in itertools.islice(self.solutions(rows, by), 100):  # noqa: B007
                pass
        return result


def require_convex(
    hessian: Hessian, sample: Sample, by: Preconditioner, direction: Arrays, curvature: float | None
) -> None:
    """The cheap tests, on few examples, which spare a network the passes over the data."""
    if curvature is None:
        raise NotConvexMinimum("the loss does not curve upwards")
    rows = sum(batch.size for batch in sample.batches)
    stride = math.ceil(rows * hessian.model.parameters / _SMALL_WORK)
    few = Sample.of(hessian.model, sample.batches[::stride])
    if not few.is_smooth(direction, curvature):
        raise NotConvexMinimum("the loss has kinks, as a network of ReLUs does")
    try:  # A product is a right side that has a solution, even where the Hessian is singular.
        reachable = hessian.gradient_and_products(_as_row(direction), few.batches)[1]
    except Exception as error:  # A kernel without a second derivative may raise anything.
        said = str(error).partition("\n")[0][:100] or type(error).__name__
        raise NotConvexMinimum(f"JAX cannot take the loss's second derivative ({said})") from error
    # Conjugate gradients raise an error when they meet a negative curvature.
    for _ in itertools.islice(hessian.solutions(reachable, by, few.batches), 24):
        pass


def _require_minimum(fall: float, height: float) -> None:
    """`fall` is what a Newton step would take off the loss."""
    if not fall <= _LARGEST_FALL * height:
        raise NotConvexMinimum(
            "params is not at a minimum of the loss. If you trained with weight decay, add its "
            "penalty to loss_fn"
        )


def try_solving(
    hessian: Hessian, sample: Sample, by: Preconditioner, typical: Arrays, steps: int
) -> bool:
    """Tests the minimum on all the data, by solving for a `typical` gradient and for the mean one.
    Returns whether both solves converged."""
    rows = np.vstack([_as_row(typical)] * 2)
    # The mean may be mere rounding, which has no solution, so it gets a little of the other.
    rows[1] = hessian.gradient_and_products(rows)[0] + rows[0] / 100
    for solution, is_good in itertools.islice(hessian.solutions(rows, by), steps):
        _require_minimum(rows[1] @ solution[1] / 2, sample.height)
        if is_good:
            return True
    return False


@jax.jit
def _whitening(hessian: jax.Array) -> jax.Array:
    """A matrix `W` for which `W H W^T` is the identity, or NaN if `H` has negative eigenvalues.

    Each parameter is scaled to a curvature of 1, so that its units do not matter. Only as much is
    added as rounding may have taken, which the asymmetry shows.
    """
    diagonal = jnp.abs(jnp.diag(hessian))
    scales = jnp.where(diagonal > 0, jax.lax.rsqrt(diagonal), 0)
    scaled = scales[:, None] * hessian * scales[None]
    rounding = jnp.linalg.norm(scaled - scaled.T, axis=1)
    rounding += 2 * jnp.finfo(scaled.dtype).eps * jnp.linalg.norm(scaled, axis=1)
    root = jnp.linalg.cholesky(jnp.fill_diagonal(scaled, 1 + 4 * rounding, inplace=False))
    return jax.scipy.linalg.solve_triangular(root, jnp.diag(scales), lower=True)


def inverse(
    hessian: Hessian, sample: Sample, by: Preconditioner, typical: Arrays
) -> Preconditioner:
    """The inverse of the whole Hessian, as a preconditioner whose coordinates are all joint."""
    arrays = hessian.model.arrays
    size = sum(x.size for x in arrays.values())
    if size > _REMEASURED and size**2 > 10 * hessian.model.parameters:
        # Far from a minimum, a few passes over the data show that forming it would be in vain.
        try_solving(hessian, sample, by, typical, steps=8)
    (gradient,), matrix = hessian.gradient_and_products(np.eye(size, dtype=hessian.model.dtype))
    if not np.isfinite(matrix).all():
        raise NotConvexMinimum(_NOT_FINITE)
    whitening = np.asarray(_whitening(matrix))
    if not np.isfinite(whitening).all():
        # Only now, since a leaf in very small units looks as if it cancelled.
        whitening = np.asarray(_whitening(matrix * hessian.is_real * hessian.is_real.T))
    if not np.isfinite(whitening).all():
        raise NotConvexMinimum(_CURVES_DOWN)
    if size <= _REMEASURED:
        # Along whitened directions, products resolve twice the digits: enough for a column of
        # years beside a bias. Directions in which the loss is flat are dropped.
        values, vectors = np.linalg.eigh(hessian.gradient_and_products(whitening)[1] @ whitening.T)
        sizes = np.where(np.abs(values) > 1e-5, np.abs(values), np.inf)
        whitening = (vectors / np.sqrt(sizes)).T @ whitening
    _require_minimum(np.sum((whitening @ gradient) ** 2) / 2, sample.height)
    layouts = {n: Layout(x.shape, tuple(range(x.ndim)), (1, 1, x.size)) for n, x in arrays.items()}
    bases = {name: Basis(layout, None, None) for name, layout in layouts.items()}
    gains = {name: np.zeros(layout.shape, matrix.dtype) for name, layout in layouts.items()}
    return Preconditioner(bases, gains, np.arange(size), whitening)
