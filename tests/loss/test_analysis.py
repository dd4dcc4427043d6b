"""The analysis of the loss at its edges: weights, closures, meshes and the user's word."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import awkward
from helpers import device_layouts as layouts
from helpers.awkward import BATCH, PARAMS, losses, scores
from helpers.compare import assert_leaves_close
from jax.sharding import PartitionSpec as P

import optax_sam


def cut(loss, **options):
    return jax.jit(optax_sam.sam_value_and_grad(loss, 0.0, **options))(PARAMS, BATCH)


def whole(loss):
    return jax.jit(jax.value_and_grad(loss))(PARAMS, BATCH)


@pytest.mark.slow
def test_example_weights_leave_a_statistic_of_the_data_the_whole_batch_s():
    loss, ones = awkward.POOLED["normalised advantages"], lambda b: jnp.ones(len(b["x"]))
    assert_leaves_close(cut(loss, microbatch_size=4, example_weights=ones), whole(loss))


def test_weights_on_the_terms_of_a_loss_do_not_make_a_statistic_a_layer():
    def loss(w, b):
        return jax.nn.standardize(scores(w, b), axis=0).clip(0).mean(0) @ w["b"][0]

    with pytest.raises(ValueError, match=r"statistic of the batch.*reduction="):
        cut(loss, microbatch_size=4)


@pytest.mark.parametrize("name", ["mean and penalty", "sum and penalty", "token mean"])
def test_a_batch_in_a_closure_must_be_a_plain_mean_or_declared(name):
    def on_devices(loss, **options):
        def grad(w, b):
            fn = optax_sam.sam_value_and_grad(
                lambda w: loss(w, b), 0.0, axis_name="data", **options
            )
            return fn(w)

        return layouts.shard_map(grad)(PARAMS, BATCH)

    loss = awkward.SEPARABLE[name]
    if name == "mean and penalty":
        assert_leaves_close(on_devices(loss), whole(loss))
        return
    with pytest.raises(ValueError, match=r"no plain mean.*reduction="):
        on_devices(loss)
    if name == "sum and penalty":
        summed = lambda w, b: losses(w, b).sum()  # noqa: E731
        assert_leaves_close(on_devices(summed, reduction="sum"), whole(summed))


def test_a_second_batch_in_the_closure_is_not_taken_for_shared():
    def grad(w, b):
        loss = lambda w, x: scores(w, {"x": x}).mean() + losses(w, b).sum()  # noqa: E731
        return optax_sam.sam_grad(loss, axis_name="data")(w, b["x"])

    with pytest.raises(ValueError, match=r"differs between devices.*reduction="):
        layouts.shard_map(grad)(PARAMS, BATCH)


def test_a_count_that_the_loss_itself_adds_over_the_devices_is_not_guessed_at():
    def loss(w, b):
        return (losses(w, b) * b["mask"]).sum() / jax.lax.psum(b["mask"].sum(), "data")

    def on_devices(**options):
        fn = optax_sam.sam_value_and_grad(loss, 0.0, axis_name="data", **options)
        return layouts.shard_map(fn)(PARAMS, BATCH)

    with pytest.raises(ValueError, match="reduction="):
        on_devices()
    assert_leaves_close(on_devices(reduction="sum"), whole(awkward.token_mean))


def inside_shard_map(body, out_spec):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("x",))
    mapped = jax.shard_map(body, mesh=mesh, in_specs=(P(), P("x")), out_specs=out_spec)
    return lambda w, b: mapped(w, b).mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "out_spec"),
    [(losses, P("x")), (lambda w, b: jax.lax.psum(losses(w, b).sum(), "x"), P())],
    ids=["rows", "a sum"],
)
def test_examples_are_followed_through_a_shard_map_in_the_loss(body, out_spec):
    loss = inside_shard_map(body, out_spec)
    assert_leaves_close(cut(loss, microbatch_size=4), whole(loss))


@pytest.mark.parametrize(
    "body",
    [
        lambda w, b: losses(w, b).cumsum(0),
        lambda w, b: losses(w, b) * jax.lax.axis_index("x"),
        lambda w, b: losses(w, b) * jax.lax.ppermute(losses(w, b), "x", [(0, 1), (1, 0)]),
    ],
    ids=["a running sum", "the device's index", "an exchange"],
)
def test_mixing_is_seen_inside_a_shard_map(body):
    with pytest.raises(ValueError, match="reduction="):
        cut(inside_shard_map(body, P("x")), microbatch_size=4)


def test_a_print_in_the_loss_runs_once_for_each_part_and_pass():
    seen = []

    @jax.jit
    def loss(w, b):
        jax.debug.callback(seen.append, b["mask"])
        return awkward.token_mean(w, b)

    jax.block_until_ready(cut(loss, microbatch_size=4))
    jax.effects_barrier()
    assert [len(x) for x in seen] == [4] * 4


@pytest.mark.parametrize("reduction", [None, "mean"])
@pytest.mark.parametrize("make", [optax_sam.per_example_grad, optax_sam.sam_grad])
def test_a_key_in_the_closure_gives_each_example_its_own_noise(make, reduction):
    options = {"microbatch_size": 2, "reduction": reduction}

    def step(key):
        def loss(w, ids):
            return (w[ids] * jax.random.normal(key, ids.shape)).mean()

        return make(loss, **options)(jnp.zeros(8), jnp.arange(8))

    noise = np.asarray(jax.jit(step)(jax.random.key(0)))
    assert len(np.unique(noise[noise != 0])) == 8


def test_a_wrong_reduction_is_named():
    with pytest.raises(ValueError, match=r"reduction must be .* got 'average'"):
        optax_sam.sam_grad(losses, reduction="average")


def generated(w, b):
    """Samples from noise that is multiplied by 0, so that every part draws the same."""
    noise = jax.random.normal(jax.random.key(0), (len(b["x"]), 5))
    return jnp.tanh(1 + 0 * noise) @ w["b"]


def shares_its_size_with_batch_norm(w, b):
    size, hidden = jnp.maximum(len(b["x"]), 1), b["x"][:, 0] @ w["a"]
    return (((hidden - hidden.sum(0) / size) @ w["b"]) ** 2).sum() / size


def noise_from_a_table(w, b):
    return (scores(w, b)[:, 0] * jax.random.normal(jax.random.key(0), (64,))[: len(b["x"])]).mean()


@pytest.mark.parametrize(
    "loss",
    [
        lambda w, b: ((generated(w, b) - scores(w, b).mean(0)) ** 2).mean(),
        lambda w, b: ((jnp.ones(len(b["x"])) * scores(w, b).mean()) ** 2).mean(),
        lambda w, b: ((scores(w, b) - scores(w, b).mean(0)) ** 2 * w["b"][0]).mean(),
        lambda w, b: ((scores(w, b) * scores(w, b).mean(0)) @ w["b"][0]).mean(),
        shares_its_size_with_batch_norm,
        noise_from_a_table,
    ],
)
def test_what_only_resembles_a_layer_or_independent_noise_is_refused(loss):
    with pytest.raises(ValueError, match="reduction="):
        cut(loss, microbatch_size=4)


def discriminator(w, b):
    logits = jnp.concatenate([scores(w, b), generated(w, b)])[:, 0]
    signs = jnp.concatenate([jnp.ones(len(b["x"])), -jnp.ones(len(b["x"]))])
    return jax.nn.softplus(signs * logits).mean()


def positions_in_numpy(w, b):
    positions = np.tile(np.arange(8) % 5, (len(b["x"]), 1))
    return (awkward.logits(w, b["x"]) * w["b"][positions]).mean()


@pytest.mark.slow
@pytest.mark.parametrize("loss", [discriminator, positions_in_numpy])
def test_arrays_that_are_made_for_each_example_in_the_loss(loss):
    assert_leaves_close(cut(loss, microbatch_size=4), whole(loss))


def test_a_padding_flag_leaves_a_token_mean_its_own_count():
    found = cut(awkward.token_mean, microbatch_size=4, example_weights=lambda b: b["mask"][:, 0])
    assert_leaves_close(found, whole(awkward.token_mean))


def test_rows_of_aux_are_not_centred_on_a_part_s_mean():
    def loss(w, b):
        return losses(w, b).mean(), b["mask"] - b["mask"].mean()

    with pytest.raises(ValueError, match="depends on the rest of the batch"):
        cut(loss, has_aux=True, microbatch_size=4, example_weights=lambda b: b["mask"][:, 0])


def test_an_example_has_no_share_in_the_range_of_the_batch():
    fn = optax_sam.per_example_grad(lambda w, b: losses(w, b).mean() / jnp.ptp(b["x"]))
    with pytest.raises(ValueError, match="reduction="):
        fn(PARAMS, BATCH)


def test_a_backward_rule_is_read_inside_another_custom_derivative():
    centres = jax.custom_vjp(lambda x: x)
    centres.defvjp(lambda x: (x, None), lambda _, g: (g - g.mean(0),))
    outer = jax.custom_jvp(lambda x: centres(x))
    outer.defjvp(lambda xs, dxs: jax.jvp(centres, xs, dxs))
    with pytest.raises(ValueError, match="reduction="):
        cut(lambda w, b: (outer(scores(w, b)) ** 2).mean(), microbatch_size=4)


@pytest.mark.parametrize("outer", [lambda total: total, jnp.sqrt], ids=["sum", "root"])
def test_a_loop_may_add_the_batch_s_size_straight_to_its_total(outer):
    def loss(w, b):
        def add(total, value):
            return total + value + 1 / len(b["x"]) + len(b["x"]), None

        return outer(jax.lax.scan(add, 0.0, losses(w, b).mean(1))[0])

    assert_leaves_close(cut(loss, microbatch_size=4), whole(loss))


UNEVEN = {
    "all but the first": lambda x: x[1:],
    "the first half": lambda x: x[: len(x) // 2],
    "the first twice": lambda x: jnp.concatenate([x[:1], x]),
    "padded": lambda x: jnp.pad(x, ((0, 1), (0, 0)), constant_values=1),
}


@pytest.mark.parametrize("name", UNEVEN)
def test_a_sum_must_take_every_example_alike(name):
    with pytest.raises(ValueError, match="reduction="):
        cut(lambda w, b: UNEVEN[name](losses(w, b)).mean(), microbatch_size=4)


def _in_a_loop(key_of):
    """A loss whose aux is each example's draw, made inside a loop over the examples."""

    def loss(w, b):
        def step(carry, example):
            key, carry = key_of(carry, *example[1:])
            noise = jax.random.normal(key)
            return carry, (example[0].mean() * noise, noise)

        keys = jax.random.split(jax.random.key(1), len(b["x"]))
        scanned = losses(w, b), keys
        values, noise = jax.lax.scan(step, (jax.random.key(2), 0), scanned)[1]
        return values.mean(), noise

    return loss


def _carried(carry, _):
    key, rest = jax.random.split(carry[0])
    return key, (rest, carry[1])


def _counted(carry, _):
    return jax.random.fold_in(jax.random.key(3), carry[1]), (carry[0], carry[1] + 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key_of", "is_shared"),
    [
        (lambda carry, _: (jax.random.key(3), carry), True),
        (lambda carry, _: (jax.random.split(carry[0])[0], carry), True),
        (lambda carry, own: (own, carry), False),
        (_carried, False),
        (_counted, False),
    ],
    ids=["constant", "passed on", "scanned", "carried", "counted"],
)
def test_a_loop_over_the_examples_shares_a_draw_only_if_its_key_stays(key_of, is_shared):
    loss = _in_a_loop(key_of)
    (_, noise), _ = cut(loss, microbatch_size=4, has_aux=True)
    if is_shared:
        np.testing.assert_allclose(noise, loss(PARAMS, BATCH)[1], rtol=1e-6)
    else:
        assert len(np.unique(noise)) == len(BATCH["x"])
