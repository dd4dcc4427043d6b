"""One minSR step on an MLP of 297,000 parameters, side by side with NetKet.

python benchmarks/minsr.py [real] [complex] [--samples 256] [--rounds 3] [--float32]

Both get the same samples and local energies, so no sampling is timed. Each of NetKet's settings is
run once, and the fastest then takes turns with optax_sam.
"""

import argparse
import functools
import inspect
import itertools
import statistics
import time

import jax
import jax.numpy as jnp
import netket
import numpy as np
import optax

# The two functions to which netket.driver.VMC_SR(use_ntk=True) hands the local energies.
from netket._src.ngd.sr_srt_common import srt
from netket._src.ngd.srt_onthefly import srt_onthefly

import optax_sam

SITES, WIDTH, DAMPING = 64, 512, 1e-3
CHUNK_SIZES = (None, 16, 64)
TURN_SECONDS = 2.0
MIB = 2**20
# By `on_the_fly`. Their own `jit` is taken off, since ours must be outermost to report memory.
KERNELS = {
    False: functools.partial(inspect.unwrap(srt.func), **srt.keywords),
    True: inspect.unwrap(srt_onthefly),
}


def log_psi(params, spins):
    """Works on one sample or on many."""
    for layer in params[:-1]:
        spins = jnp.tanh(spins @ layer["w"] + layer["b"])
    out = spins @ params[-1]["w"]
    return out[..., 0] if out.shape[-1] == 1 else out[..., 0] + 1j * out[..., 1]


def make_problem(mode, count, dtype):
    rng = np.random.default_rng(0)
    sizes = itertools.pairwise((SITES, WIDTH, WIDTH, 1 if mode == "real" else 2))
    params = [{"w": rng.normal(0, n**-0.5, (n, m)), "b": np.zeros(m)} for n, m in sizes]
    del params[-1]["b"]
    problem = params, rng.choice([-1.0, 1.0], (count, SITES)), rng.normal(size=(2, count))
    params, samples, (real, imaginary) = jax.tree.map(lambda x: jnp.asarray(x, dtype), problem)
    return params, samples, real if mode == "real" else real + 1j * imaginary


def our_step(params, samples, energies):
    tx = optax_sam.minsr(log_psi, DAMPING)
    return tx.update(None, tx.init(params), params, samples=samples, local_energies=energies)[0]


def netket_step(kernel, mode, chunk_size, params, samples, energies):
    return kernel(
        lambda variables, spins: log_psi(variables["params"], spins),
        energies,
        params,
        {},
        samples,
        diag_shift=DAMPING,
        solver_fn=netket.optimizer.solver.cholesky,
        mode=mode,
        chunk_size=chunk_size,
    )[0]


def seconds(compiled, problem):
    start = time.perf_counter()
    jax.block_until_ready(compiled(*problem))
    return time.perf_counter() - start


def one_turn(compiled, problem):
    """The median of a run of steps, since training takes them one after another."""
    times = []
    while sum(times) < TURN_SECONDS:
        times.append(seconds(compiled, problem))
    return statistics.median(times)


def temporary_mib(compiled):
    return compiled.memory_analysis().temp_size_in_bytes / MIB


def fastest_netket(mode, problem):
    tried = []
    for on_the_fly, chunk_size in itertools.product(KERNELS, CHUNK_SIZES):
        step = functools.partial(netket_step, KERNELS[on_the_fly], mode, chunk_size)
        compiled = jax.jit(step).lower(*problem).compile()
        taken = seconds(compiled, problem)
        name = f"{on_the_fly=}, chunk_size_bwd={chunk_size}"
        print(f"  NetKet, {name}: {taken * 1e3:.0f} ms, {temporary_mib(compiled):.0f} MiB")
        tried.append((taken, name, compiled))
    return min(tried)[1:]


def compare(mode, count, rounds, dtype):
    problem = make_problem(mode, count, dtype)
    print(f"{mode} log psi, {optax.tree.size(problem[0]):,} parameters, {count} samples, {dtype}")
    name, theirs = fastest_netket(mode, problem)
    ours = jax.jit(our_step).lower(*problem).compile()
    expected = theirs(*problem)
    error = optax.tree.norm(optax.tree.sub(ours(*problem), expected)) / optax.tree.norm(expected)
    times = [(one_turn(theirs, problem), one_turn(ours, problem)) for _ in range(rounds)]
    slow, fast = map(statistics.median, zip(*times, strict=True))
    print(f"  best NetKet, {name}: {slow * 1e3:.0f} ms, {temporary_mib(theirs):.0f} MiB")
    print(f"  optax_sam: {fast * 1e3:.1f} ms, {temporary_mib(ours):.1f} MiB")
    print(f"  {slow / fast:.1f} times faster; the steps differ by {error:.0e}\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("modes", nargs="*", default=["real", "complex"])
    parser.add_argument("--samples", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--float32", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.modes) - {"real", "complex"}:
        parser.error(f"modes are real and complex, got {sorted(unknown)}")
    jax.config.update("jax_enable_x64", True)
    print(f"JAX {jax.__version__}, NetKet {netket.__version__}, {jax.devices()[0].device_kind}\n")
    dtype = "float32" if arguments.float32 else "float64"
    for mode in arguments.modes:
        compare(mode, arguments.samples, arguments.rounds, dtype)


if __name__ == "__main__":
    main()
