"""The wave functions of `minsr.py`. Each maker returns `log_psi` of a batch, and its parameters."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import netket
import numpy as np

SIDE = 10


def mlp(outputs):
    def log_psi(params, spins):
        for layer in params[:-1]:
            spins = jnp.tanh(spins @ layer["w"] + layer["b"])
        out = spins @ params[-1]["w"]
        return out[..., 0] if outputs == 1 else out[..., 0] + 1j * out[..., 1]

    rng, sizes = np.random.default_rng(0), itertools.pairwise((64, 512, 512, outputs))
    params = [{"w": rng.normal(0, n**-0.5, (n, m)), "b": np.zeros(m)} for n, m in sizes]
    del params[-1]["b"]
    return log_psi, params


def _of_module(module):
    params = module.init(jax.random.key(0), jnp.ones((1, SIDE**2)))["params"]
    return lambda params, spins: module.apply({"params": params}, spins), params


def symmetric_rbm(dtype):
    translations = netket.graph.Square(SIDE).translation_group()
    return _of_module(netket.models.RBMSymm(translations, alpha=8, param_dtype=dtype))


class VisionTransformer(nn.Module):
    """On patches of 2 x 2 spins, with attention that depends on the patches' offset alone."""

    width: int = 60
    heads: int = 10
    depth: int = 4

    @nn.compact
    def __call__(self, spins):
        side = SIDE // 2
        x = spins.reshape(-1, side, 2, side, 2).swapaxes(2, 3).reshape(-1, side**2, 4)
        x = nn.Dense(self.width)(x)
        rows, columns = np.divmod(np.arange(side**2), side)
        offsets = (rows[:, None] - rows) % side * side + (columns[:, None] - columns) % side
        for layer in range(self.depth):
            shape = self.heads, side**2
            attention = self.param(f"attention_{layer}", nn.initializers.normal(0.2), shape)
            values = nn.Dense(self.width)(nn.LayerNorm()(x)).reshape(*x.shape[:2], self.heads, -1)
            mixed = jnp.einsum("hpq,bqhd->bphd", attention[:, offsets], values)
            x += nn.Dense(self.width)(mixed.reshape(x.shape))
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        pooled = nn.LayerNorm()(x.sum(1))
        real, imaginary = (nn.LayerNorm()(nn.Dense(self.width)(pooled)) for _ in range(2))
        return netket.nn.log_cosh(real + 1j * imaginary).sum(-1)


def vision_transformer():
    return _of_module(VisionTransformer())
