"""Seeded random programs, and batches that are hard on anything that keeps gradients as factors.

A batch has tokens `x` with a `scale` for each one's loss, and `ids` of which some are padding.
"""

import jax
import jax.numpy as jnp
import numpy as np

BATCH, WIDTH, VOCABULARY = 4, 32, 48


def _take(table, ids):
    """Gives NaN for padding."""
    return jnp.take(table, ids, axis=0)


def _unless_padding(p, b, h):
    return jnp.where(b["ids"][..., None] < len(p["table"]), h, 0)


def _with_padding_row(table):
    return jnp.concatenate([table, jnp.full_like(table[:1], jnp.nan)])


INPUTS = {
    "linear": lambda p, b: b["x"] @ p["first"],
    "saturating": lambda p, b: jnp.tanh(b["x"] @ p["first"]),
    "transposed": lambda p, b: jnp.tanh(jnp.einsum("bti,oi->bto", b["x"], p["first"][::-1])),
    "siamese": lambda p, b: jnp.stack([jnp.tanh(x @ p["first"]) for x in b["x"].swapaxes(0, 1)], 1),
    "lookup": lambda p, b: _unless_padding(p, b, _take(p["table"], b["ids"]) * b["x"]),
    "two lookups": lambda p, b: _unless_padding(
        p, b, _take(p["table"], b["ids"]) * _take(p["table"][::-1], b["ids"])
    ),
    "padding row": lambda p, b: _unless_padding(
        p, b, jnp.square(_with_padding_row(p["table"])[b["ids"]])
    ),
}
LAYERS = {
    "none": lambda p, h: h,
    "dense": lambda p, h: jnp.tanh(h @ p["second"]),
    "reused": lambda p, h: h + jnp.tanh(h @ p["first"].T),
    "lora": lambda p, h: jnp.tanh(h @ (p["second"] + 2 * p["down"] @ p["up"])),
    "barrier": lambda p, h: jnp.tanh(jnp.dot(*jax.lax.optimization_barrier((h, p["second"])))),
    "checkpoint": jax.checkpoint(lambda p, h: jax.nn.relu(h @ p["second"])),
    "recurrent": lambda p, h: jax.lax.scan(
        lambda h, _: (jnp.tanh(h @ p["second"]), None), h, length=2
    )[0],
}


def _gram(h):
    return h.mT @ h


def _scores(p, h):
    return h @ p["up"][0]


HEADS = {
    "masked": lambda p, b, h: jnp.sum(b["scale"] * _scores(p, h)),
    "squared": lambda p, b, h: jnp.sum(b["scale"][..., None] * (jnp.tanh(h) - 1) ** 2),
    "pairwise": lambda p, b, h: jax.nn.softplus(_scores(p, h[:, 0]) - _scores(p, h[:, -1])).sum(),
    "style": lambda p, b, h: (
        jnp.sum((_gram(h[:, :1]) - _gram(h[:, -1:])) ** 2) + h[:, 0, 0].sum() / 1e3
    ),
    "tied": lambda p, b, h: jnp.sum(b["scale"] * jax.nn.logsumexp(jnp.tanh(h) @ p["table"].T, -1)),
    "decayed": lambda p, b, h: (
        jnp.sum(b["scale"] * _scores(p, h))
        + 1e-3 * jnp.sum(b["scale"][:, 0] * sum(jnp.sum(p[n] ** 2) for n in ("first", "table")))
    ),
}


def program(seed):
    """A loss, its description, and the tokens in an example."""
    rng = np.random.default_rng(seed)
    tables = INPUTS, LAYERS, HEADS
    names = [list(t)[rng.integers(len(t))] for t in tables]
    start, layer, head = (table[name] for table, name in zip(tables, names, strict=True))
    tokens = int(rng.integers(2 if names[2] in ("pairwise", "style") else 1, 4))

    def loss_fn(params, batch):
        return head(params, batch, layer(params, start(params, batch)))

    return loss_fn, f"{', '.join(names)}; {tokens} tokens", tokens


def parameters(rng, width=WIDTH, vocabulary=VOCABULARY):
    shapes = {"first": (width, width), "second": (width, width), "table": (vocabulary, width)}
    shapes |= {"down": (width, 2), "up": (2, width)}
    return {k: np.float32(rng.normal(size=s) / np.sqrt(width)) for k, s in shapes.items()}


def ordinary(rng, tokens, size=BATCH, width=WIDTH):
    return {
        "x": np.float32(rng.normal(size=(size, tokens, width))),
        "ids": np.int32(rng.integers(VOCABULARY, size=(size, tokens))),
        "scale": np.ones((size, tokens), np.float32),
        "real": np.ones(size, np.float32),
    }


def _powers(rng, b, low, high):
    return np.float32(10.0 ** rng.integers(low, high + 1, size=b["scale"].shape))


def _mixed_scales(rng, b):
    b["x"] *= _powers(rng, b, -20, 30)[..., None]


def _scales_that_undo_each_other(rng, b):
    b["scale"] = _powers(rng, b, -30, 20)
    b["x"] /= b["scale"][..., None]


def _losses_of_any_scale(rng, b):
    b["scale"] = _powers(rng, b, -20, 30)


def _masked_fill_values(rng, b):
    b["x"][::2, -1], b["scale"][::2, -1] = 10.0 ** rng.integers(6, 31), 0


def _padding(rng, b):
    b["ids"][1:, -1] = VOCABULARY + rng.integers(2, size=len(b["ids"]) - 1)


def _near_duplicates(rng, b):
    gaps = _powers(rng, b, -6, -1)[:, :1, None]
    b["x"], b["ids"][:] = b["x"][:, :1] + gaps * b["x"], b["ids"][:, :1]
    b["scale"][:, 0] = 1 - b["scale"].shape[1] or 1


def _large_duplicates(rng, b):
    b["x"][0], b["ids"][0] = b["x"][0, 0], b["ids"][0, 0]
    b["scale"][0] = 10.0 ** rng.integers(6, 20)
    b["scale"][0, 0] *= 1 - b["scale"].shape[1] or 1


def _not_finite(rng, b):
    b["x"][1, 0, 3], b["scale"][2, 0] = np.nan, np.inf


SPOILERS = [
    lambda rng, b: None,
    _mixed_scales,
    _scales_that_undo_each_other,
    _losses_of_any_scale,
    _masked_fill_values,
    _padding,
    _near_duplicates,
    _large_duplicates,
    _not_finite,
]


def batches(rng, tokens, rounds):
    for spoil in SPOILERS * rounds:
        batch = ordinary(rng, tokens)
        spoil(rng, batch)
        yield spoil.__name__, batch
