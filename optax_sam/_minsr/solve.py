"""The damped solve with a kernel that rounding may have made indefinite."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from optax_sam._base import trees

# What is within this many machine epsilons of the kernel's scale is taken for rounding error.
_NOISE = 4
_REFINEMENTS, _SETTLED = 3, 1e-3


def damped(
    kernel: jax.Array,
    damping: trees.Scalar,
    target: jax.Array,
    epsilon: float,
    residual: Callable[[jax.Array], jax.Array] | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Solves `(kernel + damping I) x = target`, and tells if that failed or gave up Cholesky.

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
