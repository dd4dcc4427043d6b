"""The models that are timed: float32 parameters, and bfloat16 compute."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from real_models import Encoder, ResNet, ViT


class GPT2(nn.Module):
    vocabulary: int
    width: int
    depth: int

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(self.vocabulary, self.width)
        return embed.attend(Encoder(self.depth, self.width // 64, causal=True)(embed(tokens)))


class Model(NamedTuple):
    module: nn.Module
    inputs: tuple[int, ...]  # The shape of a batch of tokens or of images.

    def loss_fn(self, params, batch):
        logits = self.module.apply(optax.tree.cast(params, jnp.bfloat16), batch[0])
        losses = optax.softmax_cross_entropy_with_integer_labels(jnp.float32(logits), batch[1])
        return losses.mean()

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

        shapes = jax.eval_shape(self.module.init, jax.random.key(0), inputs)
        return self.loss_fn, jax.tree.map(draw, shapes), (inputs, labels)


# Both in order of importance.
FULL = {
    "gpt2_128": Model(GPT2(50257, 768, 12), (32, 128)),
    "vit_s16": Model(ViT(384, 12, 16), (64, 224, 224, 3)),
    "gpt2_1024": Model(GPT2(50257, 768, 12), (8, 1024)),
    "resnet18": Model(ResNet((64, 128, 256, 512), 2), (256, 32, 32, 3)),
}
SMALL = {
    "gpt2_128": Model(GPT2(256, 64, 1), (8, 8)),
    "vit_s16": Model(ViT(64, 1, 8), (8, 16, 16, 3)),
    "gpt2_1024": Model(GPT2(256, 64, 1), (4, 64)),
    "resnet18": Model(ResNet((16,), 1), (8, 8, 8, 3)),
}
