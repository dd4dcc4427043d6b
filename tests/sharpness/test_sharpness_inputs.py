"""What all the measurements accept and refuse: trees, models and data sets."""

import functools
import importlib
import math
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

from optax_sam import sharpness

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(11, 3)).astype(np.float32)
W = np.array([0.5, -1.0, 2.0], np.float32)
BATCHES = [X[:4], X[4:8], X[8:8], X[8:]]
# The spectrum of the mean square of a linear layer with a bias.
LINEAR_SPECTRUM = np.linalg.svd(np.c_[X, np.ones(11)], compute_uv=False) ** 2 * 2 / 11

MEASURES = {
    "top_eigenvalues": (sharpness.top_eigenvalues, {"k": 2}, "values"),
    "hessian_trace": (sharpness.hessian_trace, {"samples": 5}, "stderr"),
    "spectral_density": (sharpness.spectral_density, {"samples": 2, "steps": 2}, "nodes"),
    "worst_case": (sharpness.worst_case, {"rho": 0.5, "steps": 15, "starts": 1}, "value"),
    "average_case": (sharpness.average_case, {"rho": 0.5, "samples": 5}, "mean"),
    "loss_surface": (sharpness.loss_surface, {"points": 3}, "losses"),
}


def loss_fn(w, x):
    return jnp.mean(jnp.logaddexp(x @ w, -x @ w))


@pytest.mark.parametrize(
    "name",
    [x if x == "hessian_trace" else pytest.param(x, marks=pytest.mark.slow) for x in MEASURES],
)
def test_uneven_batches_equal_one_jitted_batch(name, capsys):
    measure, options, field = MEASURES[name]
    shapes = []

    def counted(w, x):
        shapes.append(x.shape)
        return loss_fn(w, x)

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        whole = jax.jit(functools.partial(measure, loss_fn, **options))(W, X, key=KEY)
    assert not capsys.readouterr().err
    streamed = measure(counted, W, batches=BATCHES, key=KEY, **options)
    assert_allclose(getattr(streamed, field), getattr(whole, field), rtol=2e-5)
    calls_per_trace = 3 if name == "average_case" else 1
    # For each size: two traces that look for a count of tokens, and the measurement's own.
    assert shapes == [
        (n, 3) for size in (4, 3) for n in (size, 2 * size, *[size] * calls_per_trace)
    ]
    assert name in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example_weights", "wrap"),
    [(lambda batch: batch["tokens"], lambda fn: fn), (None, lambda fn: fn), (None, jax.jit)],
)
def test_batches_count_by_their_tokens_and_padding_is_dropped(example_weights, wrap, capsys):
    @wrap
    def weighted(w, batch):
        return jnp.sum((batch["x"] @ w) ** 2 * batch["tokens"]) / batch["tokens"].sum()

    tokens = np.array([0, 0, 0, 0, 1, 9, 0, 2, 1, 1, 0, 3], np.float32)
    x = np.r_[X[:1], X]
    batches = [
        {"x": x[rows], "tokens": tokens[rows]} for rows in np.split(np.arange(12), [4, 8, 11])
    ]
    top = sharpness.top_eigenvalues(
        weighted,
        W,
        batches=batches,
        example_weights=example_weights,
        key=KEY,
        k=2,
        progress=False,
    )
    assert_allclose(top.values, np.linalg.eigvalsh(2 * x.T * tokens @ x / 17)[:0:-1], rtol=1e-5)
    assert top.products == 5
    assert not capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("microbatch_size", [None, 3])
@pytest.mark.parametrize("reduction, divisor", [("mean", 11), ("sum", 1)])
def test_reduction_is_taken_at_its_word(reduction, divisor, microbatch_size):
    def sorted_squares(w, x):  # The analysis refuses a sort of the examples.
        return getattr(jnp, reduction)((x[jnp.argsort(x[:, 0])] @ w) ** 2)

    options = {"reduction": reduction, "microbatch_size": microbatch_size, "progress": False}
    top = sharpness.top_eigenvalues(sorted_squares, W, batches=BATCHES, key=KEY, **options)
    assert_allclose(top.values, np.linalg.eigvalsh(2 * X.T @ X / divisor)[-1:], rtol=1e-5)


@pytest.mark.slow
def test_batches_sharded_over_explicit_axes_count_by_their_tokens():
    def weighted(w, batch):
        return jnp.sum((batch[0] @ w) ** 2 * batch[1]) / batch[1].sum()

    x, tokens = X[:8], np.array([1, 0, 0, 1, 5, 2, 0, 9], np.float32)
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        batches = [jax.device_put((x[i : i + 4], tokens[i : i + 4]), jax.P("data")) for i in (0, 4)]
        top = sharpness.top_eigenvalues(weighted, jnp.asarray(W), batches=batches, key=KEY)
    assert_allclose(top.values, np.linalg.eigvalsh(2 * x.T * tokens @ x / 18)[-1:], rtol=1e-5)


