"""The largest eigenvalues of the Hessian."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_sam._base import checks, leaves, trees
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._loss.batch import ABSENT
from optax_sam._loss.weights import ExampleWeights
from optax_sam.sharpness import _compiled, _given, _lanczos, _loops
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
    example_weights: ExampleWeights | None = None,
    progress: bool | None = None,
    wrt: Any = None,
) -> Eigenpairs:
    r"""The `k` largest eigenvalues of the Hessian, with their eigenvectors.

    \[ \nabla^2 L(w)\, v_i = \lambda_i v_i, \qquad \lambda_1 \ge \dots \ge \lambda_k \]

    Largest means most positive, and a repeated eigenvalue is listed as often as it occurs. The
    method is block Lanczos with thick restarts, which holds about
    `4 * basis_size / 3 + 3 * k + 10` copies of the parameters, however long it runs, beside the
    memory of one Hessian-vector product.

    Args:
        loss_fn: `loss_fn(params, batch)`, a real scalar; `loss_fn(params)` if there is no data.
        params: Any tree, or an NNX model. Its floating and complex leaves are the variables.
        batch: One batch. With it, the call can be jitted.
        key: The random key of the start vectors.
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
        example_weights: For a loss that is a weighted mean, a function from a batch to its
            `(B,)` weights, by whose sums batches and microbatches then count.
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
    coordinates = landscape.coordinates
    if k > coordinates.size:
        raise ValueError(
            f"k must be at most the number of real parameters, got k={k}. Try k={coordinates.size}."
        )

    given = _start_vectors(landscape, start, k)
    multiply = landscape.hessian_product()
    if preconditioner is not None:
        multiply = _scaled(multiply, _given.preconditioner(landscape, preconditioner))
    stopping = _lanczos.Stopping(tolerance, coordinates.epsilon, max_products - k, len(given) > 0)
    with landscape.progress_bar("top_eigenvalues", None):
        found = _lanczos.largest_eigenpairs(
            multiply, landscape.origin, given, key, k, basis_size, stopping
        )
        vectors = found.basis[:k]
        residuals = _measure_residuals(multiply, found.values, vectors)
    floor = _ROUNDING * coordinates.epsilon * found.radius
    small = jnp.all(residuals <= jnp.maximum(tolerance * jnp.abs(found.values), floor))
    explored = found.products >= min(_lanczos.MIN_PRODUCTS_PER_VALUE * k, coordinates.size)
    return Eigenpairs(
        found.values,
        _compiled.jit(coordinates.to_tree)(vectors),
        residuals,
        small & explored,
        found.products + k,
    )


def _start_vectors(landscape: Landscape, start: PyTree, k: int) -> jax.Array:
    if start is None:
        return jax.lax.slice_in_dim(landscape.origin[None], 0, 0)
    given = _given.vectors(
        landscape, "start", start.vectors if isinstance(start, Eigenpairs) else start
    )
    if given is None or len(given) > k:
        raise ValueError(
            f"start must hold at most k={k} vectors shaped like params, "
            f"{_given.layout(landscape.trainable)}, got {_given.layout(start)}. Pass the .vectors "
            "of an earlier call, or start=None."
        )
    return given


def _scaled(multiply: VectorFunction, diagonal: jax.Array) -> VectorFunction:
    scale = jax.lax.rsqrt(diagonal)
    return lambda vector: scale * multiply(scale * vector)


def _measure_residuals(
    multiply: VectorFunction, values: jax.Array, vectors: jax.Array
) -> jax.Array:
    """Lanczos predicts small residuals even if products are noisy or the data keeps changing."""
    start = jnp.zeros((), jnp.int32), jnp.zeros_like(values)
    return _loops.while_loop(
        lambda state: state[0] < len(values),
        lambda state: _record_residual(*state, multiply(vectors[state[0]]), values, vectors),
        start,
    )[1]


@jax.jit
def _record_residual(
    index: jax.Array,
    residuals: jax.Array,
    product: jax.Array,
    values: jax.Array,
    vectors: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    residual = trees.norm(product - values[index] * vectors[index])
    return index + 1, residuals.at[index].set(residual)
