"""The clipped sum beside Opacus's ghost clipping, each against its own framework's gradient."""

import jax
import numpy as np
import real_models
from speed import timing

import optax_sam


def _in_torch(name, batch):
    """A plain gradient, and the clipped sum without noise."""
    # Only this benchmark needs them.
    import torch
    from opacus.grad_sample import GradSampleModuleFastGradientClipping
    from speed import torch_models

    x, labels = (batch[:, :-1], batch[:, 1:]) if name == "gpt" else batch
    x, labels = torch.tensor(np.asarray(x)), torch.tensor(np.asarray(labels)).long()
    x = x.permute(0, 3, 1, 2).contiguous() if x.ndim == 4 else x.long()
    plain = torch_models.MODELS[name]()
    ghost = GradSampleModuleFastGradientClipping(torch_models.MODELS[name](), max_grad_norm=1.0)

    def losses(model):
        logits = model(x).flatten(0, -2)
        each = torch.nn.functional.cross_entropy(logits, labels.ravel(), reduction="none")
        return each.reshape(len(x), -1).mean(1)

    def gradient():
        plain.zero_grad()
        losses(plain).mean().backward()

    def clipped_sum():
        ghost.zero_grad(set_to_none=True)
        each = losses(ghost)
        each.mean().backward(retain_graph=True)
        factors = ghost.get_clipping_coef()
        ghost.zero_grad(set_to_none=True)
        ghost.disable_hooks()
        (factors * each).sum().backward()
        ghost.enable_hooks()

    return [timing.Candidate(run, np.nan, 0) for run in (gradient, clipped_sum)]


def compare(models, seconds):
    row = timing.table(
        "The clipped sum, in gradients of the same framework",
        *("Model", "JAX gradient (ms)", "optax_sam", "PyTorch gradient (ms)", "Opacus"),
    )
    for name in models or real_models.MODELS:
        loss_fn, params, batch = real_models.MODELS[name]()
        functions = jax.grad(loss_fn), optax_sam.clipped_grad_sum(loss_fn, 1.0)
        sides = [timing.function(fn, params, batch) for fn in functions], _in_torch(name, batch)
        timing.race([*sides[0], *sides[1]], 2 * seconds)
        cells = [list(map(timing.rough, (x.ms, timing.ratio(own, x)))) for x, own in sides]
        row(name, *cells[0], *cells[1])
