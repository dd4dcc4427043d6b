"""A loss or aux that joins the devices itself is right or refused, however the batch is cut.

Each loss takes its `psum` and `pmean` as an argument. The reference gets functions that do nothing,
and all the examples.
"""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import device_layouts as layouts
from helpers import long_tail
from helpers.awkward import rows, sam_by_hand
from helpers.compare import assert_leaves_close
from jax.sharding import PartitionSpec as P

import optax_sam

RHO = 0.5
rng = np.random.default_rng(0)
W = np.float32(rng.normal(size=3))
BATCH = {
    "x": np.float32(rng.normal(size=(16, 4, 3))),
    "y": np.float32(rng.normal(size=(16, 4))),
    "mask": np.float32(np.arange(4) < rng.integers(1, 5, (16, 1))),
}
ALONE = SimpleNamespace(sum=lambda x: x, mean=lambda x: x)
JOINED = SimpleNamespace(
    sum=lambda x: jax.lax.psum(x, "data"), mean=lambda x: jax.lax.pmean(x, "data")
)


def errors(w, b):
    return (jnp.tanh(b["x"] @ w) - b["y"]) ** 2


def token_mean(over, w, b):
    return over.sum((errors(w, b) * b["mask"]).sum()) / over.sum(b["mask"].sum())


def variance(over, w, b):
    return over.mean(jnp.mean((errors(w, b) - over.mean(errors(w, b).mean())) ** 2))


LOSSES = {
    "mean": lambda over, w, b: over.mean(errors(w, b).mean()) + w @ w / 10,
    "sum": lambda over, w, b: over.sum(errors(w, b).sum()) + w @ w,
    "token mean": lambda over, w, b: token_mean(over, w, b) + w @ w / 10,
    "root": lambda over, w, b: jnp.sqrt(over.mean(errors(w, b).mean())) + w @ w / 10,
    "variance": variance,
    "own sum": lambda over, w, b: errors(w, b).sum() / over.sum(jnp.ones(len(b["y"])).sum()),
    "own size": lambda over, w, b: errors(w, b).mean() * len(b["y"]) + over.mean(b["y"].mean()),
}
# Each of the four devices has four examples.
CUTS = {
    "whole": {},
    "microbatches": {"microbatch_size": 3},
    "groups": {"m": 2},
    "straddling groups": {"m": 6},
    "weights": {"example_weights": lambda b: b["mask"].sum(1)},
    "weighted microbatches": {"example_weights": lambda b: b["mask"].sum(1), "microbatch_size": 2},
    "even stride": {"ascent_stride": 2},
    "uneven stride": {"ascent_stride": 3},
    "stride in microbatches": {"ascent_stride": 2, "microbatch_size": 1},
}
EVEN = ("whole", "microbatches", "groups", "even stride")
RIGHT = {
    "mean": (*EVEN, "uneven stride", "stride in microbatches"),
    "sum": EVEN,
    "token mean": EVEN,
    "root": ("whole", "even stride"),
    "variance": ("whole", "even stride"),
}


def pairs(names, is_right):
    return [(x, cut) for x in names for cut in CUTS if (cut in names[x]) == is_right]


def step_on_devices(loss, rho, **options):
    fn = optax_sam.sam_value_and_grad(loss, rho, axis_name="data", **options)
    return layouts.shard_map(fn, check_vma=False)


@long_tail.parametrize(("name", "cut"), pairs(RIGHT, True), quick=[11])
def test_alike_parts_give_the_whole_batch_s_step(name, cut):
    loss, stride = functools.partial(LOSSES[name], ALONE), CUTS[cut].get("ascent_stride", 1)
    rho = 0.0 if cut == "groups" else RHO
    expected = loss(W, BATCH), sam_by_hand(loss, W, BATCH, rho, rows(BATCH, np.s_[::stride]))
    step = step_on_devices(functools.partial(LOSSES[name], JOINED), rho, **CUTS[cut])
    assert_leaves_close(step(W, BATCH), expected)


