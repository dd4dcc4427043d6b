"""Each NNX adapter leaves a model as `nnx.value_and_grad` does, whatever the loss does to it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers.compare import assert_close

import optax_sam

X = np.random.default_rng(0).normal(size=(6, 3)).astype("float32")
RHO = 0.3
slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:Using 'Module.sow:DeprecationWarning")


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear = nnx.Linear(3, 2, rngs=rngs)
        self.weight_norm = nnx.WeightNorm(nnx.Linear(2, 2, rngs=rngs), rngs=rngs)
        self.spectral_norm = nnx.SpectralNorm(nnx.Linear(2, 2, rngs=rngs), rngs=rngs)
        self.dropout = nnx.Dropout(0.5, deterministic=True, rngs=rngs)
        self.metric, self.calls = nnx.metrics.Average(), 0
        self.cache = nnx.Cache(jnp.zeros(2))


def rewrites_kernels(model, hidden):
    return model.spectral_norm(model.weight_norm(hidden))


def sets_a_mode(model, hidden):
    model.train()
    return hidden


def draws(model, hidden):
    return model.dropout(hidden, deterministic=False)


def edits_attributes(model, hidden):
    model.calls += 1
    model.dropout.rate = 0.25
    model.same = model.linear
    model.linear.bias.set_metadata(seen=True)
    if hasattr(model, "cache"):
        del model.cache
    return hidden


def sows(model, hidden):
    model.sow(nnx.Intermediate, "hidden", hidden)
    model.sow(nnx.Intermediate, "size", jnp.mean(hidden**2))
    return hidden


def counts(model, hidden):
    model.metric.update(values=hidden)
    return hidden


def loss_of(effect):
    return lambda model, x: jnp.mean(jnp.sin(effect(model, model.linear(x))) ** 2)


def function(loss_fn, model, rho, **options):
    return optax_sam.nnx.sam_value_and_grad(loss_fn, rho, **options)


def as_a_loss(loss_fn, model, rho, **options):
    return nnx.value_and_grad(optax_sam.sam_loss(loss_fn, rho, **options))


def stateful_loss(loss_fn, model, rho, **options):
    method = optax_sam.sam(rho, **options)
    return nnx.value_and_grad(optax_sam.nnx.stateful_loss(loss_fn, method, model))


def chain(loss_fn, model, rho, method=optax_sam.sam, **options):
    def value_and_grad(model, x):
        tx = method(rho, **options)
        loss, grads, value_fn = optax_sam.nnx.value_and_grad_with_fn(loss_fn)(model, x)
        params = nnx.as_pure(nnx.state(model, nnx.Param))
        grads, _ = tx.update(
            nnx.as_pure(grads), tx.init(params), params, value_fn=value_fn, batch=x
        )
        return loss, grads

    return value_and_grad


def by_hand(loss_fn, rho):
    def value_and_grad(model, x):
        moved = nnx.clone(model)
        loss, first = nnx.value_and_grad(loss_fn)(model, x)
        size = rho / optax.tree.norm(first)
        nnx.update(moved, optax.tree.add_scale(nnx.state(moved, nnx.Param), size, first))
        return loss, nnx.grad(loss_fn)(moved, x)

    return value_and_grad


def check(model, actual_fn, expected_fn):
    reference, linear, bias = Model(), model.linear, model.linear.bias
    for _ in range(2):
        actual, expected = actual_fn(model, X), expected_fn(reference, X)
        assert_close(*map(jax.tree.leaves, (actual, expected)), 1e-5)
    if hasattr(model, "sam_state"):
        del model.sam_state
    assert model.linear is linear and linear.bias is bias
    described = [
        [(path, x) for path, x in nnx.iter_graph(m) if isinstance(x, (bool, int, float))]
        + [(k, type(x), x.get_metadata()) for k, x in nnx.to_flat_state(nnx.state(m, nnx.Variable))]
        + nnx.find_duplicates(m)
        for m in (model, reference)
    ]
    assert described[0] == described[1]
    states = [nnx.state(m, nnx.Not(nnx.RngKey)) for m in (model, reference)]
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-5, strict=True), *states)


EFFECTS = [rewrites_kernels, sets_a_mode, draws, edits_attributes, sows, counts]
WAYS = [function, chain, as_a_loss, stateful_loss]
QUICK = [(chain, rewrites_kernels), (stateful_loss, edits_attributes)]
CASES = [
    pytest.param(way, effect, marks=() if (way, effect) in QUICK else slow)
    for way in WAYS
    for effect in EFFECTS
]


@pytest.mark.parametrize(("way", "effect"), CASES)
def test_the_gradient_is_sams_and_the_model_has_had_one_plain_pass(way, effect):
    model, loss_fn = Model(), loss_of(effect)
    check(model, nnx.jit(way(loss_fn, model, RHO)), nnx.jit(by_hand(loss_fn, RHO)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "effect", "options"),
    [
        (way, effect, options)
        for way in WAYS
        for effect in (rewrites_kernels, edits_attributes, sows)
        for options in ({"microbatch_size": 4}, {"ascent_stride": 2}, {"m": 2})
    ],
    ids=lambda x: getattr(x, "__name__", None) or next(iter(x)),
)
def test_at_a_radius_of_zero_no_option_shows(way, effect, options):
    model, loss_fn = Model(), loss_of(effect)
    check(model, nnx.jit(way(loss_fn, model, 0.0, **options)), nnx.jit(nnx.value_and_grad(loss_fn)))


@slow
def test_a_geometry_in_a_chain_sees_the_kernel_that_the_first_pass_saw():
    model, loss_fn = Model(), loss_of(rewrites_kernels)
    expected = optax_sam.nnx.sam_value_and_grad(loss_fn, method=optax_sam.asam(RHO))
    check(model, nnx.jit(chain(loss_fn, model, RHO, optax_sam.asam)), nnx.jit(expected))


@slow
def test_a_method_with_one_pass_leaves_no_perturbation_in_a_rewritten_kernel():
    model, reference, loss_fn = Model(), Model(), loss_of(rewrites_kernels)
    loss = optax_sam.nnx.stateful_loss(loss_fn, optax_sam.momentum_sam(RHO, decay=0.9), model)
    for m, step in ((model, nnx.jit(nnx.grad(loss))), (reference, nnx.jit(nnx.grad(loss_fn)))):
        step(m, X), step(m, X)
    assert optax_sam.get_info(model.sam_state).rho == pytest.approx(RHO)
    assert_close(*(nnx.state(m.weight_norm, nnx.Param) for m in (model, reference)), 1e-6)
