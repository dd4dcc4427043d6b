"""Keeps convolutions fast inside loops and branches on the CPU.

XLA's CPU back end has a fast convolution for channels-last operands only. It transposes other
layouts, such as that of a kernel's gradient, at the top level of a program but not inside `scan`
or `cond`, where they run tens of times slower. So the transposes are written out here.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from optax_sam._base import jaxprs

_CONVOLUTION = "conv_general_dilated"


def _channels_last(equation: jaxprs.Equation, image: jax.Array, kernel: jax.Array) -> jax.Array:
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


def _has_convolution(program: jaxprs.Program) -> bool:
    equations = (equation for inner in jaxprs.walk(program) for equation in inner.equations)
    return any(equation.primitive.name == _CONVOLUTION for equation in equations)


def _bind(equation: jaxprs.Equation, operands: Sequence[Any]) -> list[Any]:
    name = equation.primitive.name
    if name == _CONVOLUTION and equation.params.get("out_sharding") is None:
        return [_channels_last(equation, *operands)]
    if name in jaxprs.INLINE_CALLS and _has_convolution(jaxprs.body(equation)):
        return jaxprs.evaluate(jaxprs.body(equation), operands, _bind)
    if name in jaxprs.CHECKPOINTS and _has_convolution(jaxprs.body(equation)):
        return jaxprs.bind_checkpoint(
            equation, lambda arrays: jaxprs.evaluate(jaxprs.body(equation), arrays, _bind), operands
        )
    return jaxprs.bind(equation, operands)


def evaluate(program: jaxprs.Program, operands: Sequence[Any]) -> list[Any]:
    """As `jaxprs.evaluate`."""
    on_cpu = jax.default_backend() == "cpu"
    return jaxprs.evaluate(program, operands, _bind if on_cpu else jaxprs.bind)


def call(fn: Callable[[], Any]) -> Any:
    """`fn()`, for the inside of a loop or a branch."""
    program, structure = jaxprs.trace(fn)
    return jax.tree.unflatten(structure, evaluate(program, []))
