"""Which examples `diagnose` checks, checks that cannot be made, and factors at zero."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental import sparse

import optax_sam
from optax_sam import diagnose

N = 6  # The batch size, and on purpose every width too.
RNG = np.random.default_rng(0)
X, W, Y = (RNG.normal(size=shape).astype("f") for shape in [(N, N), (N, N), N])
KEY = jax.random.key(0)


def errors(w, x, y):
    return (x @ w - y[:, None]) ** 2


def mean_loss(w, x, y):
    return errors(w, x, y).mean()


def headline(report):
    return str(report).splitlines()[0]


@pytest.mark.parametrize(
    ("loss_fn", "args"),
    [
        (mean_loss, (X, Y)),
        (lambda w, x, key: jnp.mean(x @ w), (X, jax.random.PRNGKey(0))),
        (
            lambda w, x, table, y: mean_loss(w, x + table[y.astype(int) % N], y),
            (X, jnp.array(W), Y),
        ),
    ],
    ids=["x and y", "raw key", "table as long as the batch"],
)
def test_a_call_that_splitting_refuses_gets_that_error_as_a_note(loss_fn, args):
    report = diagnose(loss_fn, W, *args, rho=0)
    with pytest.raises((TypeError, ValueError)) as refusal:
        optax_sam.per_example_grad_norms(loss_fn)(W, *args)
    (note,) = report.notes
    assert str(refusal.value) in note
    assert report.ok and not report.skipped, report
    assert headline(report) == "Diagnosis: ok, with notes"
    assert "Note:\n  m, microbatch_size" in str(report)


def test_targets_are_exchanged_with_their_inputs():
    report = diagnose(lambda w, x, y: mean_loss(w, x, y - y.mean()), W, X, y=Y, rho=0)
    assert "not independent" in report.warnings[0]
    assert "argument 1 and y" in report.warnings[0]


def test_a_batch_by_keyword_with_a_scalar_in_it():
    def loss_fn(w, key, batch):
        return batch["factor"] * mean_loss(w, batch["x"], batch["y"])

    report = diagnose(loss_fn, W, batch={"x": X, "y": Y, "factor": np.float32(2)}, key=KEY, rho=0)
    assert str(report) == "Diagnosis: ok"


def test_the_batch_is_found_behind_an_equinox_state():
    model, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(N, "batch", mode="batch")

    def loss_fn(model, state, x, y):
        out, state = jax.vmap(model, (0, None), (0, None), "batch")(x, state)
        return mean_loss(W, out, y), state

    report = diagnose(loss_fn, model, state, X, Y, rho=0)
    (warning,) = report.warnings
    assert "not independent" in warning and "argument 2 and argument 3" in warning
    assert "batch_argnums=(2, 3)" in report.notes[0]


def test_a_sparse_batch_is_not_shuffled_by_its_entries():
    x = sparse.BCOO((X[0], np.int32([[i, i // 2] for i in range(N)])), shape=(N, N))
    report = diagnose(lambda w, x: jnp.mean(jnp.sin(x @ w)), W, x, rho=0)
    assert report.ok
    assert report.skipped and "BCOO" in report.notes[0]
    assert headline(report) == "Diagnosis: no fault found, but not everything was checked"


def test_a_string_array_is_named():
    with pytest.raises(TypeError, match=r"argument 1\['name'\] is an array of <U1"):
        diagnose(lambda w, b: jnp.mean(b["x"] @ w), W, {"x": X, "name": np.array(list("abcdef"))})


def test_a_sum_is_no_fault():
    report = diagnose(lambda *a: errors(*a).sum(), W, X, Y, batch_argnums=(1, 2), rho=0)
    assert str(report) == "Diagnosis: ok"


def test_a_loss_for_one_size_of_batch_is_not_said_to_be_independent():
    report = diagnose(lambda w, x: errors(w, x, Y).sum(), W, X, rho=0)
    assert "any size" in report.skipped[0] and "closure" in report.notes[0]


def test_a_fresh_lora_model_is_ok():
    model = nnx.LoRALinear(N, N, lora_rank=2, rngs=nnx.Rngs(0), kernel_init=lambda *_: W)
    report = diagnose(lambda model, x: jnp.mean(jnp.sin(model(x))), model, X, rho=0)
    assert report.ok and "['lora_a']" in report.notes[0]


@pytest.mark.parametrize(
    ("changes", "zero"),
    [({}, []), ({"a": 0 * W}, ["a", "b"]), ({"shift": Y - 100}, ["a", "b", "shift"])],
    ids=["two factors in a row", "both factors at zero", "dead ReLUs"],
)
def test_only_leaves_that_a_step_does_not_wake_are_zero(changes, zero):
    def loss_fn(p, x):
        hidden = jax.nn.relu(x + x @ p["a"] @ p["b"] + p["shift"])
        return jnp.mean(((x + hidden) @ p["head"] - 1) ** 2)

    params = {"a": W, "b": 0 * W, "shift": Y, "head": 0 * Y, **changes}
    assert diagnose(loss_fn, params, X, rho=0).zero == [f"['{name}']" for name in zero]


def test_another_error_of_the_backward_pass_is_not_blamed_on_a_loop():
    @jax.custom_jvp
    def broken(x):
        return x

    @broken.defjvp
    def rule(primals, tangents):
        raise ValueError("a message that happens to say while_loop")

    with pytest.raises(ValueError, match="happens to say"):
        diagnose(broken, 1.0)
