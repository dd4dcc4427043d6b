"""Compares every named method with Adam on Fashion-MNIST. Run it again to resume."""

import argparse
import multiprocessing
import os
import signal
import sys
from pathlib import Path

from tqdm import tqdm

from ..files import DataError, read_json, write_json
from . import report, timing
from .methods import BASELINES, METHODS
from .study import NOISE_LEVELS, Study, finalists
from .training import SETTINGS


def parse_arguments():
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument(
        "--data",
        type=Path,
        default=Path("/usr/share/datasets/fashion-mnist"),
        help="the folder of the four IDX files, gzipped or plain (default: %(default)s)",
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("outputs/fashion"),
        help="the folder for the runs, the tables and the plot (default: %(default)s)",
    )
    parser.add_argument("--workers", type=int, default=2, help="processes, of one thread each")
    parser.add_argument("--retime", action="store_true", help="measure the step times again")
    arguments = parser.parse_args()
    if arguments.workers < 1:
        parser.error(f"--workers must be at least 1, got {arguments.workers}")
    return arguments


def train(study, names, workers):
    # Forking is unsafe with JAX's threads. Ctrl-C is left to this process, which ends the others.
    context = multiprocessing.get_context("spawn")
    with context.Pool(workers, signal.signal, (signal.SIGINT, signal.SIG_IGN)) as pool:
        results = tqdm(pool.imap(study.results, names), study.model, len(names), unit="method")
        return dict(zip(names, results, strict=True))


def step_seconds(study, names, again):
    path = study.output / study.model / "step_seconds.json"
    if again or not path.exists():
        print(f"Timing the {study.model} steps. Keep the machine idle.", file=sys.stderr)
        write_json(path, timing.step_seconds(study, names))
    return read_json(path)


def main():
    arguments = parse_arguments()
    # XLA reads this when it starts. On models this small, processes scale and threads do not.
    os.environ["PJRT_NPROC"] = "1"
    studies = {
        model: Study(model, settings, arguments.data, arguments.output)
        for model, settings in SETTINGS.items()
    }
    for study in studies.values():
        study.open()

    results = {"mlp": train(studies["mlp"], list(METHODS), arguments.workers)}
    baselines = [name for name, method in BASELINES.items() if method.length == 1]
    results["cnn"] = train(studies["cnn"], baselines + finalists(results["mlp"]), arguments.workers)
    seconds = {
        model: step_seconds(studies[model], results[model], arguments.retime) for model in studies
    }

    epochs = {model: settings.epochs for model, settings in SETTINGS.items()}
    tables = [
        report.table(model, noise, results[model], seconds[model], epochs[model])
        for model in studies
        for noise in NOISE_LEVELS
    ]
    text = "\n\n".join([*tables, "† The best value was the smallest or the largest one tried.\n"])
    (arguments.output / "tables.md").write_text(text, encoding="utf-8")
    report.plot(results, seconds, epochs).savefig(arguments.output / "fashion.png", dpi=90)
    print(text, f"Saved tables.md and fashion.png in {arguments.output}.", sep="\n")


if __name__ == "__main__":
    try:
        main()
    except DataError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. Run the same command to resume.")
