"""A picture of what a steered radius did over a run."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from optax_sam.plot._axes import given_or_new

_LINES: dict[str, dict[str, Any]] = {
    "Gap": {"color": "C3"},
    "Target angle": {"color": "0.4", "linestyle": "--"},
    "Measured angle": {"color": "C2"},
}


def steering(history: Any, rho: Any, ax: Axes | None = None, *, steps: Any = None) -> Axes:
    """Draws the gap, the angle of the gradient and the radius over a run of `sam("validation")`.

    The stretches without an ascent are shaded: there SAM had nothing to do.

    Args:
        history: A list of results of `get_steering`, or one that `jax.lax.scan` has stacked.
        rho: `get_info(state).rho` at the same moments. It is drawn on a second axis.
        ax: Where to draw. By default a new figure.
        steps: The step of each record. By default they are counted from 1.

    Returns:
        The axes of the gap and the angles.

    Examples:
        >>> from optax_sam import plot
        >>> ax = plot.steering([(0.0, 0.0, 0.0), (0.3, 0.6, 0.5)], rho=[0.0, 0.2])
        >>> [line.get_label() for line in ax.lines]
        ['Gap', 'Target angle', 'Measured angle']
    """
    rho, curves = np.asarray(rho, float), np.asarray(history, float)
    curves = curves if hasattr(history, "gap") else curves.T
    steps = np.arange(1, rho.size + 1) if steps is None else np.asarray(steps)
    if not rho.size or {curves.shape, (3, *rho.shape), (3, *steps.shape)} != {(3, rho.size)}:
        raise ValueError(
            f"history, rho and steps must have a record for each moment, got shapes "
            f"{curves.T.shape}, {rho.shape} and {steps.shape}. Append get_steering(state) and "
            "get_info(state).rho to two lists as the run goes."
        )
    ax = given_or_new(ax)
    for curve, (label, style) in zip(curves, _LINES.items(), strict=True):
        ax.plot(steps, curve, label=label, **style)
    shade: dict[str, Any] = {"color": "0.5", "alpha": 0.15, "linewidth": 0, "label": "No ascent"}
    ax.fill_between(steps, 0, rho == 0, step="mid", transform=ax.get_xaxis_transform(), **shade)
    ax.set(xlabel="Step", ylabel="Gap, and angle in radians")
    twin = ax.twinx()
    (radius,) = twin.plot(steps, rho, color="C0", label="Radius")
    twin.set_ylabel("Radius", color="C0")
    twin.set_ylim(bottom=0)
    twin.legend(handles=[*ax.get_legend_handles_labels()[0], radius], fontsize="small")
    return ax
