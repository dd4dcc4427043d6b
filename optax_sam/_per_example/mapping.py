"""Any function of each example's gradient, stacked, summed or averaged."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from optax_sam._base import checks, leaves, trees
from optax_sam._base.devices import AxisName
from optax_sam._base.trees import PyTree
from optax_sam._batching import explicit
from optax_sam._batching.outputs import Outputs
from optax_sam._loss.batch import Batch
from optax_sam._loss.call import BatchArgnums, Call
from optax_sam._loss.settings import Reduction, Settings
from optax_sam._loss.weights import ExampleWeights
from optax_sam._per_example.examples import Examples, as_row, bind, evaluate
from optax_sam._per_example.gradients import stacked_specs

Function = Callable[[PyTree], PyTree]

_MODES = ("stack", "sum", "mean")
_FIX = "For an fn that returns (tree, norm), try reduce=('sum', 'stack')."


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Structure:
    """Takes the structure of `fn`'s result through the loop."""

    of_result: Any


def check(fn: Function, reduce: PyTree) -> None:
    checks.function("fn", fn, "fn=optax.tree.norm, a function of one example's gradient")
    for mode in jax.tree.leaves(reduce) or [reduce]:
        if not (isinstance(mode, str) and mode in _MODES):
            raise ValueError(
                f"reduce must be one of {_MODES} or a tree of them, got {checks.describe(mode)}. "
                + _FIX
            )


def _modes(reduce: PyTree, result: PyTree) -> PyTree:
    """The mode of each leaf of `fn`'s result."""
    try:
        return jax.tree.broadcast(reduce, result)
    except ValueError as error:
        raise ValueError(
            f"reduce={reduce!r} is not a tree prefix of what fn returns, which is "
            f"{jax.tree.structure(result)}. {_FIX}"
        ) from error


def _file(path: Any, value: Any, mode: str) -> tuple[str, jax.Array]:
    """A leaf of the result, in the dtype that `jnp.sum` or `jnp.mean` gives, and its reduction."""
    name = f"fn(grads){jax.tree_util.keystr(path)}"
    if not (checks.is_array(value) or isinstance(value, (int, float, complex))):
        raise TypeError(
            f"{name} must be an array or a number, got {checks.describe(value)}. Return a tree of "
            "arrays."
        )
    x = jnp.asarray(value)
    if mode == "stack":
        return "rows", x[None]
    if checks.is_key(x):
        raise TypeError(f"{name} is a random key, which has no {mode}. Give it reduce='stack'.")
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return "total" if mode == "sum" else "mean", x
    return ("count", x[None].sum(0)) if mode == "sum" else ("mean", x[None].mean(0))


def _of_example(examples: Examples, fn: Function, reduce: PyTree, example: Batch) -> Outputs:
    """One example's results, by their places among `fn`'s leaves."""
    uphill, aux = examples.gradient_and_aux(example)
    grads = trees.cast_like(trees.conj(uphill), examples.trainable)
    result = fn(leaves.fill_zeros(grads, examples.loss.params))
    named, structure = jax.tree.flatten_with_path(result)
    modes = jax.tree.leaves(_modes(reduce, result))
    filed = [_file(*leaf, mode) for leaf, mode in zip(named, modes, strict=True)]

    def part(kind: str) -> dict[int, jax.Array]:
        return {place: x for place, (k, x) in enumerate(filed) if k == kind}

    rows = _Structure(structure), part("rows"), as_row(aux)
    return Outputs(mean=part("mean"), total=part("total"), count=part("count"), rows=rows)


def compute(examples: Examples, fn: Function, reduce: PyTree = "stack") -> tuple[PyTree, PyTree]:
    """The reduced results, and the examples' aux."""
    results = examples.sweep(functools.partial(_of_example, examples, fn, reduce))
    structure, rows, aux = results.rows
    by_place = results.mean | results.total | results.count | rows
    return jax.tree.unflatten(structure.of_result, map(by_place.get, sorted(by_place))), aux


