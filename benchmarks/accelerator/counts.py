"""Compiles per-example work for H100s without a card, and prints what XLA's programs would do.

Kernels, waits, bytes and memory are the compiler's counts. The time is a model that has never been
checked against a card, so it serves only to compare programs. No result is computed.
"""

import argparse
import functools

import jax
from accelerator import h100, models
from jax.sharding import NamedSharding, PartitionSpec
from speed import baselines, timing

import optax_sam

# The model, and the devices over which its parameters and its batch are sharded.
CASES = {
    "short": (models.FULL["llama_128"], 1),
    "long": (models.Decoder(models.SMOL, (8, 1024)), 1),
    "eight": (models.Decoder(models.BILLION, (64, 512)), 8),
    "vit": (models.Model(models.ViT(768, 3, 16), (128, 224, 224, 3)), 1),
    "gpt2": (models.Model(models.GPT2(50257, 768, 4), (8, 1024)), 1),
    "resnet": (models.FULL["resnet18"], 1),
    "mlp": (models.Model(models.MLP(2048, 4), (4096, 128)), 1),
}
# Each task's time is given over that of its baseline.
BASELINES = dict.fromkeys(("norms", "clipped", "leaf-norms", "gram"), "gradient")
BASELINES |= dict.fromkeys(("projections", "covariances"), "gradient")  # Attribution's passes.
BASELINES |= dict.fromkeys(("m=1", "m=8", "microbatches"), "sam") | {"minsr": "gram"}


def _minsr(loss_fn, params, batch):
    """An example's loss stands in for the logarithm of a wave function."""
    tx = optax_sam.minsr(lambda w, x: loss_fn(w, jax.tree.map(lambda x: x[None], x)), 1e-3)
    energies = jax.numpy.sin(jax.numpy.arange(len(jax.tree.leaves(batch)[0])))
    return tx.update(None, tx.init(params), params, samples=batch, local_energies=energies)[0]


def _function(model, task, way):
    loss_fn = model.loss_fn
    if way == "by hand":
        return model.by_hand(task)
    if way == "vmap":
        return {
            "norms": baselines.mapped(baselines.grad_norm(loss_fn), model.inputs[0]),
            "clipped": baselines.vmap_sum(baselines.clipped_grad(loss_fn)),
            "m=1": baselines.vmap_sum(baselines.sam_grad(loss_fn)),
        }[task]
    sam, mapped = (
        functools.partial(fn, loss_fn) for fn in (optax_sam.sam_grad, optax_sam.per_example_map)
    )
    return {
        "gradient": jax.grad(loss_fn),
        "sam": sam(0.05),
        "norms": optax_sam.per_example_grad_norms(loss_fn),
        "clipped": optax_sam.clipped_grad_sum(loss_fn, 1.0),
        "leaf-norms": mapped(models.leaf_norms),
        "projections": mapped(models.projections),
        "covariances": mapped(models.covariances, reduce="sum"),
        "minsr": functools.partial(_minsr, loss_fn),
        "gram": optax_sam.per_example_gram(loss_fn),
        "m=1": sam(0.05, m=1),
        "m=8": sam(0.05, m=8),
        "microbatches": sam(0.05, microbatch_size=model.inputs[0] // 2),
    }[task]


def cost(model, mesh, task, way="library", large=1e6):
    """Shards the batch, and the parameters of `large` size or more, as FSDP does."""

    def on(*axes):
        return NamedSharding(mesh, PartitionSpec(*axes))

    def typed(x, sharding):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    rows = on(*mesh.axis_names)
    model = model._replace(activations=rows) if mesh.size > 1 else model
    params, batch = model.shapes()
    layout = jax.tree.map(
        lambda x: on() if x.size < large else on(*[None] * (x.ndim - 2), *mesh.axis_names), params
    )
    arguments = jax.tree.map(typed, params, layout), jax.tree.map(lambda x: typed(x, rows), batch)
    is_sum = task in ("gradient", "sam", "clipped", "minsr") or BASELINES[task] == "sam"
    results = layout if is_sum else on() if task == "covariances" else rows
    fn = jax.jit(_function(model, task, way), out_shardings=results)
    return h100.measure(fn.lower(*arguments))


def main():
    parser = argparse.ArgumentParser(prog="make gpu-counts ARGS=", description=__doc__)
    add = functools.partial(parser.add_argument, nargs="+", help="default: %(default)s")
    add("--cases", choices=CASES, default=["short", "eight"])
    add("--tasks", choices=BASELINES, default=["norms", "clipped", "m=1"])
    add("--ways", choices=("library", "by hand", "vmap"), default=["library", "by hand"])
    arguments = parser.parse_args()

    row = timing.table(
        f"XLA's counts for one of the H100s, and a model of the time, with JAX {jax.__version__}",
        *("Case", "Task", "Code", "Modelled time / baseline", "Kernels", "Waits"),
        *("GiB moved", "GiB sent", "GiB temporary"),
    )
    for case in arguments.cases:
        model, devices = CASES[case]
        of_task = functools.cache(functools.partial(cost, model, h100.mesh(devices)))
        for task in arguments.tasks:
            is_classic = task in ("norms", "clipped", "m=1")
            exists = {"by hand": is_classic and hasattr(model, "by_hand"), "vmap": is_classic}
            for way in (way for way in arguments.ways if exists.get(way, True)):
                found = of_task(task, way)
                ratio = found.seconds / of_task(BASELINES[task]).seconds
                gib = (f"{x / 2**30:.1f}" for x in (found.moved, found.sent, found.temporary))
                row(case, task, way, f"{ratio:.2f}", found.kernels, found.waits, *gib)


if __name__ == "__main__":
    main()
