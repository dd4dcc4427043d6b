"""The measurements against closed forms and dense float64 Hessians."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from optax_sam import sharpness

KEY = jax.random.key(0)
SIZE = 60


def quadratic(w, hessian):
    return w @ hessian @ w / 2


def diagonal(w, curvatures):
    return jnp.sum(curvatures * w**2) / 2


def with_spectrum(*leading, rest=(-1, 1), size=SIZE):
    values = np.concatenate([leading, np.linspace(*rest, size - len(leading))])
    rotation, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(size, size)))
    return (rotation * values) @ rotation.T


def top_of(hessian, k=3, max_products=900, noisy=False):
    return compiled_top(hessian, k, max_products, noisy)


@functools.partial(jax.jit, static_argnames="k")
def compiled_top(hessian, k, max_products, noisy):
    def loss_fn(w):
        return quadratic(jnp.where(noisy, jax.lax.reduce_precision(w, 8, 4), w), hessian)

    w = jnp.zeros(len(hessian))
    return sharpness.top_eigenvalues(loss_fn, w, key=KEY, k=k, max_products=max_products)


@jax.jit
def density_of(hessian):
    return sharpness.spectral_density(quadratic, jnp.zeros(SIZE), hessian, key=KEY, steps=12)


HESSIANS = {
    "separated": with_spectrum(9, 5, 2),
    "clustered": with_spectrum(rest=(0, 1)),
    "identity": 2.5 * np.eye(SIZE),
    "zero": np.zeros((SIZE, SIZE)),
    "double": with_spectrum(4, 4, 3),
    "triple": with_spectrum(4, 4, 4, 3.9),
    "two values": with_spectrum(4, 4, rest=(1, 1)),
    "rank one": with_spectrum(7, rest=(0, 0)),
    "negative dominates": with_spectrum(3, 2, 1.5, -100),
    "negative definite": with_spectrum(-1, -2, -3, rest=(-9, -4)),
    "huge": 1e25 * with_spectrum(9, 5, 2),
    "tiny": 1e-25 * with_spectrum(9, 5, 2),
}


@pytest.mark.parametrize("name", HESSIANS)
def test_top_eigenvalues_of_awkward_hessians(name):
    hessian = HESSIANS[name]
    top, spectrum = top_of(hessian), np.linalg.eigvalsh(hessian)[::-1]
    rounding = 2e-6 * np.abs(spectrum).max()
    assert top.converged
    assert_allclose(top.values, spectrum[:3], rtol=1e-4, atol=rounding)
    vectors = np.asarray(top.vectors, np.float64)
    assert_allclose(vectors @ vectors.T, np.eye(3), atol=1e-5)
    residuals = np.linalg.norm(
        vectors @ hessian - np.asarray(top.values)[:, None] * vectors, axis=1
    )
    assert_allclose(top.residuals, residuals, rtol=1e-3, atol=rounding)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "k"), [(1, 1), (17, 1)])
def test_spaces_about_as_small_as_the_basis(size, k):
    hessian = with_spectrum(size=size, rest=(1, 2))
    top = top_of(hessian, k)
    assert top.converged
    assert_allclose(top.values, np.linalg.eigvalsh(hessian)[::-1][:k], rtol=1e-4)


@pytest.mark.slow
def test_a_spike_that_a_random_vector_hardly_sees():
    curvatures = np.r_[1.1, np.ones(100_000)]
    measure = jax.jit(functools.partial(sharpness.top_eigenvalues, diagonal, key=KEY))
    top = measure(curvatures, curvatures)
    assert top.converged
    assert_allclose(top.values, [1.1], rtol=1e-5)


def test_failure_is_reported():
    short = top_of(HESSIANS["clustered"], max_products=24)
    assert not short.converged
    assert short.products == 24
    broken = top_of(np.full((SIZE, SIZE), np.nan))
    assert not broken.converged
    assert np.isnan(broken.values[0])
    assert broken.products == 4


def test_noisy_products_do_not_pass_for_converged():
    assert not top_of(HESSIANS["separated"], noisy=True).converged


@pytest.mark.slow
def test_half_the_products_of_power_iteration():
    hessian = with_spectrum(1.0, rest=(0, 0.95), size=17)
    vector, power_products = np.random.default_rng(1).normal(size=17), 1
    while vector @ hessian @ vector < (1 - 1e-3) * (vector @ vector):
        vector, power_products = hessian @ vector, power_products + 1
    top = top_of(hessian, 1, power_products // 2)
    assert_allclose(top.values, [1.0], rtol=1e-3)


@pytest.mark.slow
def test_logistic_regression_against_its_dense_hessian(x64):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(200, 40)), rng.normal(size=40) / 4
    chance = 1 / (1 + np.exp(-x @ w))
    hessian = x.T * (chance * (1 - chance)) @ x / len(x)

    def loss_fn(w, x):
        return jnp.mean(jax.nn.softplus(x @ w))

    top = sharpness.top_eigenvalues(loss_fn, w, x, key=KEY, k=2, tolerance=1e-10, basis_size=9)
    values, vectors = np.linalg.eigh(hessian)
    assert top.converged
    assert_allclose(top.values, values[:-3:-1], rtol=1e-12)
    assert_allclose(np.abs(top.vectors @ vectors[:, :-3:-1]), np.eye(2), atol=1e-8)

    trace = sharpness.hessian_trace(loss_fn, w, x, key=KEY, samples=2000)
    variance = 2 * (np.sum(hessian**2) - np.sum(np.diag(hessian) ** 2))
    assert_allclose(trace.stderr, np.sqrt(variance / 2000), rtol=0.06)
    assert abs(trace.mean - np.trace(hessian)) < 3 * trace.stderr


@pytest.mark.slow
def test_density_has_the_moments_of_the_spectrum(x64):
    # Random signs weigh the eigenvalues of a diagonal matrix equally, so sampling is exact.
    values = np.random.default_rng(0).uniform(-1, 2, SIZE)
    nodes, weights = density_of(np.diag(values))
    assert np.all(np.diff(nodes) >= 0)
    for power in range(24):
        assert_allclose(weights @ nodes**power, np.mean(values**power), rtol=1e-10)


@pytest.mark.parametrize("name", ["identity", "zero", "two values", "negative dominates", "huge"])
def test_density_of_awkward_hessians(name):
    values = np.linalg.eigvalsh(HESSIANS[name])
    nodes, weights = (np.asarray(x, np.float64) for x in density_of(np.diag(values)))
    unit = np.abs(values).max() or 1
    assert values[0] - 1e-5 * unit <= nodes[0] <= nodes[-1] <= values[-1] + 1e-5 * unit
    assert_allclose(weights @ np.exp(nodes / unit), np.mean(np.exp(values / unit)), rtol=1e-5)


def tilted(w, terms):
    constant, gradient, hessian = terms
    return constant + gradient @ w + quadratic(w, hessian)


def worst_of(gradient, hessian, rho=0.5, p=2, steps=50, constant=1.0):
    return compiled_worst(gradient, hessian, rho, p, steps, constant)


@functools.partial(jax.jit, static_argnames=("p", "steps"))
def compiled_worst(gradient, hessian, rho, p, steps, constant):
    w, terms = jnp.zeros(len(hessian)), (constant, gradient, hessian)
    return sharpness.worst_case(tilted, w, terms, key=KEY, rho=rho, p=p, steps=steps)


def largest_rise(gradient, hessian, rho):
    """The trust-region problem has no duality gap, and its dual has one variable."""
    values, vectors = np.linalg.eigh(hessian)
    shifts = max(values[-1], 0) + np.geomspace(1e-9, 1e3, 20_000)[:, None]
    return (
        np.min(np.sum((gradient @ vectors) ** 2 / (shifts - values), 1) + shifts[:, 0] * rho**2) / 2
    )


@pytest.mark.parametrize("slope", [0, 0.02, 1])
@pytest.mark.parametrize("name", ["separated", "identity", "double", "negative dominates"])
def test_worst_case_solves_the_trust_region_problem(name, slope):
    gradient, hessian = slope * np.random.default_rng(0).normal(size=SIZE), HESSIANS[name]
    worst = worst_of(gradient, hessian, steps=300)
    assert worst.converged
    assert_allclose(float(worst), largest_rise(gradient, hessian, 0.5), rtol=1e-4)
    assert_allclose(np.linalg.norm(worst.perturbation), 0.5, rtol=1e-5)
    assert_allclose(tilted(worst.perturbation, (0, gradient, hessian)), worst.value, rtol=1e-4)


def test_worst_case_inside_the_ball_and_across_the_gradient():
    gradient = np.eye(SIZE)[0]
    assert_allclose(worst_of(gradient, -10 * np.eye(SIZE)).value, 1 / 20, rtol=1e-4)
    hessian = np.diag(20 * np.eye(SIZE)[1])  # Ascent from SAM's perturbation never sees this.
    assert_allclose(worst_of(gradient, hessian).value, 2.5 + 1 / 40, rtol=1e-4)


@pytest.mark.parametrize("slope", [0, 3])
def test_worst_case_in_a_cube_finds_the_best_corner(slope):
    gradient = slope * np.random.default_rng(0).normal(size=8)
    hessian = with_spectrum(9, rest=(0, 1), size=8)
    corners = np.array(list(itertools.product([-0.5, 0.5], repeat=8)))
    rises = corners @ gradient + np.sum(corners @ hessian * corners, 1) / 2
    worst = worst_of(gradient, hessian, p=math.inf)
    assert worst.converged
    assert_allclose(worst.value, rises.max(), rtol=1e-5)


def test_worst_case_says_when_it_cannot_be_trusted():
    flat = np.zeros(SIZE)
    assert worst_of(flat, HESSIANS["separated"]).converged
    assert not worst_of(flat, HESSIANS["separated"], constant=1e6).converged
    assert not worst_of(flat, with_spectrum(3, 2, -1e3)).converged
    nothing = worst_of(flat, HESSIANS["separated"], rho=0.0)
    assert nothing.converged
    assert nothing.value == 0
    undefined = sharpness.worst_case(lambda w: -jnp.log(w), 0.5, key=KEY, rho=1.0, starts=2)
    assert np.isnan(undefined.value)
    assert not undefined.converged


@pytest.mark.parametrize("adaptive", [False, True])
def test_average_case_of_a_quadratic(adaptive):
    w, curvatures = np.linspace(-2, 3, SIZE), np.linspace(1, 4, SIZE)
    terms = 0.1**2 * curvatures * (w**2 if adaptive else 1) / 2
    rise = sharpness.average_case(
        diagonal, w, curvatures, key=KEY, rho=0.1, adaptive=adaptive, samples=2000
    )
    assert_allclose(rise.stderr, np.sqrt(2 * np.sum(terms**2) / 2000), rtol=0.06)
    assert abs(rise.mean - terms.sum()) < 3 * rise.stderr


def relu_network(params, x):
    return jnp.mean((jax.nn.relu(x @ params["in"] + params["bias"]) @ params["out"] - 1) ** 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "measure",
    [
        sharpness.worst_case,
        sharpness.average_case,
    ],
)
def test_adaptive_sharpness_ignores_the_scale_of_relu_layers(measure, x64):
    rng = np.random.default_rng(0)
    x, first, bias, last = (rng.normal(size=shape) for shape in [(16, 3), (3, 5), 5, 5])

    @jax.jit
    def rise(scale):
        params = {"in": first * scale, "bias": bias * scale, "out": last / scale}
        return measure(relu_network, params, x, key=KEY, rho=0.1, adaptive=True)[0]

    assert rise(np.ones(5)) > 0.01
    assert_allclose(rise(np.geomspace(0.01, 30, 5)), rise(np.ones(5)), rtol=1e-8)


def test_surface_along_given_directions():
    w, hessian = np.linspace(-1, 1, SIZE), HESSIANS["separated"]
    pair = np.random.default_rng(0).normal(size=(2, SIZE))
    offsets = np.linspace(-0.5, 1.5, 5)
    expected = [[quadratic(w + np.array([a, b]) @ pair, hessian) for b in offsets] for a in offsets]
    for directions, losses in [
        (list(pair), expected),
        (pair, expected),
        (pair[0], np.array(expected)[:, 1]),
    ]:
        surface = sharpness.loss_surface(
            quadratic, w, hessian, directions=directions, span=(-0.5, 1.5), points=5
        )
        assert_allclose(surface.offsets, offsets, atol=1e-7)
        assert_allclose(surface.losses, losses, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("filter_axis", "others"), [(None, (0, 1)), (0, (1, 2))])
def test_random_directions_have_the_norms_of_the_filters(filter_axis, others):
    kernel = np.random.default_rng(0).normal(size=(2, 3, 4)) * [0, 1e-3, 1, 50]
    params = {"bias": np.array([3.0, 4.0]), "kernel": kernel}
    plane = sharpness.loss_surface(
        lambda p: jnp.sum(p["kernel"]), params, key=KEY, points=3, filter_axis=filter_axis
    )
    first, second = np.asarray(plane.directions["kernel"])
    assert not np.allclose(first, second)
    for direction in (first, second):
        assert_allclose(np.sum(direction**2, others), np.sum(kernel**2, others), rtol=1e-5)
    assert_allclose(np.linalg.norm(plane.directions["bias"], axis=1), 5, rtol=1e-6)
    assert_allclose(plane.losses[2, 0], np.sum(kernel + first - second), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("measure", "copies"),
    [
        (functools.partial(sharpness.top_eigenvalues, k=3, basis_size=12), 4 * 12 / 3 + 9 + 8),
        (functools.partial(sharpness.spectral_density, steps=100), 9),
    ],
)
def test_memory_is_as_stated(measure, copies):
    w = jax.ShapeDtypeStruct((1_000_000,), jnp.float32)
    compiled = jax.jit(functools.partial(measure, diagonal, key=KEY)).lower(w, w).compile()
    memory = compiled.memory_analysis()
    assert (memory.temp_size_in_bytes + memory.output_size_in_bytes) / 4e6 <= copies
