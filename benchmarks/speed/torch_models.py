"""The architectures of `real_models` in PyTorch, made of layers that Opacus has rules for."""

import torch
from torch import nn
from torch.nn import functional


class Residual(nn.Module):
    def __init__(self, inputs, channels, stride):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(inputs, channels, 3, stride, 1, bias=False),
            nn.GroupNorm(8, channels),
            nn.ReLU(),
            nn.Conv2d(channels, channels, 3, 1, 1, bias=False),
            nn.GroupNorm(8, channels),
        )
        projects = stride > 1 or inputs != channels
        self.skip = (
            nn.Conv2d(inputs, channels, 1, stride, bias=False) if projects else nn.Identity()
        )

    def forward(self, x):
        return functional.relu(self.skip(x) + self.body(x))


def resnet(widths, blocks):
    inputs = widths[0]
    layers = [nn.Conv2d(3, inputs, 3, 1, 1, bias=False), nn.GroupNorm(8, inputs), nn.ReLU()]
    for stage, channels in enumerate(widths):
        for block in range(blocks):
            layers.append(Residual(inputs, channels, 2 if stage and not block else 1))
            inputs = channels
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 10))


class Block(nn.Module):
    def __init__(self, width, heads, causal):
        super().__init__()
        self.heads, self.causal = heads, causal
        self.norm, self.out = nn.LayerNorm(width), nn.Linear(width, width)
        self.projections = nn.ModuleList(nn.Linear(width, width) for _ in "qkv")
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU("tanh"),
            nn.Linear(4 * width, width),
        )

    def forward(self, x):
        y = self.norm(x)
        parts = (f(y).unflatten(-1, (self.heads, -1)).transpose(1, 2) for f in self.projections)
        y = functional.scaled_dot_product_attention(*parts, is_causal=self.causal)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, embed, length, width, depth, heads, pool, classes=10, causal=False):
        super().__init__()
        self.embed, self.position, self.pool = embed, nn.Embedding(length, width), pool
        blocks = (Block(width, heads, causal) for _ in range(depth))
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(width))
        self.head = nn.Linear(width, classes)

    def forward(self, inputs):
        x = self.embed(inputs)
        x = x.flatten(2).transpose(1, 2) if x.ndim == 4 else x
        x = x + self.position(torch.arange(x.shape[1]).repeat(len(x), 1))
        return self.head(self.pool(self.blocks(x)))


def vit(width, depth, patch, side):
    embed, length = nn.Conv2d(3, width, patch, patch), (side // patch) ** 2
    return Transformer(embed, length, width, depth, width // 64, lambda x: x.mean(1))


MODELS = {
    "resnet20": lambda: resnet((16, 32, 64), 3),
    "resnet10": lambda: resnet((64, 128, 256, 512), 1),
    "vit_cifar": lambda: vit(192, 3, 4, 32),
    "vit_small": lambda: vit(384, 2, 16, 224),
    "minilm": lambda: Transformer(nn.Embedding(30522, 384), 128, 384, 2, 12, lambda x: x[:, 0]),
    # Ghost clipping refuses tied weights, so this head has its own.
    "gpt": lambda: Transformer(nn.Embedding(8192, 384), 256, 384, 2, 6, lambda x: x, 8192, True),
}
