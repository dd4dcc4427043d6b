"""Runs every check and gathers the findings."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_sam._base import checks, models
from optax_sam._base.devices import Devices
from optax_sam._base.trees import PyTree
from optax_sam._diagnostics import chains, dataflow, flat_loss, values
from optax_sam._diagnostics.report import Diagnosis
from optax_sam._loss import batch as batches
from optax_sam._loss import bound, finding, refusals
from optax_sam._loss.call import BatchArgnums, Call, batch_slots, candidates
from optax_sam._loss.settings import Reduction, Settings

_INDEPENDENCE = "Whether the examples are independent"
_WHILE_LOOP = (
    "jax.grad cannot differentiate this loss: the parameters pass through a while_loop, or a "
    "fori_loop with traced bounds. Use jax.lax.scan, or bounds that are Python ints."
)


def diagnose(
    loss_fn: Callable[..., Any],
    params: Any,
    *args: Any,
    rho: float = 0.05,
    batch_argnums: BatchArgnums = None,
    reduction: Reduction = None,
    wrt: Any = None,
    optimizer: optax.GradientTransformation | optax.MultiSteps | None = None,
    **kwargs: Any,
) -> Diagnosis:
    """Finds gradients that do not flow, and faults that would make SAM silently wrong.

    Where a loss does not depend on a parameter, JAX returns zeros and says nothing. This names
    the leaves that are disconnected (from the traced program, so for every input), or whose
    gradient is zero or not finite (on these arguments). It also warns of an `(n, 1)` prediction
    broadcast against an `(n,)` target, examples that are not independent, and parameters too
    coarse to hold the perturbation. Given the optimizer, it finds a chain that climbs, a later
    transformation that drops SAM's gradient, a guard such as clipping that SAM's term gets past,
    and a privacy mechanism whose guarantee `sam` voids.

    Call it once before training, outside `jax.jit`. It compiles the gradient and the optimizer's
    update, and evaluates each a few times.

    Args:
        loss_fn: Called as `loss_fn(params, *args, **kwargs)`, and traced as by `jax.jit`. Returns
            a scalar loss or `(loss, aux)`.
        params: Any pytree, or an NNX model, which is left unchanged. Only floating and complex
            leaves are examined.
        *args: The other arguments of `loss_fn`, with a real batch of two or more examples.
        rho: The radius of SAM's Euclidean ball, for the check of precision.
        batch_argnums: The argument or arguments whose leading axis runs over the examples,
            counting `params` as 0. By default they are found as for the per-example functions. If
            those would refuse the call, a note says why, and the likely batch is checked.
        reduction: As for `sam`. It is your word that the examples are independent, so that is not
            checked.
        wrt: For an NNX model, the variables that are trained. `None` means `nnx.Param`.
        optimizer: The whole Optax chain, to take trial steps with from its first state.
        **kwargs: The keyword arguments of `loss_fn`.

    Returns:
        A `Diagnosis`. Print it, or test its `ok`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax_sam
        >>> def loss_fn(params, x):
        ...     return jnp.mean((x @ params["w"]) ** 2)  # The bias is forgotten.
        >>> params = {"w": jnp.ones(2), "b": jnp.zeros(())}
        >>> report = optax_sam.diagnose(loss_fn, params, jnp.eye(2))
        >>> report.ok, report.disconnected, report.reasons
        (False, ["['b']"], {"['b']": 'unused'})
    """
    settings = Settings.of(loss_fn, has_aux=None, batch_argnums=batch_argnums, reduction=reduction)
    checks.number("rho", rho, "rho=0.05")
    optimizer = None if optimizer is None else checks.optimizer(optimizer)
    call = flat_loss.call_of("diagnose", loss_fn, models.split(params, wrt), args, kwargs)
    # An accelerator's fast matrix products would blur the check of precision.
    with jax.default_matmul_precision("highest"):
        return _examine(call, settings, float(rho), optimizer)


def _examine(call: Call, settings: Settings, rho: float, optimizer: Any) -> Diagnosis:
    report = Diagnosis()
    batches.require_numbers(call.arrays_beside(()))
    call = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, call)
    if settings.reduction is None:
        batch = _check_examples(call, settings, report)
    else:
        slots = batch_slots(call, settings.batch_argnums) if candidates(call) else ()
        batch = list(call.named(slots).values())
        report.skipped.append(f"{_INDEPENDENCE}: reduction says so.")
    loss = flat_loss.flatten(call)
    backward = flat_loss.differentiate(loss)
    reasons = dataflow.disconnected(loss, backward)
    # A wrong broadcast mixes the examples, so its warning replaces the one about independence.
    report.warnings = dataflow.broadcasts(loss) or report.warnings
    if loss.untrainable:
        report.skipped.append(f"Leaves that are not floating: {', '.join(loss.untrainable)}.")

    zero, non_finite = list[int](), list[int]()
    if backward is None:
        report.warnings.append(_WHILE_LOOP)
        report.skipped.append("The checks that need a gradient: jax.grad fails on this loss.")
    else:
        value, grads = backward.value_and_grad(loss.params, loss.data)
        zero, non_finite = values.check(loss, backward, value, grads, rho, report)
        # A custom_vjp that ignores its cotangent looks disconnected, yet may give a gradient.
        reasons = {i: reason for i, reason in reasons.items() if i in zero}
        zero = [i for i in zero if i not in reasons]
        if optimizer is not None:
            chains.check(optimizer, loss, value, grads, batch, report)

    report.reasons = {loss.paths[i]: why for i, why in reasons.items() if loss.params[i].size}
    report.zero, report.non_finite = ([loss.paths[i] for i in x] for x in (zero, non_finite))
    return report


def _check_examples(call: Call, settings: Settings, report: Diagnosis) -> list[PyTree]:
    """Reports any obstacle to cutting the batch. Returns the arguments that seem to hold it."""
    loss = bound.bind(call, settings, Devices(), cuts=False)
    try:
        if candidates(call):
            finding.examine(bound.bind(call, settings, Devices()), per_example=True)
    except (TypeError, ValueError) as error:
        report.notes.append(
            "m, microbatch_size, ascent_stride and the per-example functions refuse this call, "
            f"although SAM on the whole batch takes it: {error}"
        )
    loss, analysis = finding.likely_batch(loss, choose=settings.batch_argnums is None)
    if analysis is None:
        report.skipped.append(f"{_INDEPENDENCE}: no argument looks like a batch of any size.")
    else:
        try:
            refusals.require_independent(loss, analysis)
        except ValueError as error:
            report.warnings.append(
                f"The examples along the leading axis of {' and '.join(call.named(loss.slots))} "
                "are not independent. SAM on the whole batch is sound, with or without a stride, "
                f"but per-example gradients are refused: {error}"
            )
    return list(call.named(loss.slots).values())
