"""The sum of examples that are each scaled down to a limit on their norm.

No example moves the sum by more than the limit, because what is added is always what was measured.
Factors are measured and multiplied without rounding their entries. Where they cancel, a product
of them could round to more than their norm, so that example is multiplied out and measured again.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from optax_sam._base import trees
from optax_sam._base.trees import PyTree
from optax_sam._factored import dense_norms, lazy, norms, redo, reductions
from optax_sam._factored.lazy import is_lazy
from optax_sam._factored.reductions import per_example

Shrink = tuple[jax.Array, jax.Array]
_LARGE = 2**22


def _shrink(norm: jax.Array, limit: jax.Array) -> Shrink:
    """Two numbers whose product, which might underflow, is `min(1, limit / norm)`."""
    clips = (norm > limit) & (norm < jnp.inf)
    size = jnp.where(clips, norm, 1)
    first = 1 / trees.as_divisor(trees.power_of_two(size))
    # A norm below the least normal number reads as 0, and must not pass a limit of 0.
    return first, jnp.where(clips | (limit == 0), limit, 1) / (size * first)


def _shrunk(x: jax.Array, shrink: Shrink, adds: jax.Array) -> jax.Array:
    """The examples of `x` scaled down, and zeros for those that add nothing, even if NaN."""
    x = trees.widen(x)
    first, second = (per_example(factor, x).astype(x.dtype) for factor in shrink)
    return jnp.where(per_example(adds, x), x, 0) * first * second


def _sum(value: Any, shrink: Shrink, adds: jax.Array) -> jax.Array:
    ones = jnp.ones(len(adds), jnp.float32)
    if not is_lazy(value):
        return reductions.dense_sum(_shrunk(value, shrink, adds), ones)
    shared = [p._replace(coefficient=_shrunk(p.coefficient, shrink, adds)) for p in value.shared]
    terms = [term.replace(scales=_shrunk(term.scales, shrink, adds)) for term in value.terms]
    value = value.replace(shared=tuple(shared), terms=tuple(terms))
    return reductions.lazy_sum(value, ones, exact=True)


def _after(sums: list[jax.Array], value: Any) -> Any:
    """`value`, made to wait for the last large sum, so that they share room for their products.

    A CPU would hold all the products at once, and it ignores barriers when it orders its work.
    """
    large = [x for x in sums if x.size >= _LARGE]
    if not (large and is_lazy(value)):
        return value
    never = large[-1][(0,) * large[-1].ndim].real > jnp.inf
    return lazy.map_examples(lambda x: jnp.where(never, jnp.zeros_like(x), x), value)


def _sums(values: list[Any], starts: list[Any], shrink: Shrink, adds: jax.Array) -> list[jax.Array]:
    sums: list[jax.Array] = []
    for value, start in zip(values, starts, strict=True):
        total = _sum(_after(sums, value), shrink, adds)
        sums.append(total if start is None else start + total)
    return sums


def _norm(arrays: list[jax.Array]) -> jax.Array:
    return trees.rescaled_norm(jnp.array(dense_norms.of_each(arrays), trees.real_dtype(arrays)))


def _for_each(fn: Any, value: Any, count: int) -> Any:
    return jax.vmap(fn, (lazy.example_axes(value),), axis_size=count)(value)


@jax.custom_jvp
def _clipped_sum(
    leaves: list[Any], limit: jax.Array, onto: list[Any], counted: jax.Array
) -> list[jax.Array]:
    count = len(counted)
    starts = {
        kind: [start for x, start in zip(leaves, onto, strict=True) if is_lazy(x) == kind]
        for kind in (True, False)
    }
    lazies = [reductions.balance_examples(x, count, finite=True) for x in leaves if is_lazy(x)]
    # A barrier keeps XLA from computing an array twice, with different rounding.
    arrays = [jax.lax.optimization_barrier(x) for x in leaves if not is_lazy(x)]
    of_arrays = jax.vmap(_norm, axis_size=count)(arrays).astype(limit.dtype)
    estimates = [_for_each(norms.estimate, x, count) for x in lazies]
    found = jax.vmap(norms.combine)([norms.FactoredNorm(of_arrays, of_arrays), *estimates])
    norm, cancelling = found.norm, found.cancels & counted

    def add_densely(state: PyTree, step: jax.Array) -> PyTree:
        """An example's first step measures it and its second adds it, so no leaf need be kept."""
        norm, measured, sums = state
        place, is_second = step // 2, step % 2 == 1
        own = redo.take(place)(norm)
        first, second = _shrink(own, redo.take(place)(limit))
        sizes: list[jax.Array] = []
        added: list[jax.Array] = []
        for x, total, before in zip(
            lazy.map_examples(redo.take(place), lazies), sums, measured, strict=True
        ):
            dense = jax.lax.optimization_barrier(lazy.wide_array(_after(added, x), exact=True))
            sizes.append(size := trees.rescaled_norm(dense).astype(norm.dtype))
            # An accelerator may round the same product differently the second time.
            shrink = first, second * jnp.where(size > before, before / size, 1)
            adds = is_second & jnp.isfinite(own) & jnp.isfinite(size)
            added.append(total + _shrunk(dense[None], shrink, adds)[0])
        found = trees.rescaled_norm(jnp.stack([redo.take(place)(of_arrays), *sizes]))
        norm = jax.lax.dynamic_update_index_in_dim(norm, jnp.where(is_second, own, found), place, 0)
        return norm, sizes, added

    shrink, adds = _shrink(norm, limit), counted & jnp.isfinite(norm)
    lazy_sums = _sums(lazies, starts[True], shrink, adds & ~cancelling)
    if any(map(norms.can_cancel, lazies)):
        start = norm, [jnp.zeros((), norm.dtype)] * len(lazies), lazy_sums
        norm, _, lazy_sums = redo.each(jnp.repeat(cancelling, 2), add_densely, start)
        shrink, adds = _shrink(norm, limit), counted & jnp.isfinite(norm)
    sums = {True: iter(lazy_sums), False: iter(_sums(arrays, starts[False], shrink, adds))}
    return [next(sums[is_lazy(x)]) for x in leaves]


