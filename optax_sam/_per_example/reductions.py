"""Reductions of per-example gradients, in memory bounded by the microbatch."""

import functools
import math
from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from optax_sam._base import checks, compiled, leaves, trees
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._batching import pairs
from optax_sam._batching.outputs import Outputs
from optax_sam._loss import batch as batches
from optax_sam._loss.batch import Batch
from optax_sam._loss.call import BatchArgnums, Call, batch_slots, check_batch_argnums
from optax_sam._loss.settings import Settings, takes_settings
from optax_sam._per_example import mapping
from optax_sam._per_example.examples import (
    EngineOptions,
    Examples,
    as_row,
    bind,
    evaluate,
    per_example_function,
)

_CALL = (
    "Call fn(params, batch, other_batch, ...) or, with batch_argnums=(1, 2), "
    "fn(params, x, y, other_x, other_y, ...)."
)


def _like_params(specs: PyTree, axis: Any) -> PyTree:
    return specs


def _by_example(specs: PyTree, axis: Any) -> PartitionSpec:
    return PartitionSpec(axis)


@takes_settings
def per_example_grad_norms(
    loss_fn: Callable[..., Any], **options: Unpack[EngineOptions]
) -> Callable[..., Any]:
    r"""The norms \(\|g_i\|_2\) of the examples' gradients, over all leaves.

    The arguments are those of `per_example_grad`. `factored` allows the factored engine, which
    changes speed only.

    Returns:
        A function of `loss_fn`'s arguments that returns `(B,)` norms, in float32 at least.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax_sam
        >>> def loss_fn(w, x):
        ...     return jnp.mean(x @ w)
        >>> x = jnp.array([[3.0, 4.0], [0.0, 1.0]])
        >>> print(optax_sam.per_example_grad_norms(loss_fn)(jnp.ones(2), x))
        [5. 1.]

    References:
        Goodfellow, [Efficient Per-Example Gradient
        Computations](https://arxiv.org/abs/1510.01799), 2015.
    """
    norms = functools.partial(mapping.compute, fn=lambda g: trees.norm(leaves.trainable(g)))
    return per_example_function(
        "per_example_grad_norms", loss_fn, options, norms, _by_example, is_local=True
    )


def _check_dtype(dtype: DTypeLike) -> None:
    try:
        floating = jnp.issubdtype(jnp.dtype(dtype), jnp.floating)
    except TypeError:
        floating = False
    if not floating:
        raise TypeError(
            f"dtype must be a real floating type, got {checks.describe(dtype)}. Try "
            "dtype=jnp.float32."
        )


def _in_dtype(total: PyTree, dtype: DTypeLike) -> PyTree:
    as_complex = np.result_type(trees.wide_dtype(dtype), np.complex64)
    return jax.tree.map(lambda x: x.astype(as_complex if jnp.iscomplexobj(x) else dtype), total)


@takes_settings
def clipped_grad_sum(
    loss_fn: Callable[..., Any],
    clip_norm: Scalar,
    *,
    dtype: DTypeLike | None = None,
    **options: Unpack[EngineOptions],
) -> Callable[..., Any]:
    r"""The sum of clipped gradients, \(\sum_i g_i \min(1, C / \|g_i\|_2)\): the core of DP-SGD.

    It adds no noise and accounts for no privacy. No example moves the sum by more than \(C\),
    whatever it holds: each one of positive weight counts once, and one whose gradient or norm is
    not finite adds nothing. The other arguments are those of `per_example_grad_norms`.

    Args:
        loss_fn: The ordinary batch loss.
        clip_norm: \(C\), which may be traced. 0 gives zeros.
        dtype: The type of the result. `None` is the parameters' own, and float32 at least, since
            rounding to half precision breaks the bound.

    Returns:
        A function of `loss_fn`'s arguments that returns a tree like the parameters.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax_sam
        >>> def loss_fn(w, x):
        ...     return jnp.mean(x @ w)
        >>> x = jnp.array([[4.0, 0.0], [0.0, 0.5]])
        >>> print(optax_sam.clipped_grad_sum(loss_fn, 1.0)(jnp.ones(2), x))
        [1.  0.5]

    References:
        Abadi et al., [Deep Learning with Differential
        Privacy](https://arxiv.org/abs/1607.00133), 2016.
    """
    checks.number("clip_norm", clip_norm, "clip_norm=1.0", high=math.inf, open_high=False)
    if dtype is not None:
        _check_dtype(dtype)

    def compute(examples: Examples) -> tuple[PyTree, PyTree]:
        limit = jnp.asarray(clip_norm, trees.real_dtype(examples.trainable))

        def of_example(example: Batch) -> Outputs:
            grads, aux = examples.gradient_and_aux(example)
            return Outputs(clipped=(trees.conj(grads), limit), rows=as_row(aux))

        results = examples.sweep(of_example)
        total = results.clipped
        if checks.is_traced(clip_norm):
            total = trees.nan_unless(limit >= 0, total)
        total = total if dtype is None else _in_dtype(total, dtype)
        return leaves.fill_zeros(total, examples.loss.params), results.rows

    # Token weights are off: for privacy, whether an example counts must not depend on the others.
    return per_example_function(
        "clipped_grad_sum", loss_fn, options, compute, _like_params, counts_tokens=False
    )


