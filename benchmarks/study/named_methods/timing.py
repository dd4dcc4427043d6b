"""The time of each method's step, relative to Adam's. Needs an idle machine."""

import dataclasses
import time

import jax
import numpy as np

from ..data import idx
from .methods import METHODS, SAM_FAMILY
from .training import MODELS, Trainer, draw_split

ROUNDS = 15
# Whole periods of the periodic methods, and late_sam's two halves.
STEPS_PER_ROUND = 20


def step_seconds(study, names):
    """Median seconds per step. The methods take turns, so that a drift in speed hits all alike."""
    train_size = STEPS_PER_ROUND * study.settings.batch_size
    settings = dataclasses.replace(
        study.settings, epochs=1, train_size=train_size, validation_size=0
    )
    pool, _ = idx.read_folder(study.data)
    examples = jax.device_put(draw_split(pool, settings, noise=0.0, seed=0)[0])
    rng = np.random.default_rng(0)
    trainers = {
        name: Trainer(MODELS[study.model], METHODS[name], settings)
        for name in ["adam", *(name for name in names if name in SAM_FAMILY)]
    }

    def measure(name):
        trainer, value = trainers[name], METHODS[name].first_guess[0]
        params, state = jax.block_until_ready(trainer.start(value, 0, examples))
        began = time.perf_counter()
        jax.block_until_ready(trainer.epoch(value, params, state, examples, rng))
        return (time.perf_counter() - began) / STEPS_PER_ROUND

    _compiling, *rounds = [{name: measure(name) for name in trainers} for _ in range(1 + ROUNDS)]
    return {name: float(np.median([times[name] for times in rounds])) for name in trainers}
