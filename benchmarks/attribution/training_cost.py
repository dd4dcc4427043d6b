"""The time of `through_training`, in runs of a plain loop of as many steps, without compiling."""

import argparse
import functools
import time

import jax
import numpy as np
import optax

from optax_sam import attribution

from . import tasks, training

BATCH_SIZE, MANY = 128, 5
# The shape of an input, those of the weights, and the optimizer.
MODELS = {
    "MLP, Adam": ((784,), [(784, 128), (128, 64), (64, 10)], optax.adam(1e-5)),
    "CNN, SGD": ((14, 14, 1), [(4, 4, 1, 12), (3, 3, 12, 24), (96, 10)], optax.sgd(1e-3, 0.9)),
}


def cost(name, steps):
    shape, layers, optimizer = MODELS[name]
    rng, params = np.random.default_rng(0), tasks._layers(jax.random.key(0), *layers)
    batch = {"x": rng.standard_normal((BATCH_SIZE, *shape), np.float32)}
    batch |= {"y": rng.integers(10, size=BATCH_SIZE, dtype=np.int32), "kept": np.float32(1)}
    losses_fn = functools.partial(training.classifier_losses, jax.nn.gelu)
    step = jax.jit(training.make_step(losses_fn, optimizer))
    reads = []

    def now():
        return np.array([time.process_time(), time.perf_counter()])

    class Batches(list):
        def __getitem__(self, number):
            reads.append((number, now()))
            return super().__getitem__(number)

    def loop():
        start, first = now(), (params, optimizer.init(params))
        jax.block_until_ready(functools.reduce(step, [batch] * steps, first))
        return now() - start

    def attribute(count):
        """From the reading of the third batch, when all has been compiled."""
        reads.clear()
        queries = {"x": batch["x"][:count], "y": batch["y"][:count]}
        arguments = losses_fn, optimizer, params, Batches([batch] * steps), queries
        assert attribution.through_training(*arguments, progress=False).is_exact.all()
        return now() - next(at for number, at in reads if number == 2)

    loop()
    before, one, between, many, after = loop(), attribute(1), loop(), attribute(MANY), loop()
    run = np.median([before, between, after], axis=0)
    for clock, seconds, first, total in zip(("CPU", "wall"), run, one, many, strict=True):
        print(
            f"{name}, {clock} time: one query takes {first / seconds:.1f} runs of {seconds:.1f} s, "
            f"and each further one {(total - first) / (MANY - 1) / seconds:.1f}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    for name in MODELS:
        cost(name, parser.parse_args().steps)
