"""Attribution against retraining, beside kronfluence. Retrained models are kept for later runs."""

import argparse
import functools
import statistics
import time
import warnings
from pathlib import Path

import jax
import numpy as np
from sklearn.metrics import roc_auc_score

import optax_sam
from optax_sam import attribution

from . import peer, retraining, training
from .tasks import TASKS, rows

BATCH_SIZE, ENSEMBLE = 500, 5
PEER_BATCH_SIZES = (100, 500)  # kronfluence is timed at the faster.


def _batches(task):
    starts = range(0, len(task.train["y"]), BATCH_SIZE)
    return [rows(task.train, slice(start, start + BATCH_SIZE)) for start in starts]


def _default_scores(task, params, **options):
    if task.wrong is None:
        return attribution.influence(task.loss_fn, params, _batches(task), task.queries, **options)
    return attribution.self_influence(task.loss_fn, params, _batches(task), **options)


def _inner_products(task, params):
    if task.wrong is None:
        products = jax.jit(optax_sam.per_example_cross_gram(task.loss_fn))
        return np.concatenate([products(params, batch, task.queries) for batch in _batches(task)])
    return np.asarray(jax.jit(optax_sam.per_example_grad_norms(task.loss_fn))(params, task.train))


def _judge(task, folder):
    """A function that gives the quality of scores, query by query."""
    if task.wrong is not None:
        return lambda scores: np.array([roc_auc_score(task.wrong, scores)])
    subsets, outcomes = retraining.outcomes(task, folder)
    varied = np.flatnonzero(np.ptp(outcomes, axis=0))
    return lambda scores: np.array(
        [attribution.datamodeling_score(scores[:, [q]], subsets, outcomes[:, [q]]) for q in varied]
    )


def quality(name, task, folder):
    params, judge = retraining.model(task, folder), _judge(task, folder)
    theirs = {
        (empirical, damping): judge(scores)
        for empirical in (False, True)
        for damping, scores in peer.scores(name, task, params, BATCH_SIZE, empirical).items()
    }
    best = max(theirs, key=lambda settings: theirs[settings].mean())
    fisher = attribution.fisher(task.loss_fn, params, _batches(task))
    results = {
        "Inner products": judge(_inner_products(task, params)),
        "kronfluence, its defaults": theirs[False, peer.DAMPINGS[0]],
        "kronfluence, its best (empirical={}, damping={})".format(*best): theirs[best],
        "optax_sam, its defaults": judge(_default_scores(task, params, fisher=fisher)),
    }
    if task.wrong is None:
        index = attribution.index(task.loss_fn, params, _batches(task), fisher=fisher)
        results["An index of 1,024 numbers"] = judge(index.influence(task.queries))
        results[f"ensemble={ENSEMBLE}"] = judge(_default_scores(task, params, ensemble=ENSEMBLE))
    metric = "datamodeling score" if task.wrong is None else "area under the curve"
    print(f"\n{name}: {metric}, and its lead over kronfluence's best")
    for method, values in results.items():
        lead = values - theirs[best]
        error = f" ± {lead.std(ddof=1) / len(lead) ** 0.5:.3f}" if len(lead) > 1 else ""
        print(f"  {values.mean():.3f}  {lead.mean():+.3f}{error}  {method}", flush=True)


def _seconds(fn):
    start = time.perf_counter(), time.process_time()
    fn()
    return time.perf_counter() - start[0], time.process_time() - start[1]


def speed(name, task, folder, repeats):
    """From the weights to the scores, with both libraries at their defaults."""
    params, compiling = retraining.model(task, folder), []

    def listen(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            compiling[-1] += seconds

    def ours():
        jax.clear_caches()
        compiling.append(0)
        _default_scores(task, params)

    def theirs(size):
        peer.scores(name, task, params, size, False, peer.DAMPINGS[:1], check=False)

    jax.monitoring.register_event_duration_secs_listener(listen)
    runs = [ours, *(functools.partial(theirs, size) for size in PEER_BATCH_SIZES)]
    times = np.median([list(map(_seconds, runs)) for _ in range(repeats)], axis=0)
    times[1] = times[1:].min(axis=0)
    jax.monitoring.unregister_event_duration_listener(listen)
    print(
        f"{name}: optax_sam {times[0, 0]:.1f} s ({statistics.median(compiling):.1f} compiling), "
        f"kronfluence {times[1, 0]:.1f} s. CPU time: {times[0, 1]:.1f} s and {times[1, 1]:.1f} s",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    add = parser.add_argument
    add("--fashion", type=Path, default="/usr/share/datasets/fashion-mnist", help="its IDX files")
    add("--etth1", type=Path, help="the file ETTh1.csv, for the regressions")
    add("--trec", type=Path, help="the folder of trec_train.label, for the language model")
    add("--tasks", nargs="+", choices=TASKS, default=TASKS, help="by default, all")
    add("--only", choices=("quality", "speed", "training"), help="by default, all")
    add("--repeats", type=int, default=3, help="of each timing")
    add("--output", type=Path, default="outputs/attribution", help="for the retrained models")
    arguments = parser.parse_args()
    if arguments.only == "training" and arguments.tasks is not TASKS:
        parser.error("--only training has runs of its own. Leave --tasks out.")
    differentiates = arguments.only in (None, "training") and arguments.tasks is TASKS
    for name, flag in (("load", "etth1"), ("temperature", "etth1"), ("language", "trec")):
        if name in arguments.tasks and getattr(arguments, flag) is None:
            parser.error(f"the task {name} needs --{flag}. Give it, or choose other --tasks.")
    warnings.filterwarnings("ignore", category=FutureWarning, module="kronfluence")
    tasks = {name: TASKS[name](arguments) for name in arguments.tasks}
    for name, task in tasks.items() if arguments.only in (None, "quality") else ():
        quality(name, task, arguments.output / name)
    for name, task in tasks.items() if arguments.only in (None, "speed") else ():
        speed(name, task, arguments.output / name, arguments.repeats)
    for name, make in training.RUNS.items() if differentiates else ():
        training.quality(name, make(arguments), arguments.output / "training")


if __name__ == "__main__":
    main()
