"""What the pictures of attribution show."""

import numpy as np
import pytest

from optax_sam import plot


def test_bars_run_from_the_most_helpful_to_the_most_harmful():
    scores = [0.5, np.nan, -3, 2, 0, 1, -1]
    images = np.arange(7.0)[:, None, None] * np.ones((2, 2))
    ax = plot.influence(scores, labels=[f"${i}^$" for i in range(7)], images=images, count=2)
    ax.figure.canvas.draw()  # The labels are not valid as mathematics.
    assert [bar.get_width() for bar in ax.patches] == [2, 1, -1, -3]
    assert [label.get_text()[1] for label in ax.get_yticklabels()] == ["3", "5", "6", "2"]
    assert [inset.images[0].get_array()[0, 0] for inset in ax.child_axes] == [3, 5, 6, 2]
    assert ax.texts[0].get_text() == "1 of 7 scores are not finite"
    assert len(plot.influence([1.0, 2.0]).patches) == 2


def test_tokens_are_shaded_by_sign_and_size_and_wrapped():
    shares = [[2, -2, 0, 99], [1, np.nan, 99, 99]]
    ax = plot.token_influence([["one", " two", " three"], ["$^$", "\n"]], shares, width=8)
    ax.figure.canvas.draw()
    red, _, blue, _ = np.array([patch.get_facecolor() for patch in ax.patches]).T
    assert blue[0] > red[0] and blue[1] < red[1] and blue[2] == pytest.approx(red[2], abs=0.01)
    assert red[0] < red[3] < red[2]
    assert [patch.get_x() for patch in ax.patches] == [0, 3, 0, 0, 3]
    assert [text.get_text() for text in ax.texts][-2:] == ["↵", "1 of 5 shares are not finite"]


def test_mistakes():
    with pytest.raises(ValueError, match="one query's column"):
        plot.influence(np.ones((3, 2)))
    with pytest.raises(ValueError, match="labels has 1 entries"):
        plot.influence([1, 2], labels=["a"])
    for tokens, shares in (["a", "b"], np.ones((2, 1))), ([["a"]], np.ones((1, 1, 1))):
        with pytest.raises(ValueError, match="a list of strings for each row"):
            plot.token_influence(tokens, shares)
