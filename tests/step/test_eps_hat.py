import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import long_tail
from helpers.compare import flat

from optax_sam import eps_hat

NORMS = [1, 1.5, 2, 3, np.inf]
GRADIENT = np.array([0.3, -1.2, 0.0, 2.5, -0.7, 0.01])


def oracle(g, rho, p):
    if p == 1:
        top = np.abs(g) == np.abs(g).max()
        return rho * np.conj(np.sign(g)) * top / top.sum()
    q = 1 if p == np.inf else p / (p - 1)
    return rho * np.conj(np.sign(g)) * np.abs(g) ** (q - 1) / np.sum(np.abs(g) ** q) ** (1 / p)


@long_tail.parametrize("p", NORMS, quick=[0])
@pytest.mark.parametrize("traced", [False, True])
def test_one_norm_spans_all_leaves(p, traced, x64, strict):
    tree = {"a": jnp.array(GRADIENT[:2]), "b": jnp.array(GRADIENT[2:]).reshape(2, 2)}
    fn = jax.jit(lambda g, p: eps_hat(g, 0.3, p=p), static_argnums=() if traced else 1)
    eps = flat(fn(tree, p))
    np.testing.assert_allclose(eps, oracle(GRADIENT, 0.3, p), atol=1e-15)
    assert np.linalg.norm(eps, p) == pytest.approx(0.3, rel=1e-14)


@hypothesis.settings(max_examples=25)
@hypothesis.given(st.integers(0, 999), st.floats(1.05, 20), st.booleans())
@pytest.mark.slow
def test_any_p_matches_the_formula(seed, p, is_complex):
    real, imaginary = np.random.default_rng(seed).normal(size=(2, 6))
    g = real + 1j * imaginary if is_complex else real
    with jax.enable_x64(True):
        eps = JITTED([jnp.array(g[:1]), jnp.array(g[1:])], p)
    np.testing.assert_allclose(flat(eps), oracle(g, 0.05, p), atol=1e-13)


JITTED = jax.jit(lambda g, p: eps_hat(g, p=p))


def test_ties_share_the_step_for_p_1():
    eps = eps_hat([jnp.array([2.0, 1.0]), jnp.array([-2.0])], 1.0, p=1)
    np.testing.assert_array_equal(flat(eps), [0.5, 0, -0.5])


@pytest.mark.parametrize("p", NORMS)
def test_zero_gradient_gives_zero_and_finite_derivatives(p):
    zeros = jnp.zeros(3)
    value, jacobian = jax.jit(lambda g: (eps_hat(g, p=p), jax.jacrev(eps_hat)(g, p=p)))(zeros)
    np.testing.assert_array_equal(value, zeros)
    assert np.isfinite(jacobian).all()


@long_tail.parametrize("p", [1, 1.5, 2, 3], quick=[1])
@pytest.mark.parametrize("repeats", [1, 4096], ids=["small", "large"])
def test_extreme_gradients_keep_the_radius(p, repeats):
    fn = jax.jit(lambda g: eps_hat([g, g[:1]], 1.0, p=p))
    g = np.tile([0.3, -1.2, 0.9, 2.5], repeats)
    for size in (1e-25, 1e-19, 1e19, 1e25):
        eps = flat(fn(jnp.asarray(size * g, jnp.float32)))
        np.testing.assert_allclose(eps, oracle(np.append(g, g[0]), 1.0, p), rtol=2e-5)
    for size in (300, 1e-5):
        eps = fn(jnp.asarray(size * g, jnp.float16))
        assert eps[0].dtype == jnp.float16
        assert np.linalg.norm(flat(eps).astype(float), p) == pytest.approx(1, rel=2e-3)


def test_masked_and_integer_leaves_get_zeros():
    grads = {"a": jnp.array([3.0, 4.0]), "b": {"c": jnp.array([9.0]), "n": jnp.array([7])}}
    for mask in ({"a": True, "b": False}, lambda g: jax.tree.map(lambda x: x.size > 1, g)):
        eps = eps_hat(grads, 1.0, mask=mask)
        np.testing.assert_allclose(flat(eps), [0.6, 0.8, 0, 0], rtol=1e-6)
        assert eps["b"]["n"].dtype == jnp.int32


@pytest.mark.parametrize("p", [2, 3, np.inf])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_gradient_that_is_not_finite_gives_nan(p, bad):
    assert np.isnan(eps_hat(jnp.array([1.0, bad]), p=p)).all()


def test_a_bad_traced_radius_gives_nan():
    assert np.isnan(jax.jit(eps_hat)(jnp.ones(2), -0.1)).all()
