"""The tables, in Markdown, and the plot. They show every cell whose runs are all finished."""

import contextlib
import itertools
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from .methods import NAMED, STRIDE
from .protocol import FIRST_TRY, ON_TOP, RIVALS, TUNED_RATE, NotRun, Study
from .tasks import COMPARED, DESIGN, HELD_OUT, RIVALLED, TASKS, TUNED

TITLES = {
    "sam": "`rho=0.05`",
    "sweep": "Best of a sweep",
    "auto": '`"auto"`',
    "validation": '`"validation"`',
    "stride": f"With stride {STRIDE}",
}
RIVAL_TITLES = {
    "stopped": "Stopped early",
    "averaged": "Averaged weights",
    "decayed": "Tuned decay",
    "all": "All three",
}
MISSING = "–"


class Difference(NamedTuple):
    """The mean over seeds of a difference of test scores, and half of its 95% interval."""

    mean: float
    margin: float
    sign: int  # Of a difference that is a gain.

    @property
    def verdict(self):
        """1 if the interval shows a gain, -1 if it shows a loss or a run diverged, or 0."""
        gain = self.sign * self.mean
        return 1 if gain > self.margin else 0 if gain >= -self.margin else -1


def paired(name, result, base):
    differences = result.scores() - base.scores()
    margin = stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences)
    return Difference(differences.mean(), margin, TASKS[name].objective.sign)


def cells_of(name):
    if name in COMPARED:
        return [("first", "base"), ("tuned", "base")]
    return FIRST_TRY + [*RIVALS, ON_TOP] * (name in RIVALLED) + TUNED_RATE * (name in TUNED)


def finished(table, name):
    """A task's results, by base and row."""
    study, cells = Study(name, TASKS[name], table), {}
    for cell in cells_of(name):
        with contextlib.suppress(NotRun):
            cells[cell] = study.cell(*cell)
    return cells


def against(name, cells, cell, base="first"):
    """A cell less a base without SAM, or None if either is not finished."""
    pair = cells.get(cell), cells.get((base, "base"))
    return paired(name, *pair) if all(pair) else None


def shares_of_sweep(results, row):
    """On the first try, for each task where a sweep clearly gains."""
    shares = []
    for name, cells in results.items():
        own, sweep = (against(name, cells, ("first", key)) for key in (row, "sweep"))
        if own and sweep and sweep.verdict == 1:
            shares.append(own.mean / sweep.mean)
    return shares


def _markdown(header, lines):
    titles, *rows = (f"| {' | '.join(cells)} |" for cells in (header, *lines))
    return "\n".join([titles, "|---|" + "--:|" * (len(header) - 1), *rows])


def _title(name):
    objective = TASKS[name].objective
    return (
        TASKS[name].title + f" ({objective.name})" * (objective.sign < 0) + " †" * (name in DESIGN)
    )


def _score(name, result):
    return f"{result.scores().mean():.{TASKS[name].objective.decimals}f}" if result else MISSING


def _difference(name, difference):
    if difference is None:
        return MISSING
    mark, decimals = {1: "**", 0: "", -1: "*"}[difference.verdict], TASKS[name].objective.decimals
    return f"{mark}{difference.mean:+z.{decimals}f}±{difference.margin:.{decimals}f}{mark}"


def first_try_table(results):
    lines = [
        [
            _title(name),
            _score(name, cells.get(("first", "base"))),
            *(_difference(name, against(name, cells, ("first", row))) for row in TITLES),
        ]
        for name, cells in results.items()
    ]
    return _markdown(["Task", "Base", *TITLES.values()], lines)


def rivals_table(results):
    """Each remedy less the first try, with its runs if it is tuned. Then SAM less all three."""

    def line(name, cells):
        yield _title(name)
        for cell in [("first", "validation"), *RIVALS]:
            runs = cells[cell].tuning_runs if cell in cells else 0
            yield _difference(name, against(name, cells, cell)) + f" ({runs})" * (runs > 0)
        yield _difference(name, against(name, cells, ON_TOP, "all"))

    header = ["Task", TITLES["validation"], *RIVAL_TITLES.values(), "SAM on top"]
    return _markdown(header, itertools.starmap(line, results.items()))


