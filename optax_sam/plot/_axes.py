"""What all the pictures share: their axes, legend and notes."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.text import Text

_NOTE = "optax_sam-note"  # Marks the note, so that a later curve on the same axes can add to it.


def require_result(name: str, value: Any, kind: type, of: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be the result of {of}, got a {type(value).__name__}.")


def given_or_new(ax: Any, projection: str | None = None) -> Axes:
    """Returns `ax` if it has the right projection, or the axes of a new figure if it is None."""
    if ax is None:
        return plt.figure(layout="constrained").add_subplot(projection=projection)
    if not isinstance(ax, Axes) or (ax.name == "3d") != (projection == "3d"):
        argument = "projection='3d'" if projection else ""
        raise TypeError(
            f"ax must be one {'3D' if projection else '2D'} Axes, got a {type(ax).__name__}. Try "
            f"ax=plt.figure().add_subplot({argument})."
        )
    return ax


def note_missing(ax: Axes, missing: np.ndarray, what: str, label: str | None = None) -> None:
    """Counts the True entries of `missing` in a corner, as in "SAM: 2 of 30 norms are zero"."""
    if not missing.any():
        return
    note = f"{f'{label}: ' if label else ''}{missing.sum()} of {missing.size} {what}"
    for earlier in ax.findobj(Text):
        if earlier.get_gid() == _NOTE:
            earlier.set_text(f"{earlier.get_text()}\n{note}")
            return
    box = {"facecolor": ax.get_facecolor(), "edgecolor": "none", "alpha": 0.6}
    text = Text(0.02, 0.03, note, va="bottom", color="tab:red", fontsize="small", gid=_NOTE)
    text.set(transform=ax.transAxes, zorder=6, bbox=box)
    ax.add_artist(text)


def with_legend(ax: Axes, style: dict[str, Any]) -> Axes:
    """Returns `ax`, with a legend if `style` has a label."""
    if style.get("label"):
        ax.legend()
    return ax
