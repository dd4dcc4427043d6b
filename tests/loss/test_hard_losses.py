"""Losses that are hard to read, as users write them, against SAM on the whole batch in float64.

A case must be right, unless it runs under `may_be_refused`.
"""

import contextlib
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import long_tail, loss_pieces, random_losses
from helpers.compare import assert_close
from helpers.interpreter import interpret
from jax import lax
from jax.experimental.ode import odeint
from jax.sharding import PartitionSpec as P

import optax_sam

pytestmark = pytest.mark.usefixtures("x64")
xent = optax.softmax_cross_entropy_with_integer_labels
RHO = 0.05


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


W = {"a": normal(0, 5, 10) / 2, "b": normal(1, 10, 3) / 2}
X, SEQ, TARGET = normal(2, 8, 5), normal(4, 8, 6, 5), normal(5, 8, 3)
Y, YS = np.array([0, 1, 2, 2, 0, 0, 1, 0]), np.random.default_rng(6).integers(0, 3, (8, 6))
MASK = 1.0 * (np.arange(6) < np.c_[[6, 2, 3, 1, 5, 6, 4, 2]])
DAYS = np.array([30, 7, 400, 91, 12, 250, 64, 180])
LABELLED, TARGETS, TOKENS = (X, Y), (X, TARGET), (SEQ, YS, MASK)


def hidden(w, x):
    return jnp.tanh(x @ w["a"])


def net(w, x):
    return hidden(w, x) @ w["b"]


def losses(w, batch):
    return xent(net(w, batch[0]), batch[1])


def mean_loss(w, batch):
    return losses(w, batch).mean()


def summed_loss(w, batch):
    return losses(w, batch).sum()


def token_mean(w, batch):
    return (losses(w, batch) * batch[2]).sum() / batch[2].sum()


def oracle(loss, w, *args, rho=RHO):
    def step(w, *args):
        value, grads = jax.value_and_grad(loss)(w, *args)
        if rho:
            ascended = optax.tree.add_scale(w, rho / optax.tree.norm(grads), grads)
            grads = jax.grad(loss)(ascended, *args)
        return value, grads

    return interpret(step, w, *args)


def assert_same_step(got, want):
    for mine, right in zip(got, want, strict=True):
        assert_close(mine, right, 1e-6)


def check_microbatches(loss, w, batch, size=2, rho=RHO, **options):
    step = optax_sam.sam_value_and_grad(loss, rho, microbatch_size=size, **options)
    assert_same_step(interpret(step, w, batch), oracle(loss, w, batch, rho=rho))


def on_devices(fn):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("data",))
    specs = {"in_specs": (P(), P("data")), "out_specs": P()}
    return jax.jit(jax.shard_map(fn, mesh=mesh, check_vma=False, **specs))


@contextlib.contextmanager
def may_be_refused(naming_reduction=True):
    """Lets the library's own refusal pass, but no wrong number and no other error."""
    try:
        yield
    except (ValueError, TypeError) as error:
        allowed = random_losses.is_refusal if naming_reduction else random_losses.is_librarys_own
        if not allowed(error):
            raise


def cases(table, quick):
    """Parametrises a test by the entries of `table`. All but those named in `quick` are slow."""
    named = [pytest.param(case, id=name) for name, case in table.items()]
    return long_tail.parametrize("case", named, quick=list(map(list(table).index, quick)))


RIGHT, RIGHT_OR_REFUSED = {}, {}


def entry(table, batch):
    def register(loss):
        table[loss.__name__] = loss, batch
        return loss

    return register


right = functools.partial(entry, RIGHT)
right_or_refused = functools.partial(entry, RIGHT_OR_REFUSED)


# Flax's layers, whose loops and checkpoints hold divisions that are no mean over the examples.


class LayerNormCell(nn.Module):
    @nn.compact
    def __call__(self, h, x):
        return jnp.tanh(nn.LayerNorm()(nn.Dense(10)(h)) + nn.Dense(10)(x)), None


class Block(nn.Module):
    @nn.compact
    def __call__(self, h, _):
        return h + nn.MultiHeadDotProductAttention(2, qkv_features=4)(nn.RMSNorm()(h)), None


def layer_norm_rnn(x):
    scan = nn.scan(
        LayerNormCell, variable_broadcast="params", split_rngs={"params": False}, in_axes=1
    )
    return scan()(jnp.zeros((len(x), 10)), x)[0]


