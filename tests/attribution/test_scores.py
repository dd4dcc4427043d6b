"""Scores against their dense definition, and against models that were really trained again."""

import pickle
import weakref

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import attribution_problems as problems
from helpers.attribution_problems import assert_close, cut, regression, rows, squares

from optax_sam import attribution
from optax_sam.attribution import _fisher, _influence


def errors(params, batch):
    return (batch["x"] @ params["w"] + params["b"] - batch["y"]) ** 2


SHAPES = {
    "table": (11, 4),
    "conv": (2, 4, 4),
    "heads": (4, 2, 3),
    "merge": (2, 3, 4),
    "layers": (2, 4, 4),
    "biases": (2, 4),
    "experts": (2, 4, 4),
    "a": (4, 2),
    "b": (2, 4),
    "scale": (4,),
}


def token_losses(p, batch):
    x = p["table"][batch["tokens"]]
    x = jax.lax.conv_general_dilated(x, p["conv"], (1,), "SAME", None, None, ("NWC", "WIO", "NWC"))
    x = jnp.einsum(
        "bthk,hkd->btd", jnp.tanh(jnp.einsum("btd,dhk->bthk", x, p["heads"])), p["merge"]
    )
    x, _ = jax.lax.scan(
        lambda x, w: (jnp.tanh(x @ w[0] + w[1]), None), x, (p["layers"], p["biases"])
    )
    x = jnp.tanh(jnp.einsum("btd,edh->ebth", x, p["experts"])).sum(0) + x @ p["a"] @ p["b"]
    logits = (x * p["scale"]) @ p["table"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])


def as_matrices(g):
    merged = g["conv"].reshape(8, 4), g["heads"].reshape(4, 6), g["merge"].reshape(6, 4)
    vectors = (x.reshape(1, 4) for x in (*g["biases"], g["scale"]))
    return [g["table"], *merged, *g["layers"], *g["experts"], g["a"], g["b"], *vectors]


@pytest.mark.slow
@pytest.mark.parametrize("factored", [True, False])
def test_every_kind_of_leaf_counts_as_the_definition_says(x64, monkeypatch, factored):
    monkeypatch.setattr(_fisher, "JOINT", 50)
    rng = np.random.default_rng(0)
    params = {name: rng.normal(0, 0.5, shape) for name, shape in SHAPES.items()}
    data = {name: rng.integers(11, size=(32, 3)) for name in ("tokens", "targets")}
    data["weight"] = rng.uniform(0.5, 2, 32)
    train, queries = rows(data, np.s_[:30]), rows(data, np.s_[30:])
    batches, weights = cut(train, 8), train["weight"]
    options = {"example_weights": lambda batch: batch["weight"], "factored": factored}

    def loss_fn(params, batch):
        return token_losses(params, batch).mean()

    def measure_fn(params, batch):
        return token_losses(params, batch)[:, -1].mean()

    options["fisher"] = attribution.fisher(loss_fn, params, batches, max_side=10, **options)
    assert options["fisher"].coarse == {
        "params['table']": "a side of 11 is longer than max_side=10"
    }

    grads = problems.gradients(loss_fn, params, train)
    whiten = problems.whitener(grads, weights, as_matrices, joint=50, max_side=10, table=0)
    z = np.array([whiten(g) for g in grads])
    asked = np.array([whiten(g) for g in problems.gradients(measure_fn, params, queries)])
    own = attribution.self_influence(loss_fn, params, batches, **options)
    scale = own[0] / (weights[0] * z[0] @ z[0])  # Tested below, against retraining.
    assert scale > 0
    assert_close(own, scale * weights * np.sum(z * z, 1), 1e-6)

    expected = scale * weights[:, None] * z @ asked.T
    scores = attribution.influence(loss_fn, params, batches, queries, measure_fn, **options)
    assert_close(scores, expected, 1e-6)
    index = attribution.index(loss_fn, params, batches, **options)
    assert_close(index.influence(queries, measure_fn), expected, 1e-5)

    shares = attribution.token_influence(
        token_losses, params, train, queries, measure_fn, **options
    )
    tokens = problems.gradients(token_losses, params, train)
    z = np.array([[whiten(rows(g, (0, t))) for t in range(3)] for g in tokens])
    assert_close(shares, scale * weights[:, None, None] * z @ asked.T, 1e-6)
    assert_close(shares.mean(1), scores, 1e-6)


