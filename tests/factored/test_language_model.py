"""A decoder with scanned layers and tied embeddings: results when small, and costs at full size."""

import jax
import jax.numpy as jnp
import llama
import numpy as np
import pytest
import real_models
from helpers.compare import assert_close
from speed import language

import optax_sam
from optax_sam._base import hardware

SMALL = llama.Config(vocab=96, width=32, hidden=48, layers=2, heads=2, kv_heads=1)


def uses(grads):
    def given(*shape):
        return np.float32(np.random.default_rng(shape).normal(size=shape))

    results = {}
    for name in ("embed", "q", "down"):
        g = grads.get(name, grads["layers"].get(name))
        *layers, rows, columns = g.shape
        results[name] = given(3, rows) @ g @ given(*layers, columns, 4)
    return results


def covariances(grads):
    matrices = grads["embed"], grads["layers"]["up"]
    return [g @ g.mT for g in matrices] + [g.mT @ g for g in matrices]


@pytest.mark.slow
@pytest.mark.parametrize(("fn", "tokens"), [(uses, 20), (uses, 80), (covariances, 6)])
def test_products_of_stacked_and_tied_gradients_equal_a_loop(fn, tokens):
    loss_fn, params, batch = llama.build(SMALL, 3, tokens)
    report = optax_sam.explain(loss_fn, params, batch, fn=fn, reduce="sum")
    name = "['layers']['q']" if fn is uses else "['layers']['up']"
    assert name in {leaf.path for leaf in report.leaves if leaf.reason == f"rank {tokens}"}
    actual = jax.jit(optax_sam.per_example_map(loss_fn, fn, reduce="sum"))(params, batch)
    grad = jax.jit(jax.grad(loss_fn))
    rows = [grad(params, {k: x[i : i + 1] for k, x in batch.items()}) for i in range(3)]
    results = [fn(jax.tree.map(np.float64, jax.device_get(row))) for row in rows]
    expected = jax.tree.map(lambda *xs: sum(xs), *results)
    jax.tree.map(lambda x, y: assert_close(x, y, 1e-4), actual, expected)


def test_explain_plans_experts_that_are_not_loaded():
    config = llama.Config(layers=2, experts=8)
    report = optax_sam.explain(*real_models.as_shapes(llama.build, config, 4, 16), reduction="mean")
    reasons = {leaf.path: leaf.reason for leaf in report.leaves}
    assert reasons["['layers']['q']"] == "rank 16"
    assert all("`ragged_dot`" in reasons[f"['layers']['{x}']"] for x in ("gate", "up", "down"))


@pytest.mark.slow
def test_a_projection_inside_the_layers_loop_can_be_differentiated():
    loss_fn, params, batch = llama.build(SMALL, 2, 20)

    def slope(factored):
        mapped = optax_sam.per_example_map(loss_fn, lambda g: uses(g)["q"], factored=factored)
        return jax.jit(jax.grad(lambda p: jnp.sum(mapped(p, batch) ** 2)))(params)

    assert_close(slope(True), slope(False), 1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(
    ("task", "tokens", "most_gradients", "most_mib"),
    [
        ("projections", 512, 0.81, 330),
        ("covariances", 64, 2, 1600),
        ("covariances", 512, 2, 1600),
        ("clipped", 64, 1.1, 700),
        ("gram", 64, 5, 8192),
        ("cross-gram", 64, 5, 8192),
    ],
)
def test_costs_at_full_size(task, tokens, most_gradients, most_mib, monkeypatch):
    monkeypatch.setattr(hardware, "_host_memory", lambda: 24 * hardware.GIB)
    gradients, mib = language.cost(task, tokens)
    assert 0.5 < gradients < most_gradients and mib() < most_mib
