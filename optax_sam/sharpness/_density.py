"""The distribution of the Hessian's eigenvalues, by stochastic Lanczos quadrature."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_sam._base import checks, trees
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


class _Recurrence(NamedTuple):
    products: jax.Array
    vector: jax.Array
    carried: jax.Array  # The previous vector times its coupling to this one.
    diagonal: jax.Array  # (samples, steps)
    couplings: jax.Array  # (samples, steps)


def spectral_density(
    loss_fn: Callable[..., Any],
    params: PyTree,
    batch: PyTree = ABSENT,
    *,
    key: jax.Array,
    samples: int = 8,
    steps: int = 64,
    batches: Iterable[PyTree] | None = None,
    example_weights: ExampleWeights | None = None,
    progress: bool | None = None,
    wrt: Any = None,
) -> SpectralDensity:
    r"""The distribution of the Hessian's eigenvalues, as nodes \(t_j\) and weights \(\omega_j\).

    \[ \frac{1}{n} \sum_{i=1}^n f(\lambda_i) \approx \sum_j \omega_j f(t_j) \]

    For polynomials of degree below `2 * steps`, the only error is that of sampling. No basis is
    stored, so memory does not grow with `steps`. An eigenvalue may therefore appear as several
    nodes that share its weight: read the weights, and do not count nodes.

    Args:
        loss_fn: `loss_fn(params, batch)`, a real scalar; `loss_fn(params)` if there is no data.
        params: Any tree, or an NNX model. Its floating and complex leaves are the variables.
        batch: One batch. With it, the call can be jitted.
        key: The random key of the start vectors.
        samples: How many start vectors to average over. More give better weights.
        steps: The Hessian-vector products for each of them. More give finer resolution.
        batches: In place of `batch`, a data set, as for `top_eigenvalues`.
        example_weights: A function from one of `batches` to its examples' weights.
        progress: Whether `batches` shows a progress bar. By default, if tqdm is installed.
        wrt: The variables of an NNX model to measure. By default `nnx.Param`.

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
    landscape = Landscape(loss_fn, params, batch, batches, example_weights, progress, wrt)
    multiply, origin = landscape.hessian_product(), landscape.origin
    table = jnp.zeros((samples, steps), origin.dtype)
    start = _Recurrence(
        jnp.zeros((), jnp.int32), _probe(key, 0, origin), jnp.zeros_like(origin), table, table
    )
    with landscape.progress_bar("spectral_density", samples * steps):
        end = _loops.while_loop(
            lambda state: state.products < samples * steps,
            lambda state: _advance(state, multiply(state.vector), key),
            start,
        )
    return _quadrature(end.diagonal, end.couplings)


@jax.jit
def _probe(key: jax.Array, sample: int | jax.Array, like: jax.Array) -> jax.Array:
    signs = jax.random.rademacher(jax.random.fold_in(key, sample), like.shape, like.dtype)
    return signs * like.size**-0.5


@jax.jit
def _advance(state: _Recurrence, product: jax.Array, key: jax.Array) -> _Recurrence:
    steps = state.diagonal.shape[1]
    sample, step = jnp.divmod(state.products, steps)
    rest = product - state.carried
    diagonal = trees.inner(state.vector, rest)
    rest = rest - diagonal * state.vector
    coupling = trees.norm(rest)
    # After a breakdown the later nodes get no weight; any unit vector keeps them in the spectrum.
    following = jnp.where(coupling == 0, state.vector, trees.divide(rest, coupling))
    vector, carried = jax.lax.cond(
        step + 1 < steps,
        lambda: (following, coupling * state.vector),
        lambda: (_probe(key, sample + 1, rest), jnp.zeros_like(rest)),
    )
    return _Recurrence(
        state.products + 1,
        vector,
        carried,
        state.diagonal.at[sample, step].set(diagonal),
        state.couplings.at[sample, step].set(coupling),
    )


@jax.jit
def _quadrature(diagonals: jax.Array, couplings: jax.Array) -> SpectralDensity:
    def gauss_rule(diagonal: jax.Array, coupling: jax.Array) -> tuple[jax.Array, jax.Array]:
        above = jnp.diag(coupling[:-1], 1)
        nodes, vectors = jnp.linalg.eigh(jnp.diag(diagonal) + above + above.T)
        return nodes, vectors[0] ** 2

    nodes, weights = jax.vmap(gauss_rule)(diagonals, couplings)
    nodes, weights = jax.lax.sort_key_val(nodes.ravel(), weights.ravel())
    return SpectralDensity(nodes, weights / len(diagonals))
