"""The largest rise of the loss in a ball, by projected ascent.

The search runs in the unit ball, and the radius and the adaptive scale belong to the function
that it climbs. No step therefore depends on how the parameters are scaled.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp

from optax_sam._base import checks, trees
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._loss.batch import ABSENT
from optax_sam._loss.settings import takes_settings
from optax_sam.sharpness._coordinates import Coordinates
from optax_sam.sharpness._landscape import DataOptions, Landscape, VectorFunction, check_key, repeat

_QUIET_STEPS = 10  # An ascent has converged if this many last steps gained next to nothing.
_LONGEST_STEP = 1e4  # In radii: far enough that the projection alone decides where a step ends.


class WorstCase(NamedTuple):
    """The result of `worst_case`. `float(result)` is its value.

    Attributes:
        value: The largest rise found, which is a lower bound on the true one.
        perturbation: What to add to the parameters to get that rise, with `None` for leaves that
            are not floating.
        converged: Whether the best ascent had stopped gaining, at a rise that the precision of
            the loss can resolve. It does not rule out a higher peak elsewhere in the ball.
    """

    value: jax.Array
    perturbation: PyTree
    converged: jax.Array

    def __float__(self) -> float:
        return float(self.value)


class _Ascent(NamedTuple):
    point: jax.Array
    loss: jax.Array
    earlier_loss: jax.Array  # Before the last _QUIET_STEPS steps.


class _Search(NamedTuple):
    best: _Ascent
    gradient: jax.Array
    step_size: jax.Array
    trial: jax.Array


class _Ball(NamedTuple):
    """The unit ball of the 2-norm or the infinity-norm."""

    euclidean: bool
    coordinates: Coordinates

    def size(self, vector: jax.Array) -> jax.Array:
        return trees.norm(vector) if self.euclidean else self.coordinates.modulus(vector)

    def project(self, vector: jax.Array) -> jax.Array:
        return vector / jnp.maximum(1, self.size(vector))

    def heading(self, gradient: jax.Array) -> jax.Array:
        """The gradient, scaled to about the ball's radius."""
        return trees.divide(gradient, jnp.mean(self.size(gradient)))

    def start(self, gradient: jax.Array, key: jax.Array, index: jax.Array) -> jax.Array:
        """Ascent 0 starts at SAM's perturbation, unless that is zero; others start at random."""
        noise = jax.random.normal(jax.random.fold_in(key, index), gradient.shape, gradient.dtype)
        # Many corners of a cube are local maxima, and a start near the centre finds higher ones.
        random = self.project(self.heading(noise) * (1 if self.euclidean else 0.1))
        steepest = trees.divide(gradient, self.size(gradient))
        return jnp.where((index == 0) & jnp.any(gradient != 0), steepest, random)