def scanned_checkpointed_blocks(x):
    stack = nn.scan(
        nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=2
    )
    return stack()(nn.Dense(8)(x), None)[0].mean(1)


def rnn(cell, features, **options):
    return nn.RNN(cell(features, param_dtype=jnp.float64), **options)


def lengths(x):
    return 1 + (x[:, 1:, 0] > 0).sum(1)


def gru_with_lengths(x):
    return rnn(nn.GRUCell, 8, return_carry=True)(x, seq_lengths=lengths(x))[0]


def bidirectional_rnn(x):
    both = nn.Bidirectional(rnn(nn.SimpleCell, 2), rnn(nn.SimpleCell, 2))
    return both(x, seq_lengths=lengths(x)).sum(1)


def convolution_group_norm_and_pooling(x):
    h = nn.GroupNorm(2)(nn.Conv(16, 3)(x))
    return nn.avg_pool(h, (2,), (2,)).reshape(len(x), -1)


MODELS = {
    "LayerNorm RNN": layer_norm_rnn,
    "LSTM": lambda x: rnn(nn.OptimizedLSTMCell, 4)(x)[:, -1],
    "GRU with lengths": gru_with_lengths,
    "bidirectional RNN": bidirectional_rnn,
    "time-major RNN": lambda x: rnn(nn.MGUCell, 2, time_major=True)(x.swapaxes(0, 1)).mean(0),
    "scanned, checkpointed blocks": scanned_checkpointed_blocks,
    "convolution, GroupNorm and pooling": convolution_group_norm_and_pooling,
}


