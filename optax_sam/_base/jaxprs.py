"""All knowledge of how JAX lays out traced programs, which differs between its releases."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core, source_info_util

Equation = core.JaxprEqn
Atom = Any  # A variable or a literal.

# Primitives that run one inner program once, on exactly their operands.
INLINE_CALLS = frozenset({"jit", "closed_call", "core_call", "call", "eval_jaxpr"})
CHECKPOINTS = frozenset({"remat2", "checkpoint", "remat"})
CUSTOM_DERIVATIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})
CALLS = INLINE_CALLS | CHECKPOINTS | CUSTOM_DERIVATIVES
_CALLBACKS = frozenset({"io_callback", "debug_callback", "debug_print"})
_COLLECTIVES = frozenset(
    {"psum", "psum_invariant", "pmax", "pmin", "ppermute", "reduce_scatter"}
    | {"all_gather", "all_gather_invariant", "all_to_all"}
)
_GRADIENT = "optax_sam.gradient"


class Program(NamedTuple):
    """A jaxpr, open or closed, in one form."""

    inputs: Sequence[Atom]
    outputs: Sequence[Atom]
    equations: Sequence[Equation]
    constants: dict[Atom, Any]


def program(jaxpr: Any) -> Program:
    consts = getattr(jaxpr, "consts", ())
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    constants = dict(zip(inner.constvars, consts, strict=True))
    return Program(inner.invars, inner.outvars, inner.eqns, constants)


def trace(fn: Callable[..., Any], *args: Any) -> tuple[Program, Any]:
    """The program of `fn` over the leaves of `args`, and the tree structure of its result."""
    structure = []

    def flat(*args: Any) -> list[Any]:
        leaves, treedef = jax.tree.flatten(fn(*args))
        structure.append(treedef)
        return leaves

    return program(jax.make_jaxpr(flat)(*args)), structure[0]


def mark_gradient(grads: Any) -> Any:
    """The same tree, which a traced program then shows to be a gradient. It compiles to nothing."""
    return checkpoint_name(grads, _GRADIENT)


def marks_gradient(equation: Equation) -> bool:
    return equation.primitive.name == "name" and equation.params["name"] == _GRADIENT


def is_reference(atom: Atom) -> bool:
    return isinstance(atom.aval, jax.ref.AbstractRef)


def is_literal(atom: Atom) -> bool:
    return isinstance(atom, core.Literal)


def variables(atoms: Sequence[Atom]) -> list[Atom]:
    return [atom for atom in atoms if not is_literal(atom)]


def inner_programs(equation: Equation) -> Iterator[Program]:
    """The programs inside an equation: a body, or the branches of a `cond`."""
    for value in equation.params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, (core.Jaxpr, core.ClosedJaxpr)):
                yield program(item)


def body(equation: Equation) -> Program:
    """The inner program of a call or a `scan`."""
    return program(equation.params.get("call_jaxpr") or equation.params["jaxpr"])


def scan_layout(equation: Equation) -> tuple[int, int]:
    """How many of a `scan`'s operands are constants, and how many then are carried."""
    if "num_consts" in equation.params:
        return equation.params["num_consts"], equation.params["num_carry"]
    constants, carry, _ = equation.params["ft_in"].unpack()
    return len(constants), len(carry)


def bind(equation: Equation, operands: Sequence[Any], **overrides: Any) -> list[Any]:
    """Runs one equation as it stands."""
    params = equation.primitive.get_bind_params({**equation.params, **overrides})
    source, scope = equation.source_info, source_info_util.current_name_stack()
    origin = source_info_util.user_context(source.traceback, name_stack=scope + source.name_stack)
    with origin, equation.ctx.manager:
        result = equation.primitive.bind(*operands, **params)
    return list(result) if equation.primitive.multiple_results else [result]


