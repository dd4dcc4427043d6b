"""Data, models and measures as users have them: the scores are right, or the error names a fix."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers.attribution_problems import assert_close, cut, regression, rows, squares
from helpers.long_tail import slow

from optax_sam import attribution
from optax_sam._batching.data_set import DataSet
from optax_sam.attribution import _data, _influence, _model

PARAMS, TRAIN, QUERIES = regression(queries=7)
KEY = jax.random.key(0)


def by_definition(train, queries):
    x, asked = (np.c_[batch["x"], np.ones(len(batch["x"]))] for batch in (train, queries))
    w = np.r_[PARAMS["w"], PARAMS["b"]]
    errors = np.outer(x @ w - train["y"], asked @ w - queries["y"])
    return 2 * errors * (x @ np.linalg.solve(x.T @ x, asked.T))


EXPECTED = by_definition(TRAIN, QUERIES)


@pytest.fixture(scope="module")
def fisher():
    return attribution.fisher(squares, PARAMS, [TRAIN])


@pytest.mark.slow
def test_queries_in_uneven_batches_that_take_several_passes(fisher, monkeypatch):
    monkeypatch.setattr(_influence, "_QUERY_BYTES", 3 * 5 * 4)
    queries = [rows(QUERIES, part) for part in np.s_[:1, 1:1, 1:5, 5:]]
    assert_close(attribution.influence(squares, PARAMS, [TRAIN], queries, fisher=fisher), EXPECTED)


X = np.ones((2, 3))


@pytest.mark.parametrize(
    "queries, like, trace, count",
    [
        ([X, X], [X, X], lambda pair: pair[0] - pair[1], 1),
        ([X, X], X, np.asarray, 2),
        ([X, X], None, lambda pair: pair[0] - pair[1], 1),
        ([X, X], None, lambda x: x - 1, 2),
        ([(X, X), (X, X)], (X, X), len, 2),
        ([(X, X), (X, X)], None, lambda pair: pair[0] - pair[1], 2),
        (({"x": X}, {"x": X[:1]}), None, len, 2),
        (iter([{"x": X}] * 3), None, len, 3),
    ],
)
def test_a_list_of_queries_may_be_one_batch_or_several(queries, like, trace, count):
    assert len(_data.query_batches(queries, like, trace)) == count


def with_dropout(key_of, rate=0.5):
    def loss_fn(params, batch):
        kept = jax.random.bernoulli(key_of(batch), 1 - rate, batch["x"].shape[1:])
        return squares(params, batch | {"x": batch["x"] * kept})

    return loss_fn


def with_noise(params, batch):
    return squares(params, batch | {"y": batch["y"] + jax.random.normal(KEY, batch["y"].shape)})


@pytest.mark.parametrize(
    "loss_fn",
    [
        with_dropout(lambda batch: KEY),
        with_dropout(lambda batch: batch["key"]),
        jax.jit(with_dropout(lambda batch: jax.random.PRNGKey(0))),
        with_noise,
    ],
)
def test_noise_that_the_examples_share_is_refused(loss_fn):
    with pytest.raises(ValueError, match=r"loss_fn draws random numbers.*dropout off"):
        attribution.fisher(loss_fn, PARAMS, [TRAIN | {"key": KEY}])
    with pytest.raises(ValueError, match="measure_fn draws random numbers"):
        attribution.influence(squares, PARAMS, [TRAIN], QUERIES | {"key": KEY}, loss_fn)


def test_an_nnx_model_in_training_mode_is_refused():
    from flax import nnx

    model = nnx.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), nnx.Linear(4, 1, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match=r"model\.eval\(\)"):
        attribution.self_influence(lambda model, batch: model(batch["x"]).mean(), model, [TRAIN])


@pytest.mark.slow
def test_dropout_at_the_rate_0_and_a_key_for_each_example_are_taken(fisher):
    def measure_fn(params, batch):
        noise = jax.vmap(jax.random.normal)(batch["key"])
        return with_dropout(lambda _: KEY, rate=0.0)(params, batch | {"y": batch["y"] + noise})

    queries = QUERIES | {"key": jax.random.split(KEY, 7)}
    scores = attribution.influence(squares, PARAMS, [TRAIN], queries, measure_fn, fisher=fisher)
    noisy = QUERIES | {"y": QUERIES["y"] + np.asarray(jax.vmap(jax.random.normal)(queries["key"]))}
    assert_close(scores, by_definition(TRAIN, noisy))


@pytest.mark.parametrize(
    "measure_fn",
    [
        lambda params, batch: jnp.mean((batch["x"] @ params["w"] > 0) == (batch["y"] > 0)),
        lambda params, batch: jnp.mean(jnp.round(batch["x"] @ params["w"]) - batch["y"]),
        jax.jit(lambda params, batch: jnp.mean(jnp.argmax(batch["x"] * params["w"], 1) * 1.0)),
        lambda params, batch: squares(PARAMS, batch),
        lambda params, batch: jax.lax.stop_gradient(squares(params, batch)),
    ],
)
def test_a_measure_without_a_gradient_is_refused(measure_fn):
    with pytest.raises(ValueError, match="measure_fn has no gradient"):
        attribution.influence(squares, PARAMS, [TRAIN], QUERIES, measure_fn)


def errors(params, batch):
    return batch["x"] @ params["w"] + params["b"] - batch["y"]


@pytest.mark.parametrize(
    "call",
    [
        lambda **x: attribution.influence(
            lambda *x: squares(*x) / 2, PARAMS, [TRAIN], QUERIES, **x
        ),
        lambda **x: attribution.self_influence(
            squares, PARAMS, [TRAIN], example_weights=lambda batch: 1 + (batch["y"] > 0), **x
        ),
        lambda **x: attribution.token_influence(
            lambda *x: 100 * errors(*x) ** 2, PARAMS, TRAIN, QUERIES, **x
        ),
        lambda **x: attribution.self_influence(
            lambda *x: 2 * optax.huber_loss(errors(*x), delta=4).mean(), PARAMS, [QUERIES], **x
        ),
        lambda **x: attribution.index(lambda p, x: jnp.mean(x @ p["w"]), PARAMS, [TRAIN["x"]], **x),
    ],
)
def test_a_fisher_of_another_loss_is_refused(fisher, call):
    with pytest.raises(ValueError, match="fitted on another loss"):
        call(fisher=fisher)


def test_a_penalty_is_refused_beside_a_sum_and_taken_beside_a_mean():
    def read(reduce):
        def loss_fn(params, batch):
            return reduce(errors(params, batch) ** 2) + params["w"] @ params["w"]

        return _model.Model(loss_fn, PARAMS, {}).data([TRAIN])

    assert read(jnp.mean).size == 40
    with pytest.raises(ValueError, match=r"losses\.mean\(\) \+ penalty / n"):
        read(jnp.sum)


def test_a_sample_has_its_share_of_sorted_and_of_interleaved_sources():
    numbers = np.arange(1000)
    reader = _data.Reader(DataSet(cut(numbers, 64), progress=False), None, 1)
    batches = list(reader.sample(100, left_out=range(10), at_random=True))
    drawn = np.concatenate([batch.data[batch.weights > 0] for batch in batches])
    assert (drawn // 10).tolist() == list(range(1, 100))
    assert 35 < np.sum(drawn % 2) < 65
    assert {batch.data.shape for batch in batches} == {(64,)}


def sentences(padding, lengths=(3, 9, 5, 7)):
    """Each batch is as long as its longest sentence. The targets have their own padding."""
    rng, batches = np.random.default_rng(0), []
    for length in lengths:
        is_real = np.arange(length) < rng.integers(1, length + 1, (6, 1))
        x, y = rng.integers(2, 7, (2, 6, length), np.int32)
        batches.append({"x": np.where(is_real, x, 1), "y": np.where(is_real, y, padding)})
    return batches


def language_model(reduce):
    def loss_fn(table, batch):
        logits = jnp.tanh(table[batch["x"]].cumsum(1)) @ table.T
        targets = jnp.maximum(batch["y"], 0)
        return reduce(optax.softmax_cross_entropy_with_integer_labels(logits, targets), batch["y"])

    return loss_fn


@pytest.mark.parametrize(
    "padding, reduce, lengths",
    [
        (-100, lambda losses, y: jnp.sum(losses * (y >= 0)) / jnp.sum(y >= 0), [9, 9, 9, 9]),
        slow(1, lambda losses, y: jnp.sum(losses * (y != 1), 1).mean(), [9, 9, 9, 9]),
        slow(0, lambda losses, y: jnp.mean(losses * (y > 0)), [3, 9, 5, 7]),
    ],
)
def test_sentences_are_lengthened_only_if_their_losses_stay(padding, reduce, lengths):
    table = np.random.default_rng(0).normal(size=(7, 3))
    model = _model.Model(language_model(reduce), table, {})
    assert [x.data["x"].shape[1] for x in model.data(sentences(padding)).read("")] == lengths


@pytest.mark.slow
def test_lengthened_sentences_keep_their_scores_and_cost_few_traces():
    table, traced = np.random.default_rng(0).normal(size=(7, 3)), []
    plain = language_model(lambda losses, y: jnp.sum(losses * (y >= 0)) / jnp.sum(y >= 0))

    def loss_fn(table, batch):
        traced.append(batch["x"].shape[1])
        return plain(table, batch)

    batches = sentences(-100, (9, 3, 5))
    scores = attribution.influence(loss_fn, table, batches, batches[:2])
    assert traced.count(5) <= 3 and traced.count(9) > 12
    by_hand = [
        {k: np.pad(x, ((0, 0), (0, 9 - x.shape[1])), constant_values=-1) for k, x in batch.items()}
        for batch in batches
    ]
    assert_close(scores, attribution.influence(plain, table, by_hand, by_hand[:2]))


def test_a_large_model_pads_to_few_lengths_and_wastes_little():
    batches = [np.zeros((4096 // length, length), np.int32) for length in range(8, 513, 8)]
    reader = _data.Reader(DataSet(batches, progress=False), lambda batch: 0, parameters=10**9)
    padded = [batch.data for batch in reader.read("")]
    assert len({x.shape for x in padded}) <= 7
    assert sum(x.size for x in padded) < 2.2 * sum(x.size for x in batches)


@pytest.mark.slow
def test_a_keras_model_as_it_is(tmp_path):
    import keras

    def build():
        frozen = keras.layers.Dense(4, use_bias=False, trainable=False)
        model = keras.Sequential([keras.Input((4,)), frozen, keras.layers.Dropout(0.5)])
        model.add(keras.layers.Dense(1))
        model.set_weights([np.eye(4), PARAMS["w"][:, None], PARAMS["b"][None]])
        return model

    def loss_fn(model, batch, training=False):
        return jnp.mean((model(batch["x"], training=training)[:, 0] - batch["y"]) ** 2)

    model = build()
    attribution.index(loss_fn, model, cut(TRAIN, 16), path=tmp_path)
    assert_close(loss_fn(model, TRAIN), squares(PARAMS, TRAIN))
    opened = attribution.index(loss_fn, build(), None, path=tmp_path)  # Its layers have new names.
    assert_close(opened.influence(cut(QUERIES, 4)), EXPECTED)
    with pytest.raises(ValueError, match="training=False in Keras"):
        attribution.fisher(lambda *x: loss_fn(*x, training=True), model, [TRAIN])
    with pytest.raises(ValueError, match="build the model"):
        attribution.fisher(loss_fn, keras.layers.Dense(1), [TRAIN])
