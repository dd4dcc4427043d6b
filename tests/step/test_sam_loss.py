"""`sam_loss`: the plain value, SAM's gradient, and every other derivative right or refused."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import device_layouts, long_tail
from helpers.compare import assert_close, assert_leaves_close, flat
from helpers.problems import (
    classifier_loss,
    counting,
    numpy_sam_grad,
    reference_batches,
    reference_params,
)
from jax.sharding import PartitionSpec as P

import optax_sam
from optax_sam import sam_loss

RHO = 0.3
PARAMS = reference_params()
BATCH = jax.tree.map(lambda *x: np.concatenate(x)[:8], *reference_batches())
EXPECTED = numpy_sam_grad(PARAMS, BATCH, RHO)


def with_aux(params, batch):
    return classifier_loss(params, batch), {"hidden": batch["x"] @ params["w1"]}


def test_the_value_is_plain_and_the_gradient_is_sams(strict):
    loss = sam_loss(classifier_loss, RHO)

    @jax.jit
    def results(params):
        ways = (loss, jax.jit(loss), jax.checkpoint(loss))
        return classifier_loss(params, BATCH), [jax.value_and_grad(f)(params, BATCH) for f in ways]

    plain, pairs = results(PARAMS)
    for pair in pairs:
        assert_leaves_close(pair, (plain, EXPECTED))


@pytest.mark.parametrize(
    "options",
    [
        {"p": 3, "mask": {"w1": True, "b1": False, "w2": True, "b2": False}},
        {"m": 3},
        {"microbatch_size": 4, "example_weights": lambda batch: batch["y"] + 1.0},
        {"ascent_stride": 2},
        {"second_order": True},
    ],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.slow
def test_options(options):
    options = {"has_aux": True, "aux_reduce": "concat", **options}
    loss = sam_loss(with_aux, RHO, **options)

    @jax.jit
    def results(params):
        expected = optax_sam.sam_value_and_grad(with_aux, RHO, **options)(params, BATCH)
        if "ascent_stride" in options:
            expected = with_aux(params, BATCH), expected[1]
        return expected, jax.value_and_grad(loss, has_aux=True)(params, BATCH), loss(params, BATCH)

    expected, differentiated, called = results(PARAMS)
    assert_leaves_close((differentiated, called), (expected, expected[0]))


def test_the_gradient_is_linear_in_the_cotangent_for_a_method_that_depends_on_scale():
    loss, factors = sam_loss(lambda a: a**2, method=optax_sam.usam(0.25)), [-2.0, 0.0, 1024.0]
    grads = jax.jit(jax.vmap(jax.grad(lambda a, c: c * loss(a)), (None, 0)))(1.0, np.array(factors))
    np.testing.assert_allclose(grads, 3 * np.array(factors), rtol=1e-6)


@long_tail.parametrize(("options", "pieces"), [({}, 1), ({"microbatch_size": 4}, 2)], quick=[0])
def test_it_takes_one_forward_pass_or_two_gradients(options, pieces):
    loss_fn, passes = counting(classifier_loss)
    loss = sam_loss(loss_fn, **options)
    jax.jit(loss)(PARAMS, BATCH)
    jax.effects_barrier()
    assert passes == ["forward"] * pieces
    passes.clear()
    jax.jit(jax.value_and_grad(loss))(PARAMS, BATCH)
    jax.effects_barrier()
    assert sorted(passes) == ["backward"] * 2 * pieces + ["forward"] * 2 * pieces


# For L = c a^2 and a, c > 0, SAM's gradient is 2 c (a + rho).
def scaled_square(a, c):
    return c * a**2


def test_other_derivatives_are_those_of_the_value():
    def closed_over(a, c):
        return sam_loss(lambda a: scaled_square(a, c), 0.5)(a)

    def in_a_loop(a, c):
        return jax.lax.scan(lambda _, c: (None, closed_over(a, c)), None, c[None])[1][0]

    for loss in (sam_loss(scaled_square, 0.5), closed_over, jax.jit(closed_over), in_a_loop):
        assert_leaves_close(jax.grad(loss, (0, 1))(2.0, jnp.array(3.0)), (15.0, 4.0))
    assert jax.grad(closed_over, 1)(2.0, 3.0) == 4
    assert jax.grad(lambda a: closed_over(a, a))(2.0) == 10 + 4


def test_aux_may_be_differentiated_and_hold_anything():
    loss = sam_loss(lambda a: (a**2, (a**3, jnp.int32(7), "text")), 0.5, has_aux=True)
    assert loss(2.0) == (4, (8, 7, "text"))
    assert jax.grad(lambda a: loss(a)[1][0])(2.0) == 12
    assert jax.grad(lambda a: loss(a)[0] + loss(a)[1][0])(2.0) == 5 + 12


def test_the_gradient_can_be_differentiated():
    def grad(a, rho):
        return jax.grad(sam_loss(lambda a: a**3, rho))(a)

    for jacobian in (jax.jacfwd, jax.jacrev):
        assert_leaves_close(jax.jit(jacobian(grad, (0, 1)))(2.0, 0.5), (15.0, 15.0))


def test_what_has_no_right_answer_is_refused():
    with pytest.raises(TypeError, match="differentiated in rho"):
        jax.grad(lambda rho: sam_loss(jnp.square, rho)(2.0))(0.5)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(sam_loss(jnp.square), (2.0,), (1.0,))
    with pytest.raises(TypeError, match="keeps state"):
        sam_loss(jnp.square, "auto")
    with pytest.raises(TypeError, match="Leave wrt out"):
        sam_loss(jnp.square, wrt=nnx.Param)(2.0)


def test_integer_and_complex_leaves_and_arguments_that_are_not_arrays():
    def loss_fn(params, kind, *, power):
        return params["n"] * getattr(jnp, kind)(params["z"]) ** power

    params, loss = {"z": jnp.array(3 + 4j), "n": jnp.array(2)}, sam_loss(loss_fn, 5.0)
    grads = jax.jit(jax.grad(lambda p: loss(p, "abs", power=2), allow_int=True))(params)
    np.testing.assert_allclose(grads["z"], 2 * 2 * (6 - 8j), rtol=1e-6)
    assert grads["n"].dtype == jax.dtypes.float0


def test_vmap_over_models_radii_and_closures():
    def loss(a, rho, c):
        return sam_loss(lambda a: scaled_square(a, c), rho)(a)

    a, rho, c = np.array([[1.0, 2.0], [0.5, 0.25], [3.0, 4.0]])
    inside = jax.jit(jax.vmap(jax.grad(loss)))(a, rho, c)
    outside = jax.jit(jax.grad(lambda a: jax.vmap(loss)(a, rho, c).sum()))(a)
    assert_leaves_close((inside, outside), (2 * c * (a + rho),) * 2)


@pytest.mark.parametrize("layout", ["pmap", "shard_map", "vmap"])
@pytest.mark.slow
def test_every_device_gets_the_gradient_of_the_whole_batch(layout):
    loss = sam_loss(classifier_loss, RHO, axis_name="data")
    grads = device_layouts.on_each_device(layout, jax.grad(loss), PARAMS, BATCH)
    assert_close(grads, jax.tree.map(lambda x: np.stack([x] * 4), EXPECTED), 1e-5)


@pytest.mark.parametrize(("check_vma", "cast"), [(True, False), (True, True), (False, False)])
@pytest.mark.slow
def test_differentiating_through_shard_map(check_vma, cast):
    def loss(params, batch):
        params = jax.lax.pcast(params, "data", to="varying") if cast else params
        value = sam_loss(classifier_loss, RHO, axis_name="data")(params, batch)
        return jax.lax.pmean(value, "data")

    mapped = device_layouts.shard_map(loss, check_vma=check_vma)
    assert_close(jax.jit(jax.grad(mapped))(PARAMS, BATCH), EXPECTED, 1e-5)


def group_gradients(size):
    groups = [jax.tree.map(lambda x, i=i: x[i : i + size], BATCH) for i in range(0, 8, size)]
    return np.stack([flat(numpy_sam_grad(PARAMS, group, RHO)) for group in groups])


@pytest.mark.slow
def test_devices_that_ascend_alone():
    def loss(params, batch):
        return sam_loss(classifier_loss, RHO, axis_name=())(params, batch)[None]

    mapped = device_layouts.shard_map(loss, P("data"))
    grads = jax.jit(jax.grad(lambda params: mapped(params, BATCH).mean()))(PARAMS)
    assert_close(flat(grads), group_gradients(2).mean(0), 1e-5)


@pytest.mark.slow
def test_the_clipped_sum_is_dp_sam():
    rows = group_gradients(1)
    norms = np.linalg.norm(rows, axis=1)
    limit = float(np.median(norms))
    clipped = optax_sam.clipped_grad_sum(sam_loss(classifier_loss, RHO), limit)
    assert_close(flat(jax.jit(clipped)(PARAMS, BATCH)), np.minimum(1, limit / norms) @ rows, 1e-5)


def test_dp_sam_holds_no_gradient_for_each_example():
    w, x = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(256, 256), (32, 256)])
    clipped = optax_sam.clipped_grad_sum(sam_loss(lambda w, x: jnp.tanh(x @ w).mean()), 1.0)
    assert "32,256,256]" not in str(jax.make_jaxpr(clipped)(w, x))
    assert "scan" not in str(jax.make_jaxpr(clipped)(w, x))


def test_an_equinox_model():
    model = eqx.nn.Sequential([eqx.nn.Linear(1, 1, False, key=jax.random.key(0)), jnp.square])
    model = eqx.tree_at(lambda model: model[0].weight, model, jnp.full((1, 1), 2.0))
    loss = sam_loss(lambda model, x: model[1](model[0](x)).sum(), 0.5)
    value, grads = eqx.filter_jit(eqx.filter_value_and_grad(loss))(model, jnp.ones(1))
    assert (value, grads[0].weight.item(), grads.layers[1]) == (4, 5, None)


class Model(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.LoRALinear(3, 6, lora_rank=2, rngs=rngs)
        self.norm = nnx.BatchNorm(6, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(self.hidden(x)))


def model_loss(model, x):
    return jnp.mean(jnp.sin(model(x) + x[:, :1]))


@functools.cache
def first_model():
    return nnx.jit(Model)(nnx.Rngs(0)), np.random.default_rng(0).normal(size=(8, 3))


def bare(tree):
    return [
        jax.random.key_data(x) if x.ndim == 0 and x.dtype != np.uint32 else x
        for x in jax.tree.leaves(tree)
    ]


@pytest.mark.slow
def test_an_nnx_model_advances_once_and_keeps_one_mask():
    @nnx.jit
    def results(model, x):
        plain, moved = nnx.clone(model), nnx.clone(model)
        value, first = nnx.value_and_grad(model_loss)(plain, x)
        eps = optax.tree.scale(RHO / optax.tree.norm(first), first)
        nnx.update(moved, optax.tree.add(nnx.state(moved, nnx.Param), eps))
        expected = value, nnx.grad(model_loss)(moved, x), bare(nnx.state(plain))
        own = nnx.clone(model)
        return (
            *nnx.value_and_grad(sam_loss(model_loss, RHO))(own, x),
            bare(nnx.state(own)),
        ), expected

    assert_leaves_close(*results(*first_model()))


@pytest.mark.slow
def test_frozen_variables_are_left_out_or_reported():
    adapters, (model, x) = nnx.DiffState(0, nnx.LoRAParam), first_model()
    with pytest.warns(UserWarning, match=r"perturbs params\['hidden'\].*wrt=nnx.LoRAParam"):
        nnx.eval_shape(lambda m: nnx.grad(sam_loss(model_loss), argnums=adapters)(m, x), model)

    @nnx.jit
    def results(model):
        loss = sam_loss(model_loss, RHO, wrt=nnx.LoRAParam)
        expected = optax_sam.nnx.sam_grad(model_loss, RHO, wrt=nnx.LoRAParam)(nnx.clone(model), x)
        return nnx.grad(loss, argnums=adapters)(nnx.clone(model), x), expected

    assert_close(*results(model), 1e-5)
