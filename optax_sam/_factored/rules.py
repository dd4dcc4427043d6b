"""What each primitive does to lazy operands. A rule that cannot raises `Unfactorable`."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_sam._base import jaxprs, trees
from optax_sam._factored import layout as layouts
from optax_sam._factored import lazy, low_rank, products
from optax_sam._factored.layout import Unfactorable
from optax_sam._factored.lazy import Dense, Lazy, Product, Value
from optax_sam._factored.low_rank import LowRank


class Site(NamedTuple):
    """One equation, at one place in the program."""

    equation: jaxprs.Equation
    origin: Hashable
    refusal: str  # Why no lazy value may start here, if none may.
    densify: Callable[[Value, str], Dense]

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def shape(self) -> tuple[int, ...]:
        return self.equation.outvars[0].aval.shape  # type: ignore[attr-defined]

    @property
    def dtype(self) -> Any:
        return self.equation.outvars[0].aval.dtype  # type: ignore[attr-defined]

    def run(self, *operands: Any, **overrides: Any) -> jax.Array:
        return jaxprs.bind(self.equation, operands, **overrides)[0]

    def require_start(self) -> None:
        if self.refusal:
            raise Unfactorable(self.refusal)
        if not jnp.issubdtype(self.dtype, jnp.inexact):
            raise Unfactorable("it is not floating")

    def needs_dense(self) -> Unfactorable:
        return Unfactorable(f"`{self.equation.primitive.name}` needs it dense")


Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
# The rules that may turn dense operands into a lazy result.
STARTERS = frozenset(
    {"dot_general", "conv_general_dilated", "scatter-add", "scatter_add", "pad", "mul", "div"}
)
# The rules that understand a `Product`.
PRODUCT_RULES = frozenset({"reduce_sum", "mul"})


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(fn: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, fn))
        return fn

    return register


def _same(term: LowRank) -> LowRank:
    return term


def _as_lazy(site: Site, value: Value, shape: Sequence[int]) -> Lazy:
    """An operand of a sum. One that is dense and varies leaves nothing to save."""
    if isinstance(value, Lazy) and value.shape == tuple(shape):
        return value
    if not isinstance(value, Dense):
        raise site.needs_dense()
    if value.varies:
        raise Unfactorable(value.why or "it is added to an array that differs between examples")
    array = jnp.broadcast_to(jnp.asarray(value.array, site.dtype), shape)
    empty = lazy.of_shared(array)
    return empty.replace(shared=()) if value.is_zero else empty


def _scalar(value: Value) -> jax.Array | None:
    """The number that all of an operand's entries equal, if that is known."""
    if not isinstance(value, Dense):
        return None
    return jnp.reshape(value.array, ()) if jnp.size(value.array) == 1 else value.fill


@rule("add", "add_any", "sub")
def add(site: Site, first: Value, second: Value) -> Lazy:
    first, second = (_as_lazy(site, value, site.shape) for value in (first, second))
    if site.equation.primitive.name == "sub":
        second = _negate(site, second)
    return lazy.worthwhile(lazy.add(first, second))


@rule("neg")
def _negate(site: Site, value: Lazy) -> Lazy:
    return lazy.scale(value, jnp.asarray(-1, value.dtype), varies=False)


def _scaled(site: Site, value: Value, factor: jax.Array, varies: bool) -> Value:
    if isinstance(value, Product):
        return value._replace(first=lazy.scale(value.first, factor, varies))
    if isinstance(value, Dense):  # A shared matrix, which pieces need not each have a copy of.
        site.require_start()
        value = _as_operand(site, value).replace(origins=frozenset([site.origin]))
    return lazy.scale(_as_operand(site, value), factor, varies)


def _can_be_scaled(site: Site, value: Value, by: Value) -> bool:
    if _scalar(by) is None:
        return False
    if not isinstance(value, Dense):
        return True
    # A broadcast number is cheap as it is, but zeros may be an unused weight's gradient.
    is_matrix = jnp.ndim(value.array) > 1 and (value.fill is None or value.is_zero)
    return is_matrix and not value.varies and jnp.shape(value.array) == site.shape


@rule("mul")
def _multiply(site: Site, first: Value, second: Value) -> Value:
    for value, factor in ((first, second), (second, first)):
        if isinstance(factor, Dense) and _can_be_scaled(site, value, factor):
            return _scaled(site, value, jnp.asarray(_scalar(factor)), factor.varies)
    if isinstance(first, Dense) and isinstance(second, Dense):
        raise Unfactorable("")
    return Product(_as_operand(site, first), _as_operand(site, second))


def _as_operand(site: Site, value: Value) -> Lazy:
    if isinstance(value, Dense) and not value.varies and jnp.shape(value.array) == site.shape:
        value = lazy.of_shared(jnp.asarray(value.array))
    if not (isinstance(value, Lazy) and (value.shape, value.dtype) == (site.shape, site.dtype)):
        raise Unfactorable("it is scaled entry by entry")
    return value