def _result_specs(
    result: PyTree, reduce: PyTree, grads: PyTree, specs: PyTree, axis: Any
) -> PyTree:
    """Under Explicit axes, a tree like the parameters is sharded like them, and the rest is not."""
    shapes = [x.shape for x in jax.tree.leaves(grads)]

    def is_like_params(tree: PyTree) -> bool:
        return [x.shape for x in jax.tree.leaves(tree)] == shapes

    def of_subtree(tree: PyTree) -> PyTree:
        own = jax.tree.leaves(specs) if is_like_params(tree) else [PartitionSpec()]
        return jax.tree.unflatten(jax.tree.structure(tree), own)

    return jax.tree.map(
        lambda spec, mode: stacked_specs(spec, axis) if mode == "stack" else spec,
        jax.tree.map(of_subtree, result, is_leaf=is_like_params),
        _modes(reduce, result),
    )


def per_example_map(
    loss_fn: Callable[..., Any],
    fn: Function,
    *,
    reduce: PyTree = "stack",
    has_aux: bool = False,
    batch_argnums: BatchArgnums = None,
    microbatch_size: int | None = None,
    reduction: Reduction = None,
    example_weights: ExampleWeights = None,
    keep_batch_dim: bool = True,
    axis_name: AxisName = None,
    factored: bool = True,
) -> Callable[..., Any]:
    r"""Any function of each example's gradient, \(f(g_i)\), without holding all the gradients.

    The result is that of `jax.vmap(fn)` over `per_example_grad`, reduced. Gradients stay factored
    where `fn` takes norms, inner products or projections of them, or scales them;
    `explain(loss_fn, params, batch, fn=fn)` says where. The other arguments are those of
    `per_example_grad_norms`.

    Args:
        loss_fn: The ordinary batch loss.
        fn: Maps one example's gradient, a tree like the parameters, to any tree of arrays.
        reduce: `"stack"`, `"sum"` or `"mean"`, or a tree prefix of `fn`'s result that holds them.
            The mean is weighted by `example_weights`, and the sum counts each example once. One of
            weight 0 adds nothing and its row is zero, whatever `fn` gives for it.

    Returns:
        A function of `loss_fn`'s arguments that returns a tree like `fn`'s result, with the dtypes
        that `jnp.stack`, `jnp.sum` and `jnp.mean` give.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax_sam
        >>> def loss_fn(w, x):
        ...     return jnp.mean(x @ w)
        >>> def normalized(g):
        ...     norm = jnp.linalg.norm(g)
        ...     return g / norm, norm
        >>> fn = optax_sam.per_example_map(loss_fn, normalized, reduce=("sum", "stack"))
        >>> print(*fn(jnp.ones(2), jnp.array([[4.0, 0.0], [0.0, 0.5]])))
        [1. 1.] [4.  0.5]
    """
    batching = batch_argnums, microbatch_size, example_weights, keep_batch_dim, axis_name
    settings = Settings(
        "per_example_map", loss_fn, has_aux, *batching, factored, reduction=reduction
    )
    check(fn, reduce)
    is_local = set(jax.tree.leaves(reduce)) == {"stack"}

    def run(call: Call, of_grads: Call) -> tuple[PyTree, PyTree]:
        return compute(bind(settings, call, is_local=is_local), of_grads.fn, reduce)

    def per_example(params: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        call, grads = Call(loss_fn, params, args, kwargs), None
        if explicit.mesh_of(call) is not None:
            grads = leaves.fill_zeros(leaves.require_trainable(params), params)

        def result_specs(specs: PyTree, axis: Any) -> PyTree:
            return _result_specs(jax.eval_shape(fn, grads), reduce, grads, specs, axis)

        # As a `Call`, `fn` too may name mesh axes or close over arrays on them.
        result, aux = evaluate(settings, run, result_specs, call, Call(fn, grads, (), {}))
        return (result, aux) if has_aux else result

    return per_example
