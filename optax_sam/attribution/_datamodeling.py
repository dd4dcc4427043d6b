"""How well scores predict the results of retraining."""

from typing import Any

import numpy as np


def _centered_ranks(x: np.ndarray) -> np.ndarray:
    """Each column's ranks, with ties sharing their mean."""
    ranks = [
        np.searchsorted(ordered, column, "left") + np.searchsorted(ordered, column, "right")
        for column, ordered in zip(x.T, np.sort(x.T), strict=True)
    ]
    return (np.transpose(ranks) - len(x)) / 2


def datamodeling_score(scores: Any, subsets: Any, outcomes: Any) -> float:
    """The linear datamodeling score: 1 if scores order retrained models rightly, 0 by chance.

    A subset's predicted measure falls by the scores of its members. The result is Spearman's
    correlation between predictions and outcomes, averaged over the queries whose outcomes vary.

    Args:
        scores: An `(examples, queries)` array, as from `influence`.
        subsets: A boolean `(subsets, examples)` array, true where a model was trained on an
            example.
        outcomes: A `(subsets, queries)` array of the measure after training on each subset.

    Examples:
        >>> from optax_sam import attribution
        >>> scores, subsets = [[2.0], [-1.0]], [[True, False], [False, True], [True, True]]
        >>> attribution.datamodeling_score(scores, subsets, outcomes=[[0.1], [0.9], [0.4]])
        1.0

    References:
        Park et al., [TRAK: Attributing Model Behavior at Scale](https://arxiv.org/abs/2303.14186),
        2023.
    """
    scores, subsets, outcomes = (np.asarray(x, float) for x in (scores, subsets, outcomes))
    if not (
        scores.ndim == subsets.ndim == 2
        and subsets.shape[1] == len(scores)
        and outcomes.shape == (len(subsets), scores.shape[1])
    ):
        raise ValueError(
            "scores, subsets and outcomes must have the shapes (examples, queries), (subsets, "
            f"examples) and (subsets, queries), got {scores.shape}, {subsets.shape} and "
            f"{outcomes.shape}."
        )
    if not np.isin(subsets, (0, 1)).all():
        raise ValueError(
            f"subsets must be boolean, but has values from {subsets.min():g} to {subsets.max():g}. "
            "For a subset's example numbers, pass np.isin(np.arange(len(scores)), numbers)."
        )
    for name, x in (("scores", scores), ("outcomes", outcomes)):
        if missing := np.sum(~np.isfinite(x)):
            raise ValueError(
                f"{name} has {missing} entries that are not finite. Drop their rows or columns."
            )
    varies = (outcomes != outcomes[:1]).any(axis=0)
    if not varies.any():
        raise ValueError("outcomes is the same for every subset. Retrain on several subsets.")
    predicted, real = (_centered_ranks(x[:, varies]) for x in (-subsets @ scores, outcomes))
    spread = np.sqrt(np.sum(predicted**2, axis=0) * np.sum(real**2, axis=0))
    return float(np.mean(np.sum(predicted * real, axis=0) / np.where(spread > 0, spread, 1)))
