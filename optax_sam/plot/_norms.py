"""A picture of per-example gradient norms."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogFormatter, MaxNLocator

from optax_sam._base import checks
from optax_sam.plot._axes import given_or_new, note_missing, with_legend


def norm_histogram(
    norms: Any,
    ax: Axes | None = None,
    *,
    clip_norm: float | None = None,
    bins: int = 30,
    **style: Any,
) -> Axes:
    r"""Draws a histogram of per-example gradient norms \(\|g_i\|\), on a logarithmic axis.

    Args:
        norms: A `(B,)` array, as from `per_example_grad_norms`.
        clip_norm: A clipping threshold to mark, with the share of the examples above it.
        bins: How many bins to use.
        **style: Passed to `Axes.hist`, such as `label` and `color`.

    Examples:
        >>> from optax_sam import plot
        >>> ax = plot.norm_histogram([0.1, 0.5, 0.7, 4.0], clip_norm=1.0)
        >>> ax.get_legend().get_texts()[0].get_text()
        '25% above 1'
    """
    checks.static_count("bins", bins, "bins=30")
    if clip_norm is not None:
        checks.number("clip_norm", clip_norm, "clip_norm=1.0", open_low=True)
    norms = np.asarray(norms)
    if norms.ndim != 1 or norms.dtype.kind in "cOU" or np.any(norms < 0):
        raise ValueError(
            f"norms must be a vector of non-negative numbers, got {checks.describe(norms)}. Pass "
            "per_example_grad_norms(loss_fn)(params, batch)."
        )
    norms = norms.astype(np.float64)
    shown = norms[np.isfinite(norms) & (norms > 0)]
    if not shown.size:
        raise ValueError(
            f"norms has no positive finite value among its {norms.size}, so there is nothing to "
            "draw. Run optax_sam.diagnose to see what is wrong with the gradients."
        )
    ax = given_or_new(ax)
    margin = max(1.05, np.sqrt(3 * shown.min() / shown.max()))  # Narrower axes crowd their labels.
    edges = np.geomspace(shown.min() / margin, shown.max() * margin, bins + 1)
    ax.hist(shown, edges.tolist(), **{"alpha": 0.7, **style})
    ax.set(xscale="log", xlabel="Gradient norm", ylabel="Examples")
    ax.xaxis.set_minor_formatter(LogFormatter())
    ax.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
    label = style.get("label")
    note_missing(ax, norms == 0, "norms are zero", label)
    note_missing(ax, ~np.isfinite(norms), "norms are not finite", label)
    if clip_norm is None:
        return with_legend(ax, style)
    share = f"{100 * np.mean(norms > clip_norm):.3g}% above {clip_norm:g}"
    share = f"{label}: {share}" if label else share
    ax.axvline(clip_norm, color=plt.rcParams["text.color"], linestyle="--", label=share)
    return with_legend(ax, {"label": share})
