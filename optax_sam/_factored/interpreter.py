"""Evaluates a traced program on lazy values.

An equation without a rule, or whose rule refuses, gets dense operands and runs as it stands.
That is what makes the engine exact for every program.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import jaxprs, trees, varying
from optax_sam._factored import control_flow, lazy, norms, rules
from optax_sam._factored import scope as scopes
from optax_sam._factored.layout import Unfactorable
from optax_sam._factored.lazy import Dense, Lazy, Product, Value
from optax_sam._factored.scope import Scope

_NORM = trees.overflow_free_norm.__name__  # type: ignore[attr-defined]
# If all of an operand's entries equal one number, so do those of these primitives' results.
_KEEP_FILL = frozenset({"broadcast_in_dim", "reshape", "transpose", "copy", "name"})
_ENTRYWISE = frozenset({"convert_element_type", "pvary", "mul", "div", "neg", "square"})


class Form(NamedTuple):
    """How one example's gradient for a leaf is held."""

    rank: int | None  # None if it is dense.
    held: int  # The bytes that it takes in this form.
    if_dense: int  # The bytes that it would take as a dense array, or 0 for looked-up rows.
    why_dense: str = ""


def _form(value: Value) -> Form:
    if isinstance(value, Dense):
        size, is_shared = trees.size_in_bytes(value.array), not value.varies
        return (
            Form(0, 0, 0)
            if is_shared and jnp.ndim(value.array) > 1
            else Form(None, size, size, value.why)
        )
    assert isinstance(value, Lazy)
    is_table = all(term.has_indices for term in value.terms)
    size = 0 if is_table else math.prod(value.shape) * np.dtype(value.dtype).itemsize
    return Form(value.rank, lazy.bytes_per_example(value), size)


