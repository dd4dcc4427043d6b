"""Runs a function on many examples without building a copy of each large matrix for each.

One example's gradient for a matrix is a product of two thin factors. The engine traces any
function of one example and reruns it with such products left unmultiplied. It knows nothing of
what the function computes, so a group of examples that share a gradient counts as one example.
"""

from optax_sam._factored.fusion import fused
from optax_sam._factored.grams import (
    for_gram,
    gram,
    gram_objection,
    pair_bytes,
    pair_operations,
    subtract_rows,
)
from optax_sam._factored.interpreter import Form
from optax_sam._factored.lazy import Lazy, bytes_per_example, is_lazy, leaf_axes
from optax_sam._factored.norms import needs_dense as norm_needs_dense
from optax_sam._factored.plan import Plan, make_plan
from optax_sam._factored.reductions import (
    can_doubt,
    clipped_sum,
    drop_examples,
    moments,
    moments_objection,
    take,
    weighted_sum,
)

__all__ = [
    "Form",
    "Lazy",
    "Plan",
    "bytes_per_example",
    "can_doubt",
    "clipped_sum",
    "drop_examples",
    "for_gram",
    "fused",
    "gram",
    "gram_objection",
    "is_lazy",
    "leaf_axes",
    "make_plan",
    "moments",
    "moments_objection",
    "norm_needs_dense",
    "pair_bytes",
    "pair_operations",
    "subtract_rows",
    "take",
    "weighted_sum",
]
