"""The largest eigenpairs of a symmetric operator, by block Lanczos with thick restarts.

One start vector sees one direction of each eigenspace, so `k` vectors find repeated eigenvalues.
The rows of the basis are the `used` vectors that have been multiplied, then `k` that wait for
their turn, then zeros. Throughout, `H @ basis[i] == projection[:, i] @ basis` for `i < used`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_sam._base import checks, trees
from optax_sam.sharpness._landscape import while_loop

# In high dimension, a random vector is nearly an eigenvector of the identity plus a few large
# eigenvalues. So a small residual is not trusted before this many products for each value.
MIN_PRODUCTS_PER_VALUE = 6
# The share of noise in a given start vector, so that no direction is missing from it.
_NOISE_IN_START = 1e-2
# A given start may be an eigenvector whose value is no longer among the largest. So the search goes
# on until value `k + 1`, plus this many times its residual, is no higher than value `k`.
_RIVAL_MARGIN = 3

_dot = functools.partial(jnp.matmul, precision="highest")


class Krylov(NamedTuple):
    basis: jax.Array  # (capacity + k, dimension)
    projection: jax.Array  # (capacity + k, capacity)
    used: jax.Array
    products: jax.Array
    key: jax.Array
    values: jax.Array  # (k,)
    radius: jax.Array  # The largest magnitude of any Ritz value so far.
    finished: jax.Array


class Stopping(NamedTuple):
    tolerance: trees.Scalar
    epsilon: float
    max_products: int
    watch_rival: bool = False  # Whether to wait until no further eigenvalue can overtake.


def _in_place(step: Callable[..., Krylov]) -> Callable[..., Krylov]:
    """Compiles `step(state, ...)` so that the new state takes over the old one's memory."""
    plain, donating = jax.jit(step), jax.jit(step, donate_argnums=0)
    # Under vmap the new state may gain an axis, and then cannot reuse the old buffers.
    return lambda *x: (plain if any(map(checks.is_traced, jax.tree.leaves(x))) else donating)(*x)


