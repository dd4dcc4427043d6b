"""The values on which the engine computes: `Dense` arrays, `Lazy` sums and their `Product`s."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import hardware, trees
from optax_sam._factored import low_rank
from optax_sam._factored.layout import Side, Unfactorable
from optax_sam._factored.low_rank import LowRank

# On a CPU, factors pay while they hold at most this share of the dense array's entries.
_LARGEST_SHARE = 0.5
# The number of operations that an accelerator does in the time that it takes to move one byte.
OPERATIONS_PER_BYTE = 256
# Looked-up rows are compared in pairs, so they pay while rank² is at most this times the table's
# height.
_PAIRS_PER_ROW = 64

ENTRY_BY_ENTRY = "it is scaled entry by entry"


class Dense(NamedTuple):
    """An ordinary array, and what is known of it."""

    array: Any
    varies: bool  # Whether it may differ from example to example.
    fill: Any = None  # The scalar that every entry equals, if there is one.
    is_zero: bool = False
    why: str = ""  # Why it is not kept as factors.

    @property
    def shape(self) -> tuple[int, ...]:
        return jnp.shape(self.array)


class Shared(NamedTuple):
    """An array that is the same for every example, times a scalar that need not be."""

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
    # The places in the program at which its summands started to be lazy.
    origins: frozenset[Hashable] = dataclasses.field(metadata={"static": True})
    # Why the factors are too large for any use but a projection, or "" if not. `weigh` sets it.
    too_large: str = dataclasses.field(default="", metadata={"static": True})
    # The length of the `scan` that stacked the factors, or 0 if none did.
    steps: int = dataclasses.field(default=0, metadata={"static": True})
    # False only in a plan's results, where it says that all the scales are the constant 1.
    is_scaled: bool = dataclasses.field(default=True, metadata={"static": True})

    @property
    def rank(self) -> int:
        return sum(term.rank for term in self.terms)

    @property
    def anonymous(self) -> "Lazy":
        """A copy without `origins`, `too_large` and `steps`, so that equal layers share a `jit`."""
        return self.replace(origins=frozenset(), too_large="", steps=0)

    def replace(self, **changes: Any) -> "Lazy":
        return dataclasses.replace(self, **changes)

    def map(
        self,
        on_array: Callable[[jax.Array], jax.Array],
        on_term: Callable[[LowRank], LowRank],
        **changes: Any,
    ) -> "Lazy":
        """Applies a linear operation: `on_array` to shared arrays and `on_term` to terms."""
        terms = tuple(map(on_term, self.terms))
        shared = tuple(summand._replace(array=on_array(summand.array)) for summand in self.shared)
        return self.replace(shared=shared, terms=terms, **changes)


Pair = tuple[Lazy, Lazy]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Product:
    """A sum of entrywise products of lazy arrays, put off in case only its total is needed.

    Where the second of a pair is one shared array, the first may be broadcast against it.
    """

    pairs: tuple[Pair, ...]
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    # Whether it stands for `abs(x)`, the root of the pair `(conj(x), x)`.
    is_root: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pairs[0][1].shape

    @property
    def origins(self) -> frozenset[Hashable]:
        return frozenset().union(*(x.origins for pair in self.pairs for x in pair))

    @property
    def is_real_part(self) -> bool:
        """Whether this value is real but its operands are complex, so it means their real part."""
        kinds = {np.dtype(x.dtype).kind for pair in self.pairs for x in pair}
        return "c" in kinds and np.dtype(self.dtype).kind != "c"


Value = Dense | Lazy | Product


def is_lazy(value: Any) -> bool:
    return isinstance(value, Lazy)


def of_shared(array: jax.Array) -> Lazy:
    return Lazy((Shared(array),), (), array.shape, array.dtype, frozenset())


def arrays(values: Sequence[Value]) -> list[Any]:
    """Unwraps each `Dense` value to its array, so that the list can enter a JAX transformation."""
    return [x.array if isinstance(x, Dense) else x for x in values]


def refilled(values: Sequence[Value], crossed: Sequence[Any]) -> list[Value]:
    """The inverse of `arrays`, on the other side of the transformation."""
    return [
        old._replace(array=new, fill=None) if isinstance(old, Dense) else new
        for old, new in zip(values, crossed, strict=True)
    ]


def distinct(tree: Any) -> tuple[list[Any], Callable[..., Any]]:
    """Returns a tree's arrays, without duplicates or scales of 1, and a function that rebuilds it.

    Matrices that share an input then share one copy of it across a loop or a checkpoint. The
    function takes the new arrays and, optionally, a function to apply to the scales of 1.
    """
    leaves, structure = jax.tree.flatten(tree)
    kept = {id(x): x for x in leaves if not low_rank.is_ones(x)}

    def rebuild(arrays: Sequence[Any], on_ones: Callable[[Any], Any] = lambda x: x) -> Any:
        new = dict(zip(kept, arrays, strict=True))
        filled = [new[id(x)] if id(x) in new else on_ones(x) for x in leaves]
        return jax.tree.unflatten(structure, filled)

    return list(kept.values()), rebuild


def example_axes(tree: Any) -> Any:
    """The `vmap` axes of a tree in which all but the shared arrays have a leading example axis."""

    def axes(value: Any) -> Any:
        if not is_lazy(value):
            return 0
        shared = tuple(Shared(None, 0) for _ in value.shared)  # type: ignore[arg-type]
        return value.replace(shared=shared, terms=0)

    return jax.tree.map(axes, tree, is_leaf=is_lazy)


def leaf_axes(tree: Any) -> list[int | None]:
    """`example_axes`, for each leaf of the tree."""
    stacked = jax.tree.leaves(map_examples(lambda _: 0, tree))
    return [0 if isinstance(x, int) else None for x in stacked]


def map_examples(fn: Callable[[jax.Array], Any], tree: Any) -> Any:
    """Applies `fn` to the arrays that have an example axis."""

    def of_leaf(value: Any) -> Any:
        if not is_lazy(value):
            return fn(value)
        shared = [p._replace(coefficient=jax.tree.map(fn, p.coefficient)) for p in value.shared]
        return value.replace(shared=tuple(shared), terms=jax.tree.map(fn, value.terms))

    return jax.tree.map(of_leaf, tree, is_leaf=is_lazy)


def total(summands: Sequence[tuple[jax.Array, jax.Array | None]], dtype: Any) -> jax.Array:
    """Sums `array * coefficient` over the pairs, in `wide_dtype(dtype)`. None stands for 1."""
    wide = trees.wide_dtype(dtype)
    scaled = [x.astype(wide) if c is None else x.astype(wide) * c.astype(wide) for x, c in summands]
    return sum(scaled[1:], scaled[0])


def wide_array(value: Lazy, *, exact: bool = False) -> jax.Array:
    """The dense array, in float32 at least. `balance` first if the scales may be far from 1."""
    terms = low_rank.merge(value.terms)
    products = [(low_rank.multiply_out(term, value.shape, exact=exact), None) for term in terms]
    return total([*value.shared, *products], value.dtype)


def balance(value: Lazy, *, if_cheap: bool = False) -> Lazy:
    """The same value, with all sizes moved into scales and coefficients; see `low_rank.balance`."""

    def of_shared(summand: Shared) -> Shared:
        array = trees.widen(summand.array)
        size = trees.power_of_two(trees.largest(array))
        size = jnp.where(size == 0, low_rank.scale_of_zero(size.dtype), size)
        # If `size` were a constant, XLA would move it out of products and square it.
        size = jax.lax.optimization_barrier(size)
        array = array * (1 / size).astype(array.dtype)
        # Older XLA ignores the barrier, but does not move a multiplication across a `where`.
        array = jnp.where(jnp.isfinite(array), array, jnp.nan)
        return Shared(array, total([(size, summand.coefficient)], value.dtype))

    of_term = low_rank.balance_if_cheap if if_cheap else low_rank.balance
    terms = tuple(map(of_term, low_rank.merge(value.terms)))
    return value.replace(shared=tuple(map(of_shared, value.shared)), terms=terms)


def to_array(value: Value) -> jax.Array:
    if isinstance(value, Dense):
        return value.array
    if isinstance(value, Product):
        if value.is_root:
            return jnp.abs(to_array(value.pairs[0][1])).astype(value.dtype)
        pairs = [(to_array(x), to_array(y)) for x, y in value.pairs]
        entries = total(
            pairs, np.result_type(*(x.dtype for x in trees.widen(jax.tree.leaves(pairs))))
        )
        return (entries.real if value.is_real_part else entries).astype(value.dtype)
    terms = tuple(map(low_rank.balance_if_cheap, value.terms))
    return wide_array(value.replace(terms=terms), exact=True).astype(value.dtype)


def scale(value: Lazy, factor: jax.Array, varies: bool) -> Lazy:
    factor = jnp.asarray(factor)

    def scale_shared(summand: Shared) -> Shared:
        if summand.coefficient is not None:
            return summand._replace(coefficient=total([(summand.coefficient, factor)], value.dtype))
        if varies:
            return summand._replace(coefficient=factor)
        return Shared(total([(summand.array, factor)], value.dtype).astype(value.dtype))

    terms = tuple(low_rank.scale(term, factor) for term in value.terms)
    return value.replace(shared=tuple(map(scale_shared, value.shared)), terms=terms)


def add(first: Lazy, second: Lazy) -> Lazy:
    summands = first.shared + second.shared
    fixed = [summand.array for summand in summands if summand.coefficient is None]
    shared = [Shared(sum(fixed[1:], fixed[0]))] if fixed else []
    shared += [summand for summand in summands if summand.coefficient is not None]
    origins = first.origins | second.origins
    terms: dict[Hashable, LowRank] = {}
    for term in first.terms + second.terms:  # Two scalings of one term do not raise the rank.
        key = id(term.left), id(term.right), term.layout
        terms[key] = low_rank.add_scales(terms[key], term) if key in terms else term
    return first.replace(shared=tuple(shared), terms=tuple(terms.values()), origins=origins)


def multiply(first: Lazy, second: Lazy) -> Lazy:
    """The entrywise product. Ranks multiply, so it is refused unless both are 1."""
    if any(x.shared or x.rank != 1 or x.terms[0].has_indices for x in (first, second)):
        raise Unfactorable(ENTRY_BY_ENTRY)
    x, y = (low_rank.balance(low_rank.canonical(value.terms[0])) for value in (first, second))
    if x.layout != y.layout:
        raise Unfactorable(ENTRY_BY_ENTRY)
    dtype = np.result_type(x.dtype, y.dtype)
    sides: tuple[Side, ...] = ("left", "right")
    left, right = (x.factor(side, dtype) * y.factor(side, dtype) for side in sides)
    term = low_rank.scale(x.replace(left=left, right=right), y.scales)
    return first.replace(terms=(term,), dtype=dtype, origins=first.origins | second.origins)


def of_product(value: Product) -> Lazy:
    """The same array as factors, if its operands have rank 1."""
    if value.is_root:
        raise Unfactorable("`abs` needs it dense")
    result = functools.reduce(add, [multiply(*pair) for pair in value.pairs])
    if value.is_real_part:
        terms = tuple(real for term in result.terms for real in low_rank.real_part(term))
        result = result.replace(terms=terms)
    return weigh(result.replace(dtype=value.dtype))


def unstack(value: Lazy) -> Lazy:
    """Gives every array inside `value` its first axis, for a loop. `shape` becomes one slice's."""
    length = value.shape[0]
    shared = tuple(
        summand
        if summand.coefficient is None
        else Shared(summand.array, jnp.full(length, summand.coefficient))
        for summand in value.shared
    )
    terms = tuple(low_rank.unstack(term, length) for term in value.terms)
    return value.replace(shared=shared, terms=terms, shape=value.shape[1:], steps=0)


