"""The distribution of the Hessian's eigenvalues, by stochastic Lanczos quadrature."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_sam._base import checks, leaves, trees
from optax_sam._base.trees import PyTree
from optax_sam._loss.batch import ABSENT
from optax_sam._loss.weights import ExampleWeights
from optax_sam.sharpness import _loops
from optax_sam.sharpness._landscape import Landscape, check_key


class SpectralDensity(NamedTuple):
    """The result of `spectral_density`: a discrete distribution.

    Attributes:
        nodes: `samples * steps` points within the spectrum, in increasing order.
        weights: The fraction of the eigenvalues that each node stands for. They sum to 1.
    """

    nodes: jax.Array
    weights: jax.Array


def spectral_density(
    loss_fn: Callable[..., Any],
    params: PyTree,
    batch: PyTree = ABSENT,
    *,
    key: jax.Array,
    samples: int = 8,
    steps: int = 64,
    mask: leaves.Mask = None,
    batches: Iterable[PyTree] | None = None,
    example_weights: ExampleWeights = None,
    progress: bool | None = None,
    wrt: Any = None,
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
    landscape = Landscape(loss_fn, params, batch, batches, example_weights, progress, wrt, mask)
    multiply, origin = landscape.hessian_product(), landscape.origin

    def lanczos(sample: jax.Array, table: jax.Array) -> jax.Array:
        def step(index: jax.Array, state: Any) -> Any:
            vector, carried, table = state
            vector, carried, entries = _advance(vector, multiply(vector) - carried)
            return vector, carried, table.at[sample, index].set(entries)

        signs = jax.random.rademacher(jax.random.fold_in(key, sample), origin.shape, origin.dtype)
        start = signs * origin.size**-0.5, jnp.zeros_like(origin), table
        return _loops.repeat(steps, step, start)[2]

    with landscape.progress_bar("spectral_density", samples * steps):
        table = _loops.repeat(samples, lanczos, jnp.zeros((samples, steps, 2), origin.dtype))
    return _quadrature(table[..., 0], table[..., 1])


@jax.jit
def _advance(vector: jax.Array, rest: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The next vector, this one times their coupling, and the tridiagonal matrix's new entries."""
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
