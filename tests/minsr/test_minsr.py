"""The numbers that minsr and gauss_newton give, against NetKet's and a dense oracle's."""

import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import long_tail
from helpers.compare import assert_close
from helpers.device_layouts import make_mesh, pmap
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_sam

CASES = json.loads((pathlib.Path(__file__).parents[1] / "reference/minsr.json").read_text())[
    "cases"
]


def real_mlp(p, s, prefix="", xp=jnp):
    return xp.tanh(s @ p[prefix + "w1"] + p[prefix + "b1"]) @ p[prefix + "w2"]


def amplitude_phase(p, s):
    return real_mlp(p, s, "a_") + 1j * real_mlp(p, s, "p_")


def complex_rbm(p, s):
    return jnp.sum(jnp.log(jnp.cosh(s @ p["w"] + p["b"]))) + s @ p["a"]


def mixed(p, s, xp=jnp):
    """Real and complex leaves, and not holomorphic in the latter."""
    hidden = xp.tanh(s @ p["w"] + p["b"])
    mixing = xp.tanh(hidden @ p["z"])
    return xp.sum(mixing * xp.conj(p["u"])) + xp.abs(p["u"][0]) ** 2 * hidden[0]


def decode(x):
    return np.array(x["re"]) + 1j * np.array(x["im"]) if isinstance(x, dict) else np.array(x)


def flatten(tree):
    leaves = [np.asarray(x).ravel() for x in jax.tree.leaves(tree)]
    parts = [p for x in leaves for p in ((x.real, x.imag) if np.iscomplexobj(x) else (x,))]
    return np.concatenate(parts).astype(float)


def unflatten(vector, like):
    tree, at = {}, 0
    for name, x in sorted(like.items()):
        value, at = vector[at : at + x.size], at + x.size
        if np.iscomplexobj(x):
            value, at = value + 1j * vector[at : at + x.size], at + x.size
        tree[name] = value.reshape(x.shape)
    return tree


def differences(fn, params):
    """The Jacobian by fourth-order finite differences in NumPy, with parameters last."""
    point, h = flatten(params), 1e-3

    def slope(step):
        f = [fn(unflatten(point + k * step, params)) for k in (-2, -1, 1, 2)]
        return (f[0] - 8 * f[1] + 8 * f[2] - f[3]) / (12 * h)

    return np.stack([slope(step) for step in h * np.eye(len(point))], axis=-1)


def dense_step(jacobian, target, weights, damping, *, center, start=0.0):
    """Minimises |X d - r|² + damping |d - start|² in the space of parameters."""
    w = np.ones(len(target)) if weights is None else np.asarray(weights, float)
    w = w / w.sum()
    jacobian, target = jacobian.reshape(len(w), -1, jacobian.shape[-1]), target.reshape(len(w), -1)
    if center:
        jacobian, target = jacobian - np.tensordot(w, jacobian, 1), 2 * (target - w @ target)
    x = (np.sqrt(w)[:, None, None] * jacobian).reshape(-1, jacobian.shape[-1])
    r = (np.sqrt(w)[:, None] * target).ravel()
    x, r = np.concatenate([x.real, x.imag]), np.concatenate([r.real, r.imag])
    return np.linalg.solve(x.T @ x + damping * np.eye(x.shape[1]), x.T @ r + damping * start)


def assert_vector_close(tree, vector, tolerance):
    assert_close(flatten(tree), np.asarray(vector), tolerance)


def one_step(tx, params, **arguments):
    return jax.jit(tx.update)(None, tx.init(params), params, **arguments)


@pytest.mark.parametrize("wide", [True, False], ids=["float64", "float32"])
@long_tail.parametrize("case", CASES, quick=[0], ids=lambda case: case["name"])
def test_matches_netket(case, wide):
    log_psi = {f.__name__: f for f in (real_mlp, amplitude_phase, complex_rbm)}[case["model"]]
    with jax.enable_x64(wide):
        params = {name: jnp.asarray(decode(x)) for name, x in case["params"].items()}
        tx = optax_sam.minsr(log_psi, case["damping"], momentum=case["momentum"])
        state, update = tx.init(params), jax.jit(tx.update)
        for step in case["steps"]:
            arguments = {name: decode(x) for name, x in step.items() if name != "update"}
            direction, state = update(None, state, params, **arguments)
            expected = flatten({name: decode(x) for name, x in step["update"].items()})
            tolerance = case["atol"] / np.abs(expected).max() if wide else 2e-4
            assert_vector_close(direction, expected, tolerance)
            assert not any(optax_sam.get_solver_info(state))


