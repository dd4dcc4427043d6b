"""SAM for NNX models, as a function and in an optimizer's chain."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Unpack

import jax
import optax
from flax import nnx

from optax_sam._base import leaves, trees
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._loss.batch import ABSENT, Unsplit
from optax_sam._loss.call import BatchArgnums, Call, Slot, batch_slots
from optax_sam._loss.settings import AuxReduce, Settings
from optax_sam._step import pure, stateful, transformation
from optax_sam._step.options import Options, takes_options
from optax_sam.nnx._model import Snapshot


@takes_options
def sam_value_and_grad(
    loss_fn: Callable[..., Any],
    rho: Scalar = pure.DEFAULT_RHO,
    *,
    wrt: Any = None,
    has_aux: bool = False,
    batch_argnums: BatchArgnums = None,
    aux_reduce: AuxReduce = None,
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
    recipe = pure.stateless_method(rho, method, options)
    own = {"has_aux": has_aux, "batch_argnums": batch_argnums, "aux_reduce": aux_reduce}
    settings = recipe.settings(loss_fn, **own)

    def value_and_grad(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        snapshot = Snapshot(model, wrt, args, kwargs, warns=recipe.options["mask"] is None)
        run = functools.partial(pure.run, recipe)
        value, grads = snapshot.step(loss_fn, recipe, settings, run)
        return value, snapshot.as_gradient(grads)

    return value_and_grad


@takes_options
def sam_grad(
    loss_fn: Callable[..., Any],
    rho: Scalar = pure.DEFAULT_RHO,
    *,
    wrt: Any = None,
    has_aux: bool = False,
    batch_argnums: BatchArgnums = None,
    aux_reduce: AuxReduce = None,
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

    def grad(*args: Any, **kwargs: Any) -> Any:
        value, grads = value_and_grad(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return grad


def stateful_value_and_grad(
    loss_fn: Callable[..., Any],
    method: optax.GradientTransformation,
    *,
    wrt: Any = None,
    has_aux: bool = False,
    batch_argnums: BatchArgnums = None,
    aux_reduce: AuxReduce = None,
    loss_scale: Scalar | None = None,
) -> Callable[..., tuple[Any, Any, Any]]:
    """`optax_sam.stateful_value_and_grad` for `loss_fn(model, *args)`, over the `wrt` variables.

    The first state is `method.init(nnx.state(model, wrt))`. The model's statistics and random
    streams advance once, as under `sam_value_and_grad`.

    Returns:
        A function of `(state, model, *args, **kwargs)` that returns `(value, grads, state)`.

    Examples:
        >>> import jax.numpy as jnp, optax_sam
        >>> from flax import nnx
        >>> model, method = nnx.Linear(3, 1, rngs=nnx.Rngs(0)), optax_sam.sam("auto")
        >>> state = method.init(nnx.state(model, nnx.Param))
        >>> fn = optax_sam.nnx.stateful_value_and_grad(lambda model, x: model(x).mean(), method)
        >>> loss, grads, state = fn(state, model, jnp.ones((4, 3)))
        >>> print(f"{optax_sam.get_info(state).grad_norm:.1f}")
        2.0
    """
    recipe = transformation.method_of(method)
    own = {"has_aux": has_aux, "batch_argnums": batch_argnums, "aux_reduce": aux_reduce}
    settings = recipe.settings(loss_fn, loss_scale=loss_scale, **own)

    def value_and_grad(
        state: Any, model: Any, /, *args: Any, validation_loss: Any = ABSENT, **kwargs: Any
    ) -> Any:
        snapshot = Snapshot(model, wrt, args, kwargs, warns=recipe.options["mask"] is None)
        # The caller's state may hold NNX variables, but the step needs one that holds bare arrays.
        arrays, structure = jax.tree.flatten(state)
        bare: Any = jax.tree.structure(
            jax.eval_shape(lambda: stateful.init(recipe, snapshot.params))
        )
        if len(arrays) != bare.num_leaves:
            raise ValueError(
                f"state has {len(arrays)} arrays, but this method and model need "
                f"{bare.num_leaves}. Make it with method.init(nnx.state(model, wrt)), where "
                f"wrt is {wrt or nnx.Param!r}."
            )
        own = jax.tree.unflatten(bare, arrays)
        run = functools.partial(pure.run_with_state, recipe, own, validation_loss=validation_loss)
        value, grads, new = snapshot.step(loss_fn, recipe, settings, run)
        new = jax.tree.unflatten(structure, jax.tree.leaves(new))
        return value, snapshot.as_gradient(grads), new

    return value_and_grad


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _ValueFn(transformation.Rewinds):
    """The `value_fn` for a chain. As a pytree, it lets SAM fold the model's keys per part."""

    pure_loss: Callable[..., Any] = dataclasses.field(metadata={"static": True})
    slots: tuple[Slot, ...] = dataclasses.field(metadata={"static": True})
    batch: Unsplit  # The first pass's batch: an argument for each of the slots.
    args: tuple[Any, ...]  # The other arguments, with None in the slots.
    kwargs: dict[str, Any]
    rewritten: Unsplit  # The values that parameters had before the first pass, by position.

    def before_first_pass(self, params: PyTree) -> PyTree:
        arrays, structure = jax.tree.flatten(params)
        old = self.rewritten.value
        return jax.tree.unflatten(structure, [old.get(i, x) for i, x in enumerate(arrays)])

    def __call__(self, params: PyTree, batch: Any = ABSENT) -> jax.Array:
        arguments = self.batch.value
        if batch is not ABSENT:
            arguments = (batch,) if len(arguments) == 1 else batch
            given, first = (len(jax.tree.leaves(x)) for x in (arguments, self.batch.value))
            if given != first:
                raise ValueError(
                    f"batch has {given} arrays, but the first pass's had {first}, at the "
                    f"positions {self.slots}. For loss_fn(model, x, y), call "
                    "value_and_grad_with_fn(loss_fn, batch_argnums=(1, 2)) and pass batch=(x, y)."
                )
        call = Call(self.pure_loss, params, self.args, self.kwargs)
        return call.replacing(dict(zip(self.slots, arguments, strict=True)))()[0]


def value_and_grad_with_fn(
    loss_fn: Callable[..., Any],
    *,
    wrt: Any = None,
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
    Settings.of(loss_fn, has_aux=has_aux, batch_argnums=batch_argnums)  # Checks the arguments.

    def value_and_grad(model: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        snapshot = Snapshot(model, wrt, args, kwargs)
        call, params = snapshot.call(snapshot.pure(loss_fn, has_aux)), snapshot.params

        def of_trainable(trainable: PyTree) -> Any:
            return call._replace(params=leaves.merge(trainable, params))()

        differentiate = jax.value_and_grad(of_trainable, has_aux=True)
        (loss, (aux, changes)), grads = differentiate(leaves.require_trainable(params))
        snapshot.write_back(changes)
        # Optax expects the conjugate of `jax.grad`'s gradient for complex parameters.
        grads = snapshot.as_gradient(leaves.fill_zeros(trees.conj(grads), params))
        slots = batch_slots(call, batch_argnums) if args or kwargs else ()
        batch = Unsplit(tuple(call.arguments[slot] for slot in slots))
        others = call.replacing(dict.fromkeys(slots))
        rewritten = Unsplit(snapshot.rewritten(changes))
        value_fn = _ValueFn(call.fn, slots, batch, others.args, others.kwargs, rewritten)
        return ((loss, aux) if has_aux else loss), grads, value_fn

    return value_and_grad
