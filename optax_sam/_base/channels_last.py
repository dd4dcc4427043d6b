"""Rewrites a program's convolutions to channels-last, which avoids two faults of XLA's.

On the CPU only that layout is fast. XLA transposes others, such as that of a kernel's gradient, at
the top level of a program but not inside `scan` or `cond`, where they run tens of times slower.

And `vmap` turns a kernel's gradient into a grouped convolution, grouped by the mapped axis. If its
operand and its result order their axes differently, XLA's partitioner mistakes which axis of the
result is sharded, and returns wrong numbers without an error.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from optax_sam._base import hardware, jaxprs

_CONVOLUTION = "conv_general_dilated"


def _convolve(equation: jaxprs.Equation, image: jax.Array, kernel: jax.Array) -> jax.Array:
    (batch, feature, *spatial), (out, inner, *taps), result = equation.params["dimension_numbers"]
    last = len(spatial) + 1
    pixels = (0, last, *range(1, last))
    numbers = jax.lax.ConvDimensionNumbers(pixels, (last, last - 1, *range(last - 1)), pixels)
    operands = [
        jax.lax.transpose(image, (batch, *spatial, feature)),
        jax.lax.transpose(kernel, (*taps, inner, out)),
    ]
    (output,) = jaxprs.bind(equation, operands, dimension_numbers=numbers)
    return jax.lax.transpose(output, [pixels[i] for i in np.argsort(result)])


def _bind(equation: jaxprs.Equation, operands: Sequence[Any]) -> list[Any]:
    sharding = equation.params.get("out_sharding")
    # A result that the user has placed on Explicit axes must keep its order of axes.
    if equation.primitive.name == _CONVOLUTION and (sharding is None or not any(sharding.spec)):
        return [_convolve(equation, *operands)]
    if any(jaxprs.uses(inner, [_CONVOLUTION]) for inner in jaxprs.inner_programs(equation)):
        return jaxprs.bind(equation, operands, **jaxprs.retrace_inner(equation, _bind))
    return jaxprs.bind(equation, operands)


def evaluate(
    program: jaxprs.Program, operands: Sequence[Any], *, in_loop: bool, in_vmap: bool = False
) -> list[Any]:
    """`jaxprs.evaluate`, rewriting convolutions in a CPU loop or a possibly sharded `vmap`."""
    # A sharding that `jit` was given as `in_shardings` does not show while tracing.
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in operands)]
    may_be_sharded = any(mesh.auto_axes and mesh.size > 1 for mesh in meshes)
    may_be_sharded |= meshes[0].empty and jax.device_count() > 1
    rewrites = (in_loop and hardware.is_cpu()) or (in_vmap and may_be_sharded)
    rewrites = rewrites and jaxprs.uses(program, [_CONVOLUTION])
    return jaxprs.evaluate(program, operands, _bind if rewrites else jaxprs.bind)


def call(fn: Callable[[], Any]) -> Any:
    """Runs `fn()` with channels-last convolutions on a CPU. Use it inside a loop or a branch."""
    program, structure = jaxprs.trace(fn)
    return jax.tree.unflatten(structure, evaluate(program, [], in_loop=True))