@cases(MODELS, quick=["LayerNorm RNN", "GRU with lengths"])
def test_flax_models_need_no_option(case):
    class Classifier(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(3)(case(x))

    def loss(w, batch):
        return xent(Classifier().apply(w, batch[0]), batch[1]).mean()

    shapes = jax.eval_shape(Classifier().init, jax.random.key(0), SEQ)
    w = jax.tree.map(lambda s: normal(s.size, *s.shape) / 2, shapes)
    check_microbatches(loss, w, (SEQ, Y), rho=0.0)


# A mean or a sum in or beside a loop.


def attack(gradient, x):
    return lax.stop_gradient(lax.fori_loop(0, 2, lambda _, x: x + 0.1 * gradient(x), x))


@right(LABELLED)
def adversarial_training_beside_a_penalty(w, batch):
    x, y = batch
    x = attack(lambda x: jnp.sign(jax.grad(lambda x: mean_loss(w, (x, y)))(x)), x)
    return mean_loss(w, (x, y)) + 0.05 * optax.tree.norm(w) ** 2


@right_or_refused(LABELLED)
def attack_whose_step_shrinks_with_the_batch(w, batch):
    x, y = batch
    return mean_loss(w, (attack(jax.grad(lambda x: 8 * mean_loss(w, (x, y))), x), y))


@right((X, SEQ, YS))
def layer_widths_equal_to_the_batch_and_its_double(w, batch):
    def step(h, inputs):
        wide = jax.nn.standardize(jnp.concatenate([h, h**2], 1))
        h = jnp.tanh(wide[:, :8] + jax.nn.standardize(inputs[0] @ w["a"][:, :8]))
        return h, xent(h @ w["b"][:8], inputs[1]).mean()

    steps = [x.swapaxes(0, 1) for x in batch[1:]]
    return lax.scan(step, hidden(w, batch[0])[:, :8], steps)[1].mean()


@right(TOKENS)
def loss_and_count_carried_through_time(w, batch):
    def step(totals, inputs):
        return (totals[0] + losses(w, inputs) @ inputs[2], totals[1] + inputs[2].sum()), None

    total, count = lax.scan(step, (0.0, 0.0), [x.swapaxes(0, 1) for x in batch])[0]
    return total / count


@right(TOKENS)
def checkpointed_token_mean_with_a_penalty(w, batch):
    return jax.checkpoint(lambda w: token_mean(w, batch) + 0.1 * (w["a"] ** 2).mean())(w)


@right_or_refused(LABELLED)
@jax.checkpoint
def unbiased_mean_under_checkpoint(w, batch):
    return summed_loss(w, batch) / (len(batch[0]) - 1)


@right_or_refused(LABELLED)
def mean_or_sum_by_a_traced_flag(w, batch):
    return lax.cond(w["a"][0, 0] > 9, mean_loss, summed_loss, w, batch)


@right_or_refused(LABELLED)
def mean_only_for_large_batches(w, batch):
    return (mean_loss if len(batch[0]) > 4 else summed_loss)(w, batch)


@right_or_refused(LABELLED)
def divided_by_at_least_four(w, batch):
    return summed_loss(w, batch) / max(len(batch[0]), 4)


@right_or_refused(LABELLED)
def running_mean_over_the_examples(w, batch):
    def step(carry, loss):
        mean, count = carry
        return (mean + (loss - mean) / (count + 1), count + 1), None

    return lax.scan(step, (0.0, 0.0), losses(w, batch))[0][0]


@right_or_refused(TOKENS)
def token_mean_behind_an_unknown_call(w, batch):
    return loss_pieces.uncommon_call(token_mean)(w, batch)


@right(LABELLED)
def penalty_divided_by_the_batch_size(w, batch):
    return (summed_loss(w, batch) + (w["a"] ** 2).sum()) / len(batch[0])


@right(LABELLED)
def penalty_added_to_each_example(w, batch):
    return (losses(w, batch) + 0.1 * (w["a"] ** 2).sum()).sum()


@right(LABELLED)
def learned_weight_on_a_mean(w, batch):
    log_variance = w["b"][0, 0]
    return jnp.exp(-log_variance) * mean_loss(w, batch) + log_variance


# Solvers and derivatives within an example.


@right(TARGETS)
def sum_after_a_linear_solve(w, batch):
    errors = net(w, batch[0]) - batch[1]
    return (jnp.linalg.solve(w["b"].T @ w["b"] + jnp.eye(3), errors.T) ** 2).sum()


@right(TARGETS)
def multivariate_normal_likelihood(w, batch):
    covariance = w["b"].T @ w["b"] + jnp.eye(3)
    return -jax.scipy.stats.multivariate_normal.logpdf(batch[1], net(w, batch[0]), covariance).sum()


@right(TARGETS)
def flow_with_a_log_determinant(w, batch):
    def flow(z):
        return z + 0.1 * jnp.tanh(w["b"] @ z)[:3]

    log_determinants = jnp.linalg.slogdet(jax.vmap(jax.jacfwd(flow))(batch[1]))[1]
    return ((jax.vmap(flow)(batch[1]) ** 2).sum(1) / 2 - log_determinants).mean()


def field(w, z):
    return jnp.tanh(z @ w["b"][:3])


@right(TARGETS)
def neural_ode_by_the_midpoint_rule(w, batch):
    def step(z, dt):
        return z + dt * field(w, z + dt / 2 * field(w, z)), None

    return ((lax.scan(step, net(w, batch[0]), jnp.full(8, 1 / 8))[0] - batch[1]) ** 2).sum()


def solve_ode(w, z):
    return odeint(lambda z, t, w: field(w, z), z, jnp.array([0.0, 1.0]), w, rtol=0.1, atol=0.1)[1]


@right(TARGETS)
def adaptive_ode_solver_for_each_example(w, batch):
    return ((jax.vmap(solve_ode, (None, 0))(w, net(w, batch[0])) - batch[1]) ** 2).mean()


@right_or_refused(TARGETS)
def adaptive_ode_solver_with_one_step_size(w, batch):
    return ((solve_ode(w, net(w, batch[0])) - batch[1]) ** 2).mean()


@right(TARGETS)
def conjugate_gradients_for_each_example(w, batch):
    def solve(error):
        return jax.scipy.sparse.linalg.cg(lambda v: v + w["b"].T @ (w["b"] @ v), error)[0]

    return (jax.vmap(solve)(net(w, batch[0]) - batch[1]) ** 2).sum()


@right(X)
def pinn_with_a_boundary_term(w, points):
    laplacians = jax.vmap(lambda x: jnp.trace(jax.hessian(lambda x: net(w, x)[0])(x)))(points)
    boundary = net(w, jnp.eye(8, 5))  # As many points as the batch has.
    return ((laplacians + jnp.sin(points[:, 0])) ** 2).mean() + (boundary**2).mean()


@right(X)
def pinn_by_the_gradient_of_a_sum(w, points):
    def derivative(u):
        return lambda x: jax.grad(lambda x: u(x).sum())(x)[:, 0]

    def u(x):
        return net(w, x)[:, 0]

    return ((derivative(derivative(u))(points) + u(points)) ** 2).mean()


@right_or_refused(LABELLED)
def penalty_on_the_norm_of_the_batch_gradient(w, batch):
    return mean_loss(w, batch) + optax.tree.norm(jax.grad(mean_loss)(w, batch)) ** 2


@right_or_refused(LABELLED)
def one_inner_step_of_meta_learning(w, batch):
    return mean_loss(optax.tree.add_scale(w, -0.5, jax.grad(mean_loss)(w, batch)), batch)


@right_or_refused(TARGETS)
def gaussian_process_likelihood(w, batch):
    h, y = hidden(w, batch[0]), batch[1][:, 0]
    kernel = h @ h.T + jnp.eye(len(h))
    return y @ jnp.linalg.solve(kernel, y) + jnp.linalg.slogdet(kernel)[1]


@right_or_refused(TARGETS)
def least_squares_head(w, batch):
    h = hidden(w, batch[0])
    head = jnp.linalg.solve(h.T @ h + jnp.eye(10), h.T @ batch[1])
    return ((h @ head - batch[1]) ** 2).mean()


# Optax's losses.


@right(TOKENS)
def ctc(w, batch):
    labels = 1 + batch[1][:, :1] % 2
    return optax.ctc_loss(net(w, batch[0]), 1 - batch[2], labels, jnp.zeros(labels.shape)).mean()


@right(TOKENS)
def ranking_with_a_mask(w, batch):
    scores = net(w, batch[0])[..., 0]
    return optax.losses.ranking_softmax_loss(scores, 1.0 * batch[1], where=batch[2] > 0)


@right(LABELLED)
def focal_hinge_and_sparsemax(w, batch):
    logits, labels = net(w, batch[0]), batch[1]
    smooth = optax.smooth_labels(jax.nn.one_hot(labels, 3), 0.1)
    return (
        optax.sigmoid_focal_loss(logits, smooth).sum()
        + optax.losses.multiclass_hinge_loss(logits, labels).mean()
        + optax.losses.multiclass_sparsemax_loss(logits, labels).mean()
    )


@right(TARGETS)
def cosine_triplet_and_kl(w, batch):
    z, target = net(w, batch[0]), batch[1]
    return (
        optax.cosine_distance(z, target)
        + optax.losses.triplet_margin_loss(z, target, -target)
        + optax.kl_divergence(jax.nn.log_softmax(z), jax.nn.softmax(target))
    ).mean()


@right(TOKENS)
def dice(w, batch):
    return optax.losses.dice_loss(net(w, batch[0]), jax.nn.one_hot(batch[1], 3)).mean()


@right_or_refused(LABELLED)
def ntxent(w, batch):
    return optax.losses.ntxent(net(w, batch[0]), batch[1] % 2, 1.0)


@right_or_refused(LABELLED)
def ranking_with_the_batch_as_one_list(w, batch):
    return optax.losses.ranking_softmax_loss(net(w, batch[0])[:, 0], 1.0 * batch[1])


# Picking, weighting and summing by index.


@right(LABELLED)
def labels_picked_by_arange(w, batch):
    return -jax.nn.log_softmax(net(w, batch[0]))[jnp.arange(len(batch[1])), batch[1]].mean()


@right(LABELLED)
def labels_picked_by_numpys_arange(w, batch):
    return -jax.nn.log_softmax(net(w, batch[0]))[np.arange(len(batch[1])), batch[1]].sum()


@right_or_refused(LABELLED)
def labels_picked_from_the_flattened_logits(w, batch):
    flat = jax.nn.log_softmax(net(w, batch[0])).ravel()
    return -flat[3 * jnp.arange(len(batch[1])) + batch[1]].mean()


@right(LABELLED)
def one_hot_by_scatter_and_einsum(w, batch):
    size = len(batch[1])
    one_hot = jnp.zeros((size, 3)).at[jnp.arange(size), batch[1]].set(1)
    return -jnp.einsum("bc,bc->", one_hot, jax.nn.log_softmax(net(w, batch[0]))) / size


@right((SEQ, np.where(MASK, YS, -100)))
def ignored_labels_by_take_along_axis(w, batch):
    log_probs, labels = jax.nn.log_softmax(net(w, batch[0][:, :-1])), batch[1][:, 1:, None]
    picked = jnp.take_along_axis(log_probs, jnp.maximum(labels, 0), -1)
    return -jnp.where(labels >= 0, picked, 0).sum() / jnp.maximum((labels >= 0).sum(), 1)


@right(LABELLED)
def class_weighted_mean(w, batch):
    weights = jnp.array([0.2, 1.0, 3.0])[batch[1]]
    return jnp.average(losses(w, batch), weights=weights)


@right_or_refused(LABELLED)
def classes_weighted_by_their_counts_in_the_batch(w, batch):
    return (losses(w, batch) / jnp.bincount(batch[1], length=3)[batch[1]]).sum()


@right(LABELLED)
def mean_of_class_means_by_segment_sum(w, batch):
    totals = jax.ops.segment_sum(losses(w, batch), batch[1], 3)
    return (totals / jnp.maximum(jnp.bincount(batch[1], length=3), 1)).mean()


@right_or_refused(LABELLED)
def worst_class_by_segment_max(w, batch):
    return jnp.maximum(jax.ops.segment_max(losses(w, batch), batch[1], 3), 0).mean()


@right(TOKENS)
def message_passing_within_each_graph(w, batch):
    def convolve(nodes, receivers):
        return nodes + jax.ops.segment_sum(nodes, receivers, len(nodes))

    nodes = jax.vmap(convolve)(hidden(w, batch[0]), batch[1])
    return xent(nodes @ w["b"], batch[1]).mean()


@right_or_refused(LABELLED)
def message_passing_between_the_rows(w, batch):
    nodes = hidden(w, batch[0])
    nodes += jax.ops.segment_sum(nodes, batch[1], len(nodes))
    return xent(nodes @ w["b"], batch[1]).mean()


@right(LABELLED)
def mean_by_a_numpy_vector(w, batch):
    return losses(w, batch) @ (np.ones(len(batch[1])) / len(batch[1]))


@right_or_refused(LABELLED)
def numpy_discounts_by_position(w, batch):
    return (losses(w, batch) * 0.9 ** np.arange(len(batch[1]))).mean()


@right_or_refused(LABELLED)
def first_six_rows_are_real(w, batch):
    return jnp.where(np.arange(len(batch[1])) < 6, losses(w, batch), 0).sum() / 6


@right_or_refused(X)
def targets_in_a_closure_cut_to_fit(w, x):
    return ((net(w, x) - np.resize(TARGET, (len(x), 3))) ** 2).mean()


@right_or_refused(TARGETS)
def errors_that_broadcast_by_mistake(w, batch):
    return ((net(w, batch[0])[:, :1] - batch[1][:, 0]) ** 2).mean()


@right_or_refused(TARGETS)
def clip_with_numpy_labels(w, batch):
    return xent(net(w, batch[0]) @ batch[1].T, np.arange(len(batch[1]))).mean()


# Statistics, orders and routers.


@right_or_refused((X, Y, TARGET))
def advantages_of_several_rewards(w, batch):
    advantages = jax.nn.standardize(batch[2], axis=0) @ jnp.array([1.0, 0.5, 2.0])
    return (losses(w, batch) * advantages).mean()


@right((X, Y, TARGET))
def ppo_with_normalised_advantages(w, batch):
    returns, ratio = batch[2][:, 0], jnp.exp(batch[2][:, 1] - losses(w, batch))
    advantages = (returns - returns.mean()) / (returns.std() + 1e-8)
    return -jnp.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages).mean()


