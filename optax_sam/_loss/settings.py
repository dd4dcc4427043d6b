"""The one record of the options that say how a call's batch is found, cut and put together."""

import dataclasses
import typing
from collections.abc import Callable
from typing import Any, Literal, ParamSpec, TypeVar

import jax

from optax_sam._base import checks, keywords
from optax_sam._base.devices import AxisName
from optax_sam._base.trees import PyTree
from optax_sam._loss.batch import WEIGHTS_EXAMPLE, ExampleWeights
from optax_sam._loss.call import BatchArgnums, check_batch_argnums

_P = ParamSpec("_P")
_R = TypeVar("_R")

Reduction = Literal["mean", "sum"] | None
AuxReduce = PyTree
AUX_MODES = ("mean", "sum", "concat", "state")
AUX_FIX = (
    "Pass aux_reduce='sum' for counts, 'concat' for per-example values, 'state' for a model's "
    "state, or a tree such as aux_reduce={'logits': 'concat', 'stats': 'mean'}."
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The options, with their defaults. Making one checks them."""

    has_aux: bool | None = False  # None allows aux, and drops it.
    batch_argnums: BatchArgnums = None
    microbatch_size: int | None = None
    reduction: Reduction = None
    example_weights: ExampleWeights = None
    keep_batch_dim: bool = True
    axis_name: AxisName = None
    factored: bool = True
    aux_reduce: AuxReduce = None
    # Multiplies the loss in each backward pass. Gradients come back unscaled, in float32 at least.
    loss_scale: Any = None
    in_chain: bool = False  # Whether the loss is the `value_fn` of an Optax update.

    def __post_init__(self) -> None:
        checks.flag("has_aux", False if self.has_aux is None else self.has_aux)
        checks.flag("keep_batch_dim", self.keep_batch_dim)
        checks.flag("factored", self.factored)
        check_batch_argnums(self.batch_argnums)
        if self.microbatch_size is not None:
            checks.static_count("microbatch_size", self.microbatch_size, "microbatch_size=8")
        if self.example_weights is not None:
            injected = "under optax.inject_hyperparams, pass static_args=('example_weights',)"
            checks.function(
                "example_weights", self.example_weights, f"{WEIGHTS_EXAMPLE}; {injected}"
            )
        is_named = isinstance(self.reduction, str) and self.reduction in ("mean", "sum")
        if not (is_named or self.reduction is None):
            raise ValueError(
                f'reduction must be None, "mean" or "sum", got {self.reduction!r}. Leave it out to '
                "have the library read it from the loss."
            )
        for mode in jax.tree.leaves(self.aux_reduce):
            if not (isinstance(mode, str) and mode in AUX_MODES):
                raise ValueError(f"aux_reduce must hold only {AUX_MODES}, got {mode!r}. {AUX_FIX}")
        if self.aux_reduce is not None and not self.has_aux:
            raise ValueError(
                f"aux_reduce={self.aux_reduce!r} has no aux to reduce. Pass has_aux=True."
            )
        if self.loss_scale is not None:
            example = "loss_scale=dynamic_scale.scale"
            checks.number("loss_scale", self.loss_scale, example, open_low=True)

    @classmethod
    def of(cls, loss_fn: Any, **options: Any) -> "Settings":
        """The settings of a public function, whose `loss_fn` is checked too."""
        checks.function("loss_fn", loss_fn, "loss_fn=lambda params, batch: ...")
        return cls(**options)

    @property
    def loss_name(self) -> str:
        return "value_fn" if self.in_chain else "loss_fn"


def takes_settings(fn: Callable[_P, _R]) -> Callable[_P, _R]:
    """Spells out `**options: Unpack[...]`, with the defaults of `Settings` or else `None`."""
    (declared,) = typing.get_args(fn.__annotations__["options"])
    return keywords.spell_out(fn, {x: getattr(Settings, x, None) for x in declared.__annotations__})
