"""NNX models, with Flax's own optimizer."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import device_layouts as layouts
from helpers import long_tail
from helpers import loop_oracle as oracle
from helpers.compare import assert_leaves_close
from helpers.loop_oracle import CLIP, PER_EXAMPLE, RHO, weights_of
from jax.sharding import PartitionSpec as P

import optax_sam

RATE = 0.1
PARAMS, BATCH = oracle.make_problem(8)


class Plain(nnx.Module):
    """The oracle's network, whose last layer is of another variable type if asked."""

    def __init__(self, last=nnx.Param):
        self.w, self.b = (nnx.Param(jnp.asarray(PARAMS[name])) for name in "wb")
        self.v = last(jnp.asarray(PARAMS["v"]))


def plain_loss(model, batch):
    return oracle.loss_fn({name: getattr(model, name)[...] for name in "wbv"}, batch)


class Network(Plain):
    def __init__(self, key=None, normalizes=True, last=nnx.Param):
        super().__init__(last)
        rngs = nnx.Rngs(dropout=jax.random.key(0) if key is None else key)
        options = {"momentum": 0.5, "use_bias": False, "use_scale": False, "rngs": rngs}
        self.norm = nnx.BatchNorm(5, **options) if normalizes else None
        self.dropout, self.stream = nnx.Dropout(0.3), rngs.dropout


def loss_fn(model, batch, rngs=None):
    hidden = batch["x"] @ model.w[...] + model.b[...]
    hidden = jnp.tanh(model.norm(hidden) if model.norm else hidden)
    hidden = model.dropout(hidden, rngs=model.stream if rngs is None else rngs)
    return jnp.mean((hidden @ model.v[...] - batch["y"]) ** 2)


def values(state):
    return jax.device_get(nnx.to_pure_dict(state))


def statistics(model):
    return values(nnx.state(model, nnx.BatchStat))


plain_pass = nnx.jit(nnx.grad(loss_fn))


def two_passes(model, batch):
    """SAM's gradient from a clone, after one plain pass that advances the model's own state."""
    clone = nnx.clone(model)
    first = values(plain_pass(model, batch))
    for name, moved in oracle.move(values(nnx.state(model, nnx.Param)), first, RHO).items():
        getattr(clone, name)[...] = np.float32(moved)
    return values(plain_pass(clone, batch))


