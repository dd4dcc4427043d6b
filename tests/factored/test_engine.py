"""The factored engine gives the plain result, and is really taken."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import long_tail
from helpers.architectures import ARCHITECTURES, BATCH, WIDTH, normal, score
from helpers.compare import assert_close, flat
from jax.flatten_util import ravel_pytree

import optax_sam
from optax_sam import parts
from optax_sam._factored import reductions

CLIP = 0.05


def everything(loss_fn, params, batch, **options):
    return {
        "sam": optax_sam.sam_grad(loss_fn, 0.3, m=1, **options)(params, batch),
        "norms": optax_sam.per_example_grad_norms(loss_fn, **options)(params, batch),
        "clipped": optax_sam.clipped_grad_sum(loss_fn, CLIP, **options)(params, batch),
        "gram": optax_sam.per_example_gram(loss_fn, **options)(params, batch),
        "moments": optax_sam.per_example_grad_moments(loss_fn, **options)(params, batch),
    }


def by_a_loop(loss_fn, params, batch):
    vector, unravel = ravel_pytree(params)
    grad = jax.jit(lambda v, example: ravel_pytree(jax.grad(loss_fn)(unravel(v), example))[0])
    examples = [batch[i : i + 1] for i in range(len(batch))]
    rows = np.stack([grad(vector, example) for example in examples])
    norms = np.linalg.norm(rows, axis=1)
    moved = np.asarray(vector) + 0.3 * rows.conj() / norms[:, None]
    return {
        "sam": np.mean([grad(*pair) for pair in zip(moved, examples, strict=True)], axis=0),
        "norms": norms,
        "clipped": np.minimum(1, CLIP / norms) @ rows,
        "gram": (rows.conj() @ rows.T).real.ravel(),
        "moments": np.concatenate([rows.mean(0), rows.var(0)]),
    }


def assert_exact(loss_fn, params, batch, **options):
    results = jax.jit(lambda *args: everything(loss_fn, *args, **options))(params, batch)
    for name, expected in by_a_loop(loss_fn, params, batch).items():
        assert_close(flat(results[name]), expected, 1e-10)


def factored_leaves(*problem, **options):
    return [leaf.path for leaf in optax_sam.explain(*problem, **options).leaves if leaf.factored]


@long_tail.parametrize("name", ARCHITECTURES, quick=["stacked_under_scan", "custom_derivatives"])
def test_architectures_are_exact_and_factored(name, x64):
    build, wanted = ARCHITECTURES[name]
    problem = build()
    # These two would mix the examples of a batch, and are meant for batches of one.
    options = (
        {"reduction": "mean"} if name in ("operations_without_rules", "no_batched_form") else {}
    )
    assert_exact(*problem, **options)
    found = factored_leaves(*problem, **options)
    assert [leaf for leaf in wanted if not any(leaf in path for path in found)] == []


@pytest.mark.parametrize("factored", [True, False])
@pytest.mark.slow
def test_microbatches(factored, x64, strict):
    assert_exact(*ARCHITECTURES["tied_embedding"][0](), microbatch_size=2, factored=factored)


VIEWS = [
    lambda w: w,
    lambda w: w.T,
    lambda w: -w / 2,
    lambda w: w[::-1],
    lambda w: w + w.T,
    lambda w: w - jnp.eye(WIDTH),
    lambda w: w.reshape(4, 6, WIDTH).swapaxes(0, 1).reshape(WIDTH, WIDTH),
    lambda w: w.reshape(4, 6, 4, 6).swapaxes(1, 2).reshape(WIDTH, WIDTH),
    lambda w: jnp.pad(w[2:], ((1, 1), (0, 0))),
    lambda w: jnp.vstack([w[12:], w[:12]]),
    lambda w: w[jnp.arange(WIDTH) // 2],
    lambda w: w * jnp.arange(1.0, WIDTH + 1) / WIDTH,
    jnp.tanh,
]
LAYERS = [
    lambda w, x: jnp.tanh(x @ w),
    lambda w, x: x + jnp.einsum("oi,bi->bo", w, jnp.sin(x)),
    lambda w, x: x * (1 + jnp.mean(w * w)) + jax.nn.softplus(x @ w),
    lambda w, x: jnp.tanh(x @ (w * jnp.cos(x[0].sum()))),
    lambda w, x: x + jnp.tanh(w[jnp.argmax(x, axis=1)]),
    jax.checkpoint(lambda w, x: jax.nn.gelu(x @ w)),
    lambda w, x: jax.lax.scan(lambda h, _: (jnp.tanh(h @ w), None), x, length=2)[0],
    lambda w, x: jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, jnp.stack([w, w.T]))[0],
    lambda w, x: jax.lax.cond(x[0, 0] > 0, lambda: jnp.tanh(x @ w), lambda: x + w[0]),
]


@pytest.mark.slow
@hypothesis.settings(max_examples=8, phases=[hypothesis.Phase.generate])  # Shrinking takes minutes.
@hypothesis.given(
    st.lists(
        st.tuples(st.sampled_from(LAYERS), st.sampled_from(VIEWS), st.integers(0, 2)),
        min_size=2,
        max_size=4,
    )
)
def test_random_programs_are_exact(program):
    def loss_fn(params, x):
        for layer, view, index in program:
            x = layer(view(params[index]), x)
        return score(x @ params[3])

    with jax.enable_x64(True):
        assert_exact(loss_fn, list(normal(4, WIDTH, WIDTH)), normal(BATCH, WIDTH), reduction="mean")


def mlp(width=WIDTH, batch=6):
    def loss_fn(p, x):
        return score(jnp.tanh(x @ p["first"] + p["bias"]) @ p["second"])

    params = {
        "first": normal(width, width),
        "bias": normal(width),
        "second": normal(width, width + 8),
    }
    return loss_fn, params, normal(batch, width)


METHODS = {
    "mask": (
        lambda **o: optax_sam.sam(0.3, mask={"first": True, "bias": True, "second": False}, **o),
        2,
    ),
    "gsam": (lambda **o: optax_sam.gsam(0.3, alpha=0.5, **o), 2),
    "gnp": (lambda **o: optax_sam.gnp(0.3, alpha=0.5, **o), 2),
    "friendly": (lambda **o: optax_sam.friendly_sam(0.3, sigma=1.0, decay=0.5, **o), 2),
    "vasso": (lambda **o: optax_sam.vasso(0.3, theta=0.5, **o), 2),
    "look": (lambda **o: optax_sam.look_sam(0.3, alpha=0.5, every=2, **o), 2),
    "multi_step": (lambda **o: optax_sam.multi_step_sam(0.3, steps=2, **o), 2),
    "p=3": (lambda **o: optax_sam.sam(0.3, p=3, **o), 0),
    "asam": (lambda **o: optax_sam.asam(0.3, **o), 0),
    "second_order": (lambda **o: optax_sam.sam(0.3, second_order=True, **o), 0),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_methods_stay_factored_or_fall_back(name, x64):
    make, factored = METHODS[name]
    loss_fn, params, batch = mlp(width=64)

    def two_steps(tx):
        def step(state, x):
            grads, state = tx.update(None, state, params, value_fn=loss_fn, batch=x)
            return state, grads

        return jax.lax.scan(step, tx.init(params), jnp.stack([batch, jnp.cos(batch)]))

    assert_close(two_steps(make(m=2)), two_steps(make(m=2, factored=False)), 1e-10)
    assert len(factored_leaves(loss_fn, params, batch, method=make(m=2))) == factored


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tied_embedding", "custom_derivatives", "stacked_under_scan"])
def test_an_outer_vmap_and_grad(name, x64):
    loss_fn, params, batch = ARCHITECTURES[name][0]()

    def outer(factored):
        def size(params, rho):
            grads = optax_sam.sam_grad(loss_fn, rho, m=1, factored=factored)(params, batch)
            return optax.tree.norm(grads)

        return jax.jit(jax.vmap(jax.grad(size, (0, 1)), (None, 0)))(params, jnp.array([0.1, 0.4]))

    assert_close(outer(True), outer(False), 1e-9)


@pytest.mark.slow
def test_mixed_precision_is_factored_and_as_accurate_as_the_plain_version():
    exact_loss, params, batch = mlp(width=64)

    def loss_fn(*args):
        return exact_loss(*optax.tree.cast(args, jnp.bfloat16)).astype(jnp.float32)

    assert len(factored_leaves(loss_fn, params, batch)) == 2
    results = jax.jit(lambda *args: everything(loss_fn, *args))(params, batch)
    for name, expected in by_a_loop(exact_loss, params, batch).items():
        assert_close(flat(results[name]), expected, 2e-2)


def test_bfloat16_parameters_are_rounded_as_in_the_plain_version():
    loss_fn, params, batch = mlp()
    report = optax_sam.explain(loss_fn, *optax.tree.cast((params, batch), jnp.bfloat16))
    assert [leaf.reason for leaf in report.leaves[1:]] == ["it is rounded to low precision"] * 2


def cancelling(gap):
    """Two tokens whose gradients cancel, but for `gap`."""
    x = normal(16, 1, 64)
    return jnp.concatenate([x, -x + gap * normal(17, 1, 64)[1:]], axis=1)


def test_cancellation_costs_no_more_than_a_dense_gradients_rounding():
    norms = jax.jit(
        optax_sam.per_example_grad_norms(lambda w, x: jnp.sum(x @ w * normal(1, 1, 48)))
    )
    for gap in (0, 1e-7, 1e-5, 1e-4, 1e-3, 1e-2, 1):
        x = cancelling(gap)
        exact = np.linalg.norm(np.asarray(x, float).sum(1), axis=1) * np.linalg.norm(
            normal(1, 1, 48)
        )
        found = norms(normal(64, 48), x)
        np.testing.assert_allclose(found, exact, rtol=1e-5, atol=2e-6)


def test_a_small_residual_of_large_shared_arrays_keeps_its_digits():
    w, target = normal(16, 16), normal(16, 16) + 1e-3 * normal(17, 16)[1:]

    def loss_fn(w, t):
        return jnp.sum((t[:, None, None] * w - target) ** 2) / (2 * len(t))

    exact = np.linalg.norm(np.asarray(w, float) - np.asarray(target, float))
    results = jax.jit(lambda *args: everything(loss_fn, *args))(w, jnp.ones(3))
    np.testing.assert_allclose(results["norms"], exact, rtol=1e-5)
    np.testing.assert_allclose(results["gram"], exact**2, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 2])
def test_extreme_factors(tokens):
    def loss_fn(w, x, size):
        return size * jnp.sum(jnp.sin(x @ w))

    w, x = normal(32, 32), normal(4, tokens, 32)

    @jax.jit
    def results(size):
        return [
            optax_sam.per_example_grad_norms(loss_fn)(w, x, size),
            optax_sam.sam_grad(loss_fn, 1.0, m=1)(w, x, size),
        ]

    for size in (1e-25, 1e25):
        assert_close(optax.tree.scale(1 / size, results(size)), results(1.0), 1e-5)
    np.testing.assert_array_equal(flat(results(0.0)), 0)


@pytest.mark.slow
def test_a_saturated_layer_stays_zero_when_the_gradient_is_tiny():
    def loss_fn(params, x):
        return 1e-30 * jnp.sum(jnp.sin(jnp.tanh(x @ params[0]) @ params[1]))

    params, x = (normal(32, 32), normal(32, 32)), 1e30 * normal(4, 1, 32)
    found, dense = (
        jax.jit(optax_sam.sam_grad(loss_fn, 0.3, m=1, factored=flag))(params, x)
        for flag in (True, False)
    )
    np.testing.assert_array_equal(found[0], 0)
    assert_close(1e30 * found[1], 1e30 * dense[1], 1e-4)


def test_the_variance_of_nearly_equal_gradients_does_not_cancel():
    x = 100 + 0.1 * normal(8, 32)
    _, variance = optax_sam.per_example_grad_moments(lambda w, x: jnp.sum(x @ w))(normal(32, 16), x)
    np.testing.assert_allclose(variance[:, 0], np.asarray(x, float).var(0), rtol=1e-4)


def temporary_bytes(fn, *args):
    return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    "make",
    [
        lambda f, **o: optax_sam.sam_grad(f, m=1, **o),
        lambda f, **o: optax_sam.clipped_grad_sum(f, 1.0, **o),
        optax_sam.per_example_grad_norms,
        optax_sam.per_example_gram,
        optax_sam.per_example_grad_moments,
    ],
    ids=["sam", "clipped", "norms", "gram", "moments"],
)
@pytest.mark.slow
def test_no_example_gets_a_copy_of_the_weights(make):
    loss_fn, params, batch = mlp(width=256, batch=32)
    fast, plain = (
        jax.make_jaxpr(make(loss_fn, microbatch_size=32, factored=factored))(params, batch)
        for factored in (True, False)
    )
    assert "f32[32,256,256]" in str(plain)
    assert "f32[32,256,256]" not in str(fast)
    copy = sum(x.nbytes for x in params.values())
    assert temporary_bytes(make(loss_fn, microbatch_size=32), params, batch) < 6 * copy


@pytest.mark.slow
def test_what_cannot_be_factored_runs_in_bounded_memory():
    loss_fn, params, batch = mlp(width=512, batch=256)
    assert temporary_bytes(optax_sam.sam_grad(loss_fn, m=1, p=3), params, batch) < 40 * 2**20


def test_injected_hyperparameters_keep_the_fast_path():
    loss_fn, params, batch = mlp(width=64)
    tx = optax.inject_hyperparams(optax_sam.sam, static_args="m")(rho=0.1, m=1)
    traced = jax.make_jaxpr(lambda s: tx.update(None, s, params, value_fn=loss_fn, batch=batch))
    (branch,) = [e for e in traced(tx.init(params)).eqns if e.primitive.name == "cond"]
    assert ["f32[6,64,64]" in str(b) for b in branch.params["branches"]] == [True, False]


def test_checkpoint_keeps_its_barrier(x64):
    loss_fn, params, batch = ARCHITECTURES["checkpointed"][0]()
    lowered = jax.jit(optax_sam.sam_grad(loss_fn, m=1)).lower(params, batch)
    # Two layers, in two passes, and again in the branch for a doubtful example.
    assert lowered.as_text().count("optimization_barrier") == 8


def test_explain_prints_each_leaf_with_its_reason_and_memory(capsys):
    loss_fn, params, batch = mlp(width=64, batch=64)
    report = optax_sam.explain(loss_fn, params, batch, m=1)
    lines = capsys.readouterr().out.splitlines()
    assert lines[2].split() == [
        "['first']",
        "64x64",
        "factored",
        "512",
        "B",
        "16",
        "KiB",
        "rank",
        "1",
    ]
    assert (report.groups, report.groups_at_once) == (64, 64)
    for options, reason in [
        ({"m": 32}, "factors of rank 32 would not be much smaller"),
        ({"m": 64}, "the batch is a single group"),
        ({"p": 3}, "needs it dense"),
        ({"factored": False}, "factored=False"),
    ]:
        leaf = optax_sam.explain(loss_fn, params, batch, **options).leaves[1]
        assert (leaf.factored, leaf.bytes_per_group) == (False, 64 * 64 * 4)
        assert reason in leaf.reason


def test_a_part_written_with_the_public_arithmetic_is_factored():
    def halfway(first, second):
        return parts.add(parts.reject(second, first), first, parts.inner(first, second))

    assert len(factored_leaves(*mlp(64), method=parts.sharpness_aware(combine=halfway, m=1))) == 2


@pytest.mark.parametrize("sizes", [(1, 2, 3), (1e-30, 1, 1e30), (0, 1, 2)])
def test_large_dense_leaves_of_any_size_side_by_side(sizes):
    sizes, x = np.float32(sizes), np.full((3, 256, 64), 1 / 128, np.float32)
    args = jnp.ones((256, 64)), sizes[:, None, None] * x

    def loss_fn(w, x):
        return jnp.sum(w * x)

    np.testing.assert_allclose(optax_sam.per_example_grad_norms(loss_fn)(*args), sizes, rtol=1e-5)
    clipped = optax_sam.clipped_grad_sum(loss_fn, 1.5)(*args)
    np.testing.assert_allclose(clipped, np.minimum(sizes, 1.5).sum() * x[0], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("large", [False, True])
def test_examples_whose_tokens_cancel_are_clipped_like_the_others(large, monkeypatch):
    if large:  # Large leaves wait for each other.
        monkeypatch.setattr(reductions, "_LARGE", 1)
    x, y = np.array(cancelling(1e-3)), np.asarray(normal(16, 1, 48))
    x[::3, 1] *= -1e-3

    def loss_fn(params, batch):
        x, y = batch
        return jnp.sum((x @ params[0] + 2 * x @ params[1]) * y) + 1e-3 * jnp.sum(params[2] * y)

    params = normal(64, 48), normal(64, 48), normal(48)
    grads = np.float64(x).sum(1)[:, :, None] * y
    rows = np.hstack([grads.reshape(16, -1), 2 * grads.reshape(16, -1), 1e-3 * y[:, 0]])
    norms = np.linalg.norm(rows, axis=1)
    limit = float(np.sort(norms)[4])
    fn = optax_sam.clipped_grad_sum(loss_fn, limit, microbatch_size=6)
    assert_close(flat(jax.jit(fn)(params, (x, y))), np.minimum(1, limit / norms) @ rows, 1e-3)
