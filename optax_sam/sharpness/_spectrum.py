"""The Hessian's eigenvalues: the largest, their distribution and their sum."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import checks, leaves, trees
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._loss.batch import ABSENT
from optax_sam._loss.settings import takes_settings
from optax_sam.sharpness import _lanczos
from optax_sam.sharpness._landscape import (
    DataOptions,
    Landscape,
    VectorFunction,
    check_key,
    hessian_at,
    repeat,
)

# The rounding error of one product, in units of the precision times the Hessian's norm.
_ROUNDING = 32


class Eigenpairs(NamedTuple):
    r"""The result of `top_eigenvalues`.

    Attributes:
        values: The `k` eigenvalues, largest first.
        vectors: Their orthonormal eigenvectors: the parameter tree with a leading axis of `k`,
            and `None` for leaves that are not floating.
        residuals: Each \(\|Hv - \lambda v\|\), measured with a product of its own. The Hessian
            has an eigenvalue within this distance of \(\lambda\).
        converged: Whether every residual met the tolerance.
        products: How many Hessian-vector products were taken.
    """

    values: jax.Array
    vectors: PyTree
    residuals: jax.Array
    converged: jax.Array
    products: jax.Array


@takes_settings
def top_eigenvalues(
    loss_fn: Callable[..., Any],
    params: PyTree,
    batch: PyTree = ABSENT,
    *,
    key: jax.Array,
    k: int = 1,
    tolerance: Scalar = 1e-3,
    max_products: int | None = None,
    basis_size: int | None = None,
    start: PyTree = None,
    preconditioner: PyTree = None,
    mask: leaves.Mask = None,
    microbatch_size: int | None = None,
    **options: Unpack[DataOptions],
) -> Eigenpairs:
    r"""The `k` largest eigenvalues of the Hessian, with their eigenvectors.

    \[ \nabla^2 L(w)\, v_i = \lambda_i v_i, \qquad \lambda_1 \ge \dots \ge \lambda_k \]

    Largest means most positive; for the most negative, negate the loss. A repeated eigenvalue is
    listed as often as it occurs. The method is block Lanczos with thick restarts. It holds about
    `4 * basis_size / 3 + 3 * k + 10` copies of the parameters, beside the memory of one product.

    Args:
        loss_fn: `loss_fn(params, batch)`, a real scalar; `loss_fn(params)` if there is no data.
            If it is jitted, a repeated call compiles nothing.
        params: Any tree, or an NNX model. Its floating and complex leaves are the variables.
        batch: One batch. With it, the call can be jitted.
        key: The random key for the vectors that are drawn.
        k: How many eigenvalues to find.
        tolerance: The search ends once each residual is at most this fraction of its eigenvalue,
            or is as small as rounding allows.
        max_products: The most Hessian-vector products to take. By default `300 * k`.
        basis_size: The vectors gathered before a restart: at least `3 * k`, by default
            `8 * k + 8`. Fewer take less memory and more products.
        start: Up to `k` vectors to start from, such as the `.vectors` of the last call while
            training: a tree like `params`, a list of them, or one with a leading axis.
        preconditioner: The diagonal \(P\) by which an optimizer divides the gradient, as a
            positive tree like `params`. The values are then those of \(P^{-1} H\), and the
            vectors and residuals those of the symmetric \(P^{-1/2} H P^{-1/2}\).
        mask: The leaves to vary, as `sam` takes it. The others are `None` in the vectors.
        microbatch_size: How many examples of a batch to differentiate at a time.

    Keyword Args:
        batches: In place of `batch`, a data set that can be iterated many times. The loss is the
            mean over its batches, weighted by their sizes. Each product is one pass.
        example_weights: A function from a batch to its `(B,)` weights. Each batch or microbatch
            then counts by the sum of its weights. A token mean needs no weights.
        reduction: `"mean"` or `"sum"` promises that the examples are independent, and that the
            losses of batches and microbatches combine in this way. The loss is then not analysed.
        progress: Whether `batches` shows a progress bar. By default, if tqdm is installed.
        wrt: The variables of an NNX model to measure. By default `nnx.Param`.

    Returns:
        The eigenpairs. Check `.converged`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from optax_sam import sharpness
        >>> def loss_fn(w, curvatures):
        ...     return jnp.sum(curvatures * w**2) / 2
        >>> curvatures = jnp.array([3.0, -9.0, 3.0, 1.0])
        >>> top = sharpness.top_eigenvalues(
        ...     loss_fn, jnp.zeros(4), curvatures, key=jax.random.key(0), k=3
        ... )
        >>> print([round(float(value), 3) for value in top.values], top.converged)
        [3.0, 3.0, 1.0] True

    References:
        Wu and Simon, Thick-restart Lanczos method for large symmetric eigenvalue problems,
        SIAM J. Matrix Anal. Appl. 22(2), 2000.
    """
    check_key(key)
    checks.static_count("k", k, "k=1")
    checks.number("tolerance", tolerance, "tolerance=1e-3", high=1)
    max_products = 300 * k if max_products is None else max_products
    basis_size = 8 * k + 8 if basis_size is None else basis_size
    checks.whole_number("max_products", max_products, f"max_products={300 * k}", low=2 * k)
    checks.static_count("basis_size", basis_size, f"basis_size={8 * k + 8}", low=3 * k)
    landscape = Landscape(
        loss_fn, params, batch, mask=mask, microbatch_size=microbatch_size, **options
    )
    origin, epsilon = landscape.origin, landscape.coordinates.epsilon
    if k > origin.size:
        raise ValueError(
            f"k must be at most the number of real parameters, got k={k}. Try k={origin.size}."
        )
    given = jax.lax.slice_in_dim(origin[None], 0, 0)
    if start is not None:
        start = start.vectors if isinstance(start, Eigenpairs) else start
        advice = "Pass the .vectors of an earlier call, or start=None."
        given = landscape.given_vectors("start", start, k, f"hold at most {k=} vectors", advice)
    multiply: VectorFunction = landscape.hessian_product
    if preconditioner is not None:
        multiply = _preconditioned(multiply, landscape, preconditioner)

    stopping = _lanczos.Stopping(tolerance, epsilon, max_products - k, len(given) > 0)
    with landscape.progress_bar("top_eigenvalues"):
        found = _lanczos.largest_eigenpairs(multiply, origin, given, key, k, basis_size, stopping)
        values, vectors = found.values, found.basis[:k]

        # Residuals are measured, since Lanczos predicts small ones even if products are noisy or
        # the data keeps changing.
        def measure(i: jax.Array, residuals: jax.Array) -> jax.Array:
            return residuals.at[i].set(trees.norm(multiply(vectors[i]) - values[i] * vectors[i]))

        residuals = repeat(k, measure, jnp.zeros_like(values))
    allowed = jnp.maximum(tolerance * jnp.abs(values), _ROUNDING * epsilon * found.radius)
    explored = found.products >= min(_lanczos.MIN_PRODUCTS_PER_VALUE * k, origin.size)
    converged = jnp.all(residuals <= allowed) & explored
    vectors = landscape.coordinates.to_tree(vectors)
    return Eigenpairs(values, vectors, residuals, converged, found.products + k)


def _preconditioned(multiply: VectorFunction, landscape: Landscape, tree: PyTree) -> VectorFunction:
    advice = "For Adam, pass sqrt(nu) + eps, with nu corrected for its bias."
    (diagonal,) = landscape.given_vectors("preconditioner", tree, 1, "be a floating tree", advice)
    for path, x in landscape.varied(tree).items():
        if jnp.iscomplexobj(x):
            raise TypeError(f"preconditioner{path} is {x.dtype}. Pass its real part.")
        if not checks.is_traced(x) and not np.all(np.isfinite(x) & (np.asarray(x) > 0)):
            raise ValueError(
                f"preconditioner{path} must be positive and finite, but has values from "
                f"{np.min(x)} to {np.max(x)}. Add the optimizer's eps."
            )
    scale = jax.lax.rsqrt(landscape.coordinates.modulus(diagonal))
    return lambda vector: scale * multiply(scale * vector)


class SpectralDensity(NamedTuple):
    """The result of `spectral_density`: a discrete distribution.

    Attributes:
        nodes: `samples * steps` points within the spectrum, in increasing order.
        weights: The fraction of the eigenvalues that each node stands for. They sum to 1.
    """

    nodes: jax.Array
    weights: jax.Array


@takes_settings
def spectral_density(
    loss_fn: Callable[..., Any],
    params: PyTree,
    batch: PyTree = ABSENT,
    *,
    key: jax.Array,
    samples: int = 8,
    steps: int = 64,
    mask: leaves.Mask = None,
    **options: Unpack[DataOptions],
) -> SpectralDensity:
    r"""The distribution of the Hessian's eigenvalues, as nodes \(t_j\) and weights \(\omega_j\).

    \[ \frac{1}{n} \sum_{i=1}^n f(\lambda_i) \approx \sum_j \omega_j f(t_j) \]

    For polynomials of degree below `2 * steps`, the only error is that of sampling. No basis is
    stored, so memory does not grow with `steps`. An eigenvalue may therefore appear as several
    nodes that share its weight: read the weights, and do not count nodes.

    The other arguments are those of `top_eigenvalues`.

    Args:
        samples: How many start vectors to average over. More give better weights.
        steps: The Hessian-vector products for each of them. More give finer resolution.

    Returns:
        Nodes and weights, which `optax_sam.plot.spectrum` draws.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from optax_sam import sharpness
        >>> def loss_fn(w, curvatures):
        ...     return jnp.sum(curvatures * w**2) / 2
        >>> curvatures = jnp.array([3.0, -9.0, 3.0, 1.0])
        >>> nodes, weights = sharpness.spectral_density(
        ...     loss_fn, jnp.zeros(4), curvatures, key=jax.random.key(0), steps=4
        ... )
        >>> print(f"{jnp.sum(weights * (nodes < 0)):.2f} of the eigenvalues are negative")
        0.25 of the eigenvalues are negative

    References:
        Ghorbani, Krishnan and Xiao, [An Investigation into Neural Net Optimization via Hessian
        Eigenvalue Density](https://arxiv.org/abs/1901.10159), 2019.
    """
    check_key(key)
    checks.static_count("samples", samples, "samples=8")
    checks.static_count("steps", steps, "steps=64")
    landscape = Landscape(loss_fn, params, batch, mask=mask, **options)
    multiply, origin = landscape.hessian_product, landscape.origin

    def lanczos(sample: jax.Array, table: jax.Array) -> jax.Array:
        def step(index: jax.Array, state: Any) -> Any:
            vector, carried, table = state
            vector, carried, entries = _advance(vector, multiply(vector) - carried)
            return vector, carried, table.at[sample, index].set(entries)

        signs = jax.random.rademacher(jax.random.fold_in(key, sample), origin.shape, origin.dtype)
        start = signs * origin.size**-0.5, jnp.zeros_like(origin), table
        return repeat(steps, step, start)[2]

    with landscape.progress_bar("spectral_density", samples * steps):
        table = repeat(samples, lanczos, jnp.zeros((samples, steps, 2), origin.dtype))
    return _quadrature(table[..., 0], table[..., 1])


@jax.jit
def _advance(vector: jax.Array, rest: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """One Lanczos step. Returns `(next vector, coupling * vector, [diagonal, coupling])`."""
    diagonal = trees.inner(vector, rest)
    rest = rest - diagonal * vector
    coupling = trees.norm(rest)
    # After a breakdown the later nodes get no weight; any unit vector keeps them in the spectrum.
    following = jnp.where(coupling == 0, vector, trees.divide(rest, coupling))
    return following, coupling * vector, jnp.stack([diagonal, coupling])


@jax.jit
def _quadrature(diagonals: jax.Array, couplings: jax.Array) -> SpectralDensity:
    def gauss_rule(diagonal: jax.Array, coupling: jax.Array) -> tuple[jax.Array, jax.Array]:
        above = jnp.diag(coupling[:-1], 1)
        nodes, vectors = jnp.linalg.eigh(jnp.diag(diagonal) + above + above.T)
        return nodes, vectors[0] ** 2

    nodes, weights = jax.vmap(gauss_rule)(diagonals, couplings)
    nodes, weights = jax.lax.sort_key_val(nodes.ravel(), weights.ravel())
    return SpectralDensity(nodes, weights / len(diagonals))


class Estimate(NamedTuple):
    """The result of `hessian_trace` and of `average_case`.

    Attributes:
        mean: The mean over the random samples.
        stderr: Its standard error, which covers the random directions and not the choice of data.
    """

    mean: jax.Array
    stderr: jax.Array


@jax.jit
def estimate(samples: jax.Array) -> Estimate:
    mean, count = jnp.mean(samples), len(samples)
    return Estimate(mean, trees.norm(samples - mean) / math.sqrt(count * (count - 1)))


@takes_settings
def hessian_trace(
    loss_fn: Callable[..., Any],
    params: PyTree,
    batch: PyTree = ABSENT,
    *,
    key: jax.Array,
    samples: int = 100,
    mask: leaves.Mask = None,
    **options: Unpack[DataOptions],
) -> Estimate:
    r"""The trace of the Hessian, by Hutchinson's estimator.

    \[ \operatorname{tr} \nabla^2 L(w) = \mathbb{E}_z\, z^\top \nabla^2 L(w)\, z,
    \qquad z_i = \pm 1 \]

    The other arguments are those of `top_eigenvalues`.

    Args:
        samples: How many vectors to draw. Each costs one Hessian-vector product.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from optax_sam import sharpness
        >>> trace = sharpness.hessian_trace(lambda w: w @ w, jnp.ones(5), key=jax.random.key(0))
        >>> print(f"{trace.mean:.2f} +- {trace.stderr:.2f}")
        10.00 +- 0.00

    References:
        Yao, Gholami, Keutzer and Mahoney, [PyHessian: Neural Networks Through the Lens of the
        Hessian](https://arxiv.org/abs/1912.07145), 2020.
    """
    check_key(key)
    checks.static_count("samples", samples, "samples=100", low=2)
    landscape = Landscape(loss_fn, params, batch, mask=mask, **options)

    def quadratic_forms(loss: VectorFunction, origin: jax.Array, key: jax.Array) -> jax.Array:
        multiply = hessian_at(loss, origin)

        def sample(key: jax.Array) -> jax.Array:
            signs = jax.random.rademacher(key, origin.shape, origin.dtype)
            return trees.inner(signs, multiply(signs))

        return jax.lax.map(sample, jax.random.split(key, samples))

    with landscape.progress_bar("hessian_trace", 1):
        return estimate(landscape.averaged(quadratic_forms)(key))