@rule("div")
def _divide(site: Site, value: Value, divisor: Value) -> Value:
    if isinstance(divisor, Dense) and _can_be_scaled(site, value, divisor):
        return _scaled(site, value, 1 / trees.widen(_scalar(divisor)), divisor.varies)
    dense = isinstance(value, Dense) and isinstance(divisor, Dense)
    raise Unfactorable("" if dense else "it is scaled entry by entry")


@rule("square", "integer_pow")
def _power(site: Site, value: Lazy) -> Value:
    exponent = site.params.get("y", 2)
    if exponent not in (1, 2):
        raise site.needs_dense()
    return value if exponent == 1 else Product(value, value)


@rule("reduce_sum")
def _sum(site: Site, value: Value) -> Value | jax.Array:
    axes = list(site.params["axes"])
    if isinstance(value, Product):
        if math.prod(site.shape) != 1:
            raise Unfactorable("it is scaled entry by entry")
        return products.sum_of_product(*value).reshape(site.shape)
    assert isinstance(value, Lazy)
    if not site.shape:
        return products.apply_to_parts(value, site.run, low_rank.sum_entries, site.dtype)
    order = axes + [axis for axis in range(len(value.shape)) if axis not in axes]
    length = math.prod(value.shape[axis] for axis in axes)

    def sum_term(term: LowRank) -> LowRank:
        moved = low_rank.transpose(term, value.shape, order)
        return low_rank.sum_leading(low_rank.unstack(moved, length))

    try:
        return lazy.worthwhile(value.map(site.run, sum_term, shape=site.shape))
    except Unfactorable:
        raise site.needs_dense() from None


@rule("convert_element_type")
def _convert(site: Site, value: Lazy) -> Lazy:
    # Casts between ordinary floats are about speed. One to integers or 8 bits is about values.
    ordinary = jnp.issubdtype(site.dtype, jnp.inexact) and jnp.finfo(site.dtype).bits >= 16
    if not ordinary:
        raise Unfactorable(f"it is rounded to {site.dtype}")
    if jnp.issubdtype(value.dtype, jnp.complexfloating) and jnp.issubdtype(
        site.dtype, jnp.floating
    ):
        value = _real(site, value)
    return value.map(lambda x: x.astype(site.dtype), _same, dtype=site.dtype)


@rule("reduce_precision")
def _round(site: Site, value: Lazy) -> Lazy:
    if site.params["mantissa_bits"] < jnp.finfo(value.dtype).nmant:
        raise Unfactorable("it is rounded to low precision")
    return value.map(site.run, _same)  # `jax.checkpoint` marks what it saves in this way.


@rule("real")
def _real(site: Site, value: Lazy) -> Lazy:
    if any(jnp.iscomplexobj(part.coefficient) for part in value.shared):
        raise site.needs_dense()
    shared = tuple(part._replace(array=part.array.real) for part in value.shared)
    terms = tuple(real for term in value.terms for real in low_rank.real_part(term))
    return lazy.worthwhile(value.replace(shared=shared, terms=terms, dtype=site.dtype))


@rule("conj")
def _conjugate(site: Site, value: Lazy) -> Lazy:
    return _convert(site, trees.conj(value))


@rule("stop_gradient")
def _stop_gradient(site: Site, value: Lazy) -> Lazy:
    return jax.lax.stop_gradient(value)


@rule("copy", "copy_p", "name", "pvary", "sharding_constraint")
def _annotate(site: Site, value: Lazy) -> Lazy:
    return value.map(site.run, _same)


@rule("reshape", "squeeze", "expand_dims", "broadcast_in_dim")
def _reshape(site: Site, value: Lazy, *_: Value) -> Lazy:
    if site.params.get("dimensions") and site.equation.primitive.name == "reshape":
        value = transpose(value, site.params["dimensions"])
    broadcast = list(site.params.get("broadcast_dimensions", ()))
    if math.prod(site.shape) != math.prod(value.shape) or broadcast != sorted(broadcast):
        raise site.needs_dense()
    return value.map(lambda x: x.reshape(site.shape), _same, shape=site.shape)


def transpose(value: Lazy, permutation: Sequence[int]) -> Lazy:
    return value.map(
        lambda x: x.transpose(permutation),
        lambda term: low_rank.transpose(term, value.shape, permutation),
        shape=tuple(value.shape[axis] for axis in permutation),
    )


@rule("transpose")
def _transpose(site: Site, value: Lazy) -> Lazy:
    return transpose(value, site.params["permutation"])


def _along(value: Lazy, axis: int, fn: Callable[[jax.Array, int], jax.Array], size: int) -> Lazy:
    """Applies `fn(array, axis)`, which moves entries along the axis and gives it `size`."""
    if size == 0:
        raise Unfactorable("it is empty")
    return value.map(
        lambda x: fn(x, axis),
        lambda term: low_rank.along_axis(term, value.shape, axis, lambda x: fn(x, 1)),
        shape=(*value.shape[:axis], size, *value.shape[axis + 1 :]),
    )