def _smooth_sum(
    leaves: list[Any], limit: jax.Array, onto: list[Any], counted: jax.Array
) -> list[jax.Array]:
    """The same sum up to rounding, in a form that can be differentiated."""
    count = len(counted)
    leaves = [
        reductions.balance_examples(x, count, finite=True) if is_lazy(x) else x for x in leaves
    ]
    by_leaf = [_for_each(norms.norm if is_lazy(x) else trees.norm, x, count) for x in leaves]
    norm = jax.vmap(trees.norm)(by_leaf).astype(limit.dtype)
    return _sums(leaves, onto, _shrink(norm, limit), counted & jnp.isfinite(norm))


@_clipped_sum.defjvp
def _tangent(primals: Any, tangents: Any) -> tuple[list[jax.Array], list[jax.Array]]:
    smooth = functools.partial(_smooth_sum, counted=primals[3])
    return _clipped_sum(*primals), jax.jvp(smooth, primals[:3], tangents[:3])[1]


def clipped_sum(tree: PyTree, limit: jax.Array, counted: jax.Array, onto: PyTree = None) -> PyTree:
    """The sum of the counted examples, each of norm at most its `limit`, over all leaves.

    An example whose norm is not finite adds nothing. To add the result `onto` a running sum here
    spares a table of zeros for each embedding.
    """
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_lazy)
    limit = limit.astype(trees.real_dtype([limit, *(jnp.zeros((), x.dtype) for x in leaves)]))
    starts = [None] * len(leaves) if onto is None else jax.tree.leaves(onto)
    return jax.tree.unflatten(structure, _clipped_sum(leaves, limit, starts, counted))
