"""Keyword options that are declared once, and that many public functions take as `**options`."""

import difflib
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, ParamSpec, TypeVar

from optax_sam._base import checks

_P = ParamSpec("_P")
_R = TypeVar("_R")


def require_known(given: Mapping[str, Any], known: Collection[str], advice: str = "") -> None:
    for name in sorted(given.keys() - known):
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(known)}."
        message = f"There is no option {name} (given {checks.describe(given[name])}). {hint}"
        raise TypeError(f"{message} {advice}".strip())


def spell_out(fn: Callable[_P, _R], defaults: Mapping[str, Any]) -> Callable[_P, _R]:
    """Lists `defaults` in place of `**options`, for `help()` and `optax.inject_hyperparams`.

    The returned function refuses unknown keywords. `fn` gets only those that the caller gave.
    """
    signature = inspect.signature(fn)
    *own, _ = signature.parameters.values()
    kind = inspect.Parameter.KEYWORD_ONLY
    shared = [inspect.Parameter(name, kind, default=value) for name, value in defaults.items()]
    signature = signature.replace(parameters=own + shared)

    @functools.wraps(fn)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        require_known(kwargs, signature.parameters)
        return fn(*args, **kwargs)

    checked.__signature__ = signature  # type: ignore[attr-defined]
    return checked
