"""The largest eigenvalues of the Hessian."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import checks, leaves, trees
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._loss.batch import ABSENT
from optax_sam._loss.weights import ExampleWeights
from optax_sam.sharpness import _given, _lanczos, _loops
from optax_sam.sharpness._landscape import Landscape, VectorFunction, check_key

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
    batches: Iterable[PyTree] | None = None,
    example_weights: ExampleWeights = None,
    progress: bool | None = None,
    wrt: Any = None,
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
        key: The random key of all that is drawn.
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
        microbatch_size: How many examples of a batch to differentiate at a time. The loss must
            be a mean over them.
        batches: In place of `batch`, a data set that can be iterated many times. The loss is the
            mean over its batches, weighted by their sizes. Each product is one pass.
        example_weights: A function from a batch to its `(B,)` weights, by whose sums batches and
            microbatches then count. A token mean needs none.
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
        loss_fn, params, batch, batches, example_weights, progress, wrt, mask, microbatch_size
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
        given = _given.vectors(landscape, "start", start, k, f"hold at most {k=} vectors", advice)
    multiply = landscape.hessian_product()
    if preconditioner is not None:
        multiply = _preconditioned(multiply, landscape, preconditioner)

    stopping = _lanczos.Stopping(tolerance, epsilon, max_products - k, len(given) > 0)
    with landscape.progress_bar("top_eigenvalues"):
        found = _lanczos.largest_eigenpairs(multiply, origin, given, key, k, basis_size, stopping)
        values, vectors = found.values, found.basis[:k]

        # Lanczos predicts small residuals even if products are noisy or the data keeps changing.
        def measure(i: jax.Array, residuals: jax.Array) -> jax.Array:
            return residuals.at[i].set(trees.norm(multiply(vectors[i]) - values[i] * vectors[i]))

        residuals = _loops.repeat(k, measure, jnp.zeros_like(values))
    allowed = jnp.maximum(tolerance * jnp.abs(values), _ROUNDING * epsilon * found.radius)
    explored = found.products >= min(_lanczos.MIN_PRODUCTS_PER_VALUE * k, origin.size)
    converged = jnp.all(residuals <= allowed) & explored
    vectors = landscape.coordinates.to_tree(vectors)
    return Eigenpairs(values, vectors, residuals, converged, found.products + k)


def _preconditioned(multiply: VectorFunction, landscape: Landscape, tree: PyTree) -> VectorFunction:
    advice = "For Adam, pass sqrt(nu) + eps, with nu corrected for its bias."
    (diagonal,) = _given.vectors(landscape, "preconditioner", tree, 1, "be a floating tree", advice)
    for path, x in _given.measured(landscape, tree).items():
        if jnp.iscomplexobj(x):
            raise TypeError(f"preconditioner{path} is {x.dtype}. Pass its real part.")
        if not checks.is_traced(x) and not np.all(np.isfinite(x) & (np.asarray(x) > 0)):
            raise ValueError(
                f"preconditioner{path} must be positive and finite, but has values from "
                f"{np.min(x)} to {np.max(x)}. Add the optimizer's eps."
            )
    scale = jax.lax.rsqrt(landscape.coordinates.modulus(diagonal))
    return lambda vector: scale * multiply(scale * vector)
