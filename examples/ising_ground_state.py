"""The ground state of a transverse-field Ising ring, by minSR and by Adam.

The Hamiltonian is H = -Σ σᶻσᶻ - Σ σˣ on 10 spins. Both optimizers start from the same network and
see only Metropolis samples. The plotted energy is exact, summed over all 1,024 configurations, so
that sampling noise does not blur the comparison.
"""

import argparse
import itertools
import pathlib

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from tqdm import trange

import optax_sam

SITES, HIDDEN, CHAINS, SWEEPS = 10, 40, 256, 3
GROUND_ENERGY = -2 / np.sin(np.pi / (2 * SITES))
FLIPS = 1 - 2 * np.eye(SITES)
CONFIGURATIONS = np.array(list(itertools.product([1.0, -1.0], repeat=SITES)))


def log_psi(weights, spins):
    """A restricted Boltzmann machine. Without biases, it is even under a flip of all spins."""
    fields = spins @ weights
    return jnp.sum(jnp.logaddexp(fields, -fields))


batch_log_psi = jax.vmap(log_psi, (None, 0))


def local_energy(weights, spins):
    ratios = jnp.exp(batch_log_psi(weights, FLIPS * spins) - log_psi(weights, spins))
    return -spins @ jnp.roll(spins, 1) - ratios.sum()


local_energies = jax.vmap(local_energy, (None, 0))


def metropolis(weights, chains, key):
    """Moves every chain towards |psi|², by proposing to flip one spin at a time."""

    def propose(current, randomness):
        (chains, logs), (sites, uniform) = current, randomness
        proposed = chains * jnp.asarray(FLIPS)[sites]
        proposed_logs = batch_log_psi(weights, proposed)
        accept = jnp.log(uniform) < 2 * (proposed_logs - logs)
        chains = jnp.where(accept[:, None], proposed, chains)
        return (chains, jnp.where(accept, proposed_logs, logs)), None

    site_key, accept_key = jax.random.split(key)
    shape = (SWEEPS * SITES, len(chains))
    randomness = (
        jax.random.randint(site_key, shape, 0, SITES),
        jax.random.uniform(accept_key, shape),
    )
    return jax.lax.scan(propose, (chains, batch_log_psi(weights, chains)), randomness)[0][0]


def relative_error(weights):
    logs = batch_log_psi(weights, CONFIGURATIONS)
    psi = jnp.exp(logs - logs.max()).reshape((2,) * SITES)
    bonds = np.sum(CONFIGURATIONS * np.roll(CONFIGURATIONS, 1, axis=1), axis=1).reshape(psi.shape)
    h_psi = -bonds * psi - sum(jnp.flip(psi, site) for site in range(SITES))
    return 1 - jnp.vdot(psi, h_psi) / jnp.vdot(psi, psi) / GROUND_ENERGY


def energy_gradient(weights, samples, energies):
    centered = energies - energies.mean()
    return jax.grad(lambda w: 2 * jnp.mean(centered * batch_log_psi(w, samples)))(weights)


def train(name, tx, steps, seed):
    @jax.jit
    def step(weights, state, chains, key):
        key, sampling_key = jax.random.split(key)
        chains = metropolis(weights, chains, sampling_key)
        energies = local_energies(weights, chains)
        # Adam needs the gradient; minSR needs the samples and their energies.
        grads = energy_gradient(weights, chains, energies)
        updates, state = tx.update(grads, state, weights, samples=chains, local_energies=energies)
        weights = optax.apply_updates(weights, updates)
        return (weights, state, chains, key), relative_error(weights)

    rng = np.random.default_rng(seed)
    weights = rng.normal(0, 0.05, (SITES, HIDDEN))
    carry = (
        weights,
        tx.init(weights),
        rng.choice([-1.0, 1.0], (CHAINS, SITES)),
        jax.random.key(seed),
    )
    errors = []
    for _ in (bar := trange(steps, desc=name)):
        carry, error = step(*carry)
        errors.append(float(error))
        bar.set_postfix_str(f"error {errors[-1]:.1e}", refresh=False)
    return errors


def plot(curves, path):
    figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
    for name, errors in curves.items():
        axes.semilogy(range(1, len(errors) + 1), errors, label=name)
    axes.set(xlabel="Step", ylabel="Relative error of the energy")
    axes.set_title(f"Transverse-field Ising ring: {SITES} spins, {CHAINS} samples a step")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="take 20 steps instead of 300")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=pathlib.Path, default="outputs/ising.png")
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    optimizers = {
        "Adam": optax.adam(1e-2),
        "minSR": optax.chain(optax_sam.minsr(log_psi, damping=1e-3), optax.sgd(0.04)),
    }
    steps = 20 if arguments.quick else 300
    curves = {name: train(name, tx, steps, arguments.seed) for name, tx in optimizers.items()}
    for name, errors in curves.items():
        print(f"{name}: relative energy error {errors[-1]:.1e} after {steps} steps")
    plot(curves, arguments.output)
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    main()
