"""Which training examples made the model do this?

Each function takes the ordinary loss, the trained parameters and the training batches, and
estimates from per-example gradients what would change had an example been left out.
`through_training` starts from the first parameters instead, and differentiates the whole run.
"""

from optax_sam.attribution._fisher import Fisher, fisher
from optax_sam.attribution._index import Index, index
from optax_sam.attribution._influence import (
    datamodeling_score,
    influence,
    self_influence,
    token_influence,
)
from optax_sam.attribution._training import TrainingRun, through_training

__all__ = [
    "Fisher",
    "Index",
    "TrainingRun",
    "datamodeling_score",
    "fisher",
    "index",
    "influence",
    "self_influence",
    "through_training",
    "token_influence",
]
