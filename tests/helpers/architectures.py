"""Small float64 models for the factored engine: `name -> (loss_fn, params, batch), factored`.

`factored` lists the leaves that must take the fast path, by a part of their path.
"""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

ARCHITECTURES = {}
BATCH, WIDTH = 3, 24


def normal(*shape):
    rng = np.random.default_rng(shape)
    return jnp.asarray(rng.normal(size=shape) / np.sqrt(shape[-1]))


def tokens(length=2, vocabulary=40):
    ids = np.random.default_rng(0).integers(vocabulary, size=(BATCH, length))
    ids[0] = ids[0, 0]  # A repeated token makes cross terms.
    ids[1, 0] = ids[0, 0]
    return jnp.asarray(ids)


def architecture(*factored):
    def register(build):
        ARCHITECTURES[build.__name__] = build, factored
        return build

    return register


def score(x):
    return jnp.mean(jnp.sin(x + 0.3))


def one_matrix(apply, *shape, inputs=(WIDTH,)):
    return lambda p, x: score(apply(p["w"], x)), {"w": normal(*shape)}, normal(BATCH, *inputs)


def linen(module, x):
    shapes = jax.eval_shape(module.init, jax.random.key(0), x)
    rng = np.random.default_rng(1)
    params = jax.tree.map(lambda s: jnp.asarray(0.3 * rng.normal(size=s.shape)), shapes)
    return lambda p, x: score(module.apply(p, x)), params, x


@architecture("0']['kernel", "2']['kernel")
def linen_mlp():
    return linen(nn.Sequential([nn.Dense(WIDTH), nn.relu, nn.Dense(8)]), normal(BATCH, 16))


@architecture("kernel")
def nnx_linear():
    graph, state = nnx.split(nnx.Linear(WIDTH, 16, param_dtype=float, rngs=nnx.Rngs(0)))
    return lambda p, x: score(nnx.merge(graph, p)(x)), nnx.as_pure(state), normal(BATCH, WIDTH)


@architecture("weight")
def equinox_mlp():
    params, static = eqx.partition(eqx.nn.MLP(16, 16, 16, 1, key=jax.random.key(0)), eqx.is_array)
    return lambda p, x: score(jax.vmap(eqx.combine(p, static))(x)), params, normal(BATCH, 16)


@architecture("query']['kernel", "out']['kernel")
def attention():
    return linen(nn.MultiHeadDotProductAttention(2), normal(BATCH, 2, WIDTH))


@architecture("w")
def einsum_with_heads():
    return one_matrix(lambda w, x: jnp.einsum("bthi,ohi->bhto", x, w), 16, 2, 12, inputs=(2, 2, 12))


@architecture("w")
def interleaved_axes():
    return one_matrix(lambda w, x: jnp.einsum("bij,jaic->bca", x, w), 4, 3, 5, 6, inputs=(5, 4))


@architecture("w")
def flat_and_transposed():
    return one_matrix(lambda w, x: x @ w.reshape(16, WIDTH).T, 16 * WIDTH)


@architecture("w")
def fused_and_split():
    def apply(w, x):
        first, second = jnp.split(w, 2, axis=1)
        return jnp.tanh(x @ first) @ second[::-1, 1:]

    return one_matrix(apply, WIDTH, 2 * WIDTH)


@architecture("a", "b")
def concatenated():
    params = {"a": normal(WIDTH, 16), "b": normal(WIDTH, 20)}
    return lambda p, x: score(x @ jnp.hstack([p["a"], p["b"]])), params, normal(BATCH, WIDTH)


@architecture("w")
def applied_twice():
    return one_matrix(lambda w, x: jnp.tanh(x @ w) @ w.T, WIDTH, WIDTH)


@architecture()
def split_two_ways():
    return one_matrix(lambda w, x: jnp.tanh(x @ w) @ w.reshape(16, WIDTH), WIDTH, 16)


@architecture()
def reshaped_across():
    return one_matrix(lambda w, x: x @ w.T.reshape(WIDTH, 15), 20, 18)


@architecture("w")
def weight_decay():
    def loss_fn(p, x):
        return score(x @ p["w"]) + 0.01 * jnp.sum(p["w"] ** 2) + 0.02 * jnp.vdot(p["w"], p["w"])

    return loss_fn, {"w": normal(WIDTH, 16)}, normal(BATCH, WIDTH)


@architecture("table", "positions")
def tied_embedding():
    def loss_fn(p, ids):
        x = jnp.tanh(p["table"][ids] + p["positions"][None, :BATCH])
        return score(x @ p["table"].T)

    return loss_fn, {"table": normal(40, 32), "positions": normal(40, 32)}, tokens(BATCH)


@architecture("table")
def out_of_range_tokens():
    def loss_fn(p, ids):
        filled = jnp.take(p["table"], ids, axis=0, mode="fill", fill_value=0.5)
        return score(filled * p["table"][ids] + jnp.take(p["table"], ids, axis=0, mode="clip"))

    return loss_fn, {"table": normal(40, WIDTH)}, jnp.array([[-1, 45], [3, -50], [39, 39]])


@architecture("w")
def checkpointed():
    layer = jax.checkpoint(lambda w, x: jnp.tanh(x @ w))
    return one_matrix(lambda w, x: layer(w, layer(w, x)), WIDTH, WIDTH)


@jax.custom_vjp
def halved_backward(w, x):
    return x @ w


