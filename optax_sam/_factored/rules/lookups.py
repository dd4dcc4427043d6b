"""Rules for looking rows up in a table, and for the gradient of that."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from optax_sam._factored import layout as layouts
from optax_sam._factored import lazy, low_rank, products
from optax_sam._factored.layout import Unfactorable
from optax_sam._factored.lazy import Dense, Lazy, Value
from optax_sam._factored.rules.site import Site, as_summand, rule


def _lookup_rows(site: Site, indices: Any, height: int) -> jax.Array:
    """Returns flat row indices. They are clipped, unless the mode drops those out of range."""
    indices = jnp.ravel(indices[..., 0])
    if jnp.iinfo(indices.dtype).bits < 32 or jnp.issubdtype(indices.dtype, jnp.unsignedinteger):
        indices = indices.astype(int)
    clips = site.params["mode"] == jax.lax.GatherScatterMode.CLIP
    if site.equation.primitive.name == "gather":
        clips = site.params["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP
    return jnp.clip(indices, 0, height - 1) if clips else indices


def _looks_up_rows(site: Site, index_rank: int, table_rank: int) -> bool:
    """Whether a gather or a scatter of whole rows is laid out as for `table[indices]`."""
    window, dropped, indexed, *batching = map(tuple, site.params["dimension_numbers"])
    trailing = tuple(range(index_rank - 1, index_rank - 1 + table_rank - len(dropped)))
    # A mapped `dynamic_slice` indexes the other axes too, where whole rows can only start at 0.
    strays = len(indexed) > 1 and site.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
    laid_out = window == trailing and dropped in ((), (0,)) and indexed[:1] == (0,)
    return table_rank > 1 and laid_out and not strays and not any(batching)


@rule("gather")
def _gather(site: Site, table: Value, indices: Value) -> jax.Array:
    if not (isinstance(table, Lazy) and isinstance(indices, Dense)):
        raise site.needs_dense()
    whole_rows = (1, *table.shape[1:])
    if tuple(site.params["slice_sizes"]) != whole_rows or not _looks_up_rows(
        site, jnp.ndim(indices.array), len(table.shape)
    ):
        raise site.needs_dense()
    rows = _lookup_rows(site, indices.array, table.shape[0])
    out = products.apply_to_summands(
        table,
        lambda x: site.run(x, indices.array, fill_value=0),
        lambda term: products.take_rows(term, table.shape, rows).reshape(site.shape),
        site.dtype,
    )
    if site.params["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP:
        return out
    found = ((rows >= 0) & (rows < table.shape[0])).reshape(-1, *[1] * (len(table.shape) - 1))
    fill = jnp.asarray(site.params["fill_value"], site.dtype)
    return jnp.where(found, out.reshape(-1, *table.shape[1:]), fill).reshape(site.shape)


def _scatter_factors(site: Site, updates: Lazy, indices: jax.Array) -> jax.Array:
    """The gradient of a kernel that `take` spreads over a larger matrix, as under a symmetry.

    Only the right factor is scattered, and the result serves every feature of the left factor.
    """
    window, dropped, indexed, *batching = map(tuple, site.params["dimension_numbers"])
    features = [updates.shape[axis] for axis in window]
    others = [size for axis, size in enumerate(site.shape) if axis not in indexed]
    if len(indexed) != 1 or dropped != indexed or features != others or any(batching):
        raise site.needs_dense()
    count, height = math.prod(features), site.shape[indexed[0]]
    order = [*window, *products.free_axes(len(updates.shape), window)]
    rows = _lookup_rows(site, indices, height)

    def of_term(term: low_rank.LowRank) -> jax.Array:
        term = low_rank.balance(low_rank.canonical(low_rank.transpose(term, updates.shape, order)))
        own, places = layouts.by_axis(term.layout, (count, len(rows)))
        width = term.width("right")
        fits = {x.side for x in own} == {"left"} and term.width("stack") == 1
        if term.has_indices or not fits or 2 * updates.rank * (width + height) > count * width:
            raise site.needs_dense()
        left_first = sorted(range(len(places)), key=lambda i: places[i].side)
        at = rows.reshape([x.size for x in places]).transpose(left_first).reshape(-1, width)
        right = term.factor("right")[0] * term.scales[0].astype(term.dtype)
        zeros = jnp.zeros((term.rank, height), term.dtype)
        options: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}
        sums = jax.vmap(lambda at: zeros.at[:, at].add(right, **options))(at)
        left = term.factor("left").reshape(term.rank, count, -1)
        left = jnp.where(((at >= 0) & (at < height)).any(1)[None, None], left, 0)
        out = jnp.einsum("rfg,grk->fk", left, sums, precision=products.HIGHEST)
        return jnp.moveaxis(out.reshape(*features, height), -1, indexed[0])

    def of_array(x: jax.Array) -> jax.Array:
        return site.run(jnp.zeros(site.shape, site.dtype), indices, x)

    return products.apply_to_summands(updates, of_array, of_term, site.dtype)


@rule("scatter-add", "scatter_add")
def _scatter_add(site: Site, table: Value, indices: Value, updates: Value) -> Lazy | jax.Array:
    if isinstance(table, Dense) and isinstance(indices, Dense) and isinstance(updates, Lazy):
        return table.array + _scatter_factors(site, updates, indices.array)
    if not (isinstance(indices, Dense) and isinstance(updates, Dense)):
        raise site.needs_dense()
    index_rank = jnp.ndim(indices.array)
    window = updates.shape[index_rank - 1 :]
    if window not in (site.shape[1:], (1, *site.shape[1:])) or not _looks_up_rows(
        site, index_rank, len(site.shape)
    ):
        raise Unfactorable("it is indexed other than by whole rows")
    rows = sparse_rows(site, _lookup_rows(site, indices.array, site.shape[0]), updates.array)
    return lazy.weigh(lazy.add(as_summand(site, table, site.shape), rows))


def sparse_rows(site: Site, indices: jax.Array, rows: jax.Array) -> Lazy:
    """A table of zeros, but for `rows` at those of `indices` that are in range."""
    if site.makes_activation:
        raise Unfactorable("")
    if not jnp.size(rows) * math.prod(site.shape):
        raise Unfactorable("it is empty")
    height, width = site.shape[0], math.prod(site.shape[1:])
    layout = layouts.of_matrices(1, height, width)
    indices, rows = indices.reshape(1, -1, 1), jnp.reshape(rows, (1, -1, width))
    term = low_rank.of_rows(indices, rows, (indices >= 0) & (indices < height), layout)
    value = lazy.weigh(Lazy((), (term,), site.shape, site.dtype, frozenset([site.origin])))
    site.require_start(value.too_large)
    return value
