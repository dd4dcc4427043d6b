"""The models that are timed: float32 parameters, and bfloat16 compute."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import llama
import numpy as np
import optax
from accelerator import by_hand
from real_models import Encoder, ResNet, ViT, as_shapes


class GPT2(nn.Module):
    vocabulary: int
    width: int
    depth: int

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(self.vocabulary, self.width)
        return embed.attend(Encoder(self.depth, self.width // 64, causal=True)(embed(tokens)))


class MLP(nn.Module):
    width: int
    depth: int

    @nn.compact
    def __call__(self, x):
        for _ in range(self.depth):
            x = nn.gelu(nn.Dense(self.width)(x))
        return nn.Dense(10)(x)


class Model(NamedTuple):
    module: nn.Module
    inputs: tuple[int, ...]  # The shape of a batch of tokens or of images.

    def loss_fn(self, params, batch):
        logits = self.module.apply(optax.tree.cast(params, jnp.bfloat16), batch[0])
        losses = optax.softmax_cross_entropy_with_integer_labels(jnp.float32(logits), batch[1])
        return losses.mean()

    def shapes(self):
        """The types of the parameters and of the batch."""
        is_text = isinstance(self.module, GPT2)
        inputs = jax.ShapeDtypeStruct(self.inputs, jnp.int32 if is_text else jnp.bfloat16)
        labels = jax.ShapeDtypeStruct(self.inputs if is_text else self.inputs[:1], jnp.int32)
        return jax.eval_shape(self.module.init, jax.random.key(0), inputs), (inputs, labels)

    def problem(self):
        rng = np.random.default_rng(0)
        if isinstance(self.module, GPT2):
            inputs, labels = jnp.asarray(
                rng.integers(self.module.vocabulary, size=(2, *self.inputs))
            )
        else:
            inputs = jnp.asarray(rng.standard_normal(self.inputs, np.float32), jnp.bfloat16)
            labels = jnp.asarray(rng.integers(10, size=len(inputs)))

        # The values do not change the time, and Flax's initializers are slow to compile.
        def draw(x):
            return jnp.asarray(0.02 * rng.standard_normal(x.shape, np.float32))

        return self.loss_fn, jax.tree.map(draw, self.shapes()[0]), (inputs, labels)


class Decoder(NamedTuple):
    """The model of llama.py, for which there is hand-written code."""

    config: llama.Config
    inputs: tuple[int, int]
    activations: Any = None  # The sharding to which each block constrains its input.

    def pin(self, x):
        return jax.lax.with_sharding_constraint(x, self.activations) if self.activations else x

    def loss_fn(self, params, batch):
        losses = llama.token_losses(self.config, params, batch, self.pin)
        return jnp.sum(losses * batch["mask"]) / jnp.sum(batch["mask"])

    def by_hand(self, task):
        fn = {
            "norms": by_hand.norms,
            "clipped": by_hand.clipped_sum,
            "m=1": by_hand.per_example_sam,
        }
        return functools.partial(fn[task], self.config, self.pin)

    def shapes(self):
        return as_shapes(llama.build, self.config, *self.inputs)[1:]

    def problem(self):
        return self.loss_fn, *llama.build(self.config, *self.inputs)[1:]


def matrices(grads):
    """Each kernel as a matrix, and each scanned one as a stack of them."""
    if "layers" in grads:
        return [grads["embed"], *(g for g in grads["layers"].values() if g.ndim == 3)]
    return [g.reshape(-1, g.shape[-1]) for g in jax.tree.leaves(grads) if g.ndim in (2, 4)]


def leaf_norms(grads):
    return jax.tree.map(jnp.linalg.norm, grads)


def projections(grads):
    def side(size):
        return np.random.default_rng(size).standard_normal((size, SKETCH), np.float32)

    return [side(g.shape[-2]).T @ g @ side(g.shape[-1]) for g in matrices(grads)]


def covariances(grads):
    sides = [x for g in matrices(grads) for x in (g, g.mT) if x.shape[-2] <= LONGEST_SIDE]
    return [g @ g.mT for g in sides]


SKETCH, LONGEST_SIDE = 32, 8192
SMOL = llama.Config(dtype="bfloat16")
BILLION = llama.Config(128256, 2048, 8192, layers=16, heads=32, kv_heads=8, dtype="bfloat16")
TINY = llama.Config(256, 64, 128, layers=2, heads=2, kv_heads=1, dtype="bfloat16")

# Both in order of importance.
FULL = {
    "llama_128": Decoder(SMOL, (32, 128)),
    "gpt2_128": Model(GPT2(50257, 768, 12), (32, 128)),
    "vit_s16": Model(ViT(384, 12, 16), (64, 224, 224, 3)),
    "gpt2_1024": Model(GPT2(50257, 768, 12), (8, 1024)),
    "resnet18": Model(ResNet((64, 128, 256, 512), 2), (256, 32, 32, 3)),
}
SMALL = {
    "llama_128": Decoder(TINY, (8, 12)),
    "gpt2_128": Model(GPT2(256, 64, 1), (8, 8)),
    "vit_s16": Model(ViT(64, 1, 8), (8, 16, 16, 3)),
    "gpt2_1024": Model(GPT2(256, 64, 1), (4, 64)),
    "resnet18": Model(ResNet((16,), 1), (8, 8, 8, 3)),
}
