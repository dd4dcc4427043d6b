"""The loss as a function of one real vector, on a batch or averaged over a data set."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypedDict, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from optax_sam._base import checks, compiled, leaves, models, trees
from optax_sam._base.devices import Devices
from optax_sam._base.trees import PyTree
from optax_sam._batching import explicit, objective
from optax_sam._batching.data_set import DataSet, RunningMean
from optax_sam._loss import analysis, bound, formula
from optax_sam._loss.batch import ABSENT, Batch, ExampleWeights, count_examples, rows, with_rows
from optax_sam._loss.call import Call
from optax_sam._loss.settings import Reduction, Settings
from optax_sam.sharpness._coordinates import Coordinates

VectorFunction = Callable[[jax.Array], jax.Array]
State = TypeVar("State")


def while_loop(
    keep_going: Callable[[State], Any], step: Callable[[State], State], state: State
) -> State:
    """Loops in Python, where a step can read a data set, or compiles the loop if it is traced."""
    while not checks.is_traced(going := keep_going(state)):
        if not going:
            return state
        state = step(state)
    return jax.lax.while_loop(keep_going, step, state)


def repeat(count: int, step: Callable[[jax.Array, State], State], state: State) -> State:
    start = jnp.zeros((), jnp.int32), state
    return while_loop(lambda x: x[0] < count, lambda x: (x[0] + 1, step(*x)), start)[1]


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
    is_float = checks.is_array(x) and jnp.issubdtype(x.dtype, jnp.floating)
    return trees.widen(x) if is_float else x


def _require_concrete(value: PyTree) -> PyTree:
    if any(map(checks.is_traced, jax.tree.leaves(value))):
        raise TypeError(
            "batches is read in Python, so it cannot be used under jit, vmap or grad. "
            "Call this function directly, which compiles each step, or pass batch=."
        )
    return value


def _by_path(tree: PyTree) -> dict[str, jax.Array]:
    # An nnx.State has the same paths whether or not its arrays are wrapped in variables.
    return {
        jax.tree_util.keystr(path).removesuffix(".value"): x
        for path, x in jax.tree.leaves_with_path(leaves.trainable(tree))
    }


class DataOptions(TypedDict, total=False):
    """The keywords that every measurement takes. `top_eigenvalues` describes them."""

    batches: Iterable[PyTree] | None
    example_weights: ExampleWeights
    reduction: Reduction
    progress: bool | None
    wrt: Any


class _Problem(NamedTuple):
    """The loss, its arguments and the options, which `compiled.pack` carries into `jit`."""

    call: Call  # With the one batch, or with none if there is a data set.
    coordinates: Coordinates
    settings: Settings

    def on(self, batch: tuple[PyTree, ...]) -> Call:
        params, args = jax.tree.map(_widen_floats, (self.call.params, self.call.args + batch))
        return self.call._replace(params=params, args=args)

    def loss(self, call: Call, point: jax.Array) -> jax.Array:
        params = leaves.merge(self.coordinates.to_tree(point), call.params)
        value = checks.without_aux(call._replace(params=params)())
        checks.scalar_loss("loss_fn", value)
        return jnp.asarray(value, point.dtype)

    def in_microbatches(self, quantity: Callable[..., PyTree], call: Call, *args: Any) -> PyTree:
        # Inside `with_auto_axes` the compiler places the parameters, so they need no mesh.
        coordinates = dataclasses.replace(self.coordinates, mesh=None)

        def average(call: Call, *args: Any) -> PyTree:
            whole = objective.of_batch(bound.bind(call, self.settings, Devices()))
            whole.require_linear("microbatch_size")

            def of_part(part: Batch) -> PyTree:
                def loss(point: jax.Array) -> jax.Array:
                    params = whole.loss.with_scales(coordinates.to_tree(point))
                    return jnp.asarray((whole.cut or whole.loss)(params, part)[0], point.dtype)

                return quantity(loss, *args)

            return whole.average(of_part)

        return explicit.with_auto_axes(average, (call, *args), PartitionSpec)


def _evaluate(quantity: Any, packed: compiled.Packed, batch: Any, *args: Any) -> PyTree:
    problem = packed.unpack()
    # Accelerators otherwise round products to about three digits.
    with jax.default_matmul_precision("highest"):
        if problem.settings.microbatch_size:
            return problem.in_microbatches(quantity, problem.on(batch), *args)
        return quantity(functools.partial(problem.loss, problem.on(batch)), *args)


_evaluate_product = functools.partial(_evaluate, lambda loss, at, x: hessian_at(loss, at)(x))


def _token_counts(packed: compiled.Packed, batch: PyTree) -> jax.Array | None:
    def count(call: Call) -> jax.Array | None:
        # One example alone does not show what the loss sums over.
        copies = 2 if count_examples({"batch": call.args}) == 1 else 1
        args = with_rows(call.args, [jnp.concat([x] * copies) for x in rows(call.args)])
        settings = Settings(has_aux=None, batch_argnums=1)
        loss = bound.bind(call._replace(args=args), settings, Devices(), cuts=False)
        found = analysis.analyse(loss, loss.batch.size)
        counts = formula.token_counts(loss, found) if isinstance(found, analysis.Analysis) else None
        return None if counts is None else counts / copies

    return explicit.with_auto_axes(count, (packed.unpack().on((batch,)),), PartitionSpec)


class Landscape:
    """Checks the arguments that all measurements share, and averages quantities over the data."""

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        params: PyTree,
        batch: PyTree,
        batches: Iterable[PyTree] | None = None,
        progress: bool | None = None,
        wrt: Any = None,
        mask: leaves.Mask = None,
        **options: Any,
    ) -> None:
        self._settings = settings = Settings.of(loss_fn, has_aux=None, **options)
        if batches is not None and batch is not ABSENT:
            raise TypeError("Got both batch and batches. Pass one batch, or one data set.")
        if settings.microbatch_size and batches is None and batch is ABSENT:
            raise TypeError(
                f"microbatch_size={settings.microbatch_size} splits a batch, but there is none. "
                "Pass batch= or batches=, or leave microbatch_size out."
            )
        unread: dict[str, Any] = {"progress=True": progress}
        if not settings.microbatch_size:
            unread |= {"example_weights": settings.example_weights, "reduction": settings.reduction}
        for name in filter(unread.get, unread) if batches is None else ():
            raise TypeError(
                f"{name} applies to a data set, but batches is None. Leave it out, or pass "
                "batches=[batch]."
            )
        loss_fn, self.params = models.as_pure(loss_fn, params, wrt)
        self.trainable = leaves.require_trainable(self.params)
        if mask is not None:
            leaves.check_mask(mask)
            self.trainable = leaves.select(self.params, mask)
        if not any(x.size for x in jax.tree.leaves(self.trainable)):
            raise ValueError("params holds only empty arrays. Pass at least one parameter.")
        self.coordinates = Coordinates.of(self.trainable)
        self.origin: jax.Array = self.coordinates.to_vector(self.trainable)

        args = () if batch is ABSENT else (batch,)
        call = Call(loss_fn, leaves.merge(self.trainable, self.params), args, {})
        example_weights = settings.example_weights
        if not settings.microbatch_size:  # The weights are then read outside what is compiled.
            settings = dataclasses.replace(settings, example_weights=None)
        self._problem = compiled.pack(_Problem(call, self.coordinates, settings))
        # `jit` caches by function. The closure of a loss that is not jitted may have changed since
        # the last call, so a new `partial` makes JAX trace that loss again.
        traced = filter(None, (loss_fn, settings.example_weights))
        is_jitted = all(isinstance(fn, jax.stages.Wrapped) for fn in traced)
        self._product, self._token_counts = (
            jax.jit(fn if is_jitted else functools.partial(fn))
            for fn in (_evaluate_product, _token_counts)
        )
        self._data = None if batches is None else DataSet(batches, example_weights, progress)
        self._total_weight = 0.0  # Set by the first pass, and checked in each later pass.

    def progress_bar(self, title: str, passes: int = 0) -> contextlib.AbstractContextManager[Any]:
        return self._data.progress_bar(title, passes) if self._data else contextlib.nullcontext()

    def _over_data(self, evaluate: Callable[..., PyTree], *args: Any) -> PyTree:
        """The weighted mean or the sum of `evaluate` over the batches, which may be shuffled."""
        if self._data is None:
            return evaluate(self._problem, (), self.origin, *args)
        mean, total, reduction = RunningMean(), 0.0, self._settings.reduction
        for batch, each in self._data:
            if self._data.example_weights is None and reduction is None:
                tokens = _require_concrete(self._token_counts(self._problem, batch))
                each = each if tokens is None else np.asarray(tokens, float)
            if weight := float(each.sum()):
                value = _require_concrete(evaluate(self._problem, (batch,), self.origin, *args))
                mean.add(value, 1 if reduction == "sum" else weight)
                total += weight
        self._total_weight = self._total_weight or total
        if not math.isclose(total, self._total_weight):
            raise ValueError(
                f"batches must give the same examples on every pass, but their total weight went "
                f"from {self._total_weight:g} to {total:g}. Pass list(batches)."
            )
        self._data.require_weight(total)
        return trees.scale(mean.weight, mean.value) if reduction == "sum" else mean.value

    def averaged(self, quantity: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """Compiles `quantity(loss, origin, *args)`, linear in `loss`, as a function of `args`."""
        return functools.partial(self._over_data, jax.jit(functools.partial(_evaluate, quantity)))

    def hessian_product(self, vector: jax.Array) -> jax.Array:
        return self._over_data(self._product, vector)

    def varied(self, tree: PyTree) -> dict[str, jax.Array]:
        """The leaves of `tree`, but for those that a mask holds fixed."""
        fixed = _by_path(self.params).keys() - _by_path(self.trainable).keys()
        return {path: x for path, x in _by_path(tree).items() if path not in fixed}

    def given_vectors(
        self, name: str, given: PyTree, most: int, wanted: str, advice: str
    ) -> jax.Array:
        """Up to `most` vectors as rows, from a tree, a list of trees or a stacked tree."""
        expected = _by_path(self.trainable)

        def rows_of(tree: PyTree) -> jax.Array | None:
            found = self.varied(tree)
            if found.keys() != expected.keys():
                return None
            for path, like in expected.items():
                if jnp.iscomplexobj(found[path]) and not jnp.iscomplexobj(like):
                    raise TypeError(
                        f"{name}{path} is complex, but params{path} is real. Pass .real."
                    )
            for leading in (), next(iter(found.values())).shape[:1]:
                if all(found[path].shape == leading + x.shape for path, x in expected.items()):
                    stacks = [found[path] if leading else found[path][None] for path in expected]
                    return jax.vmap(self.coordinates.to_vector)(stacks)
            return None

        stacked = [rows_of(given)]
        if stacked[0] is None and isinstance(given, (list, tuple)):
            stacked = [rows_of(tree) for tree in given]
        rows = [x for x in stacked if x is not None]
        if len(rows) < len(stacked) or not 0 < sum(map(len, rows)) <= most:
            shapes, got = (jax.tree.map(jnp.shape, x) for x in (expected, _by_path(given)))
            raise ValueError(
                f"{name} must {wanted} shaped like params, {shapes}, got {got}. {advice}"
            )
        return jnp.concatenate(rows)
