"""A kernel that a lookup spreads over a larger matrix is scattered a factor at a time."""

import jax
import jax.numpy as jnp
import numpy as np
from helpers import long_tail
from helpers.compare import assert_close

import optax_sam

RNG = np.random.default_rng(0)
W, X = RNG.normal(size=(12, 10)) / 3, RNG.normal(size=(5, 1, 30))
INDICES = RNG.integers(-10, 12, (20, 30))
INDICES[3] = 11  # A whole row is out of range.
FORMS = {
    "fill": lambda w, x: jnp.take(w, INDICES, 1, fill_value=0) @ x.T,
    "clip": lambda w, x: jnp.take(w, INDICES, 1, mode="clip") @ x.T,
    "features last": lambda w, x: jnp.einsum("tj,jgf->tgf", x, w.T[INDICES.T % 10]),
    "inputs are the features": lambda w, x: w.T[INDICES % 10] @ x[:, :12].T,
}


@long_tail.parametrize("form", FORMS, quick=[0])
def test_it_is_exact_and_stores_no_matrix_for_each_example(form, x64, on_cpu):
    def loss_fn(w, x):
        return jnp.sum(jnp.sin(FORMS[form](w, x[0])))

    rows = optax_sam.per_example_map(loss_fn, lambda g: g, microbatch_size=64)
    expected = np.stack([jax.jit(jax.grad(loss_fn))(W, x[None]) for x in X])
    assert_close(jax.jit(rows)(W, X), expected, 1e-12)
    used = jax.jit(rows).lower(W, np.ones((64, 1, 30))).compile().memory_analysis()
    assert used.temp_size_in_bytes < 64 * 12 * INDICES.size * 8 / 2
