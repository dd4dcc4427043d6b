"""The Optax door."""

import inspect
from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import optax

from optax_sam._base import channels_last, checks, leaves, trees
from optax_sam._base.trees import PyTree
from optax_sam._batching import devices
from optax_sam._step import ascent, record, step
from optax_sam._step import options as shared
from optax_sam._step.method import Combination, Method
from optax_sam._step.options import Options, takes_options
from optax_sam._step.record import SamState

_CALL = "tx.update(grads, state, params, value_fn=loss_fn, batch=batch)"


class _Absent:
    def __repr__(self) -> str:
        return "<absent>"


ABSENT: Any = _Absent()


class Transformation(optax.GradientTransformationExtraArgs):
    """An Optax transformation that knows its method, so that the pure door can run it too."""

    method: Method


def method_of(transformation: Any) -> Method:
    if not isinstance(transformation, Transformation):
        raise TypeError(
            "method must be a method of this library, outside any chain, got "
            f"{checks.describe(transformation)}. Try method=optax_sam.asam(0.5)."
        )
    return transformation.method


def _check_params(params: PyTree) -> None:
    def is_masked(x: Any) -> bool:
        return isinstance(x, optax.MaskedNode)

    if any(map(is_masked, jax.tree.leaves(params, is_leaf=is_masked))):
        raise ValueError(
            "params has leaves hidden by optax.masked or optax.partition, but SAM needs them all "
            "to evaluate the loss. Put it first and choose leaves with mask=, as in "
            "optax.chain(sam(0.05, mask=mask), optax.partition(...))."
        )


def _named_extras(value_fn: Any, count: int, extras: dict[str, Any]) -> dict[str, Any]:
    """The extras that `value_fn` names after its first `count` arguments."""
    try:
        signature = inspect.signature(value_fn)
    except ValueError:  # Some built-in functions have none.
        return {}
    parameters = list(signature.parameters.values())
    taken = [p for p in parameters[:count] if p.kind is not p.KEYWORD_ONLY]
    by_name = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    names = {p.name for p in parameters if p.kind in by_name and not any(p is t for t in taken)}
    named = {name: value for name, value in extras.items() if name in names}
    try:
        signature.bind(*[None] * count, **named)
    except TypeError as error:
        shown = ", ".join(["params", "batch"][:count] + [f"{name}=..." for name in named])
        raise TypeError(
            f"value_fn{signature} cannot be called as value_fn({shown}): {error}. Pass the batch "
            f"and the other arguments by name, as in {_CALL[:-1]}, key=key)."
        ) from None
    return named


def _call_for_loss(*args: Any, value_fn: Callable[..., Any], **named: Any) -> Any:
    """`value_fn` is an argument so that, if it is a pytree, the keys in it are seen."""
    output = value_fn(*args, **named)
    return output[0] if isinstance(output, tuple) and len(output) == 2 else output


def _first_gradient(method: Method, grads: PyTree, weights: PyTree) -> PyTree:
    """The caller's gradient for the trainable leaves, or None if the step must take its own."""
    options = method.options
    own = step.splits_batch(method) or options["second_order"] or options["axis_name"] is not None
    if grads is None:
        return None
    try:
        grads = jax.tree.map(jnp.asarray, leaves.restrict(grads, weights))
        fits = jax.tree.map(jnp.shape, grads) == jax.tree.map(jnp.shape, weights)
    except (TypeError, ValueError):
        fits = False
    if not fits:
        raise ValueError(
            f"grads must have the structure and shapes of params, got {jax.tree.structure(grads)} "
            f"for {jax.tree.structure(weights)}. Pass jax.grad(value_fn)(params, batch), or None."
        )
    return None if own else grads