class Mixed:
    """A problem with NaN in its padding, and 24 equations."""

    damping, momentum = 0.05, 0.5

    def __init__(self, spins, hidden, last):
        rng = np.random.default_rng(0)

        def normal(*shape, kind=float):
            x = rng.normal(size=shape) + (1j * rng.normal(size=shape) if kind is complex else 0)
            return 0.2 * x

        self.params = {
            "w": normal(spins, hidden),
            "b": normal(hidden),
            "z": normal(hidden, last, kind=complex),
            "u": normal(last, kind=complex),
        }
        samples, energies = rng.choice([-1.0, 1.0], (12, spins)), normal(12, kind=complex)
        weights = np.concatenate([np.zeros(3), rng.uniform(1, 5, 9)])  # A device of padding.
        self.jacobian = differences(
            lambda p: np.array([mixed(p, s, np) for s in samples]), self.params
        )
        problem = self.jacobian, energies, weights, self.damping
        self.first = dense_step(*problem, center=True)
        self.second = dense_step(*problem, center=True, start=self.momentum * self.first)
        samples[:3], energies[:3] = np.nan, np.nan
        self.data = {"samples": samples, "local_energies": energies, "weights": weights}

    def minsr(self, **options):
        return optax_sam.minsr(mixed, self.damping, momentum=self.momentum, **options)

    def check(self, tx, step, tolerance, place=jax.device_put):
        """Takes two steps with `step(state, params, data)`, and returns the states."""
        params = place(self.params)
        states = [place(tx.init(params))]
        for expected in (self.first, self.second):
            direction, state = step(states[-1], params, self.data)
            assert_vector_close(direction, expected, tolerance)
            assert jax.tree.map(jnp.result_type, (direction, state)) == jax.tree.map(
                jnp.result_type, (params, states[0])
            )
            states.append(state)
        return states


# Matrices wide enough to be factored, and 22 real parameters.
@pytest.fixture(scope="module", params=[(10, 12, 10), (4, 2, 2)], ids=["wide", "tall"])
def problem(request):
    return Mixed(*request.param)


def stepper(tx):
    return lambda state, params, data: tx.update(None, state, params, **data)


@pytest.mark.slow
def test_mixed_tree_with_weights_momentum_and_microbatches(problem, x64):
    tx = problem.minsr(microbatch_size=5, factored=False)
    problem.check(tx, jax.jit(stepper(tx)), 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check_vma", "options"), [(True, {"microbatch_size": 2}), (False, {"factored": False})]
)
def test_shard_map_equals_one_device(problem, check_vma, options):
    mesh = make_mesh(x=2, y=2)
    tx = problem.minsr(axis_name=("x", "y"), **options)
    specs = {"in_specs": (P(), P(), P(("x", "y"))), "out_specs": P()}
    step = jax.jit(jax.shard_map(stepper(tx), mesh=mesh, check_vma=check_vma, **specs))
    problem.check(tx, step, 1e-4, lambda x: jax.device_put(x, NamedSharding(mesh, P())))


@pytest.mark.slow
def test_pmap_equals_one_device(problem, x64):
    tx = problem.minsr(axis_name="i")
    mapped = pmap(stepper(tx), "i", in_axes=(None, None, 0))

    def step(state, params, data):
        split = jax.tree.map(lambda x: x.reshape(4, 3, *x.shape[1:]), data)
        return jax.tree.map(lambda x: np.asarray(x)[-1], mapped(state, params, split))

    problem.check(tx, step, 1e-8, lambda tree: jax.tree.map(np.asarray, tree))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_jit_with_sharded_samples_keeps_the_state_replicated(problem, kind):
    mesh = make_mesh(kind, x=4)
    tx = problem.minsr()
    compiled = jax.jit(stepper(tx))

    def step(state, params, data):
        return compiled(state, params, jax.device_put(data, NamedSharding(mesh, P("x"))))

    states = problem.check(tx, step, 1e-4, lambda x: jax.device_put(x, NamedSharding(mesh, P())))
    assert all(x.sharding.is_fully_replicated for x in jax.tree.leaves(states))


