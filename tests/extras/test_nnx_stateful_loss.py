"""`stateful_loss`, as a trainer calls it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers.compare import assert_close

import optax_sam
from optax_sam.nnx import stateful_loss

X = np.random.default_rng(0).normal(size=(6, 3)).astype("float32")
W = np.float32([1, -2, 0.5])


class Model(nnx.Module):
    def __init__(self):
        self.w, self.frozen = nnx.LoRAParam(jnp.asarray(W)), nnx.Param(jnp.ones(()))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Output:
    total: jax.Array
    largest: jax.Array


def loss_fn(model, x):
    outputs = x @ model.w[...] * model.frozen[...]
    return Output(jnp.sum(outputs**2) / 2, outputs.max())


def trainer(loss_fn, field="total", wrt=nnx.LoRAParam):
    return nnx.grad(lambda *args: getattr(loss_fn(*args), field), argnums=nnx.DiffState(0, wrt))


def test_steps_advance_the_state_and_evaluations_do_not():
    model, method = Model(), optax_sam.sam(optax.linear_schedule(0.5, 1.5, 2))
    for rho in (0.5, 1.0):  # The second loss takes over the first's state, as after a restore.
        loss = stateful_loss(loss_fn, method, model, wrt=nnx.LoRAParam)
        assert_close(nnx.jit(loss)(model, x=X), loss_fn(model, X), 1e-6)
        first = X.T @ X @ W.astype(float)
        expected = X.T @ X @ (W + rho * first / np.linalg.norm(first))
        assert_close(nnx.jit(trainer(loss))(model, X)["w"][...], expected, 1e-5)
        assert optax_sam.get_info(model.sam_state).rho == rho


def test_another_derivative_is_refused():
    for ours, theirs, message in [
        (nnx.LoRAParam, {"field": "largest"}, "Another result"),
        (nnx.LoRAParam, {"wrt": nnx.Param}, "more than SAM's"),
        (nnx.Param, {}, "only some of SAM's"),
    ]:
        model = Model()
        loss = stateful_loss(loss_fn, optax_sam.sam(0.5), model, wrt=ours)
        with pytest.raises(TypeError, match=f"{message}.*wrt=nnx.LoRAParam"):
            nnx.jit(trainer(loss, **theirs))(model, X)
    with pytest.raises(ValueError, match="no sam_state"):
        loss(Model(), X)


@pytest.mark.slow
def test_evaluations_steer_as_a_validation_loss_does():
    def mean_loss(model, x):
        return loss_fn(model, x).total

    method, lora = optax_sam.sam("validation"), {"wrt": nnx.LoRAParam}
    model, twin = Model(), Model()
    loss = stateful_loss(loss_fn, method, model, **lora)
    step, evaluate = nnx.jit(trainer(loss)), nnx.jit(loss)
    with pytest.raises(ValueError, match="has not been evaluated"):
        step(model, X)

    explicit = nnx.jit(optax_sam.nnx.stateful_value_and_grad(mean_loss, method, **lora))
    state = method.init(nnx.state(twin, nnx.LoRAParam))
    for count in range(25):
        if count % 2 == 0:
            latest = np.mean([evaluate(model, 1.03**count * x).total for x in (X, X / 2)])
        _, expected, state = explicit(state, twin, X, validation_loss=latest)
        assert_close(step(model, X), expected, 1e-5)
        for m in (model, twin):
            m.w[...] *= 0.98
    assert_close(optax_sam.get_steering(model.sam_state), optax_sam.get_steering(state), 1e-4)
    assert optax_sam.get_info(state).rho > 0


ROWS = np.random.default_rng(1).normal(size=(12, 3)).astype("float32") * np.arange(12)[:, None]
MASK = np.float32([1, 1, 0, 1, 1, 1, 1, 0, 0, 0, 0, 1])
SQUARES = (ROWS.astype(float) @ W) ** 2


def squares(model, batch):
    return (batch[0] @ model.w[...]) ** 2


def masked_mean(least):
    return lambda model, batch: (
        squares(model, batch) @ batch[1] / jnp.maximum(batch[1].sum(), least)
    )


def validation_loss_seen(loss_fn, evaluate, **options):
    """What the first step takes for the validation loss, after `evaluate(loss, model)`."""
    model, method = Model(), optax_sam.sam("validation", **options)
    loss = stateful_loss(loss_fn, method, model, wrt=nnx.LoRAParam)
    model = evaluate(loss, model) or model
    batch = np.ones((2, 3), "float32"), np.ones(2, "float32")
    nnx.jit(nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam)))(model, batch)
    return optax.tree.get(nnx.as_pure(model.sam_state), "sam_latest_validation")


WEIGHTED = {"example_weights": lambda batch: batch[1]}
SLOW = {"marks": pytest.mark.slow}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss_fn", "options", "expected"),
    [
        (masked_mean(0), {}, SQUARES @ MASK / MASK.sum()),
        pytest.param(masked_mean(1), {}, SQUARES @ MASK / MASK.sum(), **SLOW),
        pytest.param(masked_mean(1), WEIGHTED, SQUARES @ MASK / MASK.sum(), **SLOW),
        pytest.param(lambda *args: squares(*args).mean(), {}, SQUARES.mean(), **SLOW),
        pytest.param(lambda *args: squares(*args) @ args[1][1], {}, SQUARES @ MASK / 3, **SLOW),
    ],
    ids=["masked", "guarded", "weights", "mean", "sum"],
)
def test_uneven_and_empty_batches_count_as_one_batch(loss_fn, options, expected):
    def evaluate(loss, model):
        for rows in (slice(7), slice(7, 11), slice(11, 12)):  # The second has no labels.
            nnx.jit(loss)(model, (ROWS[rows], MASK[rows]))

    np.testing.assert_allclose(validation_loss_seen(loss_fn, evaluate, **options), expected, 1e-5)


@pytest.mark.slow
def test_an_evaluation_whose_state_is_thrown_away_is_refused():
    def dropped(loss, model):
        jax.jit(loss)(model, (ROWS, MASK))

    def returned(loss, model):
        return jax.jit(lambda model: (loss(model, (ROWS, MASK)), model))(model)[1]

    with pytest.raises(ValueError, match=r"thrown away.*nnx\.jit"):
        validation_loss_seen(masked_mean(0), dropped)
    seen = validation_loss_seen(masked_mean(0), returned)
    np.testing.assert_allclose(seen, SQUARES @ MASK / MASK.sum(), 1e-5)
    model = Model()  # No other radius needs its evaluations.
    dropped(stateful_loss(masked_mean(0), optax_sam.sam(0.5), model, wrt=nnx.LoRAParam), model)