def build(method: Method) -> Transformation:
    def init(params: PyTree) -> SamState:
        _check_params(params)
        return record.first_state(method.init(params), trees.real_dtype(leaves.trainable(params)))

    def update(
        updates: PyTree,
        state: SamState,
        params: PyTree = None,
        *,
        value_fn: Callable[..., Any] | None = None,
        batch: Any = ABSENT,
        **extra_args: Any,
    ) -> tuple[PyTree, SamState]:
        if params is None:
            raise ValueError(f"params is None, but SAM evaluates the loss near it. Call {_CALL}.")
        checks.function("value_fn", value_fn, _CALL)
        assert value_fn is not None
        _check_params(params)
        args = () if batch is ABSENT else (batch,)
        named = {**_named_extras(value_fn, 1 + len(args), extra_args), "value_fn": value_fn}
        grads = _first_gradient(method, updates, leaves.require_trainable(params))
        problem = step.Problem(_call_for_loss, name="value_fn")
        rho = method.rho(state.sam_step) if callable(method.rho) else method.rho
        shared.check_rho(rho)

        def take(skip: bool) -> tuple[PyTree, SamState]:
            outcome = step.step(
                method, problem, params, args, named, rho, state.sam_memory, grads=grads, skip=skip
            )
            result = outcome.grads, record.next_state(state, outcome, 0.0 if skip else rho)
            if method.when is None:
                return result
            # Both branches must vary over the same devices.
            mesh = devices.find(method.options["axis_name"], (args, named))
            return mesh._replace(local_axes=mesh.local_axes.difference(mesh.names)).local(result)

        if method.when is None:
            grads, state = take(skip=False)
        else:
            grads, state = jax.lax.cond(
                method.when(state.sam_step),
                lambda: channels_last.call(lambda: take(skip=False)),
                lambda: channels_last.call(lambda: take(skip=True)),
            )
        return leaves.fill_zeros(grads, params), state

    transformation = Transformation(init, update)
    transformation.method = method
    return transformation


def ball(p: Any = 2) -> optax.GradientTransformation:
    r"""The geometry of SAM: the unit vector of the p-norm that is most aligned with its input.

    For `p=2` that is \(g / \|g\|_2\); `optax_sam.eps_hat` gives the general form.

    Examples:
        >>> import jax.numpy as jnp
        >>> from optax_sam import parts
        >>> geometry = parts.ball(p=jnp.inf)
        >>> print(geometry.update(jnp.array([3.0, -4.0]), geometry.init(None))[0])
        [ 1. -1.]
    """
    shared.check_p(p)
    return optax.stateless(lambda direction, _: ascent.unit_ascent(direction, p))


def _as_combination(combine: Any) -> Combination:
    if isinstance(combine, Combination):
        return combine
    if combine is not None:
        checks.function("combine", combine, "combine=parts.interpolate(0.8)")
    return Combination(
        init=lambda _: (),
        update=lambda first, second, _: (second if combine is None else combine(first, second), ()),
        on_skipped=lambda first, _: first,
    )


