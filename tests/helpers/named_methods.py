"""Every named method, with settings to test it at. A new one joins `METHODS`."""

from typing import NamedTuple

import optax_sam


class Entry(NamedTuple):
    settings: dict
    neutral: dict  # Settings under which it is SAM or, with `rho=0` among them, no SAM at all.
    static: tuple = ()


METHODS = {
    "sam": Entry({}, {}),
    "asam": Entry({"eta": 0.1}, {"rho": 0.0}),
    "fisher_sam": Entry({"eta": 20.0}, {"eta": 0.0}),
    "usam": Entry({}, {"rho": 0.0}),
    "gsam": Entry({"alpha": 0.5}, {"alpha": 0.0}),
    "gnp": Entry({"alpha": 0.5}, {"alpha": 1.0}),
    "wsam": Entry({"gamma": 0.8}, {"gamma": 0.5}),
    "friendly_sam": Entry({"sigma": 1.0, "decay": 0.6}, {"sigma": 0.0}),
    "vasso": Entry({"theta": 0.4}, {"theta": 1.0}),
    "momentum_sam": Entry({"decay": 0.9}, {"rho": 0.0}),
    "look_sam": Entry({"alpha": 0.7, "every": 3}, {"every": 1}),
    "periodic_sam": Entry({"every": 3}, {"every": 1}),
    "late_sam": Entry({"start": 1}, {"start": 0}),
    "multi_step_sam": Entry({"steps": 2}, {"steps": 1}, static=("steps",)),
}


def make(name, **changes):
    return getattr(optax_sam, name)(**{"rho": 0.3, **METHODS[name].settings, **changes})
