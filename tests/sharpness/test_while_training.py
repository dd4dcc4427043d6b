"""The options of `top_eigenvalues` for repeated calls, against a dense float64 Hessian."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers.device_layouts import make_mesh
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

from optax_sam import sharpness

RNG = np.random.default_rng(0)
X, Z = (RNG.normal(size=(12, n)).astype(np.float32) for n in (4, 6))
PARAMS = {"a": np.ones(4, np.float32), "b": np.ones(6, np.float32)}
HESSIAN = 2 * np.c_[X, Z].astype(float).T @ np.c_[X, Z] / 12
DIAGONAL = {name: RNG.uniform(0.1, 3, x.shape).astype(np.float32) for name, x in PARAMS.items()}
top = functools.partial(sharpness.top_eigenvalues, key=jax.random.key(0))


def loss_fn(params, batch):
    return jnp.mean((jnp.sum(batch[0] * params["a"], 1) + jnp.sum(batch[1] * params["b"], 1)) ** 2)


def quadratic(w, curvatures):
    return jnp.sum(curvatures * w**2) / 2


def largest(matrix, k=1):
    return np.sort(np.linalg.eigvals(matrix).real)[::-1][:k]


@pytest.mark.slow
def test_a_preconditioner_divides_the_hessian():
    found = top(loss_fn, PARAMS, (X, Z), k=2, preconditioner=DIAGONAL)
    diagonal = np.r_[DIAGONAL["a"], DIAGONAL["b"]]
    assert_allclose(found.values, largest(HESSIAN / diagonal[:, None], 2), rtol=1e-5)
    vector = np.r_[found.vectors["a"][0], found.vectors["b"][0]] / np.sqrt(diagonal)
    assert_allclose(HESSIAN @ vector, found.values[0] * diagonal * vector, atol=1e-3)


@pytest.mark.slow
def test_a_preconditioner_serves_both_parts_of_a_complex_parameter():
    found = top(
        lambda z: jnp.sum(z.real**2 + 3 * z.imag**2),
        jnp.ones(2, "complex64"),
        k=4,
        preconditioner=jnp.array([2.0, 4.0]),
    )
    assert_allclose(found.values, [3, 1.5, 1, 0.5], rtol=1e-5)


@pytest.mark.slow
def test_a_mask_takes_a_block_and_goes_with_whole_trees():
    options = {"mask": {"a": False, "b": True}, "preconditioner": DIAGONAL}
    found = top(loss_fn, PARAMS, (X, Z), start=PARAMS, **options)
    assert found.vectors["a"] is None
    assert_allclose(found.values, largest(HESSIAN[4:, 4:] / DIAGONAL["b"][:, None]), rtol=1e-5)
    again = top(loss_fn, PARAMS, (X, Z), start=found, microbatch_size=5, **options)
    assert_allclose(again.values, found.values, rtol=1e-5)


@pytest.mark.slow
def test_an_nnx_model_takes_its_own_state_as_preconditioner():
    model = nnx.Linear(4, 1, use_bias=False, rngs=nnx.Rngs(0))
    diagonal = jax.tree.map(lambda x: jnp.full_like(x, 4), nnx.state(model))
    found = top(lambda model, x: jnp.mean(model(x) ** 2), model, X, preconditioner=diagonal)
    assert_allclose(found.values, largest(HESSIAN[:4, :4]) / 4, rtol=1e-5)


@pytest.mark.slow
def test_microbatches_count_by_their_weights_and_are_all_the_loss_sees():
    weights, sizes = np.float32([0, 0, 0, 0, 0, 1, 9, 0, 2, 1, 1, 3]), set()

    def weighted(w, batch):
        jax.debug.callback(lambda x: sizes.add(len(x)), batch[0])
        return jnp.average((batch[0] @ w) ** 2, weights=batch[1])

    options = {"microbatch_size": 5, "example_weights": lambda batch: batch[1]}
    jitted = jax.jit(lambda batch: top(weighted, PARAMS["a"], batch, **options))((X, weights))
    halves = [(X[rows], weights[rows]) for rows in np.s_[:7, 7:]]
    streamed = top(weighted, PARAMS["a"], batches=halves, progress=False, **options)
    for found in jitted, streamed:
        assert_allclose(found.values, largest(2 * X.T * weights @ X / weights.sum()), rtol=1e-5)
    assert max(sizes) == 5


@pytest.mark.slow
def test_a_warm_start_saves_products():
    curvatures = np.r_[2, 1.7, RNG.uniform(0, 1.5, 3000)].astype(np.float32)
    cold = top(quadratic, 0 * curvatures, curvatures)
    warm = top(quadratic, 0 * curvatures, 1.01 * curvatures, start=cold.vectors)
    assert warm.converged
    assert warm.products < cold.products
    assert_allclose(warm.values, [2.02], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("rest", [1.0, 1.9])
@pytest.mark.parametrize("entry", [1.0, 0.0, np.nan])
def test_a_start_that_has_been_overtaken_or_is_useless_does_not_mislead(rest, entry):
    curvatures = np.r_[2, 2.1, np.linspace(0, rest, 3000)].astype(np.float32)
    start = np.r_[entry, np.zeros(3001)].astype(np.float32)
    found = top(quadratic, 0 * curvatures, curvatures, start=start)
    assert_allclose(found.values, [2.1], rtol=1e-4)


@pytest.mark.slow
def test_a_repeated_call_of_a_jitted_loss_compiles_nothing(caplog):
    batches = [(X[rows], Z[rows]) for rows in np.s_[:7, 7:]]
    measure = functools.partial(
        top, jax.jit(loss_fn), batches=batches, mask={"a": False, "b": True}
    )
    first = measure(PARAMS, start=measure(PARAMS).vectors)
    with jax.log_compiles():
        measure(DIAGONAL, start=first.vectors)
        assert not [record for record in caplog.records if "ompil" in record.message]
        jax.jit(lambda: 0)()
        assert [record for record in caplog.records if "ompil" in record.message]


@pytest.mark.slow
def test_a_repeated_call_sees_what_a_closure_or_a_fixed_leaf_holds_now():
    def scaled(params, batch):
        return scale * loss_fn(params, batch)

    product = jax.jit(lambda p: p["a"][0] * p["b"] @ p["b"] / 2)
    for scale in (1.0, 3.0):
        assert_allclose(top(scaled, PARAMS, (X, Z)).values, scale * largest(HESSIAN), rtol=1e-5)
        found = top(product, {**PARAMS, "a": scale * PARAMS["a"]}, mask={"a": False, "b": True})
        assert_allclose(found.values, [scale], rtol=1e-5)


@pytest.mark.slow
def test_a_mask_takes_a_block_for_the_trace_and_the_density():
    options = {"key": jax.random.key(0), "mask": lambda params: {"a": True, "b": False}}
    half = {**PARAMS, "b": PARAMS["b"].astype(jnp.bfloat16)}
    trace = sharpness.hessian_trace(loss_fn, half, (X, Z), samples=400, **options)
    assert abs(trace.mean - np.trace(HESSIAN[:4, :4])) < 3 * trace.stderr < np.trace(HESSIAN) / 20
    nodes, _ = sharpness.spectral_density(loss_fn, half, (X, Z), samples=1, steps=4, **options)
    assert_allclose(nodes, np.linalg.eigvalsh(HESSIAN[:4, :4]), rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": [PARAMS, PARAMS]}, "start must hold at most k=1"),
        ({"start": PARAMS["a"]}, "start must hold"),
        ({"preconditioner": {"a": DIAGONAL["a"]}}, "preconditioner must be a floating tree"),
        (
            {"preconditioner": {**DIAGONAL, "a": 0 * X[0]}},
            r"preconditioner\['a'\] must be positive",
        ),
        ({"mask": {"a": False, "b": False}}, "mask selects no"),
        ({"microbatch_size": 0}, "microbatch_size must"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        top(loss_fn, PARAMS, (X, Z), **options)


MEASURES = {
    "top": (sharpness.top_eigenvalues, {"k": 2}, "values", "vectors"),
    "top in microbatches": (sharpness.top_eigenvalues, {"microbatch_size": 5}, "values", "vectors"),
    "top, preconditioned": (
        sharpness.top_eigenvalues,
        {"preconditioner": DIAGONAL, "start": PARAMS},
        "values",
        "vectors",
    ),
    "trace": (sharpness.hessian_trace, {"samples": 3}, "mean", None),
    "density": (sharpness.spectral_density, {"samples": 2, "steps": 2}, "nodes", None),
    "worst": (sharpness.worst_case, {"rho": 0.5, "steps": 9, "starts": 1}, "value", "perturbation"),
    "average": (sharpness.average_case, {"rho": 0.5, "samples": 3, "adaptive": True}, "mean", None),
    "surface": (sharpness.loss_surface, {"points": 3}, "losses", "directions"),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", ["jit", "eager", "without set_mesh"])
@pytest.mark.parametrize("name", MEASURES)
def test_parameters_on_explicit_axes_stay_sharded(name, way):
    measure, options, field, tree = MEASURES[name]
    measure = functools.partial(measure, key=jax.random.key(0), **options)
    mesh, seen = make_mesh(jax.sharding.AxisType.Explicit, fsdp=2), []

    def sharded_loss(params, batch):
        seen.append(jax.typeof(params["b"]).sharding.spec)
        return loss_fn(jax.sharding.reshard(params, NamedSharding(mesh.abstract_mesh, P())), batch)

    args = jax.device_put((PARAMS, (X, Z)), NamedSharding(mesh, P("fsdp")))
    run = functools.partial(measure, sharded_loss)
    with jax.set_mesh(None if way == "without set_mesh" else mesh):
        found = (jax.jit(run) if way == "jit" else run)(*args)
    assert_allclose(getattr(found, field), getattr(measure(loss_fn, PARAMS, (X, Z)), field), 1e-4)
    assert P("fsdp") in seen
    if tree:
        assert getattr(found, tree)["b"].sharding.spec[-1] == "fsdp"
