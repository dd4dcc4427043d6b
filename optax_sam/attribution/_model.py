"""The user's loss over named real arrays, and compiled functions of each example's gradient."""

import copy
import functools
import hashlib
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_sam._base import checks, compiled, flow, jaxprs, keywords, leaves, models, trees
from optax_sam._base.trees import PyTree
from optax_sam._batching.data_set import DataSet
from optax_sam._loss.batch import count_examples, has_rows, require_splittable, rows, with_rows
from optax_sam._loss.call import Call, check_batch_argnums
from optax_sam._loss.settings import Settings
from optax_sam._per_example import examples
from optax_sam._per_example.examples import EngineOptions
from optax_sam._per_example.mapping import per_example_map
from optax_sam.attribution import _data
from optax_sam.attribution._data import Reader, WeightedBatch

Arrays = dict[str, Any]
# Maps `(operands, one example's gradient, its norm)` to `(tree to average, tree to stack)`.
Function = Callable[[Any, Arrays, jax.Array], tuple[PyTree, PyTree]]

_DRAWS = frozenset({"random_bits", "random_gamma", "rng_bit_generator", "threefry2x32"})
_OF_THE_MODEL = ("mask", "wrt", "progress")
_OF_THE_BATCH = tuple(x for x in EngineOptions.__annotations__ if x != "axis_name")
_ELSEWHERE = (
    "Give damping and max_side to attribution.fisher, and pass its result as fisher=. Sharded "
    "batches need no axis_name."
)


def settings_of(loss_fn: Callable[..., Any], options: Mapping[str, Any]) -> Settings:
    """Checks the options that every function takes. `fisher` describes them."""
    keywords.require_known(options, _OF_THE_MODEL + _OF_THE_BATCH, _ELSEWHERE)
    leaves.check_mask(options.get("mask"))
    settings = Settings.of(loss_fn, **{x: options[x] for x in options.keys() & _OF_THE_BATCH})
    positions = check_batch_argnums(settings.batch_argnums)
    if positions != tuple(range(1, len(positions) + 1)):
        raise ValueError(
            "batch_argnums must name the arguments after params in order, got "
            f"{settings.batch_argnums}. For loss_fn(params, x, y) pass (1, 2), and bind any other "
            "argument with functools.partial."
        )
    return settings


def _named(tree: PyTree) -> Arrays:
    return {f"params{jax.tree_util.keystr(p)}": x for p, x in jax.tree.leaves_with_path(tree)}


def _as_real(name: str, x: jax.Array) -> Arrays:
    return {f"{name}.real": x.real, f"{name}.imag": x.imag} if jnp.iscomplexobj(x) else {name: x}


