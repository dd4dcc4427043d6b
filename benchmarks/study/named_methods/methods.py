"""The contenders. Each has one tuned value: Adam its learning rate, the others their radius."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import optax

import optax_sam

LEARNING_RATE = 1e-3


class Method(NamedTuple):
    optimizer: Callable  # From the tuned value and the number of steps in a run.
    first_guess: tuple[float, float]  # With clean labels, and with noisy ones.
    gradients_per_step: float
    length: int = 1  # In multiples of the standard run.
    stops_early: bool = False
    tuned: bool = True


def _adam(first_guess, **fields):
    return Method(lambda learning_rate, _: optax.adam(learning_rate), first_guess, 1, **fields)


def _before_adam(method, first_guess=(0.1, 0.4), gradients_per_step=2, **fixed):
    def optimizer(rho, _):
        return optax.chain(method(rho, **fixed), optax.adam(LEARNING_RATE))

    return Method(optimizer, first_guess, gradients_per_step)


def _sam_in_second_half(rho, steps):
    return optax.chain(optax_sam.late_sam(rho, start=steps // 2), optax.adam(LEARNING_RATE))


BASELINES = {
    "adam": _adam((LEARNING_RATE, LEARNING_RATE), tuned=False),
    "adam, tuned": _adam((5e-4, 1.25e-4)),
    "adam, twice the steps": _adam((5e-4, 6.25e-5), length=2),
    "adam, stopped early": _adam((1e-3, 5e-4), stops_early=True),
}

_sam = partial(_before_adam, optax_sam.sam)
SAM_FAMILY = {
    "sam": _sam(),
    "sam(m=32)": _sam((0.1, 0.3), m=32),
    "sam(m=8)": _sam((0.1, 0.2), m=8),
    "sam(m=1)": _sam((0.05, 0.1), m=1),
    "asam": _before_adam(optax_sam.asam, (1.0, 2.0)),
    "fisher_sam": _before_adam(optax_sam.fisher_sam, eta=1.0),
    "usam": _before_adam(optax_sam.usam),
    "gsam": _before_adam(optax_sam.gsam, alpha=0.6),
    "gnp": _before_adam(optax_sam.gnp, alpha=0.8),
    # Its gamma counts the sharpness nine times over, so the radius is that much smaller.
    "wsam": _before_adam(optax_sam.wsam, (0.02, 0.05), gamma=0.9),
    "friendly_sam": _before_adam(optax_sam.friendly_sam, sigma=1.0, decay=0.9),
    "vasso": _before_adam(optax_sam.vasso, theta=0.9),
    "multi_step_sam": _before_adam(optax_sam.multi_step_sam, gradients_per_step=3, steps=2),
    "late_sam": Method(_sam_in_second_half, (0.1, 0.8), 1.5),
    "look_sam": _before_adam(optax_sam.look_sam, gradients_per_step=1.2, alpha=0.7, every=5),
    "periodic_sam": _before_adam(optax_sam.periodic_sam, (0.2, 0.8), 1.2, every=5),
    "momentum_sam": _before_adam(optax_sam.momentum_sam, (0.5, 2.0), 1, decay=0.9),
}

METHODS = BASELINES | SAM_FAMILY