class Interpreter:
    """One pass over a program.

    A lazy value that ends up dense has cost time and saved nothing. `refusals` records where
    each such value started, and why it failed, so that the next pass leaves it dense throughout.
    `doubts` collects traced flags. If any is true, this example's results may be inaccurate.
    """

    def __init__(self, refusals: dict[Hashable, str], *, may_shrink: bool, may_doubt: bool) -> None:
        self.ruled_out, self.may_shrink, self.may_doubt = refusals, may_shrink, may_doubt
        self.doubts: list[jax.Array] = []
        self.refusals = dict(refusals)
        self.started: set[Hashable] = set()
        self.gradients: dict[jaxprs.Atom, Form] = {}

    def doubt(self, flag: jax.Array) -> None:
        if not self.may_doubt:
            raise Unfactorable("its norm is taken on the way to a Gram matrix")
        self.doubts.append(flag)

    def densify(self, value: Value, reason: str) -> Dense:
        if isinstance(value, Dense):
            return value
        reason = (value.too_large if isinstance(value, Lazy) else "") or reason
        for origin in value.origins:
            self.refusals.setdefault(origin, reason)
        return Dense(lazy.to_array(value), varies=True, why=reason)

    def settle(self, value: Value, atom: jaxprs.Atom, reason: str = "") -> Value:
        """Multiplies a `Product` out, as factors if possible. Other values pass through."""
        if not isinstance(value, Product):
            return value
        try:
            return lazy.of_product(value)
        except Unfactorable as refusal:
            reason = reason if reason and not value.is_root else str(refusal)
            return Dense(self.as_array(value, atom, reason), True, why=reason)

    def as_array(self, value: Value, atom: jaxprs.Atom, reason: str) -> Any:
        """`value` as an array of the type that the program gives `atom`."""
        if isinstance(value, Dense):
            return value.array
        return _conform(self.densify(value, reason).array, atom)

    def run_inside(self, site: rules.Site, operands: Sequence[Value]) -> list[Value]:
        """Runs the program that a call or a loop holds."""
        return self.run(site.scope.inside(site.equation), operands, site.origin)

    def apart(self, site: rules.Site, operands: Sequence[Value]) -> tuple[list[Value], list[Any]]:
        """`run_inside` for use under a JAX transformation. Returns the results and the doubts."""
        outer, self.doubts = self.doubts, []
        try:
            return self.run_inside(site, operands), self.doubts
        finally:
            self.doubts = outer

    def run(self, scope: Scope, operands: Sequence[Value], path: Any) -> list[Value]:
        program = scope.program
        values: dict[jaxprs.Atom, Value] = dict(zip(program.inputs, operands, strict=True))
        values.update({atom: Dense(x, False) for atom, x in program.constants.items()})

        def read(atom: jaxprs.Atom) -> Value:
            if jaxprs.is_literal(atom):
                return Dense(atom.val, False, is_zero=not np.any(atom.val))
            return values[atom]

        factors: dict[Hashable, Any] = {}
        for position, equation in enumerate(program.equations):
            origin = (*path, position)
            refusal = self.ruled_out.get(origin, "")
            site = rules.Site(
                equation, scope, origin, refusal, self.densify, self.doubt, factors, self.may_shrink
            )
            results = self._step(site, [read(atom) for atom in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
            self.started.update(*(x.origins for x in results if isinstance(x, Lazy)))
            if jaxprs.marks_gradient(equation):
                self.gradients[equation.outvars[0]] = _form(results[0])
        return [read(atom) for atom in program.outputs]

    def _step(self, site: rules.Site, operands: list[Value]) -> list[Value]:
        equation, name = site.equation, site.equation.primitive.name
        if name not in jaxprs.INLINE_CALLS and any(isinstance(x, Product) for x in operands):
            reason = ""
            try:
                if name in rules.PRODUCT_RULES:
                    return _as_values([rules.PRODUCT_RULES[name](site, *operands)], equation)
            except Unfactorable as refusal:
                reason = str(refusal)
            pairs = zip(operands, equation.invars, strict=True)
            operands = [self.settle(x, atom, reason) for x, atom in pairs]
        any_lazy = not all(isinstance(x, Dense) for x in operands)
        # What comes out of a reference or a callback does not follow from the operands alone.
        varies = any_lazy or bool(equation.effects) or any(x.varies for x in operands)  # type: ignore[union-attr]
        reason = f"`{name}` needs it dense" if any_lazy else ""
        try:
            results = self._apply_rule(site, operands, any_lazy) if varies else None
        except Unfactorable as refusal:
            results, reason = None, str(refusal)
        if results is not None:
            return _as_values(results, equation)
        if name in jaxprs.INLINE_CALLS and not varies:  # Entering it finds arrays of zeros.
            return self.run_inside(site, operands)

        arrays = [
            self.as_array(x, v, reason) for x, v in zip(operands, equation.invars, strict=True)
        ]
        outputs = jaxprs.bind(equation, arrays)
        if name in _KEEP_FILL | _ENTRYWISE and (filled := _filled(site, operands, outputs[0])):
            return [filled]
        return [Dense(x, varies, why=reason or _inherited_reason(x, operands)) for x in outputs]

    def _for_norm(self, value: Value) -> Value:
        """Makes one leaf dense if its norm needs that, so that the others can stay factored."""
        reason = isinstance(value, Lazy) and (value.too_large or norms.needs_dense(value))
        return self.densify(value, reason) if reason else value

    def _apply_rule(self, site: rules.Site, operands: list[Value], any_lazy: bool) -> Any:
        """The equation's results, or None if it is to run as it stands."""
        equation, name = site.equation, site.equation.primitive.name
        if _is_norm(equation) and not any(isinstance(x, Product) for x in operands):
            operands = list(map(self._for_norm, operands))
            found = norms.of_tree(lazy.arrays(operands))
            if any(isinstance(x, Lazy) and norms.can_cancel(x) for x in operands):
                self.doubt(found.is_doubtful)
            return [found.norm]
        if name in scopes.ENTERED and not (any_lazy or site.scope.inside(equation).has_work):
            return None
        if name in jaxprs.INLINE_CALLS:
            return self.run_inside(site, operands)
        if any(map(jaxprs.is_reference, equation.invars)):
            return None
        if name in jaxprs.CHECKPOINTS:
            return control_flow.checkpoint(self, site, operands)
        if name == "scan":
            return control_flow.scan(self, site, operands)
        if name in jaxprs.CUSTOM_DERIVATIVES and any_lazy:
            return control_flow.custom_derivative(self, site, operands)
        if name in rules.RULES and (any_lazy or name in rules.STARTERS):
            results = rules.RULES[name](site, *operands)
            return results if equation.primitive.multiple_results else [results]
        return None


def _is_norm(equation: jaxprs.Equation) -> bool:
    is_named = equation.primitive.name == "jit" and equation.params["name"] == _NORM
    # Differentiation and `vmap` keep the name, but not the program.
    if not is_named or [jaxprs.shape(atom) for atom in equation.outvars] != [()]:
        return False
    types = [atom.aval for atom in equation.invars]
    (fresh,) = jaxprs.trace(trees.overflow_free_norm, types)[0].equations
    given, expected = ([e.primitive for e in jaxprs.body(x).equations] for x in (equation, fresh))
    return given == expected


def _as_values(results: Sequence[Any], equation: jaxprs.Equation) -> list[Value]:
    pairs = zip(results, equation.outvars, strict=True)
    return [x if isinstance(x, Value) else Dense(_conform(x, atom), True) for x, atom in pairs]


def _conform(array: jax.Array, atom: jaxprs.Atom) -> jax.Array:
    if array.dtype != atom.aval.dtype:
        array = array.astype(atom.aval.dtype)
    return varying.over(varying.of_type(atom.aval), array)


def _filled(site: rules.Site, operands: Sequence[Value], array: Any) -> Dense | None:
    """Returns the result with its `fill` set if each operand is filled by one number, else None."""
    dense = [x for x in operands if isinstance(x, Dense)]
    fills = [x.array if np.ndim(x.array) == 0 else x.fill for x in dense]
    unknown = len(dense) < len(operands) or any(fill is None for fill in fills)
    name = site.equation.primitive.name
    is_condition = site.dtype == bool and name in _KEEP_FILL
    if unknown or not (is_condition or jnp.issubdtype(site.dtype, jnp.inexact)):
        return None
    fill = fills[0] if name in _KEEP_FILL else site.run(*fills) if site.shape else array
    is_zero = dense[0].is_zero and name not in ("mul", "div")
    return Dense(array, any(x.varies for x in dense), fill, is_zero)


def _inherited_reason(result: Any, operands: Sequence[Value]) -> str:
    size = math.prod(getattr(result, "shape", ()))
    alike = [x for x in operands if isinstance(x, Dense) and x.why and x.array.size == size]
    return alike[0].why if alike else ""
