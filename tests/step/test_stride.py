"""The ascent on every n-th example, and the work that it and a mask save."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import device_layouts as layouts
from helpers import long_tail
from helpers import loop_oracle as oracle
from helpers.compare import assert_leaves_close
from helpers.device_layouts import make_mesh
from helpers.loop_oracle import RHO, loss_fn, weights_of
from jax.sharding import PartitionSpec as P

import optax_sam

PARAMS, BATCH = oracle.make_problem(12)
WEIGHTED = oracle.reweigh(BATCH, [1, 2, 0, 3, 0, 0, 1, 5, 1, 2, 1, 4])


def expected(batch, n, m=None, rho=RHO):
    """The loss and the gradient."""
    grads, weights = [], []
    for start in range(0, 12, m or 12):
        rows = list(range(12)[start : start + (m or 12)])
        moved, part = PARAMS, rows[::n]
        if batch["weight"][part].any():
            moved = oracle.move(PARAMS, oracle.mean(PARAMS, batch, part)[1], rho)
        grads.append(oracle.mean(moved, batch, rows)[1])
        weights.append(batch["weight"][rows].sum())
    return oracle.mean(PARAMS, batch, list(range(12)))[0], oracle.average(grads, weights)


def with_aux(params, batch):
    return loss_fn(params, batch), {"loss": loss_fn(params, batch), "x": batch["x"]}


AUX = {"has_aux": True, "aux_reduce": {"loss": "mean", "x": "concat"}}


@long_tail.parametrize(
    ("n", "options"),
    [(1, {}), (4, {}), (5, {"microbatch_size": 2}), (20, {}), (2, {"m": 5}), (3, {"m": 1})],
    quick=[1, 2],
    ids=str,
)
def test_value_aux_and_gradient(n, options):
    fn = optax_sam.sam_value_and_grad(with_aux, RHO, ascent_stride=n, **AUX, **options)
    loss, grads = expected(BATCH, n, options.get("m"))
    aux = {"loss": loss, "x": BATCH["x"]}
    assert_leaves_close(jax.jit(fn)(PARAMS, BATCH), ((loss, aux), grads))


@long_tail.parametrize(
    ("layout", "n", "options"),
    [
        ("shard_map", 3, {}),
        ("shard_map", 2, {"microbatch_size": 2}),
        ("pmap", 5, {}),
        ("vmap", 4, {"m": 5}),
        ("two_axes", 2, {"m": 3}),
    ],
    quick=[0],
    ids=str,
)
def test_layout_and_padding_do_not_matter(layout, n, options):
    options = {**options, "axis_name": layouts.MAPPED[layout], "example_weights": weights_of}
    method = optax_sam.sam("auto", ascent_stride=n, **options)

    def run(params, batch):
        state = method.init(params)
        state = state._replace(
            sam_radius=state.sam_radius._replace(sam_rho_per_strength=jnp.ones(()))
        )
        rho = 0.75 / (1 + (0.3 * 0.7 / 0.08) ** 2) * jnp.ones(())
        *results, state = optax_sam.stateful_value_and_grad(loss_fn, method)(state, params, batch)
        return tuple(results), rho

    results, rho = layouts.common(layouts.on_each_device(layout, run, PARAMS, WEIGHTED))
    assert_leaves_close(results, expected(WEIGHTED, n, options.get("m"), float(rho)))


@pytest.mark.slow
@pytest.mark.parametrize("n", [3, 5])
def test_explicit_axes(n):
    with jax.set_mesh(make_mesh(jax.sharding.AxisType.Explicit, data=2)):
        fn = jax.jit(optax_sam.sam_value_and_grad(loss_fn, RHO, ascent_stride=n))
        assert_leaves_close(fn(PARAMS, jax.device_put(BATCH, P("data"))), expected(BATCH, n))


def test_second_order():
    def ascended(params):
        moved = oracle.move(params, oracle.mean(params, BATCH, [0, 4, 8])[1], RHO)
        return oracle.mean(moved, BATCH, list(range(12)))[0]

    fn = optax_sam.sam_grad(loss_fn, RHO, ascent_stride=4, second_order=True)
    assert_leaves_close(jax.jit(fn)(PARAMS, BATCH), oracle.differences(ascended, PARAMS))


def test_a_step_without_an_ascent_has_the_whole_gradient_and_the_same_rows():
    method = optax_sam.late_sam(RHO, start=1, ascent_stride=4)
    fn = jax.jit(optax_sam.stateful_value_and_grad(with_aux, method, **AUX))
    (_, aux), grads, state = fn(method.init(PARAMS), PARAMS, BATCH)
    assert_leaves_close((aux["x"], grads), (BATCH["x"], expected(BATCH, 1, rho=0)[1]))
    assert_leaves_close(fn(state, PARAMS, BATCH)[1], expected(BATCH, 4)[1])


@pytest.mark.slow
def test_operations_saved():
    params, batch = oracle.make_problem(256, (128, 128, 128))

    def operations(fn, has_state=False):
        arguments = (params, method.init(params), batch) if has_state else (params, batch)
        return jax.jit(fn).lower(*arguments).compile().cost_analysis()["flops"]

    method = optax_sam.sam("auto", ascent_stride=4)
    plain = operations(jax.grad(loss_fn))
    automatic = optax_sam.stateful_value_and_grad(loss_fn, method)
    assert operations(optax_sam.sam_grad(loss_fn, ascent_stride=4)) < 1.27 * plain
    # The count includes the pass that only every fourth step takes.
    assert operations(lambda w, state, batch: automatic(state, w, batch)[1:], True) < 1.55 * plain
    only_bias = {"w": False, "b": True, "v": False}
    assert operations(optax_sam.sam_grad(loss_fn, mask=only_bias)) < 1.65 * plain


def test_a_nan_that_only_the_first_pass_meets_reaches_the_output_under_a_mask():
    def loss(w):
        return w["a"] + jnp.where(w["a"] > 1, 0, jnp.nan) * w["b"]

    grads = optax_sam.sam_grad(loss, mask={"a": True, "b": False})({"a": 1.0, "b": 1.0})
    assert np.isnan(grads["a"])


@pytest.mark.slow
def test_the_record_compares_no_losses_of_different_examples():
    tx = optax_sam.sam(RHO, ascent_stride=4)
    info = optax_sam.get_info(
        tx.update(None, tx.init(PARAMS), PARAMS, value_fn=loss_fn, batch=BATCH)[1]
    )
    assert_leaves_close(info.loss, oracle.mean(PARAMS, BATCH, [0, 4, 8])[0])
    assert np.isnan(info.perturbed_loss)


def test_bad_input():
    with pytest.raises(ValueError, match=r"ascent_stride must lie in .* Try ascent_stride=4"):
        optax_sam.sam(ascent_stride=0)
    with pytest.raises(ValueError, match="ascent_stride=4 makes no sense"):
        optax_sam.momentum_sam(0.1, decay=0.9, ascent_stride=4)