@pytest.mark.slow
def test_inject_hyperparams_with_complex_parameters(problem, x64):
    inject = optax.inject_hyperparams(optax_sam.minsr, static_args="log_psi")
    tx = inject(mixed, damping=7.0)
    params = jax.device_put(problem.params)
    state = tx.init(params)
    state.hyperparams.update(damping=jnp.array(0.05), momentum=jnp.array(0.5))
    update = jax.jit(tx.update)
    for expected in (problem.first, problem.second):
        direction, state = update(params, state, params, **problem.data)
        assert_vector_close(direction, expected, 1e-8)


@pytest.mark.slow
def test_centered_jacobian_over_devices(problem, x64):
    fn = optax_sam.centered_jacobian(mixed, axis_name="x", microbatch_size=2)
    mesh = make_mesh(x=4)
    fn = jax.shard_map(fn, mesh=mesh, in_specs=(P(), P("x"), P("x")), out_specs=P("x"))
    weights = problem.data["weights"]
    parts = jax.device_get(jax.jit(fn)(problem.params, problem.data["samples"], weights))
    expected = problem.jacobian - weights @ problem.jacobian / weights.sum()
    expected[weights == 0] = 0
    for part, wanted in zip(parts, (expected.real, expected.imag), strict=True):
        rows = [flatten({name: x[n] for name, x in part.items()}) for n in range(len(weights))]
        np.testing.assert_allclose(rows, wanted, atol=1e-9)


def test_a_real_wave_function_has_no_phase():
    fn = jax.jit(optax_sam.centered_jacobian(lambda p, s: p["w"] * s))
    amplitude, phase = fn({"w": 1.0, "size": np.int32(3)}, np.array([1.0, 5.0]))
    np.testing.assert_array_equal(flatten(amplitude), [0, 0, -2, 2])
    np.testing.assert_array_equal(flatten(phase), np.zeros(4))


@pytest.mark.slow
@pytest.mark.parametrize("count", [7, 20], ids=["wide", "tall"])
def test_gauss_newton_on_a_tree_of_real_and_complex_residuals(count, x64):
    rng = np.random.default_rng(1)
    params = {"w": rng.normal(size=(8, 9)) / 3, "v": rng.normal(size=(9, 2)) * (1 + 0.5j)}
    batch = rng.normal(size=(count, 8)), rng.normal(size=(count, 2))
    weights = np.arange(count)

    def residual_fn(p, example, xp=jnp):
        hidden = xp.tanh(example[0] @ p["w"])
        return hidden @ p["v"] - example[1], hidden[:3]

    def residuals(p):
        return np.array([np.concatenate(residual_fn(p, e, np)) for e in zip(*batch, strict=True)])

    schedule = optax.linear_schedule(0.5, 0.25, 1)
    tx = optax_sam.gauss_newton(residual_fn, schedule, momentum=0.8, microbatch_size=3)
    state, update, expected = tx.init(params), jax.jit(tx.update), 0.0
    linearised = differences(residuals, params), residuals(params), weights
    for damping in (0.5, 0.25):
        direction, state = update(None, state, params, batch=batch, weights=weights)
        expected = dense_step(*linearised, damping, center=False, start=0.8 * expected)
        assert_vector_close(direction, expected, 1e-8)


def bilinear(p, s):
    return s[0] @ p["w"] @ s[1] + s[0] @ p["v"]


def bilinear_problem(samples):
    params = {"v": np.zeros(8, np.float32), "w": np.zeros((8, 8), np.float32)}
    jacobian = np.array([[*s[0], *np.outer(*s).ravel()] for s in samples.astype(float)])
    return params, jacobian