def test_a_matrix_and_a_bias_as_the_definition_says(monkeypatch):
    monkeypatch.setattr(_fisher, "JOINT", 6)
    rng = np.random.default_rng(0)
    params = {"w": rng.normal(size=(5, 3)), "b": rng.normal(size=3)}
    train = {"x": rng.normal(1, 1, (16, 5)), "y": rng.normal(size=(16, 3))}
    errors = train["x"] @ params["w"] + params["b"] - train["y"]
    grads = [[np.outer(x, error), error[None]] for x, error in zip(train["x"], errors, strict=True)]
    z = np.array([*map(problems.whitener(grads, np.ones(16), list, joint=6), grads)])
    scores = attribution.influence(squares, params, cut(train, 6), train)
    assert_close(scores / scores[0, 0], z @ z.T / (z[0] @ z[0]))


def assert_predicts(scores, changes, correlation=0.97, factor=1.25):
    assert np.corrcoef(scores.ravel(), changes.ravel())[0, 1] > correlation
    assert 1 / factor < np.vdot(scores, changes) / np.vdot(scores, scores) < factor


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1e3, 1e-4])
def test_scores_are_the_rises_after_leaving_one_out_in_any_unit_of_the_loss(unit):
    _, train, queries = regression(size=500)
    train["weight"] = np.random.default_rng(1).uniform(0.5, 1.5, 500)
    params = problems.least_squares(train, train["weight"])

    def loss_fn(params, batch):
        return unit * squares(params, batch)

    without = [problems.least_squares(train, train["weight"] * row) for row in 1 - np.eye(500)]
    batches, options = cut(train, 128), {"example_weights": lambda batch: batch["weight"]}
    options["fisher"] = attribution.fisher(loss_fn, params, batches, **options)
    scores = attribution.influence(loss_fn, params, batches, queries, squares, **options)
    rises = np.array([errors(other, queries) for other in without]) - errors(params, queries)
    assert_predicts(scores, rises, correlation=0.95)
    own = np.diag([errors(other, train) for other in without]) - errors(params, train)
    scores = attribution.self_influence(loss_fn, params, batches, **options)
    assert_predicts(scores, unit * own, factor=1.4)  # The largest ones are beyond first order.

    x, asked = (np.c_[batch["x"], np.ones(len(batch["x"]))] for batch in (train, queries))
    solution = np.r_[params["w"], params["b"]]
    plain = np.outer(x @ solution - train["y"], asked @ solution - queries["y"]) * (x @ asked.T)
    assert np.corrcoef(plain.ravel(), rises.ravel())[0, 1] < 0.7


@pytest.mark.slow
@pytest.mark.parametrize("hidden, correlation, factor", [(0, 0.95, 1.2), (4, 0.7, 2)])
def test_scores_of_a_classifier_against_retraining(x64, hidden, correlation, factor):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(310, 5))
    data = {
        "x": x,
        "y": np.argmax(x[:, :3] + x[:, 3:4] * x[:, 2:] / 2 + rng.gumbel(size=(310, 3)), 1),
    }
    train, queries = rows(data, np.s_[:300]), rows(data, np.s_[300:])
    shapes = [(5, hidden), (hidden, 3)] if hidden else [(5, 3)]
    start, tree = jax.flatten_util.ravel_pytree([rng.normal(0, 0.3, shape) for shape in shapes])

    def losses(params, batch):
        x = jnp.tanh(batch["x"] @ params[0]) if hidden else batch["x"]
        errors = optax.softmax_cross_entropy_with_integer_labels(x @ params[-1], batch["y"])
        return errors + 0.005 * sum(jnp.sum(w**2) for w in params)

    def objective(flat, weights):
        return jnp.average(losses(tree(flat), train), weights=weights)

    @jax.jit
    def trained(flat, weights, steps):
        def descend(_, flat):
            return flat - jax.grad(objective)(flat, weights)

        return jax.lax.fori_loop(0, steps, descend, flat)

    best = trained(start, np.ones(300), 5000)
    assert np.abs(jax.grad(objective)(best, np.ones(300))).max() < 1e-6
    without = [tree(trained(best, weights, 500)) for weights in 1 - np.eye(300)[:60]]
    rises = np.array([losses(other, queries) - losses(tree(best), queries) for other in without])
    scores = attribution.influence(lambda *x: losses(*x).mean(), tree(best), [train], queries)
    assert_predicts(scores[:60], rises, correlation, factor)


