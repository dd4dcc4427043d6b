"""The library's results against float64, at the highest precision and at the device's default."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from accelerator import oracle
from accelerator.oracle import RHO, loss_fn

import optax_sam

# For each precision of matrix products. By default a GPU keeps 11 bits of an input, and a TPU 8.
FLOAT32 = {"highest": 1e-4, "default": 3e-2}
BFLOAT16 = {"default": 6e-2}
_MATRICES = ("embed", "qkv", "up", "down")


class Check(NamedTuple):
    fn: Callable
    args: tuple  # Not in a closure, where XLA could fold them on the host.
    error: Callable  # Of the result.
    tolerances: dict[str, float]

    def at(self, precision):
        def fn(*args):
            with jax.default_matmul_precision(precision):
                return self.fn(*args)

        return fn


def _equals(expected, fn, args, tolerances=FLOAT32):
    return Check(fn, args, functools.partial(oracle.distance, expected=expected), tolerances)


def _in_a_chain(params, batch):
    tx = optax.chain(optax_sam.sam(RHO), optax.scale(1.0))
    grads = jax.grad(loss_fn)(params, batch)
    return tx.update(grads, tx.init(params), params, value_fn=loss_fn, batch=batch)[0]


def _sam(args, truth):
    whole = truth.sam()
    yield "`sam_grad`", _equals(whole, optax_sam.sam_grad(loss_fn, RHO), args)
    yield "`sam` in a chain", _equals(whole, _in_a_chain, args)
    yield "`sam_loss`", _equals(whole, jax.grad(optax_sam.sam_loss(loss_fn, RHO)), args)
    yield "`m=1`", _equals(truth.sam(m=1), optax_sam.sam_grad(loss_fn, RHO, m=1), args)
    groups = optax_sam.sam_grad(loss_fn, RHO, m=4, microbatch_size=2)
    yield "`m=4` in microbatches", _equals(truth.sam(m=4), groups, args)
    strided = optax_sam.sam_grad(loss_fn, RHO, ascent_stride=4)
    yield "`ascent_stride=4`", _equals(truth.sam(stride=4), strided, args)


def _clipped_sum(rows):
    """A threshold that clips half of the rows, and their clipped sum."""
    norms = np.linalg.norm(rows, axis=1)
    return float(np.median(norms)), np.minimum(1, np.median(norms) / norms) @ rows


def _per_example(args, truth):
    rows = truth.jacobian
    clip_norm, clipped = _clipped_sum(rows)
    by_leaf = optax_sam.per_example_map(loss_fn, lambda g: jax.tree.map(jnp.linalg.norm, g))
    moments = optax_sam.per_example_grad_moments(loss_fn)
    cases = {
        "Norms": (np.linalg.norm(rows, axis=1), optax_sam.per_example_grad_norms(loss_fn)),
        "Clipped sum": (clipped, optax_sam.clipped_grad_sum(loss_fn, clip_norm)),
        "Gram matrix": (rows @ rows.T, optax_sam.per_example_gram(loss_fn)),
        "Variance": (rows.var(0), lambda *args: moments(*args)[1]),
        "Norms by leaf": ([np.linalg.norm(x, axis=1) for x in truth.leaves(rows)], by_leaf),
    }
    for title, (expected, fn) in (cases | _products(args[0], truth)).items():
        yield title, _equals(expected, fn, args)


def _products(params, truth):
    """Products of gradients: with others in stored blocks, with given matrices, with themselves."""
    rows = truth.jacobian
    leaves = dict(zip(sorted(params), truth.leaves(rows), strict=True))
    matrices = [leaves[name].reshape(-1, *params[name].shape) for name in _MATRICES]
    sides = np.float32(np.random.default_rng(0).normal(size=(2 * oracle.WIDTH, 8)))

    def projections(matrices):
        return [sides[: g.shape[-2]].T @ g @ sides[: g.shape[-1]] for g in matrices]

    def covariances(matrices):
        return [g @ g.mT for g in matrices] + [g.mT @ g for g in matrices]

    def mapped(fn, reduce):
        return optax_sam.per_example_map(
            loss_fn, lambda grads: fn([grads[name] for name in _MATRICES]), reduce=reduce
        )

    def cross_gram(params, batch):
        few = jax.tree.map(lambda x: x[:5], batch)
        return optax_sam.per_example_cross_gram(loss_fn, microbatch_size=3)(params, batch, few)

    return {
        "Gram matrix in blocks": (
            rows @ rows.T,
            optax_sam.per_example_gram(loss_fn, microbatch_size=3),
        ),
        "Gram matrix of two batches": (rows @ rows[:5].T, cross_gram),
        "Projections": (projections(matrices), mapped(projections, "stack")),
        "Covariances": ([x.sum(0) for x in covariances(matrices)], mapped(covariances, "sum")),
    }


def _bound():
    """The most that an example adds to the clipped sum, if tokens cancel or hold a fill value."""
    rng, count = np.random.default_rng(0), 12
    first, direction, y = rng.normal(size=(3, count, oracle.WIDTH))
    second = first + np.logspace(0, -3, count)[:, None] * direction
    batch = jax.tree.map(np.float32, (np.stack([first, second, 1e30 + 0 * first], 1), y))
    w = np.float32(rng.normal(size=(oracle.WIDTH,) * 2))

    def pairwise(w, batch, _):
        out = batch[0] @ w
        return jnp.mean(jnp.sum((out[:, 0] - out[:, 1]) * batch[1], axis=1))

    def alone(w, batch):
        fn = optax_sam.clipped_grad_sum(
            pairwise, 1e-3, batch_argnums=(1, 2), example_weights=lambda batch: batch[1]
        )
        return jax.lax.map(lambda chosen: fn(w, batch, chosen), jnp.eye(count))

    def error(sums):
        return abs(max(np.linalg.norm(oracle.flat(x)) for x in sums) / 1e-3 - 1)

    return Check(alone, (w, batch), error, {"highest": 1e-3, "default": 1e-3})


def _automatic_radius(args, truth):
    method = optax_sam.sam(optax_sam.auto_rho(strength=0.5))
    grad_fn = optax_sam.stateful_value_and_grad(loss_fn, method)

    def settle(params, batch):
        start = method.init(params)
        state = jax.lax.fori_loop(0, 100, lambda _, s: grad_fn(s, params, batch)[-1], start)
        return optax_sam.get_info(state).rho

    def error(rho):
        return abs(oracle.distance(truth.sam(rho=float(rho)), truth.jacobian.mean(0)) / 0.5 - 1)

    return Check(settle, args, error, {"default": 5e-2})


def _bfloat16_parameters():
    """The share of the ascent that is kept, where its entries are a tenth of a rounding step."""
    rng, rho, curvature = np.random.default_rng(0), 0.01, 1e5
    start, slope = (jnp.asarray(s * rng.normal(size=2**18), jnp.bfloat16) for s in (0.05, 1))

    def quadratic(w, start, slope):
        moved = w.astype(jnp.float32) - start
        return jnp.sum(slope * moved + curvature / 2 * moved**2)

    def error(grads):
        g = oracle.flat(slope)
        return abs((oracle.flat(grads) - g) @ g / (curvature * rho * np.linalg.norm(g)) - 1)

    return Check(
        optax_sam.sam_grad(quadratic, rho), (start, start, slope), error, {"default": 0.05}
    )


def _bfloat16_compute(args, truth):
    kernel = "cudnn" if jax.default_backend() == "gpu" else "xla"
    fused = functools.partial(jax.nn.dot_product_attention, implementation=kernel)
    clip_norm, clipped = _clipped_sum(truth.jacobian)
    whole, alone = truth.sam(), truth.sam(m=1)
    for title, options in {
        "bfloat16": {},
        f"bfloat16, {kernel} attention": {"attention": fused},
    }.items():

        def half(params, batch, options=options):
            return loss_fn(optax.tree.cast(params, jnp.bfloat16), batch, **options)

        cases = {
            "SAM": (whole, optax_sam.sam_grad(half, RHO)),
            "`m=1`": (alone, optax_sam.sam_grad(half, RHO, m=1)),
            "clipped sum": (clipped, optax_sam.clipped_grad_sum(half, clip_norm)),
        }
        for name, (expected, fn) in cases.items():
            yield f"{title}: {name}", _equals(expected, fn, args, BFLOAT16)


def _minsr(hidden, count):
    args, tx = oracle.minsr_problem(hidden, count), optax_sam.minsr(oracle.log_psi, 1e-3)

    def step(params, samples, energies):
        return tx.update(None, tx.init(params), params, samples=samples, local_energies=energies)[0]

    return _equals(oracle.minsr(*args, damping=1e-3), step, args)


def make():
    """The checks, by title."""
    args = oracle.problem()
    truth = oracle.Oracle(*args)
    return {
        **dict(_sam(args, truth)),
        **dict(_per_example(args, truth)),
        "Bound on the clipped sum": _bound(),
        "Automatic radius": _automatic_radius(args, truth),
        "bfloat16 parameters": _bfloat16_parameters(),
        **dict(_bfloat16_compute(args, truth)),
        "minSR": _minsr(64, 48),
        "minSR in parameter space": _minsr(2, 256),
    }


def run(report, pool):
    def measure(check, precision):
        return check.error(jax.device_get(jax.jit(check.at(precision))(*check.args)))

    started = [
        (title, precision, tolerance, pool.submit(measure, check, precision))
        for title, check in make().items()
        for precision, tolerance in check.tolerances.items()
    ]
    for title, precision, tolerance, future in started:
        with report.row("checks", {"Check": title, "Precision": precision}) as row:
            error = float(future.result())
            row |= {"Error": error, "Tolerance": tolerance}
            row["Result"] = "passed" if error <= tolerance else report.FAILED
