"""SAM with state, for trainers that take a loss of an NNX model and nothing else."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from optax_sam._base import checks, nnx_models
from optax_sam._base.trees import Scalar
from optax_sam._loss.call import BatchArgnums
from optax_sam._loss.snapshot import Snapshot
from optax_sam._step import given_gradient, steering, transformation
from optax_sam.nnx._sam import stateful_value_and_grad

_FIX = (
    "The trainer must differentiate the first array that loss_fn returns, in the variables that "
    "wrt chooses. Pass the trainer's filter, such as wrt=nnx.LoRAParam."
)


class _State(NamedTuple):
    method: Any
    validation_total: jax.Array  # Of the evaluations since the last step.
    validation_count: jax.Array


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
    pass. `sam("validation")` steers by the mean of the evaluations between two steps, and needs
    one before the first.

    Args:
        loss_fn: Maps `(model, *args, **kwargs)` to a scalar, or to any pytree whose first leaf is
            the scalar to differentiate, such as `(loss, aux)` or Tunix's `LossOutput`.
        method: A method outside any chain, such as `sam("auto")`, with its radius and options.
        model: The model that is trained. `get_info(model.sam_state)` describes its last step.
        wrt: The variables that the trainer differentiates. `None` is `nnx.Param`.
        batch_argnums: As for `optax_sam.stateful_value_and_grad`.
        loss_scale: Likewise.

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
    first = _State(method.init(nnx.as_pure(nnx_models.split(model, wrt)[1])), *jnp.zeros(2))
    found: Any = jax.tree.structure(nnx.as_pure(getattr(model, "sam_state", None)))
    if found != jax.tree.structure(first):  # A restored one is kept.
        model.sam_state = nnx.data(jax.tree.map(nnx.Variable, first))

    steers = isinstance(transformation.method_of(method).rule, steering.SteeredRho)
    evaluations = 0  # Those that were traced.

    @functools.wraps(loss_fn, updated=())
    def loss(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(model, "sam_state"):
            raise ValueError("The model has no sam_state. Give stateful_loss the trainer's model.")
        snapshot = Snapshot(model, wrt, args, kwargs)

        def run(fn: Callable[..., Any], params: Any, args: Any, kwargs: Any) -> Any:
            return snapshot.pure(fn, has_aux=True)(params, *args, **kwargs)

        def plain(params: Any, state: _State, *arguments: Any) -> Any:
            nonlocal evaluations
            evaluations += 1
            value, aux = run(with_aux, params, *arguments)
            total = state.validation_total + jnp.asarray(value, state.validation_total.dtype)
            return value, (aux, _State(state.method, total, state.validation_count + 1))

        def step(params: Any, state: _State, *arguments: Any) -> Any:
            if steers and not evaluations:
                raise ValueError(
                    'rho is "validation", but the loss has not been evaluated. Call it on '
                    "validation data before training and as it goes on, as Tunix's "
                    'train(train_ds, eval_ds) does. Without such data, use rho="auto".'
                )
            mean = state.validation_total / state.validation_count  # 0 / 0 is no news.
            latest = {"validation_loss": mean} if steers else {}

            def of_model(*args: Any, **kwargs: Any) -> Any:
                (value, aux), grads, new = value_and_grad(state.method, *args, **kwargs, **latest)
                return value, (aux, nnx.as_pure(grads), new)

            value, ((aux, grads, new), changes) = run(of_model, params, *arguments)
            new = _State(new, *map(jnp.zeros_like, state[1:]))
            return (value, ((aux, changes), new)), optax.tree.cast_like(grads, params)

        call, variables = snapshot.call(loss_fn), model.sam_state
        value, ((aux, changes), state) = given_gradient.evaluate(
            plain, step, _FIX, call.params, nnx.as_pure(variables), call.args, call.kwargs
        )
        snapshot.write_back(changes)
        jax.tree.map(lambda x, v: v.set_value(jax.lax.stop_gradient(x)), state, variables)
        return jax.tree.unflatten(jax.tree.structure(aux), [value, *jax.tree.leaves(aux)[1:]])

    return loss
