"""Pictures that help to judge a setting: a fixed or a steered radius, or a clipping threshold."""

from typing import Any, Literal

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogFormatter, MaxNLocator, PercentFormatter

from optax_sam._base import checks
from optax_sam._diagnostics.probing import HARMFUL_CHANGE, WEAK_CHANGE, Probe
from optax_sam.plot._axes import given_or_new, note_missing, require_result, with_legend

_TITLES = {
    "change": "Change of the gradient",
    "rise": "Rise of the loss",
    "angle": "Degrees to the plain gradient",
    "shares": "Share of the ascent",
}
_LINES: dict[str, dict[str, Any]] = {
    "Gap": {"color": "C3"},
    "Target angle": {"color": "0.4", "linestyle": "--"},
    "Measured angle": {"color": "C2"},
}
_MOST_LEAVES, _LONGEST_NAME = 8, 32
_BAND = "optax_sam-band"  # Marks the green band, so that overlaid curves draw it only once.


def probe(
    report: Probe,
    ax: Axes | None = None,
    *,
    show: Literal["change", "rise", "angle", "shares"] | None = None,
    **style: Any,
) -> Axes:
    """Draws what SAM does over a range of radii, with a dot at the radius that was asked about.

    Args:
        report: The result of `optax_sam.probe`.
        ax: Where to draw one panel. By default a new figure.
        show: The panel to draw. By default all four on a new figure, and `"change"` on `ax`.
        **style: Passed to `Axes.plot`, such as `label` and `color`. The bars of the
            `"shares"` panel take only those two.

    Returns:
        The axes of the panel, or of the first of four.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax_sam
        >>> report = optax_sam.probe(lambda w: jnp.sum(w**4), jnp.array([0.3, 0.4]))
        >>> optax_sam.plot.probe(report).get_ylabel()
        'Change of the gradient'
    """
    require_result("report", report, Probe, "optax_sam.probe")
    if show not in (None, *_TITLES):
        raise ValueError(f"show must be one of {tuple(_TITLES)} or None, got {show!r}.")
    if ax is not None or show is not None:
        return _panel(report, given_or_new(ax), show or "change", style)
    figure = plt.figure(figsize=(9, 6), layout="constrained")
    figure.suptitle(f"rho={report.rho:.3g} {report.verdict}")
    panels = [figure.add_subplot(2, 2, place) for place in (1, 2, 3, 4)]
    for panel, name in zip(panels, _TITLES, strict=True):
        _panel(report, panel, name, style)
    return panels[0]


def _panel(report: Probe, ax: Axes, name: str, style: dict[str, Any]) -> Axes:
    if name == "shares":
        _share_bars(report, ax, style)
        return with_legend(ax, style)
    radii, values = report.radii[report.radii > 0], getattr(report, name)[report.radii > 0]
    (line,) = ax.plot(radii, values, **style)
    given = radii == report.rho
    ax.plot(radii[given], values[given], "o", color=line.get_color())
    ax.set(xscale="log", xlabel="rho", ylabel=_TITLES[name])
    label = style.get("label")
    note_missing(ax, ~np.isfinite(values), "radii give no finite value", label)
    if name != "angle" and (values > 0).any():
        ax.set_yscale("log", nonpositive="mask")
        note_missing(ax, values <= 0, "values are not positive", label)
    if name == "change" and not any(patch.get_gid() == _BAND for patch in ax.patches):
        ax.axhspan(WEAK_CHANGE, HARMFUL_CHANGE, color="tab:green", alpha=0.15, lw=0, gid=_BAND)
        middle = np.sqrt(WEAK_CHANGE * HARMFUL_CHANGE)
        ax.text(0.02, middle, "works", va="center", transform=ax.get_yaxis_transform())
    return with_legend(ax, style)


def _share_bars(report: Probe, ax: Axes, style: dict[str, Any]) -> None:
    names, shares = zip(*report.largest_shares(_MOST_LEAVES), strict=True)
    options = {name: style[name] for name in ("label", "color") if name in style}
    ax.barh(names[::-1], shares[::-1], alpha=0.7, **options)
    # Parameters' paths differ at their ends, so a long path is shortened from the start.
    name_at = ax.yaxis.get_major_formatter()
    ax.yaxis.set_major_formatter(lambda *tick: _shortened(name_at(*tick)))
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.set_xlabel(_TITLES["shares"])
    ax.tick_params(axis="y", labelsize="small")


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"…{name[1 - _LONGEST_NAME :]}"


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
    # The axis spans a factor of 3 at least, since the ticks' labels overlap on a narrower one.
    margin = max(1.05, np.sqrt(3 * shown.min() / shown.max()))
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


def steering(history: Any, rho: Any, ax: Axes | None = None, *, steps: Any = None) -> Axes:
    """Draws the gap, the angle of the gradient and the radius over a run of `sam("validation")`.

    The steps at which the radius is 0, so that SAM takes no ascent, are shaded.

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