@takes_settings
def per_example_gram(
    loss_fn: Callable[..., Any], **options: Unpack[EngineOptions]
) -> Callable[..., Any]:
    r"""The inner products \(K_{ij} = g_i \cdot g_j\): the empirical neural tangent kernel.

    A block of at most `microbatch_size` gradients is stored, and the rest are computed again for
    each block. A complex parameter counts as two real ones. The arguments are those of
    `per_example_grad_norms`.

    Returns:
        A function of `loss_fn`'s arguments that returns the `(B, B)` matrix. With `axis_name`,
        each device gets the rows of its own examples, against every device's.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax_sam
        >>> def loss_fn(w, x):
        ...     return jnp.mean(x @ w)
        >>> x = jnp.array([[3.0, 4.0], [0.0, 1.0]])
        >>> optax_sam.per_example_gram(loss_fn)(jnp.ones(2), x).tolist()
        [[25.0, 4.0], [4.0, 1.0]]

    References:
        Jacot et al., [Neural Tangent Kernel: Convergence and Generalization in Neural
        Networks](https://arxiv.org/abs/1806.07572), 2018.
    """

    def compute(examples: Examples) -> tuple[PyTree, PyTree]:
        batch, devices = examples.loss.batch, examples.loss.devices
        matrix, aux = pairs.gram(examples.gradient_and_aux, batch, devices, examples.loss.settings)
        # If the gradients of an example's tokens cancel, its squared norm can round to below zero.
        row, column = (jax.lax.broadcasted_iota(jnp.int32, matrix.shape, axis) for axis in (0, 1))
        on_diagonal = column == row + devices.index * batch.size
        return jnp.where(on_diagonal & (matrix < 0), 0, matrix), aux

    return per_example_function("per_example_gram", loss_fn, options, compute, _by_example)


@takes_settings
def per_example_grad_moments(
    loss_fn: Callable[..., Any], **options: Unpack[EngineOptions]
) -> Callable[..., Any]:
    r"""The mean and the population variance of the examples' gradients, entry by entry.

    \[ \bar g = \sum_i w_i\, g_i, \qquad \sigma^2 = \sum_i w_i\, |g_i - \bar g|^2 \]

    The \(w_i\) are `example_weights`, or a token mean's counts, scaled to sum to 1.
    The arguments are those of `per_example_grad_norms`.

    Returns:
        A function of `loss_fn`'s arguments that returns `(mean, variance)`, trees like the
        parameters. The variance is real, in float32 at least.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax_sam
        >>> def loss_fn(w, x):
        ...     return jnp.mean(x @ w)
        >>> x = jnp.array([[3.0, 4.0], [1.0, 0.0]])
        >>> print(*optax_sam.per_example_grad_moments(loss_fn)(jnp.ones(2), x))
        [2. 2.] [1. 4.]
    """

    def compute(examples: Examples) -> tuple[PyTree, PyTree]:
        def of_example(example: Batch) -> Outputs:
            grads, aux = examples.gradient_and_aux(example)
            return Outputs(moments=trees.conj(grads), rows=as_row(aux))

        results = examples.sweep(of_example)
        moments = tuple(leaves.fill_zeros(x, examples.loss.params) for x in results.moments)
        return moments, results.rows

    return per_example_function(
        "per_example_grad_moments", loss_fn, options, compute, lambda specs, _: (specs, specs)
    )


