"""What fitting and indexing cost on a language model, in gradients for each example."""

import argparse
import resource
import sys
import time

import jax

from benchmarks import llama
from optax_sam import attribution

BATCHES = 3  # The first two compile.


class Timed:
    """Batches that add up the CPU time spent on the last of them, over all passes."""

    def __init__(self, batches):
        self.batches, self.seconds = batches, 0.0

    def __iter__(self):
        yield from self.batches[:-1]
        start = time.process_time()
        yield self.batches[-1]
        self.seconds += time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=llama.Config().layers)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--batch-size", type=int, default=2)
    arguments = parser.parse_args()
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    size, config = arguments.batch_size, llama.Config(layers=arguments.layers)
    loss_fn, params, data = llama.build(config, BATCHES * size, arguments.tokens)
    batches = [{k: x[i * size : (i + 1) * size] for k, x in data.items()} for i in range(BATCHES)]

    gradient, fitting, indexing = (Timed(batches) for _ in range(3))
    grad = jax.jit(jax.grad(loss_fn))
    for batch in gradient:
        jax.block_until_ready(grad(params, batch))
    start = time.process_time()
    fisher = attribution.fisher(loss_fn, params, fitting, progress=False)
    middle = time.process_time()
    attribution.index(loss_fn, params, indexing, fisher=fisher, progress=False)
    print(f"{fisher}\nA gradient takes {gradient.seconds / size:.1f} s of CPU time an example.")
    for name, timed, total in (
        ("Fitting", fitting, middle - start),
        ("Indexing", indexing, time.process_time() - middle),
    ):
        print(
            f"{name}: {timed.seconds / gradient.seconds:.2f} gradients an example, and "
            f"{total - BATCHES * timed.seconds:.0f} s once."
        )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"Peak memory: {peak / 2 ** (30 if sys.platform == 'darwin' else 20):.1f} GiB")


if __name__ == "__main__":
    main()
