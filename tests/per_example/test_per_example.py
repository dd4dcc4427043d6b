"""The per-example functions on one device."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import loop_oracle as oracle
from helpers.compare import assert_leaves_close
from helpers.loop_oracle import CLIP, PER_EXAMPLE, RHO, loss_fn, weights_of

import optax_sam

PARAMS, BATCH = oracle.make_problem(10)


def make(name, fn=loss_fn, **options):
    return getattr(optax_sam, name)(fn, *PER_EXAMPLE[name], **options)


def by_autodiff(fn):
    """The oracle's `example`, for any loss."""
    differentiate = jax.jit(jax.value_and_grad(fn))

    def example(params, batch, i):
        params = jax.tree.map(np.float32, params)
        return jax.device_get(differentiate(params, jax.tree.map(lambda x: x[i : i + 1], batch)))

    return example


@pytest.mark.parametrize(
    ("name", "microbatch_size"),
    [*zip(PER_EXAMPLE, [16, 1, 1, 16, 1, 16], strict=True)],
)
def test_equals_a_loop(name, microbatch_size, strict):
    actual = jax.jit(make(name, microbatch_size=microbatch_size))(PARAMS, BATCH)
    assert_leaves_close(actual, oracle.per_example(PARAMS, BATCH, CLIP)[name])


@pytest.mark.parametrize("name", PER_EXAMPLE)
def test_uneven_microbatches_with_aux_and_padding_of_nan(name, strict):
    def with_aux(params, batch):
        return loss_fn(params, batch), {"x": batch["x"], "label": batch["y"][0].argmax()}

    options = {"has_aux": True, "microbatch_size": 3, "example_weights": weights_of}
    fn = jax.jit(make(name, with_aux, **options))
    for weights in (np.ones(10), np.array([0, 0, 0, 2, 1, 5, 0, 1, 3, 0]), np.zeros(10)):
        batch = oracle.reweigh(BATCH, weights, nan_rows=np.flatnonzero(weights == 0))
        result, aux = fn(PARAMS, batch)
        assert_leaves_close(result, oracle.per_example(PARAMS, batch, CLIP)[name])
        assert_leaves_close(aux["x"], np.nan_to_num(batch["x"])[:, None])
        np.testing.assert_array_equal(aux["label"], batch["y"].argmax(1) * (weights > 0))


def test_the_clip_norm_of_these_tests_clips_some_examples_only():
    norms = oracle.per_example(PARAMS, BATCH, CLIP)["per_example_grad_norms"]
    assert norms.min() < CLIP < norms.max()


@pytest.mark.slow
def test_a_loss_of_one_example_works_with_keep_batch_dim_and_with_vmap():
    def of_one(params, example):
        return loss_fn(params, jax.tree.map(lambda x: x[None], example))

    expected = oracle.per_example(PARAMS, BATCH, CLIP)["per_example_sam_grad"]
    fn = make("per_example_sam_grad", of_one, keep_batch_dim=False)
    assert_leaves_close(jax.jit(fn)(PARAMS, BATCH), expected)
    fn = jax.vmap(optax_sam.sam_grad(of_one, RHO), in_axes=(None, 0))
    assert_leaves_close(jax.jit(fn)(PARAMS, BATCH), expected)


@pytest.mark.slow
def test_per_example_sam_grad_takes_sams_options():
    fn = jax.jit(make("per_example_sam_grad", second_order=True))
    mean = jax.tree.map(lambda x: np.mean(x, axis=0), jax.device_get(fn(PARAMS, BATCH)))
    assert_leaves_close(mean, oracle.sam(PARAMS, BATCH, 1, second_order=True)[1])