@pytest.fixture(scope="module")
def plain():
    """The regression, its Fisher, and the scores that every other way to write it must give."""
    params, train, queries = regression()
    fisher = attribution.fisher(squares, params, [train])
    scores = attribution.influence(squares, params, [train], queries, fisher=fisher)
    return params, train, queries, fisher, scores


@pytest.mark.slow
def test_padding_and_what_is_not_finite_spoil_no_other_score(plain):
    params, train, queries, _, expected = plain
    dirty = {name: np.insert(x, [3, 3, 20], 1, axis=0) for name, x in train.items()}
    dirty["x"][3], dirty["y"][4], dirty["x"][22] = np.nan, np.inf, np.nan
    dirty["real"] = np.arange(43) != 22
    queries = {name: np.insert(x, 1, np.nan, axis=0) for name, x in queries.items()}
    with pytest.warns(RuntimeWarning) as caught:
        scores = attribution.influence(
            squares, params, cut(dirty, 16), queries, example_weights=lambda batch: batch["real"]
        )
    assert [str(x.message).split(" of the ", 1)[1] for x in caught] == [
        "examples: 3, 4. They are left out of the fit.",
        "queries: 1. Their scores are NaN.",
        "examples: 3, 4. Their scores are NaN.",
    ]
    assert np.isnan(scores[3:5]).all() and np.isnan(scores[:, 1]).all()
    scores = np.delete(scores, 1, axis=1)
    assert not scores[22].any()
    assert_close(np.delete(scores, [3, 4, 22], axis=0), expected)


@pytest.mark.slow
def test_reduction_is_taken_at_its_word(plain):
    params, train, queries, _, expected = plain

    def loss_fn(params, batch):
        return jnp.sum(errors(params, rows(batch, jnp.argsort(batch["y"]))))

    with pytest.raises(ValueError, match="reduction="):
        attribution.fisher(loss_fn, params, [train])
    assert_close(
        attribution.influence(loss_fn, params, [train], queries, reduction="sum"), expected
    )


def test_packed_documents_through_a_custom_derivative(plain):
    params, train, queries, fisher, expected = plain

    @jax.custom_vjp
    def square(x):
        return x * x

    square.defvjp(lambda x: (square(x), x), lambda x, cotangent: (2 * x * cotangent,))

    def losses_fn(params, batch):
        return square(batch["x"] @ params["w"] + params["b"] - batch["y"])

    packed = jax.tree.map(lambda x: x.reshape(10, 4, *x.shape[1:]), train)
    shares = attribution.token_influence(
        losses_fn, params, packed, queries, fisher=fisher, microbatch_size=4
    )
    assert_close(shares, expected.reshape(10, 4, 3))


@pytest.mark.slow
def test_under_a_token_mean_an_example_weighs_by_its_tokens():
    rng = np.random.default_rng(0)
    mask = np.arange(4) < rng.integers(0, 5, (61, 1))
    train, query = {"y": rng.normal(size=(61, 4)), "mask": mask}, np.full((1, 4), 2.0)

    def losses_fn(w, batch):
        return (batch["y"] - w) ** 2 * batch["mask"]

    def loss_fn(w, batch):
        return losses_fn(w, batch).sum() / batch["mask"].sum()

    def trained(kept):
        return train["y"][mask & kept[:, None]].mean(keepdims=True)

    best, queries = trained(np.ones(61, bool)), {"y": query, "mask": np.ones((1, 4), bool)}
    rises = [(trained(kept) - 2) ** 2 - (best - 2) ** 2 for kept in ~np.eye(61, dtype=bool)]
    batches = cut(train, 60)[::-1]  # The first holds one example.
    fisher = attribution.fisher(loss_fn, best, batches)
    scores = attribution.influence(loss_fn, best, [train], queries, fisher=fisher)
    assert_close(scores, np.array(rises), 0.05)
    shares = attribution.token_influence(losses_fn, best, train, queries, fisher=fisher)
    assert_close(shares.sum(1), scores)