def _slice_axis(value: Lazy, axis: int, start: int, stop: int, step: int = 1) -> Lazy:
    size = len(range(start, stop, step))
    if size == value.shape[axis]:
        return value
    return _along(value, axis, lambda x, a: jax.lax.slice_in_dim(x, start, stop, step, a), size)


def _pad_axis(value: Lazy, axis: int, widths: tuple[int, int, int], size: int) -> Lazy:
    def pad(x: jax.Array, along: int) -> jax.Array:
        config = [widths if a == along else (0, 0, 0) for a in range(x.ndim)]
        return jax.lax.pad(x, jnp.zeros((), x.dtype), config)

    return _along(value, axis, pad, size) if any(widths) else value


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


@rule("rev")
def _reverse(site: Site, value: Lazy) -> Lazy:
    for axis in site.params["dimensions"]:
        value = _along(value, axis, jnp.flip, value.shape[axis])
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
        return _rows(site, low + (gap + 1) * jnp.arange(len(value.array)), value.array)
    assert isinstance(value, Lazy)
    for axis, widths in enumerate(config):
        value = _pad_axis(value, axis, widths, site.shape[axis])
    return lazy.worthwhile(value)


@rule("concatenate")
def _concatenate(site: Site, *values: Value) -> Lazy:
    axis, start = site.params["dimension"], 0
    padded = []
    for value in values:
        shape = jnp.shape(value.array) if isinstance(value, Dense) else value.shape  # type: ignore[union-attr]
        size = site.shape[axis]
        widths = (start, size - start - shape[axis], 0)
        padded.append(_pad_axis(_as_lazy(site, value, shape), axis, widths, size))
        start += shape[axis]
    result = padded[0]
    for value in padded[1:]:
        result = lazy.add(result, value)
    return lazy.worthwhile(result)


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
        return _multiply(site, lhs, rhs)
    return multiply_matrices(site, lhs, rhs, site.params["dimension_numbers"], site.run)


def _lookup_rows(site: Site, indices: Any, height: int) -> jax.Array:
    """Flat indices into the first axis, of which those that read nothing are out of range."""
    indices = jnp.ravel(indices)
    if jnp.iinfo(indices.dtype).bits < 32 or jnp.issubdtype(indices.dtype, jnp.unsignedinteger):
        indices = indices.astype(int)
    clips = site.params["mode"] == jax.lax.GatherScatterMode.CLIP
    if site.equation.primitive.name == "gather":
        clips = site.params["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP
    return jnp.clip(indices, 0, height - 1) if clips else indices


def _looks_up_rows(numbers: Sequence[Any], index_rank: int, table_rank: int) -> bool:
    """Whether the dimension numbers of a gather or a scatter are those of `table[indices]`."""
    trailing = tuple(range(index_rank - 1, index_rank + table_rank - 2))
    return table_rank > 1 and tuple(map(tuple, numbers)) == (trailing, (0,), (0,), (), ())


@rule("gather")
def _gather(site: Site, table: Value, indices: Value) -> jax.Array:
    if not (isinstance(table, Lazy) and isinstance(indices, Dense)):
        raise site.needs_dense()
    numbers, whole_rows = site.params["dimension_numbers"], (1, *table.shape[1:])
    if tuple(site.params["slice_sizes"]) != whole_rows or not _looks_up_rows(
        numbers, jnp.ndim(indices.array), len(table.shape)
    ):
        raise site.needs_dense()
    rows = _lookup_rows(site, indices.array, table.shape[0])
    out = products.apply_to_parts(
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


@rule("scatter-add", "scatter_add")
def _scatter_add(site: Site, table: Value, indices: Value, updates: Value) -> Lazy:
    if not (isinstance(indices, Dense) and isinstance(updates, Dense)):
        raise site.needs_dense()
    index_rank = jnp.ndim(indices.array)
    if jnp.shape(updates.array)[index_rank - 1 :] != site.shape[1:] or not _looks_up_rows(
        site.params["dimension_numbers"], index_rank, len(site.shape)
    ):
        raise Unfactorable("it is indexed other than by whole rows")
    rows = _rows(site, _lookup_rows(site, indices.array, site.shape[0]), updates.array)
    return lazy.worthwhile(lazy.add(_as_lazy(site, table, site.shape), rows))


def _rows(site: Site, indices: jax.Array, rows: jax.Array) -> Lazy:
    """A table of zeros, but for `rows` at `indices`."""
    site.require_start()
    if not jnp.size(rows) * math.prod(site.shape):
        raise Unfactorable("it is empty")
    height, width = site.shape[0], math.prod(site.shape[1:])
    layout = layouts.coalesce(layouts.row_major([("left", height), ("right", width)]))
    term = LowRank(indices.reshape(1, -1, 1), jnp.reshape(rows, (1, -1, width)), layout)
    return lazy.worthwhile(Lazy((), (term,), site.shape, site.dtype, frozenset([site.origin])))
