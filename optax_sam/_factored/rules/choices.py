"""The rule for a choice between two scalings of an array, as in `where(norm > 1, g / norm, g)`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._factored.lazy import Dense, Lazy, Shared, Value
from optax_sam._factored.rules.site import Site, rule, scalar_of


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
        return jax.tree.structure(value.terms), sizes, [id(part.array) for part in value.shared]

    if any(form(x) != form(lazies[0]) for x in lazies):
        raise site.needs_dense()

    def select(*arrays: jax.Array) -> jax.Array:
        if not zeros and all(x is arrays[0] for x in arrays):
            return arrays[0]
        dtype, pending = np.result_type(*(x.dtype for x in arrays)), iter(arrays)
        zero = jnp.zeros(arrays[0].shape, dtype)
        options = [next(pending).astype(dtype) if isinstance(x, Lazy) else zero for x in cases]
        return jax.lax.select_n(chosen, *options)

    def coefficient(part: Shared) -> jax.Array:
        return jnp.ones((), np.float32) if part.coefficient is None else part.coefficient

    parts = zip(*(x.shared for x in lazies), strict=True)
    return lazies[0].replace(
        shared=tuple(Shared(alike[0].array, select(*map(coefficient, alike))) for alike in parts),
        terms=jax.tree.map(select, *(x.terms for x in lazies)),
        origins=frozenset().union(*(x.origins for x in lazies)),
    )
