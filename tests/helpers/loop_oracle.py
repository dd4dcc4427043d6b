"""A small network, and Python loops over its examples in float64 that use none of the library."""

import jax
import jax.numpy as jnp
import numpy as np

RHO = 0.3


def make_problem(size, sizes=(3, 5, 2), seed=0):
    """Parameters and a batch. Each example's `weight` is 1."""
    rng = np.random.default_rng(seed)
    inputs, hidden, outputs = sizes

    def draw(*shape, scale=1.0):
        return (scale * rng.normal(size=shape)).astype(np.float32)

    params = {
        "w": draw(inputs, hidden, scale=inputs**-0.5),
        "b": draw(hidden),
        "v": draw(hidden, outputs, scale=hidden**-0.5),
    }
    weight = np.ones(size, np.float32)
    return params, {"x": draw(size, inputs), "y": draw(size, outputs), "weight": weight}


def weights_of(batch):
    return batch["weight"]


def reweigh(batch, weights, nan_rows=()):
    x = batch["x"].copy()
    x[list(nan_rows)] = np.nan
    return {**batch, "x": x, "weight": np.asarray(weights, np.float32)}


def predict(params, x):
    return jnp.tanh(x @ params["w"] + params["b"][None]) @ params["v"]


def loss_fn(params, batch):
    """A weighted mean, which is NaN for a batch of weight 0."""
    errors = jnp.sum((predict(params, batch["x"]) - batch["y"]) ** 2, axis=1) / 2
    return jnp.sum(batch["weight"] * errors) / jnp.sum(batch["weight"])


def example(params, batch, i):
    """One example's loss and gradient, worked out by hand."""
    w, b, v = (np.asarray(params[name], np.float64) for name in "wbv")
    x = batch["x"][i].astype(np.float64)
    hidden = np.tanh(x @ w + b)
    error = hidden @ v - batch["y"][i]
    back = (v @ error) * (1 - hidden**2)
    return error @ error / 2, {"w": np.outer(x, back), "b": back, "v": np.outer(hidden, error)}


def flat(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)])


def average(trees, weights):
    total = np.sum(weights, dtype=np.float64)
    return jax.tree.map(lambda *xs: np.tensordot(weights, np.stack(xs), 1) / total, *trees)


def mean(params, batch, rows, example=example):
    return average([example(params, batch, i) for i in rows], batch["weight"][rows])


def move(params, direction, length):
    step = length / np.linalg.norm(flat(direction))
    return jax.tree.map(lambda w, d: w + step * d, params, direction)


def groups(batch, m=None):
    """The rows of each group that has weight, without its padding."""
    size = len(batch["weight"])
    runs = [range(i, min(i + (m or size), size)) for i in range(0, size, m or size)]
    return [rows for run in runs if (rows := [i for i in run if batch["weight"][i]])]


def sam(params, batch, m=None, rho=RHO, second_order=False, example=example):
    """The loss and SAM's gradient."""
    results = []
    for rows in groups(batch, m):

        def ascended(params, rows=rows):
            moved = move(params, mean(params, batch, rows, example)[1], rho)
            return mean(moved, batch, rows, example)

        grads = differences(lambda p: ascended(p)[0], params) if second_order else None
        results.append((mean(params, batch, rows, example)[0], grads or ascended(params)[1]))
    if not results:
        return 0.0, jax.tree.map(np.zeros_like, params)
    return average(results, [batch["weight"][rows].sum() for rows in groups(batch, m)])


def differences(fn, params, step=1e-5):
    """The gradient of `fn` by central differences."""
    params = {name: x.astype(np.float64) for name, x in params.items()}
    grads = {name: np.zeros_like(x) for name, x in params.items()}
    for name, x in params.items():
        for index in np.ndindex(x.shape):
            nudge = np.zeros_like(x)
            nudge[index] = step
            above, below = (fn({**params, name: x + sign * nudge}) for sign in (1, -1))
            grads[name][index] = (above - below) / (2 * step)
    return grads


def per_example(params, batch, clip_norm, example=example):
    """What each per-example function should return, by its name."""
    zeros = jax.tree.map(np.zeros_like, params)
    weights = batch["weight"]
    grads = [example(params, batch, i)[1] if w else zeros for i, w in enumerate(weights)]
    ascended = [
        example(move(params, g, RHO), batch, i)[1] if weights[i] else zeros
        for i, g in enumerate(grads)
    ]
    matrix = np.stack([flat(g) for g in grads])
    norms = np.linalg.norm(matrix, axis=1)
    factors = clip_norm / np.maximum(norms, clip_norm)
    stacked = jax.tree.map(lambda *xs: np.stack(xs), *grads)
    shares = weights if weights.any() else np.ones_like(weights)
    centre = average(grads, shares)
    squares = [jax.tree.map(lambda x, c: (x - c) ** 2, g, centre) for g in grads]
    return {
        "per_example_grad": stacked,
        "per_example_sam_grad": jax.tree.map(lambda *xs: np.stack(xs), *ascended),
        "per_example_grad_norms": norms,
        "clipped_grad_sum": jax.tree.map(lambda x: np.tensordot(factors, x, 1), stacked),
        "per_example_gram": matrix @ matrix.T,
        "per_example_grad_moments": (centre, average(squares, shares)),
    }


CLIP = 1.5
# Each per-example function's name, and the arguments that follow the loss.
PER_EXAMPLE = {
    "per_example_grad": (),
    "per_example_sam_grad": (RHO,),
    "per_example_grad_norms": (),
    "clipped_grad_sum": (CLIP,),
    "per_example_gram": (),
    "per_example_grad_moments": (),
}
