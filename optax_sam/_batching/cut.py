"""The loss and aux of a part of the batch, in a form that adds up to the whole batch's."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optax_sam._base import checks, jaxprs, leaves, trees
from optax_sam._base.trees import PyTree
from optax_sam._batching import aux_data, sweep
from optax_sam._loss import example_flow, formula, refusals
from optax_sam._loss.analysis import Analysis
from optax_sam._loss.axes import Rows
from optax_sam._loss.batch import Batch
from optax_sam._loss.bound import Loss
from optax_sam._loss.example_flow import Pooling
from optax_sam._loss.settings import AUX_FIX, AUX_MODES

# A part's aux is a list of arrays for each of these.
MODES = {mode: mode for mode in (*AUX_MODES, "max")}


def _flip(x: jax.Array) -> jax.Array:
    """Reverses the order, so that a maximum finds the minimum."""
    return -x if trees.is_floating(x) else ~x


def _at_least_one_token(counts: jax.Array, m: int) -> jax.Array:
    """A group without tokens divides by 1, as a guarded count does, and not by next to nothing."""
    groups = jnp.arange(len(counts)) // m
    least = jnp.minimum(1, counts.max())
    sums = jax.ops.segment_sum(counts, groups, len(counts))[groups]
    return counts * jnp.maximum(1, least / sums)


class Cut:
    """Where the loss's formula is not known, it is trusted to be a mean over the examples.

    Args:
        loss: The user's loss.
        analysis: Its analysis, if it could be traced on the whole batch.
        sizes: The numbers of examples in a part. None are given if the batch stays whole.
        m: The examples in a group. Weighed by its tokens, a group's loss is its own token mean.
    """

    def __init__(
        self, loss: Loss, analysis: Analysis | None, sizes: Sequence[int], m: int | None
    ) -> None:
        self._loss, self._sizes, self._analysis = loss, sizes, analysis if sizes else None
        self.weights, self.formula = loss.weights, None
        self._modes: list[Any] = []
        # A loss that takes only a part's size has no whole to differ from.
        self._is_checked = (
            not sizes or loss.weights is not None or not (analysis or loss.devices.names)
        )
        self._doubled = analysis and list(map(jaxprs.shape, analysis.doubled.program.outputs))
        self._totals: list[jaxprs.Atom] = []  # Those of aux.
        if self._analysis is None or analysis is None:
            return
        refusals.require_apart(loss, analysis, sizes)
        if loss.weights is None:
            refusals.require_no_hidden_sum(loss, analysis)
        is_global = analysis.size == loss.batch.size * loss.devices.count
        # With `example_weights`, the user has said how parts are averaged, unless nothing is.
        is_wanted = loss.weights is None or (is_global and analysis.is_plain_sum)
        if is_wanted and formula.can_follow(analysis):
            self.formula = formula.Formula(loss, analysis)
            self.formula.require_sums(0)
        self._is_exact = self.formula is not None and loss.weights is None and is_global
        types = [atom.aval for atom in analysis.whole.program.outputs[1:]]
        self._choose_modes(jax.tree.unflatten(analysis.whole.aux_structure, types))
        if self.formula is not None:
            self.formula.prepare([0, *self._needing_the_whole()])
            if m and self._is_exact and (counts := self.formula.token_counts(1e-3)) is not None:
                self.weights = _at_least_one_token(counts, m)
        self._weight = sweep.total_weight(loss.batch._replace(weights=self.weights), loss.devices)
        self._weight = self._weight if is_global else analysis.size

    def _needing_the_whole(self) -> list[int]:
        return [i for i, x in enumerate(self._modes, 1) if x == "formula" or isinstance(x, int)]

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
        analysis, shape = self._analysis, x.shape
        found = f"{name} is an array of {x.dtype}{list(shape)}"
        other = self._doubled[output] if self._doubled else None
        if given == "concat" and (not shape or shape == other):
            raise ValueError(
                f"{found} whatever the size of the batch, so aux_reduce='concat' would stack "
                "copies of it, not a row for each example. Give aux_reduce aux's structure, as in "
                "aux_reduce=('concat', 'mean') for (logits, statistics)."
            )
        if given == "concat" and analysis and shape[0] != analysis.size:
            raise ValueError(
                f"{found}, whose leading axis is not the examples'. Leave its mode out."
            )
        mode: str | int | None = None if self._sizes else "state"
        if analysis and given not in ("sum", "concat"):
            mode = self._inferred(analysis, output, name, shape != other, given)
        if given in ("sum", "concat") or (given == "mean" and mode not in ("formula", "state")):
            return given
        if mode is not None:
            return mode
        if shape != other if analysis else given is None and {*shape} & {*self._sizes}:
            raise ValueError(f"{found}, whose shape follows the size of the batch. {AUX_FIX}")
        if given is None and not jax.dtypes.issubdtype(x.dtype, jnp.inexact):
            raise TypeError(f"{found}, which cannot be averaged over parts of the batch. {AUX_FIX}")
        return "state"

    def _inferred(
        self, analysis: Analysis, output: int, name: str, has_rows: bool, given: str | None
    ) -> str | int | None:
        atom = analysis.whole.program.outputs[output]
        value, shape = analysis.whole.flow(atom), jaxprs.shape(atom)
        is_of_layer = not analysis.layer_poolings.isdisjoint(value.all(Pooling))
        if is_of_layer or example_flow.EXCHANGED in value.marks or value.kind == "positions":
            return None
        fix = "To average it over the parts all the same, give it aux_reduce='mean'."
        if given is None:
            refusals.require_apart(self._loss, analysis, self._sizes, output, name, fix)
        if has_rows:
            doubled = jaxprs.shape(analysis.doubled.program.outputs[output])
            axis, *others = [i for i, n in enumerate(shape) if doubled[i : i + 1] != (n,)] or [0, 0]
            rows = value.rows or Rows(axis, 1, tuple(range(analysis.size)))
            return axis if not others and rows.are_in_order(shape, analysis.size) else None
        if value.kind == "shared" and not (
            analysis.follows_size(output) or checks.is_key(atom.aval)
        ):
            return "state"
        statistics = analysis.statistics(atom)
        is_mixed = analysis.mixing(output) or any(
            x.is_costly and not x.in_layer for x in statistics
        )
        is_sum = value.adds_up and not (analysis.follows_size(output) or statistics)
        is_picked = value.has_examples and (shape or not analysis.follows_size(output))
        if given is None and is_picked and not analysis.loss.has_examples:
            raise ValueError(f"{name} is made from some of the examples only. {fix}")
        if value.has_examples or (given and is_mixed) or (is_sum and given == "mean"):
            return None
        if self.formula is None or not self._is_exact:
            if is_sum and example_flow.OFFSET not in value.marks:
                return "sum"
            extremes = [x for x in analysis.totals(atom) if not analysis.whole.flow(x).adds_up]
            if given is None and (is_sum or extremes):
                raise ValueError(f"{name} is no mean, so example_weights cannot average it. {fix}")
            return None
        totals = self.formula.costly_totals(output)
        if given is None:
            self.formula.require_sums(output, fix, name)
        elif not all(map(self.formula.kind, totals)):
            return None
        self._totals += [x for x in totals if x not in self._totals]
        return "formula"

    def estimates(self, params: PyTree, part: Batch) -> tuple[list[Any], list[Any], list[Any]]:
        """The loss's totals as a part suggests them, its own aux, and its terms of aux's totals."""
        assert self.formula is not None
        count = len(self.formula.totals)
        aux, added = self.formula.on_part(params, part, self.formula.totals + self._totals)
        weight = part.size if part.weights is None else trees.as_divisor(part.weights.sum())
        return trees.scale(self._weight / weight, added[:count]), aux, added[count:]

    def __call__(self, params: PyTree, part: Batch, totals: Any = None) -> tuple[Any, PyTree]:
        filed: dict[str, list[Any]] = {mode: [] for mode in MODES}
        if self.formula is None:
            if not self._is_checked:
                refusals.require_no_count(self._loss, params, part)
                self._is_checked = True
            value, aux = self._loss(params, part)
            if self._analysis is None:
                self._choose_modes(jax.tree.map(jnp.asarray, aux))
            aux = jax.tree.leaves(aux)
        else:
            estimates, aux, added = self.estimates(params, part)
            value = self._loss.devices.local(self.formula.loss(params, part, estimates, totals))
            for atom, x in zip(self._totals, added, strict=True):
                kind = self.formula.kind(atom)
                filed["max" if kind in ("max", "min") else "sum"] += [
                    _flip(x) if kind == "min" else x
                ]
        for x, mode in zip(map(jnp.asarray, aux), self._modes, strict=True):
            if isinstance(mode, int):
                x = jnp.moveaxis(x, mode, 0)
                filed["concat"].append(x.reshape(part.size, len(x) // part.size, *x.shape[1:]))
            elif mode != "formula":
                filed[mode].append(x)
        return value, filed

    def finish(self, filed: dict[str, list[Any]]) -> PyTree:
        """The whole batch's aux, from the parts' put together."""
        loss, fresh = self._loss, {mode: iter(values) for mode, values in filed.items()}
        if outputs := [i for i, mode in enumerate(self._modes, 1) if mode == "formula"]:
            assert self.formula is not None
            totals = {}
            for atom in self._totals:
                kind = self.formula.kind(atom)
                x = next(fresh["max" if kind in ("max", "min") else "sum"])
                totals[atom] = _flip(x) if kind == "min" else x
            made = self.formula.at(outputs, leaves.trainable(loss.params), loss.batch, totals)
            if loss.devices.local_axes:  # They are equal on all devices, but not yet typed so.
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
