"""Rules for operations that only move entries."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from optax_sam._factored import lazy, low_rank
from optax_sam._factored.layout import Unfactorable
from optax_sam._factored.lazy import Dense, Lazy, Value
from optax_sam._factored.low_rank import Move
from optax_sam._factored.rules.lookups import sparse_rows
from optax_sam._factored.rules.site import Site, as_summand, rule, unchanged


@rule("reshape", "squeeze", "expand_dims", "broadcast_in_dim")
def _reshape(site: Site, value: Lazy, *_: Value) -> Lazy:
    if site.params.get("dimensions") and site.equation.primitive.name == "reshape":
        value = transpose(value, site.params["dimensions"])
    broadcast = list(site.params.get("broadcast_dimensions", ()))
    if math.prod(site.shape) != math.prod(value.shape) or broadcast != sorted(broadcast):
        raise site.needs_dense()
    return value.map(lambda x: x.reshape(site.shape), unchanged, shape=site.shape)


def transpose(value: Lazy, permutation: Sequence[int]) -> Lazy:
    return value.map(
        lambda x: x.transpose(permutation),
        lambda term: low_rank.transpose(term, value.shape, permutation),
        shape=tuple(value.shape[axis] for axis in permutation),
    )


def arranged(value: Lazy, order: Sequence[int], shape: tuple[int, ...]) -> Lazy:
    return transpose(value, order).map(lambda x: x.reshape(shape), unchanged, shape=shape)


@rule("transpose")
def _transpose(site: Site, value: Lazy) -> Lazy:
    return transpose(value, site.params["permutation"])


def _along(value: Lazy, axis: int, move: Move) -> Lazy:
    if move.size == 0:
        raise Unfactorable("it is empty")
    return value.map(
        lambda x: move.apply(x, axis),
        lambda term: low_rank.along_axis(term, value.shape, axis, move),
        shape=(*value.shape[:axis], move.size, *value.shape[axis + 1 :]),
    )


def _slice_axis(value: Lazy, axis: int, start: int, stop: int, step: int = 1) -> Lazy:
    size = len(range(start, stop, step))
    if size == value.shape[axis]:
        return value

    def cut(x: jax.Array, along: int) -> jax.Array:
        return jax.lax.slice_in_dim(x, start, stop, step, along)

    return _along(value, axis, Move(cut, size, offset=-start, step=step))


def _pad_axis(value: Lazy, axis: int, widths: tuple[int, int, int], size: int) -> Lazy:
    def pad(x: jax.Array, along: int) -> jax.Array:
        config = [widths if a == along else (0, 0, 0) for a in range(x.ndim)]
        return jax.lax.pad(x, jnp.zeros((), x.dtype), config)

    move = Move(pad, size, stretch=widths[2] + 1, offset=widths[0])
    return _along(value, axis, move) if any(widths) else value


@rule("slice")
def _slice(site: Site, value: Lazy) -> Lazy | jax.Array:
    is_small = 2 * math.prod(site.shape) <= math.prod(value.shape)
    steps = site.params["strides"] or [1] * len(value.shape)
    bounds = zip(site.params["start_indices"], site.params["limit_indices"], steps, strict=True)
    for axis, (start, stop, step) in enumerate(bounds):
        value = _slice_axis(value, axis, start, stop, step)
    # A few rows, as of position embeddings, are as cheap dense, and the rest can stay factored.
    return (
        lazy.to_array(value) if is_small and lazy.entries(value) >= math.prod(site.shape) else value
    )


@rule("split")
def _split(site: Site, value: Lazy) -> list[Lazy]:
    sizes = [int(size) for size in site.params["sizes"]]
    axis = site.params["axis"]
    return [
        _slice_axis(value, axis, sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes))
    ]


@rule("unstack")
def _unstack(site: Site, value: Lazy) -> list[Lazy]:
    axis = site.params["axis"]
    slices = [_slice_axis(value, axis, i, i + 1) for i in range(value.shape[axis])]
    return [x.map(lambda x: x.reshape(site.shape), unchanged, shape=site.shape) for x in slices]


@rule("stack")
def _stack(site: Site, *values: Value) -> Lazy:
    """Stacks the factors of lazy arrays of equal structure, so that a `scan` can run over them."""
    lazies = [x for x in values if isinstance(x, Lazy)]
    alike = [x.anonymous for x in lazies]
    types = [jax.tree.map(lambda a: (a.shape, a.dtype), x) for x in alike]
    scaled = any(summand.coefficient is not None for x in lazies for summand in x.shared)
    if len(lazies) < len(values) or scaled or any(x != types[0] for x in types):
        raise site.needs_dense()
    stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *alike).map(
        lambda x: x,
        low_rank.stack,
        shape=(len(values), *alike[0].shape),
        origins=frozenset().union(*(x.origins for x in lazies)),
        too_large=lazies[0].too_large,
    )
    order = list(range(1, len(site.shape)))
    order.insert(site.params["axis"], 0)
    return transpose(stacked, order)


@rule("rev")
def _reverse(site: Site, value: Lazy) -> Lazy:
    for axis in site.params["dimensions"]:
        size = value.shape[axis]
        value = _along(value, axis, Move(jnp.flip, size, stretch=-1, offset=size - 1))
    return value


@rule("pad")
def _pad(site: Site, value: Value, fill: Value) -> Lazy:
    if not (isinstance(fill, Dense) and fill.is_zero):
        raise site.needs_dense()
    config = site.params["padding_config"]
    if isinstance(value, Dense):  # The gradient of `table[:n]`, as for position embeddings.
        if len(config) < 2 or min(config[0]) < 0 or any(map(any, config[1:])):
            raise Unfactorable("")
        low, _, gap = config[0]
        return sparse_rows(site, low + (gap + 1) * jnp.arange(len(value.array)), value.array)
    assert isinstance(value, Lazy)
    for axis, widths in enumerate(config):
        value = _pad_axis(value, axis, widths, site.shape[axis])
    return lazy.weigh(value)


@rule("concatenate")
def _concatenate(site: Site, *values: Value) -> Lazy:
    axis, start, padded = site.params["dimension"], 0, []
    for value in values:
        widths = start, site.shape[axis] - start - value.shape[axis], 0
        summand = as_summand(site, value, value.shape)
        padded.append(_pad_axis(summand, axis, widths, site.shape[axis]))
        start += value.shape[axis]
    return lazy.weigh(functools.reduce(lazy.add, padded))