def tuned_rate_table(results):
    def line(name, cells):
        pairs = zip(TUNED_RATE, ("first", "tuned"), strict=True)
        return [_title(name), *(_difference(name, against(name, cells, *pair)) for pair in pairs)]

    header = ["Task", "Tuned rate", f"{TITLES['auto']} on top"]
    return _markdown(header, itertools.starmap(line, results.items()))


def summary_table(results):
    def line(row):
        differences = [against(name, cells, ("first", row)) for name, cells in results.items()]
        verdicts = [difference.verdict for difference in differences if difference]
        shares = np.minimum(shares_of_sweep(results, row), 1)
        costs = [
            x["first", row].gradients_per_step for x in results.values() if ("first", row) in x
        ]
        return [
            TITLES[row],
            *(str(verdicts.count(verdict)) for verdict in (1, 0, -1)),
            *(f"{f(shares):.0%}" if len(shares) else MISSING for f in (np.mean, np.min)),
            f"{max(costs):.2f}" if costs else MISSING,
        ]

    header = ["", "Ahead", "Level", "Behind", "Mean share", "Least share", "Most gradients a step"]
    return _markdown(header, map(line, TITLES))


def methods_table(table):
    """Each named method against the first try, at the last epoch, with its radius in brackets."""
    lines = {title: [title] for title in ("Adam", "Adam, tuned", *(f"`{m}`" for m in NAMED))}
    for name in COMPARED:
        study, column = Study(name, TASKS[name], table), {}
        with contextlib.suppress(NotRun):
            base = study.cell("first", "base")
            column["Adam"] = _score(name, base)
            column["Adam, tuned"] = _difference(
                name, paired(name, study.cell("tuned", "base"), base)
            )
        for method in NAMED if column else ():
            with contextlib.suppress(NotRun):
                result = study.compared(method)
                gain = _difference(name, paired(name, result, base))
                column[f"`{method}`"] = f"{gain} ({result.setting.value:g})"
        for title, line in lines.items():
            line.append(column.get(title, MISSING))
    return _markdown(["Method", *(TASKS[name].title for name in COMPARED)], lines.values())


def _results(table, names):
    return {name: cells for name in names if (cells := finished(table, name))}


def text(table):
    held_out, design = _results(table, HELD_OUT), _results(table, DESIGN)
    sections = {
        "The first try": first_try_table(held_out | design),
        "The held-out tasks, against a sweep": summary_table(held_out),
        "The other remedies": rivals_table(_results(table, RIVALLED)),
        "A tuned learning rate": tuned_rate_table(_results(table, TUNED)),
        "The named methods": methods_table(table),
    }
    return "\n".join(f"## {title}\n\n{body}\n" for title, body in sections.items())


def plot(table):
    """A panel for each held-out task, with a dot for each seed. Further right is always better."""
    results = _results(table, HELD_OUT)
    rows = {("first", "base"): "First try", ("all", "base"): "All three, no SAM"}
    rows |= {("first", row): title.replace("`", "") for row, title in TITLES.items()}
    columns = 3
    lines = max(1, -(-len(results) // columns))
    figure = Figure(figsize=(10, 2.4 * lines), layout="constrained")
    axes = figure.subplots(lines, columns, sharey=True, squeeze=False).ravel()
    for ax, (name, cells) in zip(axes, results.items(), strict=False):
        for height, (base, row) in enumerate(rows):
            if result := cells.get((base, row)):
                scores, color = result.scores(), "C0" if row in ("validation", "stride") else "0.4"
                ax.plot(scores, [height] * len(scores), ".", color=color, alpha=0.5)
                ax.plot(scores.mean(), height, "|", color=color, markersize=12, markeredgewidth=2)
        ax.xaxis.set_inverted(TASKS[name].objective.sign < 0)
        ax.locator_params("x", nbins=5)
        ax.set_title(TASKS[name].title, size="medium")
        ax.set_xlabel(f"Test {TASKS[name].objective.name}")
    axes[0].set_yticks(range(len(rows)), rows.values())
    axes[0].invert_yaxis()
    for ax in axes[max(1, len(results)) :]:
        ax.remove()
    return figure
