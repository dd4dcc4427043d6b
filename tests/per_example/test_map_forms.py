"""The ways in which people write norms, scalings, inner products and projections stay factored."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers.compare import assert_leaves_close

import optax_sam

LAYERS, ROWS, COLUMNS = 2, 48, 40


def normal(*shape):
    return np.float32(np.random.default_rng(shape).normal(size=shape))


V, MANY = normal(ROWS, COLUMNS), normal(3, ROWS, COLUMNS)
D, P, Q = 1 + V[::-1] ** 2, normal(ROWS, 12), normal(COLUMNS, 10)
STACKED = normal(LAYERS, ROWS, COLUMNS)
norm = jnp.linalg.norm

NORMS = [
    norm,
    lambda g: norm(g.ravel()),
    lambda g: norm(g, "fro"),
    lambda g: jnp.sum(g**2),
    lambda g: jnp.sum(g**2.0),
    lambda g: jnp.mean(jnp.square(g), keepdims=True),
    lambda g: jnp.sum(jnp.abs(g) ** 2),
    optax.tree.norm,
    lambda g: jnp.vdot(g, g),
    lambda g: optax.tree.vdot(g, g),
    lambda g: jnp.einsum("ij,ij->", g, g.conj()),
]
INNER_PRODUCTS = [
    lambda g: jnp.sum(g * V),
    lambda g: jnp.vdot(V, g),
    lambda g: optax.tree.vdot(g, V),
    lambda g: jnp.einsum("ij,ji", g, V.T),
    lambda g: jnp.sum(g * V / D),
    lambda g: jnp.vdot(g / jnp.sqrt(D), V),
    lambda g: optax.tree.vdot(V, D * g),
    lambda g: jnp.einsum("ij,ij,ij->", g, D, V),
    lambda g: jnp.sum(g * D[0] * V - 2 * (g * V) + g**2),
    lambda g: jnp.einsum("nij,ij->n", MANY, g * D),
    lambda g: jnp.sum(MANY * g, axis=(1, 2)),
    lambda g: jax.vmap(lambda v: optax.tree.vdot(g / D, v))(MANY),
    lambda g: jax.vmap(lambda v: jnp.sum(g * D * v))(MANY),
    lambda g: jnp.vdot(g / norm(g), V) + norm(g),
]
# Under `vmap`, JAX 0.12 broadcasts the real and imaginary parts on their own, which is dense.
OF_COMPLEX = INNER_PRODUCTS[:12] + INNER_PRODUCTS[13:]
PROJECTIONS = [
    lambda g: P.T @ g @ Q,
    lambda g: P.T @ (g @ Q),
    lambda g: jnp.einsum("pr,pq,qs->sr", P, g, Q),
    lambda g: norm(Q.T @ g.T @ P),
    lambda g: jnp.einsum("abq,br->raq", g.reshape(4, 12, -1), P[:12]),
]
COVARIANCES = [
    lambda g: g @ g.conj().mT,
    lambda g: g.conj().mT @ g,
    lambda g: jnp.einsum("...pq,...pr->rq", g, g),
    lambda g: g @ (P.T @ g).mT,
    lambda g: (g @ g.mT) / jnp.sum(g**2),
]
SCALINGS = [
    lambda g: g / jnp.maximum(norm(g), 30),
    lambda g: g * jnp.tanh(norm(g) / 30) + g / norm(g) ** 2,
    lambda g: jnp.where(norm(g) > 30, g / norm(g) * 30, g),
    lambda g: jnp.where(norm(g) > 30, 0, g),
    lambda g: optax.clip_by_global_norm(30.0).update(g, None)[0],
    lambda g: g - jnp.vdot(V, g) * V,
    lambda g: P @ (P.T @ g @ Q) @ Q.T,
]
SQUARES = [
    lambda g: jnp.vdot(g, g / D),
    lambda g: norm(g * D),
    lambda g: jnp.sum(D * g**2),
    lambda g: g**2,
    lambda g: jnp.abs(g) ** 2,
]
BY_LAYER = [
    lambda g: jnp.sum(g**2, axis=(1, 2)),
    lambda g: norm(g.reshape(LAYERS, -1), axis=1),
    jax.vmap(optax.tree.norm),
    lambda g: jnp.einsum("lij,lij->l", g, STACKED),
    lambda g: jnp.sum(g * STACKED * MANY[:, None], axis=(2, 3)),
    lambda g: g / jnp.maximum(norm(g, axis=(1, 2), keepdims=True), 30),
    jax.vmap(lambda g: g * jnp.minimum(1, 30 / norm(g))),
    lambda g: P.T @ g @ Q,
    lambda g: jnp.einsum("lpr,lpq->lrq", STACKED[..., :12], g),
]


def products(tokens, dtype=np.float32, layers=()):
    """A loss whose gradients have a closed form, its arguments, and those gradients."""
    a, b = (normal(3, *layers, tokens, n) for n in (ROWS, COLUMNS))
    if dtype == np.complex64:
        a, b = a + 1j * a[::-1], b - 1j * b[..., ::-1]
    a = a * np.float32([0.1, 1, 2]).reshape(-1, *[1] * (a.ndim - 1))  # Only some are clipped.

    def loss_fn(w, batch):
        return jnp.sum((batch[0][0] @ w) * batch[1][0]).real

    return loss_fn, np.ones((*layers, ROWS, COLUMNS), dtype), (a, b), a.mT @ b


def lookups():
    ids, b = np.array([[1, 1], [0, 47], [5, 2]]), 4 * normal(3, 2, COLUMNS)

    def loss_fn(w, batch):
        return jnp.sum(w[batch[0]] * batch[1])

    return loss_fn, V, (ids, b), np.eye(ROWS, dtype=np.float32)[ids].mT @ b


def decayed():
    loss_fn, _, batch, grads = products(2)
    return lambda w, batch: loss_fn(w, batch) + jnp.sum(w**2) / 4, V, batch, grads + V / 2


def check(problem, forms, *, factored=True):
    """Sums each form with the examples' weights, which a mixed-up example would show in."""
    loss_fn, w, batch, grads = problem
    weights = np.float32([0.5, 0.2, 0.3])
    options = {"reduce": "mean", "example_weights": lambda batch: batch[2]}

    def fn(g):
        return [form(g) for form in forms]

    args = w, (*batch, weights)
    (leaf,) = optax_sam.explain(loss_fn, *args, fn=fn, **options).leaves
    assert leaf.factored == factored, leaf.reason
    actual = jax.jit(optax_sam.per_example_map(loss_fn, fn, **options))(*args)
    dense = jax.jit(jax.vmap(fn))(grads)
    assert [x.dtype for x in actual] == [x.dtype for x in dense]
    assert_leaves_close(actual, [np.tensordot(weights, x, 1) for x in dense], 1e-4)
    return leaf.reason


