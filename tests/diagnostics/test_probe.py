"""`probe` against SAM written out in NumPy float64."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import long_tail
from helpers.long_tail import slow
from numpy.testing import assert_allclose

import optax_sam
from optax_sam import plot, probe

RNG = np.random.default_rng(0)
X, Y, W = (RNG.normal(size=shape).astype("f") for shape in [(8, 3), 8, 3])
PARAMS = {"a": W[:1], "b": W[1:]}
RADII = [0.01, 0.3, 2.0]


def loss_fn(params, batch):
    x, y = batch
    return jnp.mean((x @ jnp.concatenate([params["a"], params["b"]]) - y) ** 2) / 2


def loss_and_gradient(w, rows):
    errors = X[rows].astype(float) @ w - Y[rows]
    return np.mean(errors**2) / 2, errors @ X[rows] / len(rows)


def by_hand(rho, m=8, stride=1, unit=lambda g: g / np.linalg.norm(g), chosen=1):
    """The rise, the change, the angle and the first leaf's share."""
    totals = []
    for rows in np.arange(8).reshape(-1, m):
        _, first = loss_and_gradient(W, rows[::stride])
        first = first * chosen
        moved = W + rho * unit(first)
        change = loss_and_gradient(moved, rows[::stride])[1] * chosen - first
        slopes = first * unit(first)
        totals.append((*loss_and_gradient(moved, rows), change @ change, first @ first, slopes))
    loss, step, change, first, slopes = (np.mean(x, 0) for x in zip(*totals, strict=True))
    base, plain = loss_and_gradient(W, np.arange(8))
    angle = np.degrees(np.arccos(step @ plain / np.linalg.norm(step) / np.linalg.norm(plain)))
    return loss - base, np.sqrt(change / first), angle, slopes[0] / slopes.sum()


@long_tail.parametrize(
    ("options", "oracle"),
    [
        ({"rho": 0.3}, {}),
        ({"rho": 0.3, "m": 4, "ascent_stride": 2}, {"m": 4, "stride": 2}),
        slow({"rho": 0.3, "m": 1}, {"m": 1}),
        slow({"rho": 0.3, "p": np.inf, "microbatch_size": 3}, {"unit": np.sign}),
        slow({"rho": 0.3, "mask": {"a": False, "b": True}}, {"chosen": np.array([0, 1, 1])}),
        slow({"method": optax_sam.usam(0.3)}, {"unit": lambda g: g}),
    ],
    quick=[0],
    ids=["plain", "groups and stride", "m=1", "cube", "mask", "method"],
)
def test_every_figure(options, oracle):
    report = probe(loss_fn, PARAMS, (X, Y), radii=RADII, **options)
    rise, change, angle, share = np.transpose([by_hand(rho, **oracle) for rho in RADII])
    assert (report.rho, report.radii.tolist()) == (0.3, RADII)
    assert_allclose(report.rise, rise, rtol=1e-3)
    assert_allclose(report.change, change, rtol=1e-2 if "m" in options else 1e-3)
    assert_allclose(report.angle, angle, rtol=1e-3)
    assert_allclose(
        [report.shares.get("['a']", 0), sum(report.shares.values())], [share[1], 1], 1e-5
    )
    target = by_hand(report.auto_radius, **oracle)[1]
    assert_allclose(target, optax_sam.auto_rho().value, rtol=0.01)


def bowl(w):
    """At `w`, the change of the gradient is `rho / |w|`."""
    return w**2


@pytest.mark.parametrize(
    ("w", "rho", "verdict"),
    [
        (1.0, 0.05, "does almost nothing"),
        (1e-4, 0.05, "is likely to do harm"),
        (100.0, optax_sam.auto_rho(0.3), "works"),
    ],
)
def test_the_default_radii_span_all_verdicts_at_any_scale(w, rho, verdict):
    report = probe(bowl, w, rho=rho)
    assert report.verdict == verdict and f"{verdict}: " in str(report)
    assert report.change[0] < 0.1 and report.change[-1] > 1 and report.rho in report.radii
    assert_allclose(report.change, report.radii / w, rtol=1e-3)
    assert_allclose(report.rho, 30 if verdict == "works" else rho, rtol=1e-3)


