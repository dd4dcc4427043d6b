"""`through_training`, against finite differences of a plain training loop in float64."""

import functools
import gc
import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_sam
from optax_sam import attribution
from optax_sam._base import hardware
from optax_sam.attribution import _training, _training_replay

pytestmark = pytest.mark.usefixtures("x64")
slow = pytest.mark.slow

RNG = np.random.default_rng(0)
X = RNG.normal(size=(16, 4)) * [1, 1, 1, 0]  # The last input's second moment stays 0.
Y = np.sin(X.sum(1)) + 0.3 * RNG.normal(size=16)
PARAMS = {"w": RNG.normal(size=(4, 2)), "v": RNG.normal(size=2)}
QUERIES = {"x": X[:2] + 0.1, "y": Y[:2]}
SGD, ADAM = optax.sgd(0.1), optax.adam(0.02)


def losses_fn(params, batch):
    return (jnp.tanh(batch["x"] @ params["w"]) @ params["v"] - batch["y"]) ** 2


def epochs(count, size=8):
    rng = np.random.default_rng(1)
    orders = [rng.permutation(16) for _ in range(count)]
    rows = [order[i : i + size] for order in orders for i in range(0, 16, size)]
    return [{"x": X[at], "y": Y[at], "id": at} for at in rows]


BATCHES = epochs(3)


def attribute(optimizer=SGD, batches=BATCHES, losses=losses_fn, params=PARAMS, **options):
    options = {"queries": QUERIES, "ids": lambda batch: batch["id"], "progress": False} | options
    return attribution.through_training(losses, optimizer, params, batches, **options)


def plain_loop(optimizer, batches=BATCHES, losses=losses_fn, params=PARAMS):
    """The trained parameters, as a function of the examples' weights."""

    def loss_fn(params, batch):
        return jnp.mean(batch["weight"] * losses(params, batch).T)

    @jax.jit
    def step(params, state, batch):
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        grads = jax.tree.map(jnp.conj, grads)
        extras = {"value": loss, "value_fn": loss_fn, "batch": batch}
        updates, state = optimizer.update(grads, state, params, **extras)
        return optax.apply_updates(params, updates), state

    def train(weights):
        carry = params, optimizer.init(params)
        for batch in batches:
            carry = step(*carry, batch | {"weight": weights[batch["id"]]})
        return carry[0]

    return train


def differences(measures):
    nudges = 1e-6 * np.eye(16)
    return np.array([np.subtract(measures(1 - x), measures(1 + x)) / 2e-6 for x in nudges])


def assert_close(found, expected, tolerance=1e-6):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def check(optimizer, batches=BATCHES, losses=losses_fn, params=PARAMS, queries=QUERIES):
    run = attribute(optimizer, batches, losses, params, queries=queries)
    train, measure = plain_loop(optimizer, batches, losses, params), jax.jit(losses)
    assert run.is_exact.all()
    jax.tree.map(functools.partial(assert_close, tolerance=1e-12), run.params, train(np.ones(16)))
    expected = differences(lambda weights: measure(train(weights), queries))
    assert_close(run.scores, expected.reshape(*run.scores.shape, -1).mean(-1))
    return run


@pytest.fixture(scope="module")
def plain_run():
    with jax.enable_x64(True):
        return check(SGD)


def after(method, optimizer=SGD):
    return optax.chain(method, optimizer)


def accumulating(optimizer):
    with jax.enable_x64(True):
        return optax.MultiSteps(optimizer, 2, accumulator_dtype=np.float64)


CLIP = optax.clip_by_global_norm(0.3)
QUICK_CHAINS = {
    "clipped adamw with a schedule": after(CLIP, optax.adamw(optax.cosine_decay_schedule(0.02, 9))),
    "sam": after(optax_sam.sam(0.1)),
}
SLOW_CHAINS = {
    "momentum": optax.sgd(0.1, 0.9),
    "muon": optax.contrib.muon(0.02),
    "adafactor": optax.adafactor(0.02, min_dim_size_to_factor=2),
    "polyak": optax.polyak_sgd(0.5),
    "accumulated sam and adam": accumulating(after(optax_sam.sam(0.1), ADAM)),
    "automatic radius": after(optax_sam.sam("auto"), ADAM),
    "clipped before sam": optax.chain(CLIP, optax_sam.sam(0.1), SGD),
    "groups": after(optax_sam.sam(0.1, m=2, example_weights=lambda batch: 1 + 0 * batch["y"])),
    "microbatches": after(optax_sam.sam(0.1, microbatch_size=3)),
}


@pytest.mark.parametrize(
    "name", [*QUICK_CHAINS, *(pytest.param(name, marks=slow) for name in SLOW_CHAINS)]
)
def test_scores_are_finite_differences_of_the_users_loop(name):
    check((QUICK_CHAINS | SLOW_CHAINS)[name])


@slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 0.1)])
def test_narrow_parameters_are_bitwise_those_of_the_users_loop(dtype, tolerance, plain_run):
    def loss_fn(params, batch):
        return jnp.mean(losses_fn(params, batch))

    @jax.jit
    def step(params, batch):
        updates, _ = SGD.update(jax.grad(loss_fn)(params, batch), SGD.init(params))
        return optax.apply_updates(params, updates)

    with jax.enable_x64(False):
        params = optax.tree.cast(jax.device_put(PARAMS), dtype)
        run, expected = attribute(params=params), functools.reduce(step, BATCHES, params)
    jax.tree.map(np.testing.assert_array_equal, run.params, expected)
    assert_close(run.scores, plain_run.scores, tolerance)


@slow
def test_without_ids_each_use_has_a_row_and_queries_may_be_a_list(plain_run):
    queries = [jax.tree.map(lambda x, q=q: x[q : q + 1], QUERIES) for q in (1, 0)]
    run, total = attribute(ids=None, queries=queries), np.zeros((16, 2))
    np.add.at(total, np.concatenate([batch["id"] for batch in BATCHES]), run.scores)
    assert run.scores.shape == (48, 2)
    assert_close(total[:, ::-1], plain_run.scores, 1e-12)


@slow
def test_keys_numbers_short_batches_rows_of_losses_and_stop_gradient():
    def losses(params, batch):
        hidden = jnp.tanh(batch["x"] @ params["w"])
        hidden *= jax.random.bernoulli(batch["key"], 0.8, hidden.shape[1:])
        target = batch["y"] + batch["pull"] * jax.lax.stop_gradient(hidden[:, 0])
        return (hidden * params["v"] - target[:, None]) ** 2

    extras = [{"key": jax.random.key(i), "pull": i / 10} for i in range(6)]
    batches = [batch | extra for batch, extra in zip(epochs(2, size=6), extras, strict=True)]
    check(SGD, batches, losses, queries={"x": X[:1], "y": Y[:1]} | extras[0])


@slow
def test_a_zero_gradient_under_clipping_and_a_loss_under_scan_and_remat():
    def losses(params, batch):
        layer = jax.checkpoint(lambda x, w: (x + w * jnp.tanh(x), None))
        hidden, _ = jax.lax.scan(layer, batch["x"] @ params["w"], params["v"] / 4)
        return batch["counts"] * (hidden.sum(1) / 4 - batch["y"]) ** 2

    batches = [batch | {"counts": np.full(8, i > 0)} for i, batch in enumerate(BATCHES)]
    check(after(CLIP, ADAM), batches, losses, queries=QUERIES | {"counts": np.ones(2)})


@slow
def test_complex_parameters():
    def losses(params, batch):
        return jnp.abs(batch["x"] @ params * (1 + 0.5j) - batch["y"]) ** 2

    check(ADAM, losses=losses, params=PARAMS["w"] @ np.array([1, 1j]))


@slow
def test_mask_freezes_leaves_and_measure_fn_is_what_is_explained():
    def prediction(params, batch):
        return jnp.tanh(batch["x"] @ params["w"]) @ params["v"]

    run = attribute(mask={"w": True, "v": False}, measure_fn=lambda *x: prediction(*x).mean())
    train = plain_loop(optax.partition({"w": SGD, "v": optax.set_to_zero()}, {"w": "w", "v": "v"}))
    np.testing.assert_array_equal(run.params["v"], PARAMS["v"])
    assert_close(run.scores, differences(lambda weights: prediction(train(weights), QUERIES)))


class Network(nnx.Module):
    def __init__(self):
        rngs, wide = nnx.Rngs(0), {"param_dtype": jnp.float64}
        self.first = nnx.Linear(4, 3, rngs=rngs, **wide)
        self.norm = nnx.BatchNorm(3, momentum=0.5, rngs=rngs, **wide)
        self.norm.mean, self.norm.var = nnx.BatchStat(jnp.zeros(3)), nnx.BatchStat(jnp.ones(3))
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.last = nnx.Linear(3, 1, rngs=rngs, **wide)

    def losses(self, batch):
        hidden = self.dropout(jnp.tanh(self.norm(self.first(batch["x"]))))
        return (self.last(hidden)[:, 0] - batch["y"]) ** 2