@pytest.mark.parametrize("name", ["per_example_grad", "per_example_grad_norms", "per_example_gram"])
@pytest.mark.slow
def test_tied_embeddings_a_layer_applied_twice_and_positions(name):
    def language_model(params, batch):
        tokens = batch["tokens"]
        hidden = params["embedding"][tokens] + params["positions"]
        hidden = jnp.tanh(jnp.tanh(hidden @ params["layer"]) @ params["layer"])
        logits = jax.nn.log_softmax(hidden @ params["embedding"].T)
        return -jnp.take_along_axis(logits, tokens[:, ::-1, None], axis=2).mean()

    rng = np.random.default_rng(0)
    shapes = {"embedding": (96, 64), "positions": (3, 64), "layer": (64, 64)}
    params = {key: np.float32(rng.normal(size=shape) / 8) for key, shape in shapes.items()}
    # As many examples as positions, with tokens repeated within and between them.
    batch = {"tokens": np.array([[1, 1, 2], [2, 5, 2], [7, 1, 7]]), "weight": np.ones(3)}
    expected = oracle.per_example(params, batch, CLIP, by_autodiff(language_model))[name]
    assert_leaves_close(jax.jit(make(name, language_model))(params, batch), expected)


@pytest.mark.slow
@pytest.mark.parametrize("microbatch_size", [None, 2])
def test_identical_examples_get_their_own_dropout_masks(microbatch_size):
    def dropped(w, x, key):
        return jnp.sum(w * x * jax.random.bernoulli(key, 0.5, x.shape))

    key, w, x = jax.random.key(1), np.ones(32, np.float32), np.ones((5, 32), np.float32)
    draw = jax.vmap(lambda i: jax.random.bernoulli(jax.random.fold_in(key, i), 0.5, (1, 32))[0])
    masks = np.float32(jax.jit(draw)(np.arange(5)))
    assert len(np.unique(masks, axis=0)) == 5
    for name, expected in [("per_example_grad", masks), ("per_example_gram", masks @ masks.T)]:
        fn = jax.jit(make(name, dropped, microbatch_size=microbatch_size))
        assert_leaves_close(fn(w, x, key), expected)


def test_keys_in_the_batch_are_left_as_they_are():
    def noisy(w, keys):
        return w * jax.random.normal(keys[0]), keys[0]

    keys = jax.random.split(jax.random.key(0), 5)
    fn = optax_sam.per_example_grad(noisy, microbatch_size=2, has_aux=True)
    grads, seen = jax.jit(fn)(1.0, keys)
    assert_leaves_close(grads, jax.vmap(jax.random.normal)(keys))
    np.testing.assert_array_equal(jax.random.key_data(seen), jax.random.key_data(keys))


@pytest.mark.slow
def test_the_clipped_sum_takes_the_dtype_that_is_asked_for():
    found = jax.jit(make("clipped_grad_sum", dtype=jnp.float16))(PARAMS, BATCH)
    assert {x.dtype for x in found.values()} == {np.dtype(np.float16)}
    assert_leaves_close(found, oracle.per_example(PARAMS, BATCH, CLIP)["clipped_grad_sum"], 1e-3)


@pytest.mark.slow
def test_an_example_ascends_only_in_the_leaves_of_the_mask():
    params, x = {"a": np.float32([1, 2]), "b": np.float32([3, -1])}, np.float32([[3, 4], [0, 2]])
    fn = optax_sam.per_example_sam_grad(
        lambda w, x: jnp.mean((x @ (w["a"] + w["b"])) ** 2) / 2, 0.5, mask={"a": True, "b": False}
    )
    # Both outputs are positive, so each rises by the radius times the length of its input.
    expected = (x @ (params["a"] + params["b"]) + 0.5 * np.array([5, 2]))[:, None] * x
    assert_leaves_close(fn(params, x), {"a": expected, "b": expected})


