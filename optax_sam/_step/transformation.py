"""`sam`, and any other method, as an Optax transformation."""

import inspect
from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import optax

from optax_sam._base import checks, devices, leaves, models, trees, varying
from optax_sam._base.trees import PyTree
from optax_sam._batching import sweep
from optax_sam._batching.outputs import Outputs
from optax_sam._loss import bound
from optax_sam._loss.batch import ABSENT
from optax_sam._loss.call import Call
from optax_sam._loss.settings import Settings
from optax_sam._step import stateful, step
from optax_sam._step.ascent import Outcome, Wanted
from optax_sam._step.method import Method, make
from optax_sam._step.options import Options, takes_options
from optax_sam._step.radius import Radius
from optax_sam._step.stateful import State

_CALL = "tx.update(grads, state, params, value_fn=loss_fn, batch=batch)"
# The extra arguments of Optax's own transformations, such as line searches.
_OF_OPTAX = frozenset({"value", "grad", "obj_fn"})
_MASK_INSTEAD = (
    "Put sam first and choose leaves with mask=, as in "
    "optax.chain(sam(0.05, mask=mask), optax.partition(...))."
)
_MISPLACED = {
    name: f"Give it to the method itself, as in sam({name}=...)."
    for name in ("rho", *Options.__annotations__)
} | {"weights": "Put them in the batch, and give the method example_weights=."}


@takes_options
def sam(rho: Radius = 0.05, **options: Unpack[Options]) -> optax.GradientTransformationExtraArgs:
    r"""Sharpness-Aware Minimization, as an Optax transformation that goes before the optimizer.

    \[ G = \nabla L(w + \hat\epsilon(\nabla L(w))) \]

    Call `update(grads, state, params, value_fn=loss_fn, batch=batch)`. One update is one
    training step, and returns a gradient, not a negated update.

    `value_fn(params, batch)`, or `value_fn(params)` without a batch, returns the loss or
    `(loss, aux)`. It is also given the extra arguments that it takes. With `grads=None` the result
    is \(G\). Otherwise it is `grads` plus \(G - \nabla L(w)\), so that what clipping or
    `optax.MultiSteps` has done to `grads` is kept. Under `axis_name`, `grads` are first averaged
    over the devices, unless their type shows that the devices agree.

    **It is not private.** It reads the batch itself, unclipped, so it voids the accounting of
    DP-SGD wherever it stands in the chain. Use `privacy.clipped_grad(sam_loss(loss_fn), ...)`.

    Args:
        rho: The radius: a number, a schedule, `"validation"`, `"auto"` or `auto_rho(...)`.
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


def assemble(rho: Any, options: Options, **blocks: Any) -> optax.GradientTransformationExtraArgs:
    """The transformation of the method that `make` builds from these arguments."""
    method = make(rho, options, **blocks)

    def init(params: PyTree) -> State:
        leaves.require_unmasked(params, _MASK_INSTEAD)
        return stateful.init(method, params)

    def update(
        updates: PyTree,
        state: State,
        params: PyTree = None,
        *,
        value_fn: Callable[..., Any] | None = None,
        batch: Any = ABSENT,
        validation_loss: Any = ABSENT,
        **extra_args: Any,
    ) -> tuple[PyTree, State]:
        if params is None:
            raise ValueError(f"params is None, but SAM evaluates the loss near it. Call {_CALL}.")
        value_fn = _require_value_fn(value_fn, extra_args)
        leaves.require_unmasked(params, _MASK_INSTEAD)
        if isinstance(value_fn, Rewinds):
            params = value_fn.before_first_pass(params)
        args = () if batch is ABSENT else (batch,)
        call = Call(value_fn, params, args, _named_extras(value_fn, 1 + len(args), extra_args))
        checks.misplaced("SAM's update", extra_args.keys() - call.kwargs.keys(), _MISPLACED)
        trainable = leaves.require_trainable(params)
        # `nnx.Optimizer` turns None into an empty tree.
        given = _given_gradient(updates, trainable) if jax.tree.leaves(updates) else None
        if isinstance(value_fn, StandsIn):
            return value_fn.gradient(method, updates, params), state
        settings = method.settings(value_fn, has_aux=None, in_chain=True)
        wanted = Wanted(value=False, gradient=given is not None)
        try:
            outcome, state = stateful.advance(
                method, state, call, settings, wanted, validation_loss
            )
        except (TypeError, AttributeError) as error:
            if models.is_model_state(params) and jax.tree_util.all_leaves([value_fn]):
                error.add_note(
                    "value_fn is given the model's parameters, not the model. Take it from "
                    "optax_sam.nnx.value_and_grad_with_fn(loss_fn)."
                )
            raise
        if given is None:
            return step.returned(outcome, outcome.grads, params), state
        mean = _mean_over_devices(leaves.without_scales(given), call, settings)
        return leaves.fill_zeros(leaves.merge(_with_sam_term(mean, outcome), given), params), state

    transformation = Transformation(init, update)
    transformation.method = method
    return transformation


class Rewinds:
    """A `value_fn` whose first pass may have rewritten parameters, as weight normalisation does."""

    def before_first_pass(self, params: PyTree) -> PyTree:
        raise NotImplementedError


class StandsIn:
    """A `value_fn` that supplies SAM's result, so that `diagnose` can try the rest of a chain."""

    def gradient(self, method: Method, updates: PyTree, params: PyTree) -> PyTree:
        raise NotImplementedError


