"""Arithmetic on trees of floating arrays that neither overflows nor underflows.

Everything accumulates in float32 at least, and treats a complex number as two real ones.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import hardware

PyTree = Any
Scalar = float | jax.Array

_LARGE = 2**14


def wide_dtype(dtype: Any) -> np.dtype:
    """`dtype`, or float32 where that has more bits or `dtype` is not floating."""
    narrow = not jnp.issubdtype(dtype, jnp.inexact) or jnp.finfo(dtype).bits < 32
    return np.dtype(np.float32 if narrow else dtype)


def is_floating(x: Any) -> bool:
    return bool(jnp.issubdtype(jnp.result_type(x), jnp.inexact))


def real_dtype(tree: PyTree) -> np.dtype:
    """The widest real precision among the leaves, and float32 at least."""
    dtypes = [jnp.finfo(wide_dtype(jnp.result_type(x))).dtype for x in jax.tree.leaves(tree)]
    return np.result_type(np.float32, *dtypes)


def size_in_bytes(tree: PyTree) -> int:
    """The memory that a tree of arrays, or of their types, takes."""
    arrays = [x for x in jax.tree.leaves(tree) if hasattr(x, "dtype")]
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays)


def widen(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.asarray(x, wide_dtype(jnp.result_type(x))), tree)


def cast_like(tree: PyTree, like: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: jnp.asarray(x, jnp.result_type(y)), tree, like)


def conj(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.conj(x) if jnp.iscomplexobj(x) else x, tree)


def scale(factor: Scalar, tree: PyTree) -> PyTree:
    r"""The multiple \(c\,x\) of a tree, in float32 at least.

    Examples:
        >>> from optax_sam import parts
        >>> print(parts.scale(2.0, {"w": 3.0})["w"])
        6.0
    """
    return jax.tree.map(lambda x: x * jnp.asarray(factor, x.dtype), widen(tree))


def add(tree: PyTree, other: PyTree, factor: Scalar | None = None) -> PyTree:
    r"""The sum \(x + c\,y\) of two trees, in float32 at least. No `factor` means \(c = 1\).

    Examples:
        >>> from optax_sam import parts
        >>> print(parts.add({"w": 1.0}, {"w": 3.0}, 2.0)["w"])
        7.0
    """
    other = widen(other) if factor is None else scale(factor, other)
    return jax.tree.map(lambda x, y: x + y.astype(x.dtype), widen(tree), other)


def divide(tree: PyTree, divisor: jax.Array) -> PyTree:
    """`tree / divisor`, widened; a zero divisor, which is a zero tree's norm, gives zero."""
    safe = jnp.where(divisor == 0, jnp.inf, divisor)

    def divide_leaf(x: jax.Array) -> jax.Array:
        if jnp.iscomplexobj(x):  # Complex division squares the divisor.
            return x * (1 / safe).astype(x.dtype)
        return x / safe.astype(x.dtype)

    return jax.tree.map(divide_leaf, widen(tree))


def abs_squared(x: jax.Array) -> jax.Array:
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


def safe_sqrt(x: jax.Array) -> jax.Array:
    """The square root, with derivative zero at zero."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def largest(x: jax.Array) -> jax.Array:
    """The largest magnitude, with no gradient, capped so that its reciprocal is a normal number."""
    magnitude = jnp.max(jnp.abs(jax.lax.stop_gradient(x)), initial=0)
    return jnp.minimum(magnitude, 1 / jnp.finfo(magnitude.dtype).tiny)


def power_of_two(size: jax.Array) -> jax.Array:
    """Rounds `size` down to a power of two, so that dividing by it is exact.

    It is 0 for a subnormal size and infinite for NaN. Otherwise its reciprocal is a normal number.
    """
    info, integer = jnp.finfo(size.dtype), np.dtype(f"int{8 * size.dtype.itemsize}")
    bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(size), integer)
    exponent = bits & integer.type((2**info.nexp - 1) << info.nmant)
    power = jax.lax.bitcast_convert_type(exponent, size.dtype)
    return jnp.where(power == 2 / info.tiny, 1 / info.tiny, power)


def as_divisor(size: jax.Array) -> jax.Array:
    return jnp.where(size < jnp.finfo(size.dtype).tiny, 1, size)


def unit_scale(x: jax.Array) -> jax.Array:
    """A positive constant by which `x` can be divided before it is squared."""
    return as_divisor(largest(x))


def rescaled_norm(x: jax.Array) -> jax.Array:
    """One array's Euclidean norm, in two passes and without a branch."""
    x = widen(x)
    size = unit_scale(x)
    return size * safe_sqrt(jnp.sum(abs_squared(x * (1 / size).astype(x.dtype))))


