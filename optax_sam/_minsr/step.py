"""The step d = μp + Xᵀ(XXᵀ + λI)⁻¹(r − μXp), which minSR and Gauss-Newton share.

It equals μp + (XᵀX + λI)⁻¹Xᵀ(r − μXp), and the smaller of the two systems is solved.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_sam._base import devices, hardware, leaves, real_vectors, trees
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._loss import batch as batches
from optax_sam._minsr import jacobian, solve, weighting
from optax_sam._minsr.inputs import Batching, Model

_dot = functools.partial(jnp.matmul, precision="highest")
_SAMPLES_IN_CACHE = 32  # Rows that are only stored gain nothing from more at once on a CPU.


class System(NamedTuple):
    params: PyTree
    samples: PyTree
    weights: jax.Array | None
    local_energies: jax.Array | None  # Without them, it is least squares on the model's outputs.
    damping: Scalar
    momentum: Scalar
    previous: PyTree  # None without momentum.

    @property
    def epsilon(self) -> float:
        trainable = jax.tree.leaves(leaves.trainable(self.params))
        return max(float(jnp.finfo(trees.real_dtype(x)).eps) for x in trainable)


class Solution(NamedTuple):
    direction: PyTree  # Over the trainable leaves, in float32 at least.
    failed: jax.Array
    used_pseudo_inverse: jax.Array


def _energy_target(system: System, rows: jacobian.Jacobian, shares: jax.Array) -> jax.Array:
    """Twice the centred energies, as a column for the amplitude and perhaps one for the phase."""
    energies = rows.devices.gather(jnp.asarray(system.local_energies))
    parts = jnp.stack([energies.real, energies.imag][: rows.outputs], axis=1)
    parts = parts.astype(trees.real_dtype((parts, shares)))
    return 2 * weighting.center(parts, shares).astype(shares.dtype)


def _in_sample_space(system: System, rows: jacobian.Jacobian, shares: jax.Array) -> Solution:
    """d − μp, without storing X."""
    centers = system.local_energies is not None
    is_float64 = bool(system.epsilon <= jnp.finfo(jnp.float64).eps)
    if centers and not is_float64:  # Shifting doubles the factors' rank, so float64 does without.
        rows = rows.shifted(shares)
    kernel, values = rows.kernel_and_values()
    target = _energy_target(system, rows, shares) if centers else values.astype(shares.dtype)
    if system.previous is not None:
        explained = rows.times(rows.devices.local(system.previous))
        target -= system.momentum * (weighting.center(explained, shares) if centers else explained)

    roots = jnp.repeat(jnp.sqrt(shares), rows.outputs)
    if centers:
        for _ in range(2):  # Its rows, then its columns. Each output has a mean of its own.
            by_sample = kernel.reshape(len(shares), -1)
            kernel = (by_sample - _dot(shares, by_sample)[None]).reshape(kernel.shape).T
        # This lifts the zero eigenvalues that centring makes. No target has a part along them.
        same_output = jnp.tile(jnp.eye(rows.outputs, dtype=roots.dtype), (len(shares),) * 2)
        kernel += jnp.mean(jnp.diagonal(kernel) * roots**2) * same_output
    kernel, right = kernel * jnp.outer(roots, roots), roots * target.ravel()
    solution, *status = solve.damped(kernel, system.damping, right, system.epsilon)
    coefficients = (roots * solution).reshape(target.shape)
    if centers:  # The transpose of centring.
        coefficients -= shares[:, None] * coefficients.sum(0, keepdims=True)
    return Solution(rows.combine(coefficients, by_sample=is_float64), *status)


def _in_parameter_space(system: System, rows: jacobian.Jacobian, shares: jax.Array) -> Solution:
    """d − μp. Each device stores its part of X, which is smaller than XXᵀ would be."""
    mesh = rows.devices
    if rows.batching.microbatch_size is None and hardware.is_cpu():
        batching = dataclasses.replace(rows.batching, microbatch_size=_SAMPLES_IN_CACHE)
        rows = dataclasses.replace(rows, batching=batching)
    matrix, target = rows.map(lambda row, value: (real_vectors.of_tree(row), value))
    own_shares, target = weighting.own(shares, mesh), target.astype(shares.dtype)
    if system.local_energies is not None:
        matrix = weighting.center(matrix, own_shares, mesh.sum)
        target = weighting.own(_energy_target(system, rows, shares), mesh)
    roots = jnp.sqrt(own_shares)[:, None]
    matrix, target = jax.lax.collapse(roots[..., None] * matrix, 0, 2), (roots * target).ravel()
    if system.previous is not None:
        target -= system.momentum * _dot(matrix, real_vectors.of_tree(system.previous))
    metric, force = mesh.sum((_dot(matrix.T, matrix), _dot(target, matrix)))

    # Where X is singular, no product with Xᵀ follows to remove what the solve magnifies.
    def residual(step: jax.Array) -> jax.Array:
        return mesh.sum(_dot(target - _dot(matrix, step), matrix))

    solution, *status = solve.damped(metric, system.damping, force, system.epsilon, residual)
    return Solution(real_vectors.to_tree(solution, leaves.trainable(system.params)), *status)


def take(model: Model, batching: Batching, system: System) -> Solution:
    params, samples, weights, *_ = system
    mesh, trainable = devices.find(batching.axis_name, system), leaves.trainable(params)
    dtype = trees.real_dtype(trainable)
    damping, momentum = (jnp.asarray(x, dtype) for x in (system.damping, system.momentum))
    shares = weighting.shares(weights, len(batches.rows(samples)[0]), mesh, dtype)
    rows = jacobian.of_model(model, params, samples, weights, mesh, batching)
    is_tall = real_vectors.size(trainable) < len(shares) * rows.outputs
    direction, failed, fell_back = (_in_parameter_space if is_tall else _in_sample_space)(
        system._replace(damping=damping, momentum=momentum), rows, shares
    )
    if system.previous is not None:
        direction = trees.add(direction, system.previous, momentum)

    # Traced arguments could not be checked before.
    valid = ~failed & (damping > 0) & (momentum >= 0) & (momentum < 1)
    for leaf in jax.tree.leaves(trees.cast_like(direction, trainable)):
        valid &= jnp.isfinite(leaf).all()
    # Every device has solved the same system, but only a collective shows that in the types.
    return Solution(direction, *(mesh.max(jnp.stack([~valid, fell_back]).astype(jnp.int32)) > 0))
