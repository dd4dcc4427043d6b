"""Each method's own formula."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import long_tail
from helpers.compare import assert_close, flat
from helpers.problems import (
    REFERENCE,
    classifier_loss,
    counting,
    numpy_grad,
    numpy_sam_grad,
    reference_batches,
    reference_params,
    training_step,
)

import optax_sam
from optax_sam import parts


@long_tail.parametrize(
    "case", REFERENCE["cases"], quick=range(0, 35, 5), ids=lambda case: case["name"]
)
def test_reference_trajectory(case, x64):
    params, hyper, base = reference_params(), dict(case["hyper"]), dict(case["base"])
    if "p" in hyper:
        hyper["p"] = float(hyper["p"])
    if "mask" in hyper:
        hyper["mask"] = {name: name in hyper["mask"] for name in params}
    method = getattr(optax_sam, case["method"])(**hyper)
    tx = optax.chain(method, getattr(optax, base.pop("name"))(**base))
    step, state, trajectory = jax.jit(training_step(tx)), tx.init(params), []
    for batch in reference_batches():
        params, state = step(params, state, batch)
        trajectory.append(params)
    for index, name in ((0, "params_after_step_1"), (-1, "final_params")):
        expected = {leaf: np.array(value) for leaf, value in case[name].items()}
        np.testing.assert_allclose(flat(trajectory[index]), flat(expected), 0, case["atol"])


def results(tx, steps, loss_fn=classifier_loss):
    """The transformation's outputs at fixed parameters, and its last state."""
    params = reference_params()
    update = jax.jit(
        lambda state, batch: tx.update(None, state, params, value_fn=loss_fn, batch=batch)
    )
    state, outputs = tx.init(params), []
    for batch in reference_batches()[:steps]:
        grads, state = update(state, batch)
        outputs.append(grads)
    return outputs, state


@pytest.mark.parametrize(
    ("tx", "radii"),
    [
        (optax_sam.periodic_sam(0.3, every=3), [0.3, 0, 0, 0.3]),
        (optax_sam.late_sam(0.3, start=2), [0, 0, 0.3, 0.3]),
    ],
)
def test_steps_that_skip_return_the_plain_gradient(tx, radii, x64):
    outputs, _ = results(tx, 4)
    for grads, batch, rho in zip(outputs, reference_batches(), radii, strict=False):
        assert_close(grads, numpy_sam_grad(reference_params(), batch, rho), 1e-12)


@long_tail.parametrize(("p", "step_size"), [(2, None), (2, 0.1), (np.inf, 0.2)], quick=[0])
def test_projected_ascent(p, step_size, x64):
    params, batch = reference_params(), reference_batches()[0]
    vector, unravel = jax.flatten_util.ravel_pytree(params)
    eps = np.zeros(len(vector))
    for _ in range(3):
        g = flat(numpy_grad(unravel(vector + eps), batch))
        eps += (step_size or 2 * 0.25 / 3) * (g / np.linalg.norm(g) if p == 2 else np.sign(g))
        eps = eps * min(1, 0.25 / np.linalg.norm(eps)) if p == 2 else eps.clip(-0.25, 0.25)
    method = optax_sam.multi_step_sam(0.25, steps=3, step_size=step_size, p=p)
    grads = jax.jit(optax_sam.sam_grad(classifier_loss, method=method))(params, batch)
    assert_close(grads, numpy_grad(unravel(vector + eps), batch), 1e-12)


@pytest.mark.slow
def test_groups_share_a_moving_average_and_average_its_updates(x64):
    params, batches = reference_params(), reference_batches()
    vector, unravel = jax.flatten_util.ravel_pytree(params)
    outputs, _ = results(optax_sam.vasso(0.3, theta=0.4, m=4), 2)
    average, expected = flat(numpy_grad(params, batches[0])), 0
    for rows in (slice(0, 4), slice(4, 8)):
        group = jax.tree.map(lambda x, rows=rows: x[rows], batches[1])
        direction = 0.6 * average + 0.4 * flat(numpy_grad(params, group))
        moved = unravel(vector + 0.3 * direction / np.linalg.norm(direction))
        expected += flat(numpy_grad(moved, group)) / 2
    assert_close(flat(outputs[1]), expected, 1e-12)


