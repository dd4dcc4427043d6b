"""The loss as a function of one real vector, on a batch or averaged over a data set."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from optax_sam._base import checks, leaves, nnx_models, skeletons, trees
from optax_sam._base.devices import Devices
from optax_sam._base.trees import PyTree
from optax_sam._batching import explicit, objective
from optax_sam._loss import analysis, bound, formula, weights
from optax_sam._loss.batch import ABSENT, Batch, count_examples, rows, with_rows
from optax_sam._loss.call import Call
from optax_sam._loss.settings import Settings
from optax_sam._loss.weights import ExampleWeights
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


def _hessian_product(loss: VectorFunction, origin: jax.Array, vector: jax.Array) -> jax.Array:
    return hessian_at(loss, origin)(vector)


class _Problem(NamedTuple):
    """All that is not an array. JAX's cache knows a compiled product by it."""

    call: skeletons.Skeleton  # Of the loss, the parameters and the one batch.
    coordinates: Coordinates
    microbatch_size: int | None
    example_weights: ExampleWeights

    def evaluate(
        self, quantity: Any, arrays: list[Any], batch: tuple[PyTree, ...], *args: Any
    ) -> PyTree:
        call = self._call(arrays, batch)
        # Accelerators otherwise round products to about three digits.
        with jax.default_matmul_precision("highest"):
            if self.microbatch_size:
                return self._in_microbatches(quantity, call, *args)
            return quantity(functools.partial(self._loss, call), *args)

    def token_counts(self, arrays: list[Any], batch: PyTree) -> jax.Array | None:
        def count(call: Call) -> jax.Array | None:
            # One example alone does not show what the loss sums over.
            copies = 2 if count_examples({"batch": call.args}) == 1 else 1
            args = with_rows(call.args, [jnp.concat([x] * copies) for x in rows(call.args)])
            settings = Settings("sharpness", call.fn, None, 1)
            loss = bound.bind(call._replace(args=args), settings, Devices(), cuts=False)
            found = analysis.analyse(loss, loss.batch.size)
            if not isinstance(found, analysis.Analysis):
                return None
            counts = formula.token_counts(loss, found)
            return None if counts is None else counts / copies

        return explicit.in_pieces(count, (self._call(arrays, (batch,)),), PartitionSpec)

    def _call(self, arrays: list[Any], batch: tuple[PyTree, ...]) -> Call:
        loss_fn, params, arguments = self.call.fill(arrays)
        params, arguments = jax.tree.map(_widen_floats, (params, arguments + batch))
        return Call(loss_fn, params, arguments, {})

    def _loss(self, call: Call, point: jax.Array) -> jax.Array:
        params = leaves.merge(self.coordinates.to_tree(point), call.params)
        value = checks.without_aux(call._replace(params=params)())
        checks.scalar_loss("loss_fn", value)
        return jnp.asarray(value, point.dtype)

    def _in_microbatches(self, quantity: Callable[..., PyTree], call: Call, *args: Any) -> PyTree:
        def average(call: Call, *args: Any) -> PyTree:
            batching = self.microbatch_size, self.example_weights
            settings = Settings("sharpness", call.fn, None, None, *batching)
            whole = objective.of_batch(bound.bind(call, settings, Devices()))
            whole.require_linear("microbatch_size")

            def of_part(part: Batch) -> PyTree:
                def loss(point: jax.Array) -> jax.Array:
                    params = whole.loss.with_scales(self.coordinates.to_tree(point))
                    return jnp.asarray((whole.cut or whole.loss)(params, part)[0], point.dtype)

                return quantity(loss, *args)

            return whole.average(of_part)

        return explicit.in_pieces(average, (call, *args), PartitionSpec)


_evaluate_cached = jax.jit(_Problem.evaluate, static_argnums=(0, 1))
_token_counts_cached = jax.jit(_Problem.token_counts, static_argnums=0)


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
        loss_fn, self.params = nnx_models.as_pure(loss_fn, params, wrt)
        self.trainable = leaves.require_trainable(self.params)
        if mask is not None:
            leaves.check_mask(mask)
            self.trainable = leaves.select(self.params, mask)
        if not any(x.size for x in jax.tree.leaves(self.trainable)):
            raise ValueError("params holds only empty arrays. Pass at least one parameter.")
        self.coordinates = Coordinates.of(self.trainable)
        self.origin: jax.Array = self.coordinates.to_vector(self.trainable)

        arguments = () if batch is ABSENT else (batch,)
        params = leaves.merge(self.trainable, self.params)
        call, self._arrays = skeletons.split((loss_fn, params, arguments))
        in_parts = example_weights if microbatch_size else None
        self._problem = _Problem(call, self.coordinates, microbatch_size, in_parts)
        # What a plain function reads from its closure may have changed since the last call.
        traced = [fn for fn in (loss_fn, in_parts) if fn is not None]
        self._is_jitted = all(isinstance(fn, jax.stages.Wrapped) for fn in traced)
        cached = functools.partial(_token_counts_cached, self._problem)
        counts = cached if self._is_jitted else jax.jit(self._problem.token_counts)
        of_batch = functools.partial(counts, self._arrays)
        self._data = (
            None if batches is None else DataSet(batches, example_weights, of_batch, progress)
        )

    def progress_bar(self, title: str, passes: int = 0) -> contextlib.AbstractContextManager[Any]:
        return self._data.progress_bar(title, passes) if self._data else contextlib.nullcontext()

    def _over_data(self, evaluate: Callable[..., PyTree], *args: Any) -> PyTree:
        if self._data is None:
            return evaluate(self._arrays, (), self.origin, *args)
        return self._data.mean(lambda batch: evaluate(self._arrays, (batch,), self.origin, *args))

    def averaged(self, quantity: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """Compiles `quantity(loss, origin, *args)`, linear in `loss`, as a function of `args`."""
        evaluate = jax.jit(functools.partial(self._problem.evaluate, quantity))
        return functools.partial(self._over_data, evaluate)

    def hessian_product(self) -> VectorFunction:
        if not self._is_jitted:
            return self.averaged(_hessian_product)
        evaluate = functools.partial(_evaluate_cached, self._problem, _hessian_product)
        return functools.partial(self._over_data, evaluate)
