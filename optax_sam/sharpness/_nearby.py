"""The loss near the parameters: its mean under noise, and its values on a line or a plane."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp

from optax_sam._base import checks, real_vectors, trees
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._loss.batch import ABSENT
from optax_sam._loss.settings import takes_settings
from optax_sam.sharpness._landscape import DataOptions, Landscape, VectorFunction, check_key
from optax_sam.sharpness._spectrum import Estimate, estimate


@takes_settings
def average_case(
    loss_fn: Callable[..., Any],
    params: PyTree,
    batch: PyTree = ABSENT,
    *,
    key: jax.Array,
    rho: Scalar,
    adaptive: bool = False,
    samples: int = 100,
    **options: Unpack[DataOptions],
) -> Estimate:
    r"""The mean rise of the loss under Gaussian noise on the parameters.

    \[ \mathbb{E}_z\, L(w + \rho\, c \odot z) - L(w), \qquad z \sim \mathcal{N}(0, I) \]

    Here \(c = 1\), or \(c = |w|\) if `adaptive`. Each draw is used with both signs, which
    cancels the gradient's share of the variance.

    The other arguments are those of `top_eigenvalues`.

    Args:
        rho: The standard deviation of the noise on each real parameter, not the noise's norm.
        adaptive: Whether the noise on a parameter is proportional to its size, so that rescaling
            the layers of a ReLU network changes nothing.
        samples: How many vectors to draw. Each costs two evaluations of the loss.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from optax_sam import sharpness
        >>> rise = sharpness.average_case(
        ...     lambda w: w @ w, jnp.ones(400), key=jax.random.key(0), rho=0.1
        ... )
        >>> print(f"{rise.mean:.0f}")  # 400 * 0.1**2
        4

    References:
        Andriushchenko, Croce, Müller, Hein and Flammarion, [A Modern Look at the Relationship
        between Sharpness and Generalization](https://arxiv.org/abs/2302.07011), 2023.
    """
    check_key(key)
    checks.number("rho", rho, "rho=0.01")
    checks.flag("adaptive", adaptive)
    checks.static_count("samples", samples, "samples=100", low=2)
    landscape = Landscape(loss_fn, params, batch, **options)

    def rises(loss: VectorFunction, origin: jax.Array, key: jax.Array) -> jax.Array:
        base = loss(origin)
        scale = landscape.coordinates.modulus(origin) if adaptive else 1

        def sample(key: jax.Array) -> jax.Array:
            noise = trees.scale(rho, scale * jax.random.normal(key, origin.shape, origin.dtype))
            return ((loss(origin + noise) - base) + (loss(origin - noise) - base)) / 2

        return jax.lax.map(sample, jax.random.split(key, samples))

    with landscape.progress_bar("average_case", 1):
        return estimate(landscape.averaged(rises)(key))


class Surface(NamedTuple):
    """The result of `loss_surface`.

    Attributes:
        offsets: The `(points,)` multiples of each direction that were added to the parameters.
        losses: `(points,)` on a line. On a plane `(points, points)`, with `losses[i, j]` at
            `offsets[i]` along the first direction and `offsets[j]` along the second.
        directions: The parameter tree with a leading axis of 1 or 2, and `None` for leaves that
            are not floating.
    """

    offsets: jax.Array
    losses: jax.Array
    directions: PyTree


@takes_settings
def loss_surface(
    loss_fn: Callable[..., Any],
    params: PyTree,
    batch: PyTree = ABSENT,
    *,
    key: jax.Array | None = None,
    directions: int | PyTree = 2,
    span: Scalar | tuple[Scalar, Scalar] = 1.0,
    points: int = 21,
    filter_axis: int | None = None,
    **options: Unpack[DataOptions],
) -> Surface:
    r"""The loss on a line or plane through the parameters.

    \[ f(a, b) = L(w + a\, d_1 + b\, d_2) \]

    A random direction is Gaussian, with each filter rescaled to the norm of the same filter of
    the parameters, \(d_f \leftarrow d_f \|w_f\| / \|d_f\|\), so that the pictures of differently
    scaled networks can be compared. A filter is one slice of a leaf along `filter_axis`; a vector
    or a scalar is a single filter.

    The other arguments are those of `top_eigenvalues`.

    Args:
        key: The random key of the directions. Given directions need none.
        directions: 1 for a random line, or 2 for a random plane. Or your own, used as they are: a
            tree like `params`, a list of one or two, or one tree with a leading axis of 1 or 2,
            such as the `.vectors` of `top_eigenvalues`.
        span: The offsets run from `-span` to `span`, or over a pair `(low, high)`.
        points: How many offsets to take along each direction.
        filter_axis: The axis of a weight that counts its outputs. By default the last, as in
            Flax; pass 0 for Equinox.

    Returns:
        The losses, which `loss_line`, `loss_contour` and `loss_surface` of `optax_sam.plot` draw.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optax_sam import sharpness
        >>> line = sharpness.loss_surface(
        ...     lambda w: w @ w, jnp.array([1.0, 1.0]), directions=jnp.array([1.0, 0.0]), points=3
        ... )
        >>> print(line.offsets, line.losses)
        [-1.  0.  1.] [1. 2. 5.]

    References:
        Li, Xu, Taylor, Studer and Goldstein, [Visualizing the Loss Landscape of Neural
        Nets](https://arxiv.org/abs/1712.09913), 2018.
    """
    low, high = _ends(span)
    checks.static_count("points", points, "points=21", low=2)
    landscape = Landscape(loss_fn, params, batch, **options)
    if isinstance(directions, numbers.Integral):
        vectors = _random_directions(landscape, key, directions, filter_axis)
    elif filter_axis is None:
        wanted = "be one or two floating trees"
        advice = "Try directions=[first, second], or directions=2 for random ones."
        vectors = landscape.given_vectors("directions", directions, 2, wanted, advice)
    else:
        raise TypeError(
            f"filter_axis={filter_axis} shapes random directions, but given ones are used as they "
            "are. Leave filter_axis out, or pass directions=1 or directions=2."
        )
    offsets = jnp.linspace(low, high, points, dtype=vectors.dtype)

    def on_grid(loss: VectorFunction, origin: jax.Array, vectors: jax.Array) -> jax.Array:
        grid = jnp.stack(jnp.meshgrid(*[offsets] * len(vectors), indexing="ij"), -1)
        losses = jax.lax.map(lambda at: loss(origin + at @ vectors), grid.reshape(-1, len(vectors)))
        return losses.reshape(grid.shape[:-1])

    with landscape.progress_bar("loss_surface", 1):
        losses = landscape.averaged(on_grid)(vectors)
    return Surface(offsets, losses, landscape.coordinates.to_tree(vectors))


def _ends(span: Any) -> tuple[Scalar, Scalar]:
    example = "span=1.0 or span=(-0.5, 1.5)"
    if not (isinstance(span, (tuple, list)) and len(span) == 2):
        checks.number("span", span, example, open_low=True)
        return -span, span
    low, high = span
    checks.number("span[0]", low, example, low=-jnp.inf, open_low=True)
    floor = -jnp.inf if checks.is_traced(low) else float(low)
    checks.number("span[1]", high, example, low=floor, open_low=True)
    return low, high


def _random_directions(landscape: Landscape, key: Any, count: Any, axis: int | None) -> jax.Array:
    if isinstance(count, bool) or count not in (1, 2):
        raise ValueError(f"directions must be 1 (a line), 2 (a plane) or trees, got {count}.")
    check_key(key)
    axis = -1 if axis is None else axis
    if type(axis) is not int or axis not in (0, -1):
        raise ValueError(
            f"filter_axis must be -1 (Flax) or 0 (Equinox), got {checks.describe(axis)}. For "
            "another layout, pass directions of your own."
        )
    origin, like = landscape.origin, landscape.coordinates.leaves
    if not checks.is_traced(is_scalable := jnp.any(origin != 0)) and not is_scalable:
        raise ValueError(
            "params is all zero, so directions scaled to it are zero too. Pass directions of your "
            "own, as in directions=[tree]."
        )

    def match(noise: jax.Array, weight: jax.Array) -> jax.Array:
        return trees.scale(trees.norm(weight), trees.normalize(noise))

    def direction(index: jax.Array) -> jax.Array:
        noise = jax.random.normal(jax.random.fold_in(key, index), origin.shape, origin.dtype)
        pairs = zip(*(real_vectors.to_tree(x, like) for x in (noise, origin)), strict=True)
        by_filter = jax.vmap(match, axis, axis)
        return real_vectors.of_tree([(by_filter if w.ndim > 1 else match)(x, w) for x, w in pairs])

    return trees.nan_unless(is_scalable, jax.lax.map(direction, jnp.arange(count)))
