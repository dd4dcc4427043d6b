"""The reference problem, and a dense float64 oracle that shares no code with the library."""

import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax

from helpers.compare import flat

REFERENCE = json.loads((pathlib.Path(__file__).parents[1] / "reference/methods.json").read_text())


def reference_params(dtype=float):
    return {k: jnp.asarray(v, dtype) for k, v in REFERENCE["problem"]["params"].items()}


def reference_batches(dtype=float):
    return [
        {"x": jnp.asarray(batch["x"], dtype), "y": jnp.asarray(batch["y"])}
        for batch in REFERENCE["problem"]["batches"]
    ]


def classifier_loss(params, batch):
    logits = jnp.tanh(batch["x"] @ params["w1"] + params["b1"][None]) @ params["w2"]
    log_probs = jax.nn.log_softmax(logits + params["b2"][None])
    return -jnp.take_along_axis(log_probs, batch["y"][:, None], axis=1).mean()


def numpy_grad(params, batch):
    """The classifier's gradient, by hand."""
    w = {name: np.asarray(value, np.float64) for name, value in params.items()}
    x, y = np.asarray(batch["x"], np.float64), np.asarray(batch["y"])
    hidden = np.tanh(x @ w["w1"] + w["b1"])
    odds = np.exp(hidden @ w["w2"] + w["b2"])
    error = (odds / odds.sum(1, keepdims=True) - np.eye(3)[y]) / len(x)
    back = error @ w["w2"].T * (1 - hidden**2)
    return {"w1": x.T @ back, "b1": back.sum(0), "w2": hidden.T @ error, "b2": error.sum(0)}


def numpy_sam_grad(params, batch, rho):
    first = numpy_grad(params, batch)
    length = np.linalg.norm(flat(first))
    moved = {k: np.asarray(params[k], np.float64) + rho * first[k] / length for k in first}
    return numpy_grad(moved, batch)


def training_step(tx, loss_fn=classifier_loss, axis_name=()):
    def step(params, state, batch, **extras):
        grads = jax.grad(lambda w: jax.lax.pmean(loss_fn(w, batch), axis_name))(params)
        updates, state = tx.update(grads, state, params, value_fn=loss_fn, batch=batch, **extras)
        return optax.apply_updates(params, updates), state

    return step


def counting(loss_fn):
    """The loss, and a list that counts its forward and backward passes as they run."""
    passes = []

    @jax.custom_vjp
    def watch(loss):
        return loss

    def forward(loss):
        return loss, None

    def backward(_, cotangent):
        jax.debug.callback(lambda: passes.append("backward"))
        return (cotangent,)

    watch.defvjp(forward, backward)

    def counted(params, batch):
        jax.debug.callback(lambda: passes.append("forward"))
        return watch(loss_fn(params, batch))

    return counted, passes
