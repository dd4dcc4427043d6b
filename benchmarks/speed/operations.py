"""Counts the operations of a program's matrix products and convolutions, without running it.

XLA's own count takes the body of a loop once, however many steps it has.
"""

import math

import jax
import numpy as np
from jax.extend import core


def _of_product(equation):
    (left, right), result = (x.aval for x in equation.invars), equation.outvars[0].aval
    numbers = equation.params["dimension_numbers"]
    if equation.primitive.name == "dot_general":
        return 2 * result.size * math.prod(left.shape[axis] for axis in numbers[0][0])
    return 2 * result.size * right.size // right.shape[numbers.rhs_spec[0]]


def _is_counter(atom):
    return len(atom.aval.shape) < 2 and atom.aval.dtype in (np.int32, bool)


def _of_scan(equation, operands):
    params, body = equation.params, equation.params["jaxpr"]
    if "cond[" not in str(body):
        return params["length"] * _count(body, [None] * len(operands))
    # Which branch runs may follow from the step's number.
    inputs = zip(operands, equation.invars, getattr(body, "jaxpr", body).invars, strict=True)
    known = [(x, outer.aval.shape != inner.aval.shape) for x, outer, inner in inputs]
    steps = [
        [x[i] if is_sliced and x is not None else x for x, is_sliced in known]
        for i in range(params["length"])
    ]
    keys = [str(step) for step in steps]
    counts = {key: _count(body, step) for key, step in dict(zip(keys, steps, strict=True)).items()}
    return sum(map(counts.get, keys))


def _count(closed, operands):
    """`operands` holds the values of the loops' counters, and None for everything else."""
    jaxpr = getattr(closed, "jaxpr", closed)
    values, total = dict(zip(jaxpr.invars, operands, strict=True)), 0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        inputs = [x.val if isinstance(x, core.Literal) else values.get(x) for x in equation.invars]
        if name in ("dot_general", "conv_general_dilated"):
            total += _of_product(equation)
        elif all(x is not None for x in inputs) and all(map(_is_counter, equation.outvars)):
            results = equation.primitive.bind(*inputs, **equation.primitive.get_bind_params(params))
            results = results if equation.primitive.multiple_results else [results]
            values.update(zip(equation.outvars, map(np.asarray, results), strict=True))
        elif name == "scan":
            total += _of_scan(equation, inputs)
        elif name == "cond":
            taken = params["branches"] if inputs[0] is None else [params["branches"][inputs[0]]]
            total += min(_count(branch, inputs[1:]) for branch in taken)
        elif name != "while":  # The library's have no steps unless an example's tokens cancel.
            for inner in core.jaxprs_in_params(params):
                total += _count(inner, inputs if name == "jit" else [None] * len(inner.invars))
    return total


def count(fn, *args):
    """The operations of `fn(*args)`, without those whose results are not used."""
    jaxpr = jax.make_jaxpr(fn)(*args).jaxpr
    used, _ = jax.interpreters.partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return _count(used, [None] * len(used.invars))