def _take_other(both: Call, batch_argnums: BatchArgnums) -> tuple[Call, tuple[Any, ...]]:
    """Returns the call without the other batch, and the other batch's arguments."""
    count = len(check_batch_argnums(batch_argnums)) or 1
    if "other_batch" in both.kwargs:
        kwargs = dict(both.kwargs)
        other = kwargs.pop("other_batch")
        if count > 1 and not (isinstance(other, (tuple, list)) and len(other) == count):
            raise TypeError(
                f"other_batch must hold the {count} arguments that batch_argnums names, got "
                f"{checks.describe(other)}. Try other_batch=(other_x, other_y)."
            )
        return both._replace(kwargs=kwargs), (other,) if count == 1 else tuple(other)
    last = max(map(both.positions().__getitem__, batch_slots(both, batch_argnums)))
    if len(both.args) < last + count:
        raise TypeError(f"other_batch is missing: it follows the batch. {_CALL}")
    args = both.args[:last] + both.args[last + count :]
    return both._replace(args=args), both.args[last : last + count]


def _calls(both: Call, batch_argnums: BatchArgnums) -> tuple[Call, Call]:
    call, other = _take_other(both, batch_argnums)
    slots = sorted(batch_slots(call, batch_argnums), key=call.positions().__getitem__)
    other_call = call.replacing(dict(zip(slots, other, strict=True)))
    if not batches.named_arrays("", other):
        raise TypeError(
            "other_batch must hold examples as the batch does, got "
            f"{', '.join(map(checks.describe, other))}. {_CALL}"
        )
    batches.count_examples({"other_batch": other if len(other) > 1 else other[0]})
    return call, other_call


@takes_settings
def per_example_cross_gram(
    loss_fn: Callable[..., Any], **options: Unpack[EngineOptions]
) -> Callable[..., Any]:
    r"""The inner products \(K_{ij} = g_i \cdot g'_j\) between the gradients of two batches.

    It stores blocks of the smaller batch's gradients. The batches may differ in size and in their
    other axes, such as the length of a sequence. The arguments are those of `per_example_gram`
    and apply to both batches, but aux is the first one's alone.

    Returns:
        A function of `loss_fn`'s arguments, with the other batch's right after the batch's:
        `(params, batch, other_batch, key)` for `loss_fn(params, batch, key)`. It returns the
        `(B, B_other)` matrix. With `axis_name` both batches are split, and each device gets the
        rows of its own examples against all of `other_batch`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax_sam
        >>> def loss_fn(w, x):
        ...     return jnp.mean(x @ w)
        >>> train, test = jnp.array([[3.0, 4.0], [0.0, 1.0]]), jnp.array([[1.0, -1.0]])
        >>> optax_sam.per_example_cross_gram(loss_fn)(jnp.ones(2), train, test).tolist()
        [[-1.0], [-1.0]]

    References:
        Pruthi et al., [Estimating Training Data Influence by Tracing Gradient
        Descent](https://arxiv.org/abs/2002.08484), 2020.
    """
    settings = Settings.of(loss_fn, **options)

    def run(*calls: Call) -> tuple[PyTree, PyTree]:
        both = [bind(settings, call) for call in calls]

        def at(trainable: PyTree) -> tuple[PyTree, PyTree]:
            sides = [(x._replace(trainable=trainable).gradient_and_aux, x.loss.batch) for x in both]
            return pairs.cross_gram(sides[0], sides[1], both[0].loss.devices, settings)

        return compiled.run(at, both[0].trainable)

    def cross_gram(params: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        calls = _calls(Call(loss_fn, params, args, kwargs), settings.batch_argnums)
        return evaluate("per_example_cross_gram", settings, run, _by_example, *calls)

    return cross_gram