def test_awkward_leaves_keep_their_dtypes():
    def awkward(params, x):
        return jnp.mean(x * params["half"].astype(np.float32) + (x * params["z"] * 1j).real)

    params = {
        "half": jnp.ones((), jnp.bfloat16),
        "z": jnp.array(1 + 2j),
        "count": jnp.arange(2),
        "empty": jnp.zeros((0, 2)),
        "none": None,
    }
    x = np.float32([1, 3])
    names = ["per_example_grad", "per_example_gram", "per_example_grad_moments", "clipped_grad_sum"]
    grads, gram, (mean, variance), clipped = jax.jit(
        lambda params: [make(name, awkward)(params, x) for name in names]
    )(params)
    assert clipped["half"].dtype == np.float32  # Rounding would break its bound.
    for tree, leading in [(grads, (2,)), (mean, ())]:
        types = jax.tree.map(lambda x: (x.shape, x.dtype), tree)
        assert types == jax.tree.map(lambda x, n=leading: (n + x.shape, x.dtype), params)
    assert_leaves_close(grads["z"], 1j * x)  # As `jax.grad` has it.
    assert_leaves_close(gram, 2 * np.outer(x, x))
    assert_leaves_close((mean["z"], variance["z"], variance["half"]), (2j, 1.0, 1.0))
    assert_leaves_close(clipped["z"], 1j + 1j * CLIP / 2**0.5)


def test_the_variance_of_nearly_equal_gradients_does_not_cancel():
    x = np.float32(1000 + np.arange(10) / 8)
    fn = optax_sam.per_example_grad_moments(lambda w, x: jnp.mean(w * x), microbatch_size=3)
    assert_leaves_close(jax.jit(fn)(1.0, x)[1], np.var(np.float64(x)), 1e-3)


def test_huge_and_zero_gradients_are_clipped_to_the_norm():
    fn = optax_sam.clipped_grad_sum(lambda w, x: jnp.mean(x @ w), 2.0)
    x = np.float32([[3e25, 4e25], [0, 0]])
    assert_leaves_close(jax.jit(fn)(np.ones(2, np.float32), x), np.array([1.2, 1.6]))


@pytest.mark.slow
def test_an_equinox_model_is_a_tree_of_parameters():
    first = eqx.nn.Linear(3, 5, key=jax.random.key(0))
    last = eqx.nn.Linear(5, 2, use_bias=False, key=jax.random.key(0))
    dropout = eqx.nn.Dropout(0.5, inference=True)
    model = eqx.nn.Sequential([first, eqx.nn.Lambda(jnp.tanh), dropout, last])

    def arrays(model):
        return model[0].weight, model[0].bias, model[3].weight

    def as_params(model):
        w, b, v = arrays(model)
        return {"w": w.mT, "b": b, "v": v.mT}

    def model_loss(model, batch):
        return jnp.mean(jnp.sum((jax.vmap(model)(batch["x"]) - batch["y"]) ** 2, axis=1)) / 2

    model = eqx.tree_at(arrays, model, (PARAMS["w"].T, PARAMS["b"], PARAMS["v"].T))
    for m in (None, 4):
        grads = eqx.filter_jit(optax_sam.sam_grad(model_loss, RHO, m=m))(model, BATCH)
        assert_leaves_close(as_params(grads), oracle.sam(PARAMS, BATCH, m)[1])
    assert eqx.apply_updates(model, grads)[2].p == 0.5
    grads = eqx.filter_jit(optax_sam.per_example_grad(model_loss))(model, BATCH)
    assert_leaves_close(
        as_params(grads), oracle.per_example(PARAMS, BATCH, CLIP)["per_example_grad"]
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optax_sam.clipped_grad_sum(loss_fn, -1.0), "clip_norm must lie"),
        (lambda: optax_sam.clipped_grad_sum(loss_fn, 1.0, dtype=int), "dtype must be"),
        (lambda: optax_sam.per_example_gram(loss_fn, microbatch_size=0), "microbatch_size"),
        (lambda: optax_sam.per_example_grad(PARAMS), "loss_fn must be a function"),
        (lambda: optax_sam.per_example_grad(loss_fn, keep_batch_dim=0), "keep_batch_dim"),
        (lambda: optax_sam.per_example_sam_grad(loss_fn, method=optax_sam.sam(m=2)), "own group"),
        (lambda: optax_sam.per_example_sam_grad(loss_fn, p=3, method=optax_sam.asam()), "^p can"),
        (lambda: optax_sam.per_example_grad(lambda w, x: w * x)(1.0, np.ones(2)), "scalar"),
    ],
)
def test_bad_arguments_are_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
