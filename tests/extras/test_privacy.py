"""`privacy.clipped_grad` against jax-privacy's own."""

import dataclasses
import functools
import inspect

import chex
import dp_accounting
import jax
import jax.numpy as jnp
import jax_privacy
import numpy as np
import optax
import pytest
from helpers import long_tail
from helpers.device_layouts import make_mesh
from helpers.long_tail import slow
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from jax_privacy.experimental.execution_plan import BandMFExecutionPlanConfig

from optax_sam import privacy, sam_loss

RNG = np.random.default_rng(0)
PARAMS = {"a": RNG.normal(size=(24, 32)) / 5, "b": RNG.normal(size=32), "c": RNG.normal(size=32)}
PARAMS = jax.tree.map(np.float32, PARAMS)
# The gradients' norms lie on both sides of the clip norm, 2.
X = np.float32(RNG.normal(size=(8, 24)) * np.geomspace(0.01, 3, 8)[:, None])
PADDING = np.arange(8) % 3 == 1
KEY = jax.random.key(0)


def loss_fn(w, x):
    return jnp.mean(jnp.sin(jnp.tanh(x @ w["a"] + w["b"]) @ w["c"])) / 4


def with_aux(w, x):
    return loss_fn(w, x), {"hidden": x @ w["a"], "count": x.shape[0]}


def with_dropout(w, x, key):
    return loss_fn(w, x * jax.random.bernoulli(key, 0.5, x.shape))


def with_root(w, x):
    """Where x[:, 0] is 0, one entry of the gradient is NaN."""
    return loss_fn(w, x) + jnp.sqrt(jnp.abs(w["c"][0] * x[:, 0])).sum()


def both(fun, *args, options, **kwargs):
    options = {"l2_clip_norm": 2.0, **options}
    ours, theirs = (library.clipped_grad(fun, **options) for library in (privacy, jax_privacy))
    for relation in ("ADD_OR_REMOVE_ONE", "REPLACE_ONE"):
        relation = dp_accounting.NeighboringRelation[relation]
        assert ours.sensitivity(relation) == theirs.sensitivity(relation)
    assert ours.has_aux == theirs.has_aux
    return jax.jit(ours)(*args, **kwargs), jax.jit(theirs)(*args, **kwargs)


def assert_equal(ours, theirs):
    chex.assert_trees_all_equal_shapes_and_dtypes(ours, theirs)
    chex.assert_trees_all_close(ours, theirs, rtol=1e-4, atol=3e-6)


def test_the_signature_is_theirs():
    def described(fn):
        found = inspect.signature(fn).parameters.values()
        return [(p.name, p.kind, callable(p.default) or p.default) for p in found]

    assert described(privacy.clipped_grad) == described(jax_privacy.clipped_grad)


EVERYTHING = {"has_aux": True, "return_values": True, "return_grad_norms": True}


