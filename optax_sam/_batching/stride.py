"""Every n-th example of the global batch, however the batch is split over the devices."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from optax_sam._batching import windows
from optax_sam._batching.objective import Objective


def sample(objective: Objective, stride: int) -> Objective:
    """The objective on every `stride`-th example. A run, such as a pair, counts as one example."""
    batch, devices, run = objective.batch, objective.devices, objective.run
    places = np.arange(devices.count * batch.size).reshape(devices.count, batch.size)
    flags = places // run % stride == 0
    if flags.all():
        return objective
    if batch.size % (run * stride) == 0:
        return dataclasses.replace(objective, batch=windows.columns(batch, run * stride, 0, run))
    order = np.argsort(~flags, axis=1, kind="stable")[:, : flags.sum(1).max()]
    if (flags == flags[0]).all():
        chosen = batch.map_examples(lambda x: x[order[0]])
        return dataclasses.replace(objective, batch=chosen)
    # Some devices hold one sampled run fewer. They pad with a run of weight 0, in a separate part.
    weights = jnp.ones(batch.size) if batch.weights is None else batch.weights
    batch = batch._replace(weights=jnp.where(jnp.asarray(flags)[devices.index], weights, 0))
    chosen = batch.map_examples(lambda x: x[jnp.asarray(order)[devices.index]])
    return dataclasses.replace(objective, batch=chosen, last_alone=run)
