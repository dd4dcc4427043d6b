"""Per-example work against its peers."""

from speed import baselines, timing
from speed.timing import MODELS, WORKLOADS, rough

import optax_sam

CHUNKS = (1, 2, 4, 8, 16)


def ours(loss_fn, params, batch):
    functions = (
        optax_sam.sam_grad(loss_fn, m=1),
        optax_sam.per_example_grad_norms(loss_fn),
        optax_sam.clipped_grad_sum(loss_fn, 1.0),
    )
    return [timing.function(fn, params, batch) for fn in functions]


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
    for name in models or WORKLOADS:
        loss_fn, params, batch = MODELS[name]()
        tasks = peers_of(loss_fn, baselines.batch_size(batch))
        for own, (task, rivals) in zip(ours(loss_fn, params, batch), tasks.items(), strict=True):
            best = {"ours": own}
            for rival, settings in rivals.items():
                tried = {k: timing.function(fn, params, batch) for k, fn in settings.items()}
                best[rival] = tried[timing.fastest(tried)]
            timing.race(best.values(), seconds / 2)
            cells = {rival: f"{rough(c.ms)} ({c.mib:.0f})" for rival, c in best.items()}
            row(name, task, *(cells.get(rival, "") for rival in names))