@pytest.mark.slow
def test_vmap_over_parameters():
    def top(w):
        return sharpness.top_eigenvalues(lambda w: jnp.sum(w**3), w, key=KEY).values[0]

    assert_allclose(jax.jit(jax.vmap(top))(jnp.stack([W, -W])), [12, 6], rtol=1e-5)


@pytest.mark.slow
def test_mixed_tree():
    params = {"half": jnp.ones(2, jnp.bfloat16), "z": jnp.array([3 + 4j]), "n": 3, "none": None}

    def mixed(p, mode):
        assert mode == "eval"
        z = p["z"][0]
        return 1.001 * p["n"] * jnp.sum(p["half"] ** 2) + 7 * z.real * z.imag

    top = jax.jit(lambda: sharpness.top_eigenvalues(mixed, params, "eval", key=KEY, k=4))()
    assert top.converged
    assert_allclose(top.values, [7, 6.006, 6.006, -7], rtol=1e-5)
    assert top.vectors["n"] is None
    assert_allclose(top.vectors["z"][0] ** 2, [1j], atol=1e-5)


@pytest.mark.slow
def test_a_complex_parameter_moves_within_a_disc():
    def tilted(z):
        return jnp.sum(3 * z.real + 4 * z.imag)

    z = jnp.array([2j, 0.6 + 0.8j])
    worst = sharpness.worst_case(tilted, z, key=KEY, rho=0.5, p=math.inf, adaptive=True)
    assert_allclose(worst.perturbation, 0.5 * np.array([2, 1]) * (0.6 + 0.8j), rtol=1e-4)
    assert_allclose(worst.value, 0.5 * 3 * 5, rtol=1e-5)


def test_custom_vjp():
    @jax.custom_vjp
    def cube(x):
        return x**3

    cube.defvjp(lambda x: (cube(x), x), lambda x, g: (3 * x**2 * g,))
    trace = sharpness.hessian_trace(lambda w: jnp.sum(cube(w) ** 2), W, key=KEY, samples=2)
    assert_allclose(trace.mean, np.sum(30 * W**4), rtol=1e-6)


def test_a_nan_loss_with_a_finite_hessian_is_not_hidden():
    trace = sharpness.hessian_trace(lambda w: jnp.sum(jnp.log(w)), W, key=KEY, samples=2)
    assert np.isnan(trace.mean)


@pytest.mark.slow
def test_equinox_model():
    model = eqx.nn.Sequential([eqx.nn.Linear(3, 1, key=KEY), eqx.nn.Lambda(jnp.square)])
    trace = sharpness.hessian_trace(
        lambda model, x: jnp.mean(jax.vmap(model)(x)), model, np.r_[np.eye(3), -np.eye(3)], key=KEY
    )
    assert_allclose(trace.mean, 2 * 3 / 3 + 2, rtol=1e-5)  # The Hessian is diagonal.


