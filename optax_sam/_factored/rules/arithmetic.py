"""Rules for sums, scalings, casts and choices."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import trees
from optax_sam._factored import lazy, low_rank, products
from optax_sam._factored.layout import Unfactorable
from optax_sam._factored.lazy import Dense, Lazy, Shared, Value
from optax_sam._factored.low_rank import LowRank
from optax_sam._factored.rules import entrywise
from optax_sam._factored.rules.site import Site, as_summand, rule, scalar_of, unchanged


@rule("add", "add_any", "sub")
def add(site: Site, first: Value, second: Value) -> Value:
    if site.makes_activation:  # Kept lazy, a difference would cancel later and less exactly.
        raise Unfactorable("it is added to an array that differs between examples")
    first, second = (as_summand(site, value, site.shape) for value in (first, second))
    if site.equation.primitive.name == "sub":
        second = _negate(site, second)
    return lazy.weigh(lazy.add(first, second))


@rule("neg")
def _negate(site: Site, value: Lazy) -> Lazy:
    return lazy.scale(value, jnp.asarray(-1, value.dtype), varies=False)


def _scaled(site: Site, value: Value, factor: jax.Array, varies: bool) -> Value:
    if isinstance(value, Dense):  # Keeps one copy of a shared matrix, not one for each example.
        site.require_start()
        value = _as_operand(site, value).replace(origins=frozenset([site.origin]))
    return lazy.scale(_as_operand(site, value), factor, varies)


def _can_be_scaled(site: Site, value: Value, by: Value) -> bool:
    if scalar_of(by) is None:
        return False
    if not isinstance(value, Dense):
        return True
    # A broadcast number stays dense, unless it is zero: that may be an unused weight's gradient.
    is_matrix = jnp.ndim(value.array) > 1 and (value.fill is None or value.is_zero)
    return is_matrix and not value.varies and value.shape == site.shape


@rule("mul")
def multiply(site: Site, first: Value, second: Value) -> Value:
    for value, factor in ((first, second), (second, first)):
        if isinstance(factor, Dense) and _can_be_scaled(site, value, factor):
            return _scaled(site, value, jnp.asarray(scalar_of(factor)), factor.varies)
    if isinstance(first, Dense) and isinstance(second, Dense):
        raise Unfactorable("")
    return entrywise.multiply(site, first, second)


def _as_operand(site: Site, value: Value) -> Lazy:
    if isinstance(value, Dense) and not value.varies and value.shape == site.shape:
        value = lazy.of_shared(jnp.asarray(value.array))
    if not (isinstance(value, Lazy) and (value.shape, value.dtype) == (site.shape, site.dtype)):
        raise Unfactorable(lazy.ENTRY_BY_ENTRY)
    return value


@rule("div")
def _divide(site: Site, value: Value, divisor: Value) -> Value:
    if isinstance(divisor, Dense) and _can_be_scaled(site, value, divisor):
        return _scaled(site, value, 1 / trees.widen(scalar_of(divisor)), divisor.varies)
    if isinstance(value, Dense) and isinstance(divisor, Dense):
        raise Unfactorable("")
    return entrywise.divide(site, value, divisor)


@rule("reduce_sum")
def _sum(site: Site, value: Lazy) -> Value | jax.Array:
    axes = list(site.params["axes"])
    if not site.shape:
        return products.apply_to_summands(value, site.run, low_rank.sum_entries, site.dtype)
    order = axes + [axis for axis in range(len(value.shape)) if axis not in axes]
    length = math.prod(value.shape[axis] for axis in axes)

    def sum_term(term: LowRank) -> LowRank:
        moved = low_rank.transpose(term, value.shape, order)
        return low_rank.sum_leading(low_rank.unstack(moved, length))

    try:
        return lazy.weigh(value.map(site.run, sum_term, shape=site.shape))
    except Unfactorable:
        raise site.needs_dense() from None


@rule("convert_element_type")
def _convert(site: Site, value: Lazy) -> Lazy:
    site.require_ordinary_float()
    if jnp.issubdtype(value.dtype, jnp.complexfloating) and jnp.issubdtype(
        site.dtype, jnp.floating
    ):
        value = _real(site, value)
    return value.map(lambda x: x.astype(site.dtype), unchanged, dtype=site.dtype)


@rule("reduce_precision")
def _round(site: Site, value: Lazy) -> Lazy:
    info = jnp.finfo(value.dtype)
    if site.params["mantissa_bits"] < info.nmant or site.params["exponent_bits"] < info.nexp:
        raise Unfactorable("it is rounded to low precision")
    return value.map(site.run, unchanged)  # `jax.checkpoint` puts this no-op on its residuals.


@rule("real")
def _real(site: Site, value: Lazy) -> Lazy:
    if any(jnp.iscomplexobj(summand.coefficient) for summand in value.shared):
        raise site.needs_dense()
    shared = tuple(summand._replace(array=summand.array.real) for summand in value.shared)
    terms = tuple(real for term in value.terms for real in low_rank.real_part(term))
    return lazy.weigh(value.replace(shared=shared, terms=terms, dtype=site.dtype))


@rule("imag")
def _imaginary(site: Site, value: Lazy) -> Lazy:
    return _real(site, lazy.scale(value, jnp.asarray(-1j, value.dtype), varies=False))


@rule("conj")
def _conjugate(site: Site, value: Lazy) -> Lazy:
    return _convert(site, trees.conj(value))


@rule("stop_gradient")
def _stop_gradient(site: Site, value: Lazy) -> Lazy:
    return jax.lax.stop_gradient(value)


@rule("optimization_barrier")
def _barrier(site: Site, *values: Value) -> list[Value]:
    return lazy.refilled(values, jax.lax.optimization_barrier(lazy.arrays(values)))


@rule("name", "copy", "copy_p", "pvary", "sharding_constraint")
def _annotate(site: Site, value: Lazy) -> Lazy:
    return value.map(site.run, unchanged)


@rule("select_n")
def _select(site: Site, which: Value, *cases: Value) -> Lazy:
    chosen = scalar_of(which)
    lazies = [x for x in cases if isinstance(x, Lazy)]
    zeros = [x for x in cases if isinstance(x, Dense) and x.is_zero]
    if chosen is None or len(lazies) + len(zeros) < len(cases) or (zeros and lazies[0].shared):
        raise site.needs_dense()

    def form(value: Lazy) -> Any:
        sizes = [
            (x.shape, jnp.issubdtype(x.dtype, jnp.integer)) for x in jax.tree.leaves(value.terms)
        ]
        return (
            jax.tree.structure(value.terms),
            sizes,
            [id(summand.array) for summand in value.shared],
        )

    if any(form(x) != form(lazies[0]) for x in lazies):
        raise site.needs_dense()

    def select(*arrays: jax.Array) -> jax.Array:
        if not zeros and all(x is arrays[0] for x in arrays):
            return arrays[0]
        dtype, pending = np.result_type(*(x.dtype for x in arrays)), iter(arrays)
        zero = jnp.zeros(arrays[0].shape, dtype)
        options = [next(pending).astype(dtype) if isinstance(x, Lazy) else zero for x in cases]
        return jax.lax.select_n(chosen, *options)

    def coefficient(summand: Shared) -> jax.Array:
        return jnp.ones((), np.float32) if summand.coefficient is None else summand.coefficient

    summands = zip(*(x.shared for x in lazies), strict=True)
    return lazies[0].replace(
        shared=tuple(
            Shared(alike[0].array, select(*map(coefficient, alike))) for alike in summands
        ),
        terms=jax.tree.map(select, *(x.terms for x in lazies)),
        origins=frozenset().union(*(x.origins for x in lazies)),
    )