@right_or_refused(LABELLED)
def inputs_standardised_before_the_first_layer(w, batch):
    return mean_loss(w, (jax.nn.standardize(batch[0], axis=0), batch[1]))


@right_or_refused((X, Y, TARGET))
def advantages_from_a_learned_baseline(w, batch):
    advantages = lax.stop_gradient(batch[2][:, 0] - net(w, batch[0])[:, 0])
    return (losses(w, batch) * (advantages - advantages.mean())).mean()


@right_or_refused(TARGETS)
def correlation_of_predictions_and_targets(w, batch):
    return -jnp.corrcoef(net(w, batch[0])[:, 0], batch[1][:, 0])[0, 1]


@right_or_refused((X, DAYS))
def cox_loss_with_whole_days(w, batch):
    risk = net(w, batch[0])[jnp.argsort(-batch[1]), 0]
    return -(risk - lax.cumlogsumexp(risk)).mean()


@right_or_refused((X, DAYS))
def cox_loss_by_risk_sets(w, batch):
    risk, at_risk = net(w, batch[0])[:, 0], batch[1] >= batch[1][:, None]
    return -(risk - jnp.log(at_risk @ jnp.exp(risk))).mean()


@right_or_refused(LABELLED)
def losses_trimmed_at_a_quantile(w, batch):
    each = losses(w, batch)
    return jnp.where(each < jnp.quantile(each, 0.7), each, 0).mean()


