"""Reports what the factored engine does with a model."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Unpack

import jax
import optax

from optax_sam import _factored as engine
from optax_sam._base import checks, compiled, hardware, leaves, models, trees
from optax_sam._base.trees import PyTree
from optax_sam._batching import schedule
from optax_sam._loss.call import BatchArgnums, Call
from optax_sam._per_example import mapping
from optax_sam._per_example.examples import EngineOptions
from optax_sam._step import step, transformation
from optax_sam._step.ascent import Inputs, Wanted
from optax_sam._step.method import descending, make
from optax_sam._step.options import Options, takes_options


def _run_sam(call: Call, method: Any, batch_argnums: BatchArgnums, options: Any) -> PyTree:
    if method is None:
        recipe = make(0.05, {**options, "m": 1 if options.get("m") is None else options["m"]})
    else:
        recipe = transformation.method_of(method)
    if recipe.options["m"] is None:
        raise ValueError("method has m=None, so no groups to explain. Try method=asam(0.5, m=1).")
    leaves.require_trainable(call.params)
    recipe = dataclasses.replace(recipe, has_warned=True)  # The report mentions rounding itself.
    settings = recipe.settings(call.fn, has_aux=None, batch_argnums=batch_argnums)
    step.step(recipe, call, settings, Inputs(0.05, recipe.init(call.params)), Wanted())
    return descending(call.params)


def _run_map(call: Call, fn: mapping.Function, wrt: Any, given: dict[str, Any]) -> PyTree:
    unknown = given.keys() - {"reduce", *EngineOptions.__annotations__}
    _reject(unknown, "with fn, which takes only the options of per_example_map.")
    mapping.check(fn, given.get("reduce", "stack"))
    loss_fn, params = models.as_pure(call.fn, call.params, wrt)

    def loss_alone(*args: Any) -> Any:
        return checks.without_aux(loss_fn(*args))

    def of_pure(grads: PyTree) -> PyTree:
        return fn(models.split(call.params, wrt).as_gradient(grads))

    options: dict[str, Any] = given | {"has_aux": False}
    mapping.per_example_map(loss_alone, of_pure, **options)(params, *call.args)
    return leaves.trainable(params)


def _reject(names: Collection[str], because: str) -> None:
    if names:
        raise TypeError(f"{', '.join(sorted(names))} cannot be given {because}")


def _run(call: Call, fn: mapping.Function | None, wrt: Any, given: dict[str, Any]) -> PyTree:
    """Runs what `explain`'s keywords ask for, and returns the leaves that it differentiates."""
    if fn is not None:
        return _run_map(call, fn, wrt, given)
    _reject(given.keys() & {"reduce", "keep_batch_dim"}, "without fn. Try fn=optax.tree.norm.")
    options = dict(given)
    method, batch_argnums = options.pop("method", None), options.pop("batch_argnums", None)
    if method is not None and options:
        raise TypeError(f"Give {', '.join(options)} to method, as in method=asam(0.5, m=1).")
    if not isinstance(method, schedule.JacobianTransformation):
        pure = Call(*models.as_pure(call.fn, call.params, wrt), call.args, {})
        return _run_sam(pure, method, batch_argnums, options)
    unused = given.keys() - {"method"} | (set() if wrt is None else {"wrt"})
    _reject(unused, "with minsr or gauss_newton, which take plain params and one batch.")
    if len(call.args) != 1:
        raise TypeError(
            f"With minsr or gauss_newton, one batch must follow params, got {len(call.args)} "
            "arguments. Try explain(log_psi, params, samples, method=minsr(log_psi, 1e-3))."
        )
    method.trial_step(call.fn, call.params, *call.args)
    return leaves.trainable(call.params)