def warn_not_finite(what: str, numbers: Sequence[int], outcome: str) -> None:
    if len(numbers):
        listed = ", ".join(map(str, numbers[:10])) + ", ..." * (len(numbers) > 10)
        message = (
            f"The gradient is not finite for {len(numbers)} of the {what}: {listed}. {outcome}"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def _mark_suspects(equation: jaxprs.Equation, marks: Sequence[flow.Marks]) -> flow.Marks | None:
    """Marks as "noise" a random draw whose key does not come from the examples, and as "penalty" a
    scalar sum of a term from the examples and a term from the parameters alone."""
    name = equation.primitive.name
    if equation.params.get("name") == "_bernoulli":
        keep_rate: jaxprs.Atom = equation.invars[1]
        if jaxprs.is_literal(keep_rate) and keep_rate.val in (0, 1):
            return flow.UNMARKED  # Dropout at the rate 0 or 1 is not random.
    if name in _DRAWS and "examples" not in marks[0]:
        return flow.mark("noise")
    is_sum = name in ("add", "sub") and not jaxprs.shape(equation.outvars[0])
    if is_sum and {"params"} in marks and "examples" in flow.union(marks):
        return flow.union(marks) | {"penalty"}
    return None


class Model:
    """The user's loss or measure at fixed parameters. `arrays` holds the leaves that count, as real
    arrays in float32 at least, and `fixed` holds the other arrays. Both are keyed by path."""

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        params: PyTree,
        options: Mapping[str, Any],
        names: Collection[str] | None = None,
    ) -> None:
        """`names` are the leaves that counted in an earlier fit."""
        self._loss_fn, self._name = loss_fn, "loss_fn"
        self.settings = settings_of(loss_fn, options)
        mask, wrt, self._progress = map(options.get, _OF_THE_MODEL)
        params, trained, self._apply = models.variables(params, wrt)
        self._leaves, self._structure = _named(params), jax.tree.structure(params)
        if any(map(checks.is_traced, self._leaves.values())):
            raise TypeError("params is traced. Call attribution outside jit: it jits by itself.")
        floating = _named(leaves.require_trainable(params))
        chosen = _named(leaves.select(trained, mask))
        if names is not None and mask is None and wrt is None:
            chosen = {name: x for name, x in floating.items() if name in names}
        self.dtypes = {name: x.dtype for name, x in chosen.items() if x.size}
        self.dtype = trees.real_dtype(chosen)
        self.arrays = {
            key: x.astype(self.dtype)
            for name in self.dtypes
            for key, x in _as_real(name, chosen[name]).items()
        }
        others = {n: x for n, x in self._leaves.items() if n not in self.dtypes}
        self.fixed = {n: jnp.asarray(x) for n, x in others.items() if checks.is_array(x)}
        self.not_floating = [
            n for n in _named(trained) if n not in floating and n in self.fixed and others[n].ndim
        ]
        self.parameters = sum(x.size for x in (self.arrays | self.fixed).values())
        self._compile()

    def _compile(self) -> None:
        self._map = compiled.jit(self._traced_map)
        self._token_counts = compiled.jit(self._traced_token_counts)

    @functools.cached_property
    def digest(self) -> str:
        """The SHA-256 of all the parameters, whether they count or not."""
        digest = hashlib.sha256()
        for name, x in sorted(self._leaves.items()):
            if checks.is_array(x) or isinstance(x, float):
                digest.update(f"{name}{np.shape(x)}".encode())
                digest.update(_data.as_bytes(jnp.asarray(x)).data)
        return digest.hexdigest()

    def require(self, owner: str, digest: str, names: Collection[str], fix: str) -> None:
        """Raises if `owner`, a `Fisher` or an index, has other parameters or other leaves."""
        if digest != self.digest:
            raise ValueError(f"{owner} belongs to other parameters than params. {fix}")
        if differing := sorted(self.dtypes.keys() ^ set(names)):
            raise ValueError(
                f"{owner} was made with another mask or wrt: they differ in {differing[0]}. Leave "
                "both out to use its own leaves."
            )

    def moved(self, direction: Arrays, step: float) -> "Model":
        """The model at `arrays + step * direction`. It shares the compiled programs."""
        model = copy.copy(self)
        model.arrays = _move(self.arrays, direction, np.asarray(step, self.dtype))
        return model

    def measuring(self, measure_fn: Callable[..., Any] | None) -> "Model":
        if measure_fn is None:
            return self
        checks.function("measure_fn", measure_fn, "measure_fn(params, queries)")
        model = copy.copy(self)
        model._loss_fn, model._name = measure_fn, "measure_fn"
        model._compile()
        return model

    def widened(self) -> "Model":
        """The model with its half-precision leaves left in float32, for second derivatives."""
        dtypes = {name: trees.wide_dtype(dtype) for name, dtype in self.dtypes.items()}
        if dtypes == self.dtypes:
            return self
        model = copy.copy(self)
        model.dtypes = dtypes
        model._compile()
        return model

    def _traced_token_counts(self, data: PyTree, params: Any) -> jax.Array | None:
        def loss_fn(params: Any, data: PyTree) -> Any:
            return self.call(params[0], params[1], data)

        settings = Settings(keep_batch_dim=self.settings.keep_batch_dim)
        return examples.bind(settings, Call(loss_fn, params, (data,), {})).loss.weights

    def weighed(self, batch: WeightedBatch) -> WeightedBatch:
        """Under a token mean, an example weighs by its tokens, unless the user has said how."""
        if self.settings.example_weights or self.settings.reduction:
            return batch
        # One example alone does not show what the loss sums over.
        size = len(batch.weights)
        data = batch.data if size > 1 else _data.take(batch.data, [0, 0])
        counts = self._token_counts(data, (self.arrays, self.fixed))
        factors = 1 if counts is None else np.asarray(counts)[:size]
        return batch._replace(weights=batch.weights * factors)

    def data(self, batches: Iterable[PyTree]) -> Reader:
        """A reader of the training data. Checks the loss on the first batch."""
        data_set = DataSet(batches, self.settings.example_weights, self._progress)
        reader = Reader(data_set, self.losses, self.parameters, self.weighed)
        first, _ = next(iter(data_set))
        may_be_sum = self.settings.keep_batch_dim and self.settings.reduction != "mean"
        if "penalty" in self._check(first) and may_be_sum:
            self._require_mean(first)
        return reader

    def queries(self, queries: Any, like: PyTree = None) -> list[PyTree]:
        """The batches in `queries`. Checks the measure on the first batch."""
        batches = _data.query_batches(queries, like, self.trace)
        self._check(batches[0])
        return batches

    def trace(self, data: PyTree) -> jax.ShapeDtypeStruct:
        return jax.eval_shape(self.on(data), self.arrays)

    def _require_mean(self, data: PyTree) -> None:
        """Refuses a penalty added to a summed loss, since each example's loss would hold it all."""
        few = list(range(min(count_examples({"the batch": data}), 4)))
        once, twice = (
            jax.jit(self.on(_data.take(data, x)))(self.arrays, self.fixed) for x in (few, 2 * few)
        )
        rounding = max(1e-3, 4 * jnp.finfo(once.dtype).eps) * abs(once)
        # With every example twice, a mean stays as it is, and a sum without a penalty doubles.
        if abs(twice - once) > rounding and abs(twice - 2 * once) > rounding:
            raise ValueError(
                "loss_fn adds a penalty to a sum over the batch, so an example's share of it is "
                "not known. Return losses.mean() + penalty / n, where n is the number of examples "
                "that the sum ran over in training."
            )

    def _check(self, data: PyTree) -> flow.Marks:
        """Traces the function on a batch, so that a mistake shows before the fit. Returns the
        marks of its result."""
        require_splittable({"the batch": data}, count_examples({"the batch": data}))

        def differentiate(packed: Any, cotangent: Any, arrays: Arrays, fixed: Arrays) -> Any:
            def loss_fn(arrays: Arrays) -> Any:
                loss = self.on(packed.unpack())(arrays, fixed)
                checks.scalar_loss(self._name, loss)
                return jnp.asarray(loss, self.dtype)

            loss, backward = jax.vjp(loss_fn, arrays)
            return loss, backward(cotangent)

        packed = compiled.pack(data)
        program, _ = jaxprs.trace(
            differentiate, packed, self.dtype.type(1), self.arrays, self.fixed
        )
        marks = [flow.mark("examples") if has_rows(x) else flow.UNMARKED for x in packed.arrays]
        marks += [flow.mark("cotangent"), *[flow.mark("params")] * len(self.arrays)]
        marks += [flow.UNMARKED] * len(self.fixed)
        loss, *grads = flow.follow(program, marks, _mark_suspects)
        if "noise" in loss:
            raise ValueError(
                f"{self._name} draws random numbers, so the scores would be those of one dropout "
                "mask. Turn dropout off: model.eval() in NNX, deterministic=True in Linen, "
                "training=False in Keras. If the noise belongs to the loss, draw it beforehand, "
                "or give each example a key in the batch."
            )
        if "cotangent" not in flow.union(grads):
            raise ValueError(
                f"{self._name} has no gradient in the leaves that count, so every score would be "
                "0. Compute it from its first argument, and in place of an accuracy or an argmax "
                "use a smooth measure, such as the loss or the margin of the right class."
            )
        return loss

    def call(self, arrays: Arrays, fixed: Arrays, data: PyTree) -> Any:
        """What the user's function returns, without its aux."""
        values = self._leaves | jax.lax.stop_gradient(fixed)
        for name, dtype in self.dtypes.items():
            if name in arrays:
                values[name] = arrays[name].astype(dtype)
            else:
                pair = arrays[f"{name}.real"], arrays[f"{name}.imag"]
                values[name] = jax.lax.complex(*pair).astype(dtype)
        params = jax.tree.unflatten(self._structure, values.values())
        arguments = data if len(check_batch_argnums(self.settings.batch_argnums)) > 1 else (data,)
        output = self._apply(self._loss_fn, params, *arguments)
        return checks.without_aux(output) if self.settings.has_aux else output

    def on(self, data: PyTree) -> Callable[..., Any]:
        """The user's function on `data`, as a function of `arrays` and optionally `fixed`."""
        data = data if self.settings.keep_batch_dim else with_rows(data, [x[0] for x in rows(data)])
        data = jax.tree.map(lambda x: jnp.asarray(x) if checks.is_array(x) else x, data)
        return lambda arrays, fixed=self.fixed: self.call(arrays, fixed, data)

    def on_each(self, arrays: Arrays, fixed: Arrays, data: PyTree) -> Any:
        """The function's results on each example alone, stacked."""

        def of_example(example: list[jax.Array]) -> Any:
            return self.on(with_rows(data, [x[None] for x in example]))(arrays, fixed)

        return jax.vmap(of_example)(rows(data))

    def _traced_map(self, fn: Function | None, params: Any, operands: Any, batch: Any) -> Any:
        def loss_fn(params: Any, batch: Any) -> tuple[Any, Any]:
            loss = self.call(params[0], params[1], batch[0])
            return loss, None if fn else loss

        def of_gradient(grads: Any) -> tuple[PyTree, PyTree]:
            if fn is None:
                return None, None
            norm = optax.tree.norm(grads[0])
            mean, stacked = fn(operands, grads[0], norm)
            return mean, (stacked, norm)

        return per_example_map(
            loss_fn,
            of_gradient,
            reduce=("mean", "stack"),
            has_aux=True,
            microbatch_size=self.settings.microbatch_size,
            example_weights=lambda batch: batch[1],
            # For the losses alone, "mean" skips the analysis of the loss, to compile faster.
            reduction=self.settings.reduction if fn else "mean",
            keep_batch_dim=self.settings.keep_batch_dim,
            factored=self.settings.factored and fn is not None,
        )(params, batch)

    def _run(self, fn: Function | None, operands: Any, batch: WeightedBatch) -> Any:
        weighted = batch.data, batch.weights.astype(self.dtype)
        return self._map(fn, (self.arrays, self.fixed), operands, weighted)

    def losses(self, batch: WeightedBatch) -> np.ndarray:
        """The loss of each row of the batch, and 0 for a row of weight 0."""
        return np.asarray(self._run(None, None, batch)[1], float)

    def map(
        self, fn: Function, operands: Any, batch: WeightedBatch
    ) -> tuple[PyTree, PyTree, WeightedBatch]:
        """Runs `fn` on each example's gradient. Returns `(mean, stacked, batch)`. An example whose
        gradient is not finite is left out, and has the weight NaN in that batch."""
        (mean, (stacked, norms)), _ = self._run(fn, operands, batch)
        finite = np.isfinite(np.asarray(norms))
        if not finite.all() and batch.shorter is not None:  # The added padding may be to blame.
            return self.map(fn, operands, batch._replace(data=batch.shorter, shorter=None))
        if not finite.all():
            (mean, (stacked, _)), _ = self._run(
                fn, operands, batch._replace(weights=batch.weights * finite)
            )
        stacked = jax.tree.map(lambda x: np.asarray(x)[: batch.size], stacked)
        weights = np.where(finite, batch.weights, np.nan)[: batch.size].astype(self.dtype)
        return mean, stacked, batch._replace(weights=weights)

    def weighted_rows(self, fn: Function, operands: Any, batch: WeightedBatch) -> np.ndarray:
        """Each example's vector times its weight, or NaN if its gradient is not finite."""
        _, stacked, batch = self.map(fn, operands, batch)
        return stacked * batch.weights[:, None]


@jax.jit
def _move(arrays: Arrays, direction: Arrays, step: jax.Array) -> Arrays:
    return {name: x + step * direction[name] for name, x in arrays.items()}
