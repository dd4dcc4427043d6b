"""Finds wrongly labelled digits by the norms of their gradients.

A network learns the regular examples first. Until it memorises the rest, those keep large
gradients. Some labels are spoiled on purpose here, so that the precision can be measured.
"""

import argparse

import _digits
import jax
import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

import optax_sam
from optax_sam import plot

NOISE = 0.1
SHOWN_ROWS, SHOWN_COLUMNS = 4, 8


def draw(digits, predictions, norms, suspects, wrong):
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    gallery, histogram = figure.subfigures(1, 2, width_ratios=(3, 2))
    axes = gallery.subplots(SHOWN_ROWS, SHOWN_COLUMNS).ravel()
    # Spread over the whole list, since its top alone would flatter the method.
    ranks = np.linspace(0, len(suspects) - 1, len(axes)).round().astype(int)
    for ax, row in zip(axes, suspects[ranks], strict=True):
        ax.imshow(digits.images[row].reshape(8, 8), cmap="gray_r")
        title = f"{digits.labels[row]} → {predictions[row]}"
        ax.set_title(title, size="medium", color="tab:red" if wrong[row] else "tab:blue", pad=2)
        ax.set(xticks=[], yticks=[])
    gallery.suptitle("A sample of the suspects, first to last: given label → prediction")
    ax = histogram.subplots()
    plot.norm_histogram(norms[~wrong], ax, label="Right label", color="tab:blue")
    plot.norm_histogram(norms[wrong], ax, label="Wrong label", color="tab:red", bins=8)
    ax.axvline(norms[suspects[-1]], color="0.3", linestyle="--", label="Last suspect")
    ax.set_ymargin(0.25)
    ax.legend(loc="upper left", fontsize="small")
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run")
    epochs = 2 if parser.parse_args().quick else 10

    true_digits = _digits.shuffled_digits()
    digits = _digits.with_noise(true_digits, NOISE, np.random.default_rng(1))
    wrong = digits.labels != true_digits.labels

    gradient_norms = jax.jit(optax_sam.per_example_grad_norms(_digits.loss_fn))
    norms_by_epoch = []
    for params in tqdm(_digits.train(digits, epochs=epochs, seed=0), total=epochs, unit="epoch"):
        norms_by_epoch.append(gradient_norms(params, digits))
    norms = np.mean(norms_by_epoch, axis=0)
    ranking = np.argsort(-norms)

    print(f"{wrong.sum()} of {len(wrong)} labels are wrong ({wrong.mean():.1%}).")
    for count in (50, 100, wrong.sum(), 250):
        found = wrong[ranking[:count]].sum()
        print(
            f"The {count} largest norms hold {found} of them: "
            f"precision {found / count:.1%}, recall {found / wrong.sum():.1%}"
        )
    predictions = np.asarray(_digits.predict(params, digits.images))
    _digits.save(draw(digits, predictions, norms, ranking[: wrong.sum()], wrong), "suspects.png")


if __name__ == "__main__":
    main()
