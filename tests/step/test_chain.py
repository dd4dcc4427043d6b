"""`sam` as a transformation, among other transformations and in a training loop."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import long_tail, loop_oracle
from helpers.compare import assert_close, flat
from helpers.problems import (
    classifier_loss,
    counting,
    numpy_grad,
    numpy_sam_grad,
    reference_batches,
    reference_params,
    training_step,
)

import optax_sam
from optax_sam import get_info, sam
from optax_sam._base import hardware

BASES = {
    "sgd": lambda: optax.sgd(0.1, momentum=0.9),
    "adamw": lambda: optax.adamw(0.03, weight_decay=0.1),
    "lion": lambda: optax.chain(optax.lion(0.01), optax.ema(0.5)),
    "adafactor": lambda: optax.adafactor(0.03, min_dim_size_to_factor=2),
    "muon": lambda: optax.contrib.muon(0.03),
    "schedule_free": lambda: optax.contrib.schedule_free_adamw(0.03),
    "multi_steps": lambda: optax.MultiSteps(optax.sgd(0.1), 2).gradient_transformation(),
    "apply_if_finite": lambda: optax.apply_if_finite(optax.adam(0.03), 3),
    "clip": lambda: optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.1)),
    "decay": lambda: optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1)),
    "plateau": lambda: optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(patience=1)),
}


@long_tail.parametrize("name", BASES, quick=["adamw", "multi_steps"])
def test_the_next_transformation_receives_sams_gradient(name, x64):
    base = optax.with_extra_args_support(BASES[name]())
    tx = optax.chain(sam(0.3), base)
    params = expected = reference_params()
    state, base_state = tx.init(params), base.init(params)
    step, base_update = jax.jit(training_step(tx)), jax.jit(base.update)
    for batch in reference_batches()[:4]:
        params, state = step(params, state, batch, value=1.0)
        grads = numpy_sam_grad(expected, batch, 0.3)
        updates, base_state = base_update(grads, base_state, expected, value=1.0)
        expected = optax.apply_updates(expected, updates)
    assert_close((params, state[1]), (expected, base_state), 1e-9)


def test_rho_zero_is_exactly_the_base_optimizer():
    results = []
    for tx in (optax.chain(sam(0.0), optax.adam(0.03)), optax.chain(optax.adam(0.03))):
        params = reference_params()
        results.append(jax.jit(training_step(tx))(params, tx.init(params), reference_batches()[0]))
    chex.assert_trees_all_equal(results[0][0], results[1][0])


@pytest.mark.slow
def test_a_schedule_is_followed_under_scan_and_counts_match(x64):
    tx = optax.chain(
        sam(optax.linear_schedule(0.5, 0.0, 5)), optax.adam(optax.constant_schedule(0))
    )
    params, batches = reference_params(), reference_batches()

    def step(state, batch):
        _, state = training_step(tx)(params, state, batch)
        return state, get_info(state)

    stacked = jax.tree.map(lambda *x: jnp.stack(x), *batches)
    state, info = jax.lax.scan(step, tx.init(params), stacked)
    np.testing.assert_allclose(info.rho, [0.5, 0.4, 0.3, 0.2, 0.1, 0], atol=1e-7)
    first = numpy_grad(params, batches[0])
    assert info.grad_norm[0] == pytest.approx(np.linalg.norm(flat(first)), rel=1e-12)
    moved = optax.tree.add_scale(params, 0.5 / np.linalg.norm(flat(first)), first)
    np.testing.assert_allclose(info.perturbed_loss[0], classifier_loss(moved, batches[0]), 1e-12)
    np.testing.assert_allclose(info.loss[0], classifier_loss(params, batches[0]), 1e-12)
    assert [int(count) for _, count in optax.tree.get_all_with_path(state, "count")] == [6, 6]


def test_value_fn_gets_only_the_extras_that_it_names():
    def value_fn(w, batch, scale, *, shift=0.0):
        return scale * jnp.sum((w - shift - batch) ** 2) / 2, "aux"

    w, tx = jnp.array([4.0]), sam(0.5)
    extras = {"scale": 2.0, "shift": 1.0, "value": 7.0, "w": "for another link"}
    for fn in (
        value_fn,
        jax.jit(lambda w, batch, scale, shift: value_fn(w, batch, scale, shift=shift)[0]),
    ):
        updates, state = tx.update(None, tx.init(w), w, value_fn=fn, batch=1.0, **extras)
        assert (updates, get_info(state).loss) == (5.0, 4.0)
    bound = functools.partial(value_fn, batch=1.0, scale=1.0)
    assert tx.update(None, tx.init(w), w, value_fn=bound)[0] == 3.5


@long_tail.parametrize(
    "static", [{}, {"m": 4}, {"mask": lambda p: dict.fromkeys(p, True)}], quick=[0]
)
def test_inject_hyperparams_changes_rho_between_steps(static, x64):
    tx = optax.inject_hyperparams(sam, static_args=tuple(static))(rho=0.1, **static)
    params, batch = reference_params(), jax.tree.map(lambda x: x[:4], reference_batches()[0])
    state = optax.tree.set(tx.init(params), rho=jnp.array(0.4))
    update = jax.jit(functools.partial(tx.update, value_fn=classifier_loss))
    updates, state = update(None, state, params, batch=batch)
    assert_close(updates, numpy_sam_grad(params, batch, 0.4), 1e-12)
    assert get_info(state).rho == 0.4


@pytest.mark.parametrize("failing_pass", ["first", "masked leaf of the first", "second"])
@pytest.mark.parametrize("bad", [jnp.nan, jnp.inf])
def test_a_bad_pass_makes_apply_if_finite_skip(failing_pass, bad):
    def value_fn(w):
        # The ReLU has a zero gradient at NaN, so the second pass alone would hide the first's.
        cliff = bad if failing_pass == "second" else 1.0
        return jax.nn.relu(w["a"]) * jnp.where(w["a"] > 1.01, cliff, 1.0) + w["b"]

    w = {"a": jnp.array(1.0), "b": jnp.array(1.0)}
    grads = {
        "a": bad if failing_pass == "first" else 1.0,
        "b": bad if "leaf" in failing_pass else 1.0,
    }
    tx = optax.chain(sam(mask={"a": True, "b": False}), optax.apply_if_finite(optax.adam(0.1), 5))
    updates, state = tx.update(grads, tx.init(w), w, value_fn=value_fn)
    np.testing.assert_array_equal(flat(updates), 0)
    assert state[1].notfinite_count == 1
    assert np.isfinite(flat(state)).all()


def test_a_negative_schedule_is_not_followed_silently():
    tx, w = sam(lambda step: -0.1 - step), jnp.ones(1)
    assert np.isnan(jax.jit(lambda state: tx.update(w, state, w, value_fn=jnp.sum)[0])(tx.init(w)))


def scaled_update(loss_scale, rho=0.3):
    def value_fn(params, batch):
        half = optax.tree.cast((params, batch["x"]), jnp.float16)
        return classifier_loss(half[0], {**batch, "x": half[1]}).astype(jnp.float32) * loss_scale

    tx = optax.chain(sam(rho), optax.scale(1 / loss_scale), optax.apply_if_finite(optax.sgd(1), 9))
    params, batch = reference_params(), reference_batches()[0]
    moved, state = jax.jit(training_step(tx, value_fn))(params, tx.init(params), batch)
    return optax.tree.sub(params, moved), state


@pytest.mark.slow
def test_loss_scaling_in_float16():
    expected = numpy_sam_grad(reference_params(), reference_batches()[0], 0.3)
    for loss_scale in (1.0, 2.0**15):
        assert_close(scaled_update(loss_scale)[0], expected, 5e-3)


def test_overflow_in_the_second_pass_alone_is_seen():
    def value_fn(w):
        return jnp.sum(w.astype(jnp.float16) ** 2).astype(jnp.float32) * 2.0**15

    w = jnp.array([0.75])
    tx = optax.chain(sam(0.5), optax.scale(2.0**-15), optax.apply_if_finite(optax.sgd(1.0), 9))
    grads = jax.grad(value_fn)(w)
    updates, state = tx.update(grads, tx.init(w), w, value_fn=value_fn)
    assert np.isfinite(grads).all()
    assert (updates, state[2].notfinite_count) == (0, 1)


@pytest.mark.filterwarnings("ignore:params.* is bfloat16")
@long_tail.parametrize("dtype", [jnp.float32, jnp.bfloat16], quick=[0])
def test_donated_steps_trace_once(dtype):
    if dtype == jnp.bfloat16 and not jax.config.read("jax_disable_most_optimizations"):
        pytest.skip("On some CPUs, LLVM aborts on these tiny bfloat16 matrices.")
    tx = optax.chain(sam(), optax.adam(0.01))
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(training_step(tx), 1), donate_argnums=(0, 1))
    params = reference_params(dtype)
    state = tx.init(params)
    for batch in reference_batches(dtype)[:5]:
        params, state = step(params, state, batch)
    assert (optax.tree.get(state, "count"), params["w1"].dtype) == (5, dtype)


def test_a_step_takes_two_gradients():
    loss_fn, passes = counting(classifier_loss)
    tx, params = optax.chain(sam(), optax.adam(0.01)), reference_params()
    tx.update(None, tx.init(params), params, value_fn=loss_fn, batch=reference_batches()[0])
    jax.effects_barrier()
    assert sorted(passes) == ["backward"] * 2 + ["forward"] * 2


def scanned_with_dropout(params, batch):
    def layer(x, key):
        return jax.nn.gelu(x @ params["w"]) * jax.random.bernoulli(key, 0.9, x.shape), None

    keys = jax.random.split(jax.random.key(0))
    x, _ = jax.lax.scan(jax.checkpoint(layer), batch["x"], keys)
    return jax.jit(loop_oracle.loss_fn)(params, {**batch, "x": x})


@pytest.mark.parametrize(
    ("method", "loss_fn"),
    [(sam(), scanned_with_dropout), (sam("auto"), loop_oracle.loss_fn)],
)
@pytest.mark.slow
def test_passing_the_plain_gradient_takes_no_other_pass(method, loss_fn):
    params, batch = loop_oracle.make_problem(16, (64, 64, 64))

    def cost(gradient):
        def step(params, state, batch):
            grads = gradient(params, batch)
            return method.update(grads, state, params, value_fn=loss_fn, batch=batch)

        compiled = jax.jit(step).lower(params, method.init(params), batch).compile()
        return compiled.as_text().count(" dot("), compiled.memory_analysis().temp_size_in_bytes

    (products, memory), (least, least_memory) = cost(jax.grad(loss_fn)), cost(lambda *_: None)
    assert products == least > 0
    assert memory <= least_memory + 4 * flat(params).size


@pytest.mark.slow
@pytest.mark.parametrize(
    "other_loss",
    [
        lambda params, batch: scanned_with_dropout(params, {**batch, "y": batch["x"]}),
        lambda params, batch: scanned_with_dropout(params, batch) * 1.5,
        lambda params, batch: jax.jit(lambda p: loop_oracle.loss_fn(p, batch))(params),
    ],
)
def test_a_gradient_that_is_computed_almost_alike_is_kept(other_loss):
    (params, batch), tx = loop_oracle.make_problem(4, (3, 3, 3)), sam(0.0)

    @jax.jit
    def step(params, batch):
        grads = jax.grad(other_loss)(params, batch)
        extras = {"value_fn": scanned_with_dropout, "batch": batch}
        return tx.update(grads, tx.init(params), params, **extras)[0], grads

    assert_close(*step(params, batch), 1e-5)


@pytest.mark.slow
def test_loops_that_differ_only_inside_are_told_apart():
    def loss(factor, w):
        return jax.lax.scan(lambda x, _: (jnp.sin(factor * x * w), None), 1.0, length=2)[0]

    def step(w):
        grads = jax.grad(functools.partial(loss, 2.0))(w)
        value_fn = functools.partial(loss, 3.0)
        return sam(0.0).update(grads, sam().init(w), w, value_fn=value_fn)[0], grads

    np.testing.assert_allclose(*jax.jit(step)(0.3), rtol=1e-6)
    np.testing.assert_allclose(*jax.jit(jax.jacfwd(step))(0.3), rtol=1e-5)
    np.testing.assert_allclose(*jax.jit(jax.jacrev(step))(0.3), rtol=1e-5)


def test_a_value_fn_with_keywords_gets_all_but_optax_s_own():
    def value_fn(w, **settings):
        assert settings.keys() == {"scale"}
        return settings["scale"] * w**2

    updates, _ = sam(0.5).update(
        None, sam().init(1.0), 1.0, value_fn=value_fn, scale=2.0, value=7.0
    )
    assert updates == 6.0


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("options", [{}, {"m": 1}, {"microbatch_size": 3}], ids=str)
def test_a_training_step_lowers_for_accelerators(platform, options):
    tx, params = optax.chain(sam(**options), optax.adam(0.01)), reference_params()
    export = jax.export.export(jax.jit(training_step(tx)), platforms=[platform])
    with hardware.accelerator(16 * hardware.GIB):
        exported = export(params, tx.init(params), reference_batches()[0])
    assert exported.platforms == (platform,)
    assert "dot_general" in exported.mlir_module()


@pytest.mark.slow
def test_an_ensemble_trains_under_vmap(x64):
    tx, batch = sam(0.3), reference_batches()[0]
    members = [reference_params(), optax.tree.scale(0.5, reference_params())]
    params = jax.tree.map(lambda *x: jnp.stack(x), *members)
    moved, state = jax.jit(jax.vmap(training_step(tx), (0, 0, None)))(
        params, jax.vmap(tx.init)(params), batch
    )
    expected = jax.tree.map(
        lambda *x: np.stack(x), *(numpy_sam_grad(p, batch, 0.3) for p in members)
    )
    assert_close(optax.tree.sub(moved, params), expected, 1e-12)
    np.testing.assert_allclose(get_info(state).rho, [0.3, 0.3])


@pytest.mark.parametrize("options", [{}, {"m": 4}], ids=str)
def test_a_value_fn_that_ignores_its_parameters_warns(options):
    params, tx = reference_params(), sam(**options)

    @jax.jit
    def step(params, batch):
        def value_fn(_, batch):
            return classifier_loss(params, batch)

        return tx.update(None, tx.init(params), params, value_fn=value_fn, batch=batch)

    with pytest.warns(UserWarning, match="value_fn does not depend on its first argument"):
        step.trace(params, reference_batches()[0])


def test_map_params_finds_the_moving_average():
    tx, params = optax_sam.vasso(0.1, theta=0.5), reference_params()
    state = optax.tree.map_params(tx, jnp.ones_like, tx.init(params))
    assert flat(state).sum() == flat(params).size


W = {"a": jnp.ones(2), "b": jnp.ones(1)}


def update(tx, grads=W, params=W, **extras):
    extras = {"value_fn": lambda w: w["a"].sum(), **extras}
    return tx.update(grads, tx.init(W), params, **extras)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sam(-1.0), "rho must lie in"),
        (lambda: sam(optax.adam(0.1)), r"optax.chain\(sam"),
        (lambda: sam().update(W, sam().init(W), W, grad_fn=abs), "grad_fn belongs to"),
        (lambda: sam(combine=None), "There is no option combine"),
        (lambda: update(sam(), params=None), r"params is None.* tx.update\(grads, state, params,"),
        (lambda: sam().update(W, sam().init(W), W), "value_fn must be a function, got None"),
        (
            lambda: update(sam(), value_fn=lambda w, x: 0.0),
            r"cannot be called as value_fn\(params\)",
        ),
        (lambda: update(sam(), value_fn=lambda w: w["a"]), "value_fn must return a real floating"),
        (lambda: update(sam(), grads={"a": W["a"]}), "grads must have the structure"),
        (lambda: update(sam(), grads={**W, "b": W["a"]}), "grads must have the structure"),
        (lambda: update(sam(m=1)), "The batch is missing"),
        (lambda: optax.masked(sam(), {"a": True, "b": False}).init(W), "mask="),
        (lambda: optax.partition({0: sam(), 1: optax.sgd(1)}, {"a": 0, "b": 1}).init(W), "mask="),
        (lambda: optax.inject_hyperparams(sam)(m=2).init(W), r"static_args=\('m'"),
        (
            lambda: optax.inject_hyperparams(sam)(
                mask=lambda params: jax.tree.map(lambda x: x.ndim < 2, params)
            ).init(W),
            r"static_args=\('mask',\)",
        ),
        (lambda: get_info(optax.adam(0.1).init(W)), "exactly one .* holds 0"),
    ],
)
def test_bad_input_names_the_argument_and_the_fix(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