class Transformation(optax.GradientTransformationExtraArgs):
    """An Optax transformation that knows its method, so that a function can run it too."""

    method: Method


def method_of(transformation: Any) -> Method:
    if not isinstance(transformation, Transformation):
        raise TypeError(
            "method must be a method of this library, outside any chain, got "
            f"{checks.describe(transformation)}. Try method=optax_sam.asam(0.5)."
        )
    return transformation.method


def _named_extras(value_fn: Any, count: int, extras: dict[str, Any]) -> dict[str, Any]:
    """The extras that `value_fn` takes after its first `count` arguments."""
    try:
        signature = inspect.signature(value_fn)
    except ValueError:  # Some built-in functions have none.
        return {}
    parameters = list(signature.parameters.values())
    taken = [p for p in parameters[:count] if p.kind is not p.KEYWORD_ONLY]
    by_name = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    names = {p.name for p in parameters if p.kind in by_name and not any(p is t for t in taken)}
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        names |= extras.keys() - _OF_OPTAX - {p.name for p in taken}
    named = {name: value for name, value in extras.items() if name in names}
    try:
        signature.bind(*[None] * count, **named)
    except TypeError as error:
        shown = ", ".join(["params", "batch"][:count] + [f"{name}=..." for name in named])
        raise TypeError(
            f"value_fn{signature} cannot be called as value_fn({shown}): {error}. Give batch= if "
            "and only if value_fn takes the batch second, and its other arguments by name, as in "
            f"{_CALL[:-1]}, key=key), or extra_args={{'key': key}} for a TrainState."
        ) from None
    return named


def _require_value_fn(value_fn: Any, extras: dict[str, Any]) -> Callable[..., Any]:
    if value_fn is None and "grad_fn" in extras:
        raise TypeError(
            f"grad_fn belongs to optax.contrib.sam. Pass the loss in its place, as in {_CALL}."
        )
    if value_fn is None:
        raise TypeError(
            f"value_fn must be a function, got None. Call {_CALL}. With Flax, use "
            "optax_sam.linen.TrainState or optax_sam.nnx.value_and_grad_with_fn. If a trainer such "
            "as Tunix's calls the optimizer, take sam out of the chain, and give the trainer "
            "optax_sam.nnx.stateful_loss(loss_fn, method, model) as its loss."
        )
    checks.function("value_fn", value_fn, _CALL)
    return value_fn


def _given_gradient(grads: PyTree, trainable: PyTree) -> PyTree:
    """The caller's gradient for the trainable leaves."""
    problem = "grads must have the structure and shapes of params"
    fix = "Pass jax.grad(value_fn)(params, batch), or None."
    wanted = dict(jax.tree.leaves_with_path(trainable))
    given = dict(jax.tree.leaves_with_path(grads))
    for path, x in wanted.items():
        if path not in given or jnp.shape(given[path]) != x.shape:
            found = checks.describe(given[path]) if path in given else "missing"
            name = jax.tree_util.keystr(path)
            raise ValueError(
                f"{problem}, but grads{name} is {found} where params{name} has the shape "
                f"{x.shape}. {fix}"
            )
    try:
        return jax.tree.map(jnp.asarray, leaves.restrict(grads, trainable))
    except (TypeError, ValueError):
        raise ValueError(
            f"{problem}, got {jax.tree.structure(grads)} for {jax.tree.structure(trainable)}. {fix}"
        ) from None


def _mean_over_devices(grads: PyTree, call: Call, settings: Settings) -> PyTree:
    """The devices' mean of each leaf, unless its type shows that they agree on it already."""
    mesh = devices.find(settings.axis_name, call._replace(params=None))
    if not mesh.names:
        return grads
    is_typed = mesh.local_axes.issuperset(mesh.names)
    differing = jax.tree.map(
        lambda x: None if is_typed and varying.axes_of(x).isdisjoint(mesh.names) else x, grads
    )
    if is_typed and settings.reduction == "sum" and jax.tree.leaves(differing):
        raise ValueError(
            'reduction is "sum", but grads differ between the devices, and SAM would average them. '
            f"Pass jax.lax.psum(grads, {settings.axis_name!r}), or grads=None."
        )
    batch = bound.bind(call, settings, mesh, cuts=False).batch
    mean = sweep.over_devices(lambda _: Outputs(mean=trees.widen(differing)), batch, mesh).mean
    return leaves.merge(mean, grads)


def _with_sam_term(given: PyTree, outcome: Outcome) -> PyTree:
    """Returns `given + (sam - plain)`, so that the caller's clipping or accumulation is kept."""

    def add(given: jax.Array, sam: jax.Array, plain: jax.Array) -> jax.Array:
        total = trees.add(given, trees.add(sam, plain, -1.0)).astype(sam.dtype)
        return jnp.where(given == plain, sam, total)  # Avoids rounding where the terms cancel.

    return jax.tree.map(add, given, outcome.grads, outcome.plain.grads)
