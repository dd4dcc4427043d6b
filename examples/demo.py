"""Adam against SAM on handwritten digits, with 40% of the training labels replaced at random.

The radius and the stopping epoch are chosen on validation labels that are just as noisy. Only the
test labels are clean, and nothing is chosen on them.
"""

import argparse
import math
import time
from typing import Any, NamedTuple

import _demo_sharpness
import _digits
import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

NOISE = 0.4
TRAIN, VALIDATION, TEST = slice(0, 1152), slice(1152, 1440), slice(1440, None)
COLORS = ("tab:red", "tab:blue")


class Runs(NamedTuple):
    """One optimizer on every seed. The accuracies are in percent, of shape (seeds, epochs)."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    seconds_per_step: float
    first_seed_params: Any

    @property
    def best_epochs(self):
        return self.validation.argmax(axis=1)

    @property
    def test_at_best_epochs(self):
        return self.test[np.arange(len(self.test)), self.best_epochs]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rho", type=float, nargs="+", help="the radii to try")
    parser.add_argument("--m", type=int, help="examples per ascent; by default the whole batch")
    parser.add_argument("--quick", action="store_true", help="a short run")
    arguments = parser.parse_args()
    if arguments.rho is None:
        if arguments.m is not None:
            parser.error("--m needs --rho, since smaller groups need smaller radii")
        arguments.rho = [1.0] if arguments.quick else [1.0, 1.5]
    if not all(0 <= rho < math.inf for rho in arguments.rho):
        parser.error(f"--rho must be finite and not negative, got {arguments.rho}")
    if arguments.m is not None and not 1 <= arguments.m <= _digits.BATCH_SIZE:
        parser.error(f"--m must be from 1 to {_digits.BATCH_SIZE}, got {arguments.m}")
    return arguments


def make_split(digits, seed):
    """Every seed has the same images in each part, and its own wrong labels."""
    rng = np.random.default_rng([seed, 1])
    train, validation, test = (_digits.select(digits, part) for part in (TRAIN, VALIDATION, TEST))
    return _digits.with_noise(train, NOISE, rng), _digits.with_noise(validation, NOISE, rng), test


def run_seeds(splits, epochs, progress, **sam_options):
    accuracies, seconds, last_params = np.zeros((3, len(splits), epochs)), [], []
    for seed, split in enumerate(splits):
        training = _digits.train(split[0], epochs=epochs, seed=seed, **sam_options)
        for epoch in range(epochs):
            began = time.perf_counter()
            params = next(training)
            seconds.append(time.perf_counter() - began)
            accuracies[:, seed, epoch] = [100 * _digits.accuracy(params, part) for part in split]
            progress.update()
        last_params.append(params)
    # The median leaves out the epoch that compiles.
    return Runs(
        *accuracies, np.median(seconds) / (TRAIN.stop // _digits.BATCH_SIZE), last_params[0]
    )


def mean_and_spread(values):
    return f"{values.mean():.1f} ± {values.std(ddof=1):.1f}"


def print_radii(runs_by_rho, chosen):
    print(f"\n{'rho':<8}{'validation, %':>15}{'test, %':>15}")
    for rho, runs in runs_by_rho.items():
        validation, test = (mean_and_spread(x[:, -1]) for x in (runs.validation, runs.test))
        print(f"{rho:<8g}{validation:>15}{test:>15}{'   <- best on validation' * (rho == chosen)}")


def print_comparison(contenders):
    print(f"\n{'':36}{'test, %':>12}{'epochs':>9}{'ms per step':>14}")
    for name, runs in contenders.items():
        for row, test, epochs in [
            (name, runs.test[:, -1], runs.test.shape[1]),
            (f"{name}, stopped early", runs.test_at_best_epochs, runs.best_epochs.mean() + 1),
        ]:
            milliseconds = 1e3 * runs.seconds_per_step
            print(f"{row:36}{mean_and_spread(test):>12}{epochs:9.0f}{milliseconds:14.2f}")


def draw_curves(contenders):
    figure = Figure(figsize=(10, 3.7), layout="constrained")
    test_ax, train_ax = figure.subplots(1, 2)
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
    arguments = parse_arguments()
    seeds, epochs = (2, 3) if arguments.quick else (3, 100)
    digits, radii = _digits.shuffled_digits(), sorted(set(arguments.rho))
    splits = [make_split(digits, seed) for seed in range(seeds)]

    print(f"Digits with {NOISE:.0%} of the labels replaced; mean ± deviation of {seeds} seeds.")
    with tqdm(total=(1 + len(radii)) * seeds * epochs, unit="epoch") as progress:
        adam = run_seeds(splits, epochs, progress)
        sam = {rho: run_seeds(splits, epochs, progress, rho=rho, m=arguments.m) for rho in radii}
    chosen = max(sam, key=lambda rho: sam[rho].validation[:, -1].mean())
    groups = "" if arguments.m is None else f", m={arguments.m}"
    contenders = {"Adam": adam, f"SAM(rho={chosen:g}{groups})": sam[chosen]}
    print_radii(sam, chosen)
    print_comparison(contenders)

    print("\nSharpness of the training loss after the last epoch, on the first seed:")
    measured = {
        name: _demo_sharpness.measure(runs.first_seed_params, splits[0][0], arguments.quick)
        for name, runs in contenders.items()
    }
    _demo_sharpness.print_table(measured)
    print()
    _digits.save(draw_curves(contenders), "demo_curves.png")
    _digits.save(_demo_sharpness.draw(measured, COLORS), "demo_sharpness.png")


if __name__ == "__main__":
    main()