@long_tail.parametrize(
    ("tx", "gradients"),
    [
        (optax_sam.momentum_sam(0.3, decay=0.9), 6),
        (optax_sam.look_sam(0.1, alpha=0.7, every=5), 8),
        (optax_sam.periodic_sam(0.1, every=3), 8),
        (optax_sam.late_sam(0.1, start=5), 7),
        (optax_sam.multi_step_sam(0.1, steps=3), 24),
        (optax_sam.gsam(0.1, alpha=0.5), 12),
    ],
    quick=[0, 1],
)
def test_passes_run_in_six_steps_that_log_their_loss(tx, gradients):
    loss_fn, passes = counting(classifier_loss)
    _, state = results(tx, 6, loss_fn)
    jax.effects_barrier()
    assert passes.count("backward") == passes.count("forward") == gradients
    info = optax_sam.get_info(state)
    plain = classifier_loss(reference_params(), reference_batches()[5])
    np.testing.assert_allclose(info.loss, info.perturbed_loss if gradients == 6 else plain, 1e-5)


def test_look_sam_does_not_amplify_rounding_when_gradients_are_parallel():
    w, tx = jnp.linspace(0.1, 3, 50), optax_sam.look_sam(0.1, alpha=0.7, every=2)
    update = jax.jit(lambda state: tx.update(w, state, w, value_fn=lambda w: w @ w / 2))
    np.testing.assert_array_equal(update(update(tx.init(w))[1])[0], w)


def test_asam_scales_weights_and_normalisation_scales_but_no_biases():
    shapes = {"kernel": (1, 1), "scale": (1,), "bias": (1,), "query_bias": (1, 1), "b1": (1,)}
    params = {name: jnp.full(shape, 3.0) for name, shape in shapes.items()}

    def loss_fn(params):
        return sum(jnp.sum(x**2) / 2 for x in jax.tree.leaves(params))

    grads = optax_sam.sam_grad(loss_fn, method=optax_sam.asam(1.0, eta=0.0))(params)
    length = np.sqrt(2 * 9**2 + 3 * 3**2)
    for name, g in grads.items():
        assert g.item() == pytest.approx(3 + (27 if name in ("kernel", "scale") else 3) / length)


def test_rho_follows_the_learning_rate():
    lr = optax.linear_schedule(1.5, 0.0, 6)
    rho = optax_sam.rho_from_learning_rate(lr, rho_max=0.6, rho_min=0.2, lr_max=1.25, lr_min=0.25)
    np.testing.assert_allclose(rho(jnp.arange(7)), [0.6, 0.6, 0.5, 0.4, 0.3, 0.2, 0.2], rtol=1e-6)


@pytest.mark.slow
def test_a_block_with_a_random_key_keeps_it_through_groups():
    def update(direction, key, params=None):
        key, draw = jax.random.split(key)
        return optax.tree.random_like(draw, direction), key

    noise = optax.GradientTransformation(lambda _: jax.random.key(0), update)
    whole, grouped = (
        results(parts.sharpness_aware(0.5, direction=noise, m=m), 2) for m in (None, 4)
    )
    assert_close(grouped[0], whole[0], 1e-5)  # Every group takes the same ascent.


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optax_sam.momentum_sam(0.1, decay=0.9, m=4), "m=4 makes no sense .* no first"),
        (lambda: optax_sam.momentum_sam(0.1, decay=0.9, second_order=True), "second_order=True"),
        (lambda: optax_sam.usam(0.1, p=3), "p=3 makes no sense here: .* no ball"),
        (lambda: optax_sam.multi_step_sam(0.1, steps=2, p=3), "Use p=2 or p=inf"),
        (lambda: optax_sam.multi_step_sam(0.1, steps=0), "steps must lie in"),
        (lambda: optax_sam.wsam(0.1, gamma=1.0), r"gamma must lie in \[0, 1\)"),
        (lambda: optax_sam.vasso(0.1, theta=0.0), r"theta must lie in \(0, 1\]"),
        (lambda: optax_sam.asam(eta=-1), "eta must lie in"),
        (lambda: optax_sam.look_sam(0.1, alpha=0.7, every=2.5), "every must be an integer"),
        (lambda: optax_sam.late_sam(0.1, start=-1), "start must lie in"),
        (lambda: parts.sharpness_aware(from_history=True), "needs a direction that remembers"),
        (lambda: parts.sharpness_aware(direction=jnp.sign), "direction must be an Optax"),
        (lambda: parts.sharpness_aware(geometry=parts.ball()), "geometry must be a function"),
    ],
)
def test_what_makes_no_sense_says_why(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
