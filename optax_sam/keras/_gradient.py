"""Gives a model's `compute_loss_and_updates` SAM's gradient."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import keras

from optax_sam._base import float8
from optax_sam._step.pure import stateful_value_and_grad
from optax_sam.keras._settings import Settings

OWN_GRADIENT = (
    "SAM enters where train_step differentiates the loss of compute_loss_and_updates, with Keras's "
    "signature, in the trainable variables. For any other step, leave the model unwrapped, and "
    "differentiate optax_sam.sam_loss(loss_fn) in it."
)


def _size(batch: Any) -> int:
    return len(jax.tree.leaves(batch)[0])


def _add(total: jax.Array, x: jax.Array) -> jax.Array:
    return total + (x if jnp.issubdtype(total.dtype, jnp.inexact) else x.round()).astype(
        total.dtype
    )


def step(
    model: Any,
    settings: Settings,
    plain: Callable[..., Any],
    trainable: Any,
    non_trainable: Any,
    metrics: Any,
    batch: Any,
    of_optimizer: Any,
) -> tuple[Any, list[jax.Array]]:
    """What `plain` returns, and SAM's gradient of its loss, which the optimizer has scaled."""
    settings.steps_traced += 1
    with keras.StatelessScope(list(zip(model.optimizer.variables, of_optimizer, strict=True))):
        scale = model.optimizer.scale_loss(1.0)
        count = keras.ops.cast(model.optimizer.iterations, "int32")
    variables, others = model.trainable_variables, model.non_trainable_variables
    params = [
        {float8.COLLECTION: x} if variable.overwrite_with_gradient else x
        for variable, x in zip(variables, trainable, strict=True)
    ]
    known = set(map(id, model.weights + settings.variables))
    seeds, first_key = [i for i, x in enumerate(others) if id(x) not in known], jax.random.key(0)
    bases = [jnp.where(jnp.isfinite(x), x, jnp.zeros_like(x)) for x in metrics]

    def loss_fn(params: Any, batch: Any, key: jax.Array) -> tuple[jax.Array, Any]:
        # Each group or microbatch has a key, and so draws, of its own. The whole batch has Keras's.
        shift = jax.random.bits(key, (), "uint32") - jax.random.bits(first_key, (), "uint32")
        shifts = dict.fromkeys(seeds, jnp.zeros(2, "uint32").at[0].set(shift))
        before = [x + shifts[i] if i in shifts else x for i, x in enumerate(non_trainable)]
        loss, (unscaled, y_pred, after, counted) = plain(
            jax.tree.leaves(params), before, metrics, batch, of_optimizer
        )
        changed = {
            i: x - shifts[i] if i in shifts else x
            for i, x in enumerate(after)
            if x is not before[i]
        }
        if settings.cuts_batch:
            # Behind BatchNorm the parts' results are averaged, so each is made an average.
            unscaled -= loss / scale
            counted = [(x - old) / _size(batch) for x, old in zip(counted, bases, strict=True)]
        return loss / scale, (unscaled, y_pred, changed, counted)

    value_and_grad = stateful_value_and_grad(
        loss_fn,
        settings.method(variables),
        has_aux=True,
        batch_argnums=1,
        aux_reduce="state",
        loss_scale=scale,
    )
    with keras.StatelessScope(list(zip(others, non_trainable, strict=True))):
        state, keywords = settings.read(count)
    (loss, (unscaled, y_pred, changed, counted)), grads, state = value_and_grad(
        state, params, batch, first_key, **keywords
    )
    if settings.cuts_batch:
        unscaled += loss
        counted = [_add(old, x * _size(batch)) for x, old in zip(counted, bases, strict=True)]
    with keras.StatelessScope(list(zip(others, non_trainable, strict=True))) as scope:
        settings.write(state)
    after = [changed.get(i, scope.get_current_value(x)) for i, x in enumerate(others)]
    grads = [
        (g if variable.overwrite_with_gradient else scale * g).astype(variable.dtype)
        for variable, g in zip(variables, jax.tree.leaves(grads), strict=True)
    ]
    y_pred = jax.tree.map(jnp.copy, y_pred)  # Without its masks, as a plain step's metrics get it.
    return (loss * scale, (unscaled, y_pred, after, counted)), grads
