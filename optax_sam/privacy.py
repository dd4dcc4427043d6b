"""The clipped gradients of jax-privacy, computed by `clipped_grad_sum`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from optax_sam._base import checks, compiled, jaxprs, leaves, trees, varying
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._per_example.mapping import per_example_map
from optax_sam._per_example.reductions import clipped_grad_sum

with checks.needs_extra("optax_sam.privacy", "privacy"):
    from jax_privacy.clipping import AuxiliaryOutput, BoundedSensitivityCallable

__all__ = ["clipped_grad"]

# The least clip norm with `rescale_to_unit_norm`, so that 0 normalises each gradient without 0 / 0.
_VANISHING = 2.0**-60


def clipped_grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    l2_clip_norm: Scalar,
    rescale_to_unit_norm: bool = False,
    normalize_by: float = 1.0,
    batch_argnums: int | Sequence[int] = 1,
    keep_batch_dim: bool = True,
    return_values: bool = False,
    return_grad_norms: bool = False,
    pre_clipping_transform: Callable[[PyTree], PyTree] = lambda x: x,
    microbatch_size: int | None = None,
    nan_safe: bool = True,
    dtype: DTypeLike | None = None,
    prng_argnum: int | None = None,
    spmd_axis_name: str | None = None,
) -> BoundedSensitivityCallable:
    r"""`jax_privacy.clipped_grad`, with gradients left as factors where that is cheaper.

    \[ \frac{1}{n} \sum_i g_i \min(1, C / \|g_i\|_2) \]

    Args:
        fun: A scalar loss. It sees one example, or one user's examples, at a time.
        argnums: The argument to differentiate, or several, which gives a tuple.
        has_aux: Whether `fun` returns `(loss, aux)`.
        l2_clip_norm: \(C\), which may be traced.
        rescale_to_unit_norm: Whether to divide the sum by \(C\) too.
        normalize_by: \(n\), which must not depend on the data.
        batch_argnums: The arguments with a row for each example. Keyword arguments have one too.
        keep_batch_dim: Whether `fun` gets those rows with a leading axis of size 1.
        return_values: Whether to return each example's loss.
        return_grad_norms: Whether to return each gradient's norm, before it is transformed.
        pre_clipping_transform: Maps an example's gradient to the tree \(g_i\) that is clipped.
        microbatch_size: The most examples to differentiate at once. By default, memory decides.
        nan_safe: Whether entries of \(g_i\) that are not finite count as 0. Otherwise they are
            NaN in the sum.
        dtype: The type of the sum. It is float32 at least, since rounding to half precision lets
            one example move it by more than the sensitivity.
        prng_argnum: An argument of random keys, which are split among the examples.
        spmd_axis_name: Must be `None`. A sharded batch needs no name under `jit`.

    Returns:
        A function of `fun`'s arguments and of `is_padding_example=None`, with a `sensitivity()`.
        It returns the sum or, if anything more was asked for, the sum and
        `(values, grad_norms, aux)`. These three have a row for each example, and are not private.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optax_sam import privacy
        >>> grad_fn = privacy.clipped_grad(lambda w, x: jnp.mean(x @ w), l2_clip_norm=2.0)
        >>> x, padding = jnp.array([[4.0, 0.0], [0.0, 0.5], [9.0, 9.0]]), jnp.arange(3) == 2
        >>> print(grad_fn(jnp.ones(2), x, is_padding_example=padding), grad_fn.sensitivity())
        [2.  0.5] 2.0

    References:
        Abadi et al., [Deep Learning with Differential
        Privacy](https://arxiv.org/abs/1607.00133), 2016.
    """
    checks.function("fun", fun, "clipped_grad(loss_fn, l2_clip_norm=1.0)")
    checks.function("pre_clipping_transform", pre_clipping_transform, "lambda grads: grads")
    checks.number("l2_clip_norm", l2_clip_norm, "l2_clip_norm=1.0", high=math.inf, open_high=False)
    checks.number("normalize_by", normalize_by, "normalize_by=1.0", open_low=True)
    if microbatch_size is not None:
        checks.static_count("microbatch_size", microbatch_size, "microbatch_size=32")
    _refuse_what_cannot_be_honoured(dtype, spmd_axis_name)
    places = _positions(argnums=argnums, batch_argnums=batch_argnums, prng_argnum=prng_argnum)
    returns_aux = has_aux or return_values or return_grad_norms
    least = _VANISHING if rescale_to_unit_norm else 0.0
    limit = (jnp.maximum if checks.is_traced(l2_clip_norm) else max)(l2_clip_norm, least)

    def differentiate(args: list[Any], kwargs: dict[str, Any]) -> tuple[PyTree, AuxiliaryOutput]:
        for i in places["batch_argnums"] if keep_batch_dim else ():
            args[i] = jax.tree.map(lambda x: x[None], args[i])
        output, grads = jax.value_and_grad(fun, argnums, has_aux)(*args, **kwargs)
        value, aux = output if has_aux else (output, None)
        grads = jaxprs.mark_gradient(grads)
        norm = trees.norm(grads) if return_grad_norms else None
        extras = AuxiliaryOutput(value if return_values else None, norm, aux)
        return pre_clipping_transform(grads), extras

    def grad_fn(*args: Any, is_padding_example: Any = None, **kwargs: Any) -> Any:
        shared, rows, is_real = _separate(args, kwargs, is_padding_example, places)
        params = jax.tree.map(shared.get, argnums if isinstance(argnums, int) else tuple(argnums))

        def of_example(shared: dict[int, Any], row: Any) -> tuple[PyTree, AuxiliaryOutput]:
            by_place = shared | row[0]
            return differentiate([by_place[i] for i in range(len(args))], row[1])

        like = pre_clipping_transform(jax.tree.map(jnp.asarray, params))
        like = trees.widen(optax.tree.cast(like, dtype))
        total, extras = _clipped_sum(
            of_example, like, shared, rows, is_real, limit, nan_safe, microbatch_size
        )
        divisors = (limit, normalize_by) if rescale_to_unit_norm else (normalize_by,)
        for divisor in divisors:
            total = jax.tree.map(lambda x, by=divisor: x / jnp.asarray(by, x.dtype), total)
        if keep_batch_dim:
            extras = jax.tree.map(lambda x: x[:, 0] if x.shape[1:2] == (1,) else x, extras)
        return (total, extras) if returns_aux else total

    bound = (1.0 if rescale_to_unit_norm else l2_clip_norm) / normalize_by
    return BoundedSensitivityCallable(grad_fn, bound, returns_aux)


def _refuse_what_cannot_be_honoured(dtype: DTypeLike | None, spmd_axis_name: str | None) -> None:
    if dtype is not None and trees.wide_dtype(dtype) != jnp.dtype(dtype):
        raise ValueError(
            f"dtype={jnp.dtype(dtype)} would round the sum so that one example could move it by "
            "more than sensitivity(). Pass dtype=jnp.float32, and cast after the noise is added."
        )
    if spmd_axis_name is not None:
        raise ValueError(
            f"spmd_axis_name={spmd_axis_name!r} names the axis of one vmap over the examples, but "
            "there is none here. Leave it out: under jit, a sharded batch stays sharded."
        )


def _positions(**options: Any) -> dict[str, list[int]]:
    """Returns each option's argument numbers as a list. Raises if a number appears twice."""
    places = {name: jax.tree.leaves(value) for name, value in options.items()}
    for name, numbers in places.items():
        for number in numbers or ([] if name == "prng_argnum" else [options[name]]):
            checks.static_count(name, number, "argnums=0, batch_argnums=(1, 2)", low=0)
    if len(set(jax.tree.leaves(places))) != len(jax.tree.leaves(places)):
        raise ValueError(
            f"No argument may be named twice, got {options}. Try argnums=0, batch_argnums=(1, 2)."
        )
    return places


def _separate(
    args: tuple[Any, ...], kwargs: dict[str, Any], is_padding: Any, places: dict[str, list[int]]
) -> tuple[dict[int, Any], PyTree, jax.Array]:
    """Returns the shared arguments, the per-example `(args, kwargs)`, and `~is_padding`."""
    for name, numbers in places.items():
        if max(numbers, default=0) >= len(args):
            raise ValueError(
                f"{name} names argument {max(numbers)}, but the call has {len(args)} positional "
                "arguments. Pass it by position."
            )
    shared = dict(enumerate(args))
    rows = {i: shared.pop(i) for i in places["batch_argnums"]}
    shapes = [np.shape(x) for x in jax.tree.leaves((rows, kwargs))]
    if len({shape[:1] for shape in shapes}) != 1 or () in shapes:
        raise ValueError(
            "The batch_argnums and keyword arguments must all have a row for each example, got "
            f"the shapes {shapes}. Pass what the examples share by position."
        )
    size = shapes[0][0]
    is_real = jnp.ones(size, bool) if is_padding is None else ~jnp.asarray(is_padding, bool)
    if is_real.shape != (size,):
        raise ValueError(
            f"is_padding_example must have the shape ({size},), got "
            f"{checks.describe(is_padding)}. Try is_padding_example=indices < 0."
        )
    for i in places["prng_argnum"]:
        rows[i] = jax.tree.map(lambda key: jax.random.split(key, size), shared.pop(i))
    # Under shard_map, JAX would sum a replicated argument's gradient over the devices.
    for i in places["argnums"]:
        shared[i] = varying.over(varying.axes_of(rows), shared[i])
    return shared, (rows, kwargs), is_real


@jax.custom_vjp
def _with_gradient(like: PyTree, gradient: PyTree) -> jax.Array:
    """A loss of 0 whose gradient in `like` is `gradient`, so that any tree can be clipped."""
    return jnp.zeros(())


_with_gradient.defvjp(
    lambda like, gradient: (jnp.zeros(()), gradient), lambda gradient, _: (gradient, None)
)


def _clipped_sum(
    of_example: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]],
    like: PyTree,
    shared: PyTree,
    rows: PyTree,
    is_real: jax.Array,
    limit: Scalar,
    nan_safe: bool,
    microbatch_size: int | None,
) -> tuple[PyTree, PyTree]:
    """Returns the clipped sum of the vectors of the examples in `is_real`, and all the extras.

    `of_example(shared, row)` gives an example's vector, a tree like `like`, and its extras.
    `nan_safe` zeroes single entries, which a factored vector does not have. So a vector that is not
    finite is left out of the factored sum. A dense sum adds it, and runs only if there is one.
    """

    def is_operand(x: Any) -> bool:  # Keys stay in the closure, where the examples share them.
        return isinstance(x, jax.Array) and not checks.is_key(x) and x.dtype != np.uint32

    def vector_of(row: PyTree, operands: PyTree) -> tuple[PyTree, PyTree]:
        vector, extras = of_example(leaves.merge(operands, shared), row)
        return trees.cast_like(vector, like), extras

    def factored(like: PyTree, example: PyTree, operands: PyTree) -> tuple[jax.Array, PyTree]:
        vector, extras = vector_of(example[0], operands)
        is_finite = trees.all_finite(vector)
        vector = trees.nan_unless(is_finite & example[1], vector)  # A NaN vector adds nothing.
        return _with_gradient(like, vector), (is_finite, extras)

    def dense(like: PyTree, example: PyTree, operands: PyTree) -> jax.Array:
        vector, _ = vector_of(example[0], operands)
        if nan_safe:
            vector = jax.tree.map(lambda x: jnp.nan_to_num(x, posinf=0, neginf=0), vector)
        clipped = trees.scale(jnp.nan_to_num(jnp.minimum(1, limit / trees.norm(vector))), vector)
        return _with_gradient(like, trees.where(example[1], clipped, optax.tree.zeros_like(like)))

    operands = jax.tree.map(lambda x: x if is_operand(x) else None, shared)
    # With an empty axis_name, each device of a `pmap` or `shard_map` sums its own examples.
    options: dict[str, Any] = {"batch_argnums": 1, "keep_batch_dim": False, "axis_name": ()}
    options["reduction"] = "sum"  # `fun` is one example's loss, so there is nothing to prove.
    total, (is_finite, extras) = clipped_grad_sum(
        factored, limit, has_aux=True, microbatch_size=microbatch_size, **options
    )(like, (rows, is_real), operands)
    left_out = is_real & ~is_finite

    def add_the_rest(total: PyTree, operands: PyTree) -> PyTree:
        options.update(reduce="sum", microbatch_size=1, factored=False)
        rest = per_example_map(dense, lambda vector: vector, **options)
        return trees.add(total, rest(like, (rows, left_out), operands))

    if_any = functools.partial(jax.lax.cond, left_out.any(), add_the_rest, lambda total, _: total)
    return compiled.run(if_any, total, operands), extras