@right_or_refused(LABELLED)
def mixup_with_the_reversed_batch(w, batch):
    x = 0.7 * batch[0] + 0.3 * batch[0][::-1]
    return 0.7 * mean_loss(w, (x, batch[1])) + 0.3 * mean_loss(w, (x, batch[1][::-1]))


@right_or_refused((X, Y, TARGET))
def discounted_returns_along_the_batch(w, batch):
    returns = lax.scan(lambda g, r: (r + 0.9 * g,) * 2, 0.0, batch[2][:, 0], reverse=True)[1]
    return (losses(w, batch) * returns).mean()


def route(w, x):
    h = hidden(w, x)
    probs = jax.nn.softmax(h @ w["b"])
    return h, probs, jax.nn.one_hot(probs.argmax(1), 3)


def balance(probs, chosen):
    return 3 * (chosen.mean(0) * probs.mean(0)).sum()


@right(LABELLED)
def router_with_balance_and_z_losses(w, batch):
    h, probs, chosen = route(w, batch[0])
    logits = (h * (probs * chosen).sum(1, keepdims=True)) @ w["b"]
    z_loss = (jax.nn.logsumexp(h @ w["b"], 1) ** 2).mean()
    return xent(logits, batch[1]).mean() + 0.1 * balance(probs, chosen) + 0.01 * z_loss


