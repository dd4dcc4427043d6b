"""Skips work at compile time where two values turn out to be the same computation.

XLA merges equal computations, but too late to simplify what is made of them: `a + (c - b)` still
keeps `a` in memory when `b` is `a`. While a program is lowered, both can be read and compared.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir

from optax_sam._base.trees import PyTree


def if_same(one: PyTree, other: PyTree, shortcut: PyTree, general: PyTree) -> PyTree:
    """`general`, or `shortcut` if `one` and `other` are computed alike. The two must then agree."""
    results = _if_same.bind(*jax.tree.leaves((one, other, shortcut, general)))
    return jax.tree.unflatten(jax.tree.structure(general), results)


def _general(operands: Sequence[Any]) -> list[Any]:
    return list(operands[len(operands) // 4 * 3 :])


def _signature(value: Any) -> Any:
    """All that makes a result, other than operands and bodies."""
    operation = value.owner.operation
    attributes = [operation.attributes[i] for i in range(len(operation.attributes))]
    types = [[x.type for x in values] for values in (operation.operands, operation.results)]
    place = [*operation.results].index(value), len(operation.regions)
    return operation.name, {x.name: x.attr for x in attributes}, types, place


def _is_stateful(operation: Any) -> bool:
    has_effect = "has_side_effect" in operation.attributes
    return operation.name == "stablehlo.rng" or (
        has_effect and operation.attributes["has_side_effect"].value
    )


def _returned(block: Any) -> list[Any]:
    return list([*block.operations][-1].operands)


def _source(value: Any, calls: tuple[Any, ...], functions: Any) -> tuple[Any, tuple[Any, ...]]:
    """Follows a value into and out of functions. `calls` are those that it is inside of."""
    while True:
        if isinstance(value.owner, ir.Block):
            if not calls or value.owner.owner.operation.name != "func.func":
                return value, calls
            value, calls = calls[-1].operands[[*value.owner.arguments].index(value)], calls[:-1]
        elif (call := value.owner.operation).name == "func.call":
            body = functions[call.attributes["callee"].value].regions[0].blocks[0]
            value, calls = _returned(body)[[*call.results].index(value)], (*calls, call)
        else:
            return value, calls


def _are_same(ones: Sequence[Any], others: Sequence[Any], module: Any) -> bool:
    """Whether each pair of values comes from the same inputs by the same operations."""
    functions, seen = ir.SymbolTable(module.operation), set()
    pending = [((one, ()), (other, ())) for one, other in zip(ones, others, strict=True)]
    while pending:
        pair = (one, calls), (other, other_calls) = tuple(
            _source(value, inside, functions) for value, inside in pending.pop()
        )
        if pair[0] == pair[1] or pair in seen:
            continue
        seen.add(pair)
        if isinstance(one.owner, ir.Block) or isinstance(other.owner, ir.Block):
            return False
        first, second = one.owner.operation, other.owner.operation
        if _signature(one) != _signature(other) or _is_stateful(first):
            return False
        operands = [*zip(first.operands, second.operands, strict=True)]
        for regions in zip(first.regions, second.regions, strict=True):
            block, other_block = (region.blocks[0] for region in regions)
            arguments = zip(block.arguments, other_block.arguments, strict=True)
            seen.update(((x, calls), (y, other_calls)) for x, y in arguments)
            operands += zip(_returned(block), _returned(other_block), strict=True)
        pending += [((x, calls), (y, other_calls)) for x, y in operands]
    return True


def _lower(context: Any, *operands: Any) -> list[Any]:
    count = len(operands) // 4
    if _are_same(operands[:count], operands[count : 2 * count], context.module_context.module):
        return list(operands[2 * count : 3 * count])
    return _general(operands)


_if_same = core.Primitive("optax_sam_if_same")
_if_same.multiple_results = True
_if_same.def_impl(lambda *operands: _general(operands))
_if_same.def_abstract_eval(lambda *types: _general(types))
ad.primitive_jvps[_if_same] = lambda primals, tangents: (_general(primals), _general(tangents))
batching.primitive_batchers[_if_same] = lambda operands, axes: (_general(operands), _general(axes))
# A cached lowering would see the arguments of a function, and not where they come from.
mlir.register_lowering(_if_same, _lower, cacheable=False)
