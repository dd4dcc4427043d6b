"""At a convex minimum, scores are the changes after refitting. Elsewhere the covariance is kept."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
from helpers.attribution_problems import assert_refits, cut, rows
from helpers.long_tail import slow

from optax_sam import attribution
from optax_sam.attribution import _index

HESSIAN = "the Hessian, since params is at a convex minimum"
COUNT, QUERIES = 400, 20


# Each family gives the losses, and their first and second derivatives in the outputs z.
def squared(z, y, xp=np):
    return ((z - y) ** 2).sum(1), 2 * (z - y), 2 * np.eye(z.shape[1])[None]


def softmax(z, y, xp=np):
    logs = (jax.nn if xp is jnp else scipy.special).log_softmax(z, axis=1)
    p = xp.exp(logs)
    return -(y * logs).sum(1), p - y, p[:, None] * (np.eye(z.shape[1]) - p[:, :, None])


def poisson(z, y, xp=np):
    return (xp.exp(z) - y * z).sum(1), xp.exp(z) - y, xp.exp(z)[:, None]


def huber(z, y, xp=np):
    clipped = xp.clip(z - y, -2, 2)
    return (clipped * (z - y - clipped / 2)).sum(1), clipped, (abs(z - y) < 2)[:, None]


def cauchy(z, y, xp=np):
    r = (z - y) / 2
    second = (1 - r**2) / (1 + r**2) ** 2 / 2
    return xp.log1p(r**2).sum(1), r / (1 + r**2), second[:, None]


class Linear:
    """A model that is linear in `w`, refitted without each example in NumPy's float64."""

    def __init__(self, family, x, y, weights=1.0, penalty=0.0):
        self.family, self.penalty = family, penalty
        x, y, c = np.float32(x), np.float32(y), np.float32(weights * np.ones(len(x)))
        data = {"x": x, "y": y, "c": c}
        self.train, self.queries = rows(data, np.s_[:COUNT]), rows(data, np.s_[COUNT:])
        self.batches, x = cut(self.train, 128), x.astype(float)

        def gradient(w, share):
            return x.T @ (share[:, None] * family(x @ w, y)[1]) + 2 * penalty * w

        def losses(w):
            return c * family(x @ w, y)[0] + penalty * np.sum(w**2)

        kept = np.arange(len(x)) < COUNT
        w = np.zeros((x.shape[1], y.shape[1]))
        if family is not softmax:  # Newton's method needs a good start.
            w = np.linalg.lstsq(x, np.log1p(y) if family is poisson else np.clip(y, -8, 8))[0]
        for _ in range(7):
            second = (c * kept / COUNT)[:, None, None] * family(x @ w, y)[2]
            hessian = np.tensordot(x, np.einsum("ib,icd->icbd", x, second), (0, 0))
            hessian = hessian.reshape(w.size, -1) + 2 * penalty * np.eye(w.size)
            inverse = np.linalg.inv(hessian + 1e-13 * np.diag(np.diag(hessian)))
            w = w - (inverse @ gradient(w, c * kept / COUNT).ravel()).reshape(w.shape)

        def without(i):
            share, other = c * (kept & (np.arange(len(x)) != i)) / (COUNT - 1), w
            for _ in range(4):
                other = other - (inverse @ gradient(other, share).ravel()).reshape(w.shape)
            return losses(other) - losses(w)

        changes = np.array([without(i) for i in range(COUNT)])
        self.w, self.changes, self.own = np.float32(w), changes[:, COUNT:], np.diag(changes)

    def losses_fn(self, w, batch):
        losses = batch["c"] * self.family(batch["x"] @ w, batch["y"], jnp)[0]
        return losses + self.penalty * jnp.sum(w**2)

    def loss_fn(self, w, batch):
        return self.losses_fn(w, batch).mean()


def normal(columns, seed=0):
    return np.random.default_rng(seed).normal(size=(COUNT + QUERIES, columns))


def labels(logits):
    return np.eye(logits.shape[1])[(logits + normal(logits.shape[1], 2)).argmax(1)]