@takes_options
def sharpness_aware(
    rho: optax.ScalarOrSchedule = 0.05,
    *,
    direction: optax.GradientTransformation | None = None,
    geometry: Callable[[Any], optax.GradientTransformation] = ball,
    combine: Callable[[PyTree, PyTree], PyTree] | Combination | None = None,
    when: Callable[[jax.Array], Any] | None = None,
    from_history: bool = False,
    **options: Unpack[Options],
) -> optax.GradientTransformationExtraArgs:
    r"""Assembles a method of the SAM family. With the defaults, it is `sam`.

    \[
    \epsilon = \rho \cdot \mathrm{geometry}(\mathrm{direction}(g_0)), \qquad
    G = \mathrm{combine}(g_0, \nabla L(w + \epsilon))
    \]

    Direction and geometry are Optax transformations. They see the perturbed leaves only, in
    float32 at least, and may take two extra arguments: `rho`, and `grad_fn`, which maps a
    perturbation to the gradient there. With `m`, every group starts from the same state, and the
    groups' new states are averaged. A step that is not finite leaves every state as it was.

    Args:
        rho: The radius: a number or a schedule.
        direction: Maps the first gradient to the direction of ascent. `None` is the gradient.
        geometry: Given the option `p`, returns the transformation from that direction to the
            perturbation at radius 1.
        combine: Maps the two gradients to the result. `None` is the second gradient.
        when: Maps the step, counted from 0, to whether it pays for the second pass. The other
            steps return the first gradient and leave the parts' states alone.
        from_history: Takes no first gradient. `direction` is fed each step's result instead, and
            what it returns must depend on its state alone, as for `momentum`.
        **options: See `Options`.

    Returns:
        A transformation with the protocol of `sam`.

    Examples:
        >>> from optax_sam import parts
        >>> tx = parts.sharpness_aware(
        ...     0.1, direction=parts.moving_average(0.4), combine=parts.interpolate(0.8), m=8
        ... )
    """
    settings = shared.complete(options)
    if not callable(rho):
        shared.check_rho(rho)
    checks.function("geometry", geometry, "geometry=lambda p: my_transformation")
    checks.flag("from_history", from_history)
    if when is not None:
        checks.function("when", when, "when=parts.every(5)")
    if from_history:
        if direction is None:
            raise ValueError(
                "from_history=True needs a direction that remembers earlier steps, got None. Try "
                "direction=parts.momentum(0.9)."
            )
        _check_history(settings, combine=combine, when=when)
    direction = optax.identity() if direction is None else direction
    method = Method(
        rho, direction, geometry, _as_combination(combine), when, from_history, settings
    )
    _ = method.perturbation  # Its parts' errors belong here, not in the first step.
    return build(method)


def _check_history(options: Options, **parts: Any) -> None:
    conflicts = {"m": options["m"], "second_order": options["second_order"] or None, **parts}
    for name, value in conflicts.items():
        if value is not None:
            raise ValueError(
                f"{name}={checks.describe(value)} makes no sense for a method that ascends along "
                "earlier steps' gradients, such as momentum_sam: it takes no first gradient, so "
                f"its perturbation does not depend on this batch. Leave {name} out."
            )


@takes_options
def sam(
    rho: optax.ScalarOrSchedule = 0.05, **options: Unpack[Options]
) -> optax.GradientTransformationExtraArgs:
    r"""Sharpness-Aware Minimization, as the first link of an Optax chain.

    \[ G = \nabla L(w + \hat\epsilon(\nabla L(w))) \]

    Call `update(grads, state, params, value_fn=loss_fn, batch=batch)`. One update is one
    training step, and returns a gradient, not a negated update.

    `value_fn(params, batch)`, or `value_fn(params)` without a batch, returns the loss or
    `(loss, aux)`. It is also given the extra arguments that its signature names. `grads` is its
    gradient, with the same keys and loss scale, or `None` to have it taken here. With an option
    that splits the batch, or with `second_order`, it is always taken here.

    Args:
        rho: The radius: a number or a schedule.
        **options: See `Options`.

    Returns:
        The transformation.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, optax_sam
        >>> def loss_fn(a):
        ...     return jnp.sum(a**2)
        >>> a = jnp.array([1.0])
        >>> tx = optax.chain(optax_sam.sam(0.05), optax.sgd(0.1))
        >>> updates, state = tx.update(jax.grad(loss_fn)(a), tx.init(a), a, value_fn=loss_fn)
        >>> print(f"{optax.apply_updates(a, updates)[0]:.2f}")
        0.79

    References:
        Foret et al., [Sharpness-Aware Minimization for Efficiently Improving
        Generalization](https://arxiv.org/abs/2010.01412), 2021.
    """
    return assemble(rho, options)


def assemble(rho: Any, options: Options, **parts: Any) -> optax.GradientTransformationExtraArgs:
    """`sharpness_aware`, for a named method, whose callers may give options but not parts."""
    return sharpness_aware(rho, **parts, **shared.complete(options))
