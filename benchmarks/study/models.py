"""The networks that several tasks share."""

import itertools

import jax
import jax.numpy as jnp
from flax import nnx


class MLP(nnx.Module):
    def __init__(self, widths, rngs, dropout=0.0):
        self.dropout = nnx.Dropout(dropout)
        self.layers = nnx.List(nnx.Linear(*pair, rngs=rngs) for pair in itertools.pairwise(widths))

    def __call__(self, inputs, rngs=None):
        x = inputs.reshape(len(inputs), -1)
        for layer in self.layers[:-1]:
            x = self.dropout(nnx.relu(layer(x)), deterministic=rngs is None, rngs=rngs)
        return self.layers[-1](x)


class CNN(nnx.Module):
    """Three convolutions of stride 2 with BatchNorm, for images of 28 by 28 pixels."""

    def __init__(self, rngs, channels=(1, 8, 32, 64)):
        self.convolutions = nnx.List(
            nnx.Conv(*pair, (3, 3), strides=2, use_bias=False, rngs=rngs)
            for pair in itertools.pairwise(channels)
        )
        self.norms = nnx.List(nnx.BatchNorm(n, momentum=0.9, rngs=rngs) for n in channels[1:])
        self.head = nnx.Linear(4 * 4 * channels[-1], 10, rngs=rngs)

    def __call__(self, images, rngs=None):
        x = images[..., None]
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            x = nnx.relu(norm(convolution(x), use_running_average=rngs is None))
        return self.head(x.reshape(len(x), -1))


class Block(nnx.Module):
    """A transformer block with two heads, normalised before each of its halves."""

    def __init__(self, width, rngs):
        self.norms = nnx.List(nnx.LayerNorm(width, rngs=rngs) for _ in range(2))
        self.attention = nnx.MultiHeadAttention(2, width, decode=False, keep_rngs=False, rngs=rngs)
        self.widen = nnx.Linear(width, 2 * width, rngs=rngs)
        self.narrow = nnx.Linear(2 * width, width, rngs=rngs)

    def __call__(self, x, mask):
        x += self.attention(self.norms[0](x), mask=mask)
        return x + self.narrow(nnx.relu(self.widen(self.norms[1](x))))


class Transformer(nnx.Module):
    """Learned positions, two causal blocks and a last normalisation."""

    def __init__(self, length, width, rngs):
        self.positions = nnx.Param(0.1 * jax.random.normal(rngs.params(), (1, length, width)))
        self.blocks = nnx.List(Block(width, rngs) for _ in range(2))
        self.norm = nnx.LayerNorm(width, rngs=rngs)

    def __call__(self, x):
        mask = jnp.tri(x.shape[1], dtype=bool)[None, None]
        x += self.positions[...]
        for block in self.blocks:
            x = block(x, mask)
        return self.norm(x)
