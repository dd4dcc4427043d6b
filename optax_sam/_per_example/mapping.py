"""Any function of each example's gradient, stacked, summed or averaged."""

from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from optax_sam._base import checks, leaves, trees
from optax_sam._base.trees import PyTree
from optax_sam._batching import aux_data, explicit
from optax_sam._batching.outputs import Outputs
from optax_sam._loss.batch import Batch
from optax_sam._loss.call import Call
from optax_sam._loss.settings import Settings, takes_settings
from optax_sam._per_example.examples import EngineOptions, Examples, as_row, bind, evaluate
from optax_sam._per_example.gradients import stacked_specs

Function = Callable[[PyTree], PyTree]

_MODES = ("stack", "sum", "mean")
_FIX = "For an fn that returns (tree, norm), try reduce=('sum', 'stack')."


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


def _reducible(path: Any, value: Any, mode: str) -> jax.Array:
    """Checks a leaf of `fn`'s result. Returns it as a row to stack, or in its reduction's dtype."""
    name = f"fn(grads){jax.tree_util.keystr(path)}"
    if not (checks.is_array(value) or isinstance(value, (int, float, complex))):
        raise TypeError(
            f"{name} must be an array or a number, got {checks.describe(value)}. Return a tree of "
            "arrays."
        )
    x = jnp.asarray(value)
    if mode == "stack":
        return x[None]
    if checks.is_key(x):
        raise TypeError(f"{name} is a random key, which has no {mode}. Give it reduce='stack'.")
    return x if trees.is_floating(x) else x[None].sum(0) if mode == "sum" else x[None].mean(0)


def compute(examples: Examples, fn: Function, reduce: PyTree = "stack") -> tuple[PyTree, PyTree]:
    """Applies `fn` to each example's gradient. Returns the reduced results and the stacked aux."""
    modes = jax.tree.map(lambda mode: "concat" if mode == "stack" else mode, reduce), "concat"

    def of_example(example: Batch) -> Outputs:
        uphill, aux = examples.gradient_and_aux(example)
        grads = trees.cast_like(trees.conj(uphill), examples.trainable)
        result = fn(leaves.fill_zeros(grads, examples.loss.params))
        result = jax.tree.map_with_path(_reducible, result, _modes(reduce, result))
        return aux_data.sort((result, as_row(aux)), modes)

    return aux_data.unsort(examples.sweep(of_example))


def _result_specs(
    result: PyTree, reduce: PyTree, grads: PyTree, specs: PyTree, axis: Any
) -> PyTree:
    """Shards a subtree of `result` that is shaped like the parameters as they are, and no other."""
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


@takes_settings
def per_example_map(
    loss_fn: Callable[..., Any],
    fn: Function,
    *,
    reduce: PyTree = "stack",
    **options: Unpack[EngineOptions],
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
            The mean is weighted by `example_weights`, and the sum counts each example once. An
            example of weight 0 adds nothing and its row is zero, whatever `fn` gives for it.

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
    settings = Settings.of(loss_fn, **options)
    check(fn, reduce)
    is_local = set(jax.tree.leaves(reduce)) == {"stack"}

    def run(call: Call, of_grads: Call) -> tuple[PyTree, PyTree]:
        return bind(settings, call, is_local=is_local).run(
            lambda x: compute(x, of_grads.fn, reduce)
        )

    def per_example(params: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        call, grads = Call(loss_fn, params, args, kwargs), None
        if explicit.mesh_of(call) is not None:
            grads = leaves.fill_zeros(leaves.require_trainable(params), params)

        def result_specs(specs: PyTree, axis: Any) -> PyTree:
            return _result_specs(jax.eval_shape(fn, grads), reduce, grads, specs, axis)

        # `fn` is passed as a `Call`, so that it too is adapted if it names or uses mesh axes.
        return evaluate(
            "per_example_map", settings, run, result_specs, call, Call(fn, grads, (), {})
        )

    return per_example
