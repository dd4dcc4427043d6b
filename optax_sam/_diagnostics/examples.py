"""Says what the functions that cut the batch would make of a call."""

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base.devices import Devices
from optax_sam._base.trees import PyTree
from optax_sam._diagnostics.report import Findings
from optax_sam._loss import batch as batches
from optax_sam._loss import bound, finding, refusals
from optax_sam._loss.call import BatchArgnums, Call, candidates
from optax_sam._loss.settings import Settings

_CHECK = "Whether the examples are independent"


def check(call: Call, batch_argnums: BatchArgnums, findings: Findings) -> list[PyTree]:
    """Adds its findings, and returns the arguments that seem to be the batch."""
    batches.require_numbers(call.arrays_beside(()))
    call = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, call)
    settings = Settings("diagnose", call.fn, None, batch_argnums)
    loss = bound.bind(call, settings, Devices(), cuts=False)
    try:
        if candidates(call):
            finding.examine(bound.bind(call, settings, Devices()), each=True)
    except (TypeError, ValueError) as error:
        findings.notes.append(
            "m, microbatch_size, ascent_stride and the per-example functions refuse this call, "
            f"although SAM on the whole batch takes it: {error}"
        )
    loss, analysis = finding.likely_batch(loss, choose=batch_argnums is None)
    if analysis is None:
        findings.skipped.append(f"{_CHECK}: no argument looks like a batch of any size.")
    else:
        try:
            refusals.require_independent(loss, analysis)
        except ValueError as error:
            findings.warnings.append(
                f"The examples along the leading axis of {' and '.join(call.named(loss.slots))} "
                "are not independent. SAM on the whole batch is sound, with or without a stride, "
                f"but per-example gradients are refused: {error}"
            )
    return list(call.named(loss.slots).values())
