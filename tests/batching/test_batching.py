"""Groups, microbatches, weights, aux and keys on one device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import loop_oracle as oracle
from helpers.compare import assert_leaves_close
from helpers.loop_oracle import RHO, loss_fn, weights_of

import optax_sam

PARAMS, BATCH = oracle.make_problem(10)
TOKENS = oracle.reweigh(BATCH, [16, 14, 2, 1, 0, 0, 0, 0, 5, 3], nan_rows=range(4, 8))


def run(fn=loss_fn, *args, **options):
    return jax.jit(optax_sam.sam_value_and_grad(fn, RHO, **options))(PARAMS, *(args or [BATCH]))


def trace(fn, *args, **options):
    return jax.eval_shape(optax_sam.sam_value_and_grad(fn, RHO, **options), PARAMS, *args)


def test_the_oracle_tells_the_methods_apart():
    plain = oracle.sam(PARAMS, BATCH, rho=0)[1]
    assert_leaves_close(jax.jit(jax.grad(loss_fn))(PARAMS, BATCH), plain)
    for other in (plain, oracle.sam(PARAMS, BATCH, m=4)[1]):
        with pytest.raises(AssertionError):
            assert_leaves_close(other, oracle.sam(PARAMS, BATCH)[1], 1e-2)


@pytest.mark.parametrize(
    ("m", "microbatch_size"), [(None, 1), (None, 3), (None, 16), (1, 3), (4, None)]
)
def test_microbatches_change_nothing_and_a_short_group_weighs_less(m, microbatch_size, strict):
    assert_leaves_close(run(m=m, microbatch_size=microbatch_size), oracle.sam(PARAMS, BATCH, m))


@pytest.mark.parametrize("options", [{"microbatch_size": 2}, {"m": 4}])
def test_token_counts_weigh_pieces_and_padding_drops_out(options, strict):
    expected = oracle.sam(PARAMS, TOKENS, options.get("m"))
    tx = optax_sam.sam(RHO, example_weights=weights_of, **options)
    update = jax.jit(lambda state: tx.update(None, state, PARAMS, value_fn=loss_fn, batch=TOKENS))
    grads, state = update(tx.init(PARAMS))
    assert_leaves_close((optax_sam.get_info(state).loss, grads), expected)


@pytest.mark.parametrize("options", [{}, {"microbatch_size": 5}, {"m": 5}])
def test_a_batch_of_nothing_but_padding_gives_zeros(options):
    def with_aux(params, batch):
        return loss_fn(params, batch), (batch["x"].mean(0), jnp.sum(batch["weight"] == 0))

    padding = oracle.reweigh(BATCH, np.zeros(10), nan_rows=range(10))
    options = {**options, "has_aux": True, "aux_reduce": (None, "sum")}
    assert not oracle.flat(run(with_aux, padding, example_weights=weights_of, **options)).any()


def test_nan_in_an_example_with_weight_is_not_hidden():
    batch = oracle.reweigh(BATCH, np.ones(10), nan_rows=[9])
    loss, grads = run(loss_fn, batch, m=1, microbatch_size=3, example_weights=weights_of)
    assert np.isnan(loss) and np.isnan(grads["w"]).all()


@pytest.mark.slow
@pytest.mark.parametrize("m", [None, 2])
def test_second_order_over_pieces_is_the_derivative_of_the_perturbed_loss(m):
    options = {"m": m} if m else {"microbatch_size": 2}
    options |= {"example_weights": weights_of, "second_order": True}
    assert_leaves_close(
        run(loss_fn, TOKENS, **options), oracle.sam(PARAMS, TOKENS, m, second_order=True)
    )


@pytest.mark.slow
def test_padding_stays_out_of_a_second_order_ascent_of_several_steps():
    def gradient(batch, **options):
        method = optax_sam.multi_step_sam(RHO, steps=2, second_order=True, **options)
        return jax.jit(optax_sam.sam_grad(loss_fn, method=method))(PARAMS, batch)

    unpadded = jax.tree.map(lambda x: x[TOKENS["weight"] > 0], TOKENS)
    actual = gradient(TOKENS, microbatch_size=2, example_weights=weights_of)
    assert_leaves_close(actual, gradient(unpadded))


def test_float64_keeps_its_precision(x64):
    batch = oracle.reweigh(BATCH, np.arange(1, 11))
    params, batch = jax.tree.map(lambda x: x.astype(np.float64), (PARAMS, batch))
    fn = optax_sam.sam_value_and_grad(loss_fn, RHO, m=5, example_weights=weights_of)
    assert_leaves_close(jax.jit(fn)(params, batch), oracle.sam(params, batch, 5), 1e-12)


def test_the_batch_may_be_several_arguments_beside_others():
    def spread(params, y, factor, x, *, weight):
        return factor * loss_fn(params, {"x": x, "y": y, "weight": jnp.full(len(x), weight)})

    fn = optax_sam.sam_grad(spread, RHO, m=5, batch_argnums=(3, 1))
    grads = jax.jit(fn)(PARAMS, BATCH["y"], 1.0, BATCH["x"], weight=2.0)
    assert_leaves_close(grads, oracle.sam(PARAMS, BATCH, 5)[1])


def with_metrics(params, batch):
    logits = oracle.predict(params, batch["x"])
    # Like BatchNorm's statistics, and with as many entries as a piece has examples.
    aux = {"stats": batch["x"].mean(0), "logits": logits, "hits": jnp.sum(logits[:, 0] > 0)}
    return loss_fn(params, batch), aux


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"microbatch_size": 3}, {"m": 1, "microbatch_size": 3}, {"m": 5, "microbatch_size": 3}],
)
def test_aux_is_that_of_the_whole_batch_at_the_unperturbed_parameters(options):
    modes = {"stats": None, "logits": "concat", "hits": "sum"}
    value, _ = run(with_metrics, has_aux=True, aux_reduce=modes, **options)
    assert_leaves_close(value, jax.jit(with_metrics)(PARAMS, BATCH))
    assert value[1]["hits"].dtype == np.int32


@pytest.mark.parametrize(
    ("modes", "message"),
    [
        ("concat", r"aux\['hits'\].*a row for each example"),
        ({"stats": "mean"}, "not a tree prefix"),
        ("median", "must hold only"),
        ("mean", r"shape \(3, 2\) for a full part.*\(1, 2\) for the last"),
    ],
)
def test_aux_that_cannot_be_reduced_is_an_error(modes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trace(with_metrics, BATCH, has_aux=True, aux_reduce=modes, microbatch_size=3)


def test_a_loss_may_insist_on_its_batch_size():
    def picky(params, batch):
        assert len(batch["x"]) == 5
        return loss_fn(params, batch), batch["x"].mean(0)

    with pytest.raises(ValueError, match=r"no plain mean.*reduction="):
        trace(picky, BATCH, has_aux=True, m=5)
    (_, aux), _ = trace(picky, BATCH, has_aux=True, m=5, reduction="mean")
    assert aux.shape == (3,)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "size"),
    [({"m": 5}, 5), ({"m": 1, "microbatch_size": 3}, 1), ({"microbatch_size": 5}, 5)],
)
def test_each_piece_folds_its_index_into_the_key_for_both_passes(options, size):
    key = jax.random.key(3)

    def noisy(params, batch, *, rngs):
        noise = jax.random.normal(rngs["dropout"], (3,))
        return loss_fn(params, {**batch, "x": batch["x"] * noise})

    noise = jax.vmap(lambda i: jax.random.normal(jax.random.fold_in(key, i // size), (3,)))
    batch = {**BATCH, "x": BATCH["x"] * np.asarray(jax.jit(noise)(np.arange(10)))}
    fn = jax.jit(optax_sam.sam_value_and_grad(noisy, RHO, **options))
    assert_leaves_close(
        fn(PARAMS, BATCH, rngs={"dropout": key}), oracle.sam(PARAMS, batch, options.get("m"))
    )


def test_microbatches_inside_groups_share_no_key():
    def draw(params, batch, key):
        return loss_fn(params, batch), jax.random.uniform(key, (len(batch["x"]),))

    options = {"m": 5, "microbatch_size": 1, "has_aux": True, "aux_reduce": "concat"}
    (_, draws), _ = run(draw, BATCH, jax.random.key(0), **options)
    assert len(set(draws.tolist())) == 10


X, Y = BATCH["x"], BATCH["y"]


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((X, Y), {}, r"argument 2 is an array of float32\[10, 2\].*batch_argnums=\(1, 2\)"),
        (({"x": X, "y": Y[:9]},), {}, r"\['x'\].*\[10, 3\].*\['y'\].*\[9, 2\]"),
        (({},), {}, "no leaves"),
        ((), {}, "batch is missing"),
        ((X, np.zeros(2, np.uint32)), {}, "argument 2 is a uint32.*wrap_key_data"),
        ((X,), {"batch_argnums": 0}, "batch_argnums"),
        ((X,), {"batch_argnums": (1, 1)}, "each once"),
        ((X,), {"example_weights": lambda x: x}, "one real weight for each of the 10"),
        ((X,), {"example_weights": lambda x: -np.ones(10)}, "not negative"),
        ((X,), {"example_weights": np.ones(10)}, "must be a function"),
        ((X,), {"axis_name": "data"}, "no enclosing pmap"),
    ],
)
@pytest.mark.parametrize("per_example", [False, True])
def test_bad_batches_are_errors(args, options, message, per_example):
    make = optax_sam.per_example_grad if per_example else optax_sam.sam_grad
    with pytest.raises((TypeError, ValueError), match=message):
        make(loss_fn, microbatch_size=2, **options)(PARAMS, *args)


def test_a_chain_refuses_an_extra_that_looks_per_example():
    tx = optax_sam.sam(m=2)
    with pytest.raises(ValueError, match=r"y is an array.*put it in the batch"):
        tx.update(None, tx.init(PARAMS), PARAMS, value_fn=lambda p, x, y: 0.0, batch=X, y=Y)


def test_batch_argnums_turns_the_check_off():
    def scaled(params, batch, table):
        return loss_fn(params, batch) * table.sum()

    assert trace(scaled, BATCH, np.ones(10), m=2, batch_argnums=1)[0].shape == ()


def test_a_negative_weight_under_jit_gives_nan():
    batch = oracle.reweigh(BATCH, [-1, *[1] * 9])
    assert np.isnan(run(loss_fn, batch, m=5, example_weights=weights_of)[1]["w"]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "fn",
    [
        optax_sam.sam_grad(loss_fn, microbatch_size=8),
        optax_sam.sam_grad(loss_fn, m=1, microbatch_size=8),
        optax_sam.per_example_grad(loss_fn, microbatch_size=8),
        optax_sam.per_example_grad_norms(loss_fn, microbatch_size=8),
        optax_sam.clipped_grad_sum(loss_fn, 1.0, microbatch_size=8, factored=False),
        optax_sam.per_example_gram(loss_fn, microbatch_size=8),
        optax_sam.per_example_grad_moments(loss_fn, microbatch_size=8),
    ],
    ids=["sam", "m=1", "grad", "norms", "clipped", "gram", "moments"],
)
def test_memory_grows_only_by_the_outputs(fn):
    small, large = (
        jax.jit(fn).lower(*oracle.make_problem(size, (32, 32, 8))).compile().memory_analysis()
        for size in (64, 256)
    )
    outputs = large.output_size_in_bytes - small.output_size_in_bytes
    indices = 8 * (256 - 64)  # An example's activations alone take 128 bytes.
    assert large.temp_size_in_bytes - small.temp_size_in_bytes <= outputs + indices


def test_the_default_microbatch_keeps_a_large_model_in_bounds():
    problem = oracle.make_problem(320, (1024, 1024, 1024))
    fn = optax_sam.clipped_grad_sum(loss_fn, 1.0, factored=False)
    # The gradients of all examples would take 2.7 GB.
    assert jax.jit(fn).lower(*problem).compile().memory_analysis().temp_size_in_bytes < 2**27
