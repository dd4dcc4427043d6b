"""The step d = μp + Xᵀ(XXᵀ + λI)⁻¹(r − μXp), which minSR and Gauss-Newton share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from optax_sam._base import devices, leaves, trees
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._batching import explicit
from optax_sam._loss import batch as batches
from optax_sam._minsr import jacobian, solve, weighting
from optax_sam._minsr.inputs import Batching, Model


class System(NamedTuple):
    params: PyTree
    samples: PyTree
    weights: jax.Array | None
    local_energies: jax.Array | None  # Without them, it is least squares on the model's outputs.
    damping: Scalar
    momentum: Scalar
    previous: PyTree  # None without momentum.


class Solution(NamedTuple):
    direction: PyTree  # Over the trainable leaves, in float32 at least.
    failed: jax.Array
    used_pseudo_inverse: jax.Array


def _centered_kernel(kernel: jax.Array, shares: jax.Array) -> jax.Array:
    """The kernel of the rows less their weighted mean, which each output has its own of."""
    for _ in range(2):
        by_sample = kernel.reshape(len(shares), -1)
        mean = jnp.matmul(shares, by_sample, precision="highest")
        kernel = (by_sample - mean[None]).reshape(kernel.shape).T
    return kernel


def _without_null_space(kernel: jax.Array, roots: jax.Array) -> jax.Array:
    """Lifts the zero eigenvalues that centring makes. No target has a part along them."""
    same_output = jnp.eye(len(kernel) // len(roots), dtype=kernel.dtype)
    return kernel + jnp.diagonal(kernel).mean() * jnp.kron(jnp.outer(roots, roots), same_output)


def _energy_target(local_energies: jax.Array, shares: jax.Array, outputs: int) -> jax.Array:
    """Twice the centred energies, as a column for the amplitude and perhaps one for the phase."""
    parts = jnp.stack([local_energies.real, local_energies.imag][:outputs], axis=1)
    parts = parts.astype(trees.real_dtype((parts, shares)))
    return 2 * weighting.center(parts, shares).astype(shares.dtype)


def _epsilon(trainable: PyTree) -> float:
    return max(float(jnp.finfo(trees.real_dtype(x)).eps) for x in jax.tree.leaves(trainable))


def needs_shift(trainable: PyTree) -> bool:
    """Shifting the rows doubles the rank of the factors. Float64 has the digits to do without."""
    return bool(_epsilon(trainable) > jnp.finfo(jnp.float64).eps)


def _take(model: Model, batching: Batching, system: System) -> Solution:
    params, samples, weights, local_energies, *_, previous = system
    mesh = devices.find(batching.axis_name, system)
    trainable = leaves.trainable(params)
    dtype = trees.real_dtype(trainable)
    epsilon = _epsilon(trainable)
    damping, momentum = (jnp.asarray(x, dtype) for x in (system.damping, system.momentum))
    shares = weighting.shares(weights, len(batches.rows(samples)[0]), mesh, dtype)
    roots = jnp.sqrt(shares)
    centers = local_energies is not None

    rows = jacobian.of_model(model, params, samples, weights, mesh, batching)
    if centers and needs_shift(trainable):
        rows = rows.shifted(shares)

    kernel, values = rows.kernel_and_values()
    row_roots = jnp.repeat(roots, rows.outputs)
    if local_energies is None:
        target = values.astype(dtype)
        kernel = kernel * jnp.outer(row_roots, row_roots)
    else:
        target = _energy_target(mesh.gather(jnp.asarray(local_energies)), shares, rows.outputs)
        kernel = _centered_kernel(kernel, shares) * jnp.outer(row_roots, row_roots)
        kernel = _without_null_space(kernel, roots)
    if previous is not None:
        explained = rows.times(mesh.local(previous))
        target -= momentum * (weighting.center(explained, shares) if centers else explained)

    solution, fell_back = solve.damped(kernel, damping, row_roots * target.ravel(), epsilon)
    coefficients = (row_roots * solution).reshape(target.shape)
    if centers:  # The transpose of centring.
        coefficients -= shares[:, None] * coefficients.sum(0, keepdims=True)
    direction = rows.combine(coefficients)
    if previous is not None:
        direction = trees.add(direction, previous, momentum)

    # Traced arguments could not be checked before.
    valid = (damping > 0) & (momentum >= 0) & (momentum < 1) & jnp.isfinite(solution).all()
    for leaf in jax.tree.leaves(trees.cast_like(direction, trainable)):
        valid &= jnp.isfinite(leaf).all()
    # Every device has solved the same system, but only a collective shows that in the types.
    failed, fell_back = mesh.max(jnp.stack([~valid, fell_back]).astype(jnp.int32)) > 0
    return Solution(direction, failed, fell_back)


def take(model: Model, batching: Batching, system: System) -> Solution:
    def out_specs() -> Solution:
        specs = explicit.specs_of(leaves.trainable(system.params))
        return Solution(specs, PartitionSpec(), PartitionSpec())  # type: ignore[arg-type]

    return explicit.with_auto_axes(lambda p: _take(model, batching, p), (system,), out_specs)
