"""The forms of SAM that are run. Each is a function of one value, a radius or a strength."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import optax_sam

STRIDE = 8


class Method(NamedTuple):
    build: Callable | None  # None is the base optimizer alone.
    value: float = 0.0  # The default, and where a search starts.
    ascent_cost: float = 1.0  # In gradients of the batch, on a step that ascends.


def _automatic(strength, *, validation=False, **options):
    return optax_sam.sam(optax_sam.auto_rho(strength, validation=validation), **options)


_steered = partial(_automatic, validation=True)

# The rows of the comparison of methods.
NAMED = {
    "sam": Method(optax_sam.sam, 0.05),
    "sam(m=8)": Method(partial(optax_sam.sam, m=8), 0.05),
    "sam(m=1)": Method(partial(optax_sam.sam, m=1), 0.025),
    "asam": Method(optax_sam.asam, 0.4),
    "fisher_sam": Method(partial(optax_sam.fisher_sam, eta=1.0), 0.1),
    "usam": Method(optax_sam.usam, 0.1),
    "multi_step_sam": Method(partial(optax_sam.multi_step_sam, steps=2), 0.1, 2),
    "gsam": Method(partial(optax_sam.gsam, alpha=0.6), 0.05),
    "gnp": Method(partial(optax_sam.gnp, alpha=0.8), 0.1),
    # Its gamma counts the sharpness nine times over, so the radius is that much smaller.
    "wsam": Method(partial(optax_sam.wsam, gamma=0.9), 0.0125),
    "friendly_sam": Method(partial(optax_sam.friendly_sam, sigma=1.0, decay=0.9), 0.1),
    "vasso": Method(partial(optax_sam.vasso, theta=0.9), 0.1),
    "momentum_sam": Method(partial(optax_sam.momentum_sam, decay=0.9), 0.4, 0),
    "look_sam": Method(partial(optax_sam.look_sam, alpha=0.7, every=5), 0.05),
    "periodic_sam": Method(partial(optax_sam.periodic_sam, every=5), 0.2),
    # The tasks of the comparison have 1,280 steps.
    "late_sam": Method(partial(optax_sam.late_sam, start=640), 0.1),
}

METHODS = NAMED | {
    "base": Method(None),
    "auto": Method(_automatic, 0.75),
    "validation": Method(_steered, 1.0),
    # Every fourth step takes one more small pass, to measure the angle.
    "stride": Method(partial(_steered, ascent_stride=STRIDE), 1.0, 1.25 / STRIDE),
}