def by_groups(size):
    """The mean gradient and statistics of models whose keys are folded with a group's index."""
    results = []
    for index in range(8 // size):
        model = Network(jax.random.fold_in(jax.random.key(0), index))
        group = jax.tree.map(lambda x, i=index: x[i * size : (i + 1) * size], BATCH)
        results.append((two_passes(model, group), statistics(model)))
    return oracle.average(results, np.ones(len(results)))


def as_a_function(model, optimizer, batch):
    optimizer.update(model, optax_sam.nnx.sam_grad(loss_fn, RHO)(model, batch))


def in_a_chain(model, optimizer, batch):
    _, grads, value_fn = optax_sam.nnx.value_and_grad_with_fn(loss_fn)(model, batch)
    optimizer.update(model, grads, value_fn=value_fn, batch=batch)


def with_jax_jit(step):
    @jax.jit
    def pure(graph, state, batch):
        objects = nnx.merge(graph, state)
        step(*objects, batch)
        return nnx.state(objects)

    return lambda *args: nnx.update(args[:2], pure(*nnx.split(args[:2]), args[2]))


@long_tail.parametrize("jit", [nnx.jit, with_jax_jit], quick=[0])
@pytest.mark.parametrize("way", [as_a_function, in_a_chain])
def test_one_mask_and_one_update_of_statistics_and_counts_a_step(way, jit):
    base = optax.sgd(optax.constant_schedule(RATE))
    tx = optax.chain(optax_sam.sam(RHO), base) if way is in_a_chain else base
    model, reference, traces = Network(), Network(), []
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    step = jit(lambda *args: traces.append(way(*args)))
    for _ in range(3):
        step(model, optimizer, BATCH)
        for name, grad in two_passes(reference, BATCH).items():
            getattr(reference, name)[...] -= RATE * grad
    kinds = (nnx.Param, nnx.BatchStat, nnx.RngCount)
    assert_leaves_close(*(values(nnx.state(m, kinds)) for m in (model, reference)))
    count = optax.tree.get(nnx.as_pure(optimizer.opt_state), "count")
    assert (optimizer.step[...], count, model.stream.count[...], len(traces)) == (3, 3, 3, 1)


@pytest.mark.slow
def test_groups_get_their_own_masks_as_a_function():
    model = Network()
    grads = nnx.jit(optax_sam.nnx.sam_grad(loss_fn, RHO, m=4))(model, BATCH)
    assert_leaves_close((values(grads), statistics(model)), by_groups(4))
    assert model.stream.count[...] == 1


@pytest.mark.slow
def test_groups_get_their_own_masks_in_a_chain():
    model, reference = Network(), Network()
    optimizer = nnx.Optimizer(model, optax_sam.sam(RHO, m=4), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, batch):
        *_, value_fn = optax_sam.nnx.value_and_grad_with_fn(loss_fn)(model, batch)
        optimizer.update(model, None, value_fn=value_fn, batch=batch)

    step(model, optimizer, BATCH)
    plain_pass(reference, BATCH)
    expected = jax.tree.map(np.add, PARAMS, by_groups(4)[0]), statistics(reference)
    assert_leaves_close((values(nnx.state(model, nnx.Param)), statistics(model)), expected)
    assert model.stream.count[...] == 1


@pytest.mark.slow
def test_devices_share_one_state():
    model = Network()
    fn = optax_sam.nnx.sam_grad(loss_fn, RHO, m=4, axis_name="data")
    mesh = layouts.make_mesh(data=2)
    mapped = nnx.shard_map(fn, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    grads = nnx.jit(mapped)(model, BATCH)
    assert_leaves_close((values(grads), statistics(model)), by_groups(4))
    assert model.stream.count[...] == 1


@pytest.mark.slow
def test_groups_on_an_explicit_mesh():
    mesh = layouts.make_mesh(jax.sharding.AxisType.Explicit, data=2)
    with jax.set_mesh(mesh):
        model, batch = Network(), layouts.place(BATCH, mesh, P("data"))
        grads = nnx.jit(optax_sam.nnx.sam_grad(loss_fn, RHO, m=4))(model, batch)
    assert_leaves_close((values(grads), statistics(model)), by_groups(4))


@pytest.mark.slow
@pytest.mark.parametrize("nested", [False, True])
def test_rngs_among_the_arguments_advance_once(nested):
    def with_rngs(model, batch, extra):
        return loss_fn(model, batch, extra["rngs"] if nested else extra)

    model, reference = Network(jax.random.key(9)), Network()
    rngs = nnx.Rngs(dropout=jax.random.PRNGKey(0))
    fn = nnx.jit(optax_sam.nnx.sam_grad(with_rngs, RHO))
    for _ in range(2):
        grads = fn(model, BATCH, extra={"rngs": rngs} if nested else rngs)
        assert_leaves_close(values(grads), two_passes(reference, BATCH))
    assert (rngs.dropout.count[...], model.stream.count[...]) == (2, 0)


@pytest.mark.slow
def test_a_stream_shared_by_the_model_and_an_argument_stays_shared():
    def twice(model, batch, stream):
        return loss_fn(model, batch) * loss_fn(model, batch, stream)

    model, reference = Network(normalizes=False), Network(normalizes=False)
    loss, _ = nnx.jit(optax_sam.nnx.sam_value_and_grad(twice))(model, BATCH, model.stream)
    assert_leaves_close(loss, nnx.jit(twice)(reference, BATCH, reference.stream))
    assert model.stream.count[...] == 2


def test_wrt_perturbs_and_trains_only_the_chosen_variables():
    def frozen(params, batch, i):
        loss, grads = oracle.example({**PARAMS, **params}, batch, i)
        return loss, {"v": grads["v"]}

    def step(model, optimizer):
        wrt = {"wrt": nnx.LoRAParam}
        grads = optax_sam.nnx.sam_grad(plain_loss, RHO, **wrt)(model, BATCH)
        norms = optax_sam.nnx.per_example_grad_norms(plain_loss, **wrt)(model, BATCH)
        _, first, fn = optax_sam.nnx.value_and_grad_with_fn(plain_loss, **wrt)(model, BATCH)
        optimizer.update(model, first, value_fn=fn, batch=BATCH)
        return grads, norms

    model, trained = Plain(nnx.LoRAParam), {"v": PARAMS["v"]}
    optimizer = nnx.Optimizer(model, optax_sam.sam(RHO), wrt=nnx.LoRAParam)
    grads, norms = nnx.jit(step)(model, optimizer)
    _, expected = oracle.sam(trained, BATCH, example=frozen)
    assert_leaves_close(values(grads), expected)
    assert_leaves_close(values(nnx.state(model)), {**PARAMS, "v": PARAMS["v"] + expected["v"]})
    assert_leaves_close(
        norms, oracle.per_example(trained, BATCH, CLIP, frozen)["per_example_grad_norms"]
    )


@pytest.mark.slow
def test_token_weights_microbatches_and_aux():
    def with_aux(model, batch):
        return plain_loss(model, batch), {"y": batch["y"], "count": jnp.sum(batch["weight"] > 0)}

    batch = oracle.reweigh(BATCH, [16, 14, 2, 1, 1, 3, 5, 2])
    options = {"has_aux": True, "microbatch_size": 3, "example_weights": weights_of}
    modes = {"y": "concat", "count": "sum"}
    fn = optax_sam.nnx.sam_value_and_grad(with_aux, RHO, aux_reduce=modes, **options)
    (loss, aux), grads = nnx.jit(fn)(Plain(), batch)
    assert_leaves_close((loss, values(grads)), oracle.sam(PARAMS, batch))
    assert_leaves_close(aux, {"y": batch["y"], "count": 8})
    assert_leaves_close(
        nnx.jit(optax_sam.nnx.sam_grad(with_aux, **options))(Plain(), batch)[1], aux
    )
    with pytest.raises(ValueError, match=r"^aux_reduce=\['sum'\] is not"):
        nnx.jit(optax_sam.nnx.sam_grad(with_aux, aux_reduce=["sum"], **options))(Plain(), batch)


@long_tail.parametrize("m", [None, 4], quick=[0])
def test_a_batch_of_padding_leaves_the_statistics_alone(m):
    model, padding = Network(), oracle.reweigh(BATCH, np.zeros(8), nan_rows=range(8))
    before = statistics(model)
    fn = optax_sam.nnx.sam_grad(loss_fn, m=m, example_weights=weights_of)
    assert not oracle.flat(nnx.jit(fn)(model, padding)).any()
    assert_leaves_close(statistics(model), before)
    assert model.stream.count[...] == 1


@pytest.mark.slow
def test_per_example_functions_equal_a_loop():
    @nnx.jit
    def all_of_them(model):
        return {
            name: getattr(optax_sam.nnx, name)(plain_loss, *own)(model, BATCH)
            for name, own in PER_EXAMPLE.items()
        }

    def is_state(x):
        return isinstance(x, nnx.State)

    results = all_of_them(Plain())
    actual = jax.tree.map(lambda x: values(x) if is_state(x) else x, results, is_leaf=is_state)
    assert_leaves_close(actual, oracle.per_example(PARAMS, BATCH, CLIP))


def test_identical_examples_get_new_masks_and_leave_the_statistics_alone():
    def per_example_loss(model, batch):
        model.norm(batch["x"] @ model.w[...])
        return jnp.sum(model.dropout(jnp.tile(model.b[...], 8), rngs=model.stream) ** 2 * weights)

    weights, model = np.sqrt(np.arange(40, dtype=np.float32)), Network()
    before = statistics(model)
    fn = nnx.jit(optax_sam.nnx.per_example_grad_norms(per_example_loss, microbatch_size=3))
    assert len(np.unique([fn(model, BATCH), fn(model, BATCH)])) == 16
    assert_leaves_close(statistics(model), before)
    assert model.stream.count[...] == 2


def test_new_variables_and_metrics_are_recorded_once():
    def sowing(model, batch, metric):
        model.bias = nnx.Intermediate(model.b[...])
        metric.update(values=batch["y"])
        return plain_loss(model, batch)

    model, metric = Plain(), nnx.metrics.Average()
    nnx.jit(optax_sam.nnx.sam_grad(sowing, RHO))(model, BATCH, metric)
    assert_leaves_close(model.bias[...], PARAMS["b"])
    assert metric.count[...] == 16
    with pytest.raises(TypeError, match="would count one part"):
        nnx.jit(optax_sam.nnx.sam_grad(sowing, m=4))(Plain(), BATCH, metric)


def test_a_model_given_to_the_plain_function_is_an_error():
    with pytest.raises(TypeError, match=r"Use optax_sam\.nnx\.sam_value_and_grad"):
        optax_sam.sam_grad(loss_fn)(Network(), BATCH)
    with pytest.raises(TypeError, match=r"must be an nnx\.Module"):
        optax_sam.nnx.sam_grad(oracle.loss_fn)(PARAMS, BATCH)
    with pytest.raises(ValueError, match="selects no variable"):
        optax_sam.nnx.sam_grad(plain_loss, wrt=nnx.LoRAParam)(Plain(), BATCH)


@pytest.mark.slow
def test_state_without_a_chain_advances_the_model_once():
    model, reference, method = Network(), Network(), optax_sam.vasso(RHO, theta=1.0)
    state = method.init(nnx.state(model, nnx.Param))
    fn = nnx.jit(optax_sam.nnx.stateful_value_and_grad(loss_fn, method))
    loss, grads, new = fn(state, model, BATCH)
    assert jax.tree.structure(new) == jax.tree.structure(state)
    assert_leaves_close(values(grads), two_passes(reference, BATCH))
    assert_leaves_close(statistics(model), statistics(reference))
    assert optax_sam.get_info(new).loss == loss
    with pytest.raises(ValueError, match=r"method.init\(nnx.state\(model, wrt\)\)"):
        fn(method.init(nnx.state(model)), model, BATCH)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"ascent_stride": 2}], ids=str)
