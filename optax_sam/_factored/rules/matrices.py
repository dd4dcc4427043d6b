"""The rule for matrix products, where most lazy values start and end."""

import contextlib
import math
from typing import Any

import jax
import jax.numpy as jnp

from optax_sam._base import jaxprs, trees
from optax_sam._factored import lazy, products
from optax_sam._factored.layout import Unfactorable
from optax_sam._factored.lazy import Dense, Lazy, Value
from optax_sam._factored.rules import entrywise, projections
from optax_sam._factored.rules.arithmetic import multiply
from optax_sam._factored.rules.site import Site, product_rule, rule

_NO_ALGORITHM = jax.lax.DotAlgorithmPreset.DEFAULT


def precision_of_factors(site: Site) -> tuple[Any, Any]:
    """The precision for products of factors, and the dtype to round their inputs to, if any.

    The precision is never None, which would stand for the user's default algorithm.
    """
    precision = site.params["precision"]
    if isinstance(precision, jax.lax.DotAlgorithm):
        inputs = [precision.lhs_precision_type, precision.rhs_precision_type]
    elif isinstance(precision, jax.lax.DotAlgorithmPreset) and precision != _NO_ALGORITHM:
        inputs = [*(precision.supported_lhs_types or ()), *(precision.supported_rhs_types or ())]
    else:
        return precision or jax.lax.Precision.DEFAULT, None
    if min((jnp.finfo(dtype).bits for dtype in inputs), default=8) < 16:
        raise Unfactorable("its product rounds to 8 bits")
    if jnp.float64 in inputs and trees.real_dtype(site.dtype.type(0)) != jnp.float64:
        raise Unfactorable("its product asks for more precision than its result has")
    # Float16 lacks the range for scaled factors, so only its rounding is kept.
    return (jax.lax.Precision.HIGH, jnp.float16) if jnp.float16 in inputs else (precision, None)


def _as_input(site: Site, value: Dense) -> jax.Array:
    array = value.array if isinstance(value.array, jax.Array) else jnp.asarray(value.array)
    _, rounded = precision_of_factors(site)
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        array = array.astype(site.dtype)
    return array if rounded is None else array.astype(rounded)


def _start(site: Site, lhs: Value, rhs: Value, dimensions: products.Dimensions) -> Lazy:
    if site.makes_activation:
        raise Unfactorable("")
    site.require_start(products.excess(lhs.shape, rhs.shape, dimensions))
    reason = "it is multiplied by another perturbed matrix"
    left, right = (_as_input(site, site.densify(value, reason)) for value in (lhs, rhs))
    precision, _ = precision_of_factors(site)
    value = products.defer(left, right, dimensions, precision, site.origin, site.factors)
    return value.replace(dtype=site.dtype)


def multiply_matrices(
    site: Site, lhs: Value, rhs: Value, dimensions: products.Dimensions, on_arrays: Any
) -> Value | jax.Array:
    """The rule for a matrix product. `on_arrays` runs the same product on two dense arrays."""
    precision, _ = precision_of_factors(site)
    if isinstance(lhs, Dense) and isinstance(rhs, Dense):
        return _start(site, lhs, rhs, dimensions)
    site.require_ordinary_float()
    if entrywise.is_inner(lhs, rhs, dimensions):
        return entrywise.inner(site, lhs, rhs, dimensions)
    sees_data = site.equation.outvars[0] in site.scope.from_data
    operands = [x for x in (lhs, rhs) if isinstance(x, Lazy)]
    if not sees_data and len(operands) == 2:
        with contextlib.suppress(Unfactorable):
            return projections.multiply_gradients(site, *operands, dimensions, precision)  # type: ignore[call-arg, arg-type]
    if not sees_data and (len(operands) == 2 or operands[0].shared):
        with contextlib.suppress(Unfactorable):  # A thin product of parameters, as in LoRA.
            return _start(site, lhs, rhs, dimensions)
    if isinstance(lhs, Lazy) and isinstance(rhs, Lazy):
        reason = "it is multiplied by another perturbed matrix"
        if math.prod(lhs.shape) <= math.prod(rhs.shape):
            lhs = site.densify(lhs, reason)
        else:
            rhs = site.densify(rhs, reason)
    is_lhs = isinstance(lhs, Lazy)
    value, other = (lhs, rhs) if is_lhs else (rhs, lhs)
    assert isinstance(value, Lazy) and isinstance(other, Dense)
    array, rounded = jnp.asarray(other.array), _as_input(site, other)
    how = products.Contraction(dimensions, is_lhs, precision)

    def as_written(x: jax.Array) -> jax.Array:
        return on_arrays(x, array) if is_lhs else on_arrays(array, x)

    if not (sees_data or other.varies):
        with contextlib.suppress(Unfactorable):
            return projections.project(site, value, rounded, how, as_written)
    return products.contract(value, rounded, how, site.dtype, as_written)


@rule("dot_general")
def _dot(site: Site, lhs: Value, rhs: Value) -> Value | jax.Array:
    if any(not jaxprs.shape(atom) for atom in site.equation.invars):  # As in the gradient of vdot.
        return multiply(site, lhs, rhs)
    return multiply_matrices(site, lhs, rhs, site.params["dimension_numbers"], site.run)


@rule("ragged_dot_general")
def _ragged(site: Site, *operands: Value) -> Value:
    if not all(isinstance(x, Dense) for x in operands):
        raise site.needs_dense()
    reason = "`ragged_dot` gives each expert a number of tokens that depends on the data"
    raise Unfactorable("" if site.makes_activation else reason)


@product_rule("dot_general")
def _dot_of_product(site: Site, lhs: Value, rhs: Value) -> Value | jax.Array:
    dimensions = site.params["dimension_numbers"]
    precision_of_factors(site)  # It refuses a product that rounds to 8 bits.
    site.require_ordinary_float()
    if not entrywise.is_inner(lhs, rhs, dimensions):
        raise Unfactorable(lazy.ENTRY_BY_ENTRY)
    return entrywise.inner(site, lhs, rhs, dimensions)
