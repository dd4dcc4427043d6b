"""Random trees, batch sizes, groups, weights and microbatches against a Python loop."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import loop_oracle as oracle
from helpers.compare import assert_leaves_close
from hypothesis import strategies as st

import optax_sam

SHAPES = [(), (3,), (2, 3), (2, 1, 2), (12, 12)]
TREES = st.recursive(
    st.sampled_from(SHAPES).map(np.zeros),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=2)
        | st.tuples(inner, st.none())
        | st.fixed_dictionaries({"a": inner, "b": inner})
    ),
    max_leaves=3,
)
SIZES = st.none() | st.integers(1, 6)


def probes(shape, x):
    """Vectors, for each example, that a leaf is contracted with on its left and right."""
    rows = shape[0] if shape else 1
    return x[..., :rows], x[..., 12 : 12 + int(np.prod(shape)) // rows]


def loss_fn(params, batch):
    score = 0
    for leaf in jax.tree.leaves(params):
        left, right = probes(leaf.shape, batch["x"])
        score += jnp.sum((left @ leaf.reshape(left.shape[1], -1)) * right, axis=1)
    return jnp.sum(batch["weight"] * (score - batch["y"]) ** 2) / (2 * jnp.sum(batch["weight"]))


def example(params, batch, i):
    x = batch["x"][i].astype(np.float64)
    slopes = jax.tree.map(lambda w: np.outer(*probes(w.shape, x)).reshape(w.shape), params)
    error = oracle.flat(slopes) @ oracle.flat(params) - batch["y"][i]
    return error**2 / 2, jax.tree.map(lambda slope: error * slope, slopes)


@st.composite
def problems(draw):
    size = draw(st.integers(1, 13))
    rng = np.random.default_rng(size)
    params = jax.tree.map(lambda x: np.float32(rng.normal(size=x.shape) / 3), draw(TREES))
    weights = rng.choice([0, 0.5, 1, 7], size) if draw(st.booleans()) else None
    batch = {"x": rng.normal(size=(size, 24)) / 2, "y": rng.normal(size=size)}
    batch["weight"] = np.ones(size) if weights is None else weights
    options = {"microbatch_size": draw(SIZES)}
    if weights is not None:
        options["example_weights"] = oracle.weights_of
    return params, jax.tree.map(np.float32, batch), options


@pytest.mark.slow
@hypothesis.settings(max_examples=10)
@hypothesis.given(problems(), SIZES)
def test_sam_equals_a_loop(problem, m):
    params, batch, options = problem
    fn = jax.jit(optax_sam.sam_value_and_grad(loss_fn, oracle.RHO, m=m, **options))
    assert_leaves_close(fn(params, batch), oracle.sam(params, batch, m, example=example), 1e-4)


@pytest.mark.slow
@hypothesis.settings(max_examples=12)
@hypothesis.given(problems(), st.sampled_from(list(oracle.PER_EXAMPLE)))
def test_per_example_functions_equal_a_loop(problem, name):
    params, batch, options = problem
    fn = jax.jit(getattr(optax_sam, name)(loss_fn, *oracle.PER_EXAMPLE[name], **options))
    expected = oracle.per_example(params, batch, oracle.CLIP, example)[name]
    assert_leaves_close(fn(params, batch), expected, 1e-4)
