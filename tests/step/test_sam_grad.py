"""`sam_grad` and `sam_value_and_grad`, on a whole batch."""

import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import long_tail
from helpers.compare import assert_close, flat
from helpers.problems import (
    classifier_loss,
    counting,
    numpy_sam_grad,
    reference_batches,
    reference_params,
)

import optax_sam
from optax_sam import sam_grad, sam_value_and_grad


def bowl(w):
    return (w[0] ** 2 + 10 * w[1] ** 2) / 2


def test_values_checked_by_hand():
    np.testing.assert_allclose(sam_grad(bowl)(jnp.ones(2)), [1.004975, 10.497519], atol=2e-6)
    np.testing.assert_allclose(sam_grad(lambda a: (a**2).sum())(jnp.ones(1)), [2.1], rtol=1e-6)
    assert sam_grad(lambda a: a**2)(1.0) == pytest.approx(2.1)

    def loss_fn(w, x):
        return jnp.mean((x @ w) ** 2) / 2

    x = jnp.array([[1.0, 0.0], [0.0, 3.0]])
    np.testing.assert_allclose(sam_grad(loss_fn)(jnp.ones(2), x), [0.502761, 4.723624], atol=2e-6)
    np.testing.assert_allclose(sam_grad(loss_fn, m=1)(jnp.ones(2), x), [0.525, 4.725], atol=2e-6)


def test_value_and_aux_are_unperturbed_and_arguments_pass(x64, strict):
    def loss_fn(params, batch, *, scale, name):
        assert name == "kept"
        return scale * classifier_loss(params, batch), params["b2"]

    params, batch = reference_params(), reference_batches()[0]
    fn = sam_value_and_grad(loss_fn, 0.2, has_aux=True)
    (loss, aux), grads = jax.jit(lambda *args: fn(*args, scale=2.0, name="kept"))(params, batch)
    assert float(loss) == pytest.approx(2 * float(classifier_loss(params, batch)), rel=1e-14)
    np.testing.assert_array_equal(aux, params["b2"])
    assert_close(grads, optax.tree.scale(2, numpy_sam_grad(params, batch, 0.2)), 1e-13)


@pytest.mark.slow
def test_vmap_over_rho_an_ensemble_and_examples(x64):
    params, batch = reference_params(), reference_batches()[0]
    ensemble = jax.tree.map(lambda x: jnp.stack([x, -0.5 * x]), params)
    singles = jax.tree.map(lambda x: x[:2, None], batch)

    def grad(params, batch, rho):
        return sam_grad(classifier_loss, rho)(params, batch)

    for axes, args in [
        ((None, None, 0), (params, batch, jnp.array([0.0, 0.3]))),
        ((0, None, None), (ensemble, batch, 0.3)),
        ((None, 0, None), (params, singles, 0.3)),
    ]:
        results = jax.jit(jax.vmap(grad, axes))(*args)
        for i in range(2):
            pick = [x if a is None else take(x, i) for x, a in zip(args, axes, strict=True)]
            assert_close(take(results, i), numpy_sam_grad(*pick[:2], float(pick[2])), 1e-13)


def take(tree, index):
    return jax.tree.map(lambda x: x[index], tree)


@long_tail.parametrize(
    "options", [{}, {"second_order": True}, {"p": 3}, {"m": 2}], quick=[1], ids=str
)
def test_derivatives_of_the_step_match_finite_differences(options, x64):
    params, batch = reference_params(), reference_batches()[0]

    @jax.jit
    @jax.value_and_grad
    def outer(point):
        rho, stretch = point
        grads = sam_grad(classifier_loss, rho, **options)(optax.tree.scale(stretch, params), batch)
        return jnp.sum(jnp.sin(grads["w1"]))

    point = np.array([0.2, 1.1])
    expected = [(outer(point + h)[0] - outer(point - h)[0]) / 2e-6 for h in 1e-6 * np.eye(2)]
    np.testing.assert_allclose(outer(point)[1], expected, rtol=1e-6)


@long_tail.parametrize("second_order", [False, True], quick=[0])
@pytest.mark.parametrize("p", [1, 2, 3])
def test_an_exact_minimum_is_finite(second_order, p):
    step = sam_grad(bowl, second_order=second_order, p=p)
    value, jacobian = jax.jit(lambda w: (step(w), jax.jacrev(step)(w)))(jnp.zeros(2))
    np.testing.assert_array_equal(value, [0, 0])
    np.testing.assert_allclose(jacobian, np.diag([1, 10]), rtol=1e-6)


def test_odd_leaves():
    params = {
        "w": jnp.array([3.0, 4.0]),
        "frozen": jnp.array([2.0]),
        "unused": jnp.ones(2),
        "empty": jnp.zeros((0, 3)),
        "none": None,
        "steps": jnp.array([1, 2], jnp.int8),
    }

    def loss_fn(p):
        return (p["w"] @ p["w"] + p["frozen"] @ p["frozen"]) / 2 * p["steps"][0] + p["empty"].sum()

    mask = {name: name != "frozen" for name in params}
    grads = jax.jit(sam_grad(loss_fn, 1.0, mask=mask))(params)
    np.testing.assert_allclose(grads["w"], [3.6, 4.8], rtol=1e-6)
    np.testing.assert_array_equal(grads["frozen"], [2])
    np.testing.assert_array_equal(flat([grads["unused"], grads["steps"]]), 0)
    assert (grads["steps"].dtype, grads["empty"].shape, grads["none"]) == (jnp.int8, (0, 3), None)


