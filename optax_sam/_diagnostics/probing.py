"""`probe`, which tries SAM at a range of radii, and its report."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import jax
import numpy as np
import optax

from optax_sam._base import checks, models
from optax_sam._diagnostics import flat_loss
from optax_sam._diagnostics.ascents import Ascents, Effect
from optax_sam._diagnostics.report import paragraph
from optax_sam._loss.call import BatchArgnums
from optax_sam._step import pure, radius
from optax_sam._step.method import Method
from optax_sam._step.options import Options

WEAK_CHANGE = 0.1
# Below this relative change, the two gradients are less than 90° apart, so the step descends.
HARMFUL_CHANGE = 1.0
_MOST_LEAVES_PRINTED = 6
# How many powers of ten are searched on each side, if the gradient hardly ever changes.
_DECADES = 4
_REFINEMENTS, _CLOSE_ENOUGH = 20, 0.01


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Probe:
    r"""What `probe` measured. Print it, or draw it with `optax_sam.plot.probe`.

    Attributes:
        rho: The radius that was asked about. It is among `radii`.
        loss: The loss at the unperturbed parameters.
        radii: The radii that were tried, in increasing order.
        rise: At each radius, how far the ascent raises the loss.
        change: At each radius, \(\|g_1 - g_0\| / \|g_0\|\) as `auto_rho` measures it: over the
            perturbed leaves and the ascent's examples and, with `m`, within the groups.
        angle: At each radius, the degrees between the gradient that the optimizer would get and
            the plain gradient.
        shares: Each perturbed leaf's share of the ascent, by its path: its term of
            \(g_0 \cdot \epsilon\), the first-order rise. They sum to 1, unless all are 0.
        auto_radius: The radius at which `change` equals the strength of `"auto"`, or of the
            `auto_rho` that was given. `None` if the radii tried do not bracket that radius.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax_sam
        >>> optax_sam.probe(lambda w: w @ w, jnp.ones(4), rho=10.0).verdict
        'is likely to do harm'
    """

    rho: float
    loss: float
    radii: np.ndarray
    rise: np.ndarray
    change: np.ndarray
    angle: np.ndarray
    shares: dict[str, float]
    auto_radius: float | None

    @property
    def verdict(self) -> Literal["does almost nothing", "works", "is likely to do harm"]:
        """What `rho` does. It works if it changes the gradient by 10% to 100% of its length."""
        if self._harm():
            return "is likely to do harm"
        return "does almost nothing" if self.change[self._row] < WEAK_CHANGE else "works"

    @property
    def summary(self) -> str:
        """The verdict as a sentence, with its reason and the radius to try."""
        reason = self._harm() or _changes_by(self.change[self._row])
        if not any(self.shares.values()):
            reason = "the gradient is zero, so there is no ascent. optax_sam.diagnose says why"
        advice = ""
        if self.auto_radius not in (None, self.rho):
            advice = f' Here "auto" would go up to about rho={self.auto_radius:.2g}.'
        return f"rho={self.rho:.3g} {self.verdict}: {reason}.{advice}"

    def largest_shares(self, count: int) -> list[tuple[str, float]]:
        """At most `count` names with their shares, largest first. The last may sum the rest."""
        ranked = sorted(self.shares.items(), key=lambda item: -item[1])
        named = [(f"params{path}", share) for path, share in ranked]
        if len(named) <= count:
            return named
        rest = named[count - 1 :]
        return [*named[: count - 1], (f"{len(rest)} more", sum(share for _, share in rest))]

    @property
    def _row(self) -> int:
        return int(np.searchsorted(self.radii, self.rho))

    def _harm(self) -> str | None:
        row = self._row
        if not np.isfinite(self.rise[row] + self.change[row] + self.angle[row]):
            return "the loss or its gradient is not finite after the ascent"
        if self.angle[row] >= 90:
            return f"the step climbs the loss, at {self.angle[row]:.0f}° to the plain gradient"
        if self.change[row] >= HARMFUL_CHANGE:
            return _changes_by(self.change[row])
        # Past its peak the change falls again, as units saturate or die.
        if (earlier := self.radii[:row][self.change[:row] >= HARMFUL_CHANGE]).size:
            return f"already rho={earlier[0]:.3g} changes the gradient by more than its length"
        return None

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield f"Probe at a loss of {self.loss:.4g}:"
        yield paragraph(self.summary)
        yield f"{'rho':>10}{'rise of loss':>15}{'gradient change':>18}{'angle':>9}"
        for rho, rise, change, angle in zip(
            self.radii, self.rise, self.change, self.angle, strict=True
        ):
            mark = "  <-" if rho == self.rho else ""
            yield f"{rho:10.3g}{rise:15.3g}{change:18.1%}{angle:8.1f}°{mark}"
        yield "Share of the ascent:"
        for name, share in self.largest_shares(_MOST_LEAVES_PRINTED):
            yield f"{share:10.1%}  {name}"


def _changes_by(change: float) -> str:
    return f"the ascent changes the gradient by {change:.1%} of its length"


def probe(
    loss_fn: Callable[..., Any],
    params: Any,
    *args: Any,
    rho: radius.Radius = pure.DEFAULT_RHO,
    radii: Sequence[float] | None = None,
    method: optax.GradientTransformation | None = None,
    batch_argnums: BatchArgnums = None,
    wrt: Any = None,
    **kwargs: Any,
) -> Probe:
    """Says whether a radius does anything to this model, by trying it and others on one batch.

    The answer holds for these parameters. A radius does more as the gradient shrinks, so ask at a
    checkpoint from the middle of training too. Call it outside `jax.jit`. It compiles one SAM
    step, and takes it once for each radius.

    Args:
        loss_fn: Called as `loss_fn(params, *args, **kwargs)`, and traced as by `jax.jit`. Returns
            a scalar loss or `(loss, aux)`.
        params: Any pytree, or an NNX model, which is left unchanged.
        *args: The other arguments of `loss_fn`, with a batch of the size that you train on.
        rho: The radius to judge. `"auto"` or `auto_rho(strength)` means the report's `auto_radius`.
        radii: The radii to try beside `rho`. By default, steps of 1, 2, 5, 10 from a radius that
            does almost nothing to one that does harm.
        method: A method to try in place of SAM, such as `asam(0.5)`, from its first state. It
            brings its own radius and options.
        batch_argnums: As for `sam_value_and_grad`.
        wrt: For an NNX model, the variables that are trained. `None` means `nnx.Param`.
        **kwargs: SAM's `Options`, such as `m` and `mask`. Any other goes to `loss_fn`.

    Returns:
        A `Probe`. Print it, or draw it with `optax_sam.plot.probe`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax_sam
        >>> report = optax_sam.probe(lambda w: w @ w, jnp.ones(4), rho=0.05)
        >>> print(report.verdict, f"{report.change[report.radii == 0.05][0]:.3f}")
        does almost nothing 0.025
    """
    options: Any = {name: kwargs.pop(name) for name in Options.__annotations__ if name in kwargs}
    recipe = pure.given_method(rho, method, options)
    settings = recipe.settings(loss_fn, has_aux=None, batch_argnums=batch_argnums)
    asked, strength = _radius_and_strength(recipe)
    given_radii = None if radii is None else _checked(radii)
    call = flat_loss.call_of("probe", loss_fn, models.split(params, wrt, warns=True), args, kwargs)

    # An accelerator's fast matrix products would pass for a change of the gradient.
    with jax.default_matmul_precision("highest"):
        ascents = Ascents(recipe, call, settings)
        if given_radii is None:
            _explore(ascents, asked or pure.DEFAULT_RHO, strength)
        for value in [*(given_radii or []), *([] if asked is None else [asked])]:
            ascents.change(value)
        shown = set(ascents.effects)
        auto_radius = _radius_for(ascents, strength)
        if asked is None:
            asked = _require_found(auto_radius, ascents, strength)
            ascents.change(asked)

    order = sorted(shown | {asked})
    rise, change, angle = np.transpose([ascents.effects[value][:3] for value in order])
    return Probe(
        rho=asked,
        loss=ascents.loss,
        radii=np.array(order),
        rise=rise,
        change=change,
        angle=angle,
        shares=_shares(ascents.effects, asked),
        auto_radius=auto_radius,
    )


def _radius_and_strength(recipe: Method) -> tuple[float | None, float]:
    if recipe.from_history:
        raise ValueError(
            "method ascends along earlier steps' gradients, as momentum_sam does, and one batch "
            "shows none. Leave method out to probe SAM, or read get_info(state) during a run."
        )
    rule = recipe.rule
    if rule.reads_validation:
        raise ValueError(
            'rho is "validation", which follows a whole run, and probe sees one batch. Pass a '
            "number, or read get_steering(state) during the run."
        )
    name, value = "strength" if rule.adapts else "rho", rule.value
    if callable(value):
        raise TypeError(
            f"{name} is a schedule, but probe counts no steps. Pass its value, as in "
            f"{name}=schedule(step)."
        )
    return (None, float(value)) if rule.adapts else (float(value), radius.DEFAULT_STRENGTH)


def _checked(radii: Any) -> list[float]:
    example = "radii=[0.01, 0.1, 1.0]"
    if np.ndim(radii) != 1:
        raise TypeError(
            f"radii must be a list of numbers, got {checks.describe(radii)}. Try {example}."
        )
    for index, value in enumerate(radii):
        checks.number(f"radii[{index}]", value, example)
    return [float(value) for value in radii]


def _explore(ascents: Ascents, start: float, strength: float) -> None:
    """Tries round radii on both sides of `start`, until the change has left the useful range."""
    low, high = (math.floor(math.log10(x)) for x in sorted([start, pure.DEFAULT_RHO]))
    decades = range(low - _DECADES, high + _DECADES + 1)
    grid = [float(f"{digit}e{decade}") for decade in decades for digit in (1, 2, 5)]
    others = [x for x in grid if not math.isclose(x, start, rel_tol=0.01)]
    for rho in (x for x in reversed(others) if x < start):
        if ascents.change(rho) < min(WEAK_CHANGE, strength or math.inf) / 4:
            break
    for rho in (x for x in others if x > start):
        if not ascents.change(rho) < 1.5 * max(HARMFUL_CHANGE, strength):
            break


def _radius_for(ascents: Ascents, strength: float) -> float | None:
    """The least radius whose change reaches `strength`, or None if no tried radii bracket it."""
    if not strength:
        return 0.0
    for low, high in itertools.pairwise(sorted(ascents.effects)):
        if ascents.change(low) < strength <= ascents.change(high):
            break
    else:
        return None
    for _ in range(_REFINEMENTS):
        below, above = ascents.change(low), ascents.change(high)
        # Where the step is not finite at `high`, there is no slope to follow.
        share = (strength - below) / (above - below) if math.isfinite(above) else 0.5
        rho = low + (high - low) * share
        if abs(ascents.change(rho) - strength) <= _CLOSE_ENOUGH * strength:
            return rho
        low, high = (rho, high) if ascents.change(rho) < strength else (low, rho)
    return rho if math.isfinite(ascents.change(high)) else None


def _require_found(auto_radius: float | None, ascents: Ascents, strength: float) -> float:
    if auto_radius is None:
        changes = [effect.change for effect in ascents.effects.values()]
        raise ValueError(
            f"rho is automatic, but the change of the gradient does not cross its strength of "
            f"{strength:g} at the radii tried: it runs from {min(changes, default=0):.3g} to "
            f"{max(changes, default=0):.3g}. Pass other radii, or a number as rho to see each."
        )
    return auto_radius


def _shares(effects: dict[float, Effect], rho: float) -> dict[str, float]:
    """The leaves' shares at the radius nearest `rho` with slopes. A non-finite step has none."""
    for nearest in sorted(effects, key=lambda other: abs(other - rho)):
        slopes = effects[nearest].slopes
        if total := sum(slopes.values()):
            return {path: slope / total for path, slope in slopes.items()}
    return effects[rho].slopes
