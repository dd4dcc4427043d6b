"""`through_training` beside `influence`, judged by retraining.

The damping and its limits were chosen on other models: perceptrons for Fashion-MNIST at 7 by 7
pixels and for ETTh1's load. The rule for a spike in the first update was chosen on `language`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_sam
from optax_sam import attribution

from . import tasks
from .retraining import cached
from .tasks import rows

QUERIES, BATCH_SIZE = 16, 50
# The share of the examples that is dropped, whether the seed changes, and how often.
JUDGES = {"1%": (0.01, False, 32), "20%": (0.2, False, 48), "20%, other seeds": (0.2, True, 48)}


class Run(NamedTuple):
    init: Callable  # Of a key.
    losses_fn: Callable
    train: dict
    queries: dict
    optimizer: optax.GradientTransformation
    epochs: int


def _run(task, losses_fn, examples, optimizer, epochs):
    data = rows(task.train, np.s_[:examples]), rows(task.queries, np.s_[:QUERIES])
    return Run(task.init, losses_fn, *data, optimizer, epochs)


def _perceptron(activation, params, x):
    for layer in params[:-1]:
        x = activation(x @ layer["w"] + layer["b"])
    return x @ params[-1]["w"] + params[-1]["b"]


def regression(activation, optimizer, sources):
    def losses_fn(params, batch):
        return (_perceptron(activation, params, batch["x"])[:, 0] - batch["y"]) ** 2

    return _run(tasks.temperature(sources), losses_fn, 1000, optimizer, epochs=15)


def classifier_losses(activation, params, batch):
    """Convolutions of stride 2, if the first weights have four axes, and then dense layers."""
    x, layout = batch["x"], ("NHWC", "HWIO", "NHWC")
    dense = [layer for layer in params if layer["w"].ndim == 2]
    for layer in params[: -len(dense)]:
        x = jax.lax.conv_general_dilated(x, layer["w"], (2, 2), "VALID", None, None, layout)
        x = activation(x + layer["b"])
    logits = _perceptron(activation, dense, x.reshape(len(x), -1))
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])


def cnn(activation, optimizer, sources):
    losses_fn = functools.partial(classifier_losses, activation)
    return _run(tasks.cnn(sources), losses_fn, 1000, optimizer, epochs=8)


def language(optimizer, sources):
    task = tasks.language(sources)

    def losses_fn(params, batch):
        return jax.vmap(lambda example: task.loss_fn(params, rows(example, None)))(batch)

    return _run(task, losses_fn, 500, optimizer, epochs=6)


_WITH_SAM = optax.chain(optax_sam.sam(0.05), optax.adam(1e-3))
RUNS = {
    "regression-tanh-sgd": functools.partial(regression, jnp.tanh, optax.sgd(0.005, 0.9)),
    "regression-gelu-sam": functools.partial(regression, jax.nn.gelu, _WITH_SAM),
    "regression-relu-adam": functools.partial(regression, jax.nn.relu, optax.adam(3e-3)),
    "cnn-relu-adam": functools.partial(cnn, jax.nn.relu, optax.adam(1e-2)),
    "language-relu-adamw": functools.partial(language, optax.adamw(5e-3, weight_decay=0.1)),
    "regression-gelu-chaotic": functools.partial(regression, jax.nn.gelu, optax.adam(2e-2)),
}


def order(examples, epochs, seed, batch_size=BATCH_SIZE):
    """The examples of each step."""
    rng = np.random.default_rng(seed)
    return np.reshape([rng.permutation(examples) for _ in range(epochs)], (-1, batch_size))


def make_step(losses_fn, optimizer):
    """A user's step, in which a dropped example keeps its place in the batch with `kept` of 0."""

    def loss_fn(params, batch):
        return jnp.mean(batch["kept"] * losses_fn(params, batch))

    def step(state, batch):
        params, opt_state = state
        grads = jax.grad(loss_fn)(params, batch)
        updates, opt_state = optimizer.update(
            grads, opt_state, params, value_fn=loss_fn, batch=batch
        )
        return optax.apply_updates(params, updates), opt_state

    return step


def _outcomes(run):
    """For each judge, the subsets and the queries' losses after training on each."""
    size, step = len(run.train["y"]), jax.jit(make_step(run.losses_fn, run.optimizer))
    measure = jax.jit(run.losses_fn)

    def outcome(params, data, steps):
        batches = (rows(data, at) for at in steps)
        params, _ = functools.reduce(step, batches, (params, run.optimizer.init(params)))
        return np.asarray(measure(params, run.queries))

    results, rng = {}, np.random.default_rng(0)
    for name, (share, reseeds, count) in JUDGES.items():
        subsets = np.array([rng.permutation(size) >= share * size for _ in range(count)])
        losses = [
            outcome(
                run.init(jax.random.key(seed)),
                run.train | {"kept": np.float32(kept)},
                order(size, run.epochs, seed),
            )
            for seed, kept in zip(reseeds * np.arange(1, count + 1), subsets, strict=True)
        ]
        results[name] = subsets, np.array(losses)
    return results


def report(name, is_exact, ours, influence, outcomes):
    print(f"\n{name}: exact for {is_exact.sum()} of {len(is_exact)} queries")
    for judge, (subsets, losses) in outcomes.items():
        columns = [[q] for q in range(len(is_exact))]
        found = np.transpose(
            [
                [attribution.datamodeling_score(x[:, q], subsets, losses[:, q]) for q in columns]
                for x in (ours, influence)
            ]
        )
        lead = found[:, 0] - found[:, 1]
        print(
            f"  through_training {found[:, 0].mean():.2f}  influence {found[:, 1].mean():.2f}  "
            f"lead {lead.mean():+.2f} ± {lead.std(ddof=1) / len(lead) ** 0.5:.2f}  without {judge}",
            flush=True,
        )


def quality(name, run, folder):
    size = len(run.train["y"])
    batches = [rows(run.train, at) | {"id": at} for at in order(size, run.epochs, seed=0)]
    trained = attribution.through_training(
        run.losses_fn,
        run.optimizer,
        run.init(jax.random.key(0)),
        batches,
        run.queries,
        ids=lambda batch: batch["id"],
        progress=False,
    )
    influence = attribution.influence(
        lambda params, batch: run.losses_fn(params, batch).mean(),
        trained.params,
        [run.train],
        run.queries,
        progress=False,
    )
    outcomes = cached(folder / f"{name}.pickle", lambda: _outcomes(run))
    report(name, trained.is_exact, trained.scores, influence, outcomes)
