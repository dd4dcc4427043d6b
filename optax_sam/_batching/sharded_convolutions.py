"""Keeps convolutions right when `jit` shards the pieces that `vmap` runs side by side.

`vmap` turns a kernel's gradient into a grouped convolution with a group for each piece. Where its
operand and its result order their axes differently, XLA's partitioner mistakes which axis of the
result is sharded, and returns wrong numbers without an error. Channels-last is safe.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from optax_sam import _factored as engine
from optax_sam._base import cpu_convolutions, jaxprs


def _rewrite(value: Any) -> Any:
    """An equation's parameter, with the convolutions of any program in it channels-last."""
    if type(value) is tuple:
        return tuple(map(_rewrite, value))
    if not isinstance(value, (core.Jaxpr, core.ClosedJaxpr)):
        return value
    closed = _retrace(jaxprs.program(value))
    return closed if isinstance(value, core.ClosedJaxpr) else closed.jaxpr


def _bind(equation: jaxprs.Equation, operands: Sequence[Any]) -> list[Any]:
    if equation.primitive is jax.lax.conv_general_dilated_p:
        return [cpu_convolutions._channels_last(equation, *operands)]
    if any(map(cpu_convolutions._has_convolution, jaxprs.inner_programs(equation))):
        return jaxprs.bind(
            equation, operands, **{k: _rewrite(v) for k, v in equation.params.items()}
        )
    return jaxprs.bind(equation, operands)


def _retrace(program: jaxprs.Program) -> Any:
    types = [atom.aval for atom in program.inputs]
    return jax.make_jaxpr(lambda *operands: jaxprs.evaluate(program, operands, _bind))(*types)


def make_safe(plan: engine.Plan) -> engine.Plan:
    """The same plan, fit for `vmap` over a batch that may be sharded."""
    # A sharding that `jit` was given as `in_shardings` does not show while tracing.
    mesh = jax.sharding.get_abstract_mesh()
    may_be_sharded = bool(mesh.auto_axes) or (mesh.empty and jax.device_count() > 1)
    if not (may_be_sharded and cpu_convolutions._has_convolution(plan.program)):
        return plan
    return plan._replace(program=jaxprs.program(_retrace(plan.program)))
