"""SAM for Flax Linen: a `TrainState` that hands the loss and the batch to its optimizer."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import optax

from optax_sam._base import checks, leaves
from optax_sam._loss.batch import ABSENT

with checks.needs_extra("optax_sam.linen", "flax"):
    from flax.training import train_state

__all__ = ["TrainState"]


class TrainState(train_state.TrainState):
    """Flax's `TrainState`, for an optimizer with `sam` in its chain.

    Examples:
        >>> import flax.linen as nn, jax, jax.numpy as jnp, optax
        >>> import optax_sam
        >>> model, x = nn.Dense(1), jnp.ones((4, 3))
        >>> state = optax_sam.linen.TrainState.create(
        ...     apply_fn=model.apply,
        ...     params=model.init(jax.random.key(0), x),
        ...     tx=optax.chain(optax_sam.sam(0.05), optax.adam(1e-3)),
        ... )
        >>> def loss_fn(params, x):
        ...     return jnp.mean(model.apply(params, x) ** 2)
        >>> grads = jax.grad(loss_fn)(state.params, x)
        >>> print(state.apply_gradients(grads=grads, value_fn=loss_fn, batch=x).step)
        1
    """

    def apply_gradients(  # type: ignore[override]
        self,
        *,
        grads: Any,
        value_fn: Callable[..., Any],
        batch: Any = ABSENT,
        extra_args: Mapping[str, Any] | None = None,
        validation_loss: Any = ABSENT,
        **fields: Any,
    ) -> Self:
        """Takes one training step.

        Args:
            grads: The gradient of `value_fn` on this batch, or `None` to let `sam` compute it.
            value_fn: The loss, of `(params, batch)` or, without a batch, of `params`.
            batch: The batch.
            extra_args: More arguments for the optimizer, such as a dropout key that `value_fn`
                names, or the `value` that `reduce_on_plateau` needs.
            validation_loss: The latest validation loss, or `None` or NaN if there is no new value.
                Only `rho="validation"` reads it.
            **fields: New values for the state's own fields, such as `batch_stats`.

        Returns:
            The next state.
        """
        extras = dict(extra_args or {})
        if batch is not ABSENT:
            extras["batch"] = batch
        if validation_loss is not ABSENT:
            extras["validation_loss"] = validation_loss
        tx = optax.with_extra_args_support(self.tx)
        overwrites = isinstance(self.params, Mapping) and leaves.FLOAT8_SCALES in self.params
        params: Any = self.params
        scales = {}
        if overwrites:
            if grads is None:
                raise ValueError(
                    f"grads is None, but params[{leaves.FLOAT8_SCALES!r}] is replaced by its "
                    "gradient. Pass jax.grad(value_fn)(params, batch)."
                )
            value_fn = _with_scales(value_fn, params[leaves.FLOAT8_SCALES])
            params, scales = params["params"], {leaves.FLOAT8_SCALES: grads[leaves.FLOAT8_SCALES]}
            grads = grads["params"]
        updates, opt_state = tx.update(grads, self.opt_state, params, value_fn=value_fn, **extras)
        params = optax.apply_updates(params, updates)
        params = {"params": params, **scales} if overwrites else params
        return self.replace(step=self.step + 1, params=params, opt_state=opt_state, **fields)


def _with_scales(value_fn: Callable[..., Any], scales: Any) -> Callable[..., Any]:
    @functools.wraps(value_fn)
    def of_params(params: Any, *args: Any, **kwargs: Any) -> Any:
        return value_fn({"params": params, leaves.FLOAT8_SCALES: scales}, *args, **kwargs)

    return of_params
