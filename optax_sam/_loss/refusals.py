"""Says why a batch cannot be cut, with the line of the user's code and the way out."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, NoReturn

import jax

from optax_sam._base import flow, jaxprs, leaves
from optax_sam._base.jaxprs import Equation
from optax_sam._loss import axes
from optax_sam._loss.analysis import Analysis, captured_arrays, trace_at
from optax_sam._loss.bound import Loss
from optax_sam._loss.graph import Node

OVERRULE = (
    'If you know that the examples are independent, pass reduction="mean" or reduction="sum" to '
    "say how parts of the batch combine, and example_weights= for a mean over tokens."
)
_REGROUP = (
    "If the leading axis is time, transpose the batch, and transpose it back inside the loss. "
    "Targets must be in the batch too. If the examples should interact, leave the batch whole, or "
    "give it a leading axis of groups and return the mean of jax.vmap(loss) over them."
)
_SUM_OUTSIDE = "Return a value for each example from that call or loop, and reduce them outside it."
_OWN_STATISTICS = (
    "Such a statistic leaves an example no gradient of its own. Run BatchNorm on its running "
    "averages, or use GroupNorm or LayerNorm. Compute a statistic of the data beforehand, and "
    "pass it in."
)
_NO_COLLECTIVE = "Leave the collective out: axis_name puts the devices together."
_STATISTIC = "mixes the examples through a statistic of the batch"


class Obstacle(NamedTuple):
    what: str
    node: Node
    fix: str = _REGROUP


def refuse(loss: Loss, found: Obstacle, subject: str = "", fix: str = "") -> NoReturn:
    """Raises the error for an obstacle. A leaf of aux gives its own `subject` and `fix`."""
    call = found.node.scope.call or found.node.equation
    line = jaxprs.line_of(call) if call else "its last line"
    raise ValueError(
        f"{subject or loss.settings.loss_name} {found.what}, at {line}, so the library cannot tell "
        f"whether cutting the batch would change it. {fix or f'{found.fix} {OVERRULE}'}"
    )


def require(loss: Loss, found: Obstacle | None) -> None:
    if found:
        refuse(loss, found)


def _first(analysis: Analysis, nodes: Collection[Node]) -> Node | None:
    return next(x for x in analysis.graph.nodes if x in nodes) if nodes else None


def _mixing(analysis: Analysis, sizes: Sequence[int], output: int) -> Obstacle | None:
    if (found := analysis.mixing(output)) is None:
        return None
    (run, by_position), node = found
    if run < analysis.size:
        fix = (
            f"Cut it in multiples of {run}, or make each run one example: reshape the batch to "
            f"(-1, {run}, ...), and flatten it again inside the loss."
        )
        cuts_runs = any(size % run for size in sizes)
        return Obstacle(f"mixes runs of {run} examples", node, fix) if cuts_runs else None
    if by_position:
        fix = f"Put what depends on the position, such as a padding mask, in the batch. {_REGROUP}"
        return Obstacle("depends on an example's position in the batch", node, fix)
    if node.op.endswith("callback"):
        fix = "Call it for one example at a time, with jax.lax.map."
        return Obstacle("hands several examples to a callback, which may mix them", node, fix)
    return Obstacle("mixes the examples", node)


def other_code(analysis: Analysis, unlike: set[Node], size: int) -> Obstacle | None:
    if (node := _first(analysis, unlike)) is None:
        return None
    what = f"runs other code for {size} examples than for {analysis.size}"
    return Obstacle(what, node, "Avoid Python branches and slices that depend on the size.")


def obstacle(analysis: Analysis, sizes: Sequence[int], output: int = 0) -> Obstacle | None:
    """What keeps an output from being put together from parts of these sizes."""
    if found := _mixing(analysis, sizes, output):
        return found
    result, needed, totals = analysis.outputs[output], analysis.needs(output), analysis.totals
    pooled = analysis.ownership.totals.keys() | totals.keys()
    for node, between in analysis.statistics.items():
        if (
            node in needed
            and node not in analysis.layers
            and not between & pooled <= analysis.fixed
        ):
            return Obstacle(_STATISTIC, node)
    if result in analysis.ownership.rows and not (output and result.shape):
        return Obstacle("reads single examples, as losses[0] does", result.operands[0])
    estimated = analysis.estimated(output)
    if result in analysis.leaks_from_layers and (output == 0 or {*estimated} - analysis.in_layers):
        what = "uses a count or a statistic of a layer such as BatchNorm outside that layer"
        node = _first(analysis, analysis.leaks_from_layers & needed) or result
        return Obstacle(what, node, "Compute that value again outside the layer.")
    is_linear = output == 0 and analysis.is_linear
    for node in {*estimated, *(needed & analysis.sealed.keys())}:
        if node in analysis.sealed and not totals[node].kind:
            return Obstacle("pools the examples inside a call", node, _SUM_OUTSIDE)
        if node in analysis.in_layers:
            continue
        if totals[node].kind != "sum" and not (
            totals[node].kind and (output or node.dtype == bool)
        ):
            return Obstacle("pools the examples in another way than by a sum", node)
        if node.scope.in_while and not is_linear:
            return Obstacle("pools the examples inside a while_loop", node, _SUM_OUTSIDE)
    if output == 0 and (
        step := _first(analysis, analysis.nonlinear_rules - analysis.ownership.rows.keys())
    ):
        fix = "Apply that step to the gradient of the parameters instead."
        return Obstacle("has a custom backward rule that is not linear", step, fix)
    return other_code(analysis, analysis.unlike_doubled & needed, 2 * analysis.size)


def require_no_second_batch(loss: Loss, analysis: Analysis) -> None:
    """Refuses an array in the loss's closure whose type shows that it differs between devices."""
    names = loss.devices.local_axes.intersection(loss.devices.names)
    arrays = captured_arrays(analysis.graph, names) if names else []
    for array in analysis.needs(0).intersection(arrays):
        what = "reads an array that differs between devices, but is not in the batch"
        refuse(loss, Obstacle(what, analysis.graph.users[array][0], "Put it in the batch."))


