"""Losses and chains that are not the plain case, and what cutting the batch must do with each."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

SIZE, TOKENS = 8, 8  # Equal, so that one axis can be taken for the other.
_RNG = np.random.default_rng(0)
PARAMS = {
    "a": np.float32(_RNG.normal(size=(3, 5)) / 2),
    "b": np.float32(_RNG.normal(size=(5, 4)) / 2),
}
BATCH = {
    "x": np.float32(_RNG.normal(size=(SIZE, TOKENS, 3))),
    "y": _RNG.integers(0, 4, (SIZE, TOKENS), np.int32),
    # The second microbatch of two has no token.
    "mask": np.float32(np.arange(TOKENS) < np.c_[[1, 8, 0, 0, 2, 7, 3, 5]]),
}


def logits(w, x):
    return jnp.tanh(x @ w["a"]) @ w["b"]


def losses(w, b):
    return optax.softmax_cross_entropy_with_integer_labels(logits(w, b["x"]), b["y"])


def scores(w, b):
    return logits(w, b["x"]).mean(1)


def token_mean(w, b):
    return (losses(w, b) * b["mask"]).sum() / b["mask"].sum()


def penalty(w):
    return 0.1 * sum(jnp.sum(x**2) for x in w.values())


def _over_time(w, b):
    def step(sums, column):
        return (
            sums[0] + (losses(w, column) * column["mask"]).sum(),
            sums[1] + column["mask"].sum(),
        ), None

    (total, count), _ = jax.lax.scan(step, (0.0, 0.0), jax.tree.map(lambda x: x.swapaxes(0, 1), b))
    return total / count


def _in_chunks(w, b):
    chunks = jax.tree.map(lambda x: x.reshape(4, -1, *x.shape[2:]), b)
    add = jax.checkpoint(lambda total, x: (total + (losses(w, x) * x["mask"]).sum(), None))
    return jax.lax.scan(add, 0.0, chunks)[0] / b["mask"].sum()


def _in_a_branch(w, b):
    count = b["mask"].sum()
    return jax.lax.cond(count > 0, lambda: (losses(w, b) * b["mask"]).sum() / count, lambda: 0.0)


def _flattened(w, b):
    log_probs = jax.nn.log_softmax(logits(w, b["x"]).reshape(-1, 4))
    picked = log_probs[jnp.arange(len(log_probs)), b["y"].ravel()]
    return -jnp.dot(picked, b["mask"].ravel()) / jnp.count_nonzero(b["mask"])


def _default_weights(w, b):
    weights = jnp.ones(len(b["x"]))
    return jnp.sum(losses(w, b).mean(1) * (weights / weights.sum()))


def _balanced(w, b):
    counts = jnp.zeros(4).at[b["y"]].add(1.0)
    return jnp.mean(losses(w, b) / counts[b["y"]])


def _advantages(w, b):
    gains = b["mask"].sum(1)
    return jnp.mean(losses(w, b).mean(1) * (gains - gains.mean()) / gains.std())


def _sorted_experts(w, b):
    x = jnp.asarray(b["x"]).reshape(-1, 3)
    expert = jnp.argmax(x @ w["a"][:, :2], axis=1)
    order = jnp.argsort(expert)
    sizes = jnp.bincount(expert, length=2)
    mixed = jax.lax.ragged_dot(x[order], jnp.stack([w["a"][:, :3], w["a"][:, 2:]]), sizes)
    return token_mean(w, {**b, "x": b["x"] + mixed[jnp.argsort(order)].reshape(b["x"].shape)})


def _two_views(w, b):
    both = scores(w, {"x": jnp.concatenate([b["x"], 2 * b["x"]])})
    first, second = jnp.split(both, 2)
    return jnp.sum((first - second) ** 2)


# Each is a formula of sums over independent examples.
SEPARABLE = {
    "token mean": token_mean,
    "sum and penalty": lambda w, b: losses(w, b).sum() + penalty(w),
    "weights divided first": lambda w, b: (losses(w, b) * (b["mask"] / b["mask"].sum())).sum(),
    "two kinds of mean": lambda w, b: token_mean(w, b) + scores(w, b).var(1).mean() + penalty(w),
    "mean": lambda w, b: losses(w, b).mean(),
    "mean and penalty": lambda w, b: losses(w, b).mean() + penalty(w),
    "penalty over the size": lambda w, b: (losses(w, b).sum() + penalty(w)) / len(b["x"]),
    "sum over a constant": lambda w, b: losses(w, b).sum() / SIZE,
    "rows over the size": lambda w, b: (losses(w, b) / len(b["x"])).sum(),
    "NumPy weights": lambda w, b: losses(w, b).mean(1) @ np.full(len(b["x"]), 1 / len(b["x"]), "f"),
    "default weights": _default_weights,
    "guarded count": lambda w, b: (
        (losses(w, b) * b["mask"]).sum() / jnp.maximum(b["mask"].sum(), 1)
    ),
    "count and epsilon": lambda w, b: (
        (losses(w, b) * b["mask"]).sum() * (b["mask"].sum() + 3) ** -1
    ),
    "where": lambda w, b: jnp.mean(losses(w, b), where=b["mask"] > 0),
    "average": lambda w, b: jnp.average(losses(w, b), weights=b["mask"]),
    "ratio of means": lambda w, b: (losses(w, b) * b["mask"]).mean() / b["mask"].mean(),
    "nanmean": lambda w, b: jnp.nanmean(jnp.where(b["mask"] > 0, losses(w, b), jnp.nan)),
    "einsum": lambda w, b: jnp.einsum("bt,bt", losses(w, b), b["mask"]) / b["mask"].sum(1).sum(),
    "count of a few": lambda w, b: losses(w, b).sum() / jnp.maximum((b["mask"][:, 6] > 0).sum(), 1),
    "branch": lambda w, b: jax.lax.cond(
        b["mask"].any(),
        jnp.divide,
        lambda *_: 0.0,
        (losses(w, b) * b["mask"]).sum(),
        b["mask"].sum(),
    ),
    "squared norm": lambda w, b: jnp.linalg.norm(scores(w, b)) ** 2 / len(b["x"]),
    "sum after a solve": lambda w, b: jnp.linalg.solve(
        9 * jnp.eye(3) + logits(w, b["x"])[:, :3, :3], b["x"][:, :3]
    ).sum(),
    "sum in a branch": _in_a_branch,
    "dot with 1 / size": lambda w, b: losses(w, b).mean(1) @ (jnp.ones(len(b["x"])) / len(b["x"])),
    "size in a checkpoint": lambda w, b: jax.checkpoint(lambda: losses(w, b) / len(b["x"]))().sum(),
    "mean and sum, checkpointed": jax.checkpoint(
        lambda w, b: losses(w, b).mean() + losses(w, b).sum() / 9 + penalty(w)
    ),
    "mean and penalty in a scan": lambda w, b: jax.lax.scan(
        lambda total, s: (total + s * losses(w, b).mean(), None), penalty(w), jnp.ones(2)
    )[0],
    "chunks mapped": lambda w, b: (
        jax.lax.map(
            lambda x: (losses(w, x) * x["mask"]).sum(),
            jax.tree.map(lambda x: x.reshape(4, -1, *x.shape[2:]), b),
        ).sum()
        / b["mask"].sum()
    ),
    "jitted": jax.jit(token_mean),
    "checkpointed": jax.checkpoint(token_mean),
    "vmapped": lambda w, b: jnp.divide(
        *map(jnp.sum, jax.vmap(lambda e: (losses(w, e) @ e["mask"], e["mask"].sum()))(b))
    ),
    "mapped": lambda w, b: jax.lax.map(lambda e: losses(w, e).mean(), b).sum(),
    "mapped in chunks": lambda w, b: jax.lax.map(
        lambda e: losses(w, e).mean(), b, batch_size=4
    ).mean(),
    "python loop": lambda w, b: sum(logits(w, x).var() for x in b["x"]) / len(b["x"]),
    "scanned over time": _over_time,
    "means in a scan": lambda w, b: jax.lax.map(
        lambda s: (s * losses(w, b)).mean(), jnp.ones(2)
    ).sum(),
    "scanned in chunks": _in_chunks,
    "flattened": _flattened,
    "two views": _two_views,
    "sum in a Python loop": lambda w, b: sum(x.sum() for x in losses(w, b)),
    "token mean in a loop": lambda w, b: (
        jax.lax.fori_loop(
            0, len(b["x"]), lambda i, total: total + (losses(w, b) * b["mask"])[i].sum(), 0.0
        )
        / b["mask"].sum()
    ),
    "token mean in a branch": lambda w, b: jax.lax.cond(
        b["mask"].any(), lambda: token_mean(w, b), float
    ),
    "mean and sum in a scan": lambda w, b: jax.lax.map(
        lambda s: losses(w, b).mean() + s * losses(w, b).sum(), jnp.ones(2)
    ).sum(),
    "gradient penalty": lambda w, b: jnp.mean(
        jax.grad(lambda x: (logits(w, x) * b["mask"][:, :1, None]).sum())(b["x"]) ** 2
    ),
}
# Parts of the batch add up to these too, but an example has no loss of its own.
POOLED = {
    "root of a mean": lambda w, b: jnp.sqrt(losses(w, b).mean()),
    "variance": lambda w, b: jnp.sum((scores(w, b) ** 2).mean(0) - scores(w, b).mean(0) ** 2),
    "normalised advantages": _advantages,
}
BALANCED = {"balanced classes": _balanced}


def batch_norm(w, b):
    hidden = b["x"] @ w["a"]
    hidden = (hidden - hidden.mean((0, 1))) / jnp.sqrt(hidden.var((0, 1)) + 1e-5)
    return optax.softmax_cross_entropy_with_integer_labels(hidden @ w["b"], b["y"]).mean()


def batch_norm_by_name(w, b):
    def of_example(x, y):
        hidden = x @ w["a"]
        hidden -= jax.lax.pmean(hidden.mean(0), "batch")
        return optax.softmax_cross_entropy_with_integer_labels(hidden @ w["b"], y).mean()

    return jax.vmap(of_example, axis_name="batch")(b["x"], b["y"]).mean()


def _margin(first, second):
    return -jax.nn.log_sigmoid(first - second).mean()


def _groups(w, b):
    rewards = scores(w, b)[:, 0].reshape(-1, 4)
    return jax.nn.logsumexp(rewards, axis=1).mean()


def _recurrent(w, b):
    def step(state, x):
        return (state := jnp.tanh(state + x @ w["a"])), state

    return jnp.mean((jax.lax.scan(step, 0 * b["x"][0] @ w["a"], b["x"])[1] @ w["b"]) ** 2)


def _contrastive(w, b):
    similarities = scores(w, b) @ scores(w, {"x": b["x"][:, ::2]}).T
    return optax.softmax_cross_entropy_with_integer_labels(
        similarities, jnp.arange(len(b["x"]))
    ).mean()


# The number of consecutive examples that each needs together.
IN_RUNS = {
    "interleaved pairs": (2, lambda w, b: _margin(scores(w, b)[0::2], scores(w, b)[1::2])),
    "groups": (4, _groups),
}
MIXING = {
    "contrastive": _contrastive,
    "time-major": _recurrent,
    "halves": lambda w, b: _margin(*jnp.split(scores(w, b), 2)),
    "halves by reshape": lambda w, b: _margin(*scores(w, b).reshape(2, -1)),
    "neighbours": lambda w, b: _margin(scores(w, b), jnp.roll(scores(w, b), 1, 0)),
    "softmax over the batch": lambda w, b: -jax.nn.log_softmax(scores(w, b), 0).mean(),
    "worst example": lambda w, b: losses(w, b).mean(1).max(),
    "median": lambda w, b: jnp.median(losses(w, b).mean(1)),
    "weights by position": lambda w, b: (
        losses(w, b).mean(1) * np.linspace(0, 1, len(b["x"]), dtype="f")
    ).sum(),
    "running sum": lambda w, b: jnp.mean(jnp.cumsum(scores(w, b), 0) ** 2),
    "mask by position": lambda w, b: (
        (losses(w, b).mean(1) * (jnp.arange(len(b["x"])) < 5)).sum() / 5
    ),
}
# No reading proves that these add up. The first does, and is right with `reduction`.
UNPROVED = {
    "sorted experts": _sorted_experts,
    "sum and the first example": lambda w, b: losses(w, b).sum() + losses(w, b)[0, 0],
    "other code for few examples": lambda w, b: (losses(w, b) ** (1 + (len(b["x"]) < 8))).mean(),
}
# These take no other number of examples.
RIGID = {
    "targets in a closure": lambda w, b: jnp.mean((scores(w, b)[:, 0] - BATCH["mask"][:, 1]) ** 2),
    "labels in a closure": lambda w, b: -scores(w, b)[jnp.arange(SIZE), BATCH["y"][:, 0]].mean(),
}
ALL = {
    **SEPARABLE,
    **POOLED,
    **BALANCED,
    "BatchNorm": batch_norm,
    "BatchNorm by name": batch_norm_by_name,
    **{name: loss for name, (_, loss) in IN_RUNS.items()},
    **MIXING,
}

# Each maps the transformation under test to a whole optimizer.
CHAINS = {
    "clipping before": lambda tx: optax.chain(optax.clip_by_global_norm(0.01), tx, optax.sgd(1.0)),
    "inside MultiSteps": lambda tx: optax.MultiSteps(optax.chain(tx, optax.sgd(1.0)), 2),
    "decay before": lambda tx: optax.chain(optax.add_decayed_weights(0.3), tx, optax.sgd(1.0)),
    "last": lambda tx: optax.chain(optax.sgd(1.0, momentum=0.9), tx),
    "inside apply_if_finite": lambda tx: optax.apply_if_finite(optax.chain(tx, optax.sgd(1.0)), 1),
    "twice": lambda tx: optax.chain(tx, optax.scale(2.0), tx, optax.sgd(1.0)),
}


def sam_by_hand(loss, params, batch, rho, ascent_batch=None):
    first = jax.grad(loss)(params, batch if ascent_batch is None else ascent_batch)
    norm = jnp.sqrt(sum(jnp.sum(g**2) for g in jax.tree.leaves(first)))
    return jax.grad(loss)(jax.tree.map(lambda w, g: w + rho * g / norm, params, first), batch)


def rows(batch, index):
    return jax.tree.map(lambda x: x[index], batch)
