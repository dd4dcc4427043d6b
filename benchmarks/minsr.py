"""One minSR step on four wave functions, side by side with NetKet.

python benchmarks/minsr.py [real] [complex] [rbm] [vit] [--rounds 3] [--chunk-sizes 16 64]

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
import wave_functions

# The functions to which netket.driver.VMC_SR hands the local energies.
from netket._src.ngd.sr_srt_common import sr, srt
from netket._src.ngd.srt_onthefly import srt_onthefly

import optax_sam

DAMPING, TURN_SECONDS, MIB = 1e-3, 1.0, 2**20
# Their own `jit` is taken off, since ours must be outermost to report memory.
SOLVERS = {
    "use_ntk=False": functools.partial(inspect.unwrap(sr.func), **sr.keywords),
    "use_ntk=True": functools.partial(inspect.unwrap(srt.func), **srt.keywords),
    "on_the_fly=True": inspect.unwrap(srt_onthefly),
}
# The maker, given the dtype; the number of spins; and that of samples.
MODELS = {
    "real": (lambda _: wave_functions.mlp(1), 64, 256),
    "complex": (lambda _: wave_functions.mlp(2), 64, 256),
    "rbm": (wave_functions.symmetric_rbm, 100, 1024),
    "vit": (lambda _: wave_functions.vision_transformer(), 100, 256),
}


def make_problem(name, dtype):
    (make, spins, count), rng = MODELS[name], np.random.default_rng(0)
    log_psi, params = make(dtype)
    problem = params, rng.choice([-1.0, 1.0], (count, spins)), rng.normal(size=(2, count))
    params, samples, (real, imaginary) = jax.tree.map(lambda x: jnp.asarray(x, dtype), problem)
    is_complex = jnp.iscomplexobj(jax.eval_shape(log_psi, params, samples))
    return log_psi, (params, samples, real + 1j * imaginary if is_complex else real)


def our_step(log_psi, params, samples, energies):
    tx = optax_sam.minsr(lambda params, spins: log_psi(params, spins[None])[0], DAMPING)
    return tx.update(None, tx.init(params), params, samples=samples, local_energies=energies)[0]


def netket_step(solver, chunk_size, log_psi, params, samples, energies):
    return SOLVERS[solver](
        lambda variables, spins: log_psi(variables["params"], spins),
        energies,
        params,
        {},
        samples,
        diag_shift=DAMPING,
        solver_fn=netket.optimizer.solver.cholesky,
        mode="complex" if jnp.iscomplexobj(energies) else "real",
        chunk_size=chunk_size,
    )[0]


def compile_step(problem, step, *settings):
    return jax.jit(functools.partial(step, *settings)).lower(*problem).compile()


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


def fastest_netket(log_psi, problem, chunk_sizes):
    tried, is_small = [], optax.tree.size(problem[0]) < len(problem[1])
    for solver, chunk_size in itertools.product(SOLVERS, chunk_sizes):
        if solver == "use_ntk=False" and not is_small:
            continue  # Its matrix would not fit in memory.
        compiled = compile_step(problem, netket_step, solver, chunk_size, log_psi)
        taken = seconds(compiled, problem)
        taken = one_turn(compiled, problem) if taken < TURN_SECONDS / 2 else taken
        name = f"{solver}, chunk_size_bwd={chunk_size}"
        print(f"  NetKet, {name}: {taken * 1e3:.0f} ms, {temporary_mib(compiled):.0f} MiB")
        tried.append((taken, name, compiled))
    return min(tried)[1:]


def compare(model, rounds, dtype, chunk_sizes):
    log_psi, problem = make_problem(model, dtype)
    print(
        f"{model}: {optax.tree.size(problem[0]):,} parameters, {len(problem[1])} samples, {dtype}"
    )
    name, theirs = fastest_netket(log_psi, problem, chunk_sizes)
    ours = compile_step(problem, our_step, log_psi)
    expected = theirs(*problem)
    error = optax.tree.norm(optax.tree.sub(ours(*problem), expected)) / optax.tree.norm(expected)
    times = [(one_turn(theirs, problem), one_turn(ours, problem)) for _ in range(rounds)]
    slow, fast = map(statistics.median, zip(*times, strict=True))
    print(f"  best NetKet, {name}: {slow * 1e3:.0f} ms, {temporary_mib(theirs):.0f} MiB")
    print(f"  optax_sam: {fast * 1e3:.0f} ms, {temporary_mib(ours):.1f} MiB")
    print(f"  {slow / fast:.1f} times as fast; the steps differ by {error:.0e}\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chunk-sizes", type=int, nargs="+", default=[None, 16, 64])
    parser.add_argument("--float32", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"models are {', '.join(MODELS)}, got {sorted(unknown)}")
    jax.config.update("jax_enable_x64", True)
    print(f"JAX {jax.__version__}, NetKet {netket.__version__}, {jax.devices()[0].device_kind}\n")
    for model in arguments.models:
        dtype = "float32" if arguments.float32 else "float64"
        compare(model, arguments.rounds, dtype, arguments.chunk_sizes)


if __name__ == "__main__":
    main()
