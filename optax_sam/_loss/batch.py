"""What a batch is: arrays with a row for each example, their weights, and shared scalars."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import checks
from optax_sam._base.trees import PyTree

ExampleWeights = Callable[[Any], Any] | None
WEIGHTS_EXAMPLE = "example_weights=lambda batch: batch['mask'].sum(1)"
_NOT_NUMBERS = tuple("OSTUMm")  # NumPy's kinds for objects, strings and times.


class _Absent:
    def __repr__(self) -> str:
        return "<absent>"


# The default of a `batch` argument, since `None` is a batch like any other.
ABSENT: Any = _Absent()


class Unsplit(NamedTuple):
    """Marks an argument, such as a model's state, as outside the batch, whatever its shape."""

    value: PyTree


class Batch(NamedTuple):
    """A batch or a part of one, as the loops see it."""

    data: PyTree  # Arrays with a row for each example.
    weights: jax.Array | None
    keys: list[jax.Array]

    @property
    def size(self) -> int:
        return len(jax.tree.leaves(self.data)[0])

    def map_examples(self, fn: Callable[[jax.Array], jax.Array]) -> "Batch":
        data, weights = jax.tree.map(fn, (self.data, self.weights))
        return self._replace(data=data, weights=weights)

    def fold_keys(self, index: Any) -> "Batch":
        return self._replace(keys=[fold_in(keys, index) for keys in self.keys])

    def as_padding(self) -> "Batch":
        """One example of weight 0, which stands in for an empty batch."""
        zeros = self.map_examples(lambda x: jnp.zeros_like(x, shape=(1, *x.shape[1:])))
        return zeros._replace(weights=jnp.zeros(1))


def fold_in(keys: jax.Array, index: Any) -> jax.Array:
    """`jax.random.fold_in`, for an array of keys of any shape."""
    return (
        jax.vmap(fold_in, (0, None))(keys, index) if keys.ndim else jax.random.fold_in(keys, index)
    )


def has_rows(leaf: Any) -> bool:
    """Whether a leaf of a batch is split. The others are shared by all examples."""
    return checks.is_array(leaf) and leaf.ndim > 0


def _own_shape(node: Any) -> tuple[int, ...] | None:
    """The shape of something other than an array that acts as one, such as a sparse matrix."""
    shape = None if checks.is_array(node) else getattr(node, "shape", None)
    if not (isinstance(shape, tuple) and shape and all(isinstance(n, int) for n in shape)):
        return None
    entries = [math.prod(x.shape[1:]) for x in jax.tree.leaves(node) if has_rows(x)]
    of_one_example = any(count % (math.prod(shape) or 1) == 0 for count in entries)
    return None if of_one_example and not hasattr(node, "dtype") else shape


def _is_opaque(node: Any) -> bool:
    """Whether `node`'s leading axis is not that of its leaves, as in a sparse matrix."""
    shape = _own_shape(node)
    if shape is None:
        return False

    def lengthen(x: Any) -> Any:
        return jax.ShapeDtypeStruct((len(x) + 1, *x.shape[1:]), x.dtype) if has_rows(x) else x

    try:
        return bool(jax.tree.map(lengthen, node).shape != (shape[0] + 1, *shape[1:]))
    except (TypeError, ValueError, AttributeError, AssertionError):  # The leaves do not fit it.
        return True


def _is_scalar_list(node: Any) -> bool:
    """Whether `node` is a list or tuple of several numbers or strings."""
    return (
        type(node) in (list, tuple)
        and len(node) > 1
        and jax.tree_util.all_leaves(node)
        and not any(has_rows(x) or _own_shape(x) for x in node)
    )


class NamedArray(NamedTuple):
    """An array or array-like in an argument, with its name for messages and its leading size."""

    name: str
    value: Any
    size: int

    def __str__(self) -> str:
        if checks.is_array(self.value):
            return f"{self.name} is {checks.describe(self.value)}"
        kind = type(self.value).__name__
        return f"{self.name} is a {kind} of shape {getattr(self.value, 'shape', (self.size,))}"


