"""Per-example work on a sharded decoder waits, sends and stores no more than hand-written code.

XLA partitions a program alike for any device, so the counts are asserted on CPU devices, with an
accelerator's plan. Where JAX's CUDA plugin is installed, they are asserted for H100s too.
"""

import contextlib
import importlib.util

import jax
import llama
import numpy as np
import pytest
from accelerator import counts, h100, models
from helpers.compare import assert_close

import optax_sam
from optax_sam._base import hardware

CONFIG = llama.Config(1024, 256, 512, layers=4, heads=4, kv_heads=2, dtype="bfloat16")
MODEL = models.Decoder(CONFIG, (16, 32))
no_plugin = pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda13_plugin"), reason="It needs JAX's CUDA plugin."
)
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("task", ["norms", "clipped", "m=1"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("h100", marks=no_plugin)])
def test_the_counts_are_near_those_of_hand_written_code(device, task):
    if device == "h100":  # The plan must follow from the arguments alone.
        mesh, planned = h100.mesh(4), contextlib.nullcontext()
    else:
        mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), ("fsdp",))
        planned = hardware.accelerator(60 * hardware.GIB)
    with planned:
        ours, by_hand = (counts.cost(MODEL, mesh, task, way, 1e4) for way in ("library", "by hand"))
    assert ours.waits - by_hand.waits == 1
    assert 0 < ours.sent <= 1.25 * by_hand.sent
    assert ours.temporary <= 1.5 * by_hand.temporary


def test_the_hand_written_code_computes_what_the_library_does():
    model = models.Decoder(llama.Config(96, 32, 48, layers=2, heads=2, kv_heads=1), (3, 6))
    loss_fn, *args = model.problem()
    ours = {
        "norms": optax_sam.per_example_grad_norms(loss_fn),
        "clipped": optax_sam.clipped_grad_sum(loss_fn, 1.0),
        "m=1": optax_sam.sam_grad(loss_fn, 0.05, m=1),
    }
    for task, fn in ours.items():
        assert_close(jax.jit(fn)(*args), jax.jit(model.by_hand(task))(*args), 2e-5)