@long_tail.parametrize(
    ("fn", "rho", "words"),
    [
        (lambda w: -jnp.log(2 - w), 1.5, "harm: the loss or its gradient is not finite"),
        (jnp.sin, 2.0, "harm: the step climbs the loss"),
        (jnp.sin, 2 * np.pi, "harm: already rho=1 "),
        (lambda w: 0 * w, 0.05, "nothing: the gradient is zero"),
    ],
    quick=[1],
)
def test_awkward_losses(fn, rho, words):
    report = probe(fn, 1.0, rho=rho)
    assert words in report.summary
    assert report.shares == {"": float("zero" not in words)}
    plot.probe(report, show="rise").figure.canvas.draw()


@pytest.mark.slow
def test_an_nnx_model_is_left_unchanged_and_both_passes_share_its_dropout():
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    model = nnx.Sequential(
        dropout, nnx.Linear(3, 1, rngs=nnx.Rngs(0), kernel_init=nnx.initializers.ones)
    )

    def model_loss(model, x, *, scale):
        return scale * jnp.mean(model(x)), "aux"

    report = probe(model_loss, model, x=X, scale=2.0, radii=[1.0], m=4)
    assert report.change.max() < 2e-3  # The loss is linear, given one mask.
    assert_allclose(report.rise[0] / report.rise[1], 0.05, rtol=1e-3)
    assert list(report.shares) == ["['layers'][1]['bias']", "['layers'][1]['kernel']"]
    assert dropout.rngs.count[...] == 0


@pytest.mark.slow
@pytest.mark.slow
@pytest.mark.parametrize(("wall", "expected"), [(5.0, 0.75), (1.3, None)])
def test_the_automatic_radius_is_found_below_a_radius_that_overflows(wall, expected):
    def loss(w):  # From w = 1, a radius changes the gradient by that share of it.
        return jnp.sum(w**2 + 0 * jnp.log(wall - w))

    found = probe(loss, jnp.ones(1), rho=1e-3, radii=[10.0]).auto_radius
    assert found == (expected and pytest.approx(expected, rel=0.02))


def test_the_picture_holds_the_figures():
    report = probe(lambda p: sum(map(bowl, p)), [float(i) for i in range(12)], rho=2.0)
    change, rise, angle, shares = plot.probe(report).figure.axes
    for ax, values in [(change, report.change), (rise, report.rise), (angle, report.angle)]:
        assert_allclose(ax.lines[0].get_data(), [report.radii, values])
        assert ax.lines[1].get_xdata() == [2.0]
    widths = [bar.get_width() for bar in shares.patches]
    assert_allclose([sum(widths), widths[-1]], [1, 121 / 506], rtol=1e-5)
    assert plot.probe(report, change, label="again") is change
    assert len(change.lines) == 4 and len(change.patches) == 1
    assert "23.9%  params[11]\n" in str(report) and str(report).endswith("7 more")
    with pytest.raises(ValueError, match="show must be one of"):
        plot.probe(report, show="loss")
    with pytest.raises(TypeError, match=r"result of optax_sam\.probe"):
        plot.probe(report.change)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: probe(bowl, 1.0, rho=-1), "rho must lie in"),
        (lambda: probe(bowl, 1.0, rho=optax.constant_schedule(1)), "rho is a schedule"),
        (lambda: probe(bowl, 1.0, radii=0.1), "radii must be a list"),
        (lambda: probe(bowl, 1.0, radii=[1, -1]), r"radii\[1\] must lie in"),
        (lambda: probe(bowl, 1.0, m=2, method=optax_sam.asam(0.5)), "m cannot be given beside"),
        (lambda: probe(bowl, 1.0, method=optax_sam.momentum_sam(0.5, decay=0.9)), "earlier steps"),
        (lambda: probe(jnp.log, -1.0), "not finite before any ascent"),
        (lambda: probe(lambda w: 2 * w, 1.0, rho="auto"), "does not cross"),
        (lambda: jax.jit(lambda w: probe(bowl, w))(1.0), r"outside jax\.jit"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
