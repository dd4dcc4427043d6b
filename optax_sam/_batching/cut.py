"""The loss and aux of a part of the batch, in a form that adds up to the whole batch's."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optax_sam._base import trees
from optax_sam._base.trees import PyTree
from optax_sam._batching import aux_data, sweep
from optax_sam._loss import refusals
from optax_sam._loss.analysis import Analysis, analyse
from optax_sam._loss.batch import Batch
from optax_sam._loss.bound import Loss
from optax_sam._loss.formula import Formula, flip
from optax_sam._loss.settings import AUX_FIX, AUX_MODES
from optax_sam._loss.twins import UNCHANGED

# A part's aux is a dict with these keys, each holding the arrays that are reduced in that mode.
MODES = {mode: mode for mode in (*AUX_MODES, "max")}
_AVERAGE = (
    "Return sums or means, and compute this value from them outside the loss. To average it over "
    "the parts all the same, give it aux_reduce='mean'."
)


def _at_least_one_token(counts: jax.Array, m: int) -> jax.Array:
    """Raises an empty group's weight to one token, so that `_scale` never divides by almost 0."""
    groups = jnp.arange(len(counts)) // m
    least = jnp.minimum(1, counts.max())
    sums = jax.ops.segment_sum(counts, groups, len(counts))[groups]
    return counts * jnp.maximum(1, least / sums)


