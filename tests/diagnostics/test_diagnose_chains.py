"""Each wrong chain is named, and no right one draws a warning."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import long_tail
from jax_privacy import noise_addition
from optax import MultiSteps, adam, chain, sgd

import optax_sam
from optax_sam import diagnose, sam

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(4, 3)).astype("f"), RNG.normal(size=(3, 2)).astype("f")
PARAMS = {"b": np.float32([0.5, -1]), "w": W}
ONLY_W, LABELS = {"b": False, "w": True}, {"b": "b", "w": "w"}
WARM_UP = optax.linear_schedule(0.0, 1e-3, 1000)
CLIMBS, DROPPED, GETS_PAST = "The chain climbs the loss:", "dropped later", "is added after"
NOT_PRIVATE = "privacy.clipped_grad(optax_sam.sam_loss(loss_fn)"
AGGREGATE = optax.contrib.differentially_private_aggregate(1.0, 1.0, 0)
GAUSSIAN = noise_addition.gaussian_privatizer(stddev=1.0, prng_key=0)
BANDED = noise_addition.matrix_factorization_privatizer(np.tri(4), stddev=1.0, prng_key=0)


@jax.jit
def loss_fn(params, batch):
    return jnp.mean(jnp.sin(batch @ params["w"] + params["b"]) ** 2)


def examine(optimizer):
    return diagnose(loss_fn, PARAMS, X, rho=0, optimizer=optimizer)


def plain_gradient_for(name):
    def update(updates, state, params, *, grad, **_):
        return {**updates, name: grad[name]}, state

    return optax.GradientTransformationExtraArgs(lambda _: (), update)


def delay():
    return optax.GradientTransformation(optax.tree.zeros_like, lambda new, old, _: (old, new))


WRONG = {
    "sam alone": (sam(), CLIMBS),
    "the optimizer first": (chain(adam(1e-3), sam("auto")), CLIMBS),
    "two optimizers": (chain(sam(), adam(1e-3), MultiSteps(sgd(WARM_UP), 3)), CLIMBS),
    "climbs under decay and noise": (
        chain(sam(), optax.add_decayed_weights(-1e3), optax.add_noise(1e4, 0.0, 0)),
        CLIMBS,
    ),
    "a leaf passes by": (
        chain(sam(), optax.masked(adam(1.0), ONLY_W)),
        "climbs the loss in params['b'],",
    ),
    "guarded outside": (optax.apply_if_finite(chain(sam(), sgd(0.1)), 3), "apply_if_finite is"),
    "zeroed": (chain(sam(), optax.apply_if_finite(optax.set_to_zero(), 3)), DROPPED),
    "scaled by zero": (chain(sam(), optax.scale(0.0), optax.adamw(1e-3)), DROPPED),
    "replaced": (
        chain(sam(), optax_sam.gauss_newton(lambda p, x: (x @ p["w"] + p["b"])[0], 0.1), sgd(0.1)),
        DROPPED,
    ),
    "one leaf replaced": (chain(sam(), plain_gradient_for("w"), sgd(0.1)), "for params['w']."),
    "privacy": (chain(AGGREGATE, sam(), sgd(0.1)), NOT_PRIVATE),
    "privacy after": (chain(sam(), optax.contrib.dpsgd(0.1, 1.0, 1.0, 0)), NOT_PRIVATE),
    "jax-privacy": (chain(sam(), GAUSSIAN, sgd(0.1)), NOT_PRIVATE),
    "jax-privacy before": (chain(GAUSSIAN, sam(), sgd(0.1)), NOT_PRIVATE),
    "jax-privacy, accumulated": (chain(sam(), MultiSteps(chain(BANDED, sgd(0.1)), 2)), NOT_PRIVATE),
    "not finite": (chain(sam(), sgd(lambda step: 1 / step)), "not finite"),
}


@long_tail.parametrize(
    "case",
    WRONG,
    quick=[
        "the optimizer first",
        "a leaf passes by",
        "guarded outside",
        "zeroed",
        "privacy",
        "jax-privacy",
    ],
)
def test_a_wrong_chain_is_named(case):
    optimizer, *phrases = WRONG[case]
    report = examine(optimizer)
    assert len(report.warnings) == len(phrases), report
    assert all(map(str.__contains__, report.warnings, phrases)), report


def injected(rho, learning_rate):
    return chain(sam(rho), optax.adamw(learning_rate))


RIGHT = {
    "auto": chain(optax.identity(), sam("auto", ascent_stride=2), adam(1e-3)),
    "history": chain(optax_sam.momentum_sam("auto", decay=0.9), sgd(0.1, 0.9, nesterov=True)),
    "accumulation and warm-up": chain(sam(), MultiSteps(adam(WARM_UP), 16)),
    "injected": optax.inject_hyperparams(injected)(0.1, WARM_UP),
    "if finite": chain(sam(), optax.apply_if_finite(sgd(0.1), 3)),
    "partition": chain(
        sam(mask=ONLY_W), optax.multi_transform({"b": optax.set_to_zero(), "w": sgd(0.1)}, LABELS)
    ),
    "masked decay that outweighs the gradient": chain(
        sam(),
        optax.masked(optax.add_decayed_weights(-1e3), ONLY_W),
        optax.clip_by_global_norm(1.0),
        sgd(0.1),
    ),
    "line search": chain(sam(), sgd(1.0), optax.scale_by_backtracking_linesearch(3)),
    "plateau": chain(sam(), adam(1e-3), optax.contrib.reduce_on_plateau()),
    "schedule-free": chain(sam(), optax.contrib.schedule_free_sgd(0.1, warmup_steps=10)),
    "a step late": chain(sam(), delay(), sgd(0.1)),
}


@long_tail.parametrize("case", RIGHT, quick=["accumulation and warm-up", "partition"])
def test_a_right_chain_is_ok(case):
    assert str(examine(RIGHT[case])) == "Diagnosis: ok"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "note"),
    [
        (sgd(0.1), "No sam in"),
        (MultiSteps(chain(sam(), sgd(0.1)), 4), GETS_PAST),
        (chain(optax.clip_by_global_norm(1e9), sam(m=2), sgd(0.1)), GETS_PAST),
        (chain(sam(), optax.selective_transform(sgd(0.1), freeze_mask=ONLY_W)), "params['w'], but"),
        (chain(sam(), optax.add_noise(1e4, 0.0, 0), optax.lion(1e-3)), "there for privacy"),
        (chain(GAUSSIAN, sgd(0.1)), "No sam in"),
        (chain(AGGREGATE, sgd(0.1)), "No sam in"),
    ],
    ids=["no sam", "accumulated", "clipped", "frozen", "noise", "jax-privacy", "privacy"],
)
def test_what_may_be_meant_is_a_note(optimizer, note):
    report = examine(optimizer)
    assert report.ok and len(report.notes) == 1 and note in report.notes[0], report


@pytest.mark.slow
def test_models_and_complex_parameters():
    linear = nnx.Linear(3, 1, rngs=nnx.Rngs(0), kernel_init=nnx.initializers.ones)
    mixed = [eqx.nn.Lambda(jnp.tanh), eqx.nn.PReLU(), np.int32(2)]
    for fn, params in [
        (lambda model: model(X).mean(), linear),
        (lambda parts: parts[0](parts[1](X)).mean() * parts[2], mixed),
        (lambda z: z.imag, np.complex64(1j)),
    ]:
        assert diagnose(fn, params, rho=0, optimizer=chain(sam(), sgd(0.1))).ok


def test_a_chain_that_cannot_be_tried_is_not_passed():
    report = diagnose(lambda w: 0 * w, 1.0, optimizer=sam())
    assert report.incomplete and any("The optimizer: " in text for text in report.skipped)
    with pytest.raises(TypeError, match="optimizer must be an Optax transformation"):
        examine(adam)


@pytest.mark.slow
@pytest.mark.parametrize("as_array", [np.asarray, jnp.asarray])
def test_an_update_made_from_the_batch_alone_drops_sam_s_gradient(as_array):
    def update(updates, state, params, *, batch, value_fn, value, grad):
        return {**updates, "b": batch[0, :2]}, state

    tx = chain(sam(), optax.GradientTransformationExtraArgs(lambda _: (), update), sgd(0.1))
    report = diagnose(loss_fn, PARAMS, as_array(X), rho=0, optimizer=tx)
    assert f"{DROPPED} in the chain for params['b']" in " ".join(report.warnings)
