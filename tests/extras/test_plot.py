import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.text import Text

from optax_sam import plot
from optax_sam.sharpness import SpectralDensity, Surface

OFFSETS = np.linspace(-1, 1, 5)
LINE = Surface(OFFSETS, OFFSETS**2, None)
PLANE = Surface(OFFSETS, OFFSETS[:, None] + 0 * OFFSETS, None)  # Rises along the first direction.
DENSITY = SpectralDensity(np.array([0.0, 10.0]), np.array([1 - 1e-6, 1e-6]))
CALLS = [
    (plot.spectrum, DENSITY, None),
    (plot.loss_line, LINE, None),
    (plot.loss_contour, PLANE, None),
    (plot.loss_surface, PLANE, "3d"),
    (plot.norm_histogram, [1.0, 2.0], None),
]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def texts(ax):
    return "\n".join(text.get_text() for text in ax.findobj(Text))


@pytest.mark.parametrize(("draw", "data", "projection"), CALLS)
def test_draws_on_the_given_axes_or_on_new_ones(draw, data, projection):
    ax = plt.figure().add_subplot(projection=projection)
    assert draw(data, ax=ax) is ax
    assert ax.has_data()
    assert len(plt.get_fignums()) == 1
    assert draw(data).figure is not ax.figure
    with pytest.raises(TypeError, match="ax must be one"):
        draw(data, ax=plt.figure().add_subplot(projection=None if projection else "3d"))


def test_spectrum_is_a_density_that_shows_a_light_outlier():
    ax = plot.spectrum(DENSITY, width=0.1)
    x, y = ax.lines[0].get_data()
    np.testing.assert_allclose(np.trapezoid(y, x), 1, rtol=1e-6)
    np.testing.assert_allclose(np.trapezoid(y[x > 5], x[x > 5]), 1e-6, rtol=1e-6)
    outlier = y[x > 5].max()
    plot.spectrum(SpectralDensity(np.ones(1), np.ones(1)), ax, label="one node")
    assert outlier / 100 < ax.get_ylim()[0] < outlier
    assert "one node" in texts(ax)


def test_spectrum_of_a_zero_hessian():
    x, y = plot.spectrum(SpectralDensity(np.zeros(2), np.array([1.0, 0.0]))).lines[0].get_data()
    np.testing.assert_allclose(np.trapezoid(y, x), 1, rtol=1e-6)


def test_line_holds_the_losses():
    np.testing.assert_array_equal(plot.loss_line(LINE).lines[0].get_data(), LINE[:2])


def test_the_first_direction_is_the_x_axis(monkeypatch):
    (contours,) = plot.loss_contour(PLANE, levels=[0.25]).collections
    np.testing.assert_allclose(contours.get_paths()[0].vertices[:, 0], 0.25)
    ax, drawn = plt.figure().add_subplot(projection="3d"), []
    monkeypatch.setattr(ax, "plot_surface", lambda *grids, **style: drawn.extend(grids))
    plot.loss_surface(PLANE, ax)
    np.testing.assert_array_equal(drawn[0], drawn[2])


@pytest.mark.parametrize(("draw", "data", "projection"), CALLS[1:4])
def test_losses_that_are_not_finite_are_counted(draw, data, projection):
    losses = data.losses.copy()
    losses.flat[:2] = np.inf, np.nan
    ax = draw(data._replace(losses=losses))
    ax.figure.canvas.draw()
    assert f"2 of {losses.size} losses are not finite" in texts(ax)


def test_histogram_accounts_for_every_example():
    ax = plot.norm_histogram([0, 1e-6, 0.5, 0.5, 2, 1e4, np.nan, np.inf], clip_norm=1.0)
    assert sum(bar.get_height() for bar in ax.patches) == 5
    for note in ("1 of 8 norms are zero", "2 of 8 norms are not finite", "37.5% above 1"):
        assert note in texts(ax)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot.spectrum(LINE), "result of sharpness.spectral_density"),
        (lambda: plot.spectrum(DENSITY._replace(nodes=np.array([0, np.nan]))), "1 not finite"),
        (lambda: plot.spectrum(DENSITY, width=0), "width must lie in"),
        (lambda: plot.spectrum(DENSITY, width=1e-6), "too thin"),
        (lambda: plot.loss_line(PLANE), "directions=1"),
        (lambda: plot.loss_line(LINE._replace(losses=OFFSETS * np.nan)), "no finite loss"),
        (lambda: plot.loss_contour(LINE), "directions=2"),
        (lambda: plot.loss_surface(PLANE.losses), "result of sharpness.loss_surface"),
        (lambda: plot.norm_histogram(np.ones((2, 2))), "must be a vector"),
        (lambda: plot.norm_histogram([-1.0, 1.0]), "non-negative"),
        (lambda: plot.norm_histogram([0.0]), "no positive finite value"),
        (lambda: plot.norm_histogram([1.0], clip_norm=-1), "clip_norm must lie in"),
    ],
)
def test_bad_input_is_refused_before_a_figure_opens(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
    assert not plt.get_fignums()
