"""A step on an NNX model, whose statistics and random streams advance once."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from optax_sam._base import nnx_models
from optax_sam._batching import aux_data
from optax_sam._loss.bound import Convention
from optax_sam._loss.call import Call
from optax_sam._loss.snapshot import Snapshot
from optax_sam._step.method import Method


def _reject_metrics(changes: Any) -> None:
    nnx = nnx_models.library()
    if any(isinstance(x, nnx.metrics.MetricState) for _, x in nnx.to_flat_state(changes)):
        raise TypeError(
            "loss_fn updates an nnx.metrics object, which would count one piece of the batch "
            "only. Return its values as aux, with has_aux=True and aux_reduce='concat', and "
            "update it outside the loss."
        )


def step(
    loss_fn: Callable[..., Any],
    snapshot: Snapshot,
    method: Method,
    convention: Convention,
    run: Callable[[Call, Convention], tuple[Any, ...]],
) -> tuple[Any, ...]:
    """`run`'s value and other results, with the model's state advanced once."""
    pure_loss = snapshot.pure(loss_fn, bool(convention.has_aux))

    @functools.wraps(pure_loss)
    def with_marker(*args: Any, **kwargs: Any) -> Any:
        loss, (aux, changes) = pure_loss(*args, **kwargs)
        if method.cuts_batch or method.options["axis_name"]:
            _reject_metrics(changes)
        # Averaged like the statistics, the marker is 0 only if there is nothing but padding.
        return loss, aux_data.WithState(aux, (changes, jnp.ones(())))

    modes = aux_data.WithState(convention.aux_reduce, aux_data.STATE)
    (loss, (aux, (changes, marker))), *others = run(
        snapshot.call(with_marker), convention._replace(has_aux=True, aux_reduce=modes)
    )

    def settle(new: Any, old: Any) -> Any:
        new = aux_data.restore_state(new, old)
        may_be_padding = method.needs_batch and aux_data.is_floating(new)
        return jnp.where(marker > 0, new, old) if may_be_padding else new

    snapshot.write_back(changes, settle)
    return ((loss, aux) if convention.has_aux else loss), *others
