"""Runs every check and gathers the findings."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from optax_sam._base import checks
from optax_sam._diagnostics import (
    batch,
    broadcasting,
    connectivity,
    independence,
    precision,
    randomness,
)
from optax_sam._diagnostics.problem import Problem, build, differentiate
from optax_sam._diagnostics.report import Diagnosis

_WHILE_LOOP = (
    "jax.grad cannot differentiate this loss: the parameters pass through a while_loop, or a "
    "fori_loop with traced bounds. Use jax.lax.scan, or bounds that are Python ints."
)


def diagnose(
    loss_fn: Callable[..., Any],
    params: Any,
    *args: Any,
    rho: float = 0.05,
    batch_argnums: int | Sequence[int] | None = None,
    wrt: Any = None,
) -> Diagnosis:
    """Finds gradients that do not flow, and faults that would make SAM silently wrong.

    Where a loss does not depend on a parameter, JAX returns zeros and says nothing. This names
    the leaves that are disconnected (from the traced program, so for every input), or whose
    gradient is zero or not finite (on these arguments). It also warns of an `(n, 1)` prediction
    broadcast against an `(n,)` target, examples that are not independent, a random key captured
    in a closure, and parameters too coarse to hold the perturbation.

    Call it once before training, outside `jax.jit`. It compiles the gradient once and evaluates
    it up to five times.

    Args:
        loss_fn: Called as `loss_fn(params, *args)`, and traced as by `jax.jit`. Returns a scalar
            loss or `(loss, aux)`.
        params: Any pytree, or an NNX model, which is left unchanged. Only floating and complex
            leaves are examined.
        *args: The other arguments of `loss_fn`, with a real batch of two or more examples.
        rho: The radius of SAM's Euclidean ball, for the check of precision.
        batch_argnums: The argument or arguments whose leading axis runs over the examples,
            counting `params` as 0. By default, the first whose arrays share a leading axis, other
            than keys, NNX models and running statistics.
        wrt: For an NNX model, the variables that are trained. `None` means `nnx.Param`.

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
    examples = batch.find(args, batch_argnums)
    # An accelerator's fast matrix products would blur the test of independence.
    with jax.default_matmul_precision("highest"):
        return _examine(build(loss_fn, params, args, wrt), examples, float(rho))


def _examine(problem: Problem, examples: batch.Batch | None, rho: float) -> Diagnosis:
    backward = differentiate(problem)
    reasons = connectivity.disconnected(problem, backward)
    broadcasts = broadcasting.warnings(problem)
    warnings = broadcasts + randomness.warnings(problem)
    skipped, zero, non_finite = [], [], []
    if problem.untrainable:
        skipped.append(f"Leaves that are not floating: {', '.join(problem.untrainable)}.")

    if backward is None:
        warnings.append(_WHILE_LOOP)
        skipped.append("Gradient values, independence and precision: there is no gradient.")
    else:
        value, grads = backward.value_and_grad(problem.data)
        flowing = {i for i, grad in enumerate(grads) if np.asarray(grad).any()}
        # A custom rule may return a gradient that ignores its cotangent.
        reasons = {i: reason for i, reason in reasons.items() if i not in flowing}
        zero = [i for i, g in enumerate(grads) if g.size and i not in flowing and i not in reasons]
        non_finite = [i for i, grad in enumerate(grads) if not np.isfinite(grad).all()]
        if not math.isfinite(value) and not non_finite:
            warnings.append(
                f"The loss is {value}, although its gradient is finite. Look for a NaN or "
                "infinite target, overflow, or the logarithm of zero."
            )

        if non_finite or not flowing:
            skipped.append("Precision: it needs a gradient that is finite and not zero.")
        elif rho > 0:
            warnings += precision.warnings(problem.weights, grads, rho)

        try:
            if examples is None:
                raise independence.Inconclusive("no argument looks like a batch")
            if broadcasts:
                raise independence.Inconclusive("the broadcast mixes them, so mend that first")
            warnings += independence.warnings(problem, backward, examples)
        except independence.Inconclusive as why:
            skipped.append(f"Independence of the examples: {why}.")

    return Diagnosis(
        reasons={problem.paths[i]: why for i, why in reasons.items() if problem.weights[i].size},
        zero=[problem.paths[i] for i in zero],
        non_finite=[problem.paths[i] for i in non_finite],
        warnings=warnings,
        skipped=skipped,
    )
