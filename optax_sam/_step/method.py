"""A method of the SAM family: its radius, its options, and the blocks that it is built from."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from optax_sam._base import checks, leaves, trees
from optax_sam._base.trees import PyTree
from optax_sam._loss.settings import Settings
from optax_sam._step import formula, radius, rounding
from optax_sam._step.options import Options, complete, settings_fields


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
    formula.check_p(p)
    # `eps_hat` takes a gradient as `jax.grad` returns it, which is the direction's conjugate.
    return optax.stateless(lambda direction, _: formula.eps_hat(trees.conj(direction), 1.0, p=p))


class Combination(NamedTuple):
    """A way to combine the two gradients that remembers something from step to step.

    Attributes:
        init: Maps the parameters to the first state.
        update: Maps `(first, second, state)` to `(gradient, state)`.
        on_skipped: Maps `(first, state)` to the gradient of a step that skips the second pass.

    Examples:
        >>> import optax_sam
        >>> from optax_sam import parts
        >>> reuse_difference = parts.Combination(
        ...     init=lambda params: parts.scale(0.0, params),
        ...     update=lambda first, second, state: (second, parts.add(second, first, -1.0)),
        ...     on_skipped=lambda first, state: parts.add(first, state),
        ... )
        >>> tx = parts.sharpness_aware(0.05, combine=reuse_difference, when=parts.every(5))
    """

    init: Callable[[PyTree], PyTree]
    update: Callable[[PyTree, PyTree, PyTree], tuple[PyTree, PyTree]]
    on_skipped: Callable[[PyTree, PyTree], PyTree]


class Memory(NamedTuple):
    """The state of a method's blocks."""

    perturbation_state: PyTree
    combination_state: PyTree


# Plain SAM ascends along the gradient, and descends along the second gradient alone.
_GRADIENT = optax.identity()
_SECOND_GRADIENT = Combination(
    lambda _: (), lambda first, second, _: (second, ()), lambda first, _: first
)
# Without a first gradient of the whole batch, measuring the ascent takes a pass of its own. So a
# method that ascends along its history, or on a stride, measures only once in this many steps.
_HISTORY_PERIOD, _STRIDE_PERIOD = 10, 4


