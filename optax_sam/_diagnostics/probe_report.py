"""The result of `probe`, and how it prints."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

import numpy as np

from optax_sam._diagnostics.report import paragraph

WEAK_CHANGE = 0.1
# Up to this change, the two gradients cannot point apart, so the step descends the loss.
HARMFUL_CHANGE = 1.0
_MOST_LEAVES_PRINTED = 6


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
            `auto_rho` that was given. `None` if the radii do not reach to both sides of it.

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
