"""Forms that real models use stay factored, and give what a loop in float64 gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.compare import assert_leaves_close

import optax_sam

RHO = 0.3
SHAPES = {"w": (96, 80), "a": (96, 4), "b": (4, 80)}
PARAMS = {name: np.random.default_rng(1).normal(size=shape) / 9 for name, shape in SHAPES.items()}
X = np.random.default_rng(2).normal(size=(4, 2, 96))
FORMS = {
    "merged LoRA": lambda p, x: x @ (p["w"] + 0.5 * p["a"] @ p["b"]),
    "dot algorithm": lambda p, x: jnp.dot(
        x @ p["a"] @ p["b"][:, :1] + x,
        p["w"],
        precision=f"F{x.itemsize * 8}_" * 2 + f"F{x.itemsize * 8}",
    ),
    "barrier": lambda p, x: x @ jax.lax.optimization_barrier(p["w"]) + x @ p["a"] @ p["b"],
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_it_is_factored_and_exact(form):
    def loss_fn(params, x):
        return jnp.mean(jnp.sum(jnp.sin(FORMS[form](params, x)), -1))

    with jax.enable_x64(True):
        grad, seconds, norms = jax.jit(jax.grad(loss_fn)), [], []
        for x in X[:, None]:
            first = jax.device_get(grad(PARAMS, x))
            norms.append(np.sqrt(sum(np.sum(g**2) for g in first.values())))
            ascended = {name: w + RHO * first[name] / norms[-1] for name, w in PARAMS.items()}
            seconds.append(jax.device_get(grad(ascended, x)))
    args = jax.tree.map(np.float32, (PARAMS, X))
    assert optax_sam.explain(loss_fn, *args, m=1).leaves[-1].factored
    expected = jax.tree.map(lambda *rows: np.mean(rows, 0), *seconds)
    assert_leaves_close(jax.jit(optax_sam.sam_grad(loss_fn, RHO, m=1))(*args), expected)
    assert_leaves_close(jax.jit(optax_sam.per_example_grad_norms(loss_fn))(*args), np.array(norms))