@dataclasses.dataclass(eq=False)
class Method:
    """The checked arguments of `parts.sharpness_aware`."""

    rule: radius.Rule
    direction: optax.GradientTransformation
    geometry: Callable[[Any], optax.GradientTransformation]
    combination: Combination
    when: Callable[[jax.Array], Any] | None
    from_history: bool
    options: Options
    has_warned: bool = False

    @functools.cached_property
    def perturbation(self) -> optax.GradientTransformationExtraArgs:
        """The transformation from the gradient to the perturbation at radius 1."""
        blocks = {"direction": self.direction, "geometry(p)": self.geometry(self.options["p"])}
        for name, block in blocks.items():
            if not isinstance(block, optax.GradientTransformation):
                raise TypeError(
                    f"{name} must be an Optax transformation, got {checks.describe(block)}. Wrap a "
                    "function of (direction, params) in optax.stateless."
                )
        return optax.chain(*blocks.values())

    @property
    def stride(self) -> int | None:
        return None if self.options["ascent_stride"] == 1 else self.options["ascent_stride"]

    @property
    def combines(self) -> bool:
        """Whether the step's result uses the first gradient as well as the second."""
        return self.combination is not _SECOND_GRADIENT

    def measures(self, step: jax.Array) -> tuple[Any, int]:
        """Returns whether this step measures the ascent's response, and the period in steps."""
        if self.from_history:
            return (step + 1) % _HISTORY_PERIOD == 0, _HISTORY_PERIOD
        return (step % _STRIDE_PERIOD == 0, _STRIDE_PERIOD) if self.stride else (True, 1)

    def settings(self, loss_fn: Any, **of_function: Any) -> Settings:
        """The `Settings` of a public function: its own options and this method's."""
        return Settings.of(loss_fn, **settings_fields(self.options), **of_function)

    @property
    def has_round_ball(self) -> bool:
        """Whether the perturbation's Euclidean length is known to be the radius."""
        return self.geometry is ball and formula.is_euclidean(self.options["p"])

    @property
    def is_plain(self) -> bool:
        """Whether an ascent is the formula as it stands: `eps_hat`, once, on the whole batch."""
        has_blocks = self.direction is not _GRADIENT or self.combines or not self.has_round_ball
        has_options = self.options["mask"] is not None or self.options["second_order"]
        return not (has_blocks or has_options or self.cuts_batch)

    @property
    def cuts_batch(self) -> bool:
        """Whether the batch, or a device's share of it, is cut into parts."""
        return any(map(self.options.get, ("m", "microbatch_size", "ascent_stride")))

    @property
    def needs_batch(self) -> bool:
        """Whether the gradient that a step needs is not simply `jax.grad` of the loss."""
        on_devices = self.options["axis_name"] not in (None, (), [])
        return self.cuts_batch or on_devices or self.options["example_weights"] is not None

    def with_p(self, p: float) -> "Method":
        return dataclasses.replace(self, options={**self.options, "p": p})

    def chosen(self, params: PyTree) -> PyTree:
        """The leaves that are perturbed."""
        return leaves.select(params, self.options["mask"])

    def init(self, params: PyTree) -> Memory:
        # `optax.tree.map_params` finds copies of the parameters by passing a tree without leaves.
        chosen = self.chosen(params) if jax.tree.leaves(params) else params
        return Memory(self.perturbation.init(chosen), self.combination.init(descending(params)))

    def warn_of_rounding(self, params: PyTree) -> None:
        coarse = rounding.coarse_leaves(self.chosen(params))
        if coarse and not self.has_warned:
            self.has_warned = True
            path, dtype = coarse[0]
            warnings.warn(
                f"params{path} is {dtype}, so params + eps is rounded at random. That keeps "
                "the ascent on average, but adds noise that can be longer than it. For the exact "
                f"ascent, keep the parameters in float32, and compute in {dtype} inside the loss.",
                stacklevel=2,
            )


def descending(params: PyTree) -> PyTree:
    """The trainable leaves, without float8 scales, whose "gradient" is their next value."""
    return leaves.without_scales(leaves.trainable(params))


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
    """The method that `parts.sharpness_aware` describes, checked. With the defaults, it is SAM."""
    options, rule = complete(options), radius.rule_of(rho)
    checks.function("geometry", geometry, "geometry=lambda p: my_transformation")
    checks.flag("from_history", from_history)
    if when is not None:
        checks.function("when", when, "when=parts.every(5)")
    if from_history:
        _check_history(direction, options, combine=combine, when=when)
    combination = combine or _SECOND_GRADIENT
    if combine is not None and not isinstance(combine, Combination):
        checks.function("combine", combine, "combine=parts.interpolate(0.8)")
        combination = _SECOND_GRADIENT._replace(update=lambda a, b, _: (combine(a, b), ()))
    direction = _GRADIENT if direction is None else direction
    method = Method(rule, direction, geometry, combination, when, from_history, options)
    _ = method.perturbation  # Checks the blocks now, not in the first step.
    return method


def _check_history(direction: Any, options: Options, **blocks: Any) -> None:
    if direction is None:
        raise ValueError(
            "from_history=True needs a direction that remembers earlier steps, got None. Try "
            "direction=parts.momentum(0.9)."
        )
    conflicts = {name: options.get(name) or None for name in ("m", "ascent_stride", "second_order")}
    for name, value in (conflicts | blocks).items():
        if value is not None:
            raise ValueError(
                f"{name}={checks.describe(value)} makes no sense for a method that ascends along "
                "earlier steps' gradients, such as momentum_sam: it takes no first gradient, so "
                f"its perturbation does not depend on this batch. Leave {name} out."
            )
