"""Calls a loss that names mesh axes on parts of the batch that the devices do not divide.

A loss that calls `shard_map`, or places its examples on Explicit axes, cannot be traced on one
example. So it is traced on the fewest examples that it takes, and on two and three times as many.
The three programs may differ only in numbers that depend on the count of examples, and are replayed
with those numbers set for the part. Explicit shardings become constraints on Auto axes.
"""

import contextlib
import dataclasses
import inspect
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.sharding import NamedSharding, PartitionSpec

from optax_sam._base import checks, jaxprs, trees
from optax_sam._base.jaxprs import Equation, Program
from optax_sam._loss.call import Call
from optax_sam._loss.graph import Graph
from optax_sam._loss.twins import Twins

Arrays = list[Any]


def _refusal(equation: Equation | None, what: str) -> ValueError:
    where = f", at {jaxprs.line_of(equation)}," if equation else ""
    return ValueError(
        "The loss names mesh axes, so it cannot be called on fewer examples than there are "
        f"devices, and{where} {what}. Make m or microbatch_size a multiple of the devices, or put "
        "the whole step inside shard_map and pass axis_name."
    )


def _wiring(program: Program) -> list[Any]:
    """Each equation's primitive and its operands' origins, followed by the outputs' origins."""
    made = (atom for equation in program.equations for atom in equation.outvars)
    places = {atom: i for i, atom in enumerate([*program.constants, *program.inputs, *made])}
    steps = [*((e.primitive, e.invars) for e in program.equations), (None, program.outputs)]
    return [(name, [places[x] for x in jaxprs.variables(atoms)]) for name, atoms in steps]


def _plain(aval: Any, shape: Sequence[int]) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, aval.dtype, weak_type=aval.weak_type)


def _on_auto_axes(x: Any) -> Any:
    """Replicates an array that lies on Explicit axes onto the current mesh."""
    if not (isinstance(x, jax.Array) and jax.typeof(x).sharding.mesh.explicit_axes):
        return x
    return jax.sharding.reshard(x, NamedSharding(jax.sharding.get_abstract_mesh(), PartitionSpec()))


