"""The user's loss over named real arrays, and compiled functions of each example's gradient."""

import copy
import dataclasses
import functools
import hashlib
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_sam._base import checks, leaves, nnx_models, skeletons, trees
from optax_sam._base.trees import PyTree
from optax_sam._loss.call import Call
from optax_sam._loss.settings import Settings
from optax_sam._per_example import examples
from optax_sam._per_example.mapping import per_example_map
from optax_sam.attribution import _data
from optax_sam.attribution._data import Batch, DataSet

Arrays = dict[str, Any]
# From operands, one example's gradient and its norm: what to average, and what to stack.
Function = Callable[[Any, Arrays, jax.Array], tuple[PyTree, PyTree]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords that every function takes; `fisher` describes them."""

    mask: leaves.Mask = None
    wrt: Any = None
    has_aux: bool = False
    batch_argnums: int | Sequence[int] | None = None
    microbatch_size: int | None = None
    example_weights: Callable[[Any], Any] | None = None
    keep_batch_dim: bool = True
    factored: bool = True
    progress: bool | None = None

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> "Options":
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := sorted(keywords.keys() - set(known)):
            raise TypeError(
                f"{unknown[0]}= is not among the options, which are {', '.join(known)}. Give "
                "damping and max_side to attribution.fisher, and pass its result as fisher=. "
                "Sharded batches need no axis_name."
            )
        return cls(**keywords)

    @property
    def positions(self) -> list[int]:
        return np.ravel(1 if self.batch_argnums is None else self.batch_argnums).tolist()

    def __post_init__(self) -> None:
        for name in ("has_aux", "keep_batch_dim", "factored"):
            checks.flag(name, getattr(self, name))
        if self.progress is not None:
            checks.flag("progress", self.progress)
        if self.microbatch_size is not None:
            checks.static_count("microbatch_size", self.microbatch_size, "microbatch_size=32")
        if self.example_weights is not None:
            checks.function("example_weights", self.example_weights, "lambda batch: batch['real']")
        leaves.check_mask(self.mask)
        if not self.positions or self.positions != list(range(1, len(self.positions) + 1)):
            raise ValueError(
                f"batch_argnums must name the arguments after params in order, got "
                f"{self.batch_argnums}. For loss_fn(params, x, y) pass (1, 2), and bind any other "
                "argument with functools.partial."
            )


def _named(tree: PyTree) -> Arrays:
    return {f"params{jax.tree_util.keystr(p)}": x for p, x in jax.tree.leaves_with_path(tree)}


def _real_parts(name: str, x: jax.Array) -> Arrays:
    return {f"{name}.real": x.real, f"{name}.imag": x.imag} if jnp.iscomplexobj(x) else {name: x}


def warn_not_finite(what: str, numbers: Sequence[int], outcome: str) -> None:
    if len(numbers):
        listed = ", ".join(map(str, numbers[:10])) + ", ..." * (len(numbers) > 10)
        message = (
            f"The gradient is not finite for {len(numbers)} of the {what}: {listed}. {outcome}"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=3)


class Model:
    """`arrays` holds the leaves that count: real, and in float32 at least."""

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        params: PyTree,
        options: Options,
        names: Collection[str] | None = None,
    ) -> None:
        """`names` are the leaves that counted in an earlier fit."""
        checks.function("loss_fn", loss_fn, "loss_fn(params, batch)")
        self._loss_fn, self.options, self._graph, trained = loss_fn, options, None, params
        if nnx_models.is_model(params):
            nnx = nnx_models.library()
            self._graph, trained, rest = nnx_models.split(params, options.wrt)
            params, trained = nnx.as_pure(nnx.merge_state(trained, rest)), nnx.as_pure(trained)
        else:
            nnx_models.reject_filter(options.wrt, params)
        self._leaves, self._structure = _named(params), jax.tree.structure(params)
        if any(map(checks.is_traced, self._leaves.values())):
            raise TypeError("params is traced. Attribution compiles itself: call it outside jit.")
        floating = _named(leaves.require_trainable(params))
        chosen = _named(leaves.select(trained, options.mask))
        if names is not None and options.mask is None and options.wrt is None:
            chosen = {name: x for name, x in floating.items() if name in names}
        self.dtypes = {name: x.dtype for name, x in chosen.items() if x.size}
        self.dtype = trees.real_dtype(chosen)
        self.arrays = {
            part: x.astype(self.dtype)
            for name in self.dtypes
            for part, x in _real_parts(name, chosen[name]).items()
        }
        others = {n: x for n, x in self._leaves.items() if n not in self.dtypes}
        self.fixed = {n: jnp.asarray(x) for n, x in others.items() if checks.is_array(x)}
        self.not_floating = [
            n for n in _named(trained) if n not in floating and n in self.fixed and others[n].ndim
        ]
        self._compile()

    def _compile(self) -> None:
        self._map = jax.jit(self._traced_map, static_argnums=(0, 1))

    @functools.cached_property
    def digest(self) -> str:
        """Of all the parameters, whether they count or not."""
        digest = hashlib.sha256()
        for name, x in sorted(self._leaves.items()):
            if checks.is_array(x) or isinstance(x, float):
                digest.update(f"{name}{np.shape(x)}".encode())
                digest.update(_data.as_bytes(jnp.asarray(x)).data)
        return digest.hexdigest()

    def require(self, owner: str, digest: str, names: Collection[str], fix: str) -> None:
        """Refuses to go on with what was fitted on other parameters or other leaves."""
        if digest != self.digest:
            raise ValueError(f"{owner} belongs to other parameters than params. {fix}")
        if differing := sorted(self.dtypes.keys() ^ set(names)):
            raise ValueError(
                f"{owner} was made with another mask or wrt: they differ in {differing[0]}. Leave "
                "both out to use its own leaves."
            )

    def moved(self, direction: Arrays, step: float) -> "Model":
        """The model at other parameters. It shares the compiled programs."""
        model = copy.copy(self)
        model.arrays = _move(self.arrays, direction, np.asarray(step, self.dtype))
        return model

    def measuring(self, measure_fn: Callable[..., Any] | None) -> "Model":
        if measure_fn is None:
            return self
        checks.function("measure_fn", measure_fn, "measure_fn(params, queries)")
        model = copy.copy(self)
        model._loss_fn = measure_fn
        model._compile()
        return model

    def data(self, batches: Iterable[PyTree]) -> DataSet:
        def loss_fn(params: Any, data: PyTree) -> Any:
            return self.call(params[0], params[1], data)

        settings = Settings("attribution", loss_fn, keep_batch_dim=self.options.keep_batch_dim)

        @functools.partial(jax.jit, static_argnums=0)
        def weights(skeleton: Any, arrays: Any, params: Any) -> jax.Array | None:
            call = Call(loss_fn, params, (skeleton.fill(arrays),), {})
            return examples.bind(settings, call).loss.weights

        def token_counts(data: PyTree) -> jax.Array | None:
            return weights(*skeletons.split(data), (self.arrays, self.fixed))

        return DataSet(batches, self.options.example_weights, token_counts, self.options.progress)

    def call(self, arrays: Arrays, fixed: Arrays, data: PyTree) -> Any:
        """What the user's function returns, without its aux."""
        values = self._leaves | jax.lax.stop_gradient(fixed)
        for name, dtype in self.dtypes.items():
            if name in arrays:
                values[name] = arrays[name].astype(dtype)
            else:
                parts = arrays[f"{name}.real"], arrays[f"{name}.imag"]
                values[name] = jax.lax.complex(*parts).astype(dtype)
        params = jax.tree.unflatten(self._structure, values.values())
        if self._graph is not None:
            params = nnx_models.rebuild(self._graph, params)
        arguments = data if len(self.options.positions) > 1 else (data,)
        output = self._loss_fn(params, *arguments)
        return checks.without_aux(output) if self.options.has_aux else output

    def on(self, batch: Batch) -> Callable[[Arrays], Any]:
        """The function of `arrays` alone, for tracing."""
        data = batch.data if self.options.keep_batch_dim else _data.take(batch.data, 0)
        data = jax.tree.map(lambda x: jnp.asarray(x) if checks.is_array(x) else x, data)
        return lambda arrays: self.call(arrays, self.fixed, data)

    def check(self, queries: Batch) -> None:
        """Traces the measure, so that a mistake shows before the fit and not after it."""
        measure_fn = self.on(queries)
        jax.eval_shape(lambda x: checks.scalar_loss("measure_fn", measure_fn(x)), self.arrays)

    def _traced_map(
        self, fn: Function | None, skeleton: Any, params: Any, operands: Any, batch: Any
    ) -> Any:
        def loss_fn(params: Any, batch: Any) -> tuple[Any, Any]:
            loss = self.call(params[0], params[1], batch[0])
            return loss, None if fn else loss

        def of_gradient(grads: Any) -> tuple[PyTree, PyTree]:
            if fn is None:
                return None, None
            norm = optax.tree.norm(grads[0])
            mean, rows = fn(operands, grads[0], norm)
            return mean, (rows, norm)

        return per_example_map(
            loss_fn,
            of_gradient,
            reduce=("mean", "stack"),
            has_aux=True,
            microbatch_size=self.options.microbatch_size,
            example_weights=lambda batch: batch[1],
            keep_batch_dim=self.options.keep_batch_dim,
            factored=self.options.factored and fn is not None,
        )(params, (skeleton.fill(batch[0]), batch[1]))

    def _run(self, fn: Function | None, operands: Any, batch: Batch) -> Any:
        skeleton, arrays = skeletons.split(batch.data)
        weighted = arrays, batch.weights.astype(self.dtype)
        return self._map(fn, skeleton, (self.arrays, self.fixed), operands, weighted)

    def losses(self, batch: Batch) -> np.ndarray:
        return np.asarray(self._run(None, None, batch)[1], float)

    def map(self, fn: Function, operands: Any, batch: Batch) -> tuple[PyTree, PyTree, Batch]:
        """`fn`'s mean and rows over the examples whose gradients are finite, and a batch in which
        the others' weights are NaN."""
        (mean, (rows, norms)), _ = self._run(fn, operands, batch)
        finite = np.isfinite(np.asarray(norms))
        if not finite.all():
            (mean, (rows, _)), _ = self._run(
                fn, operands, batch._replace(weights=batch.weights * finite)
            )
        rows = jax.tree.map(lambda x: np.asarray(x)[: batch.size], rows)
        weights = np.where(finite, batch.weights, np.nan)[: batch.size].astype(self.dtype)
        return mean, rows, batch._replace(weights=weights)

    def weighted_rows(self, fn: Function, operands: Any, batch: Batch) -> np.ndarray:
        """Each example's vector times its weight, or NaN if its gradient is not finite."""
        _, rows, batch = self.map(fn, operands, batch)
        return rows * batch.weights[:, None]


@jax.jit
def _move(arrays: Arrays, direction: Arrays, step: jax.Array) -> Arrays:
    return {name: x + step * direction[name] for name, x in arrays.items()}
