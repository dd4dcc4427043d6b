"""The five laws, over awkward losses and chains.

1. At rho=0, SAM changes nothing, wherever it stands in a chain and whatever wraps the chain.
2. The descent is on the user's own loss and whole batch.
3. The value and aux are those of the plain call.
4. Cutting the batch gives the right number, or an error that names the line and the fix.
5. A number is changed only on proof.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import awkward, long_tail, named_methods
from helpers import device_layouts as layouts
from helpers.awkward import ALL, BATCH, PARAMS, rows, sam_by_hand
from helpers.compare import assert_close, assert_leaves_close

import optax_sam

RHO = 0.3
ADDS_UP = awkward.SEPARABLE | awkward.POOLED | awkward.BALANCED


QUICK = {"BatchNorm", "interleaved pairs", "contrastive"}


@functools.cache
def by_hand(name):
    return jax.jit(lambda w, b: (ALL[name](w, b), sam_by_hand(ALL[name], w, b, RHO)))(PARAMS, BATCH)


def plain(loss):
    return jax.jit(jax.value_and_grad(loss))(PARAMS, BATCH)


def stepped(optimizer, loss):
    """The updates of four steps on successive halves of the batch."""

    def step(state, batch):
        grads = jax.grad(loss)(PARAMS, batch)
        return optimizer.update(grads, state, PARAMS, value_fn=loss, batch=batch)[::-1]

    halves = jax.tree.map(
        lambda x: jnp.concatenate([x, x[::-1]]).reshape(4, 4, *x.shape[1:]), BATCH
    )
    return jax.jit(lambda: jax.lax.scan(step, optimizer.init(PARAMS), halves)[1])()


OPTIONS = [{}, {"ascent_stride": 2}, {"m": 2}, {"microbatch_size": 3}, {"m": 2, "ascent_stride": 2}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@long_tail.parametrize("chain", awkward.CHAINS, quick=[0])
def test_at_rho_zero_a_chain_is_unchanged(chain, options):
    make, loss = awkward.CHAINS[chain], ALL["two kinds of mean"]
    expected = stepped(make(optax.chain(optax.identity())), loss)
    assert_close(stepped(make(optax_sam.sam(0.0, **options)), loss), expected, 1e-4)


@pytest.mark.parametrize("options", [{}, {"ascent_stride": 2}], ids=str)
@long_tail.parametrize("name", named_methods.METHODS, quick=[])
def test_at_rho_zero_every_method_is_the_plain_gradient(name, options):
    options = {} if name == "momentum_sam" else options
    make, loss = awkward.CHAINS["inside MultiSteps"], awkward.token_mean
    expected = stepped(make(optax.chain(optax.identity())), loss)
    assert_close(stepped(make(named_methods.make(name, rho=0.0, **options)), loss), expected, 1e-5)


@pytest.mark.slow
def test_sam_adds_its_term_to_what_it_is_given():
    grads, tx = plain(awkward.token_mean)[1], optax_sam.sam(RHO)
    halved = optax.tree.scale(0.5, grads)
    updates, _ = tx.update(
        halved, tx.init(PARAMS), PARAMS, value_fn=awkward.token_mean, batch=BATCH
    )
    assert_close(updates, optax.tree.sub(by_hand("token mean")[1], halved), 1e-5)


@long_tail.parametrize("name", ALL, quick=[0, 1, *QUICK])
def test_a_stride_cheapens_only_the_ascent(name):
    loss, run = ALL[name], awkward.IN_RUNS.get(name, [1])[0]
    sample = rows(BATCH, np.arange(8) // run % 2 == 0)
    expected = jax.jit(lambda w: (loss(w, BATCH), sam_by_hand(loss, w, BATCH, RHO, sample)))(PARAMS)
    found = jax.jit(optax_sam.sam_value_and_grad(loss, RHO, ascent_stride=2))(PARAMS, BATCH)
    assert_leaves_close(found, expected)


def unnormalised_by_hand(loss, sample):
    """Unlike SAM's, this step shows the size of the sample's gradient as well as its direction."""
    ascent = jax.grad(loss)(PARAMS, sample)
    return jax.grad(loss)(jax.tree.map(lambda w, g: w + g / 64, PARAMS, ascent), BATCH)


@long_tail.parametrize("name", ADDS_UP, quick=["sum and penalty"])
def test_microbatches_do_not_change_a_stride_s_ascent(name):
    method = optax_sam.usam(1 / 64, ascent_stride=2, microbatch_size=3)
    found = jax.jit(optax_sam.sam_grad(ALL[name], method=method))(PARAMS, BATCH)
    sample = rows(BATCH, np.arange(8) % 2 == 0)
    assert_leaves_close(found, jax.jit(lambda: unnormalised_by_hand(ALL[name], sample))())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["two kinds of mean", "sum and penalty", "root of a mean"])
@pytest.mark.parametrize(
    ("layout", "stride", "options"),
    [
        ("shard_map", 2, {}),
        ("shard_map", 3, {}),  # The last device but one has no sampled example.
        ("vmap", 5, {"microbatch_size": 1}),
        ("pmap", 8, {}),
        ("unchecked", 3, {"m": 8, "microbatch_size": 2}),
    ],
    ids=str,
)
def test_devices_do_not_change_a_stride_s_ascent(name, layout, stride, options):
    method = optax_sam.usam(1 / 64, ascent_stride=stride, axis_name="data", **options)
    fn = optax_sam.sam_grad(ALL[name], method=method)
    found = layouts.common(layouts.on_each_device(layout, fn, PARAMS, BATCH))
    sample = rows(BATCH, np.arange(8) % stride == 0)
    assert_leaves_close(found, jax.jit(lambda: unnormalised_by_hand(ALL[name], sample))())


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"microbatch_size": 3}, {"reduction": "sum"}], ids=str)
def test_a_steered_stride_sees_a_summed_loss_on_one_scale(options):
    loss, sample = ALL["sum over a constant"], rows(BATCH, np.arange(8) % 4 == 0)
    for rho in ("validation", 0.1):  # The first takes no ascent yet.
        tx = optax_sam.sam(rho, ascent_stride=4, **options)
        extras = {"value_fn": loss, "batch": BATCH, "validation_loss": None}
        _, state = tx.update(None, tx.init(PARAMS), PARAMS, **extras)
        np.testing.assert_allclose(optax_sam.get_info(state).loss, loss(PARAMS, sample), 1e-5)


def test_microbatches_of_a_group_that_spans_devices_keep_pairs_together():
    def loss(w, batch):
        return jnp.mean((batch["x"][:, 0] @ w["a"][:, 0] - np.arange(len(batch["x"])) % 2) ** 2)

    fn = optax_sam.sam_grad(loss, RHO, m=8, microbatch_size=5, axis_name="data")
    with pytest.raises(ValueError, match="runs of 2"):
        layouts.on_each_device("vmap", fn, PARAMS, BATCH)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"microbatch_size": 3}, {"second_order": True}], ids=str)
def test_a_sample_without_labels_gives_a_step_without_ascent(options):
    batch = {**BATCH, "mask": BATCH["mask"] * np.float32(np.arange(8) % 4 > 0)[:, None]}
    method = optax_sam.vasso(RHO, theta=0.5, ascent_stride=4, **options)
    fn = jax.jit(optax_sam.stateful_value_and_grad(awkward.token_mean, method))
    state = fn(method.init(PARAMS), PARAMS, BATCH)[2]
    *found, after = fn(state, PARAMS, batch)
    assert_leaves_close(tuple(found), jax.value_and_grad(awkward.token_mean)(PARAMS, batch))
    assert optax_sam.get_info(after).rho == 0 and np.isnan(optax_sam.get_info(after).grad_norm)
    assert_leaves_close(after.sam_memory.perturbation_state, state.sam_memory.perturbation_state, 0)


@pytest.mark.parametrize("size", [1, 3])
@long_tail.parametrize("name", ADDS_UP, quick=[0, 1, 2, *QUICK])
def test_microbatches_give_the_whole_batch_s_step(name, size):
    fn = optax_sam.sam_value_and_grad(ALL[name], RHO, microbatch_size=size)
    assert_leaves_close(jax.jit(fn)(PARAMS, BATCH), by_hand(name))


@long_tail.parametrize("name", ADDS_UP, quick=[0, *QUICK])
def test_devices_give_the_whole_batch_s_step(name):
    layout = list(layouts.MAPPED)[list(ADDS_UP).index(name) % len(layouts.MAPPED)]
    if "branch" in name or "scan" in name or "loop" in name:
        layout = "unchecked"  # JAX cannot check their types.
    fn = optax_sam.sam_value_and_grad(ALL[name], RHO, axis_name=layouts.MAPPED[layout])
    found = layouts.common(layouts.on_each_device(layout, fn, PARAMS, BATCH))
    assert_leaves_close(found, by_hand(name))


@pytest.mark.slow
@pytest.mark.parametrize("m", [1, 3])
@long_tail.parametrize("name", ADDS_UP, quick=[0, *QUICK])
def test_groups_add_up_to_the_whole_batch_s_gradient(name, m):
    fn = optax_sam.sam_value_and_grad(ALL[name], 0.0, m=m)
    assert_leaves_close(jax.jit(fn)(PARAMS, BATCH), plain(ALL[name]))


@pytest.mark.slow
def test_each_group_ascends_its_own_token_mean():
    def loss(w, b):
        return awkward.token_mean(w, b) + awkward.penalty(w)

    groups = [rows(BATCH, slice(i, i + 4)) for i in (0, 4)]
    shares = [group["mask"].sum() / BATCH["mask"].sum() for group in groups]
    grads = [jax.jit(functools.partial(sam_by_hand, loss))(PARAMS, x, RHO) for x in groups]
    expected = jax.tree.map(lambda a, b: shares[0] * a + shares[1] * b, *grads)
    assert_close(jax.jit(optax_sam.sam_grad(loss, RHO, m=4))(PARAMS, BATCH), expected, 1e-3)


@long_tail.parametrize("name", awkward.SEPARABLE, quick=[0, *QUICK])
def test_an_example_s_gradient_is_that_of_a_batch_of_one(name):
    batch = rows(BATCH, [0, 1, 4, 5])
    each = jax.vmap(jax.grad(lambda w, example: ALL[name](w, rows(example, None))), (None, 0))
    found = jax.jit(optax_sam.per_example_grad(ALL[name], microbatch_size=1))(PARAMS, batch)
    assert_leaves_close(found, jax.jit(each)(PARAMS, batch))


def test_the_examples_of_a_token_mean_count_by_their_tokens():
    mean, _ = jax.jit(optax_sam.per_example_grad_moments(awkward.token_mean))(PARAMS, BATCH)
    assert_leaves_close(mean, plain(awkward.token_mean)[1])
    norms = jax.jit(optax_sam.per_example_grad_norms(awkward.token_mean))(PARAMS, BATCH)
    np.testing.assert_array_equal(norms > 0, BATCH["mask"].any(1))
    assert np.isfinite(norms).all()


@pytest.mark.slow
@pytest.mark.parametrize("hostile", [np.inf, np.nan, 3e38])
def test_one_example_s_mask_cannot_move_the_clipped_sum_further(hostile):
    fn, mask = jax.jit(optax_sam.clipped_grad_sum(awkward.token_mean, 0.1)), BATCH["mask"].copy()
    mask[0] = hostile
    moved = optax.tree.sub(
        fn(PARAMS, {**BATCH, "mask": mask}), fn(PARAMS, rows(BATCH, slice(1, 8)))
    )
    assert optax.tree.norm(moved) <= 0.1001


@pytest.mark.slow
@pytest.mark.parametrize("name", ["BatchNorm", "BatchNorm by name"])
def test_batch_norm_sees_each_part_alone(name):
    def in_halves(w, b):
        return sum(ALL[name](w, rows(b, slice(i, i + 4))) for i in (0, 4)) / 2

    fn = optax_sam.sam_grad(ALL[name], RHO, microbatch_size=4)
    assert_leaves_close(jax.jit(fn)(PARAMS, BATCH), sam_by_hand(in_halves, PARAMS, BATCH, RHO))


CUTS = {
    "microbatches": lambda loss, size: optax_sam.sam_grad(loss, RHO, microbatch_size=size),
    "groups": lambda loss, size: optax_sam.sam_loss(loss, m=size),
    "devices": lambda loss, size: layouts.shard_map(optax_sam.sam_grad(loss, axis_name="data")),
    "per example": lambda loss, size: optax_sam.clipped_grad_sum(loss, 1.0),
}


def assert_refused(fn, message):
    with pytest.raises(ValueError, match=message) as caught:
        jax.eval_shape(fn, PARAMS, BATCH)
    assert "reduction=" in str(caught.value) or "aux_reduce=" in str(caught.value)
    assert re.search(r"(awkward|test_laws|optax/losses/\w+)\.py:\d", str(caught.value))


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("name", awkward.MIXING)
def test_a_loss_that_mixes_the_examples_is_not_cut(name, cut):
    assert_refused(CUTS[cut](ALL[name], 4), "cutting the batch would change it")


@pytest.mark.parametrize("name", awkward.UNPROVED)
def test_what_is_not_proved_is_not_taken_for_a_mean(name):
    assert_refused(CUTS["microbatches"](awkward.UNPROVED[name], 4), "would change it")


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_reduction_is_the_user_s_word(reduction):
    def loss(w, b):
        value = awkward.UNPROVED["sorted experts"](w, b)
        return value * (b["mask"].sum() if reduction == "sum" else 1), (b["y"], b["mask"].sum())

    options = {"reduction": reduction, "example_weights": lambda b: b["mask"].sum(1)}
    fn = optax_sam.sam_value_and_grad(loss, RHO, has_aux=True, microbatch_size=3, **options)
    expected = jax.jit(lambda w, b: (loss(w, b), sam_by_hand(lambda *x: loss(*x)[0], w, b, RHO)))(
        PARAMS, BATCH
    )
    assert_leaves_close(jax.jit(fn)(PARAMS, BATCH), expected)


def test_a_token_mean_in_a_closure_is_not_averaged_over_devices():
    def grad(w, b):
        return optax_sam.sam_grad(lambda w: awkward.token_mean(w, b), axis_name="data")(w)

    assert_refused(layouts.shard_map(grad), "not in a closure")


def test_a_sum_is_not_averaged_by_example_weights():
    def loss(w, b):
        return awkward.losses(w, b).sum() + b["mask"].sum() * awkward.penalty(w)

    fn = optax_sam.sam_grad(loss, 0.0, m=2, example_weights=lambda b: jnp.ones(len(b["x"])))
    assert_leaves_close(jax.jit(fn)(PARAMS, BATCH), plain(loss)[1])


def test_example_weights_average_the_parts_of_a_token_mean():
    loss, weights = ALL["token mean in a branch"], lambda b: b["mask"].sum(1)
    fn = optax_sam.sam_grad(loss, RHO, microbatch_size=2, example_weights=weights)
    assert_leaves_close(jax.jit(fn)(PARAMS, BATCH), by_hand("token mean")[1])


@pytest.mark.parametrize(
    "use",
    [
        lambda w, extra, b: jnp.mean(extra[b["y"]] * awkward.losses(w, b)[..., None]),
        lambda w, extra, b: awkward.losses(w, b).mean() + jnp.mean((extra @ w["a"]) ** 2),
    ],
    ids=["class weights", "a grid"],
)
def test_an_array_before_the_batch_is_not_taken_for_it(use):
    with pytest.raises(ValueError, match="ass batch_argnums=2"):
        optax_sam.clipped_grad_sum(use, 1.0)(PARAMS, jnp.ones((4, 3)), BATCH)


def test_the_advice_names_every_argument_of_the_batch():
    def loss(w, x, y, mask):
        return awkward.token_mean(w, {"x": x, "y": y, "mask": mask})

    with pytest.raises(ValueError, match=r"batch_argnums=\(1, 2, 3\)"):
        optax_sam.sam_grad(loss, m=2)(PARAMS, BATCH["x"], BATCH["y"], BATCH["mask"])


def test_a_variance_in_aux_is_averaged_only_on_request():
    def grad(**options):
        loss = lambda w, b: (awkward.token_mean(w, b), awkward.losses(w, b).var())  # noqa: E731
        return jax.jit(optax_sam.sam_grad(loss, has_aux=True, microbatch_size=4, **options))

    assert_refused(grad(), "aux_reduce='mean'")
    expected = awkward.losses(PARAMS, BATCH).reshape(2, -1).var(1).mean()
    assert_leaves_close(grad(aux_reduce="mean")(PARAMS, BATCH)[1], expected)


@pytest.mark.slow
def test_a_step_runs_with_jit_disabled():
    with jax.disable_jit():
        found = optax_sam.sam_grad(awkward.token_mean, RHO, microbatch_size=4)(PARAMS, BATCH)
    assert_leaves_close(found, by_hand("token mean")[1])


@pytest.mark.parametrize("cut", ["microbatches", "groups", "per example"])
@pytest.mark.parametrize("name", awkward.RIGID)
def test_targets_must_be_in_the_batch(name, cut):
    assert_refused(CUTS[cut](awkward.RIGID[name], 4), "in the batch")


@pytest.mark.parametrize(
    "name", ["BatchNorm", "BatchNorm by name", *awkward.POOLED, *awkward.IN_RUNS]
)
def test_an_example_that_meets_others_has_no_gradient_of_its_own(name):
    assert_refused(optax_sam.per_example_grad(ALL[name]), "mixes")


def test_batch_norm_is_not_given_single_examples():
    assert_refused(optax_sam.sam_grad(awkward.batch_norm, m=1), "running averages")


@pytest.mark.parametrize("name", awkward.IN_RUNS)
def test_runs_of_examples_stay_together(name):
    run, loss = awkward.IN_RUNS[name]
    assert_leaves_close(jax.jit(CUTS["microbatches"](loss, run))(PARAMS, BATCH), by_hand(name)[1])
    assert_refused(CUTS["microbatches"](loss, 3), f"multiples of {run}")


def test_the_advice_on_examples_that_are_meant_to_meet_works():
    def by_groups(w, batch):
        return jax.vmap(ALL["contrastive"], (None, 0))(w, batch).mean()

    batch = jax.tree.map(lambda x: x.reshape(2, 4, *x.shape[1:]), BATCH)
    found = jax.jit(optax_sam.sam_grad(by_groups, RHO, microbatch_size=1))(PARAMS, batch)
    assert_leaves_close(
        found, jax.jit(functools.partial(sam_by_hand, by_groups))(PARAMS, batch, RHO)
    )


def with_metrics(w, b):
    each, is_right = awkward.losses(w, b), awkward.logits(w, b["x"]).argmax(-1) == b["y"]
    return awkward.token_mean(w, b), {
        "accuracy": (is_right * b["mask"]).sum() / b["mask"].sum(),
        "perplexity": jnp.exp(awkward.token_mean(w, b)),
        "right": is_right.sum(),
        "total": each.sum(),
        "tokens": b["mask"].sum(),
        "extremes": (each.max(), each.min(), is_right.all()),
        "seen": b["seen"] + len(each),
        "steps": b["seen"] + 1,
        "rows": (each.T, each.ravel()),
    }


@pytest.mark.parametrize(
    "options",
    [
        {"ascent_stride": 4},
        {"microbatch_size": 3},
        pytest.param({"m": 3, "ascent_stride": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_aux_is_that_of_the_plain_call(options):
    batch, method = {**BATCH, "seen": np.int32(5)}, optax_sam.late_sam("auto", start=1, **options)
    fn = jax.jit(optax_sam.stateful_value_and_grad(with_metrics, method, has_aux=True))
    state, expected = method.init(PARAMS), jax.jit(with_metrics)(PARAMS, batch)
    for _ in range(2):
        value, _, state = fn(state, PARAMS, batch)
        assert_leaves_close(*jax.tree.map(np.float32, (value, expected)))
        assert jax.tree.map(jnp.result_type, value) == jax.tree.map(jnp.result_type, expected)


@pytest.mark.slow
def test_aux_is_put_together_over_devices():
    def loss(w, b):
        value, aux = with_metrics(w, {**b, "seen": 5})
        return value, {**aux, "rows": None}

    fn = optax_sam.sam_value_and_grad(loss, has_aux=True, axis_name="data", microbatch_size=1)
    value, _ = layouts.shard_map(fn)(PARAMS, BATCH)
    assert_leaves_close(*jax.tree.map(np.float32, (value, jax.jit(loss)(PARAMS, BATCH))))


def test_an_explicit_mode_wins():
    def loss(w, b, steps):
        return awkward.losses(w, b).mean(), (steps + 1, steps + 1, awkward.losses(w, b).sum())

    options = {"microbatch_size": 2, "has_aux": True, "aux_reduce": ("sum", "state", "mean")}
    _, aux = jax.jit(optax_sam.sam_grad(loss, **options))(PARAMS, BATCH, 5)
    assert_leaves_close(aux, (24, 6, awkward.losses(PARAMS, BATCH).sum() / 4))
