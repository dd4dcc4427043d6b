"""Follows the top eigenvalue of the Hessian under gradient descent and under SAM.

Gradient descent sharpens the loss until the eigenvalue reaches 2 / lr (Cohen et al., arXiv
2103.00065). SAM stops at a lower edge, which falls with the gradient's norm (Long and Bartlett,
arXiv 2309.12488).
"""

import argparse

import _digits
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from tqdm import trange

import optax_sam
from optax_sam import sharpness

LEARNING_RATE, RHO, EXAMPLES, STEPS_BETWEEN = 0.2, 0.01, 500, 50
MODEL = nn.Sequential([nn.Dense(64), jnp.tanh, nn.Dense(64), jnp.tanh, nn.Dense(_digits.CLASSES)])


def loss_fn(params, batch):
    errors = MODEL.apply(params, batch.images) - jax.nn.one_hot(batch.labels, _digits.CLASSES)
    return jnp.mean(jnp.sum(errors**2, axis=1)) / 2


@jax.jit
def train(params, batch, rho):
    """Some steps on the whole data set. At `rho=0` they are gradient descent."""

    def step(_, params):
        grads = optax_sam.sam_grad(loss_fn, rho)(params, batch)
        return optax.tree.add_scale(params, -LEARNING_RATE, grads)

    params = jax.lax.fori_loop(0, STEPS_BETWEEN, step, params)
    return params, optax.tree.norm(jax.grad(loss_fn)(params, batch))


@jax.jit
def measure(params, batch, start):
    return sharpness.top_eigenvalues(loss_fn, params, batch, key=jax.random.key(0), start=start)


def edge_of_sam(grad_norm):
    return grad_norm / (2 * RHO) * (np.sqrt(1 + 8 * RHO / (LEARNING_RATE * grad_norm)) - 1)


def follow(batch, rho, measurements):
    """The eigenvalue and the gradient's norm at each measurement."""
    params, vectors, rows = MODEL.init(jax.random.key(0), batch.images), None, []
    for _ in trange(measurements, desc=f"rho={rho}", leave=False):
        params, grad_norm = train(params, batch, rho)
        top = measure(params, batch, vectors)
        vectors = top.vectors
        rows.append((top.values[0], grad_norm))
    return np.array(rows).T


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run")
    count = 2 if parser.parse_args().quick else 100
    batch = _digits.select(_digits.shuffled_digits(), np.s_[:EXAMPLES])
    batch = batch._replace(images=(batch.images - batch.images.mean(0)) / batch.images.std())

    figure = Figure(figsize=(7, 3.8), layout="constrained")
    ax, steps = figure.subplots(), STEPS_BETWEEN * np.arange(1, count + 1)
    for name, rho, color in ("Gradient descent", 0.0, "0.3"), ("SAM", RHO, "tab:blue"):
        values, grad_norms = follow(batch, rho, count)
        edge = edge_of_sam(grad_norms) if rho else np.full(count, 2 / LEARNING_RATE)
        ax.plot(steps, values, color=color, label=name)
        ax.plot(steps, edge, "--", color=color, label="SAM's edge" if rho else "2 / lr")
        late = np.s_[count // 2 :]
        print(
            f"{name}: in the second half the eigenvalue averages {values[late].mean():.2f}, and "
            f"its edge {edge[late].mean():.2f}."
        )
    ax.set(xlabel="Step", ylabel="Top eigenvalue of the Hessian", ylim=(0, None))
    ax.legend()
    _digits.save(figure, "edge_of_stability.png")


if __name__ == "__main__":
    main()
