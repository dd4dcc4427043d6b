"""Argument checks whose messages give the name, the value and a call that works."""

import contextlib
import dataclasses
import inspect
import math
import numbers
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax


def is_traced(value: Any) -> bool:
    """Whether `value` is unknown until the compiled program runs."""
    return isinstance(value, jax.core.Tracer)


def is_array(value: Any) -> bool:
    return isinstance(value, (jax.Array, np.ndarray, np.generic))


def is_key(value: Any) -> bool:
    """Whether `value` is a typed random key, or an array of them."""
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def describe(value: Any) -> str:
    """A short account of a value, for error messages."""
    if is_array(value) and (value.ndim or is_traced(value)):
        return f"an array of {value.dtype}{list(value.shape)}"
    text = repr(value.item() if is_array(value) and not is_key(value) else value)
    return text if len(text) <= 80 else f"a {type(value).__name__}"


def scalar(name: str, value: Any, example: str) -> None:
    """Requires a real scalar."""
    if is_array(value):
        real = jnp.issubdtype(value.dtype, jnp.floating) or jnp.issubdtype(value.dtype, jnp.integer)
        fits = real and value.ndim == 0
    else:
        fits = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not fits:
        raise TypeError(f"{name} must be a real number, got {describe(value)}. Try {example}.")


def number(
    name: str,
    value: Any,
    example: str,
    *,
    low: float = 0.0,
    high: float = math.inf,
    open_low: bool = False,
    open_high: bool = True,
) -> None:
    """Requires a real scalar in an interval. For a traced value, only the type is checked."""
    scalar(name, value, example)
    if is_traced(value):
        return
    known = float(value)
    above = known > low if open_low else known >= low
    below = known < high if open_high else known <= high
    if not (above and below):
        interval = f"{'(' if open_low else '['}{low:g}, {high:g}{')' if open_high else ']'}"
        raise ValueError(f"{name} must lie in {interval}, got {describe(value)}. Try {example}.")


def as_real(value: Any) -> Any:
    """Undoes `optax.inject_hyperparams`, which makes numbers complex if the parameters are."""
    if not (isinstance(value, jax.Array) and jnp.iscomplexobj(value)):
        return value
    return jnp.where(value.imag == 0, value.real, jnp.nan)


def whole_number(name: str, value: Any, example: str, *, low: int = 1) -> None:
    """Requires an integer of at least `low`, which may be traced."""
    number(name, value, example, low=low)
    if not jnp.issubdtype(jnp.result_type(value), jnp.integer):
        raise TypeError(f"{name} must be an integer, got {describe(value)}. Try {example}.")


def static_count(name: str, value: Any, example: str, *, low: int = 1) -> None:
    """Requires a Python integer of at least `low`: one that decides shapes."""
    if isinstance(value, jax.Array):
        raise TypeError(
            f"{name} decides array shapes, so it must be a Python int, got the JAX value "
            f"{describe(value)}. Try {example}; under optax.inject_hyperparams, add {name!r} to "
            f"static_args, as in static_args=({name!r},)."
        )
    whole_number(name, value, example, low=low)


def flag(name: str, value: Any) -> None:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(
            f"{name} must be a Python bool, got {describe(value)}. Pass {name}=True or "
            f"{name}=False."
        )


def function(name: str, value: Any, example: str) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, got {describe(value)}. Try {example}.")


def optimizer(value: Any) -> optax.GradientTransformationExtraArgs:
    """Requires an optimizer. Returns it in a form that ignores extra arguments if it takes none."""
    if not all(callable(getattr(value, name, None)) for name in ("init", "update")):
        raise TypeError(
            f"optimizer must be an Optax transformation, got {describe(value)}. Try "
            "optimizer=optax.chain(sam(0.05), optax.adam(1e-3)), or the tx of a TrainState or an "
            "nnx.Optimizer."
        )
    # `optax.MultiSteps` passes extra arguments on, although its type does not say so.
    is_typed = isinstance(value, optax.GradientTransformationExtraArgs)
    parameters = () if is_typed else inspect.signature(value.update).parameters.values()
    if is_typed or any(x.kind is x.VAR_KEYWORD for x in parameters):
        return optax.GradientTransformationExtraArgs(value.init, value.update)
    return optax.with_extra_args_support(optax.GradientTransformation(value.init, value.update))


def misplaced(reader: str, unread: Iterable[str], advice: Mapping[str, str]) -> None:
    """Warns about each `unread` extra argument that `advice` names. `example_weights` raises."""
    for name in sorted(advice.keys() & set(unread)):
        message = f"{reader} was given {name}=, which it does not read. {advice[name]}"
        if name == "example_weights":
            raise TypeError(message)
        # Only a warning: Optax passes extra arguments to a whole chain, so another link may use it.
        warnings.warn(message, stacklevel=3)


@contextlib.contextmanager
def needs_extra(module: str, extra: str) -> Iterator[None]:
    """Turns a failed import into advice on what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{module} needs {error.name}. Install optax_sam with its {extra} extra, as in "
            f'pip install ".[{extra}]".',
            name=error.name,
        ) from error


def scalar_loss(name: str, value: Any) -> None:
    """Requires that the function called `name` has returned a real floating scalar."""
    if isinstance(value, (tuple, list, dict)):
        raise TypeError(
            f"{name} must return a scalar loss, got a {type(value).__name__} of {len(value)}. "
            "Return the loss or (loss, aux); functions like jax.grad need has_aux=True for that."
        )
    floating = isinstance(value, float) or (
        is_array(value) and jnp.issubdtype(value.dtype, jnp.floating)
    )
    if not floating or np.ndim(value) != 0:
        fix = "Reduce it, as in `return jnp.mean(losses)`."
        if dataclasses.is_dataclass(value):
            fix = "For a record such as Tunix's LossOutput, use optax_sam.nnx.stateful_loss."
        raise TypeError(f"{name} must return a real floating scalar, got {describe(value)}. {fix}")


def without_aux(output: Any) -> Any:
    """The loss, from a function that may return `(loss, aux)`."""
    return output[0] if isinstance(output, (tuple, list)) and len(output) == 2 else output


def loss_and_aux(name: str, output: Any, has_aux: bool) -> tuple[Any, Any]:
    """Takes apart and checks what a loss function returned."""
    if has_aux and not (isinstance(output, (tuple, list)) and len(output) == 2):
        raise TypeError(
            f"With has_aux=True, {name} must return (loss, aux), got {describe(output)}. Return "
            "a pair, or pass has_aux=False."
        )
    loss, aux = output if has_aux else (output, None)
    scalar_loss(name, loss)
    return loss, aux