@long_tail.parametrize("second_order", [False, True], quick=[0])
def test_complex_parameters_act_as_pairs_of_real_ones(second_order, x64):
    def loss_fn(z):
        return jnp.sum(jnp.abs(z**2 - jnp.array([1 + 2j, -1j])) ** 2)

    z = jnp.array([0.3 + 0.4j, -1 + 0.2j])
    assert loss_fn(z + optax_sam.eps_hat(jax.grad(loss_fn)(z))) > loss_fn(z)

    def real_loss(xy):
        return loss_fn(xy[0] + 1j * xy[1])

    def ascended(xy):
        g = jax.grad(real_loss)(xy)
        eps = 0.05 * g / jnp.sqrt(jnp.sum(g**2))
        return real_loss(xy + (eps if second_order else jax.lax.stop_gradient(eps)))

    x, y = jax.jit(jax.grad(ascended))(jnp.stack([z.real, z.imag]))
    assert_close(jax.jit(sam_grad(loss_fn, second_order=second_order))(z), x - 1j * y, 1e-13)
    tx = optax_sam.sam(second_order=second_order)
    update = jax.jit(lambda g: tx.update(g, tx.init(z), z, value_fn=loss_fn)[0])
    for grads in (None, jax.grad(loss_fn)(z).conj()):
        assert_close(update(grads), x + 1j * y, 1e-13)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.slow
def test_low_precision_parameters_round_once_and_warn_once(dtype):
    w = jnp.linspace(0.5, 2, 64).astype(dtype)
    step = sam_grad(lambda w: jnp.sum(w.astype(jnp.float32) ** 2) / 2, 0.05)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        grads, _ = jax.jit(step)(w), step(w)
    assert ["float32" in str(warning.message) for warning in caught] == [True]
    exact = np.asarray(w, np.float64)
    expected, eps = exact * (1 + 0.05 / np.linalg.norm(exact)), float(jnp.finfo(dtype).eps)
    np.testing.assert_allclose(np.asarray(grads, float), expected, rtol=eps)
    np.testing.assert_allclose(np.asarray(grads, float).mean(), expected.mean(), rtol=eps / 8)
    assert grads.dtype == dtype


def test_a_step_takes_two_gradients():
    loss_fn, passes = counting(classifier_loss)
    jax.jit(sam_value_and_grad(loss_fn))(reference_params(), reference_batches()[0])
    jax.effects_barrier()
    assert sorted(passes) == ["backward"] * 2 + ["forward"] * 2


def test_options_are_spelt_out():
    for fn in (sam_grad, optax_sam.sam, optax_sam.look_sam, optax_sam.nnx.sam_value_and_grad):
        parameters = inspect.signature(fn).parameters
        assert (parameters["p"].default, parameters["factored"].default) == (2, True)
        assert "options" not in parameters
    assert "microbatch_size: Examples held" in optax_sam.sam.__doc__


W = {"a": jnp.ones(2), "b": jnp.ones(1)}


def total(w):
    return w["a"].sum() + w["b"].sum()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sam_grad(total, -0.1), r"rho must lie in \[0, inf\), got -0.1. Try rho=0.05"),
        (lambda: sam_grad(total, np.nan), "rho must lie in .* got nan"),
        (lambda: sam_grad(total, jnp.ones(2)), "rho must be a real number"),
        (lambda: sam_grad(total, optax.constant_schedule(0.1)), "rho is a schedule"),
        (lambda: sam_grad(total, p=0.5), "p must lie in .* got 0.5. Try p=2"),
        (lambda: sam_grad(total, m=0), "m must lie in .* got 0. Try m=8"),
        (lambda: sam_grad(total, m=1.5), "m must be an integer, got 1.5"),
        (lambda: sam_grad(total, microbatch=2), "Did you mean microbatch_size"),
        (lambda: sam_grad(total, second_order="no"), "second_order must be a Python bool"),
        (lambda: sam_grad(total, aux_reduce="sum"), "Pass has_aux=True"),
        (lambda: sam_grad(0.05), "loss_fn must be a function"),
        (lambda: sam_grad(total, mask=True), "mask must be a tree .* static_args"),
        (lambda: sam_grad(total, mask={"a": True})(W), "mask does not fit params"),
        (lambda: sam_grad(total, mask={"a": False, "b": False})(W), "mask selects no"),
        (lambda: sam_grad(total, mask={"a": jnp.ones(2, bool), "b": True})(W), "whole leaves"),
        (lambda: sam_grad(lambda w: w["a"])(W), "loss_fn must return a real floating scalar"),
        (lambda: sam_grad(lambda w: (total(w), 0))(W), "has_aux=True"),
        (lambda: sam_grad(total, has_aux=True)(W), r"must return \(loss, aux\)"),
        (lambda: sam_grad(total)(jnp.arange(2)), "params has no floating leaf"),
        (lambda: sam_grad(total, 0.1, method=optax_sam.asam()), "rho cannot be given beside"),
        (lambda: sam_grad(total, method=optax.adam(0.1)), "method must be a method of this"),
        (lambda: sam_grad(total, method=optax_sam.vasso(0.1, theta=0.5))(W), "keeps state"),
    ],
)
def test_bad_input_names_the_argument_and_the_fix(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
