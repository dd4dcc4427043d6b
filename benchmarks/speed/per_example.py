"""Per-example work against batch gradients, against its peers, and as the batch grows."""

import pathlib

import jax
import matplotlib.pyplot as plt
import numpy as np
from speed import baselines, timing
from speed.timing import MODELS, WORKLOADS, against, ratio, rough

import optax_sam

# The goals for m=1 SAM, norms and the clipped sum, and for m=1 SAM's MiB.
GOALS = {
    "bond": (1.25, 1.25, 1.5, 16),
    "mlp": (1.25, 1.25, 1.5, 16),
    "cnn": (2, 2, 2.5, 32),
    "transformer": (1.5, 1.5, 2, 64),
    "tied": (2, 2, 2.5, None),
    "scanned": (2, 2, 2.5, None),
}
CHUNKS = (1, 2, 4, 8, 16)


def ours(loss_fn, params, batch):
    functions = (
        optax_sam.sam_grad(loss_fn, m=1),
        optax_sam.per_example_grad_norms(loss_fn),
        optax_sam.clipped_grad_sum(loss_fn, 1.0),
    )
    return [timing.function(fn, params, batch) for fn in functions]


def engine(models, seconds):
    row = timing.table(
        "Per-example work against whole-batch work",
        *("Model", "Gradient (ms)", "SAM (ms)", "`m=1` / SAM", "Norms / gradient"),
        *("Clipped sum / gradient", "`m=1` (MiB)", "SAM (MiB)", "Compile time / `factored=False`"),
    )
    for name in models or GOALS:
        loss_fn, params, batch = MODELS[name]()
        gradient = timing.function(jax.grad(loss_fn), params, batch)
        whole = timing.function(baselines.sam_grad(loss_fn), params, batch)
        plain = timing.function(optax_sam.sam_grad(loss_fn, m=1, factored=False), params, batch)
        own = ours(loss_fn, params, batch)
        timing.race([gradient, whole, *own], 2 * seconds)
        *goals, mib = GOALS.get(name, (np.inf,) * 4)
        rows = zip(own, (whole, gradient, gradient), goals, strict=True)
        row(
            name,
            rough(gradient.ms),
            rough(whole.ms),
            *(against(ratio(candidate, baseline), goal) for candidate, baseline, goal in rows),
            against(own[0].mib, mib or 3 * whole.mib, digits=0),
            f"{whole.mib:.0f}",
            against(own[0].compile_seconds / plain.compile_seconds, 2),
        )


def groups(models, seconds):
    row = timing.table(
        "Groups of `m`: ours / the faster of `vmap` and `scan`", "Model", "`m`: ratio"
    )
    for name in models or [*WORKLOADS, "long"]:
        loss_fn, params, batch = MODELS[name]()
        sam, cells = baselines.sam_grad(loss_fn), []
        for m in 2 ** np.arange(baselines.batch_size(batch).bit_length()):
            own = timing.function(optax_sam.sam_grad(loss_fn, m=int(m)), params, batch)
            ways = {way: way(sam, m) for way in (baselines.vmap_sum, baselines.scan_sum)}
            peers = {way: timing.function(fn, params, batch) for way, fn in ways.items()}
            best = peers[timing.fastest(peers)]
            timing.race([own, best], seconds / 2)
            cells.append(f"{m}: {against(ratio(own, best), 1.15)}")
        row(name, ", ".join(cells))


def peers_of(loss_fn, size):
    """For each of our three functions, its peers, each at several chunk sizes."""
    sam, norm = baselines.sam_grad(loss_fn), baselines.grad_norm(loss_fn)
    clipped, chunks = baselines.clipped_grad(loss_fn), [n for n in CHUNKS if n < size]

    def summing(fn):
        scans = {chunk: baselines.scan_sum(fn, chunk=chunk) for chunk in chunks}
        return {"vmap": {size: baselines.vmap_sum(fn)}, "scan": scans}

    maps = {chunk: baselines.mapped(norm, None if chunk == 1 else chunk) for chunk in chunks}
    libraries = {
        "micro_grad": {chunk: baselines.micro_grad(loss_fn, chunk) for chunk in chunks},
        "jax-privacy": {chunk: baselines.jax_privacy_clipped(loss_fn, chunk) for chunk in chunks},
    }
    return {
        "m=1 SAM": summing(sam),
        "norms": {"vmap": {size: baselines.mapped(norm, size)}, "scan": maps},
        "clipped sum": summing(clipped) | libraries,
    }


