"""SAM as plain functions, which look like `jax.grad`."""

from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import optax

from optax_sam._base import checks, leaves, nnx_models, trees
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._batching import aux_data
from optax_sam._loss.bound import Convention
from optax_sam._loss.call import BatchArgnums, Call, check_batch_argnums
from optax_sam._step import assembly, formula, stateful, step, transformation
from optax_sam._step import options as shared
from optax_sam._step.ascent import Inputs, Outcome
from optax_sam._step.method import Method
from optax_sam._step.options import Options, takes_options
from optax_sam._step.record import State

DEFAULT_RHO = 0.05
_WITH_STATE = (
    "Use it as a transformation, as in optax.chain(method, optax.adam(1e-3)), or call "
    "stateful_value_and_grad(loss_fn, method)."
)


def eps_hat(
    grads: PyTree, rho: Scalar = 0.05, *, p: Scalar = 2, mask: leaves.Mask = None
) -> PyTree:
    r"""The perturbation of p-norm `rho` that raises the loss most, to first order.

    \[
    \hat\epsilon = \rho\,\overline{\operatorname{sign}(g)}\,
    \frac{|g|^{q-1}}{(\|g\|_q^q)^{1/p}}, \qquad \frac1p + \frac1q = 1
    \]

    One norm spans all leaves. A zero gradient gives zero, and for `p=1` entries that tie for the
    largest share the step. A gradient that is not finite gives NaN.

    Args:
        grads: Gradients as `jax.grad` returns them: any pytree.
        rho: The radius, which may be traced.
        p: Norm of the ball, from 1 to infinity.
        mask: The leaves to perturb: a tree or tree prefix of booleans, or a function of `grads`
            that gives one. The others get zeros and do not count in the norm.

    Returns:
        A tree like `grads`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax_sam
        >>> print(optax_sam.eps_hat(jnp.array([3.0, -4.0]), rho=0.5).round(3))
        [ 0.3 -0.4]

    References:
        Foret et al., [Sharpness-Aware Minimization for Efficiently Improving
        Generalization](https://arxiv.org/abs/2010.01412), 2021.
    """
    shared.check_rho(rho)
    shared.check_p(p)
    leaves.check_mask(mask)
    leaves.require_trainable(grads, "grads")
    chosen = leaves.select(grads, mask)
    ok = shared.is_valid_rho(rho) & (jnp.asarray(p) >= 1) & trees.all_finite(chosen)
    eps = trees.nan_unless(ok, formula.eps_hat(trees.conj(chosen), rho, p))
    return leaves.fill_zeros(trees.cast_like(eps, chosen), grads)


def given_method(rho: Any, method: optax.GradientTransformation | None, options: Options) -> Method:
    """The method that a function's arguments describe: SAM, or the one given."""
    if method is not None and (options or rho is not DEFAULT_RHO):
        given = ", ".join([*([] if rho is DEFAULT_RHO else ["rho"]), *options])
        raise TypeError(
            f"{given} cannot be given beside method, which has its own radius and options. Give "
            "them to the method, as in sam_grad(loss_fn, method=asam(0.5, m=8))."
        )
    return assembly.make(rho, options) if method is None else transformation.method_of(method)


def stateless_method(
    rho: Scalar, method: optax.GradientTransformation | None, options: Options
) -> Method:
    """The method that a pure function runs."""
    recipe = given_method(rho, method, options)
    if recipe.is_automatic:
        raise TypeError(
            'rho is "auto", which keeps state from step to step, but a pure function keeps none. '
            f'Make method = sam("auto"). {_WITH_STATE}'
        )
    if callable(recipe.rho):
        raise TypeError(
            "rho is a schedule, but a pure function counts no steps. Pass its value, as in "
            "sam_grad(loss_fn, schedule(step)), or use optax.chain(sam(schedule), ...)."
        )
    return recipe


def stateless_inputs(method: Method, params: PyTree) -> Inputs:
    leaves.require_trainable(params)
    memory = method.init(params)
    if jax.tree.leaves(memory) or method.when is not None or method.from_history:
        raise TypeError(
            f"method keeps state from step to step, which a pure function cannot. {_WITH_STATE}"
        )
    return Inputs(method.rho, memory)


