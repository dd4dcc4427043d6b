"""`explain` for `per_example_map`, `minsr` and `gauss_newton`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import long_tail
from helpers import loop_oracle as oracle
from helpers.loop_oracle import loss_fn

import optax_sam

PARAMS, BATCH = oracle.make_problem(6, (24, 32, 16))


def reasons(*args, **options):
    return [leaf.reason for leaf in optax_sam.explain(*args, **options).leaves]


def test_it_names_the_leaf_that_fn_needs_dense(capsys):
    def fn(grads):
        return jnp.linalg.norm(grads["v"]), jnp.sign(grads["w"]).sum()

    report = optax_sam.explain(loss_fn, PARAMS, BATCH, fn=fn, microbatch_size=3)
    assert [(leaf.factored, leaf.reason) for leaf in report.leaves[1:]] == [
        (True, "rank 1"),
        (False, "`sign` needs it dense"),
    ]
    assert "1 of 3 leaves factored; 3 of 6 groups at once" in capsys.readouterr().out


def test_the_reduction_and_the_options_decide_too():
    def of_one(params, example):
        return loss_fn(params, jax.tree.map(lambda x: x[None], example)), "aux"

    args, options = (of_one, PARAMS, BATCH), {"fn": lambda g: g, "keep_batch_dim": False}
    assert reasons(*args, **options)[1] == "it is returned for each example"
    assert reasons(*args, reduce="sum", **options)[1] == "rank 1"
    assert reasons(*args, reduce="sum", factored=False, **options)[1] == "factored=False"


@pytest.mark.slow
@pytest.mark.parametrize("what", [{"m": 4}, {"fn": lambda g: jnp.linalg.norm(g["w"])}])
def test_types_give_the_same_report_as_arrays(what):
    types = jax.eval_shape(lambda: (PARAMS, BATCH))
    assert optax_sam.explain(loss_fn, *types, **what) == optax_sam.explain(
        loss_fn, PARAMS, BATCH, **what
    )


def test_an_nnx_model_need_not_be_loaded():
    model = nnx.eval_shape(lambda: nnx.Linear(24, 16, rngs=nnx.Rngs(0)))
    assert reasons(lambda m, x: jnp.tanh(m(x)).sum(), model, BATCH["x"])[1] == "rank 1"


def test_fn_gets_an_nnx_models_variables():
    def fn(grads):
        assert isinstance(grads["kernel"], nnx.Param)
        return optax.tree.norm(grads)

    model = nnx.Linear(24, 16, rngs=nnx.Rngs(0))
    assert reasons(lambda m, x: jnp.tanh(m(x)).sum(), model, BATCH["x"], fn=fn)[1] == "rank 1"


@long_tail.parametrize(
    ("make", "entries"), [(optax_sam.minsr, 1), (optax_sam.gauss_newton, 3)], quick=[0]
)
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_it_explains_the_rows_of_a_jacobian(make, entries, dtype):
    def model(params, x):
        outputs = oracle.predict({**params, "v": jnp.sin(params["v"])}, x[None])[0]
        return outputs.sum() if entries == 1 else outputs[:entries]

    params, method = optax.tree.cast(PARAMS, dtype), make(model, 1e-3, microbatch_size=2)
    report = optax_sam.explain(model, params, BATCH["x"], method=method)
    assert [leaf.factored for leaf in report.leaves] == [False, False, True]
    assert report.leaves[1].reason == "it is scaled entry by entry"
    rows = entries * (2 if dtype == np.complex64 else 1)
    assert (report.groups, report.groups_at_once) == (6 * rows, 2 * rows)
    method = make(model, 1e-3, factored=False)
    assert reasons(model, params, BATCH["x"], method=method)[2] == "factored=False"


@pytest.mark.parametrize(
    "what", [{"m": 1}, {"fn": jnp.sign, "reduce": "sum"}, {"method": optax_sam.minsr(jnp.dot, 1.0)}]
)
def test_the_plan_follows_a_stated_memory(what):
    def dense(w, x):
        return jnp.sum(x @ jnp.tanh(w))

    args = dense, np.ones((256, 256), np.float32), np.ones((512, 256), np.float32)
    small, large = (optax_sam.explain(*args, device_memory=n, **what) for n in (2**25, 2**35))
    assert 2**21 < small.bytes_in_flight <= 2**24
    assert large.groups_at_once == 512


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fn": jnp.abs, "m": 2}, "m cannot be given with fn"),
        ({"fn": jnp.abs, "method": optax_sam.sam()}, "method cannot be given with fn"),
        ({"device_memory": "80GB"}, "device_memory .* in bytes"),
        ({"reduce": "sum"}, "reduce cannot be given without fn"),
        ({"method": optax_sam.minsr(loss_fn, 1.0), "batch_argnums": 1}, "batch_argnums cannot"),
        ({"method": optax_sam.minsr(loss_fn, 1.0), "factored": False}, "Give factored to method"),
    ],
)
def test_options_that_do_not_apply_are_errors(options, message):
    with pytest.raises(TypeError, match=message):
        optax_sam.explain(loss_fn, PARAMS, BATCH, **options)


def test_a_group_of_no_examples_is_refused():
    with pytest.raises(ValueError, match="m must lie in"):
        optax_sam.explain(lambda w, x: jnp.mean(x @ w), jnp.ones(2), jnp.ones((4, 2)), m=0)
