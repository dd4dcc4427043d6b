"""Moves the work on a `scan`'s stacked results into that `scan`.

A layer's factors are then used as soon as they are made, and are never stacked.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from optax_sam._base import jaxprs
from optax_sam._base.jaxprs import Atom, Equation, Program
from optax_sam._factored import lazy


def map_steps(fn: Callable[[Any], Any], stacks: Any) -> Any:
    """`jax.lax.map`, which leaves scales of 1 out of the loop."""
    arrays, rebuild = lazy.distinct(stacks)
    return jax.lax.map(lambda rows: fn(rebuild(rows, lambda ones: ones[0])), arrays)


def by_step(fn: Callable[..., jax.Array], steps: int, *stacks: Any) -> jax.Array:
    """Runs `fn(*stacks)` as a loop that `fuse` can move. `fn` must not mix the leading axis."""
    if steps < 2 or any(len(x) % steps for x in jax.tree.leaves(stacks)):
        return fn(*stacks)
    stacks = jax.tree.map(lambda x: x.reshape(steps, -1, *x.shape[1:]), stacks)
    return jax.lax.collapse(map_steps(lambda rows: fn(*rows), stacks), 0, 2)


def _is_reshape(equation: Equation) -> bool:
    """Whether an equation leaves its operand's entries in their order."""
    if equation.primitive.name not in ("reshape", "squeeze", "broadcast_in_dim"):
        return False
    before, after = (math.prod(jaxprs.shape(x[0])) for x in (equation.invars, equation.outvars))
    return before == after and (
        equation.primitive.name != "reshape" or not equation.params["dimensions"]
    )


def _axis_of_steps(atom: Atom, outer: int, length: int) -> int | None:
    """The axis that holds the steps of an array that reshapes to `(outer, length, -1)`, or None."""
    shape = jaxprs.shape(atom)
    fits = (a for a, n in enumerate(shape) if math.prod(shape[:a]) == outer and n % length == 0)
    return next(fits, None)


def _sort_around(loop: Equation, later: Sequence[Equation]) -> tuple[Any, ...]:
    """Sorts equations into those that can run before `loop`, inside it, and after it.

    Also returns `outer`, which maps each stacked array to the product of its axes before the steps'
    axis. A reshape or a transposition is listed both inside and after, since either may need it.
    """
    length = loop.params["length"]
    outer = dict.fromkeys(loop.outvars[jaxprs.scan_layout(loop)[1] :], 1)
    dependent, before, inside, after = set(loop.outvars), [], [], []
    for equation in later:
        needed = dependent.intersection(jaxprs.variables(equation.invars))
        if not needed:
            before.append(equation)
            continue
        dependent.update(equation.outvars)
        name, source = equation.primitive.name, equation.invars[0]
        if name == "scan" and equation.params["length"] == length:
            constants, carried = jaxprs.scan_layout(equation)
            is_map = not carried and needed.isdisjoint(
                jaxprs.variables(equation.invars[:constants])
            )
            if is_map and all(outer.get(atom) == 1 for atom in needed):
                inside.append(equation)
                outer.update(dict.fromkeys(equation.outvars, 1))
                continue
        elif _is_reshape(equation) and source in outer:
            inside.append(equation)
            outer[equation.outvars[0]] = outer[source]
        elif name == "transpose" and source in outer:
            axis = _axis_of_steps(source, outer[source], length)
            if axis is not None:
                inside.append(equation)
                place = list(equation.params["permutation"]).index(axis)
                outer[equation.outvars[0]] = math.prod(jaxprs.shape(equation.outvars[0])[:place])
        after.append(equation)
    return before, inside, after, outer


def _fused(
    loop: Equation, inside: list[Equation], needed: set[Atom], outer: dict[Atom, int]
) -> Equation:
    """Returns one equation that runs `loop` and the equations in `inside` as a single `scan`."""
    equations, (constants, carried) = [loop, *inside], jaxprs.scan_layout(loop)
    made = [atom for equation in equations for atom in equation.outvars]
    inputs = list(dict.fromkeys(jaxprs.variables([x for e in equations for x in e.invars])))
    inputs = [atom for atom in inputs if atom not in made]
    scans = [e for e in equations if e.primitive.name == "scan"]
    emitted = [atom for e in scans for atom in e.outvars if atom in needed and atom in outer]
    length = loop.params["length"]
    sliced = [x for e in scans for x in e.invars[sum(jaxprs.scan_layout(e)) :] if x not in made]

    def moved(equation: Equation, entries: jax.Array) -> jax.Array:
        """One step's entries, in their order after a reshape or a transposition."""
        if equation.primitive.name != "transpose":
            return entries
        source, shape = equation.invars[0], list(jaxprs.shape(equation.invars[0]))
        shape[_axis_of_steps(source, outer[source], length)] //= length  # type: ignore[index]
        return entries.reshape(shape).transpose(equation.params["permutation"])

    def run(*arrays: jax.Array) -> list[jax.Array]:
        whole = dict(zip(inputs, arrays, strict=True))

        def read(atom: Atom) -> Any:
            return atom.val if jaxprs.is_literal(atom) else whole[atom]

        def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            rows = dict(zip(sliced, slices, strict=True))
            for equation in equations:
                if equation.primitive.name != "scan":
                    rows[equation.outvars[0]] = moved(equation, rows[equation.invars[0]])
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
        return final + stacks

    (call,) = jaxprs.trace(jax.jit(run), *(atom.aval for atom in inputs))[0].equations
    return call.replace(invars=inputs, outvars=made[:carried] + emitted)


def fuse(program: Program) -> Program:
    """The same program, with each `lax.map` over a `scan`'s results moved inside that `scan`."""
    if jaxprs.acts_on_the_outside(program):
        return program
    done, pending = [], list(program.equations)
    while pending:
        loop = pending.pop(0)
        if loop.primitive.name == "scan" and loop.params["length"] > 1:
            before, inside, after, outer = _sort_around(loop, pending)
            if any(equation.primitive.name == "scan" for equation in inside):
                after = list(jaxprs.prune(program._replace(equations=after)).equations)
                read = [*program.outputs, *(x for equation in after for x in equation.invars)]
                pending = [
                    *before,
                    _fused(loop, inside, set(jaxprs.variables(read)), outer),
                    *after,
                ]
                continue
        done.append(loop)
    return jaxprs.prune(program._replace(equations=done))


def fused(fn: Callable[[], Any]) -> Any:
    """Traces `fn`, applies `fuse` to its program, and runs the result."""
    program, structure = jaxprs.trace(fn)
    return jax.tree.unflatten(structure, jaxprs.evaluate(fuse(program), []))
