"""Counts the random loss programs whose cut result is right, refused or wrong. Nothing is timed.

python benchmarks/losses.py 0:2000 [--results FILE [--again]]
python benchmarks/losses.py 17 412 --compiled
"""

import argparse
import collections
import json
import os
import pathlib
import sys

os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "tests"))

import jax
from helpers import random_losses

OUTCOMES = ("right", "refused", "wrong", "crashed", "invalid")


def seed_range(text):
    start, _, stop = text.partition(":")
    return range(int(start), int(stop or int(start) + 1))


def needs_a_look(result):
    return result["outcome"] != "right" and (
        result["independent"] or result["outcome"] != "refused"
    )


def judge(seed, compiled):
    program = random_losses.generate(seed)
    result = {"seed": seed, "independent": program.independent}
    result["custom"] = program.reduces_in_a_custom_rule
    run = random_losses.compiled if compiled else random_losses.interpret
    result |= random_losses.check(program, run)._asdict()
    if needs_a_look(result):
        print(f"{result['outcome'].upper()} {program}\n  {result['detail'][:400]}\n", flush=True)
    return result


def report(results):
    counts = collections.Counter((r["independent"], r["outcome"]) for r in results)
    print(f"| Examples | {' | '.join(OUTCOMES)} |\n|---{'|--:' * len(OUTCOMES)}|")
    for name, independent in (("independent", True), ("mixed", False)):
        print(f"| {name} | {' | '.join(str(counts[independent, x]) for x in OUTCOMES)} |")
    if total := sum(r["independent"] for r in results):
        print(f"\nRefused: {counts[True, 'refused'] / total:.1%} of the independent programs.")
    if plain := [r["outcome"] for r in results if r["independent"] and not r["custom"]]:
        share = plain.count("refused") / len(plain)
        print(f"Of the {len(plain)} that reduce outside any custom derivative: {share:.1%}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("seeds", nargs="+", type=seed_range, help="seeds, or ranges as START:STOP")
    parser.add_argument("--results", type=pathlib.Path, help="a file to resume from and add to")
    parser.add_argument("--again", action="store_true", help="rerun the programs that were printed")
    parser.add_argument("--compiled", action="store_true", help="run with XLA, not with NumPy")
    arguments = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", random_losses.DEVICES)

    seeds, results = [seed for seeds in arguments.seeds for seed in seeds], {}
    if arguments.results and arguments.results.exists():
        results = {
            r["seed"]: r for r in map(json.loads, arguments.results.read_text().splitlines())
        }
    left = [s for s in seeds if s not in results or (arguments.again and needs_a_look(results[s]))]
    with open(arguments.results or os.devnull, "a") as file:
        for count, seed in enumerate(left, 1):
            results[seed] = judge(seed, arguments.compiled)
            print(json.dumps(results[seed]), file=file, flush=True)
            if count % 100 == 0:
                jax.clear_caches()  # Thousands of compiled programs would exhaust the memory.
    report([results[seed] for seed in seeds])
    return any(results[seed]["outcome"] in ("wrong", "crashed") for seed in seeds)


if __name__ == "__main__":
    sys.exit(main())