class _Replay(NamedTuple):
    """Replays, for `size` examples, the programs for 1, 2 and 3 times `base` examples.

    If `size` is `base`, only the first program is needed.
    """

    size: int
    base: int
    mesh: Any  # The mesh with Explicit axes on which the programs were traced, if any.

    def on_explicit_mesh(self) -> contextlib.AbstractContextManager[Any]:
        return jax.sharding.use_abstract_mesh(self.mesh) if self.mesh else contextlib.nullcontext()

    def number(self, values: Sequence[Any], equation: Equation | None) -> Any:
        """Extrapolates a number to `size` examples. It or its reciprocal must be linear in size."""
        if all(x is values[0] or np.array_equal(x, values[0]) for x in values):
            return values[0]
        if any(map(np.ndim, values)):
            raise _refusal(equation, "a constant array changes with the count of examples")
        if np.isnan(np.array(values, np.float64)).all():
            return values[0]
        dtype = np.asarray(values[0]).dtype
        is_integer = np.issubdtype(dtype, np.integer)
        for power in (1,) if is_integer else (1, -1):
            with np.errstate(all="ignore"):
                first, second, third = np.array(values, np.float64) ** power
                found = (first + (second - first) * (self.size - self.base) / self.base) ** power
            rounding = 0 if power == 1 else 4 * float(jnp.finfo(dtype).eps)
            is_linear = abs(third - 2 * second + first) <= rounding * abs(third)
            if is_linear and np.isfinite(found) and not (is_integer and found % 1):
                return int(found) if type(values[0]) is int else dtype.type(found)
        raise _refusal(equation, "a number does not follow the count of examples linearly")

    def parameter(self, values: Sequence[Any], equation: Equation) -> Any:
        first = values[0]
        if type(first) is tuple:
            return tuple(self.parameter(x, equation) for x in zip(*values, strict=True))
        if isinstance(first, (core.Jaxpr, core.ClosedJaxpr)):
            inner = list(map(jaxprs.program, values))
            inputs = zip(*(program.inputs for program in inner), strict=True)
            types = [_plain(atoms[0].aval, self.shape(atoms, equation)) for atoms in inputs]
            closed = jax.make_jaxpr(lambda *operands: self.run(inner, operands))(*types)
            return closed if isinstance(first, core.ClosedJaxpr) else closed.jaxpr
        if isinstance(first, NamedSharding) and first.mesh.explicit_axes:
            return None
        if isinstance(first, numbers.Number):
            return self.number(values, equation)
        if not callable(first) and any(x != first for x in values):
            raise _refusal(equation, "an operation changes with the count of examples")
        return first

    def shape(self, atoms: Sequence[jaxprs.Atom], equation: Equation) -> tuple[int, ...]:
        return self.parameter([jaxprs.shape(atom) for atom in atoms], equation)

    def run(self, programs: Sequence[Program], operands: Sequence[Any]) -> Arrays:
        first = programs[0]
        if any(_wiring(program) != _wiring(first) for program in programs[1:]):
            raise _refusal(None, "it runs other operations for another count of examples")
        constants = zip(*(program.constants.values() for program in programs), strict=True)
        values = dict(zip(first.inputs, operands, strict=True))
        for atom, alike in zip(first.constants, constants, strict=True):
            values[atom] = _on_auto_axes(self.number(alike, None))

        def read(atoms: Sequence[Sequence[jaxprs.Atom]], equation: Equation | None) -> Arrays:
            return [
                self.number([x.val for x in alike], equation)
                if jaxprs.is_literal(alike[0])
                else values[alike[0]]
                for alike in zip(*atoms, strict=True)
            ]

        for alike in zip(*(program.equations for program in programs), strict=True):
            results = self.bind(alike, read([e.invars for e in alike], alike[0]))
            values.update(zip(alike[0].outvars, results, strict=True))
        return read([program.outputs for program in programs], None)

    def bind(self, alike: Sequence[Equation], operands: Arrays) -> Arrays:
        equation = alike[0]
        primitive, params = equation.primitive, equation.params
        if primitive.name in jaxprs.INLINE_CALLS:
            return self.run(list(map(jaxprs.body, alike)), operands)
        if primitive.name in jaxprs.CUSTOM_DERIVATIVES:
            return self.with_its_derivative(alike, operands)
        if primitive.name == "shard_map":
            return self.shard_map(alike, operands)
        placed = params.get("dst_sharding") or params.get("out_sharding")
        if primitive.name == "sharding_constraint" and self.mesh:
            placed = params["sharding"]
        if not (placed and primitive.name in ("reshard", "mesh_cast", "sharding_constraint")):
            own = {key: self.parameter([e.params[key] for e in alike], equation) for key in params}
            # Not under the equation's own context, which holds the mesh that it was traced on.
            result = primitive.bind(*operands, **primitive.get_bind_params(own))
            operands = list(result) if primitive.multiple_results else [result]
        if not (isinstance(placed, NamedSharding) and any(placed.spec)):
            return operands
        mesh = jax.sharding.get_abstract_mesh()
        return jax.lax.with_sharding_constraint(
            operands, NamedSharding(mesh, PartitionSpec(*placed.spec))
        )

    def with_its_derivative(self, alike: Sequence[Equation], operands: Arrays) -> Arrays:
        """A call with a custom derivative, whose rule is traced and replayed in the same way."""
        fixed = alike[0].params["num_consts"]
        varied = [i for i, x in enumerate(alike[0].invars) if i >= fixed and jaxprs.is_floating(x)]
        floating = [i for i, x in enumerate(alike[0].outvars) if jaxprs.is_floating(x)]

        def derivative(arrays: Arrays, vectors: Arrays, *, forward: bool) -> Arrays:
            with self.on_explicit_mesh():
                rules = [jaxprs.derivative_rule(e, varied, forward=forward) for e in alike]
            return self.run(rules, [*arrays, *vectors])

        def primal(arrays: Arrays) -> Arrays:
            return self.run(list(map(jaxprs.body, alike)), arrays)

        def pushed(primals: Any, tangents: Any) -> tuple[Arrays, Arrays]:
            results = forward(*primals)
            found = derivative(primals[0], [tangents[0][i] for i in varied], forward=True)
            by_place = dict(zip(floating, found, strict=True))
            zeros = [np.zeros(jnp.shape(x), jax.dtypes.float0) for x in results]
            return results, [by_place.get(*x) for x in enumerate(zeros)]

        def pulled(arrays: Arrays, cotangents: Arrays) -> tuple[Arrays]:
            found = derivative(arrays, [cotangents[i] for i in floating], forward=False)
            return (list(map(dict(zip(varied, found, strict=True)).get, range(len(arrays)))),)

        if alike[0].primitive.name == "custom_jvp_call":
            forward = jax.custom_jvp(primal)
            forward.defjvp(pushed)
            return forward(operands)
        reverse = jax.custom_vjp(primal)
        reverse.defvjp(lambda arrays: (reverse(arrays), arrays), pulled)
        return reverse(operands)

    def shard_map(self, alike: Sequence[Equation], operands: Arrays) -> Arrays:
        """Runs the user's `shard_map` as it was traced, on `base` examples at a time."""
        equation = alike[0]

        def as_written(arrays: Arrays) -> Arrays:
            if not self.mesh:
                return jaxprs.bind(equation, arrays)
            with self.on_explicit_mesh():
                specs = [x.aval.sharding.spec for x in equation.invars]  # type: ignore[attr-defined]
                wanted = [NamedSharding(self.mesh, spec) for spec in specs]
                placed = jax.sharding.reshard(arrays, wanted)
                results = jaxprs.bind(equation, placed)
            return list(map(_on_auto_axes, results))

        def example_axis(*atoms: jaxprs.Atom) -> int | None:
            sizes = list(zip(*map(jaxprs.shape, atoms), strict=True))
            axes = [axis for axis, x in enumerate(sizes) if x[0] != x[-1]]
            if len(axes) > 1 or any(sizes[a][0] % self.base for a in axes):
                raise _refusal(equation, "its shard_map mixes examples")
            return axes[0] if axes else None

        in_axes = list(map(example_axis, *(e.invars for e in alike)))
        out_axes = list(map(example_axis, *(e.outvars for e in alike)))
        if all(axis is None for axis in in_axes + out_axes):
            return as_written(operands)
        if None in out_axes or all(axis is None for axis in in_axes):
            raise _refusal(equation, "its shard_map does not map examples to examples")
        bodies = [Graph(jaxprs.body(e), range(len(operands)), backward=False) for e in alike[:2]]
        if Twins(*bodies).changed:  # The body runs unedited, with the numbers of `base` examples.
            raise _refusal(equation, "its shard_map computes with the count of examples")

        def of_base(rows: Arrays, others: Arrays) -> Arrays:
            own, rest = iter(rows), iter(others)
            results = as_written(
                [next(rest) if a is None else _joined(next(own), a) for a in in_axes]
            )
            return [_by_row(x, a, self.base) for x, a in zip(results, out_axes, strict=True)]

        def of_any(rows: Arrays, others: Arrays) -> Arrays:
            count = len(rows[0])
            if spare := -count % self.base:
                rows = [jnp.concatenate([x, *[x[:1]] * spare]) for x in rows]
            if count <= self.base:
                return [x[:count] for x in of_base(rows, others)]
            rows = [x.reshape(self.base, -1, *x.shape[1:]) for x in rows]
            results = jax.vmap(of_base, (1, None), 1)(rows, others)
            return [jax.lax.collapse(x, 0, 2)[:count] for x in results]

        pairs = list(zip(operands, in_axes, strict=True))
        rows = [_by_row(x, axis, self.size) for x, axis in pairs if axis is not None]
        results = _row_by_row(of_any, rows, [x for x, axis in pairs if axis is None])
        return list(map(_joined, results, out_axes))


