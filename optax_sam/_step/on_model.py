"""A step on an NNX model, whose statistics and random streams advance once."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optax_sam._base import nnx_models, trees
from optax_sam._batching import aux_data
from optax_sam._loss.call import Call
from optax_sam._loss.settings import Settings
from optax_sam._loss.snapshot import Changes, Snapshot
from optax_sam._step.method import Method


def _reject_metrics(changes: Changes) -> None:
    nnx, structure = nnx_models.library(), changes.structure
    metrics = nnx.filter_state(
        structure.unflatten([0] * structure.num_leaves), nnx.metrics.MetricState
    )
    if any(
        jax.tree_util.keystr(k) in changes.arrays for k, _ in jax.tree.leaves_with_path(metrics)
    ):
        raise TypeError(
            "loss_fn updates an nnx.metrics object, which would count one part of the batch "
            "only. Return its values as aux, with has_aux=True and aux_reduce='concat', and "
            "update it outside the loss."
        )


def step(
    loss_fn: Callable[..., Any],
    snapshot: Snapshot,
    method: Method,
    settings: Settings,
    run: Callable[[Call, Settings], tuple[Any, ...]],
) -> tuple[Any, ...]:
    """`run`'s value and other results, with the model's state advanced once."""
    pure_loss = snapshot.pure(loss_fn, bool(settings.has_aux))

    @functools.wraps(pure_loss)
    def with_marker(*args: Any, **kwargs: Any) -> Any:
        loss, (aux, changes) = pure_loss(*args, **kwargs)
        if method.cuts_batch or method.options["axis_name"]:
            _reject_metrics(changes)
        # Averaged like the statistics, the marker is 0 only if there is nothing but padding.
        return loss, aux_data.WithState(aux, (changes, jnp.ones(())))

    modes = aux_data.WithState(settings.aux_reduce, "state")
    (loss, (aux, (changes, marker))), *others = run(
        snapshot.call(with_marker), dataclasses.replace(settings, has_aux=True, aux_reduce=modes)
    )
    if method.from_history:  # Its only pass is perturbed, which must not end up in the weights.
        changes = snapshot.with_params_of(changes, lambda: snapshot.call(pure_loss)()[1][1])

    def settle(new: Any, old: Any) -> Any:
        new = aux_data.restore_state(new, old)
        may_be_padding = method.needs_batch and trees.is_floating(new)
        return jnp.where(marker > 0, new, old) if may_be_padding else new

    snapshot.write_back(changes, settle)
    return ((loss, aux) if settings.has_aux else loss), *others
