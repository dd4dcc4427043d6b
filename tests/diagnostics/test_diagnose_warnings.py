"""Each warning fires on its fault, and on nothing that merely resembles it."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers.device_layouts import make_mesh

from optax_sam import diagnose

N = 8  # The batch size, and on purpose every width and sequence length too.


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


X, Y, W = normal(N, N), normal(N, seed=1), normal(N, N, seed=2) / 3
TOKENS = np.random.default_rng(0).integers(1, N, (N, N)) * np.tri(N, dtype=int)
KEY, RAW_KEY = jax.random.key(0), jax.random.PRNGKey(0)


def initialise(model, *args):
    """Random variables of the right shapes, without compiling the initialisers."""
    shapes, treedef = jax.tree.flatten(jax.eval_shape(model.init, KEY, *args))
    return treedef.unflatten([normal(*x.shape, seed=i) / 3 for i, x in enumerate(shapes)])


def assert_warns(report, *phrases):
    assert len(report.warnings) == len(phrases), report
    for phrase, warning in zip(phrases, report.warnings, strict=True):
        assert phrase in warning


def assert_healthy(report):
    assert report.ok and not report.skipped, report


def column(w, x):
    return x @ w[:, :1]


BROADCASTS = {
    "column prediction": lambda w, x, y: jnp.mean((column(w, x) - y) ** 2),
    "column target": lambda w, x, y: jnp.mean((y[:, None] - x @ w[0]) ** 2),
    "captured data": lambda w, x, y: jnp.mean((column(w, X) - Y) ** 2),
    "cross-entropy": lambda w, x, y: optax.sigmoid_binary_cross_entropy(column(w, x), y).mean(),
    "mask": lambda w, x, y: jnp.where(y > 0, column(w, x) ** 2, 0).mean(),
    "inside jit": jax.jit(lambda w, x, y: jnp.vdot(*[column(w, x) - y] * 2)),
    "bootstrapped target": lambda w, x, y: jnp.mean(
        (column(w, x) - jax.lax.stop_gradient(y + x @ w[0])) ** 2
    ),
}


@pytest.mark.parametrize("case", BROADCASTS)
def test_broadcast_of_a_column_against_a_vector(case):
    report = diagnose(BROADCASTS[case], W, X, Y)
    assert_warns(report, "(8, 1) is broadcast against one of shape (8,)")


def test_the_broadcast_warning_gives_the_line():
    (warning,) = diagnose(BROADCASTS["column prediction"], W, X, Y).warnings
    assert f"{__file__}:{BROADCASTS['column prediction'].__code__.co_firstlineno}" in warning


def token_mean(w, tokens, _):
    losses = optax.softmax_cross_entropy_with_integer_labels(w[tokens] @ w, tokens)
    return jnp.sum(losses * (tokens > 0)) / jnp.sum(tokens > 0)


def dropped(w, x, key):
    return jnp.mean((x * jax.random.bernoulli(key, 0.5, x.shape) @ w) ** 2)


HEALTHY = {
    "layer on one feature": (lambda w, x, y: jnp.mean(jnp.tanh(x[:, :1] * w[0])), X, Y),
    "fixed features": (lambda w, x, y: jnp.mean(jnp.sin(column(w, x) * Y) @ w), X, Y),
    "sum and penalty": (lambda w, x, y: jnp.sum((x @ w[0] - y) ** 2) + jnp.sum(w**2), X, Y),
    "token-weighted mean": (token_mean, TOKENS, None),
    "raw key, passed first": (lambda w, key, x: dropped(w, x, key), RAW_KEY, X),
    "captured key for aux only": (
        lambda w, x, _: (jnp.mean((x @ w) ** 2), jax.random.normal(KEY)),
        X,
        None,
    ),
}


@pytest.mark.parametrize("case", HEALTHY)
def test_lookalikes_draw_no_warning(case):
    loss_fn, *args = HEALTHY[case]
    assert_healthy(diagnose(loss_fn, W, *args))


DEPENDENT = {
    "contrastive": lambda w, x: -jnp.trace(jax.nn.log_softmax(x @ w @ x.T)) / len(x),
    "pairwise": lambda w, x: jnp.mean(jax.nn.softplus(column(w, x) - x @ w[:, 0])),
    "standardised": lambda w, x: jnp.mean(jnp.tanh(jax.nn.standardize(x @ w, axis=0) + 1)),
}


@pytest.mark.parametrize(
    ("case", "size"), [("contrastive", 2), ("pairwise", N), ("standardised", 2048)]
)
def test_examples_that_interact(case, size):
    assert_warns(diagnose(DEPENDENT[case], W, normal(size, N)), "not independent")


def test_batch_argnums_chooses_the_axis_that_is_tested():
    def loss_fn(w, mixer, x):
        return jnp.mean(jnp.tanh(x @ mixer @ w))

    assert "batch_argnums=2" in diagnose(loss_fn, W, W, X).notes[0]
    assert_healthy(diagnose(loss_fn, W, W, X, batch_argnums=2))


def test_explicitly_sharded_batch():
    mesh = make_mesh(jax.sharding.AxisType.Explicit)
    with jax.set_mesh(mesh):
        x = jax.device_put(X, jax.P("data"))
        assert_healthy(diagnose(lambda w, x: jnp.mean(jnp.tanh(x @ w)), W, x))


def test_a_key_in_a_closure_is_no_fault():
    assert_healthy(diagnose(lambda w, x: dropped(w, x, KEY), W, X))


def test_reduction_vouches_for_the_examples():
    report = diagnose(DEPENDENT["pairwise"], W, X, reduction="mean")
    assert report.ok
    assert "reduction says so" in report.skipped[0]
    with pytest.raises(ValueError, match="reduction must be"):
        diagnose(DEPENDENT["pairwise"], W, X, reduction="max")


def test_precision_is_judged_by_what_rounding_does():
    def loss_fn(w):
        return jnp.sum(w.astype(jnp.float32))

    # Each entry should move by rho / 32, and bfloat16 steps by 1 / 128 above 1.
    coarse = np.ones(1024, jnp.bfloat16)
    assert_warns(diagnose(loss_fn, coarse), "leaves 100% of the weights unmoved")
    assert diagnose(loss_fn, coarse, rho=0.25).ok
    assert diagnose(loss_fn, np.ones(1024, np.float32)).ok
    assert_warns(diagnose(loss_fn, np.full(1024, 1e6, np.float32)), "Raise rho")


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        mask = nn.make_causal_mask(tokens)
        x = nn.Embed(N, N)(tokens) + self.param("positions", nn.initializers.zeros, (N, N))
        attention = nn.MultiHeadDotProductAttention(2, dropout_rate=0.1, deterministic=False)
        x = x + attention(nn.LayerNorm()(x), mask=mask)
        return nn.Dense(N)(nn.LayerNorm()(x))


@pytest.mark.slow
def test_causal_transformer_with_dropout_and_padding():
    def loss_fn(params, tokens, key):
        logits = Transformer().apply(params, tokens, rngs={"dropout": key})
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens)
        return jnp.mean(losses, where=tokens > 0)

    assert_healthy(diagnose(loss_fn, initialise(Transformer(), TOKENS), TOKENS, KEY))


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.relu(nn.BatchNorm(not train)(nn.Conv(N, (2, 2), use_bias=False)(x)))
        return nn.Dense(N)(nn.LayerNorm()(x.mean((1, 2))))


@pytest.mark.slow
@pytest.mark.parametrize("train", [False, True])
def test_batch_norm_mixes_examples_in_training_only(train):
    def loss_fn(params, stats, x, train):
        variables = {"params": params, "batch_stats": stats}
        y, updates = CNN().apply(variables, x, train, mutable="batch_stats")
        return jnp.mean(y**2), updates

    x = normal(N, 3, 3, 1)
    variables = initialise(nn.Sequential([lambda x: (x, False), CNN(name="cnn")]), x)
    params, stats = (next(iter(variables[name].values())) for name in ("params", "batch_stats"))
    report = diagnose(loss_fn, params, jax.tree.map(np.abs, stats), x, train)
    assert_warns(report, "not independent") if train else assert_healthy(report)


class Frozen(nnx.Param):
    pass


class Net(nnx.Module):
    def __init__(self):
        self.w, self.spare = nnx.Param(jnp.asarray(W)), Frozen(jnp.asarray(Y))
        self.norm = nnx.BatchNorm(N, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.2, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return jnp.mean(jnp.tanh(self.dropout(self.norm(x @ self.w[...])) + 1))


@pytest.mark.slow
def test_nnx_model_is_examined_and_left_unchanged():
    model = Net()
    report = diagnose(Net.__call__, model, X)
    assert report.reasons == {"['spare']": "unused"}
    assert_warns(report, "not independent")
    assert model.dropout.rngs.count[...] == 0
    np.testing.assert_array_equal(model.norm.mean[...], 0)

    model.norm.use_running_average = True
    assert_healthy(diagnose(Net.__call__, model, X, wrt=nnx.All(nnx.Param, nnx.Not(Frozen))))