@pytest.mark.slow
@pytest.mark.parametrize("factored", [True, False])
def test_float32_keeps_small_differences_between_large_rows(factored):
    rng = np.random.default_rng(2)
    samples = (300 + rng.choice([-1, 1], (8, 2, 8))).astype(np.float32)
    energies = (1e4 + rng.normal(size=8)).astype(np.float32)
    params, jacobian = bilinear_problem(samples)
    tx = optax_sam.minsr(bilinear, 1e-3, factored=factored)
    direction, _ = one_step(tx, params, samples=samples, local_energies=energies)
    expected = dense_step(jacobian, energies.astype(float), None, 1e-3, center=True)
    assert_vector_close(direction, expected, 2e-4)


@pytest.mark.slow
def test_float32_is_not_swamped_by_an_outlier_that_comes_first():
    rng = np.random.default_rng(3)
    samples, energies = rng.normal(size=(32, 2, 8)).astype(np.float32), rng.normal(size=32)
    samples[0] *= 10
    params, jacobian = bilinear_problem(samples)
    tx = optax_sam.minsr(bilinear, 1e-3)
    direction, _ = one_step(tx, params, samples=samples, local_energies=energies)
    assert_vector_close(direction, dense_step(jacobian, energies, None, 1e-3, center=True), 1e-3)


@pytest.mark.slow
def test_duplicates_with_tiny_damping_give_the_least_squares_step_and_a_flag():
    rng = np.random.default_rng(4)
    tx = optax_sam.minsr(bilinear, 1e-12)
    update = jax.jit(tx.update)
    for distinct in [3, 15] * 10:  # With one duplicate, Cholesky often succeeds by luck.
        samples = np.resize(rng.normal(size=(distinct, 2, 8)), (16, 2, 8)).astype(np.float32)
        energies = rng.normal(size=16)
        params, jacobian = bilinear_problem(samples)
        direction, state = update(
            None, tx.init(params), params, samples=samples, local_energies=energies
        )
        assert_vector_close(
            direction, dense_step(jacobian, energies, None, 1e-8, center=True), 1e-3
        )
        info = optax_sam.get_solver_info(state)
        assert info.used_pseudo_inverse and not info.failed


@pytest.mark.slow
@pytest.mark.parametrize("offset", [0, 300])
def test_float32_with_few_parameters_and_fewer_distinct_samples(offset):
    rng = np.random.default_rng(5)
    samples = np.float32(offset + np.resize(rng.choice([-1, 1], (20, 2, 8)), (128, 2, 8)))
    energies = np.float32(np.resize(rng.normal(size=20), 128))
    params, jacobian = bilinear_problem(samples)
    for damping in np.geomspace(1e-2, 1e-8, 7) * (1 + offset) ** 2:
        direction, state = step_of_bilinear(damping, params, samples, energies)
        expected = dense_step(jacobian, energies.astype(float), None, damping, center=True)
        is_whole = not optax_sam.get_solver_info(state).used_pseudo_inverse
        assert is_whole or damping < 1e-4 * (1 + offset) ** 2
        if is_whole or not offset:
            assert_vector_close(direction, expected, 1e-3)


@jax.jit
def step_of_bilinear(damping, params, samples, energies):
    return one_step(
        optax_sam.minsr(bilinear, damping), params, samples=samples, local_energies=energies
    )


def test_many_examples_of_a_small_model_need_no_kernel():
    tx, w = optax_sam.gauss_newton(lambda w, x: jnp.tanh(x @ w), 1e-3), jnp.ones(10)
    lowered = jax.jit(tx.update).lower(None, tx.init(w), w, batch=jnp.ones((100_000, 10)))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 40 * 2**20  # Not 37 GiB.


@pytest.mark.slow
def test_the_jacobian_is_not_stored(x64):
    shapes = [(64, 512), (512,), (512, 512), (512,), (512, 2)]
    params = [jax.ShapeDtypeStruct(shape, float) for shape in shapes]

    def log_psi(p, s):
        out = jnp.tanh(jnp.tanh(s @ p[0] + p[1]) @ p[2] + p[3]) @ p[4]
        return out[0] + 1j * out[1]

    tx = optax_sam.minsr(log_psi, 1e-3, momentum=0.9)
    data = {"samples": np.ones((256, 64)), "local_energies": np.ones(256, complex)}
    lowered = jax.jit(tx.update).lower(None, jax.eval_shape(tx.init, params), params, **data)
    # The Jacobian would take 1,160 MiB.
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 60 * 2**20
