"""Examples whose factors cannot be trusted are done again densely, and the others are left alone.

Every example has more tokens than the engine rescales, as in a real model.
"""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.compare import assert_close, flat
from helpers.device_layouts import make_mesh, place, shard_map
from jax.sharding import PartitionSpec as P

import optax_sam
from optax_sam._base import hardware

TOKENS, WIDTH, RHO = 12, 64, 0.3
KINDS = ["usual", "cancels", "tiny", "lopsided", "huge", "zero", "masked fill", "not finite"]
PARAMS = {
    "layers": np.zeros((2, WIDTH, WIDTH), np.float32),
    "head": np.zeros((WIDTH, 96), np.float32),
}


def loss_fn(params, batch, dtype=jnp.float32):
    """Its gradient for each matrix is `x.T @ y`, times 1 plus the head's first entry."""
    x, y = (a.astype(dtype) for a in batch)

    def layer(total, w):
        return total + jnp.sum(x @ w.astype(dtype) * y[..., :WIDTH], dtype=jnp.float32), None

    total, _ = jax.lax.scan(layer, jnp.zeros_like(x[0, 0, 0], jnp.float32), params["layers"])
    total += jnp.sum(x @ params["head"].astype(dtype) * y, dtype=jnp.float32)
    return total * (1 + jax.lax.stop_gradient(params["head"][0, 0])) / len(x)


@functools.cache
def problem(dtype=np.float32):
    """A batch with an example of each kind, and their gradients in float64."""
    rng = np.random.default_rng(0)
    x, y = (rng.normal(size=(len(KINDS), TOKENS, n)) for n in (WIDTH, 96))
    x[1, 6:], y[1, 6:] = -x[1, :6] + 1e-2 * x[1, 6:], y[1, :6]
    y[2] *= 1e-24
    x[3], y[3] = 1e-22 * x[3], 1e17 * y[3]
    y[4] *= 1e24
    y[5] = 0
    x[6, -1], y[6, -1] = 1e30, 0
    x[7, 0, 0], y[7, 1, 1] = np.nan, np.inf
    x, y = (np.float32(a.astype(dtype)) for a in (x, y))
    with np.errstate(invalid="ignore"):
        head = np.float64(x).mT @ np.float64(y)
    rows = np.hstack([g.reshape(len(x), -1) for g in (head, head[..., :WIDTH], head[..., :WIDTH])])
    return (x, y), rows, np.linalg.norm(rows, axis=1)


def planned_for(device):
    return hardware.accelerator(hardware.GIB) if device == "gpu" else contextlib.nullcontext()


def clipped(rows, norms, limit):
    adds = np.isfinite(norms) & (norms > 0)
    return np.minimum(1, limit / norms[adds]) @ rows[adds]


def test_these_gradients_are_factored():
    report = optax_sam.explain(loss_fn, PARAMS, problem()[0])
    assert [leaf.reason for leaf in report.leaves] == [f"rank {TOKENS}"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_norms_and_the_clipped_sum_on_a_sharded_batch(device):
    batch, rows, norms = problem()
    options = {"microbatch_size": 6 if device == "cpu" else None}

    @jax.jit
    def results(batch, limit):
        fns = (
            optax_sam.per_example_grad_norms,
            functools.partial(optax_sam.clipped_grad_sum, clip_norm=limit),
        )
        return [fn(loss_fn, **options)(PARAMS, batch) for fn in fns]

    with planned_for(device):
        for limit in (1e-26, 1e-4, 1.0, 1e30):
            found, total = results(place(batch, make_mesh(data=2), P("data")), limit)
            assert_close(np.float64(flat(total)) / limit, clipped(rows, norms, limit) / limit, 2e-5)
    np.testing.assert_allclose(found[:-1], norms[:-1], rtol=2e-5)
    assert not np.isfinite(found[-1])


@pytest.mark.slow
def test_m_of_1_with_padding_under_shard_map():
    batch, rows, norms = problem()
    # The weights even the examples out, but for the huge one and the last, which are padding.
    weights = np.float32([1, 30, 1e24, 1e5, 0, 1, 1, 0])
    fn = optax_sam.sam_grad(
        lambda w, b: loss_fn(w, b[:2]), RHO, m=1, example_weights=lambda b: b[2], axis_name="data"
    )
    growth = 1 + RHO * rows[:-1, 0] / np.where(norms == 0, 1, norms)[:-1]
    expected = (weights[:-1] * growth) @ rows[:-1]
    found = (
        np.float64(flat(shard_map(fn)(PARAMS, (*batch, weights / 1e12))))
        * np.float64(weights).sum()
    )
    assert_close(found, expected, 2e-5)


def test_in_bfloat16_no_example_moves_the_sum_by_more_than_the_limit():
    (x, y), rows, norms = problem(jnp.bfloat16)
    # Every entry of this one rounds the same way when it is scaled.
    x, y = np.concatenate([x, np.ones_like(x[:1])]), np.concatenate([y, np.ones_like(y[:1])])

    @jax.jit
    def total(counts, limit):
        def in_bfloat16(params, batch):
            return loss_fn(params, batch[:2], jnp.bfloat16)

        fn = optax_sam.clipped_grad_sum(in_bfloat16, limit, example_weights=lambda b: b[2])
        return fn(PARAMS, (x, y, counts))

    with planned_for("gpu"):
        for limit in np.geomspace(0.5, 1, 9):
            whole, *others = (np.float64(flat(total(1 - row, limit))) for row in np.eye(10, 9, -1))
            moves = np.linalg.norm(whole - np.stack(others), axis=1) / limit
            assert moves.max() <= 1 + 1e-5
            assert moves[[0, 1, 4, 6, 8]].min() > 0.98
    assert_close(others[-1], clipped(rows, norms, limit), 2e-2)


@pytest.mark.slow
def test_an_outer_vmap_and_grad_pass_through_an_example_that_is_done_again():
    (x, y), _, norms = problem()

    def total(size, x):
        return optax_sam.per_example_grad_norms(loss_fn)(PARAMS, (x, size * y[:2])).prod()

    # Only the first of the two batches has an example that cancels.
    both = np.stack([x[:2], x[[0, 0]]])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(total), (None, 0)))(1.0, both)
    np.testing.assert_allclose(values[0], norms[0] * norms[1], rtol=2e-5)
    np.testing.assert_allclose(slopes, 2 * values, rtol=1e-4)


def test_only_a_gradient_that_can_cancel_has_a_branch():
    def branches(tokens):
        batch = jax.tree.map(lambda a: a[:, :tokens], problem()[0])
        with planned_for("gpu"):
            traced = jax.make_jaxpr(optax_sam.sam_grad(loss_fn, m=1))(PARAMS, batch)
        return sum(equation.primitive.name in ("cond", "while") for equation in traced.eqns)

    assert (branches(1), branches(TOKENS)) == (0, 1)
