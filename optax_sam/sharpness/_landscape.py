"""The loss as a function of one real vector, on a batch or averaged over a data set."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from optax_sam._base import checks, leaves, nnx_models, trees
from optax_sam._base.devices import Devices
from optax_sam._base.trees import PyTree
from optax_sam._batching import explicit, sweep
from optax_sam._batching.outputs import Outputs
from optax_sam._loss import bound, weights
from optax_sam._loss.batch import ABSENT, Batch
from optax_sam._loss.call import Call
from optax_sam._loss.weights import ExampleWeights
from optax_sam.sharpness import _compiled
from optax_sam.sharpness._coordinates import Coordinates
from optax_sam.sharpness._data import DataSet

VectorFunction = Callable[[jax.Array], jax.Array]


def check_key(key: Any) -> None:
    typed = checks.is_key(key) and key.ndim == 0
    raw = checks.is_array(key) and key.dtype == jnp.uint32 and key.ndim == 1
    if not (typed or raw):
        raise TypeError(
            f"key must be one random key, got {checks.describe(key)}. Try key=jax.random.key(0)."
        )


def hessian_at(loss: VectorFunction, origin: jax.Array) -> VectorFunction:
    """The product with the Hessian, which is NaN where the loss is not finite."""
    # Reverse mode twice, since forward mode cannot pass through a custom_vjp.
    _, pull_back, value = jax.vjp(lambda x: jax.value_and_grad(loss)(x)[::-1], origin, has_aux=True)
    return lambda vector: trees.nan_unless(jnp.isfinite(value), pull_back(vector)[0])


def _widen_floats(x: Any) -> Any:
    narrow = checks.is_array(x) and jnp.issubdtype(x.dtype, jnp.floating)
    return trees.widen(x) if narrow else x


@jax.jit
def _move_towards(mean: PyTree, value: PyTree, share: float) -> PyTree:
    # Without the guard, one infinite loss would turn the mean into NaN.
    return jax.tree.map(
        lambda old, new: old + share * jnp.where(jnp.isinf(old), new, new - old), mean, value
    )


class Landscape:
    """Checks the arguments that all measurements share, and evaluates things on the data."""

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        params: PyTree,
        batch: PyTree,
        batches: Iterable[PyTree] | None,
        example_weights: ExampleWeights | None,
        progress: bool | None,
        wrt: Any,
        mask: leaves.Mask = None,
        microbatch_size: int | None = None,
    ) -> None:
        checks.function("loss_fn", loss_fn, "lambda params, batch: ...")
        if batches is not None and batch is not ABSENT:
            raise TypeError("Got both batch and batches. Pass one batch, or one data set.")
        if microbatch_size is not None:
            checks.static_count("microbatch_size", microbatch_size, "microbatch_size=32")
            if batches is None and batch is ABSENT:
                raise TypeError(
                    f"microbatch_size={microbatch_size} splits a batch, but there is none. Pass "
                    "batch= or batches=, or leave microbatch_size out."
                )
        if batches is None and (progress or (example_weights is not None and not microbatch_size)):
            given = "progress=True" if progress else "example_weights"
            raise TypeError(
                f"{given} applies to a data set, but batches is None. Leave it out, or pass "
                "batches=[batch]."
            )
        weights.check_function(example_weights)
        self._example_weights, self._microbatch_size = example_weights, microbatch_size
        self._data = None if batches is None else DataSet(batches, example_weights, progress)
        self._arguments = () if batch is ABSENT else (batch,)
        self._loss_fn, self.params = nnx_models.as_pure(loss_fn, params, wrt)
        self.trainable = leaves.require_trainable(self.params)
        if mask is not None:
            leaves.check_mask(mask)
            self.params = leaves.merge(trees.widen(self.trainable), self.params)
            self.trainable = leaves.select(self.params, mask)
        self.coordinates = Coordinates(self.trainable)
        if not self.coordinates.size:
            raise ValueError("params holds only empty arrays. Pass at least one parameter.")
        self.origin: jax.Array = _compiled.jit(self.coordinates.to_vector)(self.trainable)

    @contextlib.contextmanager
    def progress_bar(self, title: str, passes: int | None) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._data is not None:
                self._data.open_bar(title, passes)
                stack.callback(self._data.close_bar)
            yield

    def averaged(self, quantity: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """Compiles `quantity(loss, origin, *args)`, linear in `loss`, as a function of `args`."""

        @_compiled.jit
        def on_batch(arrays: tuple[PyTree, ...], origin: jax.Array, *args: Any) -> PyTree:
            arguments = leaves.merge(arrays, self._arguments) if self._arguments else arrays
            call = Call(self._loss_fn, self.params, jax.tree.map(_widen_floats, arguments), {})
            # Accelerators otherwise round products to about three digits.
            with jax.default_matmul_precision("highest"):
                if self._microbatch_size:
                    return self._in_microbatches(quantity, call, origin, *args)
                return quantity(functools.partial(self._loss, call), origin, *args)

        data = self._data
        if data is None:
            arrays = jax.tree.map(lambda x: x if checks.is_array(x) else None, self._arguments)
            return functools.partial(on_batch, arrays, self.origin)

        def on_data_set(*args: Any) -> PyTree:
            mean, seen = None, 0.0
            for weight, batch in data:
                value = on_batch((batch,), self.origin, *args)
                if any(map(checks.is_traced, jax.tree.leaves(value))):
                    raise TypeError(
                        "batches is read in Python, so it cannot be used under jit, vmap or grad. "
                        "Call this function directly, which compiles each step, or pass batch=."
                    )
                seen += weight
                # Waiting keeps queued batches from filling memory, and the progress bar true.
                jax.block_until_ready(mean)
                mean = value if mean is None else _move_towards(mean, value, weight / seen)
            return mean

        return on_data_set

    def hessian_product(self) -> VectorFunction:
        return self.averaged(lambda loss, origin, vector: hessian_at(loss, origin)(vector))

    def _loss(self, call: Call, point: jax.Array) -> jax.Array:
        params = leaves.merge(self.coordinates.to_tree(point), call.params)
        value = checks.without_aux(call._replace(params=params)())
        checks.scalar_loss("loss_fn", value)
        return jnp.asarray(value, self.coordinates.dtype)

    def _in_microbatches(self, quantity: Callable[..., PyTree], call: Call, *args: Any) -> PyTree:
        def average(call: Call, *args: Any) -> PyTree:
            loss = bound.bind(
                call, bound.Convention(has_aux=None), Devices(), self._example_weights
            )

            def of_piece(piece: Batch) -> Outputs:
                on_piece = loss.call_on(leaves.trainable(call.params), piece)
                return Outputs(mean=quantity(functools.partial(self._loss, on_piece), *args))

            size = self._microbatch_size or loss.batch.size
            return sweep.over_pieces(of_piece, loss.batch, size, Devices(), most_at_once=1).mean

        return explicit.in_pieces(average, (call, *args), PartitionSpec)
