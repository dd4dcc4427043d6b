"""SAM and per-example gradients for Flax NNX models.

Every function takes `wrt`, a filter for the variables that are trained; `None` is `nnx.Param`,
with a warning if the model has LoRA adapters. Each example, group or microbatch gets a dropout mask
of its own, and random streams advance once a call. The per-example functions leave BatchNorm
statistics as they are.
"""

from optax_sam._base import checks

with checks.needs_extra("optax_sam.nnx", "flax"):
    from optax_sam.nnx._as_loss import stateful_loss
    from optax_sam.nnx._per_example import (
        clipped_grad_sum,
        per_example_cross_gram,
        per_example_grad,
        per_example_grad_moments,
        per_example_grad_norms,
        per_example_gram,
        per_example_map,
        per_example_sam_grad,
    )
    from optax_sam.nnx._sam import (
        sam_grad,
        sam_value_and_grad,
        stateful_value_and_grad,
        value_and_grad_with_fn,
    )

__all__ = [
    "clipped_grad_sum",
    "per_example_cross_gram",
    "per_example_grad",
    "per_example_grad_moments",
    "per_example_grad_norms",
    "per_example_gram",
    "per_example_map",
    "per_example_sam_grad",
    "sam_grad",
    "sam_value_and_grad",
    "stateful_loss",
    "stateful_value_and_grad",
    "value_and_grad_with_fn",
]
