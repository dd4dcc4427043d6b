"""The pieces from which `random_losses` composes a loss. Nothing here uses the library.

Activations `h` are (examples, time, width), weights `w` are (width, width), and `losses` are
(examples, time). `b` is the batch. Every piece reads its sizes from its arguments.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.experimental import xla_metadata


def named(*functions):
    return {function.__name__.replace("_", " "): function for function in functions}


def rows(x):
    return jnp.arange(len(x))


def along_rows(vector, x):
    """`vector`, which has an entry for each example, shaped to broadcast against `x`."""
    return vector.reshape(-1, *[1] * (x.ndim - 1))


def standardize(x, axis):
    """A large epsilon keeps narrow layers well conditioned."""
    return jax.nn.standardize(x, axis, epsilon=0.1)


# Inputs: (w, b) -> h.

INPUTS = {
    "features": lambda w, b: b["x"] @ w,
    "features by einsum": lambda w, b: jnp.einsum("de,btd->bte", w, b["x"]),
    "embedding": lambda w, b: w[b["tokens"]] + b["x"],
    "embedding by take": lambda w, b: jnp.take(w, b["tokens"], axis=0) * b["x"],
    "embedding by one_hot": lambda w, b: jax.nn.one_hot(b["tokens"], len(w)) @ w - b["x"],
}

# Layers that keep the examples apart: (w, h, b) -> h.


def group_norm(w, h, b):
    groups = h.reshape(*h.shape[:2], 2 - h.shape[2] % 2, -1)
    return standardize(groups, (1, 3)).reshape(h.shape) * w[0]


def convolution(w, h, b):
    layout = ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(h, jnp.stack([w, w.T]), (1,), "SAME", None, None, layout)


def depthwise_convolution(w, h, b):
    kernel = w[:, None, :2]
    return lax.conv_general_dilated(h.mT, kernel, (1,), "SAME", feature_group_count=len(w)).mT


def attention(w, h, b):
    scores = jnp.einsum("bqd,bkd->bqk", h @ w, h)
    return jax.nn.softmax(jnp.where(b["mask"][:, None] > 0, scores, -9.0)) @ h


def dot_product_attention(w, h, b):
    heads = h[:, :, None]
    return jax.nn.dot_product_attention(heads @ w, heads, heads, is_causal=True)[:, :, 0]


def attention_with_heads_in_the_batch(w, h, b):
    heads = jnp.stack([h, h @ w], 1).reshape(-1, *h.shape[1:])
    return (jax.nn.softmax(heads @ heads.mT) @ heads).reshape(len(h), 2, *h.shape[1:]).sum(1)


def last_token_by_row(w, h, b):
    last = jnp.maximum(b["mask"].sum(1).astype(int) - 1, 0)
    return h + (h[rows(h), last] @ w)[:, None]


def segment_sum_by_row(w, h, b):
    segments = jnp.repeat(rows(h), h.shape[1])
    return h + jax.ops.segment_sum(h.reshape(-1, len(w)), segments, len(h))[:, None] @ w


def shared_solve(w, h, b):
    matrix = w @ w.T + jnp.eye(len(w))
    return jnp.linalg.solve(matrix, h.reshape(-1, len(w)).T).T.reshape(h.shape)


def solve_by_row(w, h, b):
    return jnp.linalg.solve(h.mT @ h + jnp.eye(len(w)), (h @ w).mT).mT


def cholesky_by_row(w, h, b):
    return jnp.linalg.cholesky(h @ h.mT + jnp.eye(h.shape[1])) @ h


def triangular_solve(w, h, b):
    matrix = jnp.tril(w, -1) + jnp.eye(len(w))
    columns = h.reshape(-1, len(w)).T
    return jax.scipy.linalg.solve_triangular(matrix, columns, lower=True).T.reshape(h.shape)


def rnn_from_zeros(w, h, b):
    def step(state, x):
        state = jnp.tanh(standardize(state @ w, -1) + x)
        return state, state

    return lax.scan(step, jnp.zeros((len(h), len(w))), h.swapaxes(0, 1))[1].swapaxes(0, 1)


def loop_that_fills_a_buffer(w, h, b):
    def step(t, buffer):
        return buffer.at[:, t].set(h[:, t] @ w + buffer[:, t - 1])

    return lax.fori_loop(0, h.shape[1], step, jnp.zeros(h.shape))


def while_loop_by_row(w, h, b):
    def shrink(row):
        return lax.while_loop(lambda x: jnp.abs(x).max() > 0.3, lambda x: 0.7 * x, row)

    return h @ w + jax.vmap(shrink)(lax.stop_gradient(h))


def cond_by_row(w, h, b):
    return jax.vmap(lambda row, n: lax.cond(n > 1, lambda: row @ w, lambda: -row))(h, b["weight"])


def two_views_in_one_pass(w, h, b):
    first, second = jnp.split(jnp.tanh(jnp.concatenate([h, h**2]) @ w), 2)
    return first - second


def mixture_of_experts(w, h, b):
    gate, expert = lax.top_k(jax.nn.softmax(h @ w[:, :2]), 1)
    return gate * jnp.einsum("btd,btde->bte", h, jnp.stack([w, w.T])[expert[..., 0]])


def noise_keyed_by_each_example(w, h, b):
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(1), b["days"])
    return h @ w * jax.vmap(lambda key: jax.random.uniform(key, h.shape[1:]))(keys)


def with_backward_rule(rule, x):
    """`x`, whose cotangent passes through `rule`."""
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (rule(cotangent),))
    return identity(x)


LAYERS = {
    "dense": lambda w, h, b: h @ w + w[0],
    "gated dense": lambda w, h, b: jax.nn.gelu(h @ w) * jax.nn.relu(h),
    "LayerNorm": lambda w, h, b: standardize(h, -1) * w[0] + w[1],
    "RMSNorm": lambda w, h, b: h * lax.rsqrt((h**2).mean(-1, keepdims=True) + 0.1) * w[0],
    "InstanceNorm": lambda w, h, b: standardize(h @ w, 1) + h,
    "unit vectors": lambda w, h, b: h / jnp.linalg.norm(h @ w + 1, axis=-1, keepdims=True),
    "max pool": lambda w, h, b: lax.reduce_window(h, -np.inf, lax.max, (1, 2, 1), [1] * 3, "SAME"),
    "sum pool": lambda w, h, b: lax.reduce_window(h, 0.0, lax.add, (1, 2, 2), [1] * 3, "SAME"),
    "squeeze and excite": lambda w, h, b: h * jax.nn.sigmoid(h.mean(1) @ w)[:, None],
    "position embedding": lambda w, h, b: h + w[jnp.arange(h.shape[1]) % len(w)],
    "position embedding by row": lambda w, h, b: h + w[(b["mask"] > 0).cumsum(1) % len(w)],
    "class token": lambda w, h, b: jnp.hstack([jnp.tile(w[0], (len(h), 1, 1)), h])[:, :-1] + h,
    "shift in time": lambda w, h, b: jnp.pad(h, ((0, 0), (1, 0), (0, 0)))[:, :-1] @ w + h,
    "roll in time": lambda w, h, b: jnp.roll(h, 1, 1) @ w,
    "reverse in time": lambda w, h, b: h[:, ::-1] @ w,
    "running sum in time": lambda w, h, b: jnp.cumsum(h, 1),
    "running logsumexp in width": lambda w, h, b: lax.cumlogsumexp(h, axis=2),
    "associative scan in time": lambda w, h, b: lax.associative_scan(jnp.multiply, h, axis=1),
    "sort in width": lambda w, h, b: jnp.sort(h @ w, -1),
    "top_k in width": lambda w, h, b: h + lax.top_k(h @ w, 2)[0].sum(-1, keepdims=True),
    "take_along_axis": lambda w, h, b: jnp.take_along_axis(h, jnp.argsort(b["x"], 1), 1),
    "gather by arange": lambda w, h, b: h[rows(h)[:, None], jnp.argsort(b["x"][..., 0], 1)],
    "gather by NumPy's arange": lambda w, h, b: h + h[np.arange(len(h)), :, b["y"][:, 0], None],
    "slice by row": lambda w, h, b: h * jax.vmap(lambda x, i: x[:, i, None])(h, b["y"][:, 0]),
    "scatter by arange": lambda w, h, b: h.at[rows(h), :, b["y"][:, 0]].add(w[0, 0]),
    "scatter by row": lambda w, h, b: jax.vmap(lambda x, i: x.at[0, i].set(1))(h, b["y"][:, 0]),
    "flatten and restore": lambda w, h, b: jnp.tanh(h.reshape(-1, len(w)) @ w).reshape(h.shape),
    "ravel and restore": lambda w, h, b: jnp.sin(h.ravel()).reshape(h.shape),
    "time-major inside": lambda w, h, b: (h.swapaxes(0, 1) @ w).cumsum(0).swapaxes(0, 1),
    "time-major flattened": lambda w, h, b: (
        (h.swapaxes(0, 1).reshape(-1, len(w)) @ w).reshape(-1, len(h), len(w)).swapaxes(0, 1)
    ),
    "examples last inside": lambda w, h, b: jnp.tensordot(w, h.T, 1).T,
    "repeat and average": lambda w, h, b: (
        (jnp.repeat(h, 2, 0) @ w).reshape(len(h), 2, *h.shape[1:]).mean(1)
    ),
    "FFT in time": lambda w, h, b: jnp.fft.fft(h @ w, axis=1).real,
    "QR of the weights": lambda w, h, b: h @ jnp.linalg.qr(w)[0],
    "eigenvalues by row": lambda w, h, b: h * jnp.linalg.eigvalsh(h.mT @ h + w + w.T)[:, None],
    "gradient of a sum by the input": lambda w, h, b: jax.grad(lambda h: jnp.sin(h @ w).sum())(h),
    "gradient by row": lambda w, h, b: jax.vmap(jax.grad(lambda x: jnp.sin(x @ w).mean()))(h),
    "jvp by the input": lambda w, h, b: jax.jvp(lambda h: jnp.sin(h @ w), (h,), (b["x"],))[1],
    "straight-through": lambda w, h, b: h + lax.stop_gradient(jnp.round(3 * h) / 3 - h),
    "gradient reversal": lambda w, h, b: with_backward_rule(jnp.negative, h) @ w,
    "NumPy ones by row": lambda w, h, b: h @ w + np.ones((len(h), 1, 1)),
    "noise on the weights": lambda w, h, b: (
        h @ (w * jax.random.uniform(jax.random.key(2), w.shape))
    ),
    **named(
        group_norm,
        convolution,
        depthwise_convolution,
        attention,
        dot_product_attention,
        attention_with_heads_in_the_batch,
        last_token_by_row,
        segment_sum_by_row,
        shared_solve,
        solve_by_row,
        cholesky_by_row,
        triangular_solve,
        rnn_from_zeros,
        loop_that_fills_a_buffer,
        while_loop_by_row,
        cond_by_row,
        two_views_in_one_pass,
        mixture_of_experts,
        noise_keyed_by_each_example,
    ),
}

# Mixing: (x, b) -> an array like x, which may be data, activations or losses.


def similarities(x, b):
    flat = x.reshape(len(x), -1)
    return (jax.nn.softmax(flat @ flat.T) @ flat).reshape(x.shape)


def covariance(x, b):
    flat = x.reshape(len(x), -1)
    return (flat @ (flat.T @ flat) / len(x)).reshape(x.shape)


def scan_over_examples(x, b):
    return lax.scan(lambda last, row: (row, row + last / 2), jnp.zeros_like(x[0]), x)[1]


def loop_over_examples(x, b):
    return lax.fori_loop(1, len(x), lambda i, x: x.at[i].add(x[i - 1] / 2), x)


def while_loop_until_all_are_small(x, b):
    shrunk = lax.while_loop(lambda x: x.max() > 0.1, lambda x: 0.95 * x, lax.stop_gradient(x))
    return x + shrunk


def solve_across_examples(x, b):
    kernel = jnp.outer(b["weight"], b["weight"]) + jnp.eye(len(x))
    return jnp.linalg.solve(kernel, x.reshape(len(x), -1)).reshape(x.shape)


def window_over_examples(x, b):
    window = (2, *[1] * (x.ndim - 1))
    return lax.reduce_window(x, 0.0, lax.add, window, [1] * x.ndim, "SAME")


def swap_in_pairs(x, b):
    return x * x.reshape(-1, 2, *x.shape[1:])[:, ::-1].reshape(x.shape)


def class_means(x, b):
    labels = b["y"][:, 0] % 2
    return x - jax.ops.segment_sum(x, labels, 2)[labels] / 4


def scaled_by(factors):
    """Multiplies the examples by `factors(x, b)`."""
    return lambda x, b: x * along_rows(factors(x, b), x)


STATISTICS = {
    "standardize over the batch": lambda x, b: standardize(x, 0),
    "BatchNorm": lambda x, b: standardize(x, (0, 1)),
    "centre over the batch": lambda x, b: x - x.mean(0),
    "centre by a dot product": lambda x, b: x - jnp.tensordot(jnp.ones(len(x)), x, 1) / len(x),
    "divide by the global norm": lambda x, b: x / jnp.sqrt((x**2).sum() + 1),
    "divide by the global maximum": lambda x, b: x / (jnp.abs(x).max() + 1),
    "softmax over the batch": lambda x, b: jax.nn.softmax(x, 0),
    "detached mean": lambda x, b: x * lax.stop_gradient(x.mean()),
    "threshold at the mean": lambda x, b: jnp.where(x > x.mean() + 0.01, x, x / 2),
    "median": lambda x, b: x - jnp.median(x, 0) / 2,
    "cond on the mean": lambda x, b: lax.cond(x.mean() > 0, jnp.sin, jnp.cos, x),
    **named(covariance, class_means, while_loop_until_all_are_small),
}
MIXING = {
    **STATISTICS,
    "sort": lambda x, b: x * jnp.sort(x, 0),
    "order by integer days": lambda x, b: x[jnp.argsort(b["days"])],
    "order by float weights": lambda x, b: jnp.take(x, jnp.argsort(b["weight"]), axis=0),
    "gather by label": lambda x, b: x + x[b["y"][:, 0] % len(x)],
    "scatter by label": lambda x, b: x.at[b["y"][:, 0] % len(x)].add(x),
    "gather the next": lambda x, b: x + x[(rows(x) + 1) % len(x)] ** 2,
    "gather by NumPy's reversed arange": lambda x, b: x + x[np.arange(len(x))[::-1]] ** 2,
    "gather by a fixed shuffle": lambda x, b: x * jax.random.permutation(jax.random.key(3), x),
    "running sum": lambda x, b: jnp.cumsum(x, 0) / 2,
    "running maximum": lambda x, b: lax.cummax(x),
    "running sum, flattened": lambda x, b: jnp.cumsum(x).reshape(x.shape) / 8,
    "running sum by a triangle": lambda x, b: jnp.tensordot(jnp.tri(len(x)), x, 1) / 2,
    "roll": lambda x, b: x * jnp.roll(x, 1, 0),
    "roll, flattened": lambda x, b: x * jnp.roll(x, 1),
    "reverse": lambda x, b: x * x[::-1],
    "difference": lambda x, b: jnp.diff(x, axis=0, prepend=0.0),
    "shift by padding": lambda x, b: x + lax.pad(x, 0.0, [(1, -1, 0)] + [(0, 0, 0)] * (x.ndim - 1)),
    "reshape for a transpose": lambda x, b: x.reshape(-1, len(x), *x.shape[2:]).swapaxes(0, 1),
    "transpose and reshape back": lambda x, b: x.swapaxes(0, 1).reshape(x.shape),
    "FFT": lambda x, b: jnp.fft.fft(x, axis=0).real / 2,
    "first example": lambda x, b: x - x[0] / 2,
    "last example": lambda x, b: x * x[-1:],
    "overwrite the first example": lambda x, b: x.at[0].set(0.5),
    "heaviest example": lambda x, b: x + x[b["weight"].argmax()],
    "positions": scaled_by(lambda x, b: 1 / (1.0 + rows(x))),
    "first half": scaled_by(lambda x, b: jnp.where(rows(x) < len(x) // 2, 1.0, 0.5)),
    "NumPy positions": scaled_by(lambda x, b: np.linspace(0.5, 1.5, len(x))),
    "ranks": scaled_by(lambda x, b: 1 / (1.0 + b["days"].argsort().argsort())),
    "normalised weights": scaled_by(lambda x, b: b["weight"] / b["weight"].mean()),
    "advantages": scaled_by(lambda x, b: standardize(b["x"][:, 0], 0) @ jnp.ones(b["x"].shape[2])),
    "inverse class counts": scaled_by(
        lambda x, b: 1 / jnp.bincount(b["y"][:, 0] % 2, length=2)[b["y"][:, 0] % 2]
    ),
    "same label": scaled_by(lambda x, b: 1.0 * (b["y"][:, :1] == b["y"][:, 0]).sum(1) / 2),
    "backward rule that centres": lambda x, b: with_backward_rule(lambda g: g - g.mean(0), x),
    **named(
        similarities,
        scan_over_examples,
        loop_over_examples,
        solve_across_examples,
        window_over_examples,
        swap_in_pairs,
    ),
}

# Errors: (logits, b) -> losses.


def cross_entropy_by_arange(z, b):
    flat = jax.nn.log_softmax(z.reshape(-1, z.shape[-1]))
    return -flat[rows(flat), b["y"].ravel()].reshape(b["y"].shape)


ERRORS = {
    "cross entropy": lambda z, b: optax.softmax_cross_entropy_with_integer_labels(z, b["y"]),
    "one-hot cross entropy": lambda z, b: optax.softmax_cross_entropy(
        z, jax.nn.one_hot(b["y"], z.shape[-1])
    ),
    "squared error": lambda z, b: ((z - b["x"]) ** 2).mean(-1),
    "Huber": lambda z, b: optax.huber_loss(z, b["x"]).sum(-1),
    "logistic": lambda z, b: optax.sigmoid_binary_cross_entropy(z[..., 0], b["y"] % 2),
    **named(cross_entropy_by_arange),
}

# Reductions: (losses, b) -> scalar.


def masked_sum(losses, b):
    return (losses * b["mask"]).sum()


def token_mean_under_where(losses, b):
    count = b["mask"].sum()
    return jnp.where(count > 0, masked_sum(losses, b) / jnp.where(count > 0, count, 1), 0.0)


def token_mean_under_cond(losses, b):
    count = b["mask"].sum()
    return lax.cond(count > 0, lambda: masked_sum(losses, b) / count, lambda: 0.0)


def class_weighted_mean(losses, b):
    weights = jnp.array([0.3, 2.0])[b["y"] % 2]
    return (losses * weights).sum() / weights.sum()


def mean_accumulated_over_examples(losses, b):
    return lax.scan(lambda total, row: (total + row.sum(), None), 0.0, losses)[0] / len(losses)


def mean_of_class_means(losses, b):
    labels = b["y"].ravel() % 2
    counts = jnp.bincount(labels, length=2)
    return (jax.ops.segment_sum(losses.ravel(), labels, 2) / jnp.maximum(counts, 1)).mean()


MEANS = {
    "mean": lambda x, b: x.mean(),
    "mean of row sums": lambda x, b: x.sum(1).mean(),
    "sum of column means": lambda x, b: x.mean(0).sum(),
    "mean, flattened": lambda x, b: x.T.ravel().mean(),
    "mean of the last step": lambda x, b: x[:, -1].mean(),
    "sum / len": lambda x, b: x.sum() / len(x),
    "sum / size": lambda x, b: x.sum() * (1 / x.size),
    "sum of x / len": lambda x, b: (x / len(x)).sum(),
    "mean by a dot product": lambda x, b: jnp.full(len(x), 1 / len(x)) @ x.sum(1),
    "mean by a NumPy vector": lambda x, b: x.sum(1) @ np.full(len(x), 1 / len(x)),
    "mean square by vdot": lambda x, b: jnp.vdot(x, x) / len(x),
    "masked mean": lambda x, b: (x * b["mask"]).mean(),
    "mean of token means": lambda x, b: ((x * b["mask"]).sum(1) / (b["mask"].sum(1) + 1)).mean(),
    "mean of row maxima": lambda x, b: x.max(1).mean(),
    "mean over lax.map": lambda x, b: lax.map(jnp.linalg.norm, x + 1).mean(),
    **named(mean_accumulated_over_examples),
}
LINEAR_REDUCTIONS = {
    "sum": lambda x, b: x.sum(),
    "sum by einsum": lambda x, b: jnp.einsum("bt,b->", x, b["weight"]),
    "sum / 4": lambda x, b: x.sum() / 4,
    "sum / 8": lambda x, b: x.sum() / 8,
    "token mean": lambda x, b: masked_sum(x, b) / b["mask"].sum(),
    "token mean, at least 1": lambda x, b: masked_sum(x, b) / jnp.maximum(b["mask"].sum(), 1),
    "token mean + epsilon": lambda x, b: masked_sum(x, b) / (b["mask"].sum() + 1e-2),
    "mean(where=)": lambda x, b: x.mean(where=b["mask"] > 0),
    "nanmean": lambda x, b: jnp.nanmean(jnp.where(b["mask"] > 0, x, jnp.nan)),
    "ratio of means": lambda x, b: (x * b["mask"]).mean() / (1.0 * b["mask"]).mean(),
    "token mean, divided first": lambda x, b: (x * (b["mask"] / (1.0 * b["mask"]).sum())).sum(),
    "average(weights=)": lambda x, b: jnp.average(x.mean(1), weights=b["weight"]),
    "weighted by a dot product": lambda x, b: b["weight"] @ x.sum(1) / b["weight"].sum(),
    **named(masked_sum, token_mean_under_where, token_mean_under_cond, class_weighted_mean),
}
# Functions of sums over independent examples, which have no per-example gradients.
OTHER_REDUCTIONS = {
    "sum / (n - 1)": lambda x, b: x.sum() / max(len(x) - 1, 1),
    "sum / sqrt(n)": lambda x, b: x.sum() / len(x) ** 0.5,
    "root of a mean": lambda x, b: jnp.sqrt((x**2).mean()),
    "norm": lambda x, b: jnp.linalg.norm(x),
    "log of a mean": lambda x, b: jnp.log(jnp.exp(-x).mean()),
    "square of a mean": lambda x, b: (x.mean() - 3) ** 2,
    "Dice": lambda x, b: masked_sum(x, b) / ((x**2).sum() + b["mask"].sum()),
    "product of column means": lambda x, b: x.mean(0) @ (1.0 * b["mask"]).mean(0),
    "variance by moments": lambda x, b: (x**2).mean() - x.mean() ** 2 / 2,
    **named(mean_of_class_means),
}
MIXING_REDUCTIONS = {
    "maximum": lambda x, b: x.max(),
    "mean + minimum": lambda x, b: x.mean() + x.sum(1).min(),
    "logsumexp": lambda x, b: jax.nn.logsumexp(x),
    "product": lambda x, b: (1 + x.mean(1) / 4).prod(),
    "variance": lambda x, b: x.var(),
    "median": lambda x, b: jnp.median(x.sum(1)),
    "hardest half": lambda x, b: lax.top_k(x.sum(1), (len(x) + 1) // 2)[0].mean(),
    "first example": lambda x, b: x[0].sum(),
    "mean of the first two": lambda x, b: x[:2].mean(),
    "mean of every other": lambda x, b: x[::2].mean(),
    "mean of pairs": lambda x, b: jnp.abs(x[:, None] - x + 0.1).mean(),
    "contrastive": lambda x, b: -jnp.diag(jax.nn.log_softmax(x @ jnp.sin(x).T)).mean(),
    "discounted": lambda x, b: lax.scan(lambda c, row: (0.9 * c + row.sum(), None), 0.0, x)[0],
    "last of a scan": lambda x, b: lax.scan(lambda c, row: (row.sum(), None), 0.0, x)[0],
}
PENALTIES = {
    "L2": lambda params: 0.05 * sum((w**2).sum() for w in jax.tree.leaves(params)),
    "mean L1": lambda params: jnp.abs(params["head"]).mean(),
    "norm": lambda params: 0.1 * optax.tree.norm(params),
    "a constant": lambda params: 1.5,
}

# Control flow. Each turns f(w, h, b) into another function of the same arguments and result.
# `w` and `h` are trees of floats, and `h` has a row for each example.


def shared_number(w):
    """A traced scalar that does not depend on the examples."""
    return jax.tree.leaves(w)[0][0, 0]


def halved(tree):
    return jax.tree.map(lambda x: x / 2, tree)


def cond(f):
    return lambda w, h, b: lax.cond(shared_number(w) > 0, f, lambda *a: halved(f(*a)), w, h, b)


def cond_or_zeros(f):
    def wrapped(w, h, b):
        zeros = optax.tree.zeros_like(jax.eval_shape(f, w, h, b))
        return lax.cond(shared_number(w) < 99, lambda: f(w, h, b), lambda: zeros)

    return wrapped


def custom_jvp(f):
    def rule(primals, tangents):
        return jax.jvp(lambda w, h: f(w, h, primals[2]), primals[:2], tangents[:2])

    wrapped = jax.custom_jvp(lambda w, h, b: f(w, h, b))
    wrapped.defjvp(rule)
    return wrapped


def custom_vjp(f, forward=None):
    def backward(inputs, cotangent):
        return *jax.vjp(lambda w, h: f(w, h, inputs[2]), *inputs[:2])[1](cotangent), None

    wrapped = jax.custom_vjp(lambda w, h, b: (forward or f)(w, h, b))
    wrapped.defvjp(lambda *inputs: (wrapped(*inputs), inputs), backward)
    return wrapped


def while_loop_under_custom_vjp(f):
    def forward(w, h, b):
        start = 0, optax.tree.zeros_like(jax.eval_shape(f, w, h, b))
        return lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, f(w, h, b)), start)[1]

    return custom_vjp(f, forward)


def two_models(w):
    return jax.tree.map(lambda x: jnp.stack([x, x.T]), w)


def ensemble(mapping):
    def wrap(f):
        def wrapped(w, h, b):
            results = mapping(lambda w: f(w, h, b))(two_models(w))
            return jax.tree.map(lambda x: x.mean(0), results)

        return wrapped

    return wrap


def accumulate_in_fori_loop(f):
    def wrapped(w, h, b):
        def step(i, total):
            return optax.tree.add_scale(total, 1 / (i + 2.0), f(w, h, b))

        return lax.fori_loop(0, 2, step, optax.tree.zeros_like(jax.eval_shape(f, w, h, b)))

    return wrapped


def scan_over_time(f):
    """Calls `f` on each step. Scalars add up, and arrays are put together again."""

    def wrapped(w, h, b):
        timed = jax.tree.map(
            lambda x: jnp.expand_dims(x.swapaxes(0, 1), 2),
            (h, {name: x for name, x in b.items() if x.ndim > 1}),
        )
        results = lax.map(lambda step: f(w, step[0], b | step[1]), timed)
        return jax.tree.map(
            lambda x: x.sum() if x.ndim == 1 else x[:, :, 0].swapaxes(0, 1), results
        )

    return wrapped


def over_examples(mapping):
    def wrap(f):
        def on_one(w, example):
            return f(w, *jax.tree.map(lambda x: x[None], example))[0]

        return lambda w, h, b: mapping(functools.partial(on_one, w))((h, b))

    return wrap


def scan_over_layers(f):
    return lambda w, h, b: lax.scan(lambda h, w: (jnp.tanh(f(w, h, b)), None), h, two_models(w))[0]


def fori_loop(f):
    return lambda w, h, b: lax.fori_loop(0, 2, lambda _, h: jnp.tanh(f(w, h, b)), h)


def detached_while_loop(f):
    """A fixed point that is not differentiated, and one more step that is."""

    def wrapped(w, h, b):
        fixed_w, fixed_h = lax.stop_gradient((w, h))
        step = lambda c: (c[0] + 1, jnp.tanh(f(fixed_w, c[1], b)))  # noqa: E731
        return h @ w + lax.while_loop(lambda c: c[0] < 2, step, (0, fixed_h))[1]

    return wrapped


def uncommon_call(f):
    """A call that few libraries know. JAX 0.10 does not have it."""
    call = getattr(xla_metadata, "xla_metadata_call", None)
    return call(f, tag="loss") if call else f


def lax_map(f, **options):
    return lambda xs: lax.map(f, xs, **options)


AROUND_ANYTHING = {
    "checkpoint": jax.checkpoint,
    "jit": jax.jit,
    "xla_metadata_call": uncommon_call,
    "vmap over models": ensemble(jax.vmap),
    "scan over models": ensemble(lax_map),
    **named(
        cond,
        cond_or_zeros,
        custom_jvp,
        custom_vjp,
        while_loop_under_custom_vjp,
        accumulate_in_fori_loop,
        scan_over_time,
    ),
}
AROUND_LAYERS = AROUND_ANYTHING | named(scan_over_layers, fori_loop, detached_while_loop)
# These would keep the examples of a mixing layer apart.
AROUND_ROWS = {
    "vmap over examples": over_examples(jax.vmap),
    "lax.map over examples": over_examples(lax_map),
    "lax.map over examples, in twos": over_examples(functools.partial(lax_map, batch_size=2)),
}
