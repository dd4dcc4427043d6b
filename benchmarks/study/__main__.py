"""Adds SAM to a tuned optimizer on ten small tasks. Run the same command again to resume."""

import argparse
import os
import sys
from pathlib import Path

import jax
from tqdm import tqdm

from . import report
from .files import DataError
from .protocol import TaskStudy
from .task import Sources
from .tasks import TASKS


def parse_arguments(argv):
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    add = parser.add_argument
    add(
        "--fashion",
        type=Path,
        default="/usr/share/datasets/fashion-mnist",
        help="the folder of Fashion-MNIST's four IDX files (default: %(default)s)",
    )
    add("--etth1", type=Path, help="the file ETTh1.csv")
    add("--trec", type=Path, help="the folder of trec_train.label and trec_test.label")
    add("--tasks", nargs="+", choices=TASKS, default=TASKS, help="by default, all")
    add("--rows", nargs="+", choices=report.ROWS, default=report.ROWS, help="by default, all")
    add(
        "--output",
        type=Path,
        default="outputs/study",
        help="the folder for the runs, the tables and the plot (default: %(default)s)",
    )
    return parser.parse_args(argv)


def main(argv=None):
    arguments = parse_arguments(argv)
    sources = Sources(arguments.fashion, arguments.etth1, arguments.trec)
    rows = [row for row in report.ROWS if row == "base" or row in arguments.rows]
    # All the data is read before any training, so that a wrong path is an error at once.
    studies = {
        name: TaskStudy(name, task, sources, arguments.output)
        for name, task in TASKS.items()
        if name in arguments.tasks
    }
    results = {name: {} for name in studies}
    work = [(name, row) for name in studies for row in rows]
    work += [(name, "published") for name in studies if TASKS[name].published]
    with tqdm(work, unit="row") as progress:
        for name, row in progress:
            progress.set_description(f"{name}, {row}")
            results[name][row] = studies[name].result(row)

    text = report.text(results, rows)
    (arguments.output / "tables.md").write_text(text, encoding="utf-8")
    report.plot(results, rows).savefig(arguments.output / "study.png", dpi=90)
    print(text, f"Saved tables.md and study.png in {arguments.output}.", sep="\n")


if __name__ == "__main__":
    # On models this small a second thread adds CPU time and saves little waiting.
    os.environ["PJRT_NPROC"] = "1"
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    try:
        main()
    except DataError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. Run the same command to resume.")
