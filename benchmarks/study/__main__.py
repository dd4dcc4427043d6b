"""Trains the runs that the study lacks, and prints its tables. Run it again to resume."""

import argparse
import functools
import os
import sys
from pathlib import Path

import jax
from tqdm import tqdm

from . import report
from .files import DataError, Table
from .methods import METHODS, NAMED
from .protocol import Study
from .task import Sources
from .tasks import COMPARED, TASKS
from .training import Trainer

RUNS = Path(__file__).with_name("runs.csv")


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
    add("--report", action="store_true", help="train nothing, which needs no data")
    add("--forget", nargs="+", choices=TASKS | METHODS, help="first drop the runs of these")
    add("--runs", type=Path, default=RUNS, help="the table of runs (default: the repository's)")
    add("--output", type=Path, default="outputs/study", help="(default: %(default)s)")
    return parser.parse_args(argv)


def _train(trainer, key):
    return trainer.run(METHODS[key.method], key)


def train(table, arguments):
    sources, work = Sources(arguments.fashion, arguments.etth1, arguments.trec), []
    # All the data is read before any training, so that a wrong path is an error at once.
    for name in arguments.tasks:
        trainer = Trainer(TASKS[name], TASKS[name].load(sources))
        study = Study(name, TASKS[name], table, functools.partial(_train, trainer))
        work += [(study.cell, name, cell) for cell in report.cells_of(name)]
        work += [(study.compared, name, (method,)) for method in NAMED if name in COMPARED]
    with tqdm(work, unit="cell") as progress:
        for fill, name, cell in progress:
            progress.set_description(", ".join((name, *cell)))
            fill(*cell)


def main(argv=None):
    arguments = parse_arguments(argv)
    table = Table(arguments.runs)
    if arguments.forget:
        table.forget(arguments.forget)
    if not arguments.report:
        train(table, arguments)
    text = report.text(table)
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "tables.md").write_text(text, encoding="utf-8")
    report.plot(table).savefig(arguments.output / "study.png", dpi=90)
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
