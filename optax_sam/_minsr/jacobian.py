"""A model's Jacobian as an operator.

It has one row for each output of each sample, sample by sample. A row is a tree like the
parameters, holding d/dx + i d/dy for a complex parameter x + iy. Vectors in the space of rows
cover every device's samples, and have the shape `(samples, outputs)`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optax_sam._base import jaxprs, leaves, trees
from optax_sam._base.devices import Devices
from optax_sam._base.trees import PyTree
from optax_sam._batching import pairs, sweep
from optax_sam._batching.outputs import Outputs
from optax_sam._loss import batch as batches
from optax_sam._loss.batch import Batch
from optax_sam._loss.settings import Settings
from optax_sam._minsr.inputs import Model


@dataclasses.dataclass(frozen=True)
class Jacobian:
    # Maps `(sample, cotangent)` to the sample's rows and outputs, each summed with those weights.
    pull_back: Callable[[PyTree, jax.Array], tuple[PyTree, jax.Array]]
    samples: Batch  # This device's samples. The rows of a sample of weight 0 are zero.
    outputs: int
    devices: Devices
    settings: Settings
    # For each output, the `(sample, output)` pair whose row is subtracted from that output's rows.
    origins: PyTree = None

    @property
    def _rows(self) -> Batch:
        """This device's `(sample, output)` pairs."""
        rows = self.samples.map_examples(lambda x: jnp.repeat(x, self.outputs, axis=0))
        which = jnp.tile(jnp.arange(self.outputs, dtype=jnp.int32), self.samples.size)
        return rows._replace(data=self.devices.local((rows.data, which)))

    @property
    def _for_rows(self) -> Settings:
        """The settings, with `microbatch_size` counting rows and not samples."""
        size = self.settings.microbatch_size
        return dataclasses.replace(self.settings, microbatch_size=size and size * self.outputs)

    def _row(self, sample: PyTree, output: jax.Array) -> tuple[PyTree, jax.Array]:
        return self.pull_back(sample, jnp.arange(self.outputs, dtype=output.dtype) == output)

    def _row_of_batch(self, one: Batch) -> tuple[PyTree, jax.Array]:
        return self._row(*jax.tree.map(lambda x: x[0], one.data))

    def _everywhere(self, local: jax.Array) -> jax.Array:
        return self.devices.gather(local).reshape(-1, self.outputs)

    def _sweep(self, fn: Callable[..., Outputs], batch: Batch, settings: Settings) -> Outputs:
        def of_one(one: Batch) -> Outputs:
            return fn(*jax.tree.map(lambda x: x[0], one.data))

        return sweep.over_examples(of_one, batch, self.devices, settings)

    def _sweep_rows(self, fn: Callable[..., Outputs], *numbers: jax.Array) -> Outputs:
        """Runs `fn` on each row, its output's value and its entry of each of `numbers`."""
        origins = range(self.outputs if self.origins else 0)
        offsets = [self._row(*jax.tree.map(lambda x, k=k: x[k], self.origins))[0] for k in origins]

        def of_row(sample: PyTree, output: jax.Array, *numbers: jax.Array) -> Outputs:
            row, value = self._row(sample, output)
            for k, offset in enumerate(offsets):  # Indexing would copy an offset for each row.
                row = trees.add(row, offset, jnp.where(output == k, -1.0, 0.0))
            return fn(row, value, *numbers)

        rows = self._rows
        return self._sweep(of_row, rows._replace(data=(*rows.data, *numbers)), self._for_rows)

    def map(self, fn: Callable[[PyTree, jax.Array], PyTree]) -> PyTree:
        """`fn(row, value)` on this device, with the leading axes `(samples, outputs)`."""
        stacked = self._sweep_rows(lambda *x: Outputs(rows=jax.tree.map(lambda y: y[None], fn(*x))))
        leading = self.samples.size, self.outputs
        return jax.tree.map(lambda x: x.reshape(leading + x.shape[1:]), stacked.rows)

    def shifted(self, shares: jax.Array) -> "Jacobian":
        """Subtracts a typical row from each output's rows, so that what they share cancels early.

        The typical row is the shortest among the samples with at least half the mean weight. So it
        is no outlier, as next to a node of the wave function, which would swamp the other rows.
        """
        norms = self._everywhere(self.map(lambda row, _: trees.norm(row)))
        matters = shares[:, None] >= 0.5 / len(shares)
        shortest = jnp.argmin(jnp.where(matters, norms, jnp.inf), axis=0)
        chosen = shortest * self.outputs + jnp.arange(self.outputs)
        origins = jax.tree.map(lambda x: self.devices.gather(x)[chosen], self._rows.data)
        return dataclasses.replace(self, origins=origins)

    def kernel_and_values(self) -> tuple[jax.Array, jax.Array]:
        """The inner products of all rows, and the model's outputs."""
        rows = self._rows
        references = self.origins and pairs.References(self.origins, rows.data[1])
        kernel, values = pairs.gram(
            self._row_of_batch, rows, self.devices, self._for_rows, references
        )
        return self.devices.gather(kernel), self._everywhere(values)

    def times(self, direction: PyTree) -> jax.Array:
        """Each row's inner product with `direction`. A `jvp` would fail on a `custom_vjp`."""
        return self._everywhere(self.map(lambda row, _: trees.inner(row, direction)))

    def combine(self, coefficients: jax.Array, *, by_sample: bool) -> PyTree:
        """The sum of all rows, each times its coefficient.

        `by_sample` takes one backward pass for all of a sample's outputs. That rounds differently
        from the kernel's rows, and large coefficients that cancel magnify the difference.
        """
        mine = own(coefficients, self.devices)
        if not by_sample:
            return self._sweep_rows(
                lambda row, _, c: Outputs(total=trees.scale(c, row)), mine.ravel()
            ).total
        samples = self.samples._replace(data=self.devices.local((self.samples.data, mine)))
        return self._sweep(
            lambda *x: Outputs(total=self.pull_back(*x)[0]), samples, self.settings
        ).total