def _orthogonalize(basis: jax.Array, vector: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The vector's components along the basis, and the rest. Projecting twice cuts rounding."""
    first = _dot(basis, vector)
    vector = vector - _dot(first, basis)
    second = _dot(basis, vector)
    return first + second, vector - _dot(second, basis)


def _random_direction(basis: jax.Array, key: jax.Array) -> jax.Array:
    noise = jax.random.normal(key, basis.shape[1:], basis.dtype)
    return trees.normalize(_orthogonalize(basis, noise)[1])


def _ritz_pairs(projection: jax.Array, used: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The eigenpairs within the used rows, largest first, padded with zeros."""
    capacity = projection.shape[1]
    live = jnp.arange(capacity) < used
    upper = jnp.triu(projection[:capacity])
    size = trees.norm(upper)
    matrix = trees.divide(upper + jnp.triu(upper, 1).T, size)
    # The scaled spectrum lies above -2, so the padding sorts last.
    padding = jnp.diag(jnp.where(live, 0, -2).astype(matrix.dtype))
    values, vectors = jnp.linalg.eigh(matrix + padding)
    return jnp.where(live, size * values[::-1], 0), jnp.where(live[None], vectors[:, ::-1], 0)


@functools.partial(jax.jit, static_argnames=("k", "capacity"))
def _start(like: jax.Array, given: jax.Array, key: jax.Array, k: int, capacity: int) -> Krylov:
    key, start_key = jax.random.split(key)

    def add_row(row: jax.Array, basis: jax.Array) -> jax.Array:
        vector = _random_direction(basis, jax.random.fold_in(start_key, row))
        if len(given):
            hint = trees.normalize(given[row])
            hint = jnp.where((row < len(given)) & trees.all_finite(hint), hint, 0)
            vector = trees.normalize(_orthogonalize(basis, hint + _NOISE_IN_START * vector)[1])
        return basis.at[row].set(vector)

    return Krylov(
        basis=jax.lax.fori_loop(0, k, add_row, jnp.zeros((capacity + k, like.size), like.dtype)),
        projection=jnp.zeros((capacity + k, capacity), like.dtype),
        used=jnp.zeros((), jnp.int32),
        products=jnp.zeros((), jnp.int32),
        key=key,
        values=jnp.zeros(k, like.dtype),
        radius=jnp.zeros((), like.dtype),
        finished=jnp.array(False),
    )


@_in_place
def _extend(state: Krylov, product: jax.Array, stopping: Stopping) -> Krylov:
    """Takes `H` times the first waiting row, and appends its new direction to the basis."""
    k, (rows, dimension) = len(state.values), state.basis.shape
    row, used, products = state.used + k, state.used + 1, state.products + 1
    reachable = min(dimension, rows)

    size = trees.norm(product)
    components, rest = _orthogonalize(state.basis, trees.divide(product, size))
    length = trees.norm(rest)
    # If nothing is new the basis spans an invariant subspace, and the search goes on elsewhere.
    breakdown = length <= jnp.finfo(length.dtype).eps
    direction = jax.lax.cond(
        breakdown,
        lambda: _random_direction(state.basis, jax.random.fold_in(state.key, products)),
        lambda: trees.divide(rest, length),
    )
    basis = state.basis.at[row].set(jnp.where(row < reachable, direction, 0))
    column = components.at[row].set(jnp.where(breakdown | (row >= reachable), 0, length))
    projection = state.projection.at[:, state.used].set(size * column)

    values, vectors = _ritz_pairs(projection, used)
    radius = jnp.maximum(state.radius, jnp.max(jnp.abs(values)))
    outside = _dot(jax.lax.dynamic_slice_in_dim(projection, used, k), vectors[:, : k + 1])
    residuals = jax.vmap(trees.norm, 1)(outside)
    # These residuals are predicted. The factor 0.9 leaves room for the measured ones to be larger.
    goal = jnp.maximum(
        0.9 * stopping.tolerance * jnp.abs(values[:k]), 2 * stopping.epsilon * radius
    )
    settled = jnp.all(residuals[:k] <= goal) & (products >= MIN_PRODUCTS_PER_VALUE * k)
    if len(values) > k:
        is_outranked = values[k] + _RIVAL_MARGIN * residuals[k] <= values[k - 1] + goal[-1]
        settled &= is_outranked | jnp.logical_not(stopping.watch_rival)
    finished = (
        settled | (used == reachable) | (products >= stopping.max_products) | ~jnp.isfinite(radius)
    )
    return Krylov(basis, projection, used, products, state.key, values[:k], radius, finished)


@_in_place
def _compress(state: Krylov) -> Krylov:
    """Makes room: keeps the best Ritz vectors, as the first rows, and the waiting rows."""
    k, (rows, capacity) = len(state.values), state.projection.shape
    kept = max(k, capacity // 3)
    values, vectors = _ritz_pairs(state.projection, state.used)
    rotation = jnp.zeros((kept + k, rows), vectors.dtype)
    rotation = rotation.at[:kept, :capacity].set(vectors[:, :kept].T)
    waiting = jnp.arange(k, dtype=state.used.dtype)
    rotation = rotation.at[kept + waiting, state.used + waiting].set(1)
    basis = state.basis.at[: kept + k].set(_dot(rotation, state.basis)).at[kept + k :].set(0)
    coupling = _dot(_dot(rotation[kept:], state.projection), vectors[:, :kept])
    block = jnp.concatenate([jnp.diag(values[:kept]), coupling])
    projection = jnp.zeros_like(state.projection).at[: kept + k, :kept].set(block)
    return state._replace(basis=basis, projection=projection, used=jnp.full_like(state.used, kept))


def largest_eigenpairs(
    multiply: Callable[[jax.Array], jax.Array],
    like: jax.Array,
    given: jax.Array,
    key: jax.Array,
    k: int,
    capacity: int,
    stopping: Stopping,
) -> Krylov:
    """Returns the final state, in which `basis[:k]` holds the eigenvectors of `values`.

    The search starts from the rows of `given`, which may be fewer than `k`.
    """
    if like.size < capacity + k:
        capacity = like.size  # The whole space fits, so there is never a restart.

    def fill_and_compress(state: Krylov) -> Krylov:
        full = while_loop(
            lambda state: ~state.finished & (state.used < capacity),
            lambda state: _extend(state, multiply(state.basis[state.used]), stopping),
            state,
        )
        return _compress(full)

    start = _start(like, given, key, k, capacity)
    return while_loop(lambda state: ~state.finished, fill_and_compress, start)
