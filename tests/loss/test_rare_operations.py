"""Losses with operations that few models use: while loops, references, and sums of chunks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import long_tail
from helpers.compare import assert_leaves_close
from jax import lax

import optax_sam

rng = np.random.default_rng(0)
W = np.float32(rng.normal(size=3))
X, Y = np.float32(rng.normal(size=(8, 4, 3))), np.float32(rng.normal(size=(8, 4)))
BATCH = X, Y, np.float32(np.arange(4) < np.c_[[4, 1, 2, 1, 3, 4, 4, 2]])


def errors(w, x, y):
    return (jnp.tanh(x @ w) - y) ** 2


def repeated(fn, start, times=3):
    return lax.while_loop(lambda c: c[0] < times, lambda c: (c[0] + 1, fn(c[1])), (0, start))[1]


def added_in_a_reference(x):
    total = jax.new_ref(jnp.zeros(()))
    total[...] += lax.stop_gradient(x).sum()
    return total[...]


def reversed_in_a_reference(x):
    rows = jax.new_ref(jnp.zeros_like(x))
    rows[...] = x[::-1]
    return rows[...]


def count_from_five(mask):
    return lax.scan(lambda count, row: (count + row.astype(int).sum(), None), 5, mask)[0]


@jax.custom_vjp
def with_clipped_cotangent(x):
    return x


with_clipped_cotangent.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.01, 0.01),))

# Each maps the tokens' errors, the targets and the mask to the loss.
RIGHT = {
    "the size in a loop": lambda e, y, m: e.mean() * repeated(lambda t: t + 1 / len(y), 1.0),
    "the size in a loop's test": lambda e, y, m: e.sum() / repeated(lambda t: t + 1, 0.0, len(y)),
    "a mean in a loop": lambda e, y, m: e.mean() + repeated(lambda t: t / 2 + y.mean(), 0.0),
    "a loop for each example": lambda e, y, m: jnp.mean(
        e.sum(1) * jax.vmap(lambda n: repeated(lambda t: t + 1 / len(y), 1.0, n))(m.sum(1))
    ),
    "a count that the model decides": lambda e, y, m: e.sum() / (1 + (e > 0.8).sum()),
    "a reshape that transposes": lambda e, y, m: (lax.reshape(e, m.T.shape, (1, 0)) * m.T).mean(),
    "columns overwritten": lambda e, y, m: lax.dynamic_update_slice(e, y[:, :2], (0, 1)).mean(),
    "a sum in a reference": lambda e, y, m: e.mean() * added_in_a_reference(e),
}
REFUSED = {
    "a loop's mean as a factor": (
        lambda e, y, m: e.mean() * repeated(lambda t: t + y.mean(), 0.0),
        "inside a while_loop",
    ),
    "a count that starts above zero": (lambda e, y, m: e.sum() / count_from_five(m), "another way"),
    "a count of positions": (lambda e, y, m: e.sum() / jnp.arange(len(y)).sum(), "another way"),
    "a reshape across rows": (
        lambda e, y, m: (lax.reshape(e, m.shape, (1, 0)) * m).mean(),
        "mixes",
    ),
    "a row overwritten": (
        lambda e, y, m: lax.dynamic_update_slice(e, e[:1], (1, 0)).mean(),
        "mixes",
    ),
    "rows in a reference": (lambda e, y, m: (e * reversed_in_a_reference(y)).mean(), "mixes"),
    "squares of halves": (lambda e, y, m: (e.reshape(2, -1).mean(1) ** 2).mean(), "mixes"),
    "maxima of halves": (lambda e, y, m: e.reshape(2, -1).max(1).mean(), "mixes"),
    "a slice at the size": (
        lambda e, y, m: e.mean() * jnp.arange(40.0)[len(y) : len(y) + 1].sum(),
        "other code",
    ),
    "a callback": (
        lambda e, y, m: (e * jax.pure_callback(np.flipud, jax.typeof(y), y)).mean(),
        "callback",
    ),
    "a clipped cotangent": (lambda e, y, m: with_clipped_cotangent(e.mean()), "backward rule"),
}


def as_loss(reduce):
    return lambda w, batch: reduce(errors(w, *batch[:2]), *batch[1:])


def in_microbatches(loss, **options):
    return jax.jit(optax_sam.sam_value_and_grad(loss, 0.0, microbatch_size=3, **options))(W, BATCH)


@long_tail.parametrize("name", RIGHT, quick=["a loop for each example"])
def test_microbatches_give_the_whole_batch_s_value_and_gradient(name):
    loss = as_loss(RIGHT[name])
    assert_leaves_close(in_microbatches(loss), jax.jit(jax.value_and_grad(loss))(W, BATCH))


@pytest.mark.parametrize("name", REFUSED)
def test_the_refusal_gives_the_reason(name):
    reduce, reason = REFUSED[name]
    with pytest.raises(ValueError, match=f"{reason}.*reduction="):
        in_microbatches(as_loss(reduce))


@pytest.mark.slow
def test_aux_that_is_given_a_mode_may_share_its_sums_with_the_loss():
    def token_mean(e, y, mask):
        total, count = (e * mask).sum(), mask.sum()
        return total / count, (total, count)

    loss = as_loss(token_mean)
    expected = jax.value_and_grad(loss, has_aux=True)(W, BATCH)
    assert_leaves_close(in_microbatches(loss, has_aux=True, aux_reduce="sum"), expected)