def test_an_optimizer_with_the_automatic_radius_knows_the_loss(options):
    model = Plain()
    tx = optax.chain(optax_sam.sam("auto", **options), optax.sgd(0.0))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        _, grads, value_fn = optax_sam.nnx.value_and_grad_with_fn(plain_loss)(model, BATCH)
        optimizer.update(model, grads, value_fn=value_fn, batch=BATCH)
        return optax_sam.get_info(optimizer.opt_state)

    first, second = step(model, optimizer), step(model, optimizer)
    rows = list(range(0, 8, options.get("ascent_stride", 1)))
    assert_leaves_close(second.loss, oracle.mean(PARAMS, BATCH, rows)[0])
    assert second.rho > first.rho


@pytest.mark.parametrize("name", ["sam_grad", "value_and_grad_with_fn", "per_example_grad_norms"])
def test_lora_without_wrt_warns(name):
    def trace(**options):
        fn = getattr(optax_sam.nnx, name)(plain_loss, **options)
        jax.eval_shape(lambda: jax.tree.leaves(fn(Plain(last=nnx.LoRAParam), BATCH)))

    with pytest.warns(UserWarning, match="wrt=nnx.LoRAParam"):
        trace()
    trace(wrt=nnx.Param)  # Any warning is an error here.
    trace(wrt=nnx.LoRAParam)
