"""Reports what the factored engine does with a model."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import optax

from optax_sam import _factored as engine
from optax_sam._base import checks, leaves, nnx_models, trees
from optax_sam._base.trees import PyTree
from optax_sam._batching import schedule, stride, sweep
from optax_sam._batching.outputs import Outputs
from optax_sam._loss.batch import Batch
from optax_sam._loss.bound import Convention
from optax_sam._loss.call import BatchArgnums, Call
from optax_sam._step import assembly, step, transformation
from optax_sam._step.ascent import Inputs, ascend
from optax_sam._step.options import Options, takes_options


class LeafPlan(NamedTuple):
    path: str
    shape: tuple[int, ...]
    factored: bool
    reason: str
    bytes_per_group: int
    dense_bytes: int


def _memory(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} GiB"


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` found. It prints as a table.

    Attributes:
        leaves: For each trainable leaf, its `path`, its `shape`, whether it is `factored`, the
            `reason`, and the memory of one group's gradient: `bytes_per_group`, and `dense_bytes`.
        groups: The number of groups in the batch.
        groups_at_once: How many of them are computed side by side.
        bytes_in_flight: An estimate of the memory that those take, activations included.
    """

    leaves: tuple[LeafPlan, ...]
    groups: int
    groups_at_once: int
    bytes_in_flight: int

    def __repr__(self) -> str:
        factored = sum(leaf.factored for leaf in self.leaves)
        return (
            f"{factored} of {len(self.leaves)} leaves factored; {self.groups_at_once} of "
            f"{self.groups} groups at once, in about {_memory(self.bytes_in_flight)}"
        )

    def __str__(self) -> str:
        rows = [("leaf", "shape", "kept", "per group", "if dense", "reason")] + [
            (
                leaf.path or "params",
                "x".join(map(str, leaf.shape)) or "scalar",
                "factored" if leaf.factored else "dense",
                _memory(leaf.bytes_per_group),
                _memory(leaf.dense_bytes),
                leaf.reason,
            )
            for leaf in self.leaves
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, repr(self)])


def _leaf_plan(path: Any, leaf: jax.Array, passes: list[Any], reasons: list[str]) -> LeafPlan:
    factored = all(map(engine.is_lazy, passes))
    if factored:
        rank = passes[0].rank
        reason = f"rank {rank}" if rank else "its gradient is the same for every group"
    elif leaf.ndim < 2:
        reason = "it is not a matrix"
    else:
        reason = next(filter(None, reasons), "no matrix product or lookup makes its gradient")
    held = max(map(engine.bytes_per_piece, passes[:1] if factored else [leaf]))
    name = jax.tree_util.keystr(path)
    return LeafPlan(name, leaf.shape, factored, reason, held, trees.size_in_bytes(leaf))


@takes_options
def explain(
    loss_fn: Callable[..., Any],
    params: PyTree,
    *args: Any,
    batch_argnums: BatchArgnums = None,
    method: optax.GradientTransformation | None = None,
    wrt: Any = None,
    **options: Unpack[Options],
) -> Explanation:
    """Prints, for each leaf, whether SAM with groups of `m` keeps it factored, why, and its memory.

    It only traces the loss. With `m=1`, the default here, the answer holds for the per-example
    norms and the clipped sum too.

    Args:
        loss_fn: The batch loss, which may return `(loss, aux)`.
        params: Its first argument, which may be an NNX model.
        *args: Its other arguments, the batch first.
        batch_argnums: The positions of the arguments that hold the batch.
        method: A method to explain in place of SAM, with its own options.
        wrt: For an NNX model, the variables that are trained; `None` is `nnx.Param`.
        **options: See `Options`.

    Returns:
        What it printed, as data.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax_sam
        >>> def loss_fn(params, x):
        ...     return jnp.mean(jnp.tanh(x @ params["w"] + params["b"]))
        >>> params = {"w": jnp.ones((64, 64)), "b": jnp.ones(64)}
        >>> report = optax_sam.explain(loss_fn, params, jnp.ones((8, 64)), m=1)
        leaf   shape  kept      per group  if dense  reason
        ['b']  64     dense     256 B      256 B     it is not a matrix
        ['w']  64x64  factored  512 B      16 KiB    rank 1
        1 of 2 leaves factored; 8 of 8 groups at once, in about ... KiB
    """
    checks.function("loss_fn", loss_fn, "explain(loss_fn, params, batch, m=1)")
    if method is None:
        recipe = assembly.make(0.05, {**options, "m": options.get("m") or 1})
    elif options:
        raise TypeError(f"Give {', '.join(options)} to method, as in method=asam(0.5, m=1).")
    else:
        recipe = transformation.method_of(method)
    if recipe.options["m"] is None:
        raise ValueError("method has m=None, so no groups to explain. Try method=asam(0.5, m=1).")
    loss_fn, params = nnx_models.as_pure(loss_fn, params, wrt)
    trainable, memory = leaves.require_trainable(params), recipe.init(params)
    convention = Convention(has_aux=None, batch_argnums=batch_argnums)
    loss = step.bind(recipe, Call(loss_fn, params, args, {}), convention)
    batch = loss.batch if loss.batch.size else loss.batch.as_padding()
    size = min(recipe.options["m"], batch.size)

    def both_gradients(group: Batch) -> Outputs:
        objective = step.group_objective(recipe, loss, group)
        first = stride.split(objective, recipe.options["ascent_stride"]).chosen.evaluate(trainable)
        outcome = ascend(recipe, objective, trainable, Inputs(0.05, memory, first))
        return Outputs(
            mean=(first.grads, outcome.grads), total=(first.loss, outcome.perturbed_loss)
        )

    index, factored = jnp.zeros((), jnp.int32), recipe.options["factored"]
    plans = sweep.plan_pieces(both_gradients, batch, size, index, factored=factored)
    plan, _, width = schedule.choose(plans, batch.size // size, recipe.most_groups_at_once, 1)
    passes = [jax.tree.leaves(x, is_leaf=engine.is_lazy) for x in plan.results[0][0]]
    reasons = [jax.tree.leaves(x) for x in plan.reasons[0][0]]
    rows = tuple(
        _leaf_plan(path, leaf, [x[i] for x in passes], [x[i] for x in reasons])
        for i, (path, leaf) in enumerate(jax.tree.leaves_with_path(trainable))
    )
    if not factored or batch.size < 2 * size:
        reason = "the batch is a single group" if factored else "factored=False"
        rows = tuple(row._replace(reason=reason) for row in rows)
    report = Explanation(rows, -(-batch.size // size), width, width * plan.bytes_per_piece)
    print(report)
    return report
