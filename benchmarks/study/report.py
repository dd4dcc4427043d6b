"""The study's tables in Markdown, its verdicts and its plot. Results go by task, then by row."""

import numpy as np
from matplotlib.figure import Figure

from .tasks import DESIGN, HELD_OUT, TASKS

# Each row's title, and its gradients for each step of the base run, apart from setting a radius.
ROWS = {
    "base": ("Base", 1),
    "twice": ("Twice the steps", 2),
    "default": ("`rho=0.05`", 2),
    "sweep": ("Best of a sweep", 2),
    "auto": ('`"auto"`', 2),
    "stride": ('`"auto"`, stride 4', 1.25),
    "momentum": ('`momentum_sam("auto")`', 1),
}


def gain(name, results, row):
    """How far the row's mean test score is ahead of the base's, and their pooled deviation."""
    scores, base = (results[name][key].of_seeds("test") for key in (row, "base"))
    spread = np.sqrt((scores.var(ddof=1) + base.var(ddof=1)) / 2)
    return TASKS[name].objective.sign * (scores.mean() - base.mean()), spread


def verdict(name, results, row):
    """1 if the row is ahead of the base by more than the seeds' spread, -1 if behind, or 0."""
    ahead, spread = gain(name, results, row)
    return 1 if ahead > spread else 0 if ahead >= -spread else -1  # NaN counts as behind.


def share_of_sweep(names, results, row):
    """The mean share of the sweep's gain, over the tasks where it is clear. None if none is."""
    clear = [name for name in names if verdict(name, results, "sweep") == 1]
    shares = [gain(name, results, row)[0] / gain(name, results, "sweep")[0] for name in clear]
    return np.mean(shares) if clear else None


def _markdown(header, lines):
    rule = ["---"] + ["--:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *lines))


def _title(name):
    return TASKS[name].title + " †" * (name in DESIGN)


def _score(name, result):
    scores, decimals = result.of_seeds("test"), TASKS[name].objective.decimals
    return f"{scores.mean():.{decimals}f} ± {scores.std(ddof=1):.{decimals}f}"


def scores_table(results, rows):
    def cell(name, row):
        mark = {1: "**", 0: "", -1: "*"}[verdict(name, results, row)]
        return f"{mark}{_score(name, results[name][row])}{mark}"

    lines = [
        [f"{_title(name)} ({TASKS[name].objective.name})", *(cell(name, row) for row in rows)]
        for name in results
    ]
    return _markdown(["Task", *(ROWS[row][0] for row in rows)], lines)


def costs_table(results, rows):
    def seconds(result):
        return f"{result.of_seeds('cpu_seconds').mean():.1f}"

    lines = [[_title(name), *(seconds(results[name][row]) for row in rows)] for name in results]
    gradients = ["Gradients for each step of the base", *(f"{ROWS[row][1]:g}" for row in rows)]
    return _markdown(["CPU seconds a run", *(ROWS[row][0] for row in rows)], [gradients, *lines])


def settings_table(results, rows):
    def rate(result):
        return f"{result.setting.learning_rate:.2g}"

    def radius(result):
        is_fixed = result.setting.method == "sam"
        return f"{result.setting.value if is_fixed else np.median(result.of_seeds('radii')):.2g}"

    shown = {row: rate if row in ("base", "twice") else radius for row in rows if row != "default"}
    lines = [
        [_title(name), *(f(results[name][row]) for row, f in shown.items())] for name in results
    ]
    header = [f"{ROWS[row][0]}: {f.__name__}" for row, f in shown.items()]
    return _markdown(["Task", *header], lines)


def summary_table(names, results, rows):
    def cells(row):
        verdicts = [verdict(name, results, row) for name in names]
        share = share_of_sweep(names, results, row) if "sweep" in rows else None
        counts = (str(verdicts.count(value)) for value in (1, 0, -1))
        return [ROWS[row][0], *counts, "–" if share is None else f"{share:.0%}"]

    header = ["Against the base", "Ahead", "Level", "Behind", "Share of the sweep's gain"]
    return _markdown(header, [cells(row) for row in rows if row != "base"])


def text(results, rows):
    sections = [
        "## Test scores",
        scores_table(results, rows),
        "Bold is ahead of the base by more than the seeds' spread, and italic is behind by more. "
        "† marks the tasks on which the automatic radius was designed.",
    ]
    for title, group in {"Design tasks": DESIGN, "Held-out tasks": HELD_OUT}.items():
        if names := [name for name in results if name in group]:
            sections += [f"## {title}", summary_table(names, results, rows)]
    sections += [
        "## Cost",
        costs_table(results, rows),
        "## Settings",
        settings_table(results, rows),
    ]
    for name in results:
        if published := TASKS[name].published:
            sections.append(
                f"{TASKS[name].title}, at the paper's learning rate of {published.learning_rate} "
                f"and rho of {published.rho}: {_score(name, results[name]['published'])}. The "
                f"paper reports {published.score}."
            )
    return "\n\n".join(sections) + "\n"


def plot(results, rows):
    """A panel for each task, with a dot for each seed. Further right is always better."""
    columns = min(5, len(results))
    lines = -(-len(results) // columns)
    figure = Figure(figsize=(2 + 2.1 * columns, 2.3 * lines), layout="constrained")
    axes = figure.subplots(lines, columns, sharey=True, squeeze=False).ravel()
    for ax, name in zip(axes, results, strict=False):
        for height, row in enumerate(rows):
            scores = results[name][row].of_seeds("test")
            color = (
                "tab:blue" if results[name][row].setting.method not in ("base", "sam") else "0.4"
            )
            ax.plot(scores, [height] * len(scores), ".", color=color, alpha=0.5)
            ax.plot(scores.mean(), height, "|", color=color, markersize=12, markeredgewidth=2)
        ax.axvline(results[name]["base"].of_seeds("test").mean(), color="0.7", zorder=0, lw=1)
        ax.xaxis.set_inverted(TASKS[name].objective.sign < 0)
        ax.set_title(_title(name), size="medium")
        ax.set_xlabel(f"Test {TASKS[name].objective.name}")
    axes[0].set_yticks(range(len(rows)), [ROWS[row][0].replace("`", "") for row in rows])
    axes[0].invert_yaxis()
    for ax in axes[len(results) :]:
        ax.remove()
    return figure
