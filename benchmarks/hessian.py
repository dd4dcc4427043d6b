"""Hessian-vector products and memory of the sharpness measurements. Nothing here is timed.

python benchmarks/hessian.py products [workload ...] [--seeds 0 1 2]
python benchmarks/hessian.py memory [workload ...]
"""

import argparse
import functools
import statistics

import jax
import numpy as np
import optax
from workloads import WORKLOADS

from optax_sam import sharpness

ACCURACY = 1e-3
POWER_LIMIT = 300
LEARNING_RATE = 1e-3  # A warm start is from one gradient step earlier.


def hessian_product(loss_fn, params, batch, vector):
    return jax.vjp(lambda p: jax.grad(loss_fn)(p, batch), params)[1](vector)[0]


def power_iteration_products(step, vector, truth):
    """The products after which the Rayleigh quotient is first accurate, or None."""
    for products in range(1, POWER_LIMIT + 1):
        quotient, vector = step(vector)
        if abs(quotient - truth) <= ACCURACY * abs(truth):
            return products
    return None


def count_products(name, seeds):
    loss_fn, params, batch = WORKLOADS[name]()

    @jax.jit
    def top(params, batch, key, tolerance, max_products, start=None):
        options = {"tolerance": tolerance, "max_products": max_products, "start": start}
        return sharpness.top_eigenvalues(loss_fn, params, batch, key=key, **options)

    @jax.jit
    def power_step(params, batch, vector):
        vector = optax.tree.scale(1 / optax.tree.norm(vector), vector)
        product = hessian_product(loss_fn, params, batch, vector)
        return optax.tree.vdot(vector, product), product

    reference = top(params, batch, jax.random.key(1000), 1e-4, 300)
    assert reference.converged
    truth = float(reference.values[0])

    def accurate(result):
        return abs(result.values[0] - truth) <= ACCURACY * abs(truth)

    earlier = optax.tree.add_scale(params, LEARNING_RATE, jax.grad(loss_fn)(params, batch))
    last = top(earlier, batch, jax.random.key(1001), ACCURACY, 300).vectors
    power, reached, certified, warm = [], [], [], []
    for key in map(jax.random.key, seeds):
        result = top(params, batch, key, ACCURACY, 300)
        assert result.converged and accurate(result)
        certified.append(int(result.products))
        result = top(params, batch, key, ACCURACY, 300, last)
        assert result.converged and accurate(result)
        warm.append(int(result.products))
        # Ritz values only rise, so bisect. The product that measures the residual is left out.
        too_few, enough = 1, certified[-1]
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            if accurate(top(params, batch, key, ACCURACY, middle)):
                enough = middle
            else:
                too_few = middle
        reached.append(enough - 1)
        step = functools.partial(power_step, params, batch)
        start = optax.tree.random_like(key, params)
        power.append(power_iteration_products(step, start, truth) or np.inf)

    def summary(counts):
        text = f"{statistics.median(counts):g} ({min(counts):g} to {max(counts):g})"
        return text.replace("inf", f"over {POWER_LIMIT}")

    cells = (
        f"{optax.tree.size(params):,}",
        f"{truth:.4g}",
        *map(summary, (power, reached, certified, warm)),
    )
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


MEASUREMENTS = {
    "`top_eigenvalues`": sharpness.top_eigenvalues,
    "with `basis_size=6`": functools.partial(sharpness.top_eigenvalues, basis_size=6),
    "with `k=4`": functools.partial(sharpness.top_eigenvalues, k=4),
    "`hessian_trace`": sharpness.hessian_trace,
    "`spectral_density`": sharpness.spectral_density,
    "`worst_case`": functools.partial(sharpness.worst_case, rho=0.05),
    "`average_case`": functools.partial(sharpness.average_case, rho=0.01),
    "`loss_surface`": sharpness.loss_surface,
}


def count_copies(name):
    loss_fn, params, batch = WORKLOADS[name]()
    one_copy = sum(x.nbytes for x in jax.tree.leaves(params))

    def copies(fn, *args, **kwargs):
        memory = jax.jit(fn).lower(params, batch, *args, **kwargs).compile().memory_analysis()
        return f"{(memory.temp_size_in_bytes + memory.output_size_in_bytes) / one_copy:.1f}"

    cells = [copies(functools.partial(hessian_product, loss_fn), params)]
    for measure in MEASUREMENTS.values():
        cells.append(copies(functools.partial(measure, loss_fn), key=jax.random.key(0)))
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def print_header(*columns):
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", choices=["products", "memory"])
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}\n")
    if arguments.table == "products":
        print_header(
            "Model",
            "Parameters",
            "Top eigenvalue",
            "Power iteration",
            "Lanczos",
            "Default call",
            "Warm start",
        )
        for name in arguments.workloads:
            count_products(name, arguments.seeds)
    else:
        print_header("Model", "One product", *MEASUREMENTS)
        for name in arguments.workloads:
            count_copies(name)


if __name__ == "__main__":
    main()
