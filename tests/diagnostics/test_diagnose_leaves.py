"""Disconnected, zero and non-finite leaves; the report; bad input."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from optax_sam import diagnose

A, B, C = "['a']", "['b']", "['c']"
PARAMS = {"a": np.float32(1.3), "b": np.float32(2.4), "c": np.float32(0.7)}


@jax.custom_jvp
def round_with_jvp(x):
    return jnp.round(x)


round_with_jvp.defjvps(lambda tangent, *_: tangent)


@jax.custom_vjp
def round_with_vjp(x):
    return x.astype(int).astype(x.dtype)


round_with_vjp.defvjp(lambda x: (round_with_vjp(x), None), lambda _, g: (g,))


@jax.custom_vjp
def one_sided_product(x, y):
    return x * y


one_sided_product.defvjp(lambda x, y: (x * y, y), lambda y, g: (g * y, None))


def shift_register(a, b, c):
    """`b` reaches the first slot only on the second iteration, and `c` never does."""

    def step(carry, _):
        return (carry[0] * carry[1], carry[2], carry[2], carry[3] * carry[0]), None

    return lax.scan(step, (a, 1.0, b, c), length=3)[0][0]


def scanned(a, b, c):
    def step(carry, x):
        return x[0], carry * lax.stop_gradient(x[1])

    last, _ = lax.scan(step, c, (jnp.full(2, a), jnp.full(2, b)))
    return last + lax.stop_gradient(b)


def counted(a, b, c):
    steps = lax.while_loop(lambda i: i < b, lambda i: i + 1.0, 0.0)
    return a * steps + c


CASES = {
    "unused": (lambda a, b, c: a * b, {C: "unused"}),
    "shape only": (lambda a, b, c: a * b + jnp.zeros_like(c), {C: "unused"}),
    "aux only": (lambda a, b, c: (a * b, {"c": c, "note": "text"}), {C: "unused"}),
    "stopped": (lambda a, b, c: a * lax.stop_gradient(b * c) + c, {B: "stop_gradient"}),
    "cast": (lambda a, b, c: a * b.astype(int) + c, {B: "integer operation"}),
    "rounded": (lambda a, b, c: a * jnp.round(b) + c, {B: "integer operation"}),
    "argmax": (
        lambda a, b, c: a * jnp.stack([c, b]).argmax(),
        {B: "integer operation", C: "integer operation"},
    ),
    "jit": (
        lambda a, b, c: jax.jit(lambda a, b, c: (a * lax.stop_gradient(b), c))(a, b, c)[0],
        {B: "stop_gradient", C: "unused"},
    ),
    "checkpoint": (
        lambda a, b, c: jax.checkpoint(lambda a, b, c: (a * b, c * c))(a, b, c)[0],
        {C: "unused"},
    ),
    "cond": (
        lambda a, b, c: lax.cond(b > 0, lambda: (a, c), lambda: (-a, c * c))[0],
        {B: "integer operation", C: "unused"},
    ),
    "scan carry": (shift_register, {C: "unused"}),
    "scan overwrites its carry": (scanned, {B: "stop_gradient", C: "unused"}),
    "while condition": (counted, {B: "integer operation"}),
    "straight through": (
        lambda a, b, c: (
            round_with_jvp(a) * round_with_vjp(b) + c + lax.stop_gradient(jnp.round(c) - c)
        ),
        {},
    ),
    "custom rule": (lambda a, b, c: one_sided_product(a, b) + c, {B: "custom derivative"}),
}


@pytest.mark.parametrize("case", CASES)
def test_each_disconnected_leaf_has_its_reason(case):
    fn, reasons = CASES[case]
    report = diagnose(lambda p: fn(**p), PARAMS, rho=0)
    assert report.reasons == reasons
    assert report.disconnected == list(reasons)
    assert report.zero == report.non_finite == report.warnings == []
    assert report.ok == (not reasons)


def test_a_while_loop_is_followed_although_it_has_no_gradient():
    def loss_fn(p):
        def step(s):
            return s[0] + 1, s[1] * s[2], round_with_jvp(p["b"]), s[3] * s[1]

        return lax.while_loop(lambda s: s[0] < 3, step, (0, p["a"], 1.0, p["c"]))[1]

    report = diagnose(loss_fn, PARAMS)
    assert report.reasons == {C: "unused"}
    assert "while_loop" in report.warnings[0]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_closure_is_told_from_an_unused_leaf(wrap):
    outer = {"a": jnp.array([1.0, 2.0]), "b": jnp.zeros(2)}
    constant = np.zeros(2, np.float32)
    report = diagnose(wrap(lambda p: jnp.sum(outer["a"] + constant)), outer)
    assert report.reasons == {A: "closure", B: "unused"}


def test_zero_non_finite_and_tiny_gradients():
    def loss_fn(p):
        untaken = lax.cond(p["c"] > 0, lambda: 0.0, lambda: p["d"])
        return jax.nn.relu(-p["a"]) + jnp.sqrt(p["b"] - p["b"]) + 1e-30 * p["c"] + untaken

    report = diagnose(loss_fn, {**PARAMS, "d": 1.0})
    assert (report.disconnected, report.zero, report.non_finite) == ([], [A, "['d']"], [B])


def test_an_infinite_loss_with_a_finite_gradient_is_not_ok():
    assert "The loss is inf" in diagnose(lambda a: a + jnp.inf, 1.0, rho=0).warnings[0]


def test_leaves_without_gradients_are_not_faults(strict):
    params = {
        "z": np.complex64([1 + 2j, 3j]),
        "steps": np.int32(3),
        "none": None,
        "empty": np.zeros(0, np.float32),
        "key": jax.random.key(0),
    }
    x = np.complex64([[1, 2], [3, 1j], [0, 1]])
    report = diagnose(lambda p, x: jnp.mean(jnp.abs(x @ p["z"]) ** 2), params, x)
    assert report.ok, report
    assert report.skipped == ["Leaves that are not floating: ['key'], ['steps']."]


def test_equinox_model():
    class Model(eqx.Module):
        used: jax.Array
        spare: jax.Array
        activation: object
        rate: float

    model = Model(jnp.ones(2), jnp.ones(2), jnp.tanh, 0.5)
    report = diagnose(lambda m: m.activation(m.used).sum() * m.rate, model, rho=0)
    assert report.reasons == {".spare": "unused"}


def test_the_report_prints_paths_and_advice():
    report = diagnose(lambda p: lax.stop_gradient(p[0]) + 0 * p[1], [1.0] * 20)
    for text in (
        "not ok",
        "Disconnected (stop_gradient):\n    params[0]\n",
        "Zero gradient:\n    params[1]\n",
        "and 6 more",
        "dead ReLUs",
        "no argument looks like a batch",
    ):
        assert text in str(report)
    with pytest.raises(TypeError, match=r"report\.ok"):
        bool(report)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: diagnose(PARAMS, jnp.sum), TypeError, "loss_fn must be a function"),
        (lambda: diagnose(lambda p: p, np.ones(2)), TypeError, "floating scalar"),
        (lambda: diagnose(jnp.sum, np.arange(2)), ValueError, "no floating leaf"),
        (lambda: diagnose(jnp.sum, 1.0, rho=-1), ValueError, "rho must lie in"),
        (lambda: diagnose(jnp.sum, 1.0, wrt=float), TypeError, "NNX model"),
        (lambda: diagnose(jnp.add, 1.0, 1.0, batch_argnums=0), ValueError, "batch_argnums must"),
        (lambda: diagnose(jnp.add, 1.0, 1.0, batch_argnums=2), ValueError, "only 1 came after"),
        (
            lambda: diagnose(jnp.add, 1.0, (np.ones(2), np.ones(3)), batch_argnums=1),
            ValueError,
            r"argument 1\[1\] is an array of float32\[3\]",
        ),
        (lambda: jax.jit(lambda p: diagnose(jnp.sum, p))(1.0), TypeError, "outside jax.jit"),
        (lambda: diagnose(lambda p: p if p > 0 else -p, 1.0), TypeError, "diagnose traces"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
