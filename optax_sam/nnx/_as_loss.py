"""SAM with state, for trainers that take a loss of an NNX model and nothing else."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.extend import core
from jax.interpreters import batching, mlir

from optax_sam._base import checks, devices
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._loss import bound, finding, formula
from optax_sam._loss.call import BatchArgnums, Call
from optax_sam._loss.settings import Settings
from optax_sam._step import backward_rule, transformation
from optax_sam.nnx._model import Snapshot, split
from optax_sam.nnx._sam import stateful_value_and_grad

_FIX = (
    "The trainer must differentiate the first array that loss_fn returns, in the variables that "
    "wrt chooses. Pass the trainer's filter, such as wrt=nnx.LoRAParam."
)


class _State(NamedTuple):
    method: Any
    validation_total: jax.Array  # The weighted sum of the evaluations since the last step.
    validation_count: jax.Array  # The sum of the evaluations' weights.


# An identity primitive that runs `call` when it is lowered. JAX lowers only the values that a
# program's results need, so `call` runs only if the value is used.
_if_needed = core.Primitive("optax_sam_if_needed")
_if_needed.def_impl(lambda x, call: x)
_if_needed.def_abstract_eval(lambda x, call: x)
mlir.register_lowering(_if_needed, lambda _, x, call: call() or [x])
batching.defvectorized(_if_needed)


def _require_kept(total: jax.Array, result: PyTree) -> tuple[jax.Array, PyTree]:
    """Returns its arguments. Compiling a program that uses `result` but drops `total` raises."""
    kept: list[bool] = []

    def check() -> None:
        if not kept:
            raise ValueError(
                'rho is "validation", but what this evaluation writes to model.sam_state is thrown '
                "away, as under jax.jit, so the radius would never see it. Evaluate under nnx.jit, "
                "or return the model. For a loss that should not steer, call loss_fn itself."
            )

    total = _if_needed.bind(total, call=lambda: kept.append(True))
    return total, jax.tree.map(lambda x: _if_needed.bind(x, call=check), result)


def _weight(call: Call, settings: Settings) -> Any:
    """A batch's weight in the validation mean: its labels or examples, or 1 for a summed loss."""
    loss = bound.bind(call, settings, devices.Devices(), cuts=False)
    loss, analysis = finding.likely_batch(loss, 1, choose=not loss.slots)
    if not loss.slots or (settings.reduction or (analysis and analysis.reduction)) == "sum":
        return 1
    weights = loss.weights
    if weights is None and analysis:
        weights = formula.token_counts(loss, analysis)
    return loss.batch.size if weights is None else weights.sum()


def _with_evaluation(state: _State, value: jax.Array, call: Call, settings: Settings) -> _State:
    weight = jnp.asarray(_weight(call, settings), state.validation_count.dtype)
    term = jnp.where(weight > 0, weight * jnp.asarray(value, weight.dtype), 0)
    with contextlib.suppress(ValueError):  # An evaluation may run where `axis_name` is not bound.
        term, weight = devices.find(settings.axis_name, value).sum((term, weight))
    return _State(state.method, state.validation_total + term, state.validation_count + weight)


