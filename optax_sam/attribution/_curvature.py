"""The loss's own curvature, and whether the parameters sit at a convex minimum of it.

At such a minimum, the inverse Hessian gives the true effect of an example. Elsewhere, as in a
network, the Hessian predicts retraining worse than the gradients' covariance does.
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
_SMALL_WORK = 2**28  # A pass is cheap if its examples times the parameters are at most this.
_ROWS, _DIRECTIONS = 1024, 32  # The examples and the directions in one Hessian product.
_CONVERGED = 1e-4  # A solve ends when its squared residual has fallen by this factor.
_REMEASURED = 1024  # The largest Hessian that is measured twice, for more digits.
_LARGEST_FALL = 0.1  # The share of the loss that a Newton step may remove, at a minimum.


class NotConvexMinimum(Exception):
    """Says why the Hessian is not used. `Fisher.curvature` quotes the message after "since"."""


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
    def mean_abs_loss(self) -> float:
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
        """The second derivative along `direction`, over a distance that raises the loss by about
        `share` of its size. The search starts at `step`, and returns None if it fails."""
        wanted, short, long = share * self.mean_abs_loss, 0.0, math.inf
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
        """Whether the examples' losses are parabolas along `direction`, at some step length. If
        not, the loss has kinks, which add curvature that the Hessian misses."""
        steps = math.sqrt(2 * RISE * self.mean_abs_loss / curvature) * 3.0 ** np.arange(2, -4, -1)
        curvatures = (self._rises(direction, step) / step**2 for step in steps)
        return any(
            self._mean(np.abs(far - near)) < 0.1 * self._mean(np.abs(near))
            for far, near in itertools.pairwise(curvatures)
        )


def as_rows(stack: Arrays) -> np.ndarray:
    """A matrix whose row `i` is entry `i` of every array in `stack`, joined as by `flat`."""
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

    `left_out` holds the indices of examples to skip. `cancelled` names the leaves that cancel out
    of the loss, as a shift of all logits does, so that their curvature is only rounding error.
    """

    def __init__(
        self, model: Model, data: Reader, left_out: Sequence[int], cancelled: Sequence[str]
    ) -> None:
        self.model = model.widened()
        self.is_counted = _as_row(
            {n: np.full(x.shape, n not in cancelled) for n, x in model.arrays.items()}
        )
        self._read = functools.partial(data.sample, data.size, left_out)
        self._products = compiled.jit(functools.partial(_products, self.model))

    def gradient_and_products(
        self, rows: np.ndarray, batches: Iterable[WeightedBatch] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The mean loss's gradient and its Hessian times each row, on `batches` or all the data."""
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
        """Solves `H x = row` by conjugate gradients. Yields `(solutions, have_all_converged)`."""

        def preconditioned(rows: np.ndarray) -> np.ndarray:
            grads = (unflat(row * self.is_counted[0], self.model.arrays) for row in rows)
            return np.vstack([_as_row(precondition(by, g)) for g in grads]) * self.is_counted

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
            del product  # Frees memory: each row is as large as the model.
            steepest, earlier = preconditioned(residual), np.where(is_open, error, np.inf)
            error = dot(residual, steepest)
            direction = steepest + error / earlier * direction
            del steepest
            yield solution, False
        yield solution, True

    def solve(self, rows: np.ndarray, by: Preconditioner) -> tuple[np.ndarray, bool]:
        """The last result of `solutions`, after 100 steps at most or where convexity fails."""
        result = 0 * rows, False
        with contextlib.suppress(NotConvexMinimum):
            for result in itertools.islice(self.solutions(rows, by), 100):  # noqa: B007
                pass
        return result


def require_convex(
    hessian: Hessian, sample: Sample, by: Preconditioner, direction: Arrays, curvature: float | None
) -> None:
    """Raises `NotConvexMinimum` from cheap tests on a few examples, before any full pass."""
    if curvature is None:
        raise NotConvexMinimum("the loss does not curve upwards")
    rows = sum(batch.size for batch in sample.batches)
    stride = math.ceil(rows * hessian.model.parameters / _SMALL_WORK)
    few = Sample.of(hessian.model, sample.batches[::stride])
    if not few.is_smooth(direction, curvature):
        raise NotConvexMinimum("the loss has kinks, as a network of ReLUs does")
    try:  # `H x = H direction` has a solution even if the Hessian is singular.
        reachable = hessian.gradient_and_products(_as_row(direction), few.batches)[1]
    except Exception as error:  # A kernel without a second derivative may raise anything.
        said = str(error).partition("\n")[0][:100] or type(error).__name__
        raise NotConvexMinimum(f"JAX cannot take the loss's second derivative ({said})") from error
    # Conjugate gradients raise an error when they meet a negative curvature.
    for _ in itertools.islice(hessian.solutions(reachable, by, few.batches), 24):
        pass


def _require_minimum(fall: float, mean_abs_loss: float) -> None:
    """Raises if `fall`, which a Newton step would take off the loss, is too large a share of it."""
    if not fall <= _LARGEST_FALL * mean_abs_loss:
        raise NotConvexMinimum(
            "params is not at a minimum of the loss. If you trained with weight decay, add its "
            "penalty to loss_fn"
        )


def try_solving(
    hessian: Hessian, sample: Sample, by: Preconditioner, typical: Arrays, steps: int
) -> bool:
    """Solves on all the data for a `typical` gradient and for the mean gradient, and returns
    whether both converged. Raises `NotConvexMinimum` away from a convex minimum."""
    rows = np.vstack([_as_row(typical)] * 2)
    # A mean gradient of pure rounding error may have no solution, so 1% of `typical` is added.
    rows[1] = hessian.gradient_and_products(rows)[0] + rows[0] / 100
    for solution, is_good in itertools.islice(hessian.solutions(rows, by), steps):
        _require_minimum(rows[1] @ solution[1] / 2, sample.mean_abs_loss)
        if is_good:
            return True
    return False


@jax.jit
def _whitening(hessian: jax.Array) -> jax.Array:
    """A matrix `W` for which `W H W^T` is the identity, or NaN if `H` has negative eigenvalues.

    Each parameter is scaled to a curvature of 1, so that its units do not matter. The diagonal is
    then raised by a few times the rounding error, which is estimated from the asymmetry of `H`.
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
        # Far from a minimum, a few passes over the data raise before the Hessian is formed.
        try_solving(hessian, sample, by, typical, steps=8)
    (gradient,), matrix = hessian.gradient_and_products(np.eye(size, dtype=hessian.model.dtype))
    if not np.isfinite(matrix).all():
        raise NotConvexMinimum(_NOT_FINITE)
    whitening = np.asarray(_whitening(matrix))
    if not np.isfinite(whitening).all():
        # Cancelled leaves are dropped only as a last resort: a leaf in tiny units looks the same.
        whitening = np.asarray(_whitening(matrix * hessian.is_counted * hessian.is_counted.T))
    if not np.isfinite(whitening).all():
        raise NotConvexMinimum(_CURVES_DOWN)
    if size <= _REMEASURED:
        # Measuring again along whitened directions doubles the digits, which nearly collinear
        # features need, such as years beside a bias. Directions without curvature are dropped.
        values, vectors = np.linalg.eigh(hessian.gradient_and_products(whitening)[1] @ whitening.T)
        sizes = np.where(np.abs(values) > 1e-5, np.abs(values), np.inf)
        whitening = (vectors / np.sqrt(sizes)).T @ whitening
    _require_minimum(np.sum((whitening @ gradient) ** 2) / 2, sample.mean_abs_loss)
    layouts = {n: Layout(x.shape, tuple(range(x.ndim)), (1, 1, x.size)) for n, x in arrays.items()}
    bases = {name: Basis(layout, None, None) for name, layout in layouts.items()}
    gains = {name: np.zeros(layout.shape, matrix.dtype) for name, layout in layouts.items()}
    return Preconditioner(bases, gains, np.arange(size), whitening)
