"""SAM as plain functions, which look like `jax.grad`."""

from collections.abc import Callable
from typing import Any, Unpack

import jax
import optax

from optax_sam._base import leaves, models, trees
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._loss.batch import ABSENT
from optax_sam._loss.call import BatchArgnums, Call
from optax_sam._loss.settings import AuxReduce, Settings
from optax_sam._step import stateful, step, transformation
from optax_sam._step.ascent import Inputs, Outcome, Wanted
from optax_sam._step.method import Method, make
from optax_sam._step.options import Options, takes_options
from optax_sam._step.stateful import State

DEFAULT_RHO = 0.05
_WITH_STATE = (
    "Use it as a transformation, as in optax.chain(method, optax.adam(1e-3)), or call "
    "stateful_value_and_grad(loss_fn, method). For an NNX trainer that takes only a loss, such as "
    "Tunix's, use optax_sam.nnx.stateful_loss(loss_fn, method, model)."
)


def given_method(rho: Any, method: optax.GradientTransformation | None, options: Options) -> Method:
    """The method that a function's arguments describe: SAM, or the one given."""
    if method is not None and (options or rho is not DEFAULT_RHO):
        given = ", ".join([*([] if rho is DEFAULT_RHO else ["rho"]), *options])
        raise TypeError(
            f"{given} cannot be given beside method, which has its own radius and options. Give "
            "them to the method, as in sam_grad(loss_fn, method=asam(0.5, m=8))."
        )
    return make(rho, options) if method is None else transformation.method_of(method)


def stateless_method(
    rho: Scalar, method: optax.GradientTransformation | None, options: Options
) -> Method:
    """The method that the arguments describe. Raises if its radius needs state or a step count."""
    recipe = given_method(rho, method, options)
    if recipe.rule.adapts:
        raise TypeError(
            'rho is "auto" or "validation", which keeps state from step to step, but a pure '
            f"function keeps none. Make method = sam(rho). {_WITH_STATE}"
        )
    if callable(recipe.rule.value):
        raise TypeError(
            "rho is a schedule, but a pure function counts no steps. Pass its value, as in "
            f"sam_grad(loss_fn, schedule(step)), or make method = sam(schedule). {_WITH_STATE}"
        )
    return recipe


def stateless_inputs(method: Method, params: PyTree) -> Inputs:
    leaves.require_trainable(params)
    memory = method.init(params)
    if jax.tree.leaves(memory) or method.when is not None or method.from_history:
        raise TypeError(
            f"method keeps state from step to step, which a pure function cannot. {_WITH_STATE}"
        )
    return Inputs(method.rule.radius(None, 0)[0], memory)


def _like_jax(outcome: Outcome, call: Call, settings: Settings) -> tuple[Any, PyTree]:
    value = outcome.plain[:2] if settings.has_aux else outcome.plain.loss
    return value, step.returned(outcome, trees.conj(outcome.grads), call.params)


def run(method: Method, call: Call, settings: Settings, value: bool = True) -> tuple[Any, PyTree]:
    """A stateless method's value and gradient, as `jax.value_and_grad` returns them."""
    inputs = stateless_inputs(method, call.params)
    return _like_jax(step.step(method, call, settings, inputs, Wanted(value)), call, settings)


def run_with_state(
    method: Method, state: State, call: Call, settings: Settings, validation_loss: Any = ABSENT
) -> tuple[Any, PyTree, State]:
    """As `run`, for any method, and with its next state."""
    leaves.require_trainable(call.params)
    outcome, state = stateful.advance(method, state, call, settings, Wanted(), validation_loss)
    return *_like_jax(outcome, call, settings), state