def of_model(
    model: Model,
    params: PyTree,
    samples: PyTree,
    weights: jax.Array | None,
    devices: Devices,
    settings: Settings,
) -> Jacobian:
    """The Jacobian at `params`. `weights` only marks the samples to drop, with zeros."""
    trainable = devices.local(leaves.trainable(params))
    counted = None if weights is None else jnp.asarray(weights != 0, jnp.float32)
    batch = Batch(batches.rows(samples), counted, [])

    def evaluate(trainable: PyTree, sample: PyTree) -> jax.Array:
        sample = batches.with_rows(samples, sample)
        return devices.local(model(leaves.merge(trainable, params), sample))

    def pull_back(sample: PyTree, cotangent: jax.Array) -> tuple[PyTree, jax.Array]:
        def weighted(trainable: PyTree) -> jax.Array:
            values = evaluate(trainable, sample)
            return jnp.sum(values * cotangent.astype(values.dtype))

        value, grads = jax.value_and_grad(weighted)(trainable)
        return jaxprs.mark_gradient(trees.conj(grads)), value

    (outputs,) = jax.eval_shape(evaluate, trainable, jax.tree.map(lambda x: x[0], batch.data)).shape
    return Jacobian(pull_back, batch, outputs, devices, settings)


def shares(weights: Any, count: int, devices: Devices, dtype: Any) -> jax.Array:
    """Every device's weights, scaled to sum to 1. Invalid weights give NaN."""
    if weights is None:
        return jnp.full(count * devices.count, 1 / (count * devices.count), dtype)
    weights = devices.gather(jnp.asarray(weights, trees.real_dtype((weights, dtype.type(0)))))
    # XLA would merge two divisions in a row into one, whose divisor can overflow.
    weights = jnp.where(weights < 0, jnp.nan, weights) * (1 / trees.unit_scale(weights))
    return (weights / weights.sum()).astype(dtype)


def own(x: jax.Array, devices: Devices) -> jax.Array:
    """This device's rows of an array that covers every device's samples."""
    return x.reshape(devices.count, -1, *x.shape[1:])[devices.index]


def center(x: jax.Array, shares: jax.Array, total: Any = lambda x: x) -> jax.Array:
    """`x` less its weighted mean over the first axis, and 0 for a sample of weight 0.

    `total` sums over the devices, if each device holds only its own samples.
    """
    shares = shares.astype(x.dtype).reshape(-1, *[1] * (x.ndim - 1))
    for _ in range(2):  # The second pass removes the rounding error of a large mean.
        x = jnp.where(shares == 0, 0, x)
        x = x - total(jnp.sum(shares * x, axis=0, keepdims=True))
    return jnp.where(shares == 0, 0, x)
