"""Refuses to cut a batch where that would give another number, and says what to do instead."""

import dataclasses
import itertools
import pathlib
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import jax

from optax_sam._base import checks, flow, jaxprs, leaves
from optax_sam._base.jaxprs import Equation
from optax_sam._base.trees import PyTree
from optax_sam._loss import batch as batches
from optax_sam._loss import example_flow
from optax_sam._loss.analysis import Analysis, analyse, takes
from optax_sam._loss.batch import Batch
from optax_sam._loss.bound import Loss
from optax_sam._loss.call import Call, Slot, candidates, name_of

_LIBRARIES = {pathlib.Path(jax.__file__).parent, pathlib.Path(__file__).parents[1]}
_MOST_READINGS = 16
REGROUP = (
    "If the leading axis is time, transpose the batch and turn it back inside the loss. Targets "
    "must be in the batch too. If the examples are meant to meet, leave the batch whole, or give "
    "it a leading axis of groups and return the mean of jax.vmap(loss) over them."
)


def readings(call: Call) -> Iterator[tuple[Slot, ...]]:
    """The sets of arguments that could be the batch, going by their leading sizes."""
    by_size: dict[int, list[Slot]] = {}
    for slot in candidates(call):
        parts = batches.parts("", call.arguments[slot])
        if len({x.size for x in parts}) == 1 and all(checks.is_array(x.value) for x in parts):
            by_size.setdefault(parts[0].size, []).append(slot)
    subsets = (
        subset
        for slots in by_size.values()
        for count in range(len(slots), 0, -1)
        for subset in itertools.combinations(slots, count)
    )
    return itertools.islice(subsets, _MOST_READINGS)


def _holds_examples(loss: Loss, result: Analysis | Exception | None) -> bool:
    if not isinstance(result, Analysis) or result.loss.kind != "pooled":
        return False
    # A model's state, which only aux reads, is no batch.
    program = result.whole.program
    used = {
        x
        for e in jaxprs.leading_to(program, program.outputs[:1]).equations
        for x in jaxprs.variables(e.invars)
    }
    inputs = iter(program.inputs[len(jax.tree.leaves(leaves.trainable(loss.params))) :])
    for argument in loss.call.named(loss.slots).values():
        own = [next(inputs) for _ in batches.rows(argument)]
        if used.isdisjoint(own) and not checks.is_array(argument):
            return False
    return (mixing := result.mixing()) is None or mixing.size < result.size


def _analyse(loss: Loss, times: int) -> Analysis | Exception | None:
    """Every device's examples together, unless the loss puts the devices together itself."""
    size = loss.batch.size * times
    result = analyse(loss, max(size, 2)) if size else None
    is_global = isinstance(result, Analysis) and example_flow.EXCHANGED not in result.loss.marks
    return result if times == 1 or is_global else _analyse(loss, 1)


def likely_batch(
    loss: Loss, times: int = 1, *, choose: bool = True
) -> tuple[Loss, Analysis | None]:
    """The first arguments that the loss treats as examples, or else as any rows at all."""
    found: tuple[Loss, Analysis | None] = loss, None
    for slots in readings(loss.call) if choose else [loss.slots]:
        result = _analyse(other := dataclasses.replace(loss, slots=slots), times)
        if isinstance(result, Analysis):
            if _holds_examples(other, result):
                return other, result
            if found[1] is None and result.loss.kind != "shared":
                found = other, result
    return found


def _advice(loss: Loss, slots: Sequence[Slot]) -> str:
    if loss.settings.in_chain:
        return "put it in the batch, as in batch=(x, y)"
    numbers = tuple(loss.call.positions()[slot] for slot in slots)
    return f"pass batch_argnums={numbers if len(numbers) > 1 else numbers[0]}"


def _require_clear_batch(loss: Loss, result: Any, beside: list[batches.Part], each: bool) -> None:
    """By default the batch is the first argument with an axis. That may be wrong, or not all."""
    call, first = loss.call, loss.slots[0]
    holds = _holds_examples(loss, result)
    others = [x for x in readings(call) if x != loss.slots and (first in x or not holds or each)]
    losses = [dataclasses.replace(loss, slots=slots) for slots in others]
    fitting = [x.slots for x in losses if _holds_examples(x, _analyse(x, 1))]
    wider = [slots for slots in fitting if first in slots]
    if fitting and not (wider or holds):
        raise ValueError(
            f"By default the batch is {name_of(first)}, but the loss does not treat its leading "
            f"axis as examples, as it does for {' and '.join(map(name_of, fitting[0]))}. "
            f"{_advice(loss, fitting[0]).capitalize()}."
        )
    # Parts add up whichever of two batches is cut, but results for each example do not.
    for slots in fitting if each and not wider else ():
        if len(batches.rows(call.named(slots))) >= len(loss.batch.data):
            raise ValueError(
                f"Both {name_of(first)} and {' and '.join(map(name_of, slots))} could hold the "
                f"examples. Either {_advice(loss, slots)}, or {_advice(loss, loss.slots)}."
            )
    # A model's state is a tree of arrays. An argument that is one array is always suspect.
    arrays = [slot for slot, x in call.arguments.items() if any(x is y.value for y in beside)]
    if arrays or wider:
        alone = "bind it with functools.partial"
        raise ValueError(
            f"{', '.join(map(str, beside[:4]))}, with the batch's leading size of "
            f"{loss.batch.size}, but only the batch is split. If it is per example, "
            f"{_advice(loss, wider[0] if wider else [first, *arrays])}. If it is not, "
            f"{alone if loss.settings.in_chain else _advice(loss, loss.slots)}."
        )