def entries(value: Lazy) -> int:
    """How many numbers one example's factors hold."""
    return sum(math.prod(x.shape[-3:]) for term in value.terms for x in (term.left, term.right))


def bytes_per_example(value: Any) -> int:
    return trees.size_in_bytes(
        [(t.left, t.right) for t in value.terms] if is_lazy(value) else value
    )


def excess(rank: int, held: int, dense: int) -> str:
    """Why factors with `held` entries do not beat a matrix with `dense` ones, or "" if they do."""
    if hardware.is_cpu():
        pays = held <= _LARGEST_SHARE * dense
    else:
        # Compares the bytes moved, counting the operations in the factors' Gram matrices as bytes.
        by_factors = max(2 * held, 2 * rank * held // OPERATIONS_PER_BYTE) + 16 * rank**2
        pays = by_factors + 2 * held <= 12 * dense
    return "" if pays else f"factors of rank {rank} would not be much smaller"


def weigh(value: Lazy) -> Lazy:
    """Sets `too_large` if a norm, a sum or a pass through the model would be cheaper dense."""
    stack = max((term.width("stack") for term in value.terms), default=1)
    reason = excess(value.rank, entries(value) // stack, math.prod(value.shape) // stack)
    for term in value.terms:
        height = term.width("left" if low_rank.is_index(term.left) else "right")
        if term.has_indices and term.rank**2 > _PAIRS_PER_ROW * height:
            reason = reason or f"comparing {term.rank} looked-up rows would cost more"
    return value.replace(too_large=reason)


def require_small(value: Lazy) -> Lazy:
    if value.too_large:
        raise Unfactorable(value.too_large)
    return value