def require_mean_of_parts(loss: Loss, analysis: Analysis) -> None:
    """Requires a plain mean, since parts can only be averaged if the whole cannot be traced."""
    exchanges, own = analysis.exchanges(0), analysis.since_exchanges(0)
    if own.isdisjoint(analysis.whole.data) and (exchanges or analysis.twins is None):
        return  # Every device has the same loss.
    fix = "Pass all its data in the batch, not in a closure, and read sizes from the batch."
    if len({x.shape[0] for x in analysis.whole.data}) > 1:
        what = "takes arrays of several leading sizes from its closure"
        refuse(loss, Obstacle(what, analysis.outputs[0], fix))
    if analysis.twins is None and (found := obstacle(analysis, [analysis.size])):
        refuse(loss, found._replace(fix=fix))
    if exchanges:
        fix = _NO_COLLECTIVE
        require(loss, _mixing(analysis, [analysis.size], 0))
    statistics = own & analysis.statistics.keys() - analysis.layers.keys()
    statistics = {x for x in statistics if own & analysis.statistics[x] & analysis.totals.keys()}
    formula = analysis.formula_of(analysis.outputs[:1]) & own
    grows = analysis.twins is not None and analysis.reduction != "mean"
    if statistics or grows or not analysis.is_plain_mean(formula):
        node = _first(analysis, statistics or formula & analysis.totals.keys())
        what = "can be traced on one part only, and is no plain mean of its examples"
        refuse(loss, Obstacle(what, node or analysis.outputs[0], fix))


