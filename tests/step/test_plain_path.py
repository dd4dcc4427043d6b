"""Plain SAM runs the formula as it is written, close to the surface."""

import inspect
import pathlib
import traceback

import jax
import jax.numpy as jnp
import pytest

import optax_sam
from optax_sam._step import formula

PACKAGE = pathlib.Path(optax_sam.__file__).parent
W, X = jnp.array([0.6, 0.8]), jnp.ones((4, 1))


def update(tx, loss_fn):
    extras = {"value_fn": loss_fn, "batch": X, "validation_loss": 1.0}
    return tx.update(None, tx.init(W), W, **extras)[0]


@pytest.mark.parametrize(
    "call",
    [lambda fn: update(optax_sam.sam(0.05), fn), lambda fn: optax_sam.sam_grad(fn, 0.05)(W, X)],
    ids=["update", "sam_grad"],
)
def test_the_loss_is_called_twice_and_at_most_eight_frames_deep(call):
    stacks = []

    def loss_fn(w, x):
        frames = traceback.extract_stack()
        stacks.append([f.name for f in frames if PACKAGE in pathlib.Path(f.filename).parents])
        return x.mean() * w @ w

    jax.eval_shape(lambda: call(loss_fn))
    assert len(stacks) == 2
    assert all("two_passes" in names and len(names) <= 8 for names in stacks), stacks
    assert len(inspect.getsourcelines(formula.two_passes)[0]) <= 30


@pytest.mark.parametrize("options", [{}, {"m": 2}, {"ascent_stride": 2}, {"rho": "auto"}], ids=str)
def test_eps_hat_makes_the_perturbation(options, monkeypatch):
    monkeypatch.setattr(formula, "eps_hat", lambda grads, *_, **__: 0 * grads)
    found = jax.jit(lambda: update(optax_sam.sam(**options), lambda w, x: x.mean() * w @ w))()
    assert found.tolist() == (2 * W).tolist()
