"""Groups of `m` examples, which are runs of the global batch whatever the devices hold."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base.devices import Devices
from optax_sam._batching import sweep
from optax_sam._batching.outputs import Outputs
from optax_sam._loss.batch import Batch


def over_groups(
    fn: Callable[[Batch], Outputs], batch: Batch, m: int, devices: Devices, **options: Any
) -> Outputs:
    """As `sweep.in_groups`. Where groups straddle devices, the batch is dealt out afresh."""
    if devices.count == 1 or batch.size % m == 0:
        return sweep.in_groups(fn, batch, m, devices, **options)

    local_size = batch.size
    weights = jnp.ones(local_size) if batch.weights is None else batch.weights
    whole = batch._replace(weights=weights).map_examples(devices.gather)
    full, left_over = divmod(whole.size, m)
    each = -(-full // devices.count)

    # Every device takes as many groups, and the short one; a repeated group gets weight 0.
    firsts = np.minimum(np.arange(devices.count) * each, full - each)
    tail = np.broadcast_to(full * m + np.arange(left_over), (devices.count, left_over))
    dealt = np.concatenate([firsts[:, None] * m + np.arange(each * m), tail], axis=1)
    _, first_copies = np.unique(dealt, return_index=True)
    counts = np.isin(np.arange(dealt.size), first_copies).reshape(dealt.shape)

    def mine(table: np.ndarray) -> jax.Array:
        return jnp.asarray(table)[devices.index]

    hand = whole.map_examples(lambda x: x[mine(dealt)])
    assert hand.weights is not None
    hand = hand._replace(weights=jnp.where(mine(counts), hand.weights, 0))
    results = sweep.in_groups(fn, hand, m, devices, indices=(mine(firsts), full), **options)
    home = mine(first_copies.reshape(devices.count, local_size))
    return results._replace(rows=jax.tree.map(lambda x: devices.gather(x)[home], results.rows))
