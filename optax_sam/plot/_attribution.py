"""Pictures of attribution: the examples that matter most, and the tokens that do."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.patches import Rectangle
from matplotlib.text import Text

from optax_sam._base import checks
from optax_sam.plot._axes import given_or_new, note_missing

_COLORS = "RdBu"  # Blue is a positive score, which helps; red hurts.
_LABEL_LENGTH = 60


class _Token(Text):
    """Text whose characters are each one unit wide, whatever size the axes end up with."""

    def draw(self, renderer: Any) -> None:
        (left, _), (right, _) = self.get_transform().transform([(0, 0), (1, 0)])
        # A monospaced character takes about 0.62 of the font's size.
        self.set_fontsize(max((right - left) / renderer.points_to_pixels(1.0) / 0.62, 1))
        super().draw(renderer)


def _visible(text: str) -> str:
    return text.replace("\n", "↵").replace("\t", "→")


def influence(
    scores: Any,
    ax: Axes | None = None,
    *,
    labels: Sequence[Any] | None = None,
    images: Any = None,
    count: int = 5,
) -> Axes:
    """Draws a bar for each of the examples that help a query most, and that hurt it most.

    Args:
        scores: One query's `(examples,)` scores, a column of `attribution.influence`.
        ax: Where to draw. By default a new figure.
        labels: What to call each example, such as its text. By default its number.
        images: An image of each example, to show beside its bar.
        count: How many to show at each end.

    Returns:
        The axes.

    Examples:
        >>> from optax_sam import plot
        >>> ax = plot.influence([0.1, -2.0, 3.0], labels=["a", "b", "c"], count=1)
        >>> [label.get_text() for label in ax.get_yticklabels()]
        ['c', 'b']
    """
    checks.static_count("count", count, "count=5")
    scores = np.asarray(scores, float)
    known = np.where(np.isfinite(scores), scores, 0)
    if scores.ndim != 1 or not known.any():
        raise ValueError(
            f"scores must be a vector with a finite entry other than 0, got "
            f"{checks.describe(scores)}. Pass one query's column, as in scores[:, 0]."
        )
    for name, given in (("labels", labels), ("images", images)):
        if given is not None and len(given) != len(scores):
            raise ValueError(
                f"{name} has {len(given)} entries, but scores has {len(scores)}. Give one for "
                "each example."
            )
    order = np.argsort(-known, kind="stable")
    shown = [*order[known[order] > 0][:count], *order[known[order] < 0][-count:]]
    names = [_visible(str(i if labels is None else labels[i])) for i in shown]
    names = [x if len(x) <= _LABEL_LENGTH else x[: _LABEL_LENGTH - 1] + "…" for x in names]

    ax = given_or_new(ax)
    colors = plt.get_cmap(_COLORS)(np.where(known[shown] > 0, 0.85, 0.15))
    ax.barh(range(len(shown)), known[shown], color=colors)
    ax.axvline(0, color=plt.rcParams["text.color"], linewidth=0.8)
    ax.set_yticks(range(len(shown)), names, parse_math=False)
    ax.set(ylim=(len(shown) - 0.5, -0.5), xlabel="Rise of the measure without the example")
    if images is not None:
        low, high = ax.get_xlim()
        ax.set_xlim(low - 0.25 * (high - low), high)
        for row, i in enumerate(shown):
            inset = ax.inset_axes((0.01, row - 0.45, 0.18, 0.9), transform=ax.get_yaxis_transform())
            inset.imshow(np.asarray(images[i]), cmap="gray_r")
            inset.set_axis_off()
    note_missing(ax, ~np.isfinite(scores), "scores are not finite")
    return ax


def token_influence(
    tokens: Sequence[Sequence[str]], shares: Any, ax: Axes | None = None, *, width: int = 72
) -> Axes:
    """Writes out texts with each token shaded by its share: blue if it helps, red if it hurts.

    Args:
        tokens: For each text, its tokens as strings. Padding may be left off the end.
        shares: One query's `(texts, tokens)` shares, from `attribution.token_influence`.
        ax: Where to draw. By default a new figure.
        width: The characters in a line.

    Returns:
        The axes.

    Examples:
        >>> from optax_sam import plot
        >>> ax = plot.token_influence([["It", " is", " blue"]], [[0.0, -0.1, 2.0]])
        >>> len(ax.patches)
        3
    """
    checks.static_count("width", width, "width=72")
    shares = np.asarray(shares, float)
    lengths = [-1 if isinstance(row, str) else len(row) for row in tokens]
    fits = shares.ndim == 2 and len(lengths) == len(shares) and any(lengths)
    if not (fits and all(0 <= length <= shares.shape[1] for length in lengths)):
        raise ValueError(
            f"tokens must hold a list of strings for each row of shares, and no longer than it, "
            f"got {checks.describe(tokens)} and shares of shape {shares.shape}. Pass one query's "
            "shares, as in shares[..., 0]."
        )
    drawn = np.concatenate([row[:length] for row, length in zip(shares, lengths, strict=True)])
    norm = CenteredNorm(halfrange=np.abs(drawn[np.isfinite(drawn)]).max(initial=0) or 1)
    ax, line = given_or_new(ax), 0.0
    for row, values in zip(tokens, shares, strict=True):
        column = 0
        for token, value in zip(map(_visible, map(str, row)), values, strict=False):
            if column and column + len(token) > width:
                column, line = 0, line + 1
            color = plt.get_cmap(_COLORS)(float(norm(value))) if np.isfinite(value) else "0.6"
            ax.add_patch(Rectangle((column, line), len(token), 0.9, color=color, linewidth=0))
            ink = "white" if abs(norm(value) - 0.5) > 0.3 else "black"
            text = _Token(column + len(token) / 2, line + 0.45, token, color=ink, parse_math=False)
            text.set(ha="center", va="center", family="monospace", in_layout=False)
            ax.add_artist(text)
            column += len(token)
        line += 1.3
    ax.set(xlim=(0, width), ylim=(line, 0), aspect=2.6, anchor="N")
    ax.set_axis_off()
    note_missing(ax, ~np.isfinite(drawn), "shares are not finite")
    return ax
