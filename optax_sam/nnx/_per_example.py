"""The per-example functions for NNX models."""

import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from optax_sam._base import devices, keywords
from optax_sam._base.trees import Scalar
from optax_sam._methods import per_example as per_example_sam
from optax_sam._per_example import gradients, mapping, reductions
from optax_sam._step import pure
from optax_sam.nnx._model import Snapshot

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _options_of(original: Callable[..., Any]) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """A decorator that replaces `**options` in a signature by the keywords of `original`."""
    parameters = inspect.signature(original).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
    return lambda fn: keywords.spell_out(fn, defaults)


def _for_models(
    make: Callable[..., Any],
    loss_fn: Callable[..., Any],
    wrt: Any,
    *own: Any,
    takes_fn: bool = False,
    **options: Any,
) -> Callable[..., Any]:
    """Adapts the per-example function `make(loss_fn, *own, **options)` to a loss of an NNX model.

    With `takes_fn`, `own[0]` is a function of the gradient, and its result is returned unchanged.
    """
    make(loss_fn, *own, **options)  # Checks the arguments now, not at the first call.
    has_aux = options.pop("has_aux", False)

    def per_example(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        snapshot = Snapshot(model, wrt, args, kwargs)
        # Statistics of single examples mean nothing, so only the random streams advance.
        pure_loss = snapshot.pure(loss_fn, has_aux, only=nnx.RngCount)
        adapted = (lambda grads: own[0](snapshot.as_gradient(grads)),) if takes_fn else own
        result, (aux, changes) = make(pure_loss, *adapted, has_aux=True, **options)(
            snapshot.params, *snapshot.args, model_state=snapshot.state, **snapshot.kwargs
        )
        mesh = devices.find(options.get("axis_name"), args, must_name=False)
        snapshot.write_back(
            changes, lambda new, old: jnp.maximum(mesh.max(new.max(0, initial=0)), old)
        )
        if not takes_fn:
            result = jax.tree.map(
                lambda x: snapshot.as_gradient(x) if isinstance(x, nnx.State) else x,
                result,
                is_leaf=lambda x: isinstance(x, nnx.State),
            )
        return (result, aux) if has_aux else result

    return per_example


@_options_of(gradients.per_example_grad)
def per_example_grad(
    loss_fn: Callable[..., Any], *, wrt: Any = None, **options: Any
) -> Callable[..., Any]:
    """`optax_sam.per_example_grad` for `loss_fn(model, *args)`, over the `wrt` variables.

    Examples:
        >>> import jax.numpy as jnp, optax_sam
        >>> from flax import nnx
        >>> fn = optax_sam.nnx.per_example_grad(lambda model, x: model(x).mean())
        >>> result = fn(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), jnp.ones((4, 3)))
        >>> result["kernel"].shape
        (4, 3, 2)
    """
    return _for_models(gradients.per_example_grad, loss_fn, wrt, **options)


@_options_of(per_example_sam.per_example_sam_grad)
def per_example_sam_grad(
    loss_fn: Callable[..., Any],
    rho: Scalar = pure.DEFAULT_RHO,
    *,
    wrt: Any = None,
    **options: Any,
) -> Callable[..., Any]:
    """`optax_sam.per_example_sam_grad` for `loss_fn(model, *args)`, over the `wrt` variables.

    Examples:
        >>> import jax.numpy as jnp, optax_sam
        >>> from flax import nnx
        >>> fn = optax_sam.nnx.per_example_sam_grad(lambda model, x: model(x).mean(), 0.05)
        >>> result = fn(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), jnp.ones((4, 3)))
        >>> result["kernel"].shape
        (4, 3, 2)
    """
    return _for_models(per_example_sam.per_example_sam_grad, loss_fn, wrt, rho, **options)


@_options_of(mapping.per_example_map)
def per_example_map(
    loss_fn: Callable[..., Any], fn: Callable[[Any], Any], *, wrt: Any = None, **options: Any
) -> Callable[..., Any]:
    """`optax_sam.per_example_map` for `loss_fn(model, *args)`, over the `wrt` variables.

    `fn` gets each gradient in the form that `nnx.grad` gives.

    Examples:
        >>> import jax, jax.numpy as jnp, optax_sam
        >>> from flax import nnx
        >>> fn = optax_sam.nnx.per_example_map(
        ...     lambda model, x: model(x).mean(), lambda g: jax.tree.map(jnp.linalg.norm, g)
        ... )
        >>> result = fn(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), jnp.ones((4, 3)))
        >>> result["kernel"].shape
        (4,)
    """
    return _for_models(mapping.per_example_map, loss_fn, wrt, fn, takes_fn=True, **options)


@_options_of(reductions.per_example_grad_norms)
def per_example_grad_norms(
    loss_fn: Callable[..., Any], *, wrt: Any = None, **options: Any
) -> Callable[..., Any]:
    """`optax_sam.per_example_grad_norms` for `loss_fn(model, *args)`, over the `wrt` variables.

    Examples:
        >>> import jax.numpy as jnp, optax_sam
        >>> from flax import nnx
        >>> fn = optax_sam.nnx.per_example_grad_norms(lambda model, x: model(x).mean())
        >>> result = fn(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), jnp.ones((4, 3)))
        >>> result.shape
        (4,)
    """
    return _for_models(reductions.per_example_grad_norms, loss_fn, wrt, **options)


@_options_of(reductions.clipped_grad_sum)
def clipped_grad_sum(
    loss_fn: Callable[..., Any], clip_norm: Scalar, *, wrt: Any = None, **options: Any
) -> Callable[..., Any]:
    """`optax_sam.clipped_grad_sum` for `loss_fn(model, *args)`, over the `wrt` variables.

    Examples:
        >>> import jax.numpy as jnp, optax_sam
        >>> from flax import nnx
        >>> fn = optax_sam.nnx.clipped_grad_sum(lambda model, x: model(x).mean(), 1.0)
        >>> result = fn(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), jnp.ones((4, 3)))
        >>> result["kernel"].shape
        (3, 2)
    """
    return _for_models(reductions.clipped_grad_sum, loss_fn, wrt, clip_norm, **options)


@_options_of(reductions.per_example_gram)
def per_example_gram(
    loss_fn: Callable[..., Any], *, wrt: Any = None, **options: Any
) -> Callable[..., Any]:
    """`optax_sam.per_example_gram` for `loss_fn(model, *args)`, over the `wrt` variables.

    Examples:
        >>> import jax.numpy as jnp, optax_sam
        >>> from flax import nnx
        >>> fn = optax_sam.nnx.per_example_gram(lambda model, x: model(x).mean())
        >>> result = fn(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), jnp.ones((4, 3)))
        >>> result.shape
        (4, 4)
    """
    return _for_models(reductions.per_example_gram, loss_fn, wrt, **options)


@_options_of(reductions.per_example_cross_gram)
def per_example_cross_gram(
    loss_fn: Callable[..., Any], *, wrt: Any = None, **options: Any
) -> Callable[..., Any]:
    """`optax_sam.per_example_cross_gram` for `loss_fn(model, *args)`, over the `wrt` variables.

    Examples:
        >>> import jax.numpy as jnp, optax_sam
        >>> from flax import nnx
        >>> fn = optax_sam.nnx.per_example_cross_gram(lambda model, x: model(x).mean())
        >>> result = fn(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), jnp.ones((4, 3)), jnp.ones((2, 3)))
        >>> result.shape
        (4, 2)
    """
    return _for_models(reductions.per_example_cross_gram, loss_fn, wrt, **options)


@_options_of(reductions.per_example_grad_moments)
def per_example_grad_moments(
    loss_fn: Callable[..., Any], *, wrt: Any = None, **options: Any
) -> Callable[..., Any]:
    """`optax_sam.per_example_grad_moments` for `loss_fn(model, *args)`, over the `wrt` variables.

    Examples:
        >>> import jax.numpy as jnp, optax_sam
        >>> from flax import nnx
        >>> fn = optax_sam.nnx.per_example_grad_moments(lambda model, x: model(x).mean())
        >>> result = fn(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), jnp.ones((4, 3)))
        >>> result[1]["kernel"].shape
        (3, 2)
    """
    return _for_models(reductions.per_example_grad_moments, loss_fn, wrt, **options)