def require_alike_parts(
    loss: Loss, analysis: Analysis, least: int, m: int | None, stride: int | None
) -> None:
    """Refuses a loss with its own collective where the devices' parts would count unequally.

    The collective adds whatever each device holds at the time, such as a repeat of weight 0.
    `least` is the size of the smallest part.
    """
    if analysis.is_global or not (exchange := _first(analysis, analysis.exchanges(0))):
        return
    size = loss.batch.size if loss.slots else least

    def conflict(what: str) -> NoReturn:
        refuse(loss, Obstacle(f"takes its own psum or pmean {what}", exchange, _NO_COLLECTIVE))

    if loss.weights is not None:
        conflict("beside example_weights")
    if m and size % m:
        conflict(f"beside m={m}, which does not divide a device's {size} examples")
    if least < size and not analysis.is_linear:
        conflict("of sums in which it is not linear")
    if stride:
        run = analysis.run_length
        is_uneven = m or least < size or size % (run * stride)
        if is_uneven and (not analysis.is_mean_of_parts or obstacle(analysis, [run])):
            conflict(f"beside ascent_stride={stride}")


def require_sample(loss: Loss, run: int, stride: int) -> None:
    """Refuses a stride that leaves a batch size that the loss does not take."""
    size = -(-loss.batch.size // (run * stride)) * run
    if isinstance(trace_at(loss, size), Exception):
        raise ValueError(
            f"ascent_stride={stride} leaves {size} of the {loss.batch.size} examples for the "
            f"ascent, but {loss.settings.loss_name} does not take that many. Choose a stride that "
            "leaves a batch size that the loss accepts."
        )


def require_no_layer_statistics(loss: Loss, analysis: Analysis) -> None:
    """Refuses BatchNorm on single examples, which it would turn into zeros."""
    if node := _first(analysis, analysis.needs(0) & analysis.layers.keys()):
        refuse(loss, Obstacle(_STATISTIC, node, _OWN_STATISTICS))


def require_independent(loss: Loss, analysis: Analysis) -> None:
    """Requires that the loss of a batch of one is that example's term of the batch's loss."""
    needed, totals = analysis.needs(0), analysis.ownership.totals
    for node, between in analysis.statistics.items():
        # Dividing the examples' terms by a count is the same as dividing their sum by it.
        counts = between & totals.keys()
        are_counts = all(
            totals[x].kind == "sum" and x not in analysis.differentiated for x in counts
        )
        scaled = analysis.graph.downstream(counts, lambda x: x not in totals)
        weighs = node.op in ("mul", "div", "dot_general") and all(x.size == 1 for x in counts)
        on_rows = (scaled & needed & analysis.ownership.rows.keys()) - {node}
        is_linear = all(axes.is_linear(x, scaled) for x in on_rows)
        if node in needed and not (are_counts and weighs and is_linear):
            refuse(loss, Obstacle(_STATISTIC, node, _OWN_STATISTICS))
    require(loss, _mixing(analysis, [1], 0))
    if (exchange := _first(analysis, analysis.exchanges(0))) and not analysis.is_mean_of_parts:
        what = "takes its own psum or pmean of something other than a plain mean"
        refuse(loss, Obstacle(what, exchange, _NO_COLLECTIVE))
    learned = needed & totals.keys() & analysis.differentiated
    varying = analysis.graph.downstream(learned, lambda x: x in needed and x.is_floating)
    steps = {x for x in needed & totals.keys() if totals[x].kind != "sum" and x.dtype != bool}
    steps |= {x for x in varying - learned if not axes.is_linear(x, varying)}
    # As in `norm(residuals) ** 2`, where the square undoes the root.
    for square in [x for x in steps if x.op == "square" or x.params.get("y") == 2]:
        root = square.operands[0].source
        if root.op == "sqrt" and len(analysis.graph.users[root]) == 1:
            steps -= {square, root}
    if step := _first(analysis, steps):
        fix = (
            "Return the mean itself. If the loss is written for a single example, pass "
            "keep_batch_dim=False."
        )
        what = "mixes the examples in something other than their mean or sum"
        refuse(loss, Obstacle(what, step, fix))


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
