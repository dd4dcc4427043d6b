"""Every reduction of random programs on hostile batches, against a loop over the examples.

`HOSTILE_SEEDS=100:140` chooses the programs of a longer run.
"""

import os

import jax
import numpy as np
import pytest
from helpers import hostile
from helpers.compare import flat

import optax_sam

CHOSEN = os.environ.get("HOSTILE_SEEDS")
SEEDS = range(*map(int, CHOSEN.split(":"))) if CHOSEN else [0, 1, 2]
RHO, TINY = 0.3, 1e-33  # Below TINY, float32 flushes entries to zero.


def reductions(loss_fn, limit, **options):
    options["example_weights"] = lambda batch: batch["real"]
    return {
        "norms": optax_sam.per_example_grad_norms(loss_fn, **options),
        "clipped": optax_sam.clipped_grad_sum(loss_fn, limit, **options),
        "gram": optax_sam.per_example_gram(loss_fn, **options),
        "moments": optax_sam.per_example_grad_moments(loss_fn, **options),
        "sam": optax_sam.sam_grad(loss_fn, RHO, m=1, **options),
    }


def norm(x):
    return np.linalg.norm(x, axis=-1)


def loop(grad, params, batch, dtype):
    """Each example's gradient, and that at its perturbed point, computed in `dtype`."""

    def row(params, i):
        args = params, {k: v[i : i + 1] for k, v in batch.items()}
        args = jax.tree.map(lambda x: x.astype(dtype) if x.dtype.kind == "f" else x, args)
        with jax.enable_x64(dtype == np.float64):
            return jax.tree.map(np.float64, jax.device_get(grad(*args)))

    first = [row(params, i) for i in range(hostile.BATCH)]
    sizes = [norm(flat(g)) or 1 for g in first]
    second = [
        row({k: params[k] + RHO * g[k] / size for k in g}, i)
        for i, (g, size) in enumerate(zip(first, sizes, strict=True))
    ]
    return np.stack([flat(g) for g in first]), np.stack([flat(g) for g in second])


def untied(batch):
    """Tokens of the same sizes, none of which cancels another."""
    x = np.stack([np.roll(x, i, -1) for i, x in enumerate(batch["x"].swapaxes(0, 1))], 1)
    ids = batch["ids"]
    shifted = (ids + np.arange(ids.shape[1], dtype=ids.dtype)) % hostile.VOCABULARY
    ids = np.where(ids < hostile.VOCABULARY, shifted, ids)
    return {**batch, "x": x, "ids": ids, "scale": np.abs(batch["scale"])}


def assert_within(found, expected, error, what):
    known = np.isfinite(expected + error) & (np.abs(expected) < 1e37)
    wrong = known & ~(np.abs(found - expected) <= error + TINY)
    assert not wrong.any(), f"{what}: {found[wrong][:3]}, not {expected[wrong][:3]}"


def check(compute, grad, params, batch):
    (rows, second), exact = (loop(grad, params, batch, d) for d in (np.float32, np.float64))
    norms = norm(rows)
    finite = norms < 3e38
    # What float32 may cost each example: a multiple of the loop's own error, and the rounding of
    # its tokens' terms, which the loop escapes by luck where they cancel exactly.
    terms = loop(grad, params, untied(batch), np.float32)
    errors, second_errors = (
        10 * norm(x - y) + 1e-4 * norm(x) + 4 * np.finfo(np.float32).eps * np.nan_to_num(norm(z))
        for x, y, z in zip((rows, second), exact, terms, strict=True)
    )
    limit = np.float32(np.min(norms[finite & (norms > TINY)], initial=1) / 2)
    found = jax.tree.map(np.float64, jax.device_get(compute(params, batch, limit)))

    np.testing.assert_array_equal(np.isfinite(found["norms"]), finite)
    assert_within(found["norms"], norms, errors, "norms")
    pair_errors = np.outer(errors, norms + errors)
    assert_within(found["gram"], rows @ rows.T, pair_errors + pair_errors.T, "gram")
    factors = np.minimum(1, limit / norms[finite])
    clipped = flat(found["clipped"])
    assert norm(clipped - factors @ rows[finite]) <= 2 * factors @ errors[finite] + TINY
    for i in range(hostile.BATCH):
        others = {**batch, "real": np.float32(np.arange(hostile.BATCH) != i)}
        assert norm(clipped - flat(compute(params, others, limit)["clipped"])) <= limit * 1.00002
    if finite.all():
        mean, variance = map(flat, found["moments"])
        assert_within(mean, rows.mean(0), errors.mean(), "mean")
        spread = rows.var(0).sum() ** 0.5
        if norms.max() < 1e18:
            assert_within(variance, rows.var(0), errors.max() * (2 * spread + errors.max()), "var")
        assert_within(flat(found["sam"]), second.sum(0), second_errors.sum(), "sam")


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_reductions_equal_the_loop_and_the_clipped_sum_is_bounded(seed):
    loss_fn, description, tokens = hostile.program(seed)
    rng, grad = np.random.default_rng(seed), jax.jit(jax.grad(loss_fn))
    params = hostile.parameters(rng)

    @jax.jit
    def compute(params, batch, limit):
        return {name: fn(params, batch) for name, fn in reductions(loss_fn, limit).items()}

    for kind, batch in hostile.batches(rng, tokens, rounds=4):
        try:
            with np.errstate(all="ignore"):
                check(compute, grad, params, batch)
        except AssertionError as error:
            error.add_note(f"{description}; {kind}")
            raise


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_memory_is_within_the_budget_of_the_dense_paths(seed):
    loss_fn, description, tokens = hostile.program(seed)
    rng = np.random.default_rng(seed)
    args = hostile.parameters(rng, 128, 20_000), hostile.ordinary(rng, tokens, 4000, 128)
    name = list(reductions(loss_fn, 1.0))[seed % 5]
    factored, dense = (
        jax.jit(reductions(loss_fn, 1.0, factored=flag)[name]).lower(*args).compile()
        for flag in (True, False)
    )
    factored, dense = (x.memory_analysis().temp_size_in_bytes / 2**20 for x in (factored, dense))
    budget = 256 if name == "gram" else 32
    assert factored <= dense + 2 * budget, f"{name} of {description}"
