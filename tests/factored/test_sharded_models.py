"""Models that name mesh axes, as real ones do, against a float64 loop over an unsharded copy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.compare import assert_close, flat
from helpers.device_layouts import make_mesh, place, result_sizes
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_sam
from optax_sam._base import hardware

BATCH, TOKENS, WIDTH, HEADS, RHO = 8, 10, 48, 2, 0.3
SPECS = {"in": P(None, "data", "model"), "out": P(None, "model", "data"), "gain": P()}
BY_HEAD = P("data", None, "model")


@jax.custom_vjp
def kernel(x):
    """Stands for fused attention. Its derivative is deliberately not that of its values."""
    return jnp.tanh(x + x.mean(1, keepdims=True))


kernel.defvjp(lambda x: (kernel(x), x), lambda x, ct: (ct * jnp.cos(x),))


def model(kind, mesh=None):
    def product(x, w, spec):
        if kind.startswith("explicit"):
            return jnp.einsum("bti,io->bto", x, w, out_sharding=NamedSharding(mesh, spec))
        y = x @ w
        return (
            y if kind == "plain" else jax.lax.with_sharding_constraint(y, NamedSharding(mesh, spec))
        )

    def attend(h, gain):
        def fn(h, gain):
            return kernel(h * gain if "weights" in kind else h)

        if "shard_map" in kind:
            return jax.shard_map(fn, mesh=mesh, in_specs=(BY_HEAD, P()), out_specs=BY_HEAD)(
                h if "weights" in kind else h * gain, gain if "weights" in kind else 1.0
            )
        return kernel(h * gain)

    def loss_fn(params, x):
        @jax.checkpoint
        def layer(x, w):
            h = attend(product(x, w[0], BY_HEAD), params["gain"])
            return x + jax.nn.relu(product(h, w[1], P("data"))), None

        y, _ = jax.lax.scan(layer, x, (params["in"], params["out"]))
        return jnp.sum((y - 1) ** 2) / len(x) / (TOKENS * WIDTH)

    return loss_fn


@functools.cache
def problem():
    """Parameters, a batch, a clip norm, and the results from a loop."""
    rng = np.random.default_rng(0)
    params = {name: rng.normal(size=(2, WIDTH, WIDTH)) / WIDTH**0.5 for name in ("in", "out")}
    params, x = params | {"gain": np.float64(0.8)}, rng.normal(size=(BATCH, TOKENS, WIDTH))
    with jax.enable_x64(True):
        vector, unravel = ravel_pytree(params)
        grad = jax.jit(lambda v, x: ravel_pytree(jax.grad(model("plain"))(unravel(v), x))[0])

        def sam(x):
            first = np.asarray(grad(vector, x))
            return np.asarray(grad(vector + RHO * first / np.linalg.norm(first), x))

        rows = np.stack([grad(vector, example[None]) for example in x])
        by_size = {
            m: [sam(x[i : i + m]) * len(x[i : i + m]) for i in range(0, BATCH, m)]
            for m in (1, 3, 8)
        }
    norms = np.linalg.norm(rows, axis=1)
    limit = float(np.median(norms))
    expected = {
        "norms": norms,
        "clipped": np.minimum(1, limit / norms) @ rows,
        "gram": rows @ rows.T,
    }
    expected |= {
        name: sum(by_size[m]) / BATCH for name, m in {"m=1": 1, "m=3": 3, "microbatches": 8}.items()
    }
    return *jax.tree.map(np.float32, (params, x)), limit, expected


def compile_on_mesh(kind, task):
    params, x, limit, _ = problem()
    mesh = make_mesh(AxisType.Explicit if "explicit" in kind else AxisType.Auto, data=2, model=2)
    loss_fn = model(kind, mesh)
    fn = {
        "gradient": jax.grad(loss_fn),
        "norms": optax_sam.per_example_grad_norms(loss_fn),
        "clipped": optax_sam.clipped_grad_sum(loss_fn, limit),
        "gram": optax_sam.per_example_gram(loss_fn),
        "m=1": optax_sam.sam_grad(loss_fn, RHO, m=1),
        "m=3": optax_sam.sam_grad(loss_fn, RHO, m=3),
        "microbatches": optax_sam.sam_grad(loss_fn, RHO, microbatch_size=3),
    }[task]
    args = place(params, mesh, SPECS), place(x, mesh, P("data"))
    with jax.set_mesh(mesh), hardware.accelerator(16 * hardware.GIB):
        compiled = jax.jit(fn).lower(*args).compile()
        return compiled, compiled(*args)


TASKS = ["norms", "clipped", "m=1", "m=3", "microbatches", "gram"]
QUICK = [("explicit shard_map", "clipped")]
SLOW = [("constraints", "norms"), ("explicit", "m=3"), ("explicit shard_map", "microbatches")]
SLOW += [("shard_map", "m=1"), ("shard_map", "gram"), ("shard_map of weights", "clipped")]


@pytest.mark.parametrize(
    ("kind", "task"), [*QUICK, *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW)]
)
def test_results_equal_the_loop_and_each_device_keeps_its_examples(kind, task):
    compiled, found = compile_on_mesh(kind, task)
    assert_close(flat(found), problem()[3][task].ravel(), 2e-5)
    if task in TASKS[:3] and "weights" not in kind:
        # A device has half the examples and half the heads, and gathers no others.
        assert max(result_sizes(compiled, "tanh")) == BATCH * TOKENS * WIDTH // 4
        assert BATCH * TOKENS * WIDTH not in result_sizes(compiled, "all-gather")


def test_a_shard_map_that_pools_examples_is_refused():
    mesh = make_mesh()

    def loss_fn(w, x):
        def total(x):
            return jax.lax.psum(jnp.sum(jnp.sin(x)), "data")

        return jax.shard_map(total, mesh=mesh, in_specs=P("data"), out_specs=P())(x @ w)

    with pytest.raises(ValueError, match=r"does not map examples to examples.*axis_name"):
        optax_sam.per_example_grad_norms(loss_fn, reduction="sum")(jnp.eye(3), jnp.ones((8, 3)))


def test_a_shard_map_that_divides_by_its_own_size_is_refused():
    def loss_fn(w, x):
        specs = {"in_specs": P("data"), "out_specs": P("data")}
        return jax.shard_map(lambda y: y / len(y), mesh=make_mesh(), **specs)(x @ w).sum() / 4

    with pytest.raises(ValueError, match="computes with the count of examples"):
        optax_sam.per_example_grad_norms(loss_fn)(jnp.eye(3), jnp.ones((8, 3)))


@pytest.mark.slow
def test_a_shard_map_may_find_its_rows_by_their_count():
    def loss_fn(w, x):
        specs = {"in_specs": P("data"), "out_specs": P("data")}
        first = jax.shard_map(lambda y: y[jnp.arange(len(y)), 0], mesh=make_mesh(), **specs)
        return first(x @ w).mean()

    x = np.arange(24.0, dtype=np.float32).reshape(8, 3)
    norms = optax_sam.per_example_grad_norms(loss_fn, reduction="mean")(jnp.eye(3), x)
    assert_close(norms, np.linalg.norm(x, axis=1), 1e-6)


def test_a_loss_that_changes_with_the_count_of_examples_is_refused_and_not_guessed():
    mesh = make_mesh()

    def loss_fn(w, x):
        y = jax.shard_map(jnp.sin, mesh=mesh, in_specs=P("data"), out_specs=P("data"))(x @ w)
        return y.sum() / len(x) ** 0.5

    with pytest.raises(ValueError, match="does not follow the count of examples linearly"):
        optax_sam.per_example_grad_norms(loss_fn, reduction="sum")(jnp.eye(3), jnp.ones((8, 3)))
