"""What a method of the SAM family is made of."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from optax_sam._base import checks, leaves
from optax_sam._base.trees import PyTree
from optax_sam._step import formula, radius, rounding
from optax_sam._step.options import Options, check_p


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
    check_p(p)
    return optax.stateless(lambda direction, _: formula.eps_hat(direction, p=p))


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
    """The state of a method's parts."""

    perturbation_state: PyTree
    combination_state: PyTree


@dataclasses.dataclass(eq=False)
class Method:
    rho: Any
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
        links = {"direction": self.direction, "geometry(p)": self.geometry(self.options["p"])}
        for name, link in links.items():
            if not isinstance(link, optax.GradientTransformation):
                raise TypeError(
                    f"{name} must be an Optax transformation, got {checks.describe(link)}. Wrap a "
                    "function of (direction, params) in optax.stateless."
                )
        return optax.chain(*links.values())

    @property
    def is_automatic(self) -> bool:
        return isinstance(self.rho, radius.AutoRho)

    @property
    def has_round_ball(self) -> bool:
        """Whether the perturbation's Euclidean length is known to be the radius."""
        p = self.options["p"]
        return self.geometry is ball and not checks.is_traced(p) and bool(p == 2)

    @property
    def cuts_batch(self) -> bool:
        """Whether the batch, or a device's share of it, is cut into pieces."""
        return any(map(self.options.get, ("m", "microbatch_size", "ascent_stride")))

    @property
    def needs_batch(self) -> bool:
        """Whether the gradient that a step needs is not simply `jax.grad` of the loss."""
        on_devices = self.options["axis_name"] not in (None, (), [])
        return self.cuts_batch or on_devices or self.options["example_weights"] is not None

    @property
    def most_groups_at_once(self) -> int | None:
        m, microbatch_size = self.options["m"], self.options["microbatch_size"]
        return None if microbatch_size is None or m is None else max(1, microbatch_size // m)

    def with_p(self, p: float) -> "Method":
        return dataclasses.replace(self, options={**self.options, "p": p})

    def chosen(self, params: PyTree) -> PyTree:
        return leaves.select(params, self.options["mask"])

    def init(self, params: PyTree) -> Memory:
        # `optax.tree.map_params` finds copies of the parameters by passing a tree without leaves.
        chosen = self.chosen(params) if jax.tree.leaves(params) else params
        return Memory(
            self.perturbation.init(chosen), self.combination.init(leaves.trainable(params))
        )

    def warn_of_rounding(self, params: PyTree) -> None:
        coarse = rounding.coarse_leaves(self.chosen(params))
        if coarse and not self.has_warned:
            self.has_warned = True
            path, dtype = coarse[0]
            warnings.warn(
                f"params{path} is {dtype}, so params + eps may be rounded at random. That keeps "
                "the ascent on average, but adds noise that can be longer than it. For the exact "
                f"ascent, keep the parameters in float32, and compute in {dtype} inside the loss.",
                stacklevel=2,
            )
