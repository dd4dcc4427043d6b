"""The rule for matrix products, where most lazy values start and end."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from optax_sam._base import jaxprs
from optax_sam._factored import low_rank, products
from optax_sam._factored.layout import Unfactorable
from optax_sam._factored.lazy import Dense, Lazy, Value
from optax_sam._factored.rules.arithmetic import multiply
from optax_sam._factored.rules.shapes import transpose
from optax_sam._factored.rules.site import Site, rule


def multiply_matrices(
    site: Site, lhs: Value, rhs: Value, dimensions: products.Dimensions, on_arrays: Any
) -> Value | jax.Array:
    """A `dot_general` that starts a lazy value or uses one up."""
    precision = site.params["precision"]
    if not isinstance(precision, (tuple, type(None))):
        raise Unfactorable("its product asks for a particular algorithm")
    if isinstance(lhs, Dense) and isinstance(rhs, Dense):
        site.require_start()
        arrays = jnp.asarray(lhs.array), jnp.asarray(rhs.array)
        if any(map(low_rank.is_index, arrays)):
            raise Unfactorable("it is a product of integers")
        return products.defer(*arrays, dimensions, precision, site.origin).replace(dtype=site.dtype)
    if isinstance(lhs, Lazy) and isinstance(rhs, Lazy):
        if not site.shape and lhs.dtype == rhs.dtype:
            return products.sum_of_product(*map(transpose, (lhs, rhs), dimensions[0]))
        reason = "it is multiplied by another perturbed matrix"
        if math.prod(lhs.shape) <= math.prod(rhs.shape):
            lhs = site.densify(lhs, reason)
        else:
            rhs = site.densify(rhs, reason)
    is_lhs = isinstance(lhs, Lazy)
    value, other = (lhs, rhs) if is_lhs else (rhs, lhs)
    assert isinstance(value, Lazy) and isinstance(other, Dense)
    array = jnp.asarray(other.array)
    return products.apply_to_parts(
        value,
        lambda x: on_arrays(x, array) if is_lhs else on_arrays(array, x),
        lambda term: products.contract(term, value.shape, array, dimensions, is_lhs, precision),
        site.dtype,
    )


@rule("dot_general")
def _dot(site: Site, lhs: Value, rhs: Value) -> Value | jax.Array:
    if any(not jaxprs.shape(atom) for atom in site.equation.invars):  # As in the gradient of vdot.
        return multiply(site, lhs, rhs)
    return multiply_matrices(site, lhs, rhs, site.params["dimension_numbers"], site.run)
