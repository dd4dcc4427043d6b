"""Finds the training digits that most help and hurt a prediction, by TracIn (Pruthi et al., 2020).

A step on a training example lowers a test example's loss by about the learning rate times their
gradients' inner product. TracIn adds those products up over checkpoints. Some training labels are
spoiled on purpose here, to see whether the harm is traced to them.
"""

import argparse

import _digits
import jax
import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

import optax_sam

NOISE, TRAINING, STREAMED = 0.1, 1536, 512
SHOWN_TESTS, SHOWN_EACH = 5, 5


def tracin(checkpoints, train, test):
    """The `(train, test)` scores. The training set streams past, a batch at a time."""
    products = jax.jit(optax_sam.per_example_cross_gram(_digits.loss_fn))
    scores = np.zeros((len(train.labels), len(test.labels)))
    for params in checkpoints:
        for start in range(0, len(scores), STREAMED):
            rows = slice(start, start + STREAMED)
            scores[rows] += products(params, _digits.select(train, rows), test)
    return scores, params


def draw(train, test, predictions, ranking, wrong):
    def show(ax, image, title, color):
        ax.imshow(image.reshape(8, 8), cmap="gray_r")
        ax.set_title(title, size="medium", color=color, pad=2)
        ax.set(xticks=[], yticks=[])

    figure = Figure(figsize=(10, 5), layout="constrained")
    left, *panels = figure.subfigures(1, 3, width_ratios=(1.5, SHOWN_EACH, SHOWN_EACH), wspace=0.06)
    mistakes = np.flatnonzero(predictions != test.labels)[:SHOWN_TESTS]
    left.suptitle("Mistake")
    for ax, i in zip(left.subplots(SHOWN_TESTS), mistakes, strict=False):
        show(ax, test.images[i], f"{test.labels[i]} → {predictions[i]}", "black")
    ends = {"Helped most": ranking[:SHOWN_EACH], "Hurt most": ranking[::-1][:SHOWN_EACH]}
    for panel, (title, rows) in zip(panels, ends.items(), strict=True):
        panel.suptitle(f"{title} (wrong labels in red)")
        axes = panel.subplots(SHOWN_TESTS, SHOWN_EACH)
        for ax, row in zip(axes.ravel(), rows[:, mistakes].T.ravel(), strict=False):
            show(ax, train.images[row], train.labels[row], "tab:red" if wrong[row] else "tab:blue")
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run")
    epochs = 1 if parser.parse_args().quick else 10

    digits = _digits.shuffled_digits()
    clean, test = (_digits.select(digits, rows) for rows in np.s_[:TRAINING, TRAINING:])
    train = _digits.with_noise(clean, NOISE, np.random.default_rng(1))
    wrong = train.labels != clean.labels

    checkpoints = tqdm(_digits.train(train, epochs=epochs, seed=0), total=epochs, unit="epoch")
    scores, params = tracin(checkpoints, train, test)
    ranking = np.argsort(-scores, axis=0)
    print(f"{wrong.mean():.1%} of the training labels are wrong. Over {len(test.labels)} tests:")
    for verb, rows in (("helps", ranking[0]), ("hurts", ranking[-1])):
        print(
            f"The example that {verb} most has the test's label in "
            f"{np.mean(train.labels[rows] == test.labels):.1%}, and a wrong one in "
            f"{wrong[rows].mean():.1%}."
        )
    predictions = np.asarray(_digits.predict(params, test.images))
    _digits.save(draw(train, test, predictions, ranking, wrong), "influence.png")


if __name__ == "__main__":
    main()