@pytest.mark.slow
def test_tokens_fit_their_own_fisher_and_report_what_is_not_finite(plain):
    params, train, queries, _, expected = plain
    dirty = {name: np.insert(x, 40, np.nan, axis=0) for name, x in train.items()}
    with pytest.warns(RuntimeWarning, match="1 of the examples: 40"):
        shares = attribution.token_influence(errors, params, dirty, queries, keep_batch_dim=False)
    assert np.isnan(shares[40]).all()
    assert_close(shares[:40], expected)


def test_queries_that_do_not_fit_at_once_and_a_fisher_from_a_pickle(plain, monkeypatch):
    params, train, queries, fisher, expected = plain
    monkeypatch.setattr(_influence, "_QUERY_BYTES", 2 * 5 * 4)
    fisher = pickle.loads(pickle.dumps(fisher))
    scores = attribution.influence(squares, params, cut(train, 16)[1:], queries, fisher=fisher)
    assert_close(scores, expected[16:])


@pytest.mark.slow
def test_it_holds_few_batches_compiles_once_and_shows_a_bar(plain, capsys):
    params, train, queries, _, expected = plain
    alive, most, traces = [], [], []

    class Stream:
        def __iter__(self):
            for batch in cut(train, 3):
                batch = jax.tree.map(np.copy, batch)
                alive.append(weakref.ref(batch["x"]))
                most.append(sum(x() is not None for x in alive))
                yield batch

    def counted(params, batch):
        traces[-1] += 1
        return squares(params, batch)

    for batches in (cut(train, 4), Stream()):  # Only the second ends in a short batch.
        traces.append(0)
        assert_close(
            attribution.influence(counted, params, batches, rows(queries, [0, 1])), expected[:, :2]
        )
    assert max(most) <= 5 and traces[0] == traces[1]
    assert "Fitting, 2 of 2" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded_batches_and_parameters(plain, kind, monkeypatch):
    params, train, queries, _, expected = plain
    mesh = jax.make_mesh(
        (4,), ("data",), (jax.sharding.AxisType[kind],), devices=jax.devices("cpu")
    )
    split = jax.NamedSharding(mesh, jax.P("data"))
    batches = cut(train, 16)
    batches[:2] = jax.device_put(batches[:2], split)
    params = jax.device_put(
        params,
        {
            "w": split if kind == "Auto" else split.update(spec=jax.P()),
            "b": split.update(spec=jax.P()),
        },
    )
    run, spread = attribution._model.Model._run, []

    def watched(self, fn, operands, batch):
        result = run(self, fn, operands, batch)
        if fn and len(batch.weights) == 16:
            spread.append(result[0][1][1].sharding.shard_shape((16,)))
        return result

    monkeypatch.setattr(attribution._model.Model, "_run", watched)
    with jax.set_mesh(mesh):
        options = {"fisher": attribution.fisher(squares, params, batches)}
        assert_close(attribution.influence(squares, params, batches, queries, **options), expected)
        assert_close(
            attribution.index(squares, params, batches, **options).influence(queries), expected
        )
        shares = attribution.token_influence(errors, params, batches[0], queries, **options)
    assert_close(shares, expected[:16])
    assert set(spread) == {(4,)}


@pytest.mark.slow
def test_other_conventions_and_leaves_that_do_not_count(plain):
    params, train, queries, _, expected = plain
    more = params | {"frozen": np.ones(4), "order": np.arange(4), "unused": np.ones((2, 2))}

    def loss_fn(p, x, y, key):
        assert x.ndim == 1 and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        return squares(p, {"x": x[p["order"]] * p["frozen"], "y": y}), {"aux": y}

    train, queries = (
        (x["x"], x["y"], jax.random.split(jax.random.key(0), len(x["y"]))) for x in (train, queries)
    )
    batches = cut(train, 16)
    options = {"has_aux": True, "batch_argnums": (1, 2, 3), "keep_batch_dim": False}
    mask = {name: name != "frozen" for name in more}
    fisher = attribution.fisher(loss_fn, more, batches, mask=mask, microbatch_size=5, **options)
    assert str(fisher).splitlines() == [
        "Fisher(leaves=3, examples=40)",
        "  Uses the Hessian, since params is at a convex minimum.",
        "  Treats params['unused'] more coarsely: no example has a gradient for it.",
        "  Treats params['order'] more coarsely: it is not floating, so it has no gradient.",
    ]
    scores = attribution.influence(loss_fn, more, batches, queries, fisher=fisher, **options)
    assert_close(scores, expected)


