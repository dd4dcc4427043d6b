"""The speed tables. Programs compile side by side, and nothing compiles while one is timed."""

import concurrent.futures
import functools
import os
from typing import NamedTuple

import jax
from accelerator import models
from speed import baselines, steps, timing

import optax_sam


class Row(NamedTuple):
    program: str
    baseline: str
    goal: float | None = None
    may_run_out_of_memory: bool = False


_TASKS = {"`m=1` SAM": "SAM gradient", "norms": "gradient", "clipped sum": "gradient"}
SECTIONS = {
    "goals": [
        *(Row(task, baseline, 1.25) for task, baseline in _TASKS.items()),
        Row("SAM step", "hand-written SAM step", 1.05),
    ],
    "hand": [Row(task, f"{task} by hand", 1.15) for task in _TASKS],
    "peers": [
        Row(f"{task} by `{way}`", baseline, may_run_out_of_memory=way == "vmap")
        for task, baseline in _TASKS.items()
        for way in ("vmap", "scan")
    ],
    "features": [
        Row("automatic SAM step", "SAM step", 1.03),
        Row("automatic SAM step, stride 4", "Adam step", 1.4),
        Row("norms by leaf", "gradient", 1.3),
        Row("projections", "gradient", 1.3),
        Row("covariances", "gradient", 2),
        Row("Gram matrix", "gradient", 5),
    ],
}
SCAN_STEPS = 8


def _programs(model):
    """By name, the function that compiles each program."""
    loss_fn, params, batch = model.problem()
    size = model.inputs[0]
    chunk = max(1, size // SCAN_STEPS)
    sam, clip = baselines.sam_grad(loss_fn), baselines.clipped_grad(loss_fn)
    functions = {
        "gradient": jax.grad(loss_fn),
        "SAM gradient": sam,
        "`m=1` SAM": optax_sam.sam_grad(loss_fn, m=1),
        "`m=1` SAM by `vmap`": baselines.vmap_sum(sam),
        "`m=1` SAM by `scan`": baselines.scan_sum(sam, chunk=chunk),
        "norms": optax_sam.per_example_grad_norms(loss_fn),
        "norms by `vmap`": baselines.mapped(baselines.grad_norm(loss_fn), size),
        "norms by `scan`": baselines.mapped(baselines.grad_norm(loss_fn), chunk),
        "clipped sum": optax_sam.clipped_grad_sum(loss_fn, 1.0),
        "clipped sum by `vmap`": baselines.vmap_sum(clip),
        "clipped sum by `scan`": baselines.scan_sum(clip, chunk=chunk),
        "norms by leaf": optax_sam.per_example_map(loss_fn, models.leaf_norms),
        "projections": optax_sam.per_example_map(loss_fn, models.projections),
        "covariances": optax_sam.per_example_map(loss_fn, models.covariances, reduce="sum"),
        "Gram matrix": optax_sam.per_example_gram(loss_fn),
    }
    if isinstance(model, models.Decoder):
        tasks = zip(_TASKS, ("m=1", "norms", "clipped"), strict=True)
        functions |= {f"{title} by hand": model.by_hand(task) for title, task in tasks}
    methods = {
        "SAM step": optax_sam.sam(0.05),
        "automatic SAM step": optax_sam.sam("auto"),
        "automatic SAM step, stride 4": optax_sam.sam("auto", ascent_stride=4),
    }
    later = functools.partial
    return {
        **{name: later(timing.function, fn, params, batch) for name, fn in functions.items()},
        **{
            name: later(steps.library_step, method, loss_fn, params, batch, own_gradient=False)
            for name, method in methods.items()
        },
        "hand-written SAM step": later(steps.hand_written_step, loss_fn, params, batch),
        "Adam step": later(steps.adam_step, params, batch, jax.value_and_grad(loss_fn)),
    }


class Races:
    def __init__(self, chosen, report, pool, *, is_full_size):
        self._models, self._report, self._pool = chosen, report, pool
        self._is_full_size = is_full_size
        self._programs, self._compiled = {}, {}

    def _compile(self, model, program):
        if model not in self._programs:
            self._programs[model] = _programs(self._models[model])
        if (model, program) not in self._compiled:
            self._compiled[model, program] = self._pool.submit(self._programs[model][program])
        return self._compiled[model, program]

    def _time(self, section, model, row):
        labels = {"Model": model, "Program": row.program, "Baseline": row.baseline}
        with self._report.row(section, labels, optional=row.may_run_out_of_memory) as cells:
            pair = program, baseline = [self._compile(model, name).result() for name in row[:2]]
            timing.race(pair, seconds=1.0 if self._is_full_size else 0.1)
            cells |= {"ms": program.ms, "Baseline ms": baseline.ms, "MiB": round(program.mib)}
            cells["Ratio"] = timing.ratio(program, baseline)
            if row.goal and self._is_full_size:
                cells |= {
                    "Goal": row.goal,
                    "Result": "met" if cells["Ratio"] <= row.goal else "missed",
                }

    def run(self, section):
        rows = SECTIONS[section]
        # Only the decoder has hand-written code. On a CPU, where the run is a mere check that the
        # programs work, the other models serve for the other sections.
        names = [
            name
            for name, model in self._models.items()
            if isinstance(model, models.Decoder) == (section == "hand")
            or (self._is_full_size and section != "hand")
        ]
        programs = dict.fromkeys(name for row in rows for name in row[:2])
        # Enough models to keep the cores busy, but no more, so that results come early.
        at_once = max(1, os.cpu_count() // len(programs))
        for start in range(0, len(names), at_once):
            chosen = names[start : start + at_once]
            concurrent.futures.wait([self._compile(m, name) for m in chosen for name in programs])
            for model in chosen:
                for row in rows:
                    self._time(section, model, row)
