"""One run of Adam with `sam("validation")`, on handwritten digits with 40% of the labels at random.

It is set against Adam at the same usual learning rate, and Adam with that rate tuned. The labels
that steer SAM, tune Adam and stop each run are just as noisy. Only the test labels are clean, and
they choose nothing.
"""

import argparse
from typing import Any, NamedTuple

import _demo_sharpness
import _digits
import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

import optax_sam
from optax_sam import plot

NOISE = 0.4
TRAIN, VALIDATION, TEST = slice(0, 1152), slice(1152, 1440), slice(1440, None)
LEARNING_RATES = (6.25e-5, 1.25e-4, 2.5e-4, 5e-4, 1e-3, 2e-3)
USUAL_RATE = 1e-3
COLORS = ("tab:red", "tab:blue")


class Runs(NamedTuple):
    """One optimizer on every seed. The accuracies are in percent, of shape (seeds, epochs)."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    params: Any  # Where the first seed ended.
    steering: list  # Its `get_steering` and its radius after each epoch, if it was steered.

    @property
    def best_epochs(self):
        return self.validation.argmax(axis=1)

    @property
    def test_at_best_epochs(self):
        return self.test[np.arange(len(self.test)), self.best_epochs]


def radius(text):
    return text if text in ("validation", "auto") else float(text)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rho", type=radius, default="validation", help='or "auto", or a number')
    parser.add_argument("--m", type=int, help="examples per ascent; by default the whole batch")
    parser.add_argument("--stride", type=int, help="ascend on one example in so many")
    parser.add_argument("--quick", action="store_true", help="a short run")
    arguments = parser.parse_args()
    if arguments.m is not None and arguments.m > _digits.BATCH_SIZE:
        parser.error(f"--m must be from 1 to {_digits.BATCH_SIZE}, got {arguments.m}")
    try:
        sam = optax_sam.sam(arguments.rho, m=arguments.m, ascent_stride=arguments.stride)
    except ValueError as error:
        parser.error(str(error))
    return sam, arguments.rho == "validation", arguments.quick


def make_split(digits, seed):
    """Every seed has the same images in each part, and its own wrong labels."""
    rng = np.random.default_rng([seed, 1])
    train, validation, test = (_digits.select(digits, part) for part in (TRAIN, VALIDATION, TEST))
    return _digits.with_noise(train, NOISE, rng), _digits.with_noise(validation, NOISE, rng), test


def run_seeds(splits, epochs, progress, learning_rate, sam=None, is_steered=False):
    accuracies, last_params, steering = np.zeros((3, len(splits), epochs)), [], []
    options = {"epochs": epochs, "learning_rate": learning_rate, "decay": True, "sam": sam}
    for seed, split in enumerate(splits):
        steer = split[1] if is_steered else None
        training = _digits.train_with_state(split[0], seed=seed, steer=steer, **options)
        for epoch, (params, state) in enumerate(training):
            accuracies[:, seed, epoch] = [100 * _digits.accuracy(params, part) for part in split]
            if is_steered and seed == 0:
                steering.append((optax_sam.get_steering(state), optax_sam.get_info(state).rho))
            progress.update()
        last_params.append(params)
    return Runs(*accuracies, last_params[0], steering)


def mean_and_spread(values):
    return f"{values.mean():.1f} ± {values.std(ddof=1):.1f}"


def print_comparison(contenders):
    print(f"\n{'Test accuracy, %':30}{'last epoch':>13}{'best epoch':>13}")
    for name, runs in contenders.items():
        last, best = map(mean_and_spread, (runs.test[:, -1], runs.test_at_best_epochs))
        print(f"{name:30}{last:>13}{best:>13}")


def draw_curves(contenders, steering):
    figure = Figure(figsize=(13 if steering else 9, 3.7), layout="constrained")
    test_ax, train_ax, *rest = figure.subplots(1, 3 if steering else 2)
    if steering:
        plot.steering(*zip(*steering, strict=True), *rest)
        rest[0].set(title="What SAM did, on the first seed", xlabel="Epoch")
    for color, (name, runs) in zip(COLORS, contenders.items(), strict=True):
        epochs = np.arange(1, runs.test.shape[1] + 1)
        for ax, curves in ((test_ax, runs.test), (train_ax, runs.train)):
            ax.plot(epochs, curves.mean(axis=0), color=color, label=name)
            ax.fill_between(epochs, curves.min(0), curves.max(0), color=color, alpha=0.2, lw=0)
        stops = epochs[runs.best_epochs], runs.test_at_best_epochs
        test_ax.plot(*stops, "o", color=color, mec="white", label=f"{name}, stopped early")
    right = 100 * (1 - NOISE + NOISE / _digits.CLASSES)
    train_ax.axhline(right, color="0.4", linestyle="--", label="Share of right labels")
    for ax, title in ((test_ax, "Test set, true labels"), (train_ax, "Training set, noisy labels")):
        ax.set(title=title, xlabel="Epoch", ylabel="Accuracy, %", ylim=(0, 102))
        ax.legend(loc="lower right", fontsize="small")
    return figure


def main():
    sam, is_steered, quick = parse_arguments()
    seeds, epochs, rates = (2, 3, [USUAL_RATE]) if quick else (3, 100, LEARNING_RATES)
    digits = _digits.shuffled_digits()
    splits = [make_split(digits, seed) for seed in range(seeds)]

    print(f"Digits with {NOISE:.0%} of the labels replaced; mean ± deviation of {seeds} seeds.")
    with tqdm(total=(len(rates) + 1) * seeds * epochs, unit="epoch") as progress:
        with_sam = run_seeds(splits, epochs, progress, USUAL_RATE, sam, is_steered)
        adam = {rate: run_seeds(splits, epochs, progress, rate) for rate in rates}
    tuned = max(adam, key=lambda rate: adam[rate].validation.max(axis=1).mean())
    contenders = {"Adam": adam[USUAL_RATE], "Adam + SAM": with_sam}
    print_comparison(contenders | {f"Adam, best of {len(rates)} rates": adam[tuned]})
    if is_steered and not quick:
        assert with_sam.test[:, -1].mean() > adam[USUAL_RATE].test[:, -1].mean(), "SAM is behind."

    print("\nSharpness of the training loss after the last epoch, on the first seed:")
    measured = {
        name: _demo_sharpness.measure(runs.params, splits[0][0], quick)
        for name, runs in contenders.items()
    }
    _demo_sharpness.print_table(measured)
    print()
    _digits.save(draw_curves(contenders, with_sam.steering), "demo_curves.png")
    _digits.save(_demo_sharpness.draw(measured, COLORS), "demo_sharpness.png")


if __name__ == "__main__":
    main()