@pytest.mark.slow
@pytest.mark.parametrize("damping", [None, 0.1])
def test_a_leaf_whose_gradient_is_only_rounding_adds_no_noise(damping):
    rng = np.random.default_rng(0)
    train = {"x": rng.normal(size=(200, 3)), "y": rng.integers(3, size=200)}
    params = {"w": 0.1 * rng.normal(size=(3, 3)), "shift": rng.normal(size=3)}

    def loss_fn(p, batch):  # As a key's bias does in attention, this shifts all the logits alike.
        logits = batch["x"] @ p["w"] + (batch["x"] @ p["shift"])[:, None]
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()

    def scores(mask):
        fisher = attribution.fisher(loss_fn, params, [train], damping=damping, mask=mask)
        return attribution.self_influence(loss_fn, params, [train], fisher=fisher)

    with_it, without = scores(None), scores({"w": True, "shift": False})
    assert_close(with_it, without, 0.03 if damping else 1e-3)


@pytest.mark.slow
def test_complex_parameters_count_as_their_two_parts(plain):
    params, train, queries, *_ = plain
    parts = {"b": params["b"], "re": params["w"][:2], "im": params["w"][2:]}

    def of_parts(p, batch):
        return squares({"w": jnp.r_[p["re"], p["im"]], "b": p["b"]}, batch)

    def of_complex(p, batch):
        return of_parts({"re": p["z"].real, "im": p["z"].imag, "b": p["b"]}, batch)

    joined = {"b": parts["b"], "z": parts["re"] + 1j * parts["im"]}
    expected = attribution.influence(of_parts, parts, [train], queries)
    assert_close(attribution.influence(of_complex, joined, [train], queries), expected)


@pytest.mark.slow
def test_bfloat16_parameters(plain):
    params, train, queries, _, expected = plain
    params = jax.tree.map(lambda x: jnp.asarray(x, jnp.bfloat16), params)
    scores = attribution.influence(squares, params, [train], queries)
    assert scores.dtype == np.float32
    assert_close(scores, expected, 0.15)


@pytest.mark.slow
def test_nnx_and_equinox_models(plain, tmp_path):
    import equinox as eqx
    from flax import nnx

    params, train, queries, _, expected = plain

    class Linear(nnx.Module):
        def __init__(self):
            self.w, self.b = (nnx.LoRAParam(jnp.asarray(params[name])) for name in "wb")
            self.gain, self.mean = nnx.Param(jnp.ones(4)), nnx.BatchStat(jnp.zeros(4))
            self.dropout = nnx.Dropout(0.5, deterministic=True, rngs=nnx.Rngs(0))

    def loss_fn(model, batch):
        x = model.dropout(batch["x"] * model.gain - model.mean)
        return jnp.mean((x @ model.w[...] + model.b - batch["y"]) ** 2)

    model = Linear()
    attribution.index(loss_fn, model, [train], wrt=nnx.LoRAParam, path=tmp_path)
    assert_close(
        attribution.index(loss_fn, model, None, path=tmp_path).influence(queries), expected
    )
    model.mean[...] += 1
    with pytest.raises(ValueError, match="other parameters"):
        attribution.index(loss_fn, model, None, path=tmp_path)

    class Affine(eqx.Module):
        w: jax.Array
        b: jax.Array
        loss: object

    model = Affine(jnp.asarray(params["w"]), jnp.asarray(params["b"]), squares)
    scores = attribution.influence(
        lambda m, batch: m.loss({"w": m.w, "b": m.b}, batch), model, [train], queries
    )
    assert_close(scores, expected)


@pytest.mark.slow
def test_an_ensemble_is_the_mean_over_copies_whose_loss_is_a_little_higher(plain, monkeypatch):
    params, train, queries, *_ = plain
    fit, copies = _fisher.fit, []

    def influence(params, **options):
        fisher = attribution.fisher(squares, params, [train], damping=0.1)
        copies.clear()
        return attribution.influence(squares, params, [train], queries, fisher=fisher, **options)

    def watched(model, *args):
        copies.append({name: model.arrays[f"params['{name}']"] for name in "wb"})
        return fit(model, *args)

    with monkeypatch.context() as patch:
        patch.setattr(_fisher, "fit", watched)
        scores = influence(params, ensemble=3)
    rises = [squares(x, train) / squares(params, train) for x in copies]
    assert rises == pytest.approx([1, 1.12, 1.12], abs=1e-3)
    assert_close(copies[1]["w"] + copies[2]["w"], 2 * params["w"])
    assert_close(scores, np.mean([influence(x) for x in list(copies)], axis=0))


