"""Compiles candidates, times them in turn, and prints tables."""

import dataclasses
import random
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
import real_models
from workloads import WORKLOADS

MODELS = WORKLOADS | real_models.MODELS
clock = time.perf_counter  # `--cpu-time` replaces it.


@dataclasses.dataclass
class Candidate:
    run: Callable[[], object]
    mib: float  # Compiled temporary memory.
    compile_seconds: float
    prepare: Callable[[], object] = lambda: None
    times: list[float] = dataclasses.field(default_factory=list)

    def time(self):
        self.prepare()
        start = clock()
        jax.block_until_ready(self.run())
        return clock() - start

    @property
    def ms(self):
        return 1e3 * float(np.median(self.times))


def _compile(fn, args, **options):
    start = clock()
    compiled = jax.jit(fn, **options).lower(*args).compile()
    seconds = clock() - start
    return compiled, compiled.memory_analysis().temp_size_in_bytes / 2**20, seconds


def function(fn, *args):
    compiled, mib, seconds = _compile(fn, args)
    return Candidate(lambda: compiled(*args), mib, seconds)


def training(tx, update, params, batch, steps=1):
    """A training step with donated buffers; `update` gives `(updates, state, loss)`.

    Updates are scaled down so that every candidate stays near the same parameters: on a batch
    that has been learnt, gradients vanish, and timings are no longer those of training.
    """

    def step(params, state, batch):
        updates, state, loss = update(params, state, batch)
        return optax.apply_updates(params, optax.tree.scale(1e-4, updates)), state, loss

    carried = list(jax.tree.map(jnp.copy, (params, tx.init(params))))
    compiled, mib, seconds = _compile(step, (*carried, batch), donate_argnums=(0, 1))

    def run():
        for _ in range(steps):
            *carried[:], loss = jax.block_until_ready(compiled(*carried, batch))
        return loss

    def move():
        # Where the donated buffers happen to lie changes a step's time by several percent.
        carried[:] = jax.block_until_ready(jax.tree.map(jnp.copy, carried))

    return Candidate(run, mib, seconds, move)


def race(candidates, seconds):
    """Times the candidates in shuffled rounds, so that the machine's drift falls on all alike."""
    order, shuffler = list(candidates), random.Random(0)
    for candidate in order:
        candidate.times.clear()
        candidate.time()
    deadline = time.perf_counter() + seconds
    while len(order[0].times) < 3 or time.perf_counter() < deadline:
        shuffler.shuffle(order)
        for candidate in order:
            candidate.times.append(candidate.time())


def fastest(candidates):
    """The name of the fastest of some settings, by a brief trial. Hopeless ones run only once."""
    if len(candidates) == 1:
        return next(iter(candidates))
    trials = {name: candidate.time() for name, candidate in candidates.items()}
    close = [name for name, seconds in trials.items() if seconds < 3 * min(trials.values())]
    return min(close, key=lambda name: min(candidates[name].time() for _ in range(2)))


def ratio(candidate, *baselines):
    """The median, over the rounds of a race, of the time relative to the fastest baseline."""
    best = min(baselines, key=lambda baseline: baseline.ms)
    return float(np.median(np.divide(candidate.times, best.times)))


def rough(value):
    """A time or a ratio of times, in the two digits at most that a rerun repeats."""
    return f"{value:.1f}" if value < 9.95 else f"{float(f'{value:.2g}'):,.0f}"


def against(value, goal, digits=None):
    """A measured time, or with `digits` a count, and the goal if it misses that."""
    text = rough(value) if digits is None else f"{value:.{digits}f}"
    return text + ("" if value <= goal else f" (goal {goal:.3g})")


def table(title, *columns):
    """Starts a Markdown table, and returns the function that prints a row."""

    def row(*cells):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)

    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))
    return row