class Model(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
        self.calls = nnx.BatchStat(jnp.zeros(()))

    def __call__(self, x):
        self.calls[...] += 1
        return jnp.mean(self.linear(x) ** 2)


@pytest.mark.slow
def test_nnx_model_is_measured_and_left_alone():
    model = Model()
    top = nnx.jit(lambda m: sharpness.top_eigenvalues(Model.__call__, m, X, key=KEY, k=2))(model)
    assert_allclose(top.values, LINEAR_SPECTRUM[:2], rtol=1e-5)
    plane = sharpness.loss_surface(Model.__call__, model, X, directions=top.vectors, points=3)
    assert_allclose(np.diff(plane.losses[:, 1], 2), LINEAR_SPECTRUM[0], rtol=1e-4)
    towards_zero = jax.tree.map(jnp.negative, nnx.state(model, nnx.Param))
    line = sharpness.loss_surface(Model.__call__, model, X, directions=towards_zero, points=3)
    assert_allclose(line.losses / line.losses[1], [4, 1, 0], atol=1e-5)
    bias = sharpness.hessian_trace(Model.__call__, model, X, key=KEY, wrt=nnx.PathContains("bias"))
    assert_allclose(bias.mean, 2, rtol=1e-6)
    assert model.calls[...] == 0


class ReadsOnce:
    def __init__(self):
        self.iterator = iter(BATCHES)

    def __iter__(self):
        yield from self.iterator


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("top_eigenvalues", {"key": 0}, "key must be one random key"),
        ("top_eigenvalues", {"k": 4}, "Try k=3"),
        ("top_eigenvalues", {"k": 0}, "k must lie in"),
        ("top_eigenvalues", {"basis_size": 5}, "basis_size must lie in"),
        ("top_eigenvalues", {"max_products": 3}, "max_products must lie in"),
        ("top_eigenvalues", {"tolerance": -1}, "tolerance must lie in"),
        ("top_eigenvalues", {"batches": ReadsOnce()}, "same examples on every pass"),
        ("hessian_trace", {"samples": 1}, "samples must lie in"),
        ("hessian_trace", {"loss_fn": lambda w, x: x @ w}, "real floating scalar"),
        ("hessian_trace", {"params": np.arange(3)}, "no floating leaf"),
        ("hessian_trace", {"wrt": nnx.Param}, "variables of an NNX model"),
        ("hessian_trace", {"batch": X, "batches": BATCHES}, "both batch and batches"),
        ("hessian_trace", {"batches": iter(BATCHES)}, "read only once"),
        ("hessian_trace", {"batches": X}, "collection of batches"),
        ("hessian_trace", {"batches": {"x": X}}, "collection of batches"),
        ("hessian_trace", {"batches": (X, X[:, 0])}, r"pass \[batch\]"),
        ("hessian_trace", {"batches": []}, "no example"),
        ("hessian_trace", {"batches": [(X, W)]}, "share a leading example axis"),
        ("hessian_trace", {"batches": [X], "example_weights": np.sum}, "must return 11 finite"),
        ("hessian_trace", {"example_weights": np.sum}, "applies to a data set"),
        ("hessian_trace", {"reduction": "mean"}, "applies to a data set"),
        ("hessian_trace", {"batches": [X], "reduction": "max"}, "reduction must be"),
        ("hessian_trace", {"progress": True}, "applies to a data set"),
        ("spectral_density", {"steps": 1.5}, "steps must be an integer"),
        ("worst_case", {"p": 3}, "2 or math.inf"),
        ("worst_case", {"rho": -1}, "rho must lie in"),
        ("average_case", {"adaptive": 1}, "adaptive must be a Python bool"),
        ("loss_surface", {"key": None}, "key must be one random key"),
        ("loss_surface", {"directions": 3}, "directions must be 1"),
        ("loss_surface", {"directions": [W, W[:2]]}, "shaped like params"),
        ("loss_surface", {"directions": W * 1j}, "is real"),
        ("loss_surface", {"directions": W, "filter_axis": 0}, "Leave filter_axis out"),
        ("loss_surface", {"filter_axis": 2}, "filter_axis must be"),
        ("loss_surface", {"span": (1, 0)}, r"span\[1\] must lie in"),
        ("loss_surface", {"params": 0 * W}, "params is all zero"),
    ],
)
def test_bad_input(name, arguments, message):
    measure, options, _ = MEASURES[name]
    data = {} if "batches" in arguments else {"batch": X}
    with pytest.raises((TypeError, ValueError), match=message):
        measure(**{"loss_fn": loss_fn, "params": W, "key": KEY, **data, **options, **arguments})


def test_a_data_set_is_refused_under_jit():
    with pytest.raises(TypeError, match="cannot be used under jit"):
        jax.jit(lambda w: sharpness.hessian_trace(loss_fn, w, batches=BATCHES, key=KEY))(W)


def test_the_extras_are_optional(monkeypatch):
    monkeypatch.setattr("optax_sam.sharpness", sharpness)  # Importing afresh will rebind it.
    for name in list(sys.modules):
        if name.startswith(("optax_sam.sharpness", "optax_sam.plot")):
            monkeypatch.delitem(sys.modules, name)
        elif name.partition(".")[0] in ("flax", "matplotlib", "tqdm"):
            monkeypatch.setitem(sys.modules, name, None)
    for name in ("flax", "matplotlib", "tqdm"):
        monkeypatch.setitem(sys.modules, name, None)
    fresh = importlib.import_module("optax_sam.sharpness")
    arguments = {"params": 1.0, "batches": [X], "directions": 1.0, "points": 3}
    assert_allclose(fresh.loss_surface(lambda w, x: w * w, **arguments).losses, [0, 1, 4])
    with pytest.raises(ImportError, match="needs tqdm"):
        fresh.loss_surface(lambda w, x: w * w, **arguments, progress=True)
    with pytest.raises(ImportError, match="needs matplotlib"):
        importlib.import_module("optax_sam.plot")
