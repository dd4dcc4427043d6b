"""Carries lazy values into and out of loops, checkpoints and custom derivatives."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import jaxprs, varying
from optax_sam._factored import lazy, low_rank
from optax_sam._factored.layout import Unfactorable
from optax_sam._factored.lazy import Dense, Lazy, Product, Value
from optax_sam._factored.rules import Site


class Evaluator(Protocol):
    ruled_out: dict[Hashable, str]
    refusals: dict[Hashable, str]

    def apart(self, site: Site, operands: Sequence[Value]) -> tuple[list[Value], list[Any]]: ...

    def densify(self, value: Value, reason: str) -> Dense: ...

    def as_array(self, value: Value, atom: jaxprs.Atom, reason: str) -> Any: ...


def checkpoint(engine: Evaluator, site: Site, operands: list[Value]) -> list[Value]:
    traced: list[Any] = []
    arrays, rebuild = lazy.distinct(lazy.arrays(operands))

    def body(arrays: list[Any]) -> tuple[list[Any], list[Any]]:
        results, doubts = engine.apart(site, lazy.refilled(operands, rebuild(arrays)))
        outputs, rebuild_results = lazy.distinct(lazy.arrays(results))
        traced[:] = results, rebuild_results
        return outputs, doubts

    if site.params["differentiated"] and np.any(site.params["prevent_cse"]):
        # Without the barrier, XLA would keep the first evaluation and not recompute.
        arrays = jax.lax.optimization_barrier(arrays)
    outputs, doubts = jax.checkpoint(body, policy=site.params["policy"])(arrays)
    for flag in doubts:
        site.doubt(flag)
    results, rebuild_results = traced
    return lazy.refilled(results, rebuild_results(outputs))


def custom_derivative(engine: Evaluator, site: Site, operands: list[Value]) -> list[Any]:
    """Runs the call's body on lazy values. Its derivative is the user's rule, on dense operands."""
    equation = site.equation

    def step_in(arrays: list[Any]) -> list[Any]:
        results, doubts = engine.apart(site, lazy.refilled(operands, arrays))
        if doubts:
            raise Unfactorable("a function with a custom derivative takes its norm")
        reason = "a function with a custom derivative returns it"
        pairs = zip(results, equation.outvars, strict=True)
        return [engine.as_array(value, atom, reason) for value, atom in pairs]

    def as_written(arrays: list[Any]) -> list[Any]:
        dense = [
            varying.over(varying.of_type(atom.aval), lazy.to_array(x)) if lazy.is_lazy(x) else x
            for x, atom in zip(arrays, equation.invars, strict=True)
        ]
        return jaxprs.bind(equation, dense)

    if equation.primitive.name == "custom_jvp_call":
        forward = jax.custom_jvp(step_in)
        forward.defjvp(lambda primals, tangents: jax.jvp(as_written, primals, tangents))
        return forward(lazy.arrays(operands))
    reverse = jax.custom_vjp(step_in)
    reverse.defvjp(lambda arrays: jax.vjp(as_written, arrays), lambda pull, ct: pull(ct))
    return reverse(lazy.arrays(operands))


def _accumulators(body: jaxprs.Program, constants: int, carried: int) -> list[int]:
    """The positions of carried matrices that the body only adds to: gradients of reused weights."""
    users = collections.defaultdict(list)
    for equation in body.equations:
        for atom in jaxprs.variables(equation.invars):
            users[atom].append(equation)
    returned = collections.Counter(jaxprs.variables(body.outputs))

    def only_added_to(atom: jaxprs.Atom, end: jaxprs.Atom) -> bool:
        while len(users[atom]) == 1 and not returned[atom]:
            (equation,) = users[atom]
            if equation.primitive.name != "add_any":
                return False
            atom = equation.outvars[0]
        return atom is end and returned[atom] == 1 and not users[atom]

    starts = body.inputs[constants : constants + carried]
    return [
        i
        for i, start in enumerate(starts)
        if len(start.aval.shape) > 1 and only_added_to(start, body.outputs[i])
    ]


def _unstack(engine: Evaluator, value: Value, atom: jaxprs.Atom) -> Value:
    """Prepares a scanned operand with `lazy.unstack`, or makes it dense if that fails."""
    if not isinstance(value, Lazy):
        return value
    try:
        return lazy.unstack(value)
    except Unfactorable as refusal:
        return Dense(engine.as_array(value, atom, str(refusal)), varies=True)


def _accumulate(engine: Evaluator, start: Value, steps: Value, origin: Hashable) -> Value:
    """An accumulator's final value, from what each step added."""
    reason = steps.why if isinstance(steps, Dense) else ""
    if isinstance(steps, Lazy):
        added = steps.map(lambda x: x.sum(0), low_rank.sum_leading)
        added = added.replace(origins=added.origins | {origin})
        if isinstance(start, Dense) and not start.varies and not start.is_zero:
            start = lazy.of_shared(jnp.asarray(start.array))
        if isinstance(start, Lazy):
            added = lazy.add(start, added)
            start = Dense(0, varies=False, is_zero=True)
        if isinstance(start, Dense) and start.is_zero:
            return lazy.weigh(added)
        total = engine.densify(added, reason).array
    else:
        total = lazy.to_array(steps).sum(0)
    engine.refusals.setdefault(origin, reason or "a loop adds dense arrays to it")
    return Dense(engine.densify(start, reason).array + total, varies=True, why=reason)


