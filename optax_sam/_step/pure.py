"""The pure door."""

from collections.abc import Callable
from typing import Any, Unpack

import jax
import optax

from optax_sam._base import checks, leaves, nnx_models, trees
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._batching import aux_data, call
from optax_sam._step import assembly, step, transformation
from optax_sam._step.method import Memory, Method
from optax_sam._step.options import Options, takes_options

DEFAULT_RHO = 0.05


def stateless_method(
    rho: Scalar, method: optax.GradientTransformation | None, options: Options
) -> Method:
    """The method that a pure function runs: SAM, or the one given."""
    if method is None:
        method = assembly.assemble(rho, options)
    elif options or rho is not DEFAULT_RHO:
        given = ", ".join([*([] if rho is DEFAULT_RHO else ["rho"]), *options])
        raise TypeError(
            f"{given} cannot be given beside method, which has its own radius and options. Give "
            "them to the method, as in sam_grad(loss_fn, method=asam(0.5, m=8))."
        )
    recipe = transformation.method_of(method)
    if callable(recipe.rho):
        raise TypeError(
            "rho is a schedule, but a pure function counts no steps. Pass its value, as in "
            "sam_grad(loss_fn, schedule(step)), or use optax.chain(sam(schedule), ...)."
        )
    return recipe


def empty_memory(method: Method, params: PyTree) -> Memory:
    leaves.require_trainable(params)
    memory = method.init(params)
    if jax.tree.leaves(memory) or method.when is not None or method.from_history:
        raise TypeError(
            "method keeps state from step to step, which a pure function cannot. Use it as a "
            "transformation: optax.chain(method, optax.adam(1e-3))."
        )
    return memory


def check_problem(problem: step.Problem) -> None:
    checks.function("loss_fn", problem.loss_fn, "sam_value_and_grad(loss_fn, rho=0.05)")
    checks.flag("has_aux", problem.has_aux)
    call.check_batch_argnums(problem.batch_argnums)
    aux_data.check(problem.aux_reduce)
    if problem.aux_reduce is not None and not problem.has_aux:
        raise ValueError(
            f"aux_reduce={problem.aux_reduce!r} has no aux to reduce. Pass has_aux=True."
        )


def run(
    method: Method, problem: step.Problem, params: PyTree, args: Any, kwargs: Any
) -> tuple[Any, PyTree, PyTree]:
    """The loss, aux, and the gradient in `jax.grad`'s convention."""
    memory = empty_memory(method, params)
    outcome = step.step(method, problem, params, args, kwargs, method.rho, memory)
    return outcome.loss, outcome.aux, leaves.fill_zeros(trees.conj(outcome.grads), params)


@takes_options
def sam_value_and_grad(
    loss_fn: Callable[..., Any],
    rho: Scalar = DEFAULT_RHO,
    *,
    has_aux: bool = False,
    batch_argnums: call.BatchArgnums = None,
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
        batch_argnums: The positions of the arguments that hold the batch. `None` means 1, with a
            check that no other argument looks like part of the batch.
        aux_reduce: How aux is put together over pieces of the batch: `"mean"`, `"sum"`,
            `"concat"`, or a tree prefix of them. By default floating leaves are averaged.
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
    problem = step.Problem(loss_fn, has_aux, batch_argnums, aux_reduce)
    check_problem(problem)
    recipe = stateless_method(rho, method, options)

    def value_and_grad(params: PyTree, /, *args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        nnx_models.reject_stateful(params, "sam_value_and_grad")
        loss, aux, grads = run(recipe, problem, params, args, kwargs)
        return ((loss, aux) if has_aux else loss), grads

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
    batch_argnums: call.BatchArgnums = None,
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
