"""A small language model, and what the library should give for it, in float64 on the CPU.

The model has an embedding that is tied to its output, a convolution, a normalisation, masked
attention and a perceptron. Nothing here uses the library.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

EXAMPLES, TOKENS, WIDTH, HEADS, VOCABULARY = 8, 16, 128, 2, 96
RHO = 0.5


def problem():
    rng = np.random.default_rng(0)
    square, wide = (WIDTH, WIDTH), (WIDTH, 2 * WIDTH)
    shapes = {"embed": (VOCABULARY, WIDTH), "conv": (2, *square), "qkv": (3, *square)}
    shapes |= {"out": square, "up": wide, "bias": wide[1:], "down": wide[::-1]}
    params = {name: rng.normal(size=shape) / np.sqrt(WIDTH) for name, shape in shapes.items()}
    params["gain"] = rng.uniform(0.5, 1.5, WIDTH)
    batch = {
        "tokens": rng.integers(VOCABULARY, size=(EXAMPLES, TOKENS + 1), dtype=np.int32),
        "length": rng.integers(TOKENS // 2, TOKENS, size=EXAMPLES, dtype=np.int32),
    }
    return jax.tree.map(np.float32, params), batch


def _attention(query, key, value, mask):
    scores = jnp.einsum("bthd,bshd->bhts", query, key) / query.shape[-1] ** 0.5
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(jnp.where(mask, scores, -1e4)), value)


def loss_fn(params, batch, attention=_attention):
    x = params["embed"][batch["tokens"][:, :-1]]
    x += jax.lax.conv_general_dilated(
        x, params["conv"], (1,), [(1, 0)], dimension_numbers=("NWC", "WIO", "NWC")
    )
    normal = params["gain"] * jax.nn.standardize(x)
    heads = [(normal @ w).reshape(len(x), TOKENS, HEADS, -1) for w in params["qkv"]]
    is_real = jnp.arange(TOKENS) < batch["length"][:, None, None, None]
    x += (
        attention(*heads, mask=is_real & jnp.tri(TOKENS, dtype=bool)).reshape(x.shape)
        @ params["out"]
    )
    x += jnp.tanh(x @ params["up"] + params["bias"]) @ params["down"]
    logits = (x @ params["embed"].T).astype(jnp.promote_types(x.dtype, jnp.float32))
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["tokens"][:, 1:]).mean()


def flat(tree):
    return np.concatenate([np.ravel(np.asarray(x, np.float64)) for x in jax.tree.leaves(tree)])


def distance(actual, expected):
    """Relative to the length of what is expected."""
    return np.linalg.norm(flat(actual) - flat(expected)) / np.linalg.norm(flat(expected))


class Oracle:
    """Gradients are flat vectors, and a set of examples is a sequence of their indices."""

    def __init__(self, params, batch):
        self._params, self._batch, self._grad = params, batch, jax.jit(jax.grad(loss_fn))
        self.jacobian = np.stack([self.gradient([i]) for i in range(EXAMPLES)])

    def leaves(self, vectors):
        ends = np.cumsum([x.size for x in jax.tree.leaves(self._params)])
        return np.split(vectors, ends[:-1], axis=-1)

    def gradient(self, examples, shift=0.0):
        old, structure = jax.tree.flatten(self._params)
        new = self.leaves(flat(old) + shift)
        params = structure.unflatten(x.reshape(y.shape) for x, y in zip(new, old, strict=True))
        rows = [{name: x[i : i + 1] for name, x in self._batch.items()} for i in examples]
        with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
            return np.mean([flat(self._grad(params, row)) for row in rows], axis=0)

    def sam(self, m=EXAMPLES, stride=1, rho=RHO):
        def of_group(examples):
            first = self.jacobian[examples[::stride]].mean(0)
            return self.gradient(examples, rho * first / np.linalg.norm(first))

        return np.mean([of_group(group) for group in np.arange(EXAMPLES).reshape(-1, m)], axis=0)


def log_psi(params, spins):
    return jnp.sum(jnp.log(jnp.cosh(spins @ params["w"] + params["b"])))


def minsr_problem(hidden, count):
    """The parameters of `log_psi`, samples and their local energies."""
    rng = np.random.default_rng(0)
    params = {"b": rng.normal(size=hidden), "w": rng.normal(size=(32, hidden)) / 20}
    problem = params, rng.choice([-1, 1], size=(count, 32)), rng.normal(size=count)
    return jax.tree.map(np.float32, problem)


def minsr(params, samples, energies, damping):
    params, samples, energies = jax.tree.map(np.float64, (params, samples, energies))
    slopes, count = np.tanh(samples @ params["w"] + params["b"]), len(samples)
    rows = np.hstack([slopes, (samples[:, :, None] * slopes[:, None]).reshape(count, -1)])
    rows, target = ((x - x.mean(0)) / np.sqrt(count) for x in (rows, 2 * energies))
    return rows.T @ np.linalg.solve(rows @ rows.T + damping * np.eye(count), target)
