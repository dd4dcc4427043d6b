"""Pictures of the Hessian's spectrum, and of the loss on a line or a plane."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from optax_sam._base import checks
from optax_sam.plot._axes import given_or_new, note_missing, require_result, with_legend
from optax_sam.sharpness import SpectralDensity, Surface

_CURVE_POINTS = 2000


def spectrum(
    density: SpectralDensity, ax: Axes | None = None, *, width: float | None = None, **style: Any
) -> Axes:
    r"""Draws the density of the Hessian's eigenvalues, on a logarithmic scale.

    \[ \phi(t) = \sum_j \omega_j\, \mathcal{N}(t;\, t_j, \sigma^2) \]

    Args:
        density: The result of `sharpness.spectral_density`.
        width: The smoothing \(\sigma\). By default 1% of the range of the nodes; give one value
            to spectra whose heights you compare.
        **style: Passed to `Axes.plot`, such as `label` and `color`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from optax_sam import plot, sharpness
        >>> density = sharpness.spectral_density(
        ...     lambda w: jnp.sum(w**4), jnp.arange(4.0), key=jax.random.key(0), steps=4
        ... )
        >>> plot.spectrum(density).get_xlabel()
        'Hessian eigenvalue'
    """
    require_result("density", density, SpectralDensity, "sharpness.spectral_density")
    nodes, weights = (np.asarray(x, np.float64) for x in density)
    if nodes.ndim != 1 or not np.isfinite([nodes, weights]).all():
        raise ValueError(
            f"density must hold one vector of finite nodes, got shape {nodes.shape} with "
            f"{np.sum(~np.isfinite(nodes))} not finite. Check that the loss is finite, and draw "
            "one density a call."
        )
    if width is None:
        width = max(np.ptp(nodes), np.abs(nodes).max() / 10) / 100 or 0.01
    checks.number("width", width, "width=0.1", open_low=True)
    low, high = nodes.min() - 6 * width, nodes.max() + 6 * width
    grid = np.linspace(low, high, _CURVE_POINTS)
    if grid[1] - grid[0] > width:
        raise ValueError(
            f"width={width:g} makes peaks too thin to draw over [{low:g}, {high:g}]. Try "
            f"width={(high - low) / 500:.1g}."
        )
    peak = 1 / (width * np.sqrt(2 * np.pi))
    curve = peak * np.exp(-0.5 * ((grid[:, None] - nodes) / width) ** 2) @ weights

    ax = given_or_new(ax)
    # A Gaussian's tails have no floor on a log scale, so the axis ends below the lowest peak.
    # Nodes of negligible weight count as no peak.
    at_nodes = np.interp(nodes[weights > 1e-12], grid, curve)
    bottom, top = at_nodes.min() / 30, curve.max() * 3
    if ax.lines and ax.get_yscale() == "log":  # Keeps an earlier spectrum in view.
        bottom, top = min(bottom, ax.get_ylim()[0]), max(top, ax.get_ylim()[1])
    ax.plot(grid, curve, **style)
    ax.set(yscale="log", ylim=(bottom, top), xlabel="Hessian eigenvalue", ylabel="Density")
    return with_legend(ax, style)


def loss_line(line: Surface, ax: Axes | None = None, **style: Any) -> Axes:
    r"""Draws the loss along a line, \(a \mapsto L(w + a\, d)\).

    Args:
        line: The result of `sharpness.loss_surface` with one direction.
        **style: Passed to `Axes.plot`, such as `label` and `color`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from optax_sam import plot, sharpness
        >>> key = jax.random.key(0)
        >>> line = sharpness.loss_surface(lambda w: w @ w, jnp.ones(3), key=key, directions=1)
        >>> plot.loss_line(line, label="SAM").get_ylabel()
        'Loss'
    """
    offsets, losses = _grid("line", line, 1)
    ax = given_or_new(ax)
    ax.plot(offsets, losses, **style)
    ax.set(xlabel="Offset along the direction", ylabel="Loss")
    note_missing(ax, np.isnan(losses), "losses are not finite", style.get("label"))
    return with_legend(ax, style)


def loss_contour(plane: Surface, ax: Axes | None = None, **style: Any) -> Axes:
    r"""Draws labelled contours of \((a, b) \mapsto L(w + a\, d_1 + b\, d_2)\), and marks \(w\).

    Args:
        plane: The result of `sharpness.loss_surface` with two directions.
        **style: Passed to `Axes.contour`. Give the same `levels` to planes that you compare.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from optax_sam import plot, sharpness
        >>> plane = sharpness.loss_surface(lambda w: w @ w, jnp.ones(3), key=jax.random.key(0))
        >>> plot.loss_contour(plane, levels=[1, 2, 4, 8]).get_xlabel()
        'First direction'
    """
    offsets, losses = _grid("plane", plane, 2)
    ax = given_or_new(ax)
    contours = ax.contour(offsets, offsets, losses.T, **{"levels": 10, **style})
    ax.set(xlabel="First direction", ylabel="Second direction", aspect="equal")
    ax.clabel(contours, fmt="%g", fontsize="small")
    if offsets[0] <= 0 <= offsets[-1]:
        ax.plot(0, 0, "+", color=plt.rcParams["text.color"])
    note_missing(ax, np.isnan(losses), "losses are not finite")
    return ax


def loss_surface(plane: Surface, ax: Axes | None = None, **style: Any) -> Axes:
    r"""Draws \((a, b) \mapsto L(w + a\, d_1 + b\, d_2)\) in three dimensions.

    Args:
        plane: The result of `sharpness.loss_surface` with two directions.
        ax: Where to draw, made with `projection="3d"`. By default a new figure.
        **style: Passed to `Axes3D.plot_surface`, such as `cmap`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from optax_sam import plot, sharpness
        >>> plane = sharpness.loss_surface(lambda w: w @ w, jnp.ones(3), key=jax.random.key(0))
        >>> plot.loss_surface(plane).get_zlabel()
        'Loss'
    """
    offsets, losses = _grid("plane", plane, 2)
    space: Any = given_or_new(ax, "3d")
    if "color" not in style:
        style.setdefault("cmap", plt.rcParams["image.cmap"])
    space.plot_surface(*np.meshgrid(offsets, offsets, indexing="ij"), losses, **style)
    space.set(xlabel="First direction", ylabel="Second direction", zlabel="Loss")
    space.locator_params(nbins=4)
    space.set_box_aspect(None, zoom=0.85)  # At full size, the loss's label is cut off.
    note_missing(space, np.isnan(losses), "losses are not finite")
    return space


def _grid(name: str, surface: Any, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the offsets and the losses, with NaN for every loss that is not finite."""
    require_result(name, surface, Surface, "sharpness.loss_surface")
    offsets, losses = np.asarray(surface.offsets, float), np.asarray(surface.losses, float)
    if losses.shape != offsets.shape * rank or offsets.ndim != 1:
        raise ValueError(
            f"{name} has losses of shape {losses.shape}. Measure it with directions={rank}."
        )
    if not np.isfinite(losses).any():
        raise ValueError(f"{name} has no finite loss to draw. Check the loss, or lower span.")
    return offsets, np.where(np.isfinite(losses), losses, np.nan)