@right_or_refused(LABELLED)
def router_with_a_capacity(w, batch):
    h, probs, chosen = route(w, batch[0])
    gates = (probs * chosen * (chosen.cumsum(0) <= 2)).sum(1, keepdims=True)
    return xent((h * gates) @ w["b"], batch[1]).mean()


@right_or_refused(LABELLED)
def tokens_sorted_by_expert_and_back(w, batch):
    h, _, chosen = route(w, batch[0])
    order, experts = jnp.argsort(chosen.argmax(1)), jnp.stack([w["b"], -w["b"], w["b"] ** 2])
    logits = jnp.einsum("bd,be,edc->bc", h[order], chosen[order], experts)
    return xent(logits[jnp.argsort(order)], batch[1]).mean()


@right_or_refused(LABELLED)
def gradient_clipped_by_its_norm_over_the_batch(w, batch):
    h = loss_pieces.with_backward_rule(lambda g: g / jnp.linalg.norm(g), hidden(w, batch[0]))
    return xent(h @ w["b"], batch[1]).mean()


@right_or_refused(LABELLED)
def gradient_clipped_entry_by_entry(w, batch):
    h = loss_pieces.with_backward_rule(lambda g: g.clip(-0.05, 0.05), hidden(w, batch[0]))
    return xent(h @ w["b"], batch[1]).mean()


@cases(
    RIGHT,
    quick=[
        "adversarial_training_beside_a_penalty",
        "layer_widths_equal_to_the_batch_and_its_double",
        "loss_and_count_carried_through_time",
        "sum_after_a_linear_solve",
        "pinn_with_a_boundary_term",
        "labels_picked_by_numpys_arange",
        "class_weighted_mean",
        "mean_by_a_numpy_vector",
        "ppo_with_normalised_advantages",
        "router_with_balance_and_z_losses",
    ],
)
def test_ordinary_losses_need_no_option(case):
    loss, batch = case
    check_microbatches(loss, W, batch, rho=0.0)


@cases(
    RIGHT_OR_REFUSED,
    quick=[
        "unbiased_mean_under_checkpoint",
        "mean_only_for_large_batches",
        "token_mean_behind_an_unknown_call",
        "numpy_discounts_by_position",
        "advantages_of_several_rewards",
        "advantages_from_a_learned_baseline",
        "cox_loss_with_whole_days",
        "router_with_a_capacity",
        "gradient_clipped_by_its_norm_over_the_batch",
    ],
)
def test_other_losses_are_right_or_refused(case):
    loss, batch = case
    for size in (2, 4):
        with may_be_refused():
            check_microbatches(loss, W, batch, size, rho=0.0)


# `reduction` is the way out.


def cross_entropy_in_tiles(w, batch):
    tiles = batch[0].reshape(2, -1, 5), batch[1].reshape(2, -1), batch[2].reshape(2, -1)
    return lax.map(lambda tile: (losses(w, tile) * tile[2]).sum(), tiles).sum() / batch[2].sum()