def peers(models, seconds):
    names = ["ours", "vmap", "scan", "micro_grad", "jax-privacy"]
    row = timing.table("Peers: ms (MiB) at the best chunk size", "Model", "Task", *names)
    measured = {}
    for name in models or WORKLOADS:
        loss_fn, params, batch = MODELS[name]()
        tasks = peers_of(loss_fn, baselines.batch_size(batch))
        for own, (task, rivals) in zip(ours(loss_fn, params, batch), tasks.items(), strict=True):
            best = {"ours": own}
            for rival, settings in rivals.items():
                tried = {k: timing.function(fn, params, batch) for k, fn in settings.items()}
                best[rival] = tried[timing.fastest(tried)]
            timing.race(best.values(), seconds / 2)
            measured.setdefault(task, {})[name] = {rival: c.ms for rival, c in best.items()}
            cells = {rival: f"{rough(c.ms)} ({c.mib:.0f})" for rival, c in best.items()}
            row(name, task, *(cells.get(rival, "") for rival in names))
    _plot(measured, names)


def _plot(measured, names):
    figure, axes = plt.subplots(1, len(measured), figsize=(11, 3.4), sharey=True, layout="tight")
    for ax, (task, by_model) in zip(axes, measured.items(), strict=True):
        rivals = [name for name in names if name in next(iter(by_model.values()))]
        for i, rival in enumerate(rivals):
            places = np.arange(len(by_model)) + (i - (len(rivals) - 1) / 2) * 0.16
            ax.bar(places, [times[rival] for times in by_model.values()], 0.16, label=rival)
        ax.set(title=task, yscale="log", xticks=range(len(by_model)), xticklabels=list(by_model))
    axes[0].set(ylabel="ms (log scale)", ylim=(1, None))
    axes[-1].legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    pathlib.Path("outputs").mkdir(exist_ok=True)
    figure.savefig("outputs/peers.png", dpi=90)


def scaling(models, seconds):
    row = timing.table(
        "Ten times the batch: time ratio (MiB before, after)",
        *("Model", "Batch", "`m=1` SAM", "Norms", "Clipped sum"),
    )
    for name in models or WORKLOADS:
        problem = MODELS[name]()
        size = baselines.batch_size(problem[2])
        small, large = ours(*problem), ours(*MODELS[name](10 * size))
        timing.race([*small, *large], seconds)
        pairs = zip(small, large, strict=True)
        row(name, size, *(f"{rough(ratio(b, a))} ({a.mib:.0f}, {b.mib:.0f})" for a, b in pairs))


def gpt2(models, seconds):
    loss_fn, params, batch = MODELS["gpt2"]()
    millions = sum(x.size for x in jax.tree.leaves(params)) / 1e6
    row = timing.table(
        f"GPT-2's shape: {millions:.0f} million parameters", "Task", "Seconds", "MiB"
    )
    sam = baselines.sam_grad(loss_fn)
    others = {"gradient": jax.grad(loss_fn), "SAM": sam, "`m=1` by `scan`": baselines.scan_sum(sam)}
    tasks = {task: timing.function(fn, params, batch) for task, fn in others.items()}
    tasks |= zip(("`m=1` SAM", "norms", "clipped sum"), ours(loss_fn, params, batch), strict=True)
    timing.race(tasks.values(), seconds)
    for task, candidate in tasks.items():
        row(task, rough(candidate.ms / 1e3), f"{candidate.mib:.0f}")