def stateful_loss(
    loss_fn: Callable[..., Any],
    method: optax.GradientTransformation,
    model: Any,
    *,
    wrt: Any = None,
    batch_argnums: BatchArgnums = None,
    loss_scale: Scalar | None = None,
) -> Callable[..., Any]:
    """`loss_fn` with the gradient of any method, whose state is added to `model` as `sam_state`.

    A call that is differentiated is a step. Any other call is an evaluation, which costs a forward
    pass. `sam("validation")` steers by the evaluations between two steps, and needs one before the
    first step. It averages them as if they were one batch: a loss that is a mean is weighted by its
    number of labels, or of examples if the labels cannot be read from the loss. Evaluations are
    stored in the model, so run them under `nnx.jit`, not `jax.jit`.

    Args:
        loss_fn: Maps `(model, *args, **kwargs)` to a scalar, or to any pytree whose first leaf is
            the scalar to differentiate, such as `(loss, aux)` or Tunix's `LossOutput`.
        method: A method outside any chain, such as `sam("auto")`, with its radius and options.
        model: The model that is trained. `get_info(model.sam_state)` describes its last step.
        wrt: The variables that the trainer differentiates. `None` is `nnx.Param`.
        batch_argnums: As for `optax_sam.stateful_value_and_grad`.
        loss_scale: As for `optax_sam.stateful_value_and_grad`.

    Returns:
        A function with `loss_fn`'s arguments and results.

    Examples:
        >>> import jax.numpy as jnp, optax_sam
        >>> from flax import nnx
        >>> model, method = nnx.Linear(3, 1, rngs=nnx.Rngs(0)), optax_sam.sam("auto")
        >>> loss_fn = optax_sam.nnx.stateful_loss(lambda model, x: model(x).mean(), method, model)
        >>> grads = nnx.grad(loss_fn)(model, jnp.ones((4, 3)))
        >>> print(f"{optax_sam.get_info(model.sam_state).grad_norm:.1f}")
        2.0
    """
    checks.function("loss_fn", loss_fn, "stateful_loss(loss_fn, sam(0.05), model)")

    @functools.wraps(loss_fn, updated=())  # Its signature says which keyword is the batch.
    def with_aux(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        result = loss_fn(*args, **kwargs)
        leaves, structure = jax.tree.flatten(result)
        return (leaves or [result])[0], jax.tree.unflatten(structure, [jnp.zeros(()), *leaves[1:]])

    options = {"wrt": wrt, "batch_argnums": batch_argnums, "loss_scale": loss_scale}
    value_and_grad = stateful_value_and_grad(with_aux, method, has_aux=True, **options)
    first = _State(method.init(split(model, wrt).params), *jnp.zeros(2))
    found: Any = jax.tree.structure(nnx.as_pure(getattr(model, "sam_state", None)))
    if found != jax.tree.structure(first):  # A matching state, as from a checkpoint, is kept.
        model.sam_state = nnx.data(jax.tree.map(nnx.Variable, first))

    recipe = transformation.method_of(method)
    settings = recipe.settings(loss_fn, has_aux=True, batch_argnums=batch_argnums)
    steers = recipe.rule.reads_validation
    evaluations = 0  # How often the loss has been traced or run as an evaluation.

    @functools.wraps(loss_fn, updated=())
    def loss(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(model, "sam_state"):
            raise ValueError("The model has no sam_state. Give stateful_loss the trainer's model.")
        snapshot = Snapshot(model, wrt, args, kwargs)

        def plain(params: Any, state: _State, args: Any, kwargs: Any) -> Any:
            nonlocal evaluations
            evaluations += 1
            call = Call(snapshot.pure(with_aux, has_aux=True), params, args, kwargs)
            value, (aux, changes) = call()
            if steers:
                state = _with_evaluation(state, value, call, settings)
                total, (value, aux) = _require_kept(state.validation_total, (value, aux))
                state = state._replace(validation_total=total)
            return value, ((aux, changes), state)

        def step(params: Any, state: _State, args: Any, kwargs: Any) -> Any:
            if steers and not evaluations:
                raise ValueError(
                    'rho is "validation", but the loss has not been evaluated. Call it on '
                    "validation data before training and as it goes on, as Tunix's "
                    'train(train_ds, eval_ds) does. Without such data, use rho="auto".'
                )
            mean = state.validation_total / state.validation_count  # NaN without new evaluations.

            def of_model(*args: Any, **kwargs: Any) -> Any:
                (value, aux), grads, new = value_and_grad(
                    state.method, *args, **kwargs, validation_loss=mean
                )
                return value, (aux, nnx.as_pure(grads), new)

            pure_step = snapshot.pure(of_model, has_aux=True)
            value, ((aux, grads, new), changes) = pure_step(params, *args, **kwargs)
            new = _State(new, *map(jnp.zeros_like, state[1:]))
            return (value, ((aux, changes), new)), optax.tree.cast_like(grads, params)

        call, variables = snapshot.call(loss_fn), model.sam_state
        value, ((aux, changes), state) = backward_rule.substitute(
            plain, step, _FIX, call.params, nnx.as_pure(variables), call.args, call.kwargs
        )
        snapshot.write_back(changes)
        jax.tree.map(lambda x, v: v.set_value(jax.lax.stop_gradient(x)), state, variables)
        return jax.tree.unflatten(jax.tree.structure(aux), [value, *jax.tree.leaves(aux)[1:]])

    return loss