def scan(engine: Evaluator, site: Site, operands: list[Value]) -> list[Value]:
    """Runs a `scan` on lazy values. Constants, slices and outputs may be lazy, but not the carry.

    A carry that is only added to is returned at each step instead, and summed after the loop.
    """
    equation, body = site.equation, jaxprs.body(site.equation)
    constants, carried = jaxprs.scan_layout(equation)
    if site.params["length"] == 0:
        raise Unfactorable("it is empty")
    starts = operands[constants : constants + carried]
    origins = [(site.origin, i) for i in range(carried)]
    deferred = [
        i for i in _accumulators(body, constants, carried) if origins[i] not in engine.ruled_out
    ]
    in_carry = "a loop carries it"
    initial = {
        i: engine.as_array(start, equation.invars[constants + i], in_carry)
        for i, start in enumerate(starts)
        if i not in deferred
    }
    scanned = [
        _unstack(engine, *pair)
        for pair in list(zip(operands, equation.invars, strict=True))[constants + carried :]
    ]
    emitted: dict[int, Value] = {}
    stacks, rebuild_slices = lazy.distinct(lazy.arrays(scanned))
    rebuilders: list[Any] = []

    def zeros(atom: jaxprs.Atom) -> Dense:
        array = varying.over(
            varying.of_type(atom.aval), jnp.zeros(atom.aval.shape, atom.aval.dtype)
        )
        return Dense(array, varies=False, is_zero=True)

    def step(carry: dict[int, Any], slices: list[Any]) -> tuple[dict[int, Any], Any]:
        state = [
            Dense(carry[i], varies=True) if i in carry else zeros(body.inputs[constants + i])
            for i in range(carried)
        ]
        own = lazy.refilled(scanned, rebuild_slices(slices, lambda ones: ones[0]))
        results, doubts = engine.apart(site, [*operands[:constants], *state, *own])
        for i, value in enumerate(results):
            scaled = isinstance(value, Lazy) and any(
                p.coefficient is not None for p in value.shared
            )
            if scaled or isinstance(value, Product):
                value = Dense(engine.as_array(value, body.outputs[i], "a loop returns it"), True)
            if i not in carry:
                emitted[i] = value
        carry = {i: engine.as_array(results[i], body.outputs[i], in_carry) for i in carry}
        arrays, *rebuilders[:] = lazy.distinct(lazy.arrays(list(emitted.values())))
        return carry, (arrays, doubts)

    length = site.params["length"]
    options = {name: site.params[name] for name in ("reverse", "unroll")}
    final, (stacked, doubts) = jax.lax.scan(step, initial, stacks, length, **options)
    stacked = rebuilders[0](stacked, lambda ones: np.broadcast_to(ones, (length, *ones.shape)))
    for flags in doubts:
        site.doubt(flags.any())
    outputs: dict[int, Value] = {
        i: Dense(x, varies=True, why=engine.ruled_out.get(origins[i], "")) for i, x in final.items()
    }
    for i, value in zip(emitted, lazy.refilled(list(emitted.values()), stacked), strict=True):
        if i in deferred:
            value = _accumulate(engine, starts[i], value, origins[i])
        elif isinstance(value, Lazy):
            value = value.map(
                lambda x: x, low_rank.stack, shape=(length, *value.shape), steps=length
            )
        outputs[i] = value
    return [outputs[i] for i in range(len(outputs))]
