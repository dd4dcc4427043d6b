"""Each leaf is seen as the matrices that the loss multiplies by."""

import jax
import jax.numpy as jnp
import llama
import numpy as np
import pytest

from optax_sam.attribution import _layout


def find(fn, shape, max_side=4096):
    arrays = {"w": jax.ShapeDtypeStruct(shape, jnp.float32)}
    layouts, reasons, _ = _layout.find(lambda arrays: fn(arrays["w"]), arrays, max_side)
    return layouts["w"], reasons.get("w", "")


def conv(w, kernel):
    return jax.lax.conv_general_dilated(
        jnp.ones((1, 8, 8, 5)), w, (1, 1), "SAME", dimension_numbers=("NHWC", kernel, "NHWC")
    )


def scanned(step):
    return lambda w: jax.lax.scan(lambda _, w: (None, step(w)), None, w)[1]


X = np.ones((7, 5), np.float32)
FORMS = {
    "scalar": (lambda w: w * X, (), (1, 1, 1)),
    "bias": (lambda w: (X + w) @ X.T, (5,), (1, 1, 5)),
    "table": (lambda w: w[np.arange(7)] @ X.T, (9, 5), (1, 9, 5)),
    "into heads": (lambda w: jnp.einsum("td,dhk->thk", X, w), (5, 2, 3), (1, 5, 6)),
    "out of heads": (lambda w: jnp.einsum("td,hkd->thk", X, w), (2, 3, 5), (1, 6, 5)),
    "reshaped and cast": (lambda w: X @ w.astype(jnp.bfloat16).reshape(5, 6), (5, 2, 3), (1, 5, 6)),
    "transposed": (lambda w: X @ w.transpose(2, 0, 1).reshape(5, 6), (2, 3, 5), (1, 6, 5)),
    "normalised": (
        lambda w: X @ (w / jnp.linalg.norm(w, axis=0)).reshape(5, 6),
        (5, 2, 3),
        (1, 5, 6),
    ),
    "decayed first": (lambda w: jnp.vdot(w, w) + X @ w.reshape(5, 6), (5, 2, 3), (1, 5, 6)),
    "HWIO": (lambda w: conv(w, "HWIO"), (3, 3, 5, 4), (1, 45, 4)),
    "OIHW": (lambda w: conv(w, "OIHW"), (4, 5, 3, 3), (1, 4, 45)),
    "scanned": (scanned(lambda w: X @ w), (2, 5, 3), (2, 5, 3)),
    "scanned scales": (scanned(lambda w: X * w), (2, 5), (2, 1, 5)),
    "scanned twice": (scanned(scanned(jax.checkpoint(lambda w: X @ w))), (4, 2, 5, 3), (8, 5, 3)),
    "indexed layers": (lambda w: X @ w[0] + X @ w[1], (2, 5, 3), (2, 5, 3)),
    "unpacked layers": (lambda w: sum(X @ layer for layer in w), (2, 5, 3), (2, 5, 3)),
    "fori_loop": (
        lambda w: jax.lax.fori_loop(0, 2, lambda i, x: x @ w[i], X),
        (2, 5, 5),
        (2, 5, 5),
    ),
    "cond": (
        lambda w: jax.lax.cond(True, lambda: X @ w[0], lambda: X @ w[1]),
        (2, 5, 3),
        (2, 5, 3),
    ),
    "vmapped": (jax.vmap(lambda w: X @ w), (2, 5, 3), (2, 5, 3)),
    "stacked last": (lambda w: X @ w[..., 0], (5, 3, 2), (2, 5, 3)),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms(form):
    fn, shape, expected = FORMS[form]
    layout, reason = find(fn, shape)
    assert (layout.shape, reason) == (expected, "")
    leaf = np.random.default_rng(0).normal(size=shape)
    np.testing.assert_array_equal(layout.leaf(layout.matrices(leaf)), leaf)


@pytest.mark.parametrize("routing", ["ragged", "dense", "capacity", "gather"])
def test_each_expert_of_each_layer_is_a_matrix(routing):
    config = llama.Config(50, 12, 20, layers=2, heads=2, kv_heads=1, experts=3, routing=routing)
    params = jax.eval_shape(lambda: llama.init(jax.random.key(0), config))
    shared = {name: params[name] for name in ("embed", "norm")}

    def loss_fn(arrays):
        layers = {name: arrays[name] for name in params["layers"]}
        return llama.logits(config, arrays | {"layers": layers}, np.zeros((2, 5), int))

    layouts, reasons, tables = _layout.find(loss_fn, params["layers"] | shared, 4096)
    shapes = {name: layouts[name].shape for name in ("embed", "k", "mlp_norm", "gate", "down")}
    assert not reasons and tables == {"embed"}
    assert list(shapes.values()) == [(1, 50, 12), (2, 12, 6), (2, 1, 12), (6, 12, 20), (6, 20, 12)]


def test_coarser_layouts_give_their_reason():
    layout, reason = find(lambda w: conv(w, "HWIO"), (3, 3, 5, 4), max_side=20)
    assert (layout.shape, reason) == ((3, 15, 4), "a side of 45 is longer than max_side=20")
    layout, reason = find(jnp.sin, (2, 3, 4))
    assert layout.shape == (1, 6, 4) and reason.startswith("no product shows its sides")
