"""A Llama-style decoder in plain JAX. The defaults are SmolLM2-135M's shape.

RMSNorm, RoPE, grouped-query attention, SwiGLU, tied embeddings, and layers under `lax.scan` with
`jax.checkpoint`. Optional: a mixture of experts, packed documents and bfloat16 compute.

    loss_fn, params, batch = build(Config(layers=4), batch_size=8, tokens=64)
"""

import dataclasses
import operator

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class Config:
    vocab: int = 49152
    width: int = 576
    hidden: int = 1536
    layers: int = 30
    heads: int = 9
    kv_heads: int = 3
    rope_theta: float = 1e5
    dtype: str = "float32"  # Of the compute. Parameters are float32.
    scan: bool = True
    remat: bool = True
    experts: int = 0
    top_k: int = 2
    routing: str = "ragged"  # Or "dense", "capacity" or "gather".


def init(key, c):
    kv = c.width // c.heads * c.kv_heads
    e = (c.experts,) if c.experts else ()
    shapes = {
        "q": (c.width, c.width),
        "k": (c.width, kv),
        "v": (c.width, kv),
        "o": (c.width, c.width),
        "gate": (*e, c.width, c.hidden),
        "up": (*e, c.width, c.hidden),
        "down": (*e, c.hidden, c.width),
    }
    if c.experts:
        shapes["router"] = (c.width, c.experts)
    embed_key, *keys = jax.random.split(key, len(shapes) + 1)
    layers = {
        name: jax.random.normal(k, (c.layers, *shape)) * shape[-2] ** -0.5
        for k, (name, shape) in zip(keys, shapes.items(), strict=True)
    }
    layers |= {name: jnp.ones((c.layers, c.width)) for name in ("attn_norm", "mlp_norm")}
    embed = 0.02 * jax.random.normal(embed_key, (c.vocab, c.width))
    return {"embed": embed, "layers": layers, "norm": jnp.ones(c.width)}


def rms_norm(x, scale):
    y = x.astype(jnp.float32)
    y = y * jax.lax.rsqrt(jnp.mean(y * y, -1, keepdims=True) + 1e-5)
    return y.astype(x.dtype) * scale


def rope(x, theta):
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * theta ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    a, b = x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def swiglu(w, x, product=operator.matmul):
    return product(jax.nn.silu(product(x, w["gate"])) * product(x, w["up"]), w["down"])


def mixture(c, w, x):
    """Top-k routing of `x`, of shape (rows, width), in four usual ways."""
    scores, chosen = jax.lax.top_k(x @ w["router"], c.top_k)
    gates = jax.nn.softmax(scores)
    hot = jax.nn.one_hot(chosen, c.experts, dtype=x.dtype)
    if c.routing == "dense":  # Every expert sees every token.
        return jnp.einsum("etd,tke,tk->td", swiglu(w, x), hot, gates)
    if c.routing == "gather":  # Each token fetches its experts' weights.
        picked = {name: w[name][chosen] for name in ("gate", "up", "down")}
        return jnp.einsum("tkd,tk->td", swiglu(picked, x[:, None, None])[:, :, 0], gates)
    if c.routing == "capacity":  # GShard. It drops tokens, so a batch's rows are not independent.
        room = 2 * c.top_k * len(x) // c.experts
        place = jnp.cumsum(hot.reshape(-1, c.experts), 0).reshape(hot.shape) * hot - 1
        slots = jax.nn.one_hot(place.astype(int), room, dtype=x.dtype)
        y = swiglu(w, jnp.einsum("tkec,td->ecd", slots, x))
        return jnp.einsum("tec,ecd->td", jnp.einsum("tkec,tk->tec", slots, gates), y)
    order = jnp.argsort(chosen.ravel())  # Dropless, as in MaxText.
    sizes = jnp.bincount(chosen.ravel(), length=c.experts).astype(jnp.int32)
    y = swiglu(w, x[order // c.top_k], lambda a, b: jax.lax.ragged_dot(a, b, sizes))
    return jnp.einsum("tkd,tk->td", y[jnp.argsort(order)].reshape(*chosen.shape, -1), gates)


def block(c, mask, x, w):
    w = jax.tree.map(lambda a: a.astype(c.dtype), w)
    h = rms_norm(x, w["attn_norm"])
    q, k, v = ((h @ w[name]).reshape(*x.shape[:2], -1, c.width // c.heads) for name in "qkv")
    q, k = rope(q, c.rope_theta), rope(k, c.rope_theta)
    attended = jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True)
    x = x + attended.reshape(x.shape) @ w["o"]
    h = rms_norm(x, w["mlp_norm"])
    if c.experts:
        return x + mixture(c, w, h.reshape(-1, c.width)).reshape(x.shape), None
    return x + swiglu(w, h), None


def logits(c, params, tokens, segments=None, pin=lambda x: x):
    """`pin` constrains the sharding of each block's input."""
    mask = None if segments is None else segments[:, None, :, None] == segments[:, None, None, :]

    def step(x, w):
        return block(c, mask, pin(x), w)

    step = jax.checkpoint(step) if c.remat else step
    x = params["embed"][tokens].astype(c.dtype)
    if c.scan:
        x, _ = jax.lax.scan(step, x, params["layers"])
    else:  # `layers` is then a list.
        for w in params["layers"]:
            x, _ = step(x, w)
    x = rms_norm(x, params["norm"].astype(c.dtype))
    return (x @ params["embed"].astype(c.dtype).T).astype(jnp.float32)


def token_losses(c, params, batch, pin=lambda x: x):
    scores = jax.nn.log_softmax(logits(c, params, batch["tokens"], batch.get("segments"), pin))
    return -jnp.take_along_axis(scores, batch["targets"][..., None], -1)[..., 0]


def build(c=Config(layers=4), batch_size=8, tokens=64, documents=1, seed=0):
    """`(loss_fn, params, batch)`, with random weights and `documents` packed in each row."""
    weight_key, data_key = jax.random.split(jax.random.key(seed))
    params = init(weight_key, c)
    if not c.scan:
        stacked = params["layers"]
        params["layers"] = [{k: v[i] for k, v in stacked.items()} for i in range(c.layers)]
    text = jax.random.randint(data_key, (batch_size, tokens + 1), 0, c.vocab)
    batch = {"tokens": text[:, :-1], "targets": text[:, 1:], "mask": jnp.ones((batch_size, tokens))}
    if documents > 1:
        batch["segments"] = jnp.tile(jnp.arange(tokens) * documents // tokens, (batch_size, 1))

    def loss_fn(params, batch):
        return jnp.sum(token_losses(c, params, batch) * batch["mask"]) / jnp.sum(batch["mask"])

    return loss_fn, params, batch
