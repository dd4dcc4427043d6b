"""Monte Carlo averages over random directions. Each reads a data set once."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_sam._base import checks, leaves, trees
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._loss.batch import ABSENT
from optax_sam._loss.weights import ExampleWeights
from optax_sam.sharpness._landscape import Landscape, VectorFunction, check_key, hessian_at


class Estimate(NamedTuple):
    """The result of `hessian_trace` and of `average_case`.

    Attributes:
        mean: The mean over the random samples.
        stderr: Its standard error, which covers the random directions and not the choice of data.
    """

    mean: jax.Array
    stderr: jax.Array


@jax.jit
def _estimate(samples: jax.Array) -> Estimate:
    mean, count = jnp.mean(samples), len(samples)
    return Estimate(mean, trees.norm(samples - mean) / math.sqrt(count * (count - 1)))


def hessian_trace(
    loss_fn: Callable[..., Any],
    params: PyTree,
    batch: PyTree = ABSENT,
    *,
    key: jax.Array,
    samples: int = 100,
    mask: leaves.Mask = None,
    batches: Iterable[PyTree] | None = None,
    example_weights: ExampleWeights = None,
    progress: bool | None = None,
    wrt: Any = None,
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
    landscape = Landscape(loss_fn, params, batch, batches, example_weights, progress, wrt, mask)

    def quadratic_forms(loss: VectorFunction, origin: jax.Array, key: jax.Array) -> jax.Array:
        multiply = hessian_at(loss, origin)

        def sample(key: jax.Array) -> jax.Array:
            signs = jax.random.rademacher(key, origin.shape, origin.dtype)
            return trees.inner(signs, multiply(signs))

        return jax.lax.map(sample, jax.random.split(key, samples))

    with landscape.progress_bar("hessian_trace", 1):
        return _estimate(landscape.averaged(quadratic_forms)(key))


def average_case(
    loss_fn: Callable[..., Any],
    params: PyTree,
    batch: PyTree = ABSENT,
    *,
    key: jax.Array,
    rho: Scalar,
    adaptive: bool = False,
    samples: int = 100,
    batches: Iterable[PyTree] | None = None,
    example_weights: ExampleWeights = None,
    progress: bool | None = None,
    wrt: Any = None,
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
    landscape = Landscape(loss_fn, params, batch, batches, example_weights, progress, wrt)

    def rises(loss: VectorFunction, origin: jax.Array, key: jax.Array) -> jax.Array:
        base = loss(origin)
        scale = landscape.coordinates.modulus(origin) if adaptive else 1

        def sample(key: jax.Array) -> jax.Array:
            noise = trees.scale(rho, scale * jax.random.normal(key, origin.shape, origin.dtype))
            return ((loss(origin + noise) - base) + (loss(origin - noise) - base)) / 2

        return jax.lax.map(sample, jax.random.split(key, samples))

    with landscape.progress_bar("average_case", 1):
        return _estimate(landscape.averaged(rises)(key))