def named_arrays(name: str, tree: PyTree) -> list[NamedArray]:
    """The arrays in `tree` that have an axis, and the array-likes such as sparse matrices."""
    nodes = jax.tree.leaves_with_path(tree, lambda x: isinstance(x, Unsplit) or _is_opaque(x))
    return [
        NamedArray(name + jax.tree_util.keystr(path), x, x.shape[0])
        for path, x in nodes
        if has_rows(x) or _own_shape(x)
    ]


def require_numbers(found: Sequence[NamedArray]) -> None:
    for array in found:
        if checks.is_array(array.value) and getattr(array.value.dtype, "kind", "") in _NOT_NUMBERS:
            raise TypeError(
                f"{array}, which JAX cannot compute with. Turn it into numbers, or take it out of "
                "the batch."
            )


def count_examples(arguments: dict[str, PyTree]) -> int:
    """The size of the batch that the named `arguments` hold together."""
    found = [array for name, tree in arguments.items() for array in named_arrays(name, tree)]
    require_numbers(found)
    sizes = {array.size for array in found}
    if len(sizes) != 1:
        listed = ", ".join(map(str, found[:12]))
        listed = listed or f"{' and '.join(arguments)} has no leaves with an axis"
        raise ValueError(
            f"The arrays of a batch must share a leading example axis, but {listed}. Only scalars "
            "are shared by all examples; pass anything else that is not per example as another "
            "argument, or bind it with functools.partial."
        )
    return sizes.pop()


def require_splittable(arguments: dict[str, PyTree], size: int) -> None:
    """Refuses sparse matrices and lists of scalars, whose examples are not rows of arrays."""
    for name, tree in arguments.items():
        for array in named_arrays(name, tree):
            if not checks.is_array(array.value):
                raise TypeError(
                    f"{array}, which cannot be split into examples along its leaves' leading axis. "
                    "Pass it as a dense array or, to keep it compact, as arrays with a row for "
                    "each example from which the loss builds it: for a BCOO, the data and indices "
                    "of a matrix with n_batch=1."
                )
        for path, node in jax.tree.leaves_with_path(tree, _is_scalar_list):
            if _is_scalar_list(node) and len(node) == size:
                raise TypeError(
                    f"{NamedArray(name + jax.tree_util.keystr(path), node, size)}, as long as the "
                    "batch, but its entries are scalars, which all examples share. If it is per "
                    "example, make it an array; if not, pass it as another argument."
                )


def rows(tree: PyTree) -> list[jax.Array]:
    """The leaves of a batch that are split."""
    return [jnp.asarray(x) for x in jax.tree.leaves(tree) if has_rows(x)]


def with_rows(tree: PyTree, new_rows: Sequence[jax.Array]) -> PyTree:
    """The batch `tree`, with other examples in place of `rows(tree)`."""
    fresh = iter(new_rows)
    return jax.tree.map(lambda x: next(fresh) if has_rows(x) else x, tree)


def check_weights(name: str, weights: Any) -> None:
    """Requires real weights that, if they are known, are finite and not negative."""
    if jnp.iscomplexobj(weights):
        raise TypeError(
            f"{name} must be real, got {checks.describe(weights)}. Take their absolute values."
        )
    if checks.is_traced(weights):
        return
    known = np.asarray(weights, float)
    if not np.all(np.isfinite(known) & (known >= 0)):
        raise ValueError(
            f"{name} must be finite and not negative, got values from {known.min():g} to "
            f"{known.max():g}. Use 0 for padding."
        )


def weights_of(example_weights: Callable[[Any], Any], batch: PyTree, size: int) -> Any:
    """Calls the user's `example_weights` on `batch`, and checks the result."""
    weights = example_weights(batch)
    if isinstance(weights, (list, tuple)):
        weights = jnp.asarray(weights)
    if not checks.is_array(weights) or weights.shape != (size,) or jnp.iscomplexobj(weights):
        raise ValueError(
            f"example_weights must return {size} finite numbers, one real weight for each of the "
            f"{size} examples, got {checks.describe(weights)}. Try {WEIGHTS_EXAMPLE}."
        )
    check_weights("example_weights", weights)
    return weights
