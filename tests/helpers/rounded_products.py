"""Runs a function on the CPU with its products rounded as an accelerator rounds them."""

import jax
import jax.numpy as jnp

from optax_sam._base import jaxprs

MANTISSA_BITS = {"tf32": 10, "tpu": 7}


def _is_exact(precision):
    highest = jax.lax.Precision.HIGHEST
    return precision in (highest, (highest, highest), jax.lax.DotAlgorithmPreset.F32_F32_F32)


def _round(x, bits):
    if x.dtype == jnp.complex64:
        return jax.lax.complex(_round(x.real, bits), _round(x.imag, bits))
    return jax.lax.reduce_precision(x, 8, bits) if x.dtype == jnp.float32 else x


def rounded(fn, kind):
    """`fn`, with the inputs of its products rounded unless they ask for the highest precision."""

    def run(equation, operands):
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            if not _is_exact(equation.params["precision"]):
                operands = [_round(jnp.asarray(x), MANTISSA_BITS[kind]) for x in operands]
            return jaxprs.bind(equation, operands)
        return jaxprs.bind(equation, operands, **jaxprs.retrace_inner(equation, run))

    @jax.jit
    def emulated(*args):
        program, structure = jaxprs.trace(fn, *args)
        return jax.tree.unflatten(structure, jaxprs.evaluate(program, jax.tree.leaves(args), run))

    return emulated
