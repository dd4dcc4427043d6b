"""All knowledge of how JAX lays out traced programs, which differs between its releases."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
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
    """Tags the leaves as gradients, for `marks_gradient` to find. The tag compiles to nothing."""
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
    """Returns a `scan`'s numbers of constants and of carries. Its operands come in that order."""
    if "num_consts" in equation.params:
        return equation.params["num_consts"], equation.params["num_carry"]
    constants, carry, _ = equation.params["ft_in"].unpack()
    return len(constants), len(carry)


def called(equation: Equation) -> tuple[Program, list[int]] | None:
    """Returns a call's inner program and the positions of its operands, or None if not a call."""
    positions = list(range(len(equation.invars)))
    if equation.primitive.name == "custom_linear_solve":
        lengths = equation.params["const_lengths"]
        own = positions[lengths.matvec + lengths.vecmat :][: lengths.solve]
        return program(equation.params["jaxprs"].solve), own + positions[sum(lengths) :]
    if equation.primitive.name.startswith(("reduce", "scatter")):  # Their programs combine entries.
        return None
    outside = list(map(shape, [*equation.invars, *equation.outvars]))
    for inner in inner_programs(equation):
        if list(map(shape, [*inner.inputs, *inner.outputs])) == outside:
            return inner, positions
    return None


def derivative_rule(equation: Equation, positions: Sequence[int], *, forward: bool) -> Program:
    """The program of a call's derivative in some of its operands, by the call's own rule.

    It takes the operands, and then their tangents if `forward`, or else the results' cotangents.
    """

    def derivative(values: list[Any], vectors: list[Any]) -> Any:
        def call(chosen: list[Any]) -> list[Any]:
            new = dict(zip(positions, chosen, strict=True))
            results = bind(equation, [new.get(i, x) for i, x in enumerate(values)])
            return list(itertools.compress(results, map(is_floating, equation.outvars)))

        at = [values[i] for i in positions]
        return jax.jvp(call, [at], [vectors])[1] if forward else jax.vjp(call, at)[1](vectors)

    varied = [equation.invars[i] for i in positions]
    vectors = varied if forward else filter(is_floating, equation.outvars)
    with equation.ctx.manager:
        return trace(derivative, *([x.aval for x in xs] for xs in (equation.invars, vectors)))[0]


def counts(loop: Program, start: Atom, end: Atom) -> bool:
    """Whether a loop's body adds 1 to a carry, as that of `fori_loop` does."""
    adds: Any = [
        e.invars for e in loop.equations if e.outvars == [end] and e.primitive.name == "add"
    ]
    return any(a is start and is_literal(b) and b.val == 1 for a, b in adds)


def shard_map_layout(equation: Equation) -> tuple[dict[Any, int], list[Any], list[Any]]:
    """The mesh axes' sizes, and the mesh axes that cut each axis of each operand and result."""
    params = equation.params
    manual = params["newly_manual_axes"]
    sizes = {name: size for name, size in params["mesh"].shape.items() if name in manual}

    def names(spec: Any, atom: Atom) -> list[list[Any]]:
        entries = [*spec, *[None] * (len(shape(atom)) - len(spec))]
        return [[name for name in jax.tree.leaves(entry) if name in sizes] for entry in entries]

    inputs = list(map(names, params["in_specs"], equation.invars))
    return sizes, inputs, list(map(names, params["out_specs"], equation.outvars))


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


def with_line(equation: Equation, call: Equation | None) -> Equation:
    """Returns `equation` if it has a line of user code, else the enclosing `call`, if any."""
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
