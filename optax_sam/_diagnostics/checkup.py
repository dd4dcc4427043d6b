"""Runs every check and gathers the findings."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from optax_sam._base import checks
from optax_sam._diagnostics import (
    broadcasting,
    chains,
    connectivity,
    examples,
    flat_loss,
    precision,
    randomness,
    zero_factors,
)
from optax_sam._diagnostics.flat_loss import Arrays, Backward, FlatLoss
from optax_sam._diagnostics.report import Diagnosis, Findings, listed
from optax_sam._loss import measured
from optax_sam._loss.call import BatchArgnums, Call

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
    wrt: Any = None,
    optimizer: optax.GradientTransformation | optax.MultiSteps | None = None,
    **kwargs: Any,
) -> Diagnosis:
    """Finds gradients that do not flow, and faults that would make SAM silently wrong.

    Where a loss does not depend on a parameter, JAX returns zeros and says nothing. This names
    the leaves that are disconnected (from the traced program, so for every input), or whose
    gradient is zero or not finite (on these arguments). It also warns of an `(n, 1)` prediction
    broadcast against an `(n,)` target, examples that are not independent, a random key captured
    in a closure, and parameters too coarse to hold the perturbation. Given the optimizer, it finds
    a chain that climbs, a later transformation that drops SAM's gradient, and a guard such as
    clipping that SAM's term gets past.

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
    checks.function("loss_fn", loss_fn, "diagnose(loss_fn, params, batch)")
    checks.number("rho", rho, "rho=0.05")
    if optimizer is not None:
        chains.check_optimizer(optimizer)
    call = measured.call_of(loss_fn, params, args, kwargs, wrt)
    flat_loss.require_values("diagnose", call)
    # An accelerator's fast matrix products would blur the check of precision.
    with jax.default_matmul_precision("highest"):
        return _examine(call, batch_argnums, float(rho), optimizer)


def _examine(call: Call, batch_argnums: BatchArgnums, rho: float, optimizer: Any) -> Diagnosis:
    findings = Findings()
    batch = examples.check(call, batch_argnums, findings)
    loss = flat_loss.flatten(call)
    backward = flat_loss.differentiate(loss)
    reasons = connectivity.disconnected(loss, backward)
    # A broadcast mixes the examples, and its warning says how.
    findings.warnings = (broadcasting.warnings(loss) or findings.warnings) + randomness.warnings(
        loss
    )
    if loss.untrainable:
        findings.skipped.append(f"Leaves that are not floating: {', '.join(loss.untrainable)}.")

    zero, non_finite = list[int](), list[int]()
    if backward is None:
        findings.warnings.append(_WHILE_LOOP)
        findings.skipped.append("Everything that takes the gradient's values: there is none.")
    else:
        value, grads = backward.value_and_grad(loss.params, loss.data)
        zero, non_finite = _check_gradient(loss, backward, value, grads, rho, findings)
        # A custom rule may return a gradient that ignores its cotangent.
        reasons = {i: reason for i, reason in reasons.items() if i in zero}
        zero = [i for i in zero if i not in reasons]
        if optimizer is not None:
            with findings.checking("The optimizer"):
                chains.check(optimizer, loss, value, grads, batch, findings)

    return Diagnosis(
        reasons={loss.paths[i]: why for i, why in reasons.items() if loss.params[i].size},
        zero=[loss.paths[i] for i in zero],
        non_finite=[loss.paths[i] for i in non_finite],
        **vars(findings),
    )


def _check_gradient(
    loss: FlatLoss, backward: Backward, value: float, grads: Arrays, rho: float, findings: Findings
) -> tuple[list[int], list[int]]:
    """The leaves whose gradient is zero and stays so, and those whose gradient is not finite."""
    flows = [bool(np.asarray(grad).any()) for grad in grads]
    zero = [i for i, grad in enumerate(grads) if grad.size and not flows[i]]
    non_finite = [i for i, grad in enumerate(grads) if not np.isfinite(grad).all()]
    if not math.isfinite(value) and not non_finite:
        findings.warnings.append(
            f"The loss is {value}, although its gradient is finite. Look for a NaN or "
            "infinite target, overflow, or the logarithm of zero."
        )
    if non_finite or not any(flows):
        findings.skipped.append("Precision: it needs a gradient that is finite and not zero.")
        return zero, non_finite

    if rho > 0:
        findings.warnings += precision.warnings(loss.params, grads, rho)
    if waiting := zero_factors.waiting(loss, backward, grads, zero):
        findings.notes.append(
            f"The gradient of {listed([loss.paths[i] for i in waiting])} is zero only because "
            "another factor starts at zero, as in LoRA. It flows once that factor has moved."
        )
    return [i for i in zero if i not in waiting], non_finite
