"""The result of `diagnose`, and how it prints."""

import dataclasses
import textwrap
from collections.abc import Iterator
from typing import Literal

Reason = Literal["unused", "closure", "stop_gradient", "integer operation", "custom derivative"]

_ADVICE: dict[Reason, str] = {
    "unused": (
        "The loss never reads these. Look for a layer that is not called or whose result is "
        "dropped, and for parameters read from a closure instead of the first argument."
    ),
    "closure": (
        "The loss reads these from a closure, where they are constants. Use the parameters in "
        "its first argument, not an outer variable such as state.params or model."
    ),
    "stop_gradient": (
        "These reach the loss only through jax.lax.stop_gradient. Remove it or, if they are "
        "meant to be frozen, pass them in another argument."
    ),
    "integer operation": (
        "These reach the loss only through argmax, a comparison, rounding or a cast to integers. "
        "Use a smooth stand-in, such as softmax, or a straight-through estimator."
    ),
    "custom derivative": (
        "A derivative rule gives these no gradient. Look for a custom_jvp that ignores a "
        "tangent, or a custom_vjp that returns None or zeros."
    ),
}
_ZERO_ADVICE = (
    "These are connected, but their gradient is all zero here. Look for dead ReLUs, saturated "
    "activations, a branch not taken, or two factors that both start at zero."
)
_NON_FINITE_ADVICE = (
    "Their gradient holds NaN or infinity. Look for such values in the inputs, for overflow, and "
    "for log, sqrt, a norm or a division at zero, even in the unused branch of jnp.where. "
    "jax.debug_nans(True) finds the operation."
)
_MOST_PATHS_PRINTED = 12


def listed(paths: list[str]) -> str:
    """Names the first three leaves and counts the rest, for use in a sentence."""
    more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
    return ", ".join(f"params{path}" for path in paths[:3]) + more


@dataclasses.dataclass(kw_only=True, repr=False)
class Diagnosis:
    """What `diagnose` found. Print it for advice on each finding.

    Leaves are named by their paths, as `jax.tree_util.keystr` spells them. A leaf is in at most
    one of `disconnected`, `zero` and `non_finite`.

    Attributes:
        reasons: For each disconnected leaf, one of `"unused"`, `"closure"`, `"stop_gradient"`,
            `"integer operation"` and `"custom derivative"`.
        zero: Leaves that are connected, but whose gradient is exactly zero on this batch. Those
            that only wait for a factor that starts at zero, as in LoRA, are in `notes` instead.
        non_finite: Leaves whose gradient holds NaN or infinity.
        warnings: Other faults, each with its remedy.
        notes: What is worth knowing but is no fault, such as that the functions which split the
            batch would refuse this call. They have no bearing on `ok`.
        skipped: What was not checked, and why.
        incomplete: Whether a check was skipped that other arguments would allow: the
            optimizer's trial steps need a gradient that is finite and not zero.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax_sam
        >>> report = optax_sam.diagnose(lambda p: jnp.sqrt(p["a"]), {"a": 0.0})
        >>> report.ok, report.non_finite
        (False, ["['a']"])
    """

    reasons: dict[str, Reason] = dataclasses.field(default_factory=dict)
    zero: list[str] = dataclasses.field(default_factory=list)
    non_finite: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    skipped: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    incomplete: bool = False

    @property
    def disconnected(self) -> list[str]:
        """Leaves on which the loss cannot depend through any differentiable path."""
        return list(self.reasons)

    @property
    def ok(self) -> bool:
        """Whether there is no faulty leaf and no warning, and the report is not `incomplete`."""
        return not (self._has_faults or self.incomplete)

    @property
    def _has_faults(self) -> bool:
        return bool(self.reasons or self.zero or self.non_finite or self.warnings)

    def __bool__(self) -> bool:
        raise TypeError("A Diagnosis is neither true nor false. Test report.ok instead.")

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _headline(self) -> str:
        if self._has_faults:
            return "not ok"
        if self.incomplete:
            return "incomplete, since not everything could be checked"
        if self.skipped:
            return "no fault found, but not everything was checked"
        return "ok, with notes" if self.notes else "ok"

    def _lines(self) -> Iterator[str]:
        yield f"Diagnosis: {self._headline()}"
        for reason, advice in _ADVICE.items():
            paths = [path for path, found in self.reasons.items() if found == reason]
            yield from _section(f"Disconnected ({reason})", paths, advice)
        yield from _section("Zero gradient", self.zero, _ZERO_ADVICE)
        yield from _section("Non-finite gradient", self.non_finite, _NON_FINITE_ADVICE)
        sections = {"Warning": self.warnings, "Note": self.notes, "Not checked": self.skipped}
        for title, texts in sections.items():
            for text in texts:
                yield f"{title}:\n{paragraph(text)}"


def _section(title: str, paths: list[str], advice: str) -> Iterator[str]:
    if paths:
        yield f"{title}:"
        yield from (f"    params{path}" for path in paths[:_MOST_PATHS_PRINTED])
        if len(paths) > _MOST_PATHS_PRINTED:
            yield f"    and {len(paths) - _MOST_PATHS_PRINTED} more"
        yield paragraph(advice)


def paragraph(text: str) -> str:
    lines = textwrap.wrap(text, 86, break_long_words=False, break_on_hyphens=False)
    return textwrap.indent("\n".join(lines), "  ")
