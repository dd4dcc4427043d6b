"""Rules for entrywise products, which stay factored if they are only summed.

Norms and inner products are such sums, in whichever way they are written. A given array is one
that all examples share, such as a test example's gradient or a preconditioner.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import checks, trees
from optax_sam._factored import fusion, lazy, low_rank, norms, products
from optax_sam._factored import layout as layouts
from optax_sam._factored.layout import Unfactorable
from optax_sam._factored.lazy import Dense, Lazy, Pair, Product, Value
from optax_sam._factored.low_rank import LowRank
from optax_sam._factored.rules.shapes import arranged
from optax_sam._factored.rules.site import RULES, Site, product_rule, rule, scalar_of

# Writing an example's dense array and reading it back costs as much as this many products with it.
_COST_OF_A_COPY = 128


def are_stacked(value: Lazy, axes: Sequence[int]) -> bool:
    """Whether no term has rows or columns along these axes."""
    axes = [axis for axis in axes if value.shape[axis] > 1]
    return all(
        digit.side == "stack"
        for term in value.terms
        for axis in axes
        for digit in layouts.by_axis(term.layout, value.shape)[axis]
    )


def _can_scale_layers(value: Lazy, shape: Sequence[int]) -> bool:
    """Whether an array of this shape holds one number for each layer."""
    return not value.shared and are_stacked(value, [a for a, n in enumerate(shape) if n > 1])


def _scale_layers(value: Lazy, factor: jax.Array) -> Lazy:
    def of_term(term: LowRank) -> LowRank:
        axes = layouts.by_axis(term.layout, value.shape)
        stack = [[digit for digit in axis if digit.side == "stack"] for axis in axes]
        own = [
            d.size if n > 1 else 1 for n, ds in zip(factor.shape, stack, strict=True) for d in ds
        ]
        digits = layouts.flatten(stack)
        spread = jnp.broadcast_to(factor.reshape(own), [digit.size for digit in digits])
        order = [digits.index(digit) for digit in layouts.stored(digits, "stack")]
        return low_rank.scale(term, spread.transpose(order).reshape(-1, 1, 1))

    return value.replace(terms=tuple(map(of_term, value.terms)))


def _refuse() -> Unfactorable:
    return Unfactorable(lazy.ENTRY_BY_ENTRY)


def _given(value: Lazy) -> jax.Array | None:
    is_given = not value.terms and [summand.coefficient is None for summand in value.shared] == [
        True
    ]
    return value.shared[0].array if is_given else None


def _common_dtype(*values: Lazy | jax.Array) -> np.dtype:
    return np.result_type(*(trees.wide_dtype(x.dtype) for x in values))


def _times(first: jax.Array, second: jax.Array) -> jax.Array:
    dtype = _common_dtype(first, second)
    return first.astype(dtype) * second.astype(dtype)


def _pairs(value: Value) -> tuple[Pair, ...]:
    if not isinstance(value, Product) or value.is_root:
        raise _refuse()
    return value.pairs


def _split_off_given(value: Lazy | Pair) -> tuple[Lazy, jax.Array | None]:
    """Returns `(lazy array, given array or None)`, whose entrywise product is `value`."""
    if isinstance(value, Lazy):
        return value, None
    given = _given(value[1])
    return (lazy.multiply(*value), None) if given is None else (value[0], given)


def _multiply(first: Value, second: Value, shape: tuple[int, ...], dtype: np.dtype) -> Product:
    if isinstance(first, Dense) or (isinstance(first, Lazy) and _given(first) is not None):
        first, second = second, first
    if isinstance(first, Dense) or (isinstance(second, Dense) and second.varies):
        raise _refuse()

    def weighted(value: Lazy, *givens: jax.Array | None) -> Pair:
        given = functools.reduce(_times, [x for x in givens if x is not None])
        return value, lazy.of_shared(jnp.broadcast_to(given, shape))

    if isinstance(second, Dense):
        summands = (first,) if isinstance(first, Lazy) else _pairs(first)
        given = jnp.asarray(second.array)
        return Product(tuple(weighted(*_split_off_given(x), given) for x in summands), dtype)
    if not first.shape == second.shape == shape:
        raise _refuse()
    if isinstance(first, Lazy) and isinstance(second, Lazy):
        return Product(((first, second),), dtype)
    if first is second and isinstance(first, Product) and first.is_root:
        return Product(first.pairs, dtype)
    if any(
        isinstance(x, Product) and (x.is_real_part or len(_pairs(x)) > 1) for x in (first, second)
    ):
        raise _refuse()
    (x, x_given), (y, y_given) = (
        _split_off_given(value if isinstance(value, Lazy) else value.pairs[0])
        for value in (first, second)
    )
    if x_given is None and y_given is None:
        return Product(((x, y),), dtype)
    return Product((weighted(lazy.multiply(x, y), x_given, y_given),), dtype)


@product_rule("mul")
def multiply(site: Site, first: Value, second: Value) -> Value:
    """Every entrywise product but that of a `Lazy` and a scalar, which `arithmetic` handles."""
    for value, factor in ((first, second), (second, first)):
        if not isinstance(factor, Dense) or isinstance(value, Dense) or value.shape != site.shape:
            continue
        if isinstance(value, Product) and (number := scalar_of(factor)) is not None:
            pairs = [(lazy.scale(x, number, factor.varies), y) for x, y in _pairs(value)]
            return Product(tuple(pairs), site.dtype)
        if isinstance(value, Lazy) and _can_scale_layers(value, factor.shape):
            return _scale_layers(value, jnp.asarray(factor.array)).replace(dtype=site.dtype)
    return _multiply(first, second, site.shape, site.dtype)


@product_rule("div")
def divide(site: Site, value: Value, divisor: Value) -> Value:
    if not isinstance(divisor, Dense):
        raise _refuse()
    number = scalar_of(divisor)
    reciprocal = 1 / trees.widen(divisor.array if number is None else number)
    return multiply(site, value, Dense(reciprocal, divisor.varies))


@rule("square", "integer_pow", "pow")
@product_rule("square", "integer_pow", "pow")
def _power(site: Site, value: Value, power: Value | None = None) -> Value:
    exponent: Any = site.params.get("y", 2) if power is None else getattr(power, "array", None)
    if checks.is_traced(exponent) or np.ndim(exponent) or exponent not in (1, 2):
        raise site.needs_dense()
    return value if exponent == 1 else _multiply(value, value, site.shape, site.dtype)


@rule("abs")
def _magnitude(site: Site, value: Lazy) -> Product:
    return Product(((trees.conj(value), value),), site.dtype, is_root=True)


@product_rule("add", "add_any", "sub")
def _add(site: Site, first: Value, second: Value) -> Product:
    def pairs(value: Value) -> tuple[Pair, ...]:
        if isinstance(value, Dense) and value.is_zero:  # As in `optax.tree.norm`.
            return ()
        if not isinstance(value, Product) or value.shape != site.shape:
            raise _refuse()
        return _pairs(value)

    added = pairs(second)
    if site.equation.primitive.name == "sub":
        added = tuple((RULES["neg"](site, x), y) for x, y in added)
    return Product(pairs(first) + added, site.dtype)


@product_rule("neg")
def _negate(site: Site, value: Product) -> Product:
    return Product(tuple((RULES["neg"](site, x), y) for x, y in _pairs(value)), site.dtype)


@product_rule("convert_element_type", "real")
def _convert(site: Site, value: Product) -> Product:
    site.require_ordinary_float()
    if value.is_real_part and jnp.issubdtype(site.dtype, jnp.complexfloating):
        raise _refuse()
    return Product(value.pairs, site.dtype, value.is_root)


def _to_both(value: Lazy | Product, fn: Callable[[Lazy], Lazy]) -> Lazy | Product:
    if isinstance(value, Lazy):
        return fn(value)
    if any(x.shape != y.shape for x, y in value.pairs):
        raise _refuse()
    return Product(tuple((fn(x), fn(y)) for x, y in value.pairs), value.dtype, value.is_root)


@product_rule("reshape", "squeeze", "expand_dims", "broadcast_in_dim", "transpose", "conj")
def _move(site: Site, value: Product, *others: Value) -> Value:
    return _to_both(value, lambda x: RULES[site.equation.primitive.name](site, x, *others))


@jax.jit
def _with_given(value: Lazy, given: jax.Array) -> jax.Array:
    """The inner product with each row of `given`. Being linear in `value`, it is never doubtful."""
    summands = [value.replace(shared=(summand,), terms=()) for summand in value.shared]
    summands += [value.replace(shared=(), terms=(term,)) for term in value.terms]

    def inner(row: jax.Array) -> jax.Array:
        sums = [norms.inner(summand, lazy.of_shared(row)) for summand in summands]
        return sum(sums, jnp.zeros((), value.dtype))

    return inner(given[0])[None] if len(given) == 1 else jax.vmap(inner)(given)


def _sums_by_layer(first: Lazy, second: Lazy, order: Sequence[int], depth: int) -> tuple[Any, Any]:
    """`norms.sum_of_product` for each of `depth` layers, whose axes come first in `order`."""
    (arrays, structure), (others, other_structure) = map(jax.tree.flatten, (first, second))
    is_square = operator.eq(structure, other_structure) and all(map(operator.is_, arrays, others))
    operands = (first,) if is_square and first.dtype.kind != "c" else (first, second)
    if depth == 1:
        return norms.sum_of_product(*operands)
    shape = depth, math.prod(first.shape) // depth
    by_layer = [lazy.unstack(arranged(x, order, shape)) for x in operands]
    return fusion.map_steps(lambda layer: norms.sum_of_product(*layer), by_layer)


def _sum_pair(site: Site, first: Lazy, second: Lazy, axes: Sequence[int]) -> jax.Array:
    """Sums `first * second` over `axes`. Every other axis must index layers or given arrays."""
    dtype, given = _common_dtype(first, second), _given(second)
    first, second = (lazy.require_small(x).replace(dtype=dtype) for x in (first, second))
    kept = [axis for axis in range(len(first.shape)) if axis not in axes]
    kept.sort(key=lambda axis: first.shape[axis] == 1)
    if not are_stacked(first, kept) or not (given is not None or are_stacked(second, kept)):
        raise Unfactorable("it is summed along its rows or its columns only")
    depth, size = (math.prod(first.shape[axis] for axis in own) for own in (kept, axes))
    count, order = math.prod(second.shape[axis] for axis in kept) // depth, [*kept, *axes]
    if given is None:
        sums, is_doubtful = _sums_by_layer(first, second, order, depth)
        if norms.can_cancel(first) and norms.can_cancel(second):
            site.doubt(is_doubtful.any())
    else:
        rank = sum(term.rank for term in first.terms if not term.has_indices)
        if count * rank > count + rank + _COST_OF_A_COPY:
            raise Unfactorable(f"{count} products with factors of rank {rank} would cost more")
        if spread := [axis for axis in axes if first.shape[axis] < given.shape[axis]]:
            given = trees.widen(given).sum(spread, keepdims=True)
        given = given.transpose(order).reshape(depth, count, size)
        if depth == 1:
            sums = _with_given(arranged(first, order, (size,)).anonymous, given[0])
        else:
            by_layer = lazy.unstack(arranged(first, order, (depth, size)))
            sums = jax.vmap(_with_given)(by_layer.anonymous, given)
    return sums.reshape([second.shape[axis] for axis in kept]).transpose(np.argsort(kept))


def _sum_over(site: Site, value: Product, axes: Sequence[int]) -> jax.Array:
    sums = [_sum_pair(site, *pair, axes) for pair in _pairs(value)]
    total = lazy.total([(x, None) for x in sums], _common_dtype(*sums))
    return total.real if value.is_real_part else total


@product_rule("reduce_sum")
def _sum(site: Site, value: Product) -> jax.Array:
    return _sum_over(site, value, site.params["axes"])


def is_inner(lhs: Value, rhs: Value, dimensions: products.Dimensions) -> bool:
    """Whether a `dot_general` is an entrywise product, perhaps summed within each layer."""

    def fits(value: Value, contracted: Sequence[int], stacked: Sequence[int]) -> bool:
        if isinstance(value, Dense):
            return not value.varies
        free = products.free_axes(len(value.shape), contracted, stacked)
        by_layer = not contracted or isinstance(value, Product) or are_stacked(value, stacked)
        return by_layer and all(value.shape[axis] == 1 for axis in free)

    return all(map(fits, (lhs, rhs), *dimensions))


def inner(site: Site, lhs: Value, rhs: Value, dimensions: products.Dimensions) -> Value | jax.Array:
    """Computes a `dot_general` that passes `is_inner` as an entrywise product and then a sum."""
    contracted = [lhs.shape[axis] for axis in dimensions[0][0]]
    stacked = [lhs.shape[axis] for axis in dimensions[1][0]]

    def line_up(side: int, value: Value) -> Value:
        own, axes = value.shape, (dimensions[0][side], dimensions[1][side])
        free = products.free_axes(len(own), *axes)
        others = [1] * (len(site.shape) - len(stacked) - len(free))
        sizes = [own[axis] for axis in free]
        shape = (*stacked, *(others + sizes if side else sizes + others), *contracted)
        order = [*axes[1], *free, *axes[0]]
        if isinstance(value, Dense):
            return Dense(jnp.transpose(value.array, order).reshape(shape), varies=False)
        return _to_both(value, lambda x: arranged(x, order, shape))

    if any(isinstance(x, Product) and x.is_real_part for x in (lhs, rhs)):
        raise _refuse()
    product = _multiply(line_up(0, lhs), line_up(1, rhs), (*site.shape, *contracted), site.dtype)
    summed = range(len(site.shape), len(product.shape))
    return _sum_over(site, product, summed) if contracted else product
