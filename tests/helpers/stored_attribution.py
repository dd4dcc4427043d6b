"""The models behind the stored indexes and `Fisher`s in tests/fixtures/attribution.

A release's folder has problem.npz, with the parameters, the data and the scores that it gave.
"""

import jax.numpy as jnp
import optax

LEAVES, FIELDS = ("table", "hidden", "bias", "out"), ("token", "x", "y")


def network(params, batch):
    x = params["table"][batch["token"]] + batch["x"]
    logits = jnp.tanh(x @ params["hidden"] + params["bias"]) @ params["out"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()


def probe(model, batch):
    return optax.softmax_cross_entropy_with_integer_labels(model(batch["x"]), batch["y"]).mean()


def problem(saved):
    """The network's parameters, three batches of which the last is short, and the queries."""
    params = {name: jnp.asarray(saved[name]) for name in LEAVES}
    *batches, queries = (
        {name: saved[name][start:stop] for name in FIELDS}
        for start, stop in ((0, 16), (16, 32), (32, 40), (40, 43))
    )
    return params, batches, queries


def linear_model(params):
    from flax import nnx

    model = nnx.Linear(4, 5, rngs=nnx.Rngs(0))
    model.kernel[...], model.bias[...] = params["hidden"], params["bias"]
    return model
