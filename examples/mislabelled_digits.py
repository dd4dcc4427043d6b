"""Finds wrongly labelled digits, and the training digits behind a model's mistakes.

Some labels are spoiled on purpose here, so that the precision can be measured. The plain loss of
each digit is the baseline.
"""

import argparse

import _digits
import jax
import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

from optax_sam import attribution, plot

NOISE, TRAINING, BATCH_SIZE, SHOWN = 0.1, 1536, 256, 3


def draw(train, wrong, mistakes, predictions, scores):
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    labels = [f"{label}{' (wrong)' * int(x)}" for label, x in zip(train.labels, wrong, strict=True)]
    for q, ax in enumerate(figure.subplots(1, SHOWN)[: len(predictions)]):
        plot.influence(
            scores[:, q], ax, labels=labels, images=train.images.reshape(-1, 8, 8), count=4
        )
        ax.set_title(f"Why was {mistakes.labels[q]} taken for {predictions[q]}?")
        ax.set_xlabel("Rise of its loss without the example")
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run")
    epochs = 1 if parser.parse_args().quick else 10

    digits = _digits.shuffled_digits()
    clean, test = (_digits.select(digits, rows) for rows in np.s_[:TRAINING, TRAINING:])
    train = _digits.with_noise(clean, NOISE, np.random.default_rng(1))
    wrong = train.labels != clean.labels
    *_, params = tqdm(_digits.train(train, epochs=epochs, seed=0), total=epochs, unit="epoch")

    batches = [_digits.select(train, rows) for rows in np.arange(TRAINING).reshape(-1, BATCH_SIZE)]
    fisher = attribution.fisher(_digits.loss_fn, params, batches)
    own = attribution.self_influence(_digits.loss_fn, params, batches, fisher=fisher)
    losses = jax.vmap(_digits.loss_fn, (None, 0))(params, train)
    print(f"{wrong.sum()} of {TRAINING} labels are wrong.")
    for count in (50, 100, wrong.sum(), 250):
        by_own, by_loss = (wrong[np.argsort(-x)[:count]].sum() for x in (own, losses))
        print(f"The {count} largest self-influences hold {by_own}; the largest losses, {by_loss}.")

    predictions = np.asarray(_digits.predict(params, test.images))
    missed = predictions != test.labels
    mistakes = _digits.select(test, missed)
    scores = attribution.influence(_digits.loss_fn, params, batches, mistakes, fisher=fisher)
    print(
        f"Of {missed.sum()} mistakes on test digits, {wrong[scores.argmin(0)].sum()} are hurt most "
        "by a wrong label."
    )
    _digits.save(draw(train, wrong, mistakes, predictions[missed], scores), "influence.png")


if __name__ == "__main__":
    main()
