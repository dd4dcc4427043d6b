"""One rule finds the batch for SAM, the per-example functions, minSR and sharpness."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import loop_oracle as oracle
from helpers.compare import assert_leaves_close
from helpers.loop_oracle import CLIP, PER_EXAMPLE, RHO, loss_fn
from jax.experimental import sparse

import optax_sam

PARAMS, BATCH = oracle.make_problem(4)
X, Y = BATCH["x"], BATCH["y"]
NORMS = oracle.per_example(PARAMS, BATCH, CLIP)["per_example_grad_norms"]


def of_x_and_y(params, x, y):
    return loss_fn(params, {"x": x, "y": y, "weight": jnp.ones(len(x))})


def norms(loss, *args, options=None, **kwargs):
    fn = optax_sam.per_example_grad_norms(loss, **(options or {}))
    return jax.jit(fn)(PARAMS, *args, **kwargs)


def gauss_newton(residual, batch, **extras):
    tx = optax_sam.gauss_newton(residual, 0.1)
    return tx.update(None, tx.init(PARAMS), PARAMS, batch=batch, **extras)[0]


SPLITTERS = {
    "sam": lambda loss, batch: optax_sam.sam_grad(loss, microbatch_size=2)(PARAMS, batch),
    "per example": lambda loss, batch: optax_sam.per_example_gram(loss)(PARAMS, batch),
    "minsr": gauss_newton,
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Transposed:
    columns: jax.Array

    @property
    def shape(self):
        return self.columns.shape[::-1]


@pytest.mark.parametrize("splitter", SPLITTERS)
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sparse.BCOO.fromdense(X), r"\['x'\] is a BCOO of shape \(4, 3\)"),
        (lambda: sparse.BCOO.fromdense(X, n_batch=1), "BCOO"),
        (lambda: sparse.BCSR.fromdense(X), "BCSR"),
        (lambda: Transposed(np.ones((4, 4))), "Transposed"),
        (lambda: np.array(list("abcd")), r"\['x'\] is an array of <U1"),
        (lambda: [0.0, 1.0, 1.0, 0.0], r"\['x'\] is a list.*make it an array"),
    ],
)
def test_what_has_no_rows_to_split_is_refused_by_name(splitter, make, message):
    with pytest.raises(TypeError, match=message):
        SPLITTERS[splitter](loss_fn, {**BATCH, "x": make()})


def test_a_node_whose_shape_is_one_example_s_is_split():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Examples:
        batch: dict
        shape: tuple = dataclasses.field(metadata={"static": True})

    assert_leaves_close(norms(lambda w, e: loss_fn(w, e.batch), Examples(BATCH, (3, 1))), NORMS)


@pytest.mark.slow
def test_a_data_set_weighs_sparse_batches_by_their_rows():
    x = np.float32([[1, 0], [0, 0], [2, 3]])
    batches = [sparse.BCOO.fromdense(x[:2], nse=2), sparse.BCOO.fromdense(x[2:], nse=2)]
    top = optax_sam.sharpness.top_eigenvalues(
        lambda w, x: jnp.mean((x @ w) ** 2) / 2, jnp.ones(2), batches=batches, key=jax.random.key(0)
    )
    np.testing.assert_allclose(top.values[0], np.linalg.eigvalsh(x.T @ x / 3)[-1], rtol=1e-4)


def gaussian(params, x, extra):
    targets = extra["targets"]
    return jnp.mean((oracle.predict(params, x).sum(-1) - targets["mean"]) ** 2 / targets["var"])


def pooled(params, x, extra):
    return (oracle.predict(params, x).mean() - extra["targets"]["mean"].mean()) ** 2


@pytest.mark.parametrize("loss", [gaussian, pooled])
@pytest.mark.parametrize("keep_batch_dim", [True, False])
def test_targets_are_not_taken_for_statistics_by_their_names(loss, keep_batch_dim):
    extra = {"targets": {"mean": Y[:, 0], "var": Y[:, 1] ** 2}}
    with pytest.raises(ValueError, match=r"\['mean'\].*batch_argnums=\(1, 2\)"):
        norms(loss, X, extra, options={"keep_batch_dim": keep_batch_dim})


def test_statistics_as_long_as_the_batch_are_shared_whatever_their_names():
    def normalized(params, batch, stats):
        x = (batch["x"] - stats["norm"]["centre"]) * jax.lax.rsqrt(stats["norm"]["spread"])
        return loss_fn(params, {**batch, "x": x})

    stats = {"norm": {"centre": np.zeros(3, "f"), "spread": np.ones(3, "f")}}
    assert_leaves_close(norms(normalized, jax.tree.map(lambda x: x[:3], BATCH), stats), NORMS[:3])


def test_a_state_ahead_of_the_batch_is_not_split():
    model, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", mode="batch")

    def loss(model, state, x, y):
        return jnp.mean(jax.vmap(model, (0, None), (0, None), "batch")(x, state)[0][:, :2] * y)

    with pytest.raises(ValueError, match=r"Pass batch_argnums=\(2, 3\)"):
        optax_sam.sam_grad(loss, m=2)(model, state, X, Y)


def test_the_batch_follows_keys_and_scalars():
    def loss(params, key, factor, batch):
        return factor * loss_fn(params, batch)

    assert_leaves_close(norms(loss, jax.random.key(0), 2.0, BATCH), 2 * NORMS)


@pytest.mark.slow
def test_scalars_in_the_batch_are_shared_and_its_key_is_folded():
    def loss(params, batch):
        value = batch["factor"] * batch["count"] * loss_fn(params, batch)
        return value, jax.random.uniform(batch["key"])

    batch = {**BATCH, "factor": jnp.float32(0.5), "count": 2, "key": jax.random.key(0)}
    found, draws = norms(loss, batch, options={"has_aux": True})
    assert_leaves_close(found, NORMS)
    assert len(set(draws.tolist())) == 4
    grads, _ = jax.jit(optax_sam.sam_grad(loss, RHO, m=3, has_aux=True))(PARAMS, batch)
    assert_leaves_close(grads, oracle.sam(PARAMS, BATCH, 3)[1])


def test_a_scalar_among_the_samples_is_shared():
    def residual(params, example):
        return example["factor"] * oracle.predict(params, example["x"])

    step = jax.jit(lambda factor: gauss_newton(residual, {"factor": factor, "x": X}))
    assert_leaves_close(step(2.0), step(np.full(4, 2.0)))


def test_a_batch_may_be_passed_by_keyword():
    assert_leaves_close(norms(lambda w, a, x: a * loss_fn(w, x), a=2.0, x=BATCH), 2 * NORMS)
    assert_leaves_close(norms(of_x_and_y, X, y=Y, options={"batch_argnums": (1, 2)}), NORMS)
    with pytest.raises(ValueError, match=r"a is an array of float32\[4, 2\]"):
        norms(lambda w, x, a: of_x_and_y(w, x, a), a=Y, x=X)


def test_an_nnx_batch_may_be_passed_by_keyword():
    def loss(model, x):
        return model(x).mean()

    model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
    found = nnx.jit(optax_sam.nnx.per_example_grad_norms(loss))(model, x=X)
    assert_leaves_close(found, np.sqrt((X**2).sum(1) + 1))


def test_an_empty_batch_gives_zero_sums_and_no_rows():
    empty = jax.tree.map(lambda x: x[:0], BATCH)

    def loss(params, batch):
        return jnp.log(loss_fn(params, batch) * batch["weight"].sum()), batch["x"].sum()

    @jax.jit
    def everything(params):
        found = {
            name: getattr(optax_sam, name)(loss, *own, has_aux=True)(params, empty)
            for name, own in PER_EXAMPLE.items()
        }
        return found, optax_sam.sam_grad(loss, m=2, has_aux=True)(params, empty)[0]

    (found, grads), zeros = everything(PARAMS), optax.tree.zeros_like(PARAMS)
    no_rows = jax.tree.map(lambda x: x[None][:0], PARAMS)
    expected = {
        "per_example_grad": no_rows,
        "per_example_sam_grad": no_rows,
        "per_example_grad_norms": np.zeros(0),
        "clipped_grad_sum": zeros,
        "per_example_gram": np.zeros((0, 0)),
        "per_example_grad_moments": (zeros, zeros),
    }
    assert_leaves_close(found, {name: (x, np.zeros(0)) for name, x in expected.items()}, 0)
    assert_leaves_close(grads, zeros, 0)


def test_options_given_to_an_update_are_not_dropped_in_silence():
    tx = optax_sam.sam()

    def update(**extras):
        return tx.update(None, tx.init(PARAMS), PARAMS, value_fn=loss_fn, batch=BATCH, **extras)

    for call in (update, lambda **extras: gauss_newton(oracle.predict, X, **extras)):
        with pytest.raises(TypeError, match="example_weights=, which it does not read"):
            call(example_weights=oracle.weights_of)
        with pytest.raises(UserWarning, match="microbatch_size=, which it does not read"):
            call(microbatch_size=2)


def test_a_gradient_of_the_wrong_shape_is_named():
    tx, grads = optax_sam.sam(), {**PARAMS, "v": PARAMS["v"].T}
    with pytest.raises(ValueError, match=r"grads\['v'\] is .*\[2, 5\].*shape \(5, 2\)"):
        tx.update(grads, tx.init(PARAMS), PARAMS, value_fn=loss_fn, batch=BATCH)