class Cut:
    """Evaluates the loss on parts, to be combined by its proved formula or by `reduction=`.

    Args:
        loss: The user's loss.
        analysis: Its analysis, if the batch is cut and has examples.
        sizes: The numbers of examples in a part, the least first.
        m: The examples in a group. For a token mean, groups are weighted by their tokens, so that
            each group's loss is its own token mean.

    Attributes:
        reduction: "mean" or "sum", or None for a loss that is neither.
        formula: None if the parts' own losses are simply averaged or added.
    """

    def __init__(
        self, loss: Loss, analysis: Analysis | None, sizes: Sequence[int], m: int | None
    ) -> None:
        self._loss, self._sizes, self._analysis, self._m = loss, sizes, analysis, m
        self.weights, self.formula = loss.weights, None
        self.reduction: str | None = loss.settings.reduction or "mean"
        self._has_formula = False
        if analysis and loss.settings.reduction is None:
            self._prove(analysis)
        self._modes: list[Any] = []
        self._aux_totals: list[Any] = []  # The estimated totals that aux needs.
        if analysis:
            types = [atom.aval for atom in analysis.graph.program.outputs[1:]]
            self._choose_modes(jax.tree.unflatten(analysis.whole.aux_structure, types))
        if analysis and self._has_formula:
            self._aux_totals = analysis.estimated(*self._outputs("formula"))
            self.formula = Formula(loss, analysis, self._outputs("formula", int))
            weighs_by_tokens = loss.weights is None and analysis.is_global
            if m and weighs_by_tokens and (counts := self.formula.token_counts(1e-3)) is not None:
                self.weights = _at_least_one_token(counts, m)
        batch = loss.batch._replace(weights=self.weights)
        self._weight = sweep.total_weight(batch, loss.devices) if loss.slots else 0

    def _prove(self, analysis: Analysis) -> None:
        loss = self._loss
        is_in_parts = analysis.is_global or self._is_cut_on_device(analysis)
        if is_in_parts:
            refusals.require(loss, refusals.obstacle(analysis, self._sizes))
        if analysis.is_global:
            refusals.require_no_second_batch(loss, analysis)
            self.reduction = analysis.reduction
        else:
            refusals.require_mean_of_parts(loss, analysis)
        # With `example_weights`, the user has said how the parts of a mean are averaged.
        weights_suffice = loss.weights is not None and (
            not analysis.is_global or analysis.is_mean_of_parts
        )
        self._has_formula = is_in_parts and not weights_suffice

    @property
    def rescales(self) -> bool:
        """Whether a part's value is an estimate of the whole batch's, and not its own loss."""
        return (
            self._analysis.is_global if self.formula and self._analysis else self.reduction == "sum"
        )

    def of_sample(self, examples: Batch, run_length: int) -> "Cut":
        """The cut of the loss on `examples`, which are some of those of all the devices."""
        loss = self._loss.on(examples)
        no_aux = dataclasses.replace(loss.settings, has_aux=None, aux_reduce=None)
        loss = dataclasses.replace(loss, settings=no_aux, devices=loss.devices._replace(names=()))
        if not self.formula or examples.size <= run_length:
            return Cut(loss, None, [], None)
        analysis = analyse(loss, examples.size, backward=True)
        return Cut(loss, analysis, self._sizes, None) if isinstance(analysis, Analysis) else self

    def _is_cut_on_device(self, analysis: Analysis) -> bool:
        return analysis.twins is not None and self._sizes[0] < self._loss.batch.size

    def _outputs(self, *kinds: Any) -> list[int]:
        """The numbers of the leaves of aux whose mode, or type of mode, is among these."""
        return [i for i, x in enumerate(self._modes, 1) if x in kinds or type(x) in kinds]

    def _choose_modes(self, aux: PyTree) -> None:
        root = "" if isinstance(aux, aux_data.WithState) else "aux"
        named, self._structure = jax.tree.flatten_with_path(aux)
        given = aux_data.modes_of(aux, self._loss.settings.aux_reduce)
        self._modes = [
            self._mode(output, (root + jax.tree_util.keystr(path)).lstrip("."), x, mode)
            for output, ((path, x), mode) in enumerate(zip(named, given, strict=True), 1)
        ]

    def _mode(self, output: int, name: str, x: Any, given: str | None) -> str | int:
        """One of `MODES`, or "formula", or the axis along which the leaf has rows."""
        analysis, found = self._analysis, f"{name} is an array of {x.dtype}{list(x.shape)}"
        twins = analysis and analysis.twins
        doubled = twins.other.outputs[output].shape if twins else None  # For twice the examples.
        if given == "concat" and (not x.shape or x.shape == doubled):
            raise ValueError(
                f"{found} whatever the size of the batch, so aux_reduce='concat' would stack "
                "copies of it, not a row for each example. Give aux_reduce aux's structure, as in "
                "aux_reduce=('concat', 'mean') for (logits, statistics)."
            )
        if given == "concat" and analysis and doubled and x.shape[0] != analysis.size:
            raise ValueError(
                f"{found}, whose leading axis is not the examples'. Do not give it "
                "aux_reduce='concat'."
            )
        if given in ("sum", "concat") or analysis is None:
            return given or "state"
        mode = self._read(analysis, output, doubled)
        if given == "mean":  # A mean over tokens is put together as such, but a sum is averaged.
            is_mean = mode == "formula" and analysis.growth(output) == UNCHANGED
            return mode if is_mean or mode == "state" else given  # type: ignore[return-value]
        if not isinstance(mode, refusals.Obstacle):
            return mode
        if doubled not in (None, x.shape):
            fix = AUX_FIX if self._loss.settings.reduction else f"{AUX_FIX} {refusals.OVERRULE}"
            refusals.refuse(self._loss, mode, f"{found}, which follows the batch's size, and", fix)
        if given is None:
            refusals.refuse(self._loss, mode, name, _AVERAGE)
        return given

    def _read(
        self, analysis: Analysis, output: int, doubled: tuple[int, ...] | None
    ) -> str | int | refusals.Obstacle:
        """How a leaf of aux is put together, or why it cannot be."""
        node, is_declared = analysis.outputs[output], self._loss.settings.reduction is not None
        formula, exchanges = analysis.formula_of([node]), analysis.exchanges(output)
        if exchanges and node not in analysis.ownership.rows:
            is_right = self._keeps_exchanged(analysis, output)
            return "state" if is_right else refusals.Obstacle("is exchanged by devices", node)
        if not is_declared and (found := refusals.obstacle(analysis, self._sizes, output)):
            return found
        axis = analysis.ownership.example_axis(node)
        if doubled is not None and doubled != node.shape:
            axis = analysis.growing_axis(output, in_order=not is_declared)
        sized = analysis.totals.keys() | analysis.changed
        if axis is not None and (doubled or axis == 0):
            has_whole_totals = is_declared or (self._has_formula and not exchanges)
            if not has_whole_totals and (analysis.needs(output) & sized) - analysis.in_layers:
                return refusals.Obstacle("depends on the rest of the batch", node)
            return axis if doubled else "concat"
        if node in analysis.ownership.rows or doubled not in (None, node.shape):
            return refusals.Obstacle("has no row for each example in order", node)
        if not formula & sized or node in analysis.leaks_from_layers:
            return "state"
        if self._has_formula and analysis.is_global and self._loss.weights is None:
            return "formula"
        growth = analysis.growth(output)
        if growth == {2}:
            return "sum"
        is_mean = growth == UNCHANGED and node.is_floating
        return "mean" if is_mean else refusals.Obstacle("is neither a mean nor a sum", node)

    def _keeps_exchanged(self, analysis: Analysis, output: int) -> bool:
        """Whether averaging the parts gives a leaf that the loss itself joins over the devices."""
        loss, m = self._loss, self._m
        if m and loss.devices.count > 1 and loss.batch.size % m:  # The devices repeat some groups.
            return False
        is_shared = analysis.since_exchanges(output).isdisjoint(analysis.whole.data)
        if is_shared and not self._is_cut_on_device(analysis):
            return True
        is_weighted = loss.weights is not None or (m and analysis.needs(0) & analysis.fixed)
        is_mean = analysis.is_plain_mean(analysis.formula_of([analysis.outputs[output]]))
        return is_mean and analysis.growth(output) == UNCHANGED and not is_weighted

    def _scale(self, part: Batch) -> Any:
        """One over the part's share of the batch."""
        if not self._loss.slots:
            return self._loss.devices.count
        if self._analysis and self._has_formula and not self._analysis.is_global:
            return self._analysis.size / part.size
        weight = part.size if part.weights is None else trees.as_divisor(part.weights.sum())
        return self._weight / weight

    def estimates(self, params: PyTree, part: Batch) -> list[Any]:
        """A part's estimates of the whole batch's totals."""
        assert self.formula is not None
        return self.formula.estimates(params, part, self._scale(part))

    def __call__(self, params: PyTree, part: Batch, whole_totals: Any = None) -> tuple[Any, PyTree]:
        if self._analysis is None or not self._analysis.nonlinear_rules:
            return self._evaluate(params, part, whole_totals)
        # A backward rule that is not linear must see cotangents of the whole batch's size.
        scale = self._scale(part)
        params = jax.tree.map(lambda x: trees.with_slope(x, scale), params)
        value, aux = self._evaluate(params, part, whole_totals)
        return trees.with_slope(value, 1 / scale), aux

    def _evaluate(self, params: PyTree, part: Batch, whole_totals: Any) -> tuple[Any, PyTree]:
        filed: dict[str, list[Any]] = {mode: [] for mode in MODES}
        if self.formula is None:
            value, aux = self._loss(params, part)
            if self._analysis is None:
                self._choose_modes(jax.tree.map(jnp.asarray, aux))
            if self.reduction == "sum":
                value = trees.scale(self._scale(part), value).astype(value.dtype)
            aux = jax.tree.leaves(aux)
        else:
            value, aux = self._by_formula(self.formula, params, part, whole_totals, filed)
        for x, mode in zip(aux, self._modes, strict=True):
            if isinstance(mode, int):
                x = jnp.moveaxis(x, mode, 0)
                filed["concat"].append(x.reshape(part.size, len(x) // part.size, *x.shape[1:]))
            elif mode != "formula":
                filed[mode].append(jnp.asarray(x))
        return value, filed

    def _by_formula(
        self,
        formula: Formula,
        params: PyTree,
        part: Batch,
        whole_totals: Any,
        filed: dict[str, Any],
    ) -> tuple[Any, list[Any]]:
        outputs, added = formula.on_part(
            params, part, self._scale(part), whole_totals, self._aux_totals
        )
        for total, x in zip(self._aux_totals, added, strict=True):
            mode, is_flipped = self._mode_of_total(total)
            filed[mode].append(flip(x) if is_flipped else x)
        # A leaf in one of `AUX_MODES` is computed unedited, even if the loss shares its totals.
        own = [i for i in self._outputs(*AUX_MODES) if formula.is_edited(i)]
        for i, x in zip(own, own and formula.unedited(params, part, own), strict=True):
            outputs[i] = x
        return self._loss.devices.local(jnp.asarray(outputs[0])), outputs[1:]

    def _mode_of_total(self, total: Any) -> tuple[str, bool]:
        assert self._analysis is not None
        kind = self._analysis.totals[total].kind
        return "max" if kind != "sum" else "mean" if total.is_floating else "sum", kind == "min"

    def finish(self, filed: dict[str, list[Any]]) -> PyTree:
        """The whole batch's aux, from the arrays that were reduced over the parts."""
        loss, fresh = self._loss, {mode: iter(values) for mode, values in filed.items()}
        if self.formula and (outputs := self._outputs("formula")):
            totals = {}
            for total in self._aux_totals:
                mode, is_flipped = self._mode_of_total(total)
                totals[total] = flip(next(fresh[mode])) if is_flipped else next(fresh[mode])
            made = self.formula.from_totals(outputs, totals)
            if loss.devices.local_axes:  # The results agree on all devices, but their types vary.
                sorted_ = aux_data.sort(made, "state")
                made = aux_data.unsort(
                    sweep.over_devices(lambda _: sorted_, loss.batch, loss.devices)
                )
            fresh["formula"] = iter(made)

        def leaf(mode: str | int) -> Any:
            if isinstance(mode, str):
                return next(fresh[mode])
            x = next(fresh["concat"])
            return jnp.moveaxis(x.reshape(len(x) * x.shape[1], *x.shape[2:]), 0, mode)

        return jax.tree.unflatten(self._structure, map(leaf, self._modes))