@slow
@pytest.mark.parametrize("wrt", [None, nnx.PathContains("first")], ids=str)
def test_an_nnx_model_trains_with_its_statistics_and_streams(wrt):
    model, trained = Network(), nnx.Param if wrt is None else wrt

    @nnx.jit
    def step(model, optimizer, batch, weights):
        loss_fn = lambda model: jnp.mean(weights * model.losses(batch))  # noqa: E731
        optimizer.update(model, nnx.grad(loss_fn, argnums=nnx.DiffState(0, trained))(model))

    def train(weights):
        copy = nnx.clone(model)
        optimizer = nnx.Optimizer(copy, SGD, wrt=trained)
        for batch in BATCHES:
            step(copy, optimizer, batch, weights[batch["id"]])
        copy.eval()
        return copy.losses(QUERIES)

    run, nudge = attribute(losses=Network.losses, params=model, wrt=wrt), 1e-6 * RNG.normal(size=16)
    assert model.dropout.rngs.count[...] == 0 and run.params.dropout.rngs.count[...] == 6
    run.params.eval()
    assert_close(run.params.losses(QUERIES), train(np.ones(16)), 1e-12)
    assert_close(2 * nudge @ run.scores, train(1 - nudge) - train(1 + nudge))


@slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_parameters_and_their_cotangents_stay_sharded(axis_type, plain_run, monkeypatch):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu"))
    shardings = {"w": NamedSharding(mesh, P(None, "model")), "v": NamedSharding(mesh, P())}
    batches = jax.device_put(BATCHES, NamedSharding(mesh, P("data")))
    seen, step_back = [], _training.Trainer.step_back

    def spy(*args, **kwargs):
        step = step_back(*args, **kwargs)
        return lambda x: (seen.append(x.params["w"].sharding.shard_shape((4, 2))), step(x))[1]

    def losses(params, batch):
        return ((jnp.tanh(batch["x"] @ params["w"]) * params["v"]).sum(1) - batch["y"]) ** 2

    monkeypatch.setattr(_training.Trainer, "step_back", spy)
    with jax.set_mesh(mesh):
        run = attribute(SGD, batches, losses, jax.device_put(PARAMS, shardings))
    assert run.params["w"].sharding == shardings["w"] and set(seen) == {(4, 1)}
    assert_close(run.scores, plain_run.scores, 1e-10)


class Reads:
    """Makes each batch when it is read, and notes the most copies of the weights then alive."""

    def __init__(self, steps, shape):
        self.steps, self.shape, self.most, self.count = steps, shape, 0, 0

    def __len__(self):
        return self.steps

    def __getitem__(self, number):
        self.most = max(self.most, sum(x.shape == self.shape for x in jax.live_arrays()))
        self.count += 1
        return BATCHES[number % 6] | {"step": number}


@slow
def test_memory_grows_with_the_root_or_the_logarithm_of_the_steps(monkeypatch, caplog):
    params = {"w": np.resize(PARAMS["w"], (4, 7)), "v": np.full(7, 0.1)}
    gc.collect()
    roomy, tight = Reads(200, (4, 7)), Reads(200, (4, 7))
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        expected = attribute(optax.sgd(0.01), roomy, params=params).scores
    assert 0 < sum("Compiling jit(_step)" in x.message for x in caplog.records) <= 2
    monkeypatch.setattr(hardware, "storage_budget", lambda devices: 1)
    gc.collect()
    np.testing.assert_array_equal(attribute(optax.sgd(0.01), tight, params=params).scores, expected)
    assert 20 < roomy.most <= 2 * 200**0.5 + 6 and roomy.count <= 2 * 200 + 1
    assert tight.most <= np.log2(200) + 8


@pytest.mark.parametrize(
    ("steps", "slots", "expected"), [(1, 0, 2), (10**4, 200, 100), (10**4, 199, 22), (10**4, 9, 2)]
)
def test_checkpoints_take_the_fewest_tiers_that_fit(steps, slots, expected):
    assert _training_replay.branching(steps, slots) == expected


@pytest.mark.parametrize("curvature", [-0.5, pytest.param(-2.0, marks=slow)])
def test_a_growing_cotangent_is_damped_for_its_query_alone(curvature):
    """Each step multiplies the cotangents of the two parameters by 1 - rate * their curvatures."""
    curvatures, x = np.array([curvature, 1.0]), np.array([[1.0, 2.0], [3.0, -1.0]])

    def losses(w, batch):
        return batch @ w + curvatures @ w**2 / 2

    run = attribution.through_training(
        losses, SGD, np.zeros(2), [x] * 40, np.eye(2), lambda w, q: jnp.mean(q @ w), progress=False
    )
    assert run.is_exact.tolist() == [False, True]
    before = [np.zeros(2)]
    for _ in range(39):
        before.append(before[-1] - 0.1 * (x.mean(0) + curvatures * before[-1]))
    gradients = x + (curvatures * np.array(before))[:, None]
    damped = curvatures * [0.3 if curvature == -0.5 else 0.1, 1]
    cotangents = (1 - 0.1 * damped) ** np.arange(40)[::-1, None, None]
    assert_close(run.scores, (0.1 / 2 * gradients * cotangents).reshape(80, 2))


