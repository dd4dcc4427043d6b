"""Runs a traced program with some of its values changed or recorded, at any depth."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_sam._base import jaxprs, varying
from optax_sam._base.jaxprs import Equation, Program

# Where an equation is. (3,) is equation 3, and (3, 0, 5) is equation 5 of its inner program 0.
Path = tuple[int, ...]


class Place(NamedTuple):
    """A result or an operand of an equation."""

    path: Path
    position: int
    is_operand: bool = False


# Maps a value to its replacement. Inside a `scan`, the bound arrays have a row for each iteration.
Edit = jax.tree_util.Partial
Edits = Mapping[Place, Edit]
Records = dict[Place, Any]


def replay(
    program: Program,
    inputs: Sequence[Any],
    edits: Edits,
    recorded: Collection[Place] = (),
    outputs: Collection[int] | None = None,
) -> tuple[list[Any], Records]:
    """The outputs, and the `recorded` values after their edits, stacked over enclosing scans.

    If `outputs` are given by their numbers, equations that neither they nor the records need are
    skipped, and the other outputs may be None.
    """
    return _Editor(set(recorded)).run(program, (), edits, inputs, outputs)


def become(value: Any, _: Any) -> Any:
    """The edit that replaces a value outright, so that the old value need not be computed."""
    return value


def _typed_like(atom: jaxprs.Atom, x: Any) -> Any:
    return varying.over(varying.of_type(atom.aval), jnp.asarray(x, jaxprs.dtype(atom)))


def _is_inside(place: Place, path: Path) -> bool:
    return place.path[:-1][: len(path)] == path


class _Editor(NamedTuple):
    recorded: set[Place]

    def live(
        self, program: Program, outer: Path, edits: Edits, outputs: Collection[int]
    ) -> dict[int, list[int]]:
        """Maps the number of each needed equation to the positions of its needed results."""
        needed, found = set(jaxprs.variables([program.outputs[i] for i in outputs])), {}
        recorded = {x.path[: len(outer) + 1] for x in self.recorded}
        replaced = {place for place, edit in edits.items() if edit.func is become}
        for number, equation in reversed(list(enumerate(program.equations))):
            path, atoms = (*outer, number), enumerate(equation.outvars)
            results = [i for i, x in atoms if x in needed and Place(path, i) not in replaced]
            if results or path in recorded:
                found[number] = results
                needed.update(jaxprs.variables(equation.invars))
        return found

    def run(
        self,
        program: Program,
        outer: Path,
        edits: Edits,
        inputs: Sequence[Any],
        outputs: Collection[int] | None = None,
    ) -> tuple[list[Any], Records]:
        records: Records = {}
        live = None if outputs is None else self.live(program, outer, edits, outputs)
        opened = {x.path[:-1][: len(outer) + 1] for x in [*edits, *self.recorded]}
        numbers = iter(range(len(program.equations)))

        def visit(place: Place, atom: jaxprs.Atom, x: Any) -> Any:
            if place in edits and (x is not None or edits[place].func is become):
                x = _typed_like(atom, edits[place](x))
            if place in self.recorded:
                records[place] = x
            return x

        def step(equation: Equation, operands: Sequence[Any]) -> list[Any]:
            path, results = (*outer, next(numbers)), [None] * len(equation.outvars)
            if live is None or path[-1] in live:
                pairs = enumerate(zip(equation.invars, operands, strict=True))
                operands = [visit(Place(path, i, True), *pair) for i, pair in pairs]
                if path in opened:
                    own = {place: x for place, x in edits.items() if _is_inside(place, path)}
                    wanted = None if live is None else live[path[-1]]
                    results, inside = self.open(equation, path, own, operands, wanted)
                    records.update(inside)
                else:
                    results = jaxprs.bind(equation, operands)
            pairs = enumerate(zip(equation.outvars, results, strict=True))
            return [visit(Place(path, i), *pair) for i, pair in pairs]

        return jaxprs.evaluate(program, inputs, step), records

    def open(
        self,
        equation: Equation,
        path: Path,
        edits: Edits,
        operands: Sequence[Any],
        wanted: Collection[int] | None,
    ) -> tuple[list[Any], Records]:
        """Builds a call, a branch or a loop afresh, around its edited body."""
        name, params = equation.primitive.name, equation.params
        if name == "while":
            condition, first, body, second = jaxprs.while_layout(equation)

            def proceeds(*carry: Any) -> Any:
                return self.run(condition, (*path, 0), edits, [*operands[:first], *carry])[0][0]

            def iterate(carry: list[Any]) -> list[Any]:
                inputs = [*operands[first : first + second], *carry]
                return self.run(body, (*path, 1), edits, inputs)[0]

            return _while_loop(proceeds, iterate, operands[first + second :]), {}

        bodies = [
            functools.partial(self.run, body, (*path, i))
            for i, body in enumerate(jaxprs.inner_programs(equation))
        ]
        if name == "cond":
            branches = [lambda x, body=body: body(edits, x)[0] for body in bodies]
            results = jax.lax.switch(operands[0], branches, operands[1:])
            # Records come from every branch, since another pass may take another branch.
            has_records = any(_is_inside(x, path) for x in self.recorded)
            found = [body(edits, operands[1:], ())[1] for body in bodies if has_records]
            return results, {place: x for records in found for place, x in records.items()}
        if name == "scan":
            fixed, carried = jaxprs.scan_layout(equation)

            def advance(carry: Any, slices: Any) -> Any:
                ends, records = bodies[0](slices[0], [*operands[:fixed], *carry, *slices[1]])
                return ends[:carried], (ends[carried:], records)

            start, slices = operands[fixed : fixed + carried], operands[fixed + carried :]
            options = {key: params[key] for key in ("length", "reverse", "unroll")}
            last, (stacked, records) = jax.lax.scan(advance, start, (edits, slices), **options)
            return [*last, *stacked], records
        call: Any = functools.partial(bodies[0], edits, outputs=wanted)
        if name in jaxprs.CHECKPOINTS:
            prevents_cse = any(jax.tree.leaves(params["prevent_cse"]))
            call = jax.checkpoint(call, policy=params["policy"], prevent_cse=prevents_cse)
        return call(operands)


def _while_loop(proceeds: Any, iterate: Any, start: Sequence[Any]) -> list[Any]:
    """`jax.lax.while_loop`, whose condition may have an entry for each member of a `vmap`."""

    def step(carry: list[Any]) -> list[Any]:
        going = jnp.asarray(proceeds(*carry))
        return [
            jnp.where(jnp.expand_dims(going, range(going.ndim, jnp.ndim(old))), new, old)
            for old, new in zip(carry, iterate(carry), strict=True)
        ]

    return jax.lax.while_loop(lambda carry: jnp.any(proceeds(*carry)), step, list(start))
