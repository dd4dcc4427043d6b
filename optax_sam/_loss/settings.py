"""What the user has said about a loss, for SAM and for the per-example functions alike."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax

from optax_sam._base import checks
from optax_sam._base.devices import AxisName
from optax_sam._base.trees import PyTree
from optax_sam._loss import weights
from optax_sam._loss.call import BatchArgnums, check_batch_argnums

Reduction = Literal["mean", "sum"] | None
AuxReduce = PyTree
AUX_MODES = ("mean", "sum", "concat", "state")
AUX_FIX = (
    "Pass aux_reduce='sum' for counts, 'concat' for per-example values, 'state' for a model's "
    "state, or a tree such as aux_reduce={'logits': 'concat', 'stats': 'mean'}."
)


@dataclasses.dataclass(frozen=True)
class Settings:
    name: str  # Of the public function, for messages.
    loss_fn: Callable[..., Any]
    has_aux: bool | None = False  # None allows aux, and drops it.
    batch_argnums: BatchArgnums = None
    microbatch_size: int | None = None
    example_weights: weights.ExampleWeights = None
    keep_batch_dim: bool = True
    axis_name: AxisName = None
    factored: bool = False
    aux_reduce: AuxReduce = None
    # Multiplies the loss in each backward pass. Gradients come back unscaled, in float32 at least.
    loss_scale: Any = None
    reduction: Reduction = None

    def __post_init__(self) -> None:
        checks.function("loss_fn", self.loss_fn, f"{self.name}(loss_fn)")
        checks.flag("has_aux", False if self.has_aux is None else self.has_aux)
        checks.flag("keep_batch_dim", self.keep_batch_dim)
        check_batch_argnums(self.batch_argnums)
        check_batching(self.microbatch_size, self.example_weights, self.factored)
        check_reduction(self.reduction)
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

    @property
    def in_chain(self) -> bool:
        return self.name == "update"

    @property
    def loss_name(self) -> str:
        return "value_fn" if self.in_chain else "loss_fn"


def check_batching(microbatch_size: Any, example_weights: Any, factored: Any) -> None:
    if microbatch_size is not None:
        checks.static_count("microbatch_size", microbatch_size, "microbatch_size=8")
    weights.check_function(example_weights)
    checks.flag("factored", factored)


def check_reduction(reduction: Any) -> None:
    if not (reduction is None or (isinstance(reduction, str) and reduction in ("mean", "sum"))):
        raise ValueError(
            f'reduction must be None, "mean" or "sum", got {reduction!r}. Leave it out to have '
            "the library read it from the loss."
        )