def softmax_shifted_by_the_global_maximum(w, batch):
    logits = net(w, batch[0])
    e = jnp.exp(logits - logits.max())
    return -(jax.nn.one_hot(batch[1], 3) * jnp.log(e / e.sum(1, keepdims=True))).sum(1).mean()


def sum_in_sorted_order(w, batch):
    return jnp.sort(losses(w, batch)).sum()


def mean_of_a_diagonal(w, batch):
    return -jnp.diag(jax.nn.log_softmax(net(w, batch[0])) @ jax.nn.one_hot(batch[1], 3).T).mean()


def python_loop_over_the_examples(w, batch):
    return sum(losses(w, example) for example in zip(*batch, strict=True)) / len(batch[0])


MEAN = {"reduction": "mean"}
OVERRULED = {
    "tiles": (cross_entropy_in_tiles, TOKENS, MEAN | {"example_weights": lambda b: b[2].sum(1)}),
    "global maximum": (softmax_shifted_by_the_global_maximum, LABELLED, MEAN),
    "sorted sum": (sum_in_sorted_order, LABELLED, {"reduction": "sum"}),
    "diagonal": (mean_of_a_diagonal, LABELLED, MEAN),
    "Python loop": (python_loop_over_the_examples, LABELLED, MEAN),
}


@cases(OVERRULED, quick=["tiles", "global maximum"])
def test_independent_examples_that_look_mixed_are_right_once_declared(case):
    loss, batch, options = case
    with may_be_refused():
        check_microbatches(loss, W, batch)
    check_microbatches(loss, W, batch, **options)


# Devices.


def test_optaxs_ranking_loss_on_devices():
    def loss(w, batch):
        return optax.losses.ranking_softmax_loss(net(w, batch[0])[..., 0], batch[1])

    step, batch = optax_sam.sam_value_and_grad(loss, RHO, axis_name="data"), (SEQ, 1.0 * YS)
    assert_same_step(on_devices(step)(W, batch), oracle(loss, W, batch))


@cases({"sum": (summed_loss, LABELLED), "token mean": (token_mean, TOKENS)}, quick=["sum"])
def test_a_batch_in_the_closure_on_devices(case):
    loss, batch = case

    def step(w, batch):
        return optax_sam.sam_value_and_grad(lambda w: loss(w, batch), RHO, axis_name="data")(w)

    with may_be_refused():
        assert_same_step(on_devices(step)(W, batch), oracle(loss, W, batch))


@pytest.mark.slow
def test_a_routers_balance_loss_in_scanned_layers_on_devices():
    def loss(w, batch):
        def layer(h, _):
            p = jax.nn.softmax(h @ w["b"])
            return h * p.max(1, keepdims=True), balance(p, jax.nn.one_hot(p.argmax(1), 3))

        h, balances = lax.scan(layer, hidden(w, batch[0]), length=2)
        return xent(h @ w["b"], batch[1]).mean() + 0.01 * balances.mean()

    def mean_over_the_devices(w, batch):
        return sum(loss(w, [x[i : i + 4] for x in batch]) for i in (0, 4)) / 2

    def step(**options):
        fn = optax_sam.sam_value_and_grad(loss, RHO, axis_name="data", **options)
        return on_devices(fn)(W, LABELLED)

    with may_be_refused():
        assert_same_step(step(), oracle(loss, W, LABELLED))
    assert_same_step(step(reduction="mean"), oracle(mean_over_the_devices, W, LABELLED))


# Random draws.


def masked_autoencoder(w, x, key):
    kept = jnp.argsort(jax.random.uniform(key, x.shape[:2]), axis=1)[:, :3]
    return (net(w, x[jnp.arange(len(x))[:, None], kept]) ** 2).mean()


def vae(w, x, key):
    mean, log_variance = jnp.split(hidden(w, x), 2, -1)
    z = mean + jnp.exp(log_variance / 2) * jax.random.normal(key, mean.shape)
    kl = (mean**2 + jnp.exp(log_variance) - log_variance - 1).sum() / (2 * len(x))
    return ((z - x) ** 2).sum((1, 2)).mean() + kl


def diffusion(w, x, key):
    time_key, noise_key = jax.random.split(key)
    level = jnp.linspace(0.1, 0.9, 8)[jax.random.randint(time_key, (len(x), 1, 1), 0, 8)]
    noise = jax.random.normal(noise_key, x.shape)
    return ((net(w, level * x + (1 - level) * noise) - noise[..., :3]) ** 2).mean()


