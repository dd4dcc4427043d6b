"""What a rule is given, and the register of rules."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_sam._base import jaxprs
from optax_sam._factored import lazy
from optax_sam._factored.layout import Unfactorable
from optax_sam._factored.lazy import Dense, Lazy, Value
from optax_sam._factored.low_rank import LowRank
from optax_sam._factored.scope import Scope


class Site(NamedTuple):
    """One equation, at one place in the program."""

    equation: jaxprs.Equation
    scope: Scope
    origin: Hashable
    refusal: str  # Why an earlier pass ruled out starting a lazy value here, or "".
    densify: Callable[[Value, str], Dense]
    doubt: Callable[[jax.Array], None]  # Records a flag. If it is true, the example is redone.
    factors: dict[Hashable, Any]  # The cache of this program's factors, for `products.defer`.
    may_shrink: bool  # Whether the program has a product that could make large factors small.

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def shape(self) -> tuple[int, ...]:
        return jaxprs.shape(self.equation.outvars[0])

    @property
    def dtype(self) -> Any:
        return jaxprs.dtype(self.equation.outvars[0])

    def run(self, *operands: Any, **overrides: Any) -> jax.Array:
        return jaxprs.bind(self.equation, operands, **overrides)[0]

    @property
    def makes_activation(self) -> bool:
        """Whether the result is one of the model's own values, which are formed as written."""
        return self.scope.is_activation(self.equation.outvars[0])

    def require_start(self, too_large: str = "") -> None:
        """Raises `Unfactorable` unless a lazy value may start here.

        A gradient may start even if it is `too_large`, provided that a projection could shrink it.
        """
        if too_large and not (self.may_shrink and self.equation.outvars[0] in self.scope.gradients):
            raise Unfactorable(too_large)
        if self.refusal:
            raise Unfactorable(self.refusal)
        self.require_ordinary_float()

    def require_ordinary_float(self) -> None:
        """Refuses an integer result or one under 16 bits, since that rounding must be kept."""
        if not jnp.issubdtype(self.dtype, jnp.inexact) or jnp.finfo(self.dtype).bits < 16:
            raise Unfactorable(f"it is rounded to {self.dtype}")

    def needs_dense(self) -> Unfactorable:
        return Unfactorable(f"`{self.equation.primitive.name}` needs it dense")


Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
# The rules that may turn dense operands into a lazy result.
STARTERS = frozenset(
    {"dot_general", "ragged_dot_general", "conv_general_dilated"}
    | {"scatter-add", "scatter_add", "pad", "mul", "div"}
)
# The rules for equations with a `Product` among their operands.
PRODUCT_RULES: dict[str, Rule] = {}


def rule(*names: str, of: dict[str, Rule] = RULES) -> Callable[[Rule], Rule]:
    def register(fn: Rule) -> Rule:
        of.update(dict.fromkeys(names, fn))
        return fn

    return register


def product_rule(*names: str) -> Callable[[Rule], Rule]:
    return rule(*names, of=PRODUCT_RULES)


def scalar_of(value: Value) -> jax.Array | None:
    """The number that all of an operand's entries equal, if that is known."""
    if not isinstance(value, Dense):
        return None
    return jnp.reshape(value.array, ()) if jnp.size(value.array) == 1 else value.fill


def unchanged(term: LowRank) -> LowRank:
    return term


def as_summand(site: Site, value: Value, shape: Sequence[int]) -> Lazy:
    """Converts an operand of a sum to `Lazy`. Refuses a dense one that varies between examples."""
    if isinstance(value, Lazy) and value.shape == tuple(shape):
        return value
    if not isinstance(value, Dense):
        raise site.needs_dense()
    if value.varies:
        raise Unfactorable(value.why or "it is added to an array that differs between examples")
    array = jnp.broadcast_to(jnp.asarray(value.array, site.dtype), shape)
    summand = lazy.of_shared(array)
    return summand.replace(shared=()) if value.is_zero else summand
