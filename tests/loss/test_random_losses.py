"""A random loss that is cut gives the whole batch's result, or is refused."""

import dataclasses

import jax
import pytest
from helpers import random_losses
from helpers.compare import assert_leaves_close
from helpers.interpreter import interpret

import optax_sam


@pytest.mark.parametrize(
    "seeds", [range(8), pytest.param(range(8, 125), marks=pytest.mark.slow)], ids=str
)
def test_no_program_is_wrong_and_few_independent_ones_are_refused(seeds):
    programs = map(random_losses.generate, seeds)
    verdicts = [(program, random_losses.check(program)) for program in programs]
    faults = [f"{p}\n  {v}" for p, v in verdicts if v.outcome in ("wrong", "crashed")]
    assert not faults, "\n".join(faults)
    readable = [(p, v) for p, v in verdicts if p.independent and not p.reduces_in_a_custom_rule]
    refused = [f"{p}\n  {v}" for p, v in readable if v.outcome == "refused"]
    assert len(refused) <= 0.05 * len(readable), "\n".join(refused)


@pytest.mark.parametrize(
    ("fault", "outcome"),
    [(lambda g: 1.001 * g, "wrong"), (lambda g: g * float("nan"), "wrong"), (int, "crashed")],
)
def test_the_check_notices_a_fault(monkeypatch, fault, outcome):
    def faulty(loss_fn, rho, **options):
        def value_and_grad(params, batch):
            value, grads = jax.value_and_grad(loss_fn)(params, batch)
            return value, grads | {"head": fault(grads["head"])}

        return value_and_grad

    monkeypatch.setattr(optax_sam, "sam_value_and_grad", faulty)
    program = random_losses.generate(2)
    cut = random_losses.Cut("microbatch_size", program.cut.examples, 2, 0.0, False)
    assert random_losses.check(dataclasses.replace(program, cut=cut)).outcome == outcome


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3, 8))
def test_the_interpreter_agrees_with_xla(seed, x64):
    program = random_losses.generate(seed)
    fn, args = jax.value_and_grad(program.loss_fn, has_aux=True), (program.params, program.batch)
    assert_leaves_close(interpret(fn, *args), jax.jit(fn)(*args), 1e-6)
