"""The damped solve with a kernel that rounding may have made indefinite."""

import jax
import jax.numpy as jnp

# What is within this many machine epsilons of the kernel's scale is taken for rounding error.
_NOISE = 4


def damped(
    kernel: jax.Array, damping: jax.Array, target: jax.Array, epsilon: float
) -> tuple[jax.Array, jax.Array]:
    """Solves `(kernel + damping I) x = target`, and tells whether Cholesky had to be given up.

    `epsilon` is the relative precision to which the kernel was computed.
    """
    matrix = kernel + damping * jnp.eye(len(kernel), dtype=kernel.dtype)
    factor = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
    solution = jax.scipy.linalg.cho_solve((factor, True), target)
    # A pivot made of rounding error may happen to be positive, and give a finite wrong answer.
    sound = jnp.diagonal(factor) ** 2 > _NOISE * epsilon * jnp.diagonal(matrix)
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
    return jnp.where(solvable, solution, jnp.nan), falls_back
