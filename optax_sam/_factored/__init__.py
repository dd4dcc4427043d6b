"""Runs a function on many small pieces of a batch without building its large matrices.

One piece's gradient for a matrix is a product of two thin factors. The engine traces any
function of one piece and reruns it with such products left unmultiplied. It knows nothing of
what the function computes.
"""

from optax_sam._factored.lazy import Lazy, bytes_per_piece, is_lazy
from optax_sam._factored.plan import Plan, make_plan
from optax_sam._factored.reductions import (
    drop_pieces,
    gram,
    gram_pays,
    moments,
    moments_pay,
    pair_bytes,
    subtract_rows,
    weighted_sum,
)

__all__ = [
    "Lazy",
    "Plan",
    "bytes_per_piece",
    "drop_pieces",
    "gram",
    "gram_pays",
    "is_lazy",
    "make_plan",
    "moments",
    "moments_pay",
    "pair_bytes",
    "subtract_rows",
    "weighted_sum",
]
