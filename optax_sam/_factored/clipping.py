"""The sum of pieces that are each scaled down to a limit on their norm.

No piece moves the sum by more than the limit, because what is added is always what was measured.
Factors are measured and multiplied without rounding their entries. Where they cancel, a product
of them could round to more than their norm, so that piece is multiplied out and measured again.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from optax_sam._base import trees
from optax_sam._base.trees import PyTree
from optax_sam._factored import lazy, norms, redo, reductions
from optax_sam._factored.lazy import Lazy, is_lazy
from optax_sam._factored.reductions import per_piece

Shrink = tuple[jax.Array, jax.Array]


def _shrink(norm: jax.Array, limit: jax.Array) -> Shrink:
    """Two numbers whose product, which might underflow, is `min(1, limit / norm)`."""
    clips = (norm > limit) & (norm < jnp.inf)
    size = jnp.where(clips, norm, 1)
    first = 1 / trees.as_divisor(trees.power_of_two(size))
    # A norm below the least normal number reads as 0, and must not pass a limit of 0.
    return first, jnp.where(clips | (limit == 0), limit, 1) / (size * first)


def _shrunk(x: jax.Array, shrink: Shrink, adds: jax.Array) -> jax.Array:
    """The pieces of `x` scaled down, and zeros for those that add nothing, even if NaN."""
    x = trees.widen(x)
    first, second = (per_piece(factor, x).astype(x.dtype) for factor in shrink)
    return jnp.where(per_piece(adds, x), x, 0) * first * second


def _sum(value: Any, shrink: Shrink, adds: jax.Array) -> jax.Array:
    if not is_lazy(value):
        return _shrunk(value, shrink, adds).sum(0)
    shared = [p._replace(coefficient=_shrunk(p.coefficient, shrink, adds)) for p in value.shared]
    terms = [term.replace(scales=_shrunk(term.scales, shrink, adds)) for term in value.terms]
    value = value.replace(shared=tuple(shared), terms=tuple(terms))
    return reductions.lazy_sum(value, jnp.ones(len(adds), jnp.float32), exact=True)


def _sums(values: list[Any], starts: list[Any], shrink: Shrink, adds: jax.Array) -> list[jax.Array]:
    sums = [_sum(value, shrink, adds) for value in values]
    return [x if start is None else start + x for start, x in zip(starts, sums, strict=True)]


def _for_each(fn: Any, value: Any, count: int) -> Any:
    return jax.vmap(fn, (lazy.piece_axes(value),), axis_size=count)(value)


@jax.custom_jvp
def _clipped_sum(
    leaves: list[Any], limit: jax.Array, onto: list[Any], counted: jax.Array
) -> list[jax.Array]:
    count = len(counted)
    starts = {
        kind: [start for x, start in zip(leaves, onto, strict=True) if is_lazy(x) == kind]
        for kind in (True, False)
    }
    lazies = [reductions.balance_pieces(x, count, finite=True) for x in leaves if is_lazy(x)]
    # A barrier keeps XLA from computing an array twice, with different rounding.
    arrays = [jax.lax.optimization_barrier(x) for x in leaves if not is_lazy(x)]
    of_arrays = jax.vmap(trees.norm, axis_size=count)(arrays).astype(limit.dtype)
    estimates = [_for_each(norms.estimate, x, count) for x in lazies]
    found = jax.vmap(norms.combine)([norms.FactoredNorm(of_arrays, of_arrays), *estimates])
    norm, doubts = found.norm, found.is_doubtful & counted

    def add_densely(so_far: tuple[jax.Array, PyTree], place: jax.Array) -> tuple[jax.Array, PyTree]:
        pieces: list[Lazy] = lazy.map_pieces(redo.take(place), lazies)
        dense = jax.lax.optimization_barrier([lazy.wide_array(x, exact=True) for x in pieces])
        own = trees.norm([redo.take(place)(of_arrays), dense])
        shrink, adds = _shrink(own, redo.take(place)(limit)), jnp.isfinite(own)
        sums = jax.tree.map(lambda s, x: s + _shrunk(x[None], shrink, adds)[0], so_far[1], dense)
        return jax.lax.dynamic_update_index_in_dim(so_far[0], own, place, 0), sums

    shrink, adds = _shrink(norm, limit), counted & jnp.isfinite(norm)
    lazy_sums = _sums(lazies, starts[True], shrink, adds & ~doubts)
    if any(map(norms.can_cancel, lazies)):
        norm, lazy_sums = redo.each(doubts, add_densely, (norm, lazy_sums))
        shrink, adds = _shrink(norm, limit), counted & jnp.isfinite(norm)
    sums = {True: iter(lazy_sums), False: iter(_sums(arrays, starts[False], shrink, adds))}
    return [next(sums[is_lazy(x)]) for x in leaves]


def _smooth_sum(
    leaves: list[Any], limit: jax.Array, onto: list[Any], counted: jax.Array
) -> list[jax.Array]:
    """The same sum up to rounding, in a form that can be differentiated."""
    count = len(counted)
    leaves = [reductions.balance_pieces(x, count, finite=True) if is_lazy(x) else x for x in leaves]
    by_leaf = [_for_each(norms.norm if is_lazy(x) else trees.norm, x, count) for x in leaves]
    norm = jax.vmap(trees.norm)(by_leaf).astype(limit.dtype)
    return _sums(leaves, onto, _shrink(norm, limit), counted & jnp.isfinite(norm))


@_clipped_sum.defjvp
def _tangent(primals: Any, tangents: Any) -> tuple[list[jax.Array], list[jax.Array]]:
    smooth = functools.partial(_smooth_sum, counted=primals[3])
    return _clipped_sum(*primals), jax.jvp(smooth, primals[:3], tangents[:3])[1]


def clipped_sum(tree: PyTree, limit: jax.Array, counted: jax.Array, onto: PyTree = None) -> PyTree:
    """The sum of the counted pieces, each of norm at most its `limit`, over all leaves.

    A piece whose norm is not finite adds nothing. To add the result `onto` a running sum here
    spares a table of zeros for each embedding.
    """
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_lazy)
    limit = limit.astype(trees.real_dtype([limit, *(jnp.zeros((), x.dtype) for x in leaves)]))
    starts = [None] * len(leaves) if onto is None else jax.tree.leaves(onto)
    return jax.tree.unflatten(structure, _clipped_sum(leaves, limit, starts, counted))
