"""Inner products between the gradients of two batches."""

from collections.abc import Callable
from typing import Any

from jax.sharding import PartitionSpec

from optax_sam._base import checks, compiled
from optax_sam._base.devices import AxisName
from optax_sam._base.trees import PyTree
from optax_sam._batching import pairs
from optax_sam._loss import batch as batches
from optax_sam._loss.call import BatchArgnums, Call, batch_slots, check_batch_argnums
from optax_sam._loss.settings import Reduction, Settings
from optax_sam._loss.weights import ExampleWeights
from optax_sam._per_example.examples import bind, evaluate

_CALL = (
    "Call fn(params, batch, other_batch, ...) or, with batch_argnums=(1, 2), "
    "fn(params, x, y, other_x, other_y, ...)."
)


def _take_other(both: Call, batch_argnums: BatchArgnums) -> tuple[Call, tuple[Any, ...]]:
    """The call on the first batch, and the other batch's arguments."""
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
    if not batches.parts("", other):
        raise TypeError(
            "other_batch must hold examples as the batch does, got "
            f"{', '.join(map(checks.describe, other))}. {_CALL}"
        )
    batches.count_examples({"other_batch": other if len(other) > 1 else other[0]})
    return call, other_call


def per_example_cross_gram(
    loss_fn: Callable[..., Any],
    *,
    has_aux: bool = False,
    batch_argnums: BatchArgnums = None,
    microbatch_size: int | None = None,
    reduction: Reduction = None,
    example_weights: ExampleWeights = None,
    keep_batch_dim: bool = True,
    axis_name: AxisName = None,
    factored: bool = True,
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
    batching = batch_argnums, microbatch_size, example_weights, keep_batch_dim, axis_name
    settings = Settings(
        "per_example_cross_gram", loss_fn, has_aux, *batching, factored, reduction=reduction
    )

    def run(*calls: Call) -> tuple[PyTree, PyTree]:
        both = [bind(settings, call) for call in calls]

        def at(trainable: PyTree) -> tuple[PyTree, PyTree]:
            sides = [(x._replace(trainable=trainable).gradient_and_aux, x.loss.batch) for x in both]
            options = both[0].loss.devices, microbatch_size, factored
            return pairs.cross_gram(sides[0], sides[1], *options)

        return compiled.run(at, both[0].trainable)

    def cross_gram(params: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        calls = _calls(Call(loss_fn, params, args, kwargs), batch_argnums)
        result, aux = evaluate(settings, run, lambda _, axis: PartitionSpec(axis), *calls)
        return (result, aux) if has_aux else result

    return cross_gram