def evaluate(
    traced: Program,
    operands: Sequence[Any],
    run: Callable[[Equation, Sequence[Any]], list[Any]] = bind,
) -> list[Any]:
    values = {**traced.constants, **dict(zip(traced.inputs, operands, strict=True))}

    def read(atom: Atom) -> Any:
        return atom.val if is_literal(atom) else values[atom]

    for equation in traced.equations:
        results = run(equation, [read(atom) for atom in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in traced.outputs]


def retrace_inner(
    equation: Equation, run: Callable[[Equation, Sequence[Any]], list[Any]]
) -> dict[str, Any]:
    """The equation's parameters, with each inner program traced again through `run`."""

    def retrace(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(retrace, value))
        if not isinstance(value, (core.Jaxpr, core.ClosedJaxpr)):
            return value
        inner = program(value)
        types = [atom.aval for atom in inner.inputs]
        closed = jax.make_jaxpr(lambda *operands: evaluate(inner, operands, run))(*types)
        return closed if isinstance(value, core.ClosedJaxpr) else closed.jaxpr

    return {name: retrace(value) for name, value in equation.params.items()}


def prune(traced: Program) -> Program:
    """The program without the equations that neither its outputs nor its effects need."""
    needed = set(variables(traced.outputs))
    kept = []
    for equation in reversed(traced.equations):
        if equation.effects or needed.intersection(equation.outvars):
            kept.append(equation)
            needed.update(variables(equation.invars))
    return traced._replace(equations=kept[::-1])


def leading_to(traced: Program, atoms: Sequence[Atom], known: Collection[Atom] = ()) -> Program:
    """The part of the program that makes `atoms` from its inputs and from the atoms `known`."""
    needed = set(variables(atoms)).difference(known)
    kept = []
    for equation in reversed(traced.equations):
        if needed.intersection(equation.outvars):
            kept.append(equation)
            needed.update(atom for atom in variables(equation.invars) if atom not in known)
    return traced._replace(equations=kept[::-1], outputs=atoms)


def values_of(
    traced: Program, atoms: Sequence[Atom], operands: Sequence[Any], known: Mapping[Atom, Any]
) -> list[Any]:
    """Computes `atoms` and nothing else, taking the `known` values as they are."""
    part = leading_to(traced, atoms, known)

    def run(equation: Equation, operands: Sequence[Any]) -> list[Any]:
        return list(map(known.get, equation.outvars, bind(equation, operands)))

    return evaluate(part._replace(constants={**traced.constants, **known}), operands, run)


def inline(traced: Program, opens: Callable[[Equation], bool]) -> Program:
    """The same program, with the body of each call that `opens` chooses in place of the call."""
    equations: list[Equation] = []
    constants: dict[Atom, Any] = {}

    def visit(inner: Program, operands: Sequence[Atom], call: Equation | None) -> list[Atom]:
        # One body may be called twice, so each visit has variables of its own.
        renamed = {atom: core.Var(atom.aval) for atom in inner.constants}
        constants.update({renamed[atom]: value for atom, value in inner.constants.items()})
        renamed |= dict(zip(inner.inputs, operands, strict=True))

        def read(atoms: Sequence[Atom]) -> list[Atom]:
            return [atom if is_literal(atom) else renamed[atom] for atom in atoms]

        for equation in inner.equations:
            equation = equation.replace(source_info=with_line(equation, call).source_info)
            if opens(equation):
                results = visit(body(equation), read(equation.invars), equation)
            else:
                results = [core.Var(atom.aval) for atom in equation.outvars]
                equations.append(equation.replace(invars=read(equation.invars), outvars=results))
            renamed.update(zip(equation.outvars, results, strict=True))
        return read(inner.outputs)

    return Program(traced.inputs, visit(traced, traced.inputs, None), equations, constants)


def with_line(equation: Equation, call: Equation | None) -> Equation:
    """The equation or, if it lies within one of JAX's own functions, the call of that."""
    return equation if call is None or source_info_util.summarize(equation.source_info) else call


def line_of(equation: Equation) -> str:
    """The file, line and function of the user's code from which an equation comes."""
    return source_info_util.summarize(equation.source_info) or "an unknown line"


def named_axes(equation: Equation) -> frozenset[Any]:
    """The device axes over which an equation exchanges data."""
    if equation.primitive.name not in _COLLECTIVES:
        return frozenset()
    names = equation.params.get("axes", equation.params.get("axis_name"))
    names = names if isinstance(names, (tuple, list)) else (names,)
    return frozenset(name for name in names if not isinstance(name, int))


def while_layout(equation: Equation) -> tuple[Program, int, Program, int]:
    """A `while`'s condition and body, each with the number of constant operands it takes."""
    params = equation.params
    condition, step = program(params["cond_jaxpr"]), program(params["body_jaxpr"])
    return condition, params["cond_nconsts"], step, params["body_nconsts"]


def walk(traced: Program) -> Iterator[Program]:
    """The program and all those nested in it. One that is called repeatedly comes once."""
    pending, seen = [traced], set()
    while pending:
        outer = pending.pop()
        yield outer
        for equation in outer.equations:
            for inner in inner_programs(equation):
                key = id(inner.equations), *map(id, inner.constants.values())
                if key not in seen:
                    seen.add(key)
                    pending.append(inner)


def uses(traced: Program, primitives: Collection[str]) -> bool:
    """Whether one of the primitives occurs, at any depth."""
    return any(e.primitive.name in primitives for inner in walk(traced) for e in inner.equations)


def acts_on_the_outside(traced: Program) -> bool:
    """Whether it matters how often the program runs: it calls back, or holds a reference."""
    if not any(equation.effects for equation in traced.equations):
        return False
    return any(map(is_reference, traced.constants)) or uses(traced, _CALLBACKS)


def captured_values(traced: Program) -> Iterator[Any]:
    """Everything that the traced function took from closures, as constants or as literals."""
    for inner in walk(traced):
        yield from inner.constants.values()
        operands: list[Atom] = [atom for equation in inner.equations for atom in equation.invars]
        yield from (atom.val for atom in [*operands, *inner.outputs] if is_literal(atom))


def shape(atom: Atom) -> tuple[int, ...]:
    """The shape of an array, and () for a token or another value without one."""
    return getattr(atom.aval, "shape", ())


def dtype(atom: Atom) -> Any:
    """The dtype of an array, and float0 for a token or another value without one."""
    return getattr(atom.aval, "dtype", jax.dtypes.float0)


def is_floating(atom: Atom) -> bool:
    return bool(jax.dtypes.issubdtype(dtype(atom), jnp.inexact))