def examine(loss: Loss, times: int = 1, *, each: bool = False) -> Analysis | None:
    """The analysis of `times` the batch, unless the batch may be other than the user means.

    `each` says that there will be a result for each example.
    """
    call, size, name = loss.call, loss.batch.size, loss.settings.loss_name
    result = _analyse(loss, times)
    beside = [part for part in call.parts_beside(loss.slots) if part.size == size > 1]
    listed = ", ".join(map(str, beside[:4]))
    if loss.settings.batch_argnums is None:
        _require_clear_batch(loss, result, beside, each)
    if isinstance(result, Exception):
        frames = traceback.extract_tb(result.__traceback__)
        own = [x for x in frames if _LIBRARIES.isdisjoint(pathlib.Path(x.filename).parents)]
        line, said = (own or frames)[-1], str(result).partition("\n")[0].rstrip(".")
        raise ValueError(
            f"{name} takes this batch of {size} examples but no other number, so the batch cannot "
            f"be cut. At {line.filename}:{line.lineno}: {said}. Put "
            "whatever has a row for each example in the batch, along its leading axis, and not "
            f"in a closure or another argument{f' ({listed})' * bool(beside)}. Read sizes from "
            "the batch, as in x.reshape(len(x), -1)."
        ) from result
    return result


def refuse(loss: Loss, what: str, equation: Equation, fix: str, subject: str = "") -> NoReturn:
    raise ValueError(
        f"{subject or loss.settings.loss_name} {what}, at {jaxprs.line_of(equation)}, so that "
        f"cutting the batch would change it. {fix}"
    )


def require_apart(
    loss: Loss,
    analysis: Analysis,
    sizes: Sequence[int],
    output: int = 0,
    subject: str = "",
    fix: str = REGROUP,
) -> None:
    """Requires that an output can be put together from parts of these sizes."""
    mixing = analysis.mixing(output)
    if mixing and any(size % mixing.size for size in sizes):
        if mixing.size < analysis.size:
            fix = (
                f"Cut it in multiples of {mixing.size}, or make each run one example: reshape the "
                f"batch to (-1, {mixing.size}, ...), and flatten it again inside the loss."
            )
            refuse(loss, f"mixes runs of {mixing.size} examples", mixing.equation, fix, subject)
        if mixing.cause == "position":
            fix = "Put what depends on the position, such as a padding mask, in the batch."
            what = "depends on an example's position in the batch"
            refuse(loss, what, mixing.equation, f"{fix} {REGROUP}", subject)
        refuse(loss, "mixes the examples", mixing.equation, fix, subject)
    for x in analysis.statistics(analysis.whole.program.outputs[output]):
        is_replaceable = not (x.is_costly or any(pooling.is_nested for pooling in x.poolings))
        if not (is_replaceable or x.poolings <= analysis.layer_poolings):
            what = "mixes the examples through a statistic of the batch"
            refuse(loss, what, x.equation, fix, subject)


