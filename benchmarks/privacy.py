"""`examples/private_training.py` on Fashion-MNIST: accuracy, and a step against jax-privacy's."""

import argparse
import functools

import jax
import jax_privacy
import numpy as np
from speed import timing

from benchmarks.study.data import idx
from benchmarks.study.files import DataError
from examples import private_training as example

STEPS, BATCH_SIZE, VALIDATION, SEEDS = 200, 1024, 5000, 3
LEARNING_RATES, RADII, CHUNKS = (0.25, 0.5, 1.0), (0.01, 0.03, 0.1), (4, 16, 64)


def accuracies(train, test, run):
    """Every method gets three trials. DP-SAM spends them on rho, at DP-SGD's learning rate."""
    row = timing.table("Accuracy", "Method", "Validation of each trial", "Chosen", "Test, %")
    validation, train = ([x[rows] for x in train] for rows in np.s_[:VALIDATION, VALIDATION:])
    chosen = {}
    for name, method in example.METHODS.items():
        knob, values = ("rho", RADII) if name == "DP-SAM" else ("learning_rate", LEARNING_RATES)
        trials = [chosen.get("DP-SGD", run)._replace(**{knob: value}) for value in values]
        fit = functools.partial(example.train, method, *train)
        models = [fit(trial, 0)[0] for trial in trials]
        scores = [example.accuracy(params, *validation) for params in models]
        best = np.argmax(scores)
        chosen[name] = trials[best]
        finals = [models[best], *(fit(trials[best], seed)[0] for seed in range(1, SEEDS))]
        results = [100 * example.accuracy(params, *test) for params in finals]
        row(
            name,
            ", ".join(f"{score:.1%}" for score in scores),
            f"{knob} {values[best]}",
            f"{np.mean(results):.1f} ± {np.std(results, ddof=1):.1f}",
        )


def by_jax_privacy(method, chunk):
    clipped_grad = functools.partial(jax_privacy.clipped_grad, microbatch_size=chunk)
    return functools.partial(method, clipped_grad=clipped_grad)


def step_times(train, run):
    row = timing.table("A step: ms (MiB)", "Method", "optax_sam", "jax-privacy, at its best chunk")
    params = example.init(jax.random.key(0), train[0].shape[1])
    batch = jax.device_put(next(example.poisson_batches(*train, run, 0)))

    def step(method):
        fn = functools.partial(example.train_step, method, run)
        return timing.function(fn, params, example.optimizer(method, run).init(params), batch)

    rows = {}
    for name, method in example.METHODS.items():
        rows[name] = [step(method)]
        if method is not example.dp_sgd_by_layer:  # jax-privacy clips only the whole gradient.
            tried = {chunk: step(by_jax_privacy(method, chunk)) for chunk in CHUNKS}
            rows[name].append(tried[timing.fastest(tried)])
    timing.race([candidate for pair in rows.values() for candidate in pair], 4)
    for name, candidates in rows.items():
        row(name, *[*(f"{x.ms:.1f} ({x.mib:.0f})" for x in candidates), ""][:2])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epsilon", type=float, default=3.0)
    parser.add_argument("--only", choices=("accuracy", "time"))
    arguments = parser.parse_args()
    try:
        parts = idx.read_folder(arguments.data)
    except DataError as error:
        parser.exit(1, f"{error}\n")
    train, test = (
        (images.reshape(len(images), -1) / np.float32(127.5) - 1, np.int32(labels))
        for images, labels in parts
    )
    noise = example.noise_for(arguments.epsilon, STEPS, BATCH_SIZE, len(train[0]) - VALIDATION)
    print(f"epsilon {arguments.epsilon:g} at delta {example.DELTA:g}: noise multiplier {noise:.2f}")
    run = example.Run(STEPS, BATCH_SIZE, noise, LEARNING_RATES[0])
    if arguments.only != "time":
        accuracies(train, test, run)
    if arguments.only != "accuracy":
        step_times(train, run)


if __name__ == "__main__":
    main()