@pytest.mark.slow
@pytest.mark.parametrize(
    "forms",
    [NORMS, INNER_PRODUCTS, PROJECTIONS, COVARIANCES, SCALINGS],
    ids=["norm", "inner", "sides", "covariance", "scale"],
)
def test_forms_stay_factored(forms):
    check(products(2), forms)


def test_squares_of_one_token_stay_factored():
    check(products(1), SQUARES)


@pytest.mark.slow
def test_stacked_layers_stay_factored():
    check(products(2, layers=(LAYERS,)), BY_LAYER + COVARIANCES[1:3])


def test_factors_larger_than_the_gradient_are_kept_only_for_a_use_that_shrinks_them():
    check(products(24), PROJECTIONS[:3])
    assert "rank 24" in check(products(24), [PROJECTIONS[0], norm], factored=False)
    assert "rank 200" in check(products(200), COVARIANCES[:1], factored=False)


def test_a_covariance_of_tokens_that_cancel_keeps_its_digits():
    loss_fn, w, (a, b), _ = products(2)
    a[:2, 1], b[:2, 1] = -a[:2, 0] + 1e-3 * a[:2, 1], b[:2, 0]
    grads = np.float64(a).mT @ np.float64(b)
    actual = jax.jit(optax_sam.per_example_map(loss_fn, lambda g: g.T @ g))(w, (a, b))
    for found, expected in zip(actual, grads.mT @ grads, strict=True):
        assert np.abs(found - expected).max() < 1e-3 * np.abs(expected).max()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "forms"),
    [
        (products(2, np.complex64), COVARIANCES[:4]),
        (lookups(), COVARIANCES),
        (products(1, np.complex64), NORMS + OF_COMPLEX + PROJECTIONS + SCALINGS + SQUARES),
        (lookups(), NORMS[::3] + INNER_PRODUCTS[::3] + PROJECTIONS + SCALINGS),
        (decayed(), NORMS[::3] + INNER_PRODUCTS[::3] + PROJECTIONS + SCALINGS[:3]),
    ],
    ids=["complex covariances", "covariances of lookups", "complex", "lookups", "decayed"],
)
def test_other_kinds_of_gradient_stay_factored(problem, forms):
    check(problem, forms)


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        (lambda g: jnp.sum(jnp.abs(g)), "`abs` needs it dense"),
        (lambda g: jnp.sum(D * g**2), "entry by entry"),
        (lambda g: norm(g, axis=0), "along its rows or its columns"),
        (lambda g: jnp.where(V > 0, g, 0), "`select_n` needs it dense"),
    ],
)
def test_near_misses_are_dense_and_right(form, reason):
    assert reason in check(products(2), [form], factored=False)


def test_a_norm_in_half_precision_stays_factored():
    loss_fn, w, batch, _ = products(2)
    w, batch = optax.tree.cast((w, batch), jnp.bfloat16)
    grads = np.float64(batch[0]).mT @ np.float64(batch[1])
    assert optax_sam.explain(loss_fn, w, batch, fn=norm).leaves[0].factored
    actual = jax.jit(optax_sam.per_example_map(loss_fn, norm))(w, batch)
    assert actual.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.float64(actual), np.linalg.norm(grads, axis=(1, 2)), rtol=1e-2)


def test_a_choice_leaves_out_an_example_that_is_not_finite():
    loss_fn, w, (a, b), grads = products(2)
    a[1, 0, 0] = np.nan
    mapped = optax_sam.per_example_map(
        loss_fn, lambda g: jnp.where(jnp.isfinite(norm(g)), g, 0), reduce="sum"
    )
    assert_leaves_close(jax.jit(mapped)(w, (a, b)), grads[0] + grads[2])
