"""What the steered radius takes for overfitting, on made-up curves of the two losses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_sam
from optax_sam._step import steering

STEPS = 2000
TIME = np.linspace(0, 1, STEPS)
LEARNING = 1 + 1.5 * np.exp(-8 * TIME)
# From the middle on, the training loss falls by 20% more, and the validation loss does not.
MEMORISING = LEARNING * np.minimum(1, 1.2 - 0.4 * TIME)
EVERY = pytest.mark.parametrize("every", [1, 25, 200])


@jax.jit
def _scan(training, validation):
    def step(carry, pair):
        losses = steering.with_step(carry[0], *pair)
        angle = steering.angle_for(losses, carry[1] > 0)
        return (losses, angle), jnp.degrees(angle)

    first = optax_sam.sam("validation").init(jnp.ones(1, "float32")).sam_radius.sam_losses
    return jax.lax.scan(step, (first, jnp.float32(0)), (training, validation))[1]


def degrees(training, validation, every):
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
    "a penalty that decays": lambda t, v: (t + 0.3 * np.exp(-8 * TIME), v),
    "tiny": lambda t, v: (1e-20 * t, 1e-20 * v),
    "huge": lambda t, v: (1e30 * t, 1e30 * v),
    "crossing zero": lambda t, v: (t - 1.7, v - 1.6),
    "ending at zero": lambda t, v: (t - 1.1, v - 1.1),
}


@EVERY
@pytest.mark.parametrize("offset", OFFSETS)
def test_an_offset_is_not_overfitting_and_does_not_hide_it(offset, every):
    # Until it is negative, a loss that nears zero looks like one that has fitted its data.
    start = STEPS // 4 if offset == "crossing zero" else 0
    assert degrees(*OFFSETS[offset](LEARNING, LEARNING), every)[start:].max() == 0
    found = degrees(*OFFSETS[offset](MEMORISING, LEARNING), every)
    assert found[start : STEPS // 2].max() == 0
    assert found[-1] > 25.9


@pytest.mark.parametrize(
    ("left", "fall", "expected"),
    [
        (0.02, 1.25, 28),
        (0.06, 1.05, 15.5),
        (0.1, 1.05, 3),
        (0.275, 1.05, 21.5),
        (0.45, 1.25, 40),
        (0.45, 1.155, 33),
        (0.45, 1.05, 26),
        (0.78, 1.25, 28),
    ],
)
def test_the_angle_follows_the_share_of_the_first_loss_that_is_left_and_the_unpaid_fall(
    left, fall, expected
):
    """The losses keep step down to `fall` times that share, and the training loss goes on alone."""
    times = [0, 0.01, 0.2, 0.5, 0.6]
    validation = np.exp(np.interp(TIME, times, np.log([1, 1, *[fall * left] * 3])))
    training = validation * np.interp(TIME, times, [1, 1, 1, 1, fall**-2])
    assert degrees(7 * training, validation * (1 - 1e-4 * TIME), 25)[-1] == pytest.approx(
        expected, abs=1
    )


@EVERY
def test_a_validation_loss_that_keeps_rising_counts_when_the_training_loss_has_a_floor(every):
    assert degrees(LEARNING, LEARNING * (1 + TIME**3 / 2), every)[-1] > 10


@pytest.mark.parametrize(("every", "size"), [(1, 0.05), (25, 0.02), (200, 0.02)])
def test_noise_is_not_overfitting_and_does_not_hide_it(every, size):
    def mean(training, steps):
        runs = [(noisy(training, 0.1, seed + 99), noisy(LEARNING, size, seed)) for seed in range(8)]
        return np.mean([degrees(*run, every)[steps] for run in runs])

    assert mean(LEARNING, slice(None)) < 6
    assert mean(MEMORISING, slice(-200, None)) > 23


@pytest.mark.parametrize("every", [1, 25, 100])
@pytest.mark.parametrize("training", [LEARNING, MEMORISING], ids=["learning", "memorising"])
def test_a_lasting_shift_is_forgotten_within_five_validations(training, every):
    expected = degrees(training, LEARNING, every)
    for step in (400, 700, 1400):
        for factor, term in [(0.01, 0), (0.5, 0), (0.75, 0), (1.3, 0), (100, 0), (1, 0.5)]:
            shifted = replaced(LEARNING, slice(step, None), factor * LEARNING[step:] + term)
            later = slice(step + 5 * every, None)
            assert np.abs(degrees(training, shifted, every) - expected)[later].mean() < 3


@EVERY
@pytest.mark.parametrize("step", [400, 1400])
def test_one_wild_validation_loss_leaves_no_mark(step, every):
    for value in (np.nan, np.inf, -np.inf, 0.0, 1e30):
        validation = replaced(LEARNING, step, value)
        assert degrees(LEARNING, validation, every).max() == 0
        assert degrees(MEMORISING, validation, every)[-1] > 25.9


@EVERY
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e4])
def test_one_wild_training_loss_leaves_no_mark(value, every):
    assert degrees(replaced(LEARNING, 599, value), LEARNING, every).max() == 0
    assert degrees(replaced(MEMORISING, 599, value), LEARNING, every)[-1] > 25.9


@pytest.mark.parametrize("stand_in", [0.0, 1.0, 1e9, np.inf])
def test_a_stand_in_before_the_first_validation_is_ignored(stand_in):
    held = replaced(np.repeat(LEARNING[::200], 200), slice(200), stand_in)
    assert _scan(np.float32(LEARNING), np.float32(held)).max() == 0


def test_a_training_loss_that_goes_back_up_ends_it_before_the_next_validation():
    found = degrees(replaced(MEMORISING, slice(1810, None), 2.3), LEARNING, 200)
    assert found[1809] > 25.9
    assert found[1830:].max() == 0
