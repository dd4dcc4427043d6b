"""The tables, in Markdown, and the plot of accuracy against cost."""

import numpy as np
from matplotlib.figure import Figure

from .methods import METHODS, SAM_FAMILY
from .study import NOISE_LEVELS


def _labels(noise):
    return f"{noise:.0%} label noise" if noise else "clean labels"


def _mean_and_spread(accuracies):
    return 100 * accuracies.mean(), 100 * accuracies.std(ddof=1)


def _percent(accuracies):
    return "{:.1f} ± {:.1f}".format(*_mean_and_spread(accuracies))


def cost(name, result, seconds, epochs):
    """The training time up to the epoch reported, in standard runs of Adam."""
    step = seconds[name if name in SAM_FAMILY else "adam"] / seconds["adam"]
    return step * result.of_seeds("epoch").mean() / epochs


def _setting(name, result):
    text = f"{'rho' if name in SAM_FAMILY else 'lr'} {result.value:.2g}"
    diverged = not all(run["finite"] for run in result.runs)
    return text + " †" * result.at_edge + " (diverged)" * diverged


def table(model, noise, results, seconds, epochs):
    lines = [
        f"### {model.upper()}, {_labels(noise)}\n",
        "| Method | Setting | Test accuracy, % | If stopped early | Gradients per step | Cost |",
        "|---|---|--:|--:|--:|--:|",
    ]
    for name, by_noise in results.items():
        result = by_noise[noise]
        cells = [
            f"`{name}`" if name in SAM_FAMILY else name.capitalize(),
            _setting(name, result),
            _percent(result.of_seeds("test")),
            _percent(result.of_seeds("test", "best")),
            f"{METHODS[name].gradients_per_step:g}",
            f"{cost(name, result, seconds, epochs):.2f}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _draw_panel(ax, noise, results, seconds, epochs):
    points = sorted(
        (*_mean_and_spread(by_noise[noise].of_seeds("test")), name)
        for name, by_noise in results.items()
    )
    # Many points nearly coincide, so their names stand in a column, in order of accuracy.
    heights = np.linspace(0.02, 0.98, len(points))
    for (mean, spread, name), height in zip(points, heights, strict=True):
        x = cost(name, results[name][noise], seconds, epochs)
        color, marker = ("tab:blue", "o") if name in SAM_FAMILY else ("tab:red", "s")
        ax.errorbar(x, mean, spread, fmt=marker, color=color, markersize=4, elinewidth=0.6)
        line = {"arrowstyle": "-", "color": "0.8", "linewidth": 0.5, "relpos": (0, 0.5)}
        place = {"xytext": (1.03, height), "textcoords": "axes fraction", "va": "center"}
        ax.annotate(name, (x, mean), **place, color=color, size=8, arrowprops=line, zorder=1)
    ax.set(xlim=(0, None), xlabel="Training time, relative to Adam", ylabel="Test accuracy, %")


def plot(results, seconds, epochs):
    """One row of panels for each model. Each argument is a dict over the models."""
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    heights = [len(methods) + 10 for methods in results.values()]
    rows = figure.subplots(len(results), len(NOISE_LEVELS), squeeze=False, height_ratios=heights)
    for model, row in zip(results, rows, strict=True):
        for noise, ax in zip(NOISE_LEVELS, row, strict=True):
            _draw_panel(ax, noise, results[model], seconds[model], epochs[model])
            ax.set_title(f"{model.upper()}, {_labels(noise)}")
    return figure
