"""Per-example work on models of real size: its time, and the time to compile it."""

import jax
import real_models
from speed import baselines, per_example, timing, whole_batch
from speed.timing import MODELS, against, ratio, rough


def engine(models, seconds):
    row = timing.table(
        "Real sizes: per-example work against the fastest whole-batch code",
        *("Model", "Gradient (ms)", "Its microbatch", "`m=1` / SAM", "Norms / gradient"),
        *("Clipped sum / gradient", "`m=1` (MiB)", "SAM (MiB)", "Compile time / SAM's"),
    )
    for name in models or real_models.MODELS:
        loss_fn, params, batch = problem = MODELS[name]()
        gradient = timing.function(jax.grad(loss_fn), params, batch)
        sam = timing.function(baselines.sam_grad(loss_fn), params, batch)
        ours = groups, norms, clipped = per_example.ours(*problem)
        gradient_in_parts, sam_in_parts, size = whole_batch.microbatched(*problem)
        timing.race([gradient, sam, gradient_in_parts, sam_in_parts, *ours], 5 * seconds)
        row(
            name,
            rough(min(gradient.ms, gradient_in_parts.ms)),
            size if gradient_in_parts.ms < gradient.ms else "none",
            against(ratio(groups, sam, sam_in_parts), 1.25),
            *(against(ratio(x, gradient, gradient_in_parts), 1.25) for x in (norms, clipped)),
            f"{groups.mib:.0f}",
            f"{sam.mib:.0f}",
            against(groups.compile_seconds / sam.compile_seconds, 2),
        )


def loops(models, seconds):
    row = timing.table(
        "Real sizes: time of `vmap` in a `scan`, at its best chunk size (in brackets), over ours",
        *("Model", "`m=1` SAM", "Norms", "Clipped sum"),
    )
    for name in models or real_models.MODELS:
        loss_fn, params, batch = problem = MODELS[name]()
        tasks, cells = per_example.peers_of(loss_fn, baselines.batch_size(batch)), []
        for ours, rivals in zip(per_example.ours(*problem), tasks.values(), strict=True):
            ways = rivals["scan"] | rivals["vmap"]
            tried = {chunk: timing.function(fn, params, batch) for chunk, fn in ways.items()}
            chunk = timing.fastest(tried)
            timing.race([ours, tried[chunk]], seconds)
            cells.append(f"{rough(ratio(tried[chunk], ours))} ({chunk})")
        row(name, *cells)
