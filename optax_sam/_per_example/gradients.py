"""Functions that return a gradient for every example."""

from collections.abc import Callable
from typing import Any, Unpack

import jax
from jax.sharding import PartitionSpec

from optax_sam._base import leaves, trees
from optax_sam._base.trees import PyTree
from optax_sam._batching.outputs import Outputs
from optax_sam._loss.batch import Batch
from optax_sam._loss.bound import Pass
from optax_sam._loss.settings import takes_settings
from optax_sam._per_example.examples import (
    ExampleOptions,
    Examples,
    as_row,
    per_example_function,
)


def stacked_specs(specs: PyTree, axis: Any) -> PyTree:
    """Gives each spec a leading example axis, sharded over `axis` unless the spec uses `axis`."""

    def mesh_axes(entries: Any) -> set[Any]:
        return set(jax.tree.leaves(list(entries)))

    def stack(spec: PartitionSpec) -> PartitionSpec:
        return PartitionSpec(None if mesh_axes([axis]) & mesh_axes(spec) else axis, *spec)

    return jax.tree.map(stack, specs)


def stacking(
    name: str,
    loss_fn: Callable[..., Any],
    options: ExampleOptions,
    gradient: Callable[[Examples, Batch], Pass],
) -> Callable[..., Any]:
    """Builds the function that `name` returns, which stacks each example's `gradient`."""

    def compute(examples: Examples) -> tuple[PyTree, PyTree]:
        def of_example(example: Batch) -> Outputs:
            result = gradient(examples, example)
            grads = trees.cast_like(trees.conj(result.grads), examples.trainable)
            return Outputs(rows=as_row((grads, result.aux)))

        grads, aux = examples.sweep(of_example).rows
        size = examples.loss.batch.size
        return leaves.fill_zeros(grads, examples.loss.params, (size,)), aux

    dense = {**options, "factored": False}
    return per_example_function(name, loss_fn, dense, compute, stacked_specs, is_local=True)


@takes_settings
def per_example_grad(
    loss_fn: Callable[..., Any], **options: Unpack[ExampleOptions]
) -> Callable[..., Any]:
    r"""Each example's gradient, \(g_i = \nabla L(w;\, \mathrm{batch}[i:i+1])\).

    The result takes the memory of `B` copies of the parameters; the reductions do not.

    Args:
        loss_fn: The ordinary batch loss, of `(params, *args, **kwargs)`.

    Keyword Args:
        has_aux: Whether `loss_fn` returns `(loss, aux)`. The function then returns
            `(result, aux)`, with one more leading axis on each leaf of aux.
        batch_argnums: The positions of the arguments that hold the batch. `None` is the first
            that has an array with an axis; no other may then look like part of the batch.
        microbatch_size: Examples held in memory at once. By default it is chosen from the memory
            that one example takes.
        reduction: `"mean"` or `"sum"` is your word that the examples are independent, and that the
            batch's loss combines theirs in this way. `None` has the library prove it or refuse.
        example_weights: A function from the batch to `(B,)` weights. An example of weight 0
            gives zeros, even if its loss is NaN.
        keep_batch_dim: Whether `loss_fn` gets batches of one. Pass `False` for a loss that is
            written for a single example.
        axis_name: The `pmap`, `shard_map` or `vmap` axes over which the batch is split. Results
            with an example axis stay split in the same way.

    Returns:
        A function of `loss_fn`'s arguments that returns the parameter tree with a leading example
        axis.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax_sam
        >>> def loss_fn(w, x):
        ...     return jnp.mean((x @ w) ** 2) / 2
        >>> x = jnp.array([[1.0, 0.0], [0.0, 3.0]])
        >>> optax_sam.per_example_grad(loss_fn)(jnp.ones(2), x).tolist()
        [[1.0, 0.0], [0.0, 9.0]]
    """
    return stacking("per_example_grad", loss_fn, options, Examples.differentiate)
