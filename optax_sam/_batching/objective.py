"""A loss on a batch, differentiated one group, one microbatch and one device at a time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import channels_last, trees, varying
from optax_sam._base.devices import Devices
from optax_sam._base.trees import PyTree
from optax_sam._batching import aux_data, sweep, windows
from optax_sam._batching.cut import MODES, Cut
from optax_sam._batching.outputs import Outputs
from optax_sam._loss import finding, noise, refusals
from optax_sam._loss.analysis import analyse_one_size
from optax_sam._loss.batch import Batch
from optax_sam._loss.bound import Loss, Pass


@dataclasses.dataclass(frozen=True)
class Objective:
    """The loss of one batch, or of one group as its term of the batch's."""

    loss: Loss
    batch: Batch
    devices: Devices = dataclasses.field(default_factory=Devices)
    microbatch_size: int | None = None
    cut: Cut | None = None  # If None, the loss is called as it is.
    run_length: int = 1  # How many consecutive examples belong together: 2 for pairs.
    reduction: str | None = "mean"  # None if the loss is neither a "mean" nor a "sum".
    is_group: bool = False  # If so, the loop over the groups applies this batch's weights.
    last_alone: int = 0  # How many examples at the end make a part of their own.
    whole_totals: Any = None  # For a group, if the loss is not linear in its totals.

    @property
    def _is_in_parts(self) -> bool:
        is_weighted = self.batch.weights is not None and not self.is_group
        return bool(self.microbatch_size or self.devices.names or is_weighted)

    @property
    def needs_totals(self) -> bool:
        return bool(self.cut and self.cut.formula and not self.cut.formula.is_linear)

    def average(self, fn: Callable[[Batch], PyTree], modes: PyTree = "mean") -> PyTree:
        """The results of `fn` on the parts, put together."""
        if not self._is_in_parts:
            return fn(self.batch)

        def of_part(part: Batch) -> Outputs:
            return aux_data.sort(fn(part), modes)

        if not (self.microbatch_size or self.last_alone):
            return aux_data.unsort(sweep.over_devices(of_part, self.batch, self.devices))
        size = self.microbatch_size or max(self.batch.size - self.last_alone, 1)
        return aux_data.unsort(
            sweep.in_groups(
                of_part, self.batch, size, self.devices, most_at_once=1, last_alone=self.last_alone
            )
        )

    def totals_at(self, params: PyTree) -> Any:
        """The whole batch's totals, for a loss that is not linear in them, by one forward pass."""
        cut, params = self.cut, self.loss.with_scales(params)
        return cut and self.average(lambda part: cut.estimates(params, part))

    def evaluate(self, params: PyTree, *, aux: bool = False, grads: bool = True) -> Pass:
        """The loss, with aux and the gradient if asked. `finish` gives aux the user's form."""
        if self.cut is None and grads and not self._is_in_parts:
            result = self.loss.differentiate(params, self.batch)
            return result if aux else result._replace(aux=None)
        takes_totals = self.needs_totals and not self.is_group
        totals = self.totals_at(params) if takes_totals else self.whole_totals
        fn = self.loss if self.cut is None else functools.partial(self.cut, whole_totals=totals)

        def of_part(part: Batch) -> Pass:
            if grads:
                result = self.loss.differentiate(params, part, fn)
            else:
                result = Pass(*fn(self.loss.with_scales(params), part))
            # A part of padding may have given NaN, which a maximum would keep.
            scales = jax.tree.map(lambda x: jnp.where(jnp.isnan(x), 0, x), result.scales)
            return result._replace(aux=result.aux if aux else None, scales=scales)

        return self.average(of_part, Pass("mean", MODES if aux else None, "mean", "max"))

    def finish(self, aux: PyTree) -> PyTree:
        return aux if self.cut is None or aux is None else self.cut.finish(aux)

    def gradient(self, params: PyTree) -> PyTree:
        """The gradient, for a caller who will pull a cotangent back through it.

        JAX's own rule would keep every microbatch's activations, let padding's NaN back in,
        and without `check_vma` give each device the Hessian of its own examples.
        """

        def plain(params: PyTree) -> PyTree:
            return self.evaluate(params).grads

        if not self._is_in_parts:
            return plain(params)
        by_parts = jax.custom_vjp(plain)
        by_parts.defvjp(lambda w: (plain(w), w), lambda w, ct: (self.pull_back(w, ct),))
        return by_parts(params)

    def pull_back(self, params: PyTree, cotangent: PyTree) -> PyTree:
        """The Hessian applied to `cotangent`, part by part so that memory stays bounded."""
        self.require_linear("second_order=True")
        # The cotangent enters the backward pass where gradients are still scaled.
        scale, local = self.loss.settings.loss_scale, self.loss.devices.local
        cotangent = cotangent if scale is None else trees.scale(scale, cotangent)

        def of_part(part: Batch) -> PyTree:
            def gradient(params: PyTree) -> PyTree:
                return self.loss.differentiate(params, part, self.cut).grads

            return jax.vjp(gradient, local(params))[1](local(cotangent))[0]

        product = self.average(of_part)
        return product if scale is None else trees.scale(1 / scale, product)

    def require_linear(self, needed_by: str) -> None:
        if self.needs_totals:
            raise ValueError(
                f"{self.loss.settings.loss_name} is not linear in its sums over the examples, so "
                f"{needed_by} cannot take its second derivatives part by part. Return the mean "
                "itself, or leave the batch whole."
            )

    def branch(self, condition: Any, *branches: Callable[[], Any]) -> Any:
        """`jax.lax.cond`, for branches that evaluate the loss."""
        if condition is True:
            return branches[0]()
        axes = self.loss.devices.local_axes.difference(self.devices.names)

        def as_varying(branch: Callable[[], Any]) -> Any:
            return varying.over(axes, channels_last.call(branch))

        return jax.lax.cond(condition, *(functools.partial(as_varying, x) for x in branches))

    def sample(self, stride: int) -> "Objective":
        """The objective on every `stride`-th example of the global batch. A run counts as one."""
        batch, devices, run = self.batch, self.devices, self.run_length
        places = np.arange(devices.count * batch.size).reshape(devices.count, batch.size)
        flags = places // run % stride == 0
        if flags.all():
            return self
        order = np.argsort(~flags, axis=1, kind="stable")[:, : flags.sum(1).max()]
        is_alike = bool((flags == flags[0]).all())
        if batch.size % (run * stride) == 0:
            batch = windows.first_of_each(batch, run * stride, run)
        elif is_alike:
            batch = batch.map_examples(lambda x: x[order[0]])
        else:  # Some devices hold one sampled run fewer. They add one of weight 0, as a last part.
            weights = jnp.ones(batch.size) if batch.weights is None else batch.weights
            batch = batch._replace(weights=jnp.where(jnp.asarray(flags)[devices.index], weights, 0))
            batch = batch.map_examples(lambda x: x[jnp.asarray(order)[devices.index]])
        sample = dataclasses.replace(self, batch=batch, last_alone=0 if is_alike else run)
        is_whole = flags.size == self.loss.batch.size * self.loss.devices.count
        if not (is_whole and self.cut and self.cut.rescales):
            return sample
        # The parts must add up to the sample's own loss, which is what a plain call on it gives.
        rows = np.flatnonzero(np.take_along_axis(flags, order, 1))
        gathered = batch.map_examples(lambda x: devices.gather(x)[rows])
        cut = self.cut.of_sample(gathered, run)
        return dataclasses.replace(sample, cut=cut, is_group=False, whole_totals=None)

    def group(self, examples: Batch) -> "Objective":
        size = self.microbatch_size
        size = size if size is not None and size < examples.size else None
        return dataclasses.replace(
            self, batch=examples, devices=Devices(), microbatch_size=size, is_group=True
        )

    def over_groups(
        self, fn: Callable[["Objective"], PyTree], modes: PyTree, m: int, params: PyTree
    ) -> PyTree:
        """The results of `fn` on each `m` examples, put together."""
        size, factored = self.microbatch_size, self.loss.settings.factored
        options = {"most_at_once": size and max(1, size // m), "factored": factored}

        def over(whole: Objective, fn: Callable[[Objective], PyTree], modes: PyTree) -> PyTree:
            def of_group(examples: Batch) -> Outputs:
                return aux_data.sort(fn(whole.group(examples)), modes)

            results = sweep.over_groups(of_group, self.batch, m, self.devices, **options)
            return aux_data.unsort(results)

        totals = over(self, lambda x: x.totals_at(params), "mean") if self.needs_totals else None
        return over(dataclasses.replace(self, whole_totals=totals), fn, modes)


def of_batch(loss: Loss, m: int | None = None, stride: int | None = None) -> Objective:
    """The objective of the whole batch. Raises if cutting it as asked might change the loss."""
    devices, microbatch_size = loss.devices, loss.settings.microbatch_size
    is_declared, analysis = loss.settings.reduction is not None, None
    if m or microbatch_size or stride:
        analysis = finding.examine(loss, devices.count)
    elif devices.count > 1:
        loss, analysis = finding.likely_batch(loss, devices.count, choose=not loss.slots)
    size = loss.batch.size if loss.slots else 1  # A batch in a closure is one part.
    sizes = [size] if devices.count > 1 else []
    sizes += [m] if m and m < size * devices.count else []
    uncut = min(m, size * devices.count) if m else size  # A group may span several devices.
    sizes += [microbatch_size] if microbatch_size and microbatch_size < uncut else []
    run = analysis.run_length if analysis and not is_declared else 1
    if analysis and stride and not sizes:
        refusals.require_sample(loss, run, stride)

    if sizes and size:
        analysis = analysis or analyse_one_size(loss, min(sizes) if loss.slots else None)
        if (noisy := noise.with_own_draws(loss, analysis)) is not loss:
            if analysis.is_global and not is_declared:  # Before a shuffle can fail on a folded key.
                refusals.require(loss, refusals.obstacle(analysis, sizes))
            return of_batch(noisy, m, stride)
        if not is_declared:
            refusals.require_alike_parts(loss, analysis, min(sizes), m, stride)
            if m == 1:
                refusals.require_no_layer_statistics(loss, analysis)
    batch, cut = loss.batch, None
    if m or microbatch_size or devices.names or loss.weights is not None:
        cut = Cut(loss, analysis if sizes else None, sorted(sizes), m)
        batch = batch._replace(weights=cut.weights)
    reduction = cut.reduction if cut else loss.settings.reduction or "mean"
    if analysis and stride and not (sizes or is_declared):
        reduction = analysis.reduction
    return Objective(loss, batch, devices, microbatch_size, cut, run, reduction)