@pytest.mark.parametrize("steps", [1, pytest.param(2, marks=slow)])
def test_a_spike_in_adams_first_update_is_left_out_and_reported(steps):
    """The first gradient is 1e-8, so that update's slope is 1e7 times the others'."""
    optimizer = ADAM if steps == 1 else accumulating(ADAM)
    batches = [np.array([1.0, 2e-8 - 1])] * steps + [np.array([1.0, 2.0])] * 4
    arguments = jnp.multiply, optimizer, np.zeros(()), batches, np.ones(1)
    run = attribution.through_training(*arguments, progress=False)
    assert not run.is_exact[0] and not run.scores[: 2 * steps].any()
    assert 0 < np.abs(run.scores).max() < 0.02


@slow
def test_damping_reaches_the_passes_inside_sam():
    def losses(w, batch):
        return batch * w[0] - w[0] ** 2 / 4

    arguments = np.zeros(1), [np.array([1.0, 3.0])] * 40, np.ones(1), lambda w, _: w[0]
    run = attribution.through_training(
        losses, after(optax_sam.sam(0.01)), *arguments, progress=False
    )
    between_examples = np.diff(run.scores.reshape(40, 2))[:, 0]
    assert not run.is_exact[0]
    assert_close(between_examples[:-1] / between_examples[1:], 1 + 0.1 * 0.5 * 0.3)


@slow
@pytest.mark.parametrize(
    ("activation", "is_exact"), [(jax.nn.softplus, True), (jax.nn.relu, False)]
)
def test_mild_growth_is_damped_only_if_the_gradient_has_jumps(activation, is_exact):
    def losses(w, batch):
        return 0.1 * activation(batch + w[0]) - w[0] ** 2 / 10 + w[0]

    batches = [np.linspace(-8, 8, 200)] * 40
    run = attribution.through_training(
        losses, SGD, np.zeros(1), batches, np.ones(1), progress=False
    )
    assert run.is_exact[0] == is_exact


@slow
def test_a_step_that_the_optimizer_skips_adds_nothing(plain_run):
    batches = [*BATCHES[:2], BATCHES[0] | {"x": np.full((8, 4), np.nan)}, *BATCHES[2:]]
    with pytest.warns(RuntimeWarning, match="not finite in 1 of the steps, first in step 2"):
        assert_close(attribute(optax.apply_if_finite(SGD, 3), batches).scores, plain_run.scores)
    with pytest.raises(ValueError, match="diverged by step 2"):
        attribute(SGD, batches)


@slow
def test_a_query_that_is_not_finite_scores_nan_alone(plain_run):
    with pytest.warns(RuntimeWarning, match="1 of the queries: 0"):
        run = attribute(queries=QUERIES | {"y": np.array([np.nan, Y[1]])})
    assert np.isnan(run.scores[:, 0]).all() and run.is_exact.tolist() == [False, True]
    assert_close(run.scores[:, 1], plain_run.scores[:, 1])


def test_a_replay_of_other_batches_is_refused():
    class Shuffling(list):
        def __getitem__(self, number):
            at = RNG.permutation(16)[:8]
            return {"x": X[at], "y": Y[at], "id": at}

    with pytest.raises(ValueError, match=r"batches\[4\] must be the same on every read"):
        attribute(batches=Shuffling(BATCHES))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"optimizer": optax.adam}, "optimizer must be an Optax transformation"),
        ({"batches": iter(BATCHES)}, "is read by index"),
        ({"batches": []}, "must hold the batch of each step"),
        ({"batches": BATCHES[0]}, r"pass \[batch\]"),
        ({"losses": lambda *x: losses_fn(*x).mean()}, "a loss for each example"),
        ({"ids": "id"}, "ids must be a function"),
        ({"wrt": nnx.Param}, "chooses variables of an NNX model"),
        ({"optimizer": after(optax_sam.sam("validation"))}, 'not "validation"'),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ({"optimizer": optax.lion(0.01)}, "only through sign at .*scale_by_lion"),
                ({"optimizer": optax.lbfgs()}, "while at .*linesearch"),
                ({"losses": lambda params, batch: batch["y"]}, "every score would be 0"),
                ({"measure_fn": losses_fn}, "measure_fn must return a real floating scalar"),
                ({"measure_fn": lambda *x: jnp.mean(losses_fn(*x) < 1)}, "measure has no gradient"),
                ({"ids": lambda batch: batch["id"] - 9}, "integer from 0 up"),
                ({"ids": lambda batch: batch["id"][1:]}, "each of the 8 examples"),
            ]
        ),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attribute(**arguments)
