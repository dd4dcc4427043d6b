"""kronfluence, on PyTorch copies of the same weights."""

import tempfile

import jax
import kronfluence
import numpy as np
import torch
from torch import nn
from torch.nn import functional

from .tasks import HEADS

# Its default, its heuristic of a tenth of each layer's mean eigenvalue, and a grid.
DAMPINGS = (1e-8, None, 1e-6, 1e-4, 1e-3, 1e-2, 1e-1)


def _holding(module, **tensors):
    module.load_state_dict({name: torch.tensor(np.array(x)) for name, x in tensors.items()})
    return module


def _linear(w, b=None):
    bias = {} if b is None else {"bias": b}
    return _holding(nn.Linear(*w.shape, bias=bool(bias)), weight=w.T, **bias)


def _perceptron(params):
    layers = [module for layer in params for module in (_linear(**layer), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class _ConvNet(nn.Module):
    def __init__(self, params):
        super().__init__()
        self.convolutions = nn.ModuleList(
            _holding(nn.Conv2d(*w.shape[2:], len(w), 2), weight=w.transpose(3, 2, 0, 1), bias=b)
            for w, b in ((layer["w"], layer["b"]) for layer in params[:-1])
        )
        self.head = _linear(**params[-1])

    def forward(self, x):
        x = x.permute(0, 3, 1, 2)
        for convolution in self.convolutions:
            x = convolution(x).relu()
        return self.head(x.permute(0, 2, 3, 1).flatten(1))


class _Decoder(nn.Module):
    """kronfluence sees the linear layers, and the tied table where it is the head."""

    def __init__(self, params):
        super().__init__()
        self.head = _linear(params["embed"].T)
        self.given = jax.tree.map(torch.tensor, params)
        stacked = params["layers"]
        self.layers = nn.ModuleList(
            nn.ModuleDict({name: _linear(w[i]) for name, w in stacked.items() if w.ndim == 3})
            for i in range(len(stacked["qkv"]))
        )

    def forward(self, tokens):
        def norm(x, scale):
            return functional.rms_norm(x, scale.shape, scale, 1e-5)

        x, scales = self.given["embed"][tokens] + self.given["places"], self.given["layers"]
        for w, first, second in zip(self.layers, scales["norm1"], scales["norm2"], strict=True):
            heads = w["qkv"](norm(x, first)).unflatten(2, (3 * HEADS, -1)).transpose(1, 2)
            attended = functional.scaled_dot_product_attention(*heads.chunk(3, 1), is_causal=True)
            x = x + w["out"](attended.transpose(1, 2).flatten(2))
            x = x + w["down"](w["up"](norm(x, second)).relu())
        return self.head(norm(x, self.given["norm"]))


class _Classes(kronfluence.Task):
    def compute_train_loss(self, batch, model, sample=False):
        logits, labels = model(batch[0]), batch[1].long()
        counted = labels > 0 if labels.ndim == 2 else torch.ones_like(labels)
        if sample:
            labels = torch.distributions.Categorical(logits=logits.detach()).sample()
        losses = functional.cross_entropy(logits.movedim(-1, 1), labels, reduction="none")
        return (losses * counted).sum() / labels[0].numel()

    def compute_measurement(self, batch, model):
        return self.compute_train_loss(batch, model)

    def get_attention_mask(self, batch):
        return (batch[1] > 0).long() if batch[1].ndim == 2 else None


class _Numbers(_Classes):
    def compute_train_loss(self, batch, model, sample=False):
        outputs = model(batch[0])[:, 0]
        targets = torch.normal(outputs.detach(), 0.5**0.5) if sample else batch[1]
        return ((outputs - targets) ** 2).sum()


_COPIES = {
    "mlp": (_perceptron, _Classes),
    "language": (_Decoder, _Classes),
    "cnn": (_ConvNet, _Classes),
    "load": (_perceptron, _Numbers),
    "temperature": (_perceptron, _Numbers),
    "wrong_labels": (_ConvNet, _Classes),
}


def scores(name, task, params, batch_size, empirical, dampings=DAMPINGS, check=True):
    """The scores for each damping. `check` compares the copy's loss with the original's."""
    torch.set_flush_denormal(True)  # As XLA does. Tiny gradients would slow it several times over.
    torch.manual_seed(0)
    copy, objective = _COPIES[name]
    model, objective = copy(params), objective()
    train, queries = (
        torch.utils.data.TensorDataset(torch.tensor(data["x"]), torch.tensor(data["y"]))
        for data in (task.train, task.queries)
    )
    if check:
        loss = objective.compute_train_loss(queries.tensors, model).item() / len(queries)
        np.testing.assert_allclose(loss, jax.jit(task.loss_fn)(params, task.queries), rtol=1e-4)

    with tempfile.TemporaryDirectory() as folder:
        model = kronfluence.prepare_model(model, objective)
        analyzer = kronfluence.Analyzer(
            name, model, objective, cpu=True, disable_tqdm=True, output_dir=folder
        )
        settings = kronfluence.FactorArguments(use_empirical_fisher=empirical)
        analyzer.fit_all_factors("fit", train, batch_size, factor_args=settings)
        results = {}
        for damping in dampings:
            label = str(damping)
            options = {
                "per_device_train_batch_size": batch_size,
                "score_args": kronfluence.ScoreArguments(damping_factor=damping),
            }
            if task.wrong is None:
                analyzer.compute_pairwise_scores(
                    label, "fit", queries, train, len(queries), **options
                )
                found = analyzer.load_pairwise_scores(label)["all_modules"].T
            else:
                analyzer.compute_self_scores(label, "fit", train, **options)
                found = analyzer.load_self_scores(label)["all_modules"]
            results[damping] = found.numpy()
    return results
