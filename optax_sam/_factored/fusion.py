"""Moves the work on a `scan`'s stacked results into that `scan`.

A layer's factors are then used as soon as they are made, and are never stacked.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from optax_sam._base import jaxprs
from optax_sam._base.jaxprs import Atom, Equation, Program


def by_step(fn: Callable[..., jax.Array], steps: int, *stacks: Any) -> jax.Array:
    """`fn(*stacks)`, which treats each leading row alone, as a loop that `fuse` can move."""
    if steps < 2 or any(len(x) % steps for x in jax.tree.leaves(stacks)):
        return fn(*stacks)
    stacks = jax.tree.map(lambda x: x.reshape(steps, -1, *x.shape[1:]), stacks)
    return jax.lax.collapse(jax.lax.map(lambda rows: fn(*rows), stacks), 0, 2)


def _followers(loop: Equation, later: Sequence[Equation]) -> tuple[list[Equation], ...]:
    """Sorts equations into those that can run before `loop`, inside it, and only after it."""
    stacked = set(loop.outvars[jaxprs.scan_layout(loop)[1] :])
    dependent, before, inside, after = set(loop.outvars), [], [], []
    for equation in later:
        needed = dependent.intersection(jaxprs.variables(equation.invars))
        if not needed:
            before.append(equation)
            continue
        dependent.update(equation.outvars)
        name, params = equation.primitive.name, equation.params
        fits = name == "reshape" and params["dimensions"] is None
        if name == "scan" and params["length"] == loop.params["length"]:
            constants, carried = jaxprs.scan_layout(equation)
            fits = not carried and needed.isdisjoint(jaxprs.variables(equation.invars[:constants]))
        if fits and needed <= stacked:
            inside.append(equation)
            stacked.update(equation.outvars)
        else:
            after.append(equation)
    return before, inside, after


def _fused(loop: Equation, inside: list[Equation], needed: set[Atom]) -> Equation:
    """One `scan` for `loop` and the equations `inside` it, on the variables that they have."""
    equations, (constants, carried) = [loop, *inside], jaxprs.scan_layout(loop)
    made = [atom for equation in equations for atom in equation.outvars]
    inputs = list(dict.fromkeys(jaxprs.variables([x for e in equations for x in e.invars])))
    inputs = [atom for atom in inputs if atom not in made]
    emitted = [atom for atom in made[carried:] if atom in needed]
    scans = [e for e in equations if e.primitive.name == "scan"]
    sliced = [x for e in scans for x in e.invars[sum(jaxprs.scan_layout(e)) :] if x not in made]

    def run(*arrays: jax.Array) -> list[jax.Array]:
        whole = dict(zip(inputs, arrays, strict=True))

        def read(atom: Atom) -> Any:
            return atom.val if jaxprs.is_literal(atom) else whole[atom]

        def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            rows = dict(zip(sliced, slices, strict=True))
            for equation in equations:
                if equation.primitive.name == "reshape":  # It leaves each step's entries together.
                    rows[equation.outvars[0]] = rows[equation.invars[0]]
                    continue
                first, count = jaxprs.scan_layout(equation)
                own = [
                    rows[x].reshape(jaxprs.shape(x)[1:]) for x in equation.invars[first + count :]
                ]
                operands = [*map(read, equation.invars[:first]), *carry[:count], *own]
                results = jaxprs.evaluate(jaxprs.body(equation), operands)
                rows.update(zip(equation.outvars, results, strict=True))
            return [rows[x] for x in made[:carried]], [rows[x] for x in emitted]

        start = [read(atom) for atom in loop.invars[constants : constants + carried]]
        options = {name: loop.params[name] for name in ("length", "reverse", "unroll")}
        final, stacks = jax.lax.scan(step, start, [whole[atom] for atom in sliced], **options)
        return final + [x.reshape(jaxprs.shape(a)) for x, a in zip(stacks, emitted, strict=True)]

    (call,) = jaxprs.trace(jax.jit(run), *(atom.aval for atom in inputs))[0].equations
    return call.replace(invars=inputs, outvars=made[:carried] + emitted)


def fuse(program: Program) -> Program:
    """The same program, with each loop that only maps a `scan`'s results inside that `scan`."""
    if any(equation.effects for equation in program.equations):
        return program
    done, pending = [], list(program.equations)
    while pending:
        loop = pending.pop(0)
        if loop.primitive.name == "scan":
            before, inside, after = _followers(loop, pending)
            if any(equation.primitive.name == "scan" for equation in inside):
                read = [*program.outputs, *(x for equation in after for x in equation.invars)]
                pending = [*before, _fused(loop, inside, set(jaxprs.variables(read))), *after]
                continue
        done.append(loop)
    return program._replace(equations=done)
