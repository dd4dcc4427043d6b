"""The values on which the engine computes."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import trees
from optax_sam._factored import low_rank
from optax_sam._factored.layout import Unfactorable
from optax_sam._factored.low_rank import LowRank

# Factors pay while they hold at most this share of the dense array's entries.
_LARGEST_SHARE = 0.5
# Looked-up rows are compared in pairs, so they pay while rank² is at most this times the table's
# height.
_PAIRS_PER_ROW = 64


class Dense(NamedTuple):
    """An ordinary array, and what is known of it."""

    array: Any
    varies: bool  # Whether it may differ from piece to piece.
    fill: Any = None  # The scalar that every entry equals, if there is one.
    is_zero: bool = False
    why: str = ""  # Why it is not kept as factors.


class Shared(NamedTuple):
    """An array that is the same for every piece, times a scalar that need not be."""

    array: jax.Array
    coefficient: jax.Array | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Lazy:
    """An array held as a sum of shared arrays and low-rank terms."""

    shared: tuple[Shared, ...]
    terms: tuple[LowRank, ...]
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    # The places in the program that made it lazy.
    origins: frozenset[Hashable] = dataclasses.field(metadata={"static": True})

    @property
    def rank(self) -> int:
        return sum(term.rank for term in self.terms)

    @property
    def anonymous(self) -> "Lazy":
        """Without its origins, so that `jax.jit` takes like layers for the same."""
        return self.replace(origins=frozenset())

    def replace(self, **changes: Any) -> "Lazy":
        return dataclasses.replace(self, **changes)

    def map(
        self,
        on_array: Callable[[jax.Array], jax.Array],
        on_term: Callable[[LowRank], LowRank],
        **changes: Any,
    ) -> "Lazy":
        """Applies a linear operation, given for each kind of summand."""
        terms = tuple(map(on_term, self.terms))
        shared = tuple(part._replace(array=on_array(part.array)) for part in self.shared)
        return self.replace(shared=shared, terms=terms, **changes)


class Product(NamedTuple):
    """The entrywise product of two lazy arrays, in the hope that it is only summed."""

    first: Lazy
    second: Lazy


Value = Dense | Lazy | Product


def is_lazy(value: Any) -> bool:
    return isinstance(value, Lazy)


def of_shared(array: jax.Array) -> Lazy:
    return Lazy((Shared(array),), (), array.shape, array.dtype, frozenset())


def arrays(values: Sequence[Value]) -> list[Any]:
    """What must cross a JAX transformation for these values to do so."""
    return [x.array if isinstance(x, Dense) else x for x in values]


def refilled(values: Sequence[Value], crossed: Sequence[Any]) -> list[Value]:
    """The inverse of `arrays`, on the other side of the transformation."""
    return [
        old._replace(array=new, fill=None) if isinstance(old, Dense) else new
        for old, new in zip(values, crossed, strict=True)
    ]


def piece_axes(tree: Any) -> Any:
    """The `vmap` axes of a tree in which all but the shared arrays have a leading piece axis."""

    def axes(value: Any) -> Any:
        if not is_lazy(value):
            return 0
        shared = tuple(Shared(None, 0) for _ in value.shared)  # type: ignore[arg-type]
        return value.replace(shared=shared, terms=0)

    return jax.tree.map(axes, tree, is_leaf=is_lazy)


def leaf_axes(tree: Any) -> list[int | None]:
    """`piece_axes`, for each leaf of the tree."""
    stacked = jax.tree.leaves(map_pieces(lambda _: 0, tree))
    return [0 if isinstance(x, int) else None for x in stacked]


def map_pieces(fn: Callable[[jax.Array], jax.Array], tree: Any) -> Any:
    """Applies `fn` to the arrays that have a piece axis."""

    def of_leaf(value: Any) -> Any:
        if not is_lazy(value):
            return fn(value)
        shared = [p._replace(coefficient=jax.tree.map(fn, p.coefficient)) for p in value.shared]
        return value.replace(shared=tuple(shared), terms=jax.tree.map(fn, value.terms))

    return jax.tree.map(of_leaf, tree, is_leaf=is_lazy)


def total(summands: Sequence[tuple[jax.Array, jax.Array | None]], dtype: Any) -> jax.Array:
    """The sum of `(array, coefficient)` pairs, in the wide form of `dtype`."""
    wide = trees.wide_dtype(dtype)
    scaled = [x.astype(wide) if c is None else x.astype(wide) * c.astype(wide) for x, c in summands]
    return sum(scaled[1:], scaled[0])


def wide_array(value: Lazy, *, exact: bool = False) -> jax.Array:
    """The sum, multiplied out as it stands. Terms that may have been scaled far need `balance`."""
    terms = low_rank.merge(value.terms)
    products = [(low_rank.multiply_out(term, value.shape, exact=exact), None) for term in terms]
    return total([*value.shared, *products], value.dtype)


def balance(value: Lazy, *, finite: bool = False) -> Lazy:
    """The same value, with all sizes moved into scales and coefficients; see `low_rank.balance`."""

    def of_shared(part: Shared) -> Shared:
        array = trees.widen(part.array)
        size = trees.power_of_two(trees.largest(array))
        size = jnp.where(size == 0, low_rank.scale_of_zero(size.dtype), size)
        # Were it a constant, XLA would move it out of products, and square it.
        size = jax.lax.optimization_barrier(size)
        array = array * (1 / size).astype(array.dtype)
        if finite:
            size = jnp.where(trees.all_finite(array), size, jnp.nan)
            array = jnp.where(jnp.isfinite(array), array, 0)
        return Shared(array, total([(size, part.coefficient)], value.dtype))

    terms = [low_rank.balance(term, finite=finite) for term in low_rank.merge(value.terms)]
    return value.replace(shared=tuple(map(of_shared, value.shared)), terms=tuple(terms))


def to_array(value: Value) -> jax.Array:
    if isinstance(value, Dense):
        return value.array
    if isinstance(value, Product):
        return to_array(value.first) * to_array(value.second)
    terms = tuple(map(low_rank.balance, value.terms))
    return wide_array(value.replace(terms=terms), exact=True).astype(value.dtype)


def scale(value: Lazy, factor: jax.Array, varies: bool) -> Lazy:
    factor = jnp.asarray(factor)

    def scale_shared(part: Shared) -> Shared:
        if part.coefficient is not None:
            return part._replace(coefficient=total([(part.coefficient, factor)], value.dtype))
        if varies:
            return part._replace(coefficient=factor)
        return Shared(total([(part.array, factor)], value.dtype).astype(value.dtype))

    terms = tuple(low_rank.scale(term, factor) for term in value.terms)
    return value.replace(shared=tuple(map(scale_shared, value.shared)), terms=terms)


def add(first: Lazy, second: Lazy) -> Lazy:
    parts = first.shared + second.shared
    fixed = [part.array for part in parts if part.coefficient is None]
    shared = [Shared(sum(fixed[1:], fixed[0]))] if fixed else []
    shared += [part for part in parts if part.coefficient is not None]
    origins = first.origins | second.origins
    return first.replace(shared=tuple(shared), terms=first.terms + second.terms, origins=origins)


def entries(value: Lazy) -> int:
    """How many numbers one piece's factors hold."""
    return sum(math.prod(x.shape[-3:]) for term in value.terms for x in (term.left, term.right))


def bytes_per_piece(value: Any) -> int:
    return trees.size_in_bytes(
        [(t.left, t.right) for t in value.terms] if is_lazy(value) else value
    )


def require_saving(rank: int, held: int, dense: int) -> None:
    if held > _LARGEST_SHARE * dense:
        raise Unfactorable(f"factors of rank {rank} would not be much smaller")


def worthwhile(value: Lazy) -> Lazy:
    """`value`, if keeping it as factors costs less than multiplying it out."""
    require_saving(value.rank, entries(value), math.prod(value.shape))
    for term in value.terms:
        height = term.width("left" if low_rank.is_index(term.left) else "right")
        if term.has_indices and term.rank**2 > _PAIRS_PER_ROW * height:
            raise Unfactorable(f"comparing {term.rank} looked-up rows would cost more")
    return value
