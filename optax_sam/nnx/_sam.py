"""SAM's two doors for NNX models."""

import dataclasses
from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from optax_sam._base import leaves, trees
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._batching import aux_data, call
from optax_sam._batching.call import BatchArgnums, NotPerExample
from optax_sam._step import pure, step
from optax_sam._step.options import Options, takes_options
from optax_sam._step.transformation import ABSENT
from optax_sam.nnx._stateful import Snapshot


def _reject_metrics(changes: Any) -> None:
    if any(isinstance(x, nnx.metrics.MetricState) for _, x in nnx.to_flat_state(changes)):
        raise TypeError(
            "loss_fn updates an nnx.metrics object, which would count one piece of the batch "
            "only. Return its values as aux, with has_aux=True and aux_reduce='concat', and "
            "update it outside the loss."
        )


@takes_options
def sam_value_and_grad(
    loss_fn: Callable[..., Any],
    rho: Scalar = pure.DEFAULT_RHO,
    *,
    wrt: Any = nnx.Param,
    has_aux: bool = False,
    batch_argnums: BatchArgnums = None,
    aux_reduce: aux_data.AuxReduce = None,
    method: optax.GradientTransformation | None = None,
    **options: Unpack[Options],
) -> Callable[..., tuple[Any, Any]]:
    r"""Like `nnx.value_and_grad`, with SAM's gradient \(\nabla L(w + \hat\epsilon)\).

    Both passes use one dropout mask. BatchNorm statistics and random streams advance once, as
    in a plain pass at the unperturbed weights. `wrt` filters the variables that are perturbed and
    differentiated; the other arguments are those of `optax_sam.sam_value_and_grad`.

    Returns:
        A function of `(model, *args, **kwargs)`.

    Examples:
        >>> import jax.numpy as jnp, optax
        >>> from flax import nnx
        >>> import optax_sam
        >>> model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
        >>> def loss_fn(model, x):
        ...     return jnp.mean(model(x) ** 2)
        >>> loss, grads = optax_sam.nnx.sam_value_and_grad(loss_fn, 0.05)(model, jnp.ones((4, 3)))
        >>> _ = optimizer.update(model, grads)
    """
    pure.check_problem(step.Problem(loss_fn, has_aux, batch_argnums, aux_reduce))
    recipe = pure.stateless_method(rho, method, options)
    in_pieces = any(recipe.options.get(name) for name in ("m", "microbatch_size", "axis_name"))

    def value_and_grad(model: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        snapshot = Snapshot(model, wrt, args, kwargs)
        pure_loss = snapshot.pure(loss_fn, has_aux)

        def with_marker(*args: Any, **kwargs: Any) -> Any:
            loss, (aux, changes) = pure_loss(*args, **kwargs)
            if in_pieces:
                _reject_metrics(changes)
            # Averaged like the statistics, the marker is 0 only if the whole batch is padding.
            return loss, aux_data.WithState(aux, (changes, jnp.ones(())))

        modes = aux_data.WithState(aux_reduce, aux_data.STATE)
        problem = step.Problem(with_marker, True, batch_argnums, modes)
        named = {**snapshot.kwargs, "model_state": snapshot.state}
        loss, (aux, (changes, marker)), grads = pure.run(
            recipe, problem, snapshot.params, snapshot.args, named
        )

        def settle(new: Any, old: Any) -> Any:
            new = aux_data.restore_state(new, old)
            padded = recipe.options["example_weights"] is not None and aux_data.is_floating(new)
            return jnp.where(marker > 0, new, old) if padded else new

        snapshot.write_back(changes, settle)
        return ((loss, aux) if has_aux else loss), snapshot.as_variables(grads)

    return value_and_grad


@takes_options
def sam_grad(
    loss_fn: Callable[..., Any],
    rho: Scalar = pure.DEFAULT_RHO,
    *,
    wrt: Any = nnx.Param,
    has_aux: bool = False,
    batch_argnums: BatchArgnums = None,
    aux_reduce: aux_data.AuxReduce = None,
    method: optax.GradientTransformation | None = None,
    **options: Unpack[Options],
) -> Callable[..., Any]:
    r"""Like `nnx.grad`, with SAM's gradient \(\nabla L(w + \hat\epsilon)\).

    The arguments are those of `optax_sam.nnx.sam_value_and_grad`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> import optax_sam
        >>> model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
        >>> grad_fn = optax_sam.nnx.sam_grad(lambda model, x: model(x).mean())
        >>> print(grad_fn(model, jnp.ones((4, 3)))["bias"][...])
        [1.]
    """
    own = {"has_aux": has_aux, "batch_argnums": batch_argnums, "aux_reduce": aux_reduce}
    value_and_grad = sam_value_and_grad(loss_fn, rho, wrt=wrt, method=method, **own, **options)
    return pure.without_value(value_and_grad, has_aux)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _ValueFn:
    """The loss at other parameters. As a pytree, it shows SAM the model's keys to fold."""

    pure_loss: Callable[..., Any] = dataclasses.field(metadata={"static": True})
    state: NotPerExample
    batch: NotPerExample  # The first pass's batch, as a tuple of arguments.
    positions: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    others: list[Any]  # The positional arguments that are not the batch.
    kwargs: dict[str, Any]

    def __call__(self, params: PyTree, batch: Any = ABSENT) -> jax.Array:
        parts = self.batch.value
        if batch is not ABSENT:
            parts = (batch,) if len(parts) == 1 else batch
            given, first = (len(jax.tree.leaves(x)) for x in (parts, self.batch.value))
            if given != first:
                raise ValueError(
                    f"batch has {given} arrays, but the first pass's had {first}, at the "
                    f"positions {self.positions}. For loss_fn(model, x, y), call "
                    "value_and_grad_with_fn(loss_fn, batch_argnums=(1, 2)) and pass batch=(x, y)."
                )
        args = list(self.others)
        for position, part in sorted(zip(self.positions, parts, strict=True), key=lambda p: p[0]):
            args.insert(position - 1, part)
        return self.pure_loss(params, *args, model_state=self.state, **self.kwargs)[0]


def value_and_grad_with_fn(
    loss_fn: Callable[..., Any],
    *,
    wrt: Any = nnx.Param,
    has_aux: bool = False,
    batch_argnums: BatchArgnums = None,
) -> Callable[..., tuple[Any, Any, Callable[..., jax.Array]]]:
    """Like `nnx.value_and_grad`, and also gives the `value_fn` that `sam` needs in a chain.

    That function sees the model's state as it was before this pass, so the second pass has the
    same dropout mask and changes nothing.

    Args:
        loss_fn: Maps `(model, batch, *args, **kwargs)` to a scalar.
        wrt: The variables to differentiate, as given to the `nnx.Optimizer`.
        has_aux: Whether `loss_fn` returns `(loss, aux)`; the value is then that pair.
        batch_argnums: The positions of the arguments that the optimizer's `batch=` stands for,
            as a tuple if there are several. `None` is the first that is not an NNX object.

    Returns:
        A function of `loss_fn`'s arguments that returns `(value, grads, value_fn)`.

    Examples:
        >>> import jax.numpy as jnp, optax
        >>> from flax import nnx
        >>> import optax_sam
        >>> model, x = nnx.Linear(3, 1, rngs=nnx.Rngs(0)), jnp.ones((4, 3))
        >>> tx = optax.chain(optax_sam.sam(0.05), optax.adam(1e-3))
        >>> optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        >>> def loss_fn(model, x):
        ...     return jnp.mean(model(x) ** 2)
        >>> loss, grads, value_fn = optax_sam.nnx.value_and_grad_with_fn(loss_fn)(model, x)
        >>> _ = optimizer.update(model, grads, value_fn=value_fn, batch=x)
    """
    pure.check_problem(step.Problem(loss_fn, has_aux, batch_argnums))

    def value_and_grad(model: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        snapshot = Snapshot(model, wrt, args, kwargs)
        pure_loss, params, args = snapshot.pure(loss_fn, has_aux), snapshot.params, snapshot.args

        def of_weights(weights: PyTree) -> Any:
            merged = leaves.merge(weights, params)
            return pure_loss(merged, *args, model_state=snapshot.state, **snapshot.kwargs)

        differentiate = jax.value_and_grad(of_weights, has_aux=True)
        (loss, (aux, changes)), grads = differentiate(leaves.require_trainable(params))
        snapshot.write_back(changes)
        # The optimizer takes conjugated gradients.
        grads = snapshot.as_variables(leaves.fill_zeros(trees.conj(grads), params))
        positions = tuple(p for p in call.batch_positions(args, batch_argnums) if p <= len(args))
        batch = NotPerExample(tuple(args[position - 1] for position in positions))
        others = [x for position, x in enumerate(args, start=1) if position not in positions]
        value_fn = _ValueFn(pure_loss, snapshot.state, batch, positions, others, snapshot.kwargs)
        return ((loss, aux) if has_aux else loss), grads, value_fn

    return value_and_grad