X, NOISE, ONES = normal(4), normal(2, 1), np.ones((COUNT + QUERIES, 1))
Y, CLASSES, GRID = (
    X[:, :1] - X[:, 1:2] + NOISE[:, :1],
    labels(X[:, :3]),
    scipy.special.ndtr(X[:, 0]),
)
OUTLIER = 100.0 * (np.arange(len(X)) == 5)[:, None]
PROBLEMS = {
    "targets with unlike noise": lambda: Linear(squared, X, X[:, :2] + NOISE * [1, 10]),
    "one outlier": lambda: Linear(squared, X, Y + OUTLIER),
    "class weights": lambda: Linear(softmax, np.c_[X, ONES], CLASSES, CLASSES @ [1, 1, 8]),
    "years, and columns in other units": lambda: Linear(
        squared, np.c_[X * [1e-5, 1, 1e4, 2] + [0, 0, 0, 2020], ONES], Y
    ),
    "noise that grows with a column": lambda: Linear(squared, X, Y + NOISE[:, 1:] * X[:, 2:3] ** 2),
    "a polynomial": lambda: Linear(squared, GRID[:, None] ** np.arange(7), Y),
    "one-hot columns beside a bias": lambda: Linear(squared, np.c_[CLASSES, X, ONES], Y),
    "counts": lambda: Linear(poisson, np.c_[X, ONES], np.round(np.exp(Y / 2 + 2))),
    "Huber's loss with an outlier": lambda: Linear(huber, X, Y + 10 * OUTLIER),
    "a loss that is convex only near its minimum": lambda: Linear(cauchy, X, Y + OUTLIER),
    "a tiny noise": lambda: Linear(squared, X, X[:, :1] + 1e-3 * NOISE[:, :1]),
}
QUICK = ("class weights", "years, and columns in other units")


@pytest.mark.parametrize("name", [x if x in QUICK else slow(x) for x in list(PROBLEMS)[1:]])
def test_scores_are_the_changes_after_refitting(name):
    p = PROBLEMS[name]()
    fisher = attribution.fisher(p.loss_fn, p.w, p.batches)
    assert fisher.curvature == HESSIAN
    assert_refits(
        attribution.influence(p.loss_fn, p.w, p.batches, p.queries, fisher=fisher), p.changes
    )


@pytest.mark.slow
def test_every_function_uses_the_hessian_unless_damping_is_given():
    p = PROBLEMS["targets with unlike noise"]()
    problem = p.loss_fn, p.w, p.batches
    fisher = pickle.loads(pickle.dumps(attribution.fisher(*problem)))
    assert_refits(attribution.influence(*problem, p.queries, fisher=fisher), p.changes)
    assert_refits(attribution.index(*problem, fisher=fisher).influence(p.queries), p.changes)
    assert_refits(attribution.self_influence(*problem, fisher=fisher)[:, None], p.own[:, None])
    shares = attribution.token_influence(p.losses_fn, p.w, p.train, p.queries, fisher=fisher)
    assert_refits(shares, p.changes)


@pytest.mark.slow
def test_damping_asks_for_the_covariance_and_an_ensemble_changes_nothing():
    p = PROBLEMS["targets with unlike noise"]()
    problem = p.loss_fn, p.w, p.batches
    assert_refits(attribution.influence(*problem, p.queries, ensemble=3), p.changes, 0.999)
    fisher = attribution.fisher(*problem, damping=0.1)
    assert fisher.curvature == "the gradients' covariance, since damping=0.1 was given"
    with pytest.raises(AssertionError):
        assert_refits(attribution.influence(*problem, p.queries, fisher=fisher), p.changes)


@pytest.mark.slow
def test_a_wide_probe_on_a_frozen_network_and_its_index():
    """It has more parameters than examples, and than an index has numbers by default."""
    hidden = np.float32(np.random.default_rng(3).normal(size=(4, 350)) / 20)
    p = Linear(softmax, np.maximum(X @ hidden, 0), CLASSES, CLASSES @ [1, 1, 8], penalty=1e-3)
    params, data = {"hidden": hidden, "out": p.w}, np.float32(X)
    batches, queries = cut(p.train | {"x": data[:COUNT]}, 128), p.queries | {"x": data[COUNT:]}

    def loss_fn(params, batch):
        return p.loss_fn(params["out"], batch | {"x": jax.nn.relu(batch["x"] @ params["hidden"])})

    index = attribution.index(loss_fn, params, batches, mask={"hidden": False, "out": True})
    assert index.vectors.shape == (COUNT, 1050)
    assert_refits(index.influence(queries), p.changes)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "size"), [((2, 3, 2), 4), ((12, 10, 10), None)])
