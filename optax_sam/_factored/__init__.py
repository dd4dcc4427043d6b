"""Runs a function on many small pieces of a batch without building its large matrices.

One piece's gradient for a matrix is a product of two thin factors. The engine traces any
function of one piece and reruns it with such products left unmultiplied. It knows nothing of
what the function computes.
"""

from optax_sam._factored.clipping import clipped_sum
from optax_sam._factored.grams import gram, gram_pays, pair_bytes, subtract_rows
from optax_sam._factored.lazy import Lazy, bytes_per_piece, is_lazy
from optax_sam._factored.norms import needs_dense as norm_needs_dense
from optax_sam._factored.plan import Plan, make_plan
from optax_sam._factored.reductions import drop_pieces, weighted_sum
from optax_sam._factored.variances import moments, moments_pay

__all__ = [
    "Lazy",
    "Plan",
    "bytes_per_piece",
    "clipped_sum",
    "drop_pieces",
    "gram",
    "gram_pays",
    "is_lazy",
    "make_plan",
    "moments",
    "moments_pay",
    "norm_needs_dense",
    "pair_bytes",
    "subtract_rows",
    "weighted_sum",
]