halved_backward.defvjp(
    lambda w, x: (halved_backward(w, x), (w, x)),
    lambda saved, dy: (saved[1].T @ dy / 2, dy @ saved[0].T),
)


@jax.custom_jvp
def doubled_tangent(w, x):
    return x @ w


doubled_tangent.defjvp(lambda p, t: (doubled_tangent(*p), 2 * p[1] @ t[0] + t[1] @ p[0]))


@architecture("w")
def custom_derivatives():
    return one_matrix(
        lambda w, x: halved_backward(w, jnp.tanh(doubled_tangent(w, x))), WIDTH, WIDTH
    )


@architecture("w")
def stacked_under_scan():
    layer = jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None))
    return one_matrix(lambda w, x: jax.lax.scan(layer, x, w)[0], 3, WIDTH, WIDTH)


@architecture("w")
def recurrent():
    def apply(w, x):
        return jax.lax.scan(lambda h, x: (jnp.tanh(h @ w + x), h), x[:, 0], x.swapaxes(0, 1))[0]

    return one_matrix(apply, WIDTH, WIDTH, inputs=(3, WIDTH))


@architecture()
def long_recurrence():
    def apply(w, x):
        return jax.lax.scan(lambda h, _: (jnp.tanh(h @ w), None), x, length=20)[0]

    return one_matrix(apply, WIDTH, WIDTH)


@architecture("2']['kernel")
def convolutions():
    layers = [
        nn.Conv(12, (3, 2), strides=(2, 1), kernel_dilation=(1, 2)),
        nn.tanh,
        nn.Conv(WIDTH, (2, 3), strides=(1, 2), padding="VALID"),
        nn.tanh,
        nn.ConvTranspose(4, (2, 2), strides=(2, 2)),
        nn.Conv(4, (2, 2), feature_group_count=2),
    ]
    return linen(nn.Sequential(layers), normal(BATCH, 5, 4, 2))


@architecture("w")
def channels_first_convolution():
    def apply(w, x):
        return jax.lax.conv(jnp.tanh(jax.lax.conv(x, w, (1,), "SAME")), w, (2,), "VALID")

    return one_matrix(apply, WIDTH, WIDTH, 2, inputs=(WIDTH, 3))


@architecture("w")
def complex_weights():
    w = normal(WIDTH, 16) + 1j * normal(WIDTH, 17)[:, 1:]
    return lambda p, x: score(jnp.abs(jnp.tanh(x @ p["w"]) + 1j)), {"w": w}, normal(BATCH, WIDTH)


@architecture("w")
def real_weights_on_complex_data():
    return one_matrix(lambda w, x: jnp.abs(jnp.exp(1j * x) @ w.astype(complex)), WIDTH, WIDTH)


@architecture("used", "unused")
def unused_and_stopped():
    params = {"used": normal(WIDTH, 16), "unused": normal(8, 8), "stopped": normal(16, 9)}

    def loss_fn(p, x):
        return score(jnp.tanh(x @ p["used"]) @ jax.lax.stop_gradient(p["stopped"]))

    return loss_fn, params, normal(BATCH, WIDTH)


@architecture("plain")
def operations_without_rules():
    def loss_fn(p, x):
        x = x @ p["plain"] @ (p["normed"] / jnp.linalg.norm(p["normed"], axis=0))
        x = jax.lax.cond(x.sum() > 0, lambda: x @ p["branch"], lambda: -x)
        return score(x @ (p["base"] + p["down"] @ p["up"]))

    names = ("plain", "normed", "branch", "base")
    params = {name: normal(WIDTH + i, WIDTH)[:WIDTH] for i, name in enumerate(names)}
    return (
        loss_fn,
        params | {"down": normal(WIDTH, 6), "up": normal(6, WIDTH)},
        normal(BATCH, WIDTH),
    )


@architecture("weight")
def equinox_embedding():
    table = eqx.nn.Embedding(40, WIDTH, key=jax.random.key(0))
    return lambda table, ids: score(jax.vmap(jax.vmap(table))(ids)), table, tokens()


@architecture("w")
def optax_penalties():
    def loss_fn(p, x):
        return score(x @ p["w"]) + 0.1 * optax.tree.norm(p) + optax.l2_loss(p["w"]).mean()

    return loss_fn, {"w": normal(WIDTH, 16)}, normal(BATCH, WIDTH)


@architecture("a", "w")
def stacked_and_unstacked():
    def loss_fn(p, x):
        for w in p["w"]:
            x = jnp.tanh(x @ w)
        layers = jnp.stack([p["a"], p["b"]])
        return score(jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, layers)[0])

    params = {"w": normal(2, WIDTH, WIDTH), "a": normal(WIDTH, WIDTH), "b": normal(WIDTH, WIDTH).T}
    return loss_fn, params, normal(BATCH, WIDTH)


@architecture()
def broadcast_square():
    def apply(w, x):
        return x @ w * jnp.sum(w[None] ** 2 * jnp.ones((3, WIDTH, WIDTH))) / WIDTH

    return one_matrix(apply, WIDTH, WIDTH)


@architecture()
def rounded_exponent():
    return one_matrix(lambda w, x: 9 * x @ jax.lax.reduce_precision(w, 4, 52), WIDTH, WIDTH)


@architecture("w")
def no_batched_form():
    def apply(w, x):
        rank = jax.ShapeDtypeStruct((), jnp.int32)
        return x @ w * jax.pure_callback(lambda x: np.int32(np.argmax(x) + 1), rank, x)

    return one_matrix(apply, WIDTH, WIDTH)