def _by_row(x: jax.Array, axis: Any, count: int) -> jax.Array:
    """Splits `axis`, which holds `count` examples, and moves the examples to a new leading axis."""
    return jnp.moveaxis(x.reshape(*x.shape[:axis], count, -1, *x.shape[axis + 1 :]), axis, 0)


def _joined(x: jax.Array, axis: Any) -> jax.Array:
    """The inverse of `_by_row`."""
    return jax.lax.collapse(jnp.moveaxis(x, 0, axis), axis, axis + 2)


def _row_by_row(fn: Callable[[Arrays, Arrays], Arrays], rows: Arrays, others: Arrays) -> Arrays:
    """`fn(rows, others)`, for an `fn` that treats each row alone. `vmap` folds into the rows.

    The examples of a `vmap` then fill a `shard_map`'s devices, instead of each being padded.
    """

    def mapped(count: int, is_mapped: Any, rows: Arrays, others: Arrays) -> tuple[Arrays, Any]:
        if any(is_mapped[1]):
            axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_mapped))
            results = jax.vmap(fn, axes)(rows, others)
        else:
            pairs = zip(rows, is_mapped[0], strict=True)
            rows = [x if flag else jnp.broadcast_to(x, (count, *x.shape)) for x, flag in pairs]
            results = _row_by_row(fn, [jax.lax.collapse(x, 0, 2) for x in rows], others)
            results = [x.reshape(count, -1, *x.shape[1:]) for x in results]
        return results, [True] * len(results)

    def forward(*primals: Any) -> tuple[Arrays, Any]:
        rows, others = jax.tree.map(lambda x: x.value, primals)
        # Whether `others` is differentiated, as () or None, since a boolean would be traced.
        others_vary = () if any(x.perturbed for x in primals[1]) else None
        return call(rows, others), (rows, others, others_vary)

    def backward(residuals: Any, cotangents: Arrays) -> tuple[Any, Any]:
        rows, others, others_vary = residuals
        cotangents = [
            jnp.zeros(x.shape, x.dtype) if isinstance(x, jax.custom_derivatives.SymbolicZero) else x
            for x in cotangents
            if x.dtype != jax.dtypes.float0
        ]

        def pull_back(rows: Arrays, others: Arrays, cotangents: Arrays) -> tuple[Arrays, Arrays]:
            return jax.vjp(lambda *x: list(filter(trees.is_floating, fn(*x))), rows, others)[1](
                cotangents
            )

        def of_rows(both: Arrays, others: Arrays) -> Arrays:
            found, _ = pull_back(both[: len(rows)], others, both[len(rows) :])
            return [x for x in found if x.dtype != jax.dtypes.float0]

        if others_vary is not None:  # Each example of a `vmap` has its own cotangent for `others`.
            return pull_back(rows, others, cotangents)
        found = iter(_row_by_row(of_rows, rows + cotangents, others))
        return [next(found) if trees.is_floating(x) else None for x in rows], [None] * len(others)

    folding = jax.custom_batching.custom_vmap(fn)
    folding.def_vmap(mapped)
    call = jax.custom_vjp(lambda rows, others: folding(rows, others))
    call.defvjp(forward, backward, symbolic_zeros=True)
    return call(rows, others)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _OfAnySize:
    """Wraps a call's function to take any number of the call's examples, on Auto axes."""

    fn: Callable[..., Any]
    types: tuple[Any, ...] = dataclasses.field(metadata={"static": True})  # Of the call's arrays.
    mesh: Any = dataclasses.field(metadata={"static": True})

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.fn)

    def __call__(self, params: Any, /, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten(Call(self.fn, params, args, kwargs))
        if len(leaves) != len(self.types):  # Other arguments than the loss's: no replay.
            return self.fn(params, *args, **kwargs)
        places = [i for i, aval in enumerate(self.types) if aval is not None]
        arrays, avals = [jnp.asarray(leaves[i]) for i in places], [self.types[i] for i in places]
        is_cut = [
            x.ndim == t.ndim and x.shape != t.shape for x, t in zip(arrays, avals, strict=True)
        ]
        size, whole = next(
            ((len(x), t.shape[0]) for x, t, cut in zip(arrays, avals, is_cut, strict=True) if cut),
            (1, 1),
        )

        def call(arrays: Arrays) -> Any:
            new = dict(zip(places, arrays, strict=True))
            return jax.tree.unflatten(structure, [new.get(*x) for x in enumerate(leaves)])()

        def trace(count: int) -> tuple[Program, Any]:
            shapes = [
                (count, *x.shape[1:]) if cut else x.shape
                for x, cut in zip(arrays, is_cut, strict=True)
            ]
            with _Replay(size, count, self.mesh).on_explicit_mesh():
                return jaxprs.trace(call, list(map(_like, avals, arrays, shapes)))

        for base in (size, *(n for n in range(2, whole) if whole % n == 0 and n != size)):
            with contextlib.suppress(ValueError, TypeError):  # A real error recurs at `whole`.
                first, result = trace(base)
                break
        else:
            (first, result), base = trace(whole), whole
        programs = [first, *(trace(n * base)[0] for n in (2, 3) if base != size)]
        return result.unflatten(_Replay(size, base, self.mesh).run(programs, arrays))


def _like(aval: Any, x: jax.Array, shape: tuple[int, ...]) -> Any:
    """The type of `x` with another shape, placed as `aval` is where the devices divide it."""
    mesh, spec = aval.sharding.mesh, tuple(aval.sharding.spec)[aval.ndim - len(shape) :]
    devices = [math.prod(mesh.shape[name] for name in jax.tree.leaves(names)) for names in spec]
    kept = [None if n % d else names for names, n, d in zip(spec, shape, devices, strict=False)]
    return jax.typeof(x).update(shape=shape, sharding=NamedSharding(mesh, PartitionSpec(*kept)))


def adapt(call: Call, mesh: Any) -> Call:
    """The same call, made to take any part of its batch. `mesh` is the Explicit mesh, or None."""
    types = tuple(jax.typeof(x) if checks.is_array(x) else None for x in jax.tree.leaves(call))
    return call._replace(fn=_OfAnySize(call.fn, types, mesh))