@long_tail.parametrize(
    ("fun", "args", "options"),
    [
        (with_aux, (PARAMS, X), {**EVERYTHING, "rescale_to_unit_norm": True, "normalize_by": 7}),
        (with_dropout, (PARAMS, X, KEY), {"prng_argnum": 2, "microbatch_size": 4}),
        (
            loss_fn,
            (PARAMS, X),
            {
                "pre_clipping_transform": lambda g: [3 * g["a"], g["b"][:5]],
                "return_grad_norms": True,
            },
        ),
        slow(with_dropout, (PARAMS, X, KEY), {}),
        slow(with_dropout, (PARAMS, X, jax.random.PRNGKey(0)), {}),
        slow(with_dropout, (PARAMS, X, jax.random.PRNGKey(0)), {"prng_argnum": 2}),
        slow(with_aux, (PARAMS, X.reshape(8, 1, 24)), {**EVERYTHING, "keep_batch_dim": False}),
        slow(loss_fn, (PARAMS, np.stack([X, X[::-1]], 1)), {"keep_batch_dim": False}),
        slow(loss_fn, (PARAMS, X), {"l2_clip_norm": 0.0}),
        slow(loss_fn, (PARAMS, X), {"l2_clip_norm": 0.0, "rescale_to_unit_norm": True}),
        slow(loss_fn, (PARAMS, X), {"l2_clip_norm": np.inf, "nan_safe": False}),
        slow(loss_fn, (PARAMS, X), {"l2_clip_norm": np.inf, "rescale_to_unit_norm": True}),
        slow(sam_loss(loss_fn, 0.3), (PARAMS, X), {}),
        slow(lambda w, x: loss_fn(w, x - x.mean(0) / 2), (PARAMS, X), {}),
        slow(lambda z, x: jnp.abs(x @ z).sum(), (X[0] + 1j * X[7], X), {}),
        slow(
            lambda x, scale, w, y: scale * loss_fn(w, x) * y.sum(),
            (X, 1.5, PARAMS, X[:, 0]),
            {"argnums": (2, 1), "batch_argnums": (0, 3)},
        ),
    ],
    quick=[1],
)
def test_results_are_theirs(fun, args, options):
    assert_equal(*both(fun, *args, options=options, is_padding_example=PADDING))


@pytest.mark.slow
def test_keyword_arguments_are_per_example_and_an_empty_batch_gives_zeros():
    def scaled(w, x, *, scale):
        return scale * loss_fn(w, x)

    assert_equal(*both(scaled, PARAMS, X, options={}, scale=X[:, 0]))
    empty = privacy.clipped_grad(loss_fn, l2_clip_norm=1.0)(PARAMS, X[:0])
    chex.assert_trees_all_equal(empty, optax.tree.zeros_like(PARAMS))


@pytest.mark.slow
def test_entries_that_are_not_finite_count_as_zero():
    x = X.copy()
    x[[1, 2, 5], 0], x[3], x[4], x[6, 1] = 0, np.nan, np.nan, np.inf
    assert_equal(*both(with_root, PARAMS, x, options={}, is_padding_example=PADDING))


@pytest.mark.slow
def test_without_nan_safe_such_entries_reach_the_sum():
    x, options = X.copy(), {"nan_safe": False}
    x[2, 0], x[4] = 0, np.nan
    ours, theirs = both(with_root, PARAMS, x, options=options, is_padding_example=PADDING)
    assert np.flatnonzero(np.isnan(ours["c"])) == [0]
    assert_equal(*jax.tree.map(np.nan_to_num, (ours, theirs)))


def test_one_example_moves_a_bfloat16_sum_by_at_most_the_sensitivity():
    grad_fn = privacy.clipped_grad(lambda w, x: (x @ w).sum(), l2_clip_norm=0.3, normalize_by=3.0)
    w, x = jnp.ones(24, "bfloat16"), jnp.asarray(RNG.normal(3, 1, (600, 24)), "bfloat16")
    without = jax.jit(lambda i: grad_fn(w, x, is_padding_example=jnp.arange(600) == i))
    moves = [np.linalg.norm(np.float64(without(-1)) - np.float64(without(i))) for i in range(9)]
    np.testing.assert_allclose(moves, grad_fn.sensitivity(), rtol=1e-3)