def convention_of(
    loss_fn: Any,
    has_aux: bool,
    batch_argnums: BatchArgnums,
    aux_reduce: aux_data.AuxReduce = None,
    loss_scale: Scalar | None = None,
) -> Convention:
    """What the user has said about `loss_fn`, checked."""
    checks.function("loss_fn", loss_fn, "sam_value_and_grad(loss_fn, rho=0.05)")
    checks.flag("has_aux", has_aux)
    check_batch_argnums(batch_argnums)
    aux_data.check(aux_reduce)
    if aux_reduce is not None and not has_aux:
        raise ValueError(f"aux_reduce={aux_reduce!r} has no aux to reduce. Pass has_aux=True.")
    if loss_scale is not None:
        checks.number("loss_scale", loss_scale, "loss_scale=dynamic_scale.scale", open_low=True)
    return Convention(has_aux, batch_argnums, aux_reduce, loss_scale=loss_scale)


def _like_jax(outcome: Outcome, call: Call, convention: Convention) -> tuple[Any, PyTree]:
    value = (outcome.loss, outcome.aux) if convention.has_aux else outcome.loss
    return value, leaves.fill_zeros(trees.conj(outcome.grads), call.params)


def run(method: Method, call: Call, convention: Convention) -> tuple[Any, PyTree]:
    """A stateless method's value and gradient, as `jax.value_and_grad` returns them."""
    inputs = stateless_inputs(method, call.params)
    return _like_jax(step.step(method, call, convention, inputs), call, convention)


def run_with_state(
    method: Method, state: State, call: Call, convention: Convention
) -> tuple[Any, PyTree, State]:
    """As `run`, for any method, and with its next state."""
    leaves.require_trainable(call.params)
    outcome, state = stateful.advance(method, state, call, convention)
    return *_like_jax(outcome, call, convention), state


@takes_options
def sam_value_and_grad(
    loss_fn: Callable[..., Any],
    rho: Scalar = DEFAULT_RHO,
    *,
    has_aux: bool = False,
    batch_argnums: BatchArgnums = None,
    aux_reduce: aux_data.AuxReduce = None,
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
            that has an array with an axis; no other may then look like part of the batch.
        aux_reduce: How aux is put together over groups, microbatches and devices: `"mean"`,
            `"sum"`, `"concat"`, or a tree prefix of them. By default floating leaves are averaged.
            An integer that no example affects, such as a state's counter, is kept as it is.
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
    convention = convention_of(loss_fn, has_aux, batch_argnums, aux_reduce)
    recipe = stateless_method(rho, method, options)

    def value_and_grad(params: PyTree, /, *args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        nnx_models.reject_stateful(params, "sam_value_and_grad")
        return run(recipe, Call(loss_fn, params, args, kwargs), convention)

    return value_and_grad


def without_value(value_and_grad: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
    def grad(*args: Any, **kwargs: Any) -> Any:
        value, grads = value_and_grad(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return grad


@takes_options
def sam_grad(
    loss_fn: Callable[..., Any],
    rho: Scalar = DEFAULT_RHO,
    *,
    has_aux: bool = False,
    batch_argnums: BatchArgnums = None,
    aux_reduce: aux_data.AuxReduce = None,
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
    value_and_grad = sam_value_and_grad(
        loss_fn,
        rho,
        has_aux=has_aux,
        batch_argnums=batch_argnums,
        aux_reduce=aux_reduce,
        method=method,
        **options,
    )
    return without_value(value_and_grad, has_aux)


def stateful_value_and_grad(
    loss_fn: Callable[..., Any],
    method: optax.GradientTransformation,
    *,
    has_aux: bool = False,
    batch_argnums: BatchArgnums = None,
    aux_reduce: aux_data.AuxReduce = None,
    loss_scale: Scalar | None = None,
) -> Callable[..., tuple[Any, PyTree, Any]]:
    """Like `sam_value_and_grad`, for any method, with the method's state passed in and out.

    It gives a loss with aux, such as BatchNorm's statistics, the automatic radius, schedules, the
    methods that keep state, and `get_info`. The value and aux are those at the unperturbed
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
        `((loss, aux), grads, state)`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax_sam
        >>> method, a = optax_sam.sam("auto"), jnp.array(1.0)
        >>> value_and_grad = optax_sam.stateful_value_and_grad(lambda a: a**2, method)
        >>> loss, grad, state = value_and_grad(method.init(a), a)
        >>> print(loss, optax_sam.get_info(state).grad_norm)
        1.0 2.0
    """
    convention = convention_of(loss_fn, has_aux, batch_argnums, aux_reduce, loss_scale)
    recipe = transformation.method_of(method)

    def value_and_grad(
        state: State, params: PyTree, /, *args: Any, **kwargs: Any
    ) -> tuple[Any, PyTree, State]:
        nnx_models.reject_stateful(params, "stateful_value_and_grad")
        return run_with_state(recipe, state, Call(loss_fn, params, args, kwargs), convention)

    return value_and_grad