def test_the_index_of_a_stack_of_linear_models(shape, size):
    """The Hessian takes the leaf as one vector, and the covariance as a stack of matrices."""
    rng, (models, inputs, outputs) = np.random.default_rng(0), shape
    x = np.float32(rng.normal(size=(64, models, inputs)))
    y = np.float32(rng.normal(size=(64, models, outputs)))
    covariances = np.einsum("bgi,bgj->gij", x, x, dtype=float)
    w = np.linalg.solve(covariances, np.einsum("bgi,bgo->gio", x, y, dtype=float))

    def loss_fn(w, batch):
        return jnp.mean((jnp.einsum("bgi,gio->bgo", batch["x"], w) - batch["y"]) ** 2)

    errors = np.einsum("bgi,gio->bgo", x, w) - y
    kernel = np.einsum("agi,gij,bgj->abg", x, np.linalg.inv(covariances), x)
    expected = 2 * np.einsum("abg,ago,bgo->ab", kernel, errors, errors) / (models * outputs)
    batch = {"x": x, "y": y}
    scores = attribution.index(loss_fn, np.float32(w), [batch], size=size).influence(batch)
    if size is None:
        np.testing.assert_allclose(scores, expected, atol=1e-3 * expected.max())
    else:  # It keeps a projection onto `size` directions, which can only lower a self-influence.
        assert np.linalg.matrix_rank(scores, tol=1e-4) == size
        assert np.linalg.eigvalsh(expected - scores).min() > -1e-3 * expected.max()


@pytest.mark.slow
def test_a_short_index_of_data_that_is_sorted_by_source(monkeypatch):
    """Each source spans 6 of 48 directions, and has batches of its own."""
    monkeypatch.setattr(_index, "SIZE", 8)  # So that the sample is not all the data.
    is_used = np.arange(12) // 6 == (np.arange(len(X)) >= 256)[:, None]
    p = Linear(squared, np.round(3 * normal(12, 4) * is_used) @ np.round(normal(48, 5)[:12]), Y)
    index = attribution.index(p.loss_fn, p.w, p.batches, size=16)
    assert_refits(index.influence(p.queries), p.changes)


@pytest.mark.slow
def test_a_hessian_too_large_to_form_is_solved_with_or_the_user_is_told():
    p = PROBLEMS["class weights"]()
    problem = p.loss_fn, p.w, p.batches
    fisher = attribution.fisher(*problem, max_side=4)
    assert fisher.curvature.startswith(HESSIAN) and fisher.curvature.endswith("max_side=5")
    assert_refits(attribution.influence(*problem, p.queries, fisher=fisher), p.changes)
    assert_refits(attribution.self_influence(*problem, fisher=fisher)[:, None], p.own[:, None])
    with pytest.warns(RuntimeWarning, match="Fit fisher with max_side=5"):
        attribution.index(*problem, fisher=fisher)
    with pytest.warns(RuntimeWarning, match="Fit fisher with max_side=5"):
        attribution.influence(p.loss_fn, p.w, p.batches[:1], p.queries, fisher=fisher)
    far = attribution.fisher(p.loss_fn, 0 * p.w, p.batches, max_side=4)
    assert "not at a minimum" in far.curvature


@pytest.mark.slow
def test_a_probe_that_adam_left_near_its_minimum():
    p, optimizer = PROBLEMS["class weights"](), optax.adam(0.05)

    def step(carry, chosen):
        grads = jax.grad(p.loss_fn)(carry[0], rows(jax.device_put(p.train), chosen))
        updates, state = optimizer.update(grads, carry[1])
        return (carry[0] + updates, state), None

    order = np.random.default_rng(0).integers(COUNT, size=(400, 100))
    (w, _), _ = jax.lax.scan(step, (0 * p.w, optimizer.init(p.w)), order)
    assert attribution.fisher(p.loss_fn, w, p.batches).curvature == HESSIAN


def network(activation):
    def loss_fn(params, batch):
        return jnp.mean((activation(batch["x"] @ params[0]) @ params[1] - batch["y"]) ** 2)

    rng = np.random.default_rng(0)
    return loss_fn, [rng.normal(0, 0.5, shape) for shape in ((4, 8), (8, 1))]


@jax.custom_vjp
def kernel(x):
    return x**2


def kernel_backward(x, cotangent):
    return (jax.pure_callback(lambda x: 2 * x, x, x, vmap_method="expand_dims") * cotangent,)


kernel.defvjp(lambda x: (x**2, x), kernel_backward)
BEST = np.linalg.lstsq(X, Y)[0]


@pytest.mark.parametrize(
    "reason, loss_fn, params",
    [
        ("curves downwards", *network(jnp.tanh)),
        slow("has kinks", *network(jax.nn.relu)),
        slow("has kinks", lambda w, b: abs(b["x"] @ w - b["y"]).mean() + (w**2).sum() / 100, BEST),
        slow("not at a minimum", lambda w, b: jnp.mean((b["x"] @ w - b["y"]) ** 2), BEST / 2),
        slow("second derivative", lambda w, b: kernel(b["x"] @ w - b["y"]).mean(), BEST),
    ],
)
def test_elsewhere_the_covariance_is_kept_and_the_reason_printed(reason, loss_fn, params):
    used = str(attribution.fisher(loss_fn, params, [{"x": X, "y": Y}])).splitlines()[1]
    assert used.startswith("  Uses the gradients' covariance, since") and reason in used
