"""Checks the library against float64 on JAX's default device, and then times it there.

The exit status is 1 if a check failed or was not reached, or a program of the library did not run.
A missed speed goal is only reported.
"""

import argparse
import concurrent.futures
import os
import pathlib
import re
import sys
import threading
import warnings

import jax
from accelerator import checks, models, races
from accelerator.report import Report

import optax_sam

SECTIONS = ["checks", *races.SECTIONS]


def parse_arguments():
    parser = argparse.ArgumentParser(prog="make accelerator ARGS=", description=__doc__)
    add = parser.add_argument
    add("--sections", nargs="+", choices=SECTIONS, help="by default, all")
    add("--models", nargs="+", choices=models.FULL, help="by default, all")
    add("--sizes", choices=("full", "small"), help="by default, small on a CPU only")
    add("--minutes", type=float, default=7.5, help="stop after so long (default: %(default)s)")
    add("--output", type=pathlib.Path, default="outputs/accelerator", help="default: %(default)s")
    arguments = parser.parse_args()
    if not 0 < arguments.minutes < 1e6:
        parser.error(f"--minutes is {arguments.minutes}. Give a positive number, such as 30.")
    return arguments


def main():
    arguments = parse_arguments()
    if jax.config.jax_platforms and "cpu" not in jax.config.jax_platforms.split(","):
        jax.config.update("jax_platforms", f"{jax.config.jax_platforms},cpu")  # For float64.
    warnings.filterwarnings("ignore", "params is bfloat16")  # A check asks for that.
    device = jax.devices()[0]
    sizes = arguments.sizes or ("small" if device.platform == "cpu" else "full")
    available = models.FULL if sizes == "full" else models.SMALL
    chosen = {name: available[name] for name in arguments.models or available}
    remaining = list(dict.fromkeys(arguments.sections or SECTIONS))

    # A run of some parts does not overwrite a run of others.
    name = " ".join([device.device_kind, *(arguments.sections or ()), *(arguments.models or ())])
    facts = {
        "Device": device.device_kind,
        "Bytes": (device.memory_stats() or {}).get("bytes_limit", "not reported"),
        "JAX": jax.__version__,
        "optax_sam": optax_sam.__version__,
        "Sizes": sizes,
        "Batches": ", ".join(f"{name} {model.inputs}" for name, model in chosen.items()),
    }
    report = Report(arguments.output / re.sub(r"\W+", "_", name), facts)
    print(f"JAX {jax.__version__} on {device.device_kind}, at {sizes} sizes.", flush=True)

    def stop(reason):
        report.close(f"{reason}, with these sections unfinished: {' '.join(remaining)}")
        os._exit(int(bool(report.failures) or "checks" in remaining))  # XLA cannot be interrupted.

    timer = threading.Timer(60 * arguments.minutes, stop, ["Stopped at the time limit"])
    timer.daemon = True
    timer.start()
    pool = concurrent.futures.ThreadPoolExecutor(os.cpu_count())
    timed = races.Races(chosen, report, pool, is_full_size=sizes == "full")
    while remaining:
        if remaining[0] == "checks":
            checks.run(report, pool)
        else:
            timed.run(remaining[0])
        del remaining[0]
    timer.cancel()
    report.close("Finished")
    sys.exit(int(bool(report.failures)))


if __name__ == "__main__":
    main()
