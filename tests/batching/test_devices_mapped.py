"""A batch split by `shard_map`, `pmap` or `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import device_layouts as layouts
from helpers import loop_oracle as oracle
from helpers.compare import assert_leaves_close
from helpers.device_layouts import MAPPED, common, joined, on_each_device
from helpers.loop_oracle import CLIP, PER_EXAMPLE, RHO, loss_fn, weights_of
from jax.sharding import PartitionSpec as P

import optax_sam

PARAMS, BATCH = oracle.make_problem(12)
# The third device holds nothing but padding.
TOKENS = oracle.reweigh(BATCH, [16, 14, 2, 1, 3, 1, 0, 0, 0, 7, 2, 1])
WIDE = oracle.make_problem(12, (48, 56, 40))


def with_metrics(params, batch):
    return loss_fn(params, batch), (batch["x"].mean(0), jnp.sum(batch["y"] > 0), batch["y"])


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        *[(layout, {}) for layout in MAPPED],
        ("shard_map", {"microbatch_size": 2}),
        ("pmap", {"m": 3}),
        ("two_axes", {"m": 2}),  # Groups that straddle devices,
        ("unchecked", {"m": 5}),  # span them, with a short one left,
        ("shard_map", {"m": 16}),  # or exceed the batch.
    ],
    ids=str,
)
def test_value_gradient_and_aux_equal_one_device(layout, options):
    modes = {"has_aux": True, "aux_reduce": (None, "sum", "concat")}
    fn = optax_sam.sam_value_and_grad(
        with_metrics, RHO, axis_name=MAPPED[layout], **modes, **options
    )
    (loss, (stats, count, rows)), grads = on_each_device(layout, fn, PARAMS, BATCH)
    assert_leaves_close(common((loss, grads)), oracle.sam(PARAMS, BATCH, options.get("m")))
    assert_leaves_close(common((stats, count)), (BATCH["x"].mean(0), np.sum(BATCH["y"] > 0)))
    np.testing.assert_array_equal(joined(rows), BATCH["y"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("shard_map", {}),
        ("shard_map", {"m": 5, "microbatch_size": 2}),
        ("shard_map", {"second_order": True, "microbatch_size": 2}),
        ("pmap", {"second_order": True}),
    ],
    ids=str,
)
def test_a_chain_weighs_devices_by_their_tokens(layout, options):
    tx = optax_sam.sam(RHO, axis_name="data", example_weights=weights_of, **options)

    def update(params, batch):
        grads = jax.grad(loss_fn)(params, batch) if layout == "pmap" else None  # One has NaN.
        return tx.update(grads, tx.init(params), params, value_fn=loss_fn, batch=batch)[0]

    second_order = options.get("second_order", False)
    _, expected = oracle.sam(PARAMS, TOKENS, options.get("m"), second_order=second_order)
    assert_leaves_close(common(on_each_device(layout, update, PARAMS, TOKENS)), expected)


@pytest.mark.parametrize("layout", ["shard_map", "unchecked"])
def test_a_loss_that_averages_itself_over_the_devices(layout):
    def averaged(params, batch):
        return jax.lax.pmean(loss_fn(params, batch), "data")

    fn = optax_sam.sam_value_and_grad(averaged, RHO, axis_name="data")
    assert_leaves_close(
        common(on_each_device(layout, fn, PARAMS, BATCH)), oracle.sam(PARAMS, BATCH)
    )


@pytest.mark.slow
def test_a_second_order_ascent_of_several_steps_uses_every_devices_hessian():
    def make(**options):
        method = optax_sam.multi_step_sam(RHO, steps=2, second_order=True, **options)
        return optax_sam.sam_grad(loss_fn, method=method)

    actual = on_each_device("unchecked", make(axis_name="data"), PARAMS, BATCH)
    assert_leaves_close(common(actual), jax.jit(make())(PARAMS, BATCH))


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        lambda **options: optax_sam.vasso(RHO, theta=0.4, m=2, **options),
        lambda **options: optax_sam.look_sam(RHO, alpha=0.7, every=2, m=3, **options),
    ],
    ids=["vasso", "look_sam"],
)
def test_methods_with_state_train_as_on_one_device(method):
    def train(params, batch, **options):
        tx = optax.chain(method(**options), optax.sgd(0.1))

        def step(carry, _):
            updates, state = tx.update(None, carry[1], carry[0], value_fn=loss_fn, batch=batch)
            return (optax.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(step, (params, tx.init(params)), length=3)[0]

    actual = layouts.shard_map(lambda *args: train(*args, axis_name="data"))(PARAMS, BATCH)
    as_floats = optax.tree.cast(jax.device_get((actual, jax.jit(train)(PARAMS, BATCH))), float)
    assert_leaves_close(*as_floats)


@pytest.mark.parametrize("layout", ["shard_map", "pmap"])
def test_leaving_out_axis_name_is_an_error(layout):
    tx = optax.chain(optax_sam.sam(), optax.sgd(0.1))

    def update(params, batch):
        return tx.update(params, tx.init(params), params, value_fn=loss_fn, batch=batch)

    for fn in (update, optax_sam.sam_grad(loss_fn), optax_sam.clipped_grad_sum(loss_fn, 1.0)):
        with pytest.raises(ValueError, match=r"\('data',\) in scope.*axis_name='data'"):
            on_each_device(layout, fn, PARAMS, BATCH)


def test_a_vmap_axis_under_check_vma_is_an_error():
    fn = optax_sam.sam_grad(loss_fn, axis_name=("data", "inner"))
    inner = jax.vmap(fn, (None, None), axis_name="inner", axis_size=2)
    with pytest.raises(ValueError, match="check_vma=False"):
        layouts.shard_map(inner)(PARAMS, BATCH)


def test_an_empty_axis_name_keeps_the_devices_independent():
    def closed_over(params, batch):
        return optax_sam.sam_grad(lambda p: loss_fn(p, batch), RHO, axis_name=())(params)

    shards = [jax.tree.map(lambda x, i=i: x[i : i + 3], BATCH) for i in range(0, 12, 3)]
    expected = jax.tree.map(lambda *xs: np.stack(xs), *(oracle.sam(PARAMS, s)[1] for s in shards))
    assert_leaves_close(on_each_device("shard_map", closed_over, PARAMS, BATCH), expected)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(
    ("loss", "axis_name"),
    [
        (lambda w: jax.lax.psum(w @ w, "data"), ()),
        (lambda w: jnp.sum(jax.lax.all_gather(w, "data") ** 2), "data"),
    ],
)
def test_parameters_split_by_hand_are_refused(loss, axis_name, check_vma):
    fn = optax_sam.sam_grad(loss, RHO, axis_name=axis_name)
    with pytest.raises(
        ValueError, match=r"test_devices_mapped\.py.*Shard the parameters under jit"
    ):
        layouts.shard_map(lambda _, w: fn(w), P("data"), check_vma=check_vma)(None, np.ones(8))


@pytest.mark.parametrize("layout", ["shard_map", "pmap"])
def test_a_gradient_that_was_averaged_and_scaled_is_kept(layout):
    tx, plain = optax_sam.sam(RHO, axis_name="data"), oracle.sam(PARAMS, BATCH, rho=0)[1]
    halved = optax.tree.cast(optax.tree.scale(0.5, plain), "float32")

    def update(params, batch):
        return tx.update(halved, tx.init(params), params, value_fn=loss_fn, batch=batch)[0]

    expected = optax.tree.sub(oracle.sam(PARAMS, BATCH)[1], halved)
    assert_leaves_close(common(on_each_device(layout, update, PARAMS, BATCH)), expected)


def test_a_closure_that_varies_over_an_unnamed_axis_is_an_error():
    def closed_over(params, batch):
        return optax_sam.sam_grad(lambda p: loss_fn(p, batch), axis_name="data")(params)

    with pytest.raises(ValueError, match=r"varies over the mesh axes \('host',\)"):
        on_each_device("two_axes", closed_over, PARAMS, BATCH)


def test_an_axis_that_the_batch_is_not_split_over_stays_replicated():
    def both(params, batch):
        norms = optax_sam.per_example_grad_norms(loss_fn)(params, batch)
        return norms, optax_sam.sam_grad(loss_fn, RHO, axis_name="data")(params, batch)

    mesh = layouts.make_mesh(data=2, spare=2)
    fn = jax.shard_map(both, mesh=mesh, in_specs=(P(), P("data")), out_specs=(P("data"), P()))
    norms = oracle.per_example(PARAMS, BATCH, CLIP)["per_example_grad_norms"]
    assert_leaves_close(jax.jit(fn)(PARAMS, BATCH), (norms, oracle.sam(PARAMS, BATCH)[1]))


@pytest.mark.parametrize(
    ("options", "size"), [({}, 3), ({"microbatch_size": 1}, 1), ({"m": 5}, 5)], ids=str
)
def test_keys_are_folded_with_the_global_index(options, size):
    def draw(params, batch, key):
        return loss_fn(params, batch), jnp.full(len(batch["x"]), jax.random.uniform(key))

    key = jax.random.key(0)
    fn = optax_sam.sam_grad(draw, axis_name="data", has_aux=True, aux_reduce="concat", **options)
    draws = on_each_device("shard_map", lambda *a: fn(*a, key)[1], PARAMS, BATCH)
    expected = jax.vmap(lambda i: jax.random.uniform(jax.random.fold_in(key, i // size)))
    np.testing.assert_array_equal(joined(draws), jax.jit(expected)(np.arange(12)))


@pytest.mark.parametrize(("m", "rounds"), [(None, 2), (3, 1)])
def test_all_reduces_of_the_gradient(m, rounds):
    fn = layouts.shard_map(optax_sam.sam_grad(loss_fn, RHO, m=m, axis_name="data"))
    compiled = fn.lower(*WIDE).compile()
    assert layouts.result_sizes(compiled, "all-reduce").count(48 * 56) == rounds
    assert not layouts.result_sizes(compiled, "all-gather")
    assert_leaves_close(compiled(*WIDE), oracle.sam(*WIDE, m)[1])


@pytest.mark.slow
def test_per_example_functions_equal_one_device():
    layout, problem = "two_axes", (WIDE[0], oracle.reweigh(WIDE[1], TOKENS["weight"], [7]))
    options = {"microbatch_size": 2, "example_weights": weights_of}

    def all_of_them(*args):
        return {
            name: getattr(optax_sam, name)(loss_fn, *own, axis_name=MAPPED[layout], **options)(
                *args
            )
            for name, own in PER_EXAMPLE.items()
        }

    shared = ("clipped_grad_sum", "per_example_grad_moments")
    results = on_each_device(layout, all_of_them, *problem)
    actual = {name: (common if name in shared else joined)(x) for name, x in results.items()}
    assert_leaves_close(actual, oracle.per_example(*problem, CLIP))


@pytest.mark.slow
def test_the_gram_matrix_uses_the_key_of_the_device_that_holds_the_example():
    def noisy(params, batch, key):
        return loss_fn(params, {**batch, "x": batch["x"] * jax.random.normal(key, (1, 3))})

    def both(params, batch):
        key = jax.random.fold_in(jax.random.key(0), jax.lax.axis_index("data"))
        makers = (optax_sam.per_example_grad, optax_sam.per_example_gram)
        return [make(noisy, axis_name="data")(params, batch, key) for make in makers]

    grads, gram = joined(on_each_device("shard_map", both, PARAMS, BATCH))
    matrix = np.concatenate([x.reshape(12, -1) for x in grads.values()], axis=1)
    assert_leaves_close(gram, matrix @ matrix.T)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("shard_map", {"ascent_stride": 2}),
        ("shard_map", {"m": 3, "ascent_stride": 3}),
        ("pmap", {}),
    ],
    ids=str,
)
def test_a_steered_radius_is_as_on_one_device(layout, options):
    def train(params, batch, **more):
        tx = optax.chain(optax_sam.sam("validation", **options, **more), optax.sgd(0.02))

        def step(carry, count):
            extras = {"value_fn": loss_fn, "batch": batch, "validation_loss": 3 + count // 4 / 100}
            updates, state = tx.update(None, carry[1], carry[0], **extras)
            return (optax.apply_updates(carry[0], updates), state), optax_sam.get_info(state).rho

        (params, _), radii = jax.lax.scan(step, (params, tx.init(params)), jnp.arange(40))
        return params, radii

    expected = jax.jit(train)(PARAMS, BATCH)
    assert expected[1][0] == 0 < expected[1][-1]
    found = on_each_device(layout, lambda *args: train(*args, axis_name="data"), PARAMS, BATCH)
    assert_leaves_close(common(found), expected, 1e-3)
