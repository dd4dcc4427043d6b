"""The options that every method and every way to call it share, declared once."""

import functools
import inspect
import textwrap
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ParamSpec, TypedDict, TypeVar

from optax_sam._base import checks, keywords, leaves
from optax_sam._base.devices import AxisName
from optax_sam._base.trees import Scalar
from optax_sam._loss.batch import ExampleWeights
from optax_sam._loss.settings import Reduction, Settings
from optax_sam._step.formula import check_p

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Options(TypedDict, total=False):
    """The keyword arguments of `sam`, `sam_grad` and every named method.

    Each annotation holds the option's type, its default and its meaning.
    """

    p: Annotated[Scalar, 2, "Norm of the ball, from 1 to infinity."]
    mask: Annotated[
        leaves.Mask,
        None,
        "The leaves to perturb: a tree or tree prefix of booleans, or a function of the "
        "parameters that gives one. Every leaf still gets its gradient.",
    ]
    m: Annotated[
        int | None,
        None,
        "Each contiguous group of `m` examples takes its own ascent. `None` is the whole batch.",
    ]
    microbatch_size: Annotated[int | None, None, "Examples held in memory at once."]
    ascent_stride: Annotated[
        int | None,
        None,
        "Takes the ascent from examples 0, n, 2n, ... of the batch, or of each group, so that a "
        "step costs `1 + 1/n` gradients. The descent, the value and aux are the whole batch's.",
    ]
    reduction: Annotated[
        Reduction,
        None,
        '`"mean"` or `"sum"` is your word that the examples are independent, and that the loss is '
        "their mean or their sum. By default the library proves that, or raises an error.",
    ]
    example_weights: Annotated[
        ExampleWeights,
        None,
        "A function from the batch to `(B,)` weights, by which groups, microbatches and devices "
        "are averaged. A part of weight 0 drops out. A token mean needs no weights.",
    ]
    axis_name: Annotated[
        AxisName,
        None,
        "The `pmap`, `shard_map` or `vmap` axes over which the batch is split. `()` says that the "
        "devices hold independent models.",
    ]
    second_order: Annotated[bool, False, "Differentiate through the perturbation too."]
    factored: Annotated[bool, True, "Allow the factored engine, which changes speed only."]


_DECLARED = {
    name: typing.get_args(hint)
    for name, hint in typing.get_type_hints(Options, include_extras=True).items()
}


def complete(given: Mapping[str, Any]) -> Options:
    """Checks the options given, and fills in the others."""
    keywords.require_known(given, _DECLARED)
    options: Any = {name: given.get(name, default) for name, (_, default, _) in _DECLARED.items()}
    check_p(options["p"])
    leaves.check_mask(options["mask"])
    for name in ("m", "ascent_stride"):
        if options[name] is not None:
            checks.static_count(name, options[name], f"{name}={8 if name == 'm' else 4}")
    checks.flag("second_order", options["second_order"])
    Settings(**settings_fields(options))  # Checks the rest.
    return options


def settings_fields(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the options that are fields of `Settings`."""
    return {name: value for name, value in options.items() if hasattr(Settings, name)}


def value_at(name: str, value: Any, step: Any) -> Scalar:
    """A number, or a schedule's value at this step, checked."""
    value = value(step) if callable(value) else value
    checks.number(name, value, f"{name}={0.05 if name == 'rho' else 0.75}")
    return value


def takes_options(fn: Callable[_P, _R]) -> Callable[_P, _R]:
    """Spells out `**options` in a function's signature and docstring.

    With complex parameters, `optax.inject_hyperparams` makes every number complex, so the wrapper
    makes them real.
    """
    lines = [
        textwrap.fill(f"{name}: {meaning}", 92, initial_indent=" " * 4, subsequent_indent=" " * 8)
        for name, (_, _, meaning) in _DECLARED.items()
    ]

    @functools.wraps(fn)
    def with_real_numbers(*args: Any, **kwargs: Any) -> _R:
        named = {name: checks.as_real(value) for name, value in kwargs.items()}
        return fn(*map(checks.as_real, args), **named)

    doc = inspect.cleandoc(fn.__doc__ or "")
    with_real_numbers.__doc__ = doc.replace("    **options: See `Options`.", "\n".join(lines))
    return keywords.spell_out(with_real_numbers, {name: x[1] for name, x in _DECLARED.items()})