def require_sample(loss: Loss, analysis: Analysis, stride: int) -> None:
    """A loss that halves or chunks its batch may not take the few that a stride leaves."""
    size = -(-loss.batch.size // (analysis.run * stride)) * analysis.run
    if not takes(loss, size):
        raise ValueError(
            f"ascent_stride={stride} leaves {size} of the {loss.batch.size} examples for the "
            f"ascent, but {loss.settings.loss_name} does not take that many. Choose a stride that "
            "leaves a number that it takes."
        )


def require_no_hidden_sum(loss: Loss, analysis: Analysis) -> None:
    """A loss that adds examples up where they cannot be followed is a mean only if it divides."""
    if not analysis.loss.has_examples or analysis.follows_size(0):
        return
    one, other = (x.program for x in (analysis.whole, analysis.doubled))
    is_python_loop = len(other.equations) - len(one.equations) >= analysis.size
    totals = [x for x in analysis.totals(one.outputs[0]) if not jaxprs.shape(x)]
    if is_python_loop or any(example_flow.PARAMS in analysis.whole.flow(x).marks for x in totals):
        fix = "Take no example by its index: use jax.vmap, and add up with jnp.sum."
        refuse(loss, "adds up examples that it picks one by one", one.equations[-1], fix)


def require_no_count(loss: Loss, params: PyTree, part: Batch) -> None:
    """A loss whose sums cannot be followed is trusted to be a mean, but not over its tokens."""
    program, _ = jaxprs.trace(lambda params, part: loss(params, part)[0], params, part)

    def rule(equation: Equation, operands: Sequence[flow.Marks]) -> flow.Marks | None:
        name, marks = equation.primitive.name, flow.union(operands)
        if jaxprs.named_axes(equation) & {*loss.devices.names}:
            return marks & {"params", "data"}  # The loss puts the devices together itself.
        if name == "reduce_sum" and marks == {"data"} and not jaxprs.shape(equation.outvars[0]):
            return flow.mark("count")
        return marks | {equation} if name == "div" and operands[1] == {"count"} else None

    def of_constant(value: Any) -> flow.Marks:
        is_split = loss.devices.names and checks.is_traced(value) and value.ndim
        return flow.mark("data") if is_split else flow.UNMARKED

    count = len(jax.tree.leaves(params))
    inputs = [flow.mark("params" if i < count else "data") for i in range(len(program.inputs))]
    for found in flow.follow(program, inputs, rule, of_constant=of_constant)[0]:
        if isinstance(found, Equation):
            fix = (
                "Pass all its data in the batch, not in a closure, and add up with jnp.sum or "
                "jax.lax.scan. Or say how the parts are to be averaged, as in "
                "example_weights=lambda batch: batch['mask'].sum(1)."
            )
            refuse(loss, "divides a sum that cannot be followed by a count", found, fix)


def require_no_layer_statistics(loss: Loss, analysis: Analysis) -> None:
    """For single examples, which BatchNorm would turn into zeros."""
    for x in analysis.statistics(analysis.whole.program.outputs[0]):
        if x.poolings and x.poolings <= analysis.layer_poolings:
            _refuse_statistic(loss, x.equation)


def _refuse_statistic(loss: Loss, equation: Equation) -> NoReturn:
    fix = (
        "An example has no gradient of its own then. Run BatchNorm on its running averages, or "
        "use GroupNorm or LayerNorm. Compute a statistic of the data beforehand, and pass it in."
    )
    refuse(loss, "mixes the examples through a statistic of the batch", equation, fix)


def require_independent(loss: Loss, analysis: Analysis) -> None:
    """Requires that the loss of a batch of one is that example's term of the batch's loss."""
    for x in analysis.statistics(analysis.whole.program.outputs[0]):
        if x.is_costly or x.in_layer or not x.only_scales:
            _refuse_statistic(loss, x.equation)
    if analysis.mixing():
        require_apart(loss, analysis, [1])
    totals = analysis.totals(analysis.whole.program.outputs[0])
    learned = [x for x in totals if example_flow.PARAMS in analysis.whole.flow(x).marks]
    makers = [analysis.borders[x] for x in learned if not analysis.whole.flow(x).adds_up]
    extreme = next((x for x in makers if not any(jaxprs.inner_programs(x))), None)
    step = extreme or analysis.nonlinear_step(learned, smooth=True)
    if analysis.loss.kind == "pooled" and step:
        fix = (
            "Return the mean itself. If the loss is written for a single example, pass "
            "keep_batch_dim=False."
        )
        refuse(loss, "mixes the examples in something other than their mean or sum", step, fix)


def require_whole_parameters(loss: Loss) -> None:
    """Inside `shard_map`, norms are right only if each device holds all of its model."""
    in_scope = frozenset(jax.sharding.get_abstract_mesh().manual_axes)
    if not in_scope:
        return
    params = loss.with_scales(leaves.trainable(loss.params))
    program, _ = jaxprs.trace(lambda params, batch: loss(params, batch)[0], params, loss.batch)

    def rule(equation: Equation, operands: Sequence[flow.Marks]) -> flow.Marks | None:
        marks, names = flow.union(operands), jaxprs.named_axes(equation) & in_scope
        if names and "params" in marks and (names - {*loss.devices.names} or "data" not in marks):
            return marks | {(equation, names)}
        return flow.UNMARKED if equation.primitive.name == "stop_gradient" else None

    count = len(jax.tree.leaves(params))
    inputs = [flow.mark("params" if i < count else "data") for i in range(len(program.inputs))]
    (marks,) = flow.follow(program, inputs, rule, captured=flow.mark("data"))
    for equation, names in (x for x in marks if isinstance(x, tuple)):
        raise ValueError(
            f"{loss.settings.loss_name} exchanges data over the mesh axes {tuple(names)} at "
            f"{jaxprs.line_of(equation)}, as if the parameters were split over them. Each device "
            "would then take the norm of its own shard. Shard the parameters under jit, or put "
            "the shard_map inside the loss. If only the batch is split, add them to axis_name."
        )