def dropout_in_scanned_layers(w, x, key):
    def layer(h, key):
        return nn.Dropout(0.3, deterministic=False).apply({}, jnp.sin(h), rng=key), None

    return (lax.scan(layer, hidden(w, x), jax.random.split(key))[0] ** 2).mean()


@cases(
    loss_pieces.named(masked_autoencoder, vae, diffusion, dropout_in_scanned_layers),
    quick=["masked autoencoder"],
)
def test_a_key_among_the_arguments_is_folded_with_the_microbatch(case):
    def by_hand(w, x, key):
        return sum(case(w, x[4 * i : 4 * i + 4], jax.random.fold_in(key, i)) for i in range(2)) / 2

    step, key = optax_sam.sam_value_and_grad(case, RHO, microbatch_size=4), jax.random.key(0)
    assert_same_step(interpret(step, W, SEQ, key), oracle(by_hand, W, SEQ, key))


WIDTH = 32


def uniform(key, size):
    return jax.random.uniform(key, (size, WIDTH))


def one_row(key):
    return jax.random.uniform(key, (WIDTH,))


def flax_dropout(key, size):
    layer = nn.Dropout(0.5, deterministic=False)
    return layer.apply({}, jnp.ones((size, WIDTH)), rngs={"dropout": key})


def key_carried_through_a_scan(key, size):
    def step(key, _):
        key, now = jax.random.split(key)
        return key, uniform(now, size)

    return lax.scan(step, key, length=2)[1].sum(0)


def key_carried_over_the_examples(key, size):
    return lax.scan(lambda key, _: (jax.random.split(key)[0], one_row(key)), key, length=size)[1]


NOISES = {
    "normal": lambda key, n: jax.random.normal(key, (n, WIDTH)),
    "constant key": lambda key, n: uniform(jax.random.key(1), n),
    "raw key": lambda key, n: uniform(jax.random.PRNGKey(1), n),
    "time steps": lambda key, n: jax.random.randint(key, (n, 1), 0, 2**30),
    "flat": lambda key, n: jax.random.uniform(key, (n * WIDTH,)).reshape(n, WIDTH),
    "split by example": lambda key, n: jax.vmap(one_row)(jax.random.split(key, n)),
    "folded by position": lambda key, n: lax.map(
        lambda i: one_row(jax.random.fold_in(key, i)), jnp.arange(n)
    ),
    "under checkpoint": lambda key, n: jax.checkpoint(lambda: uniform(key, n))(),
    "under cond": lambda key, n: lax.cond(True, lambda: uniform(key, n), lambda: uniform(key, n)),
    "NumPy": lambda key, n: np.random.default_rng(0).random((n, WIDTH)),
    **loss_pieces.named(flax_dropout, key_carried_through_a_scan, key_carried_over_the_examples),
}


def in_microbatches(loss):
    return optax_sam.sam_grad(loss, 0.0, microbatch_size=2)


def under_vmap(loss):
    step = jax.vmap(optax_sam.sam_grad(loss, 0.0, axis_name="data"), (None, 0), axis_name="data")
    return lambda w, ids: step(w, ids.reshape(4, -1))[0]


CUTS = {
    "m=1": lambda loss: optax_sam.sam_grad(loss, RHO, m=1),
    "uneven microbatches": lambda loss: optax_sam.sam_grad(loss, RHO, microbatch_size=5),
    "devices": under_vmap,
    "per example": lambda loss: lambda *args: optax_sam.per_example_grad(loss)(*args).sum(0),
}


@cases(
    {name: (noise, in_microbatches) for name, noise in NOISES.items()}
    | {name: (uniform, cut) for name, cut in CUTS.items()},
    quick=["normal", "key carried through a scan", "m=1"],
)
def test_a_key_in_the_closure_gives_each_example_its_own_noise_or_an_error(case):
    noise, cut = case

    def step(w, ids, key):
        """Row `i` of the gradient is example `i`'s noise."""
        return cut(lambda w, ids: (w[ids] * noise(key, len(ids))).mean())(w, ids)

    with may_be_refused(naming_reduction=False):
        rows = interpret(step, np.zeros((16, WIDTH)), np.arange(16), jax.random.key(0))
        assert len(np.unique(rows.round(9), axis=0)) == 16


def test_noise_without_an_example_axis_is_shared_by_all_parts():
    key = jax.random.key(0)

    def loss(w, batch):
        return mean_loss(w | {"b": w["b"] + jax.random.uniform(key, w["b"].shape)}, batch)

    check_microbatches(loss, W, LABELLED)
