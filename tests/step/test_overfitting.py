"""What the steered radius takes for overfitting, on made-up curves of the two losses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from optax_sam._step import overfitting

STEPS = 2000
TIME = np.linspace(0, 1, STEPS)
LEARNING = 1 + 1.5 * np.exp(-8 * TIME)
# From the middle on, the training loss falls by 40% more, and the validation loss does not.
MEMORISING = LEARNING * np.minimum(1, 1.4 - 0.8 * TIME)
# The radius is at a fifth of its largest at the first, and at its largest at the second.
SLIGHT, FULL = 0.045, 0.24
EVERY = pytest.mark.parametrize("every", [1, 25, 200])


@jax.jit
def _scan(training, validation):
    def step(losses, pair):
        losses = overfitting.update(losses, *pair)
        return losses, overfitting.excess(losses)

    return jax.lax.scan(step, overfitting.init(jnp.float32), (training, validation))[1]


def excess(training, validation, every):
    held = np.where(np.arange(STEPS) < every, np.nan, np.repeat(validation[::every], every))
    return np.asarray(_scan(np.float32(training), np.float32(held)))


def noisy(curve, size, seed=0):
    return curve * np.exp(size * np.random.default_rng(seed).normal(size=STEPS))


def replaced(curve, where, value):
    curve = curve.copy()
    curve[where] = value
    return curve


OFFSETS = {
    "none": lambda t, v: (t, v),
    "dropout": lambda t, v: (1.4 * t, v),
    "cleaner labels": lambda t, v: (t + 0.4, 0.5 * v),
    "harder validation data": lambda t, v: (t, 2 * v + 0.5),
    "a penalty": lambda t, v: (t + 0.2, v),
    "a penalty that decays": lambda t, v: (t + 0.5 * np.exp(-8 * TIME), v),
    "tiny": lambda t, v: (1e-20 * t, 1e-20 * v),
    "huge": lambda t, v: (1e30 * t, 1e30 * v),
    "crossing zero": lambda t, v: (t - 1.7, v - 1.6),
    "ending at zero": lambda t, v: (t - 1.1, v - 1.1),
}


@EVERY
@pytest.mark.parametrize("offset", OFFSETS)
def test_an_offset_is_not_overfitting_and_does_not_hide_it(offset, every):
    # Until it is negative, a loss that nears zero looks like one that has fitted its data.
    start = STEPS // 8 if offset == "crossing zero" else 0
    assert excess(*OFFSETS[offset](LEARNING, LEARNING), every)[start:].max() == 0
    found = excess(*OFFSETS[offset](MEMORISING, LEARNING), every)
    assert found[start : STEPS // 2].max() == 0
    assert found[-1] > 0.12


@EVERY
def test_the_excess_is_the_fall_that_validation_did_not_share(every):
    training = np.interp(TIME, [0, 0.3, 0.4, 0.7], [3, 2, 2, 1])
    validation = np.interp(TIME, [0, 0.3, 0.4, 0.7], [3, 2, 2, 1.9]) + 1e-4 * TIME
    expected = (2 - 1) / 1.5 - 2 * (2 - 1.9) / 1.95 - 0.01
    assert excess(training, validation, every)[-1] == pytest.approx(expected, abs=0.03)


@EVERY
def test_a_rising_validation_loss_counts_when_the_training_loss_has_a_floor(every):
    assert excess(noisy(LEARNING, 0.1), LEARNING * (1 + TIME**3), every)[-1] > FULL


@pytest.mark.parametrize(("every", "size"), [(1, 0.2), (25, 0.05), (200, 0.02)])
@pytest.mark.parametrize("seed", range(4))
def test_noise_is_not_overfitting_and_does_not_hide_it(every, size, seed):
    validation = noisy(LEARNING, size, seed)
    assert excess(noisy(LEARNING, 0.2, seed + 9), validation, every).mean() < SLIGHT / 3
    assert excess(noisy(MEMORISING, 0.2, seed + 9), validation, every)[-200:].mean() > 0.15


@EVERY
@pytest.mark.parametrize("step", [400, 1400])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 0.0, 1e30])
def test_one_wild_validation_loss_leaves_no_mark(value, step, every):
    validation = replaced(LEARNING, step, value)
    found = excess(LEARNING, validation, every)
    assert found.max() < 2 * SLIGHT
    assert found[step + 2 * every :].max() < SLIGHT / 2
    assert excess(MEMORISING, validation, every)[-1] > 0.15


@EVERY
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e4])
def test_one_wild_training_loss_leaves_no_mark(value, every):
    assert excess(replaced(LEARNING, 599, value), LEARNING, every).max() < SLIGHT
    assert excess(replaced(MEMORISING, 599, value), LEARNING, every)[-1] > FULL


@pytest.mark.parametrize("stand_in", [0.0, 1.0, 1e9, np.inf])
def test_a_stand_in_before_the_first_validation_is_ignored(stand_in):
    held = replaced(np.repeat(LEARNING[::200], 200), slice(200), stand_in)
    assert _scan(np.float32(LEARNING), np.float32(held)).max() == 0


def test_a_training_loss_that_goes_back_up_ends_it_before_the_next_validation():
    found = excess(replaced(MEMORISING, slice(1810, None), 2.3), LEARNING, 200)
    assert found[1809] > FULL
    assert found[1830:].max() == 0