@jax.custom_batching.custom_vmap
def for_all(condition: jax.Array) -> jax.Array:
    """Under `vmap`, one condition for the whole batch, so that `cond` runs only one branch."""
    return condition


for_all.def_vmap(lambda size, mapped, condition: (for_all(condition.all()), False))


def _norm_rescaled_if_needed(x: jax.Array) -> jax.Array:
    squared = jnp.sum(abs_squared(widen(x)))
    # Above this bound, all the squares that underflowed would not have changed the sum.
    info = jnp.finfo(squared.dtype)
    exact = (squared > x.size * info.tiny / info.eps) & (squared < jnp.inf)
    return jax.lax.cond(for_all(exact), lambda: safe_sqrt(squared), lambda: rescaled_norm(x))


@jax.jit
def overflow_free_leaf_norm(x: jax.Array) -> jax.Array:
    # On a CPU, a pass over a large array costs more than a branch. Elsewhere, branches stall.
    if x.size >= _LARGE and hardware.is_cpu(x):
        return _norm_rescaled_if_needed(x)
    return rescaled_norm(x)


@jax.jit
def overflow_free_norm(arrays: list[jax.Array]) -> jax.Array:
    """The Euclidean norm over all the arrays. The factored engine knows this call by its name."""
    dtype = real_dtype(arrays)
    norms = [overflow_free_leaf_norm(x).astype(dtype) for x in arrays]
    return norms[0] if len(norms) == 1 else rescaled_norm(jnp.array(norms, dtype))


def norm(tree: PyTree) -> jax.Array:
    r"""The Euclidean norm over all leaves, \(\sqrt{\sum_i |x_i|^2}\), without overflow.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optax_sam import parts
        >>> print(f"{parts.norm([jnp.array([3e25]), jnp.array([4e25])]):.1e}")
        5.0e+25
    """
    return overflow_free_norm(jax.tree.leaves(tree))


def normalize(tree: PyTree) -> PyTree:
    r"""The unit vector \(x / \|x\|_2\) over all leaves, and zero for a zero tree.

    Every entry is NaN if one was not finite.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optax_sam import parts
        >>> print(parts.normalize(jnp.array([0.0, 2.0])))
        [0. 1.]
    """
    length = norm(tree)
    return divide(tree, jnp.where(length < jnp.inf, length, jnp.nan))


def inner(tree: PyTree, other: PyTree) -> jax.Array:
    r"""The real inner product over all leaves, \(\mathrm{Re} \sum_i \bar x_i y_i\).

    Examples:
        >>> import jax.numpy as jnp
        >>> from optax_sam import parts
        >>> print(parts.inner({"w": jnp.array([1.0, 2.0])}, {"w": jnp.array([3.0, 4.0])}))
        11.0
    """
    dtype = real_dtype((tree, other))
    # A product and a sum, unlike vdot, are defined for explicitly sharded arrays.
    sums = jax.tree.map(
        lambda x, y: jnp.sum(x * y.astype(x.dtype)).real.astype(dtype),
        conj(widen(tree)),
        widen(other),
    )
    return sum(jax.tree.leaves(sums), jnp.zeros((), dtype))


def reject(tree: PyTree, direction: PyTree) -> PyTree:
    r"""The component of \(x\) orthogonal to \(d\): \(x - (x \cdot d / d \cdot d)\, d\).

    A zero direction leaves the tree as it is.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optax_sam import parts
        >>> print(parts.reject(jnp.array([1.0, 2.0]), jnp.array([4.0, 0.0])))
        [0. 2.]
    """
    unit = normalize(direction)
    return add(tree, unit, -inner(tree, unit))


def all_finite(tree: PyTree) -> jax.Array:
    """Whether every leaf's sum is finite: the cheapest pass that shows any NaN or infinity."""
    checks = [jnp.isfinite(jnp.sum(widen(x))) for x in jax.tree.leaves(tree)]
    return functools.reduce(jnp.logical_and, checks, jnp.array(True))


def nan_unless(ok: jax.Array, tree: PyTree) -> PyTree:
    """Returns `tree` if `ok`, else NaN. It multiplies, since `where` would make factors dense."""
    factor = jnp.where(ok, 1.0, jnp.nan)
    return jax.tree.map(lambda x: x * factor.astype(x.dtype), tree)


def where(condition: jax.Array, tree: PyTree, other: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), tree, other)


@jax.custom_jvp
def with_slope(x: jax.Array, slope: Scalar) -> jax.Array:
    """`x`, with its derivative multiplied by `slope`."""
    return x


with_slope.defjvp(lambda xs, dxs: (xs[0], scale(xs[1], dxs[0]).astype(xs[0].dtype)))
