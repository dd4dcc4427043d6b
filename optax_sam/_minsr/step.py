"""The step d = μp + Xᵀ(XXᵀ + λI)⁻¹(r − μXp), which minSR and Gauss-Newton share.

It equals μp + (XᵀX + λI)⁻¹Xᵀ(r − μXp), and the smaller of the two systems is solved.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_sam._base import devices, hardware, leaves, real_vectors, trees
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._loss import batch as batches
from optax_sam._loss.settings import Settings
from optax_sam._minsr import jacobian
from optax_sam._minsr.inputs import Model

# A pivot or eigenvalue below this many machine epsilons of the kernel's scale is rounding error.
_NOISE = 4
_REFINEMENTS, _SETTLED = 3, 1e-3  # The last refinement may change the solution by this share.
_dot = functools.partial(jnp.matmul, precision="highest")
_SAMPLES_IN_CACHE = 32  # On a CPU, a larger microbatch does not build the stored X faster.


def _solve(
    kernel: jax.Array,
    damping: trees.Scalar,
    target: jax.Array,
    epsilon: float,
    residual: Callable[[jax.Array], jax.Array] | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Solves `(kernel + damping I) x = target`, and returns `(x, failed, used_pseudo_inverse)`.

    `epsilon` is the relative precision to which the kernel was computed. `residual(x)` is
    `target - kernel @ x` without the kernel's rounding, by which the solution is refined.
    """
    matrix = kernel + damping * jnp.eye(len(kernel), dtype=kernel.dtype)
    factor = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
    solution = jax.scipy.linalg.cho_solve((factor, True), target)
    # A pivot made of rounding error may happen to be positive, and give a finite wrong answer.
    sound = jnp.diagonal(factor) ** 2 > _NOISE * epsilon * jnp.diagonal(matrix)
    if residual is not None:
        for _ in range(_REFINEMENTS):
            change = jax.scipy.linalg.cho_solve(
                (factor, True), residual(solution) - damping * solution
            )
            solution += change
        sound &= trees.norm(change) <= _SETTLED * trees.norm(solution)
    sound = sound.all() & jnp.isfinite(solution).all()
    solvable = jnp.isfinite(matrix).all() & jnp.isfinite(target).all()

    def pseudo_inverse() -> jax.Array:
        values, vectors = jnp.linalg.eigh(kernel)
        resolved = values > _NOISE * epsilon * values[-1]
        along = jnp.matmul(target, vectors, precision="highest")
        along = jnp.where(resolved, along / (values + damping), 0)
        return jnp.matmul(vectors, along, precision="highest")

    falls_back = solvable & ~sound
    solution = jax.lax.cond(falls_back, pseudo_inverse, lambda: solution)
    return solution, ~(solvable & jnp.isfinite(solution).all()), falls_back


class System(NamedTuple):
    params: PyTree
    samples: PyTree
    weights: jax.Array | None
    local_energies: jax.Array | None  # None for Gauss-Newton, where r is the model's outputs.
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
    columns = jnp.stack([energies.real, energies.imag][: rows.outputs], axis=1)
    columns = columns.astype(trees.real_dtype((columns, shares)))
    return 2 * jacobian.center(columns, shares).astype(shares.dtype)


def _in_sample_space(system: System, rows: jacobian.Jacobian, shares: jax.Array) -> Solution:
    """Solves the system in XXᵀ for d − μp, without storing X."""
    centers = system.local_energies is not None
    is_float64 = bool(system.epsilon <= jnp.finfo(jnp.float64).eps)
    if centers and not is_float64:  # float64 skips the shift, which doubles the factors' rank.
        rows = rows.shifted(shares)
    kernel, values = rows.kernel_and_values()
    target = _energy_target(system, rows, shares) if centers else values.astype(shares.dtype)
    if system.previous is not None:
        explained = rows.times(rows.devices.local(system.previous))
        target -= system.momentum * (jacobian.center(explained, shares) if centers else explained)

    roots = jnp.repeat(jnp.sqrt(shares), rows.outputs)
    if centers:
        for _ in range(2):  # Centres the kernel's rows, then its columns, each output apart.
            by_sample = kernel.reshape(len(shares), -1)
            kernel = (by_sample - _dot(shares, by_sample)[None]).reshape(kernel.shape).T
        # This lifts the zero eigenvalues that centring makes. No target has a component along them.
        same_output = jnp.tile(jnp.eye(rows.outputs, dtype=roots.dtype), (len(shares),) * 2)
        kernel += jnp.mean(jnp.diagonal(kernel) * roots**2) * same_output
    kernel, right = kernel * jnp.outer(roots, roots), roots * target.ravel()
    solution, *status = _solve(kernel, system.damping, right, system.epsilon)
    coefficients = (roots * solution).reshape(target.shape)
    if centers:  # The transpose of centring.
        coefficients -= shares[:, None] * coefficients.sum(0, keepdims=True)
    return Solution(rows.combine(coefficients, by_sample=is_float64), *status)


def _in_parameter_space(system: System, rows: jacobian.Jacobian, shares: jax.Array) -> Solution:
    """Solves the system in XᵀX for d − μp. X is smaller than XXᵀ here, so each device stores its
    own rows of X."""
    mesh = rows.devices
    if rows.settings.microbatch_size is None and hardware.is_cpu():
        settings = dataclasses.replace(rows.settings, microbatch_size=_SAMPLES_IN_CACHE)
        rows = dataclasses.replace(rows, settings=settings)
    matrix, target = rows.map(lambda row, value: (real_vectors.of_tree(row), value))
    own_shares, target = jacobian.own(shares, mesh), target.astype(shares.dtype)
    if system.local_energies is not None:
        matrix = jacobian.center(matrix, own_shares, mesh.sum)
        target = jacobian.own(_energy_target(system, rows, shares), mesh)
    roots = jnp.sqrt(own_shares)[:, None]
    matrix, target = jax.lax.collapse(roots[..., None] * matrix, 0, 2), (roots * target).ravel()
    if system.previous is not None:
        target -= system.momentum * _dot(matrix, real_vectors.of_tree(system.previous))
    metric, force = mesh.sum((_dot(matrix.T, matrix), _dot(target, matrix)))

    # The solve magnifies rounding in X's null space, and no product with Xᵀ follows to remove that
    # error. So the solution is refined against X itself.
    def residual(step: jax.Array) -> jax.Array:
        return mesh.sum(_dot(target - _dot(matrix, step), matrix))

    solution, *status = _solve(metric, system.damping, force, system.epsilon, residual)
    return Solution(real_vectors.to_tree(solution, leaves.trainable(system.params)), *status)


def take(model: Model, settings: Settings, system: System) -> Solution:
    params, samples, weights, *_ = system
    mesh, trainable = devices.find(settings.axis_name, system), leaves.trainable(params)
    dtype = trees.real_dtype(trainable)
    damping, momentum = (jnp.asarray(x, dtype) for x in (system.damping, system.momentum))
    shares = jacobian.shares(weights, len(batches.rows(samples)[0]), mesh, dtype)
    rows = jacobian.of_model(model, params, samples, weights, mesh, settings)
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
    # The flags are equal on all devices, but JAX types them as replicated only after a collective.
    return Solution(direction, *(mesh.max(jnp.stack([~valid, fell_back]).astype(jnp.int32)) > 0))
