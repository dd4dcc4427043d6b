"""Checks a method's radius, options and parts, and puts them together."""

from collections.abc import Callable
from typing import Any

import optax

from optax_sam._base import checks
from optax_sam._step import options as shared
from optax_sam._step import radius
from optax_sam._step.method import Combination, Method, ball
from optax_sam._step.options import Options


def make(
    rho: Any,
    options: Options,
    *,
    direction: optax.GradientTransformation | None = None,
    geometry: Callable[[Any], optax.GradientTransformation] = ball,
    combine: Any = None,
    when: Any = None,
    from_history: bool = False,
) -> Method:
    """The method that `parts.sharpness_aware` describes. With the defaults, it is SAM."""
    settings = shared.complete(options)
    rho = _as_radius(rho)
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
    return method


def _as_radius(rho: Any) -> Any:
    if isinstance(rho, optax.GradientTransformation):
        raise TypeError(
            "rho must be a number or a schedule, got an optimizer. SAM wraps none; chain them, as "
            "in optax.chain(sam(0.05), optax.adam(1e-3))."
        )
    if isinstance(rho, str):
        if rho != "auto":
            raise TypeError(f'rho must be a real number or "auto", got {rho!r}. Try rho="auto".')
        return radius.auto_rho()
    if rho is radius.auto_rho:
        raise TypeError('rho is the function auto_rho itself. Pass auto_rho(), or "auto".')
    if not (callable(rho) or isinstance(rho, radius.AutoRho)):
        shared.check_rho(rho)
    return rho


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


def _check_history(options: Options, **parts: Any) -> None:
    conflicts = {name: options.get(name) or None for name in ("m", "ascent_stride", "second_order")}
    conflicts |= parts
    for name, value in conflicts.items():
        if value is not None:
            raise ValueError(
                f"{name}={checks.describe(value)} makes no sense for a method that ascends along "
                "earlier steps' gradients, such as momentum_sam: it takes no first gradient, so "
                f"its perturbation does not depend on this batch. Leave {name} out."
            )
