"""Inner products of every example with every other."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from optax_sam._base import hardware, trees, varying
from optax_sam._base.trees import PyTree
from optax_sam._factored import lazy, norms, reductions
from optax_sam._factored.lazy import Lazy, is_lazy
from optax_sam._factored.low_rank import LowRank

# What XLA's GPU program moves for each entry of a dense gradient that goes into a Gram matrix.
_BYTES_PER_DENSE_ENTRY = 96


def gram_objection(partners: int, value: Lazy) -> str:
    """Why factors are too slow for inner products with `partners` other examples, or "" if not.

    Two examples' inner product costs rank² times the factors' widths, or one dense pass. On an
    accelerator such products are cheap, and writing, moving and storing a dense gradient is not.
    """
    size, products = math.prod(value.shape), value.rank * lazy.entries(value)
    pays = products <= 4 * size
    if not hardware.is_cpu():
        stack = max((term.width("stack") for term in value.terms), default=1)
        bytes_per_pair = 2 * products // lazy.OPERATIONS_PER_BYTE + 16 * stack * value.rank**2
        pays |= partners * bytes_per_pair <= _BYTES_PER_DENSE_ENTRY * size
    return (
        norms.needs_dense(value)
        if pays
        else f"pairs of factors of rank {value.rank} would cost more"
    )


def pair_bytes(results: PyTree) -> int:
    """The most bytes that `gram` needs for one pair of examples."""
    lazies = filter(is_lazy, jax.tree.leaves(results, is_leaf=is_lazy))
    sizes = [
        v.rank**2 * max(t.width("stack") for t in v.terms) * trees.wide_dtype(v.dtype).itemsize
        for v in lazies
        if v.terms
    ]
    return 2 * max(sizes, default=8)


def pair_operations(results: list[Any]) -> int:
    """The multiplications that `gram` needs for one pair of examples."""
    return sum(x.rank * lazy.entries(x) if is_lazy(x) else x.size for x in results)


def _count(value: Lazy) -> int:
    return len(value.terms[0].scales if value.terms else value.shared[0].coefficient)  # type: ignore[arg-type]


def for_gram(values: list[Any]) -> list[Any]:
    """Prepares the results of `drop_examples` for `gram`: balances lazy ones, flattens the rest."""
    # With more than one axis to sum over, XLA would transpose a copy of one operand.
    return [
        reductions.balance_examples(x, _count(x)) if is_lazy(x) else x.reshape(len(x), x[0].size)
        for x in values
    ]


def _lazy_gram(rows: list[Lazy], columns: list[Lazy], dtype: Any) -> jax.Array:
    def against_columns(row: list[Lazy]) -> jax.Array:
        def entry(column: list[Lazy]) -> jax.Array:
            products = map(norms.inner, trees.conj(row), column)
            return functools.reduce(jnp.add, [x.real.astype(dtype) for x in products])

        return jax.vmap(entry, (lazy.example_axes(columns),))(columns)

    matrix = jax.vmap(against_columns, (lazy.example_axes(rows),))(rows)
    if not any(map(norms.can_cancel, rows)):
        return matrix

    def is_doubtful(row: list[Lazy]) -> jax.Array:
        return norms.combine([norms.estimate(x, is_balanced=True) for x in row]).is_doubtful

    doubtful = jax.vmap(is_doubtful, (lazy.example_axes(rows),))(rows)
    estimates, rows, columns = jax.lax.stop_gradient((matrix, rows, columns))
    places = jnp.arange(len(doubtful), dtype=jnp.int32)

    def next_from(place: Any) -> jax.Array:
        return jnp.min(jnp.where(doubtful & (places >= place), places, len(places)))

    # Redoes a doubtful row with its example dense, so that cancellation occurs on one side only.
    def redo_row(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        place, so_far = state
        examples = lazy.map_examples(reductions.take(place), rows)
        dense = [lazy.balance(lazy.of_shared(lazy.wide_array(x, exact=True))) for x in examples]
        so_far = jax.lax.dynamic_update_index_in_dim(so_far, against_columns(dense), place, 0)
        return next_from(place + 1), so_far

    start = varying.over(varying.axes_of(doubtful), (next_from(0), estimates))
    _, redone = jax.lax.while_loop(lambda state: state[0] < len(places), redo_row, start)
    return _with_derivative_of(matrix, redone)


@jax.custom_jvp
def _with_derivative_of(estimate: jax.Array, value: jax.Array) -> jax.Array:
    """Returns `value` with the derivative of `estimate`, since `while_loop` has no reverse mode."""
    return value


_with_derivative_of.defjvp(lambda primals, tangents: (_with_derivative_of(*primals), tangents[0]))


def gram(rows: PyTree, columns: PyTree, dtype: Any) -> jax.Array:
    """The real inner products, over all leaves, of each of `rows` with each of `columns`."""

    def of_arrays(first: jax.Array, second: jax.Array) -> jax.Array:
        wide = trees.wide_dtype(first.dtype)
        return norms.exact_einsum("np,mp->nm", trees.conj(first), second, wide).real.astype(dtype)

    pairs = list(zip(*(jax.tree.leaves(x, is_leaf=is_lazy) for x in (rows, columns)), strict=True))
    blocks = [of_arrays(*pair) for pair in pairs if not is_lazy(pair[0])]
    if lazies := [pair for pair in pairs if is_lazy(pair[0])]:
        blocks.append(_lazy_gram([x for x, _ in lazies], [y for _, y in lazies], dtype))
    return functools.reduce(jnp.add, blocks)


def _difference(term: LowRank, other: LowRank) -> list[LowRank]:
    """`term - other`. Similar tokens are subtracted in the factors, where they cancel exactly."""
    if term.has_indices:
        return [term, other.replace(scales=-other.scales)]
    (a, b), (a0, b0) = (
        (t.factor("left"), t.factor("right") * t.scales.astype(t.dtype)) for t in (term, other)
    )

    def size(left: jax.Array, right: jax.Array) -> jax.Array:
        return jnp.abs(left).max(-1, keepdims=True) * jnp.abs(right).max(-1, keepdims=True)

    alike = size(a - a0, b) + size(a0, b - b0) < size(a, b) + size(a0, b0)
    term = term.replace(scales=jnp.ones_like(term.scales))
    return [
        term.replace(left=jnp.where(alike, a - a0, a), right=b),
        term.replace(left=a0, right=jnp.where(alike, b - b0, -b0)),
    ]


def subtract_rows(tree: PyTree, references: PyTree, chosen: jax.Array) -> PyTree:
    """Subtracts example `chosen[i]` of `references` from each example `i` of `tree`."""

    def subtract(value: Any, reference: Any) -> Any:
        reference = lazy.map_examples(lambda x: x[chosen], reference)
        if not is_lazy(value):
            return trees.widen(value) - trees.widen(reference)
        shared = tuple(
            summand._replace(coefficient=summand[1] - other[1])
            for summand, other in zip(value.shared, reference.shared, strict=True)
            if summand.coefficient is not None
        )
        pairs = zip(value.terms, reference.terms, strict=True)
        terms = tuple(term for pair in pairs for term in _difference(*pair))
        if not (shared or terms):  # Every example is the same, and so is its reference.
            shared = (value.shared[0]._replace(coefficient=jnp.zeros(len(chosen), value.dtype)),)
        return value.replace(shared=shared, terms=terms)

    return jax.tree.map(subtract, tree, references, is_leaf=is_lazy)