def _trace(
    call: Call, fn: mapping.Function | None, wrt: Any, given: dict[str, Any]
) -> tuple[PyTree, schedule.Loop]:
    """Returns the differentiated leaves' types, and the last Gram loop or else the last loop."""
    packed = compiled.pack(call, lambda x: isinstance(x, jax.ShapeDtypeStruct))
    with schedule.recorded() as loops:
        trainable = jax.eval_shape(lambda x: _run(packed.unpack(x), fn, wrt, given), packed.arrays)
    return trainable, max(reversed(loops), key=lambda loop: loop.fills_gram)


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
        groups_at_once: How many groups are computed side by side.
        bytes_in_flight: An estimate of the memory that those groups take, activations included.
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


def _leaf_plan(path: Any, leaf: Any, forms: list[engine.Form], loop: schedule.Loop) -> LeafPlan:
    """Returns a leaf's row of the table. `forms` says how each pass holds the leaf's gradient."""
    size = trees.size_in_bytes(leaf)
    dense = [form.why_dense for form in forms if form.rank is None]
    held, factored = size, False
    if loop.plan.gradients is None:
        reason = "factored=False"
    elif loop.groups == 1:
        reason = "the batch is a single group"
    elif forms and not dense:
        (rank, held, *_), factored = forms[0], True
        reason = f"rank {rank}" if rank else "its gradient is the same for every group"
    elif leaf.ndim < 2:
        reason = "it is not a matrix"
    elif dense:
        reason = next(filter(None, dense), "no matrix product or lookup makes its gradient")
    else:
        reason, held, factored = "its gradient is not used", 0, True
    return LeafPlan(jax.tree_util.keystr(path), leaf.shape, factored, reason, held, size)


@takes_options
def explain(
    loss_fn: Callable[..., Any],
    params: PyTree,
    *args: Any,
    batch_argnums: BatchArgnums = None,
    method: optax.GradientTransformation | None = None,
    fn: mapping.Function | None = None,
    reduce: PyTree = None,
    keep_batch_dim: bool | None = None,
    wrt: Any = None,
    device_memory: int | None = None,
    **options: Unpack[Options],
) -> Explanation:
    """Prints, for each leaf, whether its gradient stays factored, why, and its memory.

    It only traces the loss, so any array may be given as a `jax.ShapeDtypeStruct`. By default it
    explains SAM with groups of `m`. With `m=1`, the default here, the answer holds for the
    per-example norms and the clipped sum too.

    Args:
        loss_fn: The batch loss, which may return `(loss, aux)`.
        params: Its first argument, which may be an NNX model.
        *args: Its other arguments, the batch first.
        batch_argnums: The positions of the arguments that hold the batch.
        method: A method to explain in place of SAM, with its own options. For `minsr` and
            `gauss_newton`, `loss_fn` is `log_psi` or `residual_fn`, and a group is one row of the
            Jacobian: one for each real number that a sample gives.
        fn: A function of one example's gradient, to explain `per_example_map` in place of SAM.
        reduce: With `fn`, as for `per_example_map`.
        keep_batch_dim: With `fn`, as for `per_example_map`.
        wrt: For an NNX model, the variables that are trained; `None` is `nnx.Param`.
        device_memory: The bytes that JAX may use on a GPU or TPU. If given, the plan is for that
            device, and not for the one at hand.
        **options: See `Options`.

    Returns:
        An `Explanation`, which holds the printed table as data.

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
    planned_for: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if device_memory is not None:
        checks.static_count("device_memory", device_memory, "device_memory=80 * 2**30, in bytes")
        planned_for = hardware.accelerator(device_memory)
    given = {"batch_argnums": batch_argnums, "keep_batch_dim": keep_batch_dim, "reduce": reduce}
    given = {name: x for name, x in (given | {"method": method}).items() if x is not None}
    with planned_for:
        trainable, loop = _trace(Call(loss_fn, params, args, {}), fn, wrt, given | options)
    named = jax.tree.leaves_with_path(trainable)
    passes = [forms for forms in loop.plan.gradients or () if len(forms) == len(named)]
    rows = tuple(
        _leaf_plan(path, leaf, [form for forms in passes if (form := forms[place])], loop)
        for place, (path, leaf) in enumerate(named)
    )
    report = Explanation(
        rows, loop.groups, loop.at_once, loop.at_once * loop.plan.bytes_per_example
    )
    print(report)
    return report