@pytest.mark.slow
def test_losses_without_a_curvature(plain):
    params, train, *_ = plain
    with pytest.warns(RuntimeWarning, match="scale is arbitrary"):
        scores = attribution.self_influence(lambda *x: -squares(*x), params, [train])
    assert (scores > 0).all()
    with pytest.raises(ValueError, match="no curvature to fit"):
        attribution.fisher(lambda *x: 0 * squares(*x), params, [train])
    with pytest.raises(ValueError, match="No example has a finite gradient"):
        attribution.fisher(squares, params, [train | {"y": np.full(40, np.nan)}])


class Shuffled:
    def __init__(self, train):
        self.train, self.rng = train, np.random.default_rng(0)

    def __iter__(self):
        yield rows(self.train, self.rng.permutation(40))


MISTAKES = {
    "read only once": lambda train: {"batches": iter([train])},
    "pass \\[batch\\]": lambda train: {"batches": train},
    "collection of batches": lambda train: {"batches": (train["x"], train["y"])},
    "share a leading example axis, but batches\\[0\\]": lambda train: {
        "batches": [train | {"y": train["y"][1:]}]
    },
    "no example of positive weight": lambda train: {"batches": []},
    "same order on every pass": lambda train: {"batches": Shuffled(train), "fisher": None},
    "share a leading example axis, but queries": lambda train: {
        "queries": rows(train, 0) | {"z": np.ones(2)}
    },
    "queries holds no example": lambda train: {"queries": rows(train, np.s_[:0])},
    "measure_fn must return a real floating scalar": lambda train: {"measure_fn": errors},
    "other parameters": lambda train: {"params": {"w": np.ones(4), "b": 0.0}},
    "another mask": lambda train: {"mask": {"w": True, "b": False}},
    "two passes differed": lambda train: {"batches": Shuffled(train)},
    "queries must give the same examples": lambda train: {"queries": Shuffled(train)},
    "reduction must be None": lambda train: {"reduction": "max"},
    "fisher must be a Fisher": lambda train: {"fisher": True},
    "no option damping .* to attribution.fisher": lambda train: {"damping": 0.1},
    "batch_argnums must name": lambda train: {"batch_argnums": 2},
    "ensemble must lie in": lambda train: {"ensemble": 0},
    "finite and not negative": lambda train: {"example_weights": lambda batch: batch["y"]},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(plain, message):
    params, train, queries, fisher, _ = plain
    arguments = {"params": params, "batches": [train], "queries": queries, "fisher": fisher}
    with pytest.raises((TypeError, ValueError), match=message):
        attribution.influence(squares, **arguments | MISTAKES[message](train))


def test_the_datamodeling_score_is_spearmans_correlation():
    from scipy.stats import spearmanr

    rng = np.random.default_rng(0)
    scores, subsets = rng.integers(-2, 3, (9, 4)), rng.random((30, 9)) < 0.5
    outcomes = (rng.normal(size=(30, 4)) - subsets @ scores).round()
    expected = [spearmanr(-(subsets @ scores)[:, q], outcomes[:, q])[0] for q in range(4)]
    assert attribution.datamodeling_score(scores, subsets, outcomes) == pytest.approx(
        np.mean(expected)
    )
    scores[:, 0], outcomes[:, 1] = (
        0,
        7,
    )  # The first predicts nothing; the second cannot be predicted.
    score = attribution.datamodeling_score(scores, subsets, outcomes)
    assert score == pytest.approx(sum(expected[2:]) / 3)
    for message, arguments in {
        "shapes": (scores.T, subsets, outcomes),
        "boolean": (scores, 2 * subsets, outcomes),
        "not finite": (scores * np.nan, subsets, outcomes),
        "same for every subset": (scores, subsets, 0 * outcomes),
    }.items():
        with pytest.raises(ValueError, match=message):
            attribution.datamodeling_score(*arguments)