@pytest.mark.slow
def test_an_execution_plan_trains_as_it_does_on_theirs():
    config = BandMFExecutionPlanConfig(
        iterations=4,
        strategy=np.array([1.0, 0.5]),
        epsilon=None,
        delta=None,
        noise_multiplier=0.01,
        l2_clip_norm=2.0,
        normalize_by=3.0,
        sampling_prob=0.8,
        noise_seed=0,
    )
    names = "l2_clip_norm", "rescale_to_unit_norm", "normalize_by", "dtype"
    ours = functools.partial(privacy.clipped_grad, **{x: getattr(config, x) for x in names})

    def train(plan):
        tx = optax.chain(plan.noise_addition_transform, optax.sgd(1.0))

        @jax.jit
        def step(w, state, rows):
            total = plan.clipped_grad(loss_fn)(w, jnp.asarray(X)[rows], is_padding_example=rows < 0)
            updates, state = tx.update(total, state)
            return optax.apply_updates(w, updates), state

        w, state = PARAMS, tx.init(PARAMS)
        for rows in plan.batch_selection_strategy.batch_iterator(len(X), 0):
            w, state = step(w, state, jax_privacy.batch_selection.pad_to_multiple_of(rows, 8))
        return w

    assert_equal(train(dataclasses.replace(config.plan, clipped_grad=ours)), train(config.plan))


@pytest.mark.slow
def test_a_traced_clip_norm_and_a_norm_whose_square_overflows():
    @jax.jit
    def total(clip_norm):
        options = {"l2_clip_norm": clip_norm, "rescale_to_unit_norm": True, "microbatch_size": 2}
        x = jnp.array([[3e25, 4e25], [0, 1], [0, 0]])
        return privacy.clipped_grad(lambda w, x: (x @ w).sum(), **options)(jnp.ones(2), x)

    np.testing.assert_allclose([total(2.0), total(0.0)], [[0.6, 1.3], [0.6, 1.8]], rtol=1e-6)


@pytest.mark.slow
def test_dense_layers_are_not_multiplied_out(on_cpu):
    w = {"a": jnp.ones((512, 512)), "b": jnp.ones(512), "c": jnp.ones(512)}
    grad_fn = privacy.clipped_grad(loss_fn, l2_clip_norm=1.0, microbatch_size=64)
    used = jax.jit(grad_fn).lower(w, jnp.ones((64, 512))).compile().memory_analysis()
    assert used.temp_size_in_bytes < 10 * w["a"].nbytes


@pytest.mark.slow
def test_a_sharded_batch_gives_the_same_sum():
    grad_fn, x = privacy.clipped_grad(with_root, l2_clip_norm=2.0), X.copy()
    x[2, 0] = 0
    expected = jax_privacy.clipped_grad(with_root, l2_clip_norm=2.0)(PARAMS, x)
    for kind in (AxisType.Auto, AxisType.Explicit):
        with jax.set_mesh(make_mesh(kind)):
            assert_equal(jax.jit(grad_fn)(PARAMS, jax.device_put(x, P("data"))), expected)

    def summed(w, x):
        return jax.lax.psum(grad_fn(w, x), "data")

    specs = {"mesh": make_mesh(AxisType.Auto), "in_specs": (P(), P("data")), "out_specs": P()}
    assert_equal(jax.jit(jax.shard_map(summed, **specs))(PARAMS, x), expected)
    mapped = jax.pmap(summed, "data", in_axes=(None, 0), out_axes=None)
    assert_equal(mapped(PARAMS, x.reshape(4, 2, 24)), expected)


@pytest.mark.parametrize(
    ("options", "kwargs", "message"),
    [
        ({"spmd_axis_name": "data"}, {}, "spmd_axis_name='data'"),
        ({"dtype": jnp.bfloat16}, {}, "dtype=bfloat16"),
        ({"l2_clip_norm": -1.0}, {}, "l2_clip_norm must"),
        ({"normalize_by": 0}, {}, "normalize_by must"),
        ({"batch_argnums": ()}, {}, "batch_argnums must"),
        ({"batch_argnums": 0}, {}, "named twice"),
        ({"prng_argnum": 2}, {}, "prng_argnum names argument 2"),
        ({}, {"scale": 1.0}, "a row for each example"),
        ({}, {"is_padding_example": PADDING[:3]}, "is_padding_example must"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(options, kwargs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        privacy.clipped_grad(loss_fn, **{"l2_clip_norm": 1.0, **options})(PARAMS, X, **kwargs)
