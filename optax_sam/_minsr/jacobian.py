"""A model's Jacobian as an operator, which is never stored.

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
from optax_sam._batching import pairs, sweep, vectors
from optax_sam._batching.outputs import Outputs
from optax_sam._loss import batch as batches
from optax_sam._loss.batch import Batch
from optax_sam._minsr.inputs import Batching, Model


@dataclasses.dataclass(frozen=True)
class Jacobian:
    value_and_row: Callable[[PyTree, jax.Array], tuple[jax.Array, PyTree]]
    rows: Batch  # This device's `(sample, output)` pairs. Those of weight 0 count as zero.
    outputs: int
    devices: Devices
    batching: Batching
    # For each output, the `(sample, output)` pair whose row is subtracted from that output's rows.
    origins: PyTree = None

    @property
    def _most_at_once(self) -> int | None:
        size = self.batching.microbatch_size
        return size and size * self.outputs

    def _everywhere(self, local: jax.Array) -> jax.Array:
        return self.devices.gather(local).reshape(-1, self.outputs)

    def _sweep(self, fn: Callable[[PyTree, Any], Outputs], numbers: Any = None) -> Outputs:
        """Runs `fn` on each row and on its entry of `numbers`."""
        offsets = []
        if self.origins is not None:
            origins = [jax.tree.map(lambda x, k=k: x[k], self.origins) for k in range(self.outputs)]
            offsets = [self.value_and_row(*origin)[1] for origin in origins]

        def of_piece(piece: Batch) -> Outputs:
            (sample, output), number = jax.tree.map(lambda x: x[0], piece.data)
            _, row = self.value_and_row(sample, output)
            for k, offset in enumerate(offsets):  # Indexing would copy an offset for each row.
                row = trees.add(row, offset, jnp.where(output == k, -1.0, 0.0))
            return fn(row, number)

        return sweep.over_pieces(
            of_piece,
            self.rows._replace(data=(self.rows.data, numbers)),
            1,
            self.devices,
            most_at_once=self._most_at_once,
            factored=self.batching.factored,
        )

    def shifted(self, shares: jax.Array) -> "Jacobian":
        """The same rows less a typical one, so that what they share cancels before any product.

        That is the shortest row among the samples that matter. It cannot be an outlier, such as
        a sample next to a node of the wave function, which would swamp all the others.
        """
        norms = self._sweep(lambda row, _: Outputs(rows=trees.norm(row)[None])).rows
        matters = shares[:, None] >= 0.5 / len(shares)
        shortest = jnp.argmin(jnp.where(matters, self._everywhere(norms), jnp.inf), axis=0)
        chosen = shortest * self.outputs + jnp.arange(self.outputs)
        origins = jax.tree.map(lambda x: self.devices.gather(x)[chosen], self.rows.data)
        return dataclasses.replace(self, origins=origins)

    def _row_and_value(self, piece: Batch) -> tuple[PyTree, jax.Array]:
        return self.value_and_row(*jax.tree.map(lambda x: x[0], piece.data))[::-1]

    def blocks(self, *, shifted: bool) -> pairs.Blocks:
        """How `kernel_and_values` will work, on these rows or on the shifted ones."""
        source = vectors.plan(self._row_and_value, self.rows, self.devices, self.batching.factored)
        size = pairs.block_size(source, self.rows.size, self._most_at_once, shifted=shifted)
        return pairs.Blocks(source, size)

    def kernel_and_values(self) -> tuple[jax.Array, jax.Array]:
        """The inner products of all rows, and the model's outputs."""
        references = self.origins and pairs.References(self.origins, self.rows.data[1])
        kernel, values = pairs.gram(
            self._row_and_value,
            self.rows,
            self.devices,
            self._most_at_once,
            self.batching.factored,
            references,
        )
        return self.devices.gather(kernel), self._everywhere(values)

    def times(self, direction: PyTree) -> jax.Array:
        """Each row's inner product with `direction`. Reverse mode serves `custom_vjp` too."""
        products = self._sweep(lambda row, _: Outputs(rows=trees.inner(row, direction)[None]))
        return self._everywhere(products.rows)

    def combine(self, coefficients: jax.Array) -> PyTree:
        """The sum of all rows, each times its coefficient."""
        own = coefficients.reshape(self.devices.count, -1)[self.devices.index]
        return self._sweep(lambda row, factor: Outputs(total=trees.scale(factor, row)), own).total

    def stored(self) -> PyTree:
        """This device's rows, with the leading axes `(samples, outputs)`."""
        rows = self._sweep(lambda row, _: Outputs(rows=jax.tree.map(lambda x: x[None], row))).rows
        return jax.tree.map(
            lambda x: x.reshape(len(x) // self.outputs, self.outputs, *x.shape[1:]), rows
        )


def of_model(
    model: Model,
    params: PyTree,
    samples: PyTree,
    weights: jax.Array | None,
    devices: Devices,
    batching: Batching,
) -> Jacobian:
    """The Jacobian at `params`. Of `weights`, it matters only which are zero."""
    trainable = devices.local(leaves.trainable(params))
    batch = Batch(batches.rows(samples), None, [])

    def evaluate(trainable: PyTree, sample: PyTree) -> jax.Array:
        sample = batches.with_rows(samples, sample)
        return devices.local(model(leaves.merge(trainable, params), sample))

    (outputs,) = jax.eval_shape(evaluate, trainable, jax.tree.map(lambda x: x[0], batch.data)).shape

    def value_and_row(sample: PyTree, output: jax.Array) -> tuple[jax.Array, PyTree]:
        def entry(trainable: PyTree) -> jax.Array:
            chosen = jnp.arange(outputs, dtype=output.dtype) == output
            return jnp.sum(jnp.where(chosen, evaluate(trainable, sample), 0))

        value, grads = jax.value_and_grad(entry)(trainable)
        return value, jaxprs.mark_gradient(trees.conj(grads))

    if weights is not None:
        batch = batch._replace(weights=jnp.asarray(weights != 0, jnp.float32))
    rows = batch.map_examples(lambda x: jnp.repeat(x, outputs, axis=0))
    which = jnp.tile(jnp.arange(outputs, dtype=jnp.int32), batch.size)
    rows = rows._replace(data=devices.local((rows.data, which)))
    return Jacobian(value_and_row, rows, outputs, devices, batching)