@takes_options
def sam_value_and_grad(
    loss_fn: Callable[..., Any],
    rho: Scalar = DEFAULT_RHO,
    *,
    has_aux: bool = False,
    batch_argnums: BatchArgnums = None,
    aux_reduce: AuxReduce = None,
    method: optax.GradientTransformation | None = None,
    **options: Unpack[Options],
) -> Callable[..., tuple[Any, PyTree]]:
    r"""Like `jax.value_and_grad`, with SAM's gradient.

    \[ \big(L(w),\; \nabla L(w + \hat\epsilon(\nabla L(w)))\big) \]

    The value and aux are those at the unperturbed parameters. Both passes see the same keys.

    Args:
        loss_fn: Maps `(params, *args, **kwargs)` to a scalar.
        rho: The radius, which may be traced.
        has_aux: Whether `loss_fn` returns `(loss, aux)`.
        batch_argnums: The positions of the arguments that hold the batch. `None` is the first
            that has an array with an axis; no other may then look as if it held examples.
        aux_reduce: How aux is put together over groups, microbatches and devices: `"mean"`,
            `"sum"`, `"concat"`, `"state"`, or a tree prefix of them. By default each leaf comes
            out as in a call on the whole batch, or is refused. `"state"` is the same, but averages
            a float that would be refused, and takes the largest of such integers.
        method: A method without state to run in place of SAM, such as `asam(0.5)`. It brings its
            own radius and options.
        **options: See `Options`.

    Returns:
        A function of `loss_fn`'s arguments that returns `(loss, grads)`, or
        `((loss, aux), grads)`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax_sam
        >>> loss, grad = optax_sam.sam_value_and_grad(lambda a: a**2, rho=0.05)(jnp.array(1.0))
        >>> print(f"{loss:.2f} {grad:.2f}")
        1.00 2.10

    References:
        Foret et al., [Sharpness-Aware Minimization for Efficiently Improving
        Generalization](https://arxiv.org/abs/2010.01412), 2021.
    """
    recipe = stateless_method(rho, method, options)
    own = {"has_aux": has_aux, "batch_argnums": batch_argnums, "aux_reduce": aux_reduce}
    settings = recipe.settings(loss_fn, **own)

    def value_and_grad(params: PyTree, /, *args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        models.reject_stateful(params, "sam_value_and_grad")
        return run(recipe, Call(loss_fn, params, args, kwargs), settings)

    return value_and_grad


@takes_options
def sam_grad(
    loss_fn: Callable[..., Any],
    rho: Scalar = DEFAULT_RHO,
    *,
    has_aux: bool = False,
    batch_argnums: BatchArgnums = None,
    aux_reduce: AuxReduce = None,
    method: optax.GradientTransformation | None = None,
    **options: Unpack[Options],
) -> Callable[..., Any]:
    r"""Like `jax.grad`, with SAM's gradient \(\nabla L(w + \hat\epsilon(\nabla L(w)))\).

    The arguments are those of `sam_value_and_grad`.

    Returns:
        A function of `loss_fn`'s arguments that returns `grads`, or `(grads, aux)`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax_sam
        >>> def loss_fn(w, x):
        ...     return jnp.mean((x @ w) ** 2) / 2
        >>> x = jnp.array([[1.0, 0.0], [0.0, 3.0]])
        >>> print("%.3f %.3f" % tuple(optax_sam.sam_grad(loss_fn, m=1)(jnp.ones(2), x)))
        0.525 4.725

    References:
        Foret et al., [Sharpness-Aware Minimization for Efficiently Improving
        Generalization](https://arxiv.org/abs/2010.01412), 2021.
    """
    recipe = stateless_method(rho, method, options)
    own = {"has_aux": has_aux, "batch_argnums": batch_argnums, "aux_reduce": aux_reduce}
    settings = recipe.settings(loss_fn, **own)

    def grad(params: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        models.reject_stateful(params, "sam_value_and_grad")
        value, grads = run(recipe, Call(loss_fn, params, args, kwargs), settings, value=has_aux)
        return (grads, value[1]) if has_aux else grads

    return grad


def stateful_value_and_grad(
    loss_fn: Callable[..., Any],
    method: optax.GradientTransformation,
    *,
    has_aux: bool = False,
    batch_argnums: BatchArgnums = None,
    aux_reduce: AuxReduce = None,
    loss_scale: Scalar | None = None,
) -> Callable[..., tuple[Any, PyTree, Any]]:
    """Like `sam_value_and_grad`, for any method, with the method's state passed in and out.

    Use it when a loss has aux, such as BatchNorm's statistics, and you want an automatic radius, a
    schedule, a method with state, or `get_info`. The value and aux are those at the unperturbed
    parameters, except for `momentum_sam`, whose only pass is the perturbed one.

    Args:
        loss_fn: Maps `(params, *args, **kwargs)` to a scalar.
        method: A method outside any chain, such as `sam("auto")`, with its radius and options.
            `method.init(params)` makes the first state.
        has_aux: Whether `loss_fn` returns `(loss, aux)`.
        batch_argnums: As for `sam_value_and_grad`. The state does not count: `params` is 0.
        aux_reduce: As for `sam_value_and_grad`.
        loss_scale: For float16, the factor on the loss in every backward pass. It may change from
            step to step: the method sees unscaled gradients, and the result is unscaled too, in
            float32 at least. After an overflow in either pass, the result is not finite.

    Returns:
        A function of `(state, params, *args, **kwargs)` that returns `(loss, grads, state)`, or
        `((loss, aux), grads, state)`. It takes `validation_loss=` too: the latest value, or `None`
        or NaN if there is no new value. Only `rho="validation"` reads it.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax_sam
        >>> method, a = optax_sam.sam("auto"), jnp.array(1.0)
        >>> value_and_grad = optax_sam.stateful_value_and_grad(lambda a: a**2, method)
        >>> loss, grad, state = value_and_grad(method.init(a), a)
        >>> print(loss, optax_sam.get_info(state).grad_norm)
        1.0 2.0
    """
    recipe = transformation.method_of(method)
    own = {"has_aux": has_aux, "batch_argnums": batch_argnums, "aux_reduce": aux_reduce}
    settings = recipe.settings(loss_fn, loss_scale=loss_scale, **own)

    def value_and_grad(
        state: State, params: PyTree, /, *args: Any, validation_loss: Any = ABSENT, **kwargs: Any
    ) -> tuple[Any, PyTree, State]:
        models.reject_stateful(params, "stateful_value_and_grad")
        call = Call(loss_fn, params, args, kwargs)
        return run_with_state(recipe, state, call, settings, validation_loss)

    return value_and_grad
