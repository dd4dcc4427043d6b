"""Runs the speed benchmarks on JAX's default device, and prints Markdown tables."""

import argparse
import time

import jax
from speed import ghost_clipping, language, per_example, radius, real_sizes, steps, timing
from speed.timing import MODELS

SECTIONS = {
    "step": steps.sam_step,
    "cheap": steps.cheap_methods,
    "radius": radius.step_time,
    "operations": radius.operations,
    "compile": radius.compile_time,
    "real": real_sizes.engine,
    "loops": real_sizes.loops,
    "opacus": ghost_clipping.compare,
    "peers": per_example.peers,
    "language": language.costs,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
parser.add_argument("--models", nargs="+", choices=MODELS, help="in place of each section's own")
parser.add_argument("--seconds", type=float, default=4.0, help="scales how long each race runs")
parser.add_argument("--cpu-time", action="store_true", help="for a machine that has other work")
arguments = parser.parse_args()
if arguments.cpu_time:
    timing.clock = time.process_time

print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}. Missed goals are in brackets.")
for section in arguments.sections:
    SECTIONS[section](arguments.models, arguments.seconds)
