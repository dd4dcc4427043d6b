"""Chooses 200 of 2,000 images for four target classes, and trains the CNN on those alone."""

import argparse
import functools
from pathlib import Path

import jax
import numpy as np

from benchmarks.study.data import idx
from optax_sam import attribution

from . import retraining, tasks

CHOSEN, TARGETS, TESTS, EPOCHS = 200, 4, 2000, 100


def choose(scores, own, count):
    """The queries take turns, each picking its best example that is left."""
    rankings = np.argsort(-scores / np.sqrt(own + 1e-30)[:, None], axis=0)
    return list(dict.fromkeys(rankings.ravel().tolist()))[:count]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--draws", type=int, default=10, help="of the target classes")
    parser.add_argument("--output", type=Path, default="outputs/attribution")
    arguments = parser.parse_args()
    task, (_, (images, labels)) = tasks.cnn(arguments), idx.read_folder(arguments.fashion)
    unseen = np.s_[tasks.QUERIES : tasks.QUERIES + TESTS]
    images, labels = tasks.halved(tasks.standardised(images[unseen])), labels[unseen]

    problem = task.loss_fn, retraining.model(task, arguments.output / "cnn"), [task.train]
    fisher = attribution.fisher(*problem)
    scores = attribution.influence(*problem, task.queries, fisher=fisher)
    own = attribution.self_influence(*problem, fisher=fisher)
    train = jax.jit(functools.partial(retraining.train, task._replace(epochs=EPOCHS)))
    predict = jax.jit(lambda params: tasks.cnn_logits(params, images).argmax(1))

    accuracies = {}
    for seed in range(arguments.draws):
        rng = np.random.default_rng(seed)
        targets, order = rng.permutation(10)[:TARGETS], rng.permutation(len(own))
        asked = scores[:, np.isin(task.queries["y"], targets)]
        for name, chosen in {
            "At random": order,
            "The top mean influence": np.argsort(-asked.mean(1)),
            "Queries taking turns": np.array(choose(asked, own, CHOSEN)),
            "At random from the target classes": order[np.isin(task.train["y"][order], targets)],
        }.items():
            is_right = predict(train(tasks.rows(task.train, chosen[:CHOSEN]), seed)) == labels
            accuracies.setdefault(name, []).append(100 * is_right[np.isin(labels, targets)].mean())
    for name, values in accuracies.items():
        lead = np.subtract(values, accuracies["At random"])
        error = lead.std(ddof=1) / len(lead) ** 0.5
        print(f"{np.mean(values):.1f}%  {lead.mean():+.1f} ± {error:.1f}  {name}")


if __name__ == "__main__":
    main()