@pytest.mark.parametrize(("name", "cut"), pairs(dict.fromkeys(LOSSES, ()) | RIGHT, False))
def test_unlike_parts_are_refused(name, cut):
    step = step_on_devices(functools.partial(LOSSES[name], JOINED), RHO, **CUTS[cut])
    reason = r"test_own_collectives.py.*Leave the collective out"
    if name == "variance" and cut in ("microbatches", "groups"):
        reason = r"statistic of the batch, at .*test_own_collectives.py"
    with pytest.raises(ValueError, match=reason):
        jax.eval_shape(step, W, BATCH)


AUX = LOSSES | {"size": lambda over, w, b: over.sum(jnp.array(len(b["y"])))}
UNCUT = ("whole", "weights", "even stride", "uneven stride")
RIGHT_AUX = {
    "mean": (*UNCUT, "microbatches", "stride in microbatches"),
    "sum": UNCUT,
    "size": UNCUT,
    "own sum": (),
}


def with_aux(name, cut):
    def loss(w, b):
        return token_mean(ALONE, w, b), AUX[name](JOINED, jax.lax.stop_gradient(w), b)

    return step_on_devices(loss, RHO, has_aux=True, **CUTS[cut])


@long_tail.parametrize(("name", "cut"), pairs(RIGHT_AUX, True), quick=[10])
def test_exchanged_aux_is_the_whole_batch_s(name, cut):
    (_, aux), _ = with_aux(name, cut)(W, BATCH)
    assert_leaves_close(aux, AUX[name](ALONE, W, BATCH))


@pytest.mark.parametrize(("name", "cut"), pairs(RIGHT_AUX, False))
def test_exchanged_aux_that_parts_would_change_is_refused(name, cut):
    with pytest.raises(ValueError, match="aux is exchanged by devices"):
        jax.eval_shape(with_aux(name, cut), W, BATCH)


def test_rows_of_aux_over_an_exchanged_count_are_refused():
    def loss(w, b):
        return token_mean(ALONE, w, b), errors(w, b) / JOINED.sum(b["mask"].sum())

    with pytest.raises(ValueError, match="depends on the rest of the batch"):
        step_on_devices(loss, RHO, has_aux=True)(W, BATCH)


def on_two_axes(loss, **options):
    fn = optax_sam.sam_value_and_grad(loss, 0.0, axis_name=("host", "data"), **options)
    return layouts.common(layouts.on_each_device("two_axes", fn, W, BATCH))


@pytest.mark.slow
def test_two_axes_may_be_joined_one_after_the_other():
    in_turn = SimpleNamespace(sum=lambda x: jax.lax.psum(JOINED.sum(x), "host"))
    expected = jax.value_and_grad(functools.partial(token_mean, ALONE))(W, BATCH)
    assert_leaves_close(on_two_axes(functools.partial(token_mean, in_turn)), expected)


@pytest.mark.parametrize("name", ["sum", "token mean", "root"])
def test_a_collective_over_one_of_two_axes_is_refused(name):
    joined = functools.partial(LOSSES[name], JOINED)
    with pytest.raises(ValueError, match="Leave the collective out"):
        on_two_axes(joined)
    with pytest.raises(ValueError, match="aux is exchanged by devices"):
        on_two_axes(lambda w, b: (errors(w, b).mean(), joined(w, b)), has_aux=True)


def per_example(loss, axis_name):
    fn = optax_sam.per_example_grad(functools.partial(loss, JOINED), axis_name=axis_name)
    return layouts.shard_map(fn, P("data"))(W, BATCH)


def test_an_example_s_gradient_under_a_pmean_is_its_own():
    alone = jax.grad(functools.partial(LOSSES["mean"], ALONE))
    expected = jax.vmap(alone, (None, 0))(W, jax.tree.map(lambda x: x[:, None], BATCH))
    assert_leaves_close(per_example(LOSSES["mean"], "data"), expected)


@pytest.mark.parametrize(
    ("name", "axis_name"),
    [("sum", "data"), ("token mean", "data"), ("own sum", "data"), ("own sum", None)],
)
def test_an_example_has_no_gradient_of_its_own_under_other_collectives(name, axis_name):
    with pytest.raises(ValueError, match="Leave the collective out"):
        per_example(LOSSES[name], axis_name)