@takes_settings
def worst_case(
    loss_fn: Callable[..., Any],
    params: PyTree,
    batch: PyTree = ABSENT,
    *,
    key: jax.Array,
    rho: Scalar,
    p: float = 2,
    adaptive: bool = False,
    steps: int = 50,
    starts: int = 3,
    tolerance: Scalar = 1e-3,
    **options: Unpack[DataOptions],
) -> WorstCase:
    r"""The largest rise of the loss within a ball around the parameters.

    \[ \max_{\|u\|_p \le \rho} L(w + c \odot u) - L(w) \]

    Here \(c = 1\), or \(c = |w|\) if `adaptive`. Projected gradient ascent, which sets its own
    step size, starts once from SAM's perturbation and otherwise from random points, so it also
    works where the gradient is zero. If it meets a loss that is not finite, so is the result.

    The other arguments are those of `top_eigenvalues`.

    Args:
        rho: The radius of the ball.
        p: Its norm: 2 or `math.inf`.
        adaptive: Whether each parameter may move in proportion to its size, so that rescaling the
            layers of a ReLU network changes nothing.
        steps: The gradients taken from each start. Convergence takes more than ten to show.
        starts: How many ascents to take the best of.
        tolerance: The fraction of the rise that the last ten steps may gain, and that rounding
            may amount to, in a result called converged.

    Returns:
        The rise and where it occurs. Check `.converged`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from optax_sam import sharpness
        >>> def loss_fn(w):
        ...     return 4 * w[0] ** 2 + w[1] ** 2
        >>> worst = sharpness.worst_case(loss_fn, jnp.zeros(2), key=jax.random.key(0), rho=0.5)
        >>> print(f"{worst.value:.3f}", worst.converged)
        1.000 True

    References:
        Andriushchenko, Croce, Müller, Hein and Flammarion, [A Modern Look at the Relationship
        between Sharpness and Generalization](https://arxiv.org/abs/2302.07011), 2023.
    """
    check_key(key)
    checks.number("rho", rho, "rho=0.05")
    checks.number("p", p, "p=2 or p=math.inf", low=1, open_high=False)
    if checks.is_traced(p) or p not in (2, math.inf):
        raise ValueError(f"p must be a plain 2 or math.inf, got {checks.describe(p)}. Try p=2.")
    checks.flag("adaptive", adaptive)
    checks.static_count("steps", steps, "steps=50")
    checks.static_count("starts", starts, "starts=3")
    checks.number("tolerance", tolerance, "tolerance=1e-3", high=1, open_low=True)
    landscape = Landscape(loss_fn, params, batch, **options)
    coordinates, origin = landscape.coordinates, landscape.origin

    def offset(origin: jax.Array, point: jax.Array) -> jax.Array:
        return trees.scale(rho, coordinates.modulus(origin) * point if adaptive else point)

    def loss_and_gradient(loss: VectorFunction, origin: jax.Array, point: jax.Array) -> PyTree:
        return jax.value_and_grad(lambda point: loss(origin + offset(origin, point)))(point)

    ball, evaluate = _Ball(bool(p == 2), coordinates), landscape.averaged(loss_and_gradient)
    lowest, half = (jnp.array(x, origin.dtype) for x in (-jnp.inf, 0.5))

    def climb(index: jax.Array, best: _Ascent) -> _Ascent:
        def step(i: jax.Array, search: _Search) -> _Search:
            return _advance(ball, search, *evaluate(search.trial), i < steps - _QUIET_STEPS)

        start = ball.start(slope, key, index)
        found = repeat(
            steps, step, _Search(_Ascent(start, lowest, lowest), slope, half, start)
        ).best
        return trees.where((best.loss >= found.loss) | jnp.isnan(best.loss), best, found)

    centre = jnp.zeros(origin.shape, origin.dtype)
    with landscape.progress_bar("worst_case", 1 + starts * steps):
        base, slope = evaluate(centre)
        best = repeat(starts, climb, _Ascent(centre, lowest, lowest))
    rise = jnp.maximum(best.loss - base, 0)
    error = jnp.maximum(best.loss - best.earlier_loss, coordinates.epsilon * jnp.abs(base))
    converged = jnp.isfinite(rise) & ((error <= tolerance * rise) | (rho == 0))
    point = jnp.where(rise == 0, 0, best.point)
    return WorstCase(rise, coordinates.to_tree(offset(origin, point)), converged)


@functools.partial(jax.jit, static_argnums=0)
def _advance(
    ball: _Ball, search: _Search, loss: jax.Array, gradient: jax.Array, is_early: jax.Array
) -> _Search:
    """Accepts or rejects the trial point, given its loss and gradient, and chooses the next."""
    best, epsilon = search.best, ball.coordinates.epsilon
    # A fall within rounding counts as a gain, or the ascent could not leave a plateau.
    gain = loss - best.loss + 4 * epsilon * jnp.abs(loss)
    predicted = trees.inner(search.gradient, search.trial - best.point)
    step_size = search.step_size * jnp.where(gain >= predicted / 4, 2, 0.25)
    step_size = jnp.clip(step_size, epsilon, _LONGEST_STEP)
    point, loss, gradient = trees.where(
        jnp.isfinite(loss) & (gain < 0) | jnp.isnan(best.loss) | (best.loss == jnp.inf),
        (best.point, best.loss, search.gradient),
        (search.trial, loss, gradient),
    )
    best = _Ascent(point, loss, jnp.where(is_early, loss, best.earlier_loss))
    return _Search(
        best, gradient, step_size, ball.project(point + step_size * ball.heading(gradient))
    )
